//! A message's whole way, from the field to the uplink, as one state machine with no I/O.

use std::sync::Arc;

use crate::batch::{Batcher, Flushed};
use crate::config::{Config, Topic};
use crate::deliver::{Class, Outbox};
use crate::field::{Fault, Heard, Origin, Sink};
use crate::model::{Anchor, Message, Point, RunId, Uptime, earliest};
use crate::route::{Change, Router};
use crate::uplink::{Action, Event, Session};

pub struct Pipeline {
    topics: Vec<Topic>,
    router: Router,
    /// The router has types that the batcher's catalog lacks.
    catalog_is_stale: bool,
    batcher: Batcher,
    outbox: Outbox,
    /// Without one, messages go nowhere.
    session: Option<Session>,
    is_stopping: bool,
    /// The time of the last message.
    now: Uptime,
}

/// Where the batcher's batches go.
fn into<'a>(outbox: &'a mut Outbox, topics: &'a [Topic], now: Uptime) -> impl Flushed + 'a {
    move |topic: usize, batch| {
        outbox.push(if topics[topic].realtime { Class::Realtime } else { Class::Fresh }, batch, now)
    }
}

impl Pipeline {
    pub fn new(config: &Config, run: RunId, anchor: Anchor, now: Uptime) -> Self {
        let router = Router::new(config);
        let catalog = router.seal_catalog();
        Self {
            topics: config.topics.clone(),
            router,
            catalog_is_stale: false,
            batcher: Batcher::new(run, &config.topics, catalog.clone()),
            outbox: Outbox::new(
                config.uplink.as_ref().and_then(|uplink| uplink.interval),
                anchor,
                now,
            ),
            session: config.uplink.as_ref().map(|uplink| Session::new(uplink, run, catalog)),
            is_stopping: false,
            now,
        }
    }

    pub fn handle_clock(&mut self, reading: Anchor) {
        self.outbox.anchor.follow(reading);
    }

    pub fn handle_uplink(&mut self, event: Event, now: Uptime) {
        if let Some(session) = &mut self.session {
            session.handle_event(event, &mut self.outbox, now);
        }
    }

    /// Call until it returns `None`.
    pub fn poll_uplink(&mut self, now: Uptime) -> Option<Action> {
        self.batcher.handle_timeout(now, &mut into(&mut self.outbox, &self.topics, now));
        if self.outbox.interval_ended(now) {
            self.flush(now);
        }
        self.session.as_mut()?.poll(&mut self.outbox, now)
    }

    pub fn deadline(&self) -> Option<Uptime> {
        earliest([
            self.batcher.deadline(),
            self.outbox.deadline(),
            self.session.as_ref()?.deadline(),
        ])
    }

    /// No message may follow.
    pub fn stop(&mut self, now: Uptime) {
        self.is_stopping = true;
        self.flush(now);
        if let Some(session) = &mut self.session {
            session.stop(now);
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopping && self.session.as_ref().is_none_or(Session::is_stopped)
    }

    fn flush(&mut self, now: Uptime) {
        self.batcher.flush_all(&mut into(&mut self.outbox, &self.topics, now));
        self.outbox.release();
    }

    fn define(&mut self, origin: Origin, points: &Arc<[Point]>) -> u32 {
        let (type_index, change) = self.router.define(origin, points);
        if change == Change::Replaced {
            self.batcher.flush(
                self.router.topic(origin),
                &mut into(&mut self.outbox, &self.topics, self.now),
            );
        }
        self.catalog_is_stale |= change != Change::None;
        type_index
    }
}

impl Sink for Pipeline {
    fn message(&mut self, heard: Heard<'_>, now: Uptime) {
        self.now = now;
        let type_index = self.define(heard.origin, heard.points);
        let Some(session) = &mut self.session else { return };
        if std::mem::take(&mut self.catalog_is_stale) {
            let catalog = self.router.seal_catalog();
            self.batcher.set_catalog(catalog.clone());
            session.set_catalog(catalog);
        }
        let routed = self.router.number(heard.origin);
        let message =
            Message { type_index, time_ms: now.as_millis(), values: heard.values.as_bytes() };
        self.batcher.push(routed, message, now, &mut into(&mut self.outbox, &self.topics, now));
    }

    /// Each bus keeps its own.
    fn fault(&mut self, _: Fault, _: Uptime) {}

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.define(origin, points);
    }
}
