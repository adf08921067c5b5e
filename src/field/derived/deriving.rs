//! Puts a [`Derivation`] behind a protocol that does not have one of its own.

use std::sync::Arc;

use super::Derivation;
use crate::config::{Device, Port};
use crate::field::requests::{BusRequests, BusResponse};
use crate::field::{BusProtocol, Fault, Missing, Origin, Sample, Sink, Traffic};
use crate::model::{Point, Uptime, earliest};

/// A [`BusProtocol`] that passes another one's messages through a [`Derivation`].
pub struct Deriving<M> {
    protocol: M,
    derivation: Derivation,
}

impl<M> Deriving<M> {
    pub fn new(protocol: M, devices: &[(usize, Device)]) -> Self {
        let mut derivation = Derivation::new(devices);
        derivation.set_overheard(true);
        Self { protocol, derivation }
    }
}

impl<M: BusProtocol> BusProtocol for Deriving<M> {
    fn handle_open(&mut self) {
        self.protocol.handle_open();
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        let derivation = &mut self.derivation;
        self.protocol.handle_bytes(bytes, now, &mut DerivingSink { derivation, sink });
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        let derivation = &mut self.derivation;
        for device in derivation.0.values_mut() {
            device.handle_timeout(now, sink);
        }
        let request = self.protocol.poll_transmit(now, &mut DerivingSink { derivation, sink })?;
        derivation.set_overheard(false);
        Some(request)
    }

    fn deadline(&self) -> Option<Uptime> {
        let own = self.derivation.0.values().filter_map(super::DeviceState::deadline).min();
        earliest([self.protocol.deadline(), own])
    }

    fn seems_dead(&self) -> bool {
        self.protocol.seems_dead()
    }

    fn requests(&self) -> Option<BusRequests> {
        self.protocol.requests()
    }
}

struct DerivingSink<'a> {
    derivation: &'a mut Derivation,
    sink: &'a mut dyn Sink,
}

impl Sink for DerivingSink<'_> {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        self.derivation.message(sample, now, self.sink);
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        match self.derivation.0.get_mut(&origin.device) {
            Some(device) => {
                device.handle_expected(origin.message);
                self.sink.expect(origin, &device.reported_points(origin, points));
            }
            None => self.sink.expect(origin, points),
        }
    }

    fn absent(&mut self, origin: Origin, is_lost: bool) {
        if let Some(device) = self.derivation.0.get_mut(&origin.device) {
            device.handle_absent(origin.message, is_lost);
        }
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        if fault == Fault::OtherMaster {
            self.derivation.set_overheard(true);
        }
        self.sink.fault(fault, now);
    }

    fn response(&mut self, ticket: u64, response: BusResponse, now: Uptime) {
        self.sink.response(ticket, response, now);
    }

    fn missing(&mut self, device: usize, missing: &Missing) {
        self.sink.missing(device, missing);
    }

    fn port(&mut self, port: &Port, error: Option<&std::io::Error>) {
        self.sink.port(port, error);
    }

    fn traffic(&mut self, traffic: Traffic<'_>) {
        self.sink.traffic(traffic);
    }
}
