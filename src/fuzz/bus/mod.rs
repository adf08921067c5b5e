//! The protocols of the field, each with any built-in profile, and with private framings of each kind.
//!
//! An input opens with a profile, a role, a port and the sizes of the pieces that bytes come in. It is
//! played twice, whole and in pieces, and the same must happen both times.

mod line;
mod protocols;
mod seeds;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use line::Line;
pub use line::assert_fits_its_points;
use protocols::{Frames, Modbus, Pylontech, Slcan, Speech, Telegrams};

use super::{Reached, Target, script};
use crate::config::{Bus, Device};
use crate::field::{self, BusProtocol};
use crate::model::Uptime;
use crate::profile::{self, Profile};
use crate::sim::{Household, Player};
use crate::source::Source;

/// Serial frames and lines of a vendor's own, and JK's records.
pub const FRAMES: Target = target::<Frames>();
/// Modbus RTU and TCP, with SunSpec.
pub const MODBUS: Target = target::<Modbus>();
/// Pylontech's ASCII frames.
pub const PYLONTECH: Target = target::<Pylontech>();
/// CAN through a serial adapter.
pub const SLCAN: Target = target::<Slcan>();
/// VE.Direct and DSMR.
pub const TELEGRAMS: Target = target::<Telegrams>();

/// Bytes as they are.
const RAW: u8 = b'b';
/// The body of a frame, which is given its length and its checksum.
const FRAME: u8 = b'f';
/// Waits for a request, and answers it with this payload.
const REPLY: u8 = b'r';
/// The port repeats what was last sent.
const ECHO: u8 = b'e';
const WAIT: u8 = b'w';
const REOPEN: u8 = b'o';
/// Requests a read or a write of one of the profile's settings.
const REQUEST: u8 = b's';

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Master,
    Listener,
    /// The simulator, which parses requests.
    Device,
}

const ROLES: [Role; 3] = [Role::Master, Role::Listener, Role::Device];

const EXAMPLES: [&str; 3] = [
    include_str!("../../../examples/profiles/ascii-charger.toml"),
    include_str!("../../../examples/profiles/hdlc-rack.toml"),
    include_str!("../../../examples/profiles/j1939-rack.toml"),
];
const FRAMINGS: [&str; 6] = [
    "escape = 'slip', checksum = 'none'",
    "escape = 'cobs', checksum = 'CRC-32'",
    "escape = 'hex', sync = ':', terminator = [13, 10], checksum = 'negated-sum8'",
    "sync = [2], terminator = [3], checksum = 'xor8'",
    "sync = [0xA5], length = 8, checksum = 'none'",
    "sync = [], id = 'none', length = { byte = 0 }",
];
const MESSAGE: &str = "[[message]]\nid = 1\nname = 'm'\nrequest = { id = 2 }\npoints = [\
    { name = 'a', byte = 0, type = 'bcd', length = 2 }, { name = 'b', byte = 2, type = 'hex', length = 2 },\
    { name = 'c', byte = 4, type = 'decimal', length = 4 }]";

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let device = |name| Device::new(name, Arc::new(profile::load(name, Path::new("")).unwrap()));
    let built_in =
        profile::BUILT_IN.iter().map(|&(name, _)| Device { keep_alive: true, ..device(name) });
    let framed =
        FRAMINGS.map(|framing| format!("protocol = 'frame'\nframe = {{ {framing} }}\n{MESSAGE}"));
    let private = EXAMPLES.into_iter().map(String::from).chain(framed).map(|text| {
        Device::new("private", Arc::new(Profile::parse(&Source::new("", "", text)).unwrap()))
    });
    built_in.chain(private).collect()
});

const fn target<S: Speech>() -> Target {
    Target { run: run::<S>, seeds: seeds::all::<S>, heap_mib: 32 }
}

fn devices<S: Speech>() -> Vec<&'static Device> {
    DEVICES.iter().filter(|device| S::is_spoken(&device.profile.protocol)).collect()
}

struct Setup {
    device: &'static Device,
    role: Role,
    bus: Bus,
}

impl Setup {
    fn new<S: Speech>([device, role, port]: [u8; 3]) -> Self {
        let (role, port) = (*script::pick(&ROLES, role), script::pick(&S::ports(), port).clone());
        let bus = Bus { listen_only: role == Role::Listener, ..Bus::new("line", port, Some(9600)) };
        let device = *script::pick(&devices::<S>(), device);
        Self { device, role, bus }
    }

    fn protocol(&self) -> Box<dyn BusProtocol> {
        match self.role {
            Role::Device => self.player(),
            _ => field::bus_protocol(&self.bus, &[(0, self.device.clone())]).unwrap(),
        }
    }

    fn player(&self) -> Box<dyn BusProtocol> {
        let bus = Bus { listen_only: false, ..self.bus.clone() };
        let devices = std::slice::from_ref(self.device);
        Player::on_bus(&bus, devices, Household::new(1.0, 1), Uptime::ZERO)
    }
}

fn run<S: Speech>(input: &[u8]) -> Reached {
    let (opening, steps) = script::parse(input);
    let (choices, sizes) = script::head(opening);
    let setup = Setup::new::<S>(choices);
    let in_pieces = play::<S>(&setup, &steps, sizes);
    if setup.role == Role::Device {
        return in_pieces.record.has_sent() && !steps.is_empty();
    }
    let is_orderly = steps.iter().all(|&(letter, _)| letter != RAW && letter != FRAME);
    if S::ignores_splits(&setup, is_orderly) {
        assert_eq!(in_pieces.record, play::<S>(&setup, &steps, &[]).record);
    }
    in_pieces.record.has_message()
}

fn play<S: Speech>(setup: &Setup, steps: &[(u8, &[u8])], sizes: &[u8]) -> Line {
    let mut line = Line::new(setup.protocol());
    for &(letter, bytes) in steps {
        match letter {
            RAW => line.receive(bytes, sizes),
            FRAME => {
                line.asked = S::frame(setup, bytes);
                line.receive(&line.asked.clone(), sizes);
            }
            REPLY => {
                if S::IS_POLLED && setup.role == Role::Master {
                    line.await_request();
                }
                let reply = S::reply(setup, &std::mem::take(&mut line.asked), bytes);
                line.receive(&reply, sizes);
            }
            ECHO => line.receive(&line.asked.clone(), sizes),
            WAIT => line.wait(script::pause(bytes)),
            REOPEN => line.reopen(),
            REQUEST if setup.role == Role::Master => line.request(setup.device, bytes),
            _ => {}
        }
    }
    if setup.role == Role::Listener && !setup.bus.port.is_can() {
        assert!(!line.record.has_sent(), "a listener has spoken");
    }
    line
}
