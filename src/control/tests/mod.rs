mod battery;
mod built_in_modes;
mod device_subscriptions;
mod holds;
mod ordering;
mod places;
mod rig;
mod schedules;
mod sharing;
mod simulation;
mod transactions;
mod value_before;

use std::io::ErrorKind;

use rig::{FACTORY, Rig, configuration};

use super::Source;
use crate::field::requests::BusResponse;
use crate::storage::simulated::Mishap;

const HOLD: &str = r#","hold":"60s""#;

fn silence() -> BusResponse {
    BusResponse::Unavailable("the device does not answer".into())
}

#[test]
fn a_value_is_held_set_again_after_a_reset_and_then_undone() {
    for (write, safe) in [("safe = 20", 20), ("", FACTORY)] {
        let mut rig = Rig::new(write, "");
        rig.command("a", 40, HOLD);
        rig.pass(10);
        rig.command("b", 50, HOLD);
        rig.pass(10);
        rig.registers.insert(900, 3);
        rig.pass(49);
        assert_eq!(rig.value(), 50);
        rig.pass(1000);
        assert_eq!(rig.writes, [40, 50, 50, safe].map(|value| (900, value)));
        assert_eq!(rig.told(), ["a applied 40", "b applied 50", &format!("b reverted {safe}")]);
        assert_eq!(rig.control.deadline(), None);
    }
}

#[test]
fn without_a_hold_it_lasts_for_max_hold_unless_the_point_is_permanent() {
    for (site, after_a_minute, after_an_hour) in
        [("", 40, 20), ("max_hold = '30s'", 20, 20), ("permanent = true", 40, 40)]
    {
        let mut rig = Rig::new("safe = 20", site);
        rig.command("a", 30, r#","hold":"20s""#);
        rig.command("b", 40, "");
        rig.pass(60);
        assert_eq!(rig.value(), after_a_minute);
        rig.pass(3600);
        rig.cut_power(0);
        rig.pass(10);
        assert_eq!(rig.value(), after_an_hour);
    }
}

#[test]
fn what_must_not_be_written_is_not() {
    let mut rig = Rig::new("safe = 20", "max = 50");
    let (soon, past) = (rig.date(30), rig.date(-1));
    for (members, words) in [
        (format!(r#""value":51,"expires":"{soon}""#), "51 A is outside 0 to 50 A"),
        (format!(r#""value":-1,"expires":"{soon}""#), "is outside"),
        (format!(r#""value":40.5,"expires":"{soon}""#), "cannot hold 40.5 A exactly"),
        (format!(r#""value":1,"expires":"{soon}","hold":"16m""#), "hold must be 1ms to 15m"),
        (format!(r#""value":1,"expires":"{past}""#), "came after its deadline"),
        (format!(r#""value":1,"expires":"{soon}","point":"other""#), "d/other is not writable"),
        (format!(r#""value":1,"expires":"{past}","issued":"{soon}""#), "issued after it expires"),
        (r#""value":1,"ttl":"1s""#.into(), "give expires"),
        (r#""value":1"#.into(), "no deadline"),
    ] {
        rig.send(&format!(r#""id":"{}",{members}"#, rig.now.as_millis()), Source::UplinkJson);
        rig.pass(1);
        let result = rig.results.pop().unwrap();
        assert!(result.reason.contains(words), "{members}: {result:?}");
    }
    rig.clock_is_trusted = false;
    rig.command("unsure", 40, "");
    rig.send(r#""id":"local","value":41,"ttl":"5s""#, Source::SiteJson);
    rig.pass(1);
    assert_eq!(
        (rig.told(), rig.writes),
        (vec!["unsure rejected".into(), "local applied 41".into()], vec![(900, 41)])
    );
}

#[test]
fn a_crash_or_a_failure_at_any_step_ends_at_the_safe_value_and_a_repeat_writes_nothing() {
    for (write, safe) in [("safe = 20", 20), ("", FACTORY)] {
        for (step, seed) in (0..30).flat_map(|step| (0..12).map(move |seed| (step, seed))) {
            let mut rig = Rig::new(write, "");
            rig.command("a", 40, HOLD);
            if seed % 3 == 0 {
                for _ in 0..step {
                    rig.step();
                }
            } else {
                let mishap = if seed % 3 == 1 { Mishap::Halt } else { Mishap::Error };
                rig.disk.state().mishap = Some((step + 1, mishap));
                while rig.step() && !rig.disk.state().has_halted {}
                rig.disk.state().mishap = None;
            }
            let has_written = rig.writes.contains(&(900, 40));
            if seed < 3 {
                rig.kill()
            } else {
                rig.cut_power(seed + 100 * step)
            }
            rig.pass(5);
            assert!(rig.value() == safe || !has_written && rig.value() == FACTORY, "{step} {seed}");
            if has_written {
                let (writes, told) = (rig.writes.len(), rig.told());
                assert!(told.contains(&format!("a reverted {safe}")), "{step} {seed} {told:?}");
                rig.command("a", 40, HOLD);
                rig.pass(1);
                assert_eq!((rig.writes.len(), rig.results.len()), (writes, 1));
            }
        }
    }
}

#[test]
fn a_silent_device_is_tried_until_the_deadline_and_only_the_newest_command_is_written() {
    let mut rig = Rig::new("safe = 20", "");
    rig.trouble = Some(silence());
    rig.command("late", 30, HOLD);
    rig.pass(31);
    rig.command("old", 40, HOLD);
    rig.pass(5);
    rig.command("new", 50, HOLD);
    rig.pass(20);
    rig.trouble = None;
    rig.pass(5);
    rig.trouble = Some(silence());
    rig.pass(3600);
    assert_eq!(
        rig.control.status(rig.now).holds[0].obstacle.as_deref(),
        Some("the device does not answer")
    );
    rig.trouble = None;
    rig.pass(5);
    assert_eq!(rig.told(), ["late expired", "old rejected", "new applied 50", "new reverted 20"]);
    assert_eq!(rig.writes, [(900, 50), (900, 20)]);
}

#[test]
fn a_write_that_does_not_read_back_fails_and_a_register_that_cannot_be_read_goes_by_its_answer() {
    let mut rig = Rig::new("", "");
    rig.ignores_writes = true;
    rig.command("a", 40, HOLD);
    rig.pass(10);
    assert_eq!(rig.results[0].reason, "the device holds 77 A instead");
    assert_eq!(
        (rig.told(), rig.writes.len()),
        (vec!["a failed".into(), "a reverted 77".into()], 3 + 1)
    );

    for (write, told) in
        [("safe = 20", vec!["a applied 40", "a reverted 20"]), ("", vec!["a rejected"])]
    {
        let mut rig = Rig::new(write, "");
        rig.is_write_only = true;
        rig.command("a", 40, HOLD);
        rig.pass(100);
        assert_eq!(rig.told(), told);
    }
}

#[test]
fn a_command_that_was_issued_earlier_never_overwrites_a_later_one_across_a_restart_too() {
    let mut rig = Rig::new("safe = 20", "permanent = true");
    let issued = |rig: &Rig, seconds| format!(r#","issued":"{}""#, rig.date(seconds));
    let (older, newer) = (issued(&rig, -2), issued(&rig, -1));
    rig.command("newer", 50, &newer);
    rig.command("older", 40, &older);
    rig.pass(1);
    rig.cut_power(1);
    rig.command("older still", 30, &older);
    rig.pass(1);
    assert_eq!(rig.writes, [(900, 50)]);
}

#[test]
fn a_persistent_register_is_written_once_for_a_thousand_repeats_and_has_a_budget_that_outlasts_restarts()
 {
    let mut rig = Rig::new("safe = 20, persistent = true, daily_writes = 5", "");
    for count in 0..1000 {
        rig.command(&format!("same {count}"), 40, HOLD);
        rig.pass(1);
    }
    assert!(rig.writes.len() == 1 && rig.told().iter().all(|line| line.ends_with("applied 40")));
    assert!(rig.disk.state().syncs < 20);
    for count in 0..20 {
        rig.command(&format!("other {count}"), 41 + count % 2, HOLD);
        rig.pass(1);
        rig.clock_is_trusted = false;
        rig.cut_power(count.into());
        rig.pass(1);
        rig.clock_is_trusted = true;
    }
    assert_eq!(rig.writes.iter().filter(|&&(_, value)| value != 20).count(), 5);
    assert!(
        rig.value() == 20
            && rig.results.last().unwrap().reason == "its 5 writes of the day are used up"
    );
    rig.pass(86_400);
    rig.command("next day", 43, HOLD);
    rig.pass(1);
    assert_eq!(rig.value(), 43);
}

#[test]
fn a_disk_that_fails_or_hangs_rejects_commands_and_does_not_delay_the_safe_value() {
    for hangs in [false, true] {
        let mut rig = Rig::new("safe = 20", "");
        rig.command("a", 40, r#","hold":"2s""#);
        rig.pass(1);
        rig.disk_hangs = hangs;
        rig.disk.state().refuses_changes = Some(ErrorKind::ReadOnlyFilesystem);
        rig.command("b", 50, HOLD);
        rig.pass(1);
        assert_eq!(rig.value(), 40);
        rig.pass(1);
        assert_eq!(rig.value(), 20);
        rig.pass(10);
        assert!(rig.told().contains(&"b rejected".into()) && rig.writes.len() == 2);
    }
}

#[test]
fn a_start_that_cannot_read_its_leases_writes_the_safe_value() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |it| it.fill(0),
        |it| it.truncate(9),
        |it| it.iter_mut().step_by(40).for_each(|byte| *byte ^= 1),
    ];
    for damage in damages.map(Some).into_iter().chain([None]) {
        let mut rig = Rig::new("safe = 20", "");
        rig.command("a", 40, HOLD);
        rig.pass(1);
        match damage {
            Some(damage) => {
                rig.disk.tamper("journal-1", damage);
                rig.disk.tamper("leases", damage);
            }
            None => rig.disk_hangs = true,
        }
        rig.kill();
        rig.pass(if rig.disk_hangs { 31 } else { 4 });
        assert_eq!(rig.value(), 20);
    }
}

#[test]
fn a_stop_a_reload_and_a_start_without_the_permission_each_restore_the_sites_safe_value() {
    let endings: [fn(&mut Rig); 4] = [
        |rig| rig.control.stop(rig.now),
        |rig| rig.control.configure(&configuration("safe = 20", None), rig.now),
        |rig| {
            rig.control.configure(&configuration("safe = 20", Some("safe = 10, max = 30")), rig.now)
        },
        |rig| {
            rig.config = configuration("safe = 20", None);
            rig.kill();
        },
    ];
    for end in endings {
        let mut rig = Rig::new("safe = 20", "safe = 10");
        rig.command("a", 40, HOLD);
        rig.pass(1);
        end(&mut rig);
        rig.command("b", 50, HOLD);
        rig.pass(1);
        assert!(rig.control.has_released_leases() && rig.control.is_saved());
        assert_eq!(rig.writes, [(900, 40), (900, 10)]);
    }
}

#[test]
fn a_watchdog_is_fed_before_the_write_and_for_as_long_as_the_hold() {
    let mut rig = Rig::new(
        "safe = 20, watchdog = { register = 1, value = 60, period = '25s' }, repeat = '40s'",
        "",
    );
    rig.command("a", 40, HOLD);
    rig.pass(1000);
    assert_eq!(rig.writes, [(1, 60), (900, 40), (1, 60), (900, 40), (1, 60), (900, 20)]);
}

#[test]
fn results_wait_for_upstream_through_a_restart_and_a_flood_pushes_none_out() {
    let mut rig = Rig::new("safe = 20", "");
    rig.command("a", 40, HOLD);
    rig.pass(1);
    for count in 0..5000 {
        rig.command(&count.to_string(), 999, "");
        rig.step();
    }
    rig.pass(1);
    rig.kill();
    rig.command("a", 40, HOLD);
    rig.pass(1);
    let mut upstream = Vec::new();
    while let Some((_, result)) = rig.control.next_result(rig.now) {
        upstream.push(format!("{} {}", result.id, result.status));
        rig.control.confirm_result(rig.now);
    }
    assert_eq!(
        (&upstream[..2], upstream.len()),
        (&["a applied".to_owned(), "a reverted".into()][..], 2 + 256 + 1)
    );
    assert!(rig.writes.len() == 2 && rig.disk.sizes().iter().all(|(_, bytes)| *bytes < 500_000));
    rig.pass(1);
    rig.kill();
    rig.pass(1);
    assert!(rig.control.next_result(rig.now).is_none());
}

#[test]
fn a_busy_device_costs_a_command_one_write_of_the_budget() {
    let mut rig = Rig::new("safe = 20, persistent = true, daily_writes = 2", "");
    rig.is_too_busy_to_write = true;
    rig.command("a", 40, HOLD);
    rig.pass(20);
    rig.is_too_busy_to_write = false;
    rig.pass(5);
    rig.command("b", 41, HOLD);
    rig.command("c", 42, HOLD);
    rig.pass(1);
    assert_eq!(rig.told(), ["a applied 40", "b applied 41", "c rejected"]);
}

#[test]
fn a_result_that_was_told_of_a_write_is_the_same_after_a_power_cut() {
    for seed in 0..20 {
        let mut rig = Rig::new("safe = 20", "");
        rig.command("a", 40, HOLD);
        while rig.results.is_empty() {
            rig.step();
        }
        rig.cut_power(seed);
        rig.command("a", 40, HOLD);
        rig.pass(1);
        assert_eq!(rig.told(), ["a applied 40", "a applied 40", "a reverted 20"], "{seed}");
    }
}
