//! What Home Assistant calls a quantity. It refuses a device class with a unit that it does not
//! list for it, so a unit that is not here gets none.

use crate::model::Point;
use crate::model::behaviour::{Behaviour, ENERGY, REACTIVE_ENERGY};

const BY_UNIT: [(&str, &[&str]); 9] = [
    ("power", &["W", "kW", "MW"]),
    ("voltage", &["V", "mV", "kV"]),
    ("current", &["A", "mA"]),
    ("frequency", &["Hz", "kHz"]),
    ("temperature", &["°C", "°F", "K"]),
    ("apparent_power", &["VA"]),
    ("reactive_power", &["var", "kvar"]),
    ("pressure", &["Pa", "hPa", "kPa", "bar", "mbar"]),
    ("signal_strength", &["dBm"]),
];

pub fn state_class(point: &Point) -> Option<&'static str> {
    match Behaviour::of(point) {
        Behaviour::Measurement => Some("measurement"),
        Behaviour::LifetimeTotal | Behaviour::PeriodicTotal => Some("total_increasing"),
        Behaviour::NetTotal => Some("total"),
        Behaviour::PastTotal => None,
    }
}

pub fn device_class(point: &Point) -> Option<&'static str> {
    let name = point.name.to_lowercase();
    let is_named = |word: &str| {
        name.strip_suffix(word).is_some_and(|rest| rest.is_empty() || rest.ends_with('_'))
    };
    let is_total = Behaviour::of(point) != Behaviour::Measurement;
    match point.unit.as_str() {
        unit if ENERGY.contains(&unit) => Some(if is_total { "energy" } else { "energy_storage" }),
        "ms" | "s" | "min" | "h" | "d" => Some("duration"),
        "m³" if is_total && name.starts_with("gas") => Some("gas"),
        "m³" if is_total && name.starts_with("water") => Some("water"),
        unit if is_total => REACTIVE_ENERGY.contains(&unit).then_some("reactive_energy"),
        "%" if is_named("soc") => Some("battery"),
        "%" if is_named("humidity") => Some("humidity"),
        "%" | "" if is_named("power_factor") || is_named("pf") => Some("power_factor"),
        unit => BY_UNIT.iter().find(|(_, units)| units.contains(&unit)).map(|(class, _)| *class),
    }
}
