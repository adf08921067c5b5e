//! A point's `write` table.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use toml::Spanned;

use super::keys::check_key;
use crate::profile::{self, Coding, Field, Protocol, Watchdog, WriteLimits};
use crate::source::scalar::{DAY, Exact, MILLISECOND, Period};
use crate::source::{ConfigError, Source};

/// Memory that takes 100,000 writes lasts over five years, with the safe value after each.
const DEFAULT_DAILY_WRITES: u32 = 24;
/// A device that cannot be read may have been reset, so a held value is sent again.
const DEFAULT_FRAME_REPEAT: Duration = Duration::from_secs(10);

/// The `write` table as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WriteTable {
    min: Exact,
    max: Exact,
    safe: Option<Safe>,
    #[serde(default)]
    persistent: bool,
    daily_writes: Option<Spanned<i64>>,
    repeat: Option<Spanned<Period>>,
    watchdog: Option<Spanned<WatchdogTable>>,
    #[serde(default)]
    optional: bool,
    /// The other settings that are written with every value.
    pub with: Option<Spanned<Writes>>,
}

/// Settings with their values. The spans tell the order in which they are written.
pub type Writes = BTreeMap<String, Spanned<WrittenValue>>;

/// A value of [`Writes`].
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or the name of a parameter")]
pub enum WrittenValue {
    Number(Exact),
    Parameter(String),
}

/// A profile's `safe`: a number, or `"max"` for the top of the range that the site allows.
#[derive(Clone, Copy)]
enum Safe {
    Value(Exact),
    Max,
}

impl<'de> Deserialize<'de> for Safe {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl Visitor<'_> for Either {
            type Value = Safe;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a number, or \"max\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Safe, E> {
                if text == "max" {
                    Ok(Safe::Max)
                } else {
                    Err(E::custom("safe must be a number without quotes, or \"max\""))
                }
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Safe, E> {
                Ok(Safe::Value(Exact(number.into())))
            }

            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Safe, E> {
                Exact::deserialize(number.into_deserializer()).map(Safe::Value)
            }
        }

        deserializer.deserialize_any(Either)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WatchdogTable {
    register: u16,
    value: u16,
    period: Spanned<Period>,
}

pub fn limits(
    written: &Spanned<WriteTable>,
    field: &Field,
    protocol: &Protocol,
    source: &Source,
) -> Result<WriteLimits, ConfigError> {
    let table = written.get_ref();
    let (min, max) = (table.min.0, table.max.0);
    let safe = table.safe.map(|safe| match safe {
        Safe::Value(value) => value.0,
        Safe::Max => max,
    });
    check_key("watchdog", table.watchdog.as_ref(), protocol, source)?;
    let mut addresses: Vec<u16> = field.registers.iter().map(|register| register.address).collect();
    addresses.sort_unstable();
    let why = if field.registers.iter().any(|register| register.table == profile::Table::Input) {
        Some("an input register cannot be written")
    } else if addresses.windows(2).any(|pair| pair[1] - pair[0] != 1) {
        Some("a point is written in one request, so its registers must be neighbours")
    } else if field.coding == Coding::Text || field.equals.is_some() || field.when.is_some() {
        Some("a text, or a point with equals or when, cannot be written")
    } else if !(min..=max).contains(&safe.unwrap_or(min)) {
        Some("write needs min <= safe <= max, as in { min = 0, max = 100, safe = 20 }")
    } else if table.watchdog.as_ref().is_some_and(|it| addresses.contains(&it.get_ref().register)) {
        Some("the watchdog needs a register of its own")
    } else if table.persistent && table.repeat.is_some() {
        Some("repeat would wear out a persistent register")
    } else {
        (!table.persistent && table.daily_writes.is_some())
            .then_some("daily_writes needs persistent = true")
    };
    if let Some(why) = why {
        return Err(source.error(written, why));
    }
    let period = |key, value| source.period(key, value, 100 * MILLISECOND..=DAY);
    let watchdog = table.watchdog.as_ref().map(Spanned::get_ref).map(|it| {
        let period = period("period", Some(&it.period))?.unwrap_or(DAY);
        Ok(Watchdog { register: it.register, value: it.value, period })
    });
    let daily_writes = source.number("daily_writes", table.daily_writes.as_ref(), 1..=100_000)?;
    let needs_repeat = protocol.modbus().is_none() && !table.persistent;
    Ok(WriteLimits {
        min,
        max,
        safe,
        is_safe_at_max: matches!(table.safe, Some(Safe::Max)),
        daily_writes: table.persistent.then(|| daily_writes.unwrap_or(DEFAULT_DAILY_WRITES)),
        repeat: period("repeat", table.repeat.as_ref())?
            .or(needs_repeat.then_some(DEFAULT_FRAME_REPEAT)),
        watchdog: watchdog.transpose()?,
        is_optional: table.optional,
    })
}
