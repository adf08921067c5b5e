//! Commands that are malformed, too large or too many.

use super::{COMMANDS, Rig, WRITABLE, command};
use crate::support::{Sub, alarm, wait_until};

fn counter(rig: &Rig, name: &str) -> u64 {
    rig.site.status()["commands"][name].as_u64().unwrap()
}

fn assert_an_alarm_arrives(rig: &Rig, sub: &mut Sub, code: u16) {
    rig.site.line.write(&alarm(code));
    sub.until(|reading| reading["point"] == "alarm" && reading["value"] == code);
}

#[test]
fn malformed_commands_get_a_result_or_a_count() {
    let mut rig = Rig::new("tcp");
    let _gateway = rig.start();
    let nameless =
        [&b""[..], b"\xFF\xFE", b"[]", b"{\"id\":7}", &[b'['; 4000], &vec![b' '; 100_000]];
    for payload in nameless {
        rig.broker.publish(COMMANDS, payload);
        rig.broker.publish("ampgate/home/command", payload);
    }
    rig.send(&command("a\n\"b", "limit", "40"));
    assert_eq!(
        rig.result("a\n\"b", "rejected")["reason"],
        "value must be a number, without quotes"
    );
    assert_eq!(counter(&rig, "malformed"), 12);
    rig.assert_no_write();
}

#[test]
fn a_command_too_large_to_take_costs_no_telemetry_even_if_it_is_retained() {
    for (version, flags) in [("3.1.1", &[][..]), ("3.1.1", &["-r"]), ("5", &["-r"])] {
        let mut rig = Rig::new("tcp");
        let mut sub = Sub::start(&rig.broker.url());
        rig.configure(&format!("version = '{version}'"), WRITABLE);
        let mut gateway = rig.start();
        rig.broker.publish_with(flags, COMMANDS, &vec![b'x'; 1 << 20]);
        if version == "3.1.1" {
            wait_until(|| counter(&rig, "malformed") > 0);
        }
        if (version, flags.len()) == ("3.1.1", 1) {
            gateway.logged("oversized messages keep coming");
        } else {
            if version == "3.1.1" {
                rig.broker.process.logged(COMMANDS);
            }
            rig.send(&command("next", "limit", 40));
            rig.result("next", "applied");
        }
        assert_an_alarm_arrives(&rig, &mut sub, 1);
        assert!(counter(&rig, "malformed") <= 2);
    }
}

#[test]
fn a_flood_is_accounted_for_and_telemetry_overtakes_its_results() {
    let mut rig = Rig::new("tcp");
    let mut sub = Sub::start(&rig.broker.url());
    rig.configure("max_rate = 5", WRITABLE);
    let _gateway = rig.start();
    let odd_limit = |id: u32| command(&id.to_string(), "limit", id % 100 * 2 + 1);
    let lines = (0..3000).map(|id| odd_limit(id).to_string() + "\n");
    rig.broker.publish_lines(COMMANDS, &lines.collect::<String>());
    assert_an_alarm_arrives(&rig, &mut sub, 1);
    wait_until(|| {
        ["applied", "rejected", "dropped"].map(|name| counter(&rig, name)).iter().sum::<u64>()
            == 3000
    });
    assert_an_alarm_arrives(&rig, &mut sub, 2);
    // Any command of the flood may have been dropped, its last one too.
    rig.send(&command("afterwards", "limit", 100));
    sub.until(|reading| reading["point"] == "limit" && reading["value"] == 100);
    assert!(counter(&rig, "results_waiting") > 500);
}
