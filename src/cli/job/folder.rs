//! Chooses and packs the files of a configuration's folder.
//!
//! Such a folder often holds more than a gateway needs, and the broker can read a job. So only the
//! files that the configuration names are sent, never a private key, and a password only
//! if that is asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use miniz_oxide::deflate::compress_to_vec_zlib;
use serde_json::Value;

use crate::manage::changes::MAIN_FILE;
use crate::manage::job::{FileEntry, MAX_FILES, MAX_FILES_BYTES};
use crate::source::{Source, read_bounded};

const BEST_COMPRESSION: u8 = 10;
/// Without a main file, a folder's files of these kinds are sent, with those that they name.
const LOOSE_KINDS: [&str; 4] = ["toml", "dbc", "pub", "pem"];
const MAX_DEPTH: usize = 4;

/// The entries of the files to send, and their compressed contents.
pub fn pack(folder: &Path, with_passwords: bool) -> Result<(Vec<FileEntry>, Vec<u8>), String> {
    let mut named =
        Named { wanted: vec![MAIN_FILE.into()], secret: BTreeSet::new(), with_passwords };
    if !folder.join(MAIN_FILE).is_file() {
        named.wanted = loose_files(folder, Path::new(""))?;
    }
    let mut files = BTreeMap::new();
    while let Some(name) = named.wanted.pop() {
        let path = folder.join(&name);
        if files.contains_key(&name) || !path.is_file() {
            continue;
        }
        let contents = read_bounded(&path).map_err(|why| format!("{} {why}", path.display()))?;
        if holds_private_key(&contents) {
            log::warn!(
                "{} holds a private key, so it is not sent; the board's own is used",
                path.display()
            );
            continue;
        }
        if has_kind(&name, &["toml"]) {
            let table = Source::read(&path).and_then(|source| source.confidential().parse_toml());
            named.add(&table.map_err(|error| error.to_string())?, &name);
        }
        files.insert(name, contents);
    }
    for name in named.secret.iter().filter(|name| folder.join(name).is_file()) {
        files.remove(name);
        log::warn!("{} is a secret, so it is not sent; the board's own is used", name.display());
    }
    let total: usize = files.values().map(Vec::len).sum();
    if files.is_empty() {
        return Err(format!(
            "{} holds no {MAIN_FILE}, and no other file to send",
            folder.display()
        ));
    }
    if files.len() > MAX_FILES || total as u64 > MAX_FILES_BYTES {
        return Err(format!(
            "a job has at most {MAX_FILES} files of {MAX_FILES_BYTES} bytes in all"
        ));
    }
    let entry = |(name, contents): (&PathBuf, &Vec<u8>)| FileEntry {
        name: name.to_string_lossy().into_owned(),
        size: contents.len() as u64,
        executable: folder
            .join(name)
            .metadata()
            .is_ok_and(|it| it.permissions().mode() & 0o100 != 0),
    };
    let entries: Vec<FileEntry> = files.iter().map(entry).collect();
    log::info!("sending {}", entries.iter().map(|it| &*it.name).collect::<Vec<_>>().join(", "));
    let all = files.into_values().collect::<Vec<_>>().concat();
    Ok((entries, compress_to_vec_zlib(&all, BEST_COMPRESSION)))
}

fn has_kind(name: &Path, kinds: &[&str]) -> bool {
    kinds.iter().any(|kind| name.extension().is_some_and(|it| it.eq_ignore_ascii_case(kind)))
}

/// The files of the [`LOOSE_KINDS`] in `folder`'s subfolder `below`, and in the folders of that.
fn loose_files(folder: &Path, below: &Path) -> Result<Vec<PathBuf>, String> {
    let mut names = Vec::new();
    let entries = folder.join(below).read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    for entry in entries.map_err(|error| format!("{}: {error}", folder.join(below).display()))? {
        let name = below.join(entry.file_name());
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if entry.path().is_dir() && below.components().count() < MAX_DEPTH {
            names.extend(loose_files(folder, &name)?);
        } else if has_kind(&name, &LOOSE_KINDS) {
            names.push(name);
        }
    }
    Ok(names)
}

/// The paths that have been found in the TOML files so far.
struct Named {
    /// Those that are yet to be looked at.
    wanted: Vec<PathBuf>,
    secret: BTreeSet<PathBuf>,
    with_passwords: bool,
}

impl Named {
    /// Takes each text in `value`, which is a part of `file`, as a possible path.
    fn add(&mut self, value: &Value, file: &Path) {
        match value {
            Value::String(text) => self.wanted.extend(inside(Path::new(text))),
            Value::Array(items) => items.iter().for_each(|item| self.add(item, file)),
            Value::Object(table) => table.iter().for_each(|(key, it)| self.add_key(key, it, file)),
            _ => {}
        }
    }

    fn add_key(&mut self, key: &str, value: &Value, file: &Path) {
        let path = Path::new(value.as_str().unwrap_or_default());
        match key {
            "extends" => self.wanted.extend(inside(&file.with_file_name(path))),
            "port" => {
                let program = value.as_str().and_then(|port| port.strip_prefix("exec://"));
                self.wanted.extend(program.and_then(|it| inside(Path::new(it))));
            }
            "password_file" if self.with_passwords => self.add(value, file),
            "key_file" | "password_file" => self.secret.extend(inside(path)),
            // On a board these differ from what they are here.
            "id_file" | "data_dir" => {}
            _ => self.add(value, file),
        }
    }
}

/// The plain form of a relative path. `None` if it leads out of the folder.
fn inside(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            Component::ParentDir if plain.pop() => {}
            _ => return None,
        }
    }
    Some(plain)
}

fn holds_private_key(contents: &[u8]) -> bool {
    let (text, ..) = encoding_rs::UTF_8.decode(contents);
    let is_minisign =
        text.starts_with("untrusted comment:") && crate::config::public_key(contents).is_none();
    is_minisign || text.contains("PRIVATE KEY-----")
}
