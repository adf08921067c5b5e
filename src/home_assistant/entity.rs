//! A point as one of Home Assistant's entities: its topics, and the payload that announces it.
//!
//! Each state has a topic of its own and is the bare value, so no payload holds a template.

use rust_decimal::Decimal;
use serde::Serialize;

use super::classes::{device_class, state_class};
use crate::config::{Device, Writable};
use crate::model::{Point, PointType, Raw, Value};
use crate::wire::Topics;

/// What Home Assistant takes for an unknown state.
pub const UNKNOWN: &str = "None";
/// Home Assistant refuses a longer state.
const MAX_STATE_CHARS: usize = 255;
/// The least `step` that Home Assistant allows a number entity: 0.001.
const LEAST_STEP: Decimal = Decimal::from_parts(1, 0, 0, false, 3);

/// Names an entity across restarts. It is stored, so fields are only ever added.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Identity {
    #[prost(string, tag = "1")]
    pub device: String,
    /// Empty for the entity that sets a point.
    #[prost(string, tag = "2")]
    pub message: String,
    #[prost(string, tag = "3")]
    pub point: String,
}

impl Identity {
    pub fn new(device: &str, message: &str, point: &str) -> Self {
        Self { device: device.into(), message: message.into(), point: point.into() }
    }

    pub fn of_setting(writable: &Writable) -> Self {
        Self::new(&writable.device, "", &writable.setting.point.name)
    }

    pub fn is_setting(&self) -> bool {
        self.message.is_empty()
    }
}

/// The topics of one gateway's entities.
#[derive(Default)]
pub struct TopicNames {
    pub prefix: String,
    gateway: String,
    /// What the gateway's own topics start with.
    root: String,
    discovery_prefix: String,
}

/// Replaces the characters that Home Assistant does not allow in a discovery topic.
fn slug(text: &str) -> String {
    let allowed =
        |letter: char| if letter.is_ascii_alphanumeric() || letter == '-' { letter } else { '_' };
    text.chars().take(128).map(allowed).collect()
}

impl TopicNames {
    pub fn new(prefix: &str, gateway: &str, discovery_prefix: &str) -> Self {
        Self {
            prefix: prefix.into(),
            gateway: gateway.into(),
            root: Topics::new(prefix, gateway).home_assistant(),
            discovery_prefix: discovery_prefix.into(),
        }
    }

    pub fn birth(&self) -> String {
        format!("{}/status", self.discovery_prefix)
    }

    pub fn gateway_online(&self) -> String {
        format!("{}/online", self.root)
    }

    pub fn device_online(&self, device: &str) -> String {
        format!("{}/online/{device}", self.root)
    }

    pub fn state(&self, id @ Identity { device, message, point }: &Identity) -> String {
        if id.is_setting() {
            format!("{}/setting/{device}/{point}", self.root)
        } else {
            format!("{}/state/{device}/{message}/{point}", self.root)
        }
    }

    pub fn set(&self, device: &str, point: &str) -> String {
        format!("{}/set/{device}/{point}", self.root)
    }

    pub fn discovery(&self, id: &Identity, kind: PointType) -> String {
        let component = match (id.is_setting(), kind) {
            (false, PointType::Boolean) => "binary_sensor",
            (false, _) => "sensor",
            (true, PointType::Boolean) => "switch",
            // Only a mode is a text that can be set.
            (true, PointType::Text) => "select",
            (true, _) => "number",
        };
        // Two names may have one slug.
        let checksum = crc32fast::hash(self.unique_id(id).as_bytes());
        let (node, object) = (slug(&self.gateway), slug(&format!("{}_{}", id.device, id.point)));
        format!(
            "{}/{component}/ampgate_{node}/{object}_{checksum:08x}/config",
            self.discovery_prefix
        )
    }

    fn unique_id(&self, Identity { device, message, point }: &Identity) -> String {
        format!("ampgate/{}/{device}/{message}/{point}", self.gateway)
    }
}

/// The payload of a discovery topic. The field names are Home Assistant's.
#[derive(Default, Serialize)]
struct Announcement<'a> {
    name: String,
    unique_id: String,
    state_topic: String,
    availability: [Availability; 2],
    availability_mode: &'a str,
    device: DeviceInfo<'a>,
    origin: Origin<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unit_of_measurement: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    device_class: Option<&'a str>,
    /// What only some components have.
    #[serde(flatten)]
    more: serde_json::Map<String, serde_json::Value>,
}

#[derive(Default, Serialize)]
struct Availability {
    topic: String,
}

#[derive(Default, Serialize)]
struct DeviceInfo<'a> {
    identifiers: [String; 1],
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    model: &'a str,
}

#[derive(Default, Serialize)]
struct Origin<'a> {
    name: &'a str,
    sw_version: &'a str,
}

impl<'a> Announcement<'a> {
    fn new(names: &TopicNames, id: &Identity, device: &'a Device, name: &str) -> Self {
        let mut letters = name.chars().map(|letter| if letter == '_' { ' ' } else { letter });
        Self {
            name: letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect(),
            unique_id: names.unique_id(id),
            state_topic: names.state(id),
            availability: [names.gateway_online(), names.device_online(&device.name)]
                .map(|topic| Availability { topic }),
            availability_mode: "all",
            device: DeviceInfo {
                identifiers: [format!("ampgate/{}/{}", names.gateway, device.name)],
                name: &device.name,
                model: &device.profile.description,
            },
            origin: Origin { name: "ampgate", sw_version: env!("CARGO_PKG_VERSION") },
            ..Self::default()
        }
    }

    fn add(&mut self, key: &str, value: impl Into<serde_json::Value>) {
        self.more.insert(key.to_owned(), value.into());
    }

    fn finish(&self) -> String {
        // It has only texts for keys, and numbers that are finite.
        serde_json::to_string(self).unwrap_or_default()
    }
}

fn unit(point: &Point) -> Option<&str> {
    Some(point.unit.as_str()).filter(|unit| !unit.is_empty())
}

fn is_number(point: &Point) -> bool {
    !matches!(point.kind, PointType::Boolean | PointType::Text) && point.labels.is_empty()
}

/// The discovery payload of a sensor or a binary sensor.
pub fn announce_reading(
    names: &TopicNames,
    id: &Identity,
    device: &Device,
    point: &Point,
) -> String {
    let mut specs = (device.profile.spoken().iter())
        .filter_map(|message| Some((&message.name, message.spec_of(&point.name)?)));
    let is_item =
        specs.clone().any(|(message, spec)| *message == id.message && spec.list.is_some());
    let name = if specs.nth(1).is_some() {
        format!("{} {}", id.message, id.point)
    } else {
        id.point.clone()
    };
    let mut announcement = Announcement::new(names, id, device, &name);
    if is_number(point) {
        announcement.unit_of_measurement = unit(point);
        announcement.device_class = device_class(point);
        if let Some(state_class) = state_class(point) {
            announcement.add("state_class", state_class);
        }
        if matches!(point.kind, PointType::Integer | PointType::Unsigned) && !point.has_exponent {
            let digits = point.scale.normalize().scale().max(point.offset.normalize().scale());
            announcement.add("suggested_display_precision", digits);
        }
    }
    // Each cell of each module would bury the rest.
    if is_item {
        announcement.add("entity_category", "diagnostic");
    }
    announcement.finish()
}

/// The discovery payload of a number, a switch or a select.
pub fn announce_setting(names: &TopicNames, device: &Device, writable: &Writable) -> String {
    let (id, point, limits) =
        (Identity::of_setting(writable), &writable.setting.point, writable.setting.limits);
    let mut announcement = Announcement::new(names, &id, device, &format!("set {}", point.name));
    announcement.add("command_topic", names.set(&device.name, &point.name));
    if writable.setting.is_mode() {
        let allowed = |number: i64| (limits.min..=limits.max).contains(&number.into());
        let options = point.labels.iter().filter(|(number, _)| allowed(**number));
        announcement.add("options", options.map(|(_, label)| label.as_str()).collect::<Vec<_>>());
    } else if point.kind != PointType::Boolean {
        let is_whole =
            matches!(point.kind, PointType::Integer | PointType::Unsigned) && !point.has_exponent;
        let step = if is_whole { point.scale.abs().max(LEAST_STEP) } else { LEAST_STEP };
        announcement.unit_of_measurement = unit(point);
        for (key, number) in [("min", limits.min), ("max", limits.max), ("step", step)] {
            announcement.add(key, number.as_f64());
        }
        // A slider would send a command at each touch.
        announcement.add("mode", "box");
    }
    announcement.finish()
}

fn switched(is_on: bool) -> String {
    (if is_on { "ON" } else { "OFF" }).to_owned()
}

pub fn reading_state(point: &Point, raw: Raw<'_>, value: Value<'_>) -> String {
    match (value, point.label(raw)) {
        (Value::Boolean(flag), _) => switched(flag),
        (Value::Unavailable | Value::Text(""), _) => UNKNOWN.to_owned(),
        (Value::Text(text), _) | (_, Some(text)) => text.chars().take(MAX_STATE_CHARS).collect(),
        (Value::Number(number), None) => number.to_string(),
    }
}

/// The state of a number, a switch or a select. Home Assistant refuses a number outside the
/// entity's range, so that is shown as unknown.
pub fn setting_state(writable: &Writable, value: Option<Decimal>) -> String {
    let (kind, limits) = (writable.setting.point.kind, writable.setting.limits);
    match value {
        Some(value) if kind == PointType::Boolean => switched(!value.is_zero()),
        Some(value) if writable.setting.is_mode() => writable.setting.named(value).to_string(),
        Some(value) if (limits.min..=limits.max).contains(&value) => value.normalize().to_string(),
        _ => UNKNOWN.to_owned(),
    }
}
