//! Tells when a message is overdue, though its device may still answer.

use std::time::Duration;

use crate::config::{Bus, Device};
use crate::model::Uptime;
use crate::profile::{MessageSpec, Protocol};

/// A point is gone when it has been missing for this many of its periods.
const MISSED_PERIODS: u32 = 3;
/// A message that nobody asks for is taken to be periodic once it has come this often.
const PERIODIC_AFTER: u32 = 10;
/// Sensors and data loggers report at least this often. It stands for a pause that is not known yet.
const LONGEST_USUAL_PAUSE: Duration = Duration::from_mins(5);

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

    /// For how long a measurement counts as current where there is no [`timeout`](Self::timeout).
    pub fn likely_timeout(&self, least: Duration) -> Duration {
        let pause = if self.pause.is_zero() { LONGEST_USUAL_PAUSE } else { self.pause };
        least.max(MISSED_PERIODS * pause)
    }
}
