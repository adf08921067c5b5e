//! Shows the devices to Home Assistant by its MQTT discovery, and takes its set-points.
//!
//! | File | Job |
//! |---|---|
//! | `discovery` | which entities are announced, and which are removed |
//! | `entity`, `classes` | a point's topics and payloads |
//! | `outbox` | what the broker is yet to get |
//! | `counter` | which values of a counter are shown |
//! | `expiry` | when a state is no longer current |
//! | `message` | one message's values, on their way to the outbox |
//! | `registry` | the entities and counters that are stored |

mod classes;
mod counter;
mod discovery;
mod entity;
mod expiry;
mod message;
mod outbox;
mod registry;
mod status;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;

use self::entity::{Identity, TopicNames, UNKNOWN};
use self::expiry::Expiry;
use self::message::MessageState;
use self::outbox::RetainedOutbox;
use self::registry::Registry;
pub use self::status::{HomeAssistantStatus, RefusedPublish};
use crate::config::{Bus, Config, Device, HomeAssistant, Writable};
use crate::field::{Origin, Sample};
use crate::model::{
    Action, Command, CommandResult, PointValue, Raw, RunId, Uptime, earliest, parse_decimal,
};
use crate::observe::QueueStatus;
use crate::storage::journal::{Journal, Loaded};
use crate::wire::command::{INEXACT, Malformed};

/// Home Assistant's default for `payload_not_available`.
pub const OFFLINE: &str = "offline";
/// Its default for `payload_available`, and for its own birth message.
const ONLINE: &str = "online";
/// A click that has not reached its device by then is no longer wanted.
const COMMAND_TTL: Duration = Duration::from_secs(30);

/// Turns samples into the retained messages that Home Assistant reads, and its publishes into
/// commands. It does no I/O.
///
/// 1. Load [`Self::journal`] and call [`Self::handle_loaded`]. No counter is shown before that.
/// 2. Subscribe to [`Self::filters`], and call [`Self::handle_connected`] for each connection.
/// 3. Pass in samples with [`Self::handle_message`], command results with [`Self::handle_result`],
///    and the broker's publishes with [`Self::handle_publish`].
/// 4. After each of these and at [`Self::deadline`], call [`Self::handle_timeout`], publish what
///    [`Self::poll_publish`] gives, and write the journal.
pub struct Bridge {
    run: RunId,
    settings: HomeAssistant,
    names: TopicNames,
    buses: Vec<Bus>,
    devices: Vec<Device>,
    /// Whether a message is shown without delay, by the indexes of its device and of itself.
    is_realtime: Vec<Vec<bool>>,
    messages: BTreeMap<Origin, MessageState>,
    outbox: RetainedOutbox,
    expiry: Expiry,
    /// The devices whose states from earlier runs have been given an end.
    earlier_states_expiring: BTreeSet<String>,
    registry: Registry,
    /// Home Assistant is listening, so it will hear of the removals that are in the outbox.
    is_listening: bool,
    /// How many commands there have been, for their ids.
    commands: u64,
    last_result_unix_ms: Option<i64>,
}

impl Bridge {
    pub fn new(config: &Config, settings: &HomeAssistant, run: RunId) -> Self {
        let mut bridge = Self {
            run,
            settings: settings.clone(),
            names: TopicNames::default(),
            buses: Vec::new(),
            devices: Vec::new(),
            is_realtime: Vec::new(),
            messages: BTreeMap::new(),
            outbox: RetainedOutbox::default(),
            expiry: Expiry::default(),
            earlier_states_expiring: BTreeSet::new(),
            registry: Registry::default(),
            is_listening: false,
            commands: 0,
            last_result_unix_ms: None,
        };
        bridge.configure(config, Uptime::ZERO);
        bridge
    }

    /// Announces the configured entities and removes the others. Without `[home_assistant]`, all
    /// are removed.
    pub fn configure(&mut self, config: &Config, now: Uptime) {
        self.show_due(|_| true, now);
        self.settings = config.home_assistant.as_ref().unwrap_or(&self.settings).clone();
        self.names =
            TopicNames::new(config.prefix(), &config.gateway.id, &self.settings.discovery_prefix);
        self.buses.clone_from(&config.buses);
        let field_devices = config.devices.iter().take_while(|device| !device.is_gateway());
        self.devices.clear();
        if config.home_assistant.is_some() {
            self.devices.extend(field_devices.cloned());
        }
        let of_device =
            |routes: &Vec<usize>| routes.iter().map(|&it| config.topics[it].realtime).collect();
        self.is_realtime = config.routes.iter().map(of_device).collect();
        self.messages.clear();
        self.earlier_states_expiring.clear();
        self.outbox
            .put(&self.names.gateway_online(), if self.devices.is_empty() { "" } else { ONLINE });
        for index in 0..self.devices.len() {
            self.announce_device(index);
        }
        self.remove_unwanted();
    }

    pub fn settings(&self) -> &HomeAssistant {
        &self.settings
    }

    /// Where the gateway says that it is [`OFFLINE`].
    pub fn will_topic(&self) -> String {
        self.names.gateway_online()
    }

    /// The same for another gateway of the site.
    pub fn will_topic_of(&self, gateway: &str) -> String {
        TopicNames::new(&self.names.prefix, gateway, "").gateway_online()
    }

    /// What [`Self::handle_publish`] is to get.
    pub fn filters(&self) -> [String; 2] {
        [self.names.birth(), self.names.set("+", "+")]
    }

    pub fn journal(&mut self) -> &mut Journal {
        &mut self.registry.journal
    }

    /// Takes the journal's contents, or `None` if the disk has failed. Counters are then checked
    /// from their next value on.
    pub fn handle_loaded(&mut self, loaded: Option<Loaded>) {
        self.registry.is_loaded = true;
        if let Some(loaded) = loaded {
            self.registry.load(loaded);
            self.earlier_states_expiring.clear();
            self.remove_unwanted();
        }
    }

    /// Queues everything again, because the broker may have lost its retained messages.
    pub fn handle_connected(&mut self) {
        self.is_listening = false;
        self.outbox.resend_all();
    }

    /// Queues a topic's latest payload again. False if the topic is no longer ours.
    pub fn publish_again(&mut self, topic: &str) -> bool {
        self.outbox.resend(topic)
    }

    /// Returns the command, if the message was one.
    pub fn handle_publish(
        &mut self,
        topic: &str,
        payload: &[u8],
        is_retained: bool,
    ) -> Option<Result<Command, Malformed>> {
        if topic == self.names.birth() {
            if payload == ONLINE.as_bytes() {
                self.is_listening = !is_retained;
                self.outbox.resend_all();
            }
            return None;
        }
        let is_it = |it: &&Writable| self.names.set(&it.device, &it.setting.point.name) == topic;
        let writable = self.writables().find(is_it)?;
        let Identity { device, point, .. } = Identity::of_setting(writable);
        let text = String::from_utf8_lossy(payload);
        let value = match text.trim() {
            option if writable.setting.is_mode() => Ok(PointValue::Label(option.to_owned())),
            "ON" => Ok(PointValue::Number(1.into())),
            "OFF" => Ok(PointValue::Number(0.into())),
            text => match text.parse::<serde_json::Number>() {
                Ok(number) => {
                    parse_decimal(&number.to_string()).map(PointValue::Number).ok_or(INEXACT)
                }
                Err(_) => Err("value must be a number, without quotes"),
            },
        };
        self.commands += 1;
        let id = format!("home-assistant-{}-{}", self.run, self.commands);
        Some(match value {
            Ok(value) => Ok(Command {
                id,
                device,
                action: Action::set(&point, value),
                ttl: Some(COMMAND_TTL),
                ..Command::default()
            }),
            Err(why) => Err(Malformed { id: Some(id), why: why.to_owned() }),
        })
    }

    /// Takes a device's values. True if there is now more to publish, or a new deadline.
    pub fn handle_message(&mut self, sample: Sample<'_>, now: Uptime) -> bool {
        let Sample { origin, points, values } = sample;
        let Some(device) = self.devices.get(origin.device) else { return false };
        let is_availability = origin.message == device.profile.availability_index();
        let is_gone = is_availability && values.iter().next() == Some(Raw::Integer(0));
        self.outbox
            .put(&self.names.device_online(&device.name), if is_gone { OFFLINE } else { ONLINE });
        if is_availability {
            return true;
        }
        if self.messages.get(&origin).is_none_or(|state| state.points != *points) {
            self.announce_message(origin, points);
        }
        self.expire_earlier_states(origin.device, now);
        let Some(state) = self.messages.get_mut(&origin) else { return false };
        let was_shown = !state.is_waiting();
        state.update(values, now);
        if state.not_before <= now || self.is_realtime[origin.device][origin.message] {
            self.show(origin, now);
        }
        was_shown || self.outbox.waiting() > 0
    }

    /// Shows the settings' new values. For a point that is not polled, that is its only state.
    pub fn handle_result(&mut self, result: &CommandResult, now: Uptime) {
        // A label without a number, such as "as before", makes the state unknown.
        let label = (!result.label.is_empty()).then(|| PointValue::Label(result.label.clone()));
        let only = result.value.map(PointValue::Number).or(label);
        let several = result.values.iter().map(|it| (&it.point, &it.value));
        for (point, value) in only.iter().map(|value| (&result.point, value)).chain(several) {
            // A reading from before the write must not be shown after it.
            self.show_due(|state| state.points.iter().any(|it| it.name == *point), now);
            // A repeated id brings an old result again.
            let is_old = result.unix_ms.is_some() && result.unix_ms < self.last_result_unix_ms;
            let writable = self.writables().find(|it| it.is(&result.device, point));
            if let Some(writable) = writable
                && !is_old
            {
                let topic = self.names.state(&Identity::of_setting(writable));
                let value = writable.setting.number_of(value).ok();
                self.outbox.put(&topic, &entity::setting_state(writable, value));
                self.last_result_unix_ms = result.unix_ms;
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Uptime) {
        self.show_due(|state| state.not_before <= now, now);
        for topic in self.expiry.take_due(now) {
            self.outbox.put(&topic, UNKNOWN);
        }
        self.outbox.timestamp_new(now);
        if self.registry.deadline().is_some_and(|deadline| deadline <= now) {
            self.registry.save();
        }
    }

    /// The next message, which is to be retained.
    pub fn poll_publish(&mut self) -> Option<(String, Bytes)> {
        let next = self.outbox.next();
        if next.is_none() && self.registry.is_loaded && std::mem::take(&mut self.is_listening) {
            for (topic, _) in self.unwanted() {
                self.registry.forget(topic);
            }
            self.outbox.forget_removed();
        }
        next
    }

    /// How many messages the broker is yet to get.
    pub fn waiting(&self) -> usize {
        self.outbox.waiting()
    }

    /// The outbox as a queue of the status. It drops nothing: a newer state replaces one that
    /// waits.
    pub fn queue(&self, now: Uptime) -> QueueStatus {
        QueueStatus::new("home_assistant", self.waiting() as u64, 0)
            .aged(self.outbox.waiting_since().map(|since| now - since))
    }

    pub fn deadline(&self) -> Option<Uptime> {
        let waiting = self.messages.values().filter(|state| state.is_waiting());
        let next_state = waiting.map(|state| state.not_before).min();
        earliest([next_state, self.expiry.deadline(), self.registry.deadline()])
    }

    pub fn stop(&mut self) {
        self.registry.save();
        self.registry.journal.request_sync();
    }

    fn writables(&self) -> impl Iterator<Item = &Writable> {
        let devices = if self.settings.commands { &self.devices[..] } else { &[] };
        devices.iter().flat_map(|device| &device.writable)
    }

    fn show_due(&mut self, is_due: impl Fn(&MessageState) -> bool, now: Uptime) {
        let due = self.messages.iter().filter(|(_, it)| it.is_waiting() && is_due(it));
        for origin in due.map(|(origin, _)| *origin).collect::<Vec<_>>() {
            self.show(origin, now);
        }
    }
}
