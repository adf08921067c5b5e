//! The MQTT client of the uplink, of Home Assistant's bridge and of `ampgate sub`.
//!
//! A [`Connector`] makes a [`Client`] for each connection. The client reports [`Event`]s, and the
//! first error ends it; nothing is sent again unless its owner sends it. A [`Supervisor`] decides,
//! without I/O, when to connect again and what to subscribe to. A [`Driver`] joins the two, and is
//! where a new async user of MQTT starts.
//!
//! rumqttc encodes and decodes the packets, and only `codec` knows it. Its event loop is not used,
//! because that hides the socket, takes only UTF-8 passwords, and stalls on a late refusal.

mod client;
mod codec;
mod connection;
mod connector;
mod driver;
mod failure;
mod idle_timeout;
mod ip_counter;
mod reconnect;
mod subscriptions;
mod supervisor;
mod transport;
mod watchdog;

use std::time::Duration;

use bytes::Bytes;

pub use client::Client;
pub use connection::ping_delay;
pub use connector::Connector;
pub use driver::Driver;
pub use failure::{Cause, Outage};
pub use ip_counter::IpCounter;
pub use subscriptions::Subscriptions;
pub use supervisor::Supervisor;
pub use transport::open_stream;
#[cfg(test)]
pub use watchdog::Watchdog;

use crate::config::Broker;

/// What to ask of the broker for one connection.
#[derive(Clone)]
pub struct Options {
    pub broker: Broker,
    /// The broker keeps our subscriptions, and queues for us while we are away.
    pub persistent: bool,
    pub will: Option<Will>,
    /// A larger packet ends the connection.
    pub max_incoming_bytes: usize,
    /// The owner acknowledges each incoming publish with [`Client::acknowledge`].
    pub manual_acks: bool,
}

/// What the broker publishes when the connection ends without a DISCONNECT.
#[derive(Clone)]
pub struct Will {
    pub topic: String,
    pub payload: Bytes,
    pub retain: bool,
}

/// What logic without I/O asks its driver to do.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Start a connection. With `afresh`, the broker drops the session that it has kept for us.
    Connect { afresh: bool },
    /// Subscribe to this filter at QoS 1.
    Subscribe(String),
    /// Unsubscribe from this filter.
    Unsubscribe(String),
    /// Publish at QoS 1. The publishes of a connection have the tickets 0, 1, 2 and so on.
    Publish { topic: String, payload: Bytes, retain: bool },
    /// Send DISCONNECT, so that the broker drops the will. [`Event::Closed`] follows.
    Disconnect,
    /// Drop the client. No further event follows.
    Abort,
}

/// What happened on the connection.
#[derive(Debug)]
pub enum Event {
    /// An attempt to connect cost this many bytes, both ways, whether it succeeded or not.
    Handshake {
        bytes: u64,
    },
    Connected(ConnAck),
    Subscribed {
        filter: String,
        granted: bool,
    },
    /// The broker has taken a publish. Those of a connection have the tickets 0, 1, 2 and so on.
    Acknowledged {
        ticket: u64,
    },
    Refused {
        ticket: u64,
        reason: String,
    },
    Received {
        topic: String,
        payload: Bytes,
        retained: bool,
        /// Present if the owner is to acknowledge the publish.
        packet_id: Option<PacketId>,
    },
    /// The broker sent more than we take. [`Event::Closed`] follows.
    Oversized,
    /// The connection, or the attempt to make one, has ended.
    Closed {
        why: String,
        cause: Cause,
    },
    /// The files or the clock have changed since the attempt failed, so the next one may succeed.
    /// It comes after [`Event::Closed`], to an owner that keeps the client.
    RetryNow,
}

impl Event {
    /// What a driver reports when it drops a client that did not take an action.
    pub fn overflow() -> Self {
        Self::Closed { why: "the MQTT client took no more".into(), cause: Cause::Network }
    }
}

/// Names an incoming publish. It is valid only on the connection that received it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PacketId {
    number: u16,
    /// We never ask for QoS 2, but another program may have left that in our session.
    is_qos_2: bool,
}

#[cfg(test)]
impl PacketId {
    pub fn new(number: u16) -> Self {
        Self { number, is_qos_2: false }
    }
}

/// What the broker's CONNACK says. Only version 5 states limits.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnAck {
    pub is_version_5: bool,
    /// The broker still has the session of our last connection.
    pub session_present: bool,
    /// The broker has a session, but it may be an empty one, made for a CONNECT that got no answer.
    pub session_in_doubt: bool,
    pub max_packet_bytes: Option<usize>,
    pub max_in_flight: Option<u16>,
    pub keep_alive: Option<Duration>,
}
