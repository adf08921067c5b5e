//! Runs a set-point's write sequence to its end, and acts on the outcome.

use std::time::Duration;

use super::{Attempts, Hold, PendingCommand, Purpose, Running, SetPoint};
use crate::control::audit::{Ending, Entry};
use crate::control::context::Context;
use crate::control::lease::{Lease, PointRecord};
use crate::control::write_sequence::{Goal, Progress, WriteError, WriteSequence};
use crate::model::{CommandStatus, Uptime, retry_pause};
use crate::profile::WriteMethod;

/// How often a held register is looked at, in case the device has been reset.
const CHECK_PERIOD: Duration = Duration::from_secs(2);
/// The same for a part. A mode can have many, and some devices take only one request a second.
const PART_CHECK_PERIOD: Duration = Duration::from_secs(30);
/// The longest wait between two attempts. It is short because commands are short-lived.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);
/// The longest wait if a persistent register was written and still does not hold the value. Quick
/// retries would wear it out.
const MAX_RETRY_DELAY_AFTER_WEAR: Duration = Duration::from_hours(1);
/// A command whose write fails this often has failed.
const MAX_ATTEMPTS: u32 = 3;

pub(super) fn budget_used_up(budget: u32) -> WriteError {
    WriteError::Refused(format!("its {budget} writes of the day are used up"))
}

impl Attempts {
    /// Counts an error, and sets the time of the next attempt.
    fn note(&mut self, error: &WriteError, has_worn: bool, now: Uptime) {
        let is_failure = !matches!(error, WriteError::Unavailable(_));
        self.errors = self.errors.saturating_add(1);
        self.failures = self.failures.saturating_add(is_failure.into());
        self.is_charged &= !is_failure;
        self.last_error = Some(error.reason().to_owned());
        let delay = if is_failure && has_worn {
            retry_pause(self.failures, MAX_RETRY_DELAY_AFTER_WEAR)
        } else {
            retry_pause(self.errors, MAX_RETRY_DELAY)
        };
        self.not_before = now + delay;
    }
}

impl SetPoint {
    fn begin(&mut self, purpose: Purpose, sequence: WriteSequence, cx: &Context) {
        let stamp_at_start = self.newest_stamp(cx).cloned();
        self.running = Some(Running {
            purpose,
            sequence,
            awaited_sync: None,
            stamp_at_start,
            must_read_again: false,
            was_written_before: self.was_written,
        });
    }

    pub(super) fn start(
        &mut self,
        purpose: Purpose,
        goal: Goal,
        deadline: Option<Uptime>,
        cx: &mut Context,
    ) {
        let is_urgent = match purpose {
            Purpose::Revert => true,
            Purpose::Command => self.record.lease.is_some() && self.is_next_command_safe(cx),
            Purpose::Refresh | Purpose::Feed => false,
        };
        let (sequence, progress) =
            WriteSequence::start(goal, deadline, is_urgent, &self.target, cx);
        self.begin(purpose, sequence, cx);
        self.advance(progress, cx);
    }

    pub(super) fn feed(&mut self, cx: &mut Context) {
        let watchdog = self.target.setting.limits.watchdog;
        let Some(hold) = &mut self.hold else { return };
        hold.feed_at = watchdog.map(|watchdog| cx.now + watchdog.period);
        if let Some(watchdog) = watchdog {
            let sequence = WriteSequence::feeding(watchdog, hold.until, &self.target, cx);
            self.begin(Purpose::Feed, sequence, cx);
        }
    }

    /// Acts on the progress of the running sequence.
    pub(super) fn advance(&mut self, progress: Progress, cx: &mut Context) {
        let Some(purpose) = self.running.as_ref().map(|running| running.purpose) else { return };
        let outcome = match progress {
            Progress::Waiting => return,
            Progress::Prepared => match self.prepared(purpose, cx) {
                Ok(true) => return,
                outcome => outcome.map(drop),
            },
            Progress::Done => Ok(()),
            Progress::Failed(error) => Err(error),
        };
        let Some(Running { sequence, was_written_before, .. }) = self.running.take() else {
            return;
        };
        // A write that the device has refused has changed nothing, and its undoing would be refused.
        if matches!(outcome, Err(WriteError::Refused(_))) && !sequence.is_verifying() {
            self.was_written = was_written_before;
        }
        if sequence.is_committed() {
            self.acknowledged =
                (outcome.is_ok() || sequence.is_verifying()).then_some(sequence.bits);
        }
        match (purpose, outcome) {
            (Purpose::Command, Ok(())) => self.applied(&sequence, cx),
            (Purpose::Revert, Ok(())) => self.reverted(&sequence, cx),
            (Purpose::Command, Err(error)) => self.command_failed(&error, cx),
            (_, outcome) => self.schedule_next(purpose, &sequence, outcome.err(), cx),
        }
    }

    /// Decides whether to write, now that the device has been read. Returns false if there is
    /// nothing to do.
    fn prepared(&mut self, purpose: Purpose, cx: &mut Context) -> Result<bool, WriteError> {
        let needs_write = self.needs_write(cx.now);
        if purpose == Purpose::Command && self.queue.front().is_some_and(PendingCommand::is_check) {
            return self.check(needs_write, cx).map(|()| false);
        } else if purpose == Purpose::Command {
            return self.record_command(needs_write, cx);
        }
        let has_changed =
            |it: &Running| it.sequence.bits_before.is_some_and(|bits| bits != it.sequence.bits);
        // The other value may be a new owner's, and two gateways must not fight over a register.
        let gives_way = purpose == Purpose::Refresh
            && self.is_in_minority(cx)
            && self.running.as_ref().is_some_and(has_changed);
        if !needs_write || gives_way {
            return Ok(false);
        }
        self.charge_budget(cx)?;
        self.write(cx);
        Ok(true)
    }

    /// Stores the lease and the claim, which must be on the disk before the first command is
    /// written. Returns false if there is nothing to do.
    fn record_command(&mut self, needs_write: bool, cx: &mut Context) -> Result<bool, WriteError> {
        let is_shared = self.target.is_shared;
        if is_shared {
            let stamp = self.running.as_ref().and_then(|it| it.stamp_at_start.clone());
            self.inherit_lease(stamp.as_ref(), cx)?;
        }
        let is_new_lease = self.open_lease(cx)?;
        if needs_write {
            self.charge_budget(cx)?;
        }
        if let Some(running) = &self.running
            && (needs_write || is_new_lease)
        {
            self.record.note_commanded(running.sequence.bits);
        }
        if !needs_write && !is_new_lease && !is_shared {
            return Ok(false);
        }
        let is_takeover = is_shared && self.make_claim(cx);
        self.save(cx);
        if let Some(running) = &mut self.running {
            running.awaited_sync = Some(cx.store.journal.request_sync());
            running.must_read_again = is_takeover && running.sequence.bits_before.is_some();
        }
        Ok(true)
    }

    /// Counts the coming write against the point's daily budget. The safe value is written even if
    /// that is used up.
    fn charge_budget(&mut self, cx: &mut Context) -> Result<(), WriteError> {
        let setting = &self.target.setting;
        let (Some(Running { purpose, sequence, .. }), Some(budget)) =
            (&self.running, setting.limits.daily_writes)
        else {
            return Ok(());
        };
        if let Some(lease) = &mut self.record.lease {
            lease.is_unwritten = false;
        }
        let safe_bits =
            self.safe_value(cx).and_then(|safe| setting.to_bits(safe, sequence.exponent));
        let is_free = match (purpose, self.queue.front_mut()) {
            (Purpose::Revert, _) => true,
            (Purpose::Command, Some(PendingCommand { attempts, .. })) => {
                // The device was busy or silent, and the read shows that the last try wore nothing.
                let was_charged = std::mem::replace(&mut attempts.is_charged, true);
                was_charged && sequence.bits_before.is_some() || safe_bits == Some(sequence.bits)
            }
            // Keeping a value up can go on and on, so even the safe one counts.
            _ => false,
        };
        if is_free {
            return Ok(());
        }
        let is_left = self.record.spend_write(budget, cx.clock);
        self.save(cx);
        cx.store.journal.request_sync();
        if !is_left {
            return Err(budget_used_up(budget));
        }
        Ok(())
    }

    fn needs_write(&self, now: Uptime) -> bool {
        let Some(Running { purpose, sequence, .. }) = &self.running else { return false };
        if self.target.setting.is_mode() {
            return false;
        }
        let limits = &self.target.setting.limits;
        let held =
            sequence.bits_before.or(self.acknowledged.filter(|_| limits.daily_writes.is_some()));
        let repeats = match purpose {
            Purpose::Refresh => {
                self.hold.as_ref().and_then(|hold| hold.repeat_at).is_some_and(|at| at <= now)
            }
            _ => limits.repeat.is_some(),
        };
        // The device may have yet to show our last write, which would then replace this value.
        let is_read_in_doubt = match purpose {
            Purpose::Revert => self.acknowledged != Some(sequence.bits),
            Purpose::Command => self.acknowledged.is_some_and(|last| last != sequence.bits),
            Purpose::Refresh | Purpose::Feed => false,
        };
        repeats || held != Some(sequence.bits) || self.was_written && is_read_in_doubt
    }

    /// Lets a command's write go ahead once its lease is on the disk and the site has agreed.
    pub(super) fn write_if_synced(&mut self, cx: &mut Context) {
        let Some(version) = self.running.as_ref().and_then(|running| running.awaited_sync) else {
            return;
        };
        if !cx.store.journal.is_synced(version) {
            if !cx.store.is_out(cx.now) {
                return;
            }
            // The safe value needs no lease.
            if !self.is_next_command_safe(cx) {
                let why = "its lease cannot be stored: the disk fails";
                return self.drop_command(0, Ending::new(CommandStatus::Rejected, why), cx);
            }
        }
        if !self.is_site_agreed(cx) {
            return;
        }
        self.running.take_if(|running| running.must_read_again);
        let Some(running) = &mut self.running else { return };
        running.awaited_sync = None;
        if self.needs_write(cx.now) {
            self.write(cx);
        } else {
            self.advance(Progress::Done, cx);
        }
    }

    fn write(&mut self, cx: &mut Context) {
        let Some(Running { purpose, sequence, .. }) = &mut self.running else { return };
        self.was_written = true;
        let mut is_held = false;
        if *purpose == Purpose::Command
            && let Some(command) = self.queue.front_mut()
        {
            command.attempts.has_written = true;
            is_held = command.hold.is_some();
        }
        // A device that has lost the value has been reset, and so has its watchdog.
        let was_reset = *purpose == Purpose::Refresh
            && sequence.bits_before.is_some_and(|bits| bits != sequence.bits);
        let watchdog =
            if is_held || was_reset { self.target.setting.limits.watchdog } else { None };
        sequence.write(watchdog, &self.target, cx);
    }

    fn applied(&mut self, sequence: &WriteSequence, cx: &mut Context) {
        let Some(command) = self.queue.pop_front() else { return };
        let ending = Ending::new(CommandStatus::Applied, "");
        if command.is_check() {
            return self.report(command, ending, cx);
        } else if command.entry.is_slot {
            self.report_handover(&command, cx);
        }
        let (limits, now) = (&self.target.setting.limits, cx.now);
        let has_fed = sequence.is_committed();
        self.reverting = None;
        self.hold = command.hold.map(|length| Hold {
            value: command.value,
            until: now + length,
            end_reason: "its hold has ended",
            is_slot: false,
            check_at: now + self.check_period(),
            repeat_at: limits.repeat.map(|period| now + period),
            feed_at: limits.watchdog.map(|it| if has_fed { now + it.period } else { now }),
        });
        if command.hold.is_none() {
            self.make_permanent(cx);
        } else if let Some(lease) = &mut self.record.lease {
            command.sign(lease, &self.target);
        }
        self.save(cx);
        let (has_written, is_outdated) = (command.attempts.has_written, command.is_outdated);
        let ending = ending.holding(Some(command.value), &self.target.setting);
        self.report(command, ending, cx);
        // After a power cut, a repeat would be told that the write has failed, and a lease that had
        // ended would undo a permanent value.
        if has_written || self.hold.is_none() {
            cx.store.journal.request_sync();
        }
        if is_outdated {
            self.review_hold(now);
        }
    }

    /// Leaves the device with the value that it holds.
    pub fn make_permanent(&mut self, cx: &mut Context) {
        self.hold = None;
        self.record.lease = None;
        self.record.forget_undone();
        self.was_written = false;
        self.save(cx);
    }

    fn reverted(&mut self, sequence: &WriteSequence, cx: &mut Context) {
        let Some((lease, reverting)) = self.record.lease.take().zip(self.reverting.take()) else {
            return;
        };
        self.restored = self.target.setting.to_value(sequence.bits, sequence.exponent);
        let ending = Ending::new(CommandStatus::Reverted, reverting.reason);
        self.report_end(&lease, ending.restoring(self.restored, &self.target.setting), cx);
        cx.has_progressed = true;
        self.record.note_undone(lease, cx.clock);
        self.was_written = false;
        self.save(cx);
        cx.store.journal.request_sync();
    }

    /// Tells the holder of `lease` that its hold is over, and what the device holds in its place.
    fn report_end(&self, lease: &Lease, ending: Ending, cx: &mut Context) {
        if !lease.part_of.is_empty() {
            return;
        }
        let mut entry = Entry::new(&lease.id, lease.source(), cx.clock);
        entry.device.clone_from(&self.record.device);
        entry.point.clone_from(&self.record.point);
        entry.is_slot = lease.is_slot;
        entry.is_one_of_several = lease.rank > 0;
        let entry = cx.open(entry);
        cx.end(entry, ending);
    }

    /// Ends the hold of a command with the value of the slot that follows it.
    fn report_handover(&self, slot: &PendingCommand, cx: &mut Context) {
        let is_commands = |it: &&Lease| !it.is_slot && !it.id.is_empty() && it.id != slot.entry.id;
        if let Some(lease) = self.record.lease.as_ref().filter(is_commands) {
            let due = self.reverting.as_ref().map(|revert| revert.reason.as_str());
            let why = due.or(self.hold.as_ref().map(|hold| hold.end_reason)).unwrap_or_default();
            let ending = Ending::new(CommandStatus::Reverted, format!("{why}, and a slot goes on"));
            self.report_end(lease, ending.holding(Some(slot.value), &self.target.setting), cx);
        }
    }

    /// Ends the first command after an error, unless it is worth another attempt.
    pub(super) fn command_failed(&mut self, error: &WriteError, cx: &mut Context) {
        let Some(PendingCommand { attempts, is_outdated, .. }) = self.queue.front_mut() else {
            return;
        };
        attempts.note(error, false, cx.now);
        let ending = match error {
            WriteError::Refused(why) => Ending::new(CommandStatus::Rejected, why),
            WriteError::Failed(why) if attempts.failures >= MAX_ATTEMPTS => {
                Ending::new(CommandStatus::Failed, why)
            }
            _ if *is_outdated => Ending::new(CommandStatus::Rejected, super::CHANGED),
            _ if self.queue.len() > 1 => Ending::new(CommandStatus::Rejected, super::SUPERSEDED),
            _ => return,
        };
        self.drop_command(0, ending, cx);
    }

    /// Sets the time of the next refresh, feed or revert. These are retried until they succeed.
    fn schedule_next(
        &mut self,
        purpose: Purpose,
        sequence: &WriteSequence,
        error: Option<WriteError>,
        cx: &mut Context,
    ) {
        let (now, period, limits) = (cx.now, self.check_period(), &self.target.setting.limits);
        match (purpose, &mut self.hold, &error) {
            // A failed transaction has put an earlier hold back meanwhile.
            (Purpose::Refresh, Some(hold), _) if sequence.goal != Goal::Value(hold.value) => {}
            (Purpose::Refresh, Some(hold), None) => {
                if sequence.is_committed() {
                    hold.repeat_at = limits.repeat.map(|period| now + period);
                }
                hold.check_at = hold.repeat_at.map_or(now + period, |at| at.min(now + period));
            }
            (Purpose::Refresh, Some(hold), Some(_)) => {
                hold.check_at = now + period.min(CHECK_PERIOD)
            }
            (Purpose::Feed, Some(hold), Some(_)) => {
                hold.feed_at = hold.feed_at.map(|at| at.min(now + CHECK_PERIOD))
            }
            (Purpose::Revert, _, Some(error)) => {
                if let Some(revert) = &mut self.reverting {
                    let has_worn = limits.daily_writes.is_some() && sequence.is_committed();
                    revert.attempts.note(error, has_worn, now);
                    cx.has_progressed = true;
                }
            }
            _ => {}
        }
        if let Some(error) = error
            && self.log_limit.allows(now)
        {
            let PointRecord { device, point, .. } = &self.record;
            let aim = match purpose {
                Purpose::Revert => "restore the safe value",
                _ => "keep the value up",
            };
            log::warn!("{device}/{point}: cannot {aim}: {}; trying again", error.reason());
        }
    }

    fn check_period(&self) -> Duration {
        let setting = &self.target.setting;
        let is_alone = self.target.part_of.is_none() && setting.parts.is_empty();
        let period = if is_alone { CHECK_PERIOD } else { PART_CHECK_PERIOD };
        match (&setting.method, setting.limits.repeat) {
            (WriteMethod::Frame { .. }, Some(repeat)) => repeat,
            (_, repeat) => repeat.map_or(period, |repeat| repeat.min(period)),
        }
    }
}
