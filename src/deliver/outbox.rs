//! What the uplink may send next, and what becomes of it.
//!
//! The queues here are only a cache of the spool. A batch that waits too long, or finds no room,
//! is dropped from memory and noted as owed; it comes back as part of the backlog.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::backlog::Backlog;
use super::ledger::Ledger;
use super::queue::Queue;
use super::{Class, Parcel, Sizes, Span};
use crate::model::{Batch, LossCause, Report, Uptime, earliest};
use crate::wire::Encoder;

/// A batch that has waited this much longer than it should goes more cheaply with the backlog.
const STALE: Duration = Duration::from_secs(10);
const MAX_REPORTS_AT_ONCE: usize = 256;
/// Beyond this, a message that is too large is reported lost without being saved.
const MAX_TO_SET_ASIDE: usize = 8;

pub struct Outbox {
    pub(super) ledger: Ledger,
    /// The real-time and the fresh batches.
    queues: [Queue; 2],
    pub(super) backlog: Backlog,
    pub(super) to_set_aside: VecDeque<Parcel>,
    /// With `uplink.interval`: its length, and when it next ends.
    interval: Option<(Duration, Uptime)>,
    /// An interval has ended, and the fresh queue has not been empty since.
    releasing: bool,
    is_stopping: bool,
    /// If not, batches stay in memory for as long as they can.
    pub(super) spool_works: bool,
    encoder: Encoder,
}

impl Outbox {
    pub(super) fn new(ledger: Ledger, interval: Option<Duration>, now: Uptime) -> Self {
        Self {
            ledger,
            queues: Default::default(),
            backlog: Backlog::default(),
            to_set_aside: VecDeque::new(),
            interval: interval.map(|length| (length, now + length)),
            releasing: false,
            is_stopping: false,
            spool_works: false,
            encoder: Encoder::default(),
        }
    }

    pub fn push(&mut self, topic: usize, batch: Batch, now: Uptime) {
        let class = Class::of(self.ledger.current.topics[topic].log);
        let waits = self.is_mixed(class);
        let queue = &mut self.queues[class as usize];
        queue.push(batch, waits, now);
        self.releasing |= waits && queue.is_half_full();
        while let Some(oldest) = queue.pop_if_overfull() {
            self.ledger.owe(&Span::of(&oldest));
        }
    }

    /// True once for each interval that ends. Flush the lists then, and call [`Self::release`].
    pub fn interval_ended(&mut self, now: Uptime) -> bool {
        let Some((length, end)) = self.interval.as_mut().filter(|(_, end)| *end <= now) else {
            return false;
        };
        *end = if *end + *length > now { *end + *length } else { now + *length };
        true
    }

    /// Lets the fresh batches go without waiting for the interval.
    pub fn release(&mut self) {
        self.releasing = !self.queues[Class::Fresh as usize].is_empty();
    }

    /// Nothing is waiting in memory.
    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(Queue::is_empty)
    }

    /// The next parcel of `class`. It is larger than `sizes` allow only if it is a single message.
    pub fn take(&mut self, class: Class, sizes: Sizes) -> Option<Parcel> {
        let mixed = self.is_mixed(class);
        match class {
            Class::Backlog if self.is_stopping => return None,
            Class::Backlog => return self.backlog.take(sizes, &mut self.ledger),
            _ if mixed && !self.releasing => return None,
            _ => {}
        }
        let queue = &mut self.queues[class as usize];
        let (since, batches) = loop {
            let (since, mut batches) = queue.take(mixed)?;
            for held in batches
                .extract_if(.., |batch| self.spool_works && self.backlog.is_held(&batch.topic))
            {
                self.ledger.owe(&Span::of(&held));
            }
            if !batches.is_empty() {
                break (since, batches);
            }
        };
        let (parcel, rest) = Parcel::pack(
            class,
            batches,
            mixed,
            self.ledger.current.anchor,
            sizes.max_bytes,
            &mut self.encoder,
        );
        queue.put_back(rest, since);
        self.releasing &= !(mixed && queue.is_empty());
        Some(parcel)
    }

    pub fn confirm(&mut self, parcel: &Parcel) {
        for span in &parcel.spans {
            self.ledger.confirm(span);
            self.backlog.release(&span.topic);
        }
    }

    /// The connection has ended, and these were not acknowledged. The newest comes first.
    pub fn disconnected(&mut self, parcels: impl IntoIterator<Item = Parcel>, now: Uptime) {
        for parcel in parcels {
            match self.queues.get_mut(parcel.class as usize) {
                Some(queue) => queue.put_back(parcel.batches, now),
                None => parcel.spans.iter().for_each(|span| self.ledger.owe(span)),
            }
            self.releasing |= parcel.class == Class::Fresh;
        }
        self.backlog.pause(&mut self.ledger);
    }

    /// Leaves `topic` in the spool for a while, which is longer each time.
    pub fn hold(&mut self, topic: &Arc<str>, now: Uptime) {
        self.backlog.hold(topic, now);
    }

    /// The broker said no.
    pub fn refused(&mut self, parcel: &Parcel, now: Uptime) {
        for span in &parcel.spans {
            self.ledger.owe(span);
            self.hold(&span.topic, now);
        }
        if parcel.class == Class::Backlog {
            self.backlog.restart(&mut self.ledger);
        }
    }

    /// `parcel` is one message that can never pass.
    pub fn set_aside(&mut self, parcel: Parcel) {
        if self.to_set_aside.len() < MAX_TO_SET_ASIDE {
            self.to_set_aside.push_back(parcel);
        } else {
            parcel.spans.iter().for_each(|span| self.ledger.give_up(span, LossCause::TooLarge));
        }
    }

    pub fn has_reports(&self) -> bool {
        !self.ledger.reports.is_empty()
    }

    /// The oldest reports that fit `max_bytes`, at least one, and their payload.
    pub fn reports(&mut self, max_bytes: usize) -> (Vec<Report>, Bytes) {
        let mut reports: Vec<Report> =
            self.ledger.reports.iter().take(MAX_REPORTS_AT_ONCE).cloned().collect();
        loop {
            let payload = self.encoder.reports(&reports);
            if payload.len() <= max_bytes || reports.len() <= 1 {
                return (reports, payload);
            }
            reports.truncate(reports.len() / 2);
        }
    }

    pub fn confirm_reports(&mut self, reports: &[Report]) {
        self.ledger.confirm_reports(reports);
    }

    pub(super) fn stop(&mut self) {
        self.is_stopping = true;
        self.backlog.pause(&mut self.ledger);
    }

    pub(super) fn has_interval(&self) -> bool {
        self.interval.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        let stale = [Class::Realtime, Class::Fresh].map(|class| self.stale_at(class));
        earliest(
            stale.into_iter().chain([self.interval.map(|(_, end)| end), self.backlog.deadline()]),
        )
    }

    pub(super) fn handle_timeout(&mut self, now: Uptime) {
        self.backlog.handle_timeout(now);
        for class in [Class::Realtime, Class::Fresh] {
            while self.stale_at(class).is_some_and(|at| at <= now) {
                if let Some((_, batch)) = self.queues[class as usize].pop() {
                    self.ledger.owe(&Span::of(&batch));
                }
            }
        }
        self.releasing &= !self.queues[Class::Fresh as usize].is_empty();
    }

    fn stale_at(&self, class: Class) -> Option<Uptime> {
        let usual_wait = self
            .interval
            .filter(|_| class == Class::Fresh)
            .map_or(Duration::ZERO, |(length, _)| length);
        self.queues[class as usize]
            .oldest()
            .filter(|_| self.spool_works)
            .map(|since| since + usual_wait + STALE)
    }

    fn is_mixed(&self, class: Class) -> bool {
        class == Class::Fresh && self.interval.is_some()
    }
}
