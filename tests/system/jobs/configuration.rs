//! The job `config`, and its trial.

use rustix::process::Signal;
use serde_json::json;

use super::{MANAGE, Rig, next_result};
use crate::support::devices::Pymodbus;
use crate::support::{
    BOARD, FIRST, Mosquitto, Process, Proxy, Site, Sub, assert_has, assert_says, has_problem,
    heartbeats, numbers, wait_until,
};

const COUNTER: &str = "protocol = 'modbus'
[[message]]
id = 1
name = 'settings'
points = [{ name = 'limit', registers = [900], type = 'u16', write = { min = 0, max = 100, safe = 20 } }]";
/// It is unavailable until the file `taken` exists, and then appends a line of readings to it.
const CONSUMER: &str = "[[consumer]]\nname = 'database'\ntopics = ['heartbeat']
exec = ['sh', '-c', 'test -e taken || exit 75; { cat; echo; } >>taken']\n";

fn hash(site: &Site) -> String {
    site.status()["manage"]["configuration"].as_str().unwrap().to_owned()
}

#[test]
fn a_configuration_with_its_files_is_kept_across_restarts_until_the_board_has_a_newer_one() {
    let mut rig = Rig::new("");
    let mut sub = Sub::start(&rig.broker.url());
    let mut gateway = rig.start();
    let (before, own) = (hash(&rig.site), rig.own_text());
    let consumer = "[[consumer]]\nname = 'c'\ntopics = ['heartbeat']\nexec = ['./hook']";
    let main = own
        .replace("name = 'ems'", "name = 'renamed'")
        .replace("profile = 'ems'", "profile = 'own/ems.toml'");
    let folder = rig.folder(
        "new",
        &[
            ("ampgate.toml", &format!("{main}{consumer}")),
            ("own/ems.toml", "extends = 'base.toml'"),
            ("own/base.toml", "extends = 'ems'"),
            ("hook", "#!/bin/sh\ncat >hooked"),
            ("notes.txt", "not named"),
        ],
    );
    rig.tool("chmod +x new/hook");
    let finished = rig.job(&["--json", "config", &folder]);
    assert_says(
        &finished.stderr,
        &["sending ampgate.toml, hook, own/base.toml, own/ems.toml\n"],
        &[],
    );
    let after = hash(&rig.site);
    assert!(after != before && finished.objects()[0]["detail"].to_string().contains(&after));

    gateway.reload();
    drop(gateway);
    gateway = rig.start();
    assert_eq!((hash(&rig.site), rig.own_text()), (after, own.clone()));
    rig.site.line.write(&heartbeats(1..2));
    assert_eq!(sub.find(|it| it["topic"] == "heartbeat")["device"], "renamed");
    wait_until(|| rig.site.path("hooked").exists());
    assert_says(&rig.site.ask("check", &["--no-estimate"]).stdout.join("\n"), &["renamed"], &[]);

    rig.site.save("ampgate.toml", format!("{own}# Changed on the board."));
    gateway.reload();
    assert_eq!(rig.site.status()["devices"][0]["name"], "ems");
}

#[test]
fn the_program_of_a_bus_comes_with_the_configuration() {
    let mut rig = Rig::new("");
    let mut sub = Sub::start(&rig.broker.url());
    let _gateway = rig.start();
    let device = "[[bus]]\nname = 'b'\nport = 'exec://reader'\n[[device]]\nname = 'd'\nbus = 'b'\nprofile = 'p.toml'";
    let profile = "protocol = 'json'\nmessage = [{ id = 1, name = 'm', points = [{ name = 'p', path = 'p' }] }]";
    let main = format!("{}{device}", rig.own_text());
    let reader = "#!/bin/sh\necho '{\"p\":7}'; exec sleep 600";
    rig.folder("new", &[("ampgate.toml", &main), ("p.toml", profile), ("reader", reader)]);
    rig.tool("chmod +x new/reader");
    rig.succeed(&["config", "new"]);
    assert_eq!(sub.find(|it| it["point"] == "p")["value"], 7);
}

#[test]
fn what_is_invalid_or_would_cut_the_gateway_off_is_refused_without_a_trial() {
    let mut rig = Rig::new("");
    let _gateway = rig.start();
    let (own, before) = (rig.own_text(), hash(&rig.site));
    rig.make_key("spare");
    for (text, words) in [
        (own.replace("[uplink]", "[uplink]\nmax_rat = 1"), "unknown key `max_rat`"),
        (own.replace(MANAGE, ""), "no [manage]"),
        (own.replace("id = 'home'", "id = 'other'"), "cannot change gateway.id"),
        (own.replace("'data'", "'elsewhere'"), "gateway.data_dir"),
        (format!("{own}hook = ['/bin/sh']"), "only on the board"),
        (own.replace("fleet.pub", "spare.pub"), "send its file with this job"),
        (own.replace("profile = 'ems'", "profile = 'absent.toml'"), "absent.toml"),
    ] {
        rig.job(&["config", &rig.folder("new", &[("ampgate.toml", &text)])])
            .assert_failed(1, words);
    }
    assert_eq!(hash(&rig.site), before);
    assert_eq!(rig.site.status()["uplink"]["connections"], 1);
    rig.job(&["--id", "5", "config", "new"]).assert_failed(1, "older than the job");
}

#[test]
fn a_wrong_broker_is_rolled_back_and_no_reading_no_backlog_and_no_lease_is_lost() {
    let mut rig = Rig::new("");
    rig.site.save("inverter.toml", COUNTER);
    let mut inverter = Pymodbus::start("tcp", &[&rig.site.save("image", "900: 004D")]);
    let device = format!(
        "[[bus]]\nname = 'b'\nport = '{}'\n[[device]]\nname = 'inverter'\nbus = 'b'\nprofile = 'inverter.toml'\ntimeout = '20s'\nwritable = ['limit']\n",
        inverter.port
    );
    let kept = format!("{}{device}", rig.own_text().replace("'8s'", "'2s'"));
    rig.site.save("ampgate.toml", format!("{kept}{CONSUMER}"));
    let mut sub = Sub::start(&rig.broker.url());
    let mut gateway = rig.start();
    assert_eq!(
        rig.site.ask("set", &["inverter", "limit", "40", "--hold=10m", "--ttl=2m"]).code,
        Some(0)
    );
    assert_eq!(inverter.next_write(), "6 900 40");
    rig.site.line.write(&heartbeats(FIRST..FIRST + 20));
    wait_until(|| has_problem(&rig.site, "consumer_unavailable"));

    let nowhere = Proxy::cut_off();
    let wrong =
        rig.folder("new", &[("ampgate.toml", &kept.replace(&rig.broker.url(), &nowhere.url()))]);
    let job = rig.begin(&["config", &wrong]);
    gateway.logged("connects anew");
    rig.site.line.write(&heartbeats(FIRST + 20..FIRST + 40));
    job.finish().assert_failed(1, "rolled back: it does not reach the broker");

    let mut beats: Vec<_> = (0..40)
        .map(|_| sub.find(|it| it["topic"] == "heartbeat")["value"].as_u64().unwrap() as u32)
        .collect();
    beats.sort_unstable();
    assert_eq!(beats, numbers(40));
    rig.site.save("taken", "");
    gateway.signal(Signal::HUP);
    wait_until(|| {
        let taken = std::fs::read_to_string(rig.site.path("taken")).unwrap();
        numbers(40).iter().all(|number| taken.contains(&format!("\"value\":{number}")))
    });
    let status = rig.site.status();
    assert_eq!(
        (&status["dead_letters"], &status["spool"]["lost_by_consumers"]),
        (&json!(0), &json!(0))
    );
    assert_says(
        &rig.site.ask("status", &[]).stdout.join("\n"),
        &["inverter/limit: held at 40"],
        &[],
    );
    gateway.stop();
    assert_eq!(inverter.next_write(), "6 900 20");
}

#[test]
fn over_mqtt_3_a_broker_that_acknowledges_and_drops_is_found_out() {
    let mut rig = Rig::new("");
    rig.broker =
        Mosquitto::with(&format!("acl_file {}", rig.site.save("acl", "topic readwrite ampgate/#")));
    let text = format!(
        "gateway = {{ id = 'home', data_dir = 'data' }}\n{MANAGE}[uplink]\nurl = '{}'\nversion = '3.1.1'\n",
        rig.broker.url()
    );
    rig.site.save("ampgate.toml", &text);
    let _gateway = Process::spawn(&mut rig.site.command("run"));
    let with = |key: &str| rig.folder("new", &[("ampgate.toml", &format!("{text}{key}"))]);
    rig.job(&["config", &with("prefix = 'ampgte'")])
        .assert_failed(1, "does not allow the topics of jobs");
    rig.succeed(&["config", &with("client_id = 'other'")]);
}

#[test]
fn no_key_is_sent_in_any_format_and_a_password_only_on_request() {
    let rig = Rig::new("");
    let main = "[uplink]\nkey_file = 'key.der'\npassword_file = 'password'\nca_file = 'ca.pem'";
    rig.folder(
        "new",
        &[("ampgate.toml", main), ("key.der", "0"), ("password", "1"), ("ca.pem", "2")],
    );
    let sent = |more: &[&str]| rig.begin(&[&["config", "new"], more].concat()).logged("sending");
    assert!(sent(&[]).ends_with("sending ampgate.toml, ca.pem"));
    assert!(sent(&["--with-passwords"]).ends_with("sending ampgate.toml, ca.pem, password"));
}

#[test]
fn a_configuration_that_silences_a_device_is_rolled_back() {
    let mut rig = Rig::new("");
    rig.site.save(
        "ampgate.toml",
        rig.own_text()
            .replace("'8s'", "'2s'")
            .replace("profile = 'ems'", "profile = 'ems'\noffline_after = '1h'"),
    );
    let _gateway = rig.start();
    rig.site.line.write(&heartbeats(1..2));
    wait_until(|| rig.site.status()["devices"][0]["state"] == "online");
    let wrong = rig.folder("new", &[("ampgate.toml", &rig.own_text().replace("'line'", "'lien'"))]);
    rig.job(&["config", &wrong]).assert_failed(1, "the device ems no longer answers");
}

#[test]
fn after_a_crash_in_the_trial_the_old_configuration_runs_and_the_result_says_so() {
    let mut rig = Rig::new("");
    rig.site.save("ampgate.toml", rig.own_text().replace("'8s'", "'1h'"));
    let gateway = rig.start();
    let before = hash(&rig.site);
    let mut job = rig.begin(&[
        "config",
        &rig.folder(
            "new",
            &[("ampgate.toml", &rig.own_text().replace("'bms'\nbus", "'pack'\nbus"))],
        ),
    ]);
    job.logged("on trial");
    assert_ne!(hash(&rig.site), before);
    drop(gateway);
    let _gateway = rig.start();
    job.finish().assert_failed(1, "rolled back: the gateway stopped, crashed or lost power");
    assert_eq!(hash(&rig.site), before);
}

#[test]
fn a_key_that_a_reload_cannot_apply_restarts_the_gateway_in_its_own_process() {
    let mut rig = Rig::new("");
    rig.site.save("ampgate.toml", rig.own_text().replace("port = 'line'", "port = 'absent'"));
    let gateway = Process::spawn(&mut rig.site.command("run"));
    rig.broker.process.logged("home 1 ampgate/home/job");
    let larger = format!("{}[storage]\nmax_size = '300MiB'", rig.own_text());
    rig.succeed(&["config", &rig.folder("new", &[("ampgate.toml", &larger)])]);
    assert_eq!(rig.site.status()["spool"]["max_bytes"], 300 << 20);

    let wrong = larger.replace("300", "400").replace(&rig.broker.url(), &Proxy::cut_off().url());
    rig.job(&["config", &rig.folder("new", &[("ampgate.toml", &wrong)])])
        .assert_failed(1, "does not reach");
    assert_eq!(rig.site.status()["spool"]["max_bytes"], 300 << 20);
    assert_eq!(gateway.stop().stderr.matches("starts the run").count(), 5);
}

#[test]
fn a_fleet_and_a_site_change_apart_keys_rotate_and_a_damaged_file_leaves_the_gateway_in_reach() {
    let mut rig = Rig::new("");
    let own = rig.own_text();
    let (gateway_table, fleet) = own.split_at(own.find("[uplink]").unwrap());
    let fleet = format!("include = ['site.toml']\n{}", fleet.replace(BOARD, "\n"));
    rig.site.save("ampgate.toml", &fleet);
    rig.site.save("site.toml", format!("{gateway_table}{BOARD}"));
    let gateway = rig.start();
    let site = format!("{gateway_table}{}", BOARD.replace("name = 'ems'", "name = 'cellar'"));
    rig.succeed(&["config", &rig.folder("one", &[("site.toml", &site)])]);

    let rotated = fleet.replace("['fleet.pub']", "['next.pub']\n# 'next.key'");
    rig.folder(
        "all",
        &[(
            "ampgate.toml",
            &format!(
                "{rotated}[[consumer]]\nname = 'c'\ntopics = ['alarm']\nexec = ['true', 'next.key']"
            ),
        )],
    );
    rig.make_key("next");
    rig.tool("mv next.pub all; cp next.key all");
    assert_says(&rig.job(&["config", "all"]).stderr, &["next.key holds a private key"], &["error"]);
    let status =
        |rig: &Rig, key| Process::spawn(&mut rig.command(key, &["--json", "status"])).finish();
    status(&rig, "fleet").assert_failed(1, "not signed by");
    assert_eq!(status(&rig, "next").objects()[0]["devices"][0]["name"], "cellar");

    gateway.stop();
    rig.tool("echo >>$(grep -l cellar data/manage-v1/file-*)");
    let _gateway = rig.start();
    assert!(has_problem(&rig.site, "job_configuration_unusable"));
    status(&rig, "fleet").assert_failed(1, "not signed by");
    assert_eq!(status(&rig, "next").objects()[0]["devices"][0]["name"], "ems");
}

#[test]
fn a_rollout_begins_with_one_gateway_and_stops_at_a_failure() {
    let mut rig = Rig::new("");
    let fleet =
        format!("include = ['site.toml']\n[uplink]\nurl = '{}'\n{MANAGE}", rig.broker.url());
    let key = std::fs::read(rig.site.path("fleet.pub")).unwrap();
    let start = |id: &str, broker: &mut Mosquitto| {
        let site = Site::new("", "");
        site.save("ampgate.toml", &fleet);
        site.save("fleet.pub", &key);
        site.save("site.toml", format!("gateway = {{ id = '{id}', data_dir = 'data' }}"));
        if id != "b" {
            site.save("extra.toml", "");
        }
        let gateway = Process::spawn(&mut site.command("run"));
        broker.process.logged(&format!("{id} 1 ampgate/{id}/job"));
        (gateway, site)
    };
    let _gateways = ["a", "b", "c"].map(|id| start(id, &mut rig.broker));
    rig.site.save("list", "\u{FEFF}a\r\n\r\n# The next one lacks a file.\r\n b \r\nc\r\n");
    let next = rig.folder(
        "new",
        &[("ampgate.toml", &fleet.replace("'site.toml'", "'site.toml', 'extra.toml'"))],
    );
    let finished = rig.job(&["--gateways", "list", "--wave", "1", "config", &next]);
    finished.assert_failed(
        1,
        "succeeded at 1 gateway, failed at 1, is still open at 0, and was not sent to 1",
    );
    let statuses = rig.job(&["--gateway", "a,b", "--gateway", "c", "--json", "status"]).objects();
    let last = |id| {
        &statuses.iter().find(|it| it["gateway"] == id).unwrap()["manage"]["last_job"]["state"]
    };
    assert_eq!(["a", "b", "c"].map(last), [&json!("succeeded"), &json!("failed"), &json!(null)]);
}

/// `tests/fixtures/README.md` says what is in it.
#[test]
fn the_folders_of_manage_1_open_whole() {
    let mut rig = Rig::new("");
    let fixture = crate::support::in_project("tests/fixtures/manage-1");
    rig.tool(&format!("cp -r '{}'/. .", fixture.display()));
    rig.site.save("broker.toml", format!("uplink.url = '{}'", rig.broker.url()));
    let mut results = rig.broker.tap("ampgate/home/job/result");
    let _gateway = rig.start();
    assert_has(
        &next_result(&mut results),
        &json!({"id": 3, "state": "succeeded", "detail": "installed"}),
    );
    assert_has(&next_result(&mut results), &json!({"id": 4, "kind": "logs", "state": "succeeded"}));
    assert_eq!(rig.site.status()["devices"][0]["name"], "from-a-job");
    rig.broker.publish(super::JOB, &std::fs::read(fixture.join("data/manage-v1/job-4")).unwrap());
    wait_until(|| rig.site.status()["manage"]["repeated"] == 1);
}
