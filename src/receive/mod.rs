//! The receiving end, as `sub` and `demo` use it: catalogs, early batches, repeats and gaps, for
//! any number of gateways in bounded memory.
//!
//! | File | Job |
//! |---|---|
//! | `catalogs`, `held`, `notice`, `topic` | the parts of [`Receiver`], which does no I/O |
//! | `tally`, `run`, `track` | its account of every number, by gateway, run and topic |
//! | `healing`, `pacer` | what it asks the gateways to send again, and when |
//! | `change` | what it asks a store to keep |
//! | `store`, `state_folder` | the stores: in memory, and on disk |
//! | `subscriber`, `lookups` | the connection to the broker, and the requests on it |
//! | `driver` | the loop that joins them to an output |

mod catalogs;
mod change;
pub mod driver;
mod healing;
mod held;
mod lookups;
mod notice;
mod pacer;
mod run;
pub mod state_folder;
pub mod store;
pub mod subscriber;
mod tally;
#[cfg(test)]
mod tests;
mod topic;
mod track;

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

pub use catalogs::Catalogs;
pub use change::HeldPayload;
use change::{Change, Seen};
use healing::Healing;
pub use healing::resend_request;
pub use held::{Capacity, Held};
pub use notice::{Finding, Notice, Reason};
pub use pacer::Pacer;
pub use subscriber::{Requests, Subscriber};
use tally::Tally;
pub use topic::{Upstream, below_prefix, dotted_ids_filter};

use crate::model::{Catalog, CatalogHash, Report, RunId, RunState, Uptime, earliest};
use crate::observe::printable;
use crate::wire::JobResult;
use crate::wire::{DecodeError, Envelope, ReceivedBatch, Topics, open_catalog};

/// What one publish brought.
#[derive(Debug, Default)]
pub struct Arrival {
    /// Without the messages that had come before.
    pub batches: Vec<ReceivedBatch>,
    pub notices: Vec<Notice>,
    pub announcement: Option<Announcement>,
}

/// A gateway's status, or the result of a command or a job, as it was published.
#[derive(Debug)]
pub struct Announcement {
    pub gateway: String,
    pub kind: Upstream,
    pub payload: Vec<u8>,
}

/// The members of a status that the accounting needs.
#[derive(serde::Deserialize)]
struct Status {
    status: String,
    run: String,
}

/// Turns what gateways publish into batches that each come once.
///
/// What must outlive the process goes to a store as [`Change`]s, and comes back through the
/// `restore_` methods, catalogs first, and then [`Self::resume`].
/// A crash at any point loses nothing if the caller keeps to
/// this order:
///
/// 1. Give each publish to [`Self::handle_publish`], and write its batches to the output.
/// 2. Flush the output, and then store [`Self::take_changes`]. A database does both in one
///    transaction.
/// 3. Acknowledge the publishes.
///
/// When [`Self::released`] names a catalog, store the changes, give each payload that the store
/// holds for it to [`Self::handle_held`] as in step 1, and call [`Self::finish_release`].
pub struct Receiver {
    prefix: String,
    catalogs: Catalogs,
    held: Held,
    /// Catalogs that have come, and for which the store still holds payloads.
    released: VecDeque<CatalogHash>,
    tally: Tally,
    /// Only a receiver with state asks for what it lacks, so that watching costs no gateway a byte.
    healing: Option<Healing>,
    changes: Vec<Change>,
}

impl Receiver {
    /// A receiver whose store is in memory.
    pub fn new(prefix: &str) -> Self {
        Self::with_capacity(prefix, Capacity::Bytes(store::InMemory::MAX_HELD_BYTES))
    }

    /// `capacity` bounds the payloads that wait in the store for their catalogs.
    pub fn with_capacity(prefix: &str, capacity: Capacity) -> Self {
        Self {
            prefix: prefix.to_owned(),
            catalogs: Catalogs::new(),
            held: Held::new(capacity),
            released: VecDeque::new(),
            tally: Tally::new(tally::MAX_WEIGHT),
            healing: None,
            changes: Vec::new(),
        }
    }

    pub fn restore_catalog(&mut self, catalog: Catalog) {
        self.catalogs.add(catalog, &mut Vec::new());
    }

    pub fn restore_held(&mut self, hash: CatalogHash, held: &HeldPayload, now: Uptime) {
        if self.catalogs.get(hash).is_none() {
            self.held.count(hash, held, now);
        } else if !self.released.contains(&hash) {
            self.released.push_back(hash);
        }
    }

    /// Goes on from the stored numbers, and from now on asks the gateways for what is missing.
    pub fn resume(&mut self, records: Vec<Seen>, seed: u64) {
        let is_first_start = records.is_empty();
        self.tally.restore(records);
        self.tally.expects_later_runs = true;
        self.healing = Some(Healing::new(seed));
        if !is_first_start {
            self.note_absence();
        }
    }

    /// The broker has our subscription. The store notes that, so that a later process knows that it
    /// has been away even if nothing came.
    pub fn note_subscribed(&mut self) {
        self.changes.push(Change::PutSeen(Seen::default()));
    }

    /// There was no connection for a while, and the broker may have dropped what came meanwhile.
    pub fn note_absence(&mut self) {
        if let Some(healing) = &mut self.healing {
            self.tally.has_been_away = true;
            healing.note_absence(&self.tally);
        }
    }

    /// Takes a publish on any topic, and ignores those that are not a gateway's data, catalog,
    /// status or result.
    pub fn handle_publish(
        &mut self,
        topic: &str,
        payload: &[u8],
        now: Uptime,
    ) -> Result<Arrival, DecodeError> {
        // An empty payload is how a retained one is cleared.
        if payload.is_empty() {
            return Ok(Arrival::default());
        }
        let mut arrival = Arrival::default();
        let announce = |gateway: &str, kind| {
            Some(Announcement { gateway: gateway.to_owned(), kind, payload: payload.to_vec() })
        };
        match Upstream::classify(&self.prefix, topic, payload) {
            Some((Upstream::Data, senders)) => return self.handle_data(&senders, payload, now),
            Some((Upstream::Catalog, _)) => self.handle_catalog(open_catalog(payload)?),
            Some((Upstream::Status, senders)) => {
                self.handle_status(&senders[0], payload, &mut arrival.notices, now);
                arrival.announcement = announce(&senders[0], Upstream::Status);
            }
            Some((Upstream::JobResult, _)) if JobResult::is_part(payload) => {}
            Some((kind @ (Upstream::Result(_) | Upstream::JobResult), senders)) => {
                arrival.announcement = announce(&senders[0], kind);
            }
            None => {}
        }
        Ok(arrival)
    }

    /// Takes a payload that the store has held for a catalog that has now come.
    pub fn handle_held(&mut self, held: &HeldPayload, now: Uptime) -> Result<Arrival, DecodeError> {
        self.handle_data(&held.senders, &held.payload, now)
    }

    /// What the store is to do since the last call.
    pub fn take_changes(&mut self) -> Vec<Change> {
        // A catalog must stay until its held payloads have been decoded.
        if self.released.is_empty() {
            self.catalogs.trim(&mut self.changes);
        }
        // Numbers are recorded before the held payloads that had them are removed.
        let mut changes = self.tally.take_changes();
        changes.append(&mut self.changes);
        changes
    }

    /// A catalog whose held payloads can now be decoded.
    pub fn released(&self) -> Option<CatalogHash> {
        self.released.front().copied()
    }

    /// All payloads that were held for this catalog have been handled.
    pub fn finish_release(&mut self, hash: CatalogHash) {
        self.released.retain(|released| *released != hash);
        self.changes.push(Change::RemoveHeld(hash));
    }

    pub fn topics(&self, gateway: &str) -> Topics {
        Topics::new(&self.prefix, gateway)
    }

    /// The gaps that are still open.
    pub fn outstanding(&self) -> Vec<Notice> {
        self.tally.outstanding()
    }

    /// Each catalog that is still lacking, with its gateway and the number of payloads that wait for it.
    pub fn held(&self) -> impl Iterator<Item = (CatalogHash, &str, usize)> {
        self.held.waiting()
    }

    /// How many payloads were given up because too many waited for their catalogs.
    pub fn dropped(&self) -> usize {
        self.held.dropped
    }

    pub fn totals(&self) -> tally::Totals {
        self.tally.totals
    }

    fn handle_catalog(&mut self, catalog: Catalog) {
        let is_new = self.catalogs.get(catalog.hash).is_none();
        if self.held.remove(catalog.hash) > 0 || (is_new && self.held.has_untracked) {
            self.released.push_back(catalog.hash);
        }
        self.catalogs.add(catalog, &mut self.changes);
    }

    /// A status may be all that is heard of a run whose data the broker has dropped.
    fn handle_status(
        &mut self,
        gateway: &str,
        payload: &[u8],
        notices: &mut Vec<Notice>,
        now: Uptime,
    ) {
        log::info!("{}: {:.200}", printable(gateway), printable(&String::from_utf8_lossy(payload)));
        let Some(healing) = &mut self.healing else { return };
        let Ok(Status { status, run }) = serde_json::from_slice(payload) else { return };
        let Ok(run) = u64::from_str_radix(&run, 16).map(RunId) else { return };
        if status == "online" {
            healing.note_online(gateway, now);
        }
        self.note_run(gateway, run);
        self.tally.hear_of(gateway, run, notices);
    }

    /// Call it before the tally hears of `run`.
    fn note_run(&mut self, gateway: &str, run: RunId) {
        if let Some(healing) = &mut self.healing
            && self.tally.run(gateway, run).is_none()
        {
            healing.note_new_run(gateway);
        }
    }

    /// `senders` are the gateways that the payload's topic may belong to.
    fn handle_data(
        &mut self,
        senders: &[String],
        payload: &[u8],
        now: Uptime,
    ) -> Result<Arrival, DecodeError> {
        let mut arrival = Arrival::default();
        let envelope = Envelope::open(payload)?;
        let mut lacking = None;
        let found = envelope.batches(|hash| {
            let catalog = self.catalogs.get(hash);
            lacking = catalog.is_none().then_some(hash);
            catalog
        });
        if let Some(hash) = lacking {
            let held = HeldPayload { senders: senders.to_vec(), payload: payload.to_vec() };
            self.held.count(hash, &held, now);
            self.changes.push(Change::Hold(hash, held));
            self.held.trim(now, &mut self.changes);
            return Ok(arrival);
        }
        let batches = found?;
        let gateway = sender_of(&batches, senders)?;
        for run in envelope.reports.iter().filter_map(Report::ended_run) {
            self.tally.carry_over(gateway, run, &mut arrival.notices);
        }
        for ReceivedBatch { mut batch, anchor } in batches {
            self.note_run(gateway, batch.run);
            for new in self.tally.batch(gateway, &batch, &mut arrival.notices) {
                let mut part = batch.split_off(new.start - batch.seqs().start);
                batch = part.split_off(new.end - new.start);
                arrival.batches.push(ReceivedBatch { batch: part, anchor });
            }
        }
        for report in &envelope.reports {
            self.tally.report(gateway, report, &mut arrival.notices);
        }
        if let Some(healing) = &mut self.healing {
            let is_current = |report: &Report| matches!(report, Report::Extent(extent) if extent.state == RunState::Running);
            if envelope.reports.iter().any(is_current) {
                healing.note_extent(gateway);
            }
            if !envelope.reports.is_empty() || !arrival.notices.is_empty() {
                healing.note_change(gateway);
            }
        }
        Ok(arrival)
    }
}

impl Requests for Receiver {
    fn poll_requests(&mut self, now: Uptime) -> Vec<(String, Bytes)> {
        let mut requests = Vec::new();
        for (gateway, hash) in self.held.advance(now) {
            log::warn!(
                "{}: batches are waiting for the catalog {hash}; asking for it",
                printable(&gateway)
            );
            requests.push((self.topics(&gateway).catalog_request(), hash.to_string().into()));
        }
        while let Some(healing) = &mut self.healing
            && let Some((gateway, ranges)) = healing.poll(&self.tally, now)
        {
            log::debug!("{}: asking for {ranges:?}", printable(&gateway));
            requests.push(resend_request(&self.topics(&gateway), &ranges));
        }
        requests
    }

    fn catalog_topics(&self) -> BTreeSet<String> {
        self.held.searches().map(|(gateway, hash)| self.topics(gateway).catalog(hash)).collect()
    }

    fn deadline(&self) -> Option<Uptime> {
        earliest([self.held.deadline(), self.healing.as_ref().and_then(Healing::deadline)])
    }
}

/// Which of `senders` a payload is from. The broker's permissions guard the topic, so a payload
/// whose catalog names any other gateway is refused.
pub fn sender_of<'a>(
    batches: &[ReceivedBatch],
    senders: &'a [String],
) -> Result<&'a str, DecodeError> {
    let named = || batches.iter().map(|it| &it.batch.catalog.gateway);
    // Reports name no gateway. They come on the bare `data` topic, which leaves the longest id.
    if let Some(sender) = senders.iter().rfind(|sender| named().all(|name| name == *sender)) {
        return Ok(sender);
    }
    let other = named().find(|name| !senders.contains(name)).map_or("", String::as_str);
    Err(DecodeError::malformed(format!("its catalog is that of the gateway {other:.64?}")))
}
