//! What the page says of devices and links that are not well, in Chromium.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::Signal;
use serde_json::json;

use super::{Gateway, HTTP, device, endpoint, hybrid, sma};
use crate::support::devices::{Scripted, plain_reply, sealed};
use crate::support::{
    Browser, Client, Mosquitto, Process, Proxy, Site, assert_says, corpus, frame, has_problem,
    heartbeats, mosquitto_hash, problem, reserve, wait_until,
};

#[test]
fn devices_are_shown_as_they_are() {
    let browser = Browser::start();
    a_batterys_alarms_and_lost_module_are_problems(&browser);
    an_rs485_battery_alone_has_a_flow_and_a_charge(&browser);
    a_sunspec_inverter_has_a_flow_and_names_its_fault(&browser);
    refused_power_registers_leave_the_flow(&browser);
    a_value_that_just_stops_is_marked(&browser);
    a_figure_is_that_of_one_kind_of_device_unless_the_site_says_otherwise(&browser);
}

#[test]
fn links_are_shown_as_they_are() {
    let browser = Browser::start();
    a_waiting_batch_is_well_and_a_frozen_broker_is_not(&browser);
    a_refused_login_is_called_that(&browser);
    a_stale_page_says_so_and_why(&browser);
}

/// The gateway, with its page open, once it reads its first bus.
fn open(site: &Site, browser: &Browser) -> Gateway {
    let gateway = Gateway::start(site);
    gateway.status_when(|it| {
        it["buses"][0]["port"].is_string() && it["buses"][0]["port_error"].is_null()
    });
    browser.open(&gateway.url("/"));
    gateway
}

fn a_batterys_alarms_and_lost_module_are_problems(browser: &Browser) {
    let site = Site::new("", "");
    let battery = device("byd", "slcan://line", "byd-can", "offline_after = '2m'");
    site.configure_alone(&format!("{HTTP}{battery}"));
    let _gateway = open(&site, browser);
    browser.wait_for(".problem", "The device byd has not been heard yet.");
    assert_eq!(browser.text(".bar .badge"), "1 problem");

    while site.line.read_line() != "O" {}
    for line in std::fs::read_to_string(corpus("can/byd-lvs.txt")).unwrap().lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        site.line.write(format!("t{}8{}\r", words[1], words[3..].concat()).as_bytes());
    }
    browser.wait_for(".bar", "All is well");
    browser.wait_for(".power", "Charge 67 % · byd");

    site.line.write(b"t35A8A6AAAAAA6AAAAAAA\rt37280100000000000100\r");
    browser.wait_for(".problem.error", "byd reports high voltage alarm, 1 module offline.");
    browser.wait_for(".problem.warning", "byd reports high temperature warning.");
    browser.wait_for(".device header", "bydAlarm");
    assert_says(
        &site.ask("status", &[]).stdout.join("\n"),
        &["1 module offline"],
        &["All is well"],
    );

    site.line.write(b"t35A8AAAAAAAAAAAAAAAA\rt37280200000000000000\r");
    browser.wait_for(".bar", "All is well");
}

fn an_rs485_battery_alone_has_a_flow_and_a_charge(browser: &Browser) {
    let site = Site::new("", "");
    let battery =
        device("stack", "line", "pylontech-rs485", "timeout = '2m'\noffline_after = '2m'");
    site.configure_alone(&format!("{HTTP}{battery}"));
    let _gateway = open(&site, browser);
    let capture = std::fs::read(corpus("serial/pylontech-us2000-rs485-27min.bin")).unwrap();
    let capture = String::from_utf8_lossy(&capture);
    let reply = capture.split_inclusive('\r').find(|frame| frame.starts_with("~20024600")).unwrap();
    assert_eq!(site.line.read_line(), "~20024642E002FFFD09");
    site.line.write(reply.as_bytes());
    browser.wait_for(".power", "Charge 46.5 % · stack");
    browser.wait_for(".power .battery", "114 WChargingstack");
    browser.click("[data-key='stack/Module 1'] summary");
    browser.wait_for("[data-key='stack/Module 1']", "cell1 voltage3.315 V");
}

fn a_sunspec_inverter_has_a_flow_and_names_its_fault(browser: &Browser) {
    let site = Site::new("", "");
    let _server = sma(&site, 7);
    let _gateway = open(&site, browser);
    browser.wait_for(".problems", "The device sma reports state: fault.");
    browser.wait_for(".power .sun", "3.81 kWSunsma");
    browser.wait_for(".power .output", "3.68 kW · sma");
}

fn refused_power_registers_leave_the_flow(browser: &Browser) {
    let (site, exception) = (Site::new("", ""), Arc::new(AtomicU8::new(0)));
    let points =
        "{ name = 'grid_power', registers = [2000], type = 'i16', scale = -1, unit = 'W' },
        { name = 'fault', registers = [2001], type = 'u16', alarm = true },
        { name = 'soc', registers = [61], type = 'u16', unit = '%' }";
    site.save_profile("inverter.toml", "modbus", 1, "power", points);
    let code = exception.clone();
    let line = Scripted::at(site.path("rs485").to_str().unwrap(), move |request, _| {
        match code.load(Ordering::Relaxed) {
            code @ 1.. if request[2] != 0 => sealed(&[request[0], request[1] | 0x80, code]),
            _ => plain_reply(request),
        }
    });
    let keys = "poll = '50ms'\ntimeout = '2m'\noffline_after = '2m'";
    site.configure_alone(&format!("{HTTP}{}", device("inverter", "rs485", "inverter.toml", keys)));
    let gateway = open(&site, browser);
    browser.wait_for(".power .grid", "2.00 kWTo the grid");

    exception.store(2, Ordering::Relaxed);
    browser.wait_for(".power .grid", "–Not reported");
    browser.wait_for(".value.old", "grid powerunavailable");
    browser.wait_for(".value:not(.old)", "soc61 %");
    browser.wait_for(".problems", "reports fault: 2001 (last reported ");
    assert!(gateway.status_when(|_| true)["power"]["grid_power"].is_null());

    drop(gateway);
    exception.store(6, Ordering::Relaxed);
    line.plug_in();
    let gateway = Gateway::start(&site);
    let status = gateway.status_when(|it| it["problems"].to_string().contains("bus_errors"));
    assert_says(&status["problems"].to_string(), &["says that it is busy"], &["this model's"]);
}

fn a_value_that_just_stops_is_marked(browser: &Browser) {
    let site = Site::new("", "");
    site.configure_alone(&format!(
        "{HTTP}{}",
        device("bms", "line", "bms", "offline_after = '1s'")
    ));
    let gateway = open(&site, browser);
    let charge = |sequence| frame(0x23, sequence, &610_u16.to_le_bytes());
    site.line.write(&charge(0));
    gateway.status_when(|it| it["devices"][0]["messages"] == 1);
    site.line.write(&charge(1));
    wait_until(|| {
        site.line.write(&frame(0x22, 0, &[0; 4]));
        browser.text("main").contains("The device bms no longer reports soc.")
    });
    browser.wait_for(".value.old", "soc61.0 %");
    browser.wait_for(".power", "Charge no longer reported · bms");
}

fn a_figure_is_that_of_one_kind_of_device_unless_the_site_says_otherwise(browser: &Browser) {
    let (site, mut tables) = (Site::new("", ""), HTTP.to_owned());
    for (name, point, unit) in [("heat-pump", "grid_power", "W"), ("battery", "soc", "%")] {
        let point = format!("{{ name = '{point}', path = 'it', type = 'f64', unit = '{unit}' }}");
        site.save_profile(&format!("{name}.toml"), "mqtt", 1, "state", &point);
        tables = format!(
            "{tables}[[device]]\nname = '{name}'\nsource = '{name}'\nprofile = '{name}.toml'\n"
        );
    }
    tables += hybrid(&site);
    site.configure_alone(&tables);
    let mut gateway = Gateway::start(&site);
    let mut client = Client::clean(endpoint(&site), "sensors");
    client.publish("heat-pump", r#"{"it": 700}"#);
    client.publish("battery", r#"{"it": 24}"#);
    client.publish("hybrid", r#"{"pv": 1, "grid": -2000, "soc": 0, "load": -1.1368684e-13}"#);
    browser.open(&gateway.url("/"));
    browser.wait_for(".power .grid", "2.00 kWTo the gridhybrid");
    browser.wait_for(".power", "Charge 24 % · battery");
    browser.wait_for(".value", "load power0 W");

    site.configure_alone(&format!("{tables}[power]\ngrid_power = 'heat-pump'\nsoc = 'hybrid'"));
    gateway.process.reload();
    browser.wait_for(".power .grid", "700 WFrom the gridheat-pump");
    browser.wait_for(".power", "Charge 0 % · hybrid");
}

fn a_waiting_batch_is_well_and_a_frozen_broker_is_not(browser: &Browser) {
    let broker = Mosquitto::start();
    let proxy = Proxy::to(broker.port);
    let settings =
        "ack_timeout = '2m'\nbudget = '10MB'\n[[topic]]\nname = 'heartbeat'\nmax_age = '1h'\n";
    let site = Site::new(
        &proxy.url(),
        &format!("{settings}{HTTP}{}", device("ems", "line", "ems", "offline_after = '2m'")),
    );
    let _gateway = open(&site, browser);
    site.line.write(&heartbeats(0..5));
    browser.wait_for(".uplink", "Next batch5");
    browser.wait_for(".bar", "All is well");
    assert_says(&browser.text(".uplink"), &["Backlog0", " of 10 MB"], &["today"]);

    broker.publish("ampgate/home/request/resend", b"{");
    browser.wait_for(".resends", "Refused1");

    proxy.set_filter(|is_up, packet| if is_up { packet } else { Vec::new() });
    site.line.write(&heartbeats(5..16));
    browser.wait_for(".problems", "has acknowledged nothing for");
    assert_says(&browser.text(".uplink"), &["Stalled", "Backlog15", "Next batch1"], &[]);
    proxy.set_filter(|_, packet| packet);
    proxy.drop_connections();
    browser.wait_for(".bar", "All is well");
    assert!(!has_problem(&site, "uplink_stalled"));
}

fn a_refused_login_is_called_that(browser: &Browser) {
    let broker = Mosquitto::with("allow_anonymous false");
    let site = Site::new(&broker.url(), HTTP);
    let gateway = Gateway::start(&site);
    assert_says(
        &problem(&site, "uplink_down"),
        &["was refused", "The next try is"],
        &["cannot be reached"],
    );
    browser.open(&gateway.url("/"));
    browser.wait_for(".uplink header", "Refused");
    browser.wait_for(".problem", "Compare the login");
}

fn a_stale_page_says_so_and_why(browser: &Browser) {
    let (site, address) = (Site::new("", ""), reserve(1)[0]);
    let with_password = |password: &str| {
        let hash = mosquitto_hash(password);
        site.configure_alone(&format!(
            "[http]\nlisten = '{address}'\npassword_hash = '{hash}'\n{}",
            hybrid(&site)
        ));
    };
    with_password("first");
    let mut process = Process::spawn(&mut site.command("run"));
    process.logged("http: listening on");
    browser.open(&format!("http://anyone:first@{address}/"));
    browser.wait_for(".bar", "1 problem");

    // What the page shows at the moment of the return is noted, before any answer can have come.
    browser.evaluate(
        "document.addEventListener('visibilitychange', () => window.onReturn = document.querySelector('.bar').textContent)",
    );
    browser.leave(|| process.signal(Signal::STOP));
    assert_says(browser.evaluate("window.onReturn").as_str().unwrap(), &["Not up to date"], &[]);
    let bar = "(scrollTo(0, 1e4), [scrollY > 0, document.querySelector('.stale .bar').getBoundingClientRect().top])";
    assert_eq!(browser.evaluate(bar), json!([true, 0]));
    process.signal(Signal::CONT);
    browser.wait_for("main:not(.stale) .bar", "1 problem");

    with_password("second");
    process.reload();
    browser.wait_for(".stale .problem", "its password has changed");
}

#[test]
fn a_mute_tcp_device_has_one_diagnosis_through_its_reconnections() {
    let (site, listener) = (Site::new("", ""), TcpListener::bind("127.0.0.1:0").unwrap());
    let point = "{ name = 'pv_power', registers = [1], type = 'u16', unit = 'W' }";
    site.save_profile("inverter.toml", "modbus", 1, "power", point);
    let port = format!("tcp://{}", listener.local_addr().unwrap());
    let keys = "poll = '50ms'\ntimeout = '300ms'\noffline_after = '1s'";
    site.configure_alone(&format!("{HTTP}{}", device("inverter", &port, "inverter.toml", keys)));
    let gateway = Gateway::start(&site);

    let (mut stream, mut request) = (listener.accept().unwrap().0, [0; 12]);
    while gateway.status_when(|_| true)["power"]["pv_power"].is_null() {
        if stream.read_exact(&mut request).is_err() {
            stream = listener.accept().unwrap().0;
            continue;
        }
        let _ = stream.write_all(&[&request[..4], &[0, 5], &request[6..8], &[2, 0, 7]].concat());
    }
    // The gateway gives the connection up, and waits before it makes the next.
    let _ = stream.read_to_end(&mut Vec::new());
    let between = gateway.status_when(|it| it["devices"][0]["state"] == "offline");
    let _next = listener.accept().unwrap();
    for status in [between, gateway.status_when(|_| true)] {
        let problems = status["problems"].to_string();
        assert_says(&problems, &["device_offline"], &["port_closed"]);
        assert_eq!(status["power"]["sources"]["pv_power"]["devices"], json!(["inverter"]));
    }
}
