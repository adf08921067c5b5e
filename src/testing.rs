//! What unit tests share.

use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};

use crate::model::Uptime;

pub fn at_ms(ms: u64) -> Uptime {
    Uptime::ZERO + Duration::from_millis(ms)
}

/// The same cases on every run. `PROPTEST_RNG_SEED` picks others.
pub fn seeded(cases: u32) -> Config {
    let default = Config::default();
    let rng_seed =
        if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..default }
}
