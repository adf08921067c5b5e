//! Heap allocations a message in the steady state, from a bus's bytes to the broker's acknowledgement.

use std::path::Path;
use std::time::Duration;

use super::{ms, seconds};
use crate::config::Config;
use crate::field::{self, BusProtocol};
use crate::model::{Anchor, RunId, Uptime};
use crate::pipeline::{Output, Pipeline, Start};
use crate::source::Source;
use crate::storage::NoDisk;
use crate::uplink::{Action, ConnAck, Event};

struct Gateway {
    machine: Box<dyn BusProtocol>,
    pipeline: Pipeline,
    now: Uptime,
    tickets: std::ops::RangeFrom<u64>,
}

impl Gateway {
    #[expect(clippy::disallowed_methods, reason = "a profile is named by its file")]
    fn new(folder: &Path, port: &str, profile: &str) -> Self {
        std::fs::write(folder.join("profile.toml"), profile).unwrap();
        let text = format!(
            "gateway.id = 'home'\nuplink.url = 'mqtt://broker'\n[[bus]]\nname = 'b'\nport = '{port}'\n\
             [[device]]\nname = 'd'\nbus = 'b'\nprofile = 'profile.toml'"
        );
        let config = Config::parse(&Source::new("gateway", folder, text)).unwrap();
        let devices = [(0, config.devices[0].clone())];
        let mut machine = field::bus_protocol(&config.buses[0], &devices).unwrap();
        machine.handle_open();
        let (anchor, now) = (Anchor { boot_unix_ms: 0, trusted: true }, Uptime::ZERO);
        let pipeline = Pipeline::new(&config, Start { run: RunId(1), boot: vec![1], anchor, now });
        Self { machine, pipeline, now, tickets: 0.. }
    }

    /// The disk and the broker answer at once.
    fn serve(&mut self) {
        while let Some(output) = self.pipeline.poll(self.now) {
            let event = match output {
                Output::Disk(job) => {
                    self.pipeline.handle_done(job.run(&NoDisk), self.now);
                    continue;
                }
                Output::Uplink(_, Action::Connect { .. }) => Event::Connected(ConnAck::default()),
                Output::Uplink(_, Action::Subscribe(filter)) => {
                    Event::Subscribed { filter, granted: true }
                }
                Output::Uplink(_, Action::Publish { .. }) => {
                    Event::Acknowledged { ticket: self.tickets.next().unwrap() }
                }
                _ => panic!("nothing else happens in the steady state"),
            };
            self.pipeline.handle_uplink(0, event, self.now);
        }
    }

    /// At each `step`, the bus gives `bytes`, which `answer` may fit to a request.
    fn allocations_a_message(
        &mut self,
        step: Duration,
        bytes: &mut [u8],
        answer: fn(&[u8], &mut [u8]),
    ) -> f64 {
        const STEPS: u64 = 5000;
        let mut run = |gateway: &mut Self| {
            for _ in 0..STEPS {
                gateway.now = gateway.now + step;
                let Self { machine, pipeline, now, .. } = gateway;
                machine.poll_transmit(*now, pipeline).inspect(|request| answer(request, bytes));
                machine.handle_bytes(bytes, *now, pipeline);
                gateway.serve();
            }
            gateway.pipeline.counts().delivered
        };
        let before = run(self);
        let mut delivered = 0;
        let allocations = allocation_counter::measure(|| delivered = run(self) - before);
        assert!(delivered > STEPS * 99 / 100, "only {delivered} messages were delivered");
        allocations.count_total as f64 / delivered as f64
    }
}

fn profile(protocol: &str, points: impl Iterator<Item = String>) -> String {
    let points = points
        .enumerate()
        .map(|(at, place)| format!("{{ name = 'r{at}', type = 'u16', {place} }},"));
    let points: String = points.collect();
    format!("protocol = '{protocol}'\n[[message]]\nid = 1\nname = 'power'\npoints = [{points}]")
}

/// Nothing is shared here: each message has its own request and its own write to the spool.
#[test]
fn a_poll_of_100_registers_each_second_keeps_its_budget() {
    let folder = tempfile::tempdir().unwrap();
    let profile = profile("modbus", (0..100).map(|at| format!("registers = [{at}]")));
    let mut gateway = Gateway::new(folder.path(), "tcp://meter:502", &profile);
    let mut reply: Vec<u8> = [0, 0, 0, 0, 0, 203, 1, 3, 200].into_iter().chain(0..200).collect();
    let with_transaction =
        |request: &[u8], reply: &mut [u8]| reply[..2].copy_from_slice(&request[..2]);
    let count = gateway.allocations_a_message(seconds(1), &mut reply, with_transaction);
    assert!(count <= 12.0, "{count} allocations a message");
}

#[test]
fn a_saturated_can_bus_keeps_its_budget() {
    let folder = tempfile::tempdir().unwrap();
    let profile = profile("can", (0..4).map(|at| format!("byte = {}", 2 * at)));
    let mut gateway = Gateway::new(folder.path(), "slcan://adapter", &profile);
    let mut frames = b"t00180102030405060708\r".repeat(8);
    let count = gateway.allocations_a_message(ms(1), &mut frames, |_, _| {});
    assert!(count <= 0.3, "{count} allocations a message");
}
