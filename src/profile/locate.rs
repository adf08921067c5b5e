//! Finds a profile's text from its name or its path.

use std::path::Path;

use super::BUILT_IN;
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
        let known = choices(name, BUILT_IN.iter().map(|(known, _)| *known));
        LoadError::NotFound(format!(
            "{name:?} is no built-in profile and no path of a .toml or .dbc file; {known}"
        ))
    })
}

/// The text of a built-in profile, or of a file by its path from the file that names it.
pub fn find(name: &str, named_in: &Source) -> Result<Source, LoadError> {
    let extension = Path::new(name).extension().unwrap_or_default();
    if ["csv", "tsv", "xls", "xlsx", "ods"].iter().any(|it| extension.eq_ignore_ascii_case(it)) {
        return Err(LoadError::NotFound(format!(
            "{name} is a register table, but a profile is a .toml or .dbc file; \
             `ampgate profiles eastron-sdm120` prints one to start from"
        )));
    }
    if name.contains(['/', '.']) {
        let path = Path::new(name);
        crate::source::refuse_tilde(path).map_err(|why| LoadError::NotFound(why.into()))?;
        let read = if is_dbc(name) { Source::read_dbc_beside } else { Source::read_beside };
        read(named_in, name).map_err(|error| LoadError::NotFound(error.to_string()))
    } else {
        Ok(Source::new(name, "", built_in_text(name)?))
    }
}

pub fn is_dbc(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("dbc"))
}
