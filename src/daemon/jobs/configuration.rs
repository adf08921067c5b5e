//! The job `config`: checks the files that it brings, and has them tried.

use std::time::Duration;

use bytes::Bytes;

use super::queue::Ending;
use super::{Failure, Worker};
use crate::manage::job::{self, FileEntry, MAX_FILES, MAX_FILES_BYTES};
use crate::manage::loading::Board;
use crate::manage::trust::Rotation;
use crate::manage::{State, Trial};

/// A configuration must last this long, which is more than systemd's watchdog waits.
const SHORTEST_TRIAL: Duration = Duration::from_secs(40);

impl Worker<'_> {
    pub(super) async fn configure(
        &self,
        id: u64,
        entries: Vec<FileEntry>,
        compressed: Bytes,
        replace: bool,
    ) -> Result<Ending, Failure> {
        let (path, state) = (self.jobs.path.clone(), self.jobs.state.borrow().clone());
        let mut changes = state.changes.clone();
        if replace {
            changes.files.clear();
        }
        let unpack = move |_: &_| {
            let (board, contents) = (Board::load(&path)?, job::unpack(&entries, &compressed)?);
            let mut files = Vec::new();
            for (entry, contents) in entries.into_iter().zip(&contents) {
                let file = board.replacement(&entry.name, contents, entry.executable);
                files.push((file.stored.clone(), Bytes::copy_from_slice(contents)));
                changes.files.insert(entry.name, file);
            }
            Ok((board, contents, files, Trial { changes, ..Trial::default() }))
        };
        let (board, contents, files, trial) = self.on_disk(unpack).await?;
        let kept = &trial.changes.files;
        if kept.len() > MAX_FILES || kept.values().map(|it| it.size).sum::<u64>() > MAX_FILES_BYTES
        {
            return Err("with those of earlier jobs, the files are too many or too large; \
                        send all that are needed, with --replace"
                .into());
        }
        self.commit(files, &mut |_| {}).await?;
        let trial = self.on_disk(move |_| check(id, trial, &board, &state, &contents)).await?;
        Box::pin(self.try_out(id, Trial { kind: "config".into(), ..trial }, SHORTEST_TRIAL)).await
    }
}

/// Checks the configuration that `trial` would run, and adds its rotation of the keys.
fn check(
    id: u64,
    mut trial: Trial,
    board: &Board,
    state: &State,
    contents: &[Vec<u8>],
) -> Result<Trial, Failure> {
    let (config, unused) = board.with(&trial.changes)?;
    let config = config.with_usable_files()?;
    trial.unused_files = unused;
    let (Some(manage), Some(own)) = (&config.manage, &board.config.manage) else {
        return Err("it has no [manage], so no job could change it again".into());
    };
    if !manage.hook.is_empty() && manage.hook != own.hook {
        return Err("manage.hook runs as root, so it can be changed only on the board".into());
    }
    if manage.keys != state.trust.keys(&own.keys) {
        let trust = state.trust.rotated(&own.keys, &manage.keys, contents)?;
        trial.rotation = Some((trust, Rotation { job: id, keys: manage.keys.clone() }));
    }
    Ok(trial)
}
