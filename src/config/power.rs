//! `[power]`: which devices count for the headline figures.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::Device;
use crate::source::{ConfigError, Source, choices};

/// A headline figure of the status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Figure {
    Pv,
    Battery,
    Grid,
    Load,
    Inverter,
    Soc,
}

impl Figure {
    pub const ALL: [Self; 6] =
        [Self::Pv, Self::Battery, Self::Grid, Self::Load, Self::Inverter, Self::Soc];

    /// Its key in `[power]` and in the status, which is also the name of its point.
    pub fn name(self) -> &'static str {
        self.points()[0]
    }

    /// The points that give it, the best first. A battery's `current` counts times its `voltage`.
    pub fn points(self) -> &'static [&'static str] {
        match self {
            Self::Pv => &["pv_power"],
            Self::Battery => &["battery_power", "charge_rate", "current"],
            Self::Grid => &["grid_power"],
            Self::Load => &["load_power"],
            Self::Inverter => &["inverter_power"],
            Self::Soc => &["soc"],
        }
    }

    /// Whether any figure may need a point of this name.
    pub fn reads(point: &str) -> bool {
        point == "voltage" || Self::ALL.iter().any(|figure| figure.points().contains(&point))
    }
}

/// The names of the devices that the site has chosen, for each figure that it does not leave to
/// the gateway.
pub type PowerChoices = BTreeMap<Figure, Vec<String>>;

/// The table as it is written, before it is checked.
pub type Table = BTreeMap<String, Spanned<Names>>;

/// One device, or several.
#[derive(Deserialize)]
#[serde(untagged, expecting = "give a device's name, or a list of names")]
pub enum Names {
    One(String),
    Many(Vec<String>),
}

pub fn resolve(
    table: &Table,
    devices: &[Device],
    source: &Source,
) -> Result<PowerChoices, ConfigError> {
    let mut chosen = PowerChoices::new();
    for (key, entry) in table {
        let Some(figure) = Figure::ALL.into_iter().find(|figure| figure.name() == key) else {
            let known = choices(key, Figure::ALL.map(Figure::name));
            return Err(source.error(entry, format!("[power] has no key {key:?}; {known}")));
        };
        let names = match entry.get_ref() {
            Names::One(name) => vec![name.clone()],
            Names::Many(names) => names.clone(),
        };
        check(figure, &names, devices).map_err(|why| source.error(entry, why))?;
        chosen.insert(figure, names);
    }
    Ok(chosen)
}

fn check(figure: Figure, names: &[String], devices: &[Device]) -> Result<(), String> {
    for (at, name) in names.iter().enumerate() {
        let Some(device) = devices.iter().find(|device| device.name == *name) else {
            let known = choices(name, devices.iter().map(|device| device.name.as_str()));
            return Err(format!("no [[device]] is named {name:?}; {known}"));
        };
        if names[..at].contains(name) {
            return Err(format!("{name:?} is named twice"));
        }
        if !figure.points().iter().any(|point| device.declares(point)) {
            return Err(format!("the profile of {name:?} has no point {:?}", figure.name()));
        }
    }
    Ok(())
}

impl Device {
    /// Whether its profile has a point of this name.
    pub fn declares(&self, point: &str) -> bool {
        self.profile.spoken().iter().any(|spec| spec.reported().any(|it| it.point.name == point))
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;
    use crate::source::Source;

    #[test]
    fn a_choice_that_cannot_work_is_refused_with_its_cause() {
        for (keys, words) in [
            ("grid = 'meter'", "has no key \"grid\""),
            ("grid_power = 'metre'", "no [[device]] is named \"metre\""),
            ("grid_power = ['meter', 'meter']", "named twice"),
            ("soc = 'meter'", "has no point \"soc\""),
            ("soc = 1", "a device's name"),
        ] {
            let text = format!(
                "gateway.id = 'g'\nbus = [{{ name = 'b', port = 'b' }}]\n\
                 device = [{{ name = 'meter', bus = 'b', profile = 'eastron-sdm120' }}]\n[power]\n{keys}"
            );
            let error = Config::parse(&Source::new("site.toml", "", text)).unwrap_err().to_string();
            assert!(error.contains("site.toml:5") && error.contains(words), "{error}");
        }
    }
}
