//! `status`, `logs`, `capture` and `history`.

use super::{MANAGE, Rig};
use crate::support::devices::{replay, sim, values};
use crate::support::{FIRST, assert_says, heartbeats, numbers, wait_until};

#[test]
fn the_status_the_log_and_history_arrive_whole_in_the_smallest_packets() {
    let mut rig = Rig::new("max_packet_size = '1000B'\nmax_rate = 0\n");
    let _gateway = rig.start();
    rig.site.line.write(&heartbeats(FIRST..FIRST + 500));
    rig.site.wait_until_spooled(FIRST + 499);

    assert_says(
        &rig.job(&["status"]).stdout.join("\n"),
        &["gateway home", "jobs: configuration"],
        &[],
    );
    assert_says(&rig.job(&["logs"]).stdout.join("\n"), &["INFO gateway home starts the run"], &[]);
    let selection = ["--since", "1h", "--device", "ems"];
    let fetched = rig.job(&[&["history"], &selection[..]].concat()).objects();
    assert_eq!(fetched, rig.site.ask("history", &[&selection[..], &["--json"]].concat()).objects());
    let beats = fetched.iter().filter(|it| it["message"] == "heartbeat");
    assert_eq!(
        beats.map(|it| it["value"].as_u64().unwrap() as u32).collect::<Vec<_>>(),
        numbers(500)
    );
    rig.job(&["history", "--since", "1h", "--device", "emz"]).assert_failed(1, "no device \"emz\"");
}

#[test]
fn an_output_that_the_budget_cannot_afford_is_not_sent() {
    let mut rig = Rig::new("budget = '1MB'\n");
    let _gateway = rig.start();
    let mut random = fastrand::Rng::with_seed(1);
    let mut capture =
        rig.begin(&["--output", "out", "capture", "--bus", "board", "--duration", "2s"]);
    capture.logged("listening");
    while rig.site.status()["manage"]["last_job"]["state"] == "running" {
        rig.site.line.write(&(0..400_000).map(|_| random.u8(..0xAA)).collect::<Vec<_>>());
    }
    capture.finish().assert_failed(1, "that uplink.budget now allows");
}

#[test]
fn a_capture_of_a_bus_in_use_replays() {
    for (profile, listen) in [
        ("eastron-sdm120", &[][..]),
        ("sunspec", &["--port", "tcp://127.0.0.1:0"]),
        ("pylontech-can", &[]),
    ] {
        let mut rig = Rig::new("");
        let (_device, port) = sim(&[&["--profile", profile], listen].concat());
        let device = format!(
            "[[bus]]\nname = 'b'\nport = '{port}'\n[[device]]\nname = 'd'\nbus = 'b'\nprofile = '{profile}'\n"
        );
        rig.site.configure(&rig.broker.url(), &format!("{device}{MANAGE}"));
        let _gateway = rig.start();
        wait_until(|| rig.site.status()["devices"][0]["messages"].as_u64() > Some(8));
        let result = rig.succeed(&["--output", "out", "capture", "--bus", "b", "--duration", "4s"]);
        let file = rig.site.path(result["file"].as_str().unwrap());
        let readings = replay(profile, file.to_str().unwrap());
        assert!(values(&readings).len() > 5, "{profile}");
    }
}
