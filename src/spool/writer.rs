//! Gets messages onto the disk, and carries on when the disk does not.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::append::{Append, Outcome};
use super::commit::{Committer, Unsynced};
use super::index::{Index, Segment};
use super::layout::Layout;
use super::mirrored;
use super::pending::Pending;
use super::segment::{Log, RunFacts, SegmentName, Summary};
use crate::config::Storage;
use crate::model::{Catalog, CatalogHash, Message, RunId, Uptime, earliest};
use crate::observe::Throttle;
use crate::storage::{IoQueue, Job};

/// Messages that come quicker than this share a write. A crash may lose 50 ms, which is well above
/// it.
const GATHER: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(1);

/// How one of the spool's jobs went.
pub enum Done {
    Opened(io::Result<Vec<(String, u64)>>),
    Appended(Append, Outcome),
    CatalogsRemoved(Vec<CatalogHash>),
    Synced(Unsynced, io::Result<()>),
}

/// The writing end of the spool. It does no I/O, but hands out [`Job`]s and is told how they went.
///
/// [`Self::append`] adds a message to a bounded buffer, and [`Self::request_sync`] asks that all
/// messages so far become durable. [`Self::poll`] turns these into jobs: call it until it returns
/// `None`, and again at [`Self::deadline`]. Give each job's result to [`Self::handle_done`].
///
/// To stay under its cap, it names a [`Self::victim`]. Whoever deletes that or any other segment
/// calls [`Self::removed`]. While the disk fails, it keeps trying, and counts what its buffer
/// drops.
pub struct Spool {
    run: RunId,
    settings: Storage,
    /// `None` until the folder has been listed.
    layout: Option<Layout>,
    pending: Pending,
    may_have_unused_catalogs: bool,
    /// While a job of the append queue is under way, what it is writing.
    appending: Option<Summary>,
    /// When the next append may start.
    append_at: Uptime,
    /// The next block does not fit the cap or the disk, and waits for a segment to go.
    lacks_room: bool,
    /// A sync is to follow once what is pending has been written.
    wants_sync: bool,
    /// How many syncs have been requested.
    sync_requests: u64,
    /// The last request for a sync whose messages are all in the append that is under way.
    appending_request: u64,
    committer: Committer,
    /// While writing fails, why.
    failing: Option<(String, Throttle)>,
    /// Messages that were dropped on their way to the disk.
    dropped: u64,
}

impl Spool {
    pub fn new(run: RunId, settings: Storage) -> Self {
        Self {
            run,
            settings,
            layout: None,
            pending: Pending::default(),
            may_have_unused_catalogs: false,
            appending: None,
            append_at: Uptime::ZERO,
            lacks_room: false,
            wants_sync: false,
            sync_requests: 0,
            appending_request: 0,
            committer: Committer::default(),
            failing: None,
            dropped: 0,
        }
    }

    /// Buffers a message for the next write. What overflows the buffer is dropped and counted.
    pub fn append(
        &mut self,
        log: Log,
        catalog: &Arc<Catalog>,
        topic: &Arc<str>,
        seq: u64,
        message: Message<'_>,
    ) {
        if !self.pending.push(log, catalog, topic, seq, message) {
            self.dropped += 1;
        }
        self.drop_excess();
    }

    /// Makes all that has been appended durable, as soon as can be.
    pub fn request_sync(&mut self) {
        self.wants_sync = true;
        self.sync_requests += 1;
    }

    /// How many requests for a sync there have been, and how many of them have been met.
    pub fn syncs(&self) -> (u64, u64) {
        (self.sync_requests, self.committer.synced_request)
    }

    /// The messages that will never reach the disk.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// The room that the spool needs. Kept segments are not counted, because they give way.
    pub fn used_bytes(&self) -> u64 {
        self.index().map_or(0, |index| index.used_bytes() - index.kept_bytes())
    }

    /// Oldest first.
    pub fn segments(&self) -> &[Segment] {
        self.index().map_or(&[], Index::segments)
    }

    /// A copy of one log of one run, for a reader on a worker's thread. The oldest comes first.
    pub fn segments_of(&self, run: RunId, log: Log) -> Vec<Segment> {
        self.index().into_iter().flat_map(|index| index.segments_of(run, log)).cloned().collect()
    }

    /// Nobody is owed any of this closed segment, so it needs no sync and is evicted first.
    pub fn keep(&mut self, name: SegmentName) {
        if let Some(segment) = self.index_mut().and_then(|index| index.get_mut(name)) {
            segment.is_kept = true;
            self.committer.unsynced.segments.remove(&name);
        }
    }

    /// Undoes [`Self::keep`], because some of the segment is owed after all.
    pub fn reclaim(&mut self, name: SegmentName) {
        if let Some(segment) = self.index_mut().and_then(|index| index.get_mut(name)) {
            segment.is_kept = false;
        }
    }

    /// Whether messages are stored also when nobody is owed them.
    pub fn keeps_all(&self) -> bool {
        !self.settings.keep.is_zero()
    }

    pub fn max_bytes(&self) -> u64 {
        self.settings.max_bytes
    }

    pub fn index(&self) -> Option<&Index> {
        self.layout.as_ref().map(|layout| &layout.index)
    }

    pub fn index_mut(&mut self) -> Option<&mut Index> {
        self.layout.as_mut().map(|layout| &mut layout.index)
    }

    /// Notes what a reader has found segments to hold. True if there were any.
    pub fn surveyed(&mut self, summaries: Vec<(SegmentName, Summary)>) -> bool {
        let has_any = !summaries.is_empty();
        for (name, summary) in summaries {
            if let Some(segment) = self.index_mut().and_then(|index| index.get_mut(name)) {
                segment.summary.get_or_insert(summary);
            }
        }
        has_any
    }

    /// Whether what was appended a moment ago can be read back.
    pub fn is_working(&self) -> bool {
        self.layout.is_some() && self.failing.is_none()
    }

    pub fn failure(&self) -> Option<&str> {
        self.failing.as_ref().map(|(why, _)| why.as_str())
    }

    /// The messages that have not reached the disk, for now or for good.
    pub fn unprotected(&self) -> u64 {
        self.dropped + self.pending.messages()
    }

    /// The lowest number of `topic` that is still on its way to the disk.
    pub fn first_unwritten(&self, topic: &str) -> Option<u64> {
        let in_flight = self.appending.as_ref().and_then(|summary| summary.first_seq(topic));
        in_flight.or_else(|| self.pending.first_seq(topic))
    }

    /// Nothing more will be written or synced, unless a failing disk comes back.
    pub fn is_settled(&self) -> bool {
        let has_work = !self.pending.is_empty() || self.wants_sync;
        self.appending.is_none()
            && self.committer.is_idle()
            && (!has_work || self.failing.is_some())
    }

    /// The segments that are still being appended to.
    pub fn active(&self) -> [Option<SegmentName>; 2] {
        self.layout.as_ref().map_or([None; 2], |layout| layout.active)
    }

    /// Whether it is near its cap, or cannot write, which may be for want of room.
    pub fn may_need_room(&self) -> bool {
        self.is_stuck() || self.layout.as_ref().is_some_and(Layout::is_near_cap)
    }

    /// The segment that must go to make room: a kept one, or else the oldest ordinary one, if there
    /// is any. It is closed for appending.
    pub fn victim(&mut self) -> Option<Segment> {
        let layout = self.layout.as_mut()?;
        let is_near_cap = layout.is_near_cap();
        let waiting = if self.lacks_room { self.pending.front().map(|it| it.log) } else { None };
        if (is_near_cap || waiting.is_some())
            && let Some(kept) = layout.index.oldest_kept()
        {
            return Some(kept.clone());
        }
        let victim = match layout.oldest(Log::Ordinary) {
            Some(oldest) if is_near_cap || waiting.is_some() => oldest.clone(),
            // A waiting ordinary message is no reason to evict alarms.
            _ if is_near_cap || waiting == Some(Log::Realtime) => {
                layout.oldest(Log::Realtime)?.clone()
            }
            _ => return None,
        };
        let active = &mut layout.active[victim.name.log as usize];
        if *active == Some(victim.name) {
            if self.appending.is_some() {
                return None;
            }
            *active = None;
        }
        Some(victim)
    }

    /// `name` is no longer on the disk.
    pub fn removed(&mut self, name: SegmentName) {
        if let Some(index) = self.index_mut() {
            index.segments.retain(|segment| segment.name != name);
        }
        self.committer.unsynced.segments.remove(&name);
        self.may_have_unused_catalogs = true;
        if std::mem::take(&mut self.lacks_room) {
            self.append_at = Uptime::ZERO;
        }
    }

    pub fn deadline(&self) -> Option<Uptime> {
        let has_work = self.layout.is_none() || !self.pending.is_empty();
        earliest([
            (has_work && self.appending.is_none()).then_some(self.append_at),
            self.committer.deadline(),
        ])
    }

    /// Call until it returns `None`. `facts` are for the header of a new segment.
    pub fn poll<D: From<Done>>(
        &mut self,
        facts: impl Fn() -> RunFacts,
        now: Uptime,
    ) -> Option<Job<D>> {
        // A sync waits for the pending messages to be written, unless they cannot be.
        if self.wants_sync
            && self.appending.is_none()
            && (self.pending.is_empty() || self.is_stuck())
        {
            self.committer.request(now);
            self.wants_sync = !self.pending.is_empty();
            if !self.wants_sync {
                self.committer.written_request = self.sync_requests;
            }
        }
        if let Some(files) = self.committer.poll(now) {
            return Some(Job::new(IoQueue::Sync, move |disk| {
                let outcome = files.sync(disk);
                Done::Synced(files, outcome)
            }));
        }
        if self.appending.is_some() {
            return None;
        }
        let job = self.poll_append_queue(facts, now)?;
        self.appending.get_or_insert_default();
        Some(job)
    }

    fn is_stuck(&self) -> bool {
        self.failing.is_some() || self.lacks_room
    }

    fn poll_append_queue<D: From<Done>>(
        &mut self,
        facts: impl Fn() -> RunFacts,
        now: Uptime,
    ) -> Option<Job<D>> {
        let is_stuck = self.is_stuck();
        let is_due = self.append_at <= now || self.wants_sync && !is_stuck;
        let Some(layout) = &mut self.layout else {
            return is_due.then(|| Job::new(IoQueue::Append, |disk| Done::Opened(disk.open())));
        };
        // Catalogs are removed in the append queue, so that none is removed while it is being stored.
        if std::mem::take(&mut self.may_have_unused_catalogs)
            && let unused = layout.release_unused_catalogs()
            && !unused.is_empty()
        {
            return Some(Job::new(IoQueue::Append, move |disk| {
                // One that stays is tried again with the next segment that goes.
                Done::CatalogsRemoved(
                    unused
                        .into_iter()
                        .filter(|&hash| mirrored::remove_catalog(disk, hash).is_ok())
                        .collect(),
                )
            }));
        }
        if !is_due || self.pending.is_empty() {
            return None;
        }
        let mut append = match layout.plan(&mut self.pending, is_stuck, facts) {
            Ok(append) => append,
            Err(needed) => {
                self.wait_for_room(
                    &io::Error::other(format!(
                        "storage.max_size leaves no room for {needed} more bytes"
                    )),
                    now,
                );
                return None;
            }
        };
        append.then_sync = self.wants_sync;
        self.wants_sync &= !self.pending.is_empty();
        self.appending_request = if self.pending.is_empty() { self.sync_requests } else { 0 };
        self.append_at = if self.pending.is_empty() { now + GATHER } else { now };
        let summary = self.appending.insert(Summary::default());
        append.writes.iter().for_each(|write| summary.merge(&write.summary));
        let reserve_bytes = self.settings.reserve_bytes;
        Some(Job::new(IoQueue::Append, move |disk| {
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
                self.layout = Some(Layout::new(self.run, &files, self.settings.max_bytes));
                self.may_have_unused_catalogs = true;
                self.works_again();
            }
            Done::Opened(Err(error)) => self.failed(&error, now),
            Done::Appended(append, outcome) => self.appended(append, outcome, now),
            Done::CatalogsRemoved(removed) => {
                if let Some(index) = self.index_mut() {
                    index.catalogs.retain(|hash, _| !removed.contains(hash));
                }
            }
            Done::Synced(files, outcome) => {
                for name in self.committer.handle_done(files, outcome, now) {
                    if let Some(segment) = self.index_mut().and_then(|index| index.get_mut(name)) {
                        segment.is_durable = true;
                    }
                }
            }
        }
    }

    fn appended(&mut self, append: Append, outcome: Outcome, now: Uptime) {
        let Some(layout) = &mut self.layout else { return };
        match outcome {
            Outcome::Written { total_bytes } => {
                // On a small partition, a segment must not be all that there is.
                if total_bytes > 0 {
                    layout.max_bytes = self.settings.max_bytes.min(total_bytes);
                }
                // Real-time messages may use the reserve, so they prove nothing about the others.
                let proves_nothing = append.is_all_realtime() && !self.pending.is_empty();
                if append.then_sync {
                    self.committer.request(now);
                    self.committer.written_request =
                        self.committer.written_request.max(self.appending_request);
                }
                layout.appended(append, &mut self.committer.unsynced);
                if !proves_nothing {
                    self.works_again();
                }
                return;
            }
            // Kept data gives way whoever has filled the disk.
            Outcome::Full { by_us, error } if by_us || layout.index.oldest_kept().is_some() => {
                self.wait_for_room(&error, now)
            }
            Outcome::Full { error, .. } => {
                self.lacks_room = false;
                self.failed(&error, now);
            }
            Outcome::Failed(error) => {
                layout.append_failed(&append);
                self.failed(&error, now);
            }
        }
        self.wants_sync |= append.then_sync;
        self.pending.put_back(append.blocks);
        self.drop_excess();
    }

    /// Asks for an eviction. If none has come by the next try, that is a failure.
    fn wait_for_room(&mut self, error: &io::Error, now: Uptime) {
        self.append_at = now + RETRY;
        if std::mem::replace(&mut self.lacks_room, true) {
            self.failed(error, now);
        }
    }

    fn failed(&mut self, error: &io::Error, now: Uptime) {
        self.append_at = now + RETRY;
        let (why, log_limit) = self.failing.get_or_insert_default();
        *why = error.to_string();
        if log_limit.allows(now) {
            log::error!(
                "spool: {error}; live data is still sent, but is unprotected until the disk works again"
            );
        }
    }

    fn works_again(&mut self) {
        self.lacks_room = false;
        if self.failing.take().is_some() {
            log::info!(
                "spool: the disk works again; {} messages so far were never written",
                self.dropped
            );
        }
    }

    fn drop_excess(&mut self) {
        while let Some(block) = self.pending.pop_if_overfull() {
            self.dropped += block.messages;
        }
    }
}
