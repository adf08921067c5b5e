//! Finds a table's delimiter, its header and the rows that are registers.

use super::columns::{Columns, Role};
use super::{Options, is_blank, mentions, quote, type_cell};
use crate::profile::Table;
use crate::profile::spec::MAX_POINTS_OF_MESSAGE;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header is among this many rows.
const MAX_TITLE_ROWS: usize = 200;
const MAX_COLUMNS: usize = 256;

/// One register's row.
pub struct Row {
    /// In the file, from 1.
    pub line: usize,
    /// By [`Role`], and empty where the table has no such column or the cell is blank.
    cells: Vec<String>,
    /// Its cells that are free text, each with its column's index.
    pub remarks: Vec<(usize, String)>,
    /// What the last title above it says the registers are.
    pub titled: Option<Table>,
    /// Why its cells cannot be trusted to stand under their headings.
    pub flaw: Option<&'static str>,
}

impl Row {
    pub fn get(&self, role: Role) -> &str {
        &self.cells[role as usize]
    }
}

/// A register table.
pub struct Sheet {
    pub columns: Columns,
    pub rows: Vec<Row>,
}

/// A row of the file as it stands.
struct Record {
    line: usize,
    cells: Vec<String>,
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = Record> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    let records = builder.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
    records.map(|record| {
        // A position is where the reader stood, before any empty lines that it then passed.
        let (line, byte) = record.position().map_or((0, 0), |it| (it.line(), it.byte()));
        let empty_lines = text.as_bytes()[byte as usize..].iter().take_while(|&&it| it == b'\n');
        let cells = record.iter().take(MAX_COLUMNS).map(clean).collect();
        Record { line: line as usize + empty_lines.count(), cells }
    })
}

/// The letter as it would be typed, or `None` for one that is not seen by itself.
fn plain(letter: char) -> Option<char> {
    /// The full-width forms of Chinese text stand this far above ASCII.
    const FULL_WIDTH: u32 = 0xFEE0;
    match letter {
        '\u{200B}' | '\u{FEFF}' | '\u{AD}' | '\u{300}'..='\u{36F}' => None,
        '！'..='～' => char::from_u32(u32::from(letter) - FULL_WIDTH),
        '−' => Some('-'),
        '\u{A0}' | '\u{202F}' => Some(' '),
        _ => Some(letter),
    }
}

/// Takes off the spaces, and what a spreadsheet puts around a cell to keep it a text.
fn clean(cell: &str) -> String {
    let cell: String = cell.chars().filter_map(plain).collect();
    let cell = cell.trim();
    let unquoted =
        cell.trim_start_matches('=').strip_prefix('"').and_then(|it| it.strip_suffix('"'));
    unquoted.unwrap_or(cell).trim_start_matches('\'').trim().to_owned()
}

/// The kind of register that a title names, if it names just one.
fn titled(cells: &[String]) -> Option<Table> {
    let title = cells.join(" ");
    let is_input = mentions(
        &title,
        "input reg*|inputreg*|function 04|function code 04|function code 0x04|fc04|fc 04|输入寄存器",
    );
    let is_holding = mentions(
        &title,
        "holding*|function 03|function code 03|function code 0x03|fc03|fc 03|保持寄存器",
    );
    (is_input != is_holding).then_some(if is_input { Table::Input } else { Table::Holding })
}

impl Sheet {
    pub fn read(text: &str, options: &Options) -> Result<Self, String> {
        if text.starts_with("%PDF") || text.contains('\0') {
            return Err(
                "this is no CSV text; in a spreadsheet, save the table as CSV in UTF-8".into()
            );
        }
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let header_of = |delimiter| {
            let mut first = records(text, delimiter).take(MAX_TITLE_ROWS).enumerate();
            let (at, header) = first.find(|(_, it)| Columns::is_header(&it.cells, options))?;
            Some((header.cells.len(), delimiter, at))
        };
        let (_, delimiter, at) = DELIMITERS.into_iter().filter_map(header_of).max().ok_or(
            "found no header with an address and a name or a type; add one, or say which columns \
             those are, as in --column address=HEADING --column name=HEADING",
        )?;
        let mut records = records(text, delimiter);
        let above: Vec<String> = records.by_ref().take(at).flat_map(|it| it.cells).collect();
        let header = records.next().map(|it| it.cells).unwrap_or_default();
        let is_filled = |record: &Record| !record.cells.iter().all(|cell| is_blank(cell));
        let body: Vec<Record> = records.filter(is_filled).take(MAX_POINTS_OF_MESSAGE + 1).collect();
        if body.len() > MAX_POINTS_OF_MESSAGE {
            return Err(format!(
                "a table has at most {MAX_POINTS_OF_MESSAGE} rows; keep those that you need"
            ));
        }
        let is_data = |it: &&Record| it.cells != header && !is_title(&it.cells);
        let cells: Vec<&[String]> = body.iter().filter(is_data).map(|it| &it.cells[..]).collect();
        let mut sheet =
            Self { columns: Columns::find(&header, &cells, options)?, rows: Vec::new() };
        let mut table = titled(&above);
        for record in body.iter().filter(|it| it.cells != header) {
            if Columns::is_header(&record.cells, options) {
                return Err(format!(
                    "line {} is the header of another table; give each a file of its own",
                    record.line
                ));
            }
            let row = sheet.row(record, header.len(), table);
            check_quotes(record, delimiter, &sheet.columns)?;
            let has_address = row.get(Role::Address).contains(|it: char| it.is_ascii_digit());
            let is_heading =
                is_title(&record.cells) || !has_address && row.get(Role::Type).is_empty();
            if is_heading {
                table = titled(&record.cells).or(table);
            } else {
                sheet.rows.push(row);
            }
        }
        Ok(sheet)
    }

    fn row(&self, record: &Record, width: usize, titled: Option<Table>) -> Row {
        let cell = |role| self.columns.index(role).and_then(|index| record.cells.get(index));
        let cells = Role::ALL
            .map(|role| cell(role).filter(|it| !is_blank(it)).cloned().unwrap_or_default());
        let flaw = if record.cells.iter().skip(width).any(|cell| !cell.is_empty()) {
            Some("it has more cells than the header, as a comma outside quotes makes")
        } else if self.columns.index(Role::Scale).is_some_and(|index| index >= record.cells.len()) {
            Some("it ends before its scale")
        } else {
            None
        };
        let is_remark = |(index, _): &(usize, String)| self.columns.has_remarks(*index);
        let remarks = record.cells.iter().cloned().enumerate().filter(is_remark).collect();
        Row { line: record.line, remarks, cells: cells.into(), titled, flaw }
    }
}

/// A row with one cell of several words is a title or a footnote, and so is one that starts with `#`.
fn is_title(cells: &[String]) -> bool {
    let mut filled = cells.iter().filter(|cell| !is_blank(cell));
    match (filled.next(), filled.next()) {
        (Some(first), _) if first.starts_with("# ") => true,
        (Some(only), None) => {
            !only.starts_with(|it: char| it.is_ascii_digit()) || only.contains(' ')
        }
        _ => false,
    }
}

/// A quote that is never closed would take the rows after it into its cell, and lose them.
fn check_quotes(record: &Record, delimiter: u8, columns: &Columns) -> Result<(), String> {
    let is_row = |line: &str| {
        let cells: Vec<&str> =
            line.split(char::from(delimiter)).map(|it| it.trim_matches([' ', '"'])).collect();
        let cell = |role| cells.get(columns.index(role)?);
        cells.len() >= columns.width().max(2)
            && cell(Role::Address).is_some_and(|it| it.starts_with(|it: char| it.is_ascii_digit()))
            && cell(Role::Type).is_none_or(|it| type_cell::parse(it).is_some())
    };
    match record.cells.iter().find(|cell| cell.lines().skip(1).any(is_row)) {
        Some(cell) => {
            Err(format!("line {}: the quote before {} is never closed", record.line, quote(cell)))
        }
        None => Ok(()),
    }
}
