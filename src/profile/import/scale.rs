//! A table's gains, scales, offsets and units.

use rust_decimal::Decimal;

use super::columns::Role;
use super::sheet::{Row, Sheet};
use super::{Options, mentions, quote};

/// A gain such as 3 has no exact inverse.
const SIGNIFICANT_DIGITS: u32 = 12;
/// An offset beyond that of a temperature in kelvins may count the register's steps.
const MOST_PLAIN_OFFSET: u16 = 274;
/// A longer cell is a remark, and no unit.
const MAX_UNIT_CHARS: usize = 16;
/// The units as profiles spell them, each with other spellings in lower case. Case alone tells
/// `mW` from `MW`, so those are left as they are.
const UNITS: [(&str, &str); 16] = [
    ("°C", "℃|°c|ºc|˚c|° c|degc|deg c|celsius"),
    ("%", "percent|percentage"),
    ("V", "v|volt|volts"),
    ("A", "a|amp|amps|ampere|amperes"),
    ("W", "w|watt|watts"),
    ("kW", "kw"),
    ("Wh", "wh"),
    ("kWh", "kwh|kw·h|kw h|kilo_watt_hour"),
    ("VA", "va|volt_ampere"),
    ("kVA", "kva"),
    ("var", "var"),
    ("kvar", "kvar"),
    ("kvarh", "kvarh"),
    ("Hz", "hz|hertz"),
    ("Ah", "ah"),
    ("h", "hour|hours"),
];

/// What the number in a scale's column does to the raw value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Meaning {
    /// 10 makes it ten times as large
    Multiplies,
    /// 10 makes it a tenth
    Divides,
    /// -1 makes it a tenth
    Exponent,
    /// 1 makes it a tenth
    Decimals,
}

/// What a table's offsets count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OffsetUnit {
    /// Steps of the register: it is added before the scale
    Raw,
    /// The value's unit: it is added after the scale
    Scaled,
}

/// What stands before a number's decimals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// Splits `0,1 kWh` into its number and the rest.
fn split_number(cell: &str) -> (&str, &str) {
    let bytes = cell.as_bytes();
    let digit_at = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_digit);
    let belongs = |at: usize| match bytes[at] {
        b'.' | b',' => digit_at(at + 1),
        b'e' | b'E' => {
            at > 0 && (digit_at(at + 1) || digit_at(at + 2) && b"+-".contains(&bytes[at + 1]))
        }
        b'+' | b'-' => digit_at(at + 1) && (at == 0 || b"eE".contains(&bytes[at - 1])),
        _ => digit_at(at),
    };
    let (number, rest) =
        cell.split_at((0..bytes.len()).find(|&at| !belongs(at)).unwrap_or(bytes.len()));
    (number, rest.trim())
}

/// Whether `number` could be 1 or 1000, as `1.000` and `1,000` can.
fn is_ambiguous(number: &str) -> bool {
    let parts = number.trim_start_matches(['+', '-']).split_once(['.', ',']);
    parts.is_some_and(|(whole, rest)| {
        (1..=3).contains(&whole.len())
            && !whole.starts_with('0')
            && rest.len() == 3
            && rest.bytes().all(|it| it.is_ascii_digit())
    })
}

fn to_decimal(number: &str, mark: DecimalMark) -> Option<Decimal> {
    let separator = if mark == DecimalMark::Point { ',' } else { '.' };
    let has_thousands = is_ambiguous(number) || number.contains('.') && number.contains(',');
    let text = if has_thousands { number.replace(separator, "") } else { number.to_owned() };
    let text = text.replace(',', ".");
    if text.contains(['e', 'E']) { Decimal::from_scientific(&text).ok() } else { text.parse().ok() }
}

fn power_of_ten(exponent: Decimal) -> Option<Decimal> {
    let exponent = i8::try_from(exponent)
        .ok()
        .filter(|it| exponent.is_integer() && it.unsigned_abs() <= 12)?;
    Decimal::from_scientific(&format!("1e{exponent}")).ok()
}

fn inverse(number: Decimal) -> Option<Decimal> {
    Decimal::ONE.checked_div(number)?.round_sf(SIGNIFICANT_DIGITS)
}

/// A cell of the scale's column.
enum Cell<'a> {
    /// Its meaning is the column's.
    Bare(Decimal),
    /// It says what it does, as `/10` and `0.1 V` do. This is the scale, and any unit.
    Stated(Decimal, &'a str),
}

/// What turns one row's raw number into its value.
#[derive(Clone)]
pub struct Scaling {
    pub scale: Decimal,
    pub offset: Decimal,
    pub unit: String,
}

/// How the whole table writes its scales.
pub struct Scales {
    mark: DecimalMark,
    meaning: Meaning,
    is_offset_raw: bool,
}

impl Scales {
    pub fn settle(
        sheet: &Sheet,
        rows: &[&Row],
        options: &Options,
        questions: &mut Vec<String>,
    ) -> Self {
        let cells = rows
            .iter()
            .flat_map(|row| [Role::Scale, Role::Offset, Role::Unit].map(|role| row.get(role)));
        let numbers: Vec<&str> = cells
            .map(|cell| split_number(cell.trim_start_matches(['x', '×', '*', '/', '÷', ' '])).0)
            .collect();
        let shows =
            |mark| numbers.iter().any(|it| it.matches(['.', ',']).eq([mark]) && !is_ambiguous(it));
        let shown = (shows(".") != shows(","))
            .then(|| if shows(".") { DecimalMark::Point } else { DecimalMark::Comma });
        let mark = options.decimal_mark.or(shown);
        if mark.is_none()
            && let Some(number) = numbers.iter().find(|it| is_ambiguous(it))
        {
            questions
                .push(format!("--decimal-mark point or comma: {number} could be read either way"));
        }
        let mut scales = Self {
            mark: mark.unwrap_or(DecimalMark::Point),
            meaning: Meaning::Multiplies,
            is_offset_raw: options.offset == Some(OffsetUnit::Raw),
        };
        let bare = |row: &&Row| match scales.cell(row.get(Role::Scale))? {
            Cell::Bare(number) => Some(number),
            Cell::Stated(..) => None,
        };
        let bare: Vec<Decimal> = rows.iter().filter_map(bare).collect();
        let heading = sheet.columns.heading(Role::Scale);
        match options.scale.or_else(|| meaning_of(heading, &bare)) {
            Some(meaning) => scales.meaning = meaning,
            None => questions.push(format!(
                "--scale multiplies, divides, exponent or decimals: what does {} under {} do to a raw value?",
                bare.iter().find(|&&it| it != Decimal::ONE).unwrap_or(&Decimal::ONE),
                quote(heading)
            )),
        }
        let may_be_raw = |it: Scaling| {
            it.scale.abs() < Decimal::ONE && it.offset.abs() > MOST_PLAIN_OFFSET.into()
        };
        if options.offset.is_none()
            && let Some(row) = rows.iter().find(|row| scales.read(row).is_ok_and(may_be_raw))
        {
            questions.push(format!("--offset raw or scaled: is the offset in line {} added before the scale, or after it?", row.line));
        }
        scales
    }

    /// The number that is all of `text`.
    fn number(&self, text: &str) -> Option<Decimal> {
        let (number, rest) = split_number(text.trim());
        to_decimal(number, self.mark).filter(|_| rest.is_empty())
    }

    fn cell<'a>(&self, cell: &'a str) -> Option<Cell<'a>> {
        // SMA's tables give a format in place of a scale.
        let decimals = match cell {
            "TEMP" => Some("1"),
            "ENUM" | "TAGLIST" | "RAW" | "DT" | "TM" | "FW" | "UTF8" | "Duration" | "Dauer" => {
                Some("0")
            }
            _ => cell.strip_prefix("FIX"),
        };
        if let Some(decimals) = decimals {
            return Some(Cell::Stated(power_of_ten(-self.number(decimals)?)?, ""));
        }
        if let Some(exponent) = cell.strip_prefix("10^") {
            return Some(Cell::Stated(
                power_of_ten(self.number(exponent.trim_matches(['(', ')']))?)?,
                "",
            ));
        }
        if let Some(divisor) = cell.strip_prefix("1/").or(cell.strip_prefix(['/', '÷'])) {
            return Some(Cell::Stated(inverse(self.number(divisor)?)?, ""));
        }
        if let Some(thousands) = cell.strip_suffix(" 000").and_then(|it| it.parse::<u16>().ok()) {
            return Some(Cell::Bare((u32::from(thousands) * 1000).into()));
        }
        // "x10" may say what the register is to the value, or the reverse.
        let (number, unit) = split_number(cell.trim_start_matches(['x', '×', '*', ' ']));
        let number = to_decimal(number, self.mark)?;
        match unit {
            "" => Some(Cell::Bare(number)),
            _ => is_unit(unit).then_some(Cell::Stated(number, unit)),
        }
    }

    fn apply(&self, number: Decimal) -> Option<Decimal> {
        match self.meaning {
            Meaning::Multiplies => Some(number),
            Meaning::Divides => inverse(number),
            Meaning::Exponent => power_of_ten(number),
            Meaning::Decimals => power_of_ten(-number),
        }
    }

    /// The step that a unit such as `0.1V` or `V/10` has, and the unit alone.
    fn unit<'a>(&self, cell: &'a str) -> Result<(Decimal, &'a str), String> {
        let unclear = || {
            format!("the unit {} does not say which way it scales; write it like 0.1V", quote(cell))
        };
        if let Some((unit, divisor)) = cell.rsplit_once('/')
            && let Some(divisor) = self.number(divisor)
        {
            return Ok((
                inverse(divisor).ok_or_else(unclear)?,
                unit.trim().trim_start_matches('1'),
            ));
        }
        let (number, unit) = split_number(cell);
        let has_factor = |(_, factor)| !split_number(str::trim(factor)).0.is_empty();
        if cell.rsplit_once(['*', '×', 'x', '^']).is_some_and(has_factor) {
            return Err(unclear());
        }
        let unit = unit.trim_start_matches(['*', '×', ' ']);
        if !unit.is_empty() && !is_unit(unit) {
            return Ok((Decimal::ONE, ""));
        }
        let step =
            if number.is_empty() { Some(Decimal::ONE) } else { to_decimal(number, self.mark) };
        Ok((step.ok_or_else(unclear)?, unit))
    }

    pub fn read(&self, row: &Row) -> Result<Scaling, String> {
        let (cell, offset) = (row.get(Role::Scale), row.get(Role::Offset));
        let (scale, its_unit) = match self.cell(cell) {
            _ if cell.is_empty() => (Some(Decimal::ONE), ""),
            Some(Cell::Bare(number)) => (self.apply(number), ""),
            Some(Cell::Stated(scale, unit)) => (Some(scale), unit),
            None => (None, ""),
        };
        let scale = scale.ok_or_else(|| format!("{} is no scale", quote(cell)))?;
        let (step, unit) = self.unit(row.get(Role::Unit))?;
        if scale != step && scale != Decimal::ONE && step != Decimal::ONE {
            return Err(format!("its scale is {scale}, but its unit says {step}"));
        }
        let scale = if scale == Decimal::ONE { step } else { scale };
        if !(Decimal::new(1, 12)..=Decimal::from(1_000_000_000)).contains(&scale.abs()) {
            return Err(format!("its scale is {scale}, which no value can have"));
        }
        let number = if offset.is_empty() { Some(Decimal::ZERO) } else { self.number(offset) };
        let offset = number.ok_or_else(|| format!("{} is no offset", quote(offset)))?;
        let offset = if self.is_offset_raw { offset.saturating_mul(scale) } else { offset };
        let unit = if unit.is_empty() { its_unit } else { unit };
        let usual =
            UNITS.iter().find(|(_, others)| others.split('|').any(|it| it == unit.to_lowercase()));
        Ok(Scaling { scale, offset, unit: usual.map_or(unit, |it| it.0).to_owned() })
    }
}

fn is_unit(text: &str) -> bool {
    text.chars().count() <= MAX_UNIT_CHARS
        && text.starts_with(|first: char| first.is_alphabetic() || "°℃%˚‰".contains(first))
        && !text.contains([':', '=', '\n'])
}

/// `None` if the heading and the numbers could mean more than one thing.
fn meaning_of(heading: &str, numbers: &[Decimal]) -> Option<Meaning> {
    let fractions = numbers.iter().filter(|it| !it.is_zero() && it.abs() < Decimal::ONE).count();
    let has_multiple = numbers.iter().any(|it| it.abs() > Decimal::ONE);
    if mentions(heading, "exponent") {
        Some(Meaning::Exponent)
    } else if mentions(heading, "decimals|decimal places") {
        Some(Meaning::Decimals)
    } else if mentions(heading, "divis*|divider") {
        Some(Meaning::Divides)
    } else if mentions(heading, "gain|增益") && has_multiple {
        // Inverter makers' gain is what the register is to the value.
        (fractions == 0).then_some(Meaning::Divides)
    } else {
        let are_steps = mentions(heading, "multipl*|resolution|auflösung")
            && numbers.iter().all(|it| *it > Decimal::ZERO);
        // Most steps are finer than their unit. So a column of divisors has fractions too, but few.
        let multiples = numbers.iter().filter(|it| it.abs() > Decimal::ONE).count();
        let are_fractions = fractions > multiples
            && !(has_multiple && mentions(heading, "factor|scalefactor|faktor|sf"));
        (are_fractions || are_steps || numbers.iter().all(|&it| it == Decimal::ONE))
            .then_some(Meaning::Multiplies)
    }
}
