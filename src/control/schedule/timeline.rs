//! One device's schedule on its way through time: which slot runs, and what has come of it.

use std::time::Duration;

use prost::Message;

use super::Obstacle;
use super::stored::{
    CLOSING_TIME, PROGRESS_PREFIX, Progress, RunningSlot, StoredSchedule, StoredSlot, until,
};
use crate::control::audit::{Ending, Entry};
use crate::control::context::Context;
use crate::control::stored_value::StoredValue;
use crate::control::wording::{describe, rejected};
use crate::model::{Action, Assignment, CommandStatus, Moment, Uptime, doubled, earliest};

/// The gateway learns that its clock has been set only when it is awake. It is shorter than
/// [`CLOSING_TIME`], so the gateway is awake within that too.
const CLOCK_CHECK_PERIOD: Duration = Duration::from_secs(5);
/// How often a running slot's time is stored, against a clock that goes back across a power cut.
const PROGRESS_PERIOD: Duration = Duration::from_mins(15);
/// A smaller step of the clock is not worth a sync.
const LEAST_STEP_MS: u64 = 1000;
/// After an attempt that a silent device has let expire. Safe values that are due get their turn.
const PAUSE_AFTER_SILENCE: Duration = Duration::from_secs(5);
/// After the first failure. Each attempt can wear a register, so the pause grows fourfold.
const FIRST_PAUSE_AFTER_FAILURE: Duration = Duration::from_mins(1);
const MAX_PAUSE: Duration = Duration::from_hours(1);

/// A stored schedule, with its progress.
pub struct DeviceSchedule {
    pub stored: StoredSchedule,
    progress: Progress,
    /// The running slot makes no attempt before this.
    pub(super) not_before: Uptime,
    /// How many of its attempts have failed in a row.
    failures: u32,
    /// Why it has not been applied so far.
    pub(super) obstacle: Option<Obstacle>,
    /// It has been reported that the configuration does not allow one of its values.
    is_rejected: bool,
}

impl DeviceSchedule {
    pub(super) fn new(stored: StoredSchedule, progress: Option<Progress>) -> Self {
        let progress =
            progress.unwrap_or(Progress { version: stored.version, ..Progress::default() });
        Self {
            stored,
            progress,
            not_before: Uptime::ZERO,
            failures: 0,
            obstacle: None,
            is_rejected: false,
        }
    }

    /// The slots that have not ended. A running one is the first.
    pub fn slots_left(&self) -> &[StoredSlot] {
        self.stored.slots.get(self.progress.ended as usize..).unwrap_or_default()
    }

    pub(super) fn slots_ended(&self) -> impl Iterator<Item = &StoredSlot> {
        self.stored.slots.iter().take(self.progress.ended as usize)
    }

    fn running(&self) -> Option<(&StoredSlot, &RunningSlot)> {
        self.slots_left().first().zip(self.progress.running.as_ref())
    }

    pub fn is_running(&self) -> bool {
        self.running().is_some()
    }

    /// The id under which the running slot holds its points and reports its results.
    pub(super) fn running_id(&self) -> Option<String> {
        self.running().map(|(slot, _)| self.id_of(slot))
    }

    fn id_of(&self, slot: &StoredSlot) -> String {
        format!("{}/{}", self.stored.id, slot.number)
    }

    /// How much of the running slot is left, if that can be told.
    pub(super) fn time_left(&self, clock: Moment) -> Option<Duration> {
        self.running().and_then(|(slot, running)| running.left(slot, clock))
    }

    /// The values that the running slot wants its points to hold.
    pub(super) fn wanted(&self) -> Vec<Assignment> {
        let Some((slot, running)) = self.running() else { return Vec::new() };
        let kept = slot.values.iter().filter(|value| !running.given_up.contains(&value.point));
        kept.map(StoredValue::to_assignment).collect()
    }

    /// The points that the running slot no longer sets.
    pub(super) fn given_up(&self) -> &[String] {
        self.running().map_or(&[], |(_, running)| &running.given_up)
    }

    /// An entry of the audit trail for these values of the first slot that is left.
    pub(super) fn entry(&self, values: Vec<Assignment>, clock: Moment) -> Entry {
        let id = self.slots_left().first().map(|slot| self.id_of(slot)).unwrap_or_default();
        let mut entry = Entry::new(&id, self.stored.source(), clock);
        entry.device.clone_from(&self.stored.device);
        entry.hold_ms = self.time_left(clock).map(|left| left.as_millis() as u64);
        entry.is_slot = true;
        entry.is_one_of_several = true;
        describe(&Action::Set(values), &mut entry);
        entry
    }

    /// Ends the slots whose time is up, and starts the one whose time has come.
    pub(super) fn advance(&mut self, cx: &mut Context) {
        while let Some(slot) = self.slots_left().first() {
            let left = until(slot.end_ms, cx.clock);
            match &self.progress.running {
                Some(running) if running.left(slot, cx.clock) == Some(Duration::ZERO) => {
                    self.end_slot(cx);
                }
                Some(running) => {
                    let is_closing = self.time_left(cx.clock).is_some_and(|it| it <= CLOSING_TIME);
                    if is_closing && !running.is_closing()
                        || is_outdated(running.noted_at, cx.clock)
                    {
                        self.note_time_left(cx);
                    }
                    return;
                }
                None if !cx.clock.trusted || cx.clock.unix_ms < slot.start_ms => return,
                None if left.is_zero() => self.end_slot(cx),
                None => {
                    let (noted_at, left_ms) = (cx.clock, left.as_millis() as u64);
                    self.progress.running =
                        Some(RunningSlot { noted_at, left_ms, ..RunningSlot::default() });
                    self.save(cx);
                }
            }
        }
    }

    /// Moves on to the next slot. One that has had no result so far has expired.
    fn end_slot(&mut self, cx: &mut Context) {
        let obstacle = self.obstacle.take();
        if let Some(slot) = self.slots_left().first()
            && self.progress.running.as_ref().is_none_or(|running| !running.has_outcome)
        {
            let values = slot.values.iter().map(StoredValue::to_assignment).collect();
            let why = obstacle
                .as_ref()
                .map_or("its time passed before it could be started", Obstacle::why);
            let entry = cx.open(self.entry(values, cx.clock));
            cx.end(entry, Ending::new(CommandStatus::Expired, why));
        }
        self.progress.ended += 1;
        self.progress.running = None;
        self.not_before = Uptime::ZERO;
        self.failures = 0;
        self.is_rejected = false;
        self.save(cx);
        cx.has_progressed = true;
    }

    /// Stores how much of the running slot is left. After a boot only the calendar can tell that, so
    /// it must count from a reading since the clock's last step.
    pub(super) fn note_time_left(&mut self, cx: &mut Context) {
        if cx.clock.trusted
            && let Some(left) = self.time_left(cx.clock)
            && let Some(running) = &mut self.progress.running
        {
            running.noted_at = cx.clock;
            running.left_ms = left.as_millis() as u64;
            self.save(cx);
        }
    }

    pub(super) fn give_up(&mut self, point: &str, cx: &mut Context) {
        if self.wanted().iter().any(|value| value.point == point)
            && let Some(running) = &mut self.progress.running
        {
            running.given_up.push(point.to_owned());
            self.obstacle = Some(Obstacle::taken(point));
            self.save(cx);
        }
    }

    /// Reports that the running slot has been applied, or its first failure. It is tried again for
    /// as long as it runs.
    pub(super) fn handle_outcome(
        &mut self,
        entry: Entry,
        ending: Ending,
        has_written: bool,
        cx: &mut Context,
    ) {
        if ending.status == CommandStatus::Applied {
            self.failures = 0;
            self.obstacle = None;
        } else if ending.status == CommandStatus::Expired && !has_written {
            self.obstacle = Some(Obstacle::Fault(ending.reason));
            self.not_before = cx.now + PAUSE_AFTER_SILENCE;
            return;
        } else {
            let pause = doubled(FIRST_PAUSE_AFTER_FAILURE, 2 * self.failures, MAX_PAUSE);
            self.not_before = cx.now + pause;
            self.failures += 1;
            self.obstacle = Some(Obstacle::Fault(ending.reason.clone()));
        }
        if self.failures <= 1 {
            self.report(entry, ending, cx);
        }
    }

    /// Reports, once, that the configuration no longer allows a value of the running slot.
    pub(super) fn reject(&mut self, entry: Entry, why: String, cx: &mut Context) {
        if !self.is_rejected {
            self.report(entry, rejected(&why), cx);
        }
        self.obstacle = Some(Obstacle::Fault(why));
        self.is_rejected = true;
    }

    fn report(&mut self, entry: Entry, ending: Ending, cx: &mut Context) {
        let entry = cx.open(entry);
        cx.end(entry, ending);
        self.progress.running.iter_mut().for_each(|running| running.has_outcome = true);
        self.save(cx);
    }

    fn save(&self, cx: &mut Context) {
        let key = format!("{PROGRESS_PREFIX}{}", self.stored.device);
        cx.store.journal.put(key, self.progress.encode_to_vec());
        cx.store.journal.request_sync();
    }

    pub(super) fn deadline(&self, clock: Moment, now: Uptime) -> Option<Uptime> {
        let slot = self.slots_left().first()?;
        let change = self.time_left(clock).unwrap_or_else(|| until(slot.start_ms, clock));
        let times = [now + change, now + CLOCK_CHECK_PERIOD, self.not_before];
        earliest(times.map(|at| (at > now).then_some(at)))
    }
}

/// Whether the calendar has stepped since `noted_at`, or the board has booted, or that is long ago.
fn is_outdated(noted_at: Moment, clock: Moment) -> bool {
    let age = clock.since(noted_at).unwrap_or_default();
    let expected_ms = noted_at.unix_ms.saturating_add(age.as_millis() as i64);
    let has_stepped = clock.unix_ms.abs_diff(expected_ms) >= LEAST_STEP_MS;
    has_stepped || age >= PROGRESS_PERIOD || !clock.is_of_same_boot(noted_at)
}
