use std::collections::BTreeSet;

use super::*;
use crate::config::{Bus, Port};
use crate::field::testing::built_in;
use crate::field::{self, Origin};
use crate::model::{Raw, earliest};
use crate::profile::BUILT_IN;
use crate::testing::at_ms;

#[derive(Default)]
struct Tally {
    origins: BTreeSet<Origin>,
    faults: Vec<Fault>,
    has_gaps: bool,
}

impl Sink for Tally {
    fn message(&mut self, sample: Sample<'_>, _: Uptime) {
        // A later message may bring only the values that had to wait for the variant.
        let is_first = self.origins.insert(sample.origin);
        self.has_gaps |= is_first && sample.values.iter().any(|raw| raw == Raw::Absent);
    }

    fn fault(&mut self, fault: Fault, _: Uptime) {
        self.faults.push(fault);
    }
}

fn converse(name: &str, bus: &Bus) -> Tally {
    let devices = built_in(&[name]);
    let (mut now, mut tally) = (at_ms(1), Tally::default());
    let mut gateway = field::bus_protocol(bus, &devices).unwrap();
    let mut player = Player::on_bus(bus, &[devices[0].1.clone()], Household::new(60.0, 1), now);
    gateway.handle_open();
    for _ in 0..5000 {
        if let Some(bytes) = gateway.poll_transmit(now, &mut tally) {
            assert!(!bus.listen_only || bus.port.is_can());
            player.handle_bytes(&bytes, now, &mut NoSink);
        }
        if let Some(bytes) = player.poll_transmit(now, &mut NoSink) {
            gateway.handle_bytes(&bytes, now, &mut tally);
        }
        now = now.max(earliest([gateway.deadline(), player.deadline()]).unwrap());
        if now > at_ms(35_000) {
            return tally;
        }
    }
    panic!("{name} on {} spins", bus.port);
}

#[test]
fn every_built_in_profile_is_played_whole_on_every_port_that_it_can_have() {
    let ports = [
        "tty",
        "slcan://tty",
        "can://can0",
        "tcp://host",
        "rtu+tcp://host:1",
        "solarman://host",
        "udp://host",
    ];
    for (name, _) in BUILT_IN {
        let profile = built_in(&[name])[0].1.profile.clone();
        let ports = ports.iter().map(|port| Port::parse(port, "".as_ref()).unwrap());
        for port in ports.filter(|port| port.check_protocol(&profile.protocol).is_ok()) {
            for listen_only in [false, !port.is_modbus_server()] {
                let tally = converse(
                    name,
                    &Bus { listen_only, ..Bus::new("bus", port.clone(), profile.baud) },
                );
                let sample: BTreeSet<usize> =
                    tally.origins.iter().map(|origin| origin.message).collect();
                let is_silent = |index: usize| {
                    !sample.contains(&index) && profile.messages[index].topic != "alarm"
                };
                let silent = (0..profile.spoken().len()).filter(|&index| is_silent(index)).count();
                // The other families of SunSpec models, and further batteries.
                let unplayed = match *name {
                    "sunspec" => 12,
                    "solaredge" => 7,
                    "goodwe-et" => 1,
                    _ => 0,
                };
                assert_eq!(silent, unplayed, "{name} on {port}: {sample:?}");
                assert_eq!(tally.faults, [], "{name} on {port}");
                assert!(listen_only || !tally.has_gaps, "{name} on {port}");
            }
        }
    }
}
