//! What one connection has in flight, and how much of it the link carries in a second.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{Class, Publish, ResultOf};
use crate::model::{CatalogHash, Report, Uptime};

/// A guess for a new connection: a second of GPRS.
const FIRST_SECOND_BYTES: usize = 4000;
const LEAST_SECOND_BYTES: usize = 1000;

/// What a publish carries, which decides what its acknowledgement means.
#[derive(Debug)]
pub enum PublishKind {
    Status,
    Result(ResultOf),
    Catalog(CatalogHash),
    Reports(Vec<Report>),
    /// An empty payload that opens a trial on this topic, or asks whether it is still refused.
    Probe(Option<Arc<str>>),
    /// A message that may be too large for the broker. `size_limit` explains trials.
    Trial(Publish),
    Data(Publish),
}

/// The [`PublishKind::topic`] of what goes to `data` itself.
pub const BARE: &str = "";

impl PublishKind {
    /// What follows `data/` in its MQTT topic. `None` if it goes elsewhere.
    pub fn topic(&self) -> Option<&str> {
        match self {
            Self::Probe(topic) => Some(topic.as_deref().unwrap_or(BARE)),
            Self::Trial(publish) | Self::Data(publish) => {
                Some(publish.topic.as_deref().unwrap_or(BARE))
            }
            Self::Reports(_) => Some(BARE),
            Self::Status | Self::Result(_) | Self::Catalog(_) => None,
        }
    }
}

/// A publish that the broker has not answered yet.
#[derive(Debug)]
pub struct InFlight {
    ticket: u64,
    sent_at: Uptime,
    pub bytes: usize,
    /// Its own bytes, and those that were in flight when it was sent.
    bytes_ahead: usize,
    /// When the first of those bytes was sent.
    ahead_since: Uptime,
    pub kind: PublishKind,
}

/// The publishes in flight on one connection, oldest first. [`Self::send`] adds one and
/// [`Self::ack`] takes it out. The time between them tells the link's speed.
pub struct Window {
    in_flight: VecDeque<InFlight>,
    next_ticket: u64,
    max_in_flight: usize,
    /// The shortest so far.
    round_trip: Duration,
    second_bytes: usize,
}

impl Window {
    pub fn new(max_in_flight: u16) -> Self {
        Self {
            in_flight: VecDeque::new(),
            next_ticket: 0,
            max_in_flight: max_in_flight.max(1).into(),
            round_trip: Duration::MAX,
            second_bytes: FIRST_SECOND_BYTES,
        }
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &InFlight> {
        self.in_flight.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.in_flight.len() >= self.max_in_flight
    }

    /// Ordinary data leaves one place free, and queues little in front of an alarm.
    pub fn has_room_for(&self, class: Class) -> bool {
        let byte_limit = match class {
            Class::Realtime => return !self.is_full(),
            Class::Fresh => 2 * self.second_bytes,
            Class::Backlog => self.second_bytes / 2,
        };
        self.is_empty()
            || self.in_flight.len() + 1 < self.max_in_flight && self.bytes() < byte_limit
    }

    pub fn second_bytes(&self) -> usize {
        self.second_bytes
    }

    /// Whether the broker has answered anything yet.
    pub fn has_answer(&self) -> bool {
        self.round_trip < Duration::MAX
    }

    pub fn carries(&self, class: Class) -> bool {
        self.in_flight
            .iter()
            .any(|sent| matches!(&sent.kind, PublishKind::Data(publish) if publish.class == class))
    }

    /// When the oldest publish in flight was sent.
    pub fn oldest(&self) -> Option<Uptime> {
        self.in_flight.front().map(|sent| sent.sent_at)
    }

    pub fn send(&mut self, kind: PublishKind, bytes: usize, now: Uptime) {
        let (bytes_ahead, ahead_since) = (self.bytes() + bytes, self.oldest().unwrap_or(now));
        self.in_flight.push_back(InFlight {
            ticket: self.next_ticket,
            sent_at: now,
            bytes,
            bytes_ahead,
            ahead_since,
            kind,
        });
        self.next_ticket += 1;
    }

    /// Takes out the publish that the broker has answered, and updates the estimate of the speed.
    pub fn ack(&mut self, ticket: u64, now: Uptime) -> Option<InFlight> {
        let sent =
            self.in_flight.remove(self.in_flight.iter().position(|sent| sent.ticket == ticket)?)?;
        let took = now - sent.sent_at;
        self.round_trip = self.round_trip.min(took);
        let on_the_wire =
            (now - sent.ahead_since).saturating_sub(self.round_trip).max(Duration::from_millis(1));
        let per_second = (sent.bytes_ahead as f64 / on_the_wire.as_secs_f64()) as usize;
        self.second_bytes = if took > self.round_trip + Duration::from_secs(1) {
            per_second.max(LEAST_SECOND_BYTES)
        } else {
            // A few bytes that went quickly say little about many.
            self.second_bytes.max(per_second.min(4 * sent.bytes_ahead))
        };
        Some(sent)
    }

    /// Takes out the message that is on trial.
    pub fn take_trial(&mut self) -> Option<Publish> {
        match self.in_flight.pop_front_if(|sent| matches!(sent.kind, PublishKind::Trial(_)))?.kind {
            PublishKind::Trial(publish) => Some(publish),
            _ => None,
        }
    }

    /// Newest first.
    pub fn into_kinds(self) -> impl Iterator<Item = PublishKind> {
        self.in_flight.into_iter().rev().map(|sent| sent.kind)
    }

    fn bytes(&self) -> usize {
        self.in_flight.iter().map(|sent| sent.bytes).sum()
    }
}
