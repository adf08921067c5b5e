//! The figures: as JSON, as metrics, in a terminal, and upstream.

use std::fs::File;
use std::process::Command;

use serde_json::json;

use super::{Gateway, HOSTILE, HTTP, endpoint, find, hybrid};
use crate::support::{
    BOARD, Client, Mosquitto, Process, Proxy, Site, alarm, assert_has, assert_says, connected,
    curl, heartbeats, wait_until,
};

/// The metrics, once promtool has found nothing to say about them.
fn metrics(site: &Site, gateway: &Gateway) -> String {
    let text = curl(&gateway.url("/metrics"), &[]).body;
    let file = File::open(site.save("metrics", &text)).unwrap();
    let verdict = Command::new("promtool").args(["check", "metrics"]).stdin(file).output().unwrap();
    assert!(verdict.status.success() && verdict.stderr.is_empty(), "{verdict:?}\n{text}");
    text
}

#[track_caller]
fn sample(metrics: &str, series: &str) -> f64 {
    let value = metrics.lines().find_map(|line| line.strip_prefix(&format!("ampgate_{series} ")));
    value.unwrap_or_else(|| panic!("no {series} in\n{metrics}")).parse().unwrap()
}

#[test]
fn an_outage_shows_in_the_queues_and_ends_with_the_link() {
    let (broker, proxy, site) = (Mosquitto::start(), Proxy::cut_off(), Site::new("", ""));
    let list =
        "[[topic]]\nname = 'heartbeat'\nmax_age = '1h'\n[[topic]]\nname = 'power'\ncount = 1\n";
    let consumer = "[[consumer]]\nname = 'notify'\ntopics = ['alarm']\nexec = ['sh', '-c', 'exit 75']\ndelay = '1h'\nfanout = { backlog = 200, lanes = 2 }\n";
    site.configure(&proxy.url(), &format!("{HTTP}{list}{consumer}{}{BOARD}", hybrid(&site)));
    let gateway = Gateway::start(&site);
    gateway.status_when(|it| find(&it["buses"], "name", "board")["port"].is_string());
    site.line.write(&[heartbeats(0..20), alarm(7)].concat());
    let state = json!({"grid": -2000, "soc": 61, "model": HOSTILE});
    Client::clean(endpoint(&site), "hybrid").publish("hybrid", &state.to_string());
    gateway.status_when(|it| {
        it["uplink"]["backlog"] == 22
            && find(&it["queues"], "queue", "consumer")["oldest_seconds"].as_f64() > Some(0.0)
            && find(&it["problems"], "problem", "uplink_down")["severity"] == "error"
    });

    let text = metrics(&site, &gateway);
    for (series, value) in [
        (r#"queue_depth{queue="list",name="heartbeat"}"#, 5),
        (r#"queue_depth{queue="uplink"}"#, 22),
        (r#"queue_depth{queue="consumer",name="notify"}"#, 1),
        (r#"queue_dropped_total{queue="uplink"}"#, 0),
        (r#"device_messages_total{device="ems"}"#, 21),
        (r#"device_up{device="pcs"}"#, 0),
        (r#"power_watts{flow="grid"}"#, -2000),
        (r#"device_alarms{device="ems"}"#, 1),
        ("uplink_overdue_messages", 17),
        ("uplink_up", 0),
        ("healthy", 1),
    ] {
        assert_eq!(sample(&text, series).to_string(), value.to_string(), "{series}");
    }
    for queue in [r#""uplink""#, r#""list",name="heartbeat""#] {
        let age = sample(&text, &format!("queue_oldest_seconds{{queue={queue}}}"));
        assert!(0.0 < age && age <= sample(&text, "uptime_seconds") + 1.0, "{queue}: {age}");
    }
    let printed = site.ask("status", &["--values"]).stdout.join("\n");
    let wanted = ["error: The broker at", "exporting 2000 W (hybrid)", "5 of 15", r"1\n\u{1b}[2J"];
    assert_says(&printed, &wanted, &[]);

    proxy.restore(broker.port);
    let status = gateway.status_when(|it| {
        it["uplink"]["backlog"] == 5 && it["consumers"][0]["last_error"].is_string()
    });
    let problems = status["problems"].as_array().unwrap().iter().map(|it| &it["problem"]);
    // The PCS and the battery have never been heard.
    assert_eq!(
        problems.collect::<Vec<_>>(),
        ["device_alarm", "device_waiting", "device_waiting", "consumer_failing"]
    );
    assert_eq!(status["uplink"]["overdue"], 0);
    assert!(status["uplink"]["sent_bytes"].as_u64() > Some(0));
    // What the installer's grep needs.
    let line = site.ask("status", &["--json"]).stdout.remove(0);
    assert!(line.contains(r#""uplink":{"connected":true"#), "{line}");
}

#[test]
fn every_queue_has_a_depth_drops_and_an_age_while_both_brokers_are_away() {
    let (proxy, site) = (Proxy::cut_off(), Site::new("", ""));
    let home = format!("[home_assistant]\nurl = '{}'\n", proxy.url());
    site.configure(&proxy.url(), &format!("{HTTP}{home}{}", hybrid(&site)));
    let gateway = Gateway::start(&site);
    Client::persistent(endpoint(&site), "sleeper").subscribed("news", 1).disconnect();
    let mut client = Client::clean(endpoint(&site), "client");
    for news in ["1", "2", "3"] {
        client.publish("news", news);
    }
    assert_eq!(site.ask("set", &["hybrid", "soc", "1"]).code, Some(1));
    let waiting = ["local_sessions", "results", "reports", "home_assistant"];
    let status = gateway.status_when(|it| {
        let age = |queue| find(&it["queues"], "queue", queue)["oldest_seconds"].as_f64();
        waiting.into_iter().all(|queue| age(queue) > Some(0.0))
    });

    let text = metrics(&site, &gateway);
    let figure = |name, queue| sample(&text, &format!("queue_{name}{{queue=\"{queue}\"}}"));
    let announcements = status["home_assistant"]["waiting"].as_u64().unwrap();
    assert_eq!(waiting.map(|queue| figure("depth", queue) as u64), [3, 1, 1, announcements]);
    for queue in waiting {
        let age = figure("oldest_seconds", queue);
        assert!(0.0 < age && age <= sample(&text, "uptime_seconds") + 1.0, "{queue}: {age}");
    }
    for queue in ["commands", "device_subscriptions", "dead_letters", "local_acks", "site_links"] {
        let figures = ["depth", "dropped_total", "oldest_seconds"].map(|it| figure(it, queue));
        assert_eq!(figures.map(|it| it.to_string()), ["0"; 3], "{queue}");
    }
}

#[test]
fn a_silent_device_and_a_noisy_bus_are_named() {
    let site = Site::new("", "");
    site.configure_alone(&format!("{HTTP}{BOARD}offline_after = '100ms'"));
    let gateway = Gateway::start(&site);
    gateway.status_when(|it| it["buses"][0]["port"].is_string());
    for number in 0..3 {
        let mut damaged = heartbeats(number..number + 1);
        damaged[6] ^= 1;
        site.line.write(&[damaged, alarm(number as u16)].concat());
    }
    let status = gateway.status_when(|it| {
        it["devices"][0]["messages"] == 3 && it["devices"][2]["state"] == "offline"
    });
    let wanted = [
        "The device bms has not been heard since the start.",
        "The bus board has had 3 bad checksums",
    ];
    assert_says(&status["problems"].to_string(), &wanted, &[]);
    let last = json!({"message": "alarm", "point": "alarm", "value": 2});
    assert_has(&status["devices"][0]["values"][0], &last);
    let text = metrics(&site, &gateway);
    assert!(text.contains("ampgate_bus_errors_total{bus=\"board\",kind=\"bad_checksums\"} 3\n"));
    // Neither is the gateway's own fault.
    assert_eq!(curl(&gateway.url("/healthz"), &[]).code, 200);
}

#[test]
fn the_health_check_fails_while_the_disk_does() {
    let proxy = Proxy::cut_off();
    let site = Site::new(&proxy.url(), &format!("{HTTP}{BOARD}"));
    site.tell_shim("errno", &libc::ENOSPC.to_string());
    let gateway = Gateway::of(Process::spawn(&mut site.shimmed()));
    gateway.status_when(|it| it["buses"][0]["port"].is_string());
    site.line.write(&alarm(1));
    let status = gateway.status_when(|it| it["problems"][0]["problem"] == "storage_failing");
    assert!(status["problems"][0]["what"].as_str().unwrap().contains("No space left"), "{status}");
    assert_eq!(curl(&gateway.url("/healthz"), &[]).code, 503);
    site.ask("status", &["--check"]).assert_failed(1, "No space left");
    std::fs::remove_file(site.path("errno")).unwrap();
    wait_until(|| curl(&gateway.url("/healthz"), &[]).code == 200);
}

#[test]
fn the_gateway_reports_on_itself_as_a_device() {
    let settings = "health_interval = '1s'\n[[topic]]\nname = 'health'\ncount = 1";
    let (_broker, mut sub, site) = connected(&format!("{settings}{BOARD}offline_after = '100ms'"));
    let _gateway = site.start();
    let mut next = |point: &str| sub.find(|it| it["device"] == "ampgate" && it["point"] == point);
    let uptime = next("uptime");
    assert!(uptime["value"].as_u64() >= Some(1) && uptime["unit"] == "s", "{uptime}");
    assert_eq!((&uptime["topic"], &uptime["message"]), (&json!("health"), &json!("health")));
    while next("devices_offline")["value"] != 1 {}
    assert_eq!(next("lost")["value"], 0);
    while next("connections")["value"] != 1 {}
}

#[test]
fn the_estimate_counts_the_gateways_reports() {
    let cost = |settings: &str| {
        let cost =
            Site::new("mqtt://broker", settings).ask("check", &["--json"]).objects().pop().unwrap();
        ["publishes_per_day", "bytes_per_month"].map(|key| cost[key].as_u64().unwrap())
    };
    let ([publishes, bytes], [none, pings]) = (cost(""), cost("health_interval = '0s'"));
    assert_eq!((publishes, none), (96, 0));
    // Each report takes the place of a ping.
    assert!((200_000..1_000_000).contains(&(bytes - pings)), "{bytes} against {pings}");
}

#[test]
fn a_reload_starts_and_changes_the_page_and_the_reports_and_shows_how_it_went() {
    let (broker, mut sub, site) = connected(BOARD);
    let mut process = site.start();
    let reports = "health_interval = '1s'\n[[topic]]\nname = 'health'\ncount = 1\n";
    let ems = BOARD.split("[[device]]\nname = 'pcs'").next().unwrap();
    site.configure(&broker.url(), &format!("{reports}{HTTP}{ems}"));
    process.reload();
    let mut gateway = Gateway::of(process);
    assert_eq!(gateway.status_when(|_| true)["devices"].as_array().unwrap().len(), 1);
    sub.until(|it| it["device"] == "ampgate" && it["point"] == "uptime");

    // The server is left alone, so it keeps the port that it was given.
    site.configure(&broker.url(), &format!("{reports}{HTTP}{ems}[storage]\nmax_size = '1MiB'"));
    gateway.process.reload();
    site.configure(&broker.url(), "misspelt = 1");
    gateway.process.reload();
    let problems = gateway.status_when(|_| true)["problems"].to_string();
    assert_says(&problems, &["cannot apply storage.max_size", "misspelt"], &[]);

    site.configure(&broker.url(), &format!("{HTTP}hosts = ['ess.example.com']"));
    gateway.process.reload();
    let mut gateway = Gateway::of(gateway.process);
    assert_eq!(curl(&gateway.url("/"), &["--header", "Host: ess.example.com"]).code, 200);
    site.configure(&broker.url(), "");
    gateway.process.reload();
    wait_until(|| site.status()["http"].is_null());
}
