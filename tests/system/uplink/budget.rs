//! The month's count and its budget, on real sockets.

use crate::support::{
    BOARD, FIRST, Site, alarm, assert_says, connected, has_problem, heartbeats, problem, wait_until,
};

fn used_bytes(site: &Site) -> u64 {
    site.status()["uplink"]["budget"]["used_bytes"].as_u64().unwrap()
}

#[test]
fn ahead_of_the_budget_data_waits_and_a_new_alarm_goes_before_one_that_repeats() {
    let settings =
        |budget: &str| format!("{budget}\n{BOARD}[device.report]\nalarm = {{ on_change = false }}");
    let (broker, mut sub, site) = connected(&settings("budget = '1MB'"));
    let gateway = site.start();
    let mut count = 0;
    wait_until(|| {
        site.line.write(&heartbeats(FIRST + count..FIRST + count + 1000));
        count += 1000;
        site.status()["uplink"]["budget"]["state"] != "on_pace"
    });
    assert_says(&problem(&site, "budget_ahead"), &["of its 1 MB", "the backlog waits"], &[]);
    assert!(!has_problem(&site, "uplink_down"));

    for _ in 0..200 {
        site.line.write(&[alarm(1), alarm(0)].concat());
    }
    site.line.write(&alarm(2));
    sub.find(|it| it["topic"] == "alarm" && it["seq"] == 401);
    assert_says(&site.ask("status", &[]).stdout.join("\n"), &["month: ", " of 1 MB used"], &[]);
    let before = used_bytes(&site);
    // It is ahead from 20 kB on. What the alarms add depends on how many share a publish.
    assert!((20_000..60_000).contains(&before), "{before}");

    // The count outlives the process, and goes on without a budget.
    gateway.stop();
    site.configure(&broker.url(), &settings(""));
    let _gateway = site.start();
    wait_until(|| used_bytes(&site) > before && site.status()["uplink"]["backlog"] == 0);
    assert_eq!(site.status()["uplink"]["lost"], 0);
}

#[test]
fn the_health_report_has_the_budget_and_the_month_s_use() {
    let (_broker, mut sub, site) =
        connected(&format!("budget = '1GB'\nhealth_interval = '1s'\n{BOARD}"));
    let _gateway = site.start();
    assert_eq!(sub.find(|it| it["point"] == "budget")["value"], 1_000_000_000);
    let reported = sub.find(|it| it["point"] == "month_used" && it["value"] != 0);
    assert!(reported["value"].as_u64().unwrap() <= used_bytes(&site));
    // There is none in the month's first hour.
    assert!(sub.find(|it| it["point"] == "month_forecast")["value"].is_null());
}
