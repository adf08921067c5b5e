//! The consumers other than the uplink (webhooks, programs, local publishes and set-points), the
//! chains that they form, and their dead letters. Start at [`Consumers`].
//!
//! A file imports only from the rows below its own.
//!
//! | File | Job |
//! |---|---|
//! | `driver` | Calls webhooks and runs programs. Nothing else here does I/O of its own. |
//! | `disk_jobs`, `status` | Chooses the next job for the disk, and fills in the status page. |
//! | `scheduler`, `policy` | Chooses the next delivery, and acts on an attempt's outcome. |
//! | `outage` | Probes a consumer that rejects every delivery. |
//! | `consumer` | Holds one consumer's queues. |
//! | `dead_letters`, `circuit_breaker` | Keeps what was given up, and recognises an outage. |
//! | `payload_loader` | Finds a delivery's messages, in memory or in the spool. |
//! | `attempt`, `context`, `letter` | One try at a delivery, the journal, and a dead letter's file. |
//! | `delivery`, `batch_cache`, `fetch` | A delivery, the cache of messages, and a read of the spool. |
//! | `redact` | Hides secrets in what a consumer answers. |
//!
//! # Adding a kind of consumer
//!
//! 1. In `config/consumer/mod.rs`, add a variant to `Action`, its key to `Table`, and its branch
//!    to `action`, whose error lists the keys. Give `Consumer::secrets` what errors must not show.
//! 2. Write a function that takes an [`Attempt`] and returns an [`Outcome`]. It goes in `driver`,
//!    or in `daemon` if it needs the rest of the gateway, as `set` and `publish` do.
//! 3. Call it from `Drivers::attempt` in `daemon/drivers.rs`.
//! 4. If it has TLS files, add it beside `Action::Http` in `config/late_tls.rs` and `consumer.rs`.
//!
//! Queues, retries, chains, dead letters and the status page then work without any change.

mod attempt;
mod batch_cache;
mod circuit_breaker;
mod consumer;
mod context;
mod dead_letters;
mod delivery;
mod disk_jobs;
pub mod driver;
mod fetch;
pub mod letter;
mod outage;
mod payload_loader;
mod policy;
mod redact;
mod scheduler;
mod status;

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use attempt::AttemptQueue;
pub use attempt::{Attempt, Outcome, Unavailable};
use consumer::{Consumer, find};
use context::DISK_TIMEOUT;
pub use context::{Context, DeliveryJournal};
use dead_letters::DeadLetters;
use delivery::{Delivery, Record};
use disk_jobs::DiskJobs;
pub use disk_jobs::Done;
pub use status::ConsumerStatus;

use crate::config::{self, consumer::UPLINK};
use crate::model::{Batch, Catalog, LetterId, Span, Uptime, earliest};
use crate::observe::QueueStatus;
use crate::spool::{SegmentName, Summary};
use crate::storage::Job;
use crate::wire::Payload;

/// Sees each message through to every consumer of its topic, at least once and across restarts.
///
/// The ledger says which messages each consumer still needs. This type cuts them into deliveries,
/// records each delivery in a journal, and hands out attempts at it. A delivery that succeeds moves
/// to the next step of its chain, and one that cannot succeed becomes a dead letter.
///
/// It does no I/O and reads no clock. The pipeline drives it as follows:
///
/// 1. Tell it what has happened: [`Self::configure`] at the start and at each reload,
///    [`Self::offer`] for a new batch, [`Self::handle_done`] for a finished disk job, and
///    [`Self::handle_outcome`] for a finished attempt.
/// 2. Call [`Self::poll_job`] until it returns `None`, and run each job on the disk.
/// 3. Call [`Self::poll_attempt`] until it returns `None`, and give each attempt to a driver.
/// 4. Wait for the next event, or for [`Self::deadline`], and repeat.
///
/// To shut down, call [`Self::stop`], wait until nothing is [`Self::in_flight`], call
/// [`Self::sync`], and keep polling until [`Self::is_saved`].
pub struct Consumers {
    all: Vec<Consumer>,
    /// The deliveries of consumers that a configuration on trial has removed.
    parked: Vec<Delivery>,
    dead_letters: DeadLetters,
    disk_jobs: DiskJobs,
    attempts: AttemptQueue,
    /// Until then, new deliveries wait for the journal to be read, because it holds older ones.
    recovery_deadline: Uptime,
    is_stopping: bool,
    /// [`Self::retry_all`] has been called since the last poll.
    must_retry: bool,
    /// Something has happened since the last poll.
    dirty: bool,
    deadline: Option<Uptime>,
}

impl Consumers {
    pub fn new(gateway: &str, max_dead_bytes: u64, now: Uptime) -> Self {
        Self {
            all: Vec::new(),
            parked: Vec::new(),
            dead_letters: DeadLetters::new(max_dead_bytes),
            disk_jobs: DiskJobs::default(),
            attempts: AttemptQueue::new(gateway),
            recovery_deadline: now + DISK_TIMEOUT,
            is_stopping: false,
            must_retry: false,
            dirty: true,
            deadline: None,
        }
    }

    /// Applies the configuration. A consumer that keeps its name keeps its deliveries.
    pub fn configure(&mut self, configured: &[Arc<config::Consumer>], cx: &mut Context<'_>) {
        let mut before = take(&mut self.all);
        for settings in configured {
            let known = before.extract_if(.., |it| it.settings.name == settings.name).next();
            let mut consumer = known.unwrap_or_else(|| Consumer::new(settings.clone()));
            consumer.configure(settings, cx);
            self.all.push(consumer);
        }
        let removed = before.into_iter().flat_map(Consumer::into_deliveries);
        for delivery in take(&mut self.parked).into_iter().chain(removed) {
            self.admit(delivery, cx);
        }
        // The ledger's earlier runs are left alone until their deliveries are known.
        cx.ledger.follow(configured, self.is_adopted());
        self.dirty = true;
    }

    /// Caches a finished batch for the consumers of its topic, which spares them a read of the spool.
    pub fn offer(&mut self, batch: &Batch) {
        for consumer in self.all.iter_mut().filter(|it| it.settings.takes(&batch.topic)) {
            consumer.loader.cache.offer(batch);
            self.dirty = true;
        }
    }

    /// Whether a delivery is at a step that has `topic` as its `wait_for`.
    pub fn waits_for(&self, topic: &str) -> bool {
        let is_awaited = |it: &Consumer| it.settings.wait_for.as_deref() == Some(topic);
        self.all.iter().any(|it| !it.waiting.is_empty() && is_awaited(it))
    }

    /// Makes a new message the input of each delivery that waits for one of its topic.
    pub fn wake(&mut self, message: Batch, cx: &mut Context<'_>) {
        let awaiting: Vec<_> =
            self.all.iter_mut().filter(|it| it.settings.awaits(&message)).collect();
        if awaiting.is_empty() {
            return;
        }
        let input = Payload::Readings(vec![message], cx.ledger.current.anchor).render();
        for consumer in awaiting {
            consumer.end_waits(&input, cx);
        }
        self.dirty = true;
    }

    /// Takes the outcome of the attempt that had this `ticket`.
    pub fn handle_outcome(&mut self, ticket: u64, outcome: Outcome, cx: &mut Context<'_>) {
        self.dirty = true;
        let found = self.all.iter_mut().find_map(|it| it.take_slot(ticket).map(|slot| (it, slot)));
        let Some((consumer, slot)) = found else { return };
        let passed = consumer.apply_outcome(slot, outcome, &mut self.dead_letters, cx);
        let Some((delivery, output)) = passed else { return };

        let messages = consumer.loader.cache.take(&delivery.record.span());
        let settings = consumer.settings.clone();
        let Some(next) = &settings.next else { return self.dead_letters.close(&delivery, cx) };
        let mut record = delivery.record.moved_to(next);
        if let Some(output) = output {
            record.hidden = redact::find(&output, &settings.secrets());
            record.input = Some(output);
        } else if let Some(next) = find(&mut self.all, next) {
            for batch in &messages {
                next.loader.cache.offer(batch);
            }
        }
        self.admit(record.into(), cx);
    }

    /// Takes a disk job's result. Returns the summaries of the segments that the job has read to
    /// their ends, for the spool's index.
    pub fn handle_done(&mut self, done: Done, cx: &mut Context<'_>) -> Vec<(SegmentName, Summary)> {
        self.dirty = true;
        self.disk_jobs.handle_done(done, &mut self.all, &mut self.dead_letters, cx)
    }

    /// Notes that the spool or the ledger has changed, so that the next poll looks at them again.
    pub fn mark_dirty(&mut self) {
        self.dirty |= !self.all.is_empty() || !self.is_adopted() || !self.dead_letters.is_idle();
    }

    /// False while reading the spool fails or hangs.
    pub fn can_fetch(&self, now: Uptime) -> bool {
        self.disk_jobs.can_fetch(now)
    }

    /// Starts the attempts that are due, and returns the next job for the disk. `has_recovered`
    /// says that the ledger knows the earlier runs.
    pub fn poll_job<D: From<Done>>(
        &mut self,
        has_recovered: bool,
        cx: &mut Context<'_>,
        catalog: &Arc<Catalog>,
    ) -> Option<Job<D>> {
        let now = cx.now;
        if !self.dirty && self.deadline.is_none_or(|deadline| deadline > now) {
            return None;
        }
        if has_recovered {
            self.adopt(cx);
        }
        let must_retry = take(&mut self.must_retry);
        for consumer in &mut self.all {
            if must_retry {
                consumer.retry_now(&mut self.dead_letters, cx);
            }
            consumer.take_back_letters(&mut self.dead_letters, cx);
        }
        self.dead_letters.lose_evicted(cx);
        let is_recovering = !self.is_adopted() && now < self.recovery_deadline;
        let may_start = !is_recovering && !self.is_stopping;
        while may_start && self.start_attempts(cx) {}
        let job = self.disk_jobs.poll(&mut self.all, &mut self.dead_letters, cx, catalog);
        self.dirty = job.is_some();

        let next_start = if may_start {
            earliest(self.all.iter().map(|consumer| consumer.deadline(now)))
        } else {
            is_recovering.then_some(self.recovery_deadline)
        };
        self.deadline = earliest([next_start, self.disk_jobs.deadline(now)]);
        job
    }

    /// The next attempt for a driver. Its outcome must come back to [`Self::handle_outcome`].
    pub fn poll_attempt(&mut self) -> Option<Attempt> {
        self.attempts.pop()
    }

    /// When [`Self::poll_job`] must be called even if nothing has happened.
    pub fn deadline(&self) -> Option<Uptime> {
        self.deadline
    }

    /// Starts no further attempt. Those that are under way may still end.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.dirty = true;
    }

    /// How many attempts are under way.
    pub fn in_flight(&self) -> usize {
        self.all.iter().map(Consumer::in_flight).sum()
    }

    /// Asks that the journal, as it is now, survive a power cut.
    pub fn sync(&mut self, records: &mut DeliveryJournal) {
        records.journal.request_sync();
        self.dirty = true;
    }

    /// Whether everything is on the disk, or waiting longer for that has no use.
    pub fn is_saved(&self, records: &DeliveryJournal) -> bool {
        let is_done = records.journal.is_saved() && self.dead_letters.is_idle();
        self.disk_jobs.is_idle()
            && !self.dirty
            && (is_done || self.is_failing() || self.is_stopping)
    }

    /// Whether the last job on the journal, or on a dead letter, has failed.
    pub fn is_failing(&self) -> bool {
        self.disk_jobs.is_failing()
    }

    pub fn status(&self, cx: &Context<'_>) -> Vec<ConsumerStatus> {
        self.all.iter().map(|consumer| consumer.status(&self.dead_letters, cx)).collect()
    }

    /// Each dead letter, and whether it is being replayed. `None` until the folder has been read.
    pub fn dead_letters(&self) -> Option<BTreeMap<LetterId, bool>> {
        self.is_adopted().then(|| self.dead_letters.list())
    }

    /// The dead letters as a queue on the status page. The run has `started` at that time.
    pub fn dead_queue(&self, started: Uptime, now: Uptime) -> QueueStatus {
        self.dead_letters.queue(started, now)
    }

    /// How many dead letters there are, without those that are being replayed.
    pub fn dead_count(&self) -> usize {
        self.dead_letters.count()
    }

    /// How many deliveries were given up and then lost before their letter could be written.
    pub fn dropped_letters(&self) -> u64 {
        self.dead_letters.dropped
    }

    /// Deletes a dead letter.
    pub fn purge(&mut self, id: LetterId) {
        self.dead_letters.remove(id);
        self.dirty = true;
    }

    /// Marks a letter as being replayed. Returns false if it is gone, or is marked already.
    pub fn reserve(&mut self, id: LetterId) -> bool {
        self.dead_letters.reserve(id)
    }

    /// Undoes [`Self::reserve`] after a replay that has failed.
    pub fn release(&mut self, id: LetterId) {
        self.dead_letters.replaying.remove(&id);
    }

    /// Puts a reserved letter back at the step where it was given up.
    pub fn replay(&mut self, id: LetterId, record: Record, cx: &mut Context<'_>) {
        let mut record = record.without_attempts();
        record.replays = Some(id);
        self.admit(cx.open(record), cx);
        self.sync(cx.records);
    }

    /// Ends every pause, and tries again what waits for room among the dead letters. It is for a
    /// user who has mended the consumers.
    pub fn retry_all(&mut self) {
        self.must_retry = true;
        self.dirty = true;
    }

    /// Whether a consumer of this name is configured.
    pub fn knows(&self, name: &str) -> bool {
        self.all.iter().any(|consumer| *consumer.settings.name == *name)
    }

    /// Makes a dead letter of a message whose `bytes` are too many for the uplink's broker.
    pub fn dead_letter_publish(
        &mut self,
        spans: &[Span],
        batches: Vec<Batch>,
        bytes: usize,
        cx: &Context<'_>,
    ) {
        self.dead_letters.push_publish(spans, batches, bytes, cx);
        self.dirty = true;
    }

    /// Whether there is room for [`Self::dead_letter_publish`].
    pub fn can_dead_letter(&self) -> bool {
        self.dead_letters.has_room(UPLINK)
    }

    fn is_adopted(&self) -> bool {
        self.disk_jobs.is_adopted()
    }

    /// Resumes the deliveries of earlier runs, as soon as the journal has been read.
    fn adopt(&mut self, cx: &mut Context<'_>) {
        let Some(loaded) = self.disk_jobs.loaded.take() else { return };
        for delivery in cx.adopt(loaded) {
            if delivery.record.replays.is_none_or(|id| self.reserve(id)) {
                self.admit(delivery, cx);
            } else {
                cx.close(&delivery);
            }
        }
        self.all.iter_mut().for_each(|consumer| consumer.adopt_doubtful_letters(cx));
        let configured: Vec<_> = self.all.iter().map(|it| it.settings.clone()).collect();
        cx.ledger.follow(&configured, true);
    }

    /// Queues a delivery at its step. Without such a step, it becomes a dead letter.
    fn admit(&mut self, mut delivery: Delivery, cx: &mut Context<'_>) {
        let record = &mut delivery.record;
        if !record.is_given_up {
            if let Some(consumer) = find(&mut self.all, &record.step) {
                return consumer.admit(delivery, cx);
            }
            if cx.ledger.is_trial {
                // It stays in the journal, in case the earlier configuration comes back.
                cx.save(&mut delivery);
                return self.parked.push(delivery);
            }
            record.last_error = format!("the consumer {:?} is no longer configured", record.step);
        }
        self.dead_letters.push(delivery, cx);
    }

    /// Returns true if a delivery has made way without an attempt, so that another round has use.
    fn start_attempts(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_freed = false;
        for at in 0..self.all.len() {
            let settings = self.all[at].settings.clone();
            let next = settings.next.as_ref().and_then(|next| find(&mut self.all, next));
            let has_room = next.is_none_or(|next| next.has_room())
                && self.dead_letters.has_room(&settings.name);
            let consumer = &mut self.all[at];
            has_freed |= consumer.expire_waits(&mut self.dead_letters, cx);
            consumer.assign(has_room, cx);
            has_freed |= consumer.start(&mut self.attempts, &mut self.dead_letters, cx);
        }
        has_freed
    }
}
