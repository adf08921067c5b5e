//! Syncing: what has been written since the last time, and the job that makes it durable.

use std::collections::BTreeSet;
use std::io;

use super::Disk;
use super::disk::unless_gone;
use super::segment::SegmentName;
use super::twins::catalog_files;
use crate::model::CatalogHash;

#[derive(Default)]
pub struct Unsynced {
    pub segments: BTreeSet<SegmentName>,
    pub catalogs: BTreeSet<CatalogHash>,
    pub has_new_files: bool,
}

impl Unsynced {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.catalogs.is_empty()
    }

    pub fn merge(&mut self, other: Self) {
        self.segments.extend(other.segments);
        self.catalogs.extend(other.catalogs);
        self.has_new_files |= other.has_new_files;
    }

    /// Goes on after an error, because the other files may still be saved.
    pub fn sync(&self, disk: &dyn Disk) -> io::Result<()> {
        let catalogs = self.catalogs.iter().flat_map(|&hash| catalog_files(hash));
        let mut outcome = Ok(());
        for file in catalogs.chain(self.segments.iter().map(SegmentName::to_string)) {
            outcome = outcome.and(unless_gone(disk.sync(&file)));
        }
        if self.has_new_files { outcome.and(disk.sync_folder()) } else { outcome }
    }
}
