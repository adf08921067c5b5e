//! What the uplink has sent, and how fast its backlog shrinks.

use std::time::Duration;

use super::{Action, ConnAck};
use crate::ledger::Ledger;
use crate::model::Uptime;
use crate::wire::publish_packet_bytes;

const DAY_MS: i64 = 86_400_000;

/// Counts since the start, in messages.
#[derive(Clone, Copy)]
pub struct Progress {
    pub received: u64,
    pub delivered: u64,
    pub at: Uptime,
}

impl Progress {
    pub fn of(ledger: &Ledger, at: Uptime) -> Self {
        let received = ledger.current.topics.iter().map(|topic| topic.last_seq).sum();
        Self { received, delivered: ledger.totals.delivered, at }
    }
}

/// Counts the uplink's traffic since the start, for the status.
#[derive(Default)]
pub struct Meter {
    pub connections: u64,
    pub publishes: u64,
    /// Of MQTT's PUBLISH packets.
    pub bytes: u64,
    /// Of TLS's and MQTT's handshakes, both ways, with those that failed.
    pub handshake_bytes: u64,
    /// All that has crossed the network interface for the uplink, both ways.
    pub ip_bytes: u64,
    /// The day in UTC of the last publish, and that day's bytes.
    day: (i64, u64),
    at_connection: Option<Progress>,
    /// In version 5, each publish has a byte that says it has no properties.
    is_version_5: bool,
}

impl Meter {
    pub fn connected(&mut self, connack: &ConnAck, progress: Progress) {
        self.is_version_5 = connack.is_version_5;
        self.connections += 1;
        self.at_connection = Some(progress);
    }

    pub fn count(&mut self, action: &Action, unix_ms: i64) {
        if let Action::Publish { topic, payload, .. } = action {
            let payload_bytes = payload.len() + usize::from(self.is_version_5);
            self.published(publish_packet_bytes(topic, payload_bytes), unix_ms);
        }
    }

    fn published(&mut self, bytes: usize, unix_ms: i64) {
        self.publishes += 1;
        self.bytes += bytes as u64;
        self.day = (unix_ms / DAY_MS, self.bytes_today(unix_ms) + bytes as u64);
    }

    pub fn bytes_today(&self, unix_ms: i64) -> u64 {
        if self.day.0 == unix_ms / DAY_MS { self.day.1 } else { 0 }
    }

    /// The time that [`Self::bytes_today`] covers, in a run that has lasted for `uptime`.
    pub fn counted_today(unix_ms: i64, uptime: Duration) -> Duration {
        uptime.min(Duration::from_millis(unix_ms.rem_euclid(DAY_MS) as u64))
    }

    /// At this connection's pace so far. `None` unless it sends more than comes in.
    pub fn time_to_drain(&self, backlog: u64, now: Progress) -> Option<Duration> {
        let then = self.at_connection?;
        let gained = (now.delivered - then.delivered)
            .saturating_sub(now.received.saturating_sub(then.received));
        let seconds = (now.at - then.at).as_secs_f64() * backlog as f64 / gained as f64;
        Duration::try_from_secs_f64(seconds).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at_ms;

    #[test]
    fn a_days_bytes_start_again_at_midnight() {
        let mut meter = Meter::default();
        meter.published(100, DAY_MS - 2);
        meter.published(20, DAY_MS - 1);
        assert_eq!([DAY_MS - 1, DAY_MS].map(|time| meter.bytes_today(time)), [120, 0]);
        meter.published(3, DAY_MS);
        assert_eq!((meter.bytes_today(DAY_MS), meter.bytes), (3, 123));
    }

    #[test]
    fn what_keeps_coming_in_slows_the_drain() {
        let mut meter = Meter::default();
        meter.connected(
            &ConnAck::default(),
            Progress { received: 1000, delivered: 0, at: at_ms(0) },
        );
        let after_10_s = |received| {
            meter.time_to_drain(800, Progress { received, delivered: 300, at: at_ms(10_000) })
        };
        assert_eq!(after_10_s(1100), Some(Duration::from_secs(40)));
        assert_eq!(after_10_s(1300), None);
        assert_eq!(after_10_s(2000), None);
    }
}
