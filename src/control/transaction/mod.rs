//! A command or a slot that needs more than one set-point's queue: several values, a mode, or a
//! release.
//!
//! A transaction checks each write against the device, and then makes them in order. Each is an
//! ordinary lease, so a crash needs no undo log of its own. If one fails, the others go back. This
//! file queues the transactions, and `stages` takes one through its stages.

mod stages;

use std::time::Duration;

use rust_decimal::Decimal;

use super::Control;
use super::audit::{Ending, Entry};
use super::lease::PointRecord;
use super::set_point::{EarlierHold, PendingCommand, SUPERSEDED, SetPoint};
use super::wording::rejected;
use crate::model::Uptime;

/// The most transactions that wait. One more rejects the oldest that is not writing.
const MAX_QUEUED: usize = 64;

/// A value that has passed validation.
#[derive(Clone)]
pub struct Wanted {
    pub point: String,
    pub value: Decimal,
    /// `None` for a permanent value.
    pub hold: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It waits for an earlier transaction on one of its points.
    Queued,
    Checking,
    Writing,
    /// It waits for the safe values of what it has released, or what its mode no longer needs.
    Draining,
}

/// One command or slot on its way. [`Control::poll_transactions`] drives it.
pub struct Transaction {
    /// A slot's enters the audit trail only with its outcome.
    pub entry: Entry,
    /// The points that it names.
    points: Vec<String>,
    /// Their values. A release has none.
    values: Vec<Wanted>,
    /// Each value, followed by its parts.
    writes: Vec<Wanted>,
    deadline: Uptime,
    stage: Stage,
    /// The index of the write that is being checked or made.
    next: usize,
    /// That step has been queued at its set-point.
    is_step_out: bool,
    /// What the points of the writes held before, in the order of `writes`.
    earlier: Vec<Option<EarlierHold>>,
    /// The parts of an earlier mode that it has ended.
    let_go: Vec<String>,
    has_written: bool,
    /// It is to end as soon as its step has.
    is_cancelled: bool,
}

impl Transaction {
    fn new(entry: Entry, points: Vec<String>, deadline: Uptime) -> Self {
        Self {
            entry,
            points,
            values: Vec::new(),
            writes: Vec::new(),
            deadline,
            stage: Stage::Queued,
            next: 0,
            is_step_out: false,
            earlier: Vec::new(),
            let_go: Vec::new(),
            has_written: false,
            is_cancelled: false,
        }
    }

    pub fn is_slot(&self) -> bool {
        self.entry.is_slot
    }

    fn is_release(&self) -> bool {
        self.values.is_empty()
    }

    /// Whether it names this point, and later commands for it must wait.
    pub fn occupies(&self, device: &str, point: &str) -> bool {
        let has_point = self.points.iter().any(|own| own == point);
        self.stage != Stage::Draining && self.entry.device == device && has_point
    }

    /// Whether the point is one of its writes, and it has not made them all.
    pub fn is_to_write(&self, device: &str, point: &str) -> bool {
        let has_point = self.writes.iter().any(|write| write.point == point);
        self.stage != Stage::Draining && self.entry.device == device && has_point
    }

    /// Whether the point and its parts may be half written.
    pub fn is_writing(&self, record: &PointRecord) -> bool {
        self.stage == Stage::Writing && self.occupies(&record.device, &record.point)
    }

    fn blocks(&self, later: &Self) -> bool {
        later.points.iter().any(|point| self.occupies(&later.entry.device, point))
    }

    pub fn deadline(&self, now: Uptime) -> Option<Uptime> {
        (self.deadline > now).then_some(self.deadline)
    }
}

impl Control {
    /// Starts to set `values`. A command with one write goes straight to its point, unless a
    /// transaction came before it.
    pub(super) fn begin_set(&mut self, entry: Entry, values: Vec<Wanted>, deadline: Uptime) {
        let points = values.iter().map(|wanted| wanted.point.clone()).collect();
        let writes = values.iter().flat_map(|it| self.writes_for(&entry.device, it)).collect();
        let transaction =
            Transaction { values, writes, ..Transaction::new(entry, points, deadline) };
        if self.transactions.iter().any(|earlier| earlier.blocks(&transaction)) {
            self.enqueue(transaction);
        } else if let Some(transaction) = self.unless_plain(transaction) {
            self.enqueue(transaction);
        }
    }

    pub(super) fn begin_release(&mut self, entry: Entry, points: Vec<String>, deadline: Uptime) {
        self.enqueue(Transaction::new(entry, points, deadline));
    }

    /// Passes a plain command to its set-point, and returns any other transaction.
    fn unless_plain(&mut self, transaction: Transaction) -> Option<Transaction> {
        let ([only], false) = (&transaction.values[..], transaction.is_slot()) else {
            return Some(transaction);
        };
        let is_plain = |&at: &usize| {
            let target = &self.set_points[at].target;
            target.parts.is_empty() && target.setting.objection(only.value).is_none()
        };
        let Some(at) = self.position(&transaction.entry.device, &only.point).filter(is_plain)
        else {
            return Some(transaction);
        };
        let (value, hold) = (only.value, only.hold);
        let command = PendingCommand::new(transaction.entry, value, transaction.deadline, hold);
        self.set_points[at].push(command, &mut self.cx);
        None
    }

    /// The value itself, and then its parts.
    pub(super) fn writes_for(&self, device: &str, wanted: &Wanted) -> Vec<Wanted> {
        let setting = self.set_point(device, &wanted.point).map(|it| &it.target.setting);
        let parts = setting.into_iter().flat_map(|setting| setting.parts_for(wanted.value));
        let part = |(point, value): (&str, _)| Wanted { point: point.into(), value, ..*wanted };
        std::iter::once(wanted.clone()).chain(parts.map(part)).collect()
    }

    fn enqueue(&mut self, transaction: Transaction) {
        let is_waiting = |it: &Transaction| matches!(it.stage, Stage::Queued | Stage::Draining);
        if self.transactions.len() >= MAX_QUEUED
            && let Some(oldest) = self.transactions.iter().position(is_waiting)
        {
            let oldest = self.transactions.remove(oldest);
            self.finish(oldest, Err(rejected(SUPERSEDED)));
        }
        self.transactions.push(transaction);
        self.cx.has_progressed = true;
    }

    /// Takes each transaction as far as it can go, the oldest first.
    pub(super) fn poll_transactions(&mut self) {
        let mut at = 0;
        while at < self.transactions.len() {
            let mut transaction = self.transactions.remove(at);
            let (earlier, later) = self.transactions.split_at(at);
            let is_blocked = earlier.iter().any(|it| it.blocks(&transaction));
            let is_awaited = later.iter().any(|it| transaction.blocks(it));
            transaction.is_cancelled |= self.must_give_way(&transaction, is_awaited);
            if transaction.stage == Stage::Queued && !is_blocked {
                let Some(other) = self.unless_plain(transaction) else { continue };
                transaction = other;
            }
            if let Some(outcome) = self.advance(&mut transaction, is_blocked) {
                self.finish(transaction, outcome);
            } else {
                self.transactions.insert(at, transaction);
                at += 1;
            }
        }
    }

    /// A slot gives way to any command. A command gives way to a later one while its device does not
    /// answer, because only the newest is worth writing when it does.
    fn must_give_way(&self, transaction: &Transaction, is_awaited: bool) -> bool {
        let Transaction { entry, writes, next, .. } = transaction;
        if transaction.is_slot() {
            let is_running = self.schedules.is_running(&entry.device, &entry.id);
            return is_awaited || self.is_stopping || !is_running;
        }
        let current = writes.get(*next).and_then(|it| self.set_point(&entry.device, &it.point));
        is_awaited && transaction.is_step_out && current.is_some_and(SetPoint::is_stalled)
    }

    /// Reports how a transaction has ended. After a failure, its writes go back first.
    fn finish(&mut self, mut transaction: Transaction, outcome: Result<Ending, Ending>) {
        let ending = outcome.unwrap_or_else(|failure| self.go_back(&mut transaction, failure));
        self.cx.has_progressed = true;
        let Transaction { entry, has_written, is_cancelled, .. } = transaction;
        if !entry.is_slot {
            self.cx.end(entry, ending);
        } else if !is_cancelled {
            self.schedules.handle_outcome(entry, ending, has_written, &mut self.cx);
        }
        // After a power cut, a repeat of the id would be told that the command has failed.
        self.cx.store.journal.request_sync();
    }
}
