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
use crate::config::{Bus, Device, Port};
use crate::field::doctor::Coverage;
use crate::field::protocol::modbus::sunspec::search_time;
use crate::field::{self, Fault, FaultLog, Origin, Sample, Sink, Traffic, VariantStatus, driver};
use crate::model::{Date, Point, Raw, Uptime, Values};
use crate::profile::{Read, Register, Table};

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
    let number = |text: &str| match text.trim().to_lowercase().strip_prefix("0x") {
        Some(hex) => u32::from_str_radix(hex, 16).ok(),
        None => text.trim().parse().ok(),
    };
    let (from, to) = text.split_once(['-', '–']).unwrap_or((text, text));
    for (first, table) in [(300_001, Table::Input), (400_001, Table::Holding)] {
        if let Some(address @ ..=65_535) = number(from).and_then(|it| it.checked_sub(first)) {
            return Err(format!(
                "addresses are zero-based, so a manual's {} is --table {table} --registers {address}",
                address + first
            ));
        }
    }
    let address = |text| u16::try_from(number(text)?).ok();
    let range = address(from).zip(address(to)).map(|(from, to)| from..=to);
    range.filter(|range| (1..=MAX_REGISTERS).contains(&range.len())).ok_or_else(|| {
        format!("expected the first and the last of up to {MAX_REGISTERS} addresses from 0 to 65535, as in 500-540")
    })
}

/// The newest value of each point of one message.
struct Latest {
    points: Arc<[Point]>,
    values: Vec<Values>,
    time: Option<SystemTime>,
}

struct Collecting<'a> {
    coverage: Coverage,
    /// When to stop.
    end: &'a Cell<Uptime>,
    messages: BTreeMap<Origin, Latest>,
    words: BTreeMap<Register, u16>,
    faults: FaultLog,
}

impl Collecting<'_> {
    fn follow_coverage(&self) {
        self.end.set(self.coverage.settled_at().unwrap_or(self.end.get()));
    }
}

impl Sink for Collecting<'_> {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        if self.messages.get(&sample.origin).is_none_or(|latest| latest.points != *sample.points) {
            let values = vec![Values::default(); sample.points.len()];
            self.messages.insert(
                sample.origin,
                Latest { points: sample.points.clone(), values, time: None },
            );
        }
        let Some(latest) = self.messages.get_mut(&sample.origin) else { return };
        latest.time = Some(sample.date().map_or_else(SystemTime::now, Date::to_system_time));
        for (kept, raw) in
            latest.values.iter_mut().zip(sample.values.iter()).filter(|it| it.1 != Raw::Absent)
        {
            *kept = Values::from_iter([raw]);
        }
        self.coverage.handle_message(sample, now);
        self.follow_coverage();
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.faults.record(fault, now);
        self.coverage.handle_fault(fault, now);
        self.follow_coverage();
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.coverage.handle_expected(origin, points);
    }

    fn variant(&mut self, _: usize, status: &VariantStatus) {
        self.coverage.handle_variant(status);
        self.follow_coverage();
    }

    fn traffic(&mut self, traffic: Traffic<'_>) {
        let Traffic::Registers(read, words) = traffic else { return };
        self.words.extend(read.registers().zip(words.iter().copied()));
        self.coverage.handle_traffic(traffic, clock::now());
        self.follow_coverage();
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
    let end = Cell::new(Uptime::ZERO);
    let mut sink = Collecting {
        coverage: Coverage::new(&bus, &device),
        end: &end,
        messages: BTreeMap::new(),
        words: BTreeMap::new(),
        faults: FaultLog::new(&bus.name),
    };
    let first = args.registers.as_ref().map(|range| Read::new(args.table, *range.start(), 1));
    let hint = first.map_or("", Read::numbering_hint);
    block_on(async {
        let outcome = collect(&bus, device, args.wait, &mut sink).await;
        outcome.map_err(|error| {
            io::Error::other(format!("{}: {error}{hint}; `ampgate doctor` can tell why", bus.port))
        })
    })?;
    if !sink.coverage.has_essentials()
        && let Some(missing) = sink.coverage.missing()
    {
        log::warn!("these points are missing: {missing}");
    }
    if args.registers.is_none() && sink.coverage.has_no_values() {
        log::warn!("the device has no value for any point; it may be starting or asleep");
    }
    if !hint.is_empty() && sink.words.values().all(|&word| matches!(word, 0 | u16::MAX)) {
        log::warn!("these registers are all empty{hint}");
    }
    if args.raw || args.registers.is_some() {
        return Ok(raw::print(&sink.words, args.format)?);
    }
    let rows = sink.messages.iter().flat_map(|(origin, latest)| {
        let spec = &profile.messages[origin.message];
        let values = latest.points.iter().zip(&latest.values);
        values.filter_map(move |(point, value)| {
            Row::from_values(latest.time, spec, point, value.iter().next()?)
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
    let least_wait = 3 * device.timeout(bus) + device.gap;
    let least_wait = bus.listen_first + least_wait + search_time(bus, &device);
    let least_wait = least_wait + device.profile.protocol.spec().pause;
    let mut protocol =
        field::bus_protocol(bus, &[(0, device)]).ok_or(io::ErrorKind::Unsupported)?;
    let mut connection = driver::open(bus).await?;
    let end = sink.end;
    end.set(clock::now() + wait.max(least_wait));
    let finished = async {
        while clock::now() < end.get() {
            tokio::time::sleep(CHECK).await;
        }
    };
    tokio::select! {
        biased;
        Err(error) = connection.serve_again(bus, protocol.as_mut(), sink) => return Err(error),
        () = finished => {}
    }
    if sink.messages.is_empty() {
        return Err(io::Error::other("got no reading"));
    }
    Ok(())
}
