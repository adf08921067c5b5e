//! The text of a new configuration, with its comments.

use std::fmt::Write as _;
use std::io;
use std::path::Path;

use super::files::{CERTIFICATE_FILE, KEY_FILE};
use super::plan::Plan;
use super::{Args, Wanted, absolute};
use crate::cli::Failure;
use crate::cli::line::{load_device, parse_port};
use crate::clock;
use crate::config::condition::{Subject, subjects};
use crate::config::{Config, Port};
use crate::password::PasswordHash;
use crate::source::Source;

/// A configuration that is being written.
#[derive(Default)]
pub struct Draft {
    pub text: String,
    /// Lines for the user. They show each new password once; the file has only its hash.
    pub notes: Vec<String>,
}

impl Draft {
    /// The start of the file, which has all that the uplink's traffic depends on.
    pub fn of_traffic(args: &Args, plan: Option<Plan>) -> Result<Self, Failure> {
        let mut draft = Self::default();
        draft.gateway(args);
        draft.uplink(args, plan);
        draft.storage(plan);
        draft.devices(&args.device)?;
        Ok(draft)
    }

    /// Adds a fault recorder, if it would have something to record.
    pub fn recorder(&mut self, config: &Config) {
        let subjects = subjects(&config.devices, &config.topics, &config.routes);
        if config.topics.iter().any(|topic| topic.summarize.is_some())
            && subjects.iter().any(Subject::can_raise_alarm)
        {
            self.line("\n# Sends every reading from around a fault.\n[[recorder]]");
            self.key("trigger", Some("alarm"), "");
        }
    }

    pub fn parse(&self, args: &Args) -> Result<Config, Failure> {
        Ok(Config::parse(&Source::new("the new file", args.folder(), &*self.text))?)
    }

    fn line(&mut self, line: impl std::fmt::Display) {
        // A `String` takes every write.
        let _ = writeln!(self.text, "{line}");
    }

    /// Commented out, with `example`, if there is no value.
    fn key(&mut self, key: &str, value: Option<impl std::fmt::Display>, example: &str) {
        match value {
            Some(value) => self.line(format!("{key} = {}", quoted(value))),
            None => self.line(format!("#{key} = {}", quoted(example))),
        }
    }

    fn table(&mut self, comment: &str, name: &str, is_on: bool) {
        self.line(format!("\n# {comment}\n{}[{name}]", if is_on { "" } else { "#" }));
    }

    /// Returns its hash.
    fn new_password(&mut self, purpose: &str) -> io::Result<String> {
        let password = format!("{:016x}", clock::random()?);
        self.notes.push(format!("{purpose}: {password}"));
        Ok(PasswordHash::new(password.as_bytes())?.to_string())
    }

    fn gateway(&mut self, args: &Args) {
        self.line("# After a change, run `ampgate check`, and reload the gateway with SIGHUP.\n\n[gateway]");
        self.key("id", Some(&args.id), "");
        self.key("data_dir", args.data_dir.as_ref().map(absolute), "/var/lib/ampgate");
        self.line("#clock = \"trusted\" # for a board whose clock is right without NTP");
    }

    fn uplink(&mut self, args: &Args, plan: Option<Plan>) {
        self.table(
            "The broker that gets all readings. They wait on flash while it is away.",
            "uplink",
            args.uplink.is_some(),
        );
        self.key("url", args.uplink.as_ref(), "mqtts://broker.example.com:8883");
        self.line("#ca_file = \"ca.pem\" # if the system does not know the broker's CA");
        self.login();
        self.line("# On a metered link, send all but alarms in one publish this often:");
        self.key("interval", plan.map(|it| it.interval), "60s");
        self.line("# Send the minimum, mean, maximum and last value of this time. The readings stay on flash:");
        self.key("summarize", plan.filter(|it| it.summarizes).map(|it| it.interval), "5m");
        self.line(
            "# Spend no more than this in a month. `ampgate check` says whether the file fits:",
        );
        self.key("budget", args.budget.as_ref().map(|it| &it.0), "100MB");
        self.line("#budget_day = 1 # on which the month starts");
    }

    fn storage(&mut self, plan: Option<Plan>) {
        self.table("The spool on flash.", "storage", plan.is_some());
        self.line("# The most that a power cut can lose. If it is longer than uplink.interval, waiting costs no syncs:");
        self.key("commit_interval", plan.map(|it| it.commit_interval), "90s");
    }

    fn login(&mut self) {
        self.line("#username = \"ampgate\"\n#password_file = \"password\" # its first line, beside this file");
    }

    fn devices(&mut self, wanted: &[Wanted]) -> Result<(), Failure> {
        if wanted.is_empty() {
            self.line("\n#[[bus]]\n#name = \"rs485\"\n#port = \"/dev/ttyUSB0\"");
            self.line("\n# `ampgate profiles` lists the profiles.\n#[[device]]\n#name = \"inverter\"\n#bus = \"rs485\"\n#profile = \"deye-3ph-lv\"");
        }
        let (mut buses, mut bus_names, mut names) = (Vec::new(), Vec::new(), Vec::new());
        let mut places = Vec::new();
        for Wanted { profile, address, port: written } in wanted {
            let port = parse_port(written).map_err(Failure::Usage)?;
            let device = load_device(profile, *address, &port)?;
            port.check_protocol(&device.profile.protocol).map_err(Failure::Usage)?;
            let bus = buses.iter().position(|known| *known == port).unwrap_or(buses.len());
            if bus == buses.len() {
                let kind = if port.is_can() {
                    "can"
                } else if port.is_network() {
                    "network"
                } else if matches!(port, Port::Exec(_)) {
                    "program"
                } else {
                    "serial"
                };
                let name = unused(kind, &mut bus_names);
                self.line(format!("\n[[bus]]\nname = {name:?}\nport = {}", quoted(written)));
                if kind == "serial" {
                    self.line(format!("#baud = {}", device.profile.baud.unwrap_or(115_200)));
                    self.line("#listen_only = true # if another master polls on this line");
                }
                buses.push(port);
            }
            let place = device.profile.protocol.has_addresses().then(|| (bus, device.address()));
            if places.contains(&place)
                && let Some((_, address)) = place
            {
                return Err(Failure::Usage(format!(
                    "two devices at {written} have the address {address}; give each its own, as in --device {profile}:ADDRESS@{written}"
                )));
            }
            places.push(place);
            let stem = Path::new(profile).file_stem().unwrap_or_default().to_string_lossy();
            let name = unused(&stem.replace(|it: char| !it.is_alphanumeric(), "-"), &mut names);
            self.line(format!("\n[[device]]\nname = {name:?}\nbus = {:?}", bus_names[bus]));
            self.key("profile", Some(profile), "");
            if device.profile.protocol.has_addresses() {
                self.line(format!(
                    "address = {}\n#poll = \"{}\"",
                    device.address(),
                    humantime::format_duration(device.poll)
                ));
            }
            let settings = &device.profile.settings;
            let names = settings.iter().filter(|it| it.is_listable()).map(|it| &it.point.name);
            let points: Vec<_> =
                names.filter(|name| settings.iter().all(|it| !it.has_part(name))).collect();
            if !points.is_empty() {
                self.line(format!("#writable = {points:?} # what commands may set"));
            }
        }
        Ok(())
    }

    pub fn home_assistant(&mut self, args: &Args) -> io::Result<()> {
        let comment = "Home Assistant finds the devices by MQTT discovery.";
        self.table(comment, "home_assistant", args.home_assistant.is_some());
        if args.home_assistant != Some(None) {
            self.key(
                "url",
                args.home_assistant.iter().flatten().next(),
                "mqtt://192.168.1.10:1883",
            );
            self.login();
            return Ok(());
        }
        self.table("Its MQTT integration connects here.", "local", true);
        self.line("listen = \"0.0.0.0:1883\"\n\n[[local.user]]\nname = \"homeassistant\"");
        let hash = self.new_password("Password of the MQTT user homeassistant, at port 1883")?;
        self.key("password_hash", Some(hash), "");
        self.line("subscribe = [\"#\"]\npublish = [\"#\"]\ncommands = true # for the points that are listed as writable");
        Ok(())
    }

    pub fn status_page(&mut self, is_on: bool) -> io::Result<()> {
        self.table("The status page, /metrics and /healthz.", "http", is_on);
        self.key("listen", is_on.then_some("0.0.0.0:8080"), "127.0.0.1:8080");
        if is_on {
            let hash = self.new_password("Password of the status page, over HTTPS at port 8080")?;
            self.line(format!("password_hash = {hash:?} # from `ampgate hash-password`"));
            self.key("cert_file", Some(CERTIFICATE_FILE), "");
            self.key("key_file", Some(KEY_FILE), "");
        }
        Ok(())
    }
}

/// `name`, with a number if it is taken.
fn unused(name: &str, taken: &mut Vec<String>) -> String {
    let numbered = (2..=taken.len() + 2).map(|number| format!("{name}-{number}"));
    let mut candidates = std::iter::once(name.to_owned()).chain(numbered);
    let free = candidates.find(|it| !taken.contains(it)).unwrap_or_default();
    taken.push(free.clone());
    free
}

/// TOML reads a JSON string, if DEL is escaped too.
fn quoted(text: impl std::fmt::Display) -> String {
    serde_json::Value::from(text.to_string()).to_string().replace('\x7F', "\\u007F")
}
