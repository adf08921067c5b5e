//! The values of one message, on their way to the outbox.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Bridge;
use super::counter::{Resets, Verdict};
use super::entity::{self, Identity, UNKNOWN};
use crate::config::{HomeAssistant, Writable};
use crate::field::{Cadence, Origin};
use crate::model::behaviour::Behaviour;
use crate::model::{Point, Raw, Uptime, Value, Values, parse_decimal};

/// The discovery topic and the state topic of a point.
type PointTopics = (String, String);

/// The latest values of one message of one device, which are shown at most once in an interval.
pub struct MessageState {
    pub points: Arc<[Point]>,
    topics: Vec<PointTopics>,
    behaviours: Vec<Behaviour>,
    /// The latest of each point that has not been shown. Empty if there is none.
    unshown: Values,
    /// The last time that it had lifetime counters, one of them was above zero.
    has_lifetime_count: bool,
    /// When the values may next be shown.
    pub not_before: Uptime,
    pub cadence: Cadence,
}

impl MessageState {
    pub fn new(points: Arc<[Point]>, topics: Vec<PointTopics>, cadence: Cadence) -> Self {
        Self {
            behaviours: points.iter().map(Behaviour::of).collect(),
            points,
            topics,
            unshown: Values::default(),
            has_lifetime_count: false,
            not_before: Uptime::ZERO,
            cadence,
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.unshown.as_bytes().is_empty()
    }

    /// A point that `values` leave out keeps the value that is waiting.
    pub fn update(&mut self, values: &Values, now: Uptime) {
        self.cadence.observe(now);
        let earlier = self.unshown.iter().chain(std::iter::repeat(Raw::Absent));
        self.unshown = values
            .iter()
            .zip(earlier)
            .map(|(new, old)| if new == Raw::Absent { old } else { new })
            .collect();
        if let Some(highest) = self.highest_lifetime_count() {
            self.has_lifetime_count = highest > 0.0;
        }
    }

    /// The highest lifetime counter among the values that are waiting.
    fn highest_lifetime_count(&self) -> Option<f64> {
        let mut highest: Option<f64> = None;
        for (index, (point, raw)) in self.points.iter().zip(self.unshown.iter()).enumerate() {
            if self.behaviours[index] == Behaviour::LifetimeTotal
                && let Some(Value::Number(number)) = point.value(raw)
            {
                highest = Some(number.to_f64().max(highest.unwrap_or_default()));
            }
        }
        highest
    }

    /// The state topics of the points that `other` lacks. There are none before the first value.
    pub fn state_topics_not_in(&self, other: &Self) -> Vec<&str> {
        if !self.cadence.has_been_seen() {
            return Vec::new();
        }
        let kept: BTreeSet<&str> = other.state_topics().collect();
        self.state_topics().filter(|topic| !kept.contains(topic)).collect()
    }

    fn state_topics(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().map(|(_, state_topic)| state_topic.as_str())
    }
}

impl Bridge {
    /// Puts the values that are waiting into the outbox.
    pub(super) fn show(&mut self, origin: Origin, now: Uptime) {
        let is_device_running = self.has_lifetime_count(origin.device);
        let Some(state) = self.messages.get_mut(&origin) else { return };
        let HomeAssistant { interval, reset_after, commands, .. } = self.settings;
        let device = &self.devices[origin.device];
        let message = device.profile.messages[origin.message].id;
        let end = state.cadence.timeout().map(|timeout| now + interval + timeout);
        for (index, (point, raw)) in state.points.iter().zip(state.unshown.iter()).enumerate() {
            let Some(value) = point.value(raw) else { continue };
            let (topic, state_topic) = &state.topics[index];
            let behaviour = state.behaviours[index];
            self.expiry.set(state_topic, end);
            let are_periodic = behaviour == Behaviour::PeriodicTotal;
            if let Value::Number(number) = value
                && (are_periodic || behaviour == Behaviour::LifetimeTotal)
            {
                let resets = Resets { after: reset_after, are_periodic, is_device_running };
                match self.registry.check(topic, number.to_f64(), resets, now) {
                    Verdict::Show => {}
                    Verdict::Withhold => continue,
                    Verdict::Unknown => {
                        self.outbox.put(state_topic, UNKNOWN);
                        continue;
                    }
                }
            }
            self.outbox.put(state_topic, &entity::reading_state(point, raw, value));
            let is_read_here =
                |it: &&Writable| commands && it.setting.is_read_as(message, &point.name);
            if let Some(writable) = device.writable.iter().find(is_read_here) {
                let held = match value {
                    Value::Boolean(flag) => Some(u8::from(flag).into()),
                    value => parse_decimal(&value.to_string()),
                };
                let topic = self.names.state(&Identity::of_setting(writable));
                self.outbox.put(&topic, &entity::setting_state(writable, held));
                self.expiry.set(&topic, end);
            }
        }
        state.unshown.clear();
        state.not_before = now + interval;
    }

    fn has_lifetime_count(&self, device: usize) -> bool {
        let from_device = self.messages.range(Origin { device, message: 0, part: 0 }..);
        from_device
            .take_while(|(origin, _)| origin.device == device)
            .any(|(_, state)| state.has_lifetime_count)
    }
}
