//! One frame of a [`Framing`], before any escaping: its size, its checksum, and how to make one.

use super::format::{Head, agree};
use crate::profile::{Framing, Length, Slot};

/// What the start of some bytes is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    NoFrame,
    /// Too few bytes to tell.
    Unfinished,
    /// The header of a frame of this many bytes.
    Frame(usize),
}

fn number(framing: &Framing, slot: Slot, frame: &[u8]) -> u32 {
    framing.byte_order.read(&frame[slot.range()]) as u32
}

/// `frame` holds a whole header.
pub fn head(framing: &Framing, frame: &[u8]) -> Head {
    Head {
        address: framing.address.map(|slot| frame[slot.byte]),
        id: framing.id.map(|slot| number(framing, slot, frame)),
        sequence: framing.sequence.map_or(0, |slot| number(framing, slot, frame)),
    }
}

/// Where the header does not tell a frame's size, it is taken to be all of `bytes`.
pub fn start(framing: &Framing, bytes: &[u8]) -> Start {
    if !agree(bytes, &framing.sync) {
        return Start::NoFrame;
    }
    if bytes.len() < framing.header_bytes {
        return Start::Unfinished;
    }
    let payload_bytes = match framing.length {
        Length::Counted { slot, extra } => {
            (number(framing, slot, bytes) as usize).checked_sub(extra)
        }
        Length::Fixed { .. } => framing.fixed_bytes(head(framing, bytes).id.unwrap_or(0)),
        Length::Delimited => bytes.len().checked_sub(framing.overhead()),
    };
    match payload_bytes {
        Some(bytes) if bytes <= framing.max_payload_bytes() => {
            Start::Frame(framing.overhead() + bytes)
        }
        _ => Start::NoFrame,
    }
}

/// The payload, if `frame` is exactly one frame with a good checksum and trailer.
pub fn payload<'a>(framing: &Framing, frame: &'a [u8]) -> Option<&'a [u8]> {
    if start(framing, frame) != Start::Frame(frame.len()) {
        return None;
    }
    let checked = frame.strip_suffix(&framing.trailer[..])?;
    let (body, sent) = checked.split_at(checked.len() - framing.checksum.bytes());
    let expected = framing.checksum.of(&body[framing.checksum_from..]);
    (framing.checksum_order.read(sent) == expected).then(|| &body[framing.header_bytes..])
}

/// A payload that is shorter than its fixed length is filled up with zeros.
pub fn build(framing: &Framing, head: Head, payload: &[u8]) -> Vec<u8> {
    let mut frame = framing.sync.clone();
    frame.resize(framing.header_bytes, 0);
    let id = head.id.unwrap_or(0);
    let mut put = |slot: Option<Slot>, number: u32| {
        if let Some(slot) = slot {
            framing.byte_order.write(number.into(), &mut frame[slot.range()]);
        }
    };
    put(framing.id, id);
    put(framing.sequence, head.sequence);
    if let Length::Counted { slot, extra } = framing.length {
        put(Some(slot), (payload.len() + extra) as u32);
    }
    frame.extend(payload);
    let payload_bytes = payload.len().max(framing.fixed_bytes(id).unwrap_or(0));
    frame.resize(framing.header_bytes + payload_bytes + framing.checksum.bytes(), 0);
    frame.extend(&framing.trailer);
    seal(framing, &mut frame, head.address);
    frame
}

/// Gives a whole frame its address, and the checksum to match.
pub fn seal(framing: &Framing, frame: &mut [u8], address: Option<u8>) {
    if let Some((slot, address)) = framing.address.zip(address) {
        frame[slot.byte] = address;
    }
    let checksum_bytes = framing.checksum.bytes();
    let (body, tail) = frame.split_at_mut(frame.len() - framing.trailer.len() - checksum_bytes);
    let checksum = framing.checksum.of(&body[framing.checksum_from..]);
    framing.checksum_order.write(checksum, &mut tail[..checksum_bytes]);
}
