//! The keeping lane's work on the disk, apart from recovery and reading the backlog.

use std::io;
use std::sync::Arc;

use super::Parcel;
use crate::model::Catalog;
use crate::spool::{
    Disk, LedgerSlot, SET_ASIDE_PREFIX, Segment, SegmentName, SegmentReader, Summary, load_catalog,
    on_disk, unless_gone,
};

/// Saves the ledger, and then removes the segments that it shows to be done with.
pub struct Tidy {
    pub slot: LedgerSlot,
    pub ledger: Vec<u8>,
    pub durable: bool,
    pub finished: Vec<SegmentName>,
}

pub struct Tidied {
    pub slot: LedgerSlot,
    pub ledger_bytes: u64,
    pub removed: Vec<SegmentName>,
    pub outcome: io::Result<()>,
}

impl Tidy {
    pub fn run(mut self, disk: &dyn Disk) -> Tidied {
        let saved = self.slot.save(disk, &self.ledger, self.durable);
        let ledger_bytes = saved.as_ref().copied().unwrap_or(0);
        // On a full disk, only removing makes room for the ledger.
        let may_remove =
            saved.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::StorageFull);
        let (mut removed, mut outcome) = (Vec::new(), saved.map(drop));
        for name in self.finished.into_iter().filter(|_| may_remove) {
            match unless_gone(disk.remove(&name.to_string())) {
                Ok(()) => removed.push(name),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        // A run is forgotten once its segments are gone, so they must not come back.
        if self.durable && !removed.is_empty() {
            outcome = outcome.and(disk.sync_folder());
        }
        Tidied { slot: self.slot, ledger_bytes, removed, outcome }
    }
}

/// Removes `victim`, and says what was in it.
pub fn evict(disk: &dyn Disk, victim: Segment, catalog: &Arc<Catalog>) -> io::Result<Summary> {
    let Segment { name, bytes, summary, .. } = victim;
    let summary = match summary {
        Some(summary) => summary,
        None => {
            SegmentReader::new(name, bytes, load_catalog(disk, name.catalog, catalog)?)
                .survey(disk)?
                .summary
        }
    };
    unless_gone(disk.remove(&name.to_string()))?;
    Ok(summary)
}

/// Saves a payload and its catalog as files that `ampgate decode` reads. Returns the room that
/// they take, which is at most `room`.
pub fn set_aside(disk: &dyn Disk, parcel: &Parcel, room: u64) -> io::Result<u64> {
    let (Some(span), Some(catalog)) = (parcel.spans.first(), parcel.catalogs.first()) else {
        return Ok(0);
    };
    let stem = format!("{SET_ASIDE_PREFIX}{}-{}-{}", span.run, span.topic, span.seqs.start);
    let files =
        [(format!("{stem}.catalog"), &catalog.payload), (format!("{stem}.data"), &parcel.payload)];
    let bytes = files.iter().map(|(_, payload)| on_disk(payload.len() as u64)).sum();
    if bytes > room {
        return Err(io::ErrorKind::QuotaExceeded.into());
    }
    for (file, payload) in files {
        disk.write(&file, 0, payload)?;
        disk.sync(&file)?;
    }
    disk.sync_folder().map(|()| bytes)
}
