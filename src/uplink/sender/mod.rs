//! What goes next on an open connection.
//!
//! The MQTT client sends in the order that it is given, so priority is decided here. It is given
//! only what the window allows, so that an alarm does not queue behind a backlog.

mod answers;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::catalogs::Catalogs;
use super::denied_topics::DeniedTopics;
use super::open_connection::OpenConnection;
use super::rate_limiter::RateLimiter;
use super::refusals::{OwnTopic, Refusals};
use super::results::{HeldResult, ResultOf, Results};
use super::size_limit::{SizeLimit, Verdict};
use super::window::{BARE, PublishKind};
use super::{Action, Class, ConnAck, Context, Publish, Sizes};
use crate::config::Uplink;
use crate::model::{Catalog, RunId, Uptime};
use crate::observe::Throttle;
use crate::wire::{StatusDetails, Topics, publish_packet_bytes, status_payload};

/// How long a catalog that the broker has refused stays away. Each try costs all of its bytes, so
/// the pause doubles.
const CATALOG_PAUSE: Duration = Duration::from_secs(30);
/// On a topic that the broker has refused, a larger payload waits until an empty one is taken.
const MAX_UNPROBED_BYTES: usize = 500;
/// Between two statuses that announce new details.
const ANNOUNCEMENT_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_TOPIC_BYTES: usize = 64;

/// Chooses each publish of a session, and acts on the broker's answers. It holds what outlives a
/// connection, and is lent the [`OpenConnection`] for each call.
///
/// Call [`Self::connected`] first, and then [`Self::next`] until it returns `None`. The order is
/// the status, catalogs, reports, real-time data, results, fresh data and the backlog.
/// Each publish ends in [`Self::acknowledged`] or [`Self::refused`], or with the connection.
pub struct Sender {
    pub topics: Topics,
    pub catalogs: Catalogs,
    /// In the order of [`ResultOf`].
    pub results: [Results; 2],
    /// The last publish was a result, so data goes first.
    result_has_had_turn: bool,
    pub refusals: Refusals,
    /// For the connection of a fan-out lane: how many more publishes of the backlog it may take.
    pub allowance: Option<usize>,
    pub details: StatusDetails,
    /// The details in the last status.
    announced: StatusDetails,
    /// When a status may next announce other details.
    next_announcement: Uptime,
    run: RunId,
    rate_limiter: RateLimiter,
    size_limit: SizeLimit,
    /// The most that a data packet adds to its payload.
    overhead_bytes: usize,
    denied_topics: DeniedTopics,
    /// The topics whose last data the broker refused, named as by [`PublishKind::topic`].
    refused_topics: BTreeSet<String>,
    reports_not_before: Uptime,
    log_limit: Throttle,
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
            results: Default::default(),
            result_has_had_turn: false,
            refusals: Refusals::default(),
            allowance: None,
            details: StatusDetails::default(),
            announced: StatusDetails::default(),
            next_announcement: Uptime::ZERO,
            run,
            rate_limiter: RateLimiter::new(config.max_rate),
            size_limit: SizeLimit::new(config.max_packet_bytes),
            denied_topics: DeniedTopics::default(),
            refused_topics: BTreeSet::new(),
            reports_not_before: Uptime::ZERO,
            log_limit: Throttle::default(),
        }
    }

    pub fn connected(
        &mut self,
        config: &Uplink,
        connack: &ConnAck,
        conn: &mut OpenConnection,
        now: Uptime,
    ) {
        conn.status_again = self.refusals.paused_until(OwnTopic::Status, now);
        if conn.status_again.is_some() || self.allowance.is_some() {
            conn.status = None;
        }
        conn.paused_until = self.refusals.paused_until(OwnTopic::Catalog, now).unwrap_or_default();
        self.catalogs.connected(connack.session_present);
        self.size_limit
            .connected(config.max_packet_bytes.min(connack.max_packet_bytes.unwrap_or(usize::MAX)));
    }

    pub fn link_failed(&mut self) {
        self.size_limit.link_failed();
    }

    fn dead_letter(&mut self, publish: Publish, cx: &mut Context<'_>, now: Uptime) {
        if self.log_limit.allows(now) {
            let (bytes, topic) = (publish.payload.len(), &publish.spans[0].topic);
            log::warn!(
                "uplink: a message of {bytes} bytes on the topic {topic} is too large for the broker, and is kept as a dead letter"
            );
        }
        cx.outbox.dead_letter(publish, cx.ledger);
    }

    fn is_refused(&self, topic: Option<&str>) -> bool {
        self.refused_topics.contains(topic.unwrap_or(BARE))
    }

    /// The next thing to send, if anything may go now.
    pub fn next(
        &mut self,
        conn: &mut OpenConnection,
        cx: &mut Context<'_>,
        now: Uptime,
    ) -> Option<Action> {
        conn.wake = None;
        let must_wait = conn.window.in_flight().any(|sent| {
            matches!(sent.kind, PublishKind::Probe(_) | PublishKind::Trial(_))
                || sent.kind.topic().is_some_and(|topic| self.denied_topics.goes_alone(topic))
        });
        if must_wait || conn.window.is_full() {
            return None;
        }
        let has_news = self.announced != self.details;
        let may_announce = !conn.is_leaving && conn.status_again.is_none();
        if has_news && may_announce && conn.waited(self.next_announcement - now, now) {
            conn.status = Some(true);
        }
        if let Some(due) = conn.status_again
            && !conn.is_leaving
            && conn.waited(due - now, now)
        {
            conn.status = Some(true);
            conn.status_again = None;
        }
        if let Some(online) = conn.status {
            if !conn.waited(self.rate_limiter.wait(true, now), now) {
                return None;
            }
            conn.status = None;
            if has_news {
                let pause = ANNOUNCEMENT_PAUSE.max(cx.outbox.budget.extras_gap());
                self.announced = self.details.clone();
                self.next_announcement = now + pause;
            }
            let payload = status_payload(self.run, online, Some(&self.details));
            let topic = self.topics.status();
            return Some(self.publish(conn, topic, payload, PublishKind::Status, now));
        }
        // Data waits for the status to be acknowledged. That wastes few bytes on a broker that never
        // answers, and shows that a later hang-up is about the data.
        if !conn.window.has_answer() && self.allowance.is_none() && conn.status_again.is_none() {
            return None;
        }
        let ready = Class::ALL.map(|class| self.stage(class, conn, cx, now));
        let data_is_first =
            ready[Class::Realtime as usize] || self.result_has_had_turn && ready.contains(&true);
        (self.next_catalog(conn, now))
            .or_else(|| self.next_reports(conn, cx, now))
            .or_else(|| if data_is_first { None } else { self.next_result(conn, now) })
            .or_else(|| self.next_publish(ready, conn, now))
    }

    fn next_result(&mut self, conn: &mut OpenConnection, now: Uptime) -> Option<Action> {
        for of in [ResultOf::Command, ResultOf::Job] {
            let results = &self.results[of as usize];
            let Some(held) = &results.held else { continue };
            let in_flight = (conn.window.in_flight())
                .any(|sent| matches!(sent.kind, PublishKind::Result(sent_of) if sent_of == of));
            let wait = self.rate_limiter.wait(false, now).max(results.not_before - now);
            if !in_flight && conn.waited(wait, now) {
                let HeldResult { topic, payload, retain } = held.clone();
                self.count_sent(conn, &topic, &payload, PublishKind::Result(of), now);
                return Some(Action::Publish { topic, payload, retain: retain && conn.retain });
            }
        }
        None
    }

    pub fn max_payload_bytes(&self) -> usize {
        self.size_limit.bytes().saturating_sub(self.overhead_bytes)
    }

    /// Pulls the next publish of `class` from the outbox, unless one is staged already. True if one
    /// is staged and the broker has its catalogs.
    fn stage(
        &mut self,
        class: Class,
        conn: &mut OpenConnection,
        cx: &mut Context<'_>,
        now: Uptime,
    ) -> bool {
        let sizes =
            Sizes { max_bytes: self.max_payload_bytes(), second_bytes: conn.window.second_bytes() };
        while conn.staged(class).is_none() {
            if self.allowance.is_some_and(|left| left == 0 || class != Class::Backlog) {
                return false;
            }
            let Some(publish) = cx.outbox.take(class, sizes, cx.ledger) else { return false };
            self.allowance = self.allowance.map(|left| left - 1);
            match self.verdict(&publish) {
                Verdict::DeadLetter => self.dead_letter(publish, cx, now),
                Verdict::Send | Verdict::Try => conn.stage(publish),
            }
        }
        conn.staged(class)
            .into_iter()
            .flat_map(|publish| &publish.catalogs)
            .all(|catalog| self.catalogs.ensure(catalog))
    }

    fn verdict(&self, publish: &Publish) -> Verdict {
        if publish.messages() > 1 {
            return Verdict::Send;
        }
        self.size_limit.verdict(packet_bytes(
            &self.topics.data(publish.topic.as_deref()),
            publish.payload.len(),
        ))
    }

    fn next_catalog(&mut self, conn: &mut OpenConnection, now: Uptime) -> Option<Action> {
        let wait = self.rate_limiter.wait(true, now).max(conn.paused_until - now);
        if !self.catalogs.has_wanted() || !conn.waited(wait, now) {
            return None;
        }
        let catalog = self.catalogs.take_wanted()?;
        let topic = self.topics.catalog(catalog.hash);
        let (bytes, limit) =
            (packet_bytes(&topic, catalog.payload.len()), self.size_limit.stated());
        if bytes > limit {
            self.catalogs.answered(catalog.hash, false);
            conn.paused_until = now + CATALOG_PAUSE;
            self.refusals.refused(OwnTopic::Catalog, topic);
            if self.log_limit.allows(now) {
                log::error!(
                    "uplink: the catalog needs a packet of {bytes} bytes, but the limit is {limit}; its data must wait"
                );
            }
            return None;
        }
        let kind = PublishKind::Catalog(catalog.hash);
        Some(self.publish(conn, topic, catalog.payload.clone(), kind, now))
    }

    fn next_reports(
        &mut self,
        conn: &mut OpenConnection,
        cx: &mut Context<'_>,
        now: Uptime,
    ) -> Option<Action> {
        let in_flight =
            conn.window.in_flight().any(|sent| matches!(sent.kind, PublishKind::Reports(_)));
        let must_wait = in_flight || self.denied_topics.goes_alone(BARE) && !conn.window.is_empty();
        let wait = self.rate_limiter.wait(false, now).max(self.reports_not_before - now);
        let has_reports = cx.outbox.has_reports(cx.ledger) && self.allowance.is_none();
        if !has_reports || must_wait || !conn.waited(wait, now) {
            return None;
        }
        let (reports, payload) = cx.outbox.reports(self.max_payload_bytes(), cx.ledger);
        let kind = PublishKind::Reports(reports);
        Some(self.publish(conn, self.topics.data(None), payload, kind, now))
    }

    /// Sends the staged publish of the most urgent class that is ready and has room.
    fn next_publish(
        &mut self,
        ready: [bool; Class::ALL.len()],
        conn: &mut OpenConnection,
        now: Uptime,
    ) -> Option<Action> {
        let mut order = Class::ALL;
        order.sort_by_key(|&class| !conn.has_turn(class));
        let class = order.into_iter().find(|&class| {
            let has_turn = conn.has_turn(class);
            // Room would never come while more urgent classes keep the window full.
            let has_room =
                conn.window.has_room_for(class) || has_turn && !conn.window.carries(class);
            let wait = self.rate_limiter.wait(has_turn || class == Class::Realtime, now);
            ready[class as usize] && has_room && conn.waited(wait, now)
        })?;

        let publish = conn.staged(class)?;
        let topic = self.topics.data(publish.topic.as_deref());
        let is_trial = self.verdict(publish) != Verdict::Send;
        if (is_trial || self.denied_topics.goes_alone(publish.topic.as_deref().unwrap_or(BARE)))
            && !conn.window.is_empty()
        {
            return None;
        }
        let probe = PublishKind::Probe(publish.topic.clone());
        let may_be_wasted =
            publish.payload.len() > MAX_UNPROBED_BYTES && self.is_refused(publish.topic.as_deref());
        if may_be_wasted || is_trial && !std::mem::take(&mut conn.probe_was_taken) {
            return Some(self.publish(conn, topic, Bytes::new(), probe, now));
        }
        let publish = conn.unstage(class)?;
        let payload = publish.payload.clone();
        let kind = if is_trial { PublishKind::Trial(publish) } else { PublishKind::Data(publish) };
        Some(self.publish(conn, topic, payload, kind, now))
    }

    fn publish(
        &mut self,
        conn: &mut OpenConnection,
        topic: String,
        payload: Bytes,
        kind: PublishKind,
        now: Uptime,
    ) -> Action {
        let retain = conn.retain && matches!(kind, PublishKind::Status | PublishKind::Catalog(_));
        self.count_sent(conn, &topic, &payload, kind, now);
        Action::Publish { topic, payload, retain }
    }

    fn count_sent(
        &mut self,
        conn: &mut OpenConnection,
        topic: &str,
        payload: &[u8],
        kind: PublishKind,
        now: Uptime,
    ) {
        self.result_has_had_turn = matches!(kind, PublishKind::Result(_));
        self.rate_limiter.spend(now);
        conn.window.send(kind, packet_bytes(topic, payload.len()), now);
    }
}

/// In either MQTT version: 5 adds a byte of properties, which may lengthen the length.
fn packet_bytes(topic: &str, payload_bytes: usize) -> usize {
    publish_packet_bytes(topic, payload_bytes + 1)
}
