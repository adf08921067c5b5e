//! Values with a syntax of their own. Each says, when it is wrong, what a right one looks like.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use rust_decimal::Decimal;
use serde::de::{self, Deserialize, Deserializer, Visitor};
use toml::Spanned;

use super::{ConfigError, Source};

/// Reads a string through `parse`. `expected` completes "expected ...".
pub fn from_text<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
) -> Result<T, D::Error> {
    struct Text<T>(&'static str, fn(&str) -> Option<T>);

    impl<T> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            self.1(text).ok_or_else(|| E::custom(format!("{text:?} is not {}", self.0)))
        }
    }

    deserializer.deserialize_str(Text(expected, parse))
}

/// A name that is safe in an MQTT topic, a file name and a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub String);

impl Name {
    pub const MAX_BYTES: usize = 64;

    /// `None` if the text is not a name.
    pub fn parse(text: &str) -> Option<Self> {
        let allowed = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
        let good = (1..=Self::MAX_BYTES).contains(&text.len()) && text.chars().all(allowed);
        (good && !text.starts_with('.')).then(|| Self(text.to_owned()))
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = "a name: 1 to 64 letters, digits, '-', '_' or '.', such as \"home-42\"";
        from_text(deserializer, expected, Self::parse)
    }
}

/// A length of time, such as `"500ms"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period(pub Duration);

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = "a time with its unit in small letters, such as \"500ms\", \"2s\" or \"5m\"";
        from_text(deserializer, expected, |text| crate::model::parse_duration(text).map(Self))
    }
}

/// An IP address and a port.
#[derive(Clone, Copy, Debug)]
pub struct Address(pub std::net::SocketAddr);

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = "an IP address with a port, such as \"127.0.0.1:PORT\" or \"[::1]:PORT\"";
        // The error does not quote the text, which may be a URL with a password.
        let address = from_text(deserializer, expected, |text| {
            Some(text.replacen("localhost:", "127.0.0.1:", 1).parse().ok())
        })?;
        address.map(Self).ok_or_else(|| de::Error::custom(format!("this is not {expected}")))
    }
}

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const DAY: Duration = Duration::from_hours(24);

impl Source {
    /// The value of an optional time, checked against `range`.
    pub fn period(
        &self,
        key: &str,
        value: Option<&Spanned<Period>>,
        range: RangeInclusive<Duration>,
    ) -> Result<Option<Duration>, ConfigError> {
        let Some(value) = value else { return Ok(None) };
        let period = value.get_ref().0;
        if range.contains(&period) {
            return Ok(Some(period));
        }
        let [given, least, most] =
            [period, *range.start(), *range.end()].map(humantime::format_duration);
        Err(self.error(value, format!("{key} is {given}, but must be {least} to {most}")))
    }
}

/// A number, taken as the decimal that was written: 0.1 is a tenth.
#[derive(Clone, Copy, Debug)]
pub struct Exact(pub Decimal);

impl<'de> Deserialize<'de> for Exact {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = f64::deserialize(deserializer)?;
        Decimal::from_str_exact(&number.to_string()).map(Self).map_err(|_| {
            de::Error::custom(format!(
                "{number:?} is not a decimal of up to 28 digits, such as 0.01"
            ))
        })
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl Size {
    pub fn parse(text: &str) -> Option<Self> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
        let unit: u64 = match unit.trim_end().to_lowercase().as_str() {
            "b" => 1,
            "kb" => 1000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "kib" => 1 << 10,
            "mib" => 1 << 20,
            "gib" => 1 << 30,
            _ => return None,
        };
        let bytes = Decimal::from_str_exact(number.trim()).ok()?.checked_mul(unit.into())?;
        u64::try_from(bytes).ok().map(Self)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
        match units.into_iter().find(|&(unit, _)| self.0 > 0 && self.0.is_multiple_of(unit)) {
            Some((unit, name)) => write!(f, "{}{name}", self.0 / unit),
            None => write!(f, "{}B", self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(
            deserializer,
            "a size with its unit, such as \"120kB\" or \"256MiB\"",
            Self::parse,
        )
    }
}

impl Source {
    /// The value of an optional size, checked against `range`.
    pub fn size(
        &self,
        key: &str,
        value: Option<&Spanned<Size>>,
        range: RangeInclusive<u64>,
    ) -> Result<Option<u64>, ConfigError> {
        let Some(value) = value else { return Ok(None) };
        let (given, least, most) = (*value.get_ref(), Size(*range.start()), Size(*range.end()));
        if range.contains(&given.0) {
            return Ok(Some(given.0));
        }
        Err(self.error(value, format!("{key} is {given}, but must be {least} to {most}")))
    }
}
