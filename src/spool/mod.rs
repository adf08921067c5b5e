//! Two append-only logs on flash, one for real-time messages and one for the others.
//! `docs/storage.md` has the format.
//!
//! [`Spool`] does no I/O: it hands out [`Job`]s and is told how they went. It knows nothing of
//! consumers, so when to sync and what to remove is decided in `deliver`.

mod append;
mod block;
mod commit;
mod disk;
pub mod driver;
mod index;
mod pending;
mod segment;
#[cfg(test)]
pub mod simulated;
mod twins;
mod writer;

pub use commit::Unsynced;
pub use disk::{Disk, Forgiving, Job, Lane, Space, unless_gone};
pub use index::{Index, Segment, on_disk};
pub use segment::{Log, RunFacts, SegmentName, SegmentReader, Summary, TopicFacts};
pub use twins::{LedgerSlot, load_catalog};
pub use writer::{Done, Spool};

/// Names the folder. Any change that an older binary would misread needs the next number, and a
/// migration from this one.
const FORMAT_VERSION: u32 = 1;
const PAGE_BYTES: u64 = 4096;
/// Starts the names of payloads that no broker would take.
pub const SET_ASIDE_PREFIX: &str = "set-aside-";
