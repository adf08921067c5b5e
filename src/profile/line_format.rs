//! `[line]`: a vendor's lines of ASCII text, as data.
//!
//! A line with separators becomes a payload in which each field is padded to [`FIELD_BYTES`]. So a
//! field has a fixed place, and points, arrays, commands and the simulator work as for any frame.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use super::mixed::Bytes;
use super::{ByteOrder, Checksum, Coding, Digits, Field};
use crate::source::{ConfigError, Source};

pub const FIELD_BYTES: usize = 64;
pub const MAX_FIELDS: usize = 256;
pub const MAX_LINE_BYTES: usize = 2048;

/// `sync | fields | checksum_mark | checksum | terminator`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LineFormat {
    pub sync: Vec<u8>,
    pub request_sync: Vec<u8>,
    /// Each of these ends a field. Without any, values stand in fixed columns.
    pub separators: Vec<u8>,
    pub terminator: Vec<u8>,
    /// Where the id and the address stand in the payload.
    pub id: Option<Range<usize>>,
    pub address: Option<Field>,
    pub checksum: Checksum,
    pub checksum_mark: Vec<u8>,
    pub checksum_digits: ChecksumDigits,
    pub covers_sync: bool,
    pub covers_mark: bool,
    /// The profile's ids that are written as text, by their numbers.
    pub words: BTreeMap<u32, String>,
}

/// How a line's checksum is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChecksumDigits {
    #[default]
    Hex,
    Decimal,
    /// As it is, with the high byte first.
    Bytes,
}

impl LineFormat {
    /// The number of the message that a line calls `word`. Catalogs keep it, so it never changes.
    pub fn id_of(word: &[u8]) -> u32 {
        let number = str::from_utf8(word).ok().and_then(|word| word.parse().ok());
        number.unwrap_or_else(|| crc32fast::hash(word) >> 1)
    }

    pub fn max_payload_bytes(&self) -> usize {
        if self.separators.is_empty() { MAX_LINE_BYTES } else { MAX_FIELDS * FIELD_BYTES }
    }

    /// Appends the payload of a line's text.
    pub fn to_payload(&self, text: &[u8], payload: &mut Vec<u8>) {
        if self.separators.is_empty() {
            return payload.extend(text);
        }
        // Spaces also line up columns, so several count as one.
        let is_padding = |field: &&[u8]| field.is_empty() && self.separators == b" ";
        let fields = text.split(|byte| self.separators.contains(byte));
        for field in fields.filter(|it| !is_padding(it)).take(MAX_FIELDS) {
            let start = payload.len();
            payload.extend(field.trim_ascii());
            payload.resize(start + FIELD_BYTES, 0);
        }
    }

    /// The opposite of [`Self::to_payload`].
    pub fn to_text(&self, payload: &[u8]) -> Vec<u8> {
        let Some(&separator) = self.separators.first() else {
            return payload.iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect();
        };
        let fields: Vec<&[u8]> = payload.chunks(FIELD_BYTES).map(unpadded).collect();
        match separator {
            b' ' => fields.iter().map(|&it| if it.is_empty() { b"0" } else { it }).collect(),
            _ => fields,
        }
        .join(&separator)
    }
}

/// A field of a payload, as it stands in the line.
pub fn unpadded(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default().trim_ascii()
}

/// Where the id or the address stands, as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Place {
    field: Option<u8>,
    byte: Option<u8>,
    size: Option<u8>,
    #[serde(default)]
    hex: bool,
}

/// The `[line]` table as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    #[serde(default)]
    sync: Bytes,
    request_sync: Option<Bytes>,
    separator: Option<Bytes>,
    terminator: Option<Bytes>,
    id: Option<Place>,
    address: Option<Place>,
    checksum: Checksum,
    #[serde(default)]
    checksum_mark: Bytes,
    #[serde(default)]
    checksum_digits: ChecksumDigits,
    #[serde(default)]
    checksum_covers_sync: bool,
    #[serde(default)]
    checksum_covers_mark: bool,
}

/// `words` are all the ids that the profile writes as text.
pub fn resolve(
    written: &Spanned<Table>,
    words: &[&str],
    source: &Source,
) -> Result<LineFormat, ConfigError> {
    let (table, fail) = (written.get_ref(), |why| source.error(written, why));
    let separators = table.separator.clone().map_or(b",".to_vec(), |it| it.0);
    let range = |place: &Place| match (place.field, place.byte, place.size) {
        (Some(field), None, _) if !separators.is_empty() => {
            Ok(usize::from(field) * FIELD_BYTES..(usize::from(field) + 1) * FIELD_BYTES)
        }
        (None, Some(byte), Some(size @ 1..=16)) if separators.is_empty() => {
            Ok(byte.into()..usize::from(byte) + usize::from(size))
        }
        _ => Err(fail(
            "id and address are like { field = 0 }, or with separator = \"\" like { byte = 0, size = 2 }",
        )),
    };
    let address = |place: &Place| {
        let (range, width) = (range(place)?, place.size.unwrap_or(0).into());
        let decimal = Digits::Decimal { width, decimals: Some(0) };
        Ok(Field {
            digits: Some(if place.hex { Digits::Hex { width } } else { decimal }),
            bits: 64,
            ..Field::new(range.start, range.len(), ByteOrder::Big, Coding::Unsigned)
        })
    };
    let format = LineFormat {
        sync: table.sync.0.clone(),
        request_sync: table.request_sync.as_ref().unwrap_or(&table.sync).0.clone(),
        terminator: table.terminator.clone().map_or(b"\r\n".to_vec(), |it| it.0),
        id: table.id.as_ref().map(range).transpose()?,
        address: table.address.as_ref().map(address).transpose()?,
        checksum: table.checksum,
        checksum_mark: table.checksum_mark.0.clone(),
        checksum_digits: table.checksum_digits,
        covers_sync: table.checksum_covers_sync,
        covers_mark: table.checksum_covers_mark,
        words: words.iter().map(|&it| (LineFormat::id_of(it.as_bytes()), it.to_owned())).collect(),
        separators,
    };
    let marks = [&format.sync, &format.request_sync, &format.terminator, &format.separators];
    if marks.iter().any(|it| it.windows(2).any(|pair| pair == b"\\r" || pair == b"\\n")) {
        return Err(fail("only double quotes make \\r and \\n the ends of a line"));
    } else if format.terminator.is_empty() {
        return Err(fail("terminator needs at least one byte"));
    } else if format.checksum_digits == ChecksumDigits::Decimal && format.checksum_mark.is_empty() {
        return Err(fail("a decimal checksum needs the checksum_mark that stands before it"));
    }
    Ok(format)
}
