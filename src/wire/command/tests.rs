use std::time::Duration;

use proptest::prelude::*;
use prost::Message;
use serde_json::Value;

use super::*;
use crate::model::{CommandStatus, PointValue, Schedule, Slot, parse_decimal};
use crate::testing::seeded;
use crate::wire::proto;

fn json(rest: &str) -> Result<Command, Malformed> {
    Encoding::Json.command(format!(r#"{{"id":"c","device":"d","point":"p",{rest}}}"#).as_bytes())
}

#[test]
fn values_are_exact_and_times_may_have_any_offset() {
    for (text, value) in [("25.30", "25.3"), ("-1.5e3", "-1500"), ("25E-1", "2.5")] {
        let action = json(&format!(r#""value":{text}"#)).unwrap().action;
        assert_eq!(action, Action::set("p", PointValue::Number(value.parse().unwrap())));
    }
    assert_eq!(json(r#""value":true"#), json(r#""value":"true""#));
    for time in ["t12:00:30z", "T13:00:30+01:00", "T06:30:30.000123-05:30", " 12:00:30+00:00"] {
        let command = json(&format!(r#""value":1,"hold":null,"expires":"2026-03-01{time}""#));
        assert_eq!(command.unwrap().expires_unix_ms, Some(1_772_366_430_000), "{time}");
    }
}

#[test]
fn a_result_has_exact_digits_and_only_the_members_that_apply() {
    let mut result = CommandResult {
        id: "c\"".into(),
        status: CommandStatus::Applied,
        value: parse_decimal("0.1234567890123456789"),
        reason: "why".into(),
        device: "d".into(),
        point: "p".into(),
        ..CommandResult::default()
    };
    let expected = r#"{"id":"c\"","status":"applied","value":0.1234567890123456789}"#;
    assert_eq!(Encoding::Json.result(&result), expected);
    result =
        CommandResult { id: String::new(), status: CommandStatus::Failed, value: None, ..result };
    let expected = r#"{"id":"","status":"failed","reason":"why","device":"d","point":"p"}"#;
    assert_eq!(Encoding::Json.result(&result), expected);
}

#[test]
fn a_hold_may_be_as_precise_as_other_programs_print_it() {
    let hold = json(r#""value":1,"hold":"14m59.123456789s""#).unwrap().hold;
    assert_eq!(hold, Some(Duration::new(899, 123_456_789)));
}

#[test]
fn a_mistake_is_named_under_the_commands_id() {
    for (rest, words) in [
        (r#""hold":"1s""#, "no value"),
        (r#""value":[40]"#, "must be a number"),
        (r#""value":1,"release":true"#, "only one of"),
        (r#""values":{"a":1}"#, "point is only for"),
        (r#""release":"yes""#, "release must be true or false"),
        (r#""release":true,"hold":"1s""#, "hold is only for"),
        (r#""value":1,"version":7"#, "are only for slots"),
        (r#""value":1e99"#, "must be a number"),
        (r#""value":1e-99"#, "must be a number"),
        (r#""value":40.00000000000000000000000000000001"#, "must be a number"),
        (r#""value":1,"hlod":"1s""#, "unknown key \"hlod\""),
        (r#""value":1,"value":2"#, "value is given twice"),
        (r#""value":1,"hold":"18446744073709551615s 1000ms""#, "hold must be like"),
        (r#""value":1,"expires":"2026-03-01T12:00:30-99:00""#, "expires must be like"),
        (r#""value":1,"hold":60"#, "hold must be like \"60s\""),
        (r#""value":1,"expires":"2026-03-01T12:00:30""#, "expires must be like"),
        (r#""value":1,"expires":"ääää""#, "expires must be like"),
    ] {
        let Malformed { id, why } = json(rest).unwrap_err();
        assert!(id.as_deref() == Some("c") && why.contains(words), "{rest}: {why}");
    }
    for value in [f64::NAN, f64::INFINITY, 1e300] {
        let message = proto::Command { id: "c".into(), value: Some(value), ..Default::default() };
        assert_eq!(Encoding::Protobuf.command(&message.encode_to_vec()).unwrap_err().why, INEXACT);
    }
}

#[test]
fn each_form_reads_the_same_in_json_and_in_protobuf_and_values_keep_their_order() {
    let values = vec![
        Assignment { point: "z".into(), value: PointValue::Number(40.into()) },
        Assignment { point: "a".into(), value: PointValue::Label("charge".into()) },
    ];
    let proto_values = vec![
        proto::PointValue { point: "z".into(), value: Some(40.0), ..Default::default() },
        proto::PointValue { point: "a".into(), label: "charge".into(), ..Default::default() },
    ];
    let (start_ms, duration) = (1_772_366_400_000, Duration::from_hours(3));
    let slots = vec![Slot { start_unix_ms: start_ms, duration, values: values.clone() }];
    let proto_slots = vec![proto::schedule::Slot {
        start_ms,
        duration_ms: 10_800_000,
        values: proto_values.clone(),
    }];
    let base = || proto::Command { id: "c".into(), device: "d".into(), ..Default::default() };
    let schedule = Some(proto::Schedule { version: 7, randomize_ms: 60_000, slots: proto_slots });
    for (members, message, action) in [
        (
            r#""values":{"z":40,"a":"charge"}"#,
            proto::Command { values: proto_values, ..base() },
            Action::Set(values),
        ),
        (
            r#""point":"a","value":"charge""#,
            proto::Command { point: "a".into(), label: "charge".into(), ..base() },
            Action::set("a", PointValue::Label("charge".into())),
        ),
        (
            r#""point":"a","release":true"#,
            proto::Command { point: "a".into(), release: true, ..base() },
            Action::Release(Some("a".into())),
        ),
        (r#""release":true"#, proto::Command { release: true, ..base() }, Action::Release(None)),
        (
            r#""version":7,"randomize":"60s","slots":[{"start":"2026-03-01T12:00:00Z","duration":"3h","values":{"z":40,"a":"charge"}}]"#,
            proto::Command { schedule, ..base() },
            Action::Schedule(Schedule {
                version: Some(7),
                randomize: Duration::from_mins(1),
                slots,
            }),
        ),
    ] {
        let expected = Command { id: "c".into(), device: "d".into(), action, ..Command::default() };
        let text = format!(r#"{{"id":"c","device":"d",{members}}}"#);
        assert_eq!(Encoding::Json.command(text.as_bytes()).unwrap(), expected);
        assert_eq!(Encoding::Protobuf.command(&message.encode_to_vec()).unwrap(), expected);
        assert_eq!(
            Encoding::Json.command(command_to_json(&expected).as_bytes()).unwrap(),
            expected
        );
    }
}

#[test]
fn a_mistake_in_a_schedule_is_named_with_its_slot() {
    let good = r#"{"start":"2026-03-01T12:00:00Z","duration":"1h","values":{"a":1}}"#;
    for (slots, words) in [
        (
            format!("{good},{}", good.replace("duration", "length")),
            "slot 2: unknown key \"length\"",
        ),
        (good.replace(":00Z", ":00"), "slot 1: start must be like"),
        (good.replace(r#""a":1"#, r#""a":1,"a":2"#), "slot 1: a is given twice"),
        (good.replace(r#""a":1"#, ""), "slot 1: values must have 1 to 16 points"),
        (vec![good; 257].join(","), "more than 256 slots"),
        (vec![good; 1000].join(","), "more than 32 KiB"),
    ] {
        let text = format!(r#"{{"id":"s","device":"d","version":1,"slots":[{slots}]}}"#);
        let Malformed { id, why } = Encoding::Json.command(text.as_bytes()).unwrap_err();
        assert!(id.as_deref() == Some("s") && why.contains(words), "{why}");
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn any_text_in_any_key_is_a_command_or_is_answered(key in 3..json::KEYS.len(), text in "[-+0-9eE.:TZsmh ä]{0,30}") {
        let rest = format!(r#""value":1,"{}":{}"#, json::KEYS[key], Value::from(text));
        prop_assert!(json(&rest).err().is_none_or(|error| error.id.is_some()));
    }
}
