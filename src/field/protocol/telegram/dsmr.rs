//! The P1 port of a smart meter: DSMR 2.2 to 5, and its kin in other countries.
//!
//! A telegram is `/` and the meter's name, lines such as `1-0:1.8.1(000123.456*kWh)`, and `!`. From
//! version 4 on, a CRC follows in hex.

use crc::{CRC_16_ARC, Crc};

use super::{Entry, Outcome, Splitter};
use crate::field::hex;

static ARC: Crc<u16> = Crc::<u16>::new(&CRC_16_ARC);
/// A text message alone may have 2,048 characters.
const MAX_TELEGRAM_BYTES: usize = 8192;
const CRC_DIGITS: usize = 4;
/// How many slashes from the end are tried as a telegram's start.
const MAX_STARTS: usize = 4;
/// Only meters that send a CRC state their version.
const VERSION_KEYS: [&str; 2] = ["1-3:0.2.8", "0-0:96.1.4"];
/// The device types of M-Bus (EN 13757), with the keys of the first and the second meter of each.
const MEDIA: [(u8, [&str; 2]); 3] =
    [(GAS, ["gas", "gas2"]), (4, ["heat", "heat2"]), (7, ["water", "water2"])];
const GAS: u8 = 3;
const MAX_CHANNEL: u8 = 8;

/// Splits a stream into telegrams.
#[derive(Default)]
pub struct Telegrams {
    received: Vec<u8>,
    /// Where a CR stands in them that did not come, and so is no noise.
    added: Vec<usize>,
    /// Where the `!` stands in them, once it has come.
    end: Option<usize>,
    /// The telegram that the last entries point into.
    text: String,
    /// Without a CRC: the forms of the last telegram that was taken, and of the last that came.
    taken: Option<Form>,
    last: Option<Form>,
}

/// All that stays the same from one telegram of a meter to the next.
#[derive(Clone, PartialEq)]
struct Form {
    name: String,
    /// The key, the width and the unit of each measurement.
    values: String,
}

impl Form {
    fn of(telegram: &str, entries: &[Entry<'_>]) -> Self {
        let mut values = String::new();
        for Entry { key, value, unit } in entries.iter().filter(|it| it.unit != Some("")) {
            values.push_str(key);
            values.extend(
                value.chars().filter(|&it| it != '-').map(|it| if it == '.' { it } else { '#' }),
            );
            values.extend(*unit);
        }
        Self { name: telegram.lines().next().unwrap_or_default().to_owned(), values }
    }
}

/// Versions 2.2 and 3 send 7 bits with even parity. Read as 8 bits, the parity is the highest.
fn without_parity(byte: u8) -> u8 {
    byte & 0x7F
}

/// How many of the bytes before `end` have come on the line.
fn came_before(end: usize, added: &[usize]) -> usize {
    end - added.partition_point(|&at| at < end)
}

impl Splitter for Telegrams {
    fn lacks_line_end(&self) -> bool {
        self.end.is_some()
    }

    fn push(&mut self, byte: u8) -> Option<Outcome<'_>> {
        let letter = without_parity(byte);
        let last = self.received.last().copied().map(without_parity);
        if let Some(end) = self.end {
            let is_digit = letter.is_ascii_hexdigit();
            self.received.extend(is_digit.then_some(letter));
            // Some meters leave out the CRC's leading zeros.
            if is_digit && self.received.len() <= end + CRC_DIGITS {
                return None;
            }
            let received = std::mem::take(&mut self.received);
            self.received.extend((letter == b'/').then_some(byte));
            self.end = None;
            return Some(self.finish(&received[..=end], &received[end + 1..]));
        }
        if last.is_none() && b"\r\n\0".contains(&letter) {
            return None;
        }
        // An editor may have saved the telegram without its CRs, which the CRC covers.
        if letter == b'\n' && last != Some(b'\r') {
            self.added.push(self.received.len());
            self.received.push(b'\r');
        }
        if letter == b'!' && last == Some(b'\n') {
            self.end = Some(self.received.len());
        }
        self.received.push(byte);
        if self.end.is_some() || self.received.len() < 2 * MAX_TELEGRAM_BYTES {
            return None;
        }
        self.received.drain(..MAX_TELEGRAM_BYTES);
        let noise = came_before(MAX_TELEGRAM_BYTES, &self.added);
        self.added =
            self.added.iter().filter_map(|at| at.checked_sub(MAX_TELEGRAM_BYTES)).collect();
        Some(Outcome { noise, ..Outcome::default() })
    }
}

impl Telegrams {
    /// `bytes` end with the `!`.
    fn finish(&mut self, bytes: &[u8], crc_digits: &[u8]) -> Outcome<'_> {
        let added = std::mem::take(&mut self.added);
        let letters: Vec<u8> = bytes.iter().copied().map(without_parity).collect();
        let mut starts = (0..bytes.len()).rev().filter(|&at| letters[at] == b'/').take(MAX_STARTS);
        if starts.clone().next().is_none() {
            return Outcome { noise: came_before(bytes.len(), &added), ..Outcome::default() };
        }
        let crc = hex::number(crc_digits);
        let start = starts.find(|&at| match crc {
            Some(crc) => {
                [bytes, &letters].iter().any(|it| crc == u32::from(ARC.checksum(&it[at..])))
            }
            None => has_parity(&bytes[at..]) && is_well_formed(&letters[at..]),
        });
        let Some(start) = start else { return Outcome { is_damaged: true, ..Outcome::default() } };
        self.text = letters[start..].iter().copied().map(char::from).collect();
        let mut entries = entries(&self.text);
        if crc.is_none() {
            // Parity cannot show a lost digit, but the width does. A new form counts once it repeats.
            let form = Form::of(&self.text, &entries);
            let is_repeated = self.last.replace(form.clone()).is_some_and(|last| last == form);
            let has_changed =
                self.taken.as_ref().is_some_and(|it| it.name == form.name && *it != form);
            let lacks_crc = entries.iter().any(|entry| VERSION_KEYS.contains(&entry.key));
            if lacks_crc || (has_changed && !is_repeated) {
                return Outcome { is_damaged: true, ..Outcome::default() };
            }
            self.taken = Some(form);
        }
        add_media(&mut entries);
        Outcome { noise: came_before(start, &added), is_damaged: false, entries }
    }
}

/// Whether every byte has even parity, or the port has already taken the parity off.
fn has_parity(bytes: &[u8]) -> bool {
    bytes.is_ascii() || bytes.iter().all(|byte| byte.count_ones() % 2 == 0)
}

/// Without a CRC, only its form shows that a telegram has lost bytes or run into another.
fn is_well_formed(telegram: &[u8]) -> bool {
    let text = str::from_utf8(telegram).unwrap_or_default();
    let is_key = |key: &str| key.bytes().all(|it| it.is_ascii_digit() || b"-:.*".contains(&it));
    let is_group = |group: &str| group.strip_suffix(')').is_some_and(|it| !it.contains(')'));
    let mut keys = Vec::new();
    let mut lines = text.lines().map(|line| line.trim_matches(['\0', ' ']));
    let has_name = lines.next().is_some_and(|name| name.len() > 4 && !name.contains(['(', ')']));
    has_name
        && lines.filter(|line| !["", "!"].contains(line)).all(|line| {
            let Some((key, groups)) = line.split_once('(') else { return false };
            let is_new = key.is_empty() || !keys.contains(&key);
            keys.push(key);
            is_new
                && is_key(key)
                && groups.split('(').all(is_group)
                && !line.contains(char::is_control)
        })
}

/// Each key with its last value. Those before it are times, or earlier values.
fn entries(telegram: &str) -> Vec<Entry<'_>> {
    let mut entries: Vec<Entry<'_>> = Vec::new();
    let mut depth = 0_usize;
    for line in telegram.lines().skip(1).map(|line| line.trim_matches(['\0', ' '])) {
        // Some meters put last month's readings, under the same keys, into an open parenthesis.
        let is_nested = depth > 0;
        depth = (depth + line.matches('(').count()).saturating_sub(line.matches(')').count());
        let Some((key, groups)) = line.split_once('(').filter(|_| !is_nested) else { continue };
        let Some(last) = groups.rsplit('(').next().and_then(|it| it.strip_suffix(')')) else {
            continue;
        };
        let (value, unit) = last.split_once('*').unwrap_or((last, ""));
        match entries.last_mut() {
            // Before version 4, a gas meter's line ends with the unit, and the value has the next.
            Some(earlier) if key.is_empty() => {
                let unit = if unit.is_empty() { earlier.value } else { unit };
                (earlier.value, earlier.unit) = (value, Some(unit));
            }
            _ => entries.push(Entry { key: key.trim_end_matches("*255"), value, unit: Some(unit) }),
        }
    }
    entries
}

/// Adds the readings of the meters on M-Bus under the names of their media, since the channel of
/// each differs from home to home.
fn add_media(entries: &mut Vec<Entry<'_>>) {
    let mut counts = [0; MEDIA.len()];
    for channel in 1..=MAX_CHANNEL {
        let prefix = format!("0-{channel}:");
        let find = |codes: &[&str]| {
            let has_code = |it: &&Entry<'_>| {
                it.key.strip_prefix(&prefix).is_some_and(|it| codes.contains(&it))
            };
            entries.iter().find(has_code).copied()
        };
        let Some(reading) = find(&["24.2.1", "24.2.3", "24.3.0"]) else { continue };
        // A channel that is not in use has an empty id.
        if find(&["96.1.0", "96.1.1"]).is_some_and(|id| id.value.is_empty())
            && reading.unit == Some("")
        {
            continue;
        }
        let kind = find(&["24.1.0"]).map_or(Some(GAS), |it| it.value.parse().ok());
        let Some(medium) = MEDIA.iter().position(|(known, _)| Some(*known) == kind) else {
            continue;
        };
        if let Some(&key) = MEDIA[medium].1.get(counts[medium]) {
            // A meter that has lost its link reads 0, which is no count.
            let is_zero = reading.value.bytes().all(|it| b"0.".contains(&it));
            entries.push(Entry { key, value: if is_zero { "" } else { reading.value }, ..reading });
        }
        counts[medium] += 1;
    }
}

/// A telegram of this text, which opens with `/` and ends with CR LF.
pub fn seal(text: &[u8]) -> Vec<u8> {
    let mut telegram = [text, b"!"].concat();
    telegram.extend(format!("{:04X}\r\n", ARC.checksum(&telegram)).bytes());
    telegram
}
