//! The ways in which one cell writes an address, a list of them or a range.

/// Between the first and the last address of a range.
const RANGE_MARKS: [&str; 7] = ["...", "..", "…", " to ", "~", "–", "—"];

/// The base of an address that does not show its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Radix {
    Decimal,
    Hex,
}

/// One address as it is written.
pub struct Token<'a> {
    pub digits: &'a str,
    pub is_marked_hex: bool,
}

impl<'a> Token<'a> {
    fn new(text: &'a str) -> Option<Self> {
        let marked = text.strip_prefix("0x").or(text.strip_suffix('h')).or(text.strip_prefix('$'));
        // A spreadsheet may have given a whole number decimals.
        let digits =
            marked.unwrap_or(text.strip_suffix(".00").or(text.strip_suffix(".0")).unwrap_or(text));
        let is_hex =
            (1..=8).contains(&digits.len()) && digits.bytes().all(|it| it.is_ascii_hexdigit());
        is_hex.then_some(Self { digits, is_marked_hex: marked.is_some() })
    }

    pub fn has_letters(&self) -> bool {
        !self.digits.bytes().all(|it| it.is_ascii_digit())
    }

    pub fn value(&self, radix: Radix) -> Option<u32> {
        u32::from_str_radix(
            self.digits,
            if self.is_marked_hex || radix == Radix::Hex { 16 } else { 10 },
        )
        .ok()
    }
}

/// A cell in lower case, with `-` for any mark of a range, and with no separator of thousands.
/// Of `32064 (0x7D40)` it is the part in hex.
pub fn normalise(cell: &str) -> String {
    let hex = cell.split(['(', ')']).find(|part| part.contains("0x"));
    let cell = hex.unwrap_or(cell).trim().to_lowercase();
    if let Some((high, low)) = cell.split_once(|it: char| it.is_whitespace() || ".,'".contains(it))
        && let (1..=3, 3, Ok(first), Ok(second)) =
            (high.len(), low.len(), high.parse::<u32>(), low.parse::<u32>())
    {
        // "604 700" lists two registers, but "40 001" and "400 101" are one.
        let is_list =
            second == first + 1 && first >= 99 || high.len() == 3 && ![300, 400].contains(&first);
        if !is_list {
            return format!("{high}{low}");
        }
    }
    RANGE_MARKS.iter().fold(cell, |cell, mark| cell.replace(mark, "-"))
}

pub fn tokens(normalised: &str) -> Option<Vec<Token<'_>>> {
    let parts = normalised.split(|it: char| it.is_whitespace() || "-,;/&+".contains(it));
    let tokens: Option<Vec<_>> = parts.filter(|it| !it.is_empty()).map(Token::new).collect();
    tokens.filter(|tokens| !tokens.is_empty() && !normalised.starts_with('-'))
}

pub fn is_number(cell: &str) -> bool {
    cell.starts_with(|it: char| it.is_ascii_digit()) && tokens(&normalise(cell)).is_some()
}

pub fn is_marked_hex(cell: &str) -> bool {
    tokens(&normalise(cell)).is_some_and(|tokens| tokens[0].is_marked_hex)
}

pub fn first_number(cell: &str) -> Option<u32> {
    tokens(&normalise(cell))?[0].value(Radix::Decimal)
}
