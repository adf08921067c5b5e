//! The real binary, against programs and captures that we did not write. Run `scripts/test`.
//!
//! A small area has one file, and a larger one has a folder. What several areas need is in `support`.

#![expect(
    clippy::disallowed_methods,
    clippy::expect_used,
    clippy::panic,
    clippy::unwrap_used,
    reason = "tests drive real files and sockets, and fail by panicking"
)]

mod cli;
mod consumers;
mod control;
mod devices;
mod endpoint;
mod home_assistant;
#[cfg(feature = "fleet")]
mod ingest;
#[cfg(feature = "fleet")]
mod jobs;
mod logging;
mod receiving;
mod reload;
mod site;
mod status;
mod storage;
mod support;
mod tls;
mod uplink;
