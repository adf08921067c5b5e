//! What goes next on an open connection.
//!
//! rumqttc's requests share one FIFO, so the order is chosen here, and little is handed over.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::catalogs::Catalogs;
use super::pace::Pace;
use super::size_limit::{SizeLimit, Verdict};
use super::window::{Load, Window};
use super::{Action, Welcome, status_payload};
use crate::config::Uplink;
use crate::deliver::{Class, Outbox, Parcel};
use crate::model::{Catalog, RunId, Uptime, earliest};
use crate::observe::Throttle;
use crate::wire::{Topics, publish_packet_bytes};

/// A class that has been passed over this often goes first.
const PASSES_UNTIL_TURN: u32 = 4;
/// How long what the broker has refused stays away.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10);
/// A topic's name is at most this long.
const LONGEST_TOPIC: &str = "0123456789012345678901234567890123456789012345678901234567890123";

/// The state of one connection.
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Link {
    pub since: Uptime,
    pub carried_data: bool,
    pub ping_sent: Option<Uptime>,
    keep_alive: Duration,
    retain: bool,
    window: Window,
    must_subscribe: bool,
    /// The status that is yet to be sent: online or not.
    status: Option<bool>,
    is_leaving: bool,
    /// The next parcel of each class, and how often it has been passed over.
    staged: [Option<(Parcel, u32)>; Class::ALL.len()],
    probe_was_taken: bool,
    /// The broker refused a catalog, which is not sent again until then.
    paused_until: Uptime,
    /// When the pace or a pause next allows what is waiting.
    wake: Option<Uptime>,
}

impl Link {
    /// When the broker's silence means that the link is gone. A ping goes out once a keep-alive,
    /// so this leaves half of another to connect again.
    pub fn dead_at(&self) -> Option<Uptime> {
        let unacknowledged = self.window.oldest().map(|sent| sent + self.keep_alive);
        earliest([unacknowledged, self.ping_sent.map(|sent| sent + self.keep_alive / 2)])
    }

    pub fn deadline(&self) -> Option<Uptime> {
        earliest([self.dead_at(), self.wake])
    }

    pub fn is_idle(&self) -> bool {
        self.window.is_empty() && self.status.is_none() && self.staged.iter().all(Option::is_none)
    }

    /// Queues the offline status at the first call. True once that has gone.
    pub fn take_leave(&mut self) -> bool {
        if !self.is_leaving {
            self.status = Some(false);
        }
        std::mem::replace(&mut self.is_leaving, true)
    }

    /// Whether a wait of `wait` is over. If not, it is remembered.
    fn waited(&mut self, wait: Duration, now: Uptime) -> bool {
        if !wait.is_zero() {
            self.wake = earliest([self.wake, Some(now + wait)]);
        }
        wait.is_zero()
    }
}

/// What outlives a connection.
pub struct Sender {
    pub topics: Topics,
    pub catalogs: Catalogs,
    run: RunId,
    pace: Pace,
    size_limit: SizeLimit,
    /// The most that a data packet adds to its payload.
    overhead_bytes: usize,
    complaints: Throttle,
}

impl Sender {
    pub fn new(config: &Uplink, run: RunId, catalog: Arc<Catalog>) -> Self {
        let topics = Topics::new(&config.prefix, &catalog.gateway);
        let payload_bytes = config.max_packet_bytes;
        Self {
            overhead_bytes: packet_bytes(&topics.data(Some(LONGEST_TOPIC)), payload_bytes)
                - payload_bytes,
            topics,
            catalogs: Catalogs::new(catalog),
            run,
            pace: Pace::new(config.max_rate),
            size_limit: SizeLimit::new(config.max_packet_bytes),
            complaints: Throttle::default(),
        }
    }

    pub fn open(
        &mut self,
        config: &Uplink,
        welcome: &Welcome,
        must_subscribe: bool,
        now: Uptime,
    ) -> Link {
        self.catalogs.connected(welcome.session_present);
        self.size_limit
            .connected(config.max_packet_bytes.min(welcome.max_packet_bytes.unwrap_or(usize::MAX)));
        Link {
            since: now,
            carried_data: false,
            ping_sent: None,
            keep_alive: welcome.keep_alive.unwrap_or(config.broker.keep_alive),
            retain: config.retain && !welcome.refuses_retain,
            window: Window::new(
                config.max_in_flight.min(welcome.max_in_flight.unwrap_or(u16::MAX)),
            ),
            must_subscribe,
            status: Some(true),
            is_leaving: false,
            staged: Default::default(),
            probe_was_taken: false,
            paused_until: Uptime::ZERO,
            wake: None,
        }
    }

    /// Gives back what was not acknowledged, and learns what it can from a hang-up.
    pub fn close(&mut self, link: Link, by_peer: bool, outbox: &mut Outbox, now: Uptime) {
        // The broker takes packets in order, so the one that it minded is among the unanswered.
        if let Some(largest) =
            link.window.flights().max_by_key(|flight| flight.bytes).filter(|_| by_peer)
        {
            match &largest.load {
                Load::Trial(parcel) => {
                    self.size_limit.failed_trial(&parcel.spans[0], largest.bytes, now)
                }
                Load::Data(_) if self.size_limit.hung_up_on(largest.bytes) => {
                    let (bytes, limit) = (largest.bytes, self.size_limit.bytes());
                    log::info!(
                        "uplink: a packet of {bytes} bytes went unanswered; staying within {limit} for a while"
                    );
                }
                Load::Catalog(_) if self.complaints.allows(now) => {
                    log::warn!(
                        "uplink: the broker hung up with a catalog of {} bytes on its way; it must allow that size, on that topic, and retained unless uplink.retain = false",
                        largest.bytes
                    );
                }
                _ => {}
            }
        }
        link.staged.into_iter().flatten().for_each(|(parcel, _)| outbox.give_back(parcel, now));
        for load in link.window.into_loads() {
            if let Load::Data(parcel) | Load::Trial(parcel) = load {
                outbox.give_back(parcel, now);
            }
        }
    }

    pub fn acknowledged(
        &mut self,
        link: &mut Link,
        ticket: u64,
        _outbox: &mut Outbox,
        now: Uptime,
    ) {
        let Some(flight) = link.window.land(ticket, now) else { return };
        self.size_limit.acknowledged(flight.bytes);
        match flight.load {
            Load::Status => {}
            Load::Probe => link.probe_was_taken = true,
            Load::Catalog(hash) => self.catalogs.answered(hash, true),
            Load::Data(_) | Load::Trial(_) => link.carried_data = true,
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
            Load::Status => self.topics.status(),
            Load::Probe => {
                link.probe_was_taken = true;
                return;
            }
            Load::Catalog(hash) => {
                self.catalogs.answered(hash, false);
                link.paused_until = now + REFUSAL_PAUSE;
                self.topics.catalog(hash)
            }
            Load::Data(parcel) | Load::Trial(parcel) => {
                let topic = self.topics.data(parcel.topic.as_deref());
                link.paused_until = now + REFUSAL_PAUSE;
                outbox.give_back(parcel, now);
                topic
            }
        };
        if self.complaints.allows(now) {
            log::warn!("uplink: the broker refused a publish to {topic} ({reason})");
        }
    }

    pub fn next(&mut self, link: &mut Link, outbox: &mut Outbox, now: Uptime) -> Option<Action> {
        link.wake = None;
        if std::mem::take(&mut link.must_subscribe) {
            return Some(Action::Subscribe(self.topics.catalog_request()));
        }
        let on_trial =
            link.window.flights().any(|flight| matches!(flight.load, Load::Probe | Load::Trial(_)));
        if on_trial || link.window.is_full() {
            return None;
        }
        let ready = Class::ALL.map(|class| self.stage(class, link, outbox, now));
        self.next_chore(link, now).or_else(|| self.next_parcel(ready, link, now))
    }

    /// Whether a parcel of `class` is staged, and the broker has its catalogs.
    fn stage(&mut self, class: Class, link: &mut Link, outbox: &mut Outbox, now: Uptime) -> bool {
        let slot = &mut link.staged[class as usize];
        while slot.is_none() {
            let max_bytes = self.size_limit.bytes().saturating_sub(self.overhead_bytes);
            let Some(parcel) = outbox.take(class, max_bytes) else { return false };
            if self.verdict(&parcel, now) == Verdict::SetAside {
                log::warn!("uplink: a message is too large for the broker");
            } else {
                *slot = Some((parcel, 0));
            }
        }
        let mut catalogs = slot.iter().flat_map(|(parcel, _)| &parcel.catalogs);
        catalogs.all(|catalog| self.catalogs.ensure(catalog))
    }

    fn verdict(&self, parcel: &Parcel, now: Uptime) -> Verdict {
        if parcel.messages() > 1
            || parcel.payload.len() + self.overhead_bytes <= self.size_limit.bytes()
        {
            return Verdict::Send;
        }
        self.size_limit.verdict(
            packet_bytes(&self.topics.data(parcel.topic.as_deref()), parcel.payload.len()),
            now,
        )
    }

    /// The status and catalogs: rare, small, and needed before all else.
    fn next_chore(&mut self, link: &mut Link, now: Uptime) -> Option<Action> {
        let has_catalog = self.catalogs.has_wanted() && link.waited(link.paused_until - now, now);
        if !(link.status.is_some() || has_catalog) || !link.waited(self.pace.wait(true, now), now) {
            return None;
        }
        if let Some(online) = link.status.take() {
            return Some(self.publish(
                link,
                self.topics.status(),
                status_payload(self.run, online),
                Load::Status,
                now,
            ));
        }
        let catalog = self.catalogs.take_wanted()?;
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

    fn next_parcel(
        &mut self,
        ready: [bool; Class::ALL.len()],
        link: &mut Link,
        now: Uptime,
    ) -> Option<Action> {
        let has_turn = |link: &Link, class: Class| {
            link.staged[class as usize]
                .as_ref()
                .is_some_and(|(_, passes)| *passes >= PASSES_UNTIL_TURN)
        };
        let mut order = Class::ALL;
        order.sort_by_key(|&class| !has_turn(link, class));
        let class = order.into_iter().find(|&class| {
            let urgent = class == Class::Realtime || has_turn(link, class);
            let has_room = link.window.has_room_for(class)
                || urgent && link.window.carries_only(Class::Realtime);
            ready[class as usize] && has_room && link.waited(self.pace.wait(urgent, now), now)
        })?;

        let (parcel, _) = link.staged[class as usize].as_ref()?;
        let topic = self.topics.data(parcel.topic.as_deref());
        let is_trial = self.verdict(parcel, now) != Verdict::Send;
        if is_trial && !link.window.is_empty() {
            return None;
        }
        if is_trial && !std::mem::take(&mut link.probe_was_taken) {
            return Some(self.publish(link, topic, Bytes::new(), Load::Probe, now));
        }
        let (parcel, _) = link.staged[class as usize].take()?;
        link.staged.iter_mut().flatten().for_each(|(_, passes)| *passes += 1);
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
