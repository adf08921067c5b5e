//! The options with which `read`, `record` and `doctor` name a port and a device on it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::{Failure, parse_duration};
use crate::config::{Bus, Device, Parity, Port};
use crate::profile;

// The options that describe a device and its line.
#[derive(clap::Args)]
#[group(id = "line")]
pub struct Options {
    /// A built-in profile's name, or the path of a .toml or .dbc file
    #[arg(long)]
    pub profile: Option<String>,
    /// The device's address, such as its Modbus unit or its first Pylontech module [default: the profile's]
    #[arg(long, value_name = "N", value_parser = parse_address)]
    pub address: Option<u8>,
    /// Which of the profile's variants the device is [default: what it shows itself to be]
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// Where a SunSpec map starts [default: wherever it is found]
    #[arg(long, value_name = "REGISTER")]
    base: Option<u16>,
    /// The serial line's speed [default: the profile's]
    #[arg(long, value_parser = clap::value_parser!(u32).range(50..=12_000_000))]
    pub baud: Option<u32>,
    /// Its parity [default: none]
    #[arg(long)]
    pub parity: Option<Parity>,
    /// Its stop bits [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=2))]
    stop_bits: Option<u8>,
    /// The CAN side of an slcan adapter [default: 500000]
    #[arg(long, value_parser = parse_bitrate)]
    bitrate: Option<u32>,
    /// How long a reply may take [default: 500ms, and 2s over a network]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// Send nothing, and use what another master reads
    #[arg(long)]
    listen_only: bool,
}

pub const PORT_HELP: &str = "/dev/ttyUSB0, can://can0, slcan:///dev/ttyACM0, tcp://HOST:502, rtu+tcp://HOST:8899, solarman://HOST, udp://HOST or exec:///PROGRAM";

pub fn parse_port(text: &str) -> Result<Port, String> {
    Port::parse(text, Path::new(""))
}

pub fn parse_address(text: &str) -> Result<u8, String> {
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let address = hex.map_or_else(|| text.parse(), |hex| u8::from_str_radix(hex, 16));
    address.map_err(|_| "expected 0 to 255, or 0x00 to 0xFF".into())
}

fn parse_bitrate(text: &str) -> Result<u32, String> {
    let known = text.parse().ok().filter(|rate| Bus::SLCAN_BITRATES.contains(rate));
    known.ok_or_else(|| format!("expected one of {:?}", Bus::SLCAN_BITRATES))
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=Duration::from_mins(1);
    Some(parse_duration(text)?).filter(|it| allowed.contains(it)).ok_or("expected 1ms to 1m".into())
}

impl Options {
    pub fn bus(&self, port: &Port, device: Option<&Device>) -> Bus {
        let baud = self.baud.or(device.and_then(|device| device.profile.baud));
        let default = Bus::new(&port.to_string(), port.clone(), baud);
        Bus {
            parity: self.parity.unwrap_or(default.parity),
            stop_bits: self.stop_bits.unwrap_or(default.stop_bits),
            bitrate: self.bitrate.unwrap_or(default.bitrate),
            listen_only: self.listen_only,
            ..default
        }
    }

    /// The device of `--profile`, if that was given.
    pub fn device(&self, port: &Port) -> Result<Option<Device>, Failure> {
        let loaded = self.profile.as_ref().map(|name| load_device(name, None, port)).transpose()?;
        loaded.map(|device| self.apply(device, port)).transpose()
    }

    pub fn apply(&self, device: Device, port: &Port) -> Result<Device, Failure> {
        port.check_protocol(&device.profile.protocol).map_err(Failure::Usage)?;
        if self.listen_only {
            port.check_listen_only("--listen-only").map_err(Failure::Usage)?;
        }
        if self.base.is_some() && !device.profile.protocol.spec().has_models {
            return Err(Failure::Usage(
                "--base is where a SunSpec map starts, and this profile has none".into(),
            ));
        }
        let device = with_variant(device, self.variant.as_deref())?;
        with_address(
            Device { timeout: self.timeout.or(device.timeout), base: self.base, ..device },
            self.address,
            port,
        )
    }
}

pub fn load_device(name: &str, address: Option<u8>, port: &Port) -> Result<Device, Failure> {
    let profile = profile::load(name, Path::new(""))?;
    profile.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    with_address(Device::new(name, Arc::new(profile)), address, port)
}

pub fn with_variant(device: Device, names: Option<&str>) -> Result<Device, Failure> {
    let Some(names) = names else { return Ok(device) };
    Ok(Device { variants: device.profile.find_variants(names).map_err(Failure::Usage)?, ..device })
}

fn with_address(device: Device, address: Option<u8>, port: &Port) -> Result<Device, Failure> {
    let address =
        address.map(|address| port.check_address(&device.profile.protocol, address.into()));
    Ok(Device { address: address.transpose().map_err(Failure::Usage)?, ..device })
}

/// A Modbus device of which only these registers are known.
pub fn bare_modbus(
    table: profile::Table,
    addresses: impl Iterator<Item = u16>,
) -> Result<Device, Failure> {
    let point =
        |address| format!("{{ name = 'r{address}', registers = [{address}], type = 'u16' }}");
    let points: Vec<String> = addresses.map(point).collect();
    let text = format!(
        "protocol = 'modbus'\n[[message]]\nid = 1\nname = 'registers'\ntable = '{table}'\npoints = [{}]",
        points.join(",")
    );
    let profile = profile::Profile::parse(&crate::source::Source::new("--registers", "", text))?;
    Ok(Device::new("device", Arc::new(profile)))
}
