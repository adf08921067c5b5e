//! What is waiting for the uplink, and in which order it may go.

mod parcel;
mod queue;

use std::time::Duration;

pub use parcel::{Parcel, Span};
use queue::Queue;

use crate::model::{Anchor, Batch, Uptime};
use crate::observe::Throttle;
use crate::wire::Encoder;

/// In order of priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Realtime,
    Fresh,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Realtime, Self::Fresh];
}

pub struct Outbox {
    /// By class.
    queues: [Queue; 2],
    /// With `uplink.interval`: its length, and when it next ends.
    interval: Option<(Duration, Uptime)>,
    /// An interval has ended, and the fresh queue has not been empty since.
    releasing: bool,
    pub anchor: Anchor,
    encoder: Encoder,
    dropped: (u64, Throttle),
}

impl Outbox {
    pub fn new(interval: Option<Duration>, anchor: Anchor, now: Uptime) -> Self {
        Self {
            queues: Default::default(),
            interval: interval.map(|length| (length, now + length)),
            releasing: false,
            anchor,
            encoder: Encoder::default(),
            dropped: Default::default(),
        }
    }

    pub fn push(&mut self, class: Class, batch: Batch, now: Uptime) {
        let waits = class == Class::Fresh && self.interval.is_some();
        let queue = &mut self.queues[class as usize];
        queue.push(batch, waits, now);
        self.releasing |= waits && queue.is_half_full();
        while let Some(oldest) = queue.pop_if_overfull() {
            self.dropped.0 += oldest.count();
            if self.dropped.1.allows(now) {
                log::warn!(
                    "the queue for the uplink is full; {} messages dropped so far",
                    self.dropped.0
                );
            }
        }
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.interval.map(|(_, end)| end)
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

    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(Queue::is_empty)
    }

    /// The next parcel of `class`. It is larger than `max_bytes` only if it is a single message.
    pub fn take(&mut self, class: Class, max_bytes: usize) -> Option<Parcel> {
        let mixed = class == Class::Fresh && self.interval.is_some();
        if mixed && !self.releasing {
            return None;
        }
        let queue = &mut self.queues[class as usize];
        let (since, batches) = queue.take(mixed)?;
        let (parcel, rest) =
            Parcel::pack(class, batches, mixed, self.anchor, max_bytes, &mut self.encoder);
        queue.put_back(rest, since);
        self.releasing &= !(mixed && queue.is_empty());
        Some(parcel)
    }

    /// `parcel` was not acknowledged. Give the newest back first.
    pub fn give_back(&mut self, parcel: Parcel, now: Uptime) {
        self.releasing |= parcel.class == Class::Fresh;
        self.queues[parcel.class as usize].put_back(parcel.batches, now);
    }
}
