//! The commands that wait for a set-point, and how one leaves the queue without being applied.

use std::time::Duration;

use rust_decimal::Decimal;

use super::{Attempts, Purpose, SUPERSEDED, SetPoint, Step, StepResult};
use crate::config::Writable;
use crate::control::audit::{Ending, Entry};
use crate::control::context::Context;
use crate::control::lease::Lease;
use crate::model::{CommandStatus, Uptime};

/// The most commands that wait. One more rejects the oldest that has not begun.
const MAX_QUEUED: usize = 64;

/// A command that has been admitted and has no result yet.
pub struct PendingCommand {
    pub entry: Entry,
    pub value: Decimal,
    pub deadline: Uptime,
    /// How long the value is held. It is `None` for a permanent value.
    pub hold: Option<Duration>,
    pub attempts: Attempts,
    /// The point's limits changed while its write was on its way.
    pub is_outdated: bool,
    /// It is a step of a transaction, which takes its result.
    pub step: Option<Step>,
}

impl PendingCommand {
    pub fn new(entry: Entry, value: Decimal, deadline: Uptime, hold: Option<Duration>) -> Self {
        let attempts = Attempts::default();
        Self { entry, value, deadline, hold, attempts, is_outdated: false, step: None }
    }

    pub(super) fn is_check(&self) -> bool {
        self.step == Some(Step::Check)
    }

    /// Marks `lease` as held by this command.
    pub(super) fn sign(&self, lease: &mut Lease, target: &Writable) {
        lease.id.clone_from(&self.entry.id);
        lease.source = self.entry.source;
        lease.is_slot = self.entry.is_slot;
        lease.part_of = target.part_of.clone().unwrap_or_default();
        lease.rank = if let Some(Step::Write { rank }) = self.step { rank } else { 0 };
    }
}

impl SetPoint {
    pub fn push(&mut self, pending: PendingCommand, cx: &mut Context) {
        // When the device answers again, only the newest is worth writing.
        if self.queue.front().is_some_and(|first| first.attempts.errors > 0) {
            self.reject_queued(SUPERSEDED, cx);
        } else if self.queue.len() >= MAX_QUEUED {
            self.drop_command(1, Ending::new(CommandStatus::Rejected, SUPERSEDED), cx);
        }
        self.queue.push_back(pending);
    }

    /// The position of the first command whose write is not on its way.
    pub(super) fn first_free(&self) -> usize {
        match &self.running {
            Some(it) if it.purpose == Purpose::Command && it.sequence.is_committed() => 1,
            _ => 0,
        }
    }

    /// Rejects every command whose write is not on its way.
    pub(super) fn reject_queued(&mut self, why: &str, cx: &mut Context) {
        while self.queue.len() > self.first_free() {
            self.drop_command(self.first_free(), Ending::new(CommandStatus::Rejected, why), cx);
        }
    }

    /// Ends a command that was not applied. If it may have reached the device, that is undone.
    pub(super) fn drop_command(&mut self, at: usize, mut ending: Ending, cx: &mut Context) {
        let Some(command) = self.queue.remove(at) else { return };
        let Attempts { has_written, has_taken_over, .. } = command.attempts;
        if has_written && ending.status == CommandStatus::Rejected {
            ending.status = CommandStatus::Failed;
        }
        self.report(command, ending, cx);
        if has_written {
            cx.store.journal.request_sync();
        }
        if at > 0 {
            return;
        }
        self.running.take_if(|running| running.purpose == Purpose::Command);
        match &mut self.hold {
            Some(hold) if has_written => hold.check_at = cx.now,
            None if self.reverting.is_none() && (has_written || has_taken_over) => {
                self.end_hold("its command was not confirmed")
            }
            None if self.reverting.is_none() && self.record.lease.take().is_some() => self.save(cx),
            _ => {}
        }
    }

    /// Why the first command has not been written so far, if it is a slot's.
    pub fn slot_obstacle(&self) -> Option<&str> {
        self.queue.front().filter(|it| it.entry.is_slot)?.attempts.last_error.as_deref()
    }

    /// Gives a command's result to its transaction, or else to the audit trail.
    pub(super) fn report(&mut self, command: PendingCommand, ending: Ending, cx: &mut Context) {
        if command.step.is_some() {
            let has_written = command.attempts.has_written;
            self.step_result = Some(StepResult { ending, has_written });
            cx.has_progressed = true;
        } else {
            cx.end(command.entry, ending);
        }
    }
}
