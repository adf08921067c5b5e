//! A harness for each parser that we wrote. `fuzz/` makes a libFuzzer program of each, and the test
//! below runs each on its seeds.
//!
//! A harness repairs checksums and lengths, or a fuzzer would never get past them. Its seeds are made
//! by our own encoders, so they follow the formats.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is a finding")]

mod batches;
mod broker;
mod bus;
mod can_log;
mod commands;
mod dbc;
mod history_request;
mod jobs;
mod json_lines;
mod register_table;
mod script;
mod site;
mod solarman;
mod spool;

pub use batches::BATCHES;
pub use broker::BROKER;
pub use bus::{FRAMES, MODBUS, PYLONTECH, SLCAN, TELEGRAMS};
pub use can_log::CAN_LOG;
pub use commands::COMMANDS;
pub use dbc::DBC;
pub use history_request::HISTORY_REQUEST;
pub use jobs::JOBS;
pub use json_lines::JSON_LINES;
pub use register_table::REGISTER_TABLE;
pub use site::{SITE_JOURNAL, SITE_LINK};
pub use solarman::SOLARMAN;
pub use spool::SPOOL;

/// One harness.
pub struct Target {
    /// Panics if the input breaks a promise.
    pub run: fn(&[u8]) -> Reached,
    /// Inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// No input may need more heap than this.
    pub heap_mib: usize,
}

/// Whether an input got through to what the parser is for: a message, a delivery, a command.
pub type Reached = bool;

#[cfg(test)]
mod tests {
    use super::*;

    /// A seed that is refused at the door would leave the fuzzer there too.
    fn try_seeds(target: &Target) {
        let seeds = (target.seeds)();
        assert!(!seeds.is_empty() && !(target.run)(&[]));
        for (index, seed) in seeds.iter().enumerate() {
            assert!((target.run)(seed), "the seed {index} reaches nothing");
        }
    }

    macro_rules! seed_tests {
        ($($name:ident: $target:ident),* $(,)?) => {$(
            #[test]
            fn $name() {
                try_seeds(&$target);
            }
        )*};
    }

    seed_tests! {
        batches: BATCHES,
        broker: BROKER,
        can_log: CAN_LOG,
        commands: COMMANDS,
        dbc: DBC,
        frames: FRAMES,
        history_request: HISTORY_REQUEST,
        jobs: JOBS,
        modbus: MODBUS,
        pylontech: PYLONTECH,
        json_lines: JSON_LINES,
        register_table: REGISTER_TABLE,
        site_journal: SITE_JOURNAL,
        site_link: SITE_LINK,
        slcan: SLCAN,
        solarman: SOLARMAN,
        spool: SPOOL,
        telegrams: TELEGRAMS,
    }
}
