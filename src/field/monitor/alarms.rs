//! Raised alarms, in words.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Point, Raw, Value};
use crate::observe::{counted, seconds};
use crate::profile::{ALARM_TOPIC, Alarm, MessageSpec};

/// An alarm that a device has raised, or a fault state that it is in.
#[derive(Debug, Serialize, Deserialize)]
pub struct RaisedAlarm {
    pub message: String,
    pub point: String,
    /// Such as `module 2 high voltage alarm` or `state: fault`.
    pub what: String,
    /// The device itself calls it only a warning.
    pub is_warning: bool,
    /// The time since the device last reported it.
    pub age_seconds: f64,
    /// The device no longer reports it, but has not said that it is over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

/// False for most messages, which saves a look at each of their points.
pub fn may_be_in(spec: &MessageSpec, topic: &str) -> bool {
    [topic, &spec.topic, &spec.name].contains(&ALARM_TOPIC)
        || spec.points.iter().any(|point| point.alarm.is_some())
}

impl RaisedAlarm {
    /// `None` unless `raw` is a raised alarm.
    pub fn of(
        spec: &MessageSpec,
        topic: &str,
        point: &Point,
        raw: Raw<'_>,
        age: Duration,
    ) -> Option<Self> {
        let alarm = spec.alarm(topic, point);
        if !alarm.is_raised(point, raw) {
            return None;
        }
        let name = name_in_words(&point.name);
        let what = match (point.value(raw)?, raw) {
            (Value::Boolean(true), _) => name,
            (Value::Boolean(false), _) => format!("{name}: no"),
            (_, Raw::Integer(count)) if point.name == "modules_offline" => {
                format!("{} offline", counted(count as u64, "module"))
            }
            (value, _) => {
                let labels = labels(alarm, point, raw);
                format!("{name}: {}", labels.unwrap_or_else(|| value.to_string()))
            }
        };
        Some(Self {
            message: spec.name.clone(),
            point: point.name.clone(),
            is_warning: what.to_lowercase().contains("warning"),
            what,
            age_seconds: seconds(age),
            stale: false,
        })
    }
}

/// `module2_high_voltage` becomes `module 2 high voltage`. SunSpec's abbreviations are spelled out.
fn name_in_words(name: &str) -> String {
    let word = |word: &str| match word {
        "St" | "Sta" | "DCSt" | "DCSta" | "State" => "state".to_owned(),
        "Evt" | "Evt1" | "DCEvt" => "events".to_owned(),
        "Alrm" | "DCAlrm" => "alarms".to_owned(),
        _ => word
            .strip_prefix("module")
            .filter(|it| it.parse::<u8>().is_ok())
            .map_or_else(|| word.to_owned(), |number| format!("module {number}")),
    };
    name.split('_').map(word).collect::<Vec<_>>().join(" ")
}

/// The label of the value, or for a bit field that of each bit that raises the alarm.
fn labels(alarm: &Alarm, point: &Point, raw: Raw<'_>) -> Option<String> {
    let in_words = |label: &str| match label {
        _ if label.contains(char::is_lowercase) => label.replace('_', " "),
        _ => label.replace('_', " ").to_lowercase(),
    };
    let (Alarm::Mask(mask), Raw::Integer(bits)) = (alarm, raw) else {
        return point.label(raw).map(in_words);
    };
    let raised = (0..u64::BITS).filter(|bit| (bits as u64 & mask) >> bit & 1 == 1);
    let name = |bit: u32| {
        point.label(Raw::Integer(1 << bit)).map_or_else(|| format!("bit {bit}"), in_words)
    };
    Some(raised.map(name).collect::<Vec<_>>().join(" and "))
}
