//! The decoder for receivers. This is public API.

use std::collections::HashMap;
use std::sync::Arc;

use super::{DecodeError, Envelope, ReceivedBatch, open_catalog};
use crate::model::{Catalog, CatalogHash, Reading};

/// Turns the payloads of a gateway's `data` topics into readings.
///
/// It keeps every catalog that it is given, from any number of gateways, and nothing else.
/// Dropping repeats is left to the caller; see [`Reading`].
///
/// ```
/// fn print(catalog: &[u8], data: &[u8]) -> Result<(), ampgate::DecodeError> {
///     let mut decoder = ampgate::Decoder::new();
///     decoder.add_catalog(catalog)?;
///     for reading in decoder.decode(data)?.readings() {
///         println!("{} {} = {}", reading.device, reading.point, reading.value);
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug, Default)]
pub struct Decoder {
    catalogs: HashMap<CatalogHash, Arc<Catalog>>,
}

impl Decoder {
    /// A decoder that knows no catalog yet.
    #[must_use]
    pub fn new() -> Self {
        Self::default()
    }

    /// Learns the payload of a `catalog/<hash>` topic.
    ///
    /// # Errors
    ///
    /// If the payload is not a catalog, or is too large.
    pub fn add_catalog(&mut self, payload: &[u8]) -> Result<(), DecodeError> {
        let catalog = open_catalog(payload)?;
        self.catalogs.insert(catalog.hash, Arc::new(catalog));
        Ok(())
    }

    /// Decodes the payload of a `data` or `data/<topic>` topic.
    ///
    /// # Errors
    ///
    /// If the payload is malformed or too large, or needs a catalog that has not been added.
    pub fn decode(&self, payload: &[u8]) -> Result<Decoded, DecodeError> {
        Envelope::open(payload)?.batches(|hash| self.catalogs.get(&hash).cloned()).map(Decoded)
    }
}

/// One decoded payload.
#[derive(Debug)]
pub struct Decoded(Vec<ReceivedBatch>);

impl Decoded {
    /// Topic by topic, in the order in which the gateway received them.
    pub fn readings(&self) -> impl Iterator<Item = Reading<'_>> {
        self.0.iter().flat_map(ReceivedBatch::readings)
    }
}
