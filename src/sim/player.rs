//! Plays the devices of one line, with no I/O.

use super::devices::Devices;
use super::protocol::{Simulator, simulator};
use super::{Household, NoSink, sticks};
use crate::config::{Bus, Device, Port};
use crate::field::{self, BusProtocol, Sink};
use crate::model::{Uptime, earliest};

/// The devices' end of a line. It is a [`BusProtocol`] like the gateway's end, so the same driver
/// runs it on a port, and a test can connect the two directly.
pub struct Player {
    devices: Devices,
    simulator: Box<dyn Simulator>,
    outgoing: Vec<u8>,
}

impl Player {
    /// Plays `devices` on a serial line. A message that needs no request is sent at its poll period.
    pub fn new(devices: &[Device], home: Household, now: Uptime) -> Self {
        let simulator = simulator(devices, false);
        Self { devices: Devices::new(devices, home, now), simulator, outgoing: Vec::new() }
    }

    /// Everything that a gateway on `bus` would receive: in TCP's framing if that is the port's,
    /// and with another master's requests if it only listens.
    pub fn on_bus(
        bus: &Bus,
        devices: &[Device],
        home: Household,
        now: Uptime,
    ) -> Box<dyn BusProtocol> {
        let simulator = simulator(devices, matches!(bus.port, Port::Tcp(_)));
        let simulator = sticks::behind(&bus.port, simulator);
        let player = Self { simulator, ..Self::new(devices, home, now) };
        let indexed: Vec<_> = devices.iter().cloned().enumerate().collect();
        match field::bus_protocol(&Bus { listen_only: false, ..bus.clone() }, &indexed) {
            Some(master) if bus.listen_only && !bus.port.is_can() => {
                Box::new(WithMaster { master, player })
            }
            _ => Box::new(player),
        }
    }
}

impl BusProtocol for Player {
    fn handle_open(&mut self) {
        self.simulator.handle_open();
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, _: &mut dyn Sink) {
        self.simulator.handle_bytes(bytes, &mut self.devices, now, &mut self.outgoing);
    }

    fn poll_transmit(&mut self, now: Uptime, _: &mut dyn Sink) -> Option<Vec<u8>> {
        for index in 0..self.devices.streams.len() {
            if let Some(due) = self.devices.streams[index].due
                && due <= now
            {
                let (device, spec) = self.devices.describe(index);
                self.devices.streams[index].due = Some(now.max(due + device.period(spec)));
                self.simulator.send(index, &mut self.devices, now, &mut self.outgoing);
            }
        }
        Some(std::mem::take(&mut self.outgoing)).filter(|bytes| !bytes.is_empty())
    }

    fn deadline(&self) -> Option<Uptime> {
        self.devices.streams.iter().filter_map(|stream| stream.due).min()
    }
}

/// A line that has its own master. It sends that master's requests and the devices' replies.
struct WithMaster {
    master: Box<dyn BusProtocol>,
    player: Player,
}

impl BusProtocol for WithMaster {
    fn handle_open(&mut self) {}

    fn handle_bytes(&mut self, _: &[u8], _: Uptime, _: &mut dyn Sink) {}

    fn poll_transmit(&mut self, now: Uptime, _: &mut dyn Sink) -> Option<Vec<u8>> {
        let request = self.master.poll_transmit(now, &mut NoSink).unwrap_or_default();
        self.player.handle_bytes(&request, now, &mut NoSink);
        let reply = self.player.poll_transmit(now, &mut NoSink).unwrap_or_default();
        if !reply.is_empty() {
            self.master.handle_bytes(&reply, now, &mut NoSink);
        }
        Some([request, reply].concat()).filter(|bytes| !bytes.is_empty())
    }

    fn deadline(&self) -> Option<Uptime> {
        earliest([self.master.deadline(), self.player.deadline()])
    }
}
