//! A profile's TOML file.

use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::{ByteOrder, Dialect, MessageSpec, Profile, Protocol, framing, point};
use crate::config::scalar::{DAY, Name, Period};
use crate::config::{ConfigError, Source};

/// The commands of Pylontech's protocol that only read. 94 changes settings and 95 switches the
/// battery off, so a profile cannot name whatever it likes.
const PYLONTECH_READ_COMMANDS: [u32; 11] =
    [0x42, 0x44, 0x47, 0x4F, 0x51, 0x61, 0x62, 0x63, 0x92, 0x93, 0x96];
const MAX_CAN_ID: i64 = (1 << 29) - 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    description: String,
    protocol: Spanned<ProtocolName>,
    baud: Option<Spanned<i64>>,
    byte_order: Option<ByteOrder>,
    #[serde(default)]
    ignore: Vec<u32>,
    frame: Option<Spanned<framing::Table>>,
    pylontech: Option<Spanned<DialectTable>>,
    #[serde(default)]
    message: Vec<MessageTable>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum ProtocolName {
    Frame,
    Can,
    Pylontech,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DialectTable {
    version: Option<u8>,
    first_address: Option<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MessageTable {
    id: Spanned<i64>,
    name: Spanned<Name>,
    topic: Option<Name>,
    #[serde(default)]
    on_change: bool,
    poll: Option<Spanned<Period>>,
    request: Option<Spanned<Vec<u8>>>,
    header: Option<Spanned<i64>>,
    all_modules: Option<Spanned<bool>>,
    points: Vec<point::Table>,
}

pub fn parse(source: &Source) -> Result<Profile, ConfigError> {
    let file: File = source.parse_toml()?;
    let protocol = protocol(&file, source)?;
    if file.message.is_empty() {
        return Err(source.file_error("a profile needs at least one [[message]]"));
    }
    source.check_unique("message", file.message.iter().map(|table| &table.name))?;
    let is_pylontech = matches!(protocol, Protocol::Pylontech(_));
    let order =
        file.byte_order.unwrap_or(if is_pylontech { ByteOrder::Big } else { ByteOrder::Little });
    let mut messages: Vec<MessageSpec> = Vec::new();
    for table in &file.message {
        let message = message(table, &protocol, order, source)?;
        if let Some(other) = messages.iter().find(|other| other.id == message.id) {
            return Err(
                source.error(&table.id, format!("the message {:?} has this id too", other.name))
            );
        }
        messages.push(message);
    }
    let baud = source.number("baud", file.baud.as_ref(), 50..=12_000_000)?;
    Ok(Profile { description: file.description, protocol, baud, ignore: file.ignore, messages })
}

/// Refuses a key that belongs to the protocol `owner` in a profile of another.
fn only_for<T>(
    owner: &str,
    key: &str,
    value: Option<&Spanned<T>>,
    protocol: &Protocol,
    source: &Source,
) -> Result<(), ConfigError> {
    match value {
        Some(value) if protocol.name() != owner => {
            Err(source.error(value, format!("{key} is only for protocol = {owner:?}")))
        }
        _ => Ok(()),
    }
}

fn protocol(file: &File, source: &Source) -> Result<Protocol, ConfigError> {
    let protocol = match file.protocol.get_ref() {
        ProtocolName::Frame => Protocol::Frame(framing::resolve(file.frame.as_ref(), source)?),
        ProtocolName::Can => Protocol::Can,
        ProtocolName::Pylontech => {
            let table = file.pylontech.as_ref().map(Spanned::get_ref);
            Protocol::Pylontech(Dialect {
                version: table.and_then(|table| table.version).unwrap_or(0x20),
                first_address: table.and_then(|table| table.first_address).unwrap_or(2),
            })
        }
    };
    only_for("frame", "[frame]", file.frame.as_ref(), &protocol, source)?;
    only_for("pylontech", "[pylontech]", file.pylontech.as_ref(), &protocol, source)?;
    Ok(protocol)
}

fn message(
    table: &MessageTable,
    protocol: &Protocol,
    order: ByteOrder,
    source: &Source,
) -> Result<MessageSpec, ConfigError> {
    only_for("frame", "request", table.request.as_ref(), protocol, source)?;
    only_for("pylontech", "header", table.header.as_ref(), protocol, source)?;
    only_for("pylontech", "all_modules", table.all_modules.as_ref(), protocol, source)?;
    let (max_id, max_payload_bytes) = match protocol {
        Protocol::Frame(framing) => (framing.id.max().into(), framing.max_payload_bytes()),
        Protocol::Can => (MAX_CAN_ID, 64),
        Protocol::Pylontech(_) => (0xFF, 2047),
    };
    let id = source.number("id", Some(&table.id), 0..=max_id)?.unwrap_or_default();
    if matches!(protocol, Protocol::Pylontech(_)) && !PYLONTECH_READ_COMMANDS.contains(&id) {
        let why = format!(
            "{id:02X} is not a read command; those are, in hex, {PYLONTECH_READ_COMMANDS:02X?}"
        );
        return Err(source.error(&table.id, why));
    }
    let header_bytes = source.number("header", table.header.as_ref(), 0..=16)?.unwrap_or(0);
    let all_modules = table.all_modules.as_ref().is_some_and(|all| *all.get_ref());
    if all_modules && header_bytes == 0 {
        return Err(source
            .error(&table.name, "all_modules needs a header, whose last byte counts the modules"));
    }
    let points = point::resolve(&table.points, order, max_payload_bytes, source)?;
    if points.iter().all(super::PointSpec::is_hidden) {
        return Err(source.error(&table.name, "a message needs at least one point to report"));
    }
    let name = table.name.get_ref();
    Ok(MessageSpec {
        id,
        name: name.0.clone(),
        topic: table.topic.as_ref().unwrap_or(name).0.clone(),
        on_change: table.on_change,
        poll: source.period("poll", table.poll.as_ref(), Duration::ZERO..=DAY)?,
        request: table.request.as_ref().map(|bytes| bytes.get_ref().clone()),
        header_bytes,
        all_modules,
        points,
    })
}
