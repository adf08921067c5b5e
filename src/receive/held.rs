//! Payloads that came before their catalog.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{CatalogHash, Uptime};
use crate::observe::Throttle;

/// When more is held, the largest pile is dropped.
const MAX_BYTES: usize = 32 << 20;
/// What holding a payload costs beside its bytes.
const ENTRY_BYTES: usize = 256;
/// A retained catalog may be on its way, and asking costs the gateway bytes.
const FIRST_REQUEST: Duration = Duration::from_secs(1);
const LONGEST_REQUEST_GAP: Duration = Duration::from_mins(10);
/// Requests go in groups of this many, a second apart.
const MAX_REQUESTS: usize = 50;

struct Waiting {
    /// Each with its gateway.
    payloads: Vec<(String, Vec<u8>)>,
    bytes: usize,
    ask_at: Uptime,
    gap: Duration,
}

#[derive(Default)]
pub struct Held {
    by_catalog: BTreeMap<CatalogHash, Waiting>,
    bytes: usize,
    next_round: Uptime,
    dropped: (usize, Throttle),
}

impl Held {
    pub fn push(&mut self, gateway: &str, hash: CatalogHash, payload: &[u8], now: Uptime) {
        if self.by_catalog.is_empty() {
            self.next_round = now + FIRST_REQUEST;
        }
        let first = Waiting {
            payloads: Vec::new(),
            bytes: 0,
            ask_at: now + FIRST_REQUEST,
            gap: FIRST_REQUEST,
        };
        let waiting = self.by_catalog.entry(hash).or_insert(first);
        let bytes = ENTRY_BYTES + gateway.len() + payload.len();
        waiting.payloads.push((gateway.to_owned(), payload.to_vec()));
        waiting.bytes += bytes;
        self.bytes += bytes;
        while self.bytes > MAX_BYTES {
            let Some((&largest, _)) =
                self.by_catalog.iter().max_by_key(|(_, waiting)| waiting.bytes)
            else {
                return;
            };
            self.dropped.0 += self.take(largest).len();
            if self.dropped.1.allows(now) {
                log::warn!(
                    "dropped {} payloads so far whose catalogs did not come, such as {largest}",
                    self.dropped.0
                );
            }
        }
    }

    /// What was waiting for `hash`, in the order of arrival.
    pub fn take(&mut self, hash: CatalogHash) -> Vec<(String, Vec<u8>)> {
        let waiting = self.by_catalog.remove(&hash).inspect(|waiting| self.bytes -= waiting.bytes);
        waiting.map(|waiting| waiting.payloads).unwrap_or_default()
    }

    pub fn waiting(&self) -> impl Iterator<Item = (CatalogHash, &str, usize)> {
        self.by_catalog.iter().filter_map(|(&hash, waiting)| {
            Some((hash, waiting.payloads.first()?.0.as_str(), waiting.payloads.len()))
        })
    }

    pub fn deadline(&self) -> Option<Uptime> {
        (!self.by_catalog.is_empty()).then_some(self.next_round)
    }

    /// Which gateway to ask for which catalog now.
    pub fn take_due_requests(&mut self, now: Uptime) -> Vec<(String, CatalogHash)> {
        if now < self.next_round {
            return Vec::new();
        }
        self.next_round = now + Duration::from_secs(1);
        let due = self
            .by_catalog
            .iter_mut()
            .filter(|(_, waiting)| waiting.ask_at <= now)
            .take(MAX_REQUESTS);
        due.filter_map(|(&hash, waiting)| {
            waiting.gap = (4 * waiting.gap).min(LONGEST_REQUEST_GAP);
            waiting.ask_at = now + waiting.gap;
            Some((waiting.payloads.first()?.0.clone(), hash))
        })
        .collect()
    }
}
