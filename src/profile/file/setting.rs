//! The points that a profile can write: those with `write` in Modbus, those of `[settings]`, each
//! `[[command]]`, and the modes.

use std::collections::BTreeMap;

use super::draft::{Context, Draft};
use super::keys::{self, Written, check_key};
use super::schema::{CommandTable, File, PointTable};
use super::{mode, point};
use crate::profile::line_format::FIELD_BYTES;
use crate::profile::{
    self, Ack, ByteOrder, MessageSpec, Placement, PointSpec, Profile, Protocol, Setting,
    WriteMethod,
};
use crate::source::scalar::{DAY, MILLISECOND};
use crate::source::{ConfigError, Source};

/// The most points of a file's `[settings]`.
const MAX_UNPOLLED: usize = 256;

/// A command takes the place of an earlier file's for the same point.
pub fn resolve(
    layers: &[Written<'_, File>],
    drafts: &[Draft<'_>],
    profile: &mut Profile,
    order: ByteOrder,
    top: &Source,
) -> Result<Vec<Setting>, ConfigError> {
    let mut tables = add_unpolled(layers, profile, order, top)?;
    let unpolled: Vec<&str> = tables.iter().map(|(table, _)| table.name()).collect();
    let mut settings = Vec::new();
    for message in profile.spoken() {
        let method = WriteMethod::Registers { message: message.id };
        settings.extend(message.points.iter().filter_map(|spec| setting(spec, method.clone())));
    }
    if profile.protocol.modbus().is_none()
        && let Some(Setting { point, .. }) = settings.first()
    {
        let why =
            format!("{:?} has write, which outside Modbus belongs in a [[command]]", point.name);
        return Err(top.file_error(why));
    }
    for &(file, source) in layers {
        let commands = file.command.iter().map(|table| command(table, profile, order, source));
        let commands = commands.collect::<Result<Vec<_>, _>>()?;
        settings.retain(|old| commands.iter().all(|new| new.point.name != old.point.name));
        settings.extend(commands);
    }
    for (at, setting) in settings.iter().enumerate() {
        let Setting { point, field, limits, .. } = setting;
        let is_wrong = |safe| field.exponent.is_none() && setting.to_bits(safe, 0).is_none();
        let why = if settings[..at].iter().any(|other| other.point.name == point.name) {
            "is the name of two points that can be written"
        } else if point.name.contains("{}")
            || !setting.is_listable() && !unpolled.contains(&&*point.name)
        {
            "is a list or hidden, and cannot be written"
        } else if settings[..at].iter().any(|other| other.shares_its_frame_with(setting)) {
            "has the id and the data of another command, so one would overwrite the other"
        } else if limits.safe.is_some_and(is_wrong) {
            "cannot hold its safe value exactly"
        } else {
            continue;
        };
        return Err(top.file_error(format!("{:?} {why}", point.name)));
    }
    tables.extend(drafts.iter().flat_map(|draft| &draft.points));
    for &(file, source) in layers {
        tables.extend(file.command.iter().map(|command| (&command.point, source)));
    }
    mode::resolve(layers, &tables, &mut settings, top)?;
    Ok(settings)
}

/// Adds the points of `[settings]` to the last message with fixed addresses, as hidden points
/// that no poll reads. Returns their tables. Each takes the place of an earlier file's of the same name.
fn add_unpolled<'a>(
    layers: &[Written<'a, File>],
    profile: &mut Profile,
    order: ByteOrder,
    top: &Source,
) -> Result<Vec<Written<'a, PointTable>>, ConfigError> {
    let mut tables: Vec<Written<'a, PointTable>> = Vec::new();
    for &(file, source) in layers {
        let Some(own) = file.settings.as_ref().map(|settings| &settings.points) else { continue };
        if let Some(excess) = own.get(MAX_UNPOLLED) {
            let why = format!("[settings] has at most {MAX_UNPOLLED} points");
            return Err(source.error(&excess.name, why));
        }
        source.check_unique("setting", own.iter().map(|table| &table.name))?;
        tables.retain(|(old, _)| own.iter().all(|new| new.name() != old.name()));
        tables.extend(own.iter().map(|table| (table, source)));
    }
    let (is_modbus, has_models) =
        (profile.protocol.modbus().is_some(), profile.protocol.spec().has_models);
    let mut added = Vec::new();
    for (table, source) in tables {
        let mut points = profile.messages.iter().flat_map(|message| &message.points);
        let is_taken = points.any(|spec| spec.point.name == table.name());
        let is_fixed = |it: &MessageSpec| !has_models || it.placement == Placement::Absolute;
        let last = profile.spoken().iter().rposition(is_fixed).filter(|_| is_modbus);
        let why = if is_taken && !std::ptr::eq(source, top) {
            // The point of a profile that extends this file wins.
            continue;
        } else if is_taken {
            "a message has a point of this name; give write to that one"
        } else if table.write.is_none() {
            "a setting needs write = { min = …, max = … }"
        } else if let Some(last) = last {
            let context = context(&profile.protocol, order, 0);
            let spec = point::resolve(&[(table, source)], &context)?.remove(0);
            profile.messages[last].points.push(PointSpec { hidden: true, ..spec });
            added.push((table, source));
            continue;
        } else {
            "the points of [settings] are only for Modbus, or SunSpec with an absolute message"
        };
        return Err(source.error(&table.name, why));
    }
    Ok(added)
}

/// For a point that stands in no message.
fn context(protocol: &Protocol, order: ByteOrder, max_payload_bytes: usize) -> Context<'_> {
    let table = profile::Table::Holding;
    Context { protocol, order, table, max_payload_bytes, repeats: false, drafts: &[] }
}

fn setting(spec: &PointSpec, method: WriteMethod) -> Option<Setting> {
    let (limits, field) = (spec.write?, spec.fields.first()?.clone());
    Some(Setting {
        point: spec.point.clone(),
        field,
        limits,
        full_range: limits.min..=limits.max,
        method,
        parts: Vec::new(),
        parameters: BTreeMap::new(),
    })
}

fn command(
    table: &CommandTable,
    profile: &Profile,
    order: ByteOrder,
    source: &Source,
) -> Result<Setting, ConfigError> {
    let protocol = &profile.protocol;
    check_key("[[command]]", Some(&table.id), protocol, source)?;
    let facts = protocol.spec();
    let (max_id, max_payload_bytes) =
        facts.sendable.unwrap_or((facts.max_id, facts.max_payload_bytes));
    let id = |id| keys::id(id, max_id, protocol, source);
    let context = context(protocol, order, max_payload_bytes);
    let spec = point::resolve(&[(&table.point, source)], &context)?.remove(0);
    let (byte, size) = spec.fields.first().map_or((0, 0), |it| (it.byte, it.size));
    let mut data = Vec::new();
    match protocol {
        Protocol::Line(format) => format.to_payload(&table.data.0, &mut data),
        _ => data.clone_from(&table.data.0),
    }
    data.resize(data.len().max(byte + size), 0);
    let written = table.ack.get_ref();
    let ack_byte = match (written.byte, written.field) {
        (Some(byte), None) if table.point.field.is_none() => byte.into(),
        (None, Some(field)) if table.point.field.is_some() => usize::from(field) * FIELD_BYTES,
        _ => {
            return Err(
                source.error(&table.ack, "ack needs `byte`, or `field` if its point has one")
            );
        }
    };
    let ack = Ack {
        id: id(&written.id)?,
        byte: ack_byte,
        sequence: written.sequence.map(usize::from),
        timeout: source.period("timeout", written.timeout.as_ref(), MILLISECOND..=DAY / 1440)?,
    };
    let has_sequence = matches!(protocol, Protocol::Frame(framing) if framing.sequence.is_some());
    let (id, fail) = (id(&table.id)?, |why: &str| source.error(&table.id, why));
    if !protocol.has_ids() {
        return Err(fail("these frames have no id, so nothing would show an acknowledgement"));
    } else if matches!(protocol, Protocol::Can(ids) if ids.address.is_some() && ids.destination.is_none())
    {
        return Err(fail("[can] needs destination, or every device would get this command"));
    } else if matches!(protocol, Protocol::Frame(it) if it.fixed_bytes(id).is_some_and(|it| data.len() > it))
    {
        return Err(fail("its data is longer than [frame] has it for this id"));
    } else if data.len() > max_payload_bytes {
        return Err(fail(&format!("its data has more than {max_payload_bytes} bytes")));
    } else if id == ack.id || profile.message_index(id).is_some() {
        return Err(fail(
            "a command needs an id of its own, or its echo would pass for the device",
        ));
    } else if ack.sequence.is_some() && !has_sequence {
        return Err(source.error(&table.ack, "these frames have no sequence to acknowledge"));
    } else if (ack.byte + size).max(ack.sequence.map_or(0, |at| at + 1)) > max_payload_bytes {
        let why = format!("this lies beyond the {max_payload_bytes} bytes of a frame");
        return Err(source.error(&table.ack, why));
    } else if ack.sequence.is_some_and(|at| (ack.byte..ack.byte + size).contains(&at)) {
        return Err(source.error(&table.ack, "the sequence cannot stand within the value"));
    }
    setting(&spec, WriteMethod::Frame { id, data, ack })
        .ok_or_else(|| fail("its point needs write = { min = …, max = …, safe = … }"))
}
