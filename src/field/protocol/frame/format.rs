//! What differs between the serial formats in which a frame names its device and its message.

use crate::field::Fault;
use crate::profile::MessageSpec;

/// Which end of the line a format is used at. Each reads what the other writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Gateway,
    Device,
}

/// What a frame says beside its payload. Not every format has each of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub address: Option<u8>,
    pub id: Option<u32>,
    pub sequence: u32,
}

/// The bytes that have not been used yet, and what is known about them.
pub struct Search<'a> {
    pub bytes: &'a [u8],
    /// They need not be framed like the replies.
    pub requests: &'a [Vec<u8>],
    /// Nothing has followed for a while.
    pub is_idle: bool,
    /// The bytes begin where a frame can. On a port that was just opened, they may not.
    pub is_in_step: bool,
    /// Whether a header's id and payload length are worth waiting for.
    pub believable: &'a dyn Fn(u32, usize) -> bool,
    /// How many of the bytes the format has already looked through in vain.
    pub searched: &'a mut usize,
    /// It is empty, and takes the payload of a frame that is found.
    pub payload: &'a mut Vec<u8>,
}

/// What the first bytes of a [`Search`] are.
pub enum Item {
    Frame(Head),
    /// An echo, or another master's.
    Request,
    Noise,
    BadChecksum,
    /// They belong on the line and say nothing, as a delimiter between frames does.
    Padding,
}

impl Item {
    pub fn fault(&self, bytes: usize) -> Option<Fault> {
        match self {
            Self::Noise => Some(Fault::Noise(bytes)),
            Self::BadChecksum => Some(Fault::Checksum),
            _ => None,
        }
    }
}

/// Finds and makes the frames of one format.
pub trait Format {
    /// The first item and its size, which is never 0. `None` until more bytes have come.
    fn find(&self, search: &mut Search<'_>) -> Option<(Item, usize)>;

    /// A frame for the other side.
    fn build(&self, head: Head, payload: &[u8]) -> Vec<u8>;

    /// What asks the device at `address` for a message, if anything does.
    fn request(&self, spec: &MessageSpec, address: u8) -> Option<Vec<u8>>;
}

/// Whether two runs of bytes agree as far as both go.
pub fn agree(left: &[u8], right: &[u8]) -> bool {
    left.iter().zip(right).all(|(left, right)| left == right)
}
