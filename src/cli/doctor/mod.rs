//! `ampgate doctor`

mod examination;
mod trial;

use std::cell::Cell;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use examination::Examination;
use serde::Serialize;

use super::line::{self, PORT_HELP, bare_modbus, load_device, parse_port};
use super::output::{Format, print_json};
use super::{Failure, block_on};
use crate::config::{self, Bus, Device, Port};
use crate::field::doctor::Finding;
use crate::observe::printable;
use crate::profile::Table;

#[derive(clap::Args)]
pub struct Args {
    /// Examine every device of this configuration [default: /etc/ampgate/ampgate.toml]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["port", "line"])]
    config: Option<PathBuf>,
    #[arg(long, help = PORT_HELP, value_parser = parse_port)]
    port: Option<Port>,
    #[command(flatten)]
    line: line::Options,
    /// Do not try other speeds, parities and addresses
    #[arg(long)]
    no_scan: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Verdict<'a> {
    port: String,
    device: &'a str,
    #[serde(flatten)]
    finding: &'a Finding,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let targets = targets(args)?;
    block_on(async {
        let mut failing = 0;
        // A master that polls seldom may be silent when the next device on its bus has its turn.
        let mut taken: Vec<(&Port, Finding)> = Vec::new();
        for (bus, device) in &targets {
            // An answer from a neighbour on the bus does not mean that this device's address is wrong.
            let neighbours = targets.iter().filter(|(other, _)| other.port == bus.port);
            let examination = Examination {
                bus,
                device,
                known_addresses: neighbours.map(|(_, other)| other.address()).collect(),
                has_profile: args.port.is_none() || args.line.profile.is_some(),
                scans: !args.no_scan,
                has_heard_bytes: Cell::new(false),
            };
            let finding = match taken.iter().find(|(port, _)| **port == bus.port) {
                Some((_, finding)) => finding.clone(),
                None => examination.run().await,
            };
            if finding.is_second_master() {
                taken.push((&bus.port, finding.clone()));
            }
            failing += usize::from(!finding.is_good());
            print(
                &Verdict { port: bus.port.to_string(), device: &device.name, finding: &finding },
                args.format,
            )?;
        }
        match failing {
            0 => Ok(()),
            _ => Err(io::Error::other(format!(
                "{failing} of {} device(s) cannot be read as set up",
                targets.len()
            ))),
        }
    })
}

fn targets(args: &Args) -> Result<Vec<(Bus, Device)>, Failure> {
    let Some(port) = &args.port else {
        if args.line.profile.is_some() {
            return Err(Failure::Usage("--profile needs --port".into()));
        }
        let config = crate::manage::loading::load(
            args.config.as_deref().unwrap_or(Path::new(config::DEFAULT_PATH)),
        )?
        .0;
        if config.devices.iter().all(|device| device.bus.is_none()) {
            return Err(Failure::Usage(
                "the configuration has no [[device]] on a bus; name a bus with --port".into(),
            ));
        }
        let on_its_bus = |device: &Device| {
            Some((
                config.buses[device.bus?].clone(),
                Device { keep_alive: false, ..device.clone() },
            ))
        };
        return Ok(config.devices.iter().filter_map(on_its_bus).collect());
    };
    let device = match args.line.device(port)? {
        Some(device) => device,
        None if port.is_can() => {
            Device { name: "device".into(), ..load_device("pylontech-can", None, port)? }
        }
        None => args.line.apply(bare_modbus(Table::Holding, 0..2)?, port)?,
    };
    Ok(vec![(args.line.bus(port, Some(&device)), device)])
}

fn print(verdict: &Verdict<'_>, format: Format) -> io::Result<()> {
    if format.json {
        return print_json(verdict);
    }
    let Verdict { port, device, finding: Finding { name, what, next } } = verdict;
    let mut out = io::stdout().lock();
    writeln!(out, "{} on {}: {name}", printable(device), printable(port))?;
    [what, next]
        .iter()
        .filter(|it| !it.is_empty())
        .try_for_each(|it| writeln!(out, "  {}", printable(it)))
}
