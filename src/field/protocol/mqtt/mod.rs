//! `protocol = "mqtt"`: sensors that publish JSON, or a bare value, to the local endpoint.

#[cfg(test)]
mod tests;
pub(super) mod values;

use std::hash::{BuildHasher, RandomState};
use std::num::{NonZeroU16, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;

use crate::config::Device;
use crate::field::derived::Derivation;
use crate::field::presence::Presence;
use crate::field::{Fault, Origin, Sample, Sink, payload};
use crate::model::filter::matches;
use crate::model::{Point, Raw, Uptime, Values};
use crate::profile::MessageSpec;

/// A client sends again only when it has reconnected, which may take a keep-alive or two.
const RETRANSMISSION_WINDOW: Duration = Duration::from_mins(5);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// A PUBLISH packet that a client has sent to the local endpoint.
pub struct Publish<'a> {
    pub client: &'a str,
    pub topic: &'a str,
    pub payload: &'a [u8],
    /// With QoS 1 or 2.
    pub packet_id: Option<NonZeroU16>,
    pub dup: bool,
}

struct Sensor {
    index: usize,
    device: Device,
    /// For each of its messages.
    points: Vec<Arc<[Point]>>,
}

/// Turns the publishes of all `mqtt` devices into messages. It is no
/// [`BusProtocol`](crate::field::BusProtocol), because the local endpoint hands it whole packets.
pub struct Sensors {
    all: Vec<Sensor>,
    presence: Presence,
    derivation: Derivation,
    /// The latest publishes, by a hash of all that a retransmission keeps.
    recent: LruCache<u64, Uptime>,
    hasher: RandomState,
}

fn comes_on(spec: &MessageSpec, topic: &str) -> bool {
    spec.suffix.as_ref().is_none_or(|suffix| {
        topic.strip_suffix(suffix).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
    })
}

impl Sensors {
    /// `devices` carry their indexes.
    pub fn new(devices: &[(usize, Device)], now: Uptime) -> Self {
        let points = |spec: &MessageSpec| payload::points(spec, "", &mut std::iter::empty()).into();
        let sensor = |(index, device): &(usize, Device)| Sensor {
            index: *index,
            points: device.profile.spoken().iter().map(points).collect(),
            device: device.clone(),
        };
        Self {
            all: devices.iter().map(sensor).collect(),
            // Many sensors speak only when something changes, so silence means nothing by default.
            presence: Presence::with_timeouts(
                devices,
                &|device| device.offline_after.filter(|it| !it.is_zero()),
                now,
            ),
            derivation: Derivation::new(devices),
            recent: LruCache::new(REMEMBERED),
            hasher: RandomState::new(),
        }
    }

    /// Every message of a matching device that finds one of its points in the payload is heard.
    pub fn handle_publish(&mut self, publish: &Publish<'_>, now: Uptime, sink: &mut dyn Sink) {
        if self.is_retransmission(publish, now) {
            return sink.fault(Fault::Retransmission, now);
        }
        // An empty one only removes a retained message.
        let Some(document) = values::parse(publish.payload) else { return };
        let is_its = |it: &&Sensor| {
            it.device.source.as_ref().is_some_and(|source| matches(source, publish.topic))
        };
        let (mut is_expected, mut is_read) = (false, false);
        for Sensor { index, device, points } in self.all.iter().filter(is_its) {
            for (message, spec) in device.profile.spoken().iter().enumerate().filter(|(_, spec)| {
                comes_on(spec, publish.topic) && values::selects(spec, &document)
            }) {
                let values: Values =
                    spec.decoded().map(|point| values::read(point, &document)).collect();
                is_expected = true;
                if values.iter().any(|raw| raw != Raw::Absent) {
                    is_read = true;
                    self.presence.heard(*index, now, sink);
                    let origin = Origin { device: *index, message, part: 0 };
                    let sample = Sample { origin, points: &points[message], values: &values };
                    self.derivation.message(sample, now, sink);
                }
            }
        }
        if is_expected && !is_read {
            sink.fault(Fault::Unreadable, now);
        }
    }

    /// Only what its sender marks as one: a sensor may well say the same twice, under the same id.
    fn is_retransmission(&mut self, publish: &Publish<'_>, now: Uptime) -> bool {
        let &Publish { client, topic, payload, packet_id: Some(packet_id), dup } = publish else {
            return false;
        };
        let earlier =
            self.recent.put(self.hasher.hash_one((client, packet_id, topic, payload)), now);
        dup && earlier.is_some_and(|sample| now - sample < RETRANSMISSION_WINDOW)
    }

    /// Reports the sensors that have fallen silent, and returns when to call again.
    pub fn poll(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Uptime> {
        self.presence.poll(now, sink)
    }
}
