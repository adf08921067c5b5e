//! The ports `solarman://` and `udp://`, against independent clients and real sticks' replies.

use std::net::UdpSocket;

use serde_json::Value;

use crate::support::devices::{Folder, PATIENT, plain_reply, read, read_json, replay, sim, values};
use crate::support::{
    Process, Site, ampgate, corpus, in_project, python, reserve, run, wait_until,
};

fn read_independently(port: &str) -> Value {
    let script = in_project("tests/system/support/stick_clients.py");
    Process::spawn(python().arg(script).arg(port)).finish().objects().remove(0)
}

#[test]
fn pysolarmanv5_reads_and_writes_the_simulated_stick() {
    let (_sim, port) = sim(&["--profile", "deye-3ph-lv", "--port", "solarman://127.0.0.1:0"]);
    let theirs = read_independently(&port);
    assert!(
        theirs["limit"] == 4321 && (24..30).contains(&theirs["soc"].as_u64().unwrap()),
        "{theirs}"
    );
    let (without_serial, _) = port.split_once('?').unwrap();
    assert_eq!(values(&read("deye-3ph-lv", without_serial, &[]))["power_limit"], 4321);
    let wrong = format!("{without_serial}?serial=12345");
    let doctor = run(&["doctor", "--profile", "deye-3ph-lv", "--port", &wrong, "--timeout", "1s"]);
    assert!(
        doctor.stdout.concat().contains(
            "other-stick  A stick answers, but the stick has the serial number 2900000001"
        ),
        "{:?}",
        doctor.stdout
    );
}

#[test]
fn the_goodwe_library_reads_the_simulated_inverter_as_we_do() {
    // The library speaks UDP only to port 8899, so this takes a loopback address of its own.
    let (_sim, port) =
        sim(&["--profile", "goodwe-et", "--port", &format!("udp://{}", reserve(1)[0].ip())]);
    let (theirs, readings) = (read_independently(&port), read("goodwe-et", &port, &[]));
    for (their_name, ours, tolerance) in [
        ("battery_soc", "soc", 2.0),
        ("vbattery1", "battery_voltage", 10.0),
        ("fgrid", "grid_frequency", 0.5),
        ("ppv", "pv_power", 400.0),
        ("e_bat_charge_total", "charged", 1.0),
        ("meter_e_total_imp", "imported", 1.0),
    ] {
        let (theirs, value) =
            (theirs[their_name].as_f64().unwrap(), values(&readings)[ours].as_f64().unwrap());
        assert!(
            value > 0.0 && (theirs - value).abs() <= tolerance,
            "{ours}: {value}, not {theirs}"
        );
    }
}

#[test]
fn a_gateway_writes_through_each_port_and_its_capture_can_be_replayed() {
    for scheme in ["solarman", "udp"] {
        let site = Site::new("", "");
        let profile = site.save(
            "inverter.toml",
            "protocol = 'modbus'\n[[message]]\nid = 1\nname = 'm'\n\
             points = [{ name = 'limit', registers = [9], type = 'u16', write = { min = 0, max = 99, safe = 20 } }]",
        );
        let (_sim, port) =
            sim(&["--profile", &profile, "--port", &format!("{scheme}://127.0.0.1:0")]);
        let port = port.split('?').next().unwrap();
        site.configure_alone(&format!(
            "[[bus]]\nname = 'b'\nport = '{port}'\n[[device]]\nname = 'inverter'\nbus = 'b'\n\
             profile = 'inverter.toml'\ntimeout = '20s'\nwritable = ['limit']"
        ));
        let gateway = site.start();
        let set = site.ask("set", &["inverter", "limit", "40", "--ttl=2m"]);
        assert_eq!(set.stdout[0], "applied: inverter/limit is 40", "{}", set.stderr);
        gateway.stop();

        let capture = site.path("capture");
        let recorder = Process::spawn(
            ampgate(&["record", "--profile", &profile, "--port", port]).args(PATIENT).arg(&capture),
        );
        // The first reply has 9 bytes over UDP, and ends after 135 from a stick.
        wait_until(|| {
            capture.metadata().is_ok_and(|it| it.len() >= if scheme == "udp" { 17 } else { 135 })
        });
        recorder.stop();
        assert_eq!(replay(&profile, capture.to_str().unwrap())[0]["value"], 20);
    }
}

#[test]
fn a_datagram_that_comes_again_does_not_pass_for_the_next_reply() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = format!("udp://{}", socket.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut request, mut last) = ([0; 8], None::<(Vec<u8>, _)>);
        while let Ok((_, client)) = socket.recv_from(&mut request) {
            let reply = [&[0xAA, 0x55], &plain_reply(&request)[..]].concat();
            if let Some((earlier, its_client)) = last.replace((reply.clone(), client)) {
                socket.send_to(&earlier, its_client).unwrap();
            }
            for part in [&[], &reply[..4], &reply[4..]] {
                socket.send_to(part, client).unwrap();
            }
        }
    });
    let point = |at| format!("{{ name = 'p{at}', registers = [{at}], type = 'u16' }}");
    let points = [100, 200, 300].map(point).join(",");
    let folder = Folder::new();
    let profile = folder.save(
        "p.toml",
        format!("protocol = 'modbus'\nmessage = [{{ id = 1, name = 'm', points = [{points}] }}]"),
    );
    let readings = read(&profile, &port, &[]);
    assert_eq!(
        readings.iter().map(|it| it["value"].as_u64().unwrap()).collect::<Vec<_>>(),
        [100, 200, 300]
    );
}

#[test]
fn a_real_stick_s_replies_give_their_registers() {
    let answers = read_json(&corpus("modbus/gpl/solarman-v5.json"));
    for exchange in answers["exchanges"].as_array().unwrap() {
        let hex = exchange["reply"].as_str().unwrap();
        let reply: Vec<u8> = (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect();
        let (first, words) = (
            exchange["first_register"].as_u64().unwrap() as u8,
            exchange["words"].as_array().unwrap(),
        );
        let modbus = crate::support::devices::sealed(&[1, 3, 0, first, 0, words.len() as u8]);
        let mut request =
            [&[0xA5, 23, 0, 0x10, 0x45], &reply[5..11], &[2], &[0; 14], &modbus[..]].concat();
        request.extend([request[1..].iter().fold(0_u8, |sum, &it| sum.wrapping_add(it)), 0x15]);
        let point = |at| format!("{{ name = 'p{at}', registers = [{at}], type = 'u16' }}");
        let points: Vec<String> = (first..).take(words.len()).map(point).collect();
        let folder = Folder::new();
        let profile = format!(
            "protocol = 'modbus'\nmessage = [{{ id = 1, name = 'm', points = [{}] }}]",
            points.join(",")
        );
        let readings = replay(
            &folder.save("p.toml", profile),
            &folder.save("capture", [request, reply].concat()),
        );
        assert!(readings.iter().map(|it| &it["value"]).eq(words), "{readings:?}");
    }
}
