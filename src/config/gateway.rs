//! `[gateway]`: who this gateway is.

use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use crate::source::scalar::Name;
use crate::source::{ConfigError, Source};

pub const DEFAULT_DATA_DIR: &str = "/var/lib/ampgate";
/// What unwritten flash and EEPROM read as.
const ERASED: u8 = 0xFF;

/// This gateway's identity and its data folder.
#[derive(Clone, Debug)]
pub struct Gateway {
    pub id: String,
    pub data_dir: PathBuf,
    /// The board's clock is right even when the kernel does not say so.
    pub clock_trusted: bool,
}

/// The table as it is written, before it is checked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    id: Option<Name>,
    id_file: Option<Spanned<PathBuf>>,
    data_dir: Option<Spanned<PathBuf>>,
    clock: Option<Clock>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Clock {
    Auto,
    Trusted,
}

pub fn resolve(table: Option<Table>, source: &Source) -> Result<Gateway, ConfigError> {
    let missing = || {
        source
            .file_error("gateway.id is missing; start the file with [gateway] and id = \"home-42\"")
    };
    let table = table.ok_or_else(missing)?;
    let id = match (table.id, &table.id_file) {
        (Some(id), None) => id,
        (None, Some(path)) => id_in(source.read_named(path)?).map_err(|why| {
            source.error(path, format!("{} {why}", source.folder().join(path.get_ref()).display()))
        })?,
        (Some(_), Some(path)) => return Err(source.error(path, "give id or id_file, not both")),
        (None, None) => return Err(missing()),
    };
    let data_dir = table.data_dir.map(|path| source.path(&path)).transpose()?;
    Ok(Gateway {
        id: id.0,
        data_dir: data_dir.unwrap_or_else(|| DEFAULT_DATA_DIR.into()),
        clock_trusted: table.clock == Some(Clock::Trusted),
    })
}

/// Refuses what every board of a fleet might hold alike: gateways that share an id push each other
/// off the broker. No error repeats the file, which could be a key that was named by mistake.
fn id_in(mut file: Vec<u8>) -> Result<Name, &'static str> {
    while file.pop_if(|byte| *byte == ERASED).is_some() {}
    let (text, ..) = encoding_rs::UTF_8.decode(&file);
    // The device tree ends its strings with a NUL.
    let id = text.trim_matches(|letter: char| letter.is_whitespace() || letter == '\0');
    let is_all = |digits: &str| id.chars().all(|letter| digits.contains(letter));
    // systemd writes that word to /etc/machine-id in an image that has never booted.
    if is_all("0-") || is_all("fF-") || id == "uninitialized" {
        return Err("holds no id yet; write this board's serial number to it");
    }
    Name::parse(id)
        .filter(|_| id.is_ascii())
        .ok_or("must hold only the id: one line of 1 to 64 ASCII letters, digits, '-', '_' or '.'")
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the tests write the board's files")]
mod tests {
    use crate::config::Config;
    use crate::source::Source;

    fn id(keys: &str, serial_number: &[u8]) -> Result<String, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("serial number"), serial_number).unwrap();
        let source = Source::new("site.toml", folder.path(), format!("[gateway]\n{keys}"));
        Config::parse(&source).map(|config| config.gateway.id).map_err(|error| error.to_string())
    }

    fn id_from_file(contents: &[u8]) -> Result<String, String> {
        id("id_file = 'serial number'", contents)
    }

    #[test]
    fn the_id_is_read_however_the_factory_stored_it() {
        for contents in [
            &b"SN-0042"[..],
            b"SN-0042\n",
            b"\r\n  SN-0042 \r\n\r\n",
            b"SN-0042\0",
            b"SN-0042\0\0\xFF\xFF\xFF",
            b"\xEF\xBB\xBFSN-0042",
            b"\xFF\xFES\0N\0-\x000\x000\x004\x002\0\r\0\n\0",
        ] {
            assert_eq!(id_from_file(contents).as_deref(), Ok("SN-0042"), "{contents:?}");
        }
    }

    #[test]
    fn a_board_that_was_never_given_an_id_is_refused() {
        for contents in
            [&b""[..], b"\n", b"\0\0", b"\xFF\xFF", b"00000000\0", b"ffff-FFFF", b"uninitialized\n"]
        {
            let error = id_from_file(contents).unwrap_err();
            assert!(error.contains("serial number holds no id yet"), "{error}");
        }
    }

    #[test]
    fn a_file_with_more_than_an_id_is_refused_and_not_repeated() {
        for contents in
            [&b"Serial\nsecret"[..], b"secret/+", b"secret\0rev-b", b"secret\xE9", &[b's'; 65]]
        {
            let error = id_from_file(contents).unwrap_err();
            assert!(
                error.contains("must hold only the id") && !error.contains("secret"),
                "{error}"
            );
        }
    }

    #[test]
    fn exactly_one_source_of_the_id_is_needed() {
        for (keys, words) in [
            ("", "gateway.id is missing"),
            ("id = 'a'\nid_file = 'serial number'", "give id or id_file, not both"),
            ("id_file = 'absent'", "absent cannot be read"),
        ] {
            let error = id(keys, b"SN-0042").unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
