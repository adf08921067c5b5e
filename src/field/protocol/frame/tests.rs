use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::field::Missing;
use crate::field::testing::{Log, built_in, device_from_toml, feed, serial_bus};
use crate::profile::{Framing, Request};
use crate::testing::{at_ms, seeded};

/// 25.3 °C from the EMS.
const TEMPERATURE: [u8; 9] = [0xAA, 0x55, 0x01, 0x07, 0x02, 0xFD, 0x00, 0xF9, 0xE4];

fn framing(devices: &[(usize, Device)]) -> Framing {
    let Protocol::Frame(framing) = &devices[0].1.profile.protocol else {
        panic!("not a frame profile")
    };
    framing.clone()
}

fn protocol(devices: &[(usize, Device)]) -> FrameProtocol {
    FrameProtocol::new(&serial_bus(), devices).unwrap()
}

fn build(framing: &Framing, id: u32, sequence: u32, payload: &[u8]) -> Vec<u8> {
    codec::build(framing, Head { address: Some(1), id: Some(id), sequence }, payload)
}

fn board() -> FrameProtocol {
    protocol(&built_in(&["ems", "pcs", "bms"]))
}

fn frame(id: u32, payload: &[u8]) -> Vec<u8> {
    static FRAMING: std::sync::LazyLock<Framing> =
        std::sync::LazyLock::new(|| framing(&built_in(&["ems"])));
    build(&FRAMING, id, 7, payload)
}

#[test]
fn the_default_framing_is_the_boards() {
    assert_eq!(frame(0x01, &[0xFD, 0x00]), TEMPERATURE);
    assert_eq!(feed(&mut board(), &TEMPERATURE, &[1]).messages, ["temperature=25.3"]);
}

#[test]
fn only_a_prompt_repeat_of_its_senders_last_frame_is_a_retransmission() {
    let framing = framing(&built_in(&["ems"]));
    let (mut board, mut log) = (board(), Log::default());
    for (ms, id, sequence, value, is_heard) in [
        (0, 0x01, 7, 1, true),
        (10, 0x11, 7, 1, true),
        (20, 0x01, 7, 1, false),
        (30, 0x01, 8, 1, true),
        (40, 0x01, 8, 2, true),
        (50, 0x01, 8, 1, true),
        (2049, 0x01, 8, 1, false),
        (2050, 0x01, 8, 1, true),
    ] {
        board.handle_bytes(&build(&framing, id, sequence, &[value, 0]), at_ms(ms), &mut log);
        let Log { messages, faults, .. } = std::mem::take(&mut log);
        assert_eq!(
            (messages.len() == 1, faults == [Fault::Retransmission]),
            (is_heard, !is_heard),
            "at {ms} ms"
        );
    }
}

#[test]
fn without_a_sequence_a_repeat_is_never_dropped() {
    let profile = "protocol = 'frame'\nframe = { id = { byte = 2 }, length = { byte = 3 } }
        message = [{ id = 1, name = 'm', points = [{ name = 'p', byte = 0, type = 'u8' }] }]";
    let devices = [device_from_toml(profile)];
    let twice = build(&framing(&devices), 1, 0, &[5]).repeat(2);
    assert_eq!(feed(&mut protocol(&devices), &twice, &[64]).messages, ["p=5"; 2]);
}

#[test]
fn a_false_header_with_a_huge_length_does_not_delay_the_next_frame() {
    let log =
        feed(&mut board(), &[&[0xAA, 0x55, 0x01, 0x00, 0xFF], &TEMPERATURE[..]].concat(), &[1]);
    assert_eq!((log.messages.len(), log.noise_bytes), (1, 5));
}

#[test]
fn bad_frames_are_counted_and_cost_no_good_one() {
    let mut damaged = TEMPERATURE;
    damaged[5] ^= 1;
    let stream =
        [&damaged, &TEMPERATURE[..6], &frame(0x7E, &[1]), &frame(0x02, &[1]), &TEMPERATURE]
            .concat();
    let log = feed(&mut board(), &stream, &[100]);
    assert_eq!(log.messages, ["temperature=25.3"]);
    assert_eq!(
        log.faults,
        [Fault::Checksum, Fault::Checksum, Fault::UnknownId { id: 0x7E }, Fault::Short { id: 2 }]
    );
}

fn wide_and_narrow() -> FrameProtocol {
    protocol(&[device_from_toml(
        "protocol = 'frame'\n\
         [[message]]\nid = 1\nname = 'narrow'\npoints = [{ name = 'narrow', byte = 0, type = 'u8' }]\n\
         [[message]]\nid = 2\nname = 'wide'\npoints = [{ name = 'wide', byte = 19, type = 'u8' }]",
    )])
}

#[test]
fn a_payload_that_holds_a_frame_is_a_payload() {
    let outer = frame(2, &[&TEMPERATURE[..], &[5; 11]].concat());
    assert_eq!(feed(&mut wide_and_narrow(), &outer, &[1]).messages, ["wide=5"]);
}

#[test]
fn a_frame_behind_one_that_was_cut_comes_out_when_the_line_is_idle() {
    let mut protocol = wide_and_narrow();
    let mut log = feed(&mut protocol, &[&frame(2, &[0; 20])[..6], &frame(1, &[9])].concat(), &[1]);
    assert_eq!(protocol.deadline(), Some(at_ms(50)));
    protocol.poll_transmit(at_ms(50), &mut log);
    assert_eq!(log.messages, ["narrow=9"]);
}

#[test]
fn a_pause_inside_a_frame_does_not_lose_it() {
    let (mut protocol, mut log) = (board(), Log::default());
    protocol.handle_bytes(&TEMPERATURE[..6], at_ms(0), &mut log);
    protocol.poll_transmit(at_ms(5000), &mut log);
    protocol.handle_bytes(&TEMPERATURE[6..], at_ms(5000), &mut log);
    assert_eq!(log.messages, ["temperature=25.3"]);
}

#[test]
fn a_polled_device_with_its_own_framing_is_asked_and_its_echo_is_ignored() {
    let request = [0xDD, 0xA5, 0x04, 0x00, 0xFF, 0xFC, 0x77];
    let reply =
        [0xDD, 0x04, 0x00, 0x08, 0x0F, 0x45, 0x0F, 0x3D, 0x0F, 0x37, 0x0F, 0x3D, 0xFE, 0xC6, 0x77];
    let mut protocol = protocol(&[device_from_toml(&format!(
        "protocol = 'frame'\nbyte_order = 'big'\n\
         [frame]\nsync = [0xDD]\nid = {{ byte = 1 }}\nlength = {{ byte = 3 }}\nbyte_order = 'big'\n\
         checksum = 'negated-sum16'\nchecksum_from = 2\ntrailer = [0x77]\n\
         [[message]]\nid = 4\nname = 'cells'\nrequest = {request:?}\n\
         points = [{{ name = 'cell1', byte = 0, type = 'u16', scale = 0.001 }}]"
    ))]);
    let mut log = Log::default();
    assert_eq!(protocol.poll_transmit(at_ms(10), &mut log).unwrap(), request);
    protocol.handle_bytes(&[&request[..], &reply].concat(), at_ms(20), &mut log);
    assert_eq!(protocol.deadline(), Some(at_ms(1010)));
    assert_eq!(log, Log { messages: vec!["cell1=3.909".into()], ..Log::default() });

    assert!(protocol.poll_transmit(at_ms(1010), &mut log).is_some());
    assert!(protocol.poll_transmit(at_ms(1520), &mut log).is_none());
    assert_eq!(log.faults, [Fault::NoAnswer { id: 4 }]);
}

#[test]
fn a_message_in_parts_is_joined_and_a_lost_part_shifts_no_cell() {
    let devices = built_in(&["daly"]);
    let daly = |id, payload: [u8; 8]| build(&framing(&devices), id, 0, &payload);
    let part = |number: u8| daly(0x95, [number, 0, number, 0, number, 0, number, 0]);
    let Some(Request::Bytes(echo)) = devices[0].1.profile.messages[0].request.clone() else {
        panic!()
    };
    let stream =
        [echo, daly(0x94, [7, 1, 0, 0, 0, 0, 0, 0]), [1, 3, 4, 1, 2, 3, 4, 5].map(part).concat()];
    let log = feed(&mut protocol(&devices), &stream.concat(), &[1]);
    assert_eq!((log.messages.len(), log.noise_bytes), (2, 0));
    assert!(log.messages[1].ends_with("cell6_voltage=0.002 cell7_voltage=0.003"), "{log:?}");
}

#[test]
fn a_jbd_has_the_temperature_of_its_first_sensor_if_it_has_any() {
    let devices = built_in(&["jbd"]);
    let decoded = |sensors: &[u8]| {
        let frame = build(&framing(&devices), 3, 0, &[&[0; 22], sensors].concat());
        let mut log = feed(&mut protocol(&devices), &frame, &[1]);
        assert_eq!(log.faults, []);
        log.messages.remove(0)
    };
    let two = decoded(&[2, 0x0B, 0xA8, 0x0B, 0xA9]);
    assert!(two.ends_with(" temperature=25.3 temperature1=25.3 temperature2=25.4"), "{two}");
    assert!(decoded(&[0]).ends_with(" cells=0"));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn every_good_frame_is_found_however_the_noisy_bytes_are_split(
        parts in vec((vec(prop::sample::select(vec![0xAA, 0x55, 0x01, 0x02, 0x04, 0xFF, 0]), 0..12), any::<u32>()), 1..20),
        sizes in vec(1..40_usize, 1..6),
    ) {
        let with_noise = |(noise, beat): &(Vec<u8>, u32)| [noise.clone(), frame(0x12, &beat.to_le_bytes())].concat();
        let stream: Vec<u8> = parts.iter().flat_map(with_noise).collect();
        let log = feed(&mut board(), &stream, &sizes);
        let expected: Vec<String> = parts.iter().map(|(_, beat)| format!("heartbeat={beat}")).collect();
        prop_assert_eq!(&log.messages, &expected);
        prop_assert_eq!(&log, &feed(&mut board(), &stream, &[1]));
        prop_assert_eq!(&log, &feed(&mut board(), &stream, &[usize::MAX]));
    }
}

#[test]
fn two_daly_boards_share_a_line_and_each_is_asked_by_its_number() {
    let mut devices = built_in(&["daly", "daly"]);
    devices[1].1.address = Some(2);
    let (mut protocol, mut log) = (protocol(&devices), Log::default());
    let summed = |head: [u8; 4], payload: [u8; 8]| {
        let body = [&head[..], &payload].concat();
        [&body[..], &[body.iter().fold(0, |sum: u8, &byte| sum.wrapping_add(byte))]].concat()
    };
    for ms in (100..2000).step_by(100) {
        let Some(request) = protocol.poll_transmit(at_ms(ms), &mut log) else { continue };
        assert_eq!(
            request,
            summed([0xA5, request[1], request[2], 8], request[4..12].try_into().unwrap())
        );
        let board = request[1] - 0x3F;
        let reply = summed([0xA5, board, request[2], 8], [1, board, 0, 0, 0x75, 0x30, 0, 0]);
        protocol.handle_bytes(&[request, reply].concat(), at_ms(ms), &mut log);
    }
    for voltage in ["voltage=25.7 ", "voltage=25.8 "] {
        assert!(log.messages.iter().any(|it| it.starts_with(voltage)), "{log:?}");
    }
    assert_eq!(log.faults, []);

    // Read as replies, another master's requests would say -3000 A.
    let strangers = [3, 0x42, 0x80].map(|address| summed([0xA5, address, 0x90, 8], [0; 8]));
    let faults = vec![Fault::OtherUnit { unit: 3 }, Fault::OtherMaster, Fault::OtherMaster];
    assert_eq!(feed(&mut protocol, &strangers.concat(), &[5]), Log { faults, ..Log::default() });
}

#[test]
fn a_request_that_goes_unanswered_is_missing_until_it_is_answered() {
    let (mut protocol, mut log) = (protocol(&built_in(&["daly"])), Log::default());
    let mut run = |seconds: std::ops::Range<u64>, ignored: u8| {
        for ms in (1000 * seconds.start..1000 * seconds.end).step_by(100) {
            let Some(request) = protocol.poll_transmit(at_ms(ms), &mut log) else { continue };
            if request[2] != ignored {
                let body = [0xA5, 1, request[2], 8, 1, 1, 0, 0, 0x75, 0x30, 0, 0];
                let sum = body.iter().fold(0, |sum: u8, &byte| sum.wrapping_add(byte));
                protocol.handle_bytes(&[&body[..], &[sum]].concat(), at_ms(ms), &mut log);
            }
        }
        log.missing.clone()
    };
    run(0..30, 0);
    let missing = run(30..90, 0x91);
    assert_eq!(missing.requests, ["request 0x91"]);
    assert_eq!(run(90..150, 0), Missing::default());
    let withdrawn = format!("{}=unavailable", missing.points[0]);
    assert_eq!(log.messages.iter().filter(|it| it.starts_with(&withdrawn)).count(), 1);
}
