//! A point's table: what its value means, and how it depends on other points.

use std::collections::HashSet;

use rust_decimal::Decimal;
use toml::Spanned;

use super::draft::Context;
use super::keys::{self, Written, check_key};
use super::reference::{condition, earlier_index, reference};
use super::schema::{PointTable, Type};
use super::{alarm, field, json, write};
use crate::model::{Point, PointType};
use crate::profile::line_format::FIELD_BYTES;
use crate::profile::mixed::{Mixed, number_in_key};
use crate::profile::{Count, Digits, Field, PointSpec, ReportRule};
use crate::source::{ConfigError, Source, choices};

/// The longest array.
const MAX_ITEMS: u32 = 1024;

pub fn resolve(
    tables: &[Written<'_, PointTable>],
    context: &Context<'_>,
) -> Result<Vec<PointSpec>, ConfigError> {
    let mut specs: Vec<PointSpec> = Vec::with_capacity(tables.len());
    let mut names = HashSet::new();
    for &(table, source) in tables {
        check_key("field", table.field.as_ref(), context.protocol, source)?;
        check_key("key", table.key.as_ref(), context.protocol, source)?;
        let mut spec = match &table.sum {
            _ if table.value.is_some() => derived(table, source)?,
            Some(terms) => sum(table, terms, &specs, source)?,
            None if context.protocol.spec().takes("path") => in_json(table, source)?,
            None => placed(table, tables, &specs, context, source)?,
        };
        let &PointTable { on_change, deadband, max_silence, min_interval, .. } = table;
        spec.report = ReportRule { on_change, deadband, max_silence, min_interval };
        spec.simulate = table.simulate.map(|value| value.0.as_f64());
        spec.hidden = table.name().starts_with('_');
        spec.is_measurement = table.measurement.unwrap_or(true);
        spec.is_optional = table.optional.as_ref().is_some_and(|optional| *optional.get_ref());
        if let Some(key) = &table.alarm {
            let alarm = alarm::resolve(key.get_ref(), &spec.point);
            spec.alarm = Some(alarm.map_err(|why| source.error(key, why))?);
        }
        check(table, &spec, context, source)?;
        if names.insert(table.name()) {
            specs.push(spec);
            continue;
        }
        let is_alternative = |last: &&mut PointSpec| {
            last.point == spec.point
                && last.fields.last().is_some_and(|field| field.when.is_some())
                && !spec.fields.is_empty()
        };
        let Some(last) = specs.last_mut().filter(is_alternative) else {
            let why = format!(
                "a second point is named {:?}; that is only for neighbours that differ in their place and their `when`",
                table.name()
            );
            return Err(source.error(&table.name, why));
        };
        last.fields.append(&mut spec.fields);
    }
    Ok(specs)
}

fn check(
    table: &PointTable,
    spec: &PointSpec,
    context: &Context<'_>,
    source: &Source,
) -> Result<(), ConfigError> {
    check_key("count", table.count.as_ref(), context.protocol, source)?;
    check_key("optional", table.optional.as_ref(), context.protocol, source)?;
    check_key("path", table.path.as_ref(), context.protocol, source)?;
    check_key("when", table.when.as_ref(), context.protocol, source)?;
    check_key("sum", table.sum.as_ref(), context.protocol, source)?;
    let (name, is_list) = (table.name(), spec.list.is_some());
    let plain =
        if is_list || context.repeats { name.replacen("{}", "1", 1) } else { name.to_owned() };
    let allowed = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    let why = if !(1..=64).contains(&plain.len()) || !plain.chars().all(allowed) {
        format!("{name:?} is not a name: 1 to 64 letters, digits, '-', '_' or '.'")
    } else if !is_list && (table.stride.is_some() || table.counts_bytes) {
        "stride and counts_bytes are for a list".to_owned()
    } else if table.list && table.field.is_some() {
        "in a line, a list has count: a number, or the point that tells it".to_owned()
    } else if is_list && spec.is_optional {
        "a list cannot be optional".to_owned()
    } else if is_list && context.protocol.modbus().is_some() {
        "registers have no lists; give each value a point".to_owned()
    } else if is_list && (plain == name || table.when.is_some()) {
        "a list needs {} in its name, as in \"cell{}_voltage\", and takes no `when`".to_owned()
    } else {
        return Ok(());
    };
    Err(source.error(&table.name, why))
}

/// A point that stands in a payload or in registers.
fn placed(
    table: &PointTable,
    siblings: &[Written<'_, PointTable>],
    earlier: &[PointSpec],
    context: &Context<'_>,
    source: &Source,
) -> Result<PointSpec, ConfigError> {
    let mut field = field::resolve(table, context, source)?;
    let kind = if table.r#type == Some(Type::Bool) { PointType::Boolean } else { field.kind() };
    let mut point = meaning(table, Point::new(table.name(), kind))
        .map_err(|why| source.error(&table.name, why))?;
    point.has_exponent = field.has_exponent();
    if let Some(Digits::Decimal { decimals: Some(decimals), .. }) = field.digits {
        point.scale *= Decimal::new(1, decimals.into());
    }
    if let Some(when) = &table.when {
        field.when = Some(
            condition(when.get_ref(), earlier, context).map_err(|why| source.error(when, why))?,
        );
    }
    if let Some(name) = &table.exponent {
        check_key("exponent", Some(name), context.protocol, source)?;
        let Some(&(other, its_source)) =
            siblings.iter().find(|(other, _)| other.name() == name.get_ref())
        else {
            let known = choices(name.get_ref(), siblings.iter().map(|(other, _)| other.name()));
            return Err(
                source.error(name, format!("exponent names no point of this message; {known}"))
            );
        };
        field.exponent = match field::resolve(other, context, its_source)?.registers[..] {
            [register]
                if field.registers.iter().all(|own| own.table == register.table)
                    && matches!(kind, PointType::Integer | PointType::Unsigned) =>
            {
                Some(register)
            }
            _ => {
                return Err(source.error(
                    name,
                    "an exponent is for an integer, and is one register of the same table",
                ));
            }
        };
        point.has_exponent = true;
    }
    let (list, stride) = list(table, &field, earlier, context, source)?;
    let write = table.write.as_ref().map(|it| write::limits(it, &field, context.protocol, source));
    Ok(PointSpec {
        list,
        stride,
        counts_bytes: table.counts_bytes,
        key: table.key.as_ref().map(|key| key.get_ref().clone()),
        write: write.transpose()?,
        ..PointSpec::new(point, vec![field])
    })
}

/// What tells the length of the point's list, if it is one, and its stride in bytes.
fn list(
    table: &PointTable,
    field: &Field,
    earlier: &[PointSpec],
    context: &Context<'_>,
    source: &Source,
) -> Result<(Option<Count>, Option<usize>), ConfigError> {
    let unit = if table.field.is_some() { FIELD_BYTES } else { 1 };
    let strides = (field.size / unit) as i64..=1024;
    let stride = source.number::<usize>("stride", table.stride.as_ref(), strides)?;
    let stride = stride.map(|stride| stride * unit);
    let Some(count) = &table.count else {
        return Ok((table.list.then_some(Count::LeadingByte), stride));
    };
    check_key("count", Some(count), context.protocol, source)?;
    if let Mixed::Text(name) = count.get_ref() {
        let teller = reference(name, earlier, context).map_err(|why| source.error(count, why))?;
        return Ok((Some(Count::Point(teller)), stride));
    }
    let items = keys::number("count", count, 1..=MAX_ITEMS, source)? as usize;
    let end = field.byte + (items - 1) * stride.unwrap_or(field.size) + field.size;
    if end > context.max_payload_bytes || table.counts_bytes {
        let why = format!("an array counts items, within {} bytes", context.max_payload_bytes);
        return Err(source.error(count, why));
    }
    Ok((Some(Count::Fixed(items as u16)), stride))
}

/// A point that stands in a JSON document.
fn in_json(table: &PointTable, source: &Source) -> Result<PointSpec, ConfigError> {
    let fail = |why: &str| source.error(&table.name, why);
    let has_place = table.byte.is_some() || table.registers.is_some() || table.table.is_some();
    let has_bits = table.bit.is_some() || table.bits.is_some() || table.equals.is_some();
    let has_shape = table.length.is_some()
        || table.byte_order.is_some()
        || table.exponent.is_some()
        || table.list;
    let has_digits = matches!(table.r#type, Some(Type::Bcd | Type::Hex | Type::Decimal))
        || table.decimals.is_some()
        || table.signed
        || table.sign_bit;
    if has_place || has_bits || has_digits || has_shape || table.negate || table.write.is_some() {
        return Err(fail("a point in JSON has a path, and no bytes, bits, list, negate or write"));
    }
    let (point, path) = json::resolve(table, source)?;
    let point = meaning(table, point).map_err(|why| fail(&why))?;
    if point.has_exponent && !point.labels.is_empty() {
        return Err(fail("labels need an integer type, such as type = \"i32\""));
    }
    Ok(PointSpec { path: Some(path), ..PointSpec::new(point, Vec::new()) })
}

/// A point with a `value`. Its formula, and what follows from that, is left to [`super::derived`].
fn derived(table: &PointTable, source: &Source) -> Result<PointSpec, ConfigError> {
    let fail = |why: &str| source.error(&table.name, why);
    let has_place = table.byte.is_some()
        || table.registers.is_some()
        || table.path.is_some()
        || table.field.is_some()
        || table.key.is_some();
    let has_bits = table.bit.is_some() || table.bits.is_some() || table.equals.is_some();
    let is_list = table.list || table.count.is_some() || table.name().contains("{}");
    let changes_raw = table.offset.is_some()
        || table.exponent.is_some()
        || table.unavailable.is_some()
        || table.negate;
    let has_other_source = table.sum.is_some() || table.when.is_some() || table.write.is_some();
    if has_place || has_bits || is_list || changes_raw || has_other_source {
        return Err(fail(
            "a point with a value is not read from the device, so it has no place, bits, list, \
             offset, unavailable, sum, when or write; the formula can say these",
        ));
    }
    let kind = match table.r#type {
        None => PointType::Integer,
        Some(Type::Bool) => PointType::Boolean,
        Some(_) => return Err(fail("a point with a value is a number, or has type = \"bool\"")),
    };
    let point = meaning(table, Point::new(table.name(), kind)).map_err(|why| fail(&why))?;
    Ok(PointSpec { is_derived: true, ..PointSpec::new(point, Vec::new()) })
}

fn sum(
    table: &PointTable,
    terms: &Spanned<Vec<String>>,
    earlier: &[PointSpec],
    source: &Source,
) -> Result<PointSpec, ConfigError> {
    let fail = |why: &str| source.error(terms, why);
    let has_place = table.byte.is_some() || table.registers.is_some() || table.r#type.is_some();
    if has_place
        || table.scale.is_some()
        || table.offset.is_some()
        || table.when.is_some()
        || table.write.is_some()
    {
        return Err(fail("a sum has no place, type, scale, when or write of its own"));
    }
    let mut sum = Vec::new();
    for term in terms.get_ref() {
        let (name, sign) = term.strip_prefix('-').map_or((term.as_str(), 1), |name| (name, -1));
        sum.push((earlier_index(name, earlier).map_err(|why| fail(&why))?, sign));
    }
    let first = sum
        .first()
        .map(|&(index, _)| &earlier[index].point)
        .ok_or_else(|| fail("a sum needs points to add"))?;
    let is_alike = |PointSpec { point, list, .. }: &PointSpec| {
        let is_plain = point.offset.is_zero() && !point.has_exponent && list.is_none();
        is_plain && point.kind == PointType::Integer && point.scale == first.scale
    };
    // A sum of derived points becomes a formula, which takes any scales.
    let is_derived = sum.iter().any(|&(index, _)| earlier[index].is_derived);
    if !is_derived && !sum.iter().all(|&(index, _)| is_alike(&earlier[index])) {
        return Err(fail("the points of a sum must be integers of one scale, with no offset"));
    }
    let point = Point {
        scale: first.scale,
        unit: first.unit.clone(),
        ..Point::new(table.name(), first.kind)
    };
    Ok(PointSpec {
        sum,
        is_derived,
        ..PointSpec::new(meaning(table, point).map_err(|why| fail(&why))?, Vec::new())
    })
}

fn meaning(table: &PointTable, mut point: Point) -> Result<Point, String> {
    if matches!(point.kind, PointType::Boolean | PointType::Text)
        && (table.scale.is_some() || table.offset.is_some())
    {
        return Err("scale and offset are only for numbers".into());
    }
    point.scale = table.scale.map_or(point.scale, |scale| scale.0);
    point.offset = table.offset.map_or(point.offset, |offset| offset.0);
    point.counter = table.counter;
    if !table.unit.is_empty() {
        point.unit.clone_from(&table.unit);
    }
    if point.scale.is_zero() {
        return Err("scale is 0, which would make every value the same; the default is 1".into());
    }
    for (key, text) in &table.labels {
        let raw = number_in_key(key).ok_or_else(|| {
            format!("the label key {key:?} is not a raw value, as in {{ 0 = \"idle\" }}")
        })?;
        point.labels.insert(raw, text.clone());
    }
    Ok(point)
}
