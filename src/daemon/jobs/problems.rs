//! Keeps the names of the open problems in the uplink's status.

use std::time::Duration;

use super::Gateway;
use crate::clock;
use crate::model::{Uptime, doubled};

/// The problems are looked at this often at most, and only when the pipeline has had work.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
/// After this many changes in a row, the pauses between them grow.
const FREE_CHANGES: u32 = 4;
/// A problem that comes and goes costs one status in this time.
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// This future never completes.
pub async fn announce(gateway: &Gateway) {
    let mut announced = Vec::new();
    let (mut changes, mut last_change) = (0_u32, Uptime::ZERO);
    let mut pause = CHECK_PERIOD;
    loop {
        gateway.pipeline.polled().await;
        tokio::time::sleep(std::mem::replace(&mut pause, CHECK_PERIOD)).await;
        // What is wrong during an outage would be out of date when upstream heard of it.
        if !gateway.pipeline.borrow().hears_jobs() {
            continue;
        }
        let mut names: Vec<_> = gateway.status().problems.into_iter().map(|it| it.name).collect();
        names.sort_unstable();
        names.dedup();
        if names == announced {
            continue;
        }
        let now = clock::now();
        changes = if now - last_change > 2 * LONGEST_PAUSE { 0 } else { changes.saturating_add(1) };
        last_change = now;
        pause = doubled(CHECK_PERIOD, changes.saturating_sub(FREE_CHANGES), LONGEST_PAUSE);
        announced.clone_from(&names);
        gateway.pipeline.update(|pipeline| pipeline.announce_problems(names));
    }
}
