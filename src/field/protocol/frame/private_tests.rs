//! Private protocols of each kind. The bytes are written out, or made without the gateway's code.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::field::requests::{BusRequest, BusResponse, Expected, Task};
use crate::field::testing::{Log, built_in, device_from_toml, feed, serial_bus};
use crate::profile::{Profile, WriteMethod};
use crate::source::Source;
use crate::testing::{at_ms, seeded};

const RACK: &str = include_str!("../../../../examples/profiles/hdlc-rack.toml");
const CHARGER: &str = include_str!("../../../../examples/profiles/ascii-charger.toml");

fn with_word(frame: &str) -> String {
    format!(
        "protocol = 'frame'\nbyte_order = 'big'\nframe = {{ {frame} }}\n\
         message = [{{ id = 1, name = 'm', points = [{{ name = 'p', byte = 0, type = 'u32' }}] }}]"
    )
}

fn protocol(profile: &str) -> FrameProtocol {
    FrameProtocol::new(&serial_bus(), &[device_from_toml(profile)]).unwrap()
}

/// The same whole and byte by byte, once the line has fallen silent.
#[track_caller]
fn hear(profile: &str, bytes: &[u8]) -> Log {
    let [whole, split] = [usize::MAX, 1].map(|size| {
        let mut protocol = protocol(profile);
        let mut log = feed(&mut protocol, bytes, &[size]);
        protocol.handle_timeouts(at_ms(100), &mut log);
        log
    });
    assert_eq!(whole, split);
    whole
}

/// Two devices of one profile, named and addressed 1 and 2.
fn pair(profile: &str) -> (FrameProtocol, Device) {
    let device = device_from_toml(profile).1;
    let numbered = |number: u8| {
        let name = number.to_string();
        (number.into(), Device { name, address: Some(number), ..device.clone() })
    };
    (FrameProtocol::new(&serial_bus(), &[numbered(1), numbered(2)]).unwrap(), device)
}

/// Sends the first setting to the device "2", and returns the frame.
fn command(protocol: &mut FrameProtocol, device: &Device, value: &str, log: &mut Log) -> Vec<u8> {
    let setting = &device.profile.settings[0];
    let WriteMethod::Frame { id, data, ack } = &setting.method else { panic!() };
    let (field, mut payload) = (setting.field.clone(), data.clone());
    let bits = setting.to_bits(value.parse().unwrap(), 0).unwrap();
    field.put_bits(bits, &mut payload[field.byte..][..field.size]);
    let expected = Expected { ack: *ack, field, bits, timeout: Duration::from_secs(1) };
    let task =
        Task::Frame { device: "2".into(), id: *id, payload, expected: Some(expected.into()) };
    let request = BusRequest { ticket: 1, send_by: at_ms(9000), task, is_urgent: false };
    protocol.command_sender.requests.push(request, at_ms(0));
    protocol.poll_transmit(at_ms(10), log).unwrap()
}

/// As RFC 1662 has it.
fn hdlc(content: &[u8]) -> Vec<u8> {
    let step = |fcs: u16, _| if fcs & 1 == 1 { fcs >> 1 ^ 0x8408 } else { fcs >> 1 };
    let fcs = !content.iter().fold(0xFFFF, |fcs, &byte| (0..8).fold(fcs ^ u16::from(byte), step));
    let mut line = vec![0x7E];
    for byte in content.iter().copied().chain(fcs.to_le_bytes()) {
        line.extend(if matches!(byte, 0x7D | 0x7E) { vec![0x7D, byte ^ 0x20] } else { vec![byte] });
    }
    line.push(0x7E);
    line
}

fn nmea(text: &str) -> Vec<u8> {
    format!("${text}*{:02X}\r\n", text.bytes().fold(0, |all, byte| all ^ byte)).into_bytes()
}

#[test]
fn each_way_to_end_a_frame_is_read_and_written() {
    for (frame, line, value) in [
        (
            "escape = 'slip', checksum = 'none'",
            &b"\xC0\x01\xDB\xDC\xDB\xDD\xDC\x00\xC0"[..],
            0xC0DB_DC00_u32,
        ),
        ("escape = 'cobs', checksum = 'none'", b"\x03\x01\x11\x01\x02\x22\x00", 0x1100_0022),
        ("escape = 'cobs', checksum = 'sum8'", b"\x02\x01\x01\x01\x01\x02\x01\x00", 0),
        ("escape = 'hdlc', checksum = 'xor8'", b"\x7E\x01\x00\x00\x00\x7D\x5E\x7F\x7E", 0x7E),
        (
            "escape = 'hdlc', sync = [0x7E], id = { byte = 1 }, trailer = [0x7E], checksum = 'xor8'",
            b"\x7E\x01\x00\x00\x00\x7D\x5D\x7C\x7E",
            0x7D,
        ),
        (
            "escape = 'hex', sync = ':', terminator = \"\\r\\n\", checksum = 'negated-sum8'",
            b":010000ABCD87\r\n",
            0xABCD,
        ),
        (
            "sync = [2], terminator = [3], checksum = 'sum8'",
            b"\x02\x01\x03\x02\x03\x03\x0C\x03",
            0x0302_0303,
        ),
        (
            "sync = [2], terminator = [3], checksum = 'none'",
            b"\x02\x01\x03\x02\x01\x03\x03",
            0x0302_0103,
        ),
        ("terminator = [13], checksum = 'sum8'", b"\x01\x00\x0D\x00\x01\x0F\x0D", 0x000D_0001),
        ("sync = [0xA5], length = 4, checksum = 'none'", b"\xA5\x01\xA5\x01\x00\xA5", 0xA501_00A5),
        ("sync = [0xA5], lengths = { 0x01 = 4 }, checksum = 'sum8'", b"\xA5\x01\0\0\0\x07\x08", 7),
        (
            "sync = [0xA5], id = 'none', length = 4, checksum = 'inverted-sum8'",
            b"\xA5\0\0\0\x07\xF8",
            7,
        ),
    ] {
        let profile = with_word(frame);
        let expected = Log { messages: vec![format!("p={value}"); 3], ..Log::default() };
        assert_eq!(hear(&profile, &line.repeat(3)), expected, "{frame}");
        let head = Head { id: Some(1), ..Head::default() };
        assert_eq!(
            protocol(&profile).parser.format().build(head, &value.to_be_bytes()),
            line,
            "{frame}"
        );
    }
}

#[test]
fn a_long_run_without_a_zero_survives_cobs() {
    let profile = "protocol = 'frame'\nframe = { escape = 'cobs', checksum = 'none' }
        message = [{ id = 1, name = 'm', points = [{ name = 'p', byte = 252, type = 'u24' }] }]";
    let line = [&[0xFF][..], &[1; 254], &[0x03, 1, 2, 0]].concat();
    assert_eq!(hear(profile, &line).messages, [format!("p={}", 0x02_0101)]);
}

#[test]
fn without_a_checksum_a_cut_frame_gives_no_value() {
    for (frame, cut, whole) in [
        ("sync = [0xA5], length = 4", &b"\xA5\x01\x09"[..], &b"\xA5\x01\0\0\0\x07"[..]),
        ("sync = [2], terminator = [3]", b"\x02\x01\x09", b"\x02\x01\0\0\0\x07\x03"),
        ("escape = 'slip'", b"\x01\x09\x09\x09\x09\x09\xC0", b"\x01\0\0\0\x07\xC0"),
        ("escape = 'slip'", b"\xC0\x01\x09", b"\xC0\x01\0\0\0\x07\xC0"),
    ] {
        let profile = with_word(&format!("{frame}, checksum = 'none'"));
        assert_eq!(hear(&profile, &[cut, whole].concat()).messages, ["p=7"], "{frame}");
    }
}

#[test]
fn two_racks_on_hdlc_are_asked_and_commanded_by_their_addresses() {
    let ((mut protocol, device), mut log) = (pair(RACK), Log::default());
    let sent = command(&mut protocol, &device, "126", &mut log);
    assert_eq!(sent, hdlc(&[2, 0x02, 0, 0x7E]));
    protocol.handle_bytes(&[sent, hdlc(&[1, 0x82, 0, 0x7E])].concat(), at_ms(20), &mut log);
    assert_eq!(log.answers, [], "another rack's word is no acknowledgement");
    protocol.handle_bytes(&hdlc(&[2, 0x82, 0, 0x7E]), at_ms(20), &mut log);
    assert_eq!(log.answers, [BusResponse::Done]);
    for (rack, total) in [(1, 0x56), (2, 0x5F)] {
        let now = at_ms(100 * u64::from(rack));
        let request = protocol.poll_transmit(now, &mut log).unwrap();
        assert_eq!(request, hdlc(&[rack, 0x01]));
        let reply =
            [rack, 0x81, 0x14, 0x7E, 0xFF, 0xF6, 12, 1, 12, 2, 12, 3, 12, 4, 0x12, 0x34, total];
        protocol.handle_bytes(&[request, hdlc(&reply)].concat(), now, &mut log);
    }
    let values = "voltage=52.46 current=-1 cell1_voltage=3.073 cell2_voltage=3.074 cell3_voltage=3.075 \
                  cell4_voltage=3.076 charged=";
    assert_eq!(log.messages, [format!("{values}12345.6"), format!("{values}unavailable")]);
    assert_eq!((log.faults, log.noise_bytes), (vec![], 0));
}

#[test]
fn a_charger_is_asked_read_and_commanded_in_lines() {
    let ((mut protocol, device), mut log) = (pair(CHARGER), Log::default());
    assert_eq!(command(&mut protocol, &device, "55", &mut log), nmea("SET,2,55.0"));
    protocol.handle_bytes(&nmea("ACK,02,55.00"), at_ms(20), &mut log);
    assert_eq!(log.answers, [BusResponse::Done]);
    assert_eq!(protocol.poll_transmit(at_ms(100), &mut log).unwrap(), nmea("GET,1,DAT"));

    let mut damaged = nmea("DAT,1,53.20,-4.5,00A0,21,22");
    damaged[8] ^= 1;
    let lines = [
        b"\0$DA".to_vec(),
        nmea("DAT,1,53.20,-4.5,00A0,21,22"),
        damaged,
        nmea("DAT,1,+053,,7f,ERR,-.5"),
    ];
    let log = hear(CHARGER, &lines.concat());
    assert_eq!(
        log.messages,
        [
            "voltage=53.2 current=-4.5 charge_allowed=true temperature1=21 temperature2=22",
            "voltage=53 current=unavailable charge_allowed=false temperature1=unavailable temperature2=-0.5"
        ]
    );
    assert_eq!((log.faults, log.noise_bytes), (vec![Fault::Checksum], 4));
}

#[test]
fn fixed_columns_and_bare_lines_are_read() {
    let columns = "protocol = 'line'
        line = { sync = '#', separator = '', checksum = 'sum8', id = { byte = 0, size = 1 } }
        message = [{ id = 'A', name = 'm', points = [{ name = 'p', byte = 1, type = 'decimal', length = 5 },
            { name = 'q', byte = 6, type = 'hex', length = 2, signed = true }] }]";
    assert_eq!(hear(columns, b"#A 12.5FEB2\n").messages, ["p=12.5 q=-2"]);
    let bare = "protocol = 'line'\nline = { separator = ' ', checksum = 'none' }
        message = [{ id = 1, name = 'm', points = [{ name = 'p', field = 0 }, { name = 'q', field = 1 }] }]";
    // The first may be the end of a line that began with 52.5.
    assert_eq!(hear(bare, b"2.5 3\r\n 52.5   4\r\n").messages, ["p=52.5 q=4"]);
}

#[test]
fn a_reply_without_an_id_belongs_to_its_request_and_a_late_one_to_no_other() {
    let profile = "protocol = 'line'
        message = [{ id = 1, name = 'a', request = 'QPIGS', points = [{ name = 'a', field = 0 }] },
                   { id = 2, name = 'b', request = 'QPIRI', points = [{ name = 'b', field = 0 }] }]
        [line]\nsync = '('\nrequest_sync = ''\nseparator = ' '\nterminator = \"\\r\"
        checksum = 'CRC-16/XMODEM'\nchecksum_digits = 'bytes'\nchecksum_covers_sync = true";
    let (mut protocol, mut log) = (protocol(profile), Log::default());
    assert_eq!(protocol.poll_transmit(at_ms(100), &mut log).unwrap(), b"QPIGS\xB7\xA9\r");
    assert_eq!(protocol.poll_transmit(at_ms(650), &mut log), None);
    protocol.handle_bytes(b"(NAKss\r", at_ms(700), &mut log);
    assert_eq!(protocol.poll_transmit(at_ms(1690), &mut log).unwrap(), b"QPIRI\xF8\x54\r");
    protocol.handle_bytes(b"(NAKss\r(NAKss\r", at_ms(1700), &mut log);
    assert_eq!(log.messages, ["a=unavailable", "b=unavailable"]);
    assert_eq!(log.faults, [Fault::NoAnswer { id: 1 }, Fault::Unexpected]);
}

#[test]
fn a_second_line_after_a_reply_without_an_id_answers_nothing() {
    let profile = "protocol = 'line'\nline = { checksum = 'none' }
        message = [{ id = 1, name = 'a', request = 'A?', points = [{ name = 'a', field = 0 }] },
                   { id = 2, name = 'b', request = 'B?', points = [{ name = 'b', field = 0 }] }]";
    let (mut protocol, mut log) = (protocol(profile), Log::default());
    let mut due = Vec::new();
    for ms in (100..900).step_by(10) {
        for (_, line) in due.extract_if(.., |(at, _)| *at == ms) {
            protocol.handle_bytes(line, at_ms(ms), &mut log);
        }
        if protocol.poll_transmit(at_ms(ms), &mut log).is_some() {
            due.extend([(ms + 30, &b"7\r\n"[..]), (ms + 50, b"OK\r\n")]);
        }
    }
    assert_eq!(log.messages, ["a=7", "b=7"]);
}

#[test]
fn a_reply_of_zeros_is_told_from_the_echo_of_its_request() {
    let profile = with_word("sync = [0xA5], length = 4, checksum = 'sum8'")
        .replace("name = 'm'", "name = 'm', request = {}");
    for echoes in [0, 1] {
        let (mut protocol, mut log) = (protocol(&profile), Log::default());
        for (second, code) in (1..).zip([Some(5), Some(0), None, Some(0)]) {
            let now = at_ms(1000 * second);
            let request = protocol.poll_transmit(now, &mut log).unwrap();
            let reply = code.map(|code| vec![0xA5, 1, 0, 0, 0, code, 1 + code]).unwrap_or_default();
            protocol.handle_bytes(&[request.repeat(echoes), reply].concat(), now, &mut log);
        }
        assert_eq!(log.messages, ["p=5", "p=0", "p=0"]);
        assert_eq!(log.faults, [Fault::NoAnswer { id: 1 }]);
    }
}

#[test]
fn a_damaged_echo_does_not_make_the_next_one_a_reply() {
    let profile = with_word("sync = [0xA5], length = 4, checksum = 'sum8'")
        .replace("name = 'm'", "name = 'm', request = {}");
    let (mut protocol, mut log) = (protocol(&profile), Log::default());
    for (ms, damage) in [(1000, 1), (2000, 0)] {
        let mut echo = protocol.poll_transmit(at_ms(ms), &mut log).unwrap();
        echo[3] ^= damage;
        protocol.handle_bytes(
            &[&echo[..], &[0xA5, 1, 0, 0, 0, 5, 6]].concat(),
            at_ms(ms),
            &mut log,
        );
    }
    assert_eq!(log.messages, ["p=5"; 2]);
}

#[test]
fn a_frame_after_a_silence_is_not_lost_with_a_cut_one_before_it() {
    let (mut protocol, mut log) =
        (protocol(&with_word("escape = 'cobs', checksum = 'sum8'")), Log::default());
    let whole = b"\x07\x01\x01\x01\x01\x01\x05\x00";
    for (second, bytes) in (1..).zip([&whole[..3], whole, &whole[..5], &whole[5..]]) {
        protocol.poll_transmit(at_ms(1000 * second), &mut log);
        protocol.handle_bytes(bytes, at_ms(1000 * second), &mut log);
    }
    assert_eq!(log.messages, ["p=16843009"; 2]);
}

#[test]
fn without_a_checksum_a_line_or_a_frame_of_an_unusual_size_is_dropped() {
    let lines = "protocol = 'line'\nline = { checksum = 'none' }\nmessage = [{ id = 1, name = 'm', points = [
        { name = 'a', field = 0 }, { name = 'b', field = 1, type = 'i8' }] }]";
    let log = hear(lines, b"\n1,-45,0\n1,-451,-45,0\n7\n2,-45,0\n3,300,0\n");
    assert_eq!(log.messages, ["a=1 b=-45", "a=2 b=-45", "a=3 b=unavailable"]);
    assert_eq!(log.faults, [Fault::Misfit { id: 1 }; 2]);
    let whole = &b"\x01\0\0\0\x07\xC0"[..];
    let log = hear(
        &with_word("escape = 'slip', checksum = 'none'"),
        &[whole, &whole[..3], whole, whole].concat(),
    );
    assert_eq!(log.messages, ["p=7"; 2]);
}

#[test]
fn a_checksum_in_bytes_may_hold_the_terminator_or_step_round_it() {
    let profile = "protocol = 'line'\nmessage = [{ id = 1, name = 'm', points = [{ name = 'p', field = 0 }] }]
        [line]\nsync = '('\nterminator = [13]\nchecksum = 'CRC-16/XMODEM'\nchecksum_digits = 'bytes'";
    let crc = crc::Crc::<u16>::new(&crc::CRC_16_XMODEM);
    for step in [0, 1] {
        let line = |number: u32| {
            let text = number.to_string();
            let sent = crc.checksum(text.as_bytes()).to_be_bytes();
            let sent = sent.map(|it| if b"\r\n(".contains(&it) { it + step } else { it });
            [b"(", text.as_bytes(), &sent, b"\r"].concat()
        };
        let stream: Vec<u8> = (0..600).flat_map(line).collect();
        assert_eq!(hear(profile, &stream).messages.len(), 600);
    }
}

#[test]
fn a_mistake_in_a_private_protocol_is_named() {
    let line = |table: &str, point: &str| {
        format!(
            "protocol = 'line'\nline = {{ checksum = 'none', {table} }}\n\
             message = [{{ id = 'A', name = 'm', points = [{{ name = 'p{{}}', {point} }}] }}]"
        )
    };
    for (profile, words) in [
        (with_word("checksum = 'CRC-16/NONE'"), "CRC catalogue"),
        (with_word("length = 3"), "at most 3"),
        (with_word("length = 'none'"), "give terminator or escape"),
        (with_word("lengths = { 2 = 8 }"), "lack this message's id"),
        (with_word("escape = 'hex'"), "need a terminator"),
        (with_word("request_sync = [1]"), "as long as sync"),
        (line("terminator = '\\r\\n'", "field = 1, count = 2"), "double quotes"),
        (line("id = { byte = 0 }", "field = 1, count = 2"), "{ field = 0 }"),
        (line("sync = '$'", "byte = 1, type = 'u8', count = 2"), "missing key `field`"),
        (line("sync = '$'", "field = 255, count = 2"), "an array counts items"),
    ] {
        let error = Profile::parse(&Source::new("", "", profile)).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

/// A record of measurements from a JK-PB, without its confirmation.
fn jk_record(cells: u8, milliamps: i32) -> Vec<u8> {
    let mut record =
        [&[0x55, 0xAA, 0xEB, 0x90, 2, 0][..], &[0xE4, 0x0C].repeat(cells.into())].concat();
    record.resize(299, 0);
    record[70..74].copy_from_slice(&((1_u32 << cells) - 1).to_le_bytes());
    record[158..162].copy_from_slice(&milliamps.to_le_bytes());
    record.push(record.iter().fold(0, |sum, &byte| sum.wrapping_add(byte)));
    record
}

#[test]
fn a_jk_record_belongs_to_the_battery_that_confirms_it() {
    let request = b"\x01\x10\x16\x20\x00\x01\x02\x00\x00\xD6\xF1";
    let [master, ours] = [b"\x00\x10\x16\x20\x00\x01\x05\x9A", b"\x01\x10\x16\x20\x00\x01\x04\x4B"];
    let (own, other) = (jk_record(8, -12_345), jk_record(16, 1));
    let stream =
        [&request[..], &other, master, request, &other, request, &own, &[0], ours].concat();
    let bus = Bus { listen_only: true, ..serial_bus() };
    let log = feed(&mut FrameProtocol::new(&bus, &built_in(&["jk-pb"])).unwrap(), &stream, &[1]);
    assert_eq!(log.faults, [Fault::OtherUnit { unit: 0 }, Fault::Checksum]);
    assert_eq!(log.messages.len(), 2);
    for words in [" current=-12.345 ", " cells=8 ", " cell8_voltage=3.3 min_cell_voltage=3.3 "] {
        assert!(log.messages[0].contains(words), "{log:?}");
    }
    let mut asking = FrameProtocol::new(&serial_bus(), &built_in(&["jk-pb"])).unwrap();
    assert_eq!(asking.poll_transmit(at_ms(500), &mut Log::default()).unwrap(), request);
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn every_good_frame_of_each_format_is_found_among_noise(
        parts in vec((vec(any::<u8>(), 0..12), any::<u32>()), 1..8),
        sizes in vec(1..40_usize, 1..6),
    ) {
        let line = "protocol = 'line'\nline = { sync = '$', checksum = 'CRC-16', separator = '' }
            message = [{ id = 1, name = 'm', points = [{ name = 'p', byte = 0, type = 'hex', length = 8 }] }]";
        let frames = [
            "escape = 'hdlc'",
            "escape = 'slip'",
            "escape = 'cobs', sync = [0]",
            "escape = 'hex', sync = ':', terminator = [10]",
            "sync = [2], terminator = [3]",
            "sync = [2], length = 4",
            "sync = [], length = { byte = 1 }",
        ];
        for profile in frames.map(with_word).into_iter().chain([line.to_owned()]) {
            let mut protocol = protocol(&profile);
            let mut stream = Vec::new();
            for (noise, value) in &parts {
                let payload = if profile == line { format!("{value:08X}").into_bytes() } else { value.to_be_bytes().into() };
                stream.extend(noise);
                stream.extend(protocol.parser.format().build(Head { id: Some(1), ..Head::default() }, &payload));
            }
            let mut log = feed(&mut protocol, &stream, &sizes);
            protocol.handle_timeouts(at_ms(100), &mut log);
            let expected: Vec<String> = parts.iter().map(|(_, value)| format!("p={value}")).collect();
            prop_assert_eq!(&log.messages, &expected, "{}", profile);
            prop_assert_eq!(log, hear(&profile, &stream));
        }
    }
}
