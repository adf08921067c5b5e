//! The job `update`: has the file downloaded, hands it to the installer, and waits for its word.

#![expect(clippy::disallowed_methods, reason = "the driver for jobs")]

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use super::{Failure, Worker};
use crate::clock;
use crate::manage::installer::{self, Record, Request};
use crate::manage::job::Update;
use crate::manage::store;
use crate::storage::{Disk, unless_gone};

const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// How far the installer has come with an update.
enum Progress {
    NotBegun,
    /// It is at work, on this update or on something else.
    Busy,
    Ended(Result<String, String>),
}

impl Worker<'_> {
    /// A release restarts the gateway, so each step first looks whether it has been done.
    pub(super) async fn update(&self, id: u64, update: &Update) -> Result<String, Failure> {
        let config = self.gateway.config();
        let manage = config.manage.as_ref().ok_or("[manage] has been removed")?;
        if !update.release && manage.hook.is_empty() {
            return Err("it is no release of ampgate, and the board has no manage.hook".into());
        }
        let mut asked_at = None;
        loop {
            let folder = installer::folder(&config.gateway.data_dir);
            match (self.on_disk(move |_| progress(&folder, id)).await?, asked_at) {
                (Progress::Ended(outcome), _) => return Ok(outcome?),
                (Progress::NotBegun, None) => {
                    self.download(id, update).await?;
                    self.report_progress(id, "update", "installing").await;
                    self.ask_installer(Some(id)).await?;
                    asked_at = Some(clock::now());
                }
                (Progress::NotBegun, Some(at)) if clock::now() - at > manage.trial => {
                    self.on_disk(|disk| Ok(unless_gone(disk.remove(store::INSTALL_REQUEST))?))
                        .await?;
                    return Err("the installer has not taken it; see `systemctl status \
                                ampgate-install.path ampgate-install` on the board"
                        .into());
                }
                (Progress::NotBegun | Progress::Busy, _) => {}
            }
            tokio::time::sleep(CHECK_PERIOD).await;
        }
    }

    /// So that the installer too stops believing a key that has been rotated out.
    pub(super) async fn tell_installer_of_rotation(&self) {
        if let Err(error) = self.ask_installer(None).await {
            log::warn!("jobs: the installer will hear of the new keys with an update: {error}");
        }
    }

    async fn ask_installer(&self, update: Option<u64>) -> Result<(), Failure> {
        let rotations = self.jobs.state.borrow().rotations.iter().cloned().collect();
        let request = serde_json::to_vec(&Request { rotations, update })?;
        self.commit(vec![(store::INSTALL_REQUEST.into(), request.into())], &mut |_| {}).await
    }
}

fn progress(folder: &Path, id: u64) -> Result<Progress, Failure> {
    // The lock is held while the record is read, so the installer cannot begin in between.
    let lock = File::open(folder).ok();
    if lock.as_ref().is_some_and(|lock| lock.try_lock_shared().is_err()) {
        return Ok(Progress::Busy);
    }
    let record = Record::read(folder)?;
    if record.update != Some(id) {
        return Ok(Progress::NotBegun);
    }
    let version = env!("CARGO_PKG_VERSION");
    let cut_short = || {
        Err(format!(
            "the installation was cut short, as by a power cut or a reboot; ampgate {version} runs"
        ))
    };
    Ok(Progress::Ended(record.outcome.unwrap_or_else(cut_short)))
}
