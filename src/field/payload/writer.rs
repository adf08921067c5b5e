//! The reader's opposite: the bytes or registers that read as given values.

use std::collections::BTreeMap;

use super::{choose, integer};
use crate::model::{Point, Raw};
use crate::profile::{Count, Digits, Field, MessageSpec, PointSpec, Reference, Register, digits};

/// Where the values come from.
pub trait Writer {
    fn list_length(&mut self, point: &Point) -> u8;

    /// The value of the point with the index `index`.
    fn raw(&mut self, index: usize, field: &Field) -> Raw<'static>;
}

/// A condition on another message is taken to hold.
fn field_to_write<'a>(point: &'a PointSpec, integers: &[Option<i64>]) -> Option<&'a Field> {
    let local =
        |on: Reference| integers.get(on.point).copied().flatten().filter(|_| on.message.is_none());
    match choose(point, local) {
        Err(Raw::Unavailable) => point.fields.first(),
        field => field.ok(),
    }
}

/// Appends a payload.
pub fn write(spec: &MessageSpec, writer: &mut dyn Writer, out: &mut Vec<u8>) {
    let mut integers = Vec::new();
    let mut base = out.len();
    for (index, point) in spec.points.iter().enumerate() {
        let field = field_to_write(point, &integers);
        integers.push(None);
        let Some(field) = field else { continue };
        let has_count_byte = point.list == Some(Count::LeadingByte);
        let count: usize = match point.list {
            None => 1,
            Some(Count::Fixed(count)) => count.into(),
            Some(_) => writer.list_length(&point.point).into(),
        };
        let (at, step) = (base + field.byte + usize::from(has_count_byte), point.step(field));
        out.resize(out.len().max(at + (count * step).saturating_sub(step - field.size)), 0);
        if has_count_byte {
            out[at - 1] = (count * point.count_per_item(field)) as u8;
        }
        if matches!(point.list, Some(Count::LeadingByte | Count::Point(_))) {
            base = at + count * step;
        }
        for item in 0..count {
            let bytes = &mut out[at + item * step..][..field.size];
            let raw = writer.raw(index, field);
            integers[index] = integer(raw);
            write_one(field, raw, bytes);
        }
    }
}

/// Sets the registers of the points that are `wanted`.
pub fn write_registers(
    spec: &MessageSpec,
    writer: &mut dyn Writer,
    wanted: impl Fn(&Field) -> bool,
    words: &mut BTreeMap<Register, u16>,
) {
    let mut integers = Vec::new();
    let mut exponents = Vec::new();
    for (index, point) in spec.points.iter().enumerate() {
        let value = field_to_write(point, &integers).map(|field| (field, writer.raw(index, field)));
        integers.push(value.and_then(|(_, raw)| integer(raw)));
        let Some((field, raw)) = value.filter(|(field, _)| wanted(field)) else { continue };
        let word = |register| words.get(register).copied().unwrap_or(0);
        let mut bytes: Vec<u8> =
            field.registers.iter().map(word).flat_map(u16::to_be_bytes).collect();
        write_one(field, raw, &mut bytes);
        let written = bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes);
        words.extend(field.registers.iter().copied().zip(written));
        if let (Some(register), Raw::Scaled(_, exponent)) = (field.exponent, raw) {
            exponents.push((register, i16::from(exponent) as u16));
        }
    }
    // An exponent is a point too, whose own value must not replace the one that others rely on.
    words.extend(exponents);
}

fn write_one(field: &Field, raw: Raw<'_>, bytes: &mut [u8]) {
    let bits = match (raw, field.equals) {
        (Raw::Text(text), _) => {
            return bytes.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
        }
        (Raw::Integer(0), Some(pattern)) => !pattern,
        (Raw::Integer(_), Some(pattern)) => pattern,
        (Raw::Scaled(number, exponent), _) if field.has_exponent() => {
            let Some(Digits::Decimal { width, .. }) = field.digits else { return };
            let number = field.integer_bits(number.into()) as i64;
            return digits::write_decimal(number, exponent.unsigned_abs(), width, bytes);
        }
        (Raw::Integer(integer) | Raw::Scaled(integer, _), _) => field.integer_bits(integer.into()),
        (Raw::Float(float), _) => float.to_bits().into(),
        (Raw::Double(double), _) if field.bits == 32 => (double as f32).to_bits().into(),
        (Raw::Double(double), _) => double.to_bits(),
        (Raw::Absent | Raw::Unavailable, _) => field.unavailable.first().copied().unwrap_or(0),
    };
    field.put_bits(bits, bytes);
}
