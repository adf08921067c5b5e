//! ampgate is the telemetry gateway of a home-storage inverter. As a library it offers one thing:
//! a [`Decoder`] for those who receive what it publishes.
//!
//! # A tour of the source
//!
//! The logic does no I/O and takes `now`. A `handle_*` method takes an event, a `poll*` method says
//! what to do, and `deadline` says when to poll again. Thin *drivers* do the I/O, on one thread.
//! [`pipeline::Pipeline`] joins the logic, and [`daemon::run`] has the loop that drives it.
//!
//! This is the way of one message, from a serial byte to the broker's acknowledgement.
//! `docs/architecture.md` has a picture, the layers of the folders and a glossary.
//!
//! ## The bus's task stores it
//!
//! These are nested calls, with no queue between them.
//!
//! 1. [`field::driver::run`] keeps the port open, and [`field::driver::drive`] reads its bytes.
//! 2. The bus's protocol, such as [`field::protocol::frame`], gets them in
//!    [`field::BusProtocol::handle_bytes`]. It decodes a whole frame by the device's profile, and
//!    gives the [`field::Sample`] to [`field::Sink::message`].
//! 3. That sink is a chain. `PresenceSink` notes that the device is online,
//!    [`field::ReportFilter`] holds back values that have not changed enough, and
//!    [`daemon::intake::Intake`] wakes the daemon's loop and calls the last sink, the pipeline.
//! 4. The pipeline's `message`, in `pipeline/ingest.rs`, leads to [`pipeline::Pipeline::append`]:
//!    - [`pipeline::route::Router::number`] gives the message the next number of its topic.
//!    - [`spool::Spool::append`] buffers it for the log on flash, unless it is neither
//!      needed nor kept.
//!    - [`pipeline::batch::Batcher::push`] adds it to its topic's list. The list becomes a batch
//!      when it is full or old enough; a real-time message becomes one at once.
//!    - [`consumers::Consumers::offer`] and [`uplink::Outbox::push`] each get that batch.
//!
//! Nothing has been written or sent so far.
//!
//! ## The daemon's loop pulls it out
//!
//! 5. [`daemon::drivers::Drivers::serve`] calls [`pipeline::Pipeline::poll`] until there is nothing
//!    to do, and carries out each [`pipeline::Output`].
//! 6. One output is a job from [`spool::Spool::poll`], which writes the message on a worker's
//!    thread. Sending does not wait for that write.
//! 7. Another comes from [`uplink::Connections::poll`], where each connection's session asks
//!    [`uplink::sender::Sender::next`]. If the connection has room, that pulls the batch with
//!    [`uplink::Outbox::take`], which has [`uplink::Publish::pack`] encode it as protobuf.
//! 8. [`daemon::drivers::Drivers::perform`] gives the publish to [`mqtt::Client::perform`], whose
//!    task writes to the socket.
//!
//! ## The acknowledgement settles it
//!
//! 9. The client's task reads the PUBACK. The callback that [`daemon::drivers::Drivers::connect`]
//!    gave it calls [`pipeline::Pipeline::handle_uplink`].
//! 10. The session passes it to [`uplink::sender::Sender::acknowledged`], which finds the publish.
//!     [`uplink::Outbox::confirm`] has [`ledger::Ledger::confirm`] mark its numbers as settled.
//! 11. When every consumer has settled all of a spool's segment,
//!     [`pipeline::maintenance::Maintenance`] saves the ledger. The segment stays for
//!     `storage.keep`, in case a receiver asks [`uplink::resend::Resends`] for it, and is then deleted.
//!
//! The batches of a summarized topic skip the outbox. `pipeline/summarizing.rs` makes a summary of
//! each window, which is spooled and goes on from step 7. On a metered link,
//! [`uplink::budget::Budget`] says what step 7 may take.
//!
//! If nobody pulls the batch, as in an outage, the outbox drops it and calls
//! [`ledger::Ledger::owe`]. When the uplink asks again, [`uplink::backlog::Backlog`] has it read back
//! by a [`spool::RangeReader`], and it goes on from step 7. Webhooks and programs pull in the same
//! way, through [`consumers::Consumers`]. Commands go the other way, through [`control::Control`].
//!
//! # Where a change goes
//!
//! | To add | Change |
//! |---|---|
//! | A device that speaks a known protocol | No code. Write a profile, as `docs/profiles.md` describes |
//! | A protocol | Its facts, its state machine and its simulator. [`field::protocol`] has the steps |
//! | A kind of consumer | Its keys, and a function that makes one attempt. [`consumers`] has the steps |
//! | A problem on the status page | A check that reads [`status::Status`]. [`status::problems`] has the steps |

#![allow(rustdoc::private_intra_doc_links, reason = "the tour's links let rustdoc check its names")]

mod broker;
mod cli;
mod clock;
mod config;
mod consumers;
mod control;
mod daemon;
mod fanout;
mod field;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod history;
mod home_assistant;
#[cfg(feature = "fleet")]
mod ingest;
mod ledger;
mod manage;
mod model;
mod mqtt;
mod net;
mod observe;
mod password;
mod pipeline;
mod profile;
mod receive;
mod secret;
mod sim;
mod site;
mod source;
mod spool;
mod status;
mod storage;
mod supervisor;
#[cfg(test)]
mod testing;
mod tls;
mod uplink;
mod wire;

/// For `main.rs` and the man page's generator alone. Not part of the API.
#[doc(hidden)]
pub use cli::{command, main};
pub use model::{Number, Reading, Value};
pub use wire::{DecodeError, Decoded, Decoder};
