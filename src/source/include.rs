//! `include`: one configuration in several files, such as a fleet's and one site's.
//!
//! The files' texts are joined, so that one offset names a place in any of them. Each is parsed by
//! itself, and the tables are merged.

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{ConfigError, Source};

const MAX_INCLUDES: usize = 16;

/// An included file.
#[derive(Clone)]
pub struct Included {
    pub name: String,
    /// Where its text starts in the joined text.
    pub start: usize,
}

#[derive(Deserialize)]
struct Outline {
    #[serde(default)]
    include: Vec<Spanned<String>>,
}

impl Source {
    /// This file, followed by those that its `include` names.
    pub fn with_includes(&self) -> Result<Self, ConfigError> {
        let own = self.confidential();
        let names = own.parse_toml::<Outline>()?.include;
        if let Some(name) = names.get(MAX_INCLUDES) {
            return Err(own.error(name, format!("at most {MAX_INCLUDES} files can be included")));
        }
        let (mut joined, mut text) = (self.clone(), self.text.to_string());
        for name in &names {
            own.path(name)?;
            let file = self.read_beside(name.get_ref()).map_err(|why| own.error(name, why))?;
            let file = file.confidential();
            if let Some(nested) = file.parse_toml::<Outline>()?.include.first() {
                return Err(file.error(nested, "an included file cannot include another"));
            }
            text.push('\n');
            joined.included.push(Included { name: file.name, start: text.len() });
            text.push_str(&file.text);
        }
        joined.text = text.into();
        Ok(joined)
    }

    /// The text of each file. Spaces stand for the files before it, so the offsets stay right.
    pub(super) fn padded_texts(&self) -> Vec<String> {
        let (mut texts, mut start) = (Vec::new(), 0);
        for end in self.included.iter().map(|it| it.start).chain([self.text.len()]) {
            texts.push(" ".repeat(start) + &self.text[start..end]);
            start = end;
        }
        texts
    }
}

/// Adds the keys of a later file. Tables are merged, lists of tables are joined, and any other
/// value replaces the earlier one.
pub fn merge<'a>(table: &mut DeTable<'a>, later: DeTable<'a>) {
    let has_tables =
        |items: &[Spanned<DeValue<'_>>]| items.iter().any(|it| it.get_ref().is_table());
    for (key, value) in later {
        let span = value.span();
        match (table.get_mut(&key).map(Spanned::get_mut), value.into_inner()) {
            (Some(DeValue::Table(earlier)), DeValue::Table(later)) => merge(earlier, later),
            (Some(DeValue::Array(earlier)), DeValue::Array(later)) if has_tables(earlier) => {
                later.into_iter().for_each(|item| earlier.push(item))
            }
            (_, value) => drop(table.insert(key, Spanned::new(span, value))),
        }
    }
}
