//! The network modules that stand between a client and a simulated Modbus RTU line.

use super::devices::Devices;
use super::protocol::Simulator;
use crate::config::Port;
use crate::field::protocol::modbus::codec::DATAGRAM_PREFIX;
use crate::field::protocol::modbus::solarman::frame::{
    Frame, NO_ANSWER, Parser, REQUEST, RESPONSE, WRONG_SERIAL,
};
use crate::model::Uptime;

/// The serial number of a simulated Solarman stick whose port names none.
pub const STICK_SERIAL: u32 = 2_900_000_001;

/// Puts `line` behind the module that `port` has, if any.
pub fn behind(port: &Port, line: Box<dyn Simulator>) -> Box<dyn Simulator> {
    match *port {
        Port::Solarman { serial, .. } => Box::new(Solarman {
            line,
            parser: Parser::default(),
            serial: serial.unwrap_or(STICK_SERIAL),
        }),
        Port::Udp(_) => Box::new(GoodWe(line)),
        _ => line,
    }
}

/// What the devices of `line` say to these bytes.
fn ask(
    line: &mut dyn Simulator,
    request: &[u8],
    devices: &mut Devices,
    now: Uptime,
) -> Option<Vec<u8>> {
    let mut reply = Vec::new();
    line.handle_bytes(request, devices, now, &mut reply);
    Some(reply).filter(|reply| !reply.is_empty())
}

struct Solarman {
    line: Box<dyn Simulator>,
    parser: Parser,
    serial: u32,
}

impl Simulator for Solarman {
    fn handle_open(&mut self) {
        self.parser.clear();
    }

    fn handle_bytes(
        &mut self,
        bytes: &[u8],
        devices: &mut Devices,
        now: Uptime,
        out: &mut Vec<u8>,
    ) {
        self.parser.push(bytes);
        while let Some(found) = self.parser.next() {
            let Some(request) = found.ok().filter(|it| it.control == REQUEST) else { continue };
            let body = if request.serial == self.serial {
                ask(self.line.as_mut(), &request.body, devices, now).unwrap_or(NO_ANSWER.into())
            } else {
                WRONG_SERIAL.into()
            };
            out.extend(
                Frame { control: RESPONSE, serial: self.serial, body, ..request }.to_bytes(),
            );
        }
    }
}

struct GoodWe(Box<dyn Simulator>);

impl Simulator for GoodWe {
    fn handle_bytes(
        &mut self,
        bytes: &[u8],
        devices: &mut Devices,
        now: Uptime,
        out: &mut Vec<u8>,
    ) {
        if let Some(reply) = ask(self.0.as_mut(), bytes, devices, now) {
            out.extend(DATAGRAM_PREFIX.into_iter().chain(reply));
        }
    }
}
