//! Readings as CSV, by RFC 4180. Text is always quoted, and numbers never are.

use std::io::{self, Write};

use crate::model::{Reading, Value};

/// A spreadsheet runs a cell that starts with one of these, also if it is quoted.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// A spreadsheet that expects another separator than the comma starts a new cell after these.
const CELL_ENDS: [char; 4] = [';', '\t', '\r', '\n'];

pub fn write_header(out: &mut impl Write) -> io::Result<()> {
    out.write_all(
        b"time,time_trusted,gateway,run,topic,seq,device,message,point,value,unit,label\r\n",
    )
}

pub fn write_row(out: &mut impl Write, reading: &Reading<'_>) -> io::Result<()> {
    let Reading { time_trusted, run, seq, .. } = reading;
    let time = humantime::format_rfc3339_millis(reading.time);
    let [gateway, topic, device, message, point] =
        [reading.gateway, reading.topic, reading.device, reading.message, reading.point].map(quote);
    let [unit, label] = [reading.unit, reading.label].map(|it| it.map(quote).unwrap_or_default());
    let value = match reading.value {
        Value::Text(text) => quote(text),
        Value::Unavailable => String::new(),
        value => value.to_string(),
    };
    write!(out, "{time},{time_trusted},{gateway},\"{run:016x}\",{topic},{seq},")?;
    write!(out, "{device},{message},{point},{value},{unit},{label}\r\n")
}

/// Puts an apostrophe before what would be a formula, and spells out what would steer a terminal.
fn quote(text: &str) -> String {
    let mut cell = String::with_capacity(text.len() + 2);
    cell.push('"');
    for part in text.split_inclusive(CELL_ENDS) {
        if part.trim_start_matches([' ', '"']).starts_with(FORMULA_STARTS) {
            cell.push('\'');
        }
        for letter in part.chars() {
            if letter == '"' {
                cell.push_str("\"\"");
            } else if letter.is_control() && !CELL_ENDS.contains(&letter) {
                cell.extend(letter.escape_default());
            } else {
                cell.push(letter);
            }
        }
    }
    cell.push('"');
    cell
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        for (text, expected) in [
            ("°C", "\"°C\""),
            ("a,\"b\"\nc", "\"a,\"\"b\"\"\nc\""),
            ("=1+1", "\"'=1+1\""),
            ("-5", "\"'-5\""),
            (" @SUM(A1)", "\"' @SUM(A1)\""),
            ("a;+1\t=2", "\"a;'+1\t'=2\""),
            ("a-b", "\"a-b\""),
            ("\u{1b}[2J", "\"\\u{1b}[2J\""),
        ] {
            assert_eq!(quote(text), expected);
        }
    }
}
