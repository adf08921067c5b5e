//! Devices that send their values unasked, as lines of a key and a text: `protocol = "vedirect"`
//! and `"dsmr"`.

mod decoder;
pub mod dsmr;
#[cfg(test)]
mod tests;
pub mod vedirect;

use std::time::Duration;

use decoder::Decoder;

use crate::config::Device;
use crate::field::{BusProtocol, Fault, Sink};
use crate::model::Uptime;

/// A device does not pause this long within a telegram.
const IDLE: Duration = Duration::from_secs(2);

/// One value of a telegram, as it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub key: &'a str,
    pub value: &'a str,
    /// `None` in a protocol that names no units.
    pub unit: Option<&'a str>,
}

/// What a [`Splitter`] has found at the end of a telegram.
#[derive(Default)]
pub struct Outcome<'a> {
    /// The bytes before it that belong to none.
    pub noise: usize,
    pub is_damaged: bool,
    /// It is empty unless the telegram is intact.
    pub entries: Vec<Entry<'a>>,
}

/// Finds the telegrams of one protocol in a stream.
pub trait Splitter: Default {
    /// Takes the next byte. It returns something at a telegram's end, and when it drops noise.
    fn push(&mut self, byte: u8) -> Option<Outcome<'_>>;

    /// Whether a telegram has come that lacks only the end of its last line.
    fn lacks_line_end(&self) -> bool {
        false
    }
}

/// The [`BusProtocol`] for such a device. It never sends.
pub struct TelegramProtocol<S> {
    splitter: S,
    decoders: Vec<Decoder>,
    /// When to stop waiting for the end of a line.
    idle_at: Option<Uptime>,
}

impl<S: Splitter> TelegramProtocol<S> {
    pub fn new(devices: &[(usize, Device)]) -> Self {
        Self {
            splitter: S::default(),
            decoders: devices.iter().map(Decoder::new).collect(),
            idle_at: None,
        }
    }
}

impl<S: Splitter> BusProtocol for TelegramProtocol<S> {
    fn handle_open(&mut self) {
        (self.splitter, self.idle_at) = (S::default(), None);
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        for &byte in bytes {
            let Some(outcome) = self.splitter.push(byte) else { continue };
            if outcome.noise > 0 {
                sink.fault(Fault::Noise(outcome.noise), now);
            }
            if outcome.is_damaged {
                sink.fault(Fault::Checksum, now);
            }
            for decoder in &mut self.decoders {
                decoder.decode(&outcome.entries, now, sink);
            }
        }
        self.idle_at = self.splitter.lacks_line_end().then(|| now + IDLE);
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        if self.idle_at.is_some_and(|at| at <= now) {
            self.handle_bytes(b"\n", now, sink);
        }
        None
    }

    fn deadline(&self) -> Option<Uptime> {
        self.idle_at
    }
}
