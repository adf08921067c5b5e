//! Many restarts in one outage, which make the ledger long.

use std::io::ErrorKind;
use std::time::Duration;

use super::ms;
use super::network::Mode;
use super::world::World;

const RUNS: usize = 150;
/// The first message of each topic makes a new catalog, and so a new segment.
const SEGMENTS: usize = 3 * RUNS;
/// Time enough for an append and a save of the ledger, and far less than a pause.
const MOMENT: Duration = Duration::from_millis(100);

/// The gateway is stopped and the link is back. Each run has left a message on three topics.
fn after_short_runs(settings: &str) -> World {
    let mut world = World::new(1, settings);
    world.link(Mode::Down);
    for _ in 0..RUNS {
        for topic in ["temperature", "heartbeat", "energy"] {
            world.produce(topic);
        }
        world.pass(ms(300));
        world.stop();
        world.start();
    }
    world.stop();
    world.link(Mode::Up);
    world
}

#[test]
fn a_backlog_of_many_runs_drains_with_few_saves_of_the_ledger() {
    let mut world = after_short_runs("");
    let before = world.disk.state().written_bytes;
    world.start();
    world.drain();
    let written = world.disk.state().written_bytes - before;
    assert!(written < 400_000, "{written} bytes");
    assert_eq!(world.needed_segments(".ordinary"), 0);
    world.witness.assert_nothing_is_lost();
}

/// The first few runs have been delivered, and their segments wait for a sweep to remove them.
fn during_a_pause() -> World {
    let mut world = after_short_runs("[storage]\nkeep = '0s'");
    world.start();
    while world.counts().delivered < 30 {
        world.pass(ms(20));
    }
    world
}

#[test]
fn a_stop_does_not_wait_for_the_next_sweep() {
    let mut world = during_a_pause();
    world.pass(MOMENT);
    assert_eq!(world.files(".ordinary").len(), SEGMENTS);
    world.stop();
    assert!(world.files(".ordinary").len() < SEGMENTS);
}

#[test]
fn a_full_disk_does_not_wait_for_the_next_sweep() {
    let mut world = during_a_pause();
    world.disk.state().refuses_changes = Some(ErrorKind::StorageFull);
    world.produce("heartbeat");
    world.pass(MOMENT);
    assert!(world.files(".ordinary").len() < SEGMENTS);
}
