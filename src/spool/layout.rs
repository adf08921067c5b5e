//! Where blocks go: the two logs' open segments, and when a new one starts.

use std::collections::BTreeSet;

use super::append::{Append, Write};
use super::commit::Unsynced;
use super::index::{Index, Segment};
use super::pending::{Block, Pending};
use super::segment::{Log, RunFacts, SegmentName, Summary};
use crate::model::{CatalogHash, RunId};
use crate::storage::PAGE_BYTES;
use crate::storage::block::MAX_OVERHEAD_BYTES;

/// The spool's folder once it has been listed. [`Self::plan`] places pending blocks, and
/// [`Self::appended`] or [`Self::append_failed`] takes in how that went.
pub struct Layout {
    run: RunId,
    pub index: Index,
    pub max_bytes: u64,
    /// The segment that each log is appended to.
    pub active: [Option<SegmentName>; 2],
    next_number: u64,
    /// The catalogs whose two copies this run has seen to be right.
    stored_catalogs: BTreeSet<CatalogHash>,
    /// The last append, emptied. The next one reuses its lists.
    spare: Append,
}

impl Layout {
    pub fn new(run: RunId, files: &[(String, u64)], max_bytes: u64) -> Self {
        let index = Index::new(files);
        let next_number = index.segments().last().map_or(1, |last| last.name.number + 1);
        Self {
            run,
            index,
            max_bytes,
            active: [None; 2],
            next_number,
            stored_catalogs: BTreeSet::new(),
            spare: Append::default(),
        }
    }

    fn segment_bytes(&self) -> u64 {
        (self.max_bytes / 16).clamp(PAGE_BYTES, (self.max_bytes / 1024).max(1 << 20))
    }

    /// Room is made a little ahead, so that appending does not wait for it: at least enough for a new
    /// run's catalog and its two segments.
    pub fn is_near_cap(&self) -> bool {
        self.room_bytes() < (self.segment_bytes() / 2).max(4 * PAGE_BYTES)
    }

    fn room_bytes(&self) -> u64 {
        self.max_bytes.saturating_sub(self.index.used_bytes())
    }

    pub fn oldest(&self, log: Log) -> Option<&Segment> {
        self.index.segments().iter().find(|segment| segment.name.log == log)
    }

    /// Takes pending blocks, up to a segment's worth, and with `one_log` only those of the first's
    /// log. If the cap has no room for the first, it says how much that needs.
    pub fn plan(
        &mut self,
        pending: &mut Pending,
        one_log: bool,
        facts: impl Fn() -> RunFacts,
    ) -> Result<Append, u64> {
        let (room, mut append) = (self.room_bytes(), std::mem::take(&mut self.spare));
        while let Some(block) = pending.front() {
            let is_enough = |first: &Block| {
                one_log && first.log != block.log || append.growth_bytes() >= self.segment_bytes()
            };
            if append.blocks.first().is_some_and(is_enough) {
                break;
            }
            let (catalogs, writes) = (append.catalogs.len(), append.writes.len());
            let at = self.place(block, &mut append, &facts);
            let before = append.writes[at].bytes.len();
            append.writes[at].push_block(&block.body);
            if append.growth_bytes() > room {
                if append.blocks.is_empty() {
                    return Err(append.growth_bytes());
                }
                append.writes[at].bytes.truncate(before);
                append.writes.truncate(writes);
                append.catalogs.truncate(catalogs);
                break;
            }
            append.writes[at].summary.merge(&block.summary);
            append.blocks.extend(pending.pop());
        }
        Ok(append)
    }

    /// The index of the write that `block` is to join, which is added if need be.
    fn place(&self, block: &Block, append: &mut Append, facts: impl Fn() -> RunFacts) -> usize {
        let hash = block.catalog.hash;
        let fits = |name: SegmentName, end: u64| {
            name.catalog == hash
                && end + (block.body.len() + MAX_OVERHEAD_BYTES) as u64 <= self.segment_bytes()
        };
        let planned = append.writes.iter().rposition(|write| write.name.log == block.log);
        if let Some(at) =
            planned.filter(|&at| fits(append.writes[at].name, append.writes[at].end()))
        {
            return at;
        }
        let active = self.active[block.log as usize]
            .and_then(|name| self.index.segments().iter().rfind(|segment| segment.name == name));
        if let Some(segment) =
            active.filter(|segment| planned.is_none() && fits(segment.name, segment.bytes))
        {
            append.writes.push(Write::new(segment.name, segment.bytes));
        } else {
            if !self.stored_catalogs.contains(&hash)
                && append.catalogs.iter().all(|catalog| catalog.hash != hash)
            {
                append.catalogs.push(block.catalog.clone());
            }
            let number = self.next_number
                + append.writes.iter().filter(|write| write.offset == 0).count() as u64;
            let mut write =
                Write::new(SegmentName { number, run: self.run, catalog: hash, log: block.log }, 0);
            write.push_block(&facts().to_header());
            append.writes.push(write);
        }
        append.writes.len() - 1
    }

    pub fn appended(&mut self, mut append: Append, unsynced: &mut Unsynced) {
        for catalog in append.catalogs {
            self.index.catalogs.insert(catalog.hash, catalog.payload.len() as u64);
            self.stored_catalogs.insert(catalog.hash);
            unsynced.catalogs.insert(catalog.hash);
        }
        for write in append.writes.drain(..) {
            let name = write.name;
            if write.offset == 0 {
                self.index.segments.push(Segment {
                    name,
                    bytes: 0,
                    summary: Some(Summary::default()),
                    is_durable: false,
                    is_kept: false,
                });
                self.active[name.log as usize] = Some(name);
                self.next_number = name.number + 1;
                unsynced.has_new_files = true;
            }
            if let Some(segment) = self.index.get_mut(name) {
                segment.bytes = write.end();
                segment.summary.get_or_insert_default().merge(&write.summary);
            }
            unsynced.segments.insert(name);
        }
        append.blocks.clear();
        self.spare = Append { writes: append.writes, blocks: append.blocks, ..Append::default() };
    }

    /// Nothing is known now of the segments' ends, or that the catalogs are there. What may have
    /// been written counts against the cap.
    pub fn append_failed(&mut self, append: &Append) {
        for catalog in &append.catalogs {
            self.index.catalogs.insert(catalog.hash, catalog.payload.len() as u64);
        }
        for write in &append.writes {
            if let Some(segment) = self.index.get_mut(write.name) {
                segment.bytes = write.end();
            }
        }
        self.active = [None; 2];
        self.stored_catalogs.clear();
    }

    /// The catalogs that no segment needs. They are no longer relied on.
    pub fn release_unused_catalogs(&mut self) -> Vec<CatalogHash> {
        let unused: Vec<CatalogHash> = self.index.unused_catalogs().collect();
        self.stored_catalogs.retain(|hash| !unused.contains(hash));
        unused
    }
}
