//! One payload, and the messages that its acknowledgement confirms.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::ledger::account::Priority;
use crate::ledger::clock::Timeline;
use crate::model::{Batch, Catalog, LetterId, Span, count_seqs};
use crate::wire::{Encoder, MAX_ENVELOPE_ENTRIES, MAX_ENVELOPE_PACKED_BYTES, seal_catalog};

/// The kinds of data for upstream, in order of priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// Messages of real-time topics, such as alarms.
    Realtime,
    /// Ordinary batches that are still in memory.
    Fresh,
    /// What is read back from the spool, whether owed or asked for again, and dead letters that are
    /// replayed.
    Backlog,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Realtime, Self::Fresh, Self::Backlog];

    pub fn of(priority: Priority) -> Self {
        if priority == Priority::Realtime { Self::Realtime } else { Self::Fresh }
    }
}

/// How large the uplink wants its payloads.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub max_bytes: usize,
    /// What the link carries in a second.
    pub second_bytes: usize,
}

/// The payload of one MQTT PUBLISH of data, and the messages that are in it.
#[derive(Debug)]
pub struct Publish {
    pub class: Class,
    /// `None` if it may hold several topics.
    pub topic: Option<Arc<str>>,
    pub payload: Bytes,
    pub spans: SmallVec<[Span; 1]>,
    /// What a receiver needs to read it.
    pub catalogs: SmallVec<[Arc<Catalog>; 1]>,
    /// Kept until the acknowledgement, in case the disk has no copy.
    pub batches: Vec<Batch>,
    /// The dead letter that this is a replay of.
    pub letter: Option<LetterId>,
    /// Its messages were delivered before, and a receiver has asked for them again.
    pub is_resend: bool,
}

impl Publish {
    /// Encodes the first messages of `batches` that fit `max_bytes`, at least one, and hands back
    /// the others. Unless `mixed`, the batches are of one topic or go with the summaries.
    pub fn pack(
        class: Class,
        mut batches: Vec<Batch>,
        mixed: bool,
        timeline: &Timeline,
        max_bytes: usize,
        encoder: &mut Encoder,
    ) -> (Self, Vec<Batch>) {
        let mut rest = batches.split_off(batches.len().min(MAX_ENVELOPE_ENTRIES));
        let payload = loop {
            let messages: u64 = batches.iter().map(Batch::count).sum();
            if messages <= 1
                || batches.iter().map(Batch::packed_bytes).sum::<usize>()
                    <= MAX_ENVELOPE_PACKED_BYTES
            {
                let restamped = batches.iter().map(|batch| timeline.restamp(batch));
                let dated = restamped.map(|batch| (batch, timeline.anchor));
                // What is sent once an interval is rare and paid by the byte, so it is worth the time.
                let payload = if mixed && class == Class::Fresh {
                    encoder.batches_tightly(dated)
                } else {
                    encoder.batches(dated)
                };
                if messages <= 1 || payload.len() <= max_bytes {
                    break payload;
                }
            }
            rest.splice(..0, split_off(&mut batches, messages / 2));
        };
        let mut catalogs: SmallVec<[Arc<Catalog>; 1]> =
            batches.iter().map(|batch| batch.catalog.clone()).collect();
        catalogs.dedup_by_key(|catalog| catalog.hash);
        let mixed = mixed || batches.iter().any(|batch| batch.goes_with_summaries);
        let topic = if mixed { None } else { batches.first().map(|batch| batch.topic.clone()) };
        (
            Self {
                class,
                topic,
                payload,
                spans: batches.iter().map(Span::of).collect(),
                catalogs,
                batches,
                letter: None,
                is_resend: false,
            },
            rest,
        )
    }

    /// Whether it is too large for `sizes`, and could be made smaller.
    pub fn must_be_cut(&self, sizes: Sizes) -> bool {
        self.payload.len() > sizes.max_bytes && self.messages() > 1
    }

    pub fn messages(&self) -> u64 {
        count_seqs(self.spans.iter().map(|span| &span.seqs))
    }
}

/// The catalog under which `gateway` sends messages that were stored with `stored`. A receiver refuses
/// a catalog that names another gateway than its topic does, so after a new `gateway.id` it is
/// sealed again.
pub fn catalog_for(gateway: &str, stored: &Arc<Catalog>) -> Arc<Catalog> {
    if stored.gateway == gateway {
        return stored.clone();
    }
    Arc::new(seal_catalog(gateway, &stored.types))
}

/// Keeps the first `keep` messages, at least one, and returns the others.
fn split_off(batches: &mut Vec<Batch>, mut keep: u64) -> Vec<Batch> {
    let mut last = 0;
    while keep > batches[last].count() {
        keep -= batches[last].count();
        last += 1;
    }
    let tail = Some(batches[last].split_off(keep)).filter(|tail| tail.count() > 0);
    tail.into_iter().chain(batches.drain(last + 1..)).collect()
}
