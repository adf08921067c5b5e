//! One append: which pending blocks go where, and the writing of them.

use std::io;
use std::sync::Arc;

use super::mirrored;
use super::pending::Block;
use super::segment::{Log, SegmentName, Summary};
use crate::config::Storage;
use crate::model::Catalog;
use crate::storage::{Disk, block, on_disk};

/// Bytes for the end of one segment.
pub struct Write {
    pub name: SegmentName,
    pub offset: u64,
    pub bytes: Vec<u8>,
    pub summary: Summary,
}

impl Write {
    pub fn new(name: SegmentName, offset: u64) -> Self {
        Self { name, offset, bytes: Vec::new(), summary: Summary::default() }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }

    pub fn push_block(&mut self, body: &[u8]) {
        let offset = self.end();
        block::put(&mut self.bytes, self.name.identity(), offset, body);
    }
}

/// One job of writing, which is planned on the main thread and run on a worker.
#[derive(Default)]
pub struct Append {
    /// To be stored first.
    pub catalogs: Vec<Arc<Catalog>>,
    pub writes: Vec<Write>,
    /// What the writes were made from, to be tried again if they fail.
    pub blocks: Vec<Block>,
    /// A sync is to follow.
    pub then_sync: bool,
}

/// How an [`Append`] went.
pub enum Outcome {
    /// `total_bytes` is the size of the file system, or 0 if that is unknown.
    Written { total_bytes: u64 },
    /// Nothing was written. `by_us` if the reserve is still there: it is the spool that has filled
    /// the disk, and not another program.
    Full { by_us: bool, error: io::Error },
    /// Anything may have been written.
    Failed(io::Error),
}

impl Append {
    /// How much more room the spool will take.
    pub fn growth_bytes(&self) -> u64 {
        let growth = |write: &Write| {
            on_disk(write.end()) - if write.offset == 0 { 0 } else { on_disk(write.offset) }
        };
        let catalogs =
            self.catalogs.iter().map(|catalog| 2 * on_disk(catalog.payload.len() as u64));
        self.writes.iter().map(growth).chain(catalogs).sum()
    }

    pub fn is_all_realtime(&self) -> bool {
        self.blocks.iter().all(|block| block.log == Log::Realtime)
    }

    pub fn run(&self, disk: &dyn Disk, reserve_bytes: Option<u64>) -> Outcome {
        let space = match disk.space() {
            Ok(space) => space,
            Err(error) => return Outcome::Failed(error),
        };
        let reserve = reserve_bytes.unwrap_or(Storage::default_reserve(space.total));
        // Real-time messages may use the reserve, which is kept for them.
        let kept_free = if self.is_all_realtime() { 0 } else { reserve };
        if space.total > 0 && space.free < kept_free.saturating_add(self.growth_bytes()) {
            let why = format!(
                "the disk is full: {} bytes are free, and {reserve} are reserved",
                space.free
            );
            return Outcome::Full {
                by_us: space.free >= reserve / 2,
                error: io::Error::new(io::ErrorKind::StorageFull, why),
            };
        }
        self.write(disk)
            .map_or_else(Outcome::Failed, |()| Outcome::Written { total_bytes: space.total })
    }

    fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        self.catalogs.iter().try_for_each(|catalog| mirrored::store_catalog(disk, catalog))?;
        let written = self
            .writes
            .iter()
            .try_for_each(|write| disk.write(&write.name.file(), write.offset, &write.bytes));
        if written.is_err() {
            for new in self.writes.iter().filter(|write| write.offset == 0) {
                let _ = disk.remove(&new.name.file());
            }
        }
        written
    }
}
