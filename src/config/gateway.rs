//! `[gateway]`: who this gateway is.

use std::path::PathBuf;

use serde::Deserialize;

use super::scalar::Name;
use super::{ConfigError, Source};

const DEFAULT_DATA_DIR: &str = "/var/lib/ampgate";

#[derive(Debug)]
pub struct Gateway {
    pub id: String,
    pub data_dir: PathBuf,
    /// The board's clock is right even when the kernel does not say so.
    pub clock_trusted: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    id: Name,
    data_dir: Option<PathBuf>,
    clock: Option<Clock>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Clock {
    Auto,
    Trusted,
}

pub fn resolve(table: Option<Table>, source: &Source) -> Result<Gateway, ConfigError> {
    let table = table.ok_or_else(|| {
        source
            .file_error("gateway.id is missing; start the file with [gateway] and id = \"home-42\"")
    })?;
    Ok(Gateway {
        id: table.id.0,
        data_dir: source.folder().join(table.data_dir.unwrap_or_else(|| DEFAULT_DATA_DIR.into())),
        clock_trusted: table.clock == Some(Clock::Trusted),
    })
}
