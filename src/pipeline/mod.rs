//! A message's whole way, from the field to its consumers, as one state machine with no I/O.
//!
//! This file holds [`Pipeline`] and its loop. Its other methods are in a file for each job:
//!
//! | File | Job |
//! |---|---|
//! | `ingest`, `copies` | Takes a message in, with `route` to number it and `batch` to collect it |
//! | `upstream` | Joins the uplink to the outbox, and to the commands |
//! | `jobs` | Carries jobs and their results over the uplink |
//! | `consumers` | Joins the other consumers to the ledger, and replays dead letters |
//! | `summarizing` | Has `summary` make the summaries, and sends them in place of the messages |
//! | `recording` | Sends the messages around a fault after all, when `triggers` says so |
//! | `disk` | Chooses the next disk job, with `sync_policy`, `maintenance`, `retention` and `resending` |
//! | `durability` | Tells whether messages are safe yet |
//! | `shutdown` | Stops in an order that loses nothing |
//! | `status` | Reports how all of these are doing |

pub mod batch;
mod consumers;
mod copies;
mod disk;
mod durability;
mod ingest;
mod jobs;
pub mod maintenance;
mod recording;
mod resending;
mod retention;
pub mod route;
mod shutdown;
mod status;
mod summarizing;
mod summary;
mod sync_policy;
mod triggers;
mod upstream;

use std::sync::Arc;

use batch::Batcher;
pub use copies::Leftover;
pub use disk::Done;
pub use durability::Checkpoint;
use maintenance::Maintenance;
use recording::Recorders;
use route::Router;
pub use status::{Counts, PipelineStatus, RemovedConsumer, SpoolStatus, TopicStatus, UplinkStatus};
use summarizing::Summaries;
use sync_policy::SyncPolicy;

use crate::config::Config;
use crate::consumers::{Attempt, Consumers, DeliveryJournal};
use crate::control::{self, Control, Notice};
use crate::field::requests::BusRequest;
use crate::ledger::account::RunAccount;
use crate::ledger::{Ledger, Urgency};
use crate::model::{Anchor, Catalog, Moment, RunId, Uptime, earliest};
use crate::spool::{Log, Spool};
use crate::storage::Job;
use crate::uplink::budget::store::BudgetStore;
use crate::uplink::{self, Action, ConnectionId, Connections, JobInbox, Meter, Outbox};

/// Where and when a run starts.
#[derive(Clone, Debug)]
pub struct Start {
    pub run: RunId,
    /// The kernel's boot id.
    pub boot: Vec<u8>,
    pub anchor: Anchor,
    pub now: Uptime,
}

/// What a driver is to do.
pub enum Output {
    /// Act on an MQTT connection, and give its events to [`Pipeline::handle_uplink`].
    Uplink(ConnectionId, Action),
    /// Call a consumer, and give the result to [`Pipeline::handle_outcome`].
    Attempt(Attempt),
    /// Run the job on a worker's thread, and give the result to [`Pipeline::handle_done`].
    Disk(Job<Done>),
    /// Give the request to the bus of this name, which answers through [`crate::field::Sink`].
    BusRequest(String, BusRequest),
    /// Give a command's result to whoever on the site waits for it.
    Notice(Notice),
    /// The stop is complete.
    Stopped,
}

/// The gateway's logic. It sees each message through until each of its consumers has taken it, it
/// has become a dead letter, or it has been reported lost. It also carries commands the other way.
///
/// It does no I/O and reads no clock, so the daemon, the simulation and `ampgate check` all drive
/// the same code. A driver repeats three steps:
///
/// 1. Tell it what has happened. Messages come in through [`crate::field::Sink`], and all else
///    through the `handle_*` methods. These only change state.
/// 2. Call [`Self::poll`] until it returns `None`, and carry out each [`Output`]. Nothing is sent or
///    written anywhere else.
/// 3. Sleep until the next event, or until [`Self::deadline`].
///
/// To end a run, call [`Self::release_leases`] and then [`Self::stop`], and go on with those steps
/// until [`Output::Stopped`].
pub struct Pipeline {
    router: Router,
    /// The catalog that new messages have.
    catalog: Arc<Catalog>,
    /// The router has types that the catalog lacks.
    catalog_is_stale: bool,
    batcher: Batcher,
    summaries: Summaries,
    recorders: Recorders,

    ledger: Ledger,
    spool: Spool,
    sync_policy: SyncPolicy,
    maintenance: Maintenance,

    outbox: Outbox,
    /// `None` without an `[uplink]`.
    uplink: Option<Connections>,
    meter: Meter,
    /// `None` without an `[uplink]`.
    budget_store: Option<BudgetStore>,
    /// The configuration has `[manage]`.
    takes_jobs: bool,
    job_inbox: JobInbox,
    /// While a trial listens to the gateway's own `job/result`, how many publishes it has heard.
    own_results: Option<u64>,

    consumers: Consumers,
    delivery_journal: DeliveryJournal,
    control: Control,

    started: Uptime,
    /// The time of the last message.
    last_message: Uptime,
    /// During a stop, when it ends whatever is left to do.
    stop_deadline: Option<Uptime>,
    /// During a stop, when it no longer waits for the consumers' attempts.
    attempts_deadline: Option<Uptime>,
}

impl Pipeline {
    pub fn new(config: &Config, Start { run, boot, anchor, now }: Start) -> Self {
        let router = Router::new(config);
        let catalog = router.seal_catalog();
        let storage = config.storage.in_force();
        let mut account = RunAccount::new(run, boot, anchor);
        account.is_local = config.uplink.is_none();
        let mut ledger = Ledger::new(account, storage.max_bytes);
        ledger.is_trial = storage.is_trial;
        let mut outbox = Outbox::default();
        if storage.is_trial {
            // An upgrade that cannot connect is rolled back.
            outbox.budget.allow_try();
        }
        let mut pipeline = Self {
            budget_store: config.uplink.as_ref().map(|_| BudgetStore::new(&mut outbox.budget, now)),
            control: Control::new(config, run, ledger.current.clock(now), now),
            batcher: Batcher::new(run, &config.topics, catalog.clone()),
            uplink: config.uplink.as_ref().map(|it| Connections::new(it, run, catalog.clone())),
            router,
            catalog,
            catalog_is_stale: false,
            summaries: Summaries::new(now),
            recorders: Recorders::default(),
            ledger,
            spool: Spool::new(run, storage),
            sync_policy: SyncPolicy::new(config.storage.commit_interval),
            maintenance: Maintenance::new(&storage, now),
            outbox,
            meter: Meter::default(),
            takes_jobs: false,
            job_inbox: JobInbox::default(),
            own_results: None,
            consumers: Consumers::new(&config.gateway.id, config.storage.max_dead_bytes, now),
            delivery_journal: DeliveryJournal::default(),
            started: now,
            last_message: now,
            stop_deadline: None,
            attempts_deadline: None,
        };
        pipeline.open_accounts(config, now);
        pipeline.subscribe(config);
        pipeline
    }

    /// Applies a reload. `config` has been through [`Config::reconcile_with`], so topics keep their
    /// indexes. From now on, a message's origin is by the indexes of `config`.
    pub fn configure(&mut self, config: &Config, now: Uptime) {
        // A list holds either messages that are withheld or messages that are not.
        for (index, account) in self.ledger.current.topics.iter().enumerate() {
            if account.is_withholding() != config.topics[index].summarize.is_some() {
                self.batcher.flush(index);
            }
        }
        self.router.configure(config);
        let catalog = self.router.seal_catalog();
        if catalog.hash != self.catalog.hash {
            self.batcher.flush_all();
            self.adopt_catalog(catalog);
        }
        self.batcher.configure(&config.topics);
        self.offer_batches(now);
        self.open_accounts(config, now);
        if let Some((uplink, settings)) = self.uplink.as_mut().zip(config.uplink.as_ref()) {
            let mut cx = uplink::Context::new(&mut self.outbox, &mut self.ledger);
            uplink.configure(settings, &mut cx, now);
            self.outbox.budget.allow_try();
        }
        self.control.configure(config, now);
        self.subscribe(config);
    }

    /// Gives each topic an account in the ledger, and each consumer a cursor in its topics.
    fn open_accounts(&mut self, config: &Config, now: Uptime) {
        for topic in &config.topics {
            // Among the raw messages, each summary that waits would keep a whole segment of them.
            let log = Log::of(topic.realtime || topic.is_summary);
            self.ledger.current.reached(&topic.name, log, 0).is_summary |= topic.is_summary;
        }
        self.ledger.current.settle_uplink_if_local();
        self.configure_summaries(config);
        self.recorders.triggers.configure(config);
        self.outbox.resends.set_limit(config.uplink.as_ref().map_or(0, |it| it.resend_bytes));
        self.outbox
            .budget
            .configure(config.uplink.as_ref().map(|it| it.budget).unwrap_or_default());
        self.sync_policy.set_topics(config.topics.len());
        self.outbox.set_interval(config.uplink.as_ref().and_then(|uplink| uplink.interval), now);
        let (consumers, mut cx) = self.consumers_with_context(now);
        consumers.configure(&config.consumers, &mut cx);
        // Save now, so that a crash cannot lose the number at which a new consumer starts.
        self.ledger.mark(Urgency::Durable);
    }

    /// Takes a reading of the wall clock.
    pub fn handle_clock(&mut self, reading: Anchor) {
        if self.ledger.handle_clock(reading) {
            let change = if reading.trusted { "set" } else { "changed" };
            log::info!("the clock has been {change}; unsent messages get new times");
            self.outbox.backlog.restart(&mut self.ledger);
            self.outbox.resends.queue.restart();
        }
    }

    /// The next thing for the driver to do. Call until it returns `None` or [`Output::Stopped`].
    pub fn poll(&mut self, now: Uptime) -> Option<Output> {
        self.ledger.clock.handle_timeout(now);
        self.outbox.pace(&self.ledger, now);
        self.batcher.handle_timeout(now);
        self.offer_batches(now);
        self.advance_summaries(now);
        self.advance_recordings(now);
        if self.outbox.interval_ended(now) {
            self.flush(now);
        }
        self.forward_result(now);
        self.outbox.resends.advance(&self.ledger, self.maintenance.has_recovered(), now);
        if let Some(output) = self.control.poll(self.clock(now), now) {
            return Some(match output {
                control::Output::Disk(job) => Output::Disk(job),
                control::Output::BusRequest(bus, request) => Output::BusRequest(bus, request),
                control::Output::Notice(notice) => Output::Notice(notice),
            });
        }
        if let Some((connection, action)) = self.poll_uplink(now) {
            return Some(Output::Uplink(connection, action));
        }
        let has_stopped_sending = self.has_stopped_sending(now);
        let mut job = self.poll_disk(now);
        if job.is_none() && has_stopped_sending && self.close_accounts() {
            job = self.poll_disk(now);
        }
        if let Some(job) = job.or_else(|| self.poll_budget_store(has_stopped_sending, now)) {
            return Some(Output::Disk(job));
        }
        if let Some(attempt) = self.poll_attempt() {
            return Some(Output::Attempt(attempt));
        }
        self.has_stopped(now).then_some(Output::Stopped)
    }

    /// When to call [`Self::poll`] again if nothing happens before.
    pub fn deadline(&self) -> Option<Uptime> {
        earliest([
            self.batcher.deadline(),
            self.summaries_deadline(),
            self.recorders.deadline(),
            self.outbox.deadline(),
            self.ledger.clock.deadline(),
            self.sync_policy.deadline(),
            self.spool.deadline(),
            self.maintenance.deadline(),
            self.consumers.deadline(),
            self.control.deadline(),
            self.uplink.as_ref().and_then(Connections::deadline),
            self.budget_store.as_ref().and_then(BudgetStore::deadline),
            self.attempts_deadline,
            self.stop_deadline,
        ])
    }

    pub fn run(&self) -> RunId {
        self.ledger.current.id
    }

    /// `now` as a date, by this run's clock.
    pub fn clock(&self, now: Uptime) -> Moment {
        self.ledger.current.clock(now)
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    /// For commands that do not come from the uplink. [`Self::poll`] hands out what follows from them.
    pub fn control_mut(&mut self) -> &mut Control {
        &mut self.control
    }
}
