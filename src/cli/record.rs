//! `ampgate record`

use std::cell::Cell;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::Notify;

use super::line::{self, PORT_HELP, parse_port};
use super::{Failure, block_on, in_file, parse_duration, stop_after};
use crate::config::Port;
use crate::field::protocol::can::SlcanProtocol;
use crate::field::{self, BusProtocol, Fault, Sample, Sink, Traffic, capture, driver};
use crate::model::Uptime;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, help = PORT_HELP, value_parser = parse_port)]
    port: Port,
    #[command(flatten)]
    line: line::Options,
    /// Stop after this time, and not only at Ctrl-C
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// A new file, for a candump log or the line's raw bytes [default: stdout]
    file: Option<PathBuf>,
}

struct Recording<'a> {
    out: Box<dyn Write>,
    /// What the log calls the bus, if it is CAN.
    interface: Option<&'a str>,
    /// For a terminal, which raw bytes would upset.
    as_hex: bool,
    bytes: usize,
    error: &'a Cell<Option<io::Error>>,
    failed: &'a Notify,
}

impl Sink for Recording<'_> {
    fn message(&mut self, _: Sample<'_>, _: Uptime) {}

    fn fault(&mut self, _: Fault, _: Uptime) {}

    fn traffic(&mut self, traffic: Traffic<'_>) {
        let bytes = match (traffic, self.interface) {
            (Traffic::Sent(bytes), None) if self.as_hex => format!("> {bytes:02X?}\n").into_bytes(),
            (Traffic::Received(bytes), None) if self.as_hex => {
                format!("< {bytes:02X?}\n").into_bytes()
            }
            _ => {
                let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                capture::to_bytes(traffic, self.interface, time).into_owned()
            }
        };
        self.bytes += bytes.len();
        if let Err(error) = self.out.write_all(&bytes).and_then(|()| self.out.flush()) {
            self.error.set(Some(error));
            self.failed.notify_one();
        }
    }
}

/// For a line whose protocol we were not told.
struct ListenOnly;

impl BusProtocol for ListenOnly {
    fn handle_open(&mut self) {}

    fn handle_bytes(&mut self, _: &[u8], _: Uptime, _: &mut dyn Sink) {}

    fn poll_transmit(&mut self, _: Uptime, _: &mut dyn Sink) -> Option<Vec<u8>> {
        None
    }

    fn deadline(&self) -> Option<Uptime> {
        None
    }
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let device = args.line.device(&args.port)?;
    let bus = args.line.bus(&args.port, device.as_ref());
    let mut protocol = match device.and_then(|device| field::bus_protocol(&bus, &[(0, device)])) {
        Some(protocol) => protocol,
        None if bus.port.is_can() => Box::new(SlcanProtocol::new(&bus, &[])),
        None if bus.port.is_modbus_server() => {
            let why = format!("{} answers only those who ask; give --profile", bus.port);
            return Err(Failure::Usage(why));
        }
        None => Box::new(ListenOnly),
    };
    let on_port = |error| io::Error::other(format!("{}: {error}", bus.port));
    let (error, failed) = (Cell::new(None), Notify::new());
    block_on(async {
        let mut connection = driver::open(&bus).await.map_err(on_port)?;
        let mut sink = Recording {
            out: match &args.file {
                Some(path) => {
                    Box::new(File::create_new(path).map_err(|error| in_file(path, error))?)
                }
                None => Box::new(io::stdout()),
            },
            interface: capture::interface(&bus.port),
            as_hex: args.file.is_none() && io::stdout().is_terminal(),
            bytes: 0,
            error: &error,
            failed: &failed,
        };
        let stop = stop_after(args.duration)?;
        log::info!("recording {}", bus.port);
        tokio::select! {
            Err(error) = connection.serve(protocol.as_mut(), &mut sink) => return Err(on_port(error)),
            () = failed.notified() => {}
            () = stop => {}
        }
        error.take().map_or(Ok(()), Err)?;
        if sink.bytes == 0 {
            return Err(on_port(io::Error::other(
                "nothing arrived; `ampgate doctor` can tell why",
            )));
        }
        log::info!("recorded {} bytes", sink.bytes);
        Ok(())
    })
}
