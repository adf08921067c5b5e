//! A point's `type`, and the keys that go with it.

use std::ops::RangeInclusive;

use super::schema::{PointTable, Type};
use crate::profile::line_format::FIELD_BYTES;
use crate::profile::{ByteOrder, Coding, Digits, Field};
use crate::source::{ConfigError, Source};

const MAX_TEXT_BYTES: i64 = 1024;

/// A field of the point's type, which has no place yet.
pub fn resolve(
    table: &PointTable,
    order: ByteOrder,
    source: &Source,
) -> Result<Field, ConfigError> {
    let length = source.number("length", table.length.as_ref(), 1..=MAX_TEXT_BYTES)?;
    let decimals = source.number("decimals", table.decimals.as_ref(), 0..=9)?;
    let listed =
        table.registers.as_ref().map(|it| 2 * it.get_ref().len()).filter(|&bytes| bytes > 2);
    // In a line or a telegram every number is text, whatever its type.
    let room = (table.field.is_some() || table.key.is_some()).then_some(FIELD_BYTES);
    let order = table.byte_order.unwrap_or(order);
    let field = match (table.r#type, room) {
        (Some(Type::Text), _) => room
            .or(length)
            .or(listed)
            .map(|size| Field::new(0, size, order, Coding::Text))
            .ok_or("a text needs its length in bytes"),
        (Some(Type::Bcd | Type::Hex | Type::Decimal), _) | (_, Some(_)) => {
            spelled(table, length.or(listed), room, decimals, order)
        }
        (None, _) => Err("missing key `type`"),
        _ if length.is_some() => Err("length is only for the types text, bcd, hex and decimal"),
        (Some(kind), _) => Ok(binary(kind, order)),
    };
    field.and_then(|field| with_sign(field, table)).map_err(|why| source.error(&table.name, why))
}

fn binary(kind: Type, order: ByteOrder) -> Field {
    use Coding::{Float, Signed, Unsigned};
    let (coding, size) = match kind {
        Type::U16 => (Unsigned, 2),
        Type::U24 => (Unsigned, 3),
        Type::U32 => (Unsigned, 4),
        Type::U48 => (Unsigned, 6),
        Type::U64 => (Unsigned, 8),
        Type::I8 => (Signed, 1),
        Type::I16 => (Signed, 2),
        Type::I24 => (Signed, 3),
        Type::I32 => (Signed, 4),
        Type::I64 => (Signed, 8),
        Type::F32 => (Float, 4),
        Type::F64 => (Float, 8),
        _ => (Unsigned, 1),
    };
    Field::new(0, size, order, coding)
}

/// A number in digits. `room` is the size of its place, if that does not follow from `length`.
fn spelled(
    table: &PointTable,
    length: Option<usize>,
    room: Option<usize>,
    decimals: Option<u8>,
    order: ByteOrder,
) -> Result<Field, &'static str> {
    let size = room.or(length).ok_or("this type needs its length in bytes")?;
    let width = length.unwrap_or(0);
    let has_bits = table.bit.is_some() || table.bits.is_some();
    let (digits, coding, bits) = match table.r#type {
        Some(Type::Bcd) if room.is_some() => return Err("a line of text has no BCD"),
        Some(Type::Bcd) if size > 9 || has_bits => return Err("BCD has 1 to 9 bytes, and no bits"),
        Some(Type::Bcd) if table.sign_bit => (Digits::Bcd { has_sign: true }, Coding::Signed, 64),
        Some(Type::Bcd) => (Digits::Bcd { has_sign: false }, Coding::Unsigned, 63),
        Some(Type::Hex) => match width {
            0 if table.signed || table.sign_bit => return Err("a sign needs the length in digits"),
            0 => (Digits::Hex { width }, Coding::Unsigned, 64),
            1..=16 => (Digits::Hex { width }, Coding::Unsigned, 4 * width as u32),
            _ => return Err("hex has 1 to 16 digits"),
        },
        _ if width > FIELD_BYTES => return Err("a decimal has 1 to 64 characters"),
        kind => {
            let is_code = has_bits || table.equals.is_some() || !table.labels.is_empty();
            let is_whole = is_code
                || table.write.is_some()
                || table.alarm.is_some()
                || !matches!(kind, None | Some(Type::Decimal | Type::F32 | Type::F64));
            let digits = Digits::Decimal { width, decimals: decimals.or(is_whole.then_some(0)) };
            (digits, if has_bits { Coding::Unsigned } else { Coding::Signed }, 64)
        }
    };
    let range = table.r#type.and_then(range);
    Ok(Field { digits: Some(digits), range, bits, ..Field::new(0, size, order, coding) })
}

/// The numbers of an integer type of up to 32 bits.
fn range(kind: Type) -> Option<RangeInclusive<i64>> {
    let count = 1 << binary(kind, ByteOrder::Big).bits.min(32);
    match kind {
        Type::U8 | Type::U16 | Type::U24 | Type::U32 => Some(0..=count - 1),
        Type::I8 | Type::I16 | Type::I24 | Type::I32 => Some(-count / 2..=count / 2 - 1),
        _ => None,
    }
}

fn with_sign(field: Field, table: &PointTable) -> Result<Field, &'static str> {
    let is_hex = matches!(field.digits, Some(Digits::Hex { .. }));
    let is_unsigned = field.coding == Coding::Unsigned && (is_hex || field.digits.is_none());
    if table.decimals.is_some() && !matches!(field.digits, Some(Digits::Decimal { .. })) {
        return Err("decimals is for a number in decimal text; any other has a scale");
    }
    let coding = match (table.signed, table.sign_bit) {
        (false, false) => field.coding,
        (false, true) if matches!(field.digits, Some(Digits::Bcd { .. })) => field.coding,
        (true, false) if is_hex => Coding::Signed,
        (false, true) if is_unsigned => Coding::SignAndMagnitude,
        _ => {
            return Err(
                "signed is for type = \"hex\", and sign_bit for that, for BCD or for an unsigned type",
            );
        }
    };
    Ok(Field { coding, ..field })
}
