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

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the tests write the included files")]
mod tests {
    use crate::config::Config;
    use crate::source::Source;

    const FLEET: &str = "include = ['site.toml']
        [uplink]
        url = 'mqtt://fleet'
        max_rate = 5
        [[bus]]
        name = 'a'
        port = 'a'
        [[device]]
        name = 'ems'
        bus = 'a'
        profile = 'ems'";

    fn with_site(site: &str) -> Result<Config, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("site.toml"), site).unwrap();
        Config::parse(&Source::new("fleet.toml", folder.path(), FLEET)).map_err(|it| it.to_string())
    }

    #[test]
    fn a_site_adds_keys_and_devices_and_its_values_win() {
        let site = "gateway.id = 'g'\nuplink.max_rate = 7
            device = [{ name = 'pcs', bus = 'a', profile = 'pcs' }]";
        let config = with_site(site).unwrap();
        let uplink = config.uplink.unwrap();
        assert_eq!((&*uplink.broker.url.host, uplink.max_rate), ("fleet", 7));
        assert_eq!([&config.devices[0].name, &config.devices[1].name], ["ems", "pcs"]);
    }

    #[test]
    fn an_error_names_the_file_and_the_line_that_have_it() {
        for (site, words) in [
            ("gateway.id = 'g'\n\nuplink.max_rate = -1", "site.toml:3: max_rate is -1"),
            ("gateway.id = 'g'\n[uplnk]", "site.toml:2: unknown key `uplnk`"),
            ("\n\n[gateway", "site.toml:3: at column 9"),
            ("include = ['site.toml']", "site.toml:1: an included file cannot include"),
            ("gateway.id = 'g'\n[[bus]]\nname = 'a'\nport = 'b'", "site.toml:3: a second bus"),
        ] {
            let error = with_site(site).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
        let missing = Config::parse(&Source::new("fleet.toml", "", FLEET)).unwrap_err().to_string();
        assert!(missing.starts_with("fleet.toml:1: site.toml: cannot be read"), "{missing}");
    }
}
