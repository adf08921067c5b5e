//! A profile's `protocol`, and the table that belongs to that protocol alone.

use std::time::Duration;

use toml::Spanned;

use super::keys::{Written, check_key};
use super::schema::{File, ProtocolName};
use crate::profile::mixed::Mixed;
use crate::profile::{Dialect, MAX_READ, ModbusLimits, Protocol, can_ids, framing, line_format};
use crate::source::{ConfigError, Source};

/// At 9600 baud, about as long on the line as another request with its pauses.
const DEFAULT_MAX_UNUSED: u16 = 20;
const MAX_CONNECT_DELAY: Duration = Duration::from_secs(10);

pub fn resolve(layers: &[Written<'_, File>], top: &Source) -> Result<Protocol, ConfigError> {
    let mut names =
        layers.iter().filter_map(|&(file, source)| Some((file.protocol.as_ref()?, source)));
    let Some((name, _)) = names.next() else {
        return Err(top.file_error(
            "protocol is missing; it is \"modbus\", \"sunspec\", \"can\", \"frame\", \"line\", \"pylontech\", \"jk-pb\", \"vedirect\", \"dsmr\", \"json\" or \"mqtt\"",
        ));
    };
    if let Some((other, source)) = names.find(|(other, _)| other.get_ref() != name.get_ref()) {
        return Err(source.error(other, "the profile that this extends has another protocol"));
    }
    let last_with = |has: fn(&File) -> bool| layers.iter().rfind(|(file, _)| has(file));
    let protocol = match name.get_ref() {
        ProtocolName::Frame => {
            let last = last_with(|file| file.frame.is_some());
            let (table, source) =
                last.map_or((None, top), |&(file, source)| (file.frame.as_ref(), source));
            Protocol::Frame(framing::resolve(table, source)?)
        }
        ProtocolName::Line => {
            let last = last_with(|file| file.line.is_some());
            let (table, source) = last
                .and_then(|&(file, source)| Some((file.line.as_ref()?, source)))
                .ok_or_else(|| top.file_error("a line profile needs [line], with its checksum"))?;
            Protocol::Line(Box::new(line_format::resolve(table, &words(layers), source)?))
        }
        ProtocolName::JkPb => Protocol::JkPb,
        ProtocolName::Vedirect => Protocol::VeDirect,
        ProtocolName::Dsmr => Protocol::Dsmr,
        ProtocolName::Can => {
            let last = last_with(|file| file.can.is_some());
            let (table, source) =
                last.map_or((None, top), |&(file, source)| (file.can.as_ref(), source));
            Protocol::Can(can_ids::resolve(table, source)?)
        }
        ProtocolName::Mqtt => Protocol::Mqtt,
        ProtocolName::Pylontech => {
            let tables = || {
                layers.iter().rev().filter_map(|(file, _)| Some(file.pylontech.as_ref()?.get_ref()))
            };
            Protocol::Pylontech(Dialect {
                version: tables().find_map(|table| table.version).unwrap_or(0x20),
                first_address: tables().find_map(|table| table.first_address).unwrap_or(2),
            })
        }
        ProtocolName::Modbus => Protocol::Modbus(modbus_limits(layers)?),
        ProtocolName::Sunspec => Protocol::SunSpec(modbus_limits(layers)?),
    };
    for &(file, source) in layers {
        check_key("[frame]", file.frame.as_ref(), &protocol, source)?;
        check_key("[line]", file.line.as_ref(), &protocol, source)?;
        check_key("[can]", file.can.as_ref(), &protocol, source)?;
        check_key("[pylontech]", file.pylontech.as_ref(), &protocol, source)?;
        check_key("[modbus]", file.modbus.as_ref(), &protocol, source)?;
        check_key("keep_alive", file.keep_alive.as_ref(), &protocol, source)?;
    }
    Ok(protocol)
}

/// The ids that are written as text.
fn words<'a>(layers: &[Written<'a, File>]) -> Vec<&'a str> {
    let mut words = Vec::new();
    for &(file, _) in layers {
        let of_messages = file.message.iter().filter_map(|it| it.id.as_ref());
        let of_commands = file.command.iter().flat_map(|it| [&it.id, &it.ack.get_ref().id]);
        for id in of_messages.chain(of_commands) {
            if let Mixed::Text(word) = id.get_ref() {
                words.push(word.as_str());
            }
        }
    }
    words
}

fn modbus_limits(layers: &[Written<'_, File>]) -> Result<ModbusLimits, ConfigError> {
    let mut limits = ModbusLimits {
        max_registers: MAX_READ,
        max_unused: DEFAULT_MAX_UNUSED,
        always_function_16: false,
        all_ones_unavailable: false,
        address: 1,
        connect_delay: Duration::ZERO,
    };
    for (file, source) in layers {
        let Some(table) = file.modbus.as_ref().map(Spanned::get_ref) else { continue };
        let count = |key, value: &Option<_>, least| {
            source.number(key, value.as_ref(), least..=MAX_READ.into())
        };
        limits = ModbusLimits {
            max_registers: count("max_registers", &table.max_registers, 1)?
                .unwrap_or(limits.max_registers),
            max_unused: count("max_unused", &table.max_unused, 0)?.unwrap_or(limits.max_unused),
            always_function_16: table.always_function_16.unwrap_or(limits.always_function_16),
            all_ones_unavailable: table.all_ones_unavailable.unwrap_or(limits.all_ones_unavailable),
            address: source
                .number("address", table.address.as_ref(), 1..=255)?
                .unwrap_or(limits.address),
            connect_delay: source
                .period(
                    "connect_delay",
                    table.connect_delay.as_ref(),
                    Duration::ZERO..=MAX_CONNECT_DELAY,
                )?
                .unwrap_or(limits.connect_delay),
        };
    }
    Ok(limits)
}
