//! Modbus requests and replies as bytes, on a serial line (RTU) or with TCP's header.

use crate::field::protocol::frame::MODBUS;
use crate::profile::{Read, Table};

/// The function codes (Modbus application protocol 1.1b3, 5.1).
pub const READ_HOLDING: u8 = 3;
pub const READ_INPUT: u8 = 4;
pub const WRITE_ONE: u8 = 6;
pub const WRITE_MANY: u8 = 16;
/// Set in the function of a reply that refuses (Modbus application protocol 1.1b3, 7).
pub const EXCEPTION: u8 = 0x80;
/// The exception codes (Modbus application protocol 1.1b3, 7).
pub const ILLEGAL_FUNCTION: u8 = 1;
pub const ILLEGAL_ADDRESS: u8 = 2;
pub const ILLEGAL_VALUE: u8 = 3;
/// "Acknowledge" and "server device busy" (Modbus application protocol 1.1b3, 7).
pub const BUSY: [u8; 2] = [5, 6];
/// A gateway's exceptions for a unit behind it that does not answer.
pub const UNREACHABLE: [u8; 2] = [10, 11];
/// The transaction id, the protocol and the length (Modbus messaging on TCP/IP 1.0b, 3.1.3).
pub(super) const TCP_HEADER_BYTES: usize = 6;

/// GoodWe's modules put this before each reply over UDP.
pub const DATAGRAM_PREFIX: [u8; 2] = [0xAA, 0x55];

/// A request or a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// TCP's, and 0 for RTU.
    pub transaction_id: u16,
    pub unit: u8,
    pub function: u8,
    pub data: Vec<u8>,
}

pub fn to_bytes(words: &[u16]) -> impl Iterator<Item = u8> {
    words.iter().flat_map(|word| word.to_be_bytes())
}

pub fn to_words(bytes: &[u8]) -> Vec<u16> {
    bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes).collect()
}

impl Frame {
    pub fn read(unit: u8, read: Read) -> Self {
        let function = if read.first.table == Table::Holding { READ_HOLDING } else { READ_INPUT };
        Self {
            transaction_id: 0,
            unit,
            function,
            data: to_bytes(&[read.first.address, read.count]).collect(),
        }
    }

    pub fn write(unit: u8, address: u16, words: &[u16], always_function_16: bool) -> Self {
        let (function, data) = match *words {
            [word] if !always_function_16 => (WRITE_ONE, to_bytes(&[address, word]).collect()),
            _ => {
                let head = [address, words.len() as u16];
                (
                    WRITE_MANY,
                    to_bytes(&head).chain([2 * words.len() as u8]).chain(to_bytes(words)).collect(),
                )
            }
        };
        Self { transaction_id: 0, unit, function, data }
    }

    /// What it asks for, if it is a read request. A reply's data never has an even length.
    pub fn as_read(&self) -> Option<Read> {
        let table = match self.function {
            READ_HOLDING => Table::Holding,
            READ_INPUT => Table::Input,
            _ => return None,
        };
        let &[a, b, c, d] = &self.data[..] else { return None };
        Some(Read::new(table, u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
    }

    /// A reply to function 6 repeats its request, and counts as one here.
    pub fn is_request(&self) -> bool {
        match self.function {
            1 | 2 | READ_HOLDING | READ_INPUT | 5 | WRITE_ONE => self.data.len() == 4,
            15 | WRITE_MANY => self.data.len() > 4,
            _ => false,
        }
    }

    /// Whether this has the shape of a reply to `request`. RTU has no more to go by.
    pub fn answers(&self, request: &Self) -> bool {
        let fits = match request.as_read() {
            _ if self.function & EXCEPTION != 0 => self.data.len() == 1,
            Some(read) => self.data.len() == 1 + 2 * usize::from(read.count),
            None => Some(&self.data[..]) == request.data.get(..4),
        };
        fits && self.unit == request.unit && self.function & !EXCEPTION == request.function
    }

    pub fn to_bytes(&self, is_tcp: bool) -> Vec<u8> {
        let body_bytes = 2 + self.data.len();
        let mut bytes = Vec::with_capacity(TCP_HEADER_BYTES + body_bytes);
        if is_tcp {
            bytes.extend(to_bytes(&[self.transaction_id, 0, body_bytes as u16]));
        }
        bytes.extend([self.unit, self.function].iter().chain(&self.data));
        if !is_tcp {
            bytes.extend(MODBUS.checksum(&bytes).to_le_bytes());
        }
        bytes
    }
}

/// What the start of some bytes is.
pub(super) enum Start {
    NoFrame,
    Unfinished,
    Frame(usize),
}
