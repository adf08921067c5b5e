//! The SolarEdge, Huawei and GoodWe profiles on real devices' registers, served by pymodbus.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::corpus;
use crate::support::devices::{Folder, Pymodbus, read, read_json, values};

/// Reads a device that has these registers, and refuses all others.
fn read_words(profile: &str, words: &BTreeMap<u16, u16>) -> Vec<Value> {
    let lines: Vec<String> = words.iter().map(|(at, word)| format!("{at}: {word:04X}")).collect();
    let folder = Folder::new();
    let device = Pymodbus::start("tcp", &[&folder.save("image.regs", lines.join("\n"))]);
    read(profile, &device.port, &["--address", "1"])
}

#[track_caller]
fn assert_near(found: &BTreeMap<&str, &Value>, point: &str, expected: f64) {
    let value = found.get(point).and_then(|it| it.as_f64());
    assert!(
        value.is_some_and(|it| (it - expected).abs() < 0.01),
        "{point}: {value:?}, not {expected}"
    );
}

/// A dump's registers, with the headers and the zeros that it leaves out.
fn solaredge_words(dump: &Value, meters: u16, batteries: usize) -> BTreeMap<u16, u16> {
    let end = 40_121 + 174 * meters;
    let of_batteries = [57_600, 57_856].into_iter().take(batteries).flat_map(|at| at..at + 154);
    let mut words: BTreeMap<u16, u16> =
        (40_000..end + 2).chain(of_batteries).map(|at| (at, 0)).collect();
    words.extend([(40_002, 1), (40_003, 65), (40_070, 50), (end, 0xFFFF)]);
    for at in (40_121..end).step_by(174) {
        words.extend([(at, 1), (at + 1, 65), (at + 68, 105)]);
    }
    for (at, word) in dump["holding"].as_object().unwrap() {
        words.insert(at.parse().unwrap(), word.as_u64().unwrap() as u16);
    }
    words
}

#[test]
fn solaredge_systems_decode_as_the_reference_decodes_them() {
    for name in ["565", "755", "827", "913"] {
        let path = corpus(&format!("modbus/solaredge/dump-{name}.json"));
        let answers = read_json(&path.with_extension("expected.json"));
        let [meters, batteries] = ["meters", "batteries"].map(|it| answers[it].as_array().unwrap());
        let words = solaredge_words(&read_json(&path), meters.len() as u16, batteries.len());
        let readings = read_words("solaredge", &words);
        let found = values(&readings);
        let of = |part: &Value, key: &str| part[key].as_f64().unwrap_or(0.0);
        let battery_power: f64 = batteries.iter().map(|it| of(it, "dc_power")).sum();
        assert_near(&found, "inverter_power", of(&answers["inverter"], "ac_power"));
        assert_near(&found, "produced", of(&answers["inverter"], "ac_energy") / 1000.0);
        assert_near(
            &found,
            "pv_power",
            (of(&answers["inverter"], "dc_power") + battery_power).max(0.0),
        );
        assert_eq!(found.contains_key("grid_power"), !meters.is_empty());
        assert_eq!(found.contains_key("soc"), !batteries.is_empty());
        if let Some(meter) = meters.first() {
            assert_near(&found, "grid_power", -of(meter, "ac_power"));
            assert_near(&found, "imported", of(meter, "energy_imported") / 1000.0);
            assert_near(&found, "exported", of(meter, "energy_exported") / 1000.0);
        }
        for (number, meter) in (1..).zip(meters).skip(1) {
            assert_near(&found, &format!("instance{number}_W"), of(meter, "ac_power"));
        }
        for (prefix, battery) in ["battery", "battery2"].into_iter().zip(batteries) {
            assert_near(&found, "battery_power", battery_power);
            assert_near(&found, &format!("{prefix}_voltage"), of(battery, "dc_voltage"));
            assert_near(&found, &format!("{prefix}_current"), -of(battery, "dc_current"));
            assert_near(
                &found,
                &format!("{prefix}_temperature"),
                of(battery, "temperature_average"),
            );
        }
    }
}

#[test]
fn goodwe_replies_decode_as_the_reference_decodes_them() {
    let names = [
        ("ppv", "pv_power", 1.0),
        ("active_power", "grid_power", -1.0),
        ("total_inverter_power", "inverter_power", 1.0),
        ("pbattery1", "battery_power", -1.0),
        ("vpv2", "pv2_voltage", 1.0),
        ("ipv1", "pv1_current", 1.0),
        ("vgrid", "grid_l1_voltage", 1.0),
        ("fgrid", "grid_frequency", 1.0),
        ("temperature", "inverter_temperature", 1.0),
        ("e_total", "produced", 1.0),
        ("e_load_total", "consumed", 1.0),
        ("e_bat_charge_total", "charged", 1.0),
        ("e_bat_discharge_day", "discharged_today", 1.0),
        ("battery_soc", "soc", 1.0),
        ("battery_soh", "soh", 1.0),
        ("battery_temperature", "battery_temperature", 1.0),
        ("battery_discharge_limit", "discharge_current_limit", 1.0),
    ];
    let replies = read_json(&corpus("modbus/goodwe-et-replies.json"));
    let compare = |exchange: &Value| {
        let mut words: BTreeMap<u16, u16> =
            (35_100..35_225).chain(37_000..37_024).map(|at| (at, 0)).collect();
        let hex = exchange["reply"].as_str().unwrap();
        let number =
            |at: usize, digits: usize| u16::from_str_radix(&hex[at..at + digits], 16).unwrap();
        let first = exchange["first_address"].as_u64().unwrap() as u16;
        words.extend(
            (0..number(8, 2) / 2).map(|at| (first + at, number(10 + 4 * usize::from(at), 4))),
        );
        let readings = read_words("goodwe-et", &words);
        let answer = |theirs: &str| exchange["expected"][theirs]["value"].as_f64();
        let known =
            names.iter().filter_map(|(theirs, ours, sign)| Some((ours, sign * answer(theirs)?)));
        known.map(|(ours, value)| assert_near(&values(&readings), ours, value)).count()
    };
    std::thread::scope(|scope| {
        let exchanges = replies["exchanges"].as_array().unwrap();
        let threads: Vec<_> = exchanges.iter().map(|it| scope.spawn(|| compare(it))).collect();
        let compared: usize = threads.into_iter().map(|it| it.join().unwrap()).sum();
        assert!(compared > 80, "{compared}");
    });
}

#[test]
fn huawei_s_points_stand_where_the_reference_s_map_has_them() {
    let map = std::fs::read_to_string(corpus("modbus/maps/huawei-sun2000.csv")).unwrap();
    // Each value is its own address, and the high words are 0.
    let mut words: BTreeMap<u16, u16> =
        (32_000..32_120).chain(37_000..37_140).chain(37_758..37_790).map(|at| (at, 0)).collect();
    let mut expected = BTreeMap::new();
    for row in map.lines().skip(1) {
        let cells: Vec<&str> = row.split(',').collect();
        let address: u16 = cells[2].parse().unwrap();
        words.insert(address + u16::from(cells[3].contains("32")), address % 1000);
        expected.insert(cells[0], f64::from(address % 1000) * cells[4].parse::<f64>().unwrap());
    }
    // The meter is normal, and the battery runs.
    words.extend([(37_100, 1), (37_762, 2), (37_000, 2)]);
    let readings = read_words("huawei-sun2000", &words);
    for (theirs, ours, sign) in [
        ("input_power", "pv_power", 1.0),
        ("active_power", "inverter_power", 1.0),
        ("power_meter_active_power", "grid_power", -1.0),
        ("grid_accumulated_energy", "imported", 1.0),
        ("accumulated_yield_energy", "produced", 1.0),
        ("daily_yield_energy", "produced_today", 1.0),
        ("phase_a_voltage", "grid_l1_voltage", 1.0),
        ("grid_frequency", "grid_frequency", 1.0),
        ("internal_temperature", "inverter_temperature", 1.0),
        ("pv_04_voltage", "pv4_voltage", 1.0),
        ("pv_02_current", "pv2_current", 1.0),
        ("storage_state_of_capacity", "soc", 1.0),
        ("storage_bus_voltage", "battery_voltage", 1.0),
        ("storage_bus_current", "battery_current", 1.0),
        ("storage_charge_discharge_power", "battery_power", 1.0),
        ("storage_total_charge", "charged", 1.0),
        ("storage_total_discharge", "discharged", 1.0),
        ("storage_unit_1_battery_temperature", "battery_temperature", 1.0),
    ] {
        assert_near(&values(&readings), ours, sign * expected[theirs]);
    }
}
