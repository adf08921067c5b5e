//! Victron's VE.Direct text protocol.
//!
//! Each field is CR LF, a label, a tab and a value. A block ends with the field `Checksum`, whose one
//! byte makes the block's sum 0. Messages of the HEX protocol may stand anywhere, even within a field.

use super::{Entry, Outcome, Splitter};

const LAST_LABEL: &[u8] = b"\r\nChecksum\t";
/// Blocks open with one of these: any device's first, and a battery monitor's history.
const FIRST_LABELS: [&[u8]; 2] = [b"\r\nPID\t", b"\r\nH1\t"];
/// A block has at most 22 fields of 45 bytes.
const MAX_BLOCK_BYTES: usize = 1024;

/// Splits a stream into blocks.
#[derive(Default)]
pub struct Blocks {
    /// Without the HEX messages.
    text: Vec<u8>,
    is_in_hex: bool,
    is_finished: bool,
}

impl Splitter for Blocks {
    fn push(&mut self, byte: u8) -> Option<Outcome<'_>> {
        if std::mem::take(&mut self.is_finished) {
            self.text.clear();
        }
        // The checksum may be any byte, also the colon that otherwise opens a HEX message.
        if self.text.ends_with(LAST_LABEL) {
            self.text.push(byte);
            self.is_finished = true;
            return Some(self.finish());
        }
        if byte == b':' || (self.is_in_hex && byte.is_ascii_hexdigit()) {
            self.is_in_hex = true;
            return None;
        }
        // A HEX message ends with LF, for which some chargers send 0xFE. A CR is the text's.
        if std::mem::take(&mut self.is_in_hex) && byte != b'\r' {
            return None;
        }
        self.text.push(byte);
        if self.text.len() < 2 * MAX_BLOCK_BYTES {
            return None;
        }
        self.text.drain(..MAX_BLOCK_BYTES);
        Some(Outcome { noise: MAX_BLOCK_BYTES, ..Outcome::default() })
    }
}

impl Blocks {
    /// One in 256 damaged blocks has the right sum, so few starts are tried, and the text must be
    /// well-formed too.
    fn finish(&self) -> Outcome<'_> {
        let text = &self.text[..];
        let opens_block = |&at: &usize| FIRST_LABELS.iter().any(|it| text[at..].starts_with(it));
        let first_line = (0..text.len()).find(|&at| text[at..].starts_with(b"\r\n"));
        for start in first_line.into_iter().chain((0..text.len()).rfind(opens_block)) {
            if let Some(entries) = entries(&text[start..]) {
                return Outcome { noise: start, is_damaged: false, entries };
            }
        }
        Outcome { is_damaged: true, ..Outcome::default() }
    }
}

fn sum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_add(byte))
}

/// `None` unless the block is intact.
fn entries(block: &[u8]) -> Option<Vec<Entry<'_>>> {
    let fields = block.split_last()?.1.strip_suffix(LAST_LABEL).filter(|_| sum(block) == 0)?;
    let is_printable = |text: &str| text.bytes().all(|it| (b' '..=b'~').contains(&it));
    let mut entries: Vec<Entry<'_>> = Vec::new();
    for field in str::from_utf8(fields).ok()?.split("\r\n").filter(|it| !it.is_empty()) {
        let (key, value) = field.split_once('\t')?;
        // A label stands twice where two blocks have run together.
        if !is_printable(key) || !is_printable(value) || entries.iter().any(|it| it.key == key) {
            return None;
        }
        entries.push(Entry { key, value, unit: None });
    }
    Some(entries)
}

/// A block of these fields, each of which opens with CR LF.
pub fn seal(fields: &[u8]) -> Vec<u8> {
    let mut block = [fields, LAST_LABEL].concat();
    block.push(sum(&block).wrapping_neg());
    block
}
