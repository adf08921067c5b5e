//! `[[device]]`: a profile on a bus.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::error::choices;
use super::profile::{self, MessageSpec, Profile, Protocol};
use super::scalar::{DAY, Name, Period};
use super::{Bus, ConfigError, Source};

const DEFAULT_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    /// An index into the buses.
    pub bus: usize,
    pub profile: Arc<Profile>,
    pub address: Option<u8>,
    pub poll: Duration,
}

impl Device {
    /// A device with default settings, alone on a bus.
    pub fn new(name: &str, profile: Arc<Profile>) -> Self {
        Self { name: name.to_owned(), bus: 0, profile, address: None, poll: DEFAULT_POLL }
    }

    /// How often `message` is asked for.
    pub fn period(&self, message: &MessageSpec) -> Duration {
        message.poll.unwrap_or(self.poll)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    name: Spanned<Name>,
    bus: Spanned<String>,
    profile: Spanned<String>,
    address: Option<Spanned<i64>>,
    poll: Option<Spanned<Period>>,
}

pub fn resolve(
    tables: &[Table],
    buses: &[Bus],
    source: &Source,
) -> Result<Vec<Device>, ConfigError> {
    source.check_unique("device", tables.iter().map(|table| &table.name))?;
    let mut devices: Vec<Device> = Vec::new();
    for table in tables {
        let device = resolve_one(table, buses, source)?;
        let mut neighbours = devices.iter().filter(|other| other.bus == device.bus);
        if let Some(why) = neighbours.find_map(|other| conflict(&device, other)) {
            return Err(source.error(&table.profile, why));
        }
        devices.push(device);
    }
    Ok(devices)
}

fn resolve_one(table: &Table, buses: &[Bus], source: &Source) -> Result<Device, ConfigError> {
    let bus_name = table.bus.get_ref();
    let bus = buses.iter().position(|bus| &bus.name == bus_name).ok_or_else(|| {
        let known = choices(bus_name, buses.iter().map(|bus| bus.name.as_str()));
        source.error(&table.bus, format!("no [[bus]] is named {bus_name:?}; {known}"))
    })?;
    let profile =
        profile::load(table.profile.get_ref(), source.folder()).map_err(|error| match error {
            profile::LoadError::NotFound(why) => source.error(&table.profile, why),
            profile::LoadError::Invalid(error) => error,
        })?;
    profile.check_port(&buses[bus].port).map_err(|why| source.error(&table.bus, why))?;
    if let (Some(address), Protocol::Frame(_) | Protocol::Can) = (&table.address, &profile.protocol)
    {
        let why =
            format!("the protocol {} has no addresses; remove this key", profile.protocol.name());
        return Err(source.error(address, why));
    }
    Ok(Device {
        bus,
        address: source.number("address", table.address.as_ref(), 0..=254)?,
        poll: source
            .period("poll", table.poll.as_ref(), Duration::ZERO..=DAY)?
            .unwrap_or(DEFAULT_POLL),
        ..Device::new(table.name.get_ref().as_ref(), Arc::new(profile))
    })
}

/// Why two devices cannot share a bus.
fn conflict(device: &Device, other: &Device) -> Option<String> {
    let name = &other.name;
    match (&device.profile.protocol, &other.profile.protocol) {
        (Protocol::Pylontech(ours), Protocol::Pylontech(theirs)) => {
            let first = device.address.unwrap_or(ours.first_address);
            (first == other.address.unwrap_or(theirs.first_address)).then(|| {
                format!("{name:?} on the same bus has the address {first} too; set address")
            })
        }
        (ours, theirs) if ours == theirs => {
            let mut ids = device.profile.messages.iter().map(|message| message.id);
            let id = ids.find(|&id| other.profile.message_index(id).is_some())?;
            Some(format!(
                "{name:?} on the same bus uses the id {id:#04X} too; give each its own bus"
            ))
        }
        _ => Some(format!(
            "{name:?} on the same bus has another protocol or framing; give each its own bus"
        )),
    }
}
