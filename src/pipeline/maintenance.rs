//! The spool's slow work: recovering earlier runs, saving the ledger, removing and evicting
//! segments, and reading for the uplink.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::resending::{self, Resending};
use super::retention::{Retention, Sweep};
use crate::config::Storage;
use crate::ledger::account::{Priority, Stage};
use crate::ledger::recovery::{self, Recovered};
use crate::ledger::{Ledger, Urgency, stored};
use crate::model::{Catalog, RunId, Span, Uptime, earliest};
use crate::observe::Throttle;
use crate::spool::maintenance::{self, LedgerSaved, SaveLedger};
use crate::spool::{LedgerSlot, Segment, SegmentName, Spool, Summary};
use crate::storage::{IoQueue, Job, Retry};
use crate::uplink::Outbox;
use crate::uplink::backlog_scan::{BacklogScan, Packing, Step};

/// After a crash, what was acknowledged in this time is sent again.
const LAZY_SAVE: Duration = Duration::from_mins(2);
/// A sweep that finds anything saves the whole ledger, which has an account for each run. So after a
/// save the next sweep waits a second for each time that the ledger holds this many bytes. The usual
/// ledger is smaller, and causes no pause.
const LEDGER_BYTES_A_SECOND: usize = 8 << 10;

/// How one of these jobs went.
pub enum Done {
    Recovered(io::Result<Recovered>),
    Scanned { priority: Priority, generation: u64, scan: Box<BacklogScan>, step: io::Result<Step> },
    Resending(resending::Done),
    Evicted { name: SegmentName, was_kept: bool, outcome: io::Result<Summary> },
    LedgerSaved(LedgerSaved),
}

/// Hands out one job at a time, so that no two of them change the same files.
///
/// [`Self::poll`] chooses the most urgent one, and [`Self::handle_done`] takes its result. A kind
/// of job that fails is tried again after a pause, and does not hold up the other kinds.
pub struct Maintenance {
    /// Where the ledger is saved next. `None` until the earlier runs have been recovered.
    slot: Option<LedgerSlot>,
    retention: Retention,
    resending: Resending,
    is_busy: bool,
    /// Eviction waits, because a recording may be about to need a segment that is only kept.
    pub waits_for_recording: bool,
    lazy_save_at: Option<Uptime>,
    /// The end of the pause that follows the save of a long ledger.
    next_sweep_at: Option<Uptime>,
    /// The run is over, so the next save is its last and does not wait out a failure's pause.
    wants_last_save: bool,
    recovering: Retry,
    reading: Retry,
    evicting: Retry,
    saving: Retry,
    eviction_log_limit: Throttle,
    loss_log_limit: Throttle,
}

impl Maintenance {
    pub fn new(storage: &Storage, now: Uptime) -> Self {
        Self {
            slot: None,
            retention: Retention::new(storage, now),
            resending: Resending { retry: Retry::new() },
            is_busy: false,
            waits_for_recording: false,
            lazy_save_at: None,
            next_sweep_at: None,
            wants_last_save: false,
            recovering: Retry::new(),
            reading: Retry::new(),
            evicting: Retry::new(),
            saving: Retry::new(),
            eviction_log_limit: Throttle::default(),
            loss_log_limit: Throttle::default(),
        }
    }

    /// Whether the ledger knows the earlier runs.
    pub fn has_recovered(&self) -> bool {
        self.slot.is_some()
    }

    /// The accounts are final. They are saved once more, however the last save went.
    pub fn close(&mut self, ledger: &mut Ledger) {
        ledger.mark(Urgency::Durable);
        self.wants_last_save = true;
    }

    /// Whether no job is under way.
    pub fn is_idle(&self) -> bool {
        !self.is_busy
    }

    /// Says whether a job of another part is under way. No file is removed while it reads.
    pub fn set_busy(&mut self, is_busy: bool) {
        self.is_busy = is_busy;
    }

    pub fn deadline(&self) -> Option<Uptime> {
        if self.is_busy {
            return None;
        }
        let sweep_at = self.next_sweep_at.or(self.retention.deadline());
        let save_at = earliest([self.lazy_save_at, sweep_at]);
        let save_at = if self.saving.is_due() { save_at } else { None };
        let retries =
            [&self.recovering, &self.reading, &self.evicting, &self.saving, &self.resending.retry]
                .map(|retry| retry.not_before);
        earliest(retries.into_iter().chain([save_at]))
    }

    pub fn poll<D: From<Done>>(
        &mut self,
        ledger: &mut Ledger,
        spool: &mut Spool,
        outbox: &mut Outbox,
        catalog: &Arc<Catalog>,
        now: Uptime,
    ) -> Option<Job<D>> {
        if self.is_busy {
            return None;
        }
        for retry in [
            &mut self.recovering,
            &mut self.reading,
            &mut self.evicting,
            &mut self.saving,
            &mut self.resending.retry,
        ] {
            retry.handle_timeout(now);
        }
        let job = (self.recover(ledger.current.id, spool, catalog))
            .or_else(|| self.save_ledger(ledger, spool, now))
            .or_else(|| self.evict(spool, catalog))
            .or_else(|| self.read(ledger, spool, outbox, catalog))
            .or_else(|| self.resend(ledger, spool, outbox, catalog));
        self.is_busy = job.is_some();
        job
    }

    fn recover<D: From<Done>>(
        &self,
        run: RunId,
        spool: &Spool,
        catalog: &Arc<Catalog>,
    ) -> Option<Job<D>> {
        if self.has_recovered() || !self.recovering.is_due() {
            return None;
        }
        let index = spool.index()?;
        let segments: Vec<Segment> =
            index.segments().iter().filter(|segment| segment.name.run != run).cloned().collect();
        let catalog = catalog.clone();
        Some(self.recovering.job(IoQueue::Maintenance, move |disk| {
            Done::Recovered(recovery::recover(disk, &segments, &catalog))
        }))
    }

    /// Saves the ledger if that is due, and removes the segments that have been kept long enough.
    fn save_ledger<D: From<Done>>(
        &mut self,
        ledger: &mut Ledger,
        spool: &mut Spool,
        now: Uptime,
    ) -> Option<Job<D>> {
        if !self.saving.is_due() && !self.wants_last_save {
            return None;
        }
        let slot = self.slot?;
        if ledger.urgency == Urgency::Lazy {
            self.lazy_save_at.get_or_insert(now + LAZY_SAVE);
        }
        let is_save_due =
            ledger.urgency == Urgency::Durable || self.lazy_save_at.is_some_and(|at| at <= now);
        self.next_sweep_at.take_if(|at| *at <= now);
        // Room cannot wait, or a segment that is owed would be evicted while a settled one stays.
        if self.next_sweep_at.is_some() && !is_save_due && !spool.may_need_room() {
            return None;
        }
        let Sweep { has_new, expired } = self.retention.sweep(ledger, spool, now);
        if !has_new && expired.is_empty() && !is_save_due {
            return None;
        }
        self.retention.age(ledger, now);
        let durable = ledger.urgency == Urgency::Durable;
        let save_ledger =
            SaveLedger { slot, ledger: stored::encode(ledger), durable, finished: expired };
        let pause = Duration::from_secs((save_ledger.ledger.len() / LEDGER_BYTES_A_SECOND) as u64);
        self.next_sweep_at = (!pause.is_zero()).then(|| now + pause.min(LAZY_SAVE));
        ledger.urgency = Urgency::Saved;
        self.lazy_save_at = None;
        self.wants_last_save = false;
        ledger.clock.save_started();
        Some(Job::new(IoQueue::Maintenance, move |disk| Done::LedgerSaved(save_ledger.run(disk))))
    }

    fn evict<D: From<Done>>(&self, spool: &mut Spool, catalog: &Arc<Catalog>) -> Option<Job<D>> {
        if !self.has_recovered() || !self.evicting.is_due() || self.waits_for_recording {
            return None;
        }
        let victim = spool.victim()?;
        let catalog = catalog.clone();
        Some(self.evicting.job(IoQueue::Maintenance, move |disk| {
            let (name, was_kept) = (victim.name, victim.is_kept);
            Done::Evicted { name, was_kept, outcome: maintenance::evict(disk, victim, &catalog) }
        }))
    }

    fn read<D: From<Done>>(
        &self,
        ledger: &Ledger,
        spool: &Spool,
        outbox: &mut Outbox,
        catalog: &Arc<Catalog>,
    ) -> Option<Job<D>> {
        if !self.reading.is_due() {
            return None;
        }
        let (priority, mut scan, sizes) = outbox.backlog.next_scan(ledger, spool, catalog)?;
        let packing =
            Packing::new(ledger.run(scan.reader.run)?, priority, sizes, outbox.has_interval());
        let generation = outbox.backlog.generation;
        Some(self.reading.job(IoQueue::Maintenance, move |disk| Done::Scanned {
            priority,
            generation,
            step: scan.step(disk, &packing),
            scan,
        }))
    }

    fn resend<D: From<Done>>(
        &self,
        ledger: &Ledger,
        spool: &Spool,
        outbox: &mut Outbox,
        catalog: &Arc<Catalog>,
    ) -> Option<Job<D>> {
        // A stop does not wait for a search, and a backlog that cannot be read is not overtaken.
        if !self.has_recovered() || ledger.current.stage != Stage::Open || !self.reading.is_due() {
            return None;
        }
        self.resending.poll(ledger, spool, outbox, catalog, Done::Resending)
    }

    pub fn handle_done(
        &mut self,
        done: Done,
        ledger: &mut Ledger,
        spool: &mut Spool,
        outbox: &mut Outbox,
        now: Uptime,
    ) {
        self.is_busy = false;
        let Outbox { backlog, resends, .. } = outbox;
        match done {
            Done::Recovered(outcome) => {
                let recovered = self.recovering.note("read what earlier runs left", outcome, now);
                if let Some(recovered) = recovered {
                    self.recovered(recovered, ledger);
                    self.retention.adopt(ledger, spool, now);
                }
            }
            Done::Scanned { scan, step: Err(error), .. }
                if error.kind() == io::ErrorKind::PermissionDenied =>
            {
                recovery::log_unreadable(scan.reader.run, &error);
                backlog.skip_run(scan.reader.run);
            }
            Done::Scanned { priority, generation, scan, step } => {
                let Some(step) = self.reading.note("read the backlog", step, now) else { return };
                ledger.may_free_segments |= spool.surveyed(step.surveyed);
                if generation == backlog.generation {
                    let unfinished = step.missing.is_none().then_some(scan);
                    backlog.scanned(priority, unfinished, step.publishes, ledger);
                    self.not_found(&step.missing.unwrap_or_default(), ledger, now);
                }
            }
            Done::Resending(done) => self.resending.handle_done(done, ledger, spool, resends, now),
            Done::Evicted { name, was_kept, outcome } => {
                let Some(summary) = self.evicting.note("make room", outcome, now) else { return };
                spool.removed(name);
                if was_kept {
                    self.retention.removed(name, false, ledger);
                } else {
                    backlog.restart(ledger);
                    self.evicted(name.run, &summary, ledger, now);
                }
            }
            Done::LedgerSaved(ledger_saved) => self.ledger_saved(ledger_saved, ledger, spool, now),
        }
    }

    fn recovered(&mut self, recovered: Recovered, ledger: &mut Ledger) {
        let Recovered { slot, runs, reports, windows, recordings } = recovered;
        ledger.windows.merge(&windows);
        ledger.recordings = recordings;
        let own = ledger.queued();
        self.slot = Some(slot);
        ledger.adopt(runs, reports);
        let waiting = ledger.queued() - own;
        if waiting > 0 {
            log::info!("spool: {waiting} messages of earlier runs are waiting");
        }
    }

    fn not_found(&mut self, missing: &[Span], ledger: &mut Ledger, now: Uptime) {
        let before = ledger.totals.lost;
        for span in missing {
            ledger.not_found(span);
        }
        let lost = ledger.totals.lost;
        if lost > before && self.loss_log_limit.allows(now) {
            log::warn!("spool: messages that were owed are not there; {lost} lost so far");
        }
    }

    fn evicted(&mut self, run: RunId, summary: &Summary, ledger: &mut Ledger, now: Uptime) {
        for (topic, seqs) in summary.iter() {
            ledger.evicted(&Span { run, topic: topic.clone(), seqs });
        }
        if self.eviction_log_limit.allows(now) {
            log::warn!(
                "spool: it is full, so the oldest data is evicted; the uplink has lost {} messages \
                 so far, and `ampgate status` has each consumer's count",
                ledger.totals.lost
            );
        }
    }

    fn ledger_saved(
        &mut self,
        ledger_saved: LedgerSaved,
        ledger: &mut Ledger,
        spool: &mut Spool,
        now: Uptime,
    ) {
        self.slot = Some(ledger_saved.slot);
        ledger.clock.save_ended();
        if let Some(index) = spool.index_mut() {
            index.ledger_saved(ledger_saved.slot.largest_file_bytes());
        }
        for &name in &ledger_saved.removed {
            spool.removed(name);
            self.retention.removed(name, ledger_saved.is_synced, ledger);
        }
        ledger.may_free_segments = true;
        let saved =
            self.saving.note("save the ledger or remove a segment", ledger_saved.outcome, now);
        if saved.is_none() || ledger_saved.slot.can_shrink() && ledger.reports.is_empty() {
            ledger.mark(Urgency::Durable);
        }
    }
}
