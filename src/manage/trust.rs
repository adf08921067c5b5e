//! Whose signatures count.
//!
//! At first those are the keys that the board's own configuration names. A `config` job that names
//! other keys replaces them, until someone changes the keys on the board itself. The gateway and the
//! installer each keep a [`Trust`], so the installer need not believe the gateway.

use serde::{Deserialize, Serialize};

use crate::config::public_key;

/// The outcome of the last rotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// The board's own keys at that time.
    board_keys: Vec<String>,
    keys: Vec<String>,
}

/// A `config` job that was kept, and the keys that it left in force.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub job: u64,
    pub keys: Vec<String>,
}

impl Trust {
    pub fn keys<'a>(&'a self, board_keys: &'a [String]) -> &'a [String] {
        if self.board_keys == board_keys { &self.keys } else { board_keys }
    }

    /// The trust after a signed job with these `files` has named `keys`. A new key must be among the
    /// files, because only those have been signed.
    pub fn rotated(
        &self,
        board_keys: &[String],
        keys: &[String],
        files: &[Vec<u8>],
    ) -> Result<Self, String> {
        let brought: Vec<String> = files.iter().filter_map(|file| public_key(file)).collect();
        let is_known = |key| self.keys(board_keys).contains(key) || brought.contains(key);
        if !keys.iter().all(is_known) {
            let why = "manage.keys names a key that is not in force; send its file with this job";
            return Err(why.into());
        }
        Ok(Self { board_keys: board_keys.to_vec(), keys: keys.to_vec() })
    }
}
