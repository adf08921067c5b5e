//! Where the power flows now.

pub mod sources;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sources::{Report, Rules, unit_factor};

use crate::config::{Config, Figure};
use crate::field::monitor::{DeviceStatus, LastValue};

/// The home's power flows in watts, and the battery's charge in per cent. A figure that no device
/// reports now is `None`, and is never guessed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Power {
    #[serde(rename = "pv_power")]
    pub pv: Option<f64>,
    /// Positive while charging.
    #[serde(rename = "battery_power")]
    pub battery: Option<f64>,
    /// Positive on import.
    #[serde(rename = "grid_power")]
    pub grid: Option<f64>,
    #[serde(rename = "load_power")]
    pub load: Option<f64>,
    /// The inverters' AC output.
    #[serde(rename = "inverter_power")]
    pub inverter: Option<f64>,
    pub soc: Option<f64>,
    /// By the figure's name. A figure that is no longer reported is here too.
    #[serde(default)]
    pub sources: BTreeMap<String, FigureSource>,
    /// By the figure's name, the devices among which the site has yet to choose.
    #[serde(default)]
    pub open_choices: BTreeMap<String, Vec<String>>,
}

/// Where a figure comes from.
#[derive(Debug, Serialize, Deserialize)]
pub struct FigureSource {
    /// The figure is the sum of what these report.
    pub devices: Vec<String>,
    /// The age of the oldest of their values.
    pub age_seconds: f64,
}

impl Power {
    pub fn of(config: &Config, devices: &[DeviceStatus]) -> Self {
        let inputs: Vec<_> = config.devices.iter().map(|it| inputs(&it.name, devices)).collect();
        let find = |device: usize, point: &str| {
            let named = inputs[device].iter().filter(|(last, _)| last.point == point);
            named.min_by_key(|(last, value)| last.stale || value.is_none()).copied()
        };
        let reports = |device: usize, point: &str| match find(device, point) {
            Some((last, Some(value))) if !last.stale => Report::Value(value),
            Some(_) => Report::Silent,
            None => Report::Lacking,
        };
        let (rules, mut origins, mut open_choices) =
            (Rules::new(config), BTreeMap::new(), BTreeMap::new());
        let [pv, battery, grid, load, inverter, soc] = Figure::ALL.map(|figure| {
            let choice = rules.open_choice(figure, &reports);
            if !choice.is_empty() {
                open_choices.insert(figure.name().to_owned(), choice);
            }
            let mut sources = rules.sources(figure, &reports);
            let sum = sources.iter().filter_map(|it| it.value(&reports)).reduce(|sum, it| sum + it);
            if sum.is_some() {
                sources.retain(|it| it.value(&reports).is_some());
            }
            let ages =
                sources.iter().filter_map(|it| Some(find(it.device, it.point)?.0.age_seconds));
            let (devices, age_seconds) = (rules.names(&sources), ages.reduce(f64::max)?);
            origins.insert(figure.name().to_owned(), FigureSource { devices, age_seconds });
            sum.map(|sum| round(figure, sum))
        });
        Self { pv, battery, grid, load, inverter, soc, sources: origins, open_choices }
    }
}

/// To a watt, or to a tenth of a per cent. Adding 0 turns -0 into 0.
pub fn round(figure: Figure, value: f64) -> f64 {
    let steps = if figure == Figure::Soc { 10.0 } else { 1.0 };
    (steps * value).round() / steps + 0.0
}

/// The values of the device `name` that a figure may need, each with its number in the base unit.
fn inputs<'a>(name: &str, devices: &'a [DeviceStatus]) -> Vec<(&'a LastValue, Option<f64>)> {
    let values = devices.iter().filter(|it| it.name == name).flat_map(|it| &it.values);
    let in_base_unit = |last: &'a LastValue| {
        let factor = unit_factor(&last.point, last.unit.as_deref()?)?;
        let value = last.value.as_f64().map(|value| value * factor);
        (value.is_some() || last.has_had_value).then_some((last, value))
    };
    values.filter(|last| Figure::reads(&last.point)).filter_map(in_base_unit).collect()
}
