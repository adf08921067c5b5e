//! Keeps the budget's count across restarts, in a journal of its own.
//!
//! A write survives `kill -9`, and only a sync survives a power cut. Both are due when the bytes since
//! the last one are some part of the run's. So a loop of short runs is counted as well as one long
//! run is, and the long run seldom touches the flash.

use std::io;
use std::time::Duration;

use prost::Message;

use super::Budget;
use super::month::Month;
use super::quota::Spent;
use crate::model::{Backoff, Moment, Uptime, earliest};
use crate::storage::journal::{Journal, Loaded};
use crate::storage::{IoQueue, Job, JournalOp, JournalWriter, Retry};
use crate::uplink::resend::Resends;

const KEY: &str = "month";
/// With a budget, the first connection waits this long for a disk that hangs.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest that a change goes unwritten.
const WRITE_GAP: Duration = Duration::from_mins(10);
const WRITE: Step = Step { least_bytes: 200, run_divisor: 32, budget_divisor: 1000 };
/// The kernel writes a change out within this time by itself. A run that is younger syncs more often.
const WRITEBACK: Duration = Duration::from_secs(35);
// These two apply only with a budget.
const EARLY_SYNC: Step = Step { least_bytes: 500, run_divisor: 8, budget_divisor: 100 };
const SYNC: Step = Step { least_bytes: 4000, run_divisor: 2, budget_divisor: 100 };

/// How many bytes may go unsaved: a part of the run's, but no more than a part of the budget.
struct Step {
    least_bytes: u64,
    run_divisor: u64,
    budget_divisor: u64,
}

impl Step {
    fn bytes(&self, run_bytes: u64, limit: Option<u64>) -> u64 {
        let most_bytes = limit.map_or(u64::MAX, |limit| limit / self.budget_divisor);
        (run_bytes / self.run_divisor).min(most_bytes).max(self.least_bytes)
    }
}

/// The journal's one entry. It is protobuf, so that fields can be added within a format version.
#[derive(Message)]
struct Stored {
    #[prost(message, required, tag = "1")]
    month: Month,
    /// The budget of which `spent` holds shares.
    #[prost(uint64, optional, tag = "2")]
    limit_bytes: Option<u64>,
    #[prost(message, required, tag = "3")]
    spent: Spent,
    /// The `resend_limit` that was in force.
    #[prost(uint64, tag = "4")]
    resend_bytes: u64,
    /// How long until all of that limit has been earned back.
    #[prost(uint64, tag = "5")]
    resend_debt_ms: u64,
}

/// How one of the store's jobs went. A load gives what it has read.
pub struct Done(io::Result<Option<Loaded>>);

/// Loads the count once, and then saves it as it grows. It does no I/O.
///
/// Call [`Self::poll`] after each change and at [`Self::deadline`], run the job that it returns, and
/// give the result to [`Self::handle_done`]. At a stop, call [`Self::close`] and go on until
/// [`Self::is_closed`].
pub struct BudgetStore {
    journal: Journal,
    writer: JournalWriter,
    /// The run's bytes at the last write.
    written_bytes: u64,
    /// The run's bytes at the last sync.
    synced_bytes: u64,
    started: Uptime,
    next_write: Uptime,
    /// Whether a write is due at `next_write`.
    has_changes: bool,
    wants_last_write: bool,
    is_closing: bool,
}

impl BudgetStore {
    pub fn new(budget: &mut Budget, now: Uptime) -> Self {
        budget.link.not_before = now + LOAD_TIMEOUT;
        budget.next_tick = now + LOAD_TIMEOUT;
        let backoff = Backoff::new(Duration::from_secs(1), WRITE_GAP, 0);
        let retry =
            Retry::with(backoff, |what, error| log::warn!("uplink: cannot {what}: {error}"));
        Self {
            journal: Journal::default(),
            writer: JournalWriter::new(retry),
            written_bytes: 0,
            synced_bytes: 0,
            started: now,
            next_write: now,
            has_changes: false,
            wants_last_write: false,
            is_closing: false,
        }
    }

    /// The next job. `run_bytes` is what has been counted since the start.
    pub fn poll<D: From<Done>>(
        &mut self,
        budget: &Budget,
        resends: &Resends,
        run_bytes: u64,
        now: Uptime,
    ) -> Option<Job<D>> {
        if self.writer.is_loaded() {
            self.write_if_due(budget, resends, run_bytes, now);
        }
        Some(match self.writer.poll(&mut self.journal, now)? {
            JournalOp::Load => self.writer.load_job(IoQueue::Budget, |disk| {
                Done(disk.open().and_then(|files| Loaded::read(disk, &files)).map(Some))
            }),
            JournalOp::Save(save) => {
                Job::new(IoQueue::Budget, move |disk| Done(save.run(disk).map(|()| None)))
            }
        })
    }

    pub fn handle_done(
        &mut self,
        Done(outcome): Done,
        budget: &mut Budget,
        resends: &mut Resends,
        clock: Moment,
        now: Uptime,
    ) {
        budget.link.not_before = Uptime::ZERO;
        let what = "keep the count of its bytes";
        let Some(Some(loaded)) = self.writer.handle_done(what, outcome, &mut self.journal, now)
        else {
            return;
        };
        let entries = self.journal.adopt(loaded);
        if let Some(stored) = entries.get(KEY).and_then(|entry| Stored::decode(&**entry).ok()) {
            restore(stored, budget, resends, clock, now);
        }
    }

    pub fn deadline(&self) -> Option<Uptime> {
        earliest([self.writer.retry_at(), self.has_changes.then_some(self.next_write)])
    }

    /// Nothing more will be counted, so the next write is the last.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.wants_last_write = true;
            self.writer.end_pause();
        }
    }

    /// Whether the last write is done, or has failed. Ask only when [`Self::poll`] has no job.
    pub fn is_closed(&self) -> bool {
        self.is_closing && self.writer.busy_since().is_none()
    }

    fn write_if_due(&mut self, budget: &Budget, resends: &Resends, run_bytes: u64, now: Uptime) {
        let limit_bytes = budget.settings.bytes;
        // A budget also needs the time that passes, which no clock may tell after a reboot.
        self.has_changes = run_bytes > self.written_bytes || limit_bytes.is_some();
        let is_last = std::mem::take(&mut self.wants_last_write);
        let is_due = run_bytes - self.written_bytes >= WRITE.bytes(run_bytes, limit_bytes)
            || self.has_changes && (is_last || self.next_write <= now);
        if !is_due {
            return;
        }
        let (resend_bytes, resend_debt) = resends.limit_and_debt(now);
        let stored = Stored {
            month: budget.month.clone(),
            limit_bytes,
            spent: budget.spent,
            resend_bytes,
            resend_debt_ms: resend_debt.as_millis() as u64,
        };
        self.journal.put(KEY.to_owned(), stored.encode_to_vec());
        self.written_bytes = run_bytes;
        self.next_write = now + WRITE_GAP;
        let step = if now - self.started < WRITEBACK { EARLY_SYNC } else { SYNC };
        let needs_sync = run_bytes - self.synced_bytes >= step.bytes(run_bytes, limit_bytes);
        if limit_bytes.is_some() && (is_last || needs_sync) {
            self.journal.request_sync();
            self.synced_bytes = run_bytes;
        }
    }
}

/// Goes on from what an earlier run has stored. What this run has counted meanwhile is added.
fn restore(stored: Stored, budget: &mut Budget, resends: &mut Resends, clock: Moment, now: Uptime) {
    let Stored { mut month, limit_bytes, spent, resend_bytes, resend_debt_ms } = stored;
    let away = month.last.and_then(|last| clock.since(last));
    let has_run = month.advance(clock, budget.settings.day);
    let away = away.unwrap_or(has_run);
    month.used_bytes = month.used_bytes.saturating_add(budget.month.used_bytes);
    if limit_bytes == budget.settings.bytes {
        budget.spent = spent;
        budget.spent.earn(away.div_duration_f64(month.length()));
    }
    budget.month = month;
    resends.restore_debt(
        resend_bytes,
        Duration::from_millis(resend_debt_ms).saturating_sub(away),
        now,
    );
}
