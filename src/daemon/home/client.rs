//! The connection to Home Assistant's broker, where that is not the local endpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use super::BURST;
use crate::config::Broker;
use crate::home_assistant::{Bridge, HomeAssistantStatus, OFFLINE, RefusedPublish};
use crate::model::Uptime;
use crate::mqtt::{Action, Cause, Driver, Event, Options, Will};
use crate::observe::Throttle;

/// Only set-points and Home Assistant's status come in, and each is a few bytes.
const MAX_INCOMING_BYTES: usize = 64 << 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The broker still has the old state of a topic that it refused, so the topic is tried again.
const REFUSED_RETRY: Duration = Duration::from_mins(1);

/// Publishes the bridge's messages at Home Assistant's broker, and notes what that refuses.
pub struct BrokerClient {
    pub driver: Driver,
    /// The topics of the unanswered publishes, by ticket. There are at most [`BURST`].
    in_flight: BTreeMap<u64, String>,
    next_ticket: u64,
    /// The broker's reason, by each topic whose last publish it refused. The entities bound it.
    refused: BTreeMap<String, String>,
    retry_refused_at: Option<Uptime>,
    refusal_log_limit: Throttle,
}

impl BrokerClient {
    pub fn new(broker: &Broker, bridge: &Bridge) -> Self {
        let options = Options {
            broker: broker.clone(),
            persistent: false,
            will: None,
            max_incoming_bytes: MAX_INCOMING_BYTES,
            manual_acks: false,
        };
        let mut client = Self {
            driver: Driver::new("home assistant", options, LONGEST_PAUSE),
            in_flight: BTreeMap::new(),
            next_ticket: 0,
            refused: BTreeMap::new(),
            retry_refused_at: None,
            refusal_log_limit: Throttle::default(),
        };
        client.configure(bridge);
        client
    }

    /// Takes the filters and the will from the bridge, whose topics a reload may change.
    pub fn configure(&mut self, bridge: &Bridge) {
        self.driver.supervisor.subscriptions.want(bridge.filters().into());
        self.driver.options.will =
            Some(Will { topic: bridge.will_topic(), payload: OFFLINE.into(), retain: true });
    }

    /// Connects, subscribes, and tries refused topics again, as far as each is due.
    pub fn handle_timeout(&mut self, bridge: &mut Bridge, now: Uptime) {
        self.driver.transmit(now);
        if self.retry_refused_at.take_if(|at| *at <= now).is_some() {
            self.refused.retain(|topic, _| bridge.publish_again(topic));
        }
    }

    /// Completes when there is an event, or when [`Self::handle_timeout`] is due.
    pub fn wait(&self) -> impl Future<Output = ()> + use<> {
        self.driver.wait(self.retry_refused_at)
    }

    /// Publishes the bridge's next message. False if there is none, or no room for it.
    pub fn send_one(&mut self, bridge: &mut Bridge) -> bool {
        if !self.driver.supervisor.is_connected() || self.in_flight.len() >= BURST {
            return false;
        }
        let Some((topic, payload)) = bridge.poll_publish() else { return false };
        self.in_flight.insert(self.next_ticket, topic.clone());
        self.next_ticket += 1;
        self.driver.perform(Action::Publish { topic, payload, retain: true });
        true
    }

    pub fn handle_event(&mut self, mut event: Event, bridge: &mut Bridge, now: Uptime) {
        match &mut event {
            Event::Connected(_) => bridge.handle_connected(),
            Event::Acknowledged { ticket } => {
                if let Some(topic) = self.in_flight.remove(ticket) {
                    self.refused.remove(&topic);
                }
            }
            Event::Refused { ticket, reason } => self.handle_refused(*ticket, reason.clone(), now),
            Event::Closed { why, cause } => {
                // Some brokers refuse a publish by hanging up.
                if let Some(topic) = self.in_flight.values().next()
                    && *cause == Cause::HungUp
                    && !self.driver.supervisor.blames_subscription(*cause)
                {
                    *why = format!("{why} without answering our publish on {topic}");
                }
                self.in_flight.clear();
                self.next_ticket = 0;
            }
            _ => {}
        }
        self.driver.supervisor.handle_event(&event, now);
    }

    pub fn add_status(&self, status: &mut HomeAssistantStatus) {
        let supervisor = &self.driver.supervisor;
        status.connected = supervisor.is_connected();
        status.error = supervisor.last_error();
        status.outage = supervisor.outage();
        status.refused_subscriptions = supervisor.refused_filters();
        status.refused_publishes =
            self.refused.first_key_value().map(|(topic, reason)| RefusedPublish {
                topics: self.refused.len(),
                first: topic.clone(),
                reason: reason.clone(),
            });
    }

    fn handle_refused(&mut self, ticket: u64, reason: String, now: Uptime) {
        let Some(topic) = self.in_flight.remove(&ticket) else { return };
        if self.refusal_log_limit.allows(now) {
            log::warn!("home assistant: the broker refused our publish on {topic} ({reason})");
        }
        self.refused.insert(topic, reason);
        self.retry_refused_at.get_or_insert(now + REFUSED_RETRY);
    }
}
