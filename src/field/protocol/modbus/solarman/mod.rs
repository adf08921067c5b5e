//! `solarman://`: Modbus RTU through a Solarman stick.
//!
//! A stick sends more than our replies: heartbeats, and what the inverter answers to the stick's own
//! requests. Only a response with our request's sequence number is passed on. The stick may still put
//! a late reply under that number, so the client inside keeps all the care that it takes on RTU.

pub mod frame;
#[cfg(test)]
mod tests;

use frame::{Frame, Parser, REQUEST, RESPONSE};

use super::ModbusProtocol;
use super::codec::{self, EXCEPTION, READ_HOLDING, READ_INPUT, UNREACHABLE};
use crate::config::{Bus, Device};
use crate::field::requests::BusRequests;
use crate::field::{BusProtocol, Fault, Sink};
use crate::model::Uptime;

/// The shortest Modbus RTU frame, which is an exception.
const LEAST_RTU_BYTES: usize = 5;

/// A [`BusProtocol`] that wraps the requests of a Modbus client, and unwraps its replies.
pub struct Solarman {
    client: ModbusProtocol,
    parser: Parser,
    bus_name: String,
    /// It reads a capture, which has the requests too.
    is_listening: bool,
    /// The site's word. A stick with another number belongs to another inverter, and is not used.
    given_serial: Option<u32>,
    /// A stick refuses a request with a wrong number, and names its own in doing so.
    serial: u32,
    sequence: u8,
    /// The request that waits for its response.
    pending: Option<Frame>,
    /// The sequence number and the unit of the last request that got none in time.
    unanswered: Option<(u8, u8)>,
    /// The pending request is to go again, under the serial number that is now known.
    must_repeat: bool,
}

impl Solarman {
    pub fn new(bus: &Bus, serial: Option<u32>, devices: &[(usize, Device)]) -> Self {
        let first_unit = devices.first().map_or(0, |(_, device)| device.address());
        Self {
            client: ModbusProtocol::new(bus, devices),
            parser: Parser::default(),
            bus_name: bus.name.clone(),
            is_listening: bus.listen_only,
            given_serial: serial,
            serial: serial.unwrap_or(0),
            // The doctor tries address after address on one connection, so each starts apart.
            sequence: first_unit.wrapping_mul(16),
            pending: None,
            unanswered: None,
            must_repeat: false,
        }
    }

    fn handle_frame(&mut self, frame: Frame, now: Uptime, sink: &mut dyn Sink) {
        if frame.control == REQUEST {
            if self.is_listening {
                self.client.handle_bytes(&frame.body, now, sink);
                self.pending = Some(frame);
            }
            return;
        }
        if self.given_serial.is_some_and(|given| given != frame.serial) {
            return sink.fault(Fault::OtherStick { serial: frame.serial }, now);
        }
        if frame.serial != self.serial && !self.is_listening {
            log::info!("{}: the stick has the serial number {}", self.bus_name, frame.serial);
            self.serial = frame.serial;
        }
        if frame.control != RESPONSE {
            return;
        }
        let Some(request) = self.pending.take_if(|it| it.sequence == frame.sequence) else {
            if let Some((_, unit)) = self.unanswered.take_if(|it| it.0 == frame.sequence) {
                sink.fault(Fault::Late { unit }, now);
            }
            return;
        };
        let &[unit, function, ..] = &request.body[..] else { return };
        if frame.body.len() >= LEAST_RTU_BYTES {
            match only_reply(&frame.body) {
                Some(reply) => self.client.handle_bytes(reply, now, sink),
                None => sink.fault(Fault::Unexpected, now),
            }
        } else if request.serial != frame.serial && matches!(function, READ_HOLDING | READ_INPUT) {
            (self.pending, self.must_repeat) = (Some(request), !self.is_listening);
        } else {
            let data = vec![exception_code(&frame.body)];
            let reply =
                codec::Frame { transaction_id: 0, unit, function: function | EXCEPTION, data };
            self.client.handle_bytes(&reply.to_bytes(false), now, sink);
        }
    }
}

/// The reply in a response's body. `None` if there is room for two, since either could be ours.
fn only_reply(body: &[u8]) -> Option<&[u8]> {
    let length = match *body {
        [_, function, ..] if function & EXCEPTION != 0 => LEAST_RTU_BYTES,
        [_, READ_HOLDING | READ_INPUT, count, ..] => LEAST_RTU_BYTES + usize::from(count),
        _ => 8,
    };
    match body.split_at_checked(length) {
        // Some sticks add a checksum to a frame that has one, and that is always 0.
        Some((frame, [0, 0])) => Some(frame),
        Some((_, rest)) if rest.len() >= LEAST_RTU_BYTES => None,
        _ => Some(body),
    }
}

/// What stands for a stick's own error. From 5 on, its codes say that no inverter has answered.
fn exception_code(error: &[u8]) -> u8 {
    match error.first() {
        Some(&code @ 1..=4) => code,
        _ => UNREACHABLE[1],
    }
}

impl BusProtocol for Solarman {
    fn handle_open(&mut self) {
        self.parser.clear();
        (self.pending, self.unanswered, self.must_repeat) = (None, None, false);
        self.client.handle_open();
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        self.parser.push(bytes);
        while let Some(found) = self.parser.next() {
            match found {
                Ok(frame) => self.handle_frame(frame, now, sink),
                Err(noise) => sink.fault(Fault::Noise(noise), now),
            }
        }
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        let must_repeat = std::mem::take(&mut self.must_repeat);
        let body = match self.client.poll_transmit(now, sink) {
            Some(body) => body,
            None if must_repeat => self.pending.take()?.body,
            None => return None,
        };
        if let Some(earlier) = self.pending.take() {
            self.unanswered = earlier.body.first().map(|&unit| (earlier.sequence, unit));
            // A frame that was cut short would swallow the next ones.
            if let left @ 1.. = self.parser.clear() {
                sink.fault(Fault::Noise(left), now);
            }
        }
        // What a stick passes on unasked has the number 0.
        self.sequence = self.sequence.wrapping_add(1).max(1);
        let request =
            Frame { control: REQUEST, sequence: self.sequence, serial: self.serial, body };
        Some(self.pending.insert(request).to_bytes())
    }

    fn deadline(&self) -> Option<Uptime> {
        if self.must_repeat { Some(Uptime::ZERO) } else { self.client.deadline() }
    }

    fn seems_dead(&self) -> bool {
        self.client.seems_dead()
    }

    fn requests(&self) -> Option<BusRequests> {
        self.client.requests()
    }
}
