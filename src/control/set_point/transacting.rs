//! What a transaction or a slot asks of a set-point, beyond a plain command.

use super::steps::budget_used_up;
use super::{Hold, Purpose, SUPERSEDED, SetPoint};
use crate::control::audit::Ending;
use crate::control::context::Context;
use crate::control::lease::Lease;
use crate::control::write_sequence::WriteError;
use crate::model::{CommandStatus, Uptime};

/// What a transaction wants of a command that it has queued at a set-point.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Reads the device, and finds out whether the value could be written.
    Check,
    /// Writes the value, as the transaction's write of this number.
    Write { rank: u32 },
}

/// How a [`Step`] has ended.
pub struct StepResult {
    pub ending: Ending,
    /// A write of it may have reached the device.
    pub has_written: bool,
}

/// The hold that a point had before a transaction, with the lease as that hold had signed it.
pub struct EarlierHold(Hold, Lease);

impl SetPoint {
    /// Finds what would stop the first command, now that the device has been read.
    pub(super) fn check(&self, needs_write: bool, cx: &Context) -> Result<(), WriteError> {
        let limits = &self.target.setting.limits;
        if cx.claims.open_lease(&self.target).is_none() {
            self.new_lease(cx).map_err(|error| match error {
                // A device shows no value in an optional register that it does not have.
                WriteError::Unavailable(why) if self.is_optional() => WriteError::Refused(why),
                error => error,
            })?;
        }
        let is_charged = needs_write && !self.is_next_command_safe(cx);
        match limits.daily_writes {
            Some(budget) if is_charged && !self.has_budget(cx) => Err(budget_used_up(budget)),
            _ => Ok(()),
        }
    }

    /// Whether it is a part that a device need not have.
    pub fn is_optional(&self) -> bool {
        self.target.part_of.is_some() && self.target.setting.limits.is_optional
    }

    fn has_budget(&self, cx: &Context) -> bool {
        let budget = self.target.setting.limits.daily_writes;
        budget.is_none_or(|budget| self.record.spent(cx.clock).0 < budget)
    }

    /// Whether the first command has been tried in vain.
    pub fn is_stalled(&self) -> bool {
        self.queue.front().is_some_and(|first| first.attempts.errors > 0)
    }

    /// Rejects a transaction's step, unless its write is on its way.
    pub fn withdraw_step(&mut self, cx: &mut Context) {
        let is_step = |&at: &usize| self.queue[at].step.is_some();
        if let Some(at) = (self.first_free()..self.queue.len()).find(is_step) {
            self.drop_command(at, Ending::new(CommandStatus::Rejected, SUPERSEDED), cx);
        }
    }

    /// Rejects the commands that wait. Returns false if the write of one is still on its way.
    pub fn clear_queue(&mut self, cx: &mut Context) -> bool {
        self.reject_queued(SUPERSEDED, cx);
        self.queue.is_empty()
    }

    /// Whether the command or the slot of this id holds the point.
    pub fn is_held_by(&self, id: &str) -> bool {
        self.hold.is_some() && self.record.lease.as_ref().is_some_and(|lease| lease.id == id)
    }

    /// Whether another gateway of the site holds the point.
    pub fn is_held_elsewhere(&self, cx: &Context) -> bool {
        self.record.lease.is_none() && cx.claims.open_lease(&self.target).is_some()
    }

    /// Whether a command holds the point or waits for it. A slot then leaves it alone.
    pub fn is_commanded(&self, cx: &Context) -> bool {
        let is_held = self.hold.as_ref().is_some_and(|hold| !hold.is_slot && hold.until > cx.now);
        is_held || !self.queue.is_empty() || self.is_held_elsewhere(cx)
    }

    /// Whether its hold is over, and neither the safe value nor another hold has followed yet.
    pub fn is_ending(&self, now: Uptime) -> bool {
        self.reverting.is_some() || self.hold.as_ref().is_some_and(|hold| hold.until <= now)
    }

    /// Lets the hold run out now. Unlike with [`Self::end_hold`], a slot can still take it over.
    pub fn cut_short(&mut self, reason: &'static str, now: Uptime) {
        self.restored = None;
        if let Some(hold) = &mut self.hold {
            hold.until = now;
            hold.end_reason = reason;
            hold.is_slot = false;
        }
    }

    /// `ending` with what the point holds, or else what it has got back since [`Self::cut_short`].
    pub fn with_known_value(&self, ending: Ending) -> Ending {
        match &self.hold {
            Some(hold) => ending.holding(Some(hold.value), &self.target.setting),
            None => ending.restoring(self.restored, &self.target.setting),
        }
    }

    /// How often the safe value has been tried in vain. `None` if it is not due, or if the device
    /// answers and does not take it.
    pub fn silent_reverts(&self) -> Option<u32> {
        let attempts = &self.reverting.as_ref()?.attempts;
        (attempts.failures == 0).then_some(attempts.errors)
    }

    pub fn earlier_hold(&self) -> Option<EarlierHold> {
        Some(EarlierHold(self.hold.clone()?, self.record.lease.clone()?))
    }

    /// Undoes a transaction's write: the earlier hold goes on, or else the safe value is due.
    pub fn go_back(&mut self, earlier: Option<EarlierHold>, cx: &mut Context) {
        let Some(value) = self.hold.as_ref().map(|hold| hold.value) else { return };
        let can_go_on = |EarlierHold(hold, _): &EarlierHold| {
            let is_allowed = self.target.setting.objection(hold.value).is_none();
            hold.until > cx.now && is_allowed && (hold.value == value || self.has_budget(cx))
        };
        let (Some(EarlierHold(hold, signed)), Some(lease)) =
            (earlier.filter(can_go_on), &mut self.record.lease)
        else {
            return self.end_hold("its command was not carried out whole");
        };
        lease.id = signed.id;
        lease.source = signed.source;
        lease.rank = signed.rank;
        lease.is_slot = signed.is_slot;
        self.hold = Some(Hold { check_at: cx.now, ..hold });
        self.running.take_if(|it| it.purpose == Purpose::Refresh && !it.sequence.is_committed());
        self.save(cx);
    }
}
