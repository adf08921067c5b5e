//! The ways in which one cell spells a type.

use super::words;

/// One of a profile's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataType {
    pub name: &'static str,
    /// It is `None` for a text.
    pub registers: Option<usize>,
}

/// Each type with its registers and its spellings. A bare `int`, `long` or `char` has a different size
/// or sign with each maker, and a type of 8 bits could be either byte, so those are asked for.
const TYPES: [(&str, usize, &str); 9] = [
    (
        "u16",
        1,
        "u16|uint16|16u|16uint|unsigned16|unsignedint16|unsignedinteger16|16unsigned|16unsignedint|16unsignedinteger|int16u|int16unsigned|un16|ushort|unsignedshort|word|enum16|bitfield16|bitmap16|bitmask16|bit16|acc16|e16",
    ),
    (
        "i16",
        1,
        "i16|s16|int16|sint16|16s|signed16|signedint16|signedinteger16|16signed|16signedint|16signedinteger|int16s|int16signed|short|signedshort|sunssf",
    ),
    (
        "u32",
        2,
        "u32|uint32|32u|32uint|unsigned32|unsignedint32|unsignedinteger32|32unsigned|32unsignedint|32unsignedinteger|int32u|int32unsigned|un32|ulong|unsignedlong|dword|udint|enum32|bitfield32|bitmap32|bitmask32|bit32|acc32",
    ),
    (
        "i32",
        2,
        "i32|s32|int32|sint32|32s|signed32|signedint32|signedinteger32|32signed|32signedint|32signedinteger|int32s|int32signed|signedlong|dint",
    ),
    ("u64", 4, "u64|uint64|unsigned64|unsignedint64|64unsigned|int64u|qword|ulint|acc64"),
    ("i64", 4, "i64|s64|int64|sint64|signed64|signedint64|64signed|lint"),
    (
        "f32",
        2,
        "f32|float32|32float|float|real|real32|single|fp32|ieee754|ieee754float|floatieee754|floatingpoint",
    ),
    ("f64", 4, "f64|float64|64float|double|lreal|real64|fp64"),
    ("text", 0, "text|str|string|ascii|utf8|chararray"),
];
/// The words of a type's cell that are about its order, or that add nothing.
const OTHER_WORDS: [&str; 13] = [
    "high", "low", "first", "msw", "lsw", "abcd", "cdab", "big", "endian", "bit", "bits", "t",
    "swapped",
];

/// The letters and digits of a cell that name the type.
pub fn spelling(cell: &str) -> String {
    let mut words = words(cell);
    if let Some(at) = words.iter().position(|it| it == "word").filter(|&at| at > 1) {
        words.remove(at);
    }
    if words.len() > 1 {
        words.retain(|word| !OTHER_WORDS.contains(&word.as_str()));
    }
    words.concat().replace("16bit", "16").replace("32bit", "32").replace("64bit", "64")
}

pub fn parse(cell: &str) -> Option<DataType> {
    let spelling = spelling(cell);
    // A text's length, as in String(32), may count bytes or registers. Another cell must tell.
    let stem = spelling.trim_end_matches(|it: char| it.is_ascii_digit());
    let is_meant = |&&(name, _, known): &&(&str, usize, &str)| {
        known.split('|').any(|it| it == spelling || name == "text" && it == stem)
    };
    let &(name, registers, _) = TYPES.iter().find(is_meant)?;
    Some(DataType { name, registers: (registers > 0).then_some(registers) })
}

/// The value of `--type`.
pub fn parse_option(text: &str) -> Result<(String, DataType), String> {
    let (from, to) = text.rsplit_once('=').unwrap_or(("", text));
    let known =
        || format!("expected one of {}, alone or as in INT=i16", TYPES.map(|it| it.0).join(", "));
    Ok((spelling(from), parse(to).ok_or_else(known)?))
}
