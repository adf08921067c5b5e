//! Schedules: the values that a device is to hold at times to come.
//!
//! A running slot is a wish, not a command. Whenever one of its points is neither held by it nor by
//! a command, it starts a transaction for that point. So one rule starts a slot, resumes it after a
//! restart, and lets it go on after a command.
//!
//! This file keeps the devices' schedules, `validation` checks a new one, `delay` randomises it,
//! `stored` has their format, `timeline` follows one through time, and `slots` gives the running
//! slots their points.

mod delay;
mod slots;
mod stored;
mod timeline;
mod validation;

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use prost::Message;
pub use slots::Obstacle;
use stored::{PROGRESS_PREFIX, Progress, SCHEDULE_PREFIX};
pub use stored::{StoredSchedule, StoredSlot};
pub use timeline::DeviceSchedule;

use super::audit::{Ending, Entry};
use super::context::Context;
use super::wording::rejected;
use crate::model::{CommandStatus, Moment, RunId, Uptime, earliest};
use crate::storage::journal::Version;

const CANNOT_STORE: &str = "it cannot be stored: the disk fails";

/// A schedule that takes effect once the journal has been synced up to `version`.
struct Incoming {
    entry: Entry,
    schedule: StoredSchedule,
    version: Version,
}

/// The schedules of all devices.
pub struct Schedules {
    /// By their devices' names.
    stored: BTreeMap<String, DeviceSchedule>,
    incoming: VecDeque<Incoming>,
    random: fastrand::Rng,
}

impl Schedules {
    pub fn new(run: RunId) -> Self {
        let random = fastrand::Rng::with_seed(run.0);
        Self { stored: BTreeMap::new(), incoming: VecDeque::new(), random }
    }

    /// Takes in what earlier runs stored.
    pub fn adopt(&mut self, entries: &BTreeMap<String, Bytes>) {
        for (key, bytes) in entries {
            let Some(device) = key.strip_prefix(SCHEDULE_PREFIX) else { continue };
            let schedule = StoredSchedule::decode(&**bytes).ok().filter(|it| it.device == device);
            let Some(schedule) = schedule else { continue };
            let progress = entries.get(&format!("{PROGRESS_PREFIX}{device}"));
            let progress = progress.and_then(|bytes| Progress::decode(&**bytes).ok());
            let progress = progress.filter(|it| it.version == schedule.version);
            self.stored.insert(device.to_owned(), DeviceSchedule::new(schedule, progress));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.stored.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &DeviceSchedule> {
        self.stored.values()
    }

    /// Whether the device's schedule came with the command of this id.
    pub fn has(&self, device: &str, id: &str) -> bool {
        self.stored.get(device).is_some_and(|schedule| schedule.stored.id == id)
    }

    /// Whether the slot of this id is running.
    pub fn is_running(&self, device: &str, id: &str) -> bool {
        self.stored.get(device).and_then(DeviceSchedule::running_id).is_some_and(|own| own == id)
    }

    /// The schedule that a new one must have a higher version than.
    fn newest(&self, device: &str) -> Option<&StoredSchedule> {
        let incoming = self.incoming.iter().map(|it| &it.schedule).rfind(|it| it.device == device);
        incoming.or(self.stored.get(device).map(|schedule| &schedule.stored))
    }

    /// Starts to store a schedule that has passed validation.
    pub fn store(&mut self, entry: Entry, schedule: StoredSchedule, cx: &mut Context) {
        let journal = &mut cx.store.journal;
        journal.put(format!("{SCHEDULE_PREFIX}{}", schedule.device), schedule.encode_to_vec());
        self.incoming.push_back(Incoming { entry, schedule, version: journal.request_sync() });
    }

    /// Puts the schedules that are on the disk into effect, or rejects them if it fails.
    fn poll_incoming(&mut self, cx: &mut Context) {
        while let Some(Incoming { entry, schedule, .. }) =
            self.incoming.pop_front_if(|it| cx.store.journal.is_synced(it.version))
        {
            let is_same = |old: &DeviceSchedule| {
                (old.stored.version, &old.stored.id) == (schedule.version, &schedule.id)
            };
            if !self.stored.get(&schedule.device).is_some_and(is_same) {
                self.stored.insert(schedule.device.clone(), DeviceSchedule::new(schedule, None));
            }
            cx.end(entry, Ending::new(CommandStatus::Scheduled, ""));
        }
        if !cx.store.is_out(cx.now) {
            return;
        }
        for Incoming { entry, schedule, .. } in self.incoming.drain(..) {
            let old = self.stored.get(&schedule.device).map(|it| it.stored.encode_to_vec());
            let key = format!("{SCHEDULE_PREFIX}{}", schedule.device);
            cx.store.journal.put(key, old.unwrap_or_default());
            cx.store.journal.request_sync();
            cx.end(entry, rejected(CANNOT_STORE));
        }
    }

    /// Takes a point from the device's running slot, for the rest of that slot.
    pub fn give_up(&mut self, device: &str, point: &str, cx: &mut Context) {
        if let Some(schedule) = self.stored.get_mut(device) {
            schedule.give_up(point, cx);
        }
    }

    /// Takes the outcome of a slot's transaction.
    pub fn handle_outcome(
        &mut self,
        entry: Entry,
        ending: Ending,
        has_written: bool,
        cx: &mut Context,
    ) {
        if let Some(schedule) = self.stored.get_mut(&entry.device) {
            schedule.handle_outcome(entry, ending, has_written, cx);
        }
    }

    /// Ends the pauses after failures, whose cause a new configuration may have removed.
    pub fn retry_at_once(&mut self) {
        self.stored.values_mut().for_each(|schedule| schedule.not_before = Uptime::ZERO);
    }

    /// Stores how much of each running slot is left.
    pub fn save_progress(&mut self, cx: &mut Context) {
        self.stored.values_mut().for_each(|schedule| schedule.note_time_left(cx));
    }

    pub fn deadline(&self, clock: Moment, now: Uptime) -> Option<Uptime> {
        earliest(self.stored.values().map(|schedule| schedule.deadline(clock, now)))
    }
}
