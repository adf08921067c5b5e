//! Keeps a client connected and subscribed, without I/O.

#[cfg(test)]
mod tests;

use std::time::Duration;

use log::Level;

use super::reconnect::Reconnect;
use super::{Action, Cause, Event, Outage, Subscriptions};
use crate::config::{Broker, BrokerUrl};
use crate::model::Uptime;
use crate::observe::Throttle;

/// Some failures quote the time, so two count as the same if this many characters agree.
const COMPARED_CHARS: usize = 40;

#[derive(Clone, Copy)]
enum State {
    Pausing { until: Uptime },
    Connecting,
    Connected { since: Uptime },
    Disconnecting,
    Stopped,
}

/// Decides when a client connects and what it subscribes to, and logs why it is not connected.
///
/// It does no I/O and knows nothing of what is published. Its owner drives it like this:
///
/// 1. Name the filters with [`Subscriptions::want`].
/// 2. Call [`Self::poll`] until it returns `None`, and carry out each [`Action`].
/// 3. Pass each of the client's events to [`Self::handle_event`].
/// 4. Go back to step 2 after each event, and at [`Self::deadline`].
///
/// The pause after a connection depends on how it went. The owner contributes what only it knows
/// with [`Self::note_progress`] and [`Self::note_explained`], before it passes on
/// [`Event::Closed`]. In async code, a [`Driver`](super::Driver) does the I/O of these steps.
pub struct Supervisor {
    /// The filters that the owner wants, and what the broker has made of them.
    pub subscriptions: Subscriptions,
    /// The level at which each new connection is logged.
    pub connected_level: Level,
    /// Starts each line of the log.
    name: &'static str,
    url: BrokerUrl,
    client_id: String,
    state: State,
    reconnect: Reconnect,
    /// No connection follows the current or the next one.
    is_last_connection: bool,
    has_made_progress: bool,
    is_explained: bool,
    last_error: Option<String>,
    outage: Option<Outage>,
    /// Logs a failure that repeats less and less often.
    log_limit: Throttle,
}

impl Supervisor {
    /// Connects at the first poll. `longest_pause` bounds the pauses after failures of the
    /// network, and `seed` makes them differ from those of other clients.
    pub fn new(name: &'static str, broker: &Broker, longest_pause: Duration, seed: u64) -> Self {
        Self {
            subscriptions: Subscriptions::new(name),
            connected_level: Level::Info,
            name,
            url: broker.url.clone(),
            client_id: broker.client_id.clone(),
            state: State::Pausing { until: Uptime::ZERO },
            reconnect: Reconnect::new(seed, longest_pause),
            is_last_connection: false,
            has_made_progress: false,
            is_explained: false,
            last_error: None,
            outage: None,
            log_limit: Throttle::default(),
        }
    }

    /// Returns the next connect, subscribe or unsubscribe that is due.
    pub fn poll(&mut self, now: Uptime) -> Option<Action> {
        match self.state {
            State::Pausing { until } if until <= now => {
                self.state = State::Connecting;
                Some(Action::Connect { afresh: self.subscriptions.must_start_afresh })
            }
            State::Connected { .. } => self.subscriptions.next(now),
            _ => None,
        }
    }

    /// When [`Self::poll`] has more, unless an event comes first.
    pub fn deadline(&self) -> Option<Uptime> {
        if self.is_connected() { self.subscriptions.deadline() } else { self.next_try() }
    }

    /// Follows the connection and its subscriptions. Events about publishes are ignored.
    pub fn handle_event(&mut self, event: &Event, now: Uptime) {
        match (event, self.state) {
            (Event::Connected(connack), State::Connecting) => {
                log::log!(self.connected_level, "{}: connected to {}", self.name, self.url);
                self.state = State::Connected { since: now };
                (self.last_error, self.outage) = (None, None);
                self.subscriptions.connected(connack);
            }
            (Event::Subscribed { filter, granted }, _) => {
                self.subscriptions.answered(filter, *granted, now)
            }
            (Event::Oversized, _) => self.subscriptions.oversized(now),
            (Event::Closed { .. }, State::Disconnecting) => self.state = State::Stopped,
            (Event::Closed { why, cause }, State::Connecting | State::Connected { .. }) => {
                self.handle_closed(why, *cause, now)
            }
            (Event::RetryNow, _) => self.retry_now(now),
            _ => {}
        }
    }

    /// Notes that this connection has carried data, so that another is worth making at once.
    pub fn note_progress(&mut self) {
        self.has_made_progress = true;
    }

    /// Notes that the owner knows why the broker hung up, and will avoid that the next time.
    pub fn note_explained(&mut self) {
        self.is_explained = true;
    }

    /// Whether an unanswered subscription may be why the connection ends with `cause`. Ask before
    /// passing on [`Event::Closed`]. Subscriptions go first, so one is a likelier cause than any
    /// publish.
    pub fn blames_subscription(&self, cause: Cause) -> bool {
        cause == Cause::HungUp && self.subscriptions.has_unanswered()
    }

    /// Ends a pause, because what made the last try fail may have been mended.
    pub fn retry_now(&mut self, now: Uptime) {
        if let State::Pausing { until } = &mut self.state {
            self.reconnect.reset();
            *until = now;
        }
    }

    /// Stops when the current connection ends. During a pause, one last connection is made now.
    pub fn stop_after_connection(&mut self, now: Uptime) {
        self.is_last_connection = true;
        self.retry_now(now);
    }

    /// Returns the action that ends the connection in good order. It stops at [`Event::Closed`].
    pub fn disconnect(&mut self) -> Action {
        self.state = State::Disconnecting;
        Action::Disconnect
    }

    /// Returns the action that drops a connection that has not failed. The next poll connects again.
    pub fn suspend(&mut self, now: Uptime) -> Action {
        self.subscriptions.closed(Cause::Network, now);
        self.reconnect.reset();
        self.has_made_progress = false;
        self.state = State::Pausing { until: now };
        Action::Abort
    }

    /// Stops at once. The owner drops the client.
    pub fn abort(&mut self) {
        self.state = State::Stopped;
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected { .. })
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.state, State::Stopped)
    }

    /// When the next try is due, during a pause.
    pub fn next_try(&self) -> Option<Uptime> {
        let State::Pausing { until } = self.state else { return None };
        Some(until)
    }

    /// Why there is no connection.
    pub fn last_error(&self) -> Option<String> {
        self.last_error.clone()
    }

    /// The kind of [`Self::last_error`].
    pub fn outage(&self) -> Option<Outage> {
        self.outage
    }

    /// The filters that the broker refused when they were last asked for.
    pub fn refused_filters(&self) -> Vec<String> {
        self.subscriptions.refused().map(str::to_owned).collect()
    }

    fn handle_closed(&mut self, why: &str, cause: Cause, now: Uptime) {
        let (name, url) = (self.name, &self.url);
        let is_explained =
            std::mem::take(&mut self.is_explained) || self.blames_subscription(cause);
        let has_made_progress = std::mem::take(&mut self.has_made_progress);
        self.subscriptions.closed(cause, now);
        if let State::Connected { since } = self.state {
            self.reconnect.ended(now - since, has_made_progress || is_explained);
            if cause == Cause::HungUp && !is_explained && self.reconnect.suspects_duplicate_id() {
                log::warn!(
                    "{name}: the broker keeps closing new connections; is a second client using the client id {:?}?",
                    self.client_id
                );
            }
        }

        // A try that timed out may never have reached the broker.
        let is_unreached = cause == Cause::TimedOut && !self.is_connected();
        self.outage = Some(if is_unreached { Outage::Unreachable } else { cause.into() });
        let previous = self.last_error.replace(why.to_owned()).unwrap_or_default();
        if self.is_last_connection {
            log::warn!("{name}: {url}: {why}");
            self.state = State::Stopped;
            return;
        }
        if !previous.chars().take(COMPARED_CHARS).eq(why.chars().take(COMPARED_CHARS)) {
            self.log_limit = Throttle::default();
        }
        let pause = self.reconnect.next_pause(cause, now);
        self.state = State::Pausing { until: now + pause };
        let level = if self.log_limit.allows(now) { Level::Warn } else { Level::Debug };
        log::log!(level, "{name}: {url}: {why}; trying again in {:.1} s", pause.as_secs_f64());
    }
}
