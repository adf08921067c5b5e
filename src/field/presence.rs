//! Reports a device that falls silent as offline, and as online when it is heard again.

use std::sync::Arc;
use std::time::Duration;

use super::bus_access::YIELD;
use super::{Origin, Sample, Sink, payload};
use crate::config::{Bus, Device};
use crate::model::{Point, Raw, Uptime, Values};

/// Data loggers ask every one to five minutes. Their first pause may be this long.
const FIRST_PAUSE: Duration = Duration::from_mins(6);
/// A logger's round is over by then. A master that goes on for longer has shown its interval.
const LONGEST_ROUND: Duration = Duration::from_mins(1);
/// A longer silence was an outage, and says nothing about a master's interval.
const LONGEST_PAUSE: Duration = Duration::from_mins(16);
const PAUSES_UNTIL_OFFLINE: u32 = 3;
/// A gateway that wakes this late was held up, or the board was suspended.
const STALL: Duration = Duration::from_millis(250);

/// How often another master asks a device.
#[derive(Default)]
struct PollInterval {
    first_heard: Option<Uptime>,
    last_heard: Uptime,
    /// The longest recent pause, and when it ended.
    pause: Duration,
    pause_ended: Uptime,
}

impl PollInterval {
    fn heard(&mut self, now: Uptime) {
        let first_heard = *self.first_heard.get_or_insert(now);
        let pause = now - self.last_heard.max(first_heard);
        let is_outdated =
            now - self.pause_ended > LONGEST_ROUND + PAUSES_UNTIL_OFFLINE * self.pause;
        if pause <= LONGEST_PAUSE && (pause >= self.pause || is_outdated) {
            (self.pause, self.pause_ended) = (pause, now);
        }
        self.last_heard = now;
    }

    /// How long the device may be silent only because nobody asks it.
    fn timeout(&self, listen_only: bool) -> Duration {
        let is_first_round =
            self.first_heard.is_some_and(|first| self.last_heard - first < LONGEST_ROUND);
        let learned = PAUSES_UNTIL_OFFLINE * self.pause;
        if listen_only && is_first_round { learned.max(FIRST_PAUSE) } else { learned }
    }
}

/// A device whose silence is timed.
struct Tracked {
    /// Of its availability message.
    origin: Origin,
    points: Arc<[Point]>,
    timeout: Duration,
    /// `None` while it is offline.
    last_heard: Option<Uptime>,
    /// Its present silence has already been timed anew after a stall.
    was_restarted: bool,
    /// Set if it speaks only when asked, and the site has not given `offline_after`.
    interval: Option<PollInterval>,
}

impl Tracked {
    /// When its silence since `last` makes it offline.
    fn deadline(&self, last: Uptime, masters: Masters) -> Uptime {
        let own = last + self.timeout;
        match (&self.interval, masters) {
            (Some(interval), Masters::OnlyOthers) => own.max(last + interval.timeout(true)),
            // We ask again ourselves when the other master has paused for long enough.
            (Some(interval), Masters::Shared { last_request }) if last_request + YIELD > last => {
                (own + YIELD).max(last + interval.timeout(false))
            }
            _ => own,
        }
    }

    fn report(&self, is_online: bool, now: Uptime, sink: &mut dyn Sink) {
        let values = Values::from_iter([Raw::Integer(is_online.into())]);
        sink.message(Sample { origin: self.origin, points: &self.points, values: &values }, now);
    }
}

/// Who sends requests on the bus.
#[derive(Clone, Copy)]
enum Masters {
    OnlyUs,
    /// Another one was last heard at this time.
    Shared {
        last_request: Uptime,
    },
    OnlyOthers,
}

/// Makes the `availability` messages of a bus's devices. Call `heard` for each message, and `poll`
/// at the time that it last returned.
pub struct Presence {
    devices: Vec<Tracked>,
    masters: Masters,
}

impl Presence {
    /// A device counts as online at first, so one that simply works is never mentioned.
    pub fn new(bus: &Bus, devices: &[(usize, Device)], now: Uptime) -> Self {
        let masters = if bus.listen_only { Masters::OnlyOthers } else { Masters::OnlyUs };
        Self { masters, ..Self::with_timeouts(devices, &|device| device.offline_after(bus), now) }
    }

    pub fn with_timeouts(
        devices: &[(usize, Device)],
        timeout: &dyn Fn(&Device) -> Option<Duration>,
        now: Uptime,
    ) -> Self {
        let track = |(index, device): &(usize, Device)| {
            let message = device.profile.availability_index();
            let spec = &device.profile.messages[message];
            let is_polled = device.profile.spoken().iter().any(|it| device.profile.is_polled(it));
            Some(Tracked {
                origin: Origin { device: *index, message, part: 0 },
                points: payload::points(spec, "", &mut std::iter::empty()).into(),
                timeout: timeout(device)?,
                last_heard: Some(now),
                was_restarted: false,
                interval: (is_polled && device.offline_after.is_none()).then(PollInterval::default),
            })
        };
        Self { devices: devices.iter().filter_map(track).collect(), masters: Masters::OnlyUs }
    }

    pub fn heard_other_master(&mut self, now: Uptime) {
        self.masters = Masters::Shared { last_request: now };
    }

    /// Call it before the device's message is passed on.
    pub fn heard(&mut self, device: usize, now: Uptime, sink: &mut dyn Sink) {
        let Some(tracked) = self.devices.iter_mut().find(|it| it.origin.device == device) else {
            return;
        };
        if let Some(interval) = &mut tracked.interval {
            interval.heard(now);
        }
        tracked.was_restarted = false;
        if tracked.last_heard.replace(now).is_none() {
            tracked.report(true, now, sink);
        }
    }

    /// Call it before [`Self::poll`], with the time for which that was `due`. After a stall, nobody
    /// has asked the devices, so their silence is timed anew. That is done once for each silence, or
    /// a gateway that is always late would report none.
    pub fn handle_wake(&mut self, due: Uptime, now: Uptime) {
        if now - due < STALL {
            return;
        }
        for tracked in &mut self.devices {
            if tracked.last_heard.is_some() && !tracked.was_restarted {
                (tracked.last_heard, tracked.was_restarted) = (Some(now), true);
            }
        }
    }

    /// Returns when to call again. Nothing that is heard meanwhile can bring that forward.
    pub fn poll(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Uptime> {
        let poll = |tracked: &mut Tracked| {
            let deadline = tracked.last_heard.map(|last| tracked.deadline(last, self.masters));
            if deadline.is_some_and(|deadline| deadline <= now) {
                tracked.last_heard = None;
                tracked.report(false, now, sink);
            }
            let soonest = now + tracked.timeout;
            deadline.filter(|&deadline| deadline > now).map_or(soonest, |it| it.min(soonest))
        };
        self.devices.iter_mut().map(poll).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::testing::{Log, built_in, serial_bus};
    use crate::testing::at_ms;

    #[test]
    fn silence_is_reported_once_and_so_is_the_return() {
        let devices = built_in(&["eastron-sdm120"]);
        let (mut presence, mut log) =
            (Presence::new(&serial_bus(), &devices, at_ms(0)), Log::default());
        presence.heard(0, at_ms(1000), &mut log);
        assert_eq!(presence.poll(at_ms(15_999), &mut log), Some(at_ms(16_000)));
        assert!(log.messages.is_empty());
        presence.poll(at_ms(16_000), &mut log);
        presence.poll(at_ms(99_000), &mut log);
        presence.heard(0, at_ms(99_001), &mut log);
        presence.heard(0, at_ms(99_002), &mut log);
        assert_eq!(log.messages, ["online=false", "online=true"]);
    }

    #[test]
    fn a_stall_of_the_gateway_is_no_silence_of_the_device_but_excuses_it_only_once() {
        let devices = built_in(&["eastron-sdm120"]);
        let (mut presence, mut log) =
            (Presence::new(&serial_bus(), &devices, at_ms(0)), Log::default());
        presence.handle_wake(at_ms(15_000), at_ms(17_000));
        assert_eq!(presence.poll(at_ms(17_000), &mut log), Some(at_ms(32_000)));
        assert!(log.messages.is_empty());
        presence.handle_wake(at_ms(32_000), at_ms(34_000));
        presence.poll(at_ms(34_000), &mut log);
        assert_eq!(log.messages, ["online=false"]);
    }

    /// The second at which a device is first called offline, if another master reads it every
    /// `period` seconds for an hour.
    fn offline_at(listen_only: bool, period: u64) -> Option<u64> {
        let bus = Bus { listen_only, ..serial_bus() };
        let mut presence = Presence::new(&bus, &built_in(&["eastron-sdm120"]), at_ms(0));
        let mut log = Log::default();
        (0..7200).find(|&second| {
            let now = at_ms(1000 * second);
            if second <= 3600 && second % period == 0 {
                if !listen_only {
                    presence.heard_other_master(now);
                }
                presence.heard(0, now, &mut log);
            }
            presence.poll(now, &mut log);
            !log.messages.is_empty()
        })
    }

    #[test]
    fn a_device_is_not_offline_between_the_rounds_of_a_slow_master() {
        assert_eq!(offline_at(false, 60), Some(3600 + 180));
        assert_eq!(offline_at(false, 1), Some(3600 + 105));
        assert_eq!(offline_at(true, 300), Some(3600 + 900));
        assert_eq!(offline_at(true, 1), Some(3600 + 60));
    }

    #[test]
    fn a_slowly_polled_device_gets_three_periods() {
        let mut devices = built_in(&["eastron-sdm120"]);
        devices[0].1.poll = Duration::from_mins(5);
        let mut presence = Presence::new(&serial_bus(), &devices, at_ms(0));
        assert_eq!(presence.poll(at_ms(0), &mut Log::default()), Some(at_ms(900_000)));
    }
}
