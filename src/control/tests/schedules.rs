//! Schedules and their slots.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

use super::battery::{BUDGET, DISCHARGE, FLOOR, FORCED, LIMIT, POWER, TIMER, configuration};
use super::rig::Rig;
use super::silence;
use crate::control::{Obstacle, Source};
use crate::storage::Disk;

const CHARGE: &str = r#""battery_mode":"charge""#;
const HOLD: &str = r#""battery_mode":"hold""#;
const LIMIT_40: &str = r#""limit":40"#;
const HOUR_MS: i64 = 3_600_000;

/// A rig whose one slot has held the limit for 10 of its 100 seconds.
fn in_a_slot() -> Rig {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 100, LIMIT_40)]);
    rig.pass(10);
    assert_eq!(rig.heard(), ["s1 scheduled", "s1/1 applied 40"]);
    rig
}

#[test]
fn slots_run_in_the_order_of_their_times_and_neighbours_hand_over_without_going_back() {
    let mut rig = Rig::battery();
    rig.schedule(7, &[(200, 100, HOLD), (100, 100, CHARGE), (-50, 10, HOLD)]);
    rig.pass(99);
    let status = serde_json::to_string(&rig.control.schedules()).unwrap();
    let next = r#"{"start":1772366500,"end":1772366600,"values":{"battery_mode":"charge"}}"#;
    let expected =
        format!(r#"[{{"device":"d","version":7,"slots_left":2,"running":null,"next":{next}}}]"#);
    assert_eq!((status, rig.writes.len()), (expected, 0));
    rig.pass(202);
    let forced: Vec<u16> = rig.writes.iter().filter(|it| it.0 == FORCED).map(|it| it.1).collect();
    assert_eq!((forced, rig.changed()), (vec![2, 1, 0], vec![]));
    assert_eq!(
        rig.heard(),
        [
            "s7 scheduled",
            "s7/3 expired",
            "s7/2 applied charge",
            "s7/1 applied hold",
            "s7/1 reverted normal"
        ]
    );
    rig.pass(10);
    assert_eq!(rig.control.deadline(), None);
}

#[test]
fn a_bad_schedule_is_rejected_whole_and_leaves_the_stored_one() {
    let mut rig = in_a_slot();
    let many: Vec<_> = (0..BUDGET as i64).map(|at| (200 + 60 * at, 30, LIMIT_40)).collect();
    let tomorrow: Vec<_> = (0..=BUDGET as i64).map(|at| (90_000 + 60 * at, 30, CHARGE)).collect();
    for (version, slots, words) in [
        (2, &[(200, 60, CHARGE), (500, 9, HOLD), (259, 60, LIMIT_40)][..], "slots 1 and 3 overlap"),
        (3, &[(200, 60, CHARGE), (300, 60, r#""limit":101"#)], "slot 2: 101 is outside 0 to 100"),
        (4, &[(200, 14_401, LIMIT_40)], "slot 1: its duration is above 4h, the max_hold of limit"),
        (5, &[(200, 0, LIMIT_40)], "slot 1: its duration is zero"),
        (6, &[(200, 60, r#""other":1"#)], "slot 1: d/other is not writable"),
        (7, &many, "limit past its budget of 12 writes a day, of which 1 are used"),
        (8, &tomorrow, "battery_mode past its budget"),
    ] {
        rig.schedule(version, slots);
        rig.pass(1);
        let result = rig.results.pop().unwrap();
        assert!(
            result.status.to_string() == "rejected" && result.reason.contains(words),
            "{result:?}"
        );
    }
    rig.ask("same", r#""version":1,"slots":[]"#);
    rig.ask("unnumbered", r#""slots":[]"#);
    rig.pass(1);
    assert_eq!(rig.heard(), ["same rejected", "unnumbered rejected"]);
    assert_eq!((rig.control.schedules()[0].version, rig.changed()), (1, vec![(LIMIT, 40)]));

    // Neighbours with one value cost one write.
    rig.schedule(9, &(0..96).map(|at| (200 + 900 * at, 900, CHARGE)).collect::<Vec<_>>());
    rig.pass(1);
    assert_eq!(rig.heard(), ["s9 scheduled", "s1/1 reverted 77"]);
}

#[test]
fn a_new_version_goes_on_with_a_running_value_and_an_empty_one_cancels_for_good() {
    let mut rig = in_a_slot();
    rig.schedule(2, &[(-10, 500, LIMIT_40), (600, 10, CHARGE)]);
    rig.pass(200);
    assert_eq!(rig.writes, [(LIMIT, 40)]);
    rig.schedule(3, &[]);
    rig.pass(1);
    assert_eq!(rig.results.last().unwrap().reason, "its schedule was replaced");
    rig.cut_power(1);
    rig.ask("old", r#""version":2,"slots":[]"#);
    rig.pass(1000);
    assert_eq!(rig.writes, [(LIMIT, 40), (LIMIT, 77)]);
    assert_eq!(rig.heard().last().unwrap(), "old rejected");
}

#[test]
fn a_command_wins_over_a_slot_which_then_goes_on_without_passing_through_the_safe_value() {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(10, 100, r#""limit":40,"floor":10"#)]);
    rig.ask("before", r#""point":"floor","value":11,"hold":"20s""#);
    rig.pass(15);
    assert_eq!(rig.changed(), [(LIMIT, 40), (FLOOR, 11)]);
    rig.ask("during", r#""point":"limit","value":30,"hold":"20s""#);
    rig.pass(25);
    rig.ask("long", r#""point":"limit","value":20,"hold":"1h""#);
    rig.pass(5);
    rig.ask("enough", r#""point":"limit","release":true"#);
    rig.pass(5);
    rig.ask("past the end", r#""point":"floor","value":12,"hold":"100s""#);
    rig.pass(70);
    assert_eq!(rig.changed(), [(FLOOR, 12)]);
    let limits: Vec<u16> = rig.writes.iter().filter(|it| it.0 == LIMIT).map(|it| it.1).collect();
    assert_eq!(limits, [40, 30, 40, 20, 40, 77]);
    let heard = rig.heard();
    for closing in ["before reverted 10", "during reverted 40", "long reverted 40"] {
        assert!(heard.iter().any(|line| line == closing), "{heard:?}");
    }
}

#[test]
fn normal_interrupts_a_slot_for_its_hold_and_a_release_ends_it_across_a_restart() {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 1000, CHARGE)]);
    rig.pass(5);
    rig.ask("pause", r#""point":"battery_mode","value":"normal","hold":"20s""#);
    rig.pass(19);
    assert_eq!(rig.changed(), []);
    rig.pass(5);
    assert_eq!(rig.registers[&FORCED], 2);
    rig.ask("end", r#""point":"battery_mode","release":true"#);
    rig.pass(5);
    rig.cut_power(1);
    rig.pass(100);
    assert_eq!(rig.changed(), []);
    assert!(
        rig.control.schedules()[0].obstacle.as_ref().unwrap().contains("has taken battery_mode")
    );
}

#[test]
fn a_slot_resumes_after_a_crash_without_a_write_and_after_a_stop_with_one() {
    let mut rig = in_a_slot();
    for seed in 0..20 {
        rig.cut_power(seed);
        rig.pass(1);
    }
    assert_eq!(rig.writes, [(LIMIT, 40)]);
    rig.control.stop(rig.now);
    rig.pass(10);
    assert!(rig.control.has_released_leases() && rig.changed().is_empty());
    rig.kill();
    rig.pass(59);
    assert_eq!(rig.changed(), [(LIMIT, 40)]);
    rig.pass(2);
    assert_eq!(rig.changed(), []);
}

#[test]
fn no_slot_starts_or_resumes_until_the_clock_is_trusted() {
    let mut rig = Rig::battery();
    let json = rig.schedule_json(1, &[(0, 100, LIMIT_40)]);
    rig.clock_is_trusted = false;
    rig.control.receive(json.as_bytes(), Source::UplinkJson, false, rig.now);
    for _ in 0..2 {
        rig.pass(10);
        assert_eq!(rig.changed(), []);
        rig.clock_is_trusted = true;
        rig.pass(1);
        assert_eq!(rig.changed(), [(LIMIT, 40)]);
        rig.clock_is_trusted = false;
        rig.cut_power(1);
    }
}

#[test]
fn a_clock_step_neither_stretches_nor_repeats_a_slot() {
    for is_rebooted in [false, true] {
        let mut rig = in_a_slot();
        rig.clock_error_ms = -HOUR_MS;
        rig.pass(1);
        if is_rebooted {
            rig.cut_power(1);
        }
        rig.pass(88);
        assert_eq!(rig.changed(), [(LIMIT, 40)]);
        rig.pass(2);
        assert_eq!(rig.changed(), []);
        rig.cut_power(2);
        rig.pass(4000);
        assert_eq!(rig.writes.len(), 2);
    }
    let mut rig = in_a_slot();
    rig.clock_error_ms = HOUR_MS;
    rig.pass(1);
    rig.clock_error_ms = 0;
    rig.pass(1);
    assert_eq!(rig.changed(), []);
}

#[test]
fn a_slot_that_has_ended_stays_so_if_the_power_fails_before_that_is_stored() {
    for seed in 0..5 {
        let mut rig = in_a_slot();
        rig.pass(89);
        rig.disk_hangs = true;
        rig.pass(2);
        assert_eq!(rig.changed(), []);
        (rig.disk_hangs, rig.clock_error_ms) = (false, -3000 - 20_000 * seed);
        rig.cut_power(seed as u64);
        rig.pass(200);
        assert_eq!(rig.writes.iter().filter(|&&write| write == (LIMIT, 40)).count(), 1);
        assert_eq!(rig.changed(), []);
    }
}

#[test]
fn a_clock_that_went_back_while_the_board_was_off_ends_the_running_slot_and_keeps_the_next() {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 800, LIMIT_40), (900, 10, r#""limit":30"#)]);
    rig.pass(600);
    rig.clock_error_ms = -HOUR_MS;
    rig.cut_power(1);
    rig.pass(5000);
    assert_eq!(rig.writes, [(LIMIT, 40), (LIMIT, 77), (LIMIT, 30), (LIMIT, 77)]);
}

/// Sends a schedule's JSON under another version, with `randomize`.
fn send_again(rig: &mut Rig, json: &str, version: u64, randomize: &str) {
    let members = format!(r#""version":{version},"randomize":"{randomize}""#);
    let json = json.replace(r#""version":1"#, &members).replace("s1", &format!("s{version}"));
    rig.control.receive(json.as_bytes(), Source::UplinkJson, false, rig.now);
}

#[test]
fn adding_randomize_neither_interrupts_a_running_slot_nor_repeats_one_that_has_ended() {
    for seconds in [5, 300, 610] {
        let mut rig = Rig::battery();
        let json = rig.schedule_json(1, &[(0, 600, LIMIT_40), (9000, 10, CHARGE)]);
        send_again(&mut rig, &json, 1, "0s");
        rig.pass(seconds);
        let undelayed = rig.control.slots().pop().unwrap().1.start;
        send_again(&mut rig, &json, 2, "1h");
        rig.pass(590_u64.saturating_sub(seconds));
        assert_eq!(rig.changed().is_empty(), seconds > 600);
        rig.pass(5000);
        assert_eq!(rig.writes, [(LIMIT, 40), (LIMIT, 77)]);
        let next = rig.control.schedules().remove(0);
        assert_eq!(next.version, 2);
        assert!(seconds != 300 || next.next.unwrap().start > undelayed);
    }
}

#[test]
fn dropping_randomize_does_not_end_a_slot_that_runs_late() {
    let mut rig = Rig::battery();
    let json = rig.schedule_json(1, &[(0, 10, LIMIT_40)]);
    send_again(&mut rig, &json, 1, "1h");
    while rig.changed().is_empty() {
        rig.pass(1);
    }
    assert!(rig.now.as_millis() > 10_000);
    send_again(&mut rig, &json, 2, "0s");
    rig.pass(5);
    assert_eq!((rig.control.schedules()[0].version, rig.writes), (2, vec![(LIMIT, 40)]));
}

#[test]
fn a_fault_is_told_from_a_command_and_from_writes_that_are_on_their_way() {
    let cause = |rig: &Rig| rig.control.schedules().pop().and_then(|it| it.cause);
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 1000, CHARGE)]);
    while rig.step() {
        assert!(matches!(cause(&rig), None | Some(Obstacle::Writing)), "{:?}", cause(&rig));
    }
    assert!(cause(&rig).is_none() && rig.registers[&FORCED] == 2);
    rig.ask("c", r#""point":"battery_mode","value":"normal","hold":"20s""#);
    rig.pass(5);
    assert!(matches!(cause(&rig), Some(Obstacle::Command(_))));
    rig.read_only = Some(FORCED);
    rig.pass(30);
    assert!(matches!(cause(&rig), Some(Obstacle::Fault(_))));
}

#[test]
fn a_command_over_a_slot_gets_its_closing_result_after_a_kill() {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 1000, CHARGE)]);
    rig.pass(5);
    rig.ask("c", r#""point":"battery_mode","value":"hold","hold":"10m""#);
    rig.pass(5);
    rig.kill();
    rig.pass(5);
    let upstream = rig.upstream();
    assert!(upstream.contains(&"c reverted".to_owned()), "{upstream:?}");
    assert_eq!(rig.changed(), [(POWER, 2500), (FORCED, 2), (TIMER, 60)]);
}

#[test]
fn a_slot_goes_back_in_reverse_after_a_kill_near_its_end_or_with_a_silent_device() {
    for silent_seconds in 0..14 {
        let mut rig = Rig::battery();
        rig.schedule(1, &[(0, 5, CHARGE)]);
        rig.pass(4);
        rig.trouble = Some(silence());
        rig.kill();
        rig.pass(silent_seconds);
        rig.trouble = None;
        rig.pass(30);
        assert_eq!(rig.writes[3..], [(FORCED, 0), (POWER, 100), (TIMER, 0)], "{silent_seconds}");
    }
}

#[test]
fn a_slot_waits_for_a_silent_device_and_its_outcome_for_the_uplink_through_a_restart() {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 100, CHARGE), (200, 500, HOLD)]);
    rig.trouble = Some(silence());
    rig.pass(400);
    assert!(rig.results[1].reason.contains("does not answer"), "{:?}", rig.results);
    rig.trouble = None;
    rig.pass(10);
    assert_eq!(rig.changed(), [(FORCED, 1), (DISCHARGE, 0)]);
    rig.pass(300);
    rig.cut_power(1);
    rig.pass(1);
    assert_eq!(rig.upstream(), ["s1 scheduled", "s1/1 expired", "s1/2 applied", "s1/2 reverted"]);
    let audit = rig.control.audit();
    assert_eq!((&*audit[2].source, audit[2].text.as_deref()), ("schedule", Some("hold")));
}

#[test]
fn a_slot_that_the_device_refuses_is_reported_once_and_tried_at_growing_pauses() {
    let mut rig = Rig::battery();
    rig.read_only = Some(FORCED);
    rig.schedule(1, &[(0, 10_800, CHARGE)]);
    rig.pass(10_900);
    assert_eq!(rig.heard().iter().filter(|line| *line == "s1/1 failed").count(), 1);
    assert_eq!(rig.writes.iter().filter(|&&write| write == (POWER, 2500)).count(), 6);
    assert_eq!(rig.changed(), []);
}

#[test]
fn a_point_that_a_reload_takes_away_does_not_stop_the_slots_others_after_a_restart_either() {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 100, r#""limit":40,"battery_mode":"charge""#)]);
    rig.pass(5);
    rig.config = configuration("{ point = 'battery_mode', parameters = { charge_power = 900 } }");
    rig.control.configure(&rig.config, rig.now);
    for _ in 0..2 {
        rig.pass(5);
        assert_eq!(rig.changed(), [(POWER, 900), (FORCED, 2), (TIMER, 60)]);
        assert_eq!(rig.heard().iter().filter(|line| *line == "s1/1 rejected").count(), 1);
        assert!(rig.control.schedules()[0].obstacle.as_ref().unwrap().contains("not writable"));
        rig.control.stop(rig.now);
        rig.pass(1);
        rig.kill();
    }
}

#[test]
fn a_short_slot_says_what_kept_it_and_an_earlier_slots_stuck_register_does_not_keep_it() {
    let mut rig = Rig::battery();
    rig.schedule(1, &[(0, 5, HOLD), (10, 5, CHARGE), (20, 5, HOLD)]);
    rig.registers.insert(DISCHARGE, 101);
    rig.pass(8);
    assert!(rig.results[1].reason.contains("the device shows 101"), "{:?}", rig.results);
    rig.registers.insert(DISCHARGE, 90);
    rig.pass(4);
    rig.read_only = Some(POWER);
    rig.pass(20);
    assert_eq!(rig.heard().last().unwrap(), "s1/3 applied hold");
    assert_eq!(rig.changed(), [(POWER, 2500), (TIMER, 60)]);
}

#[test]
fn a_schedule_that_cannot_be_stored_is_rejected_and_never_runs() {
    let mut rig = Rig::battery();
    rig.pass(1);
    rig.disk.state().refuses_changes = Some(ErrorKind::StorageFull);
    rig.schedule(1, &[(0, 1000, CHARGE)]);
    rig.pass(5);
    rig.disk.state().refuses_changes = None;
    rig.pass(100);
    rig.kill();
    rig.pass(5);
    assert_eq!((rig.heard(), rig.writes), (vec!["s1 rejected".into()], vec![]));
}

#[test]
fn a_random_delay_differs_between_runs_keeps_the_duration_and_outlasts_a_restart() {
    let (mut rig, mut delays) = (Rig::battery(), BTreeSet::new());
    for version in 1..=20 {
        let start = rig.clock().unix_ms / 1000 + 100;
        let json = rig.schedule_json(version, &[(100, 50, CHARGE)]);
        let json = json.replace(r#""slots""#, r#""randomize":"60s","slots""#);
        rig.control.receive(json.as_bytes(), Source::UplinkJson, false, rig.now);
        rig.pass(1);
        let slot = rig.control.slots().remove(0).1;
        rig.kill();
        rig.pass(1);
        assert_eq!((rig.control.slots()[0].1.start, slot.end), (slot.start, slot.start + 50));
        delays.insert(slot.start - start);
    }
    assert!(delays.len() > 10 && delays.iter().all(|delay| (0..=61).contains(delay)), "{delays:?}");
}

/// `tests/fixtures/README.md` says what is in it.
#[test]
#[expect(clippy::disallowed_methods, reason = "it reads a fixture")]
fn a_stored_schedule_opens_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/schedule-1/control-v1");
    let mut rig = Rig::battery();
    let held = [(LIMIT, 40), (POWER, 2500), (FORCED, 2), (TIMER, 60)];
    rig.registers.extend(held);
    rig.clock_error_ms = 20_000;
    for file in folder.read_dir().unwrap().map(Result::unwrap) {
        let bytes = std::fs::read(file.path()).unwrap();
        rig.disk.write(file.file_name().to_str().unwrap(), 0, &bytes).unwrap();
    }
    rig.boot += 1;
    rig.pass(79);
    assert_eq!((rig.changed(), rig.writes.len()), (held.into(), 0));
    let owed = ["s7 scheduled", "s7/1 expired", "s7/2 applied", "r applied", "s7/2 reverted"];
    assert_eq!(rig.upstream()[..5], owed);
    rig.pass(102);
    assert_eq!(rig.changed(), [(FLOOR, 0)]);
    rig.pass(100);
    assert_eq!(rig.changed(), []);
}
