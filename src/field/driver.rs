//! Owns a bus's port: opens it, feeds its machine, and opens it again when it goes away.

use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::time::Duration;

use socketcan::tokio::CanFdSocket;
use socketcan::{CanAnyFrame, EmbeddedFrame, Frame};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_serial::{SerialPortBuilderExt, SerialStream};

use super::payload::ById;
use super::{Machine, Sink};
use crate::clock;
use crate::config::{Bus, Device, Parity, Port};
use crate::observe::Throttle;

const REOPEN_PAUSE: Duration = Duration::from_millis(500);
/// A port that takes no bytes for this long is stuck, and must not keep us from reading.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Reads `bus` until the future is dropped. A port that is missing or fails affects no other.
pub async fn run(bus: &Bus, devices: &[(usize, Device)], sink: &mut dyn Sink) {
    let Some(mut machine) = super::machine(bus, devices) else { return };
    let mut throttle = Throttle::default();
    let mut announce = true;
    loop {
        let mut opened = || {
            if std::mem::take(&mut announce) {
                log::info!("{}: reading {}", bus.name, bus.port);
            }
        };
        let Err(error) = async {
            match &bus.port {
                Port::Serial(path) | Port::Slcan(path) => {
                    let mut port = open_serial(path, bus)?;
                    opened();
                    drive(&mut port, machine.as_mut(), sink).await
                }
                Port::SocketCan(interface) => {
                    let socket = CanFdSocket::open(interface)?;
                    opened();
                    read_can(&socket, &mut ById::new(devices), sink).await
                }
            }
        }
        .await;
        if throttle.allows(clock::now()) {
            log::warn!("{}: {}: {error}; trying again until it works", bus.name, bus.port);
            announce = true;
        }
        tokio::time::sleep(REOPEN_PAUSE).await;
    }
}

pub fn open_serial(path: &Path, bus: &Bus) -> io::Result<SerialStream> {
    let parity = match bus.parity {
        Parity::None => tokio_serial::Parity::None,
        Parity::Even => tokio_serial::Parity::Even,
        Parity::Odd => tokio_serial::Parity::Odd,
    };
    let stop_bits =
        if bus.stop_bits == 2 { tokio_serial::StopBits::Two } else { tokio_serial::StopBits::One };
    Ok(tokio_serial::new(path.to_string_lossy(), bus.baud())
        .parity(parity)
        .stop_bits(stop_bits)
        .open_native_async()?)
}

/// Runs `machine` on a port that was just opened, until the port fails.
pub async fn drive(
    port: &mut (impl AsyncRead + AsyncWrite + Unpin),
    machine: &mut dyn Machine,
    sink: &mut dyn Sink,
) -> io::Result<Infallible> {
    let mut buffer = [0; 1024];
    machine.handle_open();
    loop {
        if let Some(bytes) = machine.poll_transmit(clock::now(), sink) {
            tokio::time::timeout(WRITE_TIMEOUT, port.write_all(&bytes)).await??;
        }
        tokio::select! {
            // A reply that has arrived counts, even if we were too busy to see it in time.
            biased;
            read = port.read(&mut buffer) => match read? {
                0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the port went away")),
                count => machine.handle_bytes(&buffer[..count], clock::now(), sink),
            },
            () = clock::sleep_until(machine.deadline()) => {}
        }
    }
}

async fn read_can(
    socket: &CanFdSocket,
    decoder: &mut ById,
    sink: &mut dyn Sink,
) -> io::Result<Infallible> {
    loop {
        match socket.read_frame().await? {
            CanAnyFrame::Normal(frame) => {
                decoder.decode(frame.raw_id(), frame.data(), clock::now(), sink)
            }
            CanAnyFrame::Fd(frame) => {
                decoder.decode(frame.raw_id(), frame.data(), clock::now(), sink)
            }
            CanAnyFrame::Remote(_) | CanAnyFrame::Error(_) => {}
        }
        // A saturated bus is always readable, and must still let the other tasks run.
        tokio::task::coop::consume_budget().await;
    }
}
