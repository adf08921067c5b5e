//! Ids with addresses in them, and messages that are asked for.

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::config::{Bus, Device};
use crate::field::requests::{BusRequest, BusResponse, Expected, Task};
use crate::field::testing::{Log, device_from_toml, serial_bus};
use crate::field::{BusProtocol, Fault};
use crate::profile::{WriteMethod, dbc};
use crate::source::Source;
use crate::testing::at_ms;

const RACK: &str = include_str!("../../../../examples/profiles/j1939-rack.toml");

fn node(device: &Device, addresses: &[Option<u8>]) -> Node {
    let at =
        |&address: &Option<u8>| Device { name: format!("{address:?}"), address, ..device.clone() };
    Node::new(&serial_bus(), &addresses.iter().map(at).enumerate().collect::<Vec<_>>())
}

fn hear(node: &mut Node, ms: u64, id: u32, data: &[u8]) -> Log {
    let mut log = Log::default();
    node.handle_frame(&CanFrame::new(id, data).unwrap(), at_ms(ms), &mut log);
    log
}

#[test]
fn a_rack_is_told_by_its_source_whatever_the_priority() {
    let mut node = node(&device_from_toml(RACK).1, &[None]);
    let data = [0x10, 0x04, 0x00, 0x7D];
    assert_eq!(hear(&mut node, 0, 0x18FF_5081, &data).faults, [Fault::OtherUnit { unit: 0x81 }]);
    assert_eq!(hear(&mut node, 0, 0x0CFF_5080, &data).messages, ["voltage=52 current=0"]);
    assert_eq!(
        hear(&mut node, 0, 0x18FF_5081, &data).faults,
        [Fault::UnknownId { id: 0x18FF_5081 }]
    );
}

#[test]
fn each_rack_is_asked_at_its_address_unless_another_node_asks() {
    let (mut node, mut log) =
        (node(&device_from_toml(RACK).1, &[Some(1), Some(2)]), Log::default());
    assert_eq!(node.poll_frame(at_ms(10), &mut log), CanFrame::new(0x18EA_01F9, &[0x51, 0xFF, 0]));
    assert_eq!(hear(&mut node, 11, 0x18EA_01F9, &[0x51, 0xFF, 0]), Log::default());
    assert_eq!(hear(&mut node, 12, 0x18FF_5101, &[1; 8]).messages.len(), 1);
    assert_eq!(node.poll_frame(at_ms(20), &mut log).unwrap().id, 0x18EA_02F9);
    assert_eq!(node.poll_frame(at_ms(600), &mut log), None);
    assert_eq!(log.faults, [Fault::NoAnswer { id: 0x18FF_5180 }]);
    for ms in (1000..30_000).step_by(1000) {
        hear(&mut node, ms, 0x18FF_5101, &[1; 8]);
        hear(&mut node, ms, 0x18FF_5102, &[1; 8]);
        assert_eq!(node.poll_frame(at_ms(ms + 500), &mut log), None);
    }
}

#[test]
fn a_command_goes_to_one_rack_and_only_that_one_acknowledges_it() {
    let device = device_from_toml(RACK).1;
    let (mut node, setting) = (node(&device, &[Some(1), Some(2)]), &device.profile.settings[0]);
    let WriteMethod::Frame { id, ack, .. } = setting.method else { panic!() };
    let expected =
        Expected { ack, field: setting.field.clone(), bits: 9, timeout: Duration::from_secs(1) };
    let task = Task::Frame {
        device: "Some(2)".into(),
        id,
        payload: vec![9, 0],
        expected: Some(expected.into()),
    };
    node.requests()
        .push(BusRequest { ticket: 1, send_by: at_ms(900), task, is_urgent: false }, at_ms(0));
    assert_eq!(node.poll_frame(at_ms(1), &mut Log::default()), CanFrame::new(0x18EF_02F9, &[9, 0]));
    assert_eq!(hear(&mut node, 2, 0x18EF_F901, &[9, 0]), Log::default());
    assert_eq!(hear(&mut node, 2, 0x18EF_F902, &[9, 0]).answers, [BusResponse::Done]);
}

#[test]
fn a_remote_frame_asks_a_node_by_its_number_and_a_listener_asks_nobody() {
    let (_, device) = device_from_toml(
        "protocol = 'can'\ncan = { address = { bit = 0, bits = 7 } }\n[[message]]\nid = 0x180\nname = 'm'
        request = { remote = true }\npoints = [{ name = 'p', byte = 0, type = 'u16' }]",
    );
    let devices = [(0, Device { address: Some(5), ..device })];
    for (listen_only, expected) in [(false, Some(b"r1852\r".to_vec())), (true, None)] {
        let mut protocol = SlcanProtocol::new(&Bus { listen_only, ..serial_bus() }, &devices);
        let mut log = Log::default();
        protocol.poll_transmit(at_ms(0), &mut log);
        assert_eq!(protocol.poll_transmit(at_ms(1), &mut log), expected);
        protocol.handle_bytes(b"T0000018520100\rt18520700\r", at_ms(2), &mut log);
        assert_eq!(log.messages, ["p=7"]);
    }
}

#[test]
fn a_dbc_file_is_matched_whole_until_its_device_has_an_address() {
    let message = |id: u32, name: &str| {
        format!("BO_ {} {name}: 8 N\n SG_ {name} : 0|8@1+ (1,0) [0|0] \"\" N\n", id | 1 << 31)
    };
    let text =
        [(0x18FF_50FE, "any"), (0x18EF_FEFE, "direct"), (0x18FF_6001, "one"), (0x18FF_6002, "two")];
    let text = text.map(|(id, name)| message(id, name)).concat();
    let device = Device::new("d", Arc::new(dbc::parse(&Source::new("", "", text)).unwrap()));
    for (address, id, expected) in [
        (None, 0x18FF_50FE, Some("any=1")),
        (None, 0x18FF_5002, None),
        (Some(2), 0x0CFF_5002, Some("any=1")),
        (Some(2), 0x18FF_5003, None),
        (Some(2), 0x18EF_2702, Some("direct=1")),
        (Some(2), 0x18FF_6002, Some("two=1")),
        (Some(3), 0x18FF_6003, None),
    ] {
        let log = hear(&mut node(&device, &[address]), 0, id, &[1; 8]);
        assert_eq!(log.messages.first().map(String::as_str), expected, "{address:?} {id:X}");
    }
}
