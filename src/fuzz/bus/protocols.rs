//! For each protocol, how any bytes become a frame that its parser takes, and back.

use super::{Role, Setup};
use crate::config::Port;
use crate::field::hex;
use crate::field::protocol::can;
use crate::field::protocol::frame::{self, Head, Side};
use crate::field::protocol::modbus::codec::{self as modbus, EXCEPTION};
use crate::field::protocol::pylontech::codec as pylontech;
use crate::field::protocol::telegram::{dsmr, vedirect};
use crate::fuzz::script::head;
use crate::profile::{MAX_READ, Protocol};

pub trait Speech {
    /// Whether a device waits to be asked.
    const IS_POLLED: bool = true;

    fn is_spoken(protocol: &Protocol) -> bool;

    fn ports() -> Vec<Port> {
        vec![Port::Serial("tty".into())]
    }

    /// Whether bytes have the same effect however they are split.
    /// An orderly line has only replies and echoes.
    fn ignores_splits(_: &Setup, _is_orderly: bool) -> bool {
        true
    }

    fn frame(setup: &Setup, body: &[u8]) -> Vec<u8>;

    /// The inverse of [`Self::frame`], for each frame in `bytes`.
    fn bodies(setup: &Setup, bytes: &[u8]) -> Vec<Vec<u8>>;

    /// As [`Self::frame`], but with all that must agree with `request` taken from there.
    fn reply(setup: &Setup, _request: &[u8], body: &[u8]) -> Vec<u8> {
        Self::frame(setup, body)
    }
}

/// A body is an id of four bytes, a sequence and a payload.
pub struct Frames;

fn format(setup: &Setup, side: Side) -> Box<dyn frame::Format> {
    frame::format(&[setup.device], side).unwrap()
}

impl Speech for Frames {
    fn is_spoken(protocol: &Protocol) -> bool {
        matches!(protocol, Protocol::Frame(_) | Protocol::Line(_) | Protocol::JkPb)
    }

    fn frame(setup: &Setup, body: &[u8]) -> Vec<u8> {
        let ([id @ .., sequence], payload) = head::<5>(body);
        let most = setup.device.profile.protocol.spec().max_payload_bytes;
        let head = Head {
            address: frame::address_of(setup.device),
            id: Some(u32::from_be_bytes(id)),
            sequence: sequence.into(),
        };
        format(setup, Side::Device).build(head, &payload[..payload.len().min(most)])
    }

    fn bodies(setup: &Setup, bytes: &[u8]) -> Vec<Vec<u8>> {
        let mut parser = frame::Parser::new(format(setup, Side::Gateway), Vec::new());
        parser.expect_reply();
        parser.push(bytes);
        parser.handle_idle();
        let mut bodies = Vec::new();
        while let Some(found) = parser.next(|_, _| true) {
            if let frame::Found::Frame { head, payload, .. } = found {
                let id = head.id.unwrap_or(0).to_be_bytes();
                bodies.push([&id[..], &[head.sequence as u8], payload].concat());
            }
        }
        bodies
    }
}

/// A body is a telegram without its checksum.
pub struct Telegrams;

impl Speech for Telegrams {
    const IS_POLLED: bool = false;

    fn is_spoken(protocol: &Protocol) -> bool {
        matches!(protocol, Protocol::VeDirect | Protocol::Dsmr)
    }

    fn frame(setup: &Setup, body: &[u8]) -> Vec<u8> {
        match setup.device.profile.protocol {
            Protocol::Dsmr => dsmr::seal(body),
            _ => vedirect::seal(body),
        }
    }

    fn bodies(setup: &Setup, mut bytes: &[u8]) -> Vec<Vec<u8>> {
        let (mark, rest): (&[u8], _) = match setup.device.profile.protocol {
            Protocol::Dsmr => (b"!", 6),
            _ => (b"\r\nChecksum\t", 1),
        };
        let mut bodies = Vec::new();
        while let Some(end) = bytes.windows(mark.len()).position(|it| it == mark) {
            bodies.push(bytes[..end].to_vec());
            bytes = &bytes[end + mark.len() + rest..];
        }
        bodies
    }
}

/// A body is a unit, a function and data.
pub struct Modbus;

fn is_tcp(setup: &Setup) -> bool {
    matches!(setup.bus.port, Port::Tcp(_))
}

fn modbus_frame(setup: &Setup, bytes: &[u8]) -> Option<modbus::Frame> {
    let (transaction_id, body) = if is_tcp(setup) {
        (u16::from_be_bytes(*bytes.first_chunk()?), bytes.get(6..)?)
    } else {
        let bytes = bytes.strip_prefix(&modbus::DATAGRAM_PREFIX).unwrap_or(bytes);
        (0, bytes.split_last_chunk::<2>()?.0)
    };
    let (&[unit, function], data) = body.split_first_chunk()?;
    Some(modbus::Frame { transaction_id, unit, function, data: data.to_vec() })
}

impl Speech for Modbus {
    fn is_spoken(protocol: &Protocol) -> bool {
        protocol.modbus().is_some()
    }

    fn ports() -> Vec<Port> {
        vec![
            Port::Serial("tty".into()),
            Port::Tcp("device:502".into()),
            Port::Udp("device:8899".into()),
        ]
    }

    /// RTU gives up an unfinished frame that nobody waits for, if a whole one lies inside it.
    fn ignores_splits(setup: &Setup, is_orderly: bool) -> bool {
        is_orderly || is_tcp(setup)
    }

    fn frame(setup: &Setup, body: &[u8]) -> Vec<u8> {
        let ([unit, function], data) = head(body);
        modbus::Frame { transaction_id: 0, unit, function, data: data.to_vec() }
            .to_bytes(is_tcp(setup))
    }

    fn bodies(setup: &Setup, bytes: &[u8]) -> Vec<Vec<u8>> {
        let body = |frame: modbus::Frame| [&[frame.unit, frame.function], &frame.data[..]].concat();
        modbus_frame(setup, bytes).map(body).into_iter().collect()
    }

    fn reply(setup: &Setup, request: &[u8], body: &[u8]) -> Vec<u8> {
        let Some(mut frame) = modbus_frame(setup, request) else { return Vec::new() };
        let ([_, function, code], words) = head(body);
        if function & EXCEPTION != 0 {
            (frame.function, frame.data) = (frame.function | EXCEPTION, vec![code]);
        } else if let Some(read) = frame.as_read() {
            let length = 2 * read.count.min(MAX_READ) as u8;
            frame.data = [&[length], words].concat();
            frame.data.resize(1 + usize::from(length), 0);
        } else {
            frame.data.truncate(4);
        }
        frame.to_bytes(is_tcp(setup))
    }
}

/// A body is a version, an address, a code and a payload.
pub struct Pylontech;

impl Speech for Pylontech {
    fn is_spoken(protocol: &Protocol) -> bool {
        matches!(protocol, Protocol::Pylontech(_))
    }

    /// A master waits longer for its reply if it finds a frame unfinished.
    fn ignores_splits(setup: &Setup, _: bool) -> bool {
        setup.role == Role::Listener
    }

    fn frame(_: &Setup, body: &[u8]) -> Vec<u8> {
        let ([version, address, code], payload) = head(body);
        pylontech::Frame { version, address, code, payload }.to_bytes()
    }

    fn bodies(_: &Setup, bytes: &[u8]) -> Vec<Vec<u8>> {
        let body =
            |it: pylontech::Frame<'_>| [&[it.version, it.address, it.code], it.payload].concat();
        let mut parser = pylontech::Parser::default();
        bytes.iter().filter_map(|&byte| parser.push(byte)?.ok().map(body)).collect()
    }
}

/// A body is an id of four bytes, and data.
pub struct Slcan;

impl Speech for Slcan {
    const IS_POLLED: bool = false;

    fn is_spoken(protocol: &Protocol) -> bool {
        matches!(protocol, Protocol::Can(_))
    }

    fn ports() -> Vec<Port> {
        vec![Port::Slcan("tty".into())]
    }

    fn frame(_: &Setup, body: &[u8]) -> Vec<u8> {
        let (id, data) = head(body);
        can::to_slcan(u32::from_be_bytes(id), data)
    }

    fn bodies(_: &Setup, bytes: &[u8]) -> Vec<Vec<u8>> {
        let body = |line: &[u8]| {
            let digits = if line.first()?.is_ascii_uppercase() { 8 } else { 3 };
            let id = hex::number(line.get(1..=digits)?)?.to_be_bytes();
            id.into_iter().map(Some).chain(hex::bytes(line.get(digits + 2..)?)).collect()
        };
        bytes.split(|&byte| byte == b'\r').filter_map(body).collect()
    }
}
