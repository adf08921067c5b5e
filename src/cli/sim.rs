//! `ampgate sim`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{Failure, block_on, in_file, parse_duration, stop_after};
use crate::clock;
use crate::config::profile::{self, Protocol};
use crate::config::{Bus, Device, Port};
use crate::field::driver::{drive, open_serial};
use crate::sim::{Household, NoSink, Player, Pty};

#[derive(clap::Args)]
pub struct Args {
    /// A built-in profile's name, or the path of a .toml file; repeat it for devices that share a line
    #[arg(long, required = true)]
    profile: Vec<String>,
    /// Play on this serial port. Without it, a pseudo-terminal is made and its port is printed
    #[arg(long)]
    port: Option<String>,
    /// The speed of --port [default: the profile's]
    #[arg(long, requires = "port", value_parser = clap::value_parser!(u32).range(50..))]
    baud: Option<u32>,
    /// Make this path a symbolic link to the pseudo-terminal
    #[arg(long, value_name = "PATH", conflicts_with = "port")]
    link: Option<PathBuf>,
    /// How often a device that is not polled sends each message
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    period: Duration,
    /// Stop after this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let mut devices: Vec<Device> = Vec::new();
    for name in &args.profile {
        devices.push(Device {
            poll: args.period,
            ..Device::new(name, Arc::new(profile::load(name, Path::new(""))?))
        });
    }
    let first = devices[0].profile.clone();
    if devices.iter().any(|device| device.profile.protocol != first.protocol) {
        return Err(Failure::Usage(
            "these profiles have different protocols, so they cannot share a line".into(),
        ));
    }
    let path = match args
        .port
        .as_ref()
        .map(|port| Port::parse(port, Path::new("")))
        .transpose()
        .map_err(Failure::Usage)?
    {
        Some(Port::Serial(path) | Port::Slcan(path)) => Some(path),
        Some(port) => {
            return Err(Failure::Usage(format!(
                "sim plays CAN as an slcan adapter; to reach {port}, put slcand on its port"
            )));
        }
        None => None,
    };
    block_on(async {
        let stop = stop_after(args.duration)?;
        let mut player = Player::new(&devices, Household::new(1.0, clock::random()?), clock::now());
        let play = async {
            if let Some(path) = &path {
                let bus = Bus::new("sim", Port::Serial(path.clone()), args.baud.or(first.baud));
                let mut port = open_serial(path, &bus).map_err(|error| in_file(path, error))?;
                return drive(&mut port, &mut player, &mut NoSink).await;
            }
            let mut pty = Pty::open()?;
            let link = args.link.as_deref().map(|link| Link::make(link, &pty.path)).transpose()?;
            let path = link.as_ref().map_or(pty.path.clone(), |link| link.0.to_owned());
            let port = if first.protocol == Protocol::Can {
                Port::Slcan(path)
            } else {
                Port::Serial(path)
            };
            writeln!(io::stdout(), "{port}")?;
            drive(&mut pty, &mut player, &mut NoSink).await
        };
        tokio::select! {
            Err(error) = play => Err(error),
            () = stop => Ok(()),
        }
    })
}

/// A symbolic link that goes away with the simulator.
struct Link<'a>(&'a Path);

impl<'a> Link<'a> {
    /// Replaces a link that a killed simulator left, but no other file.
    fn make(link: &'a Path, target: &Path) -> io::Result<Self> {
        if link.read_link().is_ok_and(|old| old.parent() == target.parent()) {
            std::fs::remove_file(link).map_err(|error| in_file(link, error))?;
        }
        std::os::unix::fs::symlink(target, link).map_err(|error| in_file(link, error))?;
        Ok(Self(link))
    }
}

impl Drop for Link<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.0);
    }
}
