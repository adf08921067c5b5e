//! The receiving end, as `sub` and `demo` use it: catalogs, early batches, repeats and gaps, for
//! any number of gateways in bounded memory.

mod catalogs;
pub mod driver;
mod held;
mod tally;
#[cfg(test)]
mod tests;

use bytes::Bytes;

use catalogs::Catalogs;
use held::Held;
pub use tally::Notice;
use tally::Tally;

use crate::model::{CatalogHash, Uptime};
use crate::observe::printable;
use crate::wire::{DecodeError, Envelope, ReceivedBatch, Topics, Upstream};

/// What one publish brought.
#[derive(Debug, Default)]
pub struct Arrival {
    /// Without the messages that had come before.
    pub batches: Vec<ReceivedBatch>,
    pub notices: Vec<Notice>,
}

pub struct Receiver {
    prefix: String,
    catalogs: Catalogs,
    held: Held,
    tally: Tally,
}

impl Receiver {
    pub fn new(prefix: &str) -> Self {
        Self {
            prefix: prefix.to_owned(),
            catalogs: Catalogs::new(),
            held: Held::default(),
            tally: Tally::new(tally::MAX_WEIGHT),
        }
    }

    pub fn handle_publish(
        &mut self,
        topic: &str,
        payload: &[u8],
        now: Uptime,
    ) -> Result<Arrival, DecodeError> {
        let mut arrival = Arrival::default();
        match Upstream::parse(&self.prefix, topic) {
            // An empty payload is how a retained one is cleared.
            _ if payload.is_empty() => {}
            Some((gateway, Upstream::Data)) => self.data(gateway, payload, now, &mut arrival)?,
            Some((_, Upstream::Catalog)) => {
                let hash = self.catalogs.add(payload)?;
                for (gateway, payload) in self.held.take(hash) {
                    if let Err(error) = self.data(&gateway, &payload, now, &mut arrival) {
                        log::warn!("{}: refused a payload: {error}", printable(&gateway));
                    }
                }
            }
            Some((gateway, Upstream::Status)) => {
                log::info!(
                    "{}: {:.200}",
                    printable(gateway),
                    printable(&String::from_utf8_lossy(payload))
                );
            }
            None => {}
        }
        Ok(arrival)
    }

    /// The topic and the payload of each catalog request that is due.
    pub fn poll_requests(&mut self, now: Uptime) -> Vec<(String, Bytes)> {
        let request = |(gateway, hash): (String, CatalogHash)| {
            log::warn!(
                "{}: batches are waiting for the catalog {hash}; asking for it",
                printable(&gateway)
            );
            (Topics::new(&self.prefix, &gateway).catalog_request(), hash.to_string().into())
        };
        self.held.take_due_requests(now).into_iter().map(request).collect()
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.held.deadline()
    }

    /// The gaps that are still open.
    pub fn outstanding(&self) -> Vec<Notice> {
        self.tally.outstanding()
    }

    /// Each catalog that is still lacking, with its gateway and the number of payloads that wait for it.
    pub fn held(&self) -> impl Iterator<Item = (CatalogHash, &str, usize)> {
        self.held.waiting()
    }

    pub fn totals(&self) -> tally::Totals {
        self.tally.totals
    }

    fn data(
        &mut self,
        gateway: &str,
        payload: &[u8],
        now: Uptime,
        arrival: &mut Arrival,
    ) -> Result<(), DecodeError> {
        let envelope = Envelope::open(payload)?;
        let mut lacking = None;
        let found = envelope.batches(|hash| {
            let catalog = self.catalogs.get(hash);
            lacking = catalog.is_none().then_some(hash);
            catalog
        });
        if let Some(hash) = lacking {
            self.held.push(gateway, hash, payload, now);
            return Ok(());
        }
        let batches = found?;
        // The broker's permissions guard the topic, so that is what says who is speaking.
        if let Some(other) =
            batches.iter().map(|it| &it.batch.catalog.gateway).find(|named| *named != gateway)
        {
            return Err(DecodeError::malformed(format!(
                "its catalog is that of the gateway {other:.64?}"
            )));
        }
        for ReceivedBatch { mut batch, anchor } in batches {
            for new in self.tally.batch(gateway, &batch, &mut arrival.notices) {
                let mut part = batch.split_off(new.start - batch.seqs().start);
                batch = part.split_off(new.end - new.start);
                arrival.batches.push(ReceivedBatch { batch: part, anchor });
            }
        }
        envelope
            .reports
            .iter()
            .for_each(|report| self.tally.report(gateway, report, &mut arrival.notices));
        Ok(())
    }
}
