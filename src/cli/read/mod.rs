//! `ampgate read`

mod raw;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::line::{self, PORT_HELP, bare_modbus, parse_port};
use super::output::{Format, Printer, Row};
use super::{Failure, block_on, parse_duration};
use crate::clock;
use crate::config::profile::{Protocol, Register, Table};
use crate::config::{Bus, Device, Port};
use crate::field::{self, Fault, FaultLog, Heard, Origin, Sink, Traffic, driver};
use crate::model::{Point, Raw, Uptime, Values};

/// A device that is only heard has said all that it says when nothing new comes for this long.
const SETTLED: Duration = Duration::from_millis(2500);
const CHECK: Duration = Duration::from_millis(20);
const MAX_REGISTERS: usize = 2000;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, help = PORT_HELP, value_parser = parse_port)]
    port: Port,
    #[command(flatten)]
    line: line::Options,
    /// Print Modbus registers as words, with each way to decode them
    #[arg(long)]
    raw: bool,
    /// In place of a profile: zero-based addresses, as 587 or 500-540. Implies --raw
    #[arg(long, value_name = "FROM-TO", value_parser = parse_range)]
    #[arg(required_unless_present = "profile", conflicts_with = "profile")]
    registers: Option<RangeInclusive<u16>>,
    /// The table of --registers
    #[arg(long, default_value = "holding", requires = "registers")]
    table: Table,
    /// Give up if the device has said nothing after this time
    #[arg(long, value_name = "TIME", default_value = "8s", value_parser = parse_duration)]
    wait: Duration,
    #[command(flatten)]
    format: Format,
}

fn parse_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let address = |text: &str| match text.trim().to_lowercase().strip_prefix("0x") {
        Some(hex) => u16::from_str_radix(hex, 16).ok(),
        None => text.trim().parse().ok(),
    };
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    let range = address(from).zip(address(to)).map(|(from, to)| from..=to);
    range.filter(|range| (1..=MAX_REGISTERS).contains(&range.len())).ok_or_else(|| {
        format!("expected up to {MAX_REGISTERS} addresses from 0 to 65535, as in 500-540")
    })
}

/// The newest value of each point of one message.
struct Latest {
    points: Arc<[Point]>,
    values: Vec<Values>,
    time: Option<SystemTime>,
}

struct Progress {
    /// When the device last told us something that we did not have.
    last_news: Cell<Option<Uptime>>,
    is_complete: Cell<bool>,
}

struct Collecting<'a> {
    progress: &'a Progress,
    /// We ask for each message that is expected, and the device can have no other.
    can_complete: bool,
    messages: BTreeMap<Origin, Latest>,
    words: BTreeMap<Register, u16>,
    faults: FaultLog,
}

impl Sink for Collecting<'_> {
    fn message(&mut self, heard: Heard<'_>, now: Uptime) {
        self.expect(heard.origin, heard.points);
        let Some(latest) = self.messages.get_mut(&heard.origin) else { return };
        latest.time = Some(SystemTime::now());
        for (kept, raw) in
            latest.values.iter_mut().zip(heard.values.iter()).filter(|it| it.1 != Raw::Absent)
        {
            if std::mem::replace(kept, Values::from_iter([raw])) == Values::default() {
                self.progress.last_news.set(Some(now));
            }
        }
        let has_all = self.messages.values().all(|latest| latest.time.is_some());
        self.progress.is_complete.set(self.can_complete && has_all);
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        // Another master reads what it likes, in its own time.
        self.can_complete &= fault != Fault::OtherMaster;
        self.faults.record(fault, now);
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        if self.messages.get(&origin).is_none_or(|latest| latest.points != *points) {
            let values = vec![Values::default(); points.len()];
            self.messages.insert(origin, Latest { points: points.clone(), values, time: None });
        }
    }

    fn traffic(&mut self, traffic: Traffic<'_>) {
        let Traffic::Registers(read, words) = traffic else { return };
        for (register, &word) in read.registers().zip(words) {
            if self.words.insert(register, word).is_none() {
                self.progress.last_news.set(Some(clock::now()));
            }
        }
    }
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let device = match (args.line.device(&args.port)?, args.registers.clone()) {
        (Some(device), _) => device,
        (None, range) => {
            args.line.apply(bare_modbus(args.table, range.into_iter().flatten())?, &args.port)?
        }
    };
    let (bus, profile) = (args.line.bus(&args.port, Some(&device)), device.profile.clone());
    let is_modbus = profile.protocol.modbus().is_some();
    if args.raw && !is_modbus {
        return Err(Failure::Usage(
            "--raw is for Modbus; `ampgate record` shows any bus's bytes".into(),
        ));
    }
    let is_asked_for_all = !matches!(profile.protocol, Protocol::Pylontech(_))
        && profile.spoken().iter().all(|spec| profile.is_polled(spec));
    let progress = Progress { last_news: Cell::new(None), is_complete: Cell::new(false) };
    let mut sink = Collecting {
        progress: &progress,
        can_complete: is_asked_for_all && !bus.listen_only,
        messages: BTreeMap::new(),
        words: BTreeMap::new(),
        faults: FaultLog::new(&bus.name),
    };
    if !matches!(profile.protocol, Protocol::SunSpec(_)) {
        for message in 0..profile.spoken().len() {
            sink.expect(Origin { device: 0, message, part: 0 }, &Arc::default());
        }
    }
    block_on(async {
        let outcome = collect(&bus, device, args.wait, &mut sink).await;
        outcome.map_err(|error| {
            io::Error::other(format!("{}: {error}; `ampgate doctor` can tell why", bus.port))
        })
    })?;
    if args.raw || args.registers.is_some() {
        return Ok(raw::print(&sink.words, args.format)?);
    }
    let rows = sink.messages.iter().flat_map(|(origin, latest)| {
        let spec = &profile.messages[origin.message];
        let values = latest.points.iter().zip(&latest.values);
        values.filter_map(move |(point, value)| {
            Row::heard(latest.time, spec, point, value.iter().next()?)
        })
    });
    Ok(Printer::new(args.format).print(rows)?)
}

async fn collect(
    bus: &Bus,
    device: Device,
    wait: Duration,
    sink: &mut Collecting<'_>,
) -> io::Result<()> {
    // Long enough for a request to time out, and for its retry.
    let patience = 3 * device.timeout(bus) + device.gap;
    let settled = if sink.can_complete { SETTLED.max(patience) } else { SETTLED };
    let mut machine = field::machine(bus, &[(0, device)]).ok_or(io::ErrorKind::Unsupported)?;
    let mut connection = driver::open(bus).await?;
    let (progress, give_up) = (sink.progress, clock::now() + wait.max(patience));
    let finished = async {
        let end = || progress.last_news.get().map_or(give_up, |last| last + settled);
        while !progress.is_complete.get() && clock::now() < end() {
            tokio::time::sleep(CHECK).await;
        }
    };
    tokio::select! {
        biased;
        Err(error) = connection.serve(machine.as_mut(), sink) => return Err(error),
        () = finished => {}
    }
    if sink.messages.values().all(|latest| latest.time.is_none()) {
        return Err(io::Error::other("got no reading"));
    }
    Ok(())
}
