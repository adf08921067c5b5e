//! What jobs have put in the place of the board's own files, which the gateway may not write.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a job calls the configuration's main file, whatever its name on the board.
pub const MAIN_FILE: &str = "ampgate.toml";

/// All that is in force, or on trial.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// By their paths from the configuration's folder.
    pub files: BTreeMap<String, Replacement>,
    /// The uplink's certificate, and the stored name of its key.
    pub certificate: Option<(Replacement, String)>,
}

/// A stored file that stands for one of the board's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    /// Its name in the store.
    pub stored: String,
    pub size: u64,
    /// The SHA-256 of the board's file when the job came, if there was one.
    pub replaces: Option<String>,
}

impl Replacement {
    /// The later change wins, so a file that someone has since changed on the board is used again.
    /// `on_board` is that file's SHA-256 now.
    pub fn is_in_force(&self, on_board: Option<&str>) -> bool {
        on_board.is_none() || on_board == self.replaces.as_deref()
    }
}

impl Changes {
    /// The names of the stored files that these need.
    pub fn stored_names(&self) -> impl Iterator<Item = &str> {
        let certificate = self.certificate.iter().flat_map(|(cert, key)| [&cert.stored, key]);
        self.files.values().map(|file| &file.stored).chain(certificate).map(String::as_str)
    }
}
