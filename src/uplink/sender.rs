//! What goes next on an open connection.
//!
//! rumqttc's requests share one FIFO, so the order is chosen here, and little is handed over.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::catalogs::Catalogs;
use super::link::Link;
use super::pace::Pace;
use super::size_limit::{SizeLimit, Verdict};
use super::suspects::Suspects;
use super::window::Load;
use super::{Action, Welcome, status_payload};
use crate::config::Uplink;
use crate::deliver::{Class, Outbox, Parcel, Sizes};
use crate::model::{Catalog, RunId, Uptime};
use crate::observe::Throttle;
use crate::wire::{Topics, publish_packet_bytes};

/// How long a catalog or a report that the broker has refused stays away.
const REFUSAL_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_TOPIC_BYTES: usize = 64;

/// What outlives a connection.
pub struct Sender {
    pub topics: Topics,
    pub catalogs: Catalogs,
    run: RunId,
    pace: Pace,
    size_limit: SizeLimit,
    /// The most that a data packet adds to its payload.
    overhead_bytes: usize,
    suspects: Suspects,
    complaints: Throttle,
}

impl Sender {
    pub fn new(config: &Uplink, run: RunId, catalog: Arc<Catalog>) -> Self {
        let topics = Topics::new(&config.prefix, &catalog.gateway);
        let (longest_topic, payload_bytes) =
            ("x".repeat(LONGEST_TOPIC_BYTES), config.max_packet_bytes);
        Self {
            overhead_bytes: packet_bytes(&topics.data(Some(&longest_topic)), payload_bytes)
                - payload_bytes,
            topics,
            catalogs: Catalogs::new(catalog),
            run,
            pace: Pace::new(config.max_rate),
            size_limit: SizeLimit::new(config.max_packet_bytes),
            suspects: Suspects::default(),
            complaints: Throttle::default(),
        }
    }

    pub fn connected(&mut self, config: &Uplink, welcome: &Welcome) {
        self.catalogs.connected(welcome.session_present);
        self.size_limit
            .connected(config.max_packet_bytes.min(welcome.max_packet_bytes.unwrap_or(usize::MAX)));
    }

    pub fn link_failed(&mut self) {
        self.size_limit.link_failed();
    }

    /// Learns what it can from the broker's closing `link`. True if size is a likely cause.
    pub fn hung_up(&mut self, link: &Link, outbox: &mut Outbox, now: Uptime) -> bool {
        if self.blame_size(link, now) {
            return true;
        }
        if let Some(topic) = self.suspects.hung_up_on(&link.window) {
            let name = self.topics.data(Some(&topic));
            log::warn!(
                "uplink: the broker keeps hanging up on {name}; does it allow that topic? Its data is kept"
            );
            outbox.hold(&topic, now);
        }
        false
    }

    fn blame_size(&mut self, link: &Link, now: Uptime) -> bool {
        // The broker takes packets in order, so the one that it minded is among the unanswered.
        let Some(largest) = link.window.flights().max_by_key(|flight| flight.bytes) else {
            return false;
        };
        let bytes = largest.bytes;
        match &largest.load {
            Load::Trial(_) => self.size_limit.failed_trial(bytes, now),
            Load::Data(_) | Load::Reports(_) if self.size_limit.hung_up_on(bytes) => {
                log::info!(
                    "uplink: a packet of {bytes} bytes went unanswered; staying within {} for a while",
                    self.size_limit.bytes()
                );
            }
            Load::Catalog(_) if link.window.has_landed() && self.complaints.allows(now) => {
                log::warn!(
                    "uplink: the broker hung up with a catalog of {bytes} bytes on its way; does it allow that size and that topic?"
                );
                return false;
            }
            _ => return false,
        }
        true
    }

    pub fn acknowledged(&mut self, link: &mut Link, ticket: u64, outbox: &mut Outbox, now: Uptime) {
        let Some(flight) = link.window.land(ticket, now) else { return };
        self.size_limit.acknowledged(flight.bytes);
        match flight.load {
            Load::Status => {}
            Load::Probe(_) => link.probe_was_taken = true,
            Load::Catalog(hash) => self.catalogs.answered(hash, true),
            Load::Reports(reports) => outbox.confirm_reports(&reports),
            Load::Data(parcel) | Load::Trial(parcel) => {
                link.carried_data = true;
                self.suspects.clear(parcel.topic.as_deref());
                outbox.confirm(&parcel);
            }
        }
    }

    pub fn refused(
        &mut self,
        link: &mut Link,
        ticket: u64,
        reason: &str,
        outbox: &mut Outbox,
        now: Uptime,
    ) {
        let Some(flight) = link.window.land(ticket, now) else { return };
        let topic = match flight.load {
            Load::Probe(_) => return link.probe_was_taken = true,
            Load::Status => self.topics.status(),
            Load::Catalog(hash) => {
                self.catalogs.answered(hash, false);
                link.paused_until = now + REFUSAL_PAUSE;
                self.topics.catalog(hash)
            }
            Load::Reports(_) => {
                link.paused_until = now + REFUSAL_PAUSE;
                self.topics.data(None)
            }
            Load::Data(parcel) | Load::Trial(parcel) => {
                outbox.refused(&parcel, now);
                self.topics.data(parcel.topic.as_deref())
            }
        };
        if self.complaints.allows(now) {
            log::warn!(
                "uplink: the broker refused a publish to {topic} ({reason}); it is kept, and tried again"
            );
        }
    }

    pub fn next(&mut self, link: &mut Link, outbox: &mut Outbox, now: Uptime) -> Option<Action> {
        link.wake = None;
        if std::mem::take(&mut link.must_subscribe) {
            return Some(Action::Subscribe(self.topics.catalog_request()));
        }
        let on_trial = link.window.flights().any(|flight| {
            matches!(flight.load, Load::Probe(_) | Load::Trial(_))
                || self.suspects.goes_alone(flight.load.topic())
        });
        if on_trial || link.window.is_full() {
            return None;
        }
        if let Some(online) = link.status {
            link.waited(self.pace.wait(true, now), now).then(|| link.status = None)?;
            return Some(self.publish(
                link,
                self.topics.status(),
                status_payload(self.run, online),
                Load::Status,
                now,
            ));
        }
        // Little is spent on a broker that has not answered once, and what it does next can be
        // blamed on what it is sent.
        if !link.window.has_landed() {
            return None;
        }
        let ready = Class::ALL.map(|class| self.stage(class, link, outbox, now));
        (self.next_catalog(link, now))
            .or_else(|| self.next_reports(link, outbox, now))
            .or_else(|| self.next_parcel(ready, link, now))
    }

    fn max_payload_bytes(&self) -> usize {
        self.size_limit.bytes().saturating_sub(self.overhead_bytes)
    }

    /// Whether a parcel of `class` is staged, and the broker has its catalogs.
    fn stage(&mut self, class: Class, link: &mut Link, outbox: &mut Outbox, now: Uptime) -> bool {
        let sizes =
            Sizes { max_bytes: self.max_payload_bytes(), second_bytes: link.window.second_bytes() };
        while link.staged(class).is_none() {
            let Some(parcel) = outbox.take(class, sizes) else { return false };
            if self.verdict(&parcel, now) != Verdict::SetAside {
                link.stage(parcel);
                continue;
            }
            if self.complaints.allows(now) {
                let (bytes, topic) = (parcel.payload.len(), &parcel.spans[0].topic);
                log::warn!(
                    "uplink: a message of {bytes} bytes on the topic {topic} is too large for the broker, and is set aside"
                );
            }
            outbox.set_aside(parcel);
        }
        link.staged(class)
            .into_iter()
            .flat_map(|parcel| &parcel.catalogs)
            .all(|catalog| self.catalogs.ensure(catalog))
    }

    fn verdict(&self, parcel: &Parcel, now: Uptime) -> Verdict {
        if parcel.messages() > 1 {
            return Verdict::Send;
        }
        self.size_limit.verdict(
            packet_bytes(&self.topics.data(parcel.topic.as_deref()), parcel.payload.len()),
            now,
        )
    }

    fn next_catalog(&mut self, link: &mut Link, now: Uptime) -> Option<Action> {
        let wait = self.pace.wait(true, now).max(link.paused_until - now);
        let catalog = (self.catalogs.has_wanted() && link.waited(wait, now))
            .then(|| self.catalogs.take_wanted())??;
        let topic = self.topics.catalog(catalog.hash);
        let (bytes, limit) =
            (packet_bytes(&topic, catalog.payload.len()), self.size_limit.stated());
        if bytes > limit {
            self.catalogs.answered(catalog.hash, false);
            link.paused_until = now + REFUSAL_PAUSE;
            if self.complaints.allows(now) {
                log::error!(
                    "uplink: the catalog needs a packet of {bytes} bytes, but the limit is {limit}; its data must wait"
                );
            }
            return None;
        }
        Some(self.publish(link, topic, catalog.payload.clone(), Load::Catalog(catalog.hash), now))
    }

    fn next_reports(
        &mut self,
        link: &mut Link,
        outbox: &mut Outbox,
        now: Uptime,
    ) -> Option<Action> {
        let in_flight = link.window.flights().any(|flight| matches!(flight.load, Load::Reports(_)));
        let wait = self.pace.wait(false, now).max(link.paused_until - now);
        (outbox.has_reports() && !in_flight && link.waited(wait, now)).then_some(())?;
        let (reports, payload) = outbox.reports(self.max_payload_bytes());
        Some(self.publish(link, self.topics.data(None), payload, Load::Reports(reports), now))
    }

    fn next_parcel(
        &mut self,
        ready: [bool; Class::ALL.len()],
        link: &mut Link,
        now: Uptime,
    ) -> Option<Action> {
        let mut order = Class::ALL;
        order.sort_by_key(|&class| !link.has_turn(class));
        let class = order.into_iter().find(|&class| {
            let has_turn = link.has_turn(class);
            // Room would never come while more urgent classes keep the window full.
            let has_room =
                link.window.has_room_for(class) || has_turn && !link.window.carries(class);
            ready[class as usize]
                && has_room
                && link.waited(self.pace.wait(has_turn || class == Class::Realtime, now), now)
        })?;

        let parcel = link.staged(class)?;
        let topic = self.topics.data(parcel.topic.as_deref());
        let is_trial = self.verdict(parcel, now) != Verdict::Send;
        if (is_trial || self.suspects.goes_alone(parcel.topic.as_ref())) && !link.window.is_empty()
        {
            return None;
        }
        let probe = Load::Probe(parcel.topic.clone());
        if is_trial && !std::mem::take(&mut link.probe_was_taken) {
            return Some(self.publish(link, topic, Bytes::new(), probe, now));
        }
        let parcel = link.unstage(class)?;
        let payload = parcel.payload.clone();
        Some(self.publish(
            link,
            topic,
            payload,
            if is_trial { Load::Trial(parcel) } else { Load::Data(parcel) },
            now,
        ))
    }

    fn publish(
        &mut self,
        link: &mut Link,
        topic: String,
        payload: Bytes,
        load: Load,
        now: Uptime,
    ) -> Action {
        let retain = link.retain && matches!(load, Load::Status | Load::Catalog(_));
        self.pace.spend(now);
        link.window.send(load, packet_bytes(&topic, payload.len()), now);
        Action::Publish { topic, payload, retain }
    }
}

/// In either MQTT version: 5 adds a byte of properties, which may lengthen the length.
fn packet_bytes(topic: &str, payload_bytes: usize) -> usize {
    publish_packet_bytes(topic, payload_bytes + 1)
}
