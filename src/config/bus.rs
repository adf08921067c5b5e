//! `[[bus]]`: a port, and its line settings.

use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::{Device, Port};
use crate::source::scalar::Name;
use crate::source::{ConfigError, Source};

const DEFAULT_BAUD: u32 = 115_200;
/// Every low-voltage battery uses it.
const DEFAULT_BITRATE: u32 = 500_000;
/// An inverter asks its meter or its battery about once a second.
const LISTEN_FIRST: Duration = Duration::from_secs(2);

/// A port with its line settings. Its devices name it by its index.
#[derive(Clone, Debug, PartialEq)]
pub struct Bus {
    pub name: String,
    pub port: Port,
    pub baud: Option<u32>,
    pub parity: Parity,
    pub stop_bits: u8,
    /// Of the CAN side of an slcan adapter. One of [`Bus::SLCAN_BITRATES`].
    pub bitrate: u32,
    /// The doctor is trying this bit rate, so the adapter must not even acknowledge a frame.
    pub is_bitrate_guessed: bool,
    /// Nothing is ever sent.
    pub listen_only: bool,
    /// How long a line that was just opened is watched for another master.
    pub listen_first: Duration,
}

impl Bus {
    /// In the order of slcan's commands `S0` to `S8`.
    pub const SLCAN_BITRATES: [u32; 9] =
        [10_000, 20_000, 50_000, 100_000, 125_000, 250_000, 500_000, 800_000, 1_000_000];

    pub fn new(name: &str, port: Port, baud: Option<u32>) -> Self {
        Self {
            name: name.to_owned(),
            listen_first: if port.is_modbus_server() { Duration::ZERO } else { LISTEN_FIRST },
            port,
            baud,
            parity: Parity::None,
            stop_bits: 1,
            bitrate: DEFAULT_BITRATE,
            is_bitrate_guessed: false,
            listen_only: false,
        }
    }

    pub fn baud(&self) -> u32 {
        self.baud.unwrap_or(DEFAULT_BAUD)
    }

    /// How long one byte is on the serial line, ours or a converter's.
    pub fn byte_time(&self) -> Duration {
        let bits = 9 + u32::from(self.stop_bits) + u32::from(self.parity != Parity::None);
        match self.port {
            Port::Tcp(_) => Duration::ZERO,
            _ => Duration::from_secs(bits.into()) / self.baud(),
        }
    }

    /// The silence that ends an RTU frame (Modbus over serial line 1.02, 2.5.1.1). A frame of
    /// Modbus TCP has its length instead.
    pub fn frame_silence(&self) -> Duration {
        if matches!(self.port, Port::Tcp(_)) {
            return Duration::ZERO;
        }
        (self.byte_time() * 7 / 2).max(Duration::from_micros(1750))
    }
}

/// The parity bit of a serial line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Parity {
    None,
    Even,
    Odd,
}

/// The table as it is written, before it is checked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    name: Spanned<Name>,
    port: Spanned<String>,
    baud: Option<Spanned<i64>>,
    parity: Option<Parity>,
    stop_bits: Option<Spanned<i64>>,
    bitrate: Option<Spanned<i64>>,
    #[serde(default)]
    listen_only: bool,
}

pub fn resolve(tables: &[Table], source: &Source) -> Result<Vec<Bus>, ConfigError> {
    source.check_unique("bus", tables.iter().map(|table| &table.name))?;
    let mut buses: Vec<Bus> = Vec::new();
    for table in tables {
        let bus = resolve_one(table, source)?;
        if let Some(other) = buses.iter().find(|other| other.port == bus.port) {
            let why =
                format!("the bus {:?} has this port too; put the devices on one bus", other.name);
            return Err(source.error(&table.port, why));
        }
        buses.push(bus);
    }
    Ok(buses)
}

fn resolve_one(table: &Table, source: &Source) -> Result<Bus, ConfigError> {
    // A port with a password in it must not be quoted.
    let quoting = if table.port.get_ref().contains('@') { &source.confidential() } else { source };
    let port = Port::parse(table.port.get_ref(), source.folder())
        .map_err(|why| quoting.error(&table.port, why))?;
    let port = match port {
        // A job may have brought the program.
        Port::Exec(path) => Port::Exec(source.files().locate(path)),
        other => other,
    };
    let baud = source.number("baud", table.baud.as_ref(), 50..=12_000_000)?;
    let mut bus = Bus::new(table.name.get_ref().as_ref(), port, baud);
    bus.parity = table.parity.unwrap_or(bus.parity);
    bus.stop_bits =
        source.number("stop_bits", table.stop_bits.as_ref(), 1..=2)?.unwrap_or(bus.stop_bits);
    bus.listen_only = table.listen_only;
    if bus.listen_only {
        bus.port.check_listen_only("listen_only").map_err(|why| source.error(&table.port, why))?;
    }
    if let Some(bitrate) = &table.bitrate {
        let given = *bitrate.get_ref();
        let known = Bus::SLCAN_BITRATES.into_iter().find(|&rate| i64::from(rate) == given);
        bus.bitrate = match (&bus.port, known) {
            (Port::Slcan(_), Some(rate)) => Ok(rate),
            (Port::Slcan(_), None) => Err(format!("bitrate is {given}, but must be one of {:?}", Bus::SLCAN_BITRATES)),
            (Port::SocketCan(name), _) => Err(format!(
                "bitrate is for slcan; the system sets this one: ip link set {name} up type can bitrate {given}"
            )),
            _ => Err("bitrate is for slcan; a serial port has baud".to_owned()),
        }
        .map_err(|why| source.error(bitrate, why))?;
    }
    Ok(bus)
}

/// Gives each bus without a `baud` the one that its first device's profile names.
pub fn adopt_defaults(buses: &mut [Bus], devices: &[Device], warnings: &mut Vec<String>) {
    for (index, bus) in buses.iter_mut().enumerate() {
        match devices.iter().find(|device| device.bus == Some(index)) {
            Some(device) => bus.baud = bus.baud.or(device.profile.baud),
            None => {
                warnings.push(format!("the bus {:?} has no device, so it is not opened", bus.name))
            }
        }
    }
}
