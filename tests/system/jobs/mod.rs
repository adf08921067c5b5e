//! Jobs, against mosquitto, with keys from minisign and certificates from openssl.

mod certificates;
mod configuration;
mod fetching;
mod signatures;
mod updates;

use std::process::Command;

use serde_json::Value;

use crate::support::{BOARD, Finished, Mosquitto, Process, Site, Tap, ampgate, json, text};

const JOB: &str = "ampgate/home/job";
/// A trial that is to pass lasts half of this, and has time to spare on a busy machine.
const MANAGE: &str = "[manage]\nkeys = ['fleet.pub']\ntrial = '8s'\n";

/// The gateway `home`, and the vendor's broker and key.
struct Rig {
    site: Site,
    broker: Mosquitto,
}

impl Rig {
    /// `settings` continue `[uplink]`.
    fn new(settings: &str) -> Self {
        let broker = Mosquitto::start();
        let rig =
            Self { site: Site::new(&broker.url(), &format!("{settings}{BOARD}{MANAGE}")), broker };
        rig.make_key("fleet");
        rig
    }

    /// Runs a program in the site's folder, and expects it to succeed.
    fn tool(&self, line: &str) -> Finished {
        let mut command = Command::new("sh");
        let finished =
            Process::spawn(command.args(["-ec", line]).current_dir(self.site.path(""))).finish();
        assert_eq!(finished.code, Some(0), "{}", finished.stderr);
        finished
    }

    fn make_key(&self, name: &str) {
        self.tool(&format!("minisign -G -W -p {name}.pub -s {name}.key"));
    }

    fn start(&mut self) -> Process {
        let gateway = self.site.start();
        self.broker.process.logged(&format!("home 1 {JOB}"));
        gateway
    }

    /// `ampgate job`, in the site's folder, with the key of this name.
    fn command(&self, key: &str, args: &[&str]) -> Command {
        let mut command = ampgate(&["job", &self.broker.url(), "--key", &format!("{key}.key")]);
        if !args.iter().any(|it| it.starts_with("--gateway")) {
            command.args(["--gateway", "home"]);
        }
        command.args(args).current_dir(self.site.path(""));
        command
    }

    fn begin(&self, args: &[&str]) -> Process {
        Process::spawn(&mut self.command("fleet", args))
    }

    fn job(&self, args: &[&str]) -> Finished {
        self.begin(args).finish()
    }

    /// The result of a job that is to succeed.
    #[track_caller]
    fn succeed(&self, args: &[&str]) -> Value {
        self.job(&[&["--json"], args].concat()).objects().remove(0)
    }

    /// A payload as a vendor makes it with minisign alone.
    fn signed_by_hand(&self, key: &str, job: &Value) -> Vec<u8> {
        self.site.save("job.json", job.to_string());
        self.tool(&format!(
            "minisign -Sm job.json -s {key}.key; cat job.json.minisig job.json >job"
        ));
        std::fs::read(self.site.path("job")).unwrap()
    }

    /// The text of the board's own configuration.
    fn own_text(&self) -> String {
        std::fs::read_to_string(self.site.path("ampgate.toml")).unwrap()
    }

    /// Makes a folder for `config`, and returns its path.
    fn folder(&self, name: &str, files: &[(&str, &str)]) -> String {
        for (file, contents) in files {
            let path = self.site.path(name).join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, contents).unwrap();
        }
        text(&self.site.path(name)).to_owned()
    }
}

/// The next publish on `job/result` that is neither progress nor a part of an output.
fn next_result(tap: &mut Tap) -> Value {
    loop {
        let payload = tap.next_on("job/result").payload;
        let line = payload.split(|&byte| byte == b'\n').next().unwrap();
        let result = json(str::from_utf8(line).unwrap());
        if result["state"] != "running" {
            return result;
        }
    }
}
