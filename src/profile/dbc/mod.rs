//! A DBC file as a profile. A statement that cannot be read is an error. One that can be read but
//! not used is passed over, with a warning.

mod database;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use database::{Database, Message, Signal};

use super::protocol::MAX_CAN_BYTES;
use super::spec::{MAX_MESSAGES, MAX_POINTS, MAX_POINTS_OF_MESSAGE};
use super::{
    ByteOrder, CanIds, Coding, Condition, Field, MAX_CAN_ID, MAX_STANDARD_ID, MessageSpec,
    PointSpec, Profile, Protocol, Reference,
};
use crate::model::{Point, PointType};
use crate::observe::printable;
use crate::source::{ConfigError, Source};

const TOPIC: &str = "signals";
const EXTENDED_FLAG: u32 = 1 << 31;
const MAX_MULTIPLEXOR_DEPTH: usize = 16;
const MAX_LABEL_MIB: usize = 32;

/// Each with its line.
type Warnings = Vec<(usize, String)>;

pub fn parse(source: &Source) -> Result<Profile, ConfigError> {
    let Database { messages, mut warnings, .. } = read(source)?;
    let (mut ids, mut names) = (HashSet::new(), HashSet::from([MessageSpec::AVAILABILITY]));
    let (mut specs, mut ignore) = (Vec::new(), Vec::new());
    for message in &messages {
        let id = message.id & !EXTENDED_FLAG;
        let flaw = match id {
            _ if message.signals.is_empty() => {
                ignore.push(id);
                continue;
            }
            _ if id > MAX_CAN_ID => "has no CAN id",
            _ if !ids.insert(id) => "has the id of an earlier one",
            _ => {
                let points = points(message, &mut warnings);
                let mut name = message.name.clone();
                if !names.insert(&message.name) {
                    name = format!("{name}_{id:X}");
                    warnings.push((
                        message.line,
                        format!("the name {} is taken, so this message is {name}", message.name),
                    ));
                }
                specs.push(MessageSpec {
                    id,
                    name,
                    topic: TOPIC.to_owned(),
                    points,
                    ..MessageSpec::default()
                });
                continue;
            }
        };
        warnings.push((message.line, format!("the message {} {flaw}; passed over", message.name)));
    }
    if specs.is_empty() {
        warnings.push((1, "there is no message with a signal, so nothing will be decoded".into()));
    }
    warnings.sort_by_key(|&(line, _)| line);
    let shown =
        |(line, why): &(usize, String)| format!("{}:{line}: {}", source.name(), printable(why));
    let has_long_ids = specs.iter().any(|spec| spec.id > MAX_STANDARD_ID);
    let ids = if has_long_ids { CanIds::DATABASE } else { CanIds::WHOLE };
    Ok(Profile {
        ignore,
        is_database: true,
        warnings: warnings.iter().map(shown).collect(),
        ..Profile::new(Protocol::Can(ids), specs)
    })
}

fn read(source: &Source) -> Result<Database<'_>, ConfigError> {
    let statements = syntax::statements(source.text())
        .map_err(|at| source.error_at(at..at, "this quote is never closed"))?;
    if !statements.iter().any(|it| matches!(it.keyword, "VERSION" | "NS_" | "BU_" | "BO_")) {
        return Err(source.file_error("has no message (BO_) and no header, so it is no DBC file"));
    }
    let (mut database, mut signals) = (Database::default(), 0);
    for mut statement in statements {
        let at = statement.offset..statement.offset;
        database
            .add(&mut statement)
            .map_err(|example| source.error_at(at.clone(), format!("expected {example}")))?;
        if database.label_bytes > MAX_LABEL_MIB << 20 {
            let why = format!(
                "a DBC file's labels take at most {MAX_LABEL_MIB} MiB, counting each use of a table"
            );
            return Err(source.error_at(at, why));
        }
        signals += usize::from(statement.keyword == "SG_");
        let in_last = database.messages.last().map_or(0, |last| last.signals.len());
        if database.messages.len() > MAX_MESSAGES
            || signals > MAX_POINTS
            || in_last > MAX_POINTS_OF_MESSAGE
        {
            let why = format!(
                "a DBC file has at most {MAX_MESSAGES} messages, {MAX_POINTS_OF_MESSAGE} signals in each and {MAX_POINTS} in all"
            );
            return Err(source.error_at(at, why));
        }
    }
    Ok(database)
}

/// In the file's order, except that a signal comes after its multiplexor.
fn points(message: &Message<'_>, warnings: &mut Warnings) -> Vec<PointSpec> {
    let mut pass_over = |signal: &Signal<'_>, flaw: &str| {
        warnings.push((signal.line, format!("the signal {} {flaw}; passed over", signal.name)));
    };
    let top = message.signals.iter().find(|it| it.is_multiplexor && it.selected_by.is_empty());
    let (mut points, mut indexes, mut names) = (Vec::new(), HashMap::new(), HashSet::new());
    let mut waiting: Vec<&Signal<'_>> = message.signals.iter().collect();
    for _ in 0..=MAX_MULTIPLEXOR_DEPTH {
        waiting.retain(|&signal| {
            let mut when = None;
            if !signal.selected_by.is_empty() {
                let key = signal.multiplexor.or(top.map(|top| top.key));
                let Some(&point) = key.and_then(|key| indexes.get(key)) else { return true };
                when = Some(Condition {
                    on: Reference { message: None, point },
                    raws: signal.selected_by.clone(),
                });
            }
            match point(signal, when, message.bytes) {
                Err(flaw) => pass_over(signal, flaw),
                Ok(_) if !names.insert(&signal.name) => {
                    pass_over(signal, "has the name of an earlier one")
                }
                Ok(point) => {
                    indexes.insert(signal.key, points.len());
                    points.push(point);
                }
            }
            false
        });
    }
    for signal in waiting {
        pass_over(
            signal,
            &format!("has no usable multiplexor within {MAX_MULTIPLEXOR_DEPTH} levels"),
        );
    }
    let conditions = points.iter().filter_map(|point| point.fields[0].when.as_ref());
    for index in conditions.map(|when| when.on.point).collect::<HashSet<_>>() {
        points[index].multiplexor = true;
    }
    points
}

fn point(
    signal: &Signal<'_>,
    when: Option<Condition>,
    frame_bytes: usize,
) -> Result<PointSpec, &'static str> {
    let (byte, bit, bits) =
        (usize::from(signal.start / 8), u32::from(signal.start % 8), u32::from(signal.bits));
    let coding = match bits {
        0 | 65.. => return Err("is not 1 to 64 bits long"),
        32 | 64 if signal.is_float => Coding::Float,
        _ if signal.is_float => return Err("is a float of neither 32 nor 64 bits"),
        _ if signal.is_signed => Coding::Signed,
        _ => Coding::Unsigned,
    };
    // A little-endian signal starts at its lowest bit, and a big-endian one at its highest.
    let (order, before) =
        if signal.is_little_endian { (ByteOrder::Little, bit) } else { (ByteOrder::Big, 7 - bit) };
    let size = (before + bits).div_ceil(8);
    let bit = if signal.is_little_endian { bit } else { 8 * size - before - bits };
    if byte + size as usize > frame_bytes.min(MAX_CAN_BYTES) {
        return Err("passes the end of its frame");
    }
    let field = Field { bit, bits, when, ..Field::new(byte, size as usize, order, coding) };
    let (scale, offset) =
        signal.scale.zip(signal.offset).ok_or("has a factor or an offset beyond 28 digits")?;
    // DBC tools work in doubles, and our values are to agree with theirs to the last digit.
    let kind = if signal.is_float { PointType::Double } else { field.kind() };
    let point = Point {
        scale,
        offset,
        unit: signal.unit.clone(),
        labels: signal.labels.clone(),
        ..Point::new(&signal.name, kind)
    };
    Ok(PointSpec::new(point, vec![field]))
}
