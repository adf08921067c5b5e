//! Simulated devices: any profile, with the values of a plausible home.

mod devices;
mod frames;
mod household;
mod modbus;
mod player;
mod protocol;
mod pty;
mod sticks;
mod telegrams;
#[cfg(test)]
mod tests;
mod values;

pub use household::Household;
pub use player::Player;
pub use pty::Pty;
pub use sticks::STICK_SERIAL;

use crate::field::{Fault, Sample, Sink};
use crate::model::Uptime;

/// A player reports nothing, but a protocol's driver needs a sink.
pub struct NoSink;

impl Sink for NoSink {
    fn message(&mut self, _: Sample<'_>, _: Uptime) {}

    fn fault(&mut self, _: Fault, _: Uptime) {}
}
