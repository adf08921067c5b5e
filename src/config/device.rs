//! `[[device]]`: a profile on a bus.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::report::{self, Rules};
use super::writable::{self, Subscription, Writable};
use super::{Bus, Port};
use crate::profile::{self, CanIds, IdPattern, MessageSpec, Profile, Protocol, Transport};
use crate::source::scalar::{DAY, MILLISECOND, Name, Period};
use crate::source::{ConfigError, Source, choices};

const DEFAULT_POLL: Duration = Duration::from_secs(1);
const SERIAL_TIMEOUT: Duration = Duration::from_millis(500);
/// Converters are often on Wi-Fi.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(2);
/// A stick takes 2 s to say that the inverter is silent, and longer while it serves its cloud.
const STICK_TIMEOUT: Duration = Duration::from_secs(5);
const OFFLINE_AFTER_IF_POLLED: Duration = Duration::from_secs(15);
/// We do not know how often a device sends if we do not ask it.
const OFFLINE_AFTER_IF_HEARD: Duration = Duration::from_mins(1);

/// One device of the site: its profile, where it is, and the site's settings for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub name: String,
    /// An index into the buses. It is `None` for a device with a `source`.
    pub bus: Option<usize>,
    /// A filter for the topics that it publishes to the local endpoint.
    pub source: Option<String>,
    /// Other gateways of the site hear it too.
    pub shared: bool,
    pub profile: Arc<Profile>,
    pub address: Option<u8>,
    /// The site's word on which of the profile's variants it is, by their indexes.
    pub variants: Vec<usize>,
    /// Where its SunSpec map starts, if the site says so.
    pub base: Option<u16>,
    pub poll: Duration,
    /// The least silence on the line before a request.
    pub gap: Duration,
    pub timeout: Option<Duration>,
    pub offline_after: Option<Duration>,
    /// Send the profile's keep-alive frame.
    pub keep_alive: bool,
    pub report: Rules,
    pub writable: Vec<Writable>,
    pub subscriptions: Vec<Subscription>,
}

impl Device {
    /// Whether the two differ only in what no bus's protocol looks at.
    pub fn is_read_like(&self, other: &Self) -> bool {
        let Self { bus, shared, writable, .. } = self.clone();
        *self == Self { bus, shared, writable, ..other.clone() }
    }

    pub fn bus_in<'a>(&self, buses: &'a [Bus]) -> Option<&'a Bus> {
        buses.get(self.bus?)
    }

    /// A device with default settings, alone on a bus.
    pub fn new(name: &str, profile: Arc<Profile>) -> Self {
        Self {
            name: name.to_owned(),
            bus: Some(0),
            source: None,
            shared: false,
            address: None,
            variants: Vec::new(),
            base: None,
            poll: profile.poll.unwrap_or(DEFAULT_POLL),
            gap: profile.gap,
            timeout: profile.timeout,
            offline_after: profile.offline_after,
            keep_alive: false,
            report: Rules::default(),
            writable: Vec::new(),
            subscriptions: Vec::new(),
            profile,
        }
    }

    /// The Modbus unit, or the first Pylontech module.
    pub fn address(&self) -> u8 {
        self.address.unwrap_or(self.profile.protocol.spec().default_address)
    }

    /// How its CAN frames are told from others.
    pub fn can_ids(&self) -> CanIds {
        if let Protocol::Can(ids) = self.profile.protocol { ids } else { CanIds::WHOLE }
    }

    /// How often `message` is asked for. A message's own period marks it as slow, so a device
    /// that is polled more slowly still takes it along.
    pub fn period(&self, message: &MessageSpec) -> Duration {
        match message.poll {
            Some(own) if own > DEFAULT_POLL => own.max(self.poll),
            own => own.unwrap_or(self.poll),
        }
    }

    /// How long a reply may take to begin.
    pub fn timeout(&self, bus: &Bus) -> Duration {
        self.timeout.unwrap_or(match &bus.port {
            Port::Solarman { .. } => STICK_TIMEOUT,
            port if port.is_network() => NETWORK_TIMEOUT,
            _ => SERIAL_TIMEOUT,
        })
    }

    /// How long a silence makes it offline, if any does.
    pub fn offline_after(&self, bus: &Bus) -> Option<Duration> {
        let polled = self.profile.spoken().iter().filter(|spec| self.profile.is_polled(spec));
        let default = match polled.map(|spec| self.period(spec)).min() {
            Some(period) if !bus.listen_only => OFFLINE_AFTER_IF_POLLED.max(3 * period),
            _ => OFFLINE_AFTER_IF_HEARD,
        };
        Some(self.offline_after.unwrap_or(default)).filter(|silence| !silence.is_zero())
    }
}

/// The table as it is written, before it is checked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    name: Spanned<Name>,
    bus: Option<Spanned<String>>,
    source: Option<Spanned<String>>,
    shared: Option<Spanned<bool>>,
    profile: Spanned<String>,
    address: Option<Spanned<i64>>,
    variant: Option<Spanned<String>>,
    base: Option<Spanned<i64>>,
    poll: Option<Spanned<Period>>,
    gap: Option<Spanned<Period>>,
    timeout: Option<Spanned<Period>>,
    offline_after: Option<Spanned<Period>>,
    keep_alive: Option<Spanned<bool>>,
    #[serde(default)]
    report: report::Table,
    #[serde(default)]
    writable: Vec<Spanned<writable::Entry>>,
    #[serde(default)]
    subscribe: Vec<writable::SubscriptionTable>,
}

pub fn resolve(
    tables: &[Table],
    buses: &[Bus],
    source: &Source,
    warnings: &mut Vec<String>,
) -> Result<Vec<Device>, ConfigError> {
    source.check_unique("device", tables.iter().map(|table| &table.name))?;
    let mut devices: Vec<Device> = Vec::new();
    for table in tables {
        let mut device = resolve_one(table, buses, source)?;
        if let Some(names) = &table.variant {
            let found = device.profile.find_variants(names.get_ref());
            device.variants = found.map_err(|why| source.error(names, why))?;
        }
        let mut neighbours =
            devices.iter().filter(|other| other.bus.is_some() && other.bus == device.bus);
        if let Some(why) = neighbours.find_map(|other| conflict(&device, other)) {
            return Err(source.error(&table.profile, why));
        }
        warnings.extend_from_slice(&device.profile.warnings);
        devices.push(device);
    }
    for (at, table) in tables.iter().enumerate() {
        let device = &devices[at];
        let Some(bus) = device.bus_in(buses) else { continue };
        let neighbours: Vec<&Device> = devices.iter().filter(|it| it.bus == device.bus).collect();
        let subscriptions =
            writable::subscriptions(&table.subscribe, bus, device, &neighbours, source)?;
        devices[at].writable = writable::resolve(&table.writable, bus, device, source)?;
        devices[at].subscriptions = subscriptions;
    }
    Ok(devices)
}

fn resolve_one(table: &Table, buses: &[Bus], source: &Source) -> Result<Device, ConfigError> {
    let profile =
        profile::load_beside(table.profile.get_ref(), source).map_err(|error| match error {
            profile::LoadError::NotFound(why) => source.error(&table.profile, why),
            profile::LoadError::Invalid(error) => error,
        })?;
    let protocol = profile.protocol.spec();
    if protocol.transport == Transport::Json && (table.bus.is_none() || table.source.is_some()) {
        return resolve_sensor(table, profile, source);
    }
    if let Some(key) = &table.source {
        return Err(
            source.error(key, "source is only for a profile with protocol = \"mqtt\"; give a bus")
        );
    }
    let bus_key =
        table.bus.as_ref().ok_or_else(|| source.error(&table.name, "missing key `bus`"))?;
    let bus_name = bus_key.get_ref();
    let bus = buses.iter().position(|bus| &bus.name == bus_name).ok_or_else(|| {
        let known = choices(bus_name, buses.iter().map(|bus| bus.name.as_str()));
        source.error(bus_key, format!("no [[bus]] is named {bus_name:?}; {known}"))
    })?;
    let port = &buses[bus].port;
    port.check_protocol(&profile.protocol).map_err(|why| source.error(bus_key, why))?;
    let address = table.address.as_ref().map(|address| {
        port.check_address(&profile.protocol, *address.get_ref())
            .map_err(|why| source.error(address, why))
    });
    if let Some(base) = &table.base
        && !protocol.has_models
    {
        return Err(
            source.error(base, "base is where a SunSpec map starts, and this profile has none")
        );
    }
    if let Some(timing) = table.gap.as_ref().or(table.timeout.as_ref())
        && protocol.transport == Transport::Can
        && profile.spoken().iter().all(|spec| spec.request.is_none())
    {
        return Err(source.error(timing, "this CAN device is not asked, so this key does nothing"));
    }
    if protocol.transport == Transport::Json {
        check_program(table, &profile, source)?;
    }
    let keep_alive = table.keep_alive.as_ref().filter(|wanted| *wanted.get_ref());
    if let Some(key) = keep_alive {
        if profile.keep_alive.is_none() {
            return Err(source.error(key, "the profile has no keep_alive frame to send"));
        }
        if buses[bus].listen_only {
            return Err(source.error(key, "the bus is listen_only, so nothing can be sent on it"));
        }
    }
    let period = |key, value: &Option<_>, least| source.period(key, value.as_ref(), least..=DAY);
    let default = Device::new(table.name.get_ref().as_ref(), Arc::new(profile));
    Ok(Device {
        bus: Some(bus),
        shared: table.shared.as_ref().is_some_and(|shared| *shared.get_ref()),
        address: address.transpose()?,
        base: source.number("base", table.base.as_ref(), 0..=65_535)?,
        poll: period("poll", &table.poll, Duration::ZERO)?.unwrap_or(default.poll),
        gap: period("gap", &table.gap, Duration::ZERO)?.unwrap_or(default.gap),
        timeout: period("timeout", &table.timeout, MILLISECOND)?.or(default.timeout),
        offline_after: period("offline_after", &table.offline_after, Duration::ZERO)?
            .or(default.offline_after),
        keep_alive: keep_alive.is_some(),
        report: Rules::resolve(&table.report, &default.profile, source)?,
        ..default
    })
}

/// Refuses what means nothing for a device whose lines a program prints.
fn check_program(table: &Table, profile: &Profile, source: &Source) -> Result<(), ConfigError> {
    let timings = [&table.poll, &table.gap].map(|it| it.as_ref().map(Spanned::span));
    if let Some(span) =
        timings.into_iter().chain([table.shared.as_ref().map(Spanned::span)]).flatten().next()
    {
        return Err(source.error_at(
            span,
            "a program prints for one gateway when it likes, so this key does nothing",
        ));
    }
    if profile.spoken().iter().any(|spec| spec.suffix.is_some()) {
        let why =
            "a program's lines have no topic, so in this profile put match in place of suffix";
        return Err(source.error(&table.profile, why));
    }
    Ok(())
}

/// A device that publishes to the local endpoint.
fn resolve_sensor(table: &Table, profile: Profile, source: &Source) -> Result<Device, ConfigError> {
    let timings =
        [&table.poll, &table.gap, &table.timeout].map(|it| it.as_ref().map(Spanned::span));
    let flags = [&table.keep_alive, &table.shared].map(|it| it.as_ref().map(Spanned::span));
    let [address, base] = [&table.address, &table.base].map(|it| it.as_ref().map(Spanned::span));
    let place = [table.bus.as_ref().map(Spanned::span), address, base];
    if let Some(span) = place.into_iter().chain(timings).chain(flags).flatten().next() {
        return Err(source.error_at(span, "an mqtt device publishes to one gateway by itself, so it has a source, and not this key"));
    }
    if !table.writable.is_empty() || !table.subscribe.is_empty() {
        return Err(source.error(&table.name, "nothing can be sent to an mqtt device"));
    }
    let filter = table.source.as_ref().ok_or_else(|| {
        source.error(&table.name, "missing key `source`, the topics that the device publishes to, such as \"tele/plug/#\", or `bus` for a program")
    })?;
    let default = Device::new(table.name.get_ref().as_ref(), Arc::new(profile));
    let offline_after =
        source.period("offline_after", table.offline_after.as_ref(), Duration::ZERO..=DAY)?;
    Ok(Device {
        bus: None,
        source: Some(source.filter(filter)?),
        offline_after: offline_after.or(default.offline_after),
        report: Rules::resolve(&table.report, &default.profile, source)?,
        ..default
    })
}

/// The frames of a CAN device's messages and commands, each with its id in the profile.
fn can_patterns(device: &Device) -> Vec<(IdPattern, u32)> {
    let profile = &device.profile;
    let ids = profile.spoken().iter().map(|it| it.id).chain(profile.command_ids());
    ids.map(|id| (device.can_ids().pattern(id, device.address), id)).collect()
}

/// Why two devices cannot share a bus.
fn conflict(device: &Device, other: &Device) -> Option<String> {
    let name = &other.name;
    match (&device.profile.protocol, &other.profile.protocol) {
        (Protocol::Can(ids), Protocol::Can(_)) => {
            let (ours, theirs) = (can_patterns(device), can_patterns(other));
            let (_, id) =
                ours.iter().find(|(it, _)| theirs.iter().any(|other| it.overlaps(other.0)))?;
            let has_address = ids.address_in(*id, Some(0)).is_some();
            let cure = if has_address { "set address, or give" } else { "give" };
            Some(format!(
                "{name:?} on the same bus uses the id {id:#04X} too; {cure} each its own bus"
            ))
        }
        (ours, theirs) if ours.has_addresses() && ours.shares_a_line_with(theirs) => {
            let address = device.address();
            (address == other.address()).then(|| {
                format!("{name:?} on the same bus has the address {address} too; set address")
            })
        }
        (Protocol::Mqtt, Protocol::Mqtt) => (device.profile == other.profile).then(|| {
            format!("{name:?} on the same bus has this profile too, so both would get the same lines; tell them apart with match")
        }),
        (ours, theirs) if ours == theirs => {
            let ids = |Device { profile, .. }: &Device| -> BTreeSet<u32> {
                profile.spoken().iter().map(|it| it.id).chain(profile.command_ids()).collect()
            };
            let id = *ids(device).intersection(&ids(other)).next()?;
            Some(format!(
                "{name:?} on the same bus uses the id {id:#04X} too; give each its own bus"
            ))
        }
        _ => Some(format!(
            "{name:?} on the same bus has another protocol or framing; give each its own bus"
        )),
    }
}
