//! What the gateway and `ampgate install` tell each other.
//!
//! The gateway has no privilege. It leaves a [`Request`] in its own folder, which starts the
//! installer as root. That believes only signatures and the board's own configuration, and keeps a
//! [`Record`] in a folder that the gateway can read but not write.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::job::{self, Task, Update};
use super::trust::{Rotation, Trust};
use crate::source::read_bounded;

pub const RECORD_FILE: &str = "installer-v1.json";

/// The installer's folder, which is beside the data folder. It holds a lock on it while it runs.
pub fn folder(data_dir: &Path) -> PathBuf {
    let mut name = data_dir.file_name().unwrap_or_default().to_owned();
    name.push("-install");
    data_dir.with_file_name(name)
}

/// What the gateway asks for. Each id names a stored job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub rotations: Vec<Rotation>,
    pub update: Option<u64>,
}

/// All that the installer remembers.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    trust: Trust,
    newest_rotation: u64,
    newest_update: u64,
    /// The last update that it was asked for.
    pub update: Option<u64>,
    /// What came of that, in words. It is `None` while it runs, and after a power cut.
    pub outcome: Option<Result<String, String>>,
}

impl Record {
    /// Reads the record in the installer's `folder`, or gives the first one.
    pub fn read(folder: &Path) -> Result<Self, String> {
        let path = folder.join(RECORD_FILE);
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Ok(Self::default());
        }
        let text = read_bounded(&path).map_err(|why| format!("{} {why}", path.display()))?;
        serde_json::from_slice(&text).map_err(|error| format!("{}: {error}", path.display()))
    }

    /// Follows a rotation, if it is new and `payload` is the signed job that bears it out.
    pub fn rotate(
        &mut self,
        rotation: &Rotation,
        payload: &[u8],
        board_keys: &[String],
        gateway: &str,
    ) -> Result<(), String> {
        if rotation.job <= self.newest_rotation {
            return Ok(());
        }
        let (job, rest) = self.open(rotation.job, payload, board_keys, gateway)?;
        let Task::Config { files, .. } = job else { return Err("it is no config job".into()) };
        self.trust = self.trust.rotated(board_keys, &rotation.keys, &job::unpack(&files, rest)?)?;
        self.newest_rotation = rotation.job;
        Ok(())
    }

    /// The update that `payload` orders, if it is signed and newer than all before it.
    pub fn admit(
        &mut self,
        id: u64,
        payload: &[u8],
        board_keys: &[String],
        gateway: &str,
    ) -> Result<Update, String> {
        let (Task::Update(update), _) = self.open(id, payload, board_keys, gateway)? else {
            return Err("it is no update job".into());
        };
        if id <= self.newest_update {
            return Err(job::Refusal::Older(self.newest_update).to_string());
        }
        self.newest_update = id;
        Ok(update)
    }

    fn open<'a>(
        &self,
        id: u64,
        payload: &'a [u8],
        board_keys: &[String],
        gateway: &str,
    ) -> Result<(Task, &'a [u8]), String> {
        let opened = job::open(payload, self.trust.keys(board_keys), gateway);
        let (job, rest) = opened.map_err(|refusal| refusal.to_string())?;
        if job.id != id {
            return Err(format!("it is stored as {id}, but has the id {}", job.id));
        }
        Ok((job.task, rest))
    }
}
