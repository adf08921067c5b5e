//! `[storage]`: how much the spool may take, and how much a power cut may cost.

use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use crate::source::scalar::{DAY, Period, Size};
use crate::source::{ConfigError, Source};

const LARGEST_CAP: u64 = 64 << 30;
const LARGEST_DEFAULT_RESERVE: u64 = 16 << 20;
const DEFAULT_KEEP: Duration = Duration::from_hours(48);
const LONGEST_KEEP: Duration = Duration::from_hours(3660 * 24);

/// The limits of the spool.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub max_bytes: u64,
    pub commit_interval: Duration,
    /// How long delivered data stays, while there is room.
    pub keep: Duration,
    /// What is left free on the file system. `None` goes by its size.
    pub reserve_bytes: Option<u64>,
    /// What dead letters may take, beside the spool.
    pub max_dead_bytes: u64,
    /// An upgrade runs this configuration on trial, and may go back to the one before. So nothing
    /// is given up that the other one would have kept.
    pub is_trial: bool,
}

impl Storage {
    /// What is left free on a file system of `total_bytes`, if `reserve_bytes` does not say.
    pub fn default_reserve(total_bytes: u64) -> u64 {
        LARGEST_DEFAULT_RESERVE.min(total_bytes / 20)
    }

    /// The limits that the spool keeps to. On trial, it evicts only when the disk is full.
    #[must_use]
    pub fn in_force(self) -> Self {
        if self.is_trial {
            return Self { max_bytes: LARGEST_CAP, reserve_bytes: Some(0), ..self };
        }
        self
    }
}

/// The table as it is written, before it is checked.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    max_size: Option<Spanned<Size>>,
    commit_interval: Option<Spanned<Period>>,
    keep: Option<Spanned<Period>>,
    reserve: Option<Spanned<Size>>,
    max_dead_size: Option<Spanned<Size>>,
}

pub fn resolve(table: &Table, source: &Source) -> Result<Storage, ConfigError> {
    let max_bytes = source.size("max_size", table.max_size.as_ref(), 64 << 10..=LARGEST_CAP)?;
    let commit_interval =
        source.period("commit_interval", table.commit_interval.as_ref(), Duration::ZERO..=DAY)?;
    Ok(Storage {
        max_bytes: max_bytes.unwrap_or(256 << 20),
        commit_interval: commit_interval.unwrap_or(Duration::from_secs(5)),
        keep: source
            .period("keep", table.keep.as_ref(), Duration::ZERO..=LONGEST_KEEP)?
            .unwrap_or(DEFAULT_KEEP),
        max_dead_bytes: source
            .size("max_dead_size", table.max_dead_size.as_ref(), 16 << 10..=256 << 20)?
            .unwrap_or(8 << 20),
        reserve_bytes: table.reserve.as_ref().map(|size| size.get_ref().0),
        is_trial: false,
    })
}
