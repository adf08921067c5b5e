//! `[manage]`: whose jobs the gateway carries out.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::Uplink;
use crate::source::scalar::{DAY, Period};
use crate::source::{ConfigError, Source};

const DEFAULT_TRIAL: Duration = Duration::from_mins(10);
const MAX_KEYS: usize = 16;

/// The settings for jobs.
#[derive(Clone, Debug, PartialEq)]
pub struct Manage {
    /// minisign public keys, in base64.
    pub keys: Vec<String>,
    /// How long a new configuration or certificate has to reach the broker.
    pub trial: Duration,
    /// The gateway asks for a certificate until it has one of its own.
    pub enrol: bool,
    /// The program that installs an update which is no release of ours, and its arguments.
    pub hook: Vec<String>,
}

/// The table as it is written, before it is checked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    keys: Spanned<Vec<Spanned<PathBuf>>>,
    trial: Option<Spanned<Period>>,
    enrol: Option<Spanned<bool>>,
    hook: Option<Spanned<Vec<String>>>,
}

pub fn resolve(
    table: &Table,
    uplink: Option<&Uplink>,
    source: &Source,
) -> Result<Manage, ConfigError> {
    let Some(uplink) = uplink else {
        return Err(source.error(&table.keys, "jobs come from the broker, so add an [uplink]"));
    };
    if !(1..=MAX_KEYS).contains(&table.keys.get_ref().len()) {
        return Err(source.error(&table.keys, format!("keys must name 1 to {MAX_KEYS} files")));
    }
    let mut keys = Vec::new();
    for path in table.keys.get_ref() {
        let why = "this file holds no minisign public key; `minisign -G` writes one to a .pub file";
        let file = source.read_secret(path)?;
        keys.push(public_key(file.expose()).ok_or_else(|| source.error(path, why))?);
    }
    let enrol = table.enrol.as_ref().filter(|it| *it.get_ref());
    if let Some(enrol) = enrol
        && !uplink.broker.url.tls
    {
        return Err(source.error(enrol, "a certificate needs an uplink.url with mqtts://"));
    }
    if let Some(hook) = &table.hook
        && !hook.get_ref().first().is_some_and(|program| program.starts_with('/'))
    {
        return Err(source.error(hook, "hook must start with the whole path of a program"));
    }
    let trial = source.period("trial", table.trial.as_ref(), Duration::from_secs(1)..=DAY)?;
    Ok(Manage {
        keys,
        trial: trial.unwrap_or(DEFAULT_TRIAL),
        enrol: enrol.is_some(),
        hook: table.hook.as_ref().map(|it| it.get_ref().clone()).unwrap_or_default(),
    })
}

/// The key in a minisign `.pub` file, with or without the comment before it.
pub fn public_key(file: &[u8]) -> Option<String> {
    let (text, ..) = encoding_rs::UTF_8.decode(file);
    let mut lines = text.lines().map(str::trim);
    let key = lines.find(|line| minisign_verify::PublicKey::from_base64(line).is_ok())?;
    Some(key.to_owned())
}
