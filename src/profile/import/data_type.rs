//! A table's types, and the order of their words.

use std::collections::BTreeSet;

use super::columns::Role;
use super::sheet::{Row, Sheet};
use super::type_cell::{DataType, parse, spelling};
use super::{Options, mentions, quote, words};

/// Which register of a longer number has the lower address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum WordOrder {
    HighFirst,
    LowFirst,
}

/// The order that a row states itself.
fn stated_order(row: &Row) -> Result<Option<WordOrder>, String> {
    let own = row.get(Role::WordOrder);
    let cells = format!("{} {own}", row.get(Role::Type));
    let is_about_words = !mentions(own, "byte*");
    if is_about_words && mentions(&cells, "low|lsw|cdab|swapped") {
        Ok(Some(WordOrder::LowFirst))
    } else if is_about_words && mentions(&cells, "high|msw|abcd|big") {
        Ok(Some(WordOrder::HighFirst))
    } else if own.is_empty() || mentions(own, "little") {
        // Makers say "little-endian" for more than one order.
        Ok(None)
    } else {
        Err(format!("the order {} is neither high word first nor low word first", quote(own)))
    }
}

/// How the whole table writes its types.
pub struct Types {
    given: Vec<(String, DataType)>,
    word_order: Option<WordOrder>,
    /// What the column of lengths has for one register: 1, or 2 if it counts bytes.
    count_of_register: Option<usize>,
}

impl Types {
    pub fn settle(
        sheet: &Sheet,
        rows: &[&Row],
        options: &Options,
        questions: &mut Vec<String>,
    ) -> Self {
        let mut types = Self {
            given: options.types.clone(),
            word_order: options.word_order,
            count_of_register: None,
        };
        let mut asked = BTreeSet::new();
        for row in rows.iter().filter(|row| types.of(row).is_none() && !options.skip_bad_rows) {
            let cell = row.get(Role::Type);
            if asked.len() < super::MAX_NAMED_ROWS && asked.insert(spelling(cell)) {
                let (option, what) = match cell {
                    "" => ("--type TYPE".into(), "has no type"),
                    _ => (format!("--type {}=TYPE", quote(cell)), "has this type"),
                };
                questions.push(format!(
                    "{option}, such as u16 or i16, or --skip-bad-rows: line {} {what}",
                    row.line
                ));
            }
        }
        let is_open = |row: &&&Row| {
            types.of(row).is_some_and(|it| it.registers > Some(1)) && stated_order(row) == Ok(None)
        };
        if options.word_order.is_none()
            && let Some(row) = rows.iter().find(is_open)
        {
            questions.push(format!(
                "--word-order high-first or low-first: line {} has a number of several registers",
                row.line
            ));
        }
        let ratios =
            || rows.iter().filter_map(|row| Some((count(row)?, types.of(row)?.registers?)));
        let fitting = |ratio: usize| {
            ratios().filter(|&(count, registers)| count == ratio * registers).count()
        };
        let heading = sheet.columns.heading(Role::Count);
        types.count_of_register = if fitting(1) != fitting(2) {
            Some(if fitting(1) > fitting(2) { 1 } else { 2 })
        } else if mentions(heading, "byte*") {
            Some(2)
        } else {
            mentions(heading, "reg*|word*|quantity|qty|count").then_some(1)
        };
        types
    }

    pub fn of(&self, row: &Row) -> Option<DataType> {
        let cell = row.get(Role::Type);
        let given = self.given.iter().find(|(it, _)| *it == spelling(cell));
        let found = given.map(|(_, it)| *it).or_else(|| parse(cell))?;
        let integer = found.name.strip_prefix(['u', 'i']);
        match (integer, row.get(Role::Signed)) {
            (None, _) | (_, "") => Some(found),
            (Some(bits), sign) if mentions(sign, "yes|y|true|1|x|s|signed") => {
                parse(&format!("i{bits}"))
            }
            (Some(bits), sign) if mentions(sign, "no|n|false|0|u|unsigned") => {
                parse(&format!("u{bits}"))
            }
            _ => None,
        }
    }

    /// The row's type, and all its registers with the most significant first.
    pub fn read(&self, row: &Row, mut registers: Vec<u16>) -> Result<(DataType, Vec<u16>), String> {
        let kind = self
            .of(row)
            .ok_or_else(|| format!("the type {} is not known", quote(row.get(Role::Type))))?;
        let counted =
            count(row).zip(self.count_of_register).map(|(count, each)| count.div_ceil(each));
        let listed = Some(registers.len()).filter(|&count| count > 1);
        let size = kind
            .registers
            .or(listed)
            .or(counted)
            .ok_or("a text needs a range of addresses, or a count of registers")?;
        if let Some(other) = [listed, counted].into_iter().flatten().find(|&other| other != size) {
            return Err(format!("it has {other} register(s), but {} takes {size}", kind.name));
        }
        if listed.is_none() {
            registers = (registers[0]..=u16::MAX).take(size).collect();
        }
        if registers.len() != size || !(1..=512).contains(&size) {
            return Err(format!("{size} registers do not fit at this address"));
        }
        if kind.registers > Some(1)
            && stated_order(row)?.or(self.word_order) == Some(WordOrder::LowFirst)
        {
            registers.reverse();
        }
        Ok((kind, registers))
    }
}

fn count(row: &Row) -> Option<usize> {
    words(row.get(Role::Count)).first()?.parse().ok()
}
