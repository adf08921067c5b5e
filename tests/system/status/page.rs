//! The page, in Chromium.

use serde_json::json;

use super::{Gateway, HOSTILE, HTTP, endpoint, hybrid};
use crate::support::{
    BOARD, Browser, Client, Gateways, Process, Proxy, Site, ampgate, assert_says, curl, frame,
    json, text, wait_until,
};

#[test]
fn the_page_follows_the_gateway_and_says_what_is_wrong() {
    let (proxy, site) = (Proxy::cut_off(), Site::new("", ""));
    let unplugged = "[[bus]]\nname = 'usb'\nport = 'absent'\n[[device]]\nname = 'meter'\nbus = 'usb'\nprofile = 'eastron-sdm120'";
    site.configure(&proxy.url(), &format!("{HTTP}{}{unplugged}{BOARD}", hybrid(&site)));
    let (gateway, browser) = (Gateway::start(&site), Browser::start());
    gateway.status_when(|it| it["uplink"]["last_error"].is_string());
    browser.open(&gateway.url("/"));
    browser.wait_for(".problem", "The bus usb cannot use");
    browser.wait_for(".problem", "So nothing is heard from meter.");
    browser.wait_for(".problem", "The next try is ");
    browser.wait_for(".problem", "Check the board's network");
    browser.wait_for(".uplink", "Not connected");

    let mut sensor = Client::clean(endpoint(&site), "hybrid");
    let state = json!({"pv": 4200, "battery": 1500, "grid": -2000, "load": 700, "soc": 61, "model": HOSTILE});
    sensor.publish("hybrid", &state.to_string());
    browser.wait_for(".power .sun", "4.20 kW");
    browser.wait_for(".power .grid", "2.00 kWTo the grid");
    browser.wait_for(".power .battery", "1.50 kWCharging");
    browser.wait_for(".power .house", "700 W");
    browser.wait_for(".power", "61 %");
    browser.wait_for(".device.online", HOSTILE);
    assert_eq!(browser.evaluate("document.querySelectorAll('.device img').length"), 0);

    for (sequence, tenths, shown) in [(1, 253_i16, "25.3 °C"), (2, -12, "-1.2 °C")] {
        site.line.write(&frame(0x01, sequence, &tenths.to_le_bytes()));
        browser.wait_for(".device.online", shown);
    }
    let fall = "document.querySelector('.plot path[d^=\"M0.0 2.0\"][d$=\" 18.0\"]')?.closest('.value')?.dataset.point";
    assert_eq!(browser.evaluate(fall), "temperature");
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), 320);
    let [light, dark] = ["light", "dark"].map(|scheme| {
        browser.set_color_scheme(scheme);
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(light, dark);
    assert_eq!(browser.complaints(), json!([]));

    drop(gateway);
    browser.wait_for(".stale .problem", "The gateway does not answer");
}

#[test]
fn holds_consumers_topics_and_the_site_fit_a_phone() {
    let gateways = Gateways::new(3);
    let line = gateways.path("line");
    let mut pcs = Process::spawn(&mut ampgate(&["sim", "--profile=pcs", "--link", text(&line)]));
    pcs.line();
    let device = "[[bus]]\nname = 'board'\nport = 'line'\n[[device]]\nname = 'pcs'\nbus = 'board'\nprofile = 'pcs'\nwritable = ['power_limit']\n";
    // With many failures, the consumer would count as unavailable.
    let device = format!("{device}report.heartbeat.min_interval = '1h'\n");
    let consumer = "[[consumer]]\nname = 'notify'\ntopics = ['heartbeat']\nexec = ['false']\nmax_attempts = 1\n";
    gateways.configure(0, &format!("{}{HTTP}{device}{consumer}", gateways.site(0, 3)));
    gateways.start_all();
    let id = "a-command-whose-id-is-wider-than-the-screen-of-a-phone";
    let set = gateways.run(0, &["set", "pcs", "power_limit", "2000", "--ttl=2m", "--id", id]);
    assert_eq!(set.code, Some(0), "{}", set.stderr);
    gateways.kill(2);

    let browser = Browser::start();
    browser.open(&format!("http://{}/", gateways.status(0)["http"]["listening"].as_str().unwrap()));
    browser.wait_for(".holds header", "pcs/power_limit2000 W");
    browser.wait_for(".holds", &format!("min left · command {id}"));
    browser.wait_for(".site tr", "g1Connected");
    browser.wait_for(".site tr", "g2Away–");
    browser.wait_for(".consumers header", "notifyFailing");
    let slot = gateways.run(0, &["schedule", "pcs", "--slot", "+2h,10m,power_limit=1500"]);
    assert_eq!(slot.code, Some(0), "{}", slot.stderr);
    browser.wait_for(".schedules", "power limit 1500");
    assert_says(&browser.text(".schedules"), &["Next ", "1 slot left"], &["Running"]);
    let planned = json!({
        "time": "2026-03-02T12:00:00Z",
        "commands": {"holds": [{"device": "d", "point": "battery_mode", "id": "c", "value": 2,
            "label": "charge", "unit": "", "seconds_left": 9}]},
        "schedules": [{"device": "d", "version": 1, "slots_left": 1, "next": null,
            "running": {"start": 0, "end": 60, "values": {}}, "obstacle": "the device is busy"}],
    });
    let cards = browser.evaluate(&format!(
        "import('/delivery.js').then(it => it.planned({planned}).map(card => card.textContent))"
    ));
    assert_says(
        &cards.to_string(),
        &["battery_modecharge", "Not in force", "the device is busy"],
        &[],
    );
    let cut_off = "[...document.querySelectorAll('.card, .scroll')].filter(it => it.scrollWidth > it.clientWidth).map(it => it.textContent)";
    assert_eq!(browser.evaluate(cut_off), json!([]));
    wait_until(|| {
        let rows = gateways.run(0, &["status"]).stdout;
        rows.iter().any(|row| row.split_whitespace().take(2).eq(["notify", "failing"]))
    });
    gateways.kill(1);
    browser.wait_for(".site", "No majority");
    assert_eq!(browser.complaints(), json!([]));
}

#[test]
fn each_demo_serves_its_own_page() {
    let mut demos = [(); 2].map(|()| Process::spawn(&mut ampgate(&["demo", "--json"])));
    let urls = demos.each_mut().map(|demo| {
        let line = demo.logged("status page");
        line.split(' ').find(|word| word.starts_with("http://")).unwrap().to_owned()
    });
    assert_ne!(urls[0], urls[1]);
    for (demo, url) in demos.into_iter().zip(urls) {
        assert!(curl(&url, &[]).body.contains("page.js"));
        wait_until(|| {
            json(&curl(&format!("{url}status.json"), &[]).body)["power"]["pv_power"].is_number()
        });
        demo.stop();
    }
}
