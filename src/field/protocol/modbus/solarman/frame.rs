//! Solarman's V5 frames as bytes.
//!
//! ```text
//! A5 | length u16 | control u16 | sequence u8 | count u8 | serial u32 | payload | sum u8 | 15
//! ```
//!
//! Numbers are little-endian. The stick repeats the request's sequence, and counts for itself.

const START: u8 = 0xA5;
const END: u8 = 0x15;
/// The low byte of every control code.
const CONTROL_LOW: u8 = 0x10;
/// The high bytes of the control codes that carry Modbus. Others are for the stick's cloud.
pub const REQUEST: u8 = 0x45;
pub const RESPONSE: u8 = 0x15;
const HEADER_BYTES: usize = 11;
const TRAILER_BYTES: usize = 2;
/// What a stick reports to its cloud is longer than any Modbus frame, and may come to us too.
const MAX_PAYLOAD_BYTES: usize = 2048;
/// What stands before the Modbus frame: the type 2 for an inverter, and times that nobody reads.
const REQUEST_HEAD: [u8; 15] = [2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const RESPONSE_HEAD: [u8; 14] = [2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// A stick sends these in place of a Modbus frame.
pub const NO_ANSWER: [u8; 2] = [5, 0];
pub const WRONG_SERIAL: [u8; 2] = [6, 0];

/// One V5 frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The high byte of its control code.
    pub control: u8,
    pub sequence: u8,
    pub serial: u32,
    /// The payload after its head. In a request or a response that is Modbus RTU.
    pub body: Vec<u8>,
}

fn head(control: u8) -> &'static [u8] {
    match control {
        REQUEST => &REQUEST_HEAD,
        RESPONSE => &RESPONSE_HEAD,
        _ => &[],
    }
}

fn sum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_add(byte))
}

impl Frame {
    pub fn to_bytes(&self) -> Vec<u8> {
        let payload = [head(self.control), &self.body].concat();
        let mut bytes = vec![START];
        bytes.extend((payload.len() as u16).to_le_bytes());
        bytes.extend([CONTROL_LOW, self.control, self.sequence, 0]);
        bytes.extend(self.serial.to_le_bytes());
        bytes.extend(payload);
        bytes.extend([sum(&bytes[1..]), END]);
        bytes
    }
}

/// Splits a stream into frames. `push` bytes, and call `next` until it returns `None`.
#[derive(Default)]
pub struct Parser {
    /// Never more than one frame beyond the last piece that was pushed.
    buffer: Vec<u8>,
}

impl Parser {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Returns how many bytes were left.
    pub fn clear(&mut self) -> usize {
        self.buffer.drain(..).len()
    }

    /// The next frame, or a number of bytes that belong to none.
    pub fn next(&mut self) -> Option<Result<Frame, usize>> {
        let may_start = |&at: &usize| may_start_frame(&self.buffer[at..]);
        let noise = (0..self.buffer.len()).find(may_start).unwrap_or(self.buffer.len());
        if noise > 0 {
            return Some(Err(self.buffer.drain(..noise).len()));
        }
        let &[_, low, high, _, control, sequence, _, a, b, c, d] = self.buffer.first_chunk()?;
        let length = frame_length(low, high);
        let payload = &self.buffer.get(..length)?[HEADER_BYTES..length - TRAILER_BYTES];
        let body = payload.get(head(control).len()..).unwrap_or_default().to_vec();
        self.buffer.drain(..length);
        Some(Ok(Frame { control, sequence, serial: u32::from_le_bytes([a, b, c, d]), body }))
    }
}

fn frame_length(low: u8, high: u8) -> usize {
    HEADER_BYTES + usize::from(u16::from_le_bytes([low, high])) + TRAILER_BYTES
}

/// Whether `bytes` start with an intact frame, or with what may still become one.
fn may_start_frame(bytes: &[u8]) -> bool {
    let &[START, low, high, CONTROL_LOW, ..] = bytes else {
        return bytes.len() < 4 && bytes.starts_with(&[START]);
    };
    let length = frame_length(low, high);
    match bytes.get(1..length) {
        _ if length > HEADER_BYTES + MAX_PAYLOAD_BYTES + TRAILER_BYTES => false,
        Some([covered @ .., check, end]) => *end == END && *check == sum(covered),
        _ => true,
    }
}
