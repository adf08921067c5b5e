//! The folder `manage-v1`.
//!
//! | File | Holds |
//! |---|---|
//! | `state.a`, `state.b` | The [`State`] as JSON in a sealed file, twice |
//! | `job-<id>` | A job as it came, with its signature |
//! | `file-<hash>`, `program-<hash>` | A file that a job has brought, or a private key |
//! | `output`, `download` | What the first job has fetched for upstream, or from a server |
//! | `install-request`, `install-request.taken` | What the installer is to do, and what it last took up |

use std::io;

use super::{Stage, State};
use crate::source::sha256;
use crate::storage::{Disk, block, read_all, read_sealed, unless_gone};

pub const OUTPUT: &str = "output";
pub const DOWNLOAD: &str = "download";
pub const INSTALL_REQUEST: &str = "install-request";
pub const TAKEN_REQUEST: &str = "install-request.taken";
/// The first is written first, so it is never the older. The second is for when it is damaged.
const STATE_COPIES: [&str; 2] = ["state.a", "state.b"];
const UNFINISHED: &str = "unfinished";
const MAX_FILE_BYTES: usize = 8 << 20;

pub fn job_name(id: u64) -> String {
    format!("job-{id}")
}

/// A file is named after its contents, so a trial's files never touch those that are in force.
pub fn stored_name(contents: &[u8], is_executable: bool) -> String {
    format!("{}-{}", if is_executable { "program" } else { "file" }, sha256(contents))
}

pub fn is_program(name: &str) -> bool {
    name.starts_with("program-")
}

/// A whole file. One that is missing is empty.
pub fn read(disk: &dyn Disk, name: &str) -> io::Result<Vec<u8>> {
    read_all(disk, name, MAX_FILE_BYTES)
}

/// Makes or replaces a file. A power cut leaves the old one or the new one.
pub fn write(disk: &dyn Disk, name: &str, contents: &[u8]) -> io::Result<()> {
    disk.open()?;
    unless_gone(disk.remove(UNFINISHED))?;
    disk.write(UNFINISHED, 0, contents)?;
    disk.sync(UNFINISHED)?;
    disk.rename(UNFINISHED, name)?;
    disk.sync_folder()
}

/// The stored state, or the first one if none was ever stored. Damage is an error, because to start
/// anew would let old jobs run again.
pub fn load(disk: &dyn Disk) -> io::Result<State> {
    let mut failure = None;
    for name in STATE_COPIES {
        let state = disk.read(name, 0, &mut [0]).and_then(|_| {
            let body = read_sealed(disk, name)?;
            let body = body.ok_or_else(|| io::Error::other(format!("{name} is damaged")))?;
            Ok(serde_json::from_slice(&body)?)
        });
        match state {
            Ok(state) => return Ok(state),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => failure = Some(error),
        }
    }
    failure.map_or(Ok(State::default()), Err)
}

pub fn save(disk: &dyn Disk, state: &State) -> io::Result<()> {
    let mut sealed = Vec::new();
    block::put(&mut sealed, 0, 0, &serde_json::to_vec(state)?);
    let [first, second] = STATE_COPIES;
    write(disk, first, &sealed)?;
    if let Err(error) = write(disk, second, &sealed) {
        log::warn!("jobs: the second copy of their state cannot be written: {error}");
    }
    Ok(())
}

/// Removes the files that `state` does not need. Call it between two jobs.
pub fn tidy(disk: &dyn Disk, state: &State) -> io::Result<()> {
    if state.stage != Stage::Waiting {
        return Ok(());
    }
    let jobs = state.queue.iter().copied().chain(state.rotations.iter().map(|it| it.job));
    let jobs: Vec<String> = jobs.map(job_name).collect();
    let mut needed: Vec<&str> = jobs.iter().chain(&state.next_key).map(String::as_str).collect();
    needed.extend(
        state.changes.stored_names().chain(STATE_COPIES).chain([INSTALL_REQUEST, TAKEN_REQUEST]),
    );
    for (name, _) in disk.open()? {
        if !needed.contains(&name.as_str()) {
            unless_gone(disk.remove(&name))?;
        }
    }
    Ok(())
}
