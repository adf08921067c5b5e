//! Checks each `[[message]]`.

use std::collections::HashMap;
use std::time::Duration;

use super::draft::{Context, Draft};
use super::keys::{self, check_key};
use super::schema::MessageTable;
use super::{json, point, request};
use crate::model::filter::is_topic;
use crate::profile::{
    self, ByteOrder, Framing, Length, MessageSpec, Placement, Protocol, Repeat, ReportRule, Request,
};
use crate::source::ConfigError;
use crate::source::scalar::DAY;

/// The messages of a whole stack are no commands, and have their ids from here upwards.
const FIRST_STACK_ID: u32 = 0x100;
/// The longest message that may come in several frames.
const MAX_JOINED_BYTES: usize = 4096;

pub fn resolve(
    drafts: &[Draft<'_>],
    protocol: &Protocol,
    order: ByteOrder,
) -> Result<Vec<MessageSpec>, ConfigError> {
    let mut names_by_id = HashMap::new();
    let mut messages = Vec::new();
    for draft in drafts {
        let mut message = settings(draft, protocol)?;
        message.id = id(draft, protocol, message.is_stack)?;
        let told_by = match protocol {
            Protocol::Can(ids) => ids.pattern(message.id, Some(0)).value,
            _ => message.id,
        };
        if let Some(other) = names_by_id.insert(told_by, draft.name()) {
            return Err(draft.error(format!("the message {other:?} has this one's id too")));
        }
        json::resolve_message(draft, protocol, &mut message)?;
        message.placement = placement(draft, protocol)?;
        let table = draft.tables.iter().rev().find_map(|(table, _)| table.table.as_ref());
        let context = Context {
            protocol,
            order,
            table: table.map_or(profile::Table::Holding, |table| *table.get_ref()),
            max_payload_bytes: match message.part_bytes {
                Some(_) => MAX_JOINED_BYTES,
                None => {
                    fixed_bytes(protocol, message.id).unwrap_or(protocol.spec().max_payload_bytes)
                }
            },
            repeats: message.repeat.is_some(),
            drafts,
        };
        message.points = point::resolve(&draft.points, &context)?;
        if let (Protocol::Can(_), Some(Request::Frame { id, payload })) =
            (protocol, &message.request)
            && id.is_none_or(|id| id == message.id)
            && message.points.iter().flat_map(|it| &it.fields).any(|it| it.byte < payload.len())
        {
            return Err(draft.error(
                "its request has its id and data where its points are, and would pass for it",
            ));
        }
        if message.reported().next().is_none() {
            return Err(draft.error("a message needs at least one point to report"));
        }
        if message.is_stack
            && (messages.is_empty() || message.points.iter().any(|it| !it.is_derived))
        {
            return Err(draft.error(
                "a stack's message stands after the one that finds the modules, and each of its points has a value",
            ));
        }
        messages.push(message);
    }
    let sent = || drafts.iter().zip(&messages).filter(|(_, message)| !message.is_stack);
    if !protocol.has_ids()
        && sent().count() > 1
        && let Some((draft, _)) = sent().find(|(_, message)| message.request.is_none())
    {
        return Err(draft.error("these frames have no id, so each message needs its request"));
    }
    if let Protocol::Frame(Framing { length: Length::Fixed { .. }, .. }) = protocol
        && let Some((draft, _)) = sent().find(|(_, it)| fixed_bytes(protocol, it.id).is_none())
    {
        return Err(draft.error("the lengths of [frame] lack this message's id"));
    }
    Ok(messages)
}

fn fixed_bytes(protocol: &Protocol, id: u32) -> Option<usize> {
    if let Protocol::Frame(framing) = protocol { framing.fixed_bytes(id) } else { None }
}

fn id(draft: &Draft<'_>, protocol: &Protocol, is_stack: bool) -> Result<u32, ConfigError> {
    let given =
        draft.tables.iter().rev().find_map(|&(table, source)| Some((table.id.as_ref()?, source)));
    let (id, source) = given.ok_or_else(|| draft.error("missing key `id`"))?;
    if is_stack {
        return keys::number("the id of a stack's message", id, FIRST_STACK_ID..=0xFFFF, source);
    }
    let spec = protocol.spec();
    let most = spec.max_id.min(MessageSpec::AVAILABILITY_ID - 1);
    let number = keys::id(id, most, protocol, source)?;
    if let Some(commands) = spec.read_commands
        && !commands.contains(&number)
    {
        let why = format!("{number:02X} is not a read command; those are, in hex, {commands:02X?}");
        return Err(source.error(id, why));
    }
    Ok(number)
}

fn placement(draft: &Draft<'_>, protocol: &Protocol) -> Result<Placement, ConfigError> {
    let mut placement = Placement::Model;
    for &(table, source) in &draft.tables {
        check_key("absolute", table.absolute.as_ref(), protocol, source)?;
        check_key("from_model", table.from_model.as_ref(), protocol, source)?;
        check_key("present", table.present.as_ref(), protocol, source)?;
        let model = source.number("from_model", table.from_model.as_ref(), 1..=0xFFFE)?;
        placement = match (table.absolute.as_ref().map(|it| *it.get_ref()), model) {
            (Some(true), Some(_)) => {
                return Err(draft.error("a message has absolute or from_model, not both"));
            }
            (_, Some(model)) => Placement::FromModel(model),
            (Some(true), None) => Placement::Absolute,
            (Some(false), None) => Placement::Model,
            (None, None) => placement,
        };
    }
    let has_present = draft.tables.iter().any(|(table, _)| table.present.is_some());
    if matches!(placement, Placement::FromModel(_)) && !has_present {
        return Err(draft.error("from_model needs present, to tell which of the models is meant"));
    }
    if placement == Placement::Model && has_present && protocol.spec().has_models {
        return Err(
            draft.error("a device lists its models itself; present needs absolute or from_model")
        );
    }
    Ok(placement)
}

/// All but the id, the placement and the points.
fn settings(draft: &Draft<'_>, protocol: &Protocol) -> Result<MessageSpec, ConfigError> {
    let name = draft.name().to_owned();
    if name == MessageSpec::AVAILABILITY {
        return Err(draft.error("the gateway adds a message of this name itself; choose another"));
    }
    let mut spec = MessageSpec { topic: name.clone(), name, ..MessageSpec::default() };
    spec.all_ones_unavailable = protocol.modbus().is_some_and(|it| it.all_ones_unavailable);
    for &(table, source) in &draft.tables {
        check_key("request", table.request.as_ref(), protocol, source)?;
        check_key("part_bytes", table.part_bytes.as_ref(), protocol, source)?;
        check_key("first_part", table.first_part.as_ref(), protocol, source)?;
        check_key("stack", table.stack.as_ref(), protocol, source)?;
        check_key("header", table.header.as_ref(), protocol, source)?;
        check_key("all_modules", table.all_modules.as_ref(), protocol, source)?;
        check_key("table", table.table.as_ref(), protocol, source)?;
        check_key("repeat", table.repeat.as_ref(), protocol, source)?;
        check_key("suffix", table.suffix.as_ref(), protocol, source)?;
        if let Some(suffix) = table.suffix.as_ref().filter(|it| !is_topic(it.get_ref())) {
            return Err(source.error(
                suffix,
                "a suffix is the last levels of a topic, with no wildcard, such as \"SENSOR\"",
            ));
        }
        let request = table.request.as_ref().map(|it| request::resolve(it, protocol, source));
        let &MessageTable { on_change, deadband, max_silence, min_interval, .. } = table;
        let repeat = source.number("repeat", table.repeat.as_ref(), 1..=1024)?;
        spec = MessageSpec {
            topic: table.topic.as_ref().map_or(spec.topic, |topic| topic.0.clone()),
            report: ReportRule { on_change, deadband, max_silence, min_interval }.over(spec.report),
            poll: source.period("poll", table.poll.as_ref(), Duration::ZERO..=DAY)?.or(spec.poll),
            request: request.transpose()?.or(spec.request),
            part_bytes: source
                .number("part_bytes", table.part_bytes.as_ref(), 1..=1024)?
                .or(spec.part_bytes),
            first_part: source
                .number("first_part", table.first_part.as_ref(), 0..=1)?
                .or(spec.first_part),
            new_after: table.new_after.map(|period| period.0).or(spec.new_after),
            all_ones_unavailable: table.all_ones_unavailable.unwrap_or(spec.all_ones_unavailable),
            is_stack: table.stack.as_ref().map_or(spec.is_stack, |stack| *stack.get_ref()),
            header_bytes: source
                .number("header", table.header.as_ref(), 0..=16)?
                .unwrap_or(spec.header_bytes),
            all_modules: table.all_modules.as_ref().map_or(spec.all_modules, |all| *all.get_ref()),
            suffix: table
                .suffix
                .as_ref()
                .map(|it| it.get_ref().trim_start_matches('/').to_owned())
                .or(spec.suffix),
            repeat: repeat.map(|registers| Repeat { registers }).or(spec.repeat),
            ..spec
        };
    }
    if spec.all_modules && spec.header_bytes == 0 {
        return Err(draft.error("all_modules needs a header, whose last byte counts the modules"));
    }
    Ok(spec)
}
