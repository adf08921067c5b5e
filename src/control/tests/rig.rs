//! Control in virtual time, between a simulated disk and one device.

use std::collections::BTreeMap;
use std::time::Duration;

use super::super::{Control, Done, Output, Source};
use crate::config::Config;
use crate::field::requests::{BusRequest, BusResponse, Readback, Task};
use crate::model::{Anchor, CommandResult, Moment, RunId, Uptime};
use crate::storage::Job;
use crate::storage::simulated::SimulatedDisk;

const EPOCH_MS: i64 = 1_772_366_400_000;
/// What the device holds at first, and after a reset.
pub const FACTORY: u16 = 77;
const STEP: Duration = Duration::from_millis(10);

#[expect(clippy::struct_excessive_bools, reason = "faults that a test switches on one by one")]
pub struct Rig {
    pub control: Control,
    pub config: Config,
    pub disk: SimulatedDisk,
    pub disk_hangs: bool,
    pub now: Uptime,
    pub boot: u8,
    pub clock_is_trusted: bool,
    pub registers: BTreeMap<u16, u16>,
    /// Every write that the device has seen.
    pub writes: Vec<(u16, u16)>,
    /// The payload of every frame that it has been sent.
    pub frames: Vec<Vec<u8>>,
    /// What it says in place of an answer.
    pub trouble: Option<BusResponse>,
    pub has_other_master: bool,
    pub ignores_writes: bool,
    /// How long it takes to show a write that it has acknowledged.
    pub write_delay: Duration,
    delayed_writes: Vec<(Uptime, u16, u16)>,
    pub is_too_busy_to_write: bool,
    pub is_write_only: bool,
    /// The device refuses to have this register written.
    pub read_only: Option<u16>,
    pub exponent: i8,
    /// How far the calendar is ahead of the true one.
    pub clock_error_ms: i64,
    pub results: Vec<CommandResult>,
    bus_requests: Vec<BusRequest>,
    job: Option<Job<Done>>,
    runs: u64,
}

/// `write` are further keys of the profile's, and `site` those of `writable`, if the point is.
pub fn configuration(write: &str, site: Option<&str>) -> Config {
    edited(write, site, &[])
}

/// The same, with pieces of the files' texts replaced.
pub fn edited(write: &str, site: Option<&str>, edits: &[(&str, &str)]) -> Config {
    let point = format!(
        "{{ name = 'limit', registers = [900], type = 'u16', unit = 'A', \
         write = {{ min = 0, max = 100, {write} }} }}"
    );
    let writable = site.map(|keys| format!("{{ point = 'limit', {keys} }}")).unwrap_or_default();
    parse(&point, &writable, edits)
}

pub fn with_points(points: &str, writable: &str) -> Config {
    parse(points, writable, &[])
}

#[expect(clippy::disallowed_methods, reason = "a site names its profile by a path")]
pub fn parse(points: &str, writable: &str, edits: &[(&str, &str)]) -> Config {
    let edit = |text: String| edits.iter().fold(text, |text, (from, to)| text.replace(from, to));
    let folder = tempfile::tempdir().unwrap();
    let profile =
        format!("protocol = 'modbus'\n[[message]]\nid = 1\nname = 'm'\npoints = [{points}]");
    std::fs::write(folder.path().join("p.toml"), edit(profile)).unwrap();
    let text = format!(
        "gateway.id = 'g'\nuplink.url = 'mqtt://b'\nbus = [{{ name = 'b', port = '/line' }}]\n\
         device = [{{ name = 'd', bus = 'b', profile = 'p.toml', writable = [{writable}] }}]"
    );
    Config::parse(&crate::source::Source::new("", folder.path(), edit(text))).unwrap()
}

impl Rig {
    pub fn new(write: &str, site: &str) -> Self {
        Self::with(configuration(write, Some(site)))
    }

    pub fn with(config: Config) -> Self {
        Self {
            control: Control::new(&config, RunId(0), Moment::default(), Uptime::ZERO),
            config,
            disk: SimulatedDisk::default(),
            disk_hangs: false,
            now: Uptime::ZERO,
            boot: 0,
            clock_is_trusted: true,
            registers: [(900, FACTORY)].into(),
            writes: Vec::new(),
            frames: Vec::new(),
            trouble: None,
            has_other_master: false,
            ignores_writes: false,
            write_delay: Duration::ZERO,
            delayed_writes: Vec::new(),
            is_too_busy_to_write: false,
            is_write_only: false,
            read_only: None,
            exponent: 0,
            clock_error_ms: 0,
            results: Vec::new(),
            bus_requests: Vec::new(),
            job: None,
            runs: 0,
        }
    }

    pub fn value(&self) -> u16 {
        self.registers[&900]
    }

    /// The time that is `seconds` from now, for JSON.
    pub fn date(&self, seconds: i64) -> String {
        let clock = self.clock();
        clock.at_date(clock.unix_ms + 1000 * seconds).date()
    }

    pub fn clock(&self) -> Moment {
        let anchor =
            Anchor { boot_unix_ms: EPOCH_MS + self.clock_error_ms, trusted: self.clock_is_trusted };
        Moment::new(&[self.boot], anchor, self.now.as_millis())
    }

    /// From upstream, with 30 s to live. `rest` are further members, each after a comma.
    pub fn command(&mut self, id: &str, value: u16, rest: &str) {
        let expires = self.date(30);
        self.send(
            &format!(r#""id":"{id}","value":{value},"expires":"{expires}"{rest}"#),
            Source::UplinkJson,
        );
    }

    pub fn send(&mut self, members: &str, source: Source) {
        let point = if members.contains(r#""point":"#) { "" } else { r#""point":"limit","# };
        let json = format!(r#"{{"device":"d",{point}{members}}}"#);
        self.control.receive(json.as_bytes(), source, false, self.now);
    }

    /// One thing happens: the disk's job, or else one bus request. False if there was none.
    pub fn step(&mut self) -> bool {
        while let Some(output) = self.control.poll(self.clock(), self.now) {
            match output {
                Output::Disk(job) => assert!(self.job.replace(job).is_none()),
                Output::BusRequest(_, request) => self.bus_requests.push(request),
                Output::Notice((_, result)) => self.results.push(result),
            }
        }
        if let Some(job) = self.job.take_if(|_| !self.disk_hangs) {
            let done = job.run(&self.disk);
            self.now = self.now + STEP;
            self.control.handle_done(done, self.now);
        } else if self.bus_requests.is_empty() {
            return false;
        } else {
            let BusRequest { ticket, send_by, task, is_urgent } = self.bus_requests.remove(0);
            let response = if send_by <= self.now || self.has_other_master && !is_urgent {
                BusResponse::Unsent
            } else {
                self.perform(task)
            };
            self.now = self.now + STEP;
            self.control.handle_response(ticket, response, self.now);
        }
        true
    }

    fn show_writes(&mut self) {
        let now = self.now;
        for (_, address, word) in self.delayed_writes.extract_if(.., |it| it.0 <= now) {
            self.registers.insert(address, word);
        }
    }

    fn perform(&mut self, task: Task) -> BusResponse {
        self.show_writes();
        match (task, self.trouble.clone()) {
            (_, Some(trouble)) => trouble,
            (Task::Write { .. }, _) if self.is_too_busy_to_write => {
                BusResponse::Unavailable("the device is busy".into())
            }
            (Task::Write { address, .. }, _) if self.read_only == Some(address) => {
                BusResponse::Refused("the device refuses it".into())
            }
            (Task::Write { address, words, .. }, _) => {
                for (address, word) in (address..).zip(words) {
                    self.writes.push((address, word));
                    if !self.ignores_writes {
                        self.delayed_writes.push((self.now + self.write_delay, address, word));
                    }
                }
                self.show_writes();
                BusResponse::Done
            }
            (Task::Read { point, .. }, _) => {
                let mut settings = self.config.devices[0].profile.settings.iter();
                let field = settings.find(|it| it.point.name == point).unwrap().field.clone();
                let word = |address| self.registers.get(&address).copied().unwrap_or(self.value());
                let bytes = field.registers.iter().flat_map(|it| word(it.address).to_be_bytes());
                let content = (bytes.collect(), self.exponent);
                BusResponse::Read(Box::new(Readback {
                    field,
                    content: (!self.is_write_only).then_some(content),
                }))
            }
            (Task::Frame { payload, .. }, _) => {
                self.frames.push(payload);
                BusResponse::Done
            }
        }
    }

    pub fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            if !self.step() {
                let deadline = self.control.deadline().unwrap_or(end);
                assert!(deadline > self.now);
                self.now = deadline.min(end);
            }
        }
        self.show_writes();
    }

    pub fn kill(&mut self) {
        (self.job, self.bus_requests, self.runs) = (None, Vec::new(), self.runs + 1);
        self.disk.state().has_halted = false;
        self.control = Control::new(&self.config, RunId(self.runs), self.clock(), self.now);
    }

    pub fn cut_power(&mut self, seed: u64) {
        self.disk.cut_power(&mut fastrand::Rng::with_seed(seed));
        self.boot += 1;
        self.kill();
    }

    /// Takes the results so far, each as `id status value`.
    pub fn told(&mut self) -> Vec<String> {
        let line = |CommandResult { id, status, value, .. }| {
            format!(
                "{id} {status} {}",
                value.map(|it: rust_decimal::Decimal| it.to_string()).unwrap_or_default()
            )
            .trim()
            .to_owned()
        };
        self.results.drain(..).map(line).collect()
    }
}
