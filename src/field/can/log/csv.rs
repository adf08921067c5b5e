//! SavvyCAN's CSV, also after a spreadsheet has saved it again.

use std::time::Duration;

use super::{FEWER_BYTES, Parsed, hex_id, logged};

/// The indexes of the columns.
pub struct Csv {
    separator: char,
    time: Option<usize>,
    id: usize,
    length: usize,
    /// `D1`, `D2` and so on.
    data: Vec<usize>,
}

/// A spreadsheet quotes a cell that holds the separator, as it does a time stamp of `"1,000"`.
fn cells(line: &str, separator: char) -> Vec<&str> {
    let mut is_quoted = false;
    let ends_cell = |letter| {
        is_quoted ^= letter == '"';
        letter == separator && !is_quoted
    };
    line.split(ends_cell).map(|cell| cell.trim().trim_matches('"').trim()).collect()
}

impl Csv {
    pub fn from_header(line: &str) -> Option<Self> {
        let separator = [',', ';', '\t', '|'].into_iter().find(|&mark| line.contains(mark))?;
        let titles = cells(line, separator);
        let find = |title: &str| titles.iter().position(|it| it.eq_ignore_ascii_case(title));
        let data = (1..=64).map_while(|number| find(&format!("D{number}"))).collect();
        Some(Self {
            separator,
            time: find("Time Stamp"),
            id: find("ID")?,
            length: find("LEN")?,
            data,
        })
    }

    pub fn parse_line(&self, line: &str, is_whole: bool) -> Parsed {
        if !is_whole && line.rsplit(self.separator).next().is_some_and(|last| last.len() == 1) {
            return Err("its last byte has one digit, and may have lost the other");
        }
        let cells = cells(line, self.separator);
        let cell = |at: usize| cells.get(at).copied().filter(|cell| !cell.is_empty());
        if cells.iter().all(|cell| cell.is_empty())
            || cell(self.id).is_some_and(|id| id.eq_ignore_ascii_case("ID"))
        {
            return Ok(None);
        }
        let id = hex_id(cell(self.id).ok_or("the row has no ID")?)?;
        let length: usize =
            cell(self.length).and_then(|it| it.parse().ok()).ok_or("LEN is not a number")?;
        // CAN FD runs on past the last title. A spreadsheet drops a byte's leading zero.
        let beyond = self.data.last().into_iter().flat_map(|last| last + 1..);
        let byte = |at| {
            let digits = cell(at).ok_or(FEWER_BYTES)?;
            hex_id(digits)
                .ok()
                .and_then(|it| u8::try_from(it).ok())
                .ok_or("the data is not hex bytes")
        };
        let data: Vec<u8> = self
            .data
            .iter()
            .copied()
            .chain(beyond)
            .take(length)
            .map(byte)
            .collect::<Result<_, _>>()?;
        if data.len() < length {
            return Err(FEWER_BYTES);
        }
        let micros = self.time.and_then(cell).and_then(|micros| micros.parse().ok());
        logged(micros.map(Duration::from_micros), id, &data)
    }
}
