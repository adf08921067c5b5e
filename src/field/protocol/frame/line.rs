//! The [`Format`] of `[line]`: lines of ASCII text with a checksum.

use super::format::{Format, Head, Item, Search, Side};
use crate::profile::line_format::{ChecksumDigits, MAX_LINE_BYTES, unpadded};
use crate::profile::{Checksum, LineFormat, MessageSpec, Request};

pub struct Lines {
    pub format: LineFormat,
    pub side: Side,
}

impl Lines {
    /// What opens the lines that `side` sends.
    fn sync_of(&self, side: Side) -> &[u8] {
        if side == Side::Gateway { &self.format.request_sync } else { &self.format.sync }
    }

    fn incoming_sync(&self) -> &[u8] {
        self.sync_of(if self.side == Side::Gateway { Side::Device } else { Side::Gateway })
    }

    /// `line` is a sync, a text and the checksum's mark.
    fn checksum(&self, line: &[u8], sync: &[u8]) -> u128 {
        let LineFormat { checksum, checksum_mark, covers_sync, covers_mark, .. } = &self.format;
        let start = if *covers_sync { 0 } else { sync.len() };
        checksum.of(&line[start..line.len() - if *covers_mark { 0 } else { checksum_mark.len() }])
    }

    /// The size of the first line, without and with what ends it.
    fn first_line(&self, bytes: &[u8], searched: usize) -> Option<(usize, usize)> {
        let terminator = &self.format.terminator[..];
        let is_line_end = |byte: &u8| b"\r\n".contains(byte);
        // Devices and the programs that save their lines differ in CR and LF, so either will do.
        if terminator.iter().all(is_line_end)
            && self.format.checksum_digits != ChecksumDigits::Bytes
        {
            return (searched..bytes.len())
                .find(|&at| is_line_end(&bytes[at]))
                .map(|at| (at, at + 1));
        }
        let end = (searched + 1..=bytes.len()).find(|&end| bytes[..end].ends_with(terminator))?;
        Some((end - terminator.len(), end))
    }

    /// The text between the sync and the checksum, if `line` opens with the one and the other is right.
    fn checked<'a>(&self, line: &'a [u8]) -> Option<&'a [u8]> {
        let (format, sync) = (&self.format, self.incoming_sync());
        let rest = line.strip_prefix(sync)?;
        if format.checksum == Checksum::None {
            return rest.iter().all(|&it| !it.is_ascii_control() || it == b'\t').then_some(rest);
        }
        let digits =
            |radix| rest.iter().rev().take_while(|&&it| char::from(it).is_digit(radix)).count();
        let size = match format.checksum_digits {
            ChecksumDigits::Bytes => format.checksum.bytes(),
            ChecksumDigits::Hex if format.checksum_mark.is_empty() => 2 * format.checksum.bytes(),
            ChecksumDigits::Hex => digits(16).min(2 * format.checksum.bytes()),
            ChecksumDigits::Decimal => digits(10),
        };
        let (before, sent) = rest.split_at(rest.len().checked_sub(size)?);
        let text = before.strip_suffix(&format.checksum_mark[..])?;
        let expected = self.checksum(&line[..line.len() - size], sync);
        let sent = match format.checksum_digits {
            ChecksumDigits::Bytes => {
                // Voltronic's inverters add 1 to a byte that would pass for a sync or a line's end.
                let is_mark = |byte: u8| b"\r\n".contains(&byte) || sync == [byte];
                let mut pairs =
                    sent.iter().copied().zip(expected.to_be_bytes().into_iter().skip(16 - size));
                let fits = |(sent, own): (u8, u8)| {
                    sent == own || (is_mark(own) && sent == own.wrapping_add(1))
                };
                return pairs.all(fits).then_some(text);
            }
            ChecksumDigits::Hex => u128::from_str_radix(str::from_utf8(sent).ok()?, 16).ok()?,
            ChecksumDigits::Decimal => str::from_utf8(sent).ok()?.parse().ok()?,
        };
        (sent == expected).then_some(text)
    }

    /// A checksum in bytes may hold the terminator. Returns the line's true sizes, as `first_line` does.
    fn with_whole_checksum(
        &self,
        search: &Search<'_>,
        first: (usize, usize),
    ) -> Option<(usize, usize)> {
        let (bytes, terminator, size) = (search.bytes, &self.format.terminator, first.0);
        let is_intact = |size: usize| (0..size).any(|at| self.checked(&bytes[at..size]).is_some());
        if self.format.checksum_digits != ChecksumDigits::Bytes
            || size > MAX_LINE_BYTES
            || is_intact(size)
        {
            return Some(first);
        }
        for size in size + 1..=size + self.format.checksum.bytes() {
            match bytes.get(size..size + terminator.len()) {
                None => return search.is_idle.then_some(first),
                Some(next) if next == terminator && is_intact(size) => {
                    return Some((size, size + next.len()));
                }
                Some(_) => {}
            }
        }
        Some(first)
    }

    /// `None` if the line lacks its id or its address.
    fn head(&self, payload: &[u8]) -> Option<Head> {
        let mut head = Head::default();
        if let Some(place) = &self.format.id {
            head.id = Some(LineFormat::id_of(unpadded(payload.get(place.clone())?)));
        }
        if let Some(field) = &self.format.address {
            let bytes = payload.get(field.byte..field.byte + field.size)?;
            head.address = Some(field.try_take_bits(bytes)?.try_into().ok()?);
        }
        Some(head)
    }

    /// A whole line from `side`. What `head` does not have stays as it is in the payload.
    fn line(&self, side: Side, head: Head, payload: &[u8]) -> Vec<u8> {
        let (format, sync, mut payload) = (&self.format, self.sync_of(side), payload.to_vec());
        if let Some((place, id)) = format.id.clone().zip(head.id) {
            let mut word = format.words.get(&id).cloned().unwrap_or(id.to_string()).into_bytes();
            word.resize(place.len(), 0);
            payload.resize(payload.len().max(place.end), 0);
            payload[place].copy_from_slice(&word);
        }
        if let Some((field, address)) = format.address.as_ref().zip(head.address) {
            payload.resize(payload.len().max(field.byte + field.size), 0);
            field.put_bits(address.into(), &mut payload[field.byte..][..field.size]);
        }
        let mut line = [sync, &format.to_text(&payload)].concat();
        if format.checksum != Checksum::None {
            line.extend(&format.checksum_mark);
            let (checksum, size) = (self.checksum(&line, sync), format.checksum.bytes());
            match format.checksum_digits {
                ChecksumDigits::Hex => {
                    line.extend(format!("{checksum:0digits$X}", digits = 2 * size).bytes())
                }
                ChecksumDigits::Decimal => line.extend(checksum.to_string().bytes()),
                ChecksumDigits::Bytes => line.extend(&checksum.to_be_bytes()[16 - size..]),
            }
        }
        line.extend(&format.terminator);
        line
    }
}

impl Format for Lines {
    fn find(&self, search: &mut Search<'_>) -> Option<(Item, usize)> {
        let (bytes, sync) = (search.bytes, self.incoming_sync());
        let Some((size, end)) = self.first_line(bytes, *search.searched) else {
            *search.searched = bytes.len();
            // What is left is still too long to pass for a line.
            return (bytes.len() > 2 * MAX_LINE_BYTES).then_some((Item::Noise, MAX_LINE_BYTES));
        };
        let (size, end) = self.with_whole_checksum(search, (size, end))?;
        let line = &bytes[..size];
        if line.trim_ascii().is_empty() {
            return Some((Item::Padding, end));
        }
        // The end of a line that began before the port was opened would give wrong values.
        let has_proof = self.format.checksum != Checksum::None
            || !sync.is_empty()
            || self.format.id.as_ref().is_some_and(|place| place.start == 0);
        if size > MAX_LINE_BYTES || !(has_proof || search.is_in_step) {
            return Some((Item::Noise, end));
        }
        let mut starts = (0..size).filter(|&at| match sync {
            [] => line[..at].iter().all(|it| !(b' '..=b'~').contains(it)),
            sync => line[at..].starts_with(sync),
        });
        let has_sync = starts.clone().next().is_some();
        match starts.rfind(|&at| self.checked(&line[at..]).is_some()) {
            Some(0) => {
                self.format.to_payload(self.checked(line)?, search.payload);
                Some((self.head(search.payload).map_or(Item::Noise, Item::Frame), end))
            }
            Some(start) => Some((Item::Noise, start)),
            None if has_sync && self.format.checksum != Checksum::None => {
                Some((Item::BadChecksum, end))
            }
            None => Some((Item::Noise, end)),
        }
    }

    fn build(&self, head: Head, payload: &[u8]) -> Vec<u8> {
        self.line(self.side, head, payload)
    }

    fn request(&self, spec: &MessageSpec, address: u8) -> Option<Vec<u8>> {
        match spec.request.as_ref()? {
            Request::Bytes(bytes) => Some(bytes.clone()),
            Request::Frame { payload, .. } => Some(self.line(
                Side::Gateway,
                Head { address: Some(address), ..Head::default() },
                payload,
            )),
            Request::Remote => None,
        }
    }
}
