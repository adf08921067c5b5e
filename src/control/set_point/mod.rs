//! One writable point: its queue of commands, its hold, and the revert to its safe value.
//!
//! This file chooses the next write sequence, `queue` holds the commands that wait for one, `steps`
//! runs one to its end, `leasing` finds the value to return to, and `sharing` agrees with the other
//! gateways of a site. `transacting` has what a transaction or a slot asks of a point.

mod leasing;
mod queue;
mod sharing;
mod steps;
mod transacting;

use std::collections::VecDeque;

pub use queue::PendingCommand;
use rust_decimal::Decimal;
pub use transacting::{EarlierHold, Step, StepResult};

use super::audit::Ending;
use super::claims::Stamp;
use super::context::Context;
use super::lease::{Lease, PointRecord};
use super::write_sequence::{Goal, WriteSequence};
use crate::config::Writable;
use crate::field::requests::BusResponse;
use crate::model::{CommandStatus, Uptime, earliest, parse_decimal};
use crate::observe::Throttle;
use crate::storage::journal::Version;

/// What the attempts at one command or revert have done so far.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "each says that one step has been taken")]
pub struct Attempts {
    not_before: Uptime,
    /// How many attempts have ended in any error.
    errors: u32,
    /// How many of those errors were not [`super::write_sequence::WriteError::Unavailable`].
    failures: u32,
    last_error: Option<String>,
    has_written: bool,
    /// The budget has been charged for a write that is not known to have reached the device.
    is_charged: bool,
    /// It has claimed its point, which is shared.
    has_claimed: bool,
    /// Its claim has ended another gateway's hold, whose value it must undo if it fails.
    has_taken_over: bool,
}

/// A commanded value that the device holds for a limited time.
#[derive(Clone)]
pub struct Hold {
    pub value: Decimal,
    pub until: Uptime,
    /// What the revert will give as its reason.
    end_reason: &'static str,
    /// A schedule's slot holds it, and gives way to any command.
    pub is_slot: bool,
    /// When to check that the device still holds the value.
    check_at: Uptime,
    /// When to write the value again, for a device that needs it repeated.
    repeat_at: Option<Uptime>,
    /// When to feed the device's watchdog.
    feed_at: Option<Uptime>,
}

/// A safe value that is due and has not been written yet.
struct Revert {
    reason: String,
    attempts: Attempts,
}

/// Why a write sequence runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// It carries out the first command in the queue.
    Command,
    /// It checks the held value, and writes it again if need be.
    Refresh,
    /// It feeds the watchdog.
    Feed,
    /// It restores the safe value.
    Revert,
}

/// The write sequence that is under way.
struct Running {
    purpose: Purpose,
    sequence: WriteSequence,
    /// The write waits until the journal has been synced up to this version.
    awaited_sync: Option<Version>,
    /// The shared point's newest claim when the sequence began.
    stamp_at_start: Option<Stamp>,
    /// Another gateway may write the point until it has heard our claim, so what was read is stale.
    must_read_again: bool,
    /// The set-point's `was_written` when the sequence began.
    was_written_before: bool,
}

/// Why a point takes no more commands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closed {
    NotWritable,
    Stopping,
}

impl Closed {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotWritable => "the point is no longer writable",
            Self::Stopping => "the gateway is stopping",
        }
    }
}

/// The state machine of one writable point.
///
/// Commands come in through [`Self::push`], and the bus's responses through
/// [`Self::handle_response`]. [`Self::poll`] starts what is due, and must be called again by
/// [`Self::deadline`]. Only one write sequence runs at a time, so an older value can never overtake
/// a newer one.
pub struct SetPoint {
    pub target: Writable,
    /// Why the point takes no commands. A closed point is kept until its lease has ended.
    pub closed: Option<Closed>,
    pub record: PointRecord,
    queue: VecDeque<PendingCommand>,
    pub hold: Option<Hold>,
    reverting: Option<Revert>,
    running: Option<Running>,
    /// Our last write, if the device has acknowledged it.
    acknowledged: Option<u64>,
    /// A write under the lease may have reached the device. A device can be slow to show a write,
    /// so a read alone cannot tell that it has its safe value.
    was_written: bool,
    /// The records of the orphans that have this point's names. It may be their device.
    pub orphaned: Vec<PointRecord>,
    /// The claim under which we write a shared point.
    claim: Option<Stamp>,
    /// How a transaction's step has ended, until the transaction takes it.
    pub step_result: Option<StepResult>,
    /// The hold goes on past its end: a slot is taking it over, or it ends with another point's.
    pub is_hold_kept: bool,
    /// The safe value waits: for another point's, or for a slot that is taking the lease over.
    pub is_revert_deferred: bool,
    /// What the last revert wrote.
    restored: Option<Decimal>,
    log_limit: Throttle,
}

impl SetPoint {
    /// Goes on from the stored counts. A stored lease is an orphan until it is passed to
    /// [`Self::undo`].
    pub fn new(target: Writable, cx: &Context) -> Self {
        let new = PointRecord::new(&target.device, &target.setting.point.name);
        let mut record = cx.store.record(&new.key()).unwrap_or(new);
        record.lease = None;
        Self {
            record,
            target,
            closed: None,
            queue: VecDeque::new(),
            hold: None,
            reverting: None,
            running: None,
            acknowledged: None,
            was_written: false,
            orphaned: Vec::new(),
            claim: None,
            step_result: None,
            is_hold_kept: false,
            is_revert_deferred: false,
            restored: None,
            log_limit: Throttle::default(),
        }
    }

    /// Takes all that an earlier run stored for the point, except its lease.
    pub fn adopt_counts(&mut self, mut record: PointRecord) {
        record.lease = self.record.lease.take();
        self.record = record;
    }

    /// Takes over an orphaned lease, and starts to revert it.
    pub fn undo(&mut self, orphan: PointRecord, cx: &Context) {
        self.record.lease = orphan.lease.map(|lease| lease.taken_at(&self.target, &cx.gateway));
        self.record.commanded = orphan.commanded;
        self.acknowledged = None;
        self.was_written = self.record.lease.as_ref().is_none_or(|lease| !lease.is_unwritten);
        self.end_hold("the gateway has restarted");
    }

    /// Ends the commands of a point whose device can no longer be reached, and returns its record.
    pub fn abandon(mut self, cx: &mut Context) -> PointRecord {
        self.running = None;
        self.reject_queued(Closed::NotWritable.reason(), cx);
        self.record
    }

    /// Reverts the point as if it had a lease. Returns false if it has no safe value.
    pub fn assume_a_lease(&mut self, cx: &mut Context) -> bool {
        let Some(safe) = self.target.setting.limits.safe else { return false };
        let unknown = Lease { safe: safe.to_string(), ..Lease::default() }.without_command();
        self.record.lease.get_or_insert(unknown.taken_at(&self.target, &cx.gateway));
        self.end_hold("the leases could not be read");
        self.save(cx);
        true
    }

    /// Applies the point's settings after a reload.
    pub fn retarget(&mut self, target: Writable, cx: &mut Context) {
        let before = std::mem::replace(&mut self.target, target);
        self.closed = None;
        if before == self.target {
            return;
        }
        self.reject_queued(CHANGED, cx);
        self.queue.iter_mut().for_each(|on_its_way| on_its_way.is_outdated = true);
        self.review_hold(cx.now);
        let (old, new) = (&before.setting, &self.target.setting);
        if (before.is_shared, &before.part_of, &old.parts, &old.parameters)
            != (self.target.is_shared, &self.target.part_of, &new.parts, &new.parameters)
        {
            self.end_hold(CHANGED);
        }
    }

    /// Takes no more commands. A safe value that is overdue gets another try at once.
    pub fn stop(&mut self, now: Uptime) {
        self.closed.get_or_insert(Closed::Stopping);
        self.reverting.iter_mut().for_each(|it| it.attempts.not_before = now);
    }

    /// Fits the hold to limits that have changed.
    fn review_hold(&mut self, now: Uptime) {
        if let Some(hold) = &mut self.hold {
            hold.until = hold.until.min(now + self.target.max_hold);
            hold.check_at = now;
            if self.target.setting.objection(hold.value).is_some() {
                self.end_hold(CHANGED);
            }
        }
    }

    /// The commands that wait, oldest first.
    pub fn commands(&self) -> &VecDeque<PendingCommand> {
        &self.queue
    }

    pub fn is_idle(&self) -> bool {
        self.record.lease.is_none()
            && self.queue.is_empty()
            && self.running.is_none()
            && self.claim.is_none()
    }

    /// Why the safe value has not been written yet.
    pub fn revert_obstacle(&self) -> Option<&str> {
        self.reverting.as_ref().map(|it| it.attempts.last_error.as_deref().unwrap_or_default())
    }

    pub fn awaits(&self, ticket: u64) -> bool {
        self.running.as_ref().is_some_and(|running| running.sequence.awaits(ticket))
    }

    pub fn handle_response(&mut self, response: BusResponse, cx: &mut Context) {
        if let Some(running) = &mut self.running {
            let progress = running.sequence.handle_response(response, &self.target, cx);
            self.advance(progress, cx);
        }
    }

    /// Ends what has expired, and starts the most urgent write that is due.
    pub fn poll(&mut self, cx: &mut Context) {
        let now = cx.now;
        if self
            .running
            .as_ref()
            .and_then(|it| it.sequence.response_deadline())
            .is_some_and(|due| due <= now)
        {
            self.handle_response(BusResponse::Unsent, cx);
        }
        loop {
            self.expire(cx);
            if self.awaits_site(cx) {
                return;
            }
            self.follow_claim(cx);
            self.write_if_synced(cx);
            let is_due = |attempts: &Attempts| attempts.not_before <= now;
            // The safe value waits for no command but one that is already on its way.
            let must_revert = !self.is_revert_deferred
                && self.reverting.as_ref().is_some_and(|it| is_due(&it.attempts));
            self.running.take_if(|it| {
                must_revert && it.purpose != Purpose::Revert && !it.sequence.is_committed()
            });
            if self.running.is_some() {
                return;
            }
            match (self.queue.front(), self.hold.as_ref().filter(|hold| hold.until > now)) {
                _ if must_revert => self.start(Purpose::Revert, self.safe_goal(), None, cx),
                (Some(first), _) if is_due(&first.attempts) => {
                    self.start(
                        Purpose::Command,
                        Goal::Value(first.value),
                        Some(first.deadline),
                        cx,
                    );
                }
                (_, Some(hold)) if hold.feed_at.is_some_and(|at| at <= now) => self.feed(cx),
                (None, Some(hold)) if hold.check_at <= now => {
                    self.start(Purpose::Refresh, Goal::Value(hold.value), Some(hold.until), cx);
                }
                _ => return,
            }
        }
    }

    /// When to poll again. Times that have passed are left out, because what is overdue waits for
    /// the running sequence.
    pub fn deadline(&self, now: Uptime) -> Option<Uptime> {
        let of_hold =
            self.hold.iter().flat_map(|it| [Some(it.until), Some(it.check_at), it.feed_at]);
        let all_settings = [
            self.queue.iter().map(|it| it.deadline).filter(|&at| at > now).min(),
            self.queue.front().map(|first| first.attempts.not_before),
            self.reverting.as_ref().map(|it| it.attempts.not_before),
            self.running.as_ref().and_then(|it| it.sequence.response_deadline()),
        ];
        earliest(of_hold.chain(all_settings).map(|at| at.filter(|&at| at > now)))
    }

    /// Ends the hold and the commands whose time is up, or all of them if the point is closed.
    pub fn expire(&mut self, cx: &mut Context) {
        if let Some(why) = self.closed.map(Closed::reason) {
            self.reject_queued(why, cx);
            if self.hold.is_some() {
                self.end_hold(why);
            }
        }
        if let Some(hold) = &self.hold
            && hold.until <= cx.now
            && !self.is_hold_kept
        {
            self.end_hold(hold.end_reason);
        }
        while let Some(at) =
            (self.first_free()..self.queue.len()).find(|&at| self.queue[at].deadline <= cx.now)
        {
            let last_error = self.queue[at].attempts.last_error.as_deref();
            let why = last_error.unwrap_or("its turn did not come in time");
            self.drop_command(at, Ending::new(CommandStatus::Expired, why), cx);
        }
    }

    /// Stops holding the value, and makes the safe value due if there is a lease.
    pub fn end_hold(&mut self, reason: &str) {
        self.hold = None;
        if self.record.lease.is_some() && self.reverting.is_none() {
            self.reverting =
                Some(Revert { reason: reason.to_owned(), attempts: Attempts::default() });
        }
    }

    /// The value that the point returns to, if that is known without asking the device.
    pub fn safe_value(&self, cx: &Context) -> Option<Decimal> {
        self.target.setting.limits.safe.or_else(|| {
            let lease = self.record.lease.as_ref().or(cx.claims.open_lease(&self.target))?;
            parse_decimal(&lease.safe)
        })
    }

    fn is_next_command_safe(&self, cx: &Context) -> bool {
        self.queue.front().is_some_and(|command| Some(command.value) == self.safe_value(cx))
    }

    /// What a revert writes. That is the configured safe value, or else what the lease has stored.
    fn safe_goal(&self) -> Goal {
        let lease = self.record.lease.clone().unwrap_or_default();
        let setting = &self.target.setting;
        if let Some(safe) = setting.limits.safe
            && self.closed != Some(Closed::NotWritable)
        {
            return Goal::Value(safe);
        }
        // The device's own scale factor changes what bits mean. An edit of the profile does not.
        if lease.is_as_before && setting.field.exponent.is_none() {
            return Goal::Bits(lease.bits_before);
        }
        parse_decimal(&lease.safe).map_or(Goal::Bits(lease.bits_before), Goal::Value)
    }

    pub fn save(&self, cx: &mut Context) {
        cx.store.put_record(&self.record.key(), &self.record);
    }
}

const CHANGED: &str = "the point's limits have changed";
pub const SUPERSEDED: &str = "a newer command has taken its place";
