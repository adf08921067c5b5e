//! Carries out the jobs of [`crate::manage`], one at a time.
//!
//! | File | Job |
//! |---|---|
//! | `intake` | Checks and stores what comes from the broker |
//! | `queue` | Takes each stored job to its result, and publishes that |
//! | `fetch` | `status`, `logs`, `capture` and `history` |
//! | `configuration`, `certificate`, `trial` | Prepare a change, and keep it or roll it back |
//! | `update`, `download` | Fetch a file, and hand it to the installer |
//! | `problems` | Keeps the open problems in the uplink's status |

mod certificate;
mod configuration;
mod download;
mod fetch;
mod intake;
mod problems;
mod queue;
mod trial;
mod update;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;

use super::gateway::Gateway;
use super::stored_jobs::Jobs;
use crate::clock;
use crate::manage::{State, store};
use crate::mqtt::IpCounter;
use crate::observe::{Throttle, recent_log};
use crate::pipeline::Pipeline;
use crate::storage::Area;
use crate::storage::workers::Folder;
use crate::wire::{JobResult, JobState};

/// Nothing waits longer than this for a publish that is no job's result.
const NOTE_TIMEOUT: Duration = Duration::from_secs(5);
const DISK_RETRY: Duration = Duration::from_secs(5);

/// Works on jobs from when the configuration has `[manage]`. It completes only when a job needs the
/// gateway to restart.
pub async fn serve(gateway: &Gateway, ip_counter: Rc<IpCounter>) {
    // The gateway holds the sender, so this cannot fail.
    drop(gateway.config.subscribe().wait_for(|config| config.manage.is_some()).await);
    recent_log::keep();
    let folder = Arc::new(gateway.folders.of(Area::Spool).beside(Area::Manage));
    let worker = Worker {
        gateway,
        jobs: &gateway.jobs,
        folder,
        ip_counter,
        request_replaced: Notify::new(),
    };
    // Boxed, so that a gateway without jobs does not hold these futures' memory.
    Box::pin(async {
        tokio::select! {
            () = worker.run_queue() => {}
            () = worker.take_jobs() => {}
            () = worker.ask_for_certificates() => {}
            () = problems::announce(gateway) => {}
        }
    })
    .await;
}

/// The steps that all kinds of job share. The other files add their methods to it.
struct Worker<'a> {
    gateway: &'a Gateway,
    jobs: &'a Jobs,
    folder: Arc<Folder>,
    /// It counts a download against the month's budget.
    ip_counter: Rc<IpCounter>,
    /// A result has taken the place of any request for a certificate that the broker retained.
    request_replaced: Notify,
}

/// Why a job has failed, in words for its result.
type Failure = Box<dyn std::error::Error + Send + Sync>;

impl Worker<'_> {
    /// Runs `work` off the main thread.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        // The result leaves through a channel, so the runtime's task is compiled for one type only.
        let (folder, (sender, receiver)) = (self.folder.clone(), std::sync::mpsc::sync_channel(1));
        let task: Box<dyn FnOnce() + Send> = Box::new(move || drop(sender.send(work(&folder))));
        tokio::task::spawn_blocking(task).await?;
        receiver.try_recv()?
    }

    /// Stores `files`, and then the state as `change` leaves it. After an error, nothing has changed.
    async fn commit(
        &self,
        files: Vec<(String, Bytes)>,
        change: &mut dyn FnMut(&mut State),
    ) -> Result<(), Failure> {
        let _saving = self.jobs.saving.lock().await;
        if let Some(why) = &self.jobs.unavailable {
            return Err(why.clone().into());
        }
        let mut state = self.jobs.state.borrow().clone();
        change(&mut state);
        let save = move |folder: &Folder| {
            for (name, contents) in &files {
                store::write(folder, name, contents)?;
                if store::is_program(name) {
                    allow_running(folder, name)?;
                }
            }
            store::save(folder, &state)?;
            Ok(state)
        };
        self.jobs.state.replace(self.on_disk(save).await?);
        Ok(())
    }

    /// The same for a step that cannot be left out. It waits until the disk works.
    async fn commit_when_possible(&self, change: &mut dyn FnMut(&mut State)) {
        let mut log_limit = Throttle::default();
        while let Err(error) = self.commit(Vec::new(), change).await {
            if log_limit.allows(clock::now()) {
                log::error!("jobs: their state cannot be stored, and they wait for that: {error}");
            }
            tokio::time::sleep(DISK_RETRY).await;
        }
    }

    /// Publishes on `job/result`, and completes when the broker has it.
    async fn publish(&self, payload: Bytes, retain: bool) {
        let pipeline = &self.gateway.pipeline;
        let has_sent = |pipeline: &mut Pipeline| pipeline.has_sent_job_result().then_some(());
        pipeline.until(has_sent).await;
        pipeline.update(|pipeline| pipeline.send_job_result(payload, retain));
        pipeline.until(has_sent).await;
    }

    /// Publishes what is no job's result, unless the link is too slow for that now.
    async fn note(&self, note: &JobResult) {
        let _ = tokio::time::timeout(NOTE_TIMEOUT, self.publish(note.encode(), false)).await;
    }

    /// Tells upstream and the status what a job that takes a while is doing.
    async fn report_progress(&self, id: u64, kind: &str, detail: &str) {
        let note = JobResult::new(id, kind, JobState::Running, detail);
        log::info!("jobs: {note}");
        self.jobs.running.replace(Some(note.clone()));
        self.note(&note).await;
    }
}

#[expect(clippy::disallowed_methods, reason = "the driver for jobs")]
fn allow_running(folder: &Folder, name: &str) -> io::Result<()> {
    let file = std::fs::File::open(folder.path().join(name))?;
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    file.sync_all()
}
