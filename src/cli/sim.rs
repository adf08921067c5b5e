//! `ampgate sim`

use std::convert::Infallible;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::TcpListener;

use super::line::{load_device, parse_address, with_variant};
use super::{Failure, block_on, in_file, parse_duration, stop_after};
use crate::clock;
use crate::config::{Bus, Device, Parity, Port};
use crate::field::BusProtocol;
use crate::field::driver::{Datagrams, drive, open_serial};
use crate::profile::Transport;
use crate::sim::{Household, NoSink, Player, Pty, STICK_SERIAL};

#[derive(clap::Args)]
pub struct Args {
    /// A built-in profile's name, or the path of a .toml or .dbc file; repeat it for devices that share a line
    #[arg(long, required = true)]
    profile: Vec<String>,
    /// The address of each profile in turn [default: the profile's, or the next that is free]
    #[arg(long, value_name = "N", value_parser = parse_address)]
    address: Vec<u8>,
    /// The variant of each profile in turn [default: the profile's first]
    #[arg(long, value_name = "NAME")]
    variant: Vec<String>,
    /// Play on this serial port, or listen at tcp://, rtu+tcp://, solarman:// or udp://HOST:PORT (port 0 takes a free one).
    /// Without it, a pseudo-terminal is made and its port is printed
    #[arg(long)]
    port: Option<String>,
    /// The speed of --port [default: the profile's]
    #[arg(long, requires = "port", value_parser = clap::value_parser!(u32).range(50..))]
    baud: Option<u32>,
    /// The parity of --port
    #[arg(long, requires = "port", default_value = "none")]
    parity: Parity,
    /// Make this path a symbolic link to the pseudo-terminal
    #[arg(long, value_name = "PATH", conflicts_with = "port")]
    link: Option<PathBuf>,
    /// Also play a master that polls the devices, to try listening on
    #[arg(long)]
    with_master: bool,
    /// How often a device that is not polled sends each message
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    period: Duration,
    /// Stop after this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let port = args.port.as_deref().map(parse_port).transpose()?;
    let devices = devices(args, port.as_ref().unwrap_or(&Port::Serial(PathBuf::new())))?;
    let first = &devices[0].profile;
    let port = match (port.unwrap_or(Port::Serial(PathBuf::new())), first.protocol.spec().transport)
    {
        (Port::Serial(path), Transport::Can) => Port::Slcan(path),
        (_, Transport::Json) => {
            let why =
                "a profile of JSON has no bus to simulate; print or publish its JSON yourself";
            return Err(Failure::Usage(why.into()));
        }
        (port, _) => port,
    };
    port.check_protocol(&first.protocol).map_err(Failure::Usage)?;
    if args.with_master && matches!(port, Port::Solarman { .. } | Port::Udp(_)) {
        port.check_listen_only("--with-master").map_err(Failure::Usage)?;
    }
    let bus = Bus {
        parity: args.parity,
        listen_only: args.with_master,
        ..Bus::new("sim", port, args.baud.or(first.baud))
    };
    block_on(async {
        let stop = stop_after(args.duration)?;
        let home = Household::new(1.0, clock::random()?);
        let mut player = Player::on_bus(&bus, &devices, home, clock::now());
        tokio::select! {
            Err(error) = play(args, &bus, player.as_mut()) => Err(error),
            () = stop => Ok(()),
        }
    })
}

fn parse_port(text: &str) -> Result<Port, Failure> {
    // Only a server may ask for any free port, so the 0 is put in after the check.
    let (place, query) = text.split_at(text.find('?').unwrap_or(text.len()));
    let with_any_port = place.strip_suffix(":0").filter(|_| text.contains("://"));
    let text = with_any_port.map_or(text.to_owned(), |start| format!("{start}:1{query}"));
    let mut port = Port::parse(&text, Path::new("")).map_err(Failure::Usage)?;
    match &mut port {
        Port::SocketCan(_) => Err(Failure::Usage(format!(
            "sim plays CAN as an slcan adapter; to reach {port}, put slcand on its port"
        ))),
        Port::Exec(_) => Err(Failure::Usage("sim plays devices, and no programs".into())),
        Port::Tcp(host)
        | Port::RtuOverTcp(host)
        | Port::Udp(host)
        | Port::Solarman { host, .. }
            if with_any_port.is_some() =>
        {
            host.replace_range(host.len() - 1.., "0");
            Ok(port)
        }
        _ => Ok(port),
    }
}

fn devices(args: &Args, port: &Port) -> Result<Vec<Device>, Failure> {
    let mut devices: Vec<Device> = Vec::new();
    for (index, name) in args.profile.iter().enumerate() {
        let mut device = Device {
            poll: args.period,
            ..load_device(name, args.address.get(index).copied(), port)?
        };
        if devices
            .iter()
            .any(|other| !other.profile.protocol.shares_a_line_with(&device.profile.protocol))
        {
            return Err(Failure::Usage(
                "these profiles have different protocols, so they cannot share a line".into(),
            ));
        }
        let is_free = |address: &u8| devices.iter().all(|other| other.address() != *address);
        // On CAN, a device without an address has the one that stands in its profile's ids.
        if device.profile.protocol.spec().transport != Transport::Can {
            device.address = device.address.or((device.address()..=u8::MAX).find(is_free));
        }
        devices.push(with_variant(device, args.variant.get(index).map(String::as_str))?);
    }
    Ok(devices)
}

async fn play(args: &Args, bus: &Bus, player: &mut dyn BusProtocol) -> io::Result<Infallible> {
    match &bus.port {
        Port::Tcp(host) => serve(host, &Port::Tcp, player).await,
        Port::RtuOverTcp(host) => serve(host, &Port::RtuOverTcp, player).await,
        Port::Solarman { host, serial } => {
            let serial = serial.or(Some(STICK_SERIAL));
            serve(host, &|host| Port::Solarman { host, serial }, player).await
        }
        Port::Udp(host) => {
            let mut socket =
                Datagrams::listen(host).await.map_err(|error| in_file(Path::new(host), error))?;
            writeln!(io::stdout(), "{}", Port::Udp(socket.local_addr()?.to_string()))?;
            drive(&mut socket, player, &mut NoSink).await
        }
        Port::Serial(path) | Port::Slcan(path) if args.port.is_some() => {
            let mut port = open_serial(path, bus).map_err(|error| in_file(path, error))?;
            drive(&mut port, player, &mut NoSink).await
        }
        port => {
            let mut pty = Pty::open()?;
            let link =
                args.link.as_deref().map(|link| Symlink::make(link, &pty.path)).transpose()?;
            let path = link.as_ref().map_or(pty.path.clone(), |link| link.0.to_owned());
            writeln!(
                io::stdout(),
                "{}",
                if port.is_can() { Port::Slcan(path) } else { Port::Serial(path) }
            )?;
            drive(&mut pty, player, &mut NoSink).await
        }
    }
}

/// One client at a time, like most inverters.
async fn serve(
    host: &str,
    port: &dyn Fn(String) -> Port,
    player: &mut dyn BusProtocol,
) -> io::Result<Infallible> {
    let listener =
        TcpListener::bind(host).await.map_err(|error| in_file(Path::new(host), error))?;
    writeln!(io::stdout(), "{}", port(listener.local_addr()?.to_string()))?;
    loop {
        let (mut stream, client) = listener.accept().await?;
        let Err(error) = drive(&mut stream, player, &mut NoSink).await;
        log::debug!("{client}: {error}");
    }
}

/// A symbolic link that goes away with the simulator.
struct Symlink<'a>(&'a Path);

impl<'a> Symlink<'a> {
    /// Replaces a link that a killed simulator left, but no other file.
    fn make(link: &'a Path, target: &Path) -> io::Result<Self> {
        if link.read_link().is_ok_and(|old| old.parent() == target.parent()) {
            std::fs::remove_file(link).map_err(|error| in_file(link, error))?;
        }
        std::os::unix::fs::symlink(target, link).map_err(|error| in_file(link, error))?;
        Ok(Self(link))
    }
}

impl Drop for Symlink<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.0);
    }
}
