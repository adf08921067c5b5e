//! `ampgate doctor` on lines that are wrong in each way.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::termios::{ControlModes, InputModes, Termios};
use serde_json::Value;

use crate::support::devices::{
    Folder, ONE_REGISTER, PATIENT, Pymodbus, Scripted, plain_reply, sealed, sim,
};
use crate::support::{BOARD, Finished, Process, Pty, Site, json, run};

#[track_caller]
fn assert_finds(doctor: &Finished, name: &str, words: &str) {
    let verdict = json(doctor.stdout.first().unwrap_or_else(|| panic!("{}", doctor.stderr)));
    assert_eq!(
        (&verdict["finding"], doctor.code),
        (&Value::from(name), Some(i32::from(name != "ok"))),
        "{verdict}"
    );
    assert!(
        format!("{} {}", verdict["what"].as_str().unwrap(), verdict["next"].as_str().unwrap())
            .contains(words),
        "{verdict}"
    );
}

fn doctor(port: &str, more: &[&str]) -> Finished {
    run(&[&["doctor", "--json", "--port", port], more].concat())
}

fn examine(
    more: &[&str],
    answer: impl FnMut(&[u8], Termios) -> Vec<u8> + Send + 'static,
) -> Finished {
    let folder = Folder::new();
    let (port, profile) = (folder.path("line"), folder.save("p.toml", ONE_REGISTER));
    let line = Scripted::at(&port, answer);
    let finished = doctor(&port, &[&["--profile", &profile], more].concat());
    let requests = line.requests();
    assert!(
        !requests.is_empty() && requests.iter().all(|request| request[1] == 3),
        "it only reads"
    );
    finished
}

#[test]
fn a_working_device_is_ok_with_or_without_a_profile() {
    assert_finds(&examine(&PATIENT, |request, _| plain_reply(request)), "ok", "understood");
    let folder = Folder::new();
    let device = Pymodbus::start("tcp", &[&folder.save("unit.regs", "0: 0001 0002")]);
    assert_finds(&doctor(&device.port, &PATIENT), "ok", "--profile");
}

#[test]
fn a_port_that_does_not_open_is_told_apart() {
    let folder = Folder::new();
    let port = folder.path("line");
    assert_finds(&doctor(&port, &[]), "no-port", "/dev/serial/by-id");
    assert_finds(&doctor("can://nocan0", &[]), "no-port", "ip link");

    let _line = Pty::at(Path::new(&port));
    std::fs::set_permissions(&port, std::fs::Permissions::from_mode(0o000)).unwrap();
    let mut command = Command::new("env");
    if rustix::process::geteuid().is_root() {
        command.args(["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]);
    }
    command.args([env!("CARGO_BIN_EXE_ampgate"), "doctor", "--json", "--port", &port]);
    assert_finds(&Process::spawn(&mut command).finish(), "no-permission", "dialout");
}

#[test]
fn a_port_that_the_gateway_holds_is_in_use() {
    let site = Site::new("mqtt://127.0.0.1", "");
    site.save("ampgate.toml", format!("gateway = {{ id = 'g', data_dir = 'data' }}\n{BOARD}"));
    let _gateway = site.start();
    assert_finds(
        &Process::spawn(site.command("doctor").arg("--json")).finish(),
        "in-use",
        "ampgate (pid",
    );
}

#[test]
fn silence_echo_and_garbage_are_told_apart() {
    let quick = ["--no-scan"];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_finds(&examine(&quick, |_, _| Vec::new()), "no-bytes", "Swap A and B")
        });
        scope.spawn(|| {
            assert_finds(
                &examine(&quick, |request, _| request.to_vec()),
                "echo-only",
                "adapter works",
            )
        });
        scope.spawn(|| {
            assert_finds(
                &examine(&quick, |_, _| vec![0xF8, 0, 0x80, 0xFE]),
                "garbage",
                "no modbus frame",
            )
        });
    });
}

#[test]
fn the_baud_rate_and_the_parity_are_found_with_progress_shown() {
    let doctor = examine(&["--timeout", "2s"], |request, line| {
        // A pty drops the parity bit's own flag, but keeps the one for checking it.
        let is_even = line.input_modes.contains(InputModes::INPCK)
            && !line.control_modes.contains(ControlModes::PARODD);
        if line.output_speed() == 19_200 && is_even {
            plain_reply(request)
        } else {
            vec![0xF8, 0, 0x80, 0xFE]
        }
    });
    assert_finds(&doctor, "other-settings", "baud = 19200 and parity = \"even\"");
    assert!(
        doctor.stderr.contains("trying baud = 2400 and parity = \"none\" (3 of 23)"),
        "{}",
        doctor.stderr
    );
}

#[test]
fn another_unit_id_is_found() {
    let doctor =
        examine(&[], |request, _| if request[0] == 17 { plain_reply(request) } else { Vec::new() });
    assert_finds(&doctor, "other-unit", "Set address = 17");
}

#[test]
fn a_gateway_that_cannot_reach_the_unit_is_not_garbage() {
    let folder = Folder::new();
    let device = Pymodbus::start("tcp", &[&folder.save("unit.regs", "7: 0001")]);
    let profile = folder.save("p.toml", ONE_REGISTER);
    let options = [&["--profile", &profile, "--address", "9"], &PATIENT[..]].concat();
    assert_finds(&doctor(&device.port, &options), "other-unit", "Set address = ");
    let options = [&options[..], &["--no-scan"]].concat();
    assert_finds(&doctor(&device.port, &options), "exception", "cannot reach unit 9");
}

#[test]
fn an_exception_is_named() {
    assert_finds(
        &examine(&PATIENT, |_, _| sealed(&[1, 0x83, 2])),
        "exception",
        "holding register 7 with exception 2 (illegal address)",
    );
}

#[test]
fn a_device_that_lacks_a_register_is_not_ok_however_it_says_so() {
    let profile =
        ONE_REGISTER.replace("}]", "}, { name = 'lacked', registers = [8], type = 'u16' }]");
    for (failure, words) in [
        (sealed(&[1, 0x83, 2]), "refused holding register 8 "),
        (Vec::new(), "no usable reply for holding register 8."),
    ] {
        let folder = Folder::new();
        let (port, profile) = (folder.path("line"), folder.save("p.toml", &profile));
        let _line = Scripted::at(&port, move |request, _| {
            if request[3] + request[5] > 8 { failure.clone() } else { plain_reply(request) }
        });
        let doctor = doctor(&port, &["--profile", &profile, "--timeout", "1s"]);
        assert_finds(&doctor, "missing-points", "missing: lacked.");
        assert_finds(&doctor, "missing-points", words);
    }
}

#[test]
fn points_that_wait_for_a_variant_are_named() {
    let folder = Folder::new();
    let variants = "\n[[variant]]\nname = 'small'\n[[variant]]\nname = 'large'";
    let profile = ONE_REGISTER.replace("'u16'", "'u16', factor = { large = 10 }") + variants;
    let (port, profile) = (folder.path("line"), folder.save("p.toml", profile));
    let _line = Scripted::at(&port, |request, _| plain_reply(request));
    let options = [&["--profile", &profile], &PATIENT[..]].concat();
    assert_finds(&doctor(&port, &options), "unknown-variant", "one of small, large");
    let options = [&options[..], &["--variant", "large"]].concat();
    assert_finds(&doctor(&port, &options), "ok", "understood");
}

#[test]
fn replies_that_fit_no_request_are_not_blamed_on_the_wiring() {
    let doctor = examine(&[], |_, _| sealed(&[1, 3, 6, 0, 0, 0, 0, 0, 0]));
    assert_finds(&doctor, "bad-replies", "wiring and the settings are right");
}

#[test]
fn a_daly_s_board_number_is_found() {
    let (_sim, port) = sim(&["--profile", "daly", "--address", "3"]);
    assert_finds(&doctor(&port, &["--profile", "daly"]), "other-unit", "Set address = 3");
}

#[test]
fn late_replies_are_named() {
    // Each reply goes only when the next request shows that its own has timed out.
    let mut owed = Vec::new();
    let doctor = examine(&[], move |request, _| std::mem::replace(&mut owed, plain_reply(request)));
    assert_finds(&doctor, "late-replies", "Set timeout = \"2s\"");
}

#[test]
fn a_second_master_is_heard_and_not_talked_over() {
    let (_sim, port) = sim(&["--profile", "eastron-sdm120", "--with-master", "--period", "50ms"]);
    assert_finds(
        &doctor(&port, &["--profile", "eastron-sdm120"]),
        "second-master",
        "listen_only = true",
    );
    assert_finds(
        &doctor(&port, &["--profile", "eastron-sdm120", "--listen-only"]),
        "ok",
        "understood",
    );
}

#[test]
fn a_master_that_speaks_up_during_the_scan_ends_it() {
    let doctor =
        examine(
            &[],
            |request, _| {
                if request[0] == 3 { sealed(&[1, 3, 0, 0, 0, 1]) } else { Vec::new() }
            },
        );
    assert_finds(&doctor, "second-master", "listen_only = true");
}

#[test]
fn a_master_that_was_heard_once_keeps_the_bus_for_its_other_devices_too() {
    let folder = Folder::new();
    folder.save("p.toml", ONE_REGISTER);
    let config = folder.save(
        "ampgate.toml",
        "gateway.id = 'g'\nbus = [{ name = 'b', port = 'line' }]\ndevice = [\
         { name = 'one', bus = 'b', profile = 'p.toml', timeout = '20s' },\
         { name = 'two', bus = 'b', profile = 'p.toml', address = 2 }]",
    );
    let line = Scripted::at(&folder.path("line"), |_, _| sealed(&[9, 3, 0, 0, 0, 1]));
    let doctor = run(&["doctor", "--json", "--config", &config]);
    let findings: Vec<Value> = doctor.stdout.iter().map(|it| json(it)["finding"].clone()).collect();
    assert_eq!(findings, ["second-master"; 2]);
    assert_eq!(line.requests().len(), 1);
}

#[test]
fn frames_of_another_device_are_not_garbage() {
    assert_finds(&listen_to(b"t1232ABCD\r"), "other-profile", "ampgate record");
}

#[test]
fn a_battery_is_ok_only_with_the_frames_that_every_make_sends() {
    assert_finds(&listen_to(b"t35541A006400\r"), "missing-points", "voltage, current");
    assert_finds(&listen_to(b"t35541A006400\rt3566BA130000FA00\r"), "ok", "does not send");
}

fn listen_to(frames: &[u8]) -> Finished {
    let folder = Folder::new();
    let (port, is_done) = (folder.path("line"), AtomicBool::new(false));
    let line = Pty::at(Path::new(&port));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                line.write(frames);
                std::thread::park_timeout(Duration::from_millis(100));
            }
        });
        let finished = doctor(&format!("slcan://{port}"), &["--profile", "byd-can"]);
        is_done.store(true, Ordering::Relaxed);
        finished
    })
}

#[test]
fn a_device_of_another_known_protocol_is_named_with_its_profile() {
    std::thread::scope(|scope| {
        for (played, more, given, finding) in [
            ("vedirect", &[][..], &["--profile", "eastron-sdm630"][..], "other-profile"),
            ("dsmr", &[], &["--profile", "vedirect"], "other-profile"),
            ("dsmr", &[], &[], "ok"),
            ("jk-pb", &["--address", "0"], &["--profile", "jk"], "other-profile"),
            ("jk", &[], &["--profile", "daly"], "other-profile"),
        ] {
            scope.spawn(move || {
                let (_sim, port) =
                    sim(&[&["--profile", played, "--period", "200ms"], more].concat());
                assert_finds(&doctor(&port, given), finding, &format!("profile = \"{played}\""));
            });
        }
    });
}
