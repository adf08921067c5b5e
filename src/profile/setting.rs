//! A point that a profile can write: its limits, its way to the device, and the exact arithmetic
//! between a value and its bits.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::{Coding, Field};
use crate::model::{Point, PointValue, Raw, Value};
use crate::source::choices;

/// A point that can be written, with its limits.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub point: Point,
    pub field: Field,
    pub limits: WriteLimits,
    /// The profile's own `min` to `max`, however a site narrows `limits`.
    pub full_range: RangeInclusive<Decimal>,
    pub method: WriteMethod,
    /// What else is written while it is held, in order. These other settings are its parts.
    pub parts: Vec<PartWrite>,
    /// The numbers that `parts` name, which a site may change.
    pub parameters: BTreeMap<String, Decimal>,
}

/// One of the writes that make a mode, or that a value needs to take effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartWrite {
    /// The mode that it belongs to. `None` if it goes with every value.
    pub mode: Option<Decimal>,
    pub point: String,
    pub value: Operand,
}

/// What a [`PartWrite`] writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operand {
    Number(Decimal),
    Parameter(String),
}

/// Values are in the point's unit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WriteLimits {
    pub min: Decimal,
    pub max: Decimal,
    /// Without it, what the device held before is put back.
    pub safe: Option<Decimal>,
    /// The point is an upper limit, so `safe` follows `max` when a site narrows that.
    pub is_safe_at_max: bool,
    /// Set if the device keeps it in memory that wears out.
    pub daily_writes: Option<u32>,
    /// While it is held, it is written again this often, whatever the device says.
    pub repeat: Option<Duration>,
    pub watchdog: Option<Watchdog>,
    /// As a part, it is left out on a device that lacks or refuses it.
    pub is_optional: bool,
}

/// A register that is written while the point is held. When that stops, the device falls back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchdog {
    pub register: u16,
    pub value: u16,
    pub period: Duration,
}

/// How a value gets to the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteMethod {
    /// It is a point of the message with this id.
    Registers { message: u32 },
    /// A serial or CAN frame. The value is put into `data`.
    Frame { id: u32, data: Vec<u8>, ack: Ack },
    /// The device has no such point. Each of its values stands for writes to its parts.
    Mode,
}

/// The frame in which the device says what it has applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub id: u32,
    /// Where the value stands.
    pub byte: usize,
    /// Where the low byte of the command's sequence stands.
    pub sequence: Option<usize>,
    pub timeout: Option<Duration>,
}

impl Setting {
    /// The value of the mode `normal`, which writes nothing. The others count on from it.
    pub const NORMAL: Decimal = Decimal::ONE;

    pub fn is_mode(&self) -> bool {
        self.method == WriteMethod::Mode
    }

    /// Whether its value takes effect only with its parts, as a limit does that is switched on.
    pub fn has_switch(&self) -> bool {
        !self.is_mode() && !self.parts.is_empty()
    }

    /// Whether the setting of this name is one of its parts.
    pub fn has_part(&self, point: &str) -> bool {
        self.parts.iter().any(|part| part.point == point)
    }

    /// The parts that are written while it holds `value`, in order, each with its own value.
    pub fn parts_for(&self, value: Decimal) -> impl Iterator<Item = (&str, Decimal)> {
        let parts = self.parts.iter().filter(move |it| it.mode.is_none_or(|mode| mode == value));
        parts.filter_map(|part| Some((part.point.as_str(), self.operand(&part.value)?)))
    }

    /// `None` for a parameter that it does not have.
    pub fn operand(&self, operand: &Operand) -> Option<Decimal> {
        match operand {
            Operand::Number(number) => Some(*number),
            Operand::Parameter(name) => self.parameters.get(name).copied(),
        }
    }

    /// The number that a command means, or why it means none.
    pub fn number_of(&self, value: &PointValue) -> Result<Decimal, String> {
        let label = match value {
            PointValue::Number(number) => return Ok(*number),
            PointValue::Label(label) => label,
        };
        let mut found = self.labels().filter(|(_, own)| own == label);
        match (found.next(), found.next()) {
            (Some((number, _)), None) => Ok(number),
            (Some(_), Some(_)) => Err(format!("{label:?} stands for several numbers; give one")),
            _ if self.labels().next().is_none() => {
                Err("value must be a number, without quotes".to_owned())
            }
            _ => {
                let known = choices(label, self.labels().map(|(_, own)| own));
                Err(format!("{label:?} is no label of {}; {known}", self.point.name))
            }
        }
    }

    pub fn label_of(&self, value: Decimal) -> Option<&str> {
        self.labels().find(|(number, _)| *number == value).map(|(_, label)| label)
    }

    /// The value's label if that stands for no other, and else the number.
    pub fn named(&self, value: Decimal) -> PointValue {
        let label = self.label_of(value).map(|label| PointValue::Label(label.to_owned()));
        label.filter(|label| self.number_of(label).is_ok()).unwrap_or(PointValue::Number(value))
    }

    /// Each label with its value. A point whose scale the device chooses has none.
    fn labels(&self) -> impl Iterator<Item = (Decimal, &str)> {
        let labels = self.point.labels.iter().filter(|_| !self.point.has_exponent);
        labels.filter_map(|(&raw, label)| Some((self.value_of(Raw::Integer(raw))?, label.as_str())))
    }

    /// Why `value` may not be written.
    pub fn objection(&self, value: Decimal) -> Option<String> {
        let WriteLimits { min, max, .. } = self.limits;
        if !(min..=max).contains(&value) {
            let (min, max) = (min.normalize(), self.show(max));
            return Some(format!("{} is outside {min} to {max}", self.show(value)));
        }
        let is_inexact = self.field.exponent.is_none() && self.to_bits(value, 0).is_none();
        is_inexact.then(|| format!("the device cannot hold {} exactly", self.show(value)))
    }

    /// `None` unless these bits read as `value` again, so nothing is rounded, clamped or wrapped.
    pub fn to_bits(&self, value: Decimal, exponent: i8) -> Option<u64> {
        let (point, field) = (&self.point, &self.field);
        let power = Decimal::from_scientific(&format!("1e{exponent}")).ok()?;
        let raw = value.checked_sub(point.offset)?.checked_div(point.scale)?.checked_div(power)?;
        let bits = match field.coding {
            Coding::Float if field.bits == 32 => {
                raw.to_string().parse::<f32>().ok()?.to_bits().into()
            }
            Coding::Float => raw.to_string().parse::<f64>().ok()?.to_bits(),
            _ => field.integer_bits(raw.to_i128()?),
        };
        // Digits may hold less than the bits do.
        let mut bytes = vec![0; field.size];
        field.put_bits(bits, &mut bytes);
        (self.to_value(field.try_take_bits(&bytes)?, exponent) == Some(value)).then_some(bits)
    }

    /// `None` if the bits mean no value.
    pub fn to_value(&self, bits: u64, exponent: i8) -> Option<Decimal> {
        let raw = match self.field.to_raw(bits) {
            Raw::Integer(integer) if exponent != 0 => Raw::Scaled(integer, exponent),
            raw => raw,
        };
        self.value_of(raw)
    }

    fn value_of(&self, raw: Raw<'_>) -> Option<Decimal> {
        match self.point.value(raw)? {
            Value::Number(number) => Decimal::from_str_exact(&number.to_string()).ok(),
            Value::Boolean(flag) => Some(u8::from(flag).into()),
            _ => None,
        }
    }

    pub fn is_read_as(&self, message: u32, point: &str) -> bool {
        self.method == WriteMethod::Registers { message } && self.point.name == point
    }

    /// Whether a device cannot tell their frames apart, so that each carries a value for both.
    pub fn shares_its_frame_with(&self, other: &Self) -> bool {
        let (
            WriteMethod::Frame { id, data, .. },
            WriteMethod::Frame { id: other_id, data: other_data, .. },
        ) = (&self.method, &other.method)
        else {
            return false;
        };
        let without_values = |data: &[u8]| {
            let mut data = data.to_vec();
            for field in [&self.field, &other.field] {
                let end = field.byte + field.size;
                data.resize(data.len().max(end), 0);
                field.put_bits(0, &mut data[field.byte..end]);
            }
            data
        };
        id == other_id && without_values(data) == without_values(other_data)
    }

    /// Each of its registers, with the bits that the value takes of it.
    pub fn register_masks(&self) -> Vec<(u16, u16)> {
        let field = &self.field;
        let mut bytes = vec![0; field.size.max(2 * field.registers.len())];
        match field.digits {
            Some(_) => bytes.fill(u8::MAX),
            None => field.put_bits(u64::MAX, &mut bytes[..field.size]),
        }
        let masks = bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes);
        field.registers.iter().map(|register| register.address).zip(masks).collect()
    }

    /// Whether a site may list it by its name.
    pub fn is_listable(&self) -> bool {
        !self.point.name.starts_with('_')
    }

    /// The value with its unit.
    pub fn show(&self, value: Decimal) -> String {
        format!("{} {}", value.normalize(), self.point.unit).trim_end().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use crate::profile::Profile;
    use crate::source::Source;

    #[test]
    fn a_value_is_written_exactly_or_not_at_all() {
        for (keys, value, exponent, bits) in [
            ("type = 'u16'", "65535", 0, Some(0xFFFF)),
            ("type = 'u16'", "65536", 0, None),
            ("type = 'u16'", "-1", 0, None),
            ("type = 'u16'", "40.5", 0, None),
            ("type = 'u16'", "40.5", -1, Some(405)),
            ("type = 'u16'", "45", 1, None),
            ("type = 'u16', unavailable = [65535]", "65535", 0, None),
            ("type = 'i16'", "-32768", 0, Some(0x8000)),
            ("type = 'i16'", "32768", 0, None),
            ("type = 'i16', scale = 0.1", "25.3", 0, Some(253)),
            ("type = 'i16', scale = 0.1", "25.35", 0, None),
            ("type = 'i16', scale = -10, offset = 5", "25", 0, Some(0xFFFE)),
            ("type = 'i16', negate = true", "2", 0, Some(0xFFFE)),
            ("type = 'u16', bit = 4, bits = 2", "4", 0, None),
            ("type = 'bool', bit = 3", "1", 0, Some(1)),
            ("type = 'bool'", "2", 0, None),
            ("type = 'u16', sign_bit = true", "-2", 0, Some(0x8002)),
            ("type = 'u16', sign_bit = true", "32768", 0, None),
            ("type = 'bcd', length = 2", "9999", 0, Some(9999)),
            ("type = 'bcd', length = 2", "10000", 0, None),
            ("type = 'bcd', length = 2, sign_bit = true", "-12", 0, Some(-12_i64 as u64)),
            ("type = 'bcd', length = 2, sign_bit = true", "8000", 0, None),
            ("type = 'bcd', length = 2", "-1", 0, None),
            ("type = 'f32'", "0.1", 0, Some(0x3DCC_CCCD)),
            ("type = 'f32'", "16777217", 0, None),
            ("type = 'u32'", "79228162514264337593543950335", -10, None),
        ] {
            let registers = if keys.contains("32") { "[1, 2]" } else { "[1]" };
            let text = format!(
                "protocol = 'modbus'\n[[message]]\nid = 1\nname = 'm'\npoints = \
                 [{{ name = 'p', registers = {registers}, {keys}, write = {{ min = 0, max = 1 }} }}]"
            );
            let profile = Profile::parse(&Source::new("", "", text)).unwrap();
            let written = profile.settings[0].to_bits(value.parse().unwrap(), exponent);
            assert_eq!(written, bits, "{keys}: {value}");
        }
    }
}
