//! A device's `writable` and `subscribe`: all that the site lets the gateway send to it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use toml::Spanned;

use super::{Bus, Device, Port};
use crate::profile::{Setting, WriteLimits, WriteMethod};
use crate::source::scalar::{DAY, Exact, MILLISECOND, Period};
use crate::source::{ConfigError, Source, choices};

const DEFAULT_MAX_HOLD: Duration = Duration::from_mins(15);

/// A point that commands may set. It holds all that is needed to put it back, also after a reload
/// has taken it away.
#[derive(Clone, Debug, PartialEq)]
pub struct Writable {
    pub bus: String,
    /// The bus's port, spelled the same from any working directory.
    pub port: String,
    pub device: String,
    pub address: u8,
    /// Other gateways of the site may write it too.
    pub is_shared: bool,
    /// With the site's limits.
    pub setting: Setting,
    pub max_hold: Duration,
    /// The hold of a command that names none.
    pub default_hold: Duration,
    /// A command without a hold stays.
    pub permanent: bool,
    /// How long the device may take to answer.
    pub timeout: Duration,
    /// The other points that its values write.
    pub parts: Vec<Writable>,
    /// The name of the point that it is a part of. Commands cannot name a part.
    pub part_of: Option<String>,
}

impl Writable {
    /// With the profile's own limits.
    pub fn new(bus: &Bus, device: &Device, setting: &Setting) -> Self {
        let own_timeout = match &setting.method {
            WriteMethod::Frame { ack, .. } => ack.timeout,
            WriteMethod::Registers { .. } | WriteMethod::Mode => None,
        };
        let parts = device.profile.settings.iter().filter(|it| setting.has_part(&it.point.name));
        let part_of = Some(setting.point.name.clone());
        Self {
            bus: bus.name.clone(),
            port: absolute_port(&bus.port),
            device: device.name.clone(),
            address: device.address(),
            is_shared: device.shared,
            setting: setting.clone(),
            // A battery is charged or held for hours, and takes no harm from it.
            max_hold: if setting.is_mode() { DAY } else { DEFAULT_MAX_HOLD },
            default_hold: DEFAULT_MAX_HOLD,
            permanent: false,
            timeout: own_timeout.unwrap_or(device.timeout(bus)),
            parts: parts
                .map(|it| Self { part_of: part_of.clone(), ..Self::new(bus, device, it) })
                .collect(),
            part_of: None,
        }
    }

    /// Itself, and then its parts.
    pub fn with_parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.parts)
    }

    pub fn is(&self, device: &str, point: &str) -> bool {
        self.device == device && self.setting.point.name == point
    }

    /// Whether the two are one point, in the same bits and units. Their limits may differ.
    pub fn is_written_like(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.setting, &other.setting);
        self.device == other.device
            && (&ours.point, &ours.field, &ours.method)
                == (&theirs.point, &theirs.field, &theirs.method)
            && self.parts.len() == other.parts.len()
            && self.parts.iter().zip(&other.parts).all(|(own, its)| own.is_written_like(its))
    }
}

/// The port as a configuration spells it, but with no relative path.
pub(super) fn absolute_port(port: &Port) -> String {
    let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
    match port {
        Port::Serial(path) => Port::Serial(absolute(path)).to_string(),
        Port::Slcan(path) => Port::Slcan(absolute(path)).to_string(),
        // A lease is still the same device's once the serial number has been written down.
        Port::Solarman { host, .. } => {
            Port::Solarman { host: host.clone(), serial: None }.to_string()
        }
        other => other.to_string(),
    }
}

/// Each payload of a topic goes to the device as a frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscription {
    pub topic: String,
    pub id: u32,
    pub max_bytes: usize,
}

/// The table as it is written, before it is checked.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    point: String,
    min: Option<Exact>,
    max: Option<Exact>,
    safe: Option<Exact>,
    max_hold: Option<Spanned<Period>>,
    #[serde(default)]
    permanent: bool,
    daily_writes: Option<Spanned<i64>>,
    #[serde(default)]
    parameters: BTreeMap<String, Exact>,
}

/// A point's name, or a table.
pub struct Entry(Table);

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Table;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a point's name, or a table such as { point = \"limit\", max = 50 }")
            }

            fn visit_str<E: de::Error>(self, point: &str) -> Result<Table, E> {
                Ok(Table { point: point.to_owned(), ..Table::default() })
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Table, A::Error> {
                Table::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Either).map(Self)
    }
}

/// One entry of `subscribe` as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubscriptionTable {
    topic: Spanned<String>,
    id: Spanned<i64>,
}

const LISTEN_ONLY: &str = "the bus is listen_only, so nothing can be sent on it";

pub fn resolve(
    entries: &[Spanned<Entry>],
    bus: &Bus,
    device: &Device,
    source: &Source,
) -> Result<Vec<Writable>, ConfigError> {
    let mut all: Vec<Writable> = Vec::new();
    for entry in entries {
        let name = &entry.get_ref().0.point;
        let settings = device.profile.settings.iter().filter(|setting| setting.is_listable());
        let Some(setting) = settings.clone().find(|setting| setting.point.name == *name) else {
            let known = choices(name, settings.map(|setting| setting.point.name.as_str()));
            return Err(source.error(entry, format!("the profile cannot write {name:?}; {known}")));
        };
        let wide = Writable::new(bus, device, setting);
        let shares_bits = |other: &&Writable| {
            let mut theirs = other.with_parts();
            theirs.any(|it| wide.with_parts().any(|own| overlap(&it.setting, &own.setting, device)))
        };
        if bus.listen_only {
            return Err(source.error(entry, LISTEN_ONLY));
        } else if all.iter().any(|other| other.setting.point.name == *name) {
            return Err(source.error(entry, format!("{name:?} is listed twice")));
        } else if let Some(other) = all.iter().find(shares_bits) {
            let why =
                format!("{name:?} and {:?} are the same bits; list one", other.setting.point.name);
            return Err(source.error(entry, why));
        }
        let mut narrow = narrow(wide, entry, source)?;
        narrow_parts(&mut narrow, &entry.get_ref().0).map_err(|why| source.error(entry, why))?;
        all.push(narrow);
    }
    Ok(all)
}

/// Two leases on the same bits would each restore the other's value.
fn overlap(one: &Setting, other: &Setting, device: &Device) -> bool {
    // A SunSpec register counts from the start of its model.
    let is_same_space = one.method == other.method || !device.profile.protocol.spec().has_models;
    let others = other.register_masks();
    let is_shared = |&(address, mask): &(u16, u16)| {
        others.iter().any(|&(other, other_mask)| other == address && other_mask & mask != 0)
    };
    one.point.name == other.point.name
        || is_same_space && one.register_masks().iter().any(is_shared)
}

fn narrow(
    wide: Writable,
    entry: &Spanned<Entry>,
    source: &Source,
) -> Result<Writable, ConfigError> {
    let (table, profile) = (&entry.get_ref().0, wide.setting.limits);
    let or = |own: Option<Exact>, other| own.map_or(other, |own| own.0);
    let most_writes = 1..=i64::from(profile.daily_writes.unwrap_or(100_000));
    let max = or(table.max, profile.max);
    let default_safe = if profile.is_safe_at_max { Some(max) } else { profile.safe };
    let limits = WriteLimits {
        min: or(table.min, profile.min),
        max,
        safe: table.safe.map(|safe| safe.0).or(default_safe),
        daily_writes: source
            .number("daily_writes", table.daily_writes.as_ref(), most_writes)?
            .or(profile.daily_writes),
        ..profile
    };
    let max_hold = source.period("max_hold", table.max_hold.as_ref(), MILLISECOND..=DAY)?;
    let narrow = Writable {
        max_hold: max_hold.unwrap_or(wide.max_hold),
        default_hold: max_hold.unwrap_or(wide.default_hold),
        permanent: table.permanent,
        setting: Setting { limits, ..wide.setting },
        ..wide
    };
    let why = if limits.min < profile.min || limits.max > profile.max || limits.min > limits.max {
        format!("min and max can only narrow the profile's {} to {}", profile.min, profile.max)
    } else if let Some(why) = limits.safe.and_then(|safe| narrow.setting.objection(safe)) {
        format!("the safe value does not fit: {why}; set safe")
    } else if limits.safe.is_none() && matches!(narrow.setting.method, WriteMethod::Frame { .. }) {
        "this point cannot be read, so it needs a safe value; set safe".to_owned()
    } else if limits.daily_writes.is_some() && limits.repeat.is_some() {
        "the profile writes this point again and again, so it cannot have daily_writes".to_owned()
    } else {
        return Ok(narrow);
    };
    Err(source.error(entry, why))
}

/// Gives the parts what the site says of their point.
fn narrow_parts(whole: &mut Writable, table: &Table) -> Result<(), String> {
    let Writable { setting, parts, max_hold, .. } = whole;
    if table.permanent && !parts.is_empty() {
        return Err("this point takes several writes, so it cannot be permanent".to_owned());
    } else if setting.is_mode() && table.safe.is_some() {
        return Err("a mode always goes back to normal, so it takes no safe".to_owned());
    }
    for (name, value) in &table.parameters {
        let known = choices(name, setting.parameters.keys().map(String::as_str));
        let parameter = setting.parameters.get_mut(name);
        *parameter.ok_or_else(|| format!("there is no parameter {name:?}; {known}"))? = value.0;
    }
    let budget = table.daily_writes.as_ref().and(setting.limits.daily_writes);
    for part in parts {
        part.max_hold = *max_hold;
        if let (Some(own), Some(budget)) = (&mut part.setting.limits.daily_writes, budget) {
            *own = budget.min(*own);
        }
        let writes = setting.parts.iter().filter(|it| it.point == part.setting.point.name);
        let mut values = writes.filter_map(|it| setting.operand(&it.value));
        if let Some(why) = values.find_map(|value| part.setting.objection(value)) {
            return Err(format!("a parameter does not fit: {why}"));
        }
    }
    Ok(())
}

/// `neighbours` are all the devices of the bus.
pub fn subscriptions(
    tables: &[SubscriptionTable],
    bus: &Bus,
    device: &Device,
    neighbours: &[&Device],
    source: &Source,
) -> Result<Vec<Subscription>, ConfigError> {
    let resolve = |(at, SubscriptionTable { topic, id: written }): (usize, &SubscriptionTable)| {
        let Some((max_id, max_bytes)) = device.profile.protocol.spec().sendable else {
            return Err(source.error(topic, "only a frame or can device can subscribe"));
        };
        let is_forbidden = |letter: char| letter.is_control() || "+#".contains(letter);
        if !(1..=256).contains(&topic.get_ref().len()) || topic.get_ref().contains(is_forbidden) {
            return Err(source.error(topic, "this must be one whole topic, with no wildcard"));
        } else if bus.listen_only {
            return Err(source.error(topic, LISTEN_ONLY));
        } else if tables[..at].iter().any(|it| (&it.topic, &it.id) == (topic, written)) {
            return Err(source.error(topic, "this subscription is listed twice"));
        }
        let id = source.number("id", Some(written), 0..=max_id.into())?.unwrap_or_default();
        let uses_it = |Device { profile, .. }: &Device| {
            profile.command_ids().any(|own| own == id)
                || profile.message_index(id).is_some()
                || profile.keep_alive.as_ref().is_some_and(|frame| frame.id == id)
        };
        if let Some(Device { name, .. }) = neighbours.iter().find(|other| uses_it(other)) {
            let why = format!("{id:#04X} is the id of a command or a message of {name:?}");
            return Err(source.error(written, why));
        }
        Ok(Subscription { topic: topic.get_ref().clone(), id, max_bytes })
    };
    tables.iter().enumerate().map(resolve).collect()
}
