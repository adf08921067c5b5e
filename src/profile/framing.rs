//! `[frame]`: a vendor's private serial framing, as data.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::mixed::{Bytes, Mixed, number_in_key};
use super::{ByteOrder, Checksum};
use crate::source::{ConfigError, Source};

/// Bounds the parser's buffer, whatever a length field says.
const MAX_PAYLOAD_BYTES: usize = 4096;
/// A terminator may also stand in a payload, so each is tried as an end. This bounds that work.
const MAX_TERMINATED_BYTES: usize = 255;
const MAX_HEADER_BYTES: usize = 64;

/// `sync | the rest of the header | payload | checksum | trailer`, before any escaping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Framing {
    pub sync: Vec<u8>,
    /// Takes the place of `sync` in a frame for the device.
    pub request_sync: Vec<u8>,
    pub escape: Option<Escape>,
    pub address: Option<AddressSlot>,
    pub id: Option<Slot>,
    pub sequence: Option<Slot>,
    pub length: Length,
    pub header_bytes: usize,
    pub checksum: Checksum,
    /// The checksum covers the bytes from here to the payload's end.
    pub checksum_from: usize,
    pub checksum_order: ByteOrder,
    /// Of the id, the sequence and the length.
    pub byte_order: ByteOrder,
    pub trailer: Vec<u8>,
}

/// What tells the size of a payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Length {
    /// A number in the header, which counts `extra` bytes beside the payload.
    Counted { slot: Slot, extra: usize },
    /// The id, or else it is `other`.
    Fixed { by_id: BTreeMap<u32, usize>, other: Option<usize> },
    /// The frame ends at its trailer, or at the delimiter of its escaping.
    Delimited,
}

/// How a frame is recoded, so that its delimiter cannot stand within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Escape {
    Hdlc,
    Slip,
    Cobs,
    /// Between `sync` and the trailer, each byte is two hex digits.
    Hex,
}

/// Where a number stands in the header, counted from the first sync byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slot {
    pub byte: usize,
    #[serde(default = "one")]
    pub size: usize,
}

/// The header's byte that tells the devices of one line apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddressSlot {
    pub byte: usize,
    /// What a request adds to the device's address.
    #[serde(default)]
    pub request_offset: u8,
}

fn one() -> usize {
    1
}

impl Slot {
    pub fn range(self) -> std::ops::Range<usize> {
        self.byte..self.byte.saturating_add(self.size)
    }

    pub fn max(self) -> u32 {
        u32::MAX >> (32 - 8 * self.size)
    }
}

impl Framing {
    /// Whether an intact frame's address shows it to be a master's.
    pub fn is_request(&self, frame: &[u8]) -> bool {
        self.address.is_some_and(|it| it.request_offset > 0 && frame[it.byte] > it.request_offset)
    }

    /// The framing of what is sent to the device.
    pub fn of_requests(&self) -> Self {
        Self { sync: self.request_sync.clone(), ..self.clone() }
    }

    /// The size of the payload of `id`, if the framing fixes it.
    pub fn fixed_bytes(&self, id: u32) -> Option<usize> {
        let Length::Fixed { by_id, other } = &self.length else { return None };
        by_id.get(&id).copied().or(*other)
    }

    pub fn max_payload_bytes(&self) -> usize {
        match &self.length {
            Length::Counted { slot, extra } => {
                (slot.max() as usize).saturating_sub(*extra).min(MAX_PAYLOAD_BYTES)
            }
            Length::Fixed { by_id, other } => {
                by_id.values().chain(other).copied().max().unwrap_or(0)
            }
            Length::Delimited if self.escape.is_some() => MAX_PAYLOAD_BYTES,
            Length::Delimited => MAX_TERMINATED_BYTES,
        }
    }

    /// The bytes of a frame beside its payload.
    pub fn overhead(&self) -> usize {
        self.header_bytes + self.checksum.bytes() + self.trailer.len()
    }

    fn slots(&self) -> Vec<Slot> {
        let address = self.address.map(|slot| Slot { byte: slot.byte, size: 1 });
        let length = if let Length::Counted { slot, .. } = self.length { Some(slot) } else { None };
        let mut slots: Vec<Slot> =
            [address, self.id, self.sequence, length].into_iter().flatten().collect();
        slots.sort_by_key(|slot| slot.byte);
        slots
    }

    fn least_header_bytes(&self) -> usize {
        self.slots().iter().map(|slot| slot.range().end).max().unwrap_or(self.sync.len())
    }

    fn problem(&self) -> Option<&'static str> {
        let slots = self.slots();
        let is_delimited = self.escape.is_some() || self.length == Length::Delimited;
        Some(if self.sync.is_empty() && !is_delimited && self.checksum.bytes() < 2 {
            "sync needs at least one byte, unless frames have an escape, a terminator or a checksum of 16 bits"
        } else if self.request_sync.len() != self.sync.len() {
            "request_sync must be as long as sync"
        } else if slots.iter().any(|slot| !(1..=4).contains(&slot.size)) {
            "the size of id, sequence and length must be 1 to 4"
        } else if slots.first().is_some_and(|slot| slot.byte < self.sync.len())
            || slots.windows(2).any(|pair| pair[0].range().end > pair[1].byte)
        {
            "sync, address, id, sequence and length overlap; bytes count from 0 at the first sync byte"
        } else if !(self.least_header_bytes()..=MAX_HEADER_BYTES).contains(&self.header_bytes) {
            "header must hold id, sequence and length, in at most 64 bytes"
        } else if self.checksum_from > self.header_bytes {
            "checksum_from must not lie beyond the header"
        } else if self.trailer.is_empty()
            && self.escape.map_or(is_delimited, |escape| escape == Escape::Hex)
        {
            "these frames need a terminator of at least one byte"
        } else {
            return None;
        })
    }
}

/// The `[frame]` table as it is written.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    sync: Option<Bytes>,
    request_sync: Option<Bytes>,
    escape: Option<Escape>,
    address: Option<AddressSlot>,
    id: Option<Mixed<Slot>>,
    sequence: Option<Slot>,
    length: Option<Mixed<Slot>>,
    #[serde(default)]
    lengths: BTreeMap<String, i64>,
    #[serde(default)]
    length_extra: usize,
    header: Option<usize>,
    checksum: Option<Checksum>,
    checksum_from: Option<usize>,
    checksum_order: Option<ByteOrder>,
    byte_order: Option<ByteOrder>,
    trailer: Option<Bytes>,
    terminator: Option<Bytes>,
}

impl Table {
    fn is_delimited(&self) -> bool {
        self.escape.is_some() || self.terminator.is_some()
    }

    fn length(&self, default: Slot) -> Result<Length, &'static str> {
        let extra = self.length_extra;
        let payload = |length: i64| {
            let bytes = usize::try_from(length).ok().and_then(|it| it.checked_sub(extra));
            bytes.filter(|&it| it <= MAX_PAYLOAD_BYTES).ok_or("a payload has 0 to 4096 bytes")
        };
        let mut by_id = BTreeMap::new();
        for (key, &length) in &self.lengths {
            let id = number_in_key(key).and_then(|id| u32::try_from(id).ok());
            by_id.insert(id.ok_or("lengths is by id, as in { 0x01 = 8 }")?, payload(length)?);
        }
        Ok(match self.length {
            Some(Mixed::Number(length)) => Length::Fixed { by_id, other: Some(payload(length)?) },
            None if !by_id.is_empty() => Length::Fixed { by_id, other: None },
            None if self.is_delimited() => Length::Delimited,
            None => Length::Counted { slot: default, extra },
            Some(Mixed::Table(slot)) if by_id.is_empty() => Length::Counted { slot, extra },
            Some(Mixed::Table(_)) => return Err("lengths is for frames with no length field"),
            Some(_) => {
                return Err(
                    "length is like { byte = 3 }, or the bytes of each payload; for frames with neither, give terminator or escape",
                );
            }
        })
    }

    /// What is left out is as in the board's own frames: `AA 55 | id | sequence | length`.
    fn framing(&self) -> Result<Framing, &'static str> {
        let board_sync = || if self.is_delimited() { Vec::new() } else { vec![0xAA, 0x55] };
        let sync = self.sync.clone().map_or_else(board_sync, |it| it.0);
        let after_sync = |bytes| Slot { byte: sync.len() + bytes, size: 1 };
        let id = match &self.id {
            None => Some(after_sync(0)),
            Some(Mixed::Table(slot)) => Some(*slot),
            Some(Mixed::Text(text)) if text == "none" => None,
            Some(_) => return Err("id is like { byte = 2 }, or \"none\""),
        };
        if self.trailer.is_some() && self.terminator.is_some() {
            return Err("a terminator is a trailer that ends the frame; give only one of them");
        }
        let length = self.length(after_sync(2))?;
        let has_board_header =
            self.id.is_none() && self.length.is_none() && matches!(length, Length::Counted { .. });
        let byte_order = self.byte_order.unwrap_or(ByteOrder::Little);
        let mut framing = Framing {
            request_sync: self.request_sync.clone().map_or_else(|| sync.clone(), |it| it.0),
            escape: self.escape,
            address: self.address,
            id,
            sequence: self.sequence.or(has_board_header.then(|| after_sync(1))),
            length,
            header_bytes: 0,
            checksum: self.checksum.unwrap_or(Checksum::Modbus),
            checksum_from: self.checksum_from.unwrap_or(sync.len()),
            checksum_order: self.checksum_order.unwrap_or(byte_order),
            byte_order,
            trailer: self.trailer.clone().or(self.terminator.clone()).unwrap_or_default().0,
            sync,
        };
        framing.header_bytes = self.header.unwrap_or(framing.least_header_bytes());
        framing.problem().map_or(Ok(framing), Err)
    }
}

pub fn resolve(table: Option<&Spanned<Table>>, source: &Source) -> Result<Framing, ConfigError> {
    let span = table.map_or(0..0, Spanned::span);
    let default = Table::default();
    table.map_or(&default, Spanned::get_ref).framing().map_err(|why| source.error_at(span, why))
}
