//! One MQTT client of the uplink, from its first connection to its stop.

use std::sync::Arc;
use std::time::Duration;

use super::open_connection::OpenConnection;
use super::sender::Sender;
use super::{Action, Cause, Context, Event, HeldResult, Outbox, ResultOf};
use crate::config::{BrokerUrl, Uplink};
use crate::model::{Catalog, CatalogHash, RunId, Uptime, earliest};
use crate::mqtt::Supervisor;
use crate::wire::command::Encoding;
use crate::wire::{StatusDetails, Topics};

/// How long a stop waits for the broker.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest pause between two tries while the network is down.
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

/// One of the uplink's MQTT clients, across its connections.
///
/// The [`Supervisor`] decides when to connect and what to subscribe to, and the [`Sender`] what to
/// publish. A session passes the client's events to both, and ends the last connection in good
/// order. Call [`Self::poll`] until it returns `None`, after each [`Self::handle_event`], when the
/// outbox has changed, and at [`Self::deadline`].
pub struct Session {
    config: Uplink,
    /// Tells whether the session is connected, and why not.
    pub supervisor: Supervisor,
    sender: Sender,
    /// It is present while the supervisor is connected.
    conn: Option<OpenConnection>,
    stop_deadline: Option<Uptime>,
    /// The budget allows no try to connect. It has a deadline of its own.
    is_held: bool,
    /// Requests for a catalog are ignored until then, to spare the budget.
    next_catalog_request: Uptime,
    /// When the broker last answered a publish.
    last_answer: Uptime,
    /// Since when it had answered nothing when a connection timed out, until it answers again.
    timed_out_since: Option<Uptime>,
}

/// The client id of an extra connection. Brokers' rules name it, so its form is fixed.
pub fn extra_client_id(config: &Uplink, id: usize) -> String {
    format!("{}-lane{id}", config.broker.client_id)
}

impl Session {
    pub fn new(config: &Uplink, run: RunId, catalog: Arc<Catalog>) -> Self {
        let sender = Sender::new(config, run, catalog);
        let mut supervisor = Supervisor::new("uplink", &config.broker, LONGEST_PAUSE, run.0);
        supervisor.subscriptions.need_options =
            [Encoding::Protobuf, Encoding::Json].map(|it| sender.topics.command(it)).into();
        supervisor.subscriptions.optional = vec![sender.topics.resend_request()];
        Self {
            config: config.clone(),
            supervisor,
            sender,
            conn: None,
            stop_deadline: None,
            is_held: false,
            next_catalog_request: Uptime::ZERO,
            last_answer: Uptime::ZERO,
            timed_out_since: None,
        }
    }

    /// A session for an extra connection. It carries as much of the backlog as [`Self::allow`]
    /// gives it, and nothing else.
    pub fn extra(config: &Uplink, run: RunId, catalog: Arc<Catalog>, id: usize) -> Self {
        let mut session = Self::new(config, run, catalog);
        let broker = &mut session.config.broker;
        broker.client_id = extra_client_id(config, id);
        session.supervisor =
            Supervisor::new("uplink (fanout)", broker, LONGEST_PAUSE, run.0 ^ id as u64);
        session.supervisor.connected_level = log::Level::Debug;
        session.sender.allowance = Some(0);
        session
    }

    /// Gives back what is in flight, without a word to the broker.
    pub fn abandon(&mut self, cx: &mut Context<'_>, now: Uptime) {
        self.supervisor.abort();
        if let Some(conn) = self.conn.take() {
            cx.outbox.disconnected(conn.into_publishes(), false, cx.ledger, now);
        }
    }

    /// Takes the place of a session with other settings. The broker may be another, so only the
    /// results that wait and the status's details are carried over.
    pub fn reconcile_with(&mut self, mut old: Self, cx: &mut Context<'_>, now: Uptime) {
        old.abandon(cx, now);
        for (ours, theirs) in self.sender.results.iter_mut().zip(old.sender.results) {
            (ours.held, ours.was_taken) = (theirs.held, theirs.was_taken);
        }
        self.sender.details = old.sender.details;
    }

    /// How many more publishes of the backlog an extra connection may take.
    pub fn allowance(&self) -> usize {
        self.sender.allowance.unwrap_or(0)
    }

    pub fn allow(&mut self, publishes: usize) {
        self.sender.allowance = Some(self.allowance() + publishes);
    }

    /// Subscribes to `topics` and to the receivers' requests, and to nothing else.
    pub fn subscribe(&mut self, topics: impl Iterator<Item = String>) {
        let mut own = vec![self.sender.topics.catalog_request()];
        if self.config.resend_bytes > 0 {
            own.push(self.sender.topics.resend_request());
        }
        self.supervisor.subscriptions.want(topics.chain(own).collect());
    }

    pub fn url(&self) -> &BrokerUrl {
        &self.config.broker.url
    }

    pub fn topics(&self) -> &Topics {
        &self.sender.topics
    }

    /// `None` while a command result is on its way. Otherwise there is room for the next, and this
    /// tells whether the last one has been acknowledged since the previous call.
    pub fn poll_result(&mut self) -> Option<bool> {
        let results = &mut self.sender.results[ResultOf::Command as usize];
        results.held.is_none().then(|| std::mem::take(&mut results.was_taken))
    }

    pub fn send_result(&mut self, of: ResultOf, result: HeldResult) {
        self.sender.results[of as usize].held = Some(result);
    }

    /// Whether the broker has the last result of this kind.
    pub fn has_sent(&self, of: ResultOf) -> bool {
        self.sender.results[of as usize].held.is_none()
    }

    pub fn max_payload_bytes(&self) -> usize {
        self.sender.max_payload_bytes()
    }

    /// A change of these is announced on the status topic.
    pub fn status_details(&mut self) -> &mut StatusDetails {
        &mut self.sender.details
    }

    fn is_extra(&self) -> bool {
        self.sender.allowance.is_some()
    }

    pub fn set_catalog(&mut self, catalog: Arc<Catalog>) {
        self.sender.catalogs.set_current(catalog);
    }

    /// Sends what is in memory and the offline status, and disconnects. It gives up after
    /// [`STOP_TIMEOUT`].
    pub fn stop(&mut self, now: Uptime) {
        if self.stop_deadline.is_some() {
            return;
        }
        self.stop_deadline = Some(now + STOP_TIMEOUT);
        if self.is_extra() && !self.is_up() {
            self.supervisor.abort();
        }
        self.supervisor.stop_after_connection(now);
    }

    pub fn is_up(&self) -> bool {
        self.supervisor.is_connected()
    }

    /// Since when the broker has left a publish unanswered, and answered no other. A new connection
    /// after a timeout does not start the time again. `None` without a connection.
    pub fn unanswered_since(&self) -> Option<Uptime> {
        let oldest = self.conn.as_ref()?.window.oldest()?;
        Some(self.timed_out_since.unwrap_or(oldest.max(self.last_answer)))
    }

    /// The version of MQTT, while there is a connection.
    pub fn version(&self) -> Option<&'static str> {
        Some(if self.conn.as_ref()?.is_version_5 { "5" } else { "3.1.1" })
    }

    /// The topics other than the data's that the broker does not take.
    pub fn refused_publishes(&self) -> Vec<String> {
        self.sender.refusals.topics().map(str::to_owned).collect()
    }

    /// Spells the topic of an incoming publish as our subscription does.
    pub fn restore_topic(&self, event: &mut Event) {
        if let Event::Received { topic, .. } = event {
            self.supervisor.subscriptions.restore_dots(topic);
        }
    }

    pub fn handle_event(&mut self, event: Event, cx: &mut Context<'_>, now: Uptime) {
        match event {
            _ if self.is_extra() => {}
            Event::Acknowledged { .. } | Event::Refused { .. } => cx.outbox.budget.note_answer(),
            Event::Closed { .. } => cx.outbox.budget.note_closed(),
            Event::RetryNow => cx.outbox.budget.allow_try(),
            _ => {}
        }
        match event {
            Event::Acknowledged { .. } | Event::Refused { .. } => {
                (self.last_answer, self.timed_out_since) = (now, None)
            }
            Event::Closed { cause: Cause::TimedOut, .. } if self.is_up() => {
                self.timed_out_since = self.unanswered_since()
            }
            _ => {}
        }
        if let Event::Closed { cause, .. } = event {
            self.handle_closed(cause, cx, now);
        }
        self.supervisor.handle_event(&event, now);
        match (event, &mut self.conn) {
            (Event::Connected(connack), None) if self.supervisor.is_connected() => {
                let conn = self.conn.insert(OpenConnection::new(&self.config, &connack));
                self.sender.connected(&self.config, &connack, conn, now);
                if !connack.session_present && !self.is_extra() {
                    cx.outbox.resends.session_lost(cx.ledger);
                }
            }
            (Event::Acknowledged { ticket }, Some(conn)) => {
                self.sender.acknowledged(conn, ticket, cx, now)
            }
            (Event::Refused { ticket, reason }, Some(conn)) => {
                self.sender.refused(conn, ticket, &reason, cx, now)
            }
            // A retained request would be answered again after each subscription.
            (Event::Received { topic, payload, retained: false, .. }, _)
                if topic == self.sender.topics.catalog_request() =>
            {
                if now < self.next_catalog_request {
                    return;
                }
                self.next_catalog_request = now + cx.outbox.budget.extras_gap();
                match str::from_utf8(&payload).map(str::trim) {
                    Ok("") => self.sender.catalogs.request(None, now),
                    Ok(hex) if CatalogHash::parse(hex).is_some() => {
                        self.sender.catalogs.request(CatalogHash::parse(hex), now)
                    }
                    _ => log::debug!("uplink: a catalog request that holds no hash"),
                }
            }
            (Event::Received { topic, payload, retained, .. }, _)
                if self.config.resend_bytes > 0 && topic == self.sender.topics.resend_request() =>
            {
                cx.outbox.resends.handle_request(&payload, retained, now)
            }
            (Event::Received { topic, .. }, _) => self.supervisor.subscriptions.received(topic),
            _ => {}
        }
    }

    /// Call until it returns `None`.
    pub fn poll(&mut self, cx: &mut Context<'_>, now: Uptime) -> Option<Action> {
        if self.stop_deadline.is_some_and(|deadline| deadline <= now)
            && !self.supervisor.is_stopped()
        {
            let why = "no answer from the broker while stopping".into();
            self.handle_event(Event::Closed { why, cause: Cause::Network }, cx, now);
            self.supervisor.abort();
            return Some(Action::Abort);
        }
        if self.stop_deadline.is_some() && self.prepare_to_disconnect(cx.outbox) {
            self.conn = None;
            return Some(self.supervisor.disconnect());
        }
        if !self.is_extra() {
            if self.stop_deadline.is_none() && self.is_up() && cx.outbox.budget.closes_link() {
                return Some(self.suspend(cx, now));
            }
            let is_pausing = self.supervisor.next_try().is_some();
            self.is_held = is_pausing && !cx.outbox.connect_wait().is_zero();
        }
        if self.is_held {
            if self.stop_deadline.is_some() {
                self.supervisor.abort();
            }
            return None;
        }
        let action = self.supervisor.poll(now);
        if matches!(action, Some(Action::Connect { .. })) && !self.is_extra() {
            cx.outbox.budget.note_try();
        }
        action.or_else(|| self.sender.next(self.conn.as_mut()?, cx, now))
    }

    pub fn deadline(&self) -> Option<Uptime> {
        if self.supervisor.is_stopped() || self.is_held {
            return None;
        }
        let send = self.conn.as_ref().and_then(|conn| conn.wake);
        earliest([self.supervisor.deadline(), send, self.stop_deadline])
    }

    /// Closes the connection for the budget's sake. The broker publishes the will, at no cost to us.
    fn suspend(&mut self, cx: &mut Context<'_>, now: Uptime) -> Action {
        log::info!("uplink: the connection is closed to stay within the budget");
        cx.outbox.budget.note_closed();
        self.handle_closed(Cause::Network, cx, now);
        self.supervisor.suspend(now)
    }

    /// Queues the offline status when all else has gone. True once nothing is left to send.
    fn prepare_to_disconnect(&mut self, outbox: &Outbox) -> bool {
        let (is_extra, has_sent) = (self.is_extra(), self.has_sent(ResultOf::Command));
        let Some(conn) = &mut self.conn else { return false };
        if !conn.is_idle() {
            return false;
        }
        is_extra || outbox.is_empty() && has_sent && conn.announce_offline()
    }

    /// Lets the sender look for the cause of a hang-up, and gives back what was in flight.
    fn handle_closed(&mut self, cause: Cause, cx: &mut Context<'_>, now: Uptime) {
        let may_be_publish = cause == Cause::HungUp && !self.supervisor.blames_subscription(cause);
        if !may_be_publish {
            self.sender.link_failed();
        }
        let Some(mut conn) = self.conn.take() else { return };
        if may_be_publish && self.sender.hung_up(&mut conn, cx, now) {
            self.supervisor.note_explained();
        }
        if conn.carried_data {
            self.supervisor.note_progress();
        }
        cx.outbox.disconnected(conn.into_publishes(), cause == Cause::TimedOut, cx.ledger, now);
    }
}
