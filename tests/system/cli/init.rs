//! `ampgate init`, and the examples.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{
    Mosquitto, Process, Site, Sub, alarm, authority, curl, in_project, issue, run, text,
};

#[test]
fn what_init_writes_runs_and_only_force_replaces_a_file() {
    let (site, broker) = (Site::new("", ""), Mosquitto::start());
    let (url, mut sub) = (broker.url(), Sub::start(&broker.url()));
    // Relative paths are the user's, not the file's.
    std::fs::create_dir(site.path("a \"folder\"")).unwrap();
    let init = |more: &[&str]| {
        let mut command = site.command("init");
        command.current_dir(site.path("a \"folder\"")).args([
            "--id=home",
            "--uplink",
            &url,
            "--data-dir=data",
        ]);
        Process::spawn(command.args(["--device=ems@../line", "--device=pcs@../line"]).args(more))
            .finish()
    };
    init(&[]).assert_failed(2, "--force replaces it");
    assert_eq!(init(&["--force"]).code, Some(0));
    let _gateway = site.start();
    site.line.write(&alarm(5));
    assert_eq!(sub.next()["value"], 5);
    assert!(site.path("a \"folder\"/data").is_dir());
}

#[test]
fn the_passwords_that_init_prints_work_and_its_commented_keys_are_valid() {
    let site = Site::new("", "");
    let (path, devices) = (
        site.path("ampgate.toml"),
        [
            "deye-3ph-lv@/dev/a",
            "eastron-sdm630:2@/dev/a",
            "eastron-sdm630@tcp://127.0.0.1:9",
            "pylontech-can@can://none",
        ],
    );
    let flags = ["--force", "--id=home", "--home-assistant", "--status-page"];
    let init =
        site.ask("init", &[&flags[..], &devices.map(|it| ["--device", it]).concat()].concat());
    let (written, password) =
        (std::fs::read_to_string(&path).unwrap(), init.stdout[0].rsplit(' ').next().unwrap());
    assert!(!written.contains(password));
    let private =
        written.replace("0.0.0.0:1883", "127.0.0.1:0").replace("0.0.0.0:8080", "127.0.0.1:0");
    site.save(
        "ampgate.toml",
        private.replace("#data_dir = \"/var/lib/ampgate", "data_dir = \"data"),
    );
    let mut gateway = Process::spawn(&mut site.command("run"));
    let port = gateway.endpoint().port().to_string();
    let login = ["-h", "127.0.0.1", "-p", &port, "-u", "homeassistant", "-P", password];
    let mut client =
        Process::spawn(Command::new("mosquitto_sub").args(login).args(["-t", "homeassistant/#"]));
    assert!(client.line().contains("state_topic"));

    let status = site.ask("status", &["--json"]).objects();
    let page_port = status[0]["http"]["listening"].as_str().unwrap().rsplit(':').next().unwrap();
    let login = format!(":{}", init.stdout[1].rsplit(' ').next().unwrap());
    let certificate = site.path("status-page-cert.pem");
    let page = curl(
        &format!("https://localhost:{page_port}/metrics"),
        &["--ipv4", "--cacert", text(&certificate), "--user", &login],
    );
    assert_eq!(page.code, 200);

    site.ask("init", &["--force", "--id=home"]);
    authority(&site, "ca");
    site.save("password", "secret");
    let written = std::fs::read_to_string(&path).unwrap();
    let uncommented = written
        .lines()
        .map(|line| line.strip_prefix('#').filter(|it| !it.starts_with(' ')).unwrap_or(line));
    site.save("ampgate.toml", uncommented.collect::<Vec<_>>().join("\n"));
    let check = site.ask("check", &[]);
    assert_eq!((check.code, check.stderr.as_str()), (Some(0), ""));
}

#[test]
fn the_settings_for_a_metered_link_suit_each_other_and_the_budget() {
    let site = Site::new("", "");
    let board = ["ems", "pcs", "bms"].map(|it| format!("--device={it}@/dev/a"));
    let common =
        ["--force", "--id=home", "--uplink=mqtt://127.0.0.1", &board[0], &board[1], &board[2]];
    for (option, interval, summarizes, publishes, most_syncs) in [
        ("--metered", "60s", false, 1440, 0),
        ("--budget=20MB", "5m", false, 288, 0),
        ("--budget=10MB", "5m", true, 288, 288),
    ] {
        let init = site.ask("init", &[&common[..], &[option]].concat());
        assert_eq!((init.code, init.stderr.as_str()), (Some(0), ""));
        let written = std::fs::read_to_string(site.path("ampgate.toml")).unwrap();
        assert!(written.contains(&format!("\ninterval = \"{interval}\"")), "{option}: {written}");
        assert_eq!(written.contains("\nsummarize"), summarizes, "{option}");
        assert_eq!(written.contains("\n[[recorder]]"), summarizes, "{option}");
        let cost = site.ask("check", &["--json"]).objects().pop().unwrap();
        assert_eq!(cost["publishes_per_day"], publishes, "{option}");
        assert!(cost["syncs_per_day"].as_u64().unwrap() <= most_syncs, "{option}: {cost}");
        assert_eq!(cost["fits_budget"].as_bool(), (option != "--metered").then_some(true));
    }
}

#[test]
fn other_users_cannot_read_what_init_writes() {
    let site = Site::new("", "");
    for (folder_mode, file_mode) in [(0o755, 0o600), (0o750, 0o640), (0o700, 0o600)] {
        std::fs::set_permissions(site.path(""), PermissionsExt::from_mode(folder_mode)).unwrap();
        let init = site.ask("init", &["--force", "--id=home", "--status-page"]);
        assert_eq!((init.code, init.stderr.as_str()), (Some(0), ""));
        for name in ["ampgate.toml", "status-page-key.pem"] {
            assert_eq!(site.path(name).metadata().unwrap().permissions().mode() & 0o777, file_mode);
        }
    }
}

#[test]
fn a_password_in_an_argument_is_not_repeated() {
    for flag in ["--uplink", "--home-assistant"] {
        let init = Site::new("", "").ask("init", &["--id=a", flag, "mqtt://me:hunter2@b"]);
        init.assert_failed(2, "password");
        assert!(!init.stderr.contains("hunter2"), "{}", init.stderr);
    }
}

#[test]
fn init_writes_nothing_that_is_wrong() {
    let site = Site::new("", "");
    std::fs::remove_file(site.path("ampgate.toml")).unwrap();
    for (args, words) in [
        (&["--id=a/b"][..], "is not a name"),
        (&["--id=a", "--data-dir=~/data"], "~ is not expanded"),
        (&["--id=a", "--uplink=mqtt://127.0.0.1", "--budget=10"], "such as 10MB"),
        (&["--id=a", "--device=deye"], "like deye-3ph-lv@"),
        (&["--id=a", "--device=deye@/dev/a"], "deye-3ph-lv"),
        (&["--id=a", "--device=deye-1ph@can://can0"], "needs a serial port"),
        (
            &["--id=a", "--device=deye-1ph@/dev/a", "--device=eastron-sdm120@/dev/a"],
            "address 1; give each its own, as in --device eastron-sdm120:ADDRESS@/dev/a",
        ),
    ] {
        site.ask("init", args).assert_failed(2, words);
        assert!(!site.path("ampgate.toml").exists());
    }
}

#[test]
fn each_example_is_valid_once_it_has_its_keys() {
    check_examples("examples");
}

#[test]
fn so_is_each_example_of_the_first_release() {
    check_examples("tests/fixtures/manual-0.1.0/examples");
}

/// `check` also runs each against simulated devices, for its estimate.
fn check_examples(examples: &str) {
    let site = Site::new("", "");
    let succeeds =
        |command: &mut Command| assert_eq!(Process::spawn(command).finish().code, Some(0));
    succeeds(Command::new("cp").arg("-r").args([in_project(examples).join("."), site.path("")]));
    succeeds(
        Command::new(in_project("scripts/site-certificates"))
            .arg(site.path("site-of-three"))
            .args(["home-42", "home-43", "home-44"]),
    );
    issue(&site, &authority(&site, "AmazonRootCA1"), "thing", "thing", 2999);
    site.save("mqtt-password", "secret");
    let files = ["", "site-of-three"].into_iter().flat_map(|folder| {
        let names = in_project(examples).join(folder).read_dir().unwrap().flatten();
        names.map(move |it| std::path::Path::new(folder).join(it.file_name()))
    });
    let files: Vec<_> = files.filter(|it| it.extension().is_some_and(|it| it == "toml")).collect();
    assert!(files.len() >= 8);
    for file in files {
        let check = run(&["check", "--config", text(&site.path(text(&file)))]);
        assert_eq!((check.code, check.stderr.as_str()), (Some(0), ""), "{}", file.display());
    }
}
