//! Completes what a protocol has decoded: it finds a device's variant, applies the variant's
//! factors and computes derived points, in the same way for every protocol.
//!
//! A decoder's message also has the hidden points that formulas read, and an absent value in the
//! place of each derived point. [`Derivation`] stands between the decoder and its sink.

mod deriving;
mod detect;
mod device;
mod evaluate;
mod inputs;
mod layout;
mod modules;
mod present;
#[cfg(test)]
mod tests;
mod variants;

use std::collections::BTreeMap;

pub use deriving::Deriving;
use device::DeviceState;
pub use present::is_present;
pub use variants::VariantStatus;

use super::{Sample, Sink};
use crate::config::Device;
use crate::model::Uptime;

/// The state of a bus's devices. Those whose profiles derive nothing have none.
pub struct Derivation(BTreeMap<usize, DeviceState>);

impl Derivation {
    pub fn new(devices: &[(usize, Device)]) -> Self {
        let deriving = devices.iter().filter(|(_, device)| device.profile.needs_derivation());
        Self(deriving.map(|(index, device)| (*index, DeviceState::new(*index, device))).collect())
    }

    fn set_overheard(&mut self, is_overheard: bool) {
        self.0.values_mut().for_each(|device| device.is_overheard = is_overheard);
    }

    /// Passes on a decoder's message, and whatever follows from it.
    pub fn message(&mut self, sample: Sample<'_>, now: Uptime, sink: &mut dyn Sink) {
        match self.0.get_mut(&sample.origin.device) {
            Some(device) => device.handle_message(sample, now, sink),
            None => sink.message(sample, now),
        }
    }
}
