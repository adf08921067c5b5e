//! An input opens with the sizes of the pieces that bytes come in. Its steps are what a Solarman
//! stick sends. They are played whole and in pieces, and the same must be read both times.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use super::bus::assert_fits_its_points;
use super::{Reached, Target, script};
use crate::config::{Bus, Device, Port};
use crate::field::protocol::modbus::codec;
use crate::field::protocol::modbus::solarman::frame::{Frame, Parser, RESPONSE, WRONG_SERIAL};
use crate::field::{self, Fault, Sample, Sink};
use crate::model::{Uptime, Values};
use crate::profile;

/// Solarman's V5 frames, with Modbus inside.
pub const SOLARMAN: Target = Target { run, seeds, heap_mib: 32 };

/// Bytes as they are.
const RAW: u8 = b'b';
/// A control code, a serial number and a body, which are framed under the last request's sequence.
const FRAME: u8 = b'f';
/// Waits for a request, and answers it with these registers.
const REPLY: u8 = b'r';
const MAX_TURNS: usize = 32;

static DEVICE: LazyLock<Device> = LazyLock::new(|| {
    Device::new("device", Arc::new(profile::load("eastron-sdm120", Path::new("")).unwrap()))
});

#[derive(Debug, Default, PartialEq)]
struct Messages(Vec<Values>);

impl Sink for Messages {
    fn message(&mut self, sample: Sample<'_>, _: Uptime) {
        assert_fits_its_points(sample);
        self.0.push(sample.values.clone());
    }

    fn fault(&mut self, _: Fault, _: Uptime) {}
}

fn reply(request: &Frame, words: &[u8]) -> Frame {
    let ([unit, function, _, _, _, count], _) = script::head(&request.body);
    let mut data = [&[2 * count], words].concat();
    data.resize(1 + 2 * usize::from(count), 0);
    let body = codec::Frame { transaction_id: 0, unit, function, data }.to_bytes(false);
    Frame { control: RESPONSE, body, ..*request }
}

fn play(steps: &[(u8, &[u8])], sizes: &[u8]) -> Messages {
    let bus = Bus::new("stick", Port::Solarman { host: "stick:8899".into(), serial: None }, None);
    let mut gateway = field::bus_protocol(&bus, &[(0, DEVICE.clone())]).unwrap();
    let (mut messages, mut now) = (Messages::default(), Uptime::ZERO);
    let mut request = Frame { control: 0, sequence: 0, serial: 0, body: Vec::new() };
    gateway.handle_open();
    for &(letter, bytes) in steps {
        for _ in 0..if letter == RAW { 0 } else { MAX_TURNS } {
            if let Some(sent) = gateway.poll_transmit(now, &mut messages) {
                let mut parser = Parser::default();
                parser.push(&sent);
                request = parser.next().unwrap().unwrap();
                break;
            }
            now = gateway.deadline().unwrap_or(now).max(now);
        }
        let ([control, serial], body) = script::head(bytes);
        let bytes = match letter {
            FRAME => {
                Frame { control, serial: serial.into(), body: body.to_vec(), ..request }.to_bytes()
            }
            REPLY => reply(&request, bytes).to_bytes(),
            _ => bytes.to_vec(),
        };
        script::pieces(&bytes, sizes).for_each(|it| gateway.handle_bytes(it, now, &mut messages));
    }
    messages
}

fn run(input: &[u8]) -> Reached {
    let (sizes, steps) = script::parse(input);
    let whole = play(&steps, &[]);
    assert_eq!(play(&steps, sizes), whole);
    !whole.0.is_empty()
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seed = vec![1, 9];
    script::push(&mut seed, FRAME, &[[RESPONSE, 7], WRONG_SERIAL].concat());
    script::push(
        &mut seed,
        RAW,
        &Frame { control: 0x47, sequence: 1, serial: 7, body: vec![0] }.to_bytes(),
    );
    (0..8).for_each(|_| script::push(&mut seed, REPLY, &[0x43, 0x66, 0x33, 0x33]));
    vec![seed]
}
