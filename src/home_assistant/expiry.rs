//! Finds the states whose points are no longer reported, though their device may still answer.
//!
//! Home Assistant shows a retained state as current for ever. So the state of a module that has
//! left its stack, or of a register that the device now refuses, must be made unknown.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::{Bus, Device};
use crate::model::{Uptime, earliest};
use crate::profile::{MessageSpec, Protocol};

/// A point is gone when it has been missing for this many of its periods.
const MISSED_PERIODS: u32 = 3;
/// A message that nobody asks for is taken to be periodic once it has come this often.
const PERIODIC_AFTER: u32 = 10;

/// Learns how long a silence of one message is too long.
#[derive(Clone, Copy, Default)]
pub struct Cadence {
    /// The least that is too long. `None` if the message may come only when something changes.
    least_timeout: Option<Duration>,
    /// How many more times it must come before its silence means anything.
    to_learn: u32,
    last_seen: Option<Uptime>,
    /// The longest of the recent pauses. An older pause counts for less.
    pause: Duration,
}

impl Cadence {
    pub fn new(device: &Device, bus: &Bus, message: &MessageSpec) -> Self {
        let offline_after = device.offline_after(bus);
        let is_polled = device.profile.is_polled(message);
        if is_polled && !bus.listen_only {
            let missed = MISSED_PERIODS * device.period(message);
            Self { least_timeout: offline_after.map(|it| it.max(missed)), ..Self::default() }
        } else if is_polled
            || matches!(
                device.profile.protocol,
                Protocol::Can(_) | Protocol::VeDirect | Protocol::Dsmr
            )
        {
            Self { least_timeout: offline_after, to_learn: PERIODIC_AFTER, ..Self::default() }
        } else {
            Self::default()
        }
    }

    pub fn observe(&mut self, now: Uptime) {
        if let Some(last) = self.last_seen.replace(now) {
            self.pause = (now - last).max(self.pause / 8 * 7);
        }
        self.to_learn = self.to_learn.saturating_sub(1);
    }

    pub fn has_been_seen(&self) -> bool {
        self.last_seen.is_some()
    }

    pub fn timeout(&self) -> Option<Duration> {
        if self.to_learn > 0 {
            return None;
        }
        Some(self.least_timeout?.max(MISSED_PERIODS * self.pause))
    }
}

/// When each state ends, by its topic. The entities bound it.
#[derive(Default)]
pub struct Expiry {
    ends: BTreeMap<String, Uptime>,
    /// No state ends before this.
    next_check: Option<Uptime>,
}

impl Expiry {
    /// `None` lets the state stand.
    pub fn set(&mut self, topic: &str, end: Option<Uptime>) {
        match (end, self.ends.get_mut(topic)) {
            (Some(end), Some(known)) => *known = end,
            (Some(end), None) => drop(self.ends.insert(topic.to_owned(), end)),
            (None, _) => drop(self.ends.remove(topic)),
        }
        self.next_check = earliest([self.next_check, end]);
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.next_check
    }

    /// The topics of the states that have ended.
    pub fn take_due(&mut self, now: Uptime) -> Vec<String> {
        if self.next_check.is_none_or(|next| now < next) {
            return Vec::new();
        }
        let due = self.ends.extract_if(.., |_, end| *end <= now).map(|(topic, _)| topic).collect();
        self.next_check = self.ends.values().copied().min();
        due
    }
}
