//! The port `exec://`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::devices::read;
use crate::support::{Site, assert_says, connected, in_project, run, wait_until};

const PROFILE: &str =
    "protocol = 'json'\nmessage = [{ id = 1, name = 'm', points = [{ name = 'p', path = 'p' }] }]";
const DEVICE: &str = "[[bus]]\nname = 'b'\nport = 'exec://reader'\n[[device]]\nname = 'd'\nbus = 'b'\nprofile = 'p.toml'";

/// Saves a shell script and its profile, and returns the profile's path and the port.
fn save_reader(site: &Site, script: &str) -> (String, String) {
    let path = site.save("reader", format!("#!/bin/sh\n{script}"));
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
    (site.save("p.toml", PROFILE), format!("exec://{path}"))
}

#[test]
fn lines_reach_upstream_with_their_own_times_and_the_program_is_started_again() {
    let (broker, mut sub, site) = connected("");
    site.configure(&broker.url(), DEVICE);
    save_reader(
        &site,
        r#"[ -e ran ] && { echo '{"p":3}'; sleep 600 & echo $! > child; wait; }
        touch ran
        echo '{"time":"2020-03-01T13:00:00.25+01:00","p":1.5}'
        echo 'no sensor' >&2
        printf '{"ts":1583064000,"p":2}'
        exit 3"#,
    );
    let mut gateway = site.start();
    gateway.logged("exit status: 3, after it said: no sensor");
    let readings = sub.take(3);
    let shown: Vec<String> =
        readings.iter().map(|it| format!("{} {}", it["value"], it["time"])).collect();
    assert_eq!(shown[..2], ["1.5 \"2020-03-01T12:00:00.250Z\"", "2 \"2020-03-01T12:00:00.000Z\""]);
    assert!(shown[2].starts_with("3 ") && !shown[2].contains("2020-"), "{shown:?}");
    let child = || std::fs::read_to_string(site.path("child")).unwrap_or_default();
    wait_until(|| child().ends_with('\n'));
    gateway.stop();
    wait_until(|| !Path::new("/proc").join(child().trim()).exists());
    let kept = site.ask("history", &["--since", "2020-03-01", "--until", "2020-03-02", "--json"]);
    assert_eq!(kept.objects().len(), 2, "{}", kept.stderr);
}

/// `tests/fixtures/README.md` says what is in it.
#[test]
fn a_stored_reading_with_its_own_time_is_found_by_that_time() {
    let site = Site::new("", "");
    site.configure_alone("");
    site.restore_fixture("own-times-1");
    let marker = in_project("tests/fixtures/own-times-1/own-times-v1");
    std::fs::copy(marker, site.path("data/own-times-v1")).unwrap();
    let kept = site.ask("history", &["--since", "2020-03-01", "--until", "2020-03-02", "--json"]);
    assert_eq!(kept.objects()[0]["value"], 1.5);
}

#[test]
fn a_program_that_hangs_is_ended_and_started_again() {
    let site = Site::new("", "");
    site.configure_alone(&format!("{DEVICE}\ntimeout = '500ms'"));
    save_reader(&site, "echo >> starts; exec sleep 600");
    let mut gateway = site.start();
    gateway.logged("printed no line within its timeout");
    wait_until(|| site.path("starts").metadata().is_ok_and(|it| it.len() >= 2));
    gateway.stop();
}

#[test]
fn the_tools_read_a_program_and_say_why_one_fails() {
    let site = Site::new("", "");
    let (profile, port) = save_reader(&site, r#"echo '{"time":1583064000,"p":7}'"#);
    let reading = &read(&profile, &port, &["--wait", "2m"])[0];
    assert!(reading["value"] == 7 && reading["time"] == "2020-03-01T12:00:00.000Z", "{reading}");
    let doctor =
        |port: &str| run(&["doctor", "--profile", &profile, "--port", port]).stdout.concat();
    assert_says(&doctor(&format!("{port} --fast")), &["program-fails", "write a script"], &[]);
    assert_says(&doctor(&format!("exec://{profile}")), &["no executable file"], &[]);
    run(&["read", "--profile", "sunspec", "--port", &port]).assert_failed(2, "needs a serial port");
    run(&["read", "--profile", &profile, "--port", "/dev/null"]).assert_failed(2, "exec://");
}
