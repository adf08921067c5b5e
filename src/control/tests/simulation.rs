//! Schedules, modes and commands among power cuts, silent devices and clock steps.
//!
//! Whenever the gateway and the device are up and no slot or hold is open, the device has its first
//! values. No persistent register passes its budget, no slot comes back, and each has an outcome.

use super::battery::{
    BUDGET, DISCHARGE, FIRST, FLOOR, FORCED, LIMIT, POWER, WRITABLE, configuration,
};
use super::rig::Rig;
use super::silence;
use crate::control::Source;
use crate::storage::simulated::Mishap;

/// The floor of a slot is this and its number, so the device's writes tell which slot ran.
const SLOT_FLOOR: u16 = 50;
/// Covers the longest pause before a safe value is tried again.
const SETTLING_SECONDS: u64 = 15;

fn slot_values(number: u16, more: &str) -> String {
    format!(r#""floor":{}{more}"#, SLOT_FLOOR + number)
}

/// Checks what must hold once the gateway and the device have been up for a moment.
#[track_caller]
fn assert_settled(rig: &Rig, case: &str) {
    let holds = rig.control.status(rig.now).holds;
    let has_slot = rig.control.schedules().iter().any(|it| it.running.is_some());
    assert!(
        !holds.is_empty() || has_slot || rig.changed().is_empty(),
        "{case}: {:?}",
        rig.changed()
    );
    assert!(holds.iter().all(|hold| hold.obstacle.is_none()), "{case}: {holds:?}");
    for (address, first) in FIRST {
        // The way back is exempt from the budget.
        let writes = rig.writes.iter().filter(|it| it.0 == address && it.1 != first).count();
        let is_persistent = [LIMIT, POWER, FORCED, DISCHARGE].contains(&address);
        assert!(!is_persistent || writes <= BUDGET, "{case}: {writes} writes to {address}");
    }
    let slots = rig.writes.iter().filter(|it| it.0 == FLOOR && it.1 > SLOT_FLOOR);
    assert!(slots.is_sorted(), "{case}: {:?}", rig.writes);
}

/// Lets all end, and checks that upstream has heard of each slot of a stored schedule.
#[track_caller]
fn assert_ends_well(rig: &mut Rig, slots: u16, seconds: u64, case: &str) {
    rig.pass(seconds);
    assert_settled(rig, case);
    assert_eq!(rig.changed(), [], "{case}");
    assert!(
        rig.control.status(rig.now).holds.is_empty() && rig.control.slots().is_empty(),
        "{case}"
    );
    let upstream = rig.upstream();
    let is_stored = !rig.control.schedules().is_empty();
    assert!(is_stored || !upstream.contains(&"s1 scheduled".to_owned()), "{case}");
    for number in (1..=slots).filter(|_| is_stored) {
        let is_outcome =
            |it: &String| it.starts_with(&format!("s1/{number} ")) && !it.ends_with("reverted");
        assert!(upstream.iter().any(is_outcome), "{case}: slot {number} in {upstream:?}");
    }
}

#[test]
fn a_power_cut_at_any_step_of_two_slots_and_a_command_ends_on_the_first_values() {
    let config = configuration(WRITABLE);
    let slots = [
        (1, 4, &*slot_values(1, r#","battery_mode":"charge""#)),
        (5, 3, &*slot_values(2, r#","battery_mode":"hold""#)),
    ];
    // A step is a request on the bus or a job on the disk, or else one operation within a job.
    for is_within_job in [false, true] {
        for cut_at in 1.. {
            let mut rig = Rig::battery_with(config.clone());
            rig.schedule(1, &slots);
            rig.disk.state().mishap = is_within_job.then_some((cut_at, Mishap::Halt));
            let (mut steps, mut has_commanded) = (0, false);
            let is_cut = |rig: &Rig, steps| {
                if is_within_job { rig.disk.state().has_halted } else { steps == cut_at }
            };
            while rig.now.as_millis() < 10_000 && !is_cut(&rig, steps) {
                if rig.now.as_millis() >= 3000 && !std::mem::replace(&mut has_commanded, true) {
                    rig.ask("c", r#""values":{"battery_mode":"hold","limit":40},"hold":"500ms""#);
                }
                if rig.step() {
                    steps += 1;
                } else {
                    rig.now = rig.now + std::time::Duration::from_millis(100);
                }
            }
            if !is_cut(&rig, steps) {
                assert!(cut_at > 50, "only {cut_at} steps");
                break;
            }
            rig.disk.state().mishap = None;
            rig.cut_power(cut_at);
            assert_ends_well(&mut rig, 2, 30, &format!("cut at {cut_at}, {is_within_job}"));
        }
    }
}

#[test]
fn whatever_happens_in_whatever_order_the_device_ends_on_its_first_values_within_its_budget() {
    let config = configuration(WRITABLE);
    let mut has_charged = 0;
    for seed in 0..30 {
        let (mut random, case) = (fastrand::Rng::with_seed(seed), format!("seed {seed}"));
        let mut rig = Rig::battery_with(config.clone());
        let kinds = [r#","battery_mode":"charge""#, r#","battery_mode":"hold","limit":30"#, ""];
        let values: Vec<String> =
            (1..=5).map(|it| slot_values(it, kinds[random.usize(..3)])).collect();
        let (mut slots, mut start) = (Vec::new(), 0);
        for values in &values {
            let seconds = random.u64(1..120);
            slots.push((start, seconds, values.as_str()));
            start += seconds as i64 + if random.bool() { 0 } else { random.i64(0..60) };
        }
        rig.schedule(1, &slots);
        for event in 0..40 {
            disturb(&mut rig, &mut random, event);
            for _ in 0..random.u32(..25) {
                rig.step();
            }
            if random.bool() {
                rig.pass(SETTLING_SECONDS);
                if rig.trouble.is_none() {
                    assert_settled(&rig, &case);
                }
            }
        }
        (rig.trouble, rig.clock_is_trusted) = (None, true);
        rig.clock_error_ms = 3_600_000;
        assert_ends_well(&mut rig, 5, 200, &case);
        has_charged += u32::from(rig.writes.contains(&(FORCED, 2)));
    }
    assert!(has_charged > 20, "{has_charged}");
}

/// One thing that a user, the device, the clock or the power supply may do.
fn disturb(rig: &mut Rig, random: &mut fastrand::Rng, event: u32) {
    let mode = ["normal", "hold", "charge"][random.usize(..3)];
    let members = match random.u32(..10) {
        0 => format!(r#""point":"battery_mode","value":"{mode}","hold":"20s""#),
        1 => format!(r#""values":{{"limit":{event},"battery_mode":"{mode}"}},"hold":"40s""#),
        2 => format!(r#""point":"limit","value":{event},"hold":"10s""#),
        3 => r#""point":"battery_mode","release":true"#.to_owned(),
        4 => return rig.trouble = Some(silence()),
        5 | 6 => return (rig.trouble, rig.clock_is_trusted) = (None, true),
        7 => return rig.clock_error_ms = random.i64(-200_000..100_000),
        _ => {
            rig.clock_is_trusted = random.u32(..4) > 0;
            return rig.cut_power(random.u64(..));
        }
    };
    let json = format!(r#"{{"id":"{event}","device":"d","ttl":"30s",{members}}}"#);
    rig.control.receive(json.as_bytes(), Source::SiteJson, false, rig.now);
}
