//! What really happened, written down outside the gateway.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;

use crate::model::{Catalog, CatalogHash, Loss, Reading, Report, RunEnd, RunExtent, RunId, Span};
use crate::receive::Upstream;
use crate::wire::{Envelope, Payload, ReceivedBatch, open_catalog};

/// The true time at which a world begins.
pub const EPOCH_MS: i64 = 1_772_366_400_000;

#[derive(Debug)]
pub struct Produced {
    pub run: RunId,
    pub topic: &'static str,
    pub seq: u64,
    pub at: Duration,
    /// It was so young at a crash that the promises do not cover it.
    pub excused: bool,
    /// When it first arrived, and whether its time was trusted.
    pub arrival: Option<(Duration, bool)>,
    /// The trusted time that it was first sent with, upstream or to a consumer.
    unix_ms: Option<i64>,
}

impl Produced {
    /// How far its trusted time is from the truth.
    pub fn time_error_ms(&self) -> Option<i64> {
        Some(self.unix_ms? - EPOCH_MS - self.at.as_millis() as i64)
    }

    pub fn is_in(&self, loss: &Loss) -> bool {
        (loss.run, &*loss.topic) == (self.run, self.topic) && loss.seqs.contains(&self.seq)
    }
}

#[derive(Default)]
pub struct Witness {
    /// A message's value is its index here.
    pub produced: Vec<Produced>,
    last_seqs: BTreeMap<(RunId, &'static str), u64>,
    catalogs: BTreeMap<CatalogHash, Arc<Catalog>>,
    pub losses: Vec<Loss>,
    pub consumer_losses: Vec<Loss>,
    /// What the last status said.
    pub dead_letters: Option<u64>,
    pub starts: Vec<RunId>,
    pub ends: BTreeMap<RunId, RunEnd>,
    pub extents: Vec<RunExtent>,
    pub gone: Vec<Span>,
    pub repeats: u64,
    /// A trusted time need not be the true one then.
    pub clock_was_stepped: bool,
    /// Every publish: when, its topic after the gateway's id, and its size.
    pub publishes: Vec<(Duration, String, usize)>,
    /// If it is set, each topic and payload is also put here, for a simulated receiver.
    pub forwarded: Option<Vec<(String, Bytes)>>,
}

impl Witness {
    /// Returns the value for the message.
    pub fn produce(&mut self, run: RunId, topic: &'static str, at: Duration) -> i64 {
        let seq = self.last_seqs.entry((run, topic)).or_default();
        *seq += 1;
        self.produced.push(Produced {
            run,
            topic,
            seq: *seq,
            at,
            excused: false,
            arrival: None,
            unix_ms: None,
        });
        self.produced.len() as i64 - 1
    }

    pub fn receive(&mut self, topic: &str, payload: &[u8], now: Duration) {
        self.publishes.push((
            now,
            topic.trim_start_matches("ampgate/home/").to_owned(),
            payload.len(),
        ));
        if let Some(forwarded) = &mut self.forwarded {
            forwarded.push((topic.to_owned(), Bytes::copy_from_slice(payload)));
        }
        let (gateway, kind) = Upstream::parse("ampgate", topic).unwrap();
        match kind {
            Upstream::Result(_) | Upstream::JobResult => {}
            Upstream::Status => {
                let status: serde_json::Value = serde_json::from_slice(payload).unwrap();
                self.dead_letters = status["dead_letters"].as_u64();
            }
            Upstream::Catalog => {
                let catalog = open_catalog(payload).unwrap();
                self.catalogs.insert(catalog.hash, Arc::new(catalog));
            }
            Upstream::Data => {
                let envelope = Envelope::open(payload).unwrap();
                let batches = envelope
                    .batches(|hash| self.catalogs.get(&hash).cloned())
                    .expect("a catalog precedes its batches");
                for reading in batches
                    .iter()
                    .flat_map(ReceivedBatch::readings)
                    .filter(|it| it.point == "number")
                {
                    assert_eq!(reading.gateway, gateway, "a receiver would refuse it");
                    self.check_reading(&reading, now);
                }
                envelope.reports.into_iter().for_each(|report| self.report(report));
            }
        }
    }

    /// Checks the readings that a consumer is given.
    pub fn check_times(&mut self, payload: &Payload) {
        let Payload::Readings(batches, anchor) = payload else { return };
        for reading in batches.iter().flat_map(|batch| batch.readings(*anchor)) {
            if reading.point == "number" {
                self.check_time(&reading);
            }
        }
    }

    /// The disk has failed, so the next run may not know of a step of the clock.
    pub fn forget_times(&mut self) {
        self.produced.iter_mut().for_each(|message| message.unix_ms = None);
    }

    fn check_time(&mut self, reading: &Reading<'_>) {
        if !reading.time_trusted {
            return;
        }
        let produced = &mut self.produced[reading.value.to_string().parse::<usize>().unwrap()];
        let said_ms = reading.time.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
        let first_ms = *produced.unix_ms.get_or_insert(said_ms);
        assert_eq!(said_ms, first_ms, "another time for {produced:?}");
        assert!(
            self.clock_was_stepped || produced.time_error_ms().unwrap().abs() <= 1,
            "a wrong time for {produced:?}"
        );
    }

    fn check_reading(&mut self, reading: &Reading<'_>, now: Duration) {
        self.check_time(reading);
        let produced = &mut self.produced[reading.value.to_string().parse::<usize>().unwrap()];
        assert_eq!(
            (RunId(reading.run), reading.topic, reading.seq),
            (produced.run, produced.topic, produced.seq)
        );
        self.repeats += u64::from(produced.arrival.is_some());
        produced.arrival.get_or_insert((now, reading.time_trusted));
    }

    fn report(&mut self, report: Report) {
        match report {
            Report::Loss(loss) if loss.consumer.is_some() => self.consumer_losses.push(loss),
            Report::Loss(loss) => self.losses.push(loss),
            Report::Extent(extent) => self.extents.push(extent),
            Report::Gone(span) => self.gone.push(span),
            Report::Withheld(_) => {}
            Report::RunStart { run, previous } => {
                self.starts.push(run);
                self.ends.extend(previous.map(|end| (end.run, end)));
            }
        }
    }

    pub fn is_reported_lost(&self, message: &Produced) -> bool {
        self.losses.iter().any(|loss| message.is_in(loss))
    }

    pub fn unarrived(&self) -> impl Iterator<Item = &Produced> {
        self.produced.iter().filter(|message| message.arrival.is_none())
    }

    /// Every message has arrived, unless a crash excuses it.
    pub fn assert_nothing_is_lost(&self) {
        let lost: Vec<_> = self.unarrived().filter(|message| !message.excused).collect();
        assert!(lost.is_empty(), "{} messages are lost, first {:?}", lost.len(), lost[0]);
        self.assert_all_is_accounted_for();
    }

    pub fn is_in_unknown_tail(&self, message: &Produced) -> bool {
        self.ends.get(&message.run).map_or(message.excused, |end| {
            !end.clean && message.seq > end.last_seqs.get(message.topic).copied().unwrap_or(0)
        })
    }

    /// Every message has arrived, is reported lost, or lies in the tail of a run that crashed.
    pub fn assert_all_is_accounted_for(&self) {
        for message in self.unarrived().filter(|message| !self.is_reported_lost(message)) {
            assert!(self.is_in_unknown_tail(message), "nothing is said of {message:?}");
        }
        for (&(run, topic), &last) in &self.last_seqs {
            let Some(end) = self.ends.get(&run) else { continue };
            let said = end.last_seqs.get(topic).copied().unwrap_or(0);
            assert!(
                said == last || said < last && !end.clean,
                "{end:?}, but {topic} reached {last}"
            );
        }
    }
}
