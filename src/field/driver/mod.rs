//! Owns a bus's port: opens it, feeds its protocol, and opens it again when it goes away.

#![expect(clippy::disallowed_methods, reason = "the driver for ports")]

mod datagrams;
mod port;
mod program;
mod socketcan;

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use datagrams::Datagrams;
pub use port::{Connection, holders, open, open_serial};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::presence::Presence;
use super::requests::BusResponse;
use super::{BusProtocol, Fault, Missing, Origin, Sample, Sink, Traffic, VariantStatus};
use crate::clock;
use crate::config::{Bus, Device, Port};
use crate::model::{Point, Uptime, doubled};
use crate::observe::Throttle;

const REOPEN_PAUSE: Duration = Duration::from_millis(500);
/// A device's network stack is small, and may be busy starting.
const RECONNECT_PAUSE: Duration = Duration::from_secs(2);
/// The pause before a program is started again doubles from the first to the longest. It is the first
/// again after a run of at least the longest.
const FIRST_RESTART_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RESTART_PAUSE: Duration = Duration::from_mins(1);
/// A port that takes no bytes for this long is stuck, and must not keep us from reading.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Reads `bus` until the future is dropped. A port that is missing or fails affects no other.
pub async fn run(
    bus: &Bus,
    devices: &[(usize, Device)],
    protocol: &mut dyn BusProtocol,
    sink: &mut dyn Sink,
) {
    let shared = RefCell::new((Presence::new(bus, devices, clock::now()), sink));
    let mut presence_sink = PresenceSink(&shared);
    let poll_presence = async {
        loop {
            let deadline = {
                let (presence, sink) = &mut *shared.borrow_mut();
                presence.poll(clock::now(), *sink)
            };
            clock::sleep_until(deadline).await;
            if let Some(due) = deadline {
                shared.borrow_mut().0.handle_wake(due, clock::now());
            }
        }
    };
    tokio::select! {
        // What has arrived counts, even if we were too busy to see it in time.
        biased;
        () = keep_open(bus, protocol, &mut presence_sink) => {}
        () = poll_presence => {}
    }
}

async fn keep_open(bus: &Bus, protocol: &mut dyn BusProtocol, sink: &mut dyn Sink) {
    let mut throttle = Throttle::default();
    let mut announce = true;
    let mut short_runs = 0_u32;
    loop {
        let opened = clock::now();
        let Err(error) = async {
            let mut connection = open(bus).await?;
            sink.port(&bus.port, None);
            if std::mem::take(&mut announce) {
                log::info!("{}: reading {}", bus.name, bus.port);
            }
            connection.serve(protocol, sink).await
        }
        .await;
        sink.port(&bus.port, Some(&error));
        if throttle.allows(clock::now()) {
            log::warn!("{}: {}: {error}; trying again until it works", bus.name, bus.port);
            announce = true;
        }
        if clock::now() - opened >= LONGEST_RESTART_PAUSE {
            short_runs = 0;
        }
        let pause = match &bus.port {
            Port::Exec(_) => doubled(FIRST_RESTART_PAUSE, short_runs, LONGEST_RESTART_PAUSE),
            port if port.is_network() => RECONNECT_PAUSE,
            _ => REOPEN_PAUSE,
        };
        short_runs = short_runs.saturating_add(1);
        tokio::time::sleep(pause).await;
    }
}

/// Tells [`Presence`] of each message on its way to the sink.
struct PresenceSink<'a, 'b>(&'a RefCell<(Presence, &'b mut dyn Sink)>);

impl Sink for PresenceSink<'_, '_> {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        let (presence, sink) = &mut *self.0.borrow_mut();
        presence.heard(sample.origin.device, now, *sink);
        sink.message(sample, now);
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        let (presence, sink) = &mut *self.0.borrow_mut();
        if fault == Fault::OtherMaster {
            presence.heard_other_master(now);
        }
        sink.fault(fault, now);
    }

    fn response(&mut self, ticket: u64, response: BusResponse, now: Uptime) {
        self.0.borrow_mut().1.response(ticket, response, now);
    }

    fn variant(&mut self, device: usize, status: &VariantStatus) {
        self.0.borrow_mut().1.variant(device, status);
    }

    fn missing(&mut self, device: usize, missing: &Missing) {
        self.0.borrow_mut().1.missing(device, missing);
    }

    fn port(&mut self, port: &Port, error: Option<&io::Error>) {
        self.0.borrow_mut().1.port(port, error);
    }

    fn traffic(&mut self, traffic: Traffic<'_>) {
        self.0.borrow_mut().1.traffic(traffic);
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.0.borrow_mut().1.expect(origin, points);
    }
}

/// Runs `protocol` on a port that was just opened, until the port fails.
pub async fn drive(
    port: &mut (impl AsyncRead + AsyncWrite + Unpin),
    protocol: &mut dyn BusProtocol,
    sink: &mut dyn Sink,
) -> io::Result<Infallible> {
    drive_until(port, protocol, sink, |_| false).await
}

async fn drive_until(
    port: &mut (impl AsyncRead + AsyncWrite + Unpin),
    protocol: &mut dyn BusProtocol,
    sink: &mut dyn Sink,
    is_dead: fn(&dyn BusProtocol) -> bool,
) -> io::Result<Infallible> {
    let mut buffer = [0; 1024];
    let requests = protocol.requests().unwrap_or_default();
    let mut timer = clock::Timer::new()?;
    protocol.handle_open();
    loop {
        if let Some(bytes) = protocol.poll_transmit(clock::now(), sink) {
            if is_dead(protocol) {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "nothing comes back"));
            }
            sink.traffic(Traffic::Sent(&bytes));
            tokio::time::timeout(WRITE_TIMEOUT, port.write_all(&bytes)).await??;
        }
        tokio::select! {
            // A reply that has arrived counts, even if we were too busy to see it in time.
            biased;
            read = port.read(&mut buffer) => {
                let bytes = &buffer[..read?];
                if bytes.is_empty() {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end went away"));
                }
                sink.traffic(Traffic::Received(bytes));
                protocol.handle_bytes(bytes, clock::now(), sink);
            }
            () = requests.added() => {}
            slept = timer.sleep_until(protocol.deadline()) => slept?,
        }
    }
}
