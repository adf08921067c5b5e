//! The job `update`, with a hook. `tests/board` has releases, and the installer's units.

use super::Rig;
use crate::support::{
    Finished, Process, assert_says, authority, in_project, issue, python, wait_until,
};

const BYTES: usize = 700_000;

/// A gateway whose hook copies the file to `installed`, a server, and the server's URL.
fn serving(uplink: &str) -> (Rig, Process, String) {
    let rig = Rig::new(uplink);
    issue(&rig.site, &authority(&rig.site, "ca"), "server", "127.0.0.1", 2999);
    let mut random = fastrand::Rng::with_seed(1);
    rig.site.save("update", (0..BYTES).map(|_| random.u8(..)).collect::<Vec<_>>());
    let hook = format!(
        "hook = ['/bin/sh', '{}']",
        rig.site.save("hook", r#"cp "$1" "${0%/*}/installed"; echo done"#)
    );
    rig.site.save("ampgate.toml", rig.own_text().replace("'8s'", "'1h'") + &hook);
    let mut server = python();
    server
        .arg(in_project("tests/system/support/download_server.py"))
        .args(["server.pem", "server.key"]);
    let mut server = Process::spawn(server.current_dir(rig.site.path("")));
    let url = format!("https://127.0.0.1:{}", server.line());
    (rig, server, url)
}

impl Rig {
    /// Starts the gateway with the server's CA as the system's.
    fn start_trusting(&mut self) -> Process {
        self.site
            .start_with(self.site.command("run").env("SSL_CERT_FILE", self.site.path("ca.pem")))
    }

    fn begin_update(&self, url: &str) -> Process {
        self.begin(&["update", url, "--file", "update"])
    }

    fn wait_for_request(&self) {
        wait_until(|| self.site.path("data/manage-v1/install-request").exists());
    }

    /// Does what the path unit does.
    fn install(&self) -> Finished {
        self.wait_for_request();
        self.site.ask("install", &[])
    }
}

#[test]
fn a_download_resumes_after_cuts_and_a_kill_and_reaches_the_hook_whole() {
    let (mut rig, mut server, url) = serving("");
    let mut gateway = rig.start_trusting();
    for (path, requests) in [
        (
            "/moved",
            &["/moved 0", "/cut 0", "/moved 300000", "/cut 300000", "/moved 600000", "/cut 600000"]
                [..],
        ),
        ("/whole", &["/whole 0", "/whole 300000"]),
        ("/stall", &["/stall 0"]),
    ] {
        let job = rig.begin_update(&format!("{url}{path}"));
        assert_eq!(requests.iter().map(|_| server.line()).collect::<Vec<_>>(), requests);
        if path == "/stall" {
            wait_until(|| {
                rig.site
                    .path("data/manage-v1/download")
                    .metadata()
                    .is_ok_and(|it| it.len() >= 256 << 10)
            });
            drop(gateway);
            gateway = rig.start_trusting();
            assert!(server.line()["/stall ".len()..].parse::<usize>().unwrap() >= 256 << 10);
        }
        assert_eq!(rig.install().code, Some(0));
        assert_says(&job.finish().stdout.join("\n"), &["succeeded: done"], &[]);
        rig.tool("cmp update installed; rm installed");
        wait_until(|| !rig.site.path("data/manage-v1/download").exists());
    }
    assert!(rig.site.status()["uplink"]["ip_bytes"].as_u64().unwrap() > 400_000);
}

#[test]
fn a_file_that_is_not_the_signed_one_is_never_installed_and_the_result_says_why() {
    let (mut rig, _server, url) = serving("");
    let _gateway = rig.start_trusting();
    let (stall, zeros, size) = (format!("{url}/stall"), "0".repeat(64), BYTES.to_string());
    let missing = rig.begin_update(&format!("{url}/absent?token=hunter2")).finish();
    assert_says(&missing.stderr, &["404"], &["hunter2"]);
    rig.job(&["update", &stall, "--sha256", &zeros, "--size", "5"])
        .assert_failed(1, "has 700000 bytes");
    rig.job(&["update", &stall, "--sha256", &zeros, "--size", &size])
        .assert_failed(1, "does not have the SHA-256");
    rig.job(&["update", &stall, "--sha256", &zeros, "--size", &(1_u64 << 50).to_string()])
        .assert_failed(1, "of the disk");

    // A gateway that has been taken over swaps the file.
    let job = rig.begin_update(&stall);
    rig.wait_for_request();
    rig.site.save("data/manage-v1/download", vec![0; BYTES]);
    rig.install();
    job.finish().assert_failed(1, "the installer finds another SHA-256");
    assert!(!rig.site.path("installed").exists());

    for (hook, words) in
        [("echo full; exit 3", "exit status: 3: full"), ("kill -9 $PPID", "cut short")]
    {
        rig.site.save("hook", hook);
        let job = rig.begin_update(&stall);
        rig.install();
        job.finish().assert_failed(1, words);
    }
}

#[test]
fn an_update_that_the_month_cannot_afford_is_not_begun() {
    let (mut rig, _server, url) = serving("budget = '1MB'\n");
    let _gateway = rig.start_trusting();
    rig.job(&["update", &url, "--sha256", &"0".repeat(64), "--size", "900000"])
        .assert_failed(1, "uplink.budget has");
}
