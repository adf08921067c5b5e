//! Vector's ASC: `0.5 1 351 Rx d 2 48 02`, among many other kinds of event.

use super::{FEWER_BYTES, Parsed, hex_bytes, hex_id, logged};

const NOT_ASC: &str = "expected Vector's `0.5 1 351 Rx d 2 48 02`";

#[derive(Default)]
pub struct Asc {
    is_decimal: bool,
}

pub fn opens(line: &str) -> bool {
    let first = line.split_whitespace().next().unwrap_or_default().to_lowercase();
    ["date", "base", "begin"].contains(&&*first)
        || (first.contains('.') && first.parse::<f64>().is_ok())
}

impl Asc {
    pub fn parse_line(&mut self, line: &str, is_whole: bool) -> Parsed {
        let line = line.to_lowercase();
        let words: Vec<&str> = line.split_whitespace().collect();
        let (id, length, bytes) = match words[..] {
            ["base", base, ..] => {
                self.is_decimal = base == "dec";
                return Ok(None);
            }
            [_, "canfd", _, _, "errorframe", ..] => return Ok(None),
            [_, "canfd", _, "rx" | "tx", id, ref rest @ ..] => {
                // The message's name may stand before the two flags and the length code.
                let is_named = rest.first().is_some_and(|word| !matches!(*word, "0" | "1"));
                let [_, _, _, length, ref bytes @ ..] = rest[usize::from(is_named)..] else {
                    return Err(NOT_ASC);
                };
                (id, length.parse().ok(), bytes)
            }
            [_, _, id, "rx" | "tx", "d", code, ref bytes @ ..] => {
                (id, usize::from_str_radix(code, 16).ok().map(|code| code.min(8)), bytes)
            }
            [_, _, _, "rx" | "tx"] | [_, _, _, "rx" | "tx", "d"] => return Err(NOT_ASC),
            _ => return Ok(None),
        };
        let (id, length) = (id.trim_end_matches('x'), length.ok_or(NOT_ASC)?);
        if !self.is_decimal {
            return logged(None, hex_id(id)?, &hex_bytes(bytes, length)?);
        }
        if !is_whole && bytes.len() == length && bytes.last().is_some_and(|last| last.len() < 3) {
            return Err("its last byte is decimal, and may have lost a digit");
        }
        let data = bytes.get(..length).ok_or(FEWER_BYTES)?.iter().map(|byte| byte.parse().ok());
        let (id, data): (_, Vec<u8>) = id
            .parse()
            .ok()
            .zip(data.collect())
            .ok_or("the header says `base dec`, but this is not decimal")?;
        logged(None, id, &data)
    }
}
