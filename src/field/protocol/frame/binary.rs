//! The [`Format`] of `[frame]`. It finds frames by their length, delimiter and checksum, and never
//! by silence alone.

use std::collections::BTreeMap;

use super::codec::{self, Start};
use super::escaping;
use super::format::{Format, Head, Item, Search, Side, agree};
use crate::config::Device;
use crate::field::payload::least_bytes;
use crate::profile::{Checksum, Escape, Framing, Length, MessageSpec, Request, WriteMethod};

pub struct Binary {
    side: Side,
    incoming: Framing,
    outgoing: Framing,
    /// The shortest payload of each id that the devices' profiles have.
    least_bytes: BTreeMap<Option<u32>, usize>,
}

impl Binary {
    pub fn new(framing: &Framing, side: Side, devices: &[&Device]) -> Self {
        let mut least = BTreeMap::new();
        let mut note = |id: u32, bytes: usize| {
            let known = least.entry(framing.id.map(|_| id)).or_insert(bytes);
            *known = bytes.min(*known);
        };
        for Device { profile, .. } in devices {
            for spec in profile.spoken().iter().filter(|spec| !spec.is_stack) {
                note(spec.id, least_bytes(spec));
            }
            for setting in &profile.settings {
                if let WriteMethod::Frame { id, data, ack } = &setting.method {
                    note(*id, data.len());
                    note(ack.id, ack.byte + setting.field.size);
                }
            }
        }
        let (incoming, outgoing) = match side {
            Side::Gateway => (framing.clone(), framing.of_requests()),
            Side::Device => (framing.of_requests(), framing.clone()),
        };
        Self { side, incoming, outgoing, least_bytes: least }
    }

    fn request_offset(&self) -> u8 {
        self.incoming.address.map_or(0, |slot| slot.request_offset)
    }

    fn is_unchecked(&self) -> bool {
        self.incoming.checksum == Checksum::None
    }

    /// `frame` is intact.
    fn item(&self, frame: &[u8]) -> Item {
        let head = codec::head(&self.incoming, frame);
        match self.side {
            Side::Gateway if self.incoming.is_request(frame) => Item::Request,
            Side::Gateway => Item::Frame(head),
            Side::Device => {
                let address = head.address.map(|it| it.wrapping_sub(self.request_offset()));
                Item::Frame(Head { address, ..head })
            }
        }
    }

    /// The shortest payload that an intact frame should have, if its id is known.
    fn least_for(&self, frame: &[u8]) -> Option<usize> {
        self.least_bytes.get(&codec::head(&self.incoming, frame).id).copied()
    }

    /// For frames whose header tells their size.
    ///
    /// Noise can look like a header with a huge length, and the good frames behind it must not wait.
    /// A payload can look like a frame, and must not be taken for one. So a header is waited for only
    /// if it is believable; any other is given up as soon as an intact frame ends inside it.
    fn find_sized(&self, search: &mut Search<'_>) -> Option<(Item, usize)> {
        let (framing, bytes) = (&self.incoming, search.bytes);
        let is_noise = |bytes: &&[u8]| {
            codec::start(framing, bytes) == Start::NoFrame
                && !search.requests.iter().any(|request| agree(request, bytes))
        };
        let noise = (0..bytes.len()).map(|at| &bytes[at..]).take_while(is_noise).count();
        if noise > 0 {
            return Some((Item::Noise, noise));
        }
        let Start::Frame(size) = codec::start(framing, bytes) else { return None };
        let id = codec::head(framing, bytes).id;
        let is_believable = match framing.length {
            Length::Fixed { .. } => self.least_for(bytes).is_some(),
            _ => id.is_none_or(|id| (search.believable)(id, size - framing.overhead())),
        };
        let is_trusted = is_believable && !search.is_idle;
        // Without a checksum, any bytes after a sync would pass for an inner frame.
        let is_decided_by_end = self.is_unchecked() && is_believable && bytes.len() >= size;
        if !is_trusted && !is_decided_by_end && self.hides_a_frame(bytes, size) {
            return Some((Item::Noise, 1));
        }
        let (frame, after) = bytes.split_at_checked(size)?;
        let Some(payload) = codec::payload(framing, frame) else {
            // The length may be what is wrong, so the next frame can start anywhere.
            return Some((Item::BadChecksum, 1));
        };
        // A frame that was cut has the next one's sync in it. A whole one is followed by a sync.
        if self.is_unchecked() && (1..size).any(|at| agree(&frame[at..], &framing.sync)) {
            let starts = || search.requests.iter().chain([&framing.sync]);
            if !starts().any(|start| agree(after, start)) {
                return Some((Item::Noise, 1));
            } else if !search.is_idle && !starts().any(|start| after.starts_with(start)) {
                return None;
            }
        }
        search.payload.extend(payload);
        Some((self.item(frame), size))
    }

    /// Looks only at bytes before the frame's last, so the answer is the same however they came.
    fn hides_a_frame(&self, bytes: &[u8], size: usize) -> bool {
        let (framing, bytes) = (&self.incoming, &bytes[..bytes.len().min(size - 1)]);
        (1..bytes.len()).map(|at| &bytes[at..]).any(|inner| match codec::start(framing, inner) {
            Start::Frame(size) => {
                inner.get(..size).and_then(|it| codec::payload(framing, it)).is_some()
            }
            _ => false,
        })
    }

    /// For frames that end at a terminator, which their payload may hold too.
    fn find_terminated(&self, search: &mut Search<'_>) -> Option<(Item, usize)> {
        let (framing, bytes) = (&self.incoming, search.bytes);
        let longest = framing.overhead() + framing.max_payload_bytes();
        let follows_frame = |at: usize| at == 0 || bytes[..at].ends_with(&framing.trailer);
        let is_frame = |start: usize, end: usize| {
            let frame = &bytes[start..end];
            let may_start = !framing.sync.is_empty() || follows_frame(start);
            let payload = may_start.then(|| codec::payload(framing, frame)).flatten();
            payload.is_some_and(|payload| match self.least_for(frame) {
                _ if search.requests.iter().any(|request| request == frame) => true,
                Some(least) if start == 0 && !search.is_in_step && framing.sync.is_empty() => {
                    payload.len() == least || (payload.len() > least && !self.is_unchecked())
                }
                Some(least) => payload.len() >= least,
                None => start == 0,
            })
        };
        for end in *search.searched + 1..=bytes.len() {
            if !bytes[..end].ends_with(&framing.trailer) {
                continue;
            }
            // The latest start, since an earlier one may be that of a frame that was cut.
            match (end.saturating_sub(longest)..end).rfind(|&start| is_frame(start, end)) {
                Some(0) => {
                    search.payload.extend(codec::payload(framing, &bytes[..end])?);
                    return Some((self.item(bytes), end));
                }
                Some(start) if follows_frame(start) && bytes.starts_with(&framing.sync) => {
                    return Some((Item::BadChecksum, start));
                }
                Some(start) => return Some((Item::Noise, start)),
                None if end > 2 * longest => return Some((Item::Noise, longest)),
                None => {}
            }
        }
        *search.searched = bytes.len();
        (bytes.len() > 2 * longest).then_some((Item::Noise, longest))
    }

    /// For frames whose delimiter stands nowhere else.
    fn find_escaped(&self, escape: Escape, search: &mut Search<'_>) -> Option<(Item, usize)> {
        let (framing, bytes, frame) = (&self.incoming, search.bytes, &mut *search.payload);
        let delimiter = escaping::delimiter(framing, escape);
        let opens = escaping::opens_with_delimiter(framing, escape);
        // Escaping can double each byte.
        let longest = 2 * (framing.overhead() + framing.max_payload_bytes()) + 2;
        let Some(last) = (usize::from(opens).max(*search.searched)..bytes.len())
            .find(|&at| bytes[at] == delimiter)
        else {
            *search.searched = bytes.len();
            // What is left is still too long to pass for a frame.
            return (bytes.len() > 2 * longest).then_some((Item::Noise, longest));
        };
        if last <= 1 && bytes[0] == delimiter {
            return Some((Item::Padding, 1));
        }
        let line = &bytes[..=last];
        // The delimiter after damaged bytes may be the one that opens the next frame.
        let damaged = if opens { last } else { line.len() };
        let is_readable =
            line.len() <= longest && escaping::unwrap(framing, escape, line, frame).is_some();
        if !is_readable || codec::start(framing, frame) != Start::Frame(frame.len()) {
            return Some((Item::Noise, damaged));
        }
        let Some(size) = codec::payload(framing, frame).map(<[u8]>::len) else {
            return Some((Item::BadChecksum, damaged));
        };
        // Without a checksum, only its size shows that a frame has lost some of its bytes.
        let has_start = search.is_in_step || bytes[0] == delimiter;
        let is_whole = |least| size == least || (size > least && has_start);
        if self.is_unchecked() && !self.least_for(frame).is_none_or(is_whole) {
            return Some((Item::Noise, damaged));
        }
        let item = self.item(frame);
        frame.drain(..framing.header_bytes);
        frame.truncate(size);
        Some((item, line.len()))
    }
}

impl Format for Binary {
    fn find(&self, search: &mut Search<'_>) -> Option<(Item, usize)> {
        match (self.incoming.escape, &self.incoming.length) {
            (Some(escape), _) => self.find_escaped(escape, search),
            (None, Length::Delimited) => self.find_terminated(search),
            (None, _) => self.find_sized(search),
        }
    }

    fn build(&self, head: Head, payload: &[u8]) -> Vec<u8> {
        let offset = if self.side == Side::Gateway { self.request_offset() } else { 0 };
        let head = Head { address: head.address.map(|it| it.wrapping_add(offset)), ..head };
        escaping::wrap(&self.outgoing, codec::build(&self.outgoing, head, payload))
    }

    fn request(&self, spec: &MessageSpec, address: u8) -> Option<Vec<u8>> {
        let framing = if self.side == Side::Gateway { &self.outgoing } else { &self.incoming };
        let address = Some(address.wrapping_add(self.request_offset()));
        let frame = match spec.request.as_ref()? {
            Request::Frame { id, payload } => codec::build(
                framing,
                Head { address, id: id.or(Some(spec.id)), sequence: 0 },
                payload,
            ),
            Request::Bytes(bytes) => {
                let mut frame = Vec::new();
                match framing.escape {
                    Some(escape) => drop(escaping::unwrap(framing, escape, bytes, &mut frame)),
                    None => frame.clone_from(bytes),
                }
                // Bytes that are no intact frame have no known place for an address.
                if framing.address.is_none() || codec::payload(framing, &frame).is_none() {
                    return Some(bytes.clone());
                }
                codec::seal(framing, &mut frame, address);
                frame
            }
            Request::Remote => return None,
        };
        Some(escaping::wrap(framing, frame))
    }
}
