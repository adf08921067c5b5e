//! Checks and stores the jobs that come from the broker.

use std::time::Duration;

use bytes::Bytes;

use super::Worker;
use crate::clock;
use crate::manage::job::{self, Refusal};
use crate::manage::store;
use crate::model::Uptime;
use crate::observe::{Throttle, printable};
use crate::wire::{JobResult, JobState};

/// A signature that is wrong takes as long to check as one that is right. This pause keeps a flood
/// of them from taking a core.
const PAUSE_AFTER_BAD_SIGNATURE: Duration = Duration::from_millis(20);
/// Anyone at the broker can cause a refusal. So only this many are answered in a row, and then one
/// in each `ANSWER_GAP`.
const ANSWER_BURST: u32 = 10;
const ANSWER_GAP: Duration = Duration::from_hours(1);

impl Worker<'_> {
    /// This future never completes.
    pub(super) async fn take_jobs(&self) {
        let pipeline = &self.gateway.pipeline;
        let mut log_limit = Throttle::default();
        // When the answers that have been given are paid for.
        let mut answered_until = Uptime::ZERO;
        loop {
            let payload = pipeline.until(|it| it.job_inbox().first()).await;
            let outcome = self.take(&payload).await;
            pipeline.update(|it| it.job_inbox().remove_first());
            let refusal = match outcome {
                Ok(()) => continue,
                Err(Refusal::Repeat) => {
                    self.jobs.repeated.update(|count| count + 1);
                    continue;
                }
                Err(refusal) => refusal,
            };
            self.jobs.refused.update(|count| count + 1);
            let (why, now) = (refusal.to_string(), clock::now());
            if log_limit.allows(now) {
                log::warn!("jobs: one is refused, because {}", printable(&why));
            }
            if answered_until - now <= ANSWER_GAP * (ANSWER_BURST - 1)
                && let Some(id) = job::claimed_id(&payload)
                && !self.jobs.state.borrow().has_seen(id)
            {
                answered_until = answered_until.max(now) + ANSWER_GAP;
                self.note(&JobResult::new(id, "", JobState::Refused, &why)).await;
            }
            if refusal == Refusal::BadSignature {
                tokio::time::sleep(PAUSE_AFTER_BAD_SIGNATURE).await;
            }
        }
    }

    async fn take(&self, payload: &Bytes) -> Result<(), Refusal> {
        let (job, _) = self.open(payload.clone()).await?;
        // A copy is asked first, so that a refusal costs no write.
        self.jobs.state.borrow().clone().admit(&job)?;
        let (file, mut admitted) = ((store::job_name(job.id), payload.clone()), Ok(()));
        let stored = self.commit(vec![file], &mut |state| admitted = state.admit(&job)).await;
        stored.map_err(|error| Refusal::NotStored(error.to_string()))?;
        self.jobs.queued.notify_one();
        admitted
    }

    /// Checks a payload against the keys that are in force now, off the main thread.
    pub(super) async fn open(&self, payload: Bytes) -> Result<(job::Job, Bytes), Refusal> {
        let config = self.gateway.config();
        let keys = config.manage.as_ref().map(|it| it.keys.clone()).unwrap_or_default();
        let id = config.gateway.id.clone();
        let open = self.on_disk(move |_| {
            Ok(job::open(&payload, &keys, &id).map(|(job, rest)| (job, payload.slice_ref(rest))))
        });
        open.await.map_err(|error| Refusal::NotStored(error.to_string()))?
    }
}
