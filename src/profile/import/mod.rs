//! Turns a maker's register table into the text of a profile.
//!
//! `sheet` finds the header and the rows, and `columns` says what each column holds. `address`,
//! `data_type` and `scale` each settle what one kind of cell means in the whole table, and then read
//! it. Where the table leaves that open they add a question, which the user answers with an option.
//! `point` puts a row together, `remarks` looks for what its other cells say against that, `halves`
//! joins the two rows of one number, and `write` prints the profile.

mod address;
mod address_cell;
mod columns;
mod data_type;
mod halves;
mod point;
mod remarks;
mod scale;
mod sheet;
#[cfg(test)]
mod tests;
mod type_cell;
mod write;

use columns::Role;
use point::{Conventions, Outcome};
use sheet::Sheet;
use type_cell::DataType;

use super::{Profile, Table};
use crate::observe::printable;
use crate::source::{ConfigError, Source};

/// An error names this many of the rows that cannot be read.
const MAX_NAMED_ROWS: usize = 10;

/// The user's answers to what a table leaves open.
#[derive(Clone, Default, clap::Args)]
#[group(id = "import")]
pub struct Options {
    /// How the table numbers its registers
    #[arg(long, value_name = "FROM")]
    pub addresses: Option<address::Numbering>,
    /// The base of addresses that have no 0x
    #[arg(long)]
    pub radix: Option<address_cell::Radix>,
    /// The kind of register, for the rows that do not say: holding (function 3) or input (function 4)
    #[arg(long)]
    pub table: Option<Table>,
    /// Which register of a longer number comes first, for the rows that do not say
    #[arg(long, value_name = "ORDER")]
    pub word_order: Option<data_type::WordOrder>,
    /// What the number in the gain or scale column does to the raw value
    #[arg(long, value_name = "MEANING")]
    pub scale: Option<scale::Meaning>,
    /// What the column of offsets counts
    #[arg(long, value_name = "UNIT")]
    pub offset: Option<scale::OffsetUnit>,
    /// What to make of neighbours such as "Power H" and "Power L"
    #[arg(long, value_name = "WAY")]
    pub halves: Option<halves::Halves>,
    /// Which sign stands before a number's decimals, to tell 1.000 from 1,000
    #[arg(long, value_name = "MARK")]
    pub decimal_mark: Option<scale::DecimalMark>,
    /// What a spelling of a type means, as in INT=i16, or the type of rows that have none; may be repeated
    #[arg(long = "type", value_name = "[SPELLING=]TYPE", value_parser = type_cell::parse_option)]
    pub types: Vec<(String, DataType)>,
    /// Which column holds what, as in address=Reg or scale=5; may be repeated
    #[arg(long = "column", value_name = "ROLE=HEADING", value_parser = columns::parse_option)]
    pub columns: Vec<(Role, String)>,
    /// Leave out the rows that cannot be read, and list them in the profile
    #[arg(long)]
    pub skip_bad_rows: bool,
}

/// A profile's text, and what the user should know about it.
pub struct Imported {
    pub profile: String,
    pub notes: Vec<String>,
}

/// Reads the table in `source`. The error has all open questions at once.
pub fn import(source: &Source, options: &Options) -> Result<Imported, ConfigError> {
    let fail = |lines: &[String]| {
        let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
        source.file_error(lines.join("\n  "))
    };
    let sheet = Sheet::read(source.text(), options).map_err(|why| fail(&[why]))?;
    let mut questions = vec!["the table leaves this open, so please say it:".to_owned()];
    let conventions = Conventions::settle(&sheet, options, &mut questions);
    if questions.len() > 1 {
        return Err(fail(&questions));
    }
    let (mut points, mut bad_rows) = (Vec::new(), Vec::new());
    let mut notes = Vec::from_iter(sheet.columns.unused_note());
    for row in &sheet.rows {
        match conventions.read(row) {
            Ok(Outcome::Point(point)) => points.push(point),
            Ok(Outcome::LeftOut(why)) => {
                notes.push(format!("Line {} is left out: {why}.", row.line))
            }
            Err(why) if options.skip_bad_rows => {
                notes.push(format!("Line {} is left out: {why}.", row.line))
            }
            Err(why) => bad_rows.push(format!("line {}: {why}", row.line)),
        }
    }
    if !bad_rows.is_empty() {
        let first = format!(
            "{} row(s) cannot be read; mend them, or give --skip-bad-rows:",
            bad_rows.len()
        );
        bad_rows.truncate(MAX_NAMED_ROWS);
        return Err(fail(&[vec![first], bad_rows].concat()));
    }
    if points.is_empty() {
        return Err(source.file_error("the table has no register that can be read"));
    }
    let points =
        halves::settle(points, options.halves).map_err(|it| fail(&[questions.remove(0), it]))?;
    let profile = write::profile(points, &notes);
    Profile::parse(&Source::new("the profile made of it", "", &*profile))
        .map_err(|error| source.file_error(error))?;
    Ok(Imported { profile, notes })
}

/// The words of a heading or a cell, in lower case.
fn words(text: &str) -> Vec<String> {
    let text = text.to_lowercase();
    text.split(|it: char| !it.is_alphanumeric())
        .filter(|it| !it.is_empty())
        .map(str::to_owned)
        .collect()
}

/// Whether `text` has one of the phrases, which `|` parts. One that ends in `*` may start a longer
/// word, and one in Chinese may stand anywhere.
fn mentions(text: &str, phrases: &str) -> bool {
    let text = format!(" {} ", words(text).join(" "));
    phrases.split('|').any(|phrase| match phrase.strip_suffix('*') {
        Some(start) => text.contains(&format!(" {start}")),
        None if phrase.starts_with(|first| first >= '\u{4E00}') => text.contains(phrase),
        None => text.contains(&format!(" {phrase} ")),
    })
}

/// Whether a cell says nothing, in one of the ways that tables have for it.
fn is_blank(cell: &str) -> bool {
    let is_filler = |letter: char| letter.is_whitespace() || "-–—/\\_".contains(letter);
    cell.chars().all(is_filler)
        || ["n/a", "na", "n.a.", "none", "null"].contains(&&*cell.to_lowercase())
}

/// A cell in quotes, short enough for a message.
fn quote(cell: &str) -> String {
    format!("{:?}", &cell[..cell.floor_char_boundary(60)])
}
