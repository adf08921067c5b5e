//! `[can]`: which bits of an id name the message, and which the device.

use serde::Deserialize;
use toml::Spanned;

use crate::source::{ConfigError, Source};

/// A base identifier has 11 bits, and an extended one 29 (ISO 11898-1).
pub const MAX_STANDARD_ID: u32 = 0x7FF;
pub const MAX_CAN_ID: u32 = (1 << 29) - 1;
/// Marks a 29-bit id in a pattern.
const EXTENDED: u32 = 1 << 31;

/// How the ids of a profile are matched with those on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CanIds {
    mask: u32,
    /// Where a device puts its own address.
    pub address: Option<Bits>,
    /// Where the address goes in a frame for the device.
    pub destination: Option<Bits>,
    /// A DBC file's ids are taken for J1939's, but only for a device that is given an address.
    is_database: bool,
}

/// Some bits of an id, from `bit` upwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bits {
    bit: u8,
    #[serde(default = "eight")]
    bits: u8,
}

fn eight() -> u8 {
    8
}

impl Bits {
    pub fn max(self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }

    pub fn mask(self) -> u32 {
        u32::from(self.max()) << self.bit
    }

    pub fn take(self, id: u32) -> u8 {
        (id >> self.bit) as u8 & self.max()
    }
}

/// The ids that have `value` in the bits of `mask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdPattern {
    pub mask: u32,
    pub value: u32,
}

impl IdPattern {
    pub fn whole(id: u32) -> Self {
        Self { mask: MAX_CAN_ID, value: id }
    }

    /// The one pattern with this mask that a frame matches.
    pub fn of_frame(id: u32, is_extended: bool, mask: u32) -> Self {
        Self { mask, value: (id | if is_extended { EXTENDED } else { 0 }) & mask }
    }

    pub fn without(self, bits: u32) -> Self {
        Self { mask: self.mask & !bits, value: self.value & !bits }
    }

    pub fn overlaps(self, other: Self) -> bool {
        (self.value ^ other.value) & self.mask & other.mask == 0
    }
}

impl CanIds {
    pub const WHOLE: Self =
        Self { mask: MAX_CAN_ID, address: None, destination: None, is_database: false };
    /// The priority is left out, and the low byte is the source (SAE J1939-21).
    pub const DATABASE: Self = Self {
        mask: 0x03FF_FF00,
        address: Some(Bits { bit: 0, bits: 8 }),
        destination: None,
        is_database: true,
    };

    fn for_id(self, id: u32, address: Option<u8>) -> Self {
        if !self.is_database {
            return self;
        }
        let [_, format, destination, _] = id.to_be_bytes();
        match address {
            Some(_) if id <= MAX_STANDARD_ID => Self::WHOLE,
            // Below 240 a message has a destination, for which a DBC file writes 0xFE to mean any.
            Some(_) if format < 240 && destination == 0xFE => Self { mask: 0x03FF_0000, ..self },
            Some(_) => self,
            None => Self::WHOLE,
        }
    }

    /// The bits of a profile's `id` that name the device at `address`.
    pub fn address_in(self, id: u32, address: Option<u8>) -> Option<Bits> {
        self.for_id(id, address).address
    }

    /// The frames that are the message `id` of the device at `address`. Without an address, the
    /// device has the one that stands in `id`.
    pub fn pattern(self, id: u32, address: Option<u8>) -> IdPattern {
        let ids = self.for_id(id, address);
        if ids == Self::WHOLE {
            return IdPattern::whole(id);
        }
        let mask = ids.mask | ids.address.map_or(0, Bits::mask) | EXTENDED;
        IdPattern::of_frame(self.sent_by(id, address), id > MAX_STANDARD_ID, mask)
    }

    /// `id` as the device at `address` sends it.
    pub fn sent_by(self, id: u32, address: Option<u8>) -> u32 {
        put(id, self.address_in(id, address), address)
    }

    /// `id` as it is sent to the device at `address`.
    pub fn sent_to(self, id: u32, address: Option<u8>) -> u32 {
        put(id, self.destination, address)
    }
}

fn put(id: u32, place: Option<Bits>, address: Option<u8>) -> u32 {
    match place.zip(address) {
        Some((place, address)) => id & !place.mask() | u32::from(address) << place.bit,
        None => id,
    }
}

/// The `[can]` table as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    id_mask: Option<u32>,
    address: Option<Bits>,
    destination: Option<Bits>,
}

pub fn resolve(table: Option<&Spanned<Table>>, source: &Source) -> Result<CanIds, ConfigError> {
    let Some(written) = table else { return Ok(CanIds::WHOLE) };
    let &Table { id_mask, address, destination } = written.get_ref();
    let mask = id_mask.unwrap_or(MAX_CAN_ID);
    let is_outside = |it: Bits| !(1..=8).contains(&it.bits) || it.bit > 29 - it.bits;
    let problem = if !(1..=MAX_CAN_ID).contains(&mask) {
        "id_mask must be 1 to 0x1FFFFFFF"
    } else if address.into_iter().chain(destination).any(is_outside) {
        "an address has 1 to 8 bits, within the 29 of an id"
    } else if destination.is_some_and(|it| address.is_none_or(|own| own.bits > it.bits)) {
        "destination needs address too, and at least as many bits"
    } else {
        return Ok(CanIds { mask, address, destination, is_database: false });
    };
    Err(source.error(written, problem))
}
