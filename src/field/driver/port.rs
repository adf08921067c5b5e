//! Opens each kind of port.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio_serial::{SerialPortBuilderExt, SerialStream};

use super::program::Program;
use super::socketcan::Interface;
use super::{Datagrams, drive, drive_until};
use crate::config::{Bus, Parity, Port};
use crate::field::protocol::can::LEAVE_SILENT_MODE;
use crate::field::{BusProtocol, Sink};

/// Enough to narrow down a few registers.
const MAX_HANG_UPS: u32 = 32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A converter that we only listen to could lose power without our ever noticing.
const PROBE_IDLE_CONNECTION: Duration = Duration::from_secs(15);

/// An open port of any kind. `serve` runs a protocol on it until it fails.
pub enum Connection {
    Serial(SerialStream),
    SilentAdapter(SilentAdapter),
    Network(TcpStream),
    Datagrams(Datagrams),
    Can(Interface),
    Program(Box<Program>),
}

/// An slcan adapter that only listens, for as long as it is open.
pub struct SilentAdapter(SerialStream);

impl Drop for SilentAdapter {
    fn drop(&mut self) {
        // This fails if it was unplugged, which resets it too.
        let _ = self.0.try_write(LEAVE_SILENT_MODE);
    }
}

pub async fn open(bus: &Bus) -> io::Result<Connection> {
    Ok(match &bus.port {
        Port::Slcan(path) if bus.listen_only => {
            Connection::SilentAdapter(SilentAdapter(open_serial(path, bus)?))
        }
        Port::Serial(path) | Port::Slcan(path) => Connection::Serial(open_serial(path, bus)?),
        Port::SocketCan(name) => Connection::Can(Interface::open(name)?),
        Port::Exec(path) => Connection::Program(Box::new(Program::start(path)?)),
        Port::Udp(host) => {
            let found = tokio::time::timeout(CONNECT_TIMEOUT, look_up(host)).await??;
            // Nothing shows which address works, and these modules have no IPv6.
            let server = found.into_iter().min_by_key(SocketAddr::is_ipv6);
            Connection::Datagrams(Datagrams::to(server.ok_or(io::ErrorKind::NotFound)?)?)
        }
        Port::Tcp(host) | Port::RtuOverTcp(host) | Port::Solarman { host, .. } => {
            let stream = tokio::time::timeout(CONNECT_TIMEOUT, connect(host)).await??;
            stream.set_nodelay(true)?;
            rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
            rustix::net::sockopt::set_tcp_keepidle(&stream, PROBE_IDLE_CONNECTION)?;
            rustix::net::sockopt::set_tcp_keepintvl(&stream, PROBE_IDLE_CONNECTION / 5)?;
            // A write that the kernel still holds when we give up must not arrive after its deadline.
            rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            Connection::Network(stream)
        }
    })
}

async fn connect(host: &str) -> io::Result<TcpStream> {
    TcpStream::connect(&look_up(host).await?[..]).await
}

async fn look_up(host: &str) -> io::Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host(host).await.map_err(|_| {
        let why = if host.contains(".local:") {
            "the name is not in /etc/hosts or DNS, and this program has no mDNS for .local names"
        } else {
            "the name is not in /etc/hosts or DNS"
        };
        io::Error::new(io::ErrorKind::NotFound, why)
    })?;
    Ok(found.collect())
}

impl Connection {
    /// The same as [`Self::serve`], but it connects again a few times if a server hangs up, as some
    /// do on a register that they lack. A program that ends well has only said all that it has to.
    pub async fn serve_again(
        &mut self,
        bus: &Bus,
        protocol: &mut dyn BusProtocol,
        sink: &mut dyn Sink,
    ) -> io::Result<Infallible> {
        for _ in 0..MAX_HANG_UPS {
            let Self::Network(stream) = self else { break };
            // The connection is new, so silence does not show that it is dead.
            let Err(error) = drive(stream, protocol, sink).await;
            let is_hang_up = matches!(
                error.kind(),
                io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset
            );
            if !is_hang_up {
                return Err(error);
            }
            *self = open(bus).await?;
        }
        let Err(error) = self.serve(protocol, sink).await;
        match self {
            Self::Program(program) if program.has_succeeded => std::future::pending().await,
            _ => Err(error),
        }
    }

    /// Runs `protocol` until the port fails.
    pub async fn serve(
        &mut self,
        protocol: &mut dyn BusProtocol,
        sink: &mut dyn Sink,
    ) -> io::Result<Infallible> {
        match self {
            Self::Serial(port) | Self::SilentAdapter(SilentAdapter(port)) => {
                drive(port, protocol, sink).await
            }
            Self::Network(stream) => {
                drive_until(stream, protocol, sink, |it| it.seems_dead()).await
            }
            Self::Datagrams(socket) => {
                drive_until(socket, protocol, sink, |it| it.seems_dead()).await
            }
            Self::Program(program) => program.serve(protocol, sink).await,
            Self::Can(interface) => {
                interface.serve(protocol.can_node().ok_or(io::ErrorKind::Unsupported)?, sink).await
            }
        }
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
    let builder =
        tokio_serial::new(path.to_string_lossy(), bus.baud()).parity(parity).stop_bits(stop_bits);
    builder.open_native_async().map_err(|error| match error.kind {
        // The crate's word for a port that another program has locked.
        tokio_serial::ErrorKind::NoDevice => {
            io::Error::new(io::ErrorKind::ResourceBusy, "another program is using it")
        }
        tokio_serial::ErrorKind::Io(io::ErrorKind::NotFound) => match likely_port(path) {
            Some(port) => io::Error::new(
                io::ErrorKind::NotFound,
                format!("there is no such file (is {port} meant?)"),
            ),
            None => error.into(),
        },
        _ => error.into(),
    })
}

/// What a missing file's name suggests, as `ttyUSB0` and `can0` do.
fn likely_port(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    if matches!(name.trim_end_matches(|it: char| it.is_ascii_digit()), "can" | "vcan" | "slcan") {
        return Some(format!("can://{name}"));
    }
    (name.starts_with("tty") && !path.starts_with("/dev")).then(|| format!("/dev/{name}"))
}

/// The other processes that have `path` open, as far as we may see them: `name (pid 7)`.
pub fn holders(path: &Path) -> Vec<String> {
    let (Ok(path), Ok(processes)) = (path.canonicalize(), Path::new("/proc").read_dir()) else {
        return Vec::new();
    };
    let holder = |process: std::fs::DirEntry| {
        let pid: u32 =
            process.file_name().to_str()?.parse().ok().filter(|&pid| pid != std::process::id())?;
        let mut files = process.path().join("fd").read_dir().ok()?.flatten();
        files.find(|file| file.path().read_link().is_ok_and(|target| target == path))?;
        let name = std::fs::read_to_string(process.path().join("comm")).ok()?;
        Some(format!("{} (pid {pid})", name.trim()))
    };
    processes.flatten().filter_map(holder).collect()
}
