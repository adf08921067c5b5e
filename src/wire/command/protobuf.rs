//! Commands and results as the messages of `command.proto`.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use rust_decimal::Decimal;
use serde_json::value::{RawValue, to_raw_value};

use super::{INEXACT, ONE_FORM, in_slot};
use crate::model::{
    Action, Assignment, Command, CommandResult, PointValue, Schedule, Slot, parse_decimal,
};
use crate::wire::proto;

/// The fields of a command that can be read cheaply, however large it is.
#[derive(Message)]
struct Outline {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(bytes = "vec", optional, tag = "12")]
    schedule: Option<Vec<u8>>,
}

/// The id of a command, and whether it is a schedule.
pub fn outline(payload: &[u8]) -> Option<(String, bool)> {
    Outline::decode(payload).ok().map(|outline| (outline.id, outline.schedule.is_some()))
}

pub fn command(payload: &[u8]) -> Result<Command, String> {
    let message = proto::Command::decode(payload).map_err(|_| "it is no protobuf of a command")?;
    let span = |millis| (millis != 0).then(|| Duration::from_millis(millis));
    let has_value = message.value.is_some() || !message.label.is_empty();
    let point = Some(message.point).filter(|point| !point.is_empty());
    let action = match (has_value, !message.values.is_empty(), message.release, message.schedule) {
        (_, false, false, None) => {
            Action::set(&point.unwrap_or_default(), value(message.value, message.label)?)
        }
        (false, false, true, None) => Action::Release(point),
        (false, true, false, None) | (false, false, false, Some(_)) if point.is_some() => {
            return Err("point is only for value and release".into());
        }
        (false, true, false, None) => Action::Set(values(message.values)?),
        (false, false, false, Some(message)) => Action::Schedule(schedule(message)?),
        _ => return Err(ONE_FORM.into()),
    };
    Ok(Command {
        id: message.id,
        device: message.device,
        action,
        expires_unix_ms: Some(message.expires_ms).filter(|&time| time != 0),
        ttl: span(message.ttl_ms),
        hold: span(message.hold_ms),
        issued_unix_ms: Some(message.issued_ms).filter(|&time| time != 0),
    })
}

fn schedule(message: proto::Schedule) -> Result<Schedule, String> {
    let slot = |(index, slot): (usize, proto::schedule::Slot)| {
        if slot.start_ms == 0 {
            return Err(in_slot(index, "it has no start"));
        }
        Ok(Slot {
            start_unix_ms: slot.start_ms,
            duration: Duration::from_millis(slot.duration_ms),
            values: values(slot.values).map_err(|why| in_slot(index, &why))?,
        })
    };
    Ok(Schedule {
        version: Some(message.version).filter(|&version| version != 0),
        randomize: Duration::from_millis(message.randomize_ms),
        slots: message.slots.into_iter().enumerate().map(slot).collect::<Result<_, _>>()?,
    })
}

fn values(messages: Vec<proto::PointValue>) -> Result<Vec<Assignment>, String> {
    let assignment = |proto::PointValue { point, value: number, label }| {
        Ok(Assignment {
            value: value(number, label).map_err(|why| format!("{point}: {why}"))?,
            point,
        })
    };
    messages.into_iter().map(assignment).collect()
}

fn value(number: Option<f64>, label: String) -> Result<PointValue, &'static str> {
    match (number, label.is_empty()) {
        (Some(number), true) => {
            parse_decimal(&format!("{number:e}")).map(PointValue::Number).ok_or(INEXACT)
        }
        (None, false) => Ok(PointValue::Label(label)),
        (None, true) => Err("it has no value"),
        (Some(_), false) => Err("it has both a value and a label"),
    }
}

pub fn result(result: &CommandResult) -> Bytes {
    let CommandResult { id, status, value, label, values, reason, device, point, unix_ms, .. } =
        result.clone();
    let double = |number: Decimal| number.to_string().parse().ok();
    let point_value = |Assignment { point, value }| match value {
        PointValue::Number(it) => {
            proto::PointValue { point, value: double(it), label: String::new() }
        }
        PointValue::Label(label) => proto::PointValue { point, value: None, label },
    };
    let message = proto::CommandResult {
        id,
        status: status as i32,
        value: value.and_then(double),
        reason,
        device,
        point,
        time_ms: unix_ms.unwrap_or(0),
        label,
        values: values.into_iter().map(point_value).collect(),
    };
    message.encode_to_vec().into()
}

/// The `values` of a result, as its JSON has them.
pub fn values_of(result: &proto::CommandResult) -> BTreeMap<String, Box<RawValue>> {
    let member = |proto::PointValue { point, value, label }: &proto::PointValue| {
        let raw =
            value.map_or_else(|| to_raw_value(label), |it| RawValue::from_string(it.to_string()));
        Some((point.clone(), raw.ok()?))
    };
    result.values.iter().filter_map(member).collect()
}
