//! Takes each stored job to its one result, and that result to the broker.

use bytes::Bytes;

use super::{Failure, Worker};
use crate::clock;
use crate::manage::job::Task;
use crate::manage::{Stage, store};
use crate::observe::printable;
use crate::wire::{JobResult, JobState};

/// An alarm may have to wait for one part of an output, so the parts are small.
const PART_BYTES: usize = 8000;
/// The most that the line before a part takes.
const PART_LINE_BYTES: usize = 80;

/// How a job's work has ended.
pub(super) enum Ending {
    /// It has succeeded, with these words for its result.
    Said(String),
    /// It has this compressed output for upstream, and these words.
    Output(Vec<u8>, String),
    /// It has this certificate signing request for upstream.
    Request(String),
    /// Its trial is over, and its result is stored.
    Tried,
    /// What is stored needs a restart to come into force.
    Restart,
}

impl Worker<'_> {
    /// Completes when a job needs the gateway to restart.
    pub(super) async fn run_queue(&self) {
        loop {
            let (first, stage) = {
                let state = self.jobs.state.borrow();
                (state.queue.front().copied(), state.stage.clone())
            };
            let Some(id) = first else {
                self.jobs.queued.notified().await;
                continue;
            };
            let (kind, outcome) = match stage {
                Stage::Done(result) => {
                    self.deliver(result).await;
                    continue;
                }
                Stage::Trial(trial) => ("", Ok(self.resume_trial(id, &trial).await)),
                Stage::Waiting | Stage::Running(_) => self.carry_out(id).await,
            };
            match outcome {
                Ok(Ending::Restart) => return,
                Ok(Ending::Tried) => {}
                outcome => self.finish(id, kind, outcome).await,
            }
            self.jobs.running.take();
        }
    }

    /// Returns the job's kind too.
    async fn carry_out(&self, id: u64) -> (&'static str, Result<Ending, Failure>) {
        // It is checked again, because its key may have been rotated out while it waited.
        let opened = async {
            let payload = self.on_disk(move |disk| Ok(store::read(disk, &store::job_name(id))?));
            Ok(self.open(payload.await?.into()).await?)
        };
        match opened.await {
            Ok((job, rest)) => (job.task.kind(), self.run_task(id, job.task, rest).await),
            Err(why) => ("", Err(why)),
        }
    }

    async fn run_task(&self, id: u64, task: Task, rest: Bytes) -> Result<Ending, Failure> {
        log::info!("jobs: {} {id} begins", task.kind());
        // An update goes on through any number of restarts, some of which it causes.
        if !matches!(task, Task::Update(_)) {
            let mut may_begin = true;
            self.commit(Vec::new(), &mut |state| may_begin = state.begin()).await?;
            if !may_begin {
                return Err("the gateway has stopped each time that it ran this job".into());
            }
        }
        match task {
            Task::Status => self.fetch_status(),
            Task::Logs => self.fetch_logs(),
            Task::Capture { bus, duration_ms } => self.capture(id, &bus, duration_ms).await,
            Task::History { since_ms, until_ms, devices, points } => {
                self.fetch_history(since_ms..until_ms, devices, points).await
            }
            Task::Config { files, replace } => self.configure(id, files, rest, replace).await,
            Task::CertificateRequest => self.signing_request().await.map(Ending::Request),
            Task::Certificate { chain } => self.replace_certificate(id, chain).await,
            Task::Update(update) => self.update(id, &update).await.map(Ending::Said),
        }
    }

    /// A result with the time of day, if the clock knows it.
    pub(super) fn result(&self, id: u64, kind: &str, state: JobState, detail: &str) -> JobResult {
        let moment = self.gateway.pipeline.borrow().clock(clock::now());
        let time = moment.trusted.then_some(moment.unix_ms / 1000);
        JobResult { time, ..JobResult::new(id, kind, state, detail) }
    }

    /// Stores the result.
    async fn finish(&self, id: u64, kind: &str, outcome: Result<Ending, Failure>) {
        let succeeded = |detail: &str| self.result(id, kind, JobState::Succeeded, detail);
        let failed = |why: Failure| self.result(id, kind, JobState::Failed, &why.to_string());
        let result = match outcome {
            Ok(Ending::Output(output, detail)) => {
                let output_bytes = Some(output.len() as u64);
                match self.commit(vec![(store::OUTPUT.into(), output.into())], &mut |_| {}).await {
                    Ok(()) => JobResult { output_bytes, ..succeeded(&detail) },
                    Err(why) => failed(why),
                }
            }
            Ok(Ending::Request(request)) => JobResult { request: Some(request), ..succeeded("") },
            Ok(Ending::Said(detail)) => succeeded(&detail),
            Ok(Ending::Tried | Ending::Restart) => return,
            Err(why) => failed(why),
        };
        self.commit_when_possible(&mut |state| state.finish(result.clone())).await;
    }

    /// Publishes any output and then the result, and forgets the job.
    async fn deliver(&self, result: JobResult) {
        log::info!("jobs: {}", printable(&result.to_string()));
        if result.output_bytes.is_some() {
            // If it cannot be read, the receiver sees from the size that it is missing.
            let output = self.on_disk(|disk| Ok(store::read(disk, store::OUTPUT)?)).await;
            let (output, mut offset) = (output.unwrap_or_default(), 0);
            while offset < output.len() {
                let room = self.gateway.pipeline.borrow().max_payload_bytes();
                let size = room.saturating_sub(PART_LINE_BYTES).clamp(PART_LINE_BYTES, PART_BYTES);
                let part = &output[offset..output.len().min(offset + size)];
                self.publish(JobResult::encode_part(result.id, offset as u64, part), false).await;
                offset += part.len();
            }
        }
        // It is retained, for a sender who has stopped waiting.
        self.publish(result.encode(), true).await;
        // To ask at once after a certificate that has failed would only bring another like it.
        if !result.kind.starts_with("certificate") {
            self.request_replaced.notify_waiters();
        }
        self.commit_when_possible(&mut crate::manage::State::delivered).await;

        let _saving = self.jobs.saving.lock().await;
        let state = self.jobs.state.borrow().clone();
        if let Err(error) = self.on_disk(move |disk| Ok(store::tidy(disk, &state)?)).await {
            log::warn!("jobs: their old files cannot be removed: {error}");
        }
    }
}
