//! Bytes from the buses become messages, stamped when they were received.
//!
//! [`driver`] owns a port and feeds its bytes to a [`BusProtocol`], which has no I/O. The protocol
//! finds the frames, `payload` reads their values as the profile describes them, and `derived` adds
//! the computed points. The result is a [`Sample`], which goes to a [`Sink`]. Commands go the other
//! way, through [`requests`]. [`protocol`] says how to add a protocol.

mod bus_access;
mod by_id;
mod cadence;
pub mod capture;
mod command_sender;
mod derived;
pub mod doctor;
pub mod driver;
mod fault;
pub mod hex;
mod missing;
pub mod monitor;
pub mod payload;
mod polls;
mod presence;
pub mod protocol;
mod report_filter;
pub mod requests;
mod schedule;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use by_id::ById;
pub use cadence::Cadence;
pub use derived::VariantStatus;
pub use fault::{Fault, FaultLog, fault_kinds};
pub use missing::Missing;
pub use protocol::bus_protocol;
use protocol::can;
pub use report_filter::ReportFilter;
use requests::{BusRequests, BusResponse};

use crate::config::Port;
use crate::model::{Annotation, Date, Point, Uptime, Values};
use crate::profile::Read;

/// Which message of which device: indexes into the configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub device: usize,
    pub message: usize,
    /// Tells apart the answers that a device gives module by module. Otherwise 0.
    pub part: usize,
}

/// One decoded message.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub origin: Origin,
    /// The same `Arc` each time, until the device turns out to have other points.
    pub points: &'a Arc<[Point]>,
    /// One for each point. An [`Annotation`] follows them if the message brings its own time.
    pub values: &'a Values,
}

impl Sample<'_> {
    /// The time that the message gives for itself, as a program's line may.
    pub fn date(&self) -> Option<Date> {
        Annotation::read(self.values.as_bytes(), self.points.len()).date
    }
}

/// What passes on a bus, below the level of messages.
#[derive(Clone, Copy, Debug)]
pub enum Traffic<'a> {
    Sent(&'a [u8]),
    Received(&'a [u8]),
    Can(&'a can::CanFrame),
    /// A Modbus reply's words.
    Registers(Read, &'a [u16]),
}

/// Takes what a [`BusProtocol`] finds.
///
/// In the gateway the sink is a [`ReportFilter`] in front of the pipeline. The tools print or count
/// instead. Only `message` and `fault` must be implemented, but a sink that wraps another must pass
/// on the other calls too.
pub trait Sink {
    fn message(&mut self, sample: Sample<'_>, now: Uptime);

    fn fault(&mut self, fault: Fault, now: Uptime);

    /// Announces the points of a message before it comes, so that one new catalog can cover many.
    fn expect(&mut self, _origin: Origin, _points: &Arc<[Point]>) {}

    /// The device lacks the part that this message describes, which it may have had before. This goes
    /// no further than `derived`.
    fn absent(&mut self, _origin: Origin, _is_lost: bool) {}

    /// What is now known of the variant of the device with this index.
    fn variant(&mut self, _device: usize, _status: &VariantStatus) {}

    /// What the device with this index now fails to give.
    fn missing(&mut self, _device: usize, _missing: &Missing) {}

    /// How the request with this ticket went.
    fn response(&mut self, _ticket: u64, _response: BusResponse, _now: Uptime) {}

    /// Every message, before `ReportFilter` has held anything back.
    fn unfiltered(&mut self, _sample: Sample<'_>, _now: Uptime) {}

    /// Whether `held_back` is to be called for the messages of `origin`.
    fn wants_held_back(&self, _origin: Origin) -> bool {
        false
    }

    /// The values of a message that `ReportFilter` has not passed on. All others are absent.
    fn held_back(&mut self, _sample: Sample<'_>, _now: Uptime) {}

    /// The port has been opened, or has failed with this error.
    fn port(&mut self, _port: &Port, _error: Option<&std::io::Error>) {}

    /// For the tools and the jobs that look at a bus itself.
    fn traffic(&mut self, _traffic: Traffic<'_>) {}
}

/// The state machine that reads the devices of one bus. It has no I/O and no clock.
///
/// Whoever owns the port, usually [`driver::run`], drives it like this:
///
/// 1. Call `handle_open` each time the port has been opened.
/// 2. Call `poll_transmit`, and write what it returns.
/// 3. Wait for bytes, for the `deadline`, or for a new entry in its [`BusRequests`].
/// 4. Pass any bytes to `handle_bytes`, and go back to step 2.
///
/// Each decoded message and each fault goes to the [`Sink`] during these calls.
pub trait BusProtocol {
    /// The port was opened, for the first time or again.
    fn handle_open(&mut self);

    /// Takes bytes that were received at `now`. They may be any part of a frame, or several frames.
    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink);

    /// Acts on what is due, and returns bytes to send. Call it after every other call.
    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>>;

    /// When to call `poll_transmit` again if nothing arrives before.
    fn deadline(&self) -> Option<Uptime>;

    /// Whether so many requests got not even a byte that a network connection is probably dead.
    fn seems_dead(&self) -> bool {
        false
    }

    /// The queue from which it takes control's reads and writes, if it can send any.
    fn requests(&self) -> Option<BusRequests> {
        None
    }

    /// The part that deals in CAN frames, for a port that is not a stream of bytes.
    fn can_node(&mut self) -> Option<&mut can::Node> {
        None
    }
}
