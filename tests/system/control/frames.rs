//! Commands and subscriptions for devices that speak the board's frames or CAN.

use rustix::process::Signal;

use crate::support::devices::sim;
use crate::support::{Mosquitto, Process, Pty, Site, frame, wait_until};

/// The id, the sequence and the payload of the next frame that the gateway sends.
fn next_frame(line: &Pty) -> (u8, u8, Vec<u8>) {
    let mut bytes: Vec<u8> = (0..5).map(|_| line.read_byte()).collect();
    bytes.extend((0..usize::from(bytes[4]) + 2).map(|_| line.read_byte()).collect::<Vec<_>>());
    let (id, sequence, payload) = (bytes[2], bytes[3], bytes[5..bytes.len() - 2].to_vec());
    assert_eq!(bytes, frame(id, sequence, &payload));
    (id, sequence, payload)
}

fn device(port: &str, profile: &str, keys: &str) -> String {
    format!(
        "[[bus]]\nname = 'b'\nport = '{port}'\n[[device]]\nname = 'd'\nbus = 'b'\nprofile = '{profile}'\n{keys}"
    )
}

fn set(site: &Site, args: &[&str]) -> Process {
    Process::spawn(site.command("set").args(["d", "power_limit"]).args(args))
}

#[test]
fn a_frame_is_sent_again_until_its_own_acknowledgement_comes() {
    let site = Site::new("", "");
    site.configure_alone(&device(
        "line",
        "ems",
        "writable = [{ point = 'power_limit', safe = 800 }]",
    ));
    let _gateway = site.start();
    let setting = set(&site, &["5000", "--hold=1ms", "--ttl=2m"]);
    let first @ (id, sequence, _) = &next_frame(&site.line);
    assert_eq!((*id, &first.2[..]), (0x08, &5000_i32.to_le_bytes()[..]));
    let ack = |sequence: u8, value: &[u8]| frame(0x09, sequence, &[&[sequence], value].concat());
    // Its echo, and the answer to another command, confirm nothing.
    site.line.write(
        &[frame(0x08, *sequence, &first.2), ack(sequence.wrapping_sub(1), &first.2)].concat(),
    );
    let mut last = next_frame(&site.line);
    assert_eq!(last, *first);
    while last.2 == first.2 {
        site.line.write(&ack(last.1, &last.2));
        last = next_frame(&site.line);
    }
    assert_eq!(last, (0x08, sequence.wrapping_add(1), 800_i32.to_le_bytes().into()));
    assert_eq!(setting.finish().stdout[0], "applied: d/power_limit is 5000");
}

#[test]
fn a_device_that_applies_another_value_fails_the_command_and_gets_the_safe_one() {
    let site = Site::new("", "");
    site.configure_alone(&device("line", "pcs", "timeout = '1m'\nwritable = ['power_limit']"));
    let _gateway = site.start();
    let setting = set(&site, &["5000", "--ttl=2m"]);
    for _ in 0..3 {
        let (_, sequence, _) = next_frame(&site.line);
        site.line.write(&frame(0x19, sequence, &[sequence, 0xA0, 0x0F, 0, 0]));
    }
    setting.finish().assert_failed(1, "failed: the device holds 4000 W instead");
    assert_eq!(next_frame(&site.line).2, 30_000_i32.to_le_bytes());
}

#[test]
fn a_missing_port_lets_a_command_expire_and_the_simulator_takes_one() {
    let site = Site::new("", "");
    site.configure_alone(&device("later", "ems", "writable = ['power_limit']"));
    let _gateway = Process::spawn(&mut site.command("run"));
    wait_until(|| site.ask("status", &["--check"]).code == Some(0));
    set(&site, &["5000", "--ttl=200ms"]).finish().assert_failed(1, "expired: ");
    let _sim = sim(&["--profile", "ems", "--link", crate::support::text(&site.path("later"))]);
    assert_eq!(set(&site, &["5000", "--ttl=2m"]).finish().code, Some(0));
}

#[test]
fn a_can_command_is_confirmed_by_the_frame_that_reports_the_value() {
    let site = Site::new("", "");
    site.save(
        "can.toml",
        "protocol = 'can'\n[[message]]\nid = 0x351\nname = 'limits'\npoints = [{ name = 'limit', byte = 2, type = 'u16' }]\n\
         [[command]]\nid = 0x18FF0001\ndata = [0xA5, 0, 0, 0xFF]\nack = { id = 0x351, byte = 2, timeout = '1m' }\n\
         point = { name = 'power_limit', byte = 1, type = 'u16', scale = 10, write = { min = 0, max = 9000, safe = 0 } }",
    );
    site.configure_alone(&device("slcan://line", "can.toml", "writable = ['power_limit']"));
    let _gateway = site.start();
    let setting = set(&site, &["5000", "--hold=1ms", "--ttl=2m"]);
    assert_eq!([0; 4].map(|_| site.line.read_line()), ["C", "S6", "O", "T18FF00014A5F401FF"]);
    site.line.write(b"t351400000000\rt35140000F401\r");
    assert_eq!(setting.finish().code, Some(0));
    assert_eq!(site.line.read_line(), "T18FF00014A50000FF");
}

#[test]
fn a_device_gets_each_payload_of_its_topic_that_fits_until_it_no_longer_subscribes() {
    let mut broker = Mosquitto::with("log_type unsubscribe");
    broker.publish_with(&["-r"], "tariffs/now", b"\x00\x1Fretained");
    let site = Site::new(
        &broker.url(),
        &device("line", "ems", "subscribe = [{ topic = 'tariffs/now', id = 0x30 }]"),
    );
    let gateway = site.start();
    let (id, _, payload) = next_frame(&site.line);
    assert_eq!((id, &payload[..]), (0x30, &b"\x00\x1Fretained"[..]));
    broker.publish("tariffs/now", &[1; 256]);
    broker.publish("tariffs/now", &[2; 255]);
    assert_eq!(next_frame(&site.line).2, [2; 255]);
    let counts = &site.status()["commands"]["subscriptions"][0];
    assert!(counts["sent"] == 2 && counts["refused"] == 1, "{counts}");

    site.configure(
        &broker.url(),
        &device("line", "ems", "subscribe = [{ topic = 't', id = 0x08 }]"),
    );
    site.ask("check", &[]).assert_failed(2, "0x08 is the id of a command or a message of \"d\"");
    site.configure(&broker.url(), &device("line", "ems", ""));
    gateway.signal(Signal::HUP);
    broker.process.logged("home tariffs/now");
}
