//! Each step is a command's payload, or a part of the journal that an earlier run left. The device
//! does all that it is told, and must never be told a value outside the site's limits.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use prost::Message;

use super::spool::folder;
use super::{Reached, Target, script};
use crate::config::Config;
use crate::control::{Control, Done, Output, Source};
use crate::field::requests::{BusResponse, Readback, Task};
use crate::model::{
    Action, Anchor, Assignment, Command, CommandResult, CommandStatus, Moment, PointValue, RunId,
    Uptime,
};
use crate::storage::simulated::SimulatedDisk;
use crate::wire::command::Encoding;
use crate::wire::proto;

/// Commands as JSON and as protobuf, and the stored leases, schedules and audit trail.
pub const COMMANDS: Target = Target { run, seeds, heap_mib: 16 };

const SOURCES: [(u8, Source); 4] = [
    (b'j', Source::UplinkJson),
    (b'J', Source::SiteJson),
    (b'p', Source::Uplink),
    (b'P', Source::Site),
];
const WAIT: u8 = b'w';
/// The inverter's export limit.
const LIMIT_REGISTER: u16 = 13073;
const MAX_WATTS: i32 = 5000;
/// 2026-03-01T12:00:00Z
const BOOT_UNIX_MS: i64 = 1_772_366_400_000;
const MAX_TURNS: usize = 10_000;

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let text = format!(
        "gateway.id = 'home'
        uplink.url = 'mqtt://broker'
        bus = [{{ name = 'b', port = 'p' }}, {{ name = 'rs485', port = 'q' }}]
        [[device]]
        name = 'inverter'
        bus = 'rs485'
        profile = 'sungrow-sh'
        writable = ['battery_mode', {{ point = 'power_limit', max = {MAX_WATTS} }}]
        [[device]]
        name = 'pcs'
        bus = 'b'
        profile = 'pcs'
        writable = [{{ point = 'power_limit', max = {MAX_WATTS} }}]"
    );
    Config::parse(&crate::source::Source::new("fuzz", "", text)).unwrap()
});

fn source_of(letter: u8) -> Option<Source> {
    SOURCES.iter().find(|(known, _)| *known == letter).map(|&(_, source)| source)
}

fn run(input: &[u8]) -> Reached {
    let (steps, disk) = (script::parse(input).1, SimulatedDisk::default());
    folder::write(&steps, |_| &disk);
    let mut gateway = Gateway::start(&disk);
    for (letter, bytes) in steps {
        if let Some(source) = source_of(letter) {
            gateway.receive(bytes, source);
        } else if letter == WAIT {
            gateway.pass(script::pause(bytes));
        }
    }
    gateway.control.status(gateway.now);
    gateway.control.schedules();
    gateway.control.audit();
    gateway.has_applied
}

struct Gateway<'a> {
    disk: &'a SimulatedDisk,
    control: Control,
    now: Uptime,
    /// Only then is every value one that was judged by today's limits.
    had_no_journal: bool,
    has_applied: bool,
    /// The inverter's registers that have been written. The others hold 1.
    registers: BTreeMap<u16, u16>,
}

fn clock(now: Uptime) -> Moment {
    Moment::new(&[1], Anchor { boot_unix_ms: BOOT_UNIX_MS, trusted: true }, now.as_millis())
}

impl<'a> Gateway<'a> {
    fn start(disk: &'a SimulatedDisk) -> Self {
        let (now, had_no_journal) = (Uptime::ZERO, disk.sizes().is_empty());
        let control = Control::new(&CONFIG, RunId(1), clock(now), now);
        let registers = BTreeMap::new();
        let mut gateway =
            Self { disk, control, now, had_no_journal, has_applied: false, registers };
        gateway.pass(Duration::ZERO);
        gateway
    }

    fn receive(&mut self, payload: &[u8], source: Source) {
        if let (Encoding::Json, Ok(command)) =
            (source.encoding(), source.encoding().command(payload))
        {
            assert_others_read_the_same(payload, &command);
        }
        self.control.receive(payload, source, false, self.now);
        self.pass(Duration::ZERO);
    }

    fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        for _ in 0..MAX_TURNS {
            if !self.work() {
                if self.now == end {
                    return;
                }
                self.now = self.control.deadline().map_or(end, |at| at.clamp(self.now, end));
            }
        }
        panic!("control spins");
    }

    /// False if there was nothing to do.
    fn work(&mut self) -> bool {
        match self.control.poll::<Done>(clock(self.now), self.now) {
            Some(Output::Disk(job)) => self.control.handle_done(job.run(self.disk), self.now),
            Some(Output::BusRequest(_, request)) => {
                let response = self.perform(request.task);
                self.control.handle_response(request.ticket, response, self.now);
            }
            Some(Output::Notice((_, result))) => self.check(&result),
            None => {
                let Some((_, result)) = self.control.next_result(self.now) else { return false };
                self.check(&result);
                self.control.confirm_result(self.now);
            }
        }
        true
    }

    fn perform(&mut self, task: Task) -> BusResponse {
        let watts = match task {
            Task::Frame { payload, .. } => i32::from_le_bytes(*payload.first_chunk().unwrap()),
            Task::Write { address, words, .. } => {
                self.registers.insert(address, words[0]);
                if address == LIMIT_REGISTER { words[0].into() } else { 0 }
            }
            Task::Read { point, .. } => {
                let mut settings = CONFIG.devices[0].profile.settings.iter();
                let field = settings.find(|it| it.point.name == point).unwrap().field.clone();
                let word = self.registers.get(&field.registers[0].address).unwrap_or(&1);
                let content = Some((word.to_be_bytes().into(), 0));
                return BusResponse::Read(Box::new(Readback { field, content }));
            }
        };
        assert!((0..=MAX_WATTS).contains(&watts) || !self.had_no_journal, "{watts} W");
        BusResponse::Done
    }

    fn check(&mut self, result: &CommandResult) {
        let json: serde_json::Value =
            serde_json::from_slice(&Encoding::Json.result(result)).unwrap();
        let protobuf = proto::CommandResult::decode(Encoding::Protobuf.result(result)).unwrap();
        assert_eq!((json["id"].as_str(), &protobuf.id), (Some(&*result.id), &result.id));
        self.has_applied |= result.status == CommandStatus::Applied;
    }
}

/// Our decimals are exact, so a reader of doubles must come close to them.
fn assert_others_read_the_same(payload: &[u8], command: &Command) {
    let Ok(theirs) = serde_json::from_slice::<serde_json::Value>(payload) else { return };
    assert_eq!([&theirs["id"], &theirs["device"]], [&command.id, &command.device]);
    let assert_same = |ours: &[Assignment], theirs: &serde_json::Value| {
        for Assignment { point, value } in ours {
            let theirs =
                theirs.get("value").filter(|it| !it.is_null()).unwrap_or(&theirs["values"][point]);
            match (value, theirs.as_f64()) {
                _ if theirs.is_boolean() => assert_eq!(value.as_boolean(), theirs.as_bool()),
                (PointValue::Label(label), _) => assert_eq!(theirs, label),
                (PointValue::Number(ours), Some(theirs)) => {
                    assert!((ours.as_f64() - theirs).abs() <= theirs.abs() * 1e-9, "{command:?}");
                }
                (PointValue::Number(_), None) => panic!("{theirs} is no number: {command:?}"),
            }
        }
    };
    match &command.action {
        Action::Set(values) => assert_same(values, &theirs),
        Action::Release(point) => assert_eq!(theirs["point"].as_str(), point.as_deref()),
        Action::Schedule(schedule) => {
            for (index, slot) in schedule.slots.iter().enumerate() {
                assert_same(&slot.values, &theirs["slots"][index]);
            }
        }
    }
}

/// Several values, a mode, a release and a schedule, each as JSON and as protobuf.
fn inverter_seeds() -> Vec<(u8, Vec<u8>)> {
    let json = |members: &str| format!(r#"{{"device":"inverter",{members}}}"#).into_bytes();
    let values = vec![
        proto::PointValue { point: "power_limit".into(), value: Some(900.0), label: String::new() },
        proto::PointValue { point: "battery_mode".into(), value: None, label: "charge".into() },
    ];
    let base = |id: &str| proto::Command {
        id: id.into(),
        device: "inverter".into(),
        ttl_ms: 30_000,
        ..proto::Command::default()
    };
    let slot = proto::schedule::Slot {
        start_ms: BOOT_UNIX_MS,
        duration_ms: 60_000,
        values: values.clone(),
    };
    let schedule = Some(proto::Schedule { version: 2, randomize_ms: 10, slots: vec![slot] });
    vec![
        (b'J', json(r#""id":"f","values":{"battery_mode":"hold","power_limit":1e2},"ttl":"9s""#)),
        (b'J', json(r#""id":"g","point":"battery_mode","release":true,"ttl":"9s""#)),
        (
            b'j',
            json(
                r#""id":"h","version":1,"randomize":"5ms","slots":[
                {"start":"2026-03-01T12:00:00Z","duration":"2s","values":{"battery_mode":"charge"}},
                {"start":"2026-03-01T12:00:02Z","duration":"3h","values":{"battery_mode":2}}]"#,
            ),
        ),
        (b'P', proto::Command { values, ..base("i") }.encode_to_vec()),
        (b'P', proto::Command { release: true, ..base("j") }.encode_to_vec()),
        (b'P', proto::Command { schedule, ..base("k") }.encode_to_vec()),
    ]
}

fn seeds() -> Vec<Vec<u8>> {
    let json = |members: &str| {
        format!(r#"{{"device":"pcs","point":"power_limit",{members}}}"#).into_bytes()
    };
    let protobuf = |id: &str, ttl_ms| {
        let command = proto::Command {
            id: id.into(),
            device: "pcs".into(),
            point: "power_limit".into(),
            value: Some(1500.0),
            expires_ms: BOOT_UNIX_MS + 60_000,
            hold_ms: 10_000,
            issued_ms: BOOT_UNIX_MS,
            ttl_ms,
            ..proto::Command::default()
        };
        command.encode_to_vec()
    };
    let payloads = [
        json(
            r#""id":"a","value":1.5e3,"expires":"2026-03-01T13:01:00+01:00","issued":"2026-03-01T12:00:00.000Z""#,
        ),
        json(r#""id":"b\u00e9","value":1,"ttl":"30s","hold":"1m 0.5s","expires":null"#),
        protobuf("c", 0),
        protobuf("d", 30_000),
    ];
    let mut seeds = Vec::new();
    let letters = SOURCES.iter().map(|&(letter, _)| letter);
    for (letter, payload) in letters.zip(payloads).chain(inverter_seeds()) {
        let Some(source) = source_of(letter) else { continue };
        let mut seed = Vec::new();
        script::push(&mut seed, letter, &payload);
        script::push(&mut seed, WAIT, &[100]);
        seeds.push(seed);

        // The same after a crash, with a lease still held.
        let (disk, mut seed) = (SimulatedDisk::default(), Vec::new());
        Gateway::start(&disk).receive(&payload, source);
        folder::describe(&disk, &mut seed);
        script::push(&mut seed, b'J', &json(r#""id":"e","value":7,"ttl":"1m""#));
        script::push(&mut seed, letter, &payload);
        script::push(&mut seed, WAIT, &[200]);
        seeds.push(seed);
    }
    seeds
}
