//! `ampgate install`: the privileged half of the job `update`. It checks everything again.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use super::{ConfigFile, Failure};
use crate::manage::installer::{self, RECORD_FILE, Record, Request};
use crate::manage::job::Update;
use crate::manage::loading::Board;
use crate::manage::store::{self, INSTALL_REQUEST, TAKEN_REQUEST};
use crate::source::sha256_of_file;
use crate::storage::Disk;

/// It takes a release through its trial, as `cross/deploy` does.
const RELEASE_INSTALLER: [&str; 2] = ["/bin/sh", "/usr/libexec/ampgate/install-release.sh"];
/// This much of the end of a program's output goes into the job's result.
const TAIL_BYTES: usize = 400;

pub fn run(args: &ConfigFile) -> Result<(), Failure> {
    let board = Board::load(&args.config)?;
    let folder = installer::folder(&board.config.gateway.data_dir);
    fs::create_dir_all(&folder)?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    let lock = File::open(&folder)?;
    lock.lock()?;

    // It is moved before it is read, so that a request which comes meanwhile stays for the next run.
    match board.folder.rename(INSTALL_REQUEST, TAKEN_REQUEST) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            log::info!("the gateway has asked for nothing");
            return Ok(());
        }
        moved => moved?,
    }
    let request = store::read(&board.folder, TAKEN_REQUEST)?;
    let request: Request = serde_json::from_slice(&request)
        .map_err(|_| io::Error::other("the gateway's request is malformed"))?;
    let mut record = Record::read(&folder).map_err(io::Error::other)?;
    let (keys, gateway) = (board.keys(), &board.config.gateway.id);
    let job = |id| store::read(&board.folder, &store::job_name(id));
    for rotation in &request.rotations {
        if let Err(why) = record.rotate(rotation, &job(rotation.job)?, keys, gateway) {
            log::warn!("the keys of the job {} are not taken: {why}", rotation.job);
        }
    }
    let Some(id) = request.update.filter(|&id| record.update != Some(id)) else {
        return Ok(save(&record, &folder)?);
    };
    let admitted = record.admit(id, &job(id)?, keys, gateway);
    (record.update, record.outcome) = (Some(id), None);
    save(&record, &folder)?;

    let copy = folder.join("update");
    let outcome = match admitted {
        Ok(update) => install(&update, &board, &copy).map_err(|error| error.to_string()),
        Err(why) => Err(format!("the installer refuses the job, because {why}")),
    };
    let _ = fs::remove_file(&copy);
    record.outcome = Some(outcome.clone());
    save(&record, &folder)?;
    log::info!("job {id}: {}", outcome.map_err(io::Error::other)?);
    Ok(())
}

/// The gateway could still change its file, so a copy is checked and installed.
fn install(update: &Update, board: &Board, copy: &Path) -> io::Result<String> {
    let download = File::open(board.folder.path().join(store::DOWNLOAD))?;
    let mut file = File::create(copy)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    io::copy(&mut download.take(update.size), &mut file)?;
    if sha256_of_file(copy)? != update.sha256 {
        return Err(io::Error::other("the installer finds another SHA-256 than the job gives"));
    }
    let hook = board.config.manage.iter().flat_map(|manage| &manage.hook).map(String::as_str);
    let words: Vec<&str> = if update.release { RELEASE_INSTALLER.into() } else { hook.collect() };
    let (program, arguments) =
        words.split_first().ok_or_else(|| io::Error::other("the board has no manage.hook"))?;

    // A file and no pipe, because a hook may leave a process behind, such as one that reboots.
    let log = copy.with_file_name("output");
    let output = File::create(&log)?;
    output.set_permissions(Permissions::from_mode(0o600))?;
    let mut command = Command::new(program);
    command.args(arguments).arg(std::path::absolute(copy)?).stdin(Stdio::null());
    let status = command.stderr(output.try_clone()?).stdout(output).status();
    let status = status.map_err(|error| super::in_file(program.as_ref(), error))?;
    let said = fs::read(&log)?;
    let tail = String::from_utf8_lossy(&said[said.len().saturating_sub(TAIL_BYTES)..]);
    let tail = tail.split_whitespace().collect::<Vec<_>>().join(" ");
    match status.success() {
        true => Ok(tail),
        false if update.release => Err(io::Error::other(tail)),
        false => Err(io::Error::other(format!("the hook has ended with {status}: {tail}"))),
    }
}

/// A power cut leaves the old record or the new one.
fn save(record: &Record, folder: &Path) -> io::Result<()> {
    let unfinished = folder.join("unfinished");
    let mut file = File::create(&unfinished)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(&serde_json::to_vec(record)?)?;
    file.sync_all()?;
    fs::rename(unfinished, folder.join(RECORD_FILE))?;
    File::open(folder)?.sync_all()
}
