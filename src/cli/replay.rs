//! `ampgate replay`

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::line::{load_device, parse_address, with_variant};
use super::output::{Format, Printer, Row};
use super::{Failure, in_file};
use crate::config::{Bus, Device, Port};
use crate::field::protocol::can::Decoder;
use crate::field::protocol::can::log::Log;
use crate::field::{self, Fault, FaultLog, Sample, Sink};
use crate::model::{Date, MAX_UNIX_MS, Uptime};
use crate::profile::{Profile, Transport};

const MAX_LOG_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// A built-in profile's name, or the path of a .toml or .dbc file
    #[arg(long)]
    profile: String,
    /// The device's address, such as its Modbus unit or its first Pylontech module [default: the profile's]
    #[arg(long, value_name = "N", value_parser = parse_address)]
    address: Option<u8>,
    /// Which of the profile's variants the device is [default: what it shows itself to be]
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// For a CAN profile a candump, Vector ASC, PCAN TRC or SavvyCAN CSV log; otherwise the raw bytes of the line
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
    fn message(&mut self, sample: Sample<'_>, _: Uptime) {
        let spec = &self.profile.messages[sample.origin.message];
        let values = sample.points.iter().zip(sample.values.iter());
        let time = sample.date().map(Date::to_system_time).or(self.time);
        let rows = values.filter_map(|(point, raw)| Row::from_values(time, spec, point, raw));
        self.messages += 1;
        self.error = self.error.take().or(self.printer.print(rows).err());
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.faults.record(fault, now);
    }
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let device = load_device(&args.profile, args.address, &Port::Tcp(String::new()))?;
    let devices = [(0, with_variant(device, args.variant.as_deref())?)];
    let profile = devices[0].1.profile.clone();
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
    let outcome = match sink.profile.protocol.spec().transport {
        Transport::Can => replay_log(file, &devices, &mut sink),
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
    // Only headers and comments hold anything but ASCII, so bad bytes there cost nothing.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let (mut decoder, mut log) = (Decoder::new(devices), Log::default());
    let line_end = if text.contains('\n') { '\n' } else { '\r' };
    for (index, line) in text.split_inclusive(line_end).enumerate() {
        match log.parse_line(line) {
            _ if sink.error.is_some() => break,
            Ok(None) => {}
            Ok(Some(logged)) => {
                let time = logged.since_1970.filter(|time| time.as_millis() <= MAX_UNIX_MS as u128);
                sink.time = time.map(|time| UNIX_EPOCH + time);
                let now = Uptime::ZERO + time.unwrap_or_default();
                decoder.decode(&logged.frame, now, sink);
            }
            Err(why) if !line.ends_with(line_end) && index > 0 => {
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
    let mut buffer = [0; 4096];
    let mut count = file.read(&mut buffer)?;
    // A Modbus capture starts with a read request, which shows its framing.
    let port = match buffer {
        [_, _, 0, 0, 0, 6, _, 3 | 4, ..] => Port::Tcp(String::new()),
        [0xA5, _, _, 0x10, 0x45, ..] => Port::Solarman { host: String::new(), serial: None },
        [_, 3 | 4, _, _, _, _, _, _, 0xAA, 0x55, ..] => Port::Udp(String::new()),
        _ => Port::Serial(PathBuf::new()),
    };
    let bus = Bus { listen_only: true, ..Bus::new("capture", port, None) };
    let Some(mut protocol) = field::bus_protocol(&bus, devices) else { return Ok(()) };
    while count > 0 && sink.error.is_none() {
        protocol.handle_bytes(&buffer[..count], Uptime::ZERO, sink);
        count = file.read(&mut buffer)?;
    }
    if sink.profile.protocol.spec().transport == Transport::Json {
        // The last line may lack its end.
        protocol.handle_bytes(b"\n", Uptime::ZERO, sink);
    }
    // The line has gone quiet for good.
    protocol.poll_transmit(Uptime::ZERO + Duration::from_hours(1), sink);
    Ok(())
}
