//! `exec`: a program and its arguments.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use serde::Deserialize;
use toml::Spanned;

use crate::secret::Secret;
use crate::source::{ConfigError, Source};

/// Any other variable of the environment may hold a secret.
const PUBLIC_VARIABLES: [&str; 7] = ["PATH", "HOME", "PWD", "USER", "LOGNAME", "SHELL", "LANG"];

/// The program of an `exec` consumer.
#[derive(Debug, PartialEq)]
pub struct Program {
    /// What errors call it.
    pub name: String,
    /// An absolute path or a bare name to look for in `PATH`, and then the arguments.
    pub command_line: Secret<Vec<OsString>>,
    /// The configuration's, and the program's working folder.
    pub folder: PathBuf,
}

impl Program {
    /// Why it could not be started now.
    pub fn obstacle(&self) -> Option<String> {
        let can_run =
            |path: &Path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
        let path = Path::new(self.command_line.expose().first()?);
        let search = std::env::var_os("PATH").unwrap_or_default();
        let is_found = path.is_absolute() && can_run(path)
            || std::env::split_paths(&search).any(|folder| can_run(&folder.join(path)));
        if is_found {
            return None;
        }
        let advice =
            if self.name.ends_with('…') { "; each argument is an item of its own" } else { "" };
        Some(format!("{} is no executable file{advice}", self.name))
    }

    /// Its arguments, and the environment that it inherits.
    pub(super) fn secrets(&self) -> Secret<Vec<Vec<u8>>> {
        let arguments = self.command_line.expose().iter().skip(1).cloned();
        let variables = std::env::vars_os()
            .filter(|(name, _)| !PUBLIC_VARIABLES.iter().any(|public| name == public));
        let values = arguments.chain(variables.map(|(_, value)| value));
        Secret::new(values.map(OsString::into_vec).collect())
    }
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a list such as [\"/usr/bin/logger\", \"-t\", \"alarm\"]; no shell splits a string"
)]
/// The `exec` key as it is written.
pub enum Arguments {
    List(Vec<String>),
}

pub fn resolve(list: &Spanned<Arguments>, source: &Source) -> Result<Program, ConfigError> {
    let Arguments::List(words) = list.get_ref();
    let Some((name, arguments)) = words.split_first().filter(|(name, _)| !name.is_empty()) else {
        return Err(source.error(list, "exec must start with a program"));
    };
    if words.iter().any(|word| word.contains('\0')) {
        return Err(source.error(list, "an argument cannot hold a NUL"));
    }
    let folder = std::path::absolute(source.folder().join("."))
        .map_err(|error| source.error(list, error))?;
    let locate = |name: &str| if name.contains('/') { folder.join(name) } else { name.into() };
    // A file that a job has brought is not in that folder, so it goes by its whole path.
    let find_sent = |word: PathBuf| {
        let (named, found) = (folder.join(&word), source.files().locate(folder.join(&word)));
        if found == named { word.into() } else { found.into() }
    };
    let command_line =
        [locate(name)].into_iter().chain(arguments.iter().map(Into::into)).map(find_sent);
    // A whole command line may have been written as the first item, so only a plain path is shown.
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-+~".contains(letter);
    let name = match name.split_once(|letter| !is_plain(letter)) {
        Some((plain, _)) => format!("{}…", locate(plain).display()),
        None => locate(name).display().to_string(),
    };
    Ok(Program { name, command_line: Secret::new(command_line.collect()), folder })
}
