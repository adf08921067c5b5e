//! A point of a profile: what it means, and where its bits stand in a payload.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use crate::config::error::choices;
use crate::config::scalar::Exact;
use crate::config::{ConfigError, Source};
use crate::model::{Point, PointType};

const MAX_POINTS: usize = 4096;

#[derive(Debug)]
pub struct PointSpec {
    /// A list's name has `{}` where the item's number goes.
    pub point: Point,
    /// A count byte, followed by that many values. Later points count their bytes from its end.
    pub list: bool,
    /// Where the value stands. The first field whose `when` holds is used.
    pub fields: Vec<Field>,
}

impl PointSpec {
    /// Read for the sake of a `when` or of the layout, but not reported.
    pub fn is_hidden(&self) -> bool {
        self.point.name.starts_with('_')
    }
}

#[derive(Clone, Debug)]
pub struct Field {
    pub byte: usize,
    pub size: usize,
    pub order: ByteOrder,
    pub coding: Coding,
    /// The value is `bits` bits of that number, from `bit` upwards.
    pub bit: u32,
    pub bits: u32,
    /// Bit patterns that mean no value.
    pub unavailable: Vec<u64>,
    /// Makes a boolean that is true for this bit pattern.
    pub equals: Option<u64>,
    /// The index of an earlier point, and the raw value that it must have.
    pub when: Option<(usize, i64)>,
}

impl Field {
    pub fn mask(&self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Unsigned,
    Signed,
    Float,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// `bytes` holds at most 8.
    pub fn read(self, bytes: &[u8]) -> u64 {
        let shift_in = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        match self {
            Self::Big => bytes.iter().fold(0, shift_in),
            Self::Little => bytes.iter().rev().fold(0, shift_in),
        }
    }

    pub fn write(self, number: u64, bytes: &mut [u8]) {
        bytes.iter_mut().zip(number.to_le_bytes()).for_each(|(byte, value)| *byte = value);
        if self == Self::Big {
            bytes.reverse();
        }
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Type {
    U8,
    I8,
    U16,
    I16,
    U24,
    I24,
    U32,
    I32,
    U64,
    I64,
    F32,
    F64,
    Bool,
    Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    name: Spanned<String>,
    byte: Spanned<i64>,
    r#type: Type,
    length: Option<Spanned<i64>>,
    byte_order: Option<ByteOrder>,
    bit: Option<Spanned<i64>>,
    bits: Option<Spanned<i64>>,
    equals: Option<u64>,
    #[serde(default)]
    unavailable: Vec<Spanned<i64>>,
    #[serde(default)]
    list: bool,
    when: Option<Spanned<BTreeMap<String, i64>>>,
    scale: Option<Exact>,
    offset: Option<Exact>,
    #[serde(default)]
    unit: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    counter: bool,
}

pub fn resolve(
    tables: &[Table],
    order: ByteOrder,
    max_payload_bytes: usize,
    source: &Source,
) -> Result<Vec<PointSpec>, ConfigError> {
    if let Some(excess) = tables.get(MAX_POINTS) {
        return Err(
            source.error(&excess.name, format!("a message has at most {MAX_POINTS} points"))
        );
    }
    let mut specs: Vec<PointSpec> = Vec::new();
    for table in tables {
        let mut field = field(table, order, source)?;
        let point = point(table, &field).map_err(|why| source.error(&table.name, why))?;
        if field.byte + field.size > max_payload_bytes {
            let why = format!(
                "the point ends at byte {}, but a payload has at most {max_payload_bytes}",
                field.byte + field.size
            );
            return Err(source.error(&table.byte, why));
        }
        field.when = table.when.as_ref().map(|when| condition(when, &specs, source)).transpose()?;
        let is_last = specs.last().is_some_and(|last| last.point.name == point.name);
        match specs.iter_mut().find(|spec| spec.point.name == point.name) {
            None => specs.push(PointSpec { point, list: table.list, fields: vec![field] }),
            Some(spec)
                if is_last
                    && spec.point == point
                    && spec.fields.iter().all(|field| field.when.is_some()) =>
            {
                spec.fields.push(field);
            }
            Some(_) => {
                let why = format!(
                    "a second point is named {:?}; that is only for neighbours that differ in their place and their `when`",
                    point.name
                );
                return Err(source.error(&table.name, why));
            }
        }
    }
    Ok(specs)
}

fn field(table: &Table, order: ByteOrder, source: &Source) -> Result<Field, ConfigError> {
    use Coding::{Float, Signed, Text, Unsigned};
    let length = source.number("length", table.length.as_ref(), 1..=1024)?;
    let (coding, size) = match (table.r#type, length) {
        (Type::Text, Some(length)) => (Text, length),
        (Type::Text, None) => {
            return Err(source.error(&table.name, "a text needs its length in bytes"));
        }
        (_, Some(_)) => return Err(source.error(&table.name, "length is only for type = \"text\"")),
        (Type::U8 | Type::Bool, _) => (Unsigned, 1),
        (Type::U16, _) => (Unsigned, 2),
        (Type::U24, _) => (Unsigned, 3),
        (Type::U32, _) => (Unsigned, 4),
        (Type::U64, _) => (Unsigned, 8),
        (Type::I8, _) => (Signed, 1),
        (Type::I16, _) => (Signed, 2),
        (Type::I24, _) => (Signed, 3),
        (Type::I32, _) => (Signed, 4),
        (Type::I64, _) => (Signed, 8),
        (Type::F32, _) => (Float, 4),
        (Type::F64, _) => (Float, 8),
    };
    if matches!(coding, Float | Text)
        && (table.bit.is_some() || table.bits.is_some() || table.equals.is_some())
    {
        return Err(source.error(&table.name, "bit, bits and equals are only for integers"));
    }
    let width = 8 * size.min(8) as i64;
    let bit: Option<u32> = source.number("bit", table.bit.as_ref(), 0..=width - 1)?;
    let bits =
        source.number("bits", table.bits.as_ref(), 1..=width - i64::from(bit.unwrap_or(0)))?;
    let mut field = Field {
        byte: source.number("byte", Some(&table.byte), 0..=0xFFFF)?.unwrap_or(0),
        size,
        order: table.byte_order.unwrap_or(order),
        coding,
        bit: bit.unwrap_or(0),
        bits: bits.unwrap_or(if bit.is_some() { 1 } else { width as u32 }),
        unavailable: Vec::new(),
        equals: table.equals,
        when: None,
    };
    // A sentinel may be written as its bits (0x8000) or as the signed number (-32768).
    let most = i64::try_from(field.mask()).unwrap_or(i64::MAX);
    let least = if field.bits == 64 { i64::MIN } else { -(most / 2) - 1 };
    for sentinel in &table.unavailable {
        let number: Option<i64> = source.number("unavailable", Some(sentinel), least..=most)?;
        field.unavailable.push(number.unwrap_or(0) as u64 & field.mask());
    }
    Ok(field)
}

fn point(table: &Table, field: &Field) -> Result<Point, String> {
    let name = table.name.get_ref();
    let plain = if table.list { name.replacen("{}", "1", 1) } else { name.clone() };
    let allowed = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    if !(1..=64).contains(&plain.len()) || !plain.chars().all(allowed) {
        return Err(format!("{name:?} is not a name: 1 to 64 letters, digits, '-', '_' or '.'"));
    }
    if table.list && (plain == *name || table.when.is_some()) {
        return Err(
            "a list needs {} in its name, as in \"cell{}_voltage\", and takes no `when`".into()
        );
    }
    let kind = match (field.coding, field.bits) {
        _ if table.r#type == Type::Bool || table.equals.is_some() => PointType::Boolean,
        (Coding::Text, _) => PointType::Text,
        (Coding::Float, 32) => PointType::Float,
        (Coding::Float, _) => PointType::Double,
        (Coding::Unsigned, 64) => PointType::Unsigned,
        _ => PointType::Integer,
    };
    if matches!(kind, PointType::Boolean | PointType::Text)
        && (table.scale.is_some() || table.offset.is_some())
    {
        return Err("scale and offset are only for numbers".into());
    }
    let mut point = Point::new(name, kind);
    point.scale = table.scale.map_or(point.scale, |scale| scale.0);
    point.offset = table.offset.map_or(point.offset, |offset| offset.0);
    point.unit.clone_from(&table.unit);
    point.counter = table.counter;
    if point.scale.is_zero() {
        return Err("scale is 0, which would make every value the same; the default is 1".into());
    }
    for (key, text) in &table.labels {
        let raw =
            key.strip_prefix("0x").map_or_else(|| key.parse(), |hex| i64::from_str_radix(hex, 16));
        let raw = raw.map_err(|_| {
            format!("the label key {key:?} is not a raw value, as in {{ 0 = \"idle\" }}")
        })?;
        point.labels.insert(raw, text.clone());
    }
    Ok(point)
}

fn condition(
    when: &Spanned<BTreeMap<String, i64>>,
    earlier: &[PointSpec],
    source: &Source,
) -> Result<(usize, i64), ConfigError> {
    let entries = when.get_ref();
    let Some((name, &raw)) = entries.first_key_value().filter(|_| entries.len() == 1) else {
        return Err(
            source.error(when, "when needs one point and its raw value, as in { mode = 2 }")
        );
    };
    let index = earlier.iter().position(|spec| &spec.point.name == name).ok_or_else(|| {
        let known = choices(name, earlier.iter().map(|spec| spec.point.name.as_str()));
        source.error(when, format!("when names {name:?}, which is no earlier point; {known}"))
    })?;
    Ok((index, raw))
}
