//! Finds a profile's text from its name or its path.

use std::path::Path;

use super::{BUILT_IN, brands};
use crate::source::{ConfigError, Source, choices};

/// Why a profile cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Invalid(#[from] ConfigError),
}

/// The text of a built-in profile.
pub fn built_in_text(name: &str) -> Result<&'static str, LoadError> {
    let found = BUILT_IN.iter().find(|(known, _)| *known == name);
    found.map(|(_, text)| *text).ok_or_else(|| {
        let known = advice(name);
        LoadError::NotFound(format!(
            "{name:?} is no built-in profile and no path of a .toml or .dbc file; {known}"
        ))
    })
}

/// Which profile the user may have meant.
fn advice(name: &str) -> String {
    let known = || BUILT_IN.iter().map(|(known, _)| *known);
    let is_typo = known().any(|known| strsim::levenshtein(known, name) == 1);
    match &brands::profiles_of(name)[..] {
        [only] if !is_typo => format!("this brand's devices have the profile {only}"),
        several @ [_, _, ..] if !is_typo => format!(
            "this brand's devices have one of {}, which `ampgate profiles` describes",
            several.join(", ")
        ),
        [] if !is_typo => format!(
            "{}; for another device, `ampgate profiles import` makes a profile of its register table",
            choices(name, known())
        ),
        _ => choices(name, known()),
    }
}

/// The text of a built-in profile, or of a file by its path from the file that names it.
pub fn find(name: &str, named_in: &Source) -> Result<Source, LoadError> {
    let extension = Path::new(name).extension().unwrap_or_default();
    if ["csv", "tsv", "xls", "xlsx", "ods"].iter().any(|it| extension.eq_ignore_ascii_case(it)) {
        return Err(LoadError::NotFound(format!(
            "{name} is a register table, but a profile is a .toml or .dbc file; \
             `ampgate profiles import` makes one of a CSV file"
        )));
    }
    if name.contains(['/', '.']) {
        let path = Path::new(name);
        crate::source::refuse_tilde(path).map_err(|why| LoadError::NotFound(why.into()))?;
        let read = if is_dbc(name) { Source::read_dbc_beside } else { Source::read_beside };
        // The dot may be that of a rating, as in "Sunsynk 3.6".
        let is_rating = extension.as_encoded_bytes().first().is_some_and(u8::is_ascii_digit);
        read(named_in, name).map_err(|error| {
            LoadError::NotFound(if is_rating {
                format!("{error}; {}", advice(name))
            } else {
                error.to_string()
            })
        })
    } else {
        Ok(Source::new(name, "", built_in_text(name)?))
    }
}

pub fn is_dbc(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("dbc"))
}
