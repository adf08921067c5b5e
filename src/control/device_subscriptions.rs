//! Device subscriptions: each payload of a topic goes to a device as a frame.
//!
//! A subscription keeps its own queue and gives its bus one payload at a time. That lets it drop
//! the oldest ones, so the device always ends on the newest.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::context::Context;
use crate::config::Config;
use crate::field::requests::{BusResponse, Task};
use crate::model::{Uptime, earliest};
use crate::observe::{QueueStatus, Throttle};

/// A payload that has waited this long is dropped, unless it is the newest.
const MAX_AGE: Duration = Duration::from_secs(30);
/// A payload that its bus has not sent within this time is requested again.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);
/// The most payloads that wait. Each subscription has its own bound, so that one whose bus is away
/// costs the others nothing.
const MAX_WAITING: usize = 64;

/// The counters of one subscription. `ampgate status --json` prints them, so the names never
/// change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriptionStatus {
    pub device: String,
    pub topic: String,
    pub id: u32,
    pub sent: u64,
    /// Payloads that were too long for a frame.
    pub refused: u64,
    /// Payloads that newer ones replaced while the bus was slow or away.
    pub dropped: u64,
}

/// One topic that one device subscribes to.
struct Subscription {
    status: SubscriptionStatus,
    bus: String,
    max_bytes: usize,
    /// The payloads with the times at which they came, oldest first.
    waiting: VecDeque<(Vec<u8>, Uptime)>,
    /// The ticket of the request for the first payload, and the time by which it must be sent.
    in_flight: Option<(u64, Uptime)>,
}

impl Subscription {
    fn push(&mut self, payload: &[u8], now: Uptime) {
        if self.waiting.len() == MAX_WAITING {
            // One that the bus already has cannot be called back.
            self.waiting.remove(usize::from(self.in_flight.is_some()));
            self.status.dropped += 1;
        }
        self.waiting.push_back((payload.to_vec(), now));
    }

    fn poll(&mut self, cx: &mut Context) {
        let now = cx.now;
        if self.in_flight.is_some_and(|(_, send_by)| send_by > now) {
            return;
        }
        while self.waiting.len() > 1 && self.waiting[0].1 + MAX_AGE <= now {
            self.waiting.pop_front();
            self.status.dropped += 1;
        }
        self.in_flight = self.waiting.front().map(|(payload, _)| {
            let task = Task::Frame {
                device: self.status.device.clone(),
                id: self.status.id,
                payload: payload.clone(),
                expected: None,
            };
            let send_by = now + SEND_TIMEOUT;
            (cx.request(&self.bus, task, send_by, false), send_by)
        });
    }
}

/// All the subscriptions of all devices.
#[derive(Default)]
pub struct DeviceSubscriptions {
    subscriptions: Vec<Subscription>,
    log_limit: Throttle,
}

impl DeviceSubscriptions {
    /// Applies a new configuration. A subscription that stays keeps its queue and its counters.
    pub fn configure(&mut self, config: &Config) {
        let mut before = std::mem::take(&mut self.subscriptions);
        for (bus, device) in config.devices_on_buses() {
            for wanted in &device.subscriptions {
                let (name, topic, id) = (device.name.clone(), wanted.topic.clone(), wanted.id);
                let (bus, max_bytes) = (bus.name.clone(), wanted.max_bytes);
                let is_it = |it: &mut Subscription| {
                    (&it.status.device, &it.status.topic, it.status.id) == (&name, &topic, id)
                        && it.max_bytes <= max_bytes
                };
                let known = before.extract_if(.., is_it).next();
                self.subscriptions.push(if let Some(known) = known {
                    Subscription { bus, max_bytes, ..known }
                } else {
                    let status = SubscriptionStatus {
                        device: name,
                        topic,
                        id,
                        sent: 0,
                        refused: 0,
                        dropped: 0,
                    };
                    Subscription {
                        status,
                        bus,
                        max_bytes,
                        waiting: VecDeque::new(),
                        in_flight: None,
                    }
                });
            }
        }
    }

    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.subscriptions.iter().map(|subscription| subscription.status.topic.as_str())
    }

    pub fn forward(&mut self, topic: &str, payload: &[u8], now: Uptime) {
        for subscription in self.subscriptions.iter_mut().filter(|it| it.status.topic == topic) {
            if payload.len() <= subscription.max_bytes {
                subscription.push(payload, now);
                continue;
            }
            subscription.status.refused += 1;
            if self.log_limit.allows(now) {
                let (device, bytes, most) =
                    (&subscription.status.device, payload.len(), subscription.max_bytes);
                log::warn!("{device}: {bytes} bytes on {topic} do not fit a frame of {most}");
            }
        }
    }

    pub fn poll(&mut self, cx: &mut Context) {
        self.subscriptions.iter_mut().for_each(|subscription| subscription.poll(cx));
    }

    pub fn deadline(&self) -> Option<Uptime> {
        earliest(
            self.subscriptions
                .iter()
                .map(|subscription| subscription.in_flight.map(|(_, send_by)| send_by)),
        )
    }

    /// Takes a sent payload off its queue. One that was not sent is requested again only when its
    /// time is up, which paces the retries.
    pub fn handle_response(&mut self, ticket: u64, response: &BusResponse) {
        for subscription in &mut self.subscriptions {
            if *response == BusResponse::Done
                && subscription.in_flight.is_some_and(|(own, _)| own == ticket)
            {
                subscription.in_flight = None;
                subscription.waiting.pop_front();
                subscription.status.sent += 1;
            }
        }
    }

    pub fn status(&self) -> Vec<SubscriptionStatus> {
        self.subscriptions.iter().map(|subscription| subscription.status.clone()).collect()
    }

    pub fn queue(&self, now: Uptime) -> QueueStatus {
        let mut queue = QueueStatus::new("device_subscriptions", 0, 0);
        for Subscription { status, waiting, .. } in &self.subscriptions {
            queue.dropped += status.dropped;
            queue.add(waiting.len(), waiting.front().map(|&(_, came)| now - came));
        }
        queue
    }
}
