//! `protocol = "can"`: frames from SocketCAN, from an slcan adapter or from a log.

pub mod candump;
mod slcan;

pub use slcan::{SlcanMachine, to_slcan};

/// A data frame. Profiles do not tell an 11-bit id from the equal 29-bit one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CanFrame {
    pub id: u32,
    pub data: heapless::Vec<u8, 64>,
}

const MAX_STANDARD_ID: u32 = 0x7FF;
const MAX_EXTENDED_ID: u32 = 0x1FFF_FFFF;
