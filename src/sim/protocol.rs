//! The device's side of each protocol.

use super::devices::Devices;
use super::frames::{Frames, Slcan};
use super::modbus::Server;
use super::{Household, telegrams};
use crate::config::Device;
use crate::field::protocol::pylontech::codec::{self, ALL_MODULES};
use crate::model::Uptime;
use crate::profile::Protocol;

/// The modules of a simulated Pylontech stack.
const MODULES: u8 = 2;
/// Pylontech's result code for a command that it does not know.
const UNKNOWN_COMMAND: u8 = 0x04;

/// Puts the payloads of [`Devices`] on the line. Each method appends what they send to `out`.
pub trait Simulator {
    /// A client has connected.
    fn handle_open(&mut self) {}

    /// Answers the requests that these bytes complete.
    fn handle_bytes(&mut self, _: &[u8], _: &mut Devices, _: Uptime, _out: &mut Vec<u8>) {}

    /// Sends the message of this stream. It is called for those that need no request.
    fn send(&mut self, _stream: usize, _: &mut Devices, _: Uptime, _out: &mut Vec<u8>) {}
}

/// The simulator for `devices`, which share a protocol. `is_tcp` chooses Modbus TCP's framing.
pub fn simulator(devices: &[Device], is_tcp: bool) -> Box<dyn Simulator> {
    match devices.first().map(|device| &device.profile.protocol) {
        Some(Protocol::Frame(_) | Protocol::Line(_) | Protocol::JkPb) => match Frames::new(devices)
        {
            Some(frames) => Box::new(frames),
            None => Box::new(Silent),
        },
        Some(Protocol::Can(_)) => Box::new(Slcan::default()),
        Some(Protocol::VeDirect) => Box::new(Telegrams(telegrams::vedirect)),
        Some(Protocol::Dsmr) => Box::new(Telegrams(telegrams::dsmr)),
        Some(Protocol::Pylontech(_)) => Box::new(Pylontech(codec::Parser::default())),
        Some(Protocol::Modbus(_) | Protocol::SunSpec(_)) => Box::new(Server::new(devices, is_tcp)),
        Some(Protocol::Mqtt) | None => Box::new(Silent),
    }
}

struct Silent;

impl Simulator for Silent {}

impl Simulator for Server {
    fn handle_open(&mut self) {
        self.reset();
    }

    fn handle_bytes(
        &mut self,
        bytes: &[u8],
        devices: &mut Devices,
        now: Uptime,
        out: &mut Vec<u8>,
    ) {
        self.answer(bytes, devices.home(now), out);
    }
}

impl Simulator for Slcan {
    fn handle_bytes(
        &mut self,
        bytes: &[u8],
        devices: &mut Devices,
        now: Uptime,
        out: &mut Vec<u8>,
    ) {
        self.answer(bytes, devices, now, out);
    }

    fn send(&mut self, stream: usize, devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        Self::write(stream, devices, now, out);
    }
}

impl Simulator for Frames {
    fn handle_bytes(
        &mut self,
        bytes: &[u8],
        devices: &mut Devices,
        now: Uptime,
        out: &mut Vec<u8>,
    ) {
        self.answer(bytes, devices, now, out);
    }

    fn send(&mut self, stream: usize, devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        self.write(stream, devices, now, out);
    }
}

/// A device that sends all its values at once, as this function writes them.
struct Telegrams(fn(&Household) -> Vec<u8>);

impl Simulator for Telegrams {
    fn send(&mut self, stream: usize, devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        if stream == 0 {
            out.extend(self.0(devices.home(now)));
        }
    }
}

/// Stacks of [`MODULES`] Pylontech modules.
struct Pylontech(codec::Parser);

impl Simulator for Pylontech {
    fn handle_bytes(
        &mut self,
        bytes: &[u8],
        devices: &mut Devices,
        now: Uptime,
        out: &mut Vec<u8>,
    ) {
        for &byte in bytes {
            if let Some(Ok(request)) = self.0.push(byte)
                && request.is_request()
            {
                out.extend(pylontech_reply(&request, devices, now).unwrap_or_default());
            }
        }
    }
}

/// It is `None` if no module has the request's address.
fn pylontech_reply(
    request: &codec::Frame<'_>,
    devices: &mut Devices,
    now: Uptime,
) -> Option<Vec<u8>> {
    let address = request.address;
    let has_module = |device: &Device| address.wrapping_sub(device.address()) < MODULES;
    let device = devices.configs.iter().position(has_module)?;
    let profile = devices.configs[device].profile.clone();
    let Protocol::Pylontech(dialect) = profile.protocol else { return None };
    let message = profile.message_index(request.code.into());
    let stream =
        devices.streams.iter().position(|it| it.device == device && Some(it.message) == message);
    let mut payload = Vec::new();
    if let Some(stream) = stream {
        let asks_all = request.payload == [ALL_MODULES];
        payload.resize(devices.describe(stream).1.header_bytes, 0);
        if let Some(last) = payload.last_mut() {
            *last = if asks_all { MODULES } else { address };
        }
        for _ in 0..if asks_all { MODULES } else { 1 } {
            devices.write_payload(stream, MODULES, now, &mut payload);
        }
    }
    let code = if stream.is_some() { 0 } else { UNKNOWN_COMMAND };
    Some(codec::Frame { version: dialect.version, address, code, payload: &payload }.to_bytes())
}
