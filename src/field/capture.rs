//! A bus's traffic in the form that `ampgate replay` reads: a candump log, or a line's raw bytes.

use std::borrow::Cow;
use std::time::Duration;

use super::Traffic;
use super::protocol::can::log::to_line;
use crate::config::{Bus, Port};

/// What a candump log calls the bus on `port`. `None` if that is not CAN.
pub fn interface(port: &Port) -> Option<&str> {
    match port {
        Port::SocketCan(name) => Some(name),
        port => port.is_can().then_some("can0"),
    }
}

/// The bytes to save for `traffic`, which has passed at this time since 1970.
pub fn to_bytes<'a>(
    traffic: Traffic<'a>,
    interface: Option<&str>,
    time: Duration,
) -> Cow<'a, [u8]> {
    match (traffic, interface) {
        (Traffic::Can(frame), Some(interface)) => to_line(time, interface, frame).into(),
        (Traffic::Sent(bytes) | Traffic::Received(bytes), None) => bytes.into(),
        _ => Cow::default(),
    }
}

/// The traffic of a bus that is in use, gathered in memory.
pub struct Capture {
    pub bus: String,
    interface: Option<String>,
    bytes: Vec<u8>,
    max_bytes: usize,
    is_full: bool,
    /// Over the network, a reply means nothing without its request, so the capture begins with one.
    awaits_request: bool,
}

impl Capture {
    pub fn new(bus: &Bus, max_bytes: usize) -> Self {
        Self {
            bus: bus.name.clone(),
            interface: interface(&bus.port).map(str::to_owned),
            bytes: Vec::new(),
            max_bytes,
            is_full: false,
            awaits_request: matches!(bus.port, Port::Tcp(_)),
        }
    }

    pub fn push(&mut self, traffic: Traffic<'_>, time: Duration) {
        self.awaits_request &= !matches!(traffic, Traffic::Sent(_));
        let bytes = to_bytes(traffic, self.interface.as_deref(), time);
        self.is_full |= self.bytes.len() + bytes.len() > self.max_bytes;
        if !self.is_full && !self.awaits_request {
            self.bytes.extend_from_slice(&bytes);
        }
    }

    /// The bytes, and whether later ones were left out.
    pub fn finish(self) -> (Vec<u8>, bool) {
        (self.bytes, self.is_full)
    }
}
