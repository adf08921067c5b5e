//! The keys of a point that say where its bits stand.

use toml::Spanned;

use super::draft::Context;
use super::field_type;
use super::keys::check_key;
use super::schema::{PointTable, Type};
use crate::model::PointType;
use crate::profile::line_format::{FIELD_BYTES, MAX_FIELDS};
use crate::profile::{ByteOrder, Coding, Field, MAX_READ, Protocol, Register};
use crate::source::{ConfigError, Source};

pub fn resolve(
    table: &PointTable,
    context: &Context<'_>,
    source: &Source,
) -> Result<Field, ConfigError> {
    let (protocol, fail) = (context.protocol, |why: &str| source.error(&table.name, why));
    check_key("byte", table.byte.as_ref(), protocol, source)?;
    check_key("registers", table.registers.as_ref(), protocol, source)?;
    check_key("table", table.table.as_ref(), protocol, source)?;
    let mut field = field_type::resolve(table, context.order, source)?;
    let (coding, size) = (field.coding, field.size);
    if protocol.modbus().is_some() {
        place_in_registers(&mut field, table, context, source)?;
    } else if protocol.spec().takes("key") {
        if table.key.is_none() || table.list {
            return Err(fail("a point of a telegram has a `key`, and is no list"));
        }
    } else {
        field.byte = byte(table, context, source)?;
        let (end, most) = (field.byte + size, context.max_payload_bytes);
        if end > most {
            return Err(fail(&format!(
                "the point ends at byte {end}, but a payload has at most {most}"
            )));
        }
    }
    if matches!(coding, Coding::Float | Coding::Text)
        && (table.bit.is_some() || table.bits.is_some() || table.equals.is_some())
    {
        return Err(fail("bit, bits and equals are only for integers"));
    }
    let width =
        if field.digits.is_some() { field.bits.into() } else { 8 * field.size.min(8) as i64 };
    let bit: Option<u32> = source.number("bit", table.bit.as_ref(), 0..=width - 1)?;
    let bits =
        source.number("bits", table.bits.as_ref(), 1..=width - i64::from(bit.unwrap_or(0)))?;
    let whole = if table.r#type == Some(Type::Bool) { width as u32 } else { field.bits };
    field.bit = bit.unwrap_or(0);
    field.bits = bits.unwrap_or(if bit.is_some() { 1 } else { whole });
    (field.equals, field.negate) = (table.equals, table.negate);
    if field.negate && field.kind() != PointType::Integer {
        return Err(fail("negate is only for integers; a scale of -1 turns any number round"));
    }
    field.unavailable = sentinels(&field, table, protocol, source)?;
    Ok(field)
}

/// Where a point stands in a payload.
fn byte(table: &PointTable, context: &Context<'_>, source: &Source) -> Result<usize, ConfigError> {
    let fail = |why| source.error(&table.name, why);
    if matches!(context.protocol, Protocol::Line(format) if !format.separators.is_empty()) {
        let field: Option<usize> =
            source.number("field", table.field.as_ref(), 0..=MAX_FIELDS as i64 - 1)?;
        let field = field.filter(|_| table.byte.is_none());
        return field
            .map(|field| field * FIELD_BYTES)
            .ok_or_else(|| fail("missing key `field`; `byte` is for lines with separator = \"\""));
    }
    let byte = source.number("byte", table.byte.as_ref(), 0..=0xFFFF)?;
    byte.filter(|_| table.field.is_none()).ok_or_else(|| fail("missing key `byte`"))
}

fn place_in_registers(
    field: &mut Field,
    table: &PointTable,
    context: &Context<'_>,
    source: &Source,
) -> Result<(), ConfigError> {
    let Some(listed) = &table.registers else {
        return Err(source.error(&table.name, "missing key `registers`"));
    };
    let mut addresses: Vec<u16> = Vec::new();
    for address in listed.get_ref() {
        if let number @ (300_001..=365_536 | 400_001..=465_536) = *address.get_ref() {
            let table = if number < 400_000 { "input" } else { "holding" };
            let why = format!(
                "{number} is a manual's number for a register; write its zero-based address, {}, \
                 with table = \"{table}\"",
                number % 100_000 - 1
            );
            return Err(source.error(address, why));
        }
        addresses.extend(source.number::<u16>("a register", Some(address), 0..=0xFFFF)?);
    }
    let needed = field.size.div_ceil(2);
    if let Some(why) = address_and_count(&addresses, field) {
        return Err(source.error(listed, why));
    }
    if let (Coding::Text, &[first]) = (field.coding, &addresses[..]) {
        addresses = (first..=u16::MAX).take(needed).collect();
    }
    if addresses.len() != needed {
        let why = format!(
            "this type takes {needed} register(s), most significant first, but has {}",
            addresses.len()
        );
        return Err(source.error(listed, why));
    }
    match (field.coding, field.order) {
        (Coding::Text, ByteOrder::Little) => {
            return Err(source
                .error(&table.name, "a text in registers has its first letter in the high byte"));
        }
        (Coding::Text, _) => {}
        _ if field.digits.is_some() && field.size != 2 * needed => {
            return Err(source.error(&table.name, "digits in registers have an even length"));
        }
        // The list gives the order of the words, so `little` only swaps the bytes of each.
        (_, order) => {
            field.size = 2 * needed;
            if order == ByteOrder::Little {
                addresses.reverse();
            }
        }
    }
    let table = table.table.as_ref().map_or(context.table, |table| *table.get_ref());
    field.registers = addresses.into_iter().map(|address| Register { table, address }).collect();
    Ok(())
}

/// Manuals list an address and a count, which would pass for a high and a low word far apart.
fn address_and_count(addresses: &[u16], field: &Field) -> Option<String> {
    let &[first, second] = addresses else { return None };
    let is_text = field.coding == Coding::Text;
    let is_count =
        if is_text { second <= MAX_READ } else { usize::from(second) == field.size.div_ceil(2) };
    if !is_count || (first.abs_diff(second) == 1 && field.size.div_ceil(2) == 2) {
        return None;
    }
    let meant = if is_text {
        format!("[{first}] and length = {}", 2 * second)
    } else {
        format!("{:?}", (first..=u16::MAX).take(second.into()).collect::<Vec<_>>())
    };
    Some(format!(
        "registers lists each address, not an address and a count; for {second} from {first} write {meant}"
    ))
}

fn sentinels(
    field: &Field,
    table: &PointTable,
    protocol: &Protocol,
    source: &Source,
) -> Result<Vec<u64>, ConfigError> {
    let Some(listed) = &table.unavailable else {
        // SunSpec's "not implemented". A float has NaN, and a text is empty.
        return Ok(match field.coding {
            _ if !protocol.spec().has_models || field.bits < 16 => Vec::new(),
            Coding::Float => Vec::new(),
            Coding::Text => vec![0],
            _ if table.counter => vec![0],
            Coding::Signed => vec![1 << (field.bits - 1)],
            Coding::Unsigned | Coding::SignAndMagnitude => vec![field.mask()],
        });
    };
    // A sentinel may be written as its bits (0x8000) or as the signed number (-32768).
    let most = i128::from(field.mask());
    let least = -(most / 2) - 1;
    let bits = |sentinel: &Spanned<i128>| match *sentinel.get_ref() {
        number if (least..=most).contains(&number) => Ok(number as u64 & field.mask()),
        number => Err(source
            .error(sentinel, format!("unavailable is {number}, but must be {least} to {most}"))),
    };
    listed.iter().map(bits).collect()
}
