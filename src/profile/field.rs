//! Where a value's bits stand in a payload or in registers, and how they are coded.

use std::ops::RangeInclusive;

use serde::Deserialize;

use super::{Digits, Register, digits};
use crate::model::{PointType, Raw};

/// An earlier point of the same message, or the last value of a point of another message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference {
    pub message: Option<usize>,
    pub point: usize,
}

/// Holds while another point has one of these raw values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub on: Reference,
    pub raws: Vec<RangeInclusive<i64>>,
}

/// The place and the coding of one value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub byte: usize,
    /// Modbus: in place of `byte`, the registers whose bytes make the number.
    pub registers: Vec<Register>,
    /// Modbus: the register that holds the value's power of ten.
    pub exponent: Option<Register>,
    pub size: usize,
    pub order: ByteOrder,
    pub coding: Coding,
    /// The number is spelled out, and `coding` applies to what the digits say.
    pub digits: Option<Digits>,
    /// What its type can hold, where digits could say more.
    pub range: Option<RangeInclusive<i64>>,
    /// The value is `bits` bits of that number, from `bit` upwards.
    pub bit: u32,
    pub bits: u32,
    /// Bit patterns that mean no value.
    pub unavailable: Vec<u64>,
    /// Makes a boolean that is true for this bit pattern.
    pub equals: Option<u64>,
    pub negate: bool,
    pub when: Option<Condition>,
}

impl Field {
    /// A number of whole bytes.
    pub fn new(byte: usize, size: usize, order: ByteOrder, coding: Coding) -> Self {
        Self {
            byte,
            registers: Vec::new(),
            exponent: None,
            size,
            order,
            coding,
            digits: None,
            range: None,
            bit: 0,
            bits: 8 * size.min(8) as u32,
            unavailable: Vec::new(),
            equals: None,
            negate: false,
            when: None,
        }
    }

    pub fn mask(&self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// The number that its bytes hold. `None` if they should be digits, and are not.
    fn number(&self, bytes: &[u8]) -> Option<u128> {
        match self.digits {
            Some(digits) => digits.read(bytes, self.order).map(u128::from),
            None => Some(self.order.read(bytes)),
        }
    }

    /// Its own bits, of the bytes that it stands in. `None` if they spell no number.
    pub fn try_take_bits(&self, bytes: &[u8]) -> Option<u64> {
        let number = self.number(bytes)?;
        let is_too_long = matches!(self.digits, Some(Digits::Hex { width: width @ 1..16 }) if number >> (4 * width) > 0);
        let is_in_range = self.range.as_ref().is_none_or(|it| it.contains(&(number as i64)));
        (is_in_range && !is_too_long).then(|| (number >> self.bit) as u64 & self.mask())
    }

    /// The same, with all bits set where the bytes spell no number.
    pub fn take_bits(&self, bytes: &[u8]) -> u64 {
        self.try_take_bits(bytes).unwrap_or(self.mask())
    }

    /// The other bits stay.
    pub fn put_bits(&self, bits: u64, bytes: &mut [u8]) {
        let others = self.number(bytes).unwrap_or(0) & !(u128::from(self.mask()) << self.bit);
        let number = others | u128::from(bits & self.mask()) << self.bit;
        match self.digits {
            Some(digits) => digits.write(number as u64, bytes, self.order),
            None => self.order.write(number, bytes),
        }
    }

    /// Whether it is a decimal text with any number of decimals.
    pub fn has_exponent(&self) -> bool {
        matches!(self.digits, Some(Digits::Decimal { decimals: None, .. }))
    }

    /// The number in the bytes that it stands in.
    pub fn read(&self, bytes: &[u8]) -> Raw<'static> {
        let raw = self.try_take_bits(bytes).map(|bits| self.to_raw(bits));
        if !self.has_exponent() || raw == Some(Raw::Unavailable) {
            return raw.unwrap_or(Raw::Unavailable);
        }
        digits::decimal(bytes).map_or(Raw::Unavailable, |(digits, exponent)| {
            Raw::Scaled(if self.negate { digits.saturating_neg() } else { digits }, exponent)
        })
    }

    /// The bits that read as `integer`, if it is within the field's range.
    pub fn integer_bits(&self, integer: i128) -> u64 {
        let integer = if self.negate { -integer } else { integer };
        match self.coding {
            Coding::SignAndMagnitude if integer < 0 => {
                (integer.unsigned_abs() as u64 | 1 << (self.bits - 1)) & self.mask()
            }
            _ => integer as u64 & self.mask(),
        }
    }

    pub fn to_raw(&self, bits: u64) -> Raw<'static> {
        let integer = match (self.coding, self.equals) {
            _ if self.unavailable.contains(&bits) => return Raw::Unavailable,
            (_, Some(pattern)) => (bits == pattern).into(),
            (Coding::Signed, _) => (bits << (64 - self.bits)) as i64 >> (64 - self.bits),
            (Coding::SignAndMagnitude, _) if bits > self.mask() / 2 => {
                -((bits & (self.mask() / 2)) as i64)
            }
            (Coding::Float, _) if self.bits == 32 => {
                return Raw::Float(f32::from_bits(bits as u32));
            }
            (Coding::Float, _) => return Raw::Double(f64::from_bits(bits)),
            _ => bits as i64,
        };
        Raw::Integer(if self.negate { integer.saturating_neg() } else { integer })
    }

    pub fn kind(&self) -> PointType {
        match (self.coding, self.bits) {
            _ if self.equals.is_some() => PointType::Boolean,
            (Coding::Text, _) => PointType::Text,
            (Coding::Float, 32) => PointType::Float,
            (Coding::Float, _) => PointType::Double,
            (Coding::Unsigned, 64) => PointType::Unsigned,
            _ => PointType::Integer,
        }
    }

    /// Its registers and its exponent's, which belong in one request.
    pub fn all_registers(&self) -> impl Iterator<Item = Register> + Clone {
        self.registers.iter().copied().chain(self.exponent)
    }
}

/// How a field's bits are to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Unsigned,
    Signed,
    /// The highest bit is set for a negative number, and the others are its magnitude.
    SignAndMagnitude,
    Float,
    Text,
}

/// Which byte of a number comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// `bytes` holds at most 16. A 64-bit signal that starts within a byte takes 9.
    pub fn read(self, bytes: &[u8]) -> u128 {
        let shift_in = |number: u128, &byte: &u8| number << 8 | u128::from(byte);
        match self {
            Self::Big => bytes.iter().fold(0, shift_in),
            Self::Little => bytes.iter().rev().fold(0, shift_in),
        }
    }

    pub fn write(self, number: u128, bytes: &mut [u8]) {
        bytes.iter_mut().zip(number.to_le_bytes()).for_each(|(byte, value)| *byte = value);
        if self == Self::Big {
            bytes.reverse();
        }
    }
}
