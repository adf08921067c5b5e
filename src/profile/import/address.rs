//! A table's addresses, and the kind of register that they name.

use super::address_cell::{Radix, Token, first_number, normalise, tokens};
use super::columns::Role;
use super::sheet::{Row, Sheet};
use super::{Options, mentions, quote, words};
use crate::profile::Table;

/// What the table calls the first register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Numbering {
    /// 0: the addresses are those on the wire
    ZeroBased,
    /// 1
    OneBased,
    /// 30001 for an input register, and 40001 for a holding register
    Modicon,
}

/// The table and the wire address of a number such as 40001 or 300001.
fn modicon(number: u32) -> Option<(Table, u32)> {
    match number {
        30_001..=39_999 => Some((Table::Input, number - 30_001)),
        40_001..=49_999 => Some((Table::Holding, number - 40_001)),
        300_001..=365_536 => Some((Table::Input, number - 300_001)),
        400_001..=465_536 => Some((Table::Holding, number - 400_001)),
        _ => None,
    }
}

/// What a row's cell for the function or the kind of register says.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Registers(Table),
    /// Coils, discrete inputs, or registers that can only be written.
    Unreadable,
    Unknown,
}

/// How the whole table writes its addresses.
pub struct Addresses {
    radix: Radix,
    numbering: Numbering,
    table: Option<Table>,
    /// The column has function codes. Under another heading, a 3 or a 4 could mean either table.
    has_functions: bool,
}

/// Where one row's value stands.
pub struct Place {
    pub table: Table,
    /// On the wire, rising. One address may stand for a value of any size.
    pub registers: Vec<u16>,
}

impl Addresses {
    pub fn settle(
        sheet: &Sheet,
        rows: &[&Row],
        options: &Options,
        questions: &mut Vec<String>,
    ) -> Self {
        let heading = sheet.columns.heading(Role::Address);
        let cells: Vec<String> = rows.iter().map(|row| normalise(row.get(Role::Address))).collect();
        let tokens: Vec<Token<'_>> = cells.iter().filter_map(|it| tokens(it)).flatten().collect();
        let radix = options.radix.or_else(|| radix_of(heading, &tokens));
        if radix.is_none() {
            questions.push(
                "--radix hex or --radix decimal: the addresses without 0x could be either".into(),
            );
        }
        let mut addresses = Self {
            radix: radix.unwrap_or(Radix::Hex),
            numbering: Numbering::ZeroBased,
            table: options.table,
            has_functions: mentions(
                sheet.columns.heading(Role::Table),
                "func*|fc|funktion*|功能码",
            ),
        };
        let is_hex = addresses.radix == Radix::Hex || tokens.iter().all(|it| it.is_marked_hex);
        let mut may_be_modicon = false;
        match options.addresses.map_or_else(|| addresses.numbering_of(heading, rows, is_hex), Ok) {
            Ok(numbering) => addresses.numbering = numbering,
            Err(first) => {
                may_be_modicon = modicon(first).is_some();
                let last = modicon(first).map(|(table, address)| {
                    format!(", or modicon if it is {table} register {address}")
                });
                questions.push(format!(
                    "--addresses zero-based if {first} is sent as it is, one-based if it is sent as {}{}",
                    first.saturating_sub(1),
                    last.unwrap_or_default()
                ));
            }
        }
        let is_open = |row: &&&Row| addresses.kind(row) == Kind::Unknown && row.titled.is_none();
        if addresses.table.is_none()
            && addresses.numbering != Numbering::Modicon
            && let Some(row) = rows.iter().find(is_open)
        {
            questions.push(format!(
                "--table holding (function 3) or --table input (function 4){}: line {} does not say which",
                if may_be_modicon { ", unless it is modicon" } else { "" },
                row.line
            ));
        }
        addresses
    }

    /// The error is an address that could mean more than one register.
    fn numbering_of(&self, heading: &str, rows: &[&Row], is_hex: bool) -> Result<Numbering, u32> {
        let first = |row: &&Row| Some((first_number(row.get(Role::Address))?, self.kind(row)));
        let numbers: Vec<(u32, Kind)> = rows.iter().filter_map(first).collect();
        let fits_modicon = |&(number, kind): &(u32, Kind)| {
            modicon(number)
                .is_some_and(|(table, _)| [Kind::Unknown, Kind::Registers(table)].contains(&kind))
        };
        let Some(&(example, _)) = numbers.iter().find(|it| fits_modicon(it)).or(numbers.first())
        else {
            return Ok(Numbering::ZeroBased);
        };
        let names_the_wire =
            mentions(heading, "addr*|adr*") && numbers.iter().all(|it| it.1 != Kind::Unknown);
        if mentions(heading, "1 based|one based|base 1") {
            Ok(Numbering::OneBased)
        } else if is_hex
            || mentions(heading, "0 based|zero based|base 0|pdu|wire|offset")
            || numbers.iter().any(|it| it.0 == 0)
        {
            Ok(Numbering::ZeroBased)
        } else if mentions(heading, "modicon") || numbers.iter().all(|it| it.0 > 100_000) {
            Ok(Numbering::Modicon)
        } else if names_the_wire && !numbers.iter().all(fits_modicon) {
            // Beside a function code, an address is what the request carries.
            Ok(Numbering::ZeroBased)
        } else {
            Err(example)
        }
    }

    pub fn kind(&self, row: &Row) -> Kind {
        let cell = row.get(Role::Table);
        let code = |word: &String| {
            word.trim_start_matches("fc")
                .trim_start_matches("0x")
                .trim_end_matches('h')
                .parse::<u8>()
                .ok()
        };
        let codes: Vec<u8> =
            words(cell).iter().filter_map(code).filter(|_| self.has_functions).collect();
        if mentions(cell, "coil*|discrete*") {
            Kind::Unreadable
        } else if mentions(cell, "holding*|4x|hr") || codes.contains(&3) {
            Kind::Registers(Table::Holding)
        } else if mentions(cell, "input*|3x|ir") || codes.contains(&4) {
            Kind::Registers(Table::Input)
        } else if codes.is_empty() {
            Kind::Unknown
        } else {
            Kind::Unreadable
        }
    }

    pub fn read(&self, row: &Row) -> Result<Place, String> {
        let (cell, end) = (row.get(Role::Address), row.get(Role::End));
        let mut text = normalise(cell);
        if !end.is_empty() {
            text = format!("{text}-{}", normalise(end));
        }
        let numbers =
            tokens(&text).and_then(|it| it.iter().map(|it| it.value(self.radix)).collect());
        let mut numbers: Vec<u32> =
            numbers.ok_or_else(|| format!("{} is no address", quote(cell)))?;
        if let [first, last] = numbers[..]
            && text.contains('-')
            && (first..first.saturating_add(512)).contains(&last)
        {
            numbers = (first..=last).collect();
        } else if text.contains('-') || !numbers.is_sorted_by(|left, right| left < right) {
            return Err(format!("{} is no range or list of rising addresses", quote(&text)));
        }
        let mut table = match self.kind(row) {
            Kind::Registers(table) => Some(table),
            _ => None,
        };
        let mut registers = Vec::new();
        for number in numbers {
            let address = match self.numbering {
                Numbering::ZeroBased => Some(number),
                Numbering::OneBased => number.checked_sub(1),
                Numbering::Modicon => {
                    let (its_table, address) = modicon(number)
                        .ok_or_else(|| format!("{number} is not like 30001 or 40001"))?;
                    if *table.get_or_insert(its_table) != its_table {
                        return Err(format!(
                            "{number} is among the {its_table} registers, but the row says otherwise"
                        ));
                    }
                    Some(address)
                }
            };
            let address = address.and_then(|it| u16::try_from(it).ok());
            registers
                .push(address.ok_or_else(|| format!("{number} is beyond the 65,536 registers"))?);
        }
        let table = table.or(row.titled).or(self.table).ok_or("it names no function")?;
        Ok(Place { table, registers })
    }
}

/// `None` if the addresses could be read either way.
fn radix_of(heading: &str, tokens: &[Token<'_>]) -> Option<Radix> {
    let bare: Vec<&Token<'_>> = tokens.iter().filter(|it| !it.is_marked_hex).collect();
    if mentions(heading, "hex*") || bare.is_empty() {
        Some(Radix::Hex)
    } else if mentions(heading, "dec|decimal|dez*") {
        Some(Radix::Decimal)
    } else if bare.iter().any(|it| it.has_letters()) {
        // One slip of the finger must not turn a column of decimals.
        let is_padded = bare.iter().all(|it| it.digits.len() == 4);
        (is_padded && bare.iter().filter(|it| it.has_letters()).count() > 1).then_some(Radix::Hex)
    } else {
        let is_padded = bare.iter().any(|it| it.digits.len() > 1 && it.digits.starts_with('0'));
        (!is_padded && bare.len() == tokens.len()).then_some(Radix::Decimal)
    }
}
