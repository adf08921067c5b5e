//! The part of a configuration that undoing leases needs, for a start whose own file is invalid.
//!
//! It is a configuration itself: the gateway's id, the devices that have writable points, their
//! buses, and copies of their profiles. None of those holds a secret. Each file is named after its
//! contents, so a new set is whole before the old one is removed.

mod readable_parts;

pub use readable_parts::ReadableParts;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use toml::Spanned;

use super::{Bus, Device, Gateway, writable};
use crate::profile;
use crate::source::{ConfigError, Source};

const MAIN_PREFIX: &str = "fallback-";
const PROFILE_PREFIX: &str = "profile-";
/// The keys of a device that do nothing for a write.
const UNUSED_KEYS: [&str; 3] = ["keep_alive", "report", "subscribe"];

/// The files to keep beside the leases.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Fallback {
    /// Each name with its text. The configuration comes last. It is empty if nothing is writable.
    pub files: Vec<(String, String)>,
}

/// The tables as they were written, in the order of the checked ones.
#[derive(Deserialize)]
struct Tables {
    bus: Vec<Map<String, Value>>,
    device: Vec<Map<String, Value>>,
}

impl Fallback {
    /// `buses` and `devices` are those of `source`.
    pub(super) fn new(
        gateway: &Gateway,
        buses: &[Bus],
        devices: &[Device],
        source: &Source,
    ) -> Result<Self, ConfigError> {
        let mut fallback = Self::default();
        if devices.iter().all(|device| device.writable.is_empty()) {
            return Ok(fallback);
        }
        let tables: Tables = source.parse_toml()?;
        let (mut bus_tables, mut device_tables) = (Vec::new(), Vec::new());
        for (index, (mut table, bus)) in tables.bus.into_iter().zip(buses).enumerate() {
            let is_needed = |it: &&Device| it.bus == Some(index) && !it.writable.is_empty();
            let Some(first) = devices.iter().find(is_needed) else { continue };
            table.insert("port".into(), writable::absolute_port(&bus.port).into());
            // The speed may have come from the profile of a device that is left out.
            if bus.baud != first.profile.baud {
                table.insert("baud".into(), bus.baud().into());
            }
            bus_tables.push(table);
        }
        for (mut table, device) in tables.device.into_iter().zip(devices) {
            if device.writable.is_empty() {
                continue;
            }
            table.retain(|key, _| !UNUSED_KEYS.contains(&key.as_str()));
            if let Some(Value::String(name)) = table.get_mut("profile") {
                *name = fallback.copy_profile(name, source)?;
            }
            device_tables.push(table);
        }
        fallback.add(MAIN_PREFIX, main_text(&gateway.id, bus_tables, device_tables));
        Ok(fallback)
    }

    /// Whether `file` is of this or of an earlier fallback.
    pub fn is_part(file: &str) -> bool {
        Self::is_configuration(file) || file.starts_with(PROFILE_PREFIX)
    }

    pub fn is_configuration(file: &str) -> bool {
        file.starts_with(MAIN_PREFIX)
    }

    /// Copies a profile and those that it extends. Returns the name by which the copy is found.
    fn copy_profile(&mut self, name: &str, named_in: &Source) -> Result<String, ConfigError> {
        #[derive(Deserialize)]
        struct Outline {
            extends: Option<Spanned<String>>,
        }

        if profile::built_in_text(name).is_ok() {
            return Ok(name.to_owned());
        }
        let source = named_in.read_beside(name)?;
        let mut text = source.text().to_owned();
        if let Some(base) = source.parse_toml::<Outline>()?.extends {
            let copy = self.copy_profile(base.get_ref(), &source)?;
            text.replace_range(base.span(), &to_toml(&copy.into()));
        }
        Ok(self.add(PROFILE_PREFIX, text))
    }

    fn add(&mut self, prefix: &str, text: String) -> String {
        let name = format!("{prefix}{:08x}.toml", crc32fast::hash(text.as_bytes()));
        if self.files.iter().all(|(known, _)| *known != name) {
            self.files.push((name.clone(), text));
        }
        name
    }
}

/// The text of a configuration that has only these tables.
fn main_text(id: &str, buses: Vec<Map<String, Value>>, devices: Vec<Map<String, Value>>) -> String {
    let gateway = to_toml(&json!({"id": id}));
    let (buses, devices) = (to_toml(&buses.into()), to_toml(&devices.into()));
    format!("gateway = {gateway}\nbus = {buses}\ndevice = {devices}\n")
}

/// TOML writes strings, numbers and booleans as JSON does.
fn to_toml(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", items.iter().map(to_toml).collect::<Vec<_>>().join(", "))
        }
        Value::Object(table) => {
            let entries =
                table.iter().map(|(key, value)| format!("{} = {}", json!(key), to_toml(value)));
            format!("{{ {} }}", entries.collect::<Vec<_>>().join(", "))
        }
        scalar => scalar.to_string(),
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "a site names its profiles by paths")]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn it_writes_as_the_configuration_does_without_its_files_and_holds_no_secret() {
        let (site, kept) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let save = |name: &str, text: &str| std::fs::write(site.path().join(name), text).unwrap();
        std::fs::create_dir(site.path().join("bases")).unwrap();
        save("bases/first.toml", "extends = 'deye-3ph-lv'");
        save("bases/second.toml", "extends = \"first.toml\" # beside it\ntimeout = '3s'");
        save("own.toml", "extends = 'bases/second.toml'");
        save("fast.toml", "extends = 'eastron-sdm120'\nbaud = 38400");
        let text = "gateway.id = 'g'
            bus = [{ name = 'a', port = 'a' }, { name = 'b', port = 'b', parity = 'even' }]
            [[device]]
            name = 'meter'
            bus = 'b'
            address = 2
            profile = 'fast.toml'
            [[device]]
            name = 'wechselrichter-süd'
            bus = 'b'
            profile = 'own.toml'
            [[device.writable]] # hunter2
            point = 'power_limit'
            min = 0.5
            [[consumer]]
            name = 'c'
            topics = ['power']
            http = 'http://127.0.0.1:1/hunter2'";
        let config = Config::parse(&Source::new("", site.path(), text)).unwrap();
        drop(site);
        for (name, text) in &config.fallback.files {
            assert!(Fallback::is_part(name) && !text.contains("hunter2"), "{text}");
            std::fs::write(kept.path().join(name), text).unwrap();
        }
        let (main, _) = config.fallback.files.last().unwrap();
        let fallback = Config::load(&kept.path().join(main)).unwrap();
        assert_eq!(fallback.buses, config.buses[1..]);
        assert_eq!(fallback.devices[0].writable, config.devices[1].writable);
    }
}
