//! `set`: a command to a device.

use std::time::Duration;

use rust_decimal::Decimal;
use serde::Deserialize;
use toml::Spanned;

use crate::config::Device;
use crate::model::PointValue;
use crate::source::scalar::{DAY, Exact, MILLISECOND, Period};
use crate::source::{ConfigError, Source, choices};

/// The command that a `set` consumer gives.
#[derive(Debug, PartialEq, Eq)]
pub struct Set {
    pub device: String,
    pub point: String,
    pub value: Decimal,
    pub hold: Option<Duration>,
    /// From when the message was received.
    pub ttl: Duration,
}

/// The table as it is written, before it is checked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    device: String,
    point: String,
    value: Value,
    hold: Option<Spanned<Period>>,
    ttl: Option<Spanned<Period>>,
}

/// A `value` as it is written.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or one of the point's labels")]
enum Value {
    Number(Exact),
    Label(String),
}

pub fn resolve(
    written: &Spanned<Table>,
    devices: &[Device],
    source: &Source,
) -> Result<Set, ConfigError> {
    let Table { device, point, value, hold, ttl } = written.get_ref();
    let fail = |why: String| source.error(written, why);
    let Some(Device { writable, .. }) = devices.iter().find(|it| it.name == *device) else {
        let known = choices(device, devices.iter().map(|it| it.name.as_str()));
        return Err(fail(format!("no [[device]] is named {device:?}; {known}")));
    };
    let Some(target) = writable.iter().find(|it| it.is(device, point)) else {
        let known = choices(point, writable.iter().map(|it| it.setting.point.name.as_str()));
        return Err(fail(format!("{point:?} is not in that device's writable; {known}")));
    };
    let value = match value {
        Value::Number(number) => number.0,
        Value::Label(label) => {
            target.setting.number_of(&PointValue::Label(label.clone())).map_err(fail)?
        }
    };
    if let Some(why) = target.setting.objection(value) {
        return Err(fail(why));
    }
    Ok(Set {
        device: device.clone(),
        point: point.clone(),
        value,
        hold: source.period("hold", hold.as_ref(), MILLISECOND..=target.max_hold)?,
        ttl: source
            .period("ttl", ttl.as_ref(), MILLISECOND..=DAY)?
            .unwrap_or(Duration::from_secs(30)),
    })
}
