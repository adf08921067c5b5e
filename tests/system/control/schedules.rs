//! Several values, modes, releases and schedules, from upstream and from the command line.

use serde_json::json;

use super::{Rig, date};
use crate::support::devices::sim;
use crate::support::{Site, Sub, curl, has_problem, problem, wait_until};

#[test]
fn several_values_are_written_in_order_and_released_in_reverse() {
    let mut rig = Rig::new("tcp");
    let _gateway = rig.start();
    let set = rig.site.ask("set", &["inverter", "stored", "3", "limit", "40", "--hold=10m"]);
    assert_eq!(set.stdout[..2], ["applied: inverter/stored is 3", "applied: inverter/limit is 40"]);
    assert!(set.stdout[2].starts_with("it is held for ") && set.stdout[2].contains(", until 2"));
    let release = rig.site.ask("set", &["--release", "inverter"]);
    assert_eq!(release.stdout, ["released: all points of inverter"]);
    let writes = [0; 4].map(|_| rig.inverter.next_write());
    assert_eq!(writes, ["6 901 3", "6 900 40", "6 900 20", "6 901 0"]);

    let bad = rig.site.ask("set", &["inverter", "limit", "40", "absent", "1", "stored", "10"]);
    bad.assert_failed(1, "rejected: stored: 10 is outside 0 to 9");
    rig.assert_no_write();
}

#[test]
fn a_slot_from_upstream_outlasts_a_kill_and_its_outcomes_reach_sub() {
    let mut rig = Rig::new("tcp");
    let mut sub = Sub::with(&rig.broker.url(), &["--events"]);
    let gateway = rig.start();
    let slot = |start| json!({"start": date(start), "duration": "10m", "values": {"limit": 40}});
    rig.send(
        &json!({"id": "s", "device": "inverter", "version": 7, "slots": [slot(0), slot(900)]}),
    );
    assert_eq!(rig.result("s", "scheduled"), json!({"id": "s", "status": "scheduled"}));
    assert_eq!(rig.result("s/1", "applied")["point"], "limit");
    drop(gateway);

    let _gateway = rig.start();
    wait_until(|| rig.site.status()["commands"]["applied"] == 1);
    let mistyped = ["inverter", "--slot", "2016-03-02T01:00:00Z,4h,limit=40"];
    rig.site.ask("schedule", &mistyped).assert_failed(2, "the stored schedule stays");
    let schedule = &rig.site.status()["schedules"][0];
    assert_eq!(
        (&schedule["slots_left"], &schedule["next"]["values"]),
        (&json!(2), &json!({"limit": 40}))
    );
    let cancel = rig.site.ask("schedule", &["inverter", "--cancel"]);
    assert_eq!(cancel.stdout, ["inverter: schedule 8, 0 slot(s) left"]);
    assert_eq!([0; 2].map(|_| rig.inverter.next_write()), ["6 900 40", "6 900 20"]);
    sub.until(|event| event["id"] == "s/1" && event["status"] == "reverted");
}

#[test]
fn true_is_only_for_a_flag() {
    let mut rig = Rig::new("tcp");
    let _gateway = rig.start();
    rig.site.ask("set", &["inverter", "limit", "true"]).assert_failed(1, "limit is no flag");
    let slot = rig.site.ask("schedule", &["inverter", "--slot", "now,1m,limit=true"]);
    slot.assert_failed(1, "slot 1: limit is no flag");
    rig.assert_no_write();
    let set = rig.site.ask("set", &["inverter", "flag", "true", "--ttl=2m"]);
    assert_eq!(set.stdout[0], "applied: inverter/flag is 1");
}

#[test]
fn a_slot_that_is_not_in_force_is_a_problem_and_schedules_are_counted() {
    let mut rig = Rig::new("tcp");
    rig.configure("", &format!("{}\n[http]\nlisten = '127.0.0.1:0'", super::WRITABLE));
    let _gateway = rig.start();
    rig.site.ask("schedule", &["inverter", "--slot", "now,10m,absent=1"]);
    let refused = problem(&rig.site, "slot_not_in_force");
    assert!(refused.contains("slot of inverter is not in force"), "{refused}");

    rig.site.ask("schedule", &["inverter", "--slot", "now,10m,limit=40"]);
    rig.site.ask("set", &["inverter", "limit", "30", "--ttl=2m"]);
    assert!(problem(&rig.site, "slot_overridden").contains("a command holds limit"));
    rig.site.ask("set", &["inverter", "limit", "--release"]);
    wait_until(|| rig.site.status()["schedules"][0]["obstacle"].is_null());
    assert!(
        !has_problem(&rig.site, "slot_not_in_force") && !has_problem(&rig.site, "slot_overridden")
    );

    let status = rig.site.status();
    let url = format!("http://{}/metrics", status["http"]["listening"].as_str().unwrap());
    let counted = "ampgate_commands_total{outcome=\"scheduled\"} 2\n";
    wait_until(|| curl(&url, &[]).body.contains(counted));
}

#[test]
fn each_inverter_that_is_simulated_charges_on_a_schedule_from_a_file_and_is_released() {
    for profile in
        ["deye-3ph-lv", "sungrow-sh", "goodwe-et", "huawei-sun2000", "solaredge", "sunspec"]
    {
        let (_sim, port) = sim(&["--profile", profile, "--port", "tcp://127.0.0.1:0"]);
        let site = Site::new("", "");
        site.save(
            "ampgate.toml",
            format!(
                "gateway = {{ id = 'home', data_dir = 'data', clock = 'trusted' }}\n\
                 bus = [{{ name = 'b', port = '{port}' }}]\n\
                 device = [{{ name = 'd', bus = 'b', profile = '{profile}', writable = ['battery_mode'] }}]"
            ),
        );
        let _gateway = site.start();
        let slot =
            json!({"start": date(0), "duration": "3h", "values": {"battery_mode": "charge"}});
        let file = site.save("night.json", format!("\u{FEFF}{:#}\r\n", json!({"slots": [slot]})));
        let stored = site.ask("schedule", &["d", &file]);
        assert!(stored.stdout[0].starts_with("d: schedule 1, 1 slot(s) left"), "{}", stored.stderr);
        wait_until(|| site.status()["commands"]["applied"] == 1);
        let release = site.ask("set", &["d", "battery_mode", "--release"]);
        assert_eq!(release.stdout, ["released: d/battery_mode is normal"], "{profile}");
    }
}
