//! Random lives of a gateway. `SEEDS=100000` runs more of them, and `SEED=17` replays one.

use super::network::Mode;
use super::world::World;
use super::{ms, seconds};
use crate::spool::simulated::Mishap;

const DEFAULT_SEEDS: u64 = 400;

fn live(seed: u64) {
    let mut random = fastrand::Rng::with_seed(!seed);
    let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    let cap = pick(&["64KiB", "1MiB", "1MiB"]);
    let settings = format!(
        "{}\nmax_rate = {}\nmax_in_flight = {}\n[storage]\nmax_size = '{cap}'\ncommit_interval = '{}'",
        pick(&["", "", "interval = '20s'"]),
        pick(&["0", "5", "50"]),
        pick(&["1", "3", "16"]),
        pick(&["0s", "1s", "5s"]),
    );
    let mut world = World::new(seed, &settings);
    world.network.latency = ms(random.u64(1..300));
    world.network.jitter = ms(random.u64(..200));
    world.network.bytes_per_second = [2e3, 1e5, 1e7][random.usize(..3)];
    for _ in 0..random.usize(20..70) {
        act(&mut world, &mut random);
        if world.disk.state().has_halted {
            restart(&mut world, &mut random, true);
        }
        // A power cut can bring back files that were removed, until the next run has seen to them.
        if world.has_settled_in() {
            world.assert_under_cap();
        }
    }
    world.disk.state().mishap = None;
    world.drain();

    if cap == "1MiB" {
        world.witness.assert_nothing_is_lost();
    } else {
        // A short run that found the spool full may have left no trace.
        let short =
            world.witness.produced.iter_mut().filter(|it| !world.long_runs.contains(&it.run));
        short.for_each(|message| message.excused = true);
    }
    world.witness.assert_all_is_accounted_for();
    for run in &world.long_runs {
        assert!(
            world.witness.starts.contains(run) && world.witness.ends.contains_key(run),
            "{run} is not reported"
        );
    }
    assert!(
        world.files(".ordinary").len() <= 1 && world.files(".realtime").len() <= 1,
        "{:?}",
        world.files("")
    );
}

fn act(world: &mut World, random: &mut fastrand::Rng) {
    match random.u8(..20) {
        0..8 => {
            world.padding = [0, 0, 30, 300][random.usize(..4)];
            for _ in 0..random.usize(1..30) {
                world.produce(
                    ["temperature", "heartbeat", "heartbeat", "energy"][random.usize(..4)],
                );
                world.pass(ms([0, 3, 40, 700][random.usize(..4)]));
                if world.disk.state().has_halted {
                    break;
                }
            }
        }
        8 => world.produce_many("alarm", 1, ms(random.u64(..400))),
        9 | 10 => world.pass(ms(random.u64(..15_000))),
        11..14 => world.link(
            [Mode::Up, Mode::Up, Mode::Down, Mode::Down, Mode::Swallowing, Mode::Slamming]
                [random.usize(..6)],
        ),
        14 => world.network.welcome.session_present = random.bool(),
        15 => world.change_layout(random.usize(..3)),
        16 => world.clock_error_ms = None,
        17 => {
            let step = world.disk.state().steps + random.u64(1..30);
            world.disk.state().mishap =
                Some((step, if random.bool() { Mishap::Halt } else { Mishap::Error }));
        }
        _ => restart(world, random, false),
    }
}

fn restart(world: &mut World, random: &mut fastrand::Rng, has_crashed: bool) {
    if !has_crashed && random.u8(..3) == 0 {
        world.stop();
    }
    if random.bool() {
        world.kill();
    } else {
        world.cut_power();
        world.clock_error_ms = [None, Some(-86_400_000)][random.usize(..2)];
    }
    world.pass(seconds(random.u64(..2)));
    world.start();
}

#[test]
fn every_seed_keeps_the_promises() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds =
        number("SEED").map_or(0..number("SEEDS").unwrap_or(DEFAULT_SEEDS), |seed| seed..seed + 1);
    let failed: Vec<u64> =
        seeds.filter(|&seed| std::panic::catch_unwind(|| live(seed)).is_err()).take(10).collect();
    assert!(failed.is_empty(), "replay these with SEED=n: {failed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let story = || {
        let (mut world, mut random) = (World::new(7, ""), fastrand::Rng::with_seed(7));
        (0..200).for_each(|_| {
            act(&mut world, &mut random);
            if world.disk.state().has_halted {
                restart(&mut world, &mut random, true);
            }
        });
        (world.disk.sizes(), world.witness.publishes)
    };
    assert!(story().1.len() > 50);
    assert_eq!(story(), story());
}
