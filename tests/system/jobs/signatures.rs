//! Which payloads are taken as jobs, and how a job waits.

use serde_json::json;

use super::{JOB, Rig, next_result};
use crate::support::{BOARD, Process, Sub, assert_has, assert_says, has_problem, json, wait_until};

#[test]
fn only_a_new_job_from_the_right_key_runs_and_the_rest_are_counted() {
    let mut rig = Rig::new("");
    let mut results = rig.broker.tap("ampgate/home/job/result");
    let gateway = rig.start();
    rig.make_key("other");
    let job = |id: u64, gateway| json!({"id": id, "gateways": [gateway], "task": "logs"});
    let good = rig.signed_by_hand("fleet", &job(10, "home"));
    let mut changed = rig.signed_by_hand("fleet", &job(11, "house"));
    let at = changed.windows(5).position(|it| it == b"house").unwrap();
    changed.splice(at..at + 5, *b"home");
    for (payload, words) in [
        (changed, "not signed by"),
        (rig.signed_by_hand("other", &job(12, "home")), "not signed by"),
        (rig.signed_by_hand("fleet", &job(13, "house")), "for other gateways"),
        (
            rig.signed_by_hand("fleet", &json!({"id": 14, "gateways": ["home"], "task": "x"})),
            "malformed",
        ),
    ] {
        rig.broker.publish(JOB, &payload);
        let result = next_result(&mut results);
        assert!(
            result["state"] == "refused" && result["detail"].to_string().contains(words),
            "{result}"
        );
    }
    for payload in [job(15, "home").to_string().into_bytes(), vec![0xFF; 200_000], good.clone()] {
        rig.broker.publish(JOB, &payload);
    }
    assert_has(
        &next_result(&mut results),
        &json!({"id": 10, "kind": "logs", "state": "succeeded"}),
    );
    assert_eq!(rig.site.status()["manage"]["refused"], 6);
    Process::spawn(&mut rig.command("other", &["status"]))
        .finish()
        .assert_failed(1, "not signed by");

    wait_until(|| !rig.site.path("data/manage-v1/job-10").exists());
    drop(gateway);
    let _gateway = rig.start();
    rig.broker.publish(JOB, &good);
    wait_until(|| rig.site.status()["manage"]["repeated"] == 1);
    assert_eq!(
        rig.site.status()["queues"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["queue"] == "jobs")
            .unwrap()["depth"],
        0
    );
}

#[test]
fn a_job_waits_for_a_gateway_that_has_never_connected_and_its_result_reaches_sub() {
    let mut rig = Rig::new("");
    let mut sub = Sub::with(&rig.broker.url(), &["--events"]);
    let mut jobs = rig.broker.tap(JOB);
    let sender = rig.begin(&["--id", "5", "logs"]);
    jobs.next();
    drop(sender);
    let _gateway = rig.start();
    let event = sub.find(|it| it["event"] == "job");
    assert_has(&event, &json!({"gateway": "home", "id": 5, "state": "succeeded"}));
}

#[test]
fn a_later_job_does_not_wipe_out_a_change_that_waits() {
    let mut rig = Rig::new("");
    let mut tap = rig.broker.tap("ampgate/home/job/#");
    let sender = rig.begin(&["config", &rig.folder("new", &[("unnamed.toml", "")])]);
    tap.next();
    drop(sender);
    rig.begin(&["logs"]).logged("the broker retains the job");
    let _gateway = rig.start();
    let result = next_result(&mut tap);
    assert!(
        result["detail"].as_str().unwrap().ends_with("but it does not name unnamed.toml"),
        "{result}"
    );
}

#[test]
fn without_manage_nothing_listens_and_with_it_the_status_names_the_configuration_and_problems() {
    let mut rig = Rig::new("");
    let (managed, mut statuses) = (rig.own_text(), rig.broker.tap("ampgate/home/status"));
    let mut next = || json(str::from_utf8(&statuses.next().payload).unwrap());
    rig.site.configure(&rig.broker.url(), BOARD);
    let mut gateway = rig.site.start();
    assert_eq!(next().get("configuration"), None);
    rig.job(&["--timeout", "1s", "--no-retain", "status"]).assert_failed(1, "no answer yet");
    assert!(!rig.site.path("data/manage-v1").exists());

    let absent =
        "[[bus]]\nname = 'b'\nport = 'absent'\n[[device]]\nname = 'd'\nbus = 'b'\nprofile = 'ems'";
    rig.site.save("ampgate.toml", format!("{managed}{absent}"));
    gateway.reload();
    let status =
        std::iter::repeat_with(next).find(|it| it["problems"].to_string().contains("port_closed"));
    assert_eq!(
        status.unwrap()["configuration"],
        rig.succeed(&["status"])["manage"]["configuration"]
    );
}

#[test]
fn a_key_with_a_password_signs_and_a_wrong_file_is_named_without_being_quoted() {
    let mut rig = Rig::new("");
    let pair = minisign::KeyPair::generate_encrypted_keypair(
        minisign::KeyAlgorithm::Ed25519,
        Some("s3cret".into()),
    )
    .unwrap();
    rig.site.save("fleet.pub", pair.pk.to_box().unwrap().into_string());
    rig.site.save("fleet.key", pair.sk.to_box(None).unwrap().into_string());
    rig.site.save("password", "s3cret\r\n");
    let _gateway = rig.start();
    rig.job(&["logs"]).assert_failed(2, "--key-password-file");
    assert_eq!(rig.succeed(&["--key-password-file", "password", "status"])["gateway"], "home");

    rig.site.save("ampgate.toml", rig.own_text().replace("fleet.pub", "fleet.key"));
    let said = rig.site.ask("check", &[]).stderr;
    assert_says(&said, &["no minisign public key"], &["RWRTY"]);
}

#[test]
fn a_damaged_state_lets_no_job_in_and_the_gateway_still_runs() {
    let mut rig = Rig::new("");
    let gateway = rig.start();
    rig.succeed(&["status"]);
    gateway.stop();
    rig.tool("for copy in data/manage-v1/state.?; do echo x >$copy; done");
    let _gateway = rig.start();
    assert!(has_problem(&rig.site, "jobs_unavailable"));
    rig.job(&["status"]).assert_failed(1, "is damaged");
}
