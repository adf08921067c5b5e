//! The objects that `--events` prints beside the readings. Each has an `event` key.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::{Duration, UNIX_EPOCH};

use prost::Message;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::model::{LossCause, MAX_UNIX_MS};
use crate::receive::{Announcement, Finding, Notice, Reason, Upstream};
use crate::wire::command::{Encoding, values_of};
use crate::wire::proto;

/// An object's members keep their own text, so that no number is rounded.
type Members = BTreeMap<String, Box<RawValue>>;

/// What every event starts with, and then its own members.
#[derive(Serialize)]
struct Event<'a, T> {
    #[serde(rename = "event")]
    kind: &'static str,
    gateway: &'a str,
    #[serde(flatten)]
    members: T,
}

/// The members of an event about a range of numbers.
#[derive(Serialize)]
struct Numbers<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<&'static str>,
    run: String,
    topic: &'a str,
    first_seq: u64,
    last_seq: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    consumer: Option<&'a str>,
}

#[derive(Serialize)]
struct RunEnd<'a> {
    run: String,
    clean: bool,
    last_seqs: &'a BTreeMap<String, u64>,
}

/// The line for a notice. `None` if other events already say all that it does.
pub fn of_notice(notice: &Notice) -> io::Result<Option<String>> {
    let run = notice.run.to_string();
    let numbers = |topic, seqs: &Range<u64>, state, cause| Numbers {
        state,
        run: run.clone(),
        topic,
        first_seq: seqs.start,
        last_seq: seqs.end - 1,
        cause,
        consumer: None,
    };
    let (event, members) = match &notice.finding {
        Finding::NotYetArrived { topic, seqs } => {
            ("gap", numbers(topic, seqs, Some("opened"), None))
        }
        Finding::Filled { topic, seqs } => ("gap", numbers(topic, seqs, Some("filled"), None)),
        Finding::Reported { topic, seqs, reason } => {
            ("gap", numbers(topic, seqs, Some("reported"), Some(name_of(*reason))))
        }
        Finding::Forgotten { topic, seqs } => {
            ("gap", numbers(topic, seqs, Some("reported"), Some("forgotten")))
        }
        Finding::Lost { topic, seqs, reason } => {
            ("loss", numbers(topic, seqs, None, Some(name_of(*reason))))
        }
        Finding::Missed { consumer, topic, seqs, cause } => {
            let numbers = numbers(topic, seqs, None, Some(name_of(Reason::Loss(*cause))));
            ("consumer_loss", Numbers { consumer: Some(consumer), ..numbers })
        }
        Finding::Ended(end) => {
            let members = RunEnd { run, clean: end.clean, last_seqs: &end.last_seqs };
            return line("run_end", &notice.gateway, members).map(Some);
        }
        Finding::EndMissed => {
            return line("run_unknown", &notice.gateway, BTreeMap::from([("run", run)])).map(Some);
        }
        Finding::NoMoreGaps { .. } => return Ok(None),
    };
    line(event, &notice.gateway, members).map(Some)
}

/// The line for a status or a result. It fails if the payload is malformed.
pub fn of_announcement(
    Announcement { gateway, kind, payload }: &Announcement,
) -> io::Result<String> {
    let mut members: Members = match kind {
        Upstream::Result(Encoding::Protobuf) => {
            members_of(&proto::CommandResult::decode(&payload[..])?)?
        }
        _ => serde_json::from_slice(payload)?,
    };
    // Only the topic, which the broker guards, says whose event this is.
    members.remove("event");
    members.remove("gateway");
    let event = match kind {
        Upstream::Result(_) => "result",
        Upstream::JobResult => "job",
        _ => "status",
    };
    line(event, gateway, members)
}

/// The members of a result in JSON, and those that only the protobuf has.
fn members_of(result: &proto::CommandResult) -> io::Result<Members> {
    let status = match proto::command_result::Status::try_from(result.status) {
        Ok(status) => status.as_str_name().to_lowercase(),
        Err(_) => result.status.to_string(),
    };
    let mut members = Members::new();
    members.insert("id".into(), to_raw_value(&result.id)?);
    members.insert("status".into(), to_raw_value(&status)?);
    if let Some(value) = result.value.filter(|value| value.is_finite()) {
        members.insert("value".into(), RawValue::from_string(value.to_string())?);
    }
    if !result.values.is_empty() {
        members.insert("values".into(), to_raw_value(&values_of(result))?);
    }
    let texts = [
        ("label", &result.label),
        ("reason", &result.reason),
        ("device", &result.device),
        ("point", &result.point),
    ];
    for (key, text) in texts {
        if !text.is_empty() {
            members.insert(key.into(), to_raw_value(text)?);
        }
    }
    if (1..=MAX_UNIX_MS).contains(&result.time_ms) {
        let time = UNIX_EPOCH + Duration::from_millis(result.time_ms as u64);
        let time = humantime::format_rfc3339_millis(time).to_string();
        members.insert("time".into(), to_raw_value(&time)?);
    }
    Ok(members)
}

fn line(kind: &'static str, gateway: &str, members: impl Serialize) -> io::Result<String> {
    let object = serde_json::to_string(&Event { kind, gateway, members })?;
    // JSON has a line break only between values, where a space means the same.
    Ok(object.replace(['\n', '\r'], " "))
}

/// Its name in `data.proto`, in lower case.
fn name_of(reason: Reason) -> &'static str {
    match reason {
        Reason::Loss(LossCause::Missing) => "missing",
        Reason::Loss(LossCause::Evicted) => "evicted",
        Reason::Loss(LossCause::TooLarge) => "too_large",
        Reason::Loss(LossCause::ConsumerRemoved) => "consumer_removed",
        Reason::Gone => "gone",
        Reason::Withheld => "withheld",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CommandResult, CommandStatus, RunId, parse_decimal};

    fn announced(result: Option<Encoding>, payload: &[u8]) -> io::Result<String> {
        let kind = result.map_or(Upstream::Status, Upstream::Result);
        of_announcement(&Announcement { gateway: "home".into(), kind, payload: payload.to_vec() })
    }

    #[test]
    fn a_result_has_the_same_members_and_digits_in_both_encodings() {
        let result = CommandResult {
            id: "c\n".into(),
            status: CommandStatus::Applied,
            value: parse_decimal("40"),
            reason: String::new(),
            device: "d".into(),
            point: "p".into(),
            unix_ms: Some(1_772_366_400_000),
            ..CommandResult::default()
        };
        let event = |encoding: Encoding| announced(Some(encoding), &encoding.result(&result));
        assert_eq!(
            event(Encoding::Json).unwrap(),
            r#"{"event":"result","gateway":"home","id":"c\n","status":"applied","value":40}"#
        );
        assert_eq!(
            event(Encoding::Protobuf).unwrap(),
            r#"{"event":"result","gateway":"home","device":"d","id":"c\n","point":"p","status":"applied","time":"2026-03-01T12:00:00.000Z","value":40}"#
        );
    }

    #[test]
    fn a_payload_cannot_break_the_line_or_pass_for_another_gateway_or_event() {
        let payload = b"{\"gateway\":\"barn\",\"event\":\"gap\",\"a\":[\n0.1234567890123456789]}";
        assert_eq!(
            announced(None, payload).unwrap(),
            r#"{"event":"status","gateway":"home","a":[ 0.1234567890123456789]}"#
        );
        assert!(announced(None, b"online").is_err());
        assert!(announced(Some(Encoding::Protobuf), b"\xFF").is_err());
    }

    #[test]
    fn a_range_names_its_last_number() {
        let finding = Finding::Reported { topic: "t".into(), seqs: 3..5, reason: Reason::Gone };
        assert_eq!(
            of_notice(&Notice { gateway: "home".into(), run: RunId(1), finding }).unwrap().unwrap(),
            r#"{"event":"gap","gateway":"home","state":"reported","run":"0000000000000001","topic":"t","first_seq":3,"last_seq":4,"cause":"gone"}"#
        );
    }
}
