//! `ampgate replay`

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::output::{Format, Printer, Row};
use super::{Failure, in_file};
use crate::config::profile::{self, Profile, Protocol};
use crate::config::{Bus, Device, Port, decode_text};
use crate::field::can::candump;
use crate::field::payload::ById;
use crate::field::{self, Fault, FaultLog, Heard, Sink};
use crate::model::{MAX_UNIX_MS, Uptime};

const MAX_LOG_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// A built-in profile's name, or the path of a .toml file
    #[arg(long)]
    profile: String,
    /// A candump log for a CAN profile; otherwise the raw bytes of the line
    capture: PathBuf,
    #[command(flatten)]
    format: Format,
}

/// Prints each message, also those that the gateway would hold back as unchanged.
struct Printing {
    profile: Arc<Profile>,
    printer: Printer,
    faults: FaultLog,
    time: Option<SystemTime>,
    messages: u64,
    error: Option<io::Error>,
}

impl Sink for Printing {
    fn message(&mut self, heard: Heard<'_>, _: Uptime) {
        let spec = &self.profile.messages[heard.origin.message];
        let rows = heard.points.iter().zip(heard.values.iter()).filter_map(|(point, raw)| {
            Some(Row {
                time: self.time,
                time_trusted: true,
                identity: None,
                topic: &spec.topic,
                device: None,
                message: &spec.name,
                point: &point.name,
                value: point.value(raw)?,
                unit: Some(point.unit.as_str()).filter(|unit| !unit.is_empty()),
                label: point.label(raw),
            })
        });
        self.messages += 1;
        self.error = self.error.take().or(self.printer.print(rows).err());
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.faults.record(fault, now);
    }
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let profile = Arc::new(profile::load(&args.profile, Path::new(""))?);
    let devices = [(0, Device::new("device", profile.clone()))];
    let faults = FaultLog::new(&args.capture.display().to_string());
    let mut sink = Printing {
        profile,
        printer: Printer::new(args.format),
        faults,
        time: None,
        messages: 0,
        error: None,
    };
    let file = File::open(&args.capture).map_err(|error| in_file(&args.capture, error))?;
    let outcome = match sink.profile.protocol {
        Protocol::Can => replay_log(file, &devices, &mut sink),
        _ => replay_bytes(file, &devices, &mut sink),
    };
    sink.error.take().map_or(Ok(()), Err)?;
    outcome.map_err(|error| in_file(&args.capture, error))?;
    sink.faults.log_totals();
    match sink.messages {
        0 => {
            Err(in_file(&args.capture, format!("found no message of the profile {}", args.profile))
                .into())
        }
        _ => Ok(()),
    }
}

fn replay_log(file: File, devices: &[(usize, Device)], sink: &mut Printing) -> io::Result<()> {
    let mut bytes = Vec::new();
    if file.take(MAX_LOG_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_LOG_BYTES {
        return Err(io::Error::other("a log may have at most 1 GiB; split it"));
    }
    let mut decoder = ById::new(devices);
    for (index, line) in decode_text(bytes).split_inclusive('\n').enumerate() {
        match candump::parse_line(line) {
            _ if sink.error.is_some() => break,
            Ok(None) => {}
            Ok(Some(logged)) => {
                let time = logged.since_1970.filter(|time| time.as_millis() <= MAX_UNIX_MS as u128);
                sink.time = time.map(|time| UNIX_EPOCH + time);
                decoder.decode(logged.frame.id, &logged.frame.data, Uptime::ZERO, sink);
            }
            Err(why) if !line.ends_with('\n') && index > 0 => {
                log::warn!("the last line, {}, is cut: {why}", index + 1)
            }
            Err(why) => return Err(io::Error::other(format!("line {}: {why}", index + 1))),
        }
    }
    Ok(())
}

fn replay_bytes(
    mut file: File,
    devices: &[(usize, Device)],
    sink: &mut Printing,
) -> io::Result<()> {
    let mut bus = Bus::new("capture", Port::Serial(PathBuf::new()), None);
    bus.listen_only = true;
    let Some(mut machine) = field::machine(&bus, devices) else { return Ok(()) };
    let mut buffer = [0; 4096];
    while let (count @ 1.., None) = (file.read(&mut buffer)?, &sink.error) {
        machine.handle_bytes(&buffer[..count], Uptime::ZERO, sink);
    }
    // The line has gone quiet for good.
    machine.poll_transmit(Uptime::ZERO + Duration::from_hours(1), sink);
    Ok(())
}
