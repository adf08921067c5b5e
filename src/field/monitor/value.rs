//! One value as the status gives it, and how many of its digits people should see.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Point, Raw, Value};
use crate::observe::seconds;

/// The most decimals of a number whose step and unit say nothing of its precision.
const USUAL_DECIMALS: u32 = 3;

/// The last value of one point, in its unit.
#[derive(Debug, Serialize, Deserialize)]
pub struct LastValue {
    pub message: String,
    pub point: String,
    pub value: serde_json::Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// How many decimals to show people. `value` has them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decimals: Option<u32>,
    /// The time since the device reported it.
    #[serde(default)]
    pub age_seconds: f64,
    /// The device no longer reports it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    /// It tells a point that has lost its value from one that this model lacks.
    #[serde(skip)]
    pub has_had_value: bool,
}

impl LastValue {
    pub fn new(message: &str, point: &Point, raw: Raw<'_>, age: Duration, stale: bool) -> Self {
        let value = match point.value(raw) {
            Some(Value::Number(number)) => number.to_string().parse().unwrap_or_default(),
            Some(Value::Boolean(flag)) => flag.into(),
            Some(Value::Text(text)) => text.into(),
            Some(Value::Unavailable) | None => serde_json::Value::Null,
        };
        Self {
            message: message.to_owned(),
            point: point.name.clone(),
            unit: Some(point.unit.clone()).filter(|unit| !unit.is_empty()),
            label: point.label(raw).map(str::to_owned),
            decimals: value.as_f64().map(|number| decimals(point, raw, number)),
            has_had_value: !value.is_null(),
            value,
            age_seconds: seconds(age),
            stale,
        }
    }

    /// The number with its decimals, such as `230.0`. `None` if the value is no number.
    pub fn rounded(&self) -> Option<String> {
        let (number, decimals) = (self.value.as_f64()?, self.decimals.unwrap_or(USUAL_DECIMALS));
        if decimals == 0 && !self.value.is_f64() {
            return Some(self.value.to_string());
        }
        let is_zero = number.abs() < 0.5 * 10_f64.powi(-(decimals as i32));
        Some(format!("{:.*}", decimals as usize, if is_zero { 0.0 } else { number }))
    }
}

/// An integer has the decimals of its step. A float has no step, and an exponent may change with
/// each reply, so those go by their unit.
fn decimals(point: &Point, raw: Raw<'_>, number: f64) -> u32 {
    if matches!(raw, Raw::Integer(_)) {
        let exact = point.scale.normalize().scale().max(point.offset.normalize().scale());
        // A step such as 1/1024 has ten decimals, of which those after its second digit say nothing.
        let first_digit = (-point.scale.as_f64().abs().log10()).ceil().max(0.0) as u32;
        return exact.min(first_digit.saturating_add(1));
    }
    match point.unit.as_str() {
        "W" | "VA" | "var" | "Wh" | "VAh" | "varh" | "mV" | "mA" => 0,
        "V" if point.name.contains("cell") => 3,
        "V" if number.abs() < 100.0 => 2,
        "V" | "%" | "°C" | "°" | "Ah" => 1,
        "A" | "Hz" | "kW" | "kWh" | "kvarh" | "kVAh" => 2,
        _ => {
            let digits = format!("{number:.*}", USUAL_DECIMALS as usize);
            digits.split_once('.').map_or(0, |(_, it)| it.trim_end_matches('0').len() as u32)
        }
    }
}
