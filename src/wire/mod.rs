//! The protobuf that goes upstream, in both directions. `proto/` is the contract.

mod catalog;
mod column_deflate;
pub mod command;
mod decode;
mod decoder;
pub mod deflate;
mod encode;
mod error;
mod job_result;
pub mod json;
mod payload;
mod report;
pub mod resend;
mod status;
#[cfg(test)]
mod tests;
mod topics;

pub use catalog::{open_catalog, seal_catalog};
pub use decode::{Envelope, ReceivedBatch};
pub use decoder::{Decoded, Decoder};
pub use encode::{Encoder, MAX_ENVELOPE_PACKED_BYTES, plain_reports};
pub use error::DecodeError;
pub use job_result::{JobResult, JobState, split_line};
pub use payload::Payload;
pub use status::{StatusDetails, status_payload};
pub use topics::{DEFAULT_PREFIX, Topics, publish_packet_bytes};

/// The types that prost generates from `proto/`.
#[expect(clippy::pedantic, reason = "generated")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/ampgate.v1.rs"));
}

/// The most that a payload may hold, before and after inflating.
pub const MAX_PAYLOAD_BYTES: usize = 4 << 20;
/// The most batches and reports in one envelope.
pub const MAX_ENVELOPE_ENTRIES: usize = 4096;
/// The most cells in one envelope. Absent cells cost no bytes, so the size does not bound them.
const MAX_ENVELOPE_CELLS: usize = 1 << 20;

/// The low bits of an entry of `Batch.states`.
mod state {
    pub const PRESENT: u32 = 0;
    pub const ABSENT: u32 = 1;
    pub const UNAVAILABLE: u32 = 2;
    pub const BITS: u32 = 2;
}
