//! Why a connection ended: in words for people, and as a cause for the logic.

use std::io;

use serde::{Deserialize, Serialize};

use crate::tls;

/// The kinds of failure that call for different remedies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The broker is out of reach or out of service, or we ended the connection.
    Network,
    /// The broker fell silent.
    TimedOut,
    /// The broker closed the connection, as some do on a request that they deny.
    HungUp,
    /// Our CONNECT got no CONNACK. The broker may be down behind a proxy, or it may refuse us
    /// without saying so.
    Unanswered { over_tls: bool },
    /// A certificate or the login was refused. Trying again soon would only cost bytes.
    Rejected,
    /// A certificate, key or password file cannot be used, so nothing was sent.
    BadFiles,
}

/// Why there is no connection, as far as a person must tell the causes apart. It is printed as
/// JSON, so the names are kept for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outage {
    Unreachable,
    /// The broker has stopped answering, or has hung up.
    Dropped,
    /// The broker was reached, and a login or a certificate was refused.
    Refused,
    /// One of our own files cannot be used.
    BadFiles,
}

impl From<Cause> for Outage {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Network | Cause::Unanswered { .. } => Self::Unreachable,
            Cause::TimedOut | Cause::HungUp => Self::Dropped,
            Cause::Rejected => Self::Refused,
            Cause::BadFiles => Self::BadFiles,
        }
    }
}

/// The error that ends a connection. `why` is for people, and only `cause` decides what follows.
#[derive(Debug)]
pub struct Failure {
    pub why: String,
    pub cause: Cause,
}

impl Failure {
    pub fn new(cause: Cause, why: impl Into<String>) -> Self {
        Self { why: why.into(), cause }
    }

    pub fn hung_up(reason: Option<&str>) -> Self {
        let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        Self::new(Cause::HungUp, format!("the broker closed the connection{reason}"))
    }

    pub fn timed_out() -> Self {
        Self::new(Cause::TimedOut, "the broker has stopped answering")
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{
            BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof,
        };
        if let Some(error) = tls::cause(&error) {
            let cause = if tls::is_rejection(error) { Cause::Rejected } else { Cause::Network };
            return Self::new(cause, tls::explain(error, tls::Peer::Broker));
        }
        match error.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => Self::hung_up(None),
            TimedOut => Self::timed_out(),
            _ => Self::new(Cause::Network, error.to_string()),
        }
    }
}
