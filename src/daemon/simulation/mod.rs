//! The real pipeline in virtual time, between a simulated disk and a simulated network, with a
//! witness that checks what arrives against its own record of what was produced.

mod allocations;
mod budget;
mod clock;
mod consumers;
mod history;
mod hooks;
mod losses;
mod network;
mod receiver;
mod recorder;
mod resend;
mod restarts;
mod seeds;
mod storage;
mod summaries;
mod uplink;
mod witness;
mod world;

use std::time::Duration;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Runs `count` seeds, or as many as `SEEDS` says, or only `SEED`.
fn for_each_seed(count: u64, live: fn(u64)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(count), |seed| seed..seed + 1);
    let failed: Vec<u64> =
        seeds.filter(|&seed| std::panic::catch_unwind(|| live(seed)).is_err()).take(10).collect();
    assert!(failed.is_empty(), "replay these with SEED=n: {failed:?}");
}
