//! Finds Modbus frames in a stream of bytes.
//!
//! RTU frames are found by length and checksum, never by silence: USB adapters and converters cut
//! and join them as they like.

use super::codec::{
    Frame, READ_HOLDING, READ_INPUT, Start, TCP_HEADER_BYTES, WRITE_MANY, WRITE_ONE,
};
use super::mbap;
use crate::field::protocol::frame::MODBUS;
use crate::profile::MAX_READ;

/// The longest frame on a serial line (Modbus over serial line 1.02, 2.5.1).
const MAX_RTU_BYTES: usize = 256;

/// Whose bytes a parser is given. Only TCP frames depend on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Server,
    Client,
    Listener,
}

/// Splits a stream into frames. `push` bytes, and call `next` until it returns `None`.
pub struct Parser {
    is_tcp: bool,
    role: Role,
    /// No bytes have come for a while.
    is_idle: bool,
    /// Never more than one frame beyond the last piece that was pushed.
    buffer: Vec<u8>,
}

impl Parser {
    pub fn new(is_tcp: bool, role: Role) -> Self {
        Self { is_tcp, role, is_idle: false, buffer: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Drops `prefix` if the bytes that are left start with it.
    pub fn skip(&mut self, prefix: &[u8]) {
        if self.buffer.starts_with(prefix) {
            self.buffer.drain(..prefix.len());
        }
    }

    /// Ends a TCP frame whose length is in doubt.
    pub fn handle_idle(&mut self) {
        self.is_idle = true;
    }

    /// Returns how many bytes were left.
    pub fn clear(&mut self) -> usize {
        self.buffer.drain(..).len()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.is_idle = false;
        self.buffer.extend_from_slice(bytes);
    }

    /// The next frame, or a number of bytes that belong to none.
    ///
    /// Noise can look like the start of a long frame, and the frames behind it must not wait. So an
    /// unfinished frame is given up for a whole one inside it, unless it starts like the reply to
    /// `asked`: registers can hold anything, a frame too.
    pub fn next(&mut self, asked: Option<&Frame>) -> Option<Result<Frame, usize>> {
        let awaited = asked.and_then(|asked| {
            Some([asked.unit, asked.function, (asked.as_read()?.count.min(MAX_READ) * 2) as u8])
        });
        let mut unfinished = None;
        for at in 0..self.buffer.len() {
            let rest = &self.buffer[at..];
            let is_awaited = !self.is_tcp && awaited.is_some_and(|head| rest.starts_with(&head));
            let start = match (self.is_tcp, self.role) {
                (false, _) => rtu_start(rest, asked.filter(|_| is_awaited)),
                (true, Role::Server) => mbap::start(rest),
                (true, role) => mbap::reply_start(rest, asked, role == Role::Client, self.is_idle),
            };
            match start {
                Start::NoFrame => {}
                Start::Unfinished => {
                    unfinished.get_or_insert(at);
                    if is_awaited || self.is_tcp {
                        break;
                    }
                }
                Start::Frame(_) if at > 0 => return Some(Err(self.buffer.drain(..at).len())),
                Start::Frame(length) => return Some(Ok(self.take(length))),
            }
        }
        let noise = self.buffer.drain(..unfinished.unwrap_or(self.buffer.len())).len();
        (noise > 0).then_some(Err(noise))
    }

    fn take(&mut self, length: usize) -> Frame {
        let (transaction_id, body) = if self.is_tcp {
            (
                u16::from_be_bytes([self.buffer[0], self.buffer[1]]),
                &self.buffer[TCP_HEADER_BYTES..length],
            )
        } else {
            (0, &self.buffer[..length - 2])
        };
        let frame =
            Frame { transaction_id, unit: body[0], function: body[1], data: body[2..].to_vec() };
        self.buffer.drain(..length);
        frame
    }
}

/// `asked` is given if `bytes` start like its reply.
fn rtu_start(bytes: &[u8], asked: Option<&Frame>) -> Start {
    let Some(&[_, function, count]) = bytes.first_chunk() else { return Start::Unfinished };
    let reply = 5 + usize::from(count);
    // As a request and as a reply, with the checksum.
    let mut lengths = match function {
        1 | 2 => [Some(8), Some(reply)],
        READ_HOLDING | READ_INPUT => [
            bytes.get(4).is_none_or(|&count_high| count_high == 0).then_some(8),
            (count > 0 && count.is_multiple_of(2)).then_some(reply),
        ],
        5 | WRITE_ONE => [Some(8), None],
        15 | WRITE_MANY => [Some(9 + usize::from(bytes.get(6).copied().unwrap_or(0))), Some(8)],
        0x81..=0x90 => [None, Some(5)],
        _ => return Start::NoFrame,
    };
    // A frame whose checksum ends in 0 is intact one byte short too, so one request in 256 starts
    // with a good reply, and the reverse. What we are waiting for decides.
    if let Some(asked) = asked {
        let request = asked.to_bytes(false);
        let is_echo = request.iter().zip(bytes).all(|(ours, byte)| ours == byte);
        lengths = if is_echo {
            [Some(8), None]
        } else {
            [lengths[1], Some(8).filter(|_| bytes.len() >= reply)]
        };
    } else if let [_, READ_HOLDING | READ_INPUT, 2, _, 0, 1..=125, _] = bytes {
        return Start::Unfinished;
    } else if lengths[1] == Some(9) {
        lengths.reverse();
    }
    let mut start = Start::NoFrame;
    for length in lengths.into_iter().flatten().filter(|&length| length <= MAX_RTU_BYTES) {
        match bytes.get(..length) {
            None => start = Start::Unfinished,
            // A frame with its checksum sums to zero.
            Some(frame) if MODBUS.checksum(frame) == 0 => return Start::Frame(length),
            Some(_) => {}
        }
    }
    start
}
