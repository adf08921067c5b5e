use std::fmt::Write;

use serde_json::json;

use super::*;
use crate::source::Source;

/// A name, a profile, and values. A point whose name ends in `?` is stale.
type Reporter<'a> = (&'a str, &'a str, &'a [(&'a str, f64, &'a str)]);

const METER: Reporter<'_> = ("heat-pump", "eastron-sdm120", &[("grid_power", 700.0, "W")]);
const BATTERY: Reporter<'_> =
    ("battery", "daly", &[("soc", 24.0, "%"), ("voltage", 50.0, "V"), ("current", 8.0, "A")]);
const INVERTER: Reporter<'_> = (
    "inverter",
    "deye-1ph",
    &[
        ("pv_power", 3.0, "kW"),
        ("battery_power", 900.0, "W"),
        ("grid_power", -5.0, "W"),
        ("soc", 0.0, "%"),
    ],
);

fn power(choices: &str, reporters: &[Reporter<'_>]) -> Power {
    let (mut text, mut statuses) = (format!("gateway.id = 'g'\n[power]\n{choices}\n"), Vec::new());
    for (name, profile, values) in reporters {
        let scheme = if profile.ends_with("-can") { "can://" } else { "" };
        writeln!(text, "[[bus]]\nname = '{name}'\nport = '{scheme}{name}'").unwrap();
        writeln!(text, "[[device]]\nname = '{name}'\nbus = '{name}'\nprofile = '{profile}'")
            .unwrap();
        let value = |&(point, value, unit): &(&str, f64, &str)| {
            let (point, stale) = (point.trim_end_matches('?'), point.ends_with('?'));
            json!({"message": "m", "point": point, "value": value, "unit": unit, "stale": stale})
        };
        let status = json!({
            "name": name, "description": "", "bus": name, "state": "online", "messages": 1,
            "values": values.iter().map(value).collect::<Vec<_>>(), "values_omitted": 0,
        });
        statuses.push(serde_json::from_str(&status.to_string()).unwrap());
    }
    Power::of(&Config::parse(&Source::new("", "", text)).unwrap(), &statuses)
}

#[test]
fn each_figure_is_that_of_the_device_that_knows_best() {
    let power = power("", &[METER, INVERTER, BATTERY]);
    let figures = [power.pv, power.battery, power.grid, power.load, power.soc];
    assert_eq!(figures, [Some(3000.0), Some(900.0), Some(-5.0), None, Some(24.0)]);
    assert_eq!(power.sources["grid_power"].devices, ["inverter"]);
    assert_eq!(power.sources["soc"].devices, ["battery"]);
}

#[test]
fn a_battery_stands_in_for_a_silent_inverter_but_a_meter_does_not() {
    let stale = [("pv_power?", 3.0, "kW"), ("battery_power?", 9.0, "W"), ("grid_power?", 5.0, "W")];
    for values in [&stale[..], &[]] {
        let power = power("", &[METER, ("inverter", "deye-1ph", values), BATTERY]);
        assert_eq!([power.pv, power.battery, power.grid], [None, Some(400.0), None]);
        assert_eq!(power.sources.contains_key("grid_power"), !values.is_empty());
    }
}

#[test]
fn of_two_bare_meters_neither_is_the_grid_until_the_site_says_so() {
    let mains = ("mains", "eastron-sdm120", &[("grid_power", -20.0, "W")][..]);
    assert_eq!(power("", &[mains]).grid, Some(-20.0));
    let open = power("", &[METER, mains]);
    assert_eq!(
        (open.grid, open.open_choices["grid_power"].join(" ")),
        (None, "heat-pump mains".into())
    );
    let chosen = power("grid_power = 'mains'", &[METER, mains]);
    assert_eq!((chosen.grid, chosen.open_choices.len()), (Some(-20.0), 0));
}

#[test]
fn the_site_can_overrule_each_figure() {
    let choices = "grid_power = ['heat-pump', 'inverter']\nsoc = 'inverter'\n\
        battery_power = 'battery'\npv_power = []";
    let power = power(choices, &[METER, INVERTER, BATTERY]);
    let figures = [power.pv, power.battery, power.grid, power.soc];
    assert_eq!(figures, [None, Some(400.0), Some(695.0), Some(0.0)]);
}

#[test]
fn an_inverter_without_a_meter_of_its_own_asks_for_the_sites_choice() {
    let power = power("", &[METER, ("inverter", "huawei-sun2000", &[("pv_power", 9.0, "W")])]);
    assert_eq!(
        (power.grid, power.open_choices["grid_power"].join(" ")),
        (None, "heat-pump inverter".into())
    );
}

#[test]
fn a_solar_charger_tells_the_batterys_power_only_if_the_battery_does_not() {
    let charger = ("mppt", "ems", &[("pv_power", 99.0, "W"), ("battery_power", 95.0, "W")][..]);
    assert_eq!(power("", &[charger]).battery, Some(95.0));
    assert_eq!(power("", &[charger, BATTERY]).battery, Some(400.0));
}

#[test]
fn packs_of_one_kind_are_added_up_but_a_stack_on_two_wires_is_not() {
    let values = &[("battery_power", 540.0, "W")][..];
    let (can, rs485) = (("can", "pylontech-can", values), ("rs485", "pylontech-rs485", values));
    assert_eq!(power("", &[can, ("second", "pylontech-can", values)]).battery, Some(1080.0));
    let open = power("", &[can, rs485]);
    assert_eq!((open.battery, open.open_choices["battery_power"].len()), (None, 2));
    assert!(power("", &[can, rs485, INVERTER]).open_choices.is_empty());
}
