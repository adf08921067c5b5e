//! Which of two commands for a point is the older.

use std::time::Duration;

use super::rig::{FACTORY, Rig};
use crate::control::Source;
use crate::model::{Action, Command, Moment, PointValue};

fn issue(rig: &mut Rig, id: &str, value: u16, seconds_ahead: i64) {
    let (issued, expires) = (rig.date(seconds_ahead), rig.date(1_000_000));
    let members =
        format!(r#""id":"{id}","value":{value},"issued":"{issued}","expires":"{expires}""#);
    rig.send(&members, Source::UplinkJson);
    rig.pass(1);
}

fn curtail(rig: &mut Rig, id: &str, alarm_came: Moment) {
    let command = Command {
        id: id.into(),
        device: "d".into(),
        action: Action::set("limit", PointValue::Number(0.into())),
        ttl: Some(Duration::from_secs(30)),
        ..Command::default()
    };
    rig.control.submit(command, Source::Consumer, Some(alarm_came), rig.now);
    rig.pass(1);
}

#[test]
fn a_command_from_the_future_shuts_out_no_other() {
    let mut rig = Rig::new("safe = 20", "");
    issue(&mut rig, "tomorrow", 30, 86_400);
    issue(&mut rig, "now", 40, 0);
    assert_eq!(rig.told(), ["tomorrow rejected", "now applied 40"]);
}

#[test]
fn a_clock_that_was_ahead_shuts_out_nothing_once_it_is_right() {
    let mut rig = Rig::new("safe = 20", "");
    rig.clock_error_ms = 86_400_000;
    issue(&mut rig, "wrong", 30, 0);
    rig.clock_error_ms = 0;
    issue(&mut rig, "right", 40, 0);
    assert_eq!(rig.told(), ["wrong applied 30", "right applied 40"]);
}

#[test]
fn the_safe_value_passes_whatever_was_issued_before_and_lets_no_older_command_in() {
    for (write, safe) in [("safe = 20", 20), ("", FACTORY)] {
        for seconds_ahead in [-600, 0, 86_400] {
            let mut rig = Rig::new(write, "");
            issue(&mut rig, "fast", 40, 60);
            issue(&mut rig, "stop", safe, seconds_ahead);
            issue(&mut rig, "delayed", 50, 30);
            let stop = format!("stop applied {safe}");
            assert_eq!(rig.told(), ["fast applied 40", &stop, "delayed rejected"]);
        }
    }
}

#[test]
fn an_alarm_gives_way_only_to_a_command_that_came_after_it() {
    let mut rig = Rig::new("safe = 20", "");
    let earlier = rig.clock();
    rig.pass(1);
    issue(&mut rig, "ahead", 40, 60);
    curtail(&mut rig, "earlier", earlier);
    let later = rig.clock();
    curtail(&mut rig, "later", later);
    assert_eq!(rig.told(), ["ahead applied 40", "earlier rejected", "later applied 0"]);
}
