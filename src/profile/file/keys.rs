//! Checks on single keys, which all tables share.

use std::ops::RangeInclusive;

use toml::Spanned;

use crate::profile::mixed::Mixed;
use crate::profile::{LineFormat, Protocol, ProtocolSpec, built_in_text};
use crate::source::{ConfigError, Source};

/// A table, with the file that an error in it points into.
pub type Written<'a, T> = (&'a T, &'a Source);

/// Refuses `key` if it is given and belongs to other protocols.
pub fn check_key<T>(
    key: &str,
    value: Option<&Spanned<T>>,
    protocol: &Protocol,
    source: &Source,
) -> Result<(), ConfigError> {
    let Some(value) = value else { return Ok(()) };
    if protocol.spec().takes(key) {
        return Ok(());
    }
    let owners: Vec<&str> =
        ProtocolSpec::ALL.iter().filter(|spec| spec.takes(key)).map(|spec| spec.name).collect();
    Err(source
        .error(value, format!("{key} is only for protocol = \"{}\"", owners.join("\" or \""))))
}

/// A number within `range`, for a key that has other forms elsewhere.
pub fn number(
    key: &str,
    value: &Spanned<Mixed>,
    range: RangeInclusive<u32>,
    source: &Source,
) -> Result<u32, ConfigError> {
    let &Mixed::Number(number) = value.get_ref() else {
        return Err(source.error(value, format!("{key} must be a whole number, without quotes")));
    };
    let range = (*range.start()).into()..=(*range.end()).into();
    Ok(source.number(key, Some(&Spanned::new(value.span(), number)), range)?.unwrap_or_default())
}

/// The id of a message or of a command, which for a line may be a text.
pub fn id(
    value: &Spanned<Mixed>,
    most: u32,
    protocol: &Protocol,
    source: &Source,
) -> Result<u32, ConfigError> {
    let (Mixed::Text(word), Protocol::Line(format)) = (value.get_ref(), protocol) else {
        return number("id", value, 0..=most, source);
    };
    let room = format.id.as_ref().map_or(usize::MAX, ExactSizeIterator::len);
    let id = LineFormat::id_of(word.as_bytes());
    if word.len() > room || id > most || word.bytes().any(|it| format.separators.contains(&it)) {
        return Err(source.error(value, "this does not fit where [line] has its id"));
    } else if !format.sync.is_empty() && word.as_bytes().starts_with(&format.sync) {
        return Err(source.error(value, "an id is what follows the sync, so leave that out"));
    }
    Ok(id)
}

/// `None` for a built-in profile's formula that no longer works, because the profile that extends
/// it has taken an input away. That costs the formula, and is no error in the user's file.
pub fn unless_inherited<T, K>(
    resolved: Result<T, String>,
    key: &Spanned<K>,
    source: &Source,
    top: &Source,
) -> Result<Option<T>, ConfigError> {
    let is_inherited = !std::ptr::eq(source, top) && built_in_text(source.name()).is_ok();
    match resolved {
        Ok(value) => Ok(Some(value)),
        Err(_) if is_inherited => Ok(None),
        Err(why) => Err(source.error(key, why)),
    }
}
