//! Sends messages to the vendor's MQTT broker. All of this is logic without I/O.
//!
//! The [`Outbox`] holds what may be sent: batches in memory, and the `backlog` that is read back
//! from the spool. [`Connections`] has a `session` for each MQTT connection. A session's `sender`
//! pulls a [`Publish`] from the outbox whenever its `window` has room, and returns it as an
//! [`Action`] for the driver. The broker's answer comes back as an [`Event`].
//!
//! What a receiver asks for again comes from `resend`, when the backlog has nothing. On a metered
//! link, `budget` holds back what the month cannot afford yet.
//!
//! A broker may refuse a publish by just closing the connection. `size_limit`, `denied_topics` and
//! `refusals` work out which publish it was, so that it does not hold up the others.

pub mod backlog;
pub mod backlog_scan;
pub mod budget;
mod catalogs;
mod connections;
mod denied_topics;
mod job_inbox;
mod meter;
mod open_connection;
mod outbox;
mod publish;
mod queue;
mod rate_limiter;
mod refusals;
pub mod resend;
mod results;
pub mod sender;
mod session;
mod size_limit;
mod window;

pub use connections::{ConnectionId, Connections, MAIN};
pub use job_inbox::JobInbox;
pub use meter::{Meter, Progress};
pub use outbox::{Context, Outbox};
pub use publish::{Class, Publish, Sizes, catalog_for};
pub use results::{HeldResult, ResultOf};
use session::Session;
pub use session::extra_client_id;

pub use crate::mqtt::{Action, Cause, ConnAck, Event};
