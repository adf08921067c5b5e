//! Announces the configured entities, and removes those of earlier configurations.

use std::sync::Arc;
use std::time::Duration;

use super::entity::{self, Identity, UNKNOWN};
use super::message::MessageState;
use super::registry::Record;
use super::{Bridge, OFFLINE};
use crate::field::{Cadence, Origin, payload};
use crate::model::{Point, Uptime};
use crate::profile::Setting;

/// How long a state from an earlier run stands once its device answers, unless the device has an
/// `offline_after`.
const EARLIER_STATE_TIMEOUT: Duration = Duration::from_mins(1);

impl Bridge {
    pub(super) fn announce_device(&mut self, index: usize) {
        let device = self.devices[index].clone();
        let online = self.names.device_online(&device.name);
        // What the broker has retained of an earlier run is not known to hold.
        if !self.outbox.has(&online) {
            self.outbox.put(&online, OFFLINE);
        }
        let fixed = payload::fixed_points(&device.profile);
        for (message, points) in fixed.filter(|(it, _)| *it != device.profile.availability_index())
        {
            self.announce_message(Origin { device: index, message, part: 0 }, &points);
        }
        for writable in if self.settings.commands { &device.writable[..] } else { &[] } {
            let id = Identity::of_setting(writable);
            let payload = entity::announce_setting(&self.names, &device, writable);
            let (_, state_topic) = self.announce(id, &writable.setting.point, &payload);
            if !self.outbox.has(&state_topic) {
                // A start ends every hold, so a mode is normal until a result says otherwise.
                let value = writable.setting.is_mode().then_some(Setting::NORMAL);
                self.outbox.put(&state_topic, &entity::setting_state(writable, value));
            }
        }
    }

    pub(super) fn announce_message(&mut self, origin: Origin, points: &Arc<[Point]>) {
        let device = self.devices[origin.device].clone();
        let announce = |point: &Point| {
            let id = Identity::new(
                &device.name,
                &device.profile.messages[origin.message].name,
                &point.name,
            );
            let payload = entity::announce_reading(&self.names, &id, &device, point);
            self.announce(id, point, &payload)
        };
        let topics = points.iter().map(announce).collect();
        let cadence = match (self.messages.get(&origin), device.bus_in(&self.buses)) {
            (Some(before), _) => before.cadence,
            (None, Some(bus)) => {
                Cadence::new(&device, bus, &device.profile.messages[origin.message])
            }
            (None, None) => Cadence::default(),
        };
        let state = MessageState::new(points.clone(), topics, cadence);
        if let Some(before) = self.messages.get(&origin) {
            for topic in before.state_topics_not_in(&state) {
                self.outbox.put(topic, UNKNOWN);
            }
        }
        self.messages.insert(origin, state);
    }

    /// The broker has retained the states of earlier runs, and they count again now that their
    /// device is online. Those that the device does not renew soon must end.
    pub(super) fn expire_earlier_states(&mut self, index: usize, now: Uptime) {
        let device = &self.devices[index];
        if self.earlier_states_expiring.contains(&device.name) {
            return;
        }
        self.earlier_states_expiring.insert(device.name.clone());
        let offline_after = device.bus_in(&self.buses).and_then(|bus| device.offline_after(bus));
        let end = now + offline_after.unwrap_or(EARLIER_STATE_TIMEOUT);
        for (topic, Record { id, state_topic, .. }) in self.registry.records() {
            if id.device == device.name
                && !self.outbox.has(state_topic)
                && self.is_wanted(topic, id)
            {
                self.expiry.set(state_topic, Some(end));
            }
        }
    }

    /// Returns the discovery topic and the state topic.
    fn announce(&mut self, id: Identity, point: &Point, payload: &str) -> (String, String) {
        let (topic, state_topic) = (self.names.discovery(&id, point.kind), self.names.state(&id));
        self.outbox.put(&topic, payload);
        if let Some(earlier) = self.registry.register(topic.clone(), id, state_topic.clone()) {
            self.outbox.put(&earlier, "");
            self.expiry.set(&earlier, None);
        }
        (topic, state_topic)
    }

    /// Whether an entity is still configured. One of a module or a model that has sent nothing in
    /// this run counts as configured.
    fn is_wanted(&self, topic: &str, id: &Identity) -> bool {
        let kind = || {
            if id.is_setting() {
                return Some(
                    self.writables().find(|it| it.is(&id.device, &id.point))?.setting.point.kind,
                );
            }
            let device = self.devices.iter().find(|device| device.name == id.device)?;
            let message =
                device.profile.spoken().iter().find(|message| message.name == id.message)?;
            Some(message.spec_of(&id.point)?.point.kind)
        };
        kind().is_some_and(|kind| self.names.discovery(id, kind) == topic)
    }

    pub(super) fn unwanted(&self) -> Vec<(String, Record)> {
        let records =
            self.registry.records().filter(|(topic, record)| !self.is_wanted(topic, &record.id));
        records.map(|(topic, record)| (topic.clone(), record.clone())).collect()
    }

    /// Clears the topics of the entities that are no longer configured. They stay in the registry
    /// until Home Assistant has been online to see that.
    pub(super) fn remove_unwanted(&mut self) {
        for (topic, Record { id, state_topic, .. }) in self.unwanted() {
            self.outbox.put(&topic, "");
            let is_reused = self
                .registry
                .records()
                .any(|(topic, it)| it.state_topic == state_topic && self.is_wanted(topic, &it.id));
            if !is_reused {
                self.outbox.put(&state_topic, "");
                self.expiry.set(&state_topic, None);
            }
            if self.devices.iter().all(|device| device.name != id.device) {
                self.outbox.put(&self.names.device_online(&id.device), "");
            }
        }
    }
}
