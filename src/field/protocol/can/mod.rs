//! `protocol = "can"`: frames from SocketCAN, from an slcan adapter or from a log.

mod decoder;
pub mod log;
mod node;
mod slcan;
mod slcan_setup;
#[cfg(test)]
mod tests;

pub use decoder::Decoder;
pub use node::{Node, request};
pub use slcan::{SlcanProtocol, from_slcan, to_slcan};
pub use slcan_setup::LEAVE_SILENT_MODE;

use crate::profile::{MAX_CAN_ID as MAX_EXTENDED_ID, MAX_STANDARD_ID};

/// A frame. Profiles without a mask do not tell an 11-bit id from the equal 29-bit one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CanFrame {
    pub id: u32,
    pub is_extended: bool,
    /// It asks for a frame with its id. Its data is not sent, and only gives the length.
    pub is_remote: bool,
    pub data: heapless::Vec<u8, 64>,
}

impl CanFrame {
    /// `None` for more than 64 bytes.
    pub fn new(id: u32, data: &[u8]) -> Option<Self> {
        Some(Self {
            id,
            is_extended: id > MAX_STANDARD_ID,
            is_remote: false,
            data: data.try_into().ok()?,
        })
    }
}

/// The bytes of a CAN FD frame, by its data length code (ISO 11898-1).
const FD_LENGTHS: [usize; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 20, 24, 32, 48, 64];
