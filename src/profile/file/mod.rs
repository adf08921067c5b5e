//! Reads a profile's TOML file, on top of those that it extends.
//!
//! `schema` has the tables as they are written, and `draft` merges the files. Each other file checks
//! one kind of table or key.

mod alarm;
mod derived;
mod draft;
mod field;
mod field_type;
mod formula;
mod json;
mod keys;
mod message;
mod mode;
mod point;
mod protocol;
mod reference;
mod request;
mod schema;
mod setting;
mod variant;
mod write;

use std::time::Duration;

use keys::Written;
use schema::{File, KeepAliveTable};

use super::{KeepAlive, MAX_CAN_ID, Profile, locate};
use crate::source::scalar::{DAY, MILLISECOND};
use crate::source::{ConfigError, Source};

const MAX_EXTENDS: usize = 8;

pub fn parse(source: &Source) -> Result<Profile, ConfigError> {
    let file: File = source.parse_toml()?;
    let mut bases: Vec<(File, Source)> = Vec::new();
    loop {
        let (file, source) = bases.last().map_or((&file, source), |(file, source)| (file, source));
        let Some(name) = &file.extends else { break };
        if bases.len() == MAX_EXTENDS {
            let why =
                format!("profiles extend each other in a circle, or more than {MAX_EXTENDS} deep");
            return Err(source.error(name, why));
        }
        if locate::is_dbc(name.get_ref()) {
            return Err(source.error(name, "only a built-in or a .toml profile can be extended"));
        }
        let base = locate::find(name.get_ref(), source).map_err(|why| source.error(name, why))?;
        bases.push((base.parse_toml()?, base));
    }
    let mut layers: Vec<Written<'_, File>> =
        bases.iter().rev().map(|(file, source)| (file, source)).collect();
    layers.push((&file, source));
    resolve(&layers, source)
}

/// `layers` has the base first.
fn resolve(layers: &[Written<'_, File>], top: &Source) -> Result<Profile, ConfigError> {
    let protocol = protocol::resolve(layers, top)?;
    let order = layers.iter().rev().find_map(|(file, _)| file.byte_order);
    let order = order.unwrap_or(protocol.spec().byte_order);
    let drafts = draft::drafts(layers)?;
    let mut messages = message::resolve(&drafts, &protocol, order)?;
    if messages.is_empty() {
        return Err(top.file_error("a profile needs at least one [[message]]"));
    }
    let variants = variant::resolve(layers, &mut messages, top)?;
    derived::resolve(&drafts, &mut messages, &variants, top)?;
    let mut profile = Profile { variants, ..Profile::new(protocol, messages) };
    profile.baud = profile.protocol.spec().baud;
    for &(file, source) in layers {
        let period =
            |key, value: &Option<_>, least| source.period(key, value.as_ref(), least..=DAY);
        profile.description = file.description.clone().unwrap_or(profile.description);
        profile.baud = source.number("baud", file.baud.as_ref(), 50..=12_000_000)?.or(profile.baud);
        profile.poll = period("poll", &file.poll, Duration::ZERO)?.or(profile.poll);
        profile.gap = period("gap", &file.gap, Duration::ZERO)?.unwrap_or(profile.gap);
        profile.timeout = period("timeout", &file.timeout, MILLISECOND)?.or(profile.timeout);
        profile.offline_after =
            period("offline_after", &file.offline_after, Duration::ZERO)?.or(profile.offline_after);
        profile.ignore.extend(&file.ignore);
        if let Some(table) = &file.keep_alive {
            profile.keep_alive = Some(keep_alive(table.get_ref(), source)?);
        }
    }
    profile.settings = setting::resolve(layers, &drafts, &mut profile, order, top)?;
    let ids: Vec<u32> = profile.command_ids().collect();
    profile.ignore.extend(ids);
    Ok(profile)
}

fn keep_alive(table: &KeepAliveTable, source: &Source) -> Result<KeepAlive, ConfigError> {
    if table.data.get_ref().len() > 8 {
        return Err(source.error(&table.data, "a keep-alive frame has at most 8 bytes"));
    }
    Ok(KeepAlive {
        id: source.number("id", Some(&table.id), 0..=MAX_CAN_ID.into())?.unwrap_or_default(),
        data: table.data.get_ref().clone(),
        period: source
            .period("period", Some(&table.period), 10 * MILLISECOND..=DAY)?
            .unwrap_or(DAY),
    })
}
