//! Makes a point of one row.

use super::address::{Addresses, Kind};
use super::columns::Role;
use super::data_type::Types;
use super::scale::{Scales, Scaling};
use super::sheet::{Row, Sheet};
use super::type_cell::DataType;
use super::{Options, mentions, remarks, words};
use crate::profile::Table;

/// A name has up to 64 bytes, and may still need a number at its end.
const MAX_NAME_BYTES: usize = 52;

/// One point of the profile.
pub struct Point {
    /// Another point may have it too.
    pub name: String,
    pub table: Table,
    pub kind: DataType,
    /// The most significant comes first.
    pub registers: Vec<u16>,
    pub scaling: Scaling,
    /// It is a set of bits or a state, which has no mean.
    pub is_code: bool,
}

/// What a sound row comes to.
pub enum Outcome {
    Point(Point),
    /// It has nothing to read, for this reason.
    LeftOut(&'static str),
}

/// What holds for all rows of a table.
pub struct Conventions {
    addresses: Addresses,
    types: Types,
    scales: Scales,
}

impl Conventions {
    /// They must not be used if this adds to `questions`.
    pub fn settle(sheet: &Sheet, options: &Options, questions: &mut Vec<String>) -> Self {
        let mut rows: Vec<&Row> = sheet
            .rows
            .iter()
            .filter(|row| row.flaw.is_none() && why_unread(row).is_none())
            .collect();
        let addresses = Addresses::settle(sheet, &rows, options, questions);
        rows.retain(|row| addresses.kind(row) != Kind::Unreadable);
        let types = Types::settle(sheet, &rows, options, questions);
        Self { addresses, types, scales: Scales::settle(sheet, &rows, options, questions) }
    }

    pub fn read(&self, row: &Row) -> Result<Outcome, String> {
        if let Some(why) = why_unread(row) {
            return Ok(Outcome::LeftOut(why));
        }
        row.flaw.map_or(Ok(()), Err)?;
        if self.addresses.kind(row) == Kind::Unreadable {
            return Ok(Outcome::LeftOut("neither function 3 nor function 4 reads it"));
        }
        let place = self.addresses.read(row)?;
        let first = place.registers[0];
        let (kind, registers) = self.types.read(row, place.registers)?;
        let scaling = self.scales.read(row)?;
        remarks::check(row, kind, &scaling)?;
        let mut name = name(row);
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
        Ok(Outcome::Point(Point {
            name: if name.is_empty() {
                format!("register_{first}")
            } else {
                name.trim_end_matches('_').to_owned()
            },
            table: place.table,
            kind,
            registers,
            scaling,
            is_code: mentions(row.get(Role::Type), "enum*|bitf*|bitm*|bit16|bit32|e16"),
        }))
    }
}

fn name(row: &Row) -> String {
    let own = row.get(Role::Name);
    words(if own.is_empty() { row.get(Role::Description) } else { own }).join("_")
}

fn why_unread(row: &Row) -> Option<&'static str> {
    let name = name(row);
    let stem = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_');
    if ["reserved", "reserve", "reserviert", "not_used", "unused", "保留", "预留"].contains(&stem)
    {
        return Some("it is reserved");
    }
    let is_write_only = ["w", "wo", "write", "writeonly", "只写"]
        .contains(&&*words(row.get(Role::Access)).concat());
    is_write_only.then_some("it can only be written")
}
