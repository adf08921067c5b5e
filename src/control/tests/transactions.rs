//! Several values in one command, modes, labels and releases.

use super::battery::{BUDGET, DISCHARGE, FLOOR, FORCED, LIMIT, POWER, TIMER, configuration};
use super::rig::Rig;
use super::silence;

/// Something that ends a hold.
type Ending = fn(&mut Rig);

const BOTH: &str = r#""values":{"limit":40,"floor":10},"hold":"60s""#;
const CHARGE: &str = r#""point":"battery_mode","value":"charge","hold":"3h""#;
const CHARGING: [(u16, u16); 3] = [(POWER, 2500), (FORCED, 2), (TIMER, 60)];

#[test]
fn values_are_written_in_order_and_go_back_together_in_reverse() {
    let mut rig = Rig::battery();
    rig.ask("a", r#""values":{"floor":"off","limit":40},"hold":"60s""#);
    rig.pass(59);
    assert_eq!(rig.heard(), ["a applied floor=off limit=40"]);
    rig.pass(2);
    assert_eq!(rig.writes, [(FLOOR, 0), (LIMIT, 40), (LIMIT, 77), (FLOOR, 5)]);
    assert_eq!(rig.heard(), ["a reverted 77", "a reverted 5"]);
    rig.pass(5);
    assert_eq!(rig.control.deadline(), None);
}

#[test]
fn one_bad_value_writes_nothing_even_if_only_the_device_or_the_budget_can_tell() {
    let mut rig = Rig::battery();
    for count in 0..BUDGET {
        rig.ask(&count.to_string(), &format!(r#""point":"limit","value":{count},"hold":"1s""#));
        rig.pass(2);
    }
    rig.writes.clear();
    for (values, words) in [
        (r#""floor":10,"limit":101"#, "limit: 101 is outside 0 to 100"),
        (r#""floor":10,"limit":"40""#, "limit: value must be a number"),
        (r#""floor":10,"battery_mode":"boost""#, "the choices are normal, hold, charge"),
        (r#""floor":10,"_power":1"#, "it is written as a part of battery_mode"),
        (r#""floor":10,"limit":40"#, "limit: its 12 writes of the day are used up"),
    ] {
        rig.ask(&values.replace('"', "'"), &format!(r#""values":{{{values}}}"#));
        rig.pass(1);
        let result = rig.results.pop().unwrap();
        assert!(
            result.status.to_string() == "rejected" && result.reason.contains(words),
            "{result:?}"
        );
    }
    assert_eq!(rig.writes, []);
}

#[test]
fn when_a_write_fails_the_others_go_back_to_their_earlier_holds_or_their_first_values() {
    let mut rig = Rig::battery();
    rig.read_only = Some(FLOOR);
    rig.ask("a", BOTH);
    rig.pass(2);
    assert_eq!(rig.results[0].reason, "floor: the device refuses it");
    assert_eq!(rig.heard(), ["a failed", "a reverted 5", "a reverted 77"]);
    assert!(rig.changed().is_empty() && rig.control.status(rig.now).holds.is_empty());

    rig.ask("earlier", r#""point":"limit","value":30,"hold":"20s""#);
    rig.ask("b", BOTH);
    rig.pass(19);
    assert_eq!(rig.changed(), [(LIMIT, 30)]);
    rig.pass(2);
    assert_eq!(rig.heard().last().unwrap(), "earlier reverted 77");
}

#[test]
fn a_later_command_never_ends_up_under_an_earlier_one() {
    let mut rig = Rig::battery();
    rig.ask("a", BOTH);
    rig.ask("b", r#""point":"floor","value":11"#);
    rig.pass(2);
    assert_eq!(rig.changed(), [(LIMIT, 40), (FLOOR, 11)]);

    let mut rig = Rig::battery();
    rig.trouble = Some(silence());
    rig.ask("a", BOTH);
    rig.pass(2);
    rig.ask("b", r#""point":"floor","value":11"#);
    rig.pass(2);
    rig.trouble = None;
    rig.pass(5);
    assert_eq!(rig.heard(), ["a rejected", "b applied 11"]);
    assert_eq!(rig.writes, [(FLOOR, 11)]);
}

#[test]
fn a_mode_is_its_writes_and_the_next_mode_keeps_only_what_it_needs() {
    let mut rig = Rig::battery();
    rig.ask("a", CHARGE);
    rig.pass(3600);
    assert_eq!(rig.writes, [(TIMER, 60), (POWER, 2500), (FORCED, 2)]);
    let holds = rig.control.status(rig.now).holds;
    assert_eq!((holds.len(), holds[0].label.as_deref()), (1, Some("charge")));
    rig.ask("b", r#""point":"battery_mode","value":"hold""#);
    rig.pass(2);
    assert_eq!(rig.changed(), [(FORCED, 1), (DISCHARGE, 0)]);
    rig.writes.clear();
    rig.pass(900);
    assert_eq!(rig.writes, [(FORCED, 0), (DISCHARGE, 90)]);
    assert_eq!(rig.heard(), ["a applied charge", "b applied hold", "b reverted normal"]);
}

#[test]
fn a_mode_that_fails_leaves_the_one_before_and_an_optional_write_may_be_refused() {
    let mut rig = Rig::battery();
    rig.ask("a", r#""point":"battery_mode","value":"hold""#);
    rig.pass(1);
    rig.read_only = Some(FORCED);
    rig.ask("b", CHARGE);
    rig.pass(5);
    assert_eq!(rig.changed(), [(FORCED, 1), (DISCHARGE, 0)]);
    assert_eq!(rig.control.status(rig.now).holds[0].label.as_deref(), Some("hold"));
    rig.read_only = Some(TIMER);
    rig.ask("c", CHARGE);
    rig.pass(5);
    assert_eq!(rig.changed(), CHARGING[..2]);
    assert_eq!(rig.heard(), ["a applied hold", "b failed", "c applied charge"]);
}

#[test]
fn normal_a_release_a_stop_a_reload_and_a_restart_each_put_a_mode_back_in_reverse() {
    let endings: [(Ending, &[&str]); 6] = [
        (|rig| rig.ask("b", r#""point":"battery_mode","value":"normal""#), &["b applied normal"]),
        (
            |rig| rig.ask("b", r#""point":"battery_mode","release":true"#),
            &["a reverted normal", "b applied normal"],
        ),
        (|rig| rig.ask("b", r#""release":true"#), &["a reverted normal", "b applied"]),
        (|rig| rig.control.stop(rig.now), &["a reverted normal"]),
        (|rig| rig.control.configure(&configuration("'limit'"), rig.now), &["a reverted normal"]),
        (|rig| rig.cut_power(1), &["a reverted normal"]),
    ];
    for (end, results) in endings {
        let mut rig = Rig::battery();
        rig.ask("a", CHARGE);
        rig.pass(1);
        assert_eq!(rig.changed(), CHARGING);
        rig.results.clear();
        rig.writes.clear();
        end(&mut rig);
        rig.pass(1);
        assert_eq!(rig.writes, [(FORCED, 0), (POWER, 100), (TIMER, 0)]);
        assert_eq!(rig.heard(), results);
        assert!(rig.control.has_released_leases());
    }
}

#[test]
fn a_release_is_not_applied_while_the_device_is_silent_and_goes_on_being_tried() {
    let mut rig = Rig::battery();
    rig.ask("a", CHARGE);
    rig.pass(1);
    rig.trouble = Some(silence());
    rig.ask("b", r#""point":"battery_mode","release":true"#);
    rig.pass(31);
    let holds = rig.control.status(rig.now).holds;
    assert_eq!(
        (holds.len(), holds[0].obstacle.as_deref()),
        (1, Some("the device does not answer"))
    );
    rig.trouble = None;
    rig.pass(10);
    assert_eq!(rig.heard(), ["a applied charge", "b expired", "a reverted normal"]);
    assert_eq!(rig.changed(), []);
}

#[test]
fn a_site_chooses_a_modes_parameter_and_a_permanent_value_stays_beside_a_held_one() {
    let writable = "{ point = 'battery_mode', parameters = { charge_power = 4000 } }, \
                    { point = 'floor', permanent = true }";
    let mut rig = Rig::battery_with(configuration(writable));
    rig.ask("a", r#""values":{"floor":10,"battery_mode":"charge"}"#);
    rig.pass(1);
    assert_eq!(rig.registers[&POWER], 4000);
    rig.pass(900);
    rig.cut_power(1);
    rig.pass(5);
    assert_eq!(rig.changed(), [(FLOOR, 10)]);
}

#[test]
fn no_write_of_a_mode_goes_back_before_a_later_one_whether_the_device_refuses_or_is_silent() {
    for (seconds, is_silent) in (1..14).flat_map(|seconds| [(seconds, false), (seconds, true)]) {
        let mut rig = Rig::battery();
        rig.ask("a", r#""values":{"floor":10,"battery_mode":"charge"},"hold":"2s""#);
        rig.pass(1);
        rig.writes.clear();
        rig.results.clear();
        rig.trouble = is_silent.then(silence);
        rig.read_only = Some(FORCED);
        rig.pass(seconds + 1);
        // The other value of the command does not wait for a register that is refused.
        assert!(rig.results.iter().all(|result| result.point == "floor"));
        assert_eq!(rig.registers[&FLOOR] == 5, !is_silent);
        (rig.trouble, rig.read_only) = (None, None);
        rig.pass(20);
        rig.writes.retain(|write| write.0 != FLOOR);
        assert_eq!(rig.writes, [(FORCED, 0), (POWER, 100), (TIMER, 0)]);
    }
}

#[test]
fn only_a_flag_takes_true_and_false() {
    for (keys, max, is_flag) in [
        ("type = 'bool', bit = 0", 1, true),
        ("type = 'u16'", 1, true),
        ("type = 'u16'", 100, false),
        ("type = 'u16', unit = 'kW'", 1, false),
        ("type = 'u16', scale = 0.01", 1, false),
    ] {
        let write = format!("write = {{ min = 0, max = {max}, safe = 0 }}");
        let point = format!("{{ name = 'p', registers = [900], {keys}, {write} }}");
        let mut rig = Rig::with(super::rig::with_points(&point, "'p'"));
        for value in [true, false] {
            rig.ask(&value.to_string(), &format!(r#""point":"p","value":{value}"#));
            rig.pass(1);
        }
        let taken = ["true applied 1", "false applied 0"];
        let expected = if is_flag { taken } else { ["true rejected", "false rejected"] };
        assert_eq!(rig.told()[..2], expected, "{keys}");
    }
    let mut rig = Rig::battery();
    rig.ask("c", r#""point":"battery_mode","value":true"#);
    rig.schedule(1, &[(0, 10, r#""battery_mode":true"#)]);
    rig.pass(1);
    assert!(rig.results.iter().all(|it| it.reason.contains("battery_mode is no flag")));
    assert_eq!(rig.heard(), ["c rejected", "s1 rejected"]);
}
