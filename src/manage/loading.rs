//! Reads the configuration that results from the board's own files and those that jobs have brought.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::changes::{Changes, MAIN_FILE, Replacement};
use super::{State, store};
use crate::config::{Config, read_regular};
use crate::source::{ConfigError, Files, Source, sha256};
use crate::storage::Area;
use crate::storage::workers::Folder;

/// The board's own configuration. The installer believes nothing else.
pub struct Board {
    path: PathBuf,
    pub config: Config,
    /// Where the jobs' files are.
    pub folder: Folder,
}

impl Board {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let config = Config::load(path)?;
        let folder = Folder::new(&config.gateway.data_dir, Area::Manage);
        Ok(Self { path: path.to_owned(), config, folder })
    }

    /// The stored state of the jobs.
    pub fn state(&self) -> Result<State, ConfigError> {
        if !self.folder.exists() {
            return Ok(State::default());
        }
        store::load(&self.folder).map_err(|error| self.error(error))
    }

    pub fn keys(&self) -> &[String] {
        self.config.manage.as_ref().map_or(&[], |manage| &manage.keys)
    }

    /// The configuration to run with. Whatever the jobs' files say, the keys are those of the last
    /// rotation, the hook is the board's, and a board without `[manage]` takes no jobs.
    pub fn in_force(&self, state: &State) -> Result<Config, ConfigError> {
        let mut config = self.with(state.changes_in_force())?.0;
        match (&mut config.manage, &self.config.manage) {
            (Some(manage), Some(own)) => {
                manage.keys = state.trust.keys(&own.keys).to_vec();
                manage.hook.clone_from(&own.hook);
            }
            (manage, _) => *manage = None,
        }
        Ok(config)
    }

    /// The configuration just as its files have it after `changes`, and the names of those
    /// among the changes that it does not use.
    pub fn with(&self, changes: &Changes) -> Result<(Config, Vec<String>), ConfigError> {
        let (mut replaced, mut superseded) = (Vec::new(), Vec::new());
        for (name, file) in &changes.files {
            if file.is_in_force(self.hash_of(name).as_deref()) {
                replaced.push((self.path_of(name), self.stored(&file.stored)?));
            } else {
                superseded.push(format!("{name} has changed on the board since a job replaced it, so the board's is used"));
            }
        }
        let is_own = replaced.is_empty();
        let files = Arc::new(Files::replacing(replaced));
        let mut config = if is_own {
            self.config.clone()
        } else {
            Config::parse(&Source::read_among(&self.path, &files)?)?
        };
        let (own, sent) = (&self.config.gateway, &config.gateway);
        if own.id != sent.id || own.data_dir != sent.data_dir {
            let (id, data_dir) = (&own.id, own.data_dir.display());
            let why = format!(
                "a job cannot change gateway.id or gateway.data_dir, which are {id} and {data_dir}"
            );
            return Err(ConfigError::in_file(self.path.display(), why));
        }
        config.warnings.append(&mut superseded);
        if let Some((cert, key)) = &changes.certificate
            && cert.is_in_force(hash_of_certificate(&config).as_deref())
        {
            config.use_client_certificate(self.stored(&cert.stored)?, self.stored(key)?);
        }
        let unused = changes.files.keys().filter(|name| !files.is_used(&self.path_of(name)));
        Ok((config, unused.cloned().collect()))
    }

    /// The record of `contents` taking the place of the board's file `name`.
    pub fn replacement(&self, name: &str, contents: &[u8], is_executable: bool) -> Replacement {
        let stored = store::stored_name(contents, is_executable);
        Replacement { stored, size: contents.len() as u64, replaces: self.hash_of(name) }
    }

    fn path_of(&self, name: &str) -> PathBuf {
        if name == MAIN_FILE { self.path.clone() } else { self.path.with_file_name(name) }
    }

    fn hash_of(&self, name: &str) -> Option<String> {
        read_regular(&self.path_of(name)).map(|contents| sha256(&contents))
    }

    /// The whole path of a stored file, if it still has the contents that it is named after.
    fn stored(&self, name: &str) -> Result<PathBuf, ConfigError> {
        let contents = store::read(&self.folder, name).map_err(|error| self.error(error))?;
        if !name.ends_with(&sha256(&contents)) {
            return Err(self.error(format!("{name} is missing or damaged")));
        }
        std::path::absolute(self.folder.path().join(name)).map_err(|error| self.error(error))
    }

    fn error(&self, why: impl std::fmt::Display) -> ConfigError {
        ConfigError::in_file(self.folder.path().display(), why)
    }
}

/// The SHA-256 of the file that `uplink.cert_file` names.
pub fn hash_of_certificate(config: &Config) -> Option<String> {
    let path = config.uplink.as_ref()?.broker.files.cert.as_ref()?;
    read_regular(path).map(|contents| sha256(&contents))
}

/// The configuration that a gateway with this file runs, and the names of the files in it that jobs
/// have brought.
pub fn load(path: &Path) -> Result<(Config, Vec<String>), ConfigError> {
    let board = Board::load(path)?;
    let state = board.state()?;
    let files = state.changes_in_force().files.iter();
    let sent = files.filter(|(name, file)| file.is_in_force(board.hash_of(name).as_deref()));
    Ok((board.in_force(&state)?, sent.map(|(name, _)| name.clone()).collect()))
}

/// The configuration for a running gateway to change to. Unlike a start, it needs every certificate
/// and key to be usable, since the gateway can keep what it has.
pub fn for_reload(path: &Path, state: &State) -> Result<Config, ConfigError> {
    Board::load(path)?.in_force(state)?.with_usable_files()
}
