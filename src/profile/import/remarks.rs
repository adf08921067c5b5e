//! Finds a scale, an offset or a sign that a table gives only in words.

use rust_decimal::Decimal;

use super::columns::Role;
use super::scale::Scaling;
use super::sheet::Row;
use super::type_cell::DataType;
use super::{mentions, quote, words};

/// Refuses a row whose other cells say that its value is not what its columns make it.
pub fn check(row: &Row, kind: DataType, scaling: &Scaling) -> Result<(), String> {
    let has_scale = scaling.scale != Decimal::ONE
        || !row.get(Role::Scale).is_empty()
        || kind.registers.is_none();
    let doubt = |text: &str| {
        if !has_scale && names_a_scale(text) {
            Some("a scale")
        } else if scaling.offset.is_zero() && names_an_offset(text) {
            Some("an offset")
        } else {
            (kind.name.starts_with('u') && mentions(text, "signed|s16|s32|int16|int32"))
                .then_some("a sign")
        }
    };
    if let Some(what) = doubt(row.get(Role::Name)) {
        return Err(format!("its name gives {what}, which belongs in a column of its own"));
    }
    for (index, remark) in &row.remarks {
        if let Some(what) = doubt(remark) {
            return Err(format!(
                "{} may give {what}; put that in a column of its own, or give --column ignore={}",
                quote(remark),
                index + 1
            ));
        }
    }
    Ok(())
}

/// As `Volt*10` and `unit 0.1V` do, but not the range `0.1-100`.
fn names_a_scale(text: &str) -> bool {
    let text = text.replace(' ', "").replace(',', ".");
    let ends = |rest: &str, others: &str| {
        !rest.starts_with(|it: char| it.is_ascii_digit() || others.contains(it))
    };
    let is_factor = |(at, mark): (usize, &str)| {
        let rest = text[at + mark.len()..].strip_prefix("10").map(|it| it.trim_start_matches('0'));
        let is_hex = mark == "x" && text[..at].ends_with('0');
        !is_hex
            && rest
                .is_some_and(|rest| !rest.starts_with(|it: char| it.is_ascii_digit() || it == 'm'))
    };
    let is_step = |(at, _): (usize, &str)| {
        let rest = text[at + 2..].trim_start_matches('0').strip_prefix('1');
        !text[..at].ends_with(|it: char| it.is_ascii_digit())
            && rest.is_some_and(|it| ends(it, "-~–."))
    };
    text.match_indices(['*', '×', 'x', '/']).any(is_factor) || text.match_indices("0.").any(is_step)
}

fn names_an_offset(text: &str) -> bool {
    let is_number = |word: &str| word.starts_with(|it: char| it.is_ascii_digit()) && word != "0";
    words(text).windows(2).any(|pair| pair[0] == "offset" && is_number(&pair[1]))
}
