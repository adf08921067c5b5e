//! Gets messages into segments and onto the flash, and carries on when the disk does not.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::append::{Append, Write};
use super::block::MAX_OVERHEAD_BYTES;
use super::commit::Unsynced;
use super::index::{Index, Segment};
use super::pending::{Block, Pending};
use super::segment::{Log, RunFacts, SegmentName, Summary};
use super::{Job, Lane, PAGE_BYTES, twins};
use crate::config::Storage;
use crate::model::{Catalog, CatalogHash, Message, RunId, Uptime, earliest};
use crate::observe::Throttle;

/// Messages that come quicker than this share a write. Well within the 50 ms that a crash may cost.
const GATHER: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(1);

/// How one of the spool's jobs went.
pub enum Done {
    Opened(io::Result<Vec<(String, u64)>>),
    Appended(Append, io::Result<()>),
    CatalogsRemoved,
    Synced(Unsynced, io::Result<()>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sync {
    NotWanted,
    /// Once what is pending has been written.
    AfterAppend,
}

pub struct Spool {
    run: RunId,
    settings: Storage,
    /// `None` until the folder has been listed.
    index: Option<Index>,
    pending: Pending,
    /// The segment that each log is appended to.
    active: [Option<SegmentName>; 2],
    next_number: u64,
    /// Those whose two copies this run has seen to be right.
    stored_catalogs: BTreeSet<CatalogHash>,
    may_have_unused_catalogs: bool,
    /// While the append lane is busy, what it is writing.
    appending: Option<Summary>,
    append_at: Uptime,
    /// The oldest pending block needs this much room, which the cap does not leave.
    lacks_room: Option<u64>,
    unsynced: Unsynced,
    sync: Sync,
    /// When the sync lane is to start, or `None` if it has nothing to do.
    sync_at: Option<Uptime>,
    is_syncing: bool,
    /// Set while writing fails.
    failing: Option<Throttle>,
    sync_complaints: Throttle,
    /// Messages that never reached the disk.
    pub unprotected: u64,
}

impl Spool {
    pub fn new(run: RunId, settings: Storage) -> Self {
        Self {
            run,
            settings,
            index: None,
            pending: Pending::default(),
            active: [None; 2],
            next_number: 1,
            stored_catalogs: BTreeSet::new(),
            may_have_unused_catalogs: false,
            appending: None,
            append_at: Uptime::ZERO,
            lacks_room: None,
            unsynced: Unsynced::default(),
            sync: Sync::NotWanted,
            sync_at: None,
            is_syncing: false,
            failing: None,
            sync_complaints: Throttle::default(),
            unprotected: 0,
        }
    }

    pub fn append(
        &mut self,
        log: Log,
        catalog: &Arc<Catalog>,
        topic: &str,
        seq: u64,
        message: Message<'_>,
    ) {
        self.unprotected += u64::from(!self.pending.push(log, catalog, topic, seq, message));
        self.drop_excess();
    }

    /// Makes all that has been appended durable, as soon as can be.
    pub fn request_sync(&mut self) {
        self.sync = Sync::AfterAppend;
    }

    pub fn index(&self) -> Option<&Index> {
        self.index.as_ref()
    }

    pub fn index_mut(&mut self) -> Option<&mut Index> {
        self.index.as_mut()
    }

    /// Whether what was appended a moment ago can be read back.
    pub fn is_working(&self) -> bool {
        self.index.is_some() && self.failing.is_none() && self.lacks_room.is_none()
    }

    /// The lowest number of `topic` that is still on its way to the disk.
    pub fn first_unwritten(&self, topic: &str) -> Option<u64> {
        let mut in_flight = self.appending.iter().flat_map(Summary::iter);
        let first = in_flight.find(|(name, _)| ***name == *topic).map(|(_, seqs)| seqs.start);
        first.or_else(|| self.pending.first_seq(topic))
    }

    /// Nothing more will be written or synced, unless a failing disk comes back.
    pub fn is_settled(&self) -> bool {
        let is_busy = self.appending.is_some() || self.is_syncing;
        let has_work =
            !self.pending.is_empty() || self.sync == Sync::AfterAppend || self.sync_at.is_some();
        !is_busy && (!has_work || self.failing.is_some())
    }

    /// The segments that are still being appended to.
    pub fn active(&self) -> [Option<SegmentName>; 2] {
        self.active
    }

    pub fn is_active(&self, name: SegmentName) -> bool {
        self.active.contains(&Some(name))
    }

    pub fn max_bytes(&self) -> u64 {
        self.settings.max_bytes
    }

    /// The segment that must go to keep room under the cap: the oldest ordinary one, if there is
    /// any. It is closed for appending.
    pub fn victim(&mut self) -> Option<Segment> {
        let index = self.index.as_ref()?;
        // Room is made a little ahead, so that appending does not wait for it.
        let wanted = self.lacks_room.unwrap_or(0).max(self.segment_bytes() / 2);
        if index.used_bytes() + wanted <= self.settings.max_bytes {
            return None;
        }
        let oldest = |log| index.segments().iter().find(|segment| segment.name.log == log);
        let victim = oldest(Log::Ordinary).or_else(|| oldest(Log::Realtime))?;
        if self.is_active(victim.name) {
            if self.appending.is_some() {
                return None;
            }
            self.active[victim.name.log as usize] = None;
        }
        Some(victim.clone())
    }

    /// `name` is no longer on the disk.
    pub fn removed(&mut self, name: SegmentName) {
        if let Some(index) = &mut self.index {
            index.segments.retain(|segment| segment.name != name);
        }
        self.unsynced.segments.remove(&name);
        (self.lacks_room, self.may_have_unused_catalogs) = (None, true);
    }

    pub fn deadline(&self) -> Option<Uptime> {
        let has_work = self.index.is_none() || !self.pending.is_empty();
        let append_at = (has_work && self.appending.is_none() && self.lacks_room.is_none())
            .then_some(self.append_at);
        earliest([append_at, self.sync_at.filter(|_| !self.is_syncing)])
    }

    /// Call until it returns `None`. `facts` are for the header of a new segment.
    pub fn poll<D: From<Done>>(
        &mut self,
        facts: impl Fn() -> RunFacts,
        now: Uptime,
    ) -> Option<Job<D>> {
        if self.sync == Sync::AfterAppend
            && self.appending.is_none()
            && (self.pending.is_empty() || self.failing.is_some() && self.append_at > now)
        {
            self.sync_at.get_or_insert(now);
            if self.pending.is_empty() {
                self.sync = Sync::NotWanted;
            }
        }
        if !self.is_syncing
            && self.sync_at.take_if(|at| *at <= now).is_some()
            && !self.unsynced.is_empty()
        {
            self.is_syncing = true;
            let files = std::mem::take(&mut self.unsynced);
            return Some(Job::new(Lane::Sync, move |disk| {
                let outcome = files.sync(disk);
                Done::Synced(files, outcome)
            }));
        }
        if self.appending.is_some() {
            return None;
        }
        let job = self.poll_append_lane(facts, now)?;
        self.appending.get_or_insert_default();
        Some(job)
    }

    fn poll_append_lane<D: From<Done>>(
        &mut self,
        facts: impl Fn() -> RunFacts,
        now: Uptime,
    ) -> Option<Job<D>> {
        let is_due =
            self.append_at <= now || self.sync == Sync::AfterAppend && self.failing.is_none();
        let Some(index) = &mut self.index else {
            return is_due.then(|| Job::new(Lane::Append, |disk| Done::Opened(disk.open())));
        };
        // On this lane, so that it cannot cross the storing of the same catalog.
        if std::mem::take(&mut self.may_have_unused_catalogs) {
            let unused: Vec<CatalogHash> = index.unused_catalogs().collect();
            if !unused.is_empty() {
                index.catalogs.retain(|hash, _| !unused.contains(hash));
                self.stored_catalogs.retain(|hash| !unused.contains(hash));
                return Some(Job::new(Lane::Append, move |disk| {
                    // One that stays is found again at the next start.
                    unused
                        .into_iter()
                        .flat_map(twins::catalog_files)
                        .for_each(|file| drop(disk.remove(&file)));
                    Done::CatalogsRemoved
                }));
            }
        }
        if !is_due || self.pending.is_empty() || self.lacks_room.is_some() {
            return None;
        }
        let append = self.plan(facts)?;
        self.append_at = now + GATHER;
        let summary = self.appending.insert(Summary::default());
        append.writes.iter().for_each(|write| summary.merge(&write.summary));
        let reserve_bytes = self.settings.reserve_bytes;
        Some(Job::new(Lane::Append, move |disk| {
            let outcome = append.run(disk, reserve_bytes);
            Done::Appended(append, outcome)
        }))
    }

    pub fn handle_done(&mut self, done: Done, now: Uptime) {
        if !matches!(done, Done::Synced(..)) {
            self.appending = None;
        }
        match done {
            Done::Opened(Ok(files)) => {
                let index = Index::new(&files);
                self.next_number = index.segments().last().map_or(1, |last| last.name.number + 1);
                self.index = Some(index);
                self.may_have_unused_catalogs = true;
                self.works_again();
            }
            Done::Opened(Err(error)) => self.failed(&error, now),
            Done::Appended(append, Ok(())) => self.appended(append, now),
            Done::Appended(append, Err(error)) => self.append_failed(append, &error, now),
            Done::CatalogsRemoved => {}
            Done::Synced(files, outcome) => self.synced(files, outcome, now),
        }
    }

    fn segment_bytes(&self) -> u64 {
        let max = self.settings.max_bytes;
        (max / 16).clamp(PAGE_BYTES, (max / 1024).max(1 << 20))
    }

    /// Takes as many pending blocks as the cap has room for.
    fn plan(&mut self, facts: impl Fn() -> RunFacts) -> Option<Append> {
        let room = self.settings.max_bytes.saturating_sub(self.index.as_ref()?.used_bytes());
        let mut append = Append::default();
        while let Some(block) = self.pending.front() {
            let (catalogs, writes) = (append.catalogs.len(), append.writes.len());
            let at = self.place(block, &mut append, &facts);
            let write = &mut append.writes[at];
            let before = write.bytes.len();
            write.push_block(&block.body);
            if append.growth_bytes() > room {
                self.lacks_room = Some(append.growth_bytes()).filter(|_| append.blocks.is_empty());
                append.writes[at].bytes.truncate(before);
                append.writes.truncate(writes);
                append.catalogs.truncate(catalogs);
                break;
            }
            append.writes[at].summary.merge(&block.summary);
            append.blocks.extend(self.pending.pop());
        }
        append.then_sync = self.sync == Sync::AfterAppend && !append.blocks.is_empty();
        if self.pending.is_empty() {
            self.sync = Sync::NotWanted;
        }
        (!append.blocks.is_empty()).then_some(append)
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
        let segments = self.index.iter().flat_map(|index| index.segments().iter().rev());
        let active = self.active[block.log as usize]
            .and_then(|name| segments.into_iter().find(|segment| segment.name == name));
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

    fn appended(&mut self, append: Append, now: Uptime) {
        self.works_again();
        let Some(index) = &mut self.index else { return };
        for catalog in append.catalogs {
            index.catalogs.insert(catalog.hash, catalog.payload.len() as u64);
            self.stored_catalogs.insert(catalog.hash);
            self.unsynced.catalogs.insert(catalog.hash);
        }
        for write in append.writes {
            let name = write.name;
            if write.offset == 0 {
                index.segments.push(Segment {
                    name,
                    bytes: 0,
                    summary: Some(Summary::default()),
                    is_durable: false,
                });
                (self.active[name.log as usize], self.next_number) = (Some(name), name.number + 1);
                self.unsynced.has_new_files = true;
            }
            if let Some(segment) = index.get_mut(name) {
                segment.bytes = write.end();
                segment.summary.get_or_insert_default().merge(&write.summary);
            }
            self.unsynced.segments.insert(name);
        }
        if append.then_sync {
            self.sync_at.get_or_insert(now);
        }
    }

    /// What is at the end of the segments is now unknown, so they are not appended to again.
    fn append_failed(&mut self, append: Append, error: &io::Error, now: Uptime) {
        self.active = [None; 2];
        self.stored_catalogs.clear();
        if append.then_sync {
            self.sync = Sync::AfterAppend;
        }
        self.pending.put_back(append.blocks);
        self.drop_excess();
        self.failed(error, now);
    }

    fn synced(&mut self, files: Unsynced, outcome: io::Result<()>, now: Uptime) {
        self.is_syncing = false;
        if let Err(error) = outcome {
            if self.sync_complaints.allows(now) {
                log::error!(
                    "spool: cannot sync, so a power cut may lose more than it should: {error}"
                );
            }
            self.unsynced.merge(files);
            self.sync_at = Some(now + RETRY);
        } else if let Some(index) = &mut self.index {
            for name in files.segments {
                index.get_mut(name).into_iter().for_each(|segment| segment.is_durable = true);
            }
        }
    }

    fn failed(&mut self, error: &io::Error, now: Uptime) {
        self.append_at = now + RETRY;
        if self.failing.get_or_insert_default().allows(now) {
            log::error!(
                "spool: {error}; live data is still sent, but is unprotected until the disk works again"
            );
        }
    }

    fn works_again(&mut self) {
        if self.failing.take().is_some() {
            log::info!(
                "spool: the disk works again; {} messages so far were never written",
                self.unprotected
            );
        }
    }

    fn drop_excess(&mut self) {
        while let Some(block) = self.pending.pop_if_overfull() {
            self.unprotected += block.messages;
            self.lacks_room = None;
        }
    }
}
