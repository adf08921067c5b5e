//! Takes a message in: numbers it, appends it to the spool, and adds it to its topic's list.

use std::sync::Arc;

use super::Pipeline;
use super::route::{Change, Routed};
use crate::field::requests::BusResponse;
use crate::field::{Fault, Origin, Sample, Sink};
use crate::ledger::account::Priority;
use crate::ledger::withheld::right_before;
use crate::model::{Annotation, Audience, Batch, Catalog, Message, Point, Uptime};

impl Sink for Pipeline {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        let (routed, message) = self.take(sample, now.as_millis(), now);
        self.summarize(routed, message);
    }

    /// A summary and a recording have every value, so these are taken for them alone.
    fn wants_held_back(&self, origin: Origin) -> bool {
        self.ledger.current.topics[self.router.topic(origin)].is_withholding()
    }

    fn held_back(&mut self, sample: Sample<'_>, now: Uptime) {
        let annotation = Annotation { audience: Audience::Upstream, date: sample.date() };
        let values = annotation.append_to(sample.values, sample.points.len());
        self.message(Sample { values: &values, ..sample }, now);
    }

    fn unfiltered(&mut self, sample: Sample<'_>, now: Uptime) {
        self.test_triggers(sample, now);
    }

    fn response(&mut self, ticket: u64, answer: BusResponse, now: Uptime) {
        self.control.handle_response(ticket, answer, now);
    }

    /// Faults are counted by each bus's monitor.
    fn fault(&mut self, _: Fault, _: Uptime) {}

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.define(origin, points);
    }
}

impl Pipeline {
    /// Takes a message that was received at `time_ms` of the uptime.
    pub(super) fn take<'a>(
        &mut self,
        sample: Sample<'a>,
        time_ms: i64,
        now: Uptime,
    ) -> (Routed, Message<'a>) {
        self.last_message = now;
        let type_index = self.define(sample.origin, sample.points);
        let message = Message { type_index, time_ms, values: sample.values.as_bytes() };
        (self.append(self.router.topic(sample.origin), message, now), message)
    }

    /// Numbers, spools and batches a message.
    pub(super) fn append(&mut self, topic: usize, message: Message<'_>, now: Uptime) -> Routed {
        let routed = self.record(topic, message, now);
        self.batcher.push(routed, message, now);
        self.offer_batches(now);
        routed
    }

    /// Numbers a message, enters it in the ledger, and spools it if it is owed or is to be kept. Only
    /// one that is owed causes a sync.
    pub(super) fn record(&mut self, topic: usize, message: Message<'_>, now: Uptime) -> Routed {
        if std::mem::take(&mut self.catalog_is_stale) {
            self.adopt_catalog(self.router.seal_catalog());
        }
        let Routed { seq, .. } = self.router.number(topic);
        // An upgrade on trial may be rolled back. Until the recovery has found the old
        // configuration's consumers, every message is spooled for them.
        let may_be_owed = self.ledger.is_trial && !self.maintenance.has_recovered();
        let account = &mut self.ledger.current.topics[topic];
        account.last_seq = seq;
        account.arrivals.note(seq, now);
        let awaited = self.consumers.waits_for(&account.name).then(|| account.name.clone());
        let is_owed = may_be_owed || !account.is_settled(&(seq..seq + 1));
        if is_owed || self.spool.keeps_all() {
            self.spool.append(account.log, &self.catalog, &account.name, seq, message);
        }
        if is_owed {
            match account.priority() {
                Priority::Realtime => self.sync(),
                Priority::Ordinary => self.sync_policy.received(topic, seq, now),
            }
        }
        // A chain of consumers that waits for this topic goes on at once, not with the batch.
        if let Some(topic) = awaited {
            let mut batch = Batch::new(self.run(), topic, self.catalog.clone(), seq);
            batch.push(message);
            if batch.is_for_consumers() {
                let (consumers, mut cx) = self.consumers_with_context(now);
                consumers.wake(batch, &mut cx);
            }
        }
        Routed { topic, seq }
    }

    /// Offers the batches that have left their lists to the consumers and to the outbox.
    pub(super) fn offer_batches(&mut self, now: Uptime) {
        let is_local = self.ledger.current.is_local;
        while let Some((topic, mut batch)) = self.batcher.poll_batch() {
            let account = &mut self.ledger.current.topics[topic];
            account.flushed_seq = batch.seqs().end - 1;
            self.consumers.offer(&batch);
            if !account.is_withholding() && !is_local {
                let withheld = right_before(&account.withheld.seqs, batch.seqs().start);
                batch.withheld_before = withheld.end - withheld.start;
                self.outbox.push(topic, batch, &mut self.ledger, now);
            }
        }
    }

    /// Lets all that waits in the lists, or for `uplink.interval`, go now.
    pub(super) fn flush(&mut self, now: Uptime) {
        self.batcher.flush_all();
        self.offer_batches(now);
        self.outbox.release();
    }

    pub(super) fn adopt_catalog(&mut self, catalog: Arc<Catalog>) {
        self.batcher.set_catalog(catalog.clone());
        if let Some(uplink) = &mut self.uplink {
            uplink.set_catalog(catalog.clone());
        }
        self.catalog = catalog;
    }

    /// The index in the catalog of the type that `origin` has with these points.
    pub(super) fn define(&mut self, origin: Origin, points: &Arc<[Point]>) -> u32 {
        let (type_index, change) = self.router.define(origin, points);
        if change == Change::Replaced {
            self.batcher.flush(self.router.topic(origin));
            self.offer_batches(self.last_message);
        }
        self.catalog_is_stale |= change != Change::None;
        type_index
    }
}
