//! JK, VE.Direct, P1 meters and private protocols, against captures and an independent parser.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::devices::{Folder, read, read_json, replay, sim, values};
use crate::support::{Process, corpus, in_project, python, run, text, unhex};

#[track_caller]
fn assert_values(readings: &[Value], expected: &Value) {
    let values = values(readings);
    for (point, expected) in expected.as_object().unwrap() {
        let value = values.get(point.as_str()).unwrap_or_else(|| panic!("{point} is missing"));
        let is_near = |(left, right): (f64, f64)| (left - right).abs() < 1e-6;
        let numbers = value.as_f64().zip(expected.as_f64());
        assert!(numbers.map_or(*value == expected, is_near), "{point}: {value}, not {expected}");
    }
}

fn count(readings: &[Value], point: &str) -> usize {
    readings.iter().filter(|it| it["point"] == point).count()
}

/// The captured reply of a JK, with some of its hex digits replaced and its length and sum mended.
fn jk_reply(changes: &[(&str, &str)]) -> Vec<Value> {
    let exchange = &read_json(&corpus("serial/jk-bms-uart.json"))["exchanges"][0];
    let digits = exchange["reply"].as_str().unwrap().to_owned();
    let mut reply =
        unhex(&changes.iter().fold(digits, |all, (old, new)| all.replacen(old, new, 1)));
    reply.truncate(reply.len() - 2);
    let length = reply.len() as u16;
    reply[2..4].copy_from_slice(&length.to_be_bytes());
    reply.extend(reply.iter().map(|&byte| u16::from(byte)).sum::<u16>().to_be_bytes());
    let request = unhex(exchange["request"].as_str().unwrap());
    replay("jk", &Folder::new().save("jk.bin", [request, reply].concat()))
}

#[test]
fn a_jk_gives_the_values_of_its_capture() {
    let expected = &read_json(&corpus("serial/jk-bms-uart.json"))["exchanges"][0]["expected"];
    let mut wanted = json!({
        "voltage": expected["voltage_v"], "current": expected["current_a"], "soc": expected["soc_pct"],
        "mosfet_temperature": expected["mosfet_temp_c"], "temperature": expected["temps_c"][0],
        "temperature2": expected["temps_c"][1], "total_capacity": expected["total_ah"],
        "cycles": expected["cycles"], "battery_power": 111, "cells": 14, "other_alarm": false,
    });
    for (index, volts) in expected["cells_v"].as_array().unwrap().iter().enumerate() {
        wanted[format!("cell{}_voltage", index + 1)] = volts.clone();
    }
    assert_values(&jk_reply(&[]), &wanted);
}

#[test]
fn a_jk_is_read_with_other_cells_signs_and_firmware() {
    let fewer_cells = [("792A", "7927"), ("0E0EF280", "80")];
    assert_values(&jk_reply(&fewer_cells), &json!({ "cell13_voltage": 3.835, "voltage": 53.59 }));
    let cold = [("8480D0", "8407D0"), ("81001E", "810069"), ("8B0000", "8B0200")];
    let expected = json!({ "current": -20, "temperature": -5, "low_temperature_alarm": true });
    assert_values(&jk_reply(&cold), &expected);
    let first_version = [("8480D0", "842AF8"), ("30C001", "30C000")];
    assert_values(&jk_reply(&first_version), &json!({ "current": -10 }));
    let no_version = [("30C001", "30")];
    assert_values(&jk_reply(&no_version), &json!({ "current": 2.08, "soc": 15 }));
}

#[test]
fn each_battery_of_a_jk_pb_bus_has_its_own_records() {
    let capture = corpus("serial/jk-pb-rs485-bus.bin");
    for (address, records, expected) in [
        ("0", 128, json!({ "voltage": 53.533, "temperature": 20.9, "charge_current_limit": 50 })),
        ("1", 125, json!({ "voltage": 53.54, "temperature": 19.9, "charge_current_limit": 25 })),
    ] {
        let args = ["replay", "--json", "--profile", "jk-pb", "--address", address, text(&capture)];
        let readings = run(&args).objects();
        assert_eq!((count(&readings, "soc"), count(&readings, "cell17_voltage")), (records, 0));
        assert_values(&readings, &expected);
        assert_values(
            &readings,
            &json!({ "soc": 99, "total_capacity": 304, "cell16_voltage": 3.345 }),
        );
    }
}

#[test]
fn every_good_block_of_the_victron_captures_is_read() {
    let monitor = replay("vedirect", text(&corpus("serial/vedirect-bmv702.bin")));
    assert_eq!(count(&monitor, "voltage") + count(&monitor, "charged"), 906);
    let expected = json!({
        "voltage": 12.065, "current": -7.625, "battery_power": -92, "soc": 83.9, "charged": 85.27,
        "discharged": 68.43, "time_to_go": 942, "low_voltage_alarm": false,
    });
    assert_values(&monitor, &expected);
    let charger = replay("vedirect", text(&corpus("serial/vedirect-smartsolar.bin")));
    assert_eq!((count(&charger, "pv_power"), count(&charger, "soc")), (493, 0));
    assert_values(&charger, &json!({ "voltage": 12.81, "current": -0.01, "pv_voltage": 0.01 }));
}

/// What dsmr-parser has found in a telegram, under our names.
fn from_dsmr_parser(found: &Value) -> Value {
    let number = |name: &str| found[name]["value"].as_f64();
    let sum =
        |name: &str| (1..=4).filter_map(|it| number(&format!("{name}_TARIFF_{it}"))).sum::<f64>();
    let net = |import: &str, export: &str| Some(1000.0 * (number(import)? - number(export)?));
    let mut expected = json!({
        "grid_power": net("CURRENT_ELECTRICITY_USAGE", "CURRENT_ELECTRICITY_DELIVERY"),
        "imported": sum("ELECTRICITY_USED"),
        "exported": sum("ELECTRICITY_DELIVERED"),
    });
    for phase in 1..=3 {
        let power = format!("INSTANTANEOUS_ACTIVE_POWER_L{phase}");
        expected[format!("l{phase}_power")] =
            net(&format!("{power}_POSITIVE"), &format!("{power}_NEGATIVE")).into();
        expected[format!("l{phase}_voltage")] =
            number(&format!("INSTANTANEOUS_VOLTAGE_L{phase}")).into();
        expected[format!("l{phase}_current")] =
            number(&format!("INSTANTANEOUS_CURRENT_L{phase}")).into();
    }
    for meter in found["MBUS_DEVICES"].as_array().into_iter().flatten() {
        let reading = meter.as_object().unwrap().values().find(|it| it["unit"] == "m3");
        let medium = if meter["MBUS_DEVICE_TYPE"]["value"] == 7 { "water" } else { "gas" };
        if let Some(reading) = reading {
            expected[medium] = reading["value"].clone();
        }
    }
    expected.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    expected
}

#[test]
fn every_p1_telegram_gives_what_dsmr_parser_found() {
    let files = corpus("serial/dsmr").read_dir().unwrap().map(|it| it.unwrap().path());
    let telegrams: Vec<_> = files.filter(|it| it.extension().unwrap() == "txt").collect();
    assert!(telegrams.len() >= 9);
    for telegram in telegrams {
        let expected = from_dsmr_parser(&read_json(&telegram.with_extension("expected.json")));
        assert_values(&replay("dsmr", text(&telegram)), &expected);
    }
}

#[test]
fn dsmr_parser_reads_the_simulated_meter_as_we_do() {
    const PARSE: &str = "import sys\n\
        from dsmr_parser import parsers, telegram_specifications as versions\n\
        telegram = open(sys.argv[1], newline='').read()\n\
        print(parsers.TelegramParser(versions.V5).parse(telegram, throw_ex=True).to_json())";
    let (_sim, port) = sim(&["--profile", "dsmr", "--period", "50ms"]);
    let (mut line, mut received) = (std::fs::File::open(port).unwrap(), String::new());
    while received.matches('/').count() < 2 {
        let mut buffer = [0; 256];
        let size = line.read(&mut buffer).unwrap();
        received.push_str(str::from_utf8(&buffer[..size]).unwrap());
    }
    let folder = Folder::new();
    let file = folder.save("telegram", format!("/{}", received.split('/').nth(1).unwrap()));
    let found = Process::spawn(python().args(["-c", PARSE, &file])).finish().objects();
    let expected = from_dsmr_parser(&found[0]);
    assert_eq!(expected.as_object().unwrap().len(), 13, "{expected}");
    assert_values(&replay("dsmr", &file), &expected);
}

#[test]
fn the_second_device_of_each_example_protocol_is_played_and_read() {
    for name in ["hdlc-rack", "ascii-charger", "j1939-rack"] {
        let path = in_project(&format!("examples/profiles/{name}.toml"));
        let one = |address| ["--profile", text(&path), "--address", address];
        let (_sim, port) = sim(&[one("1"), one("2")].concat());
        let readings = read(text(&path), &port, &["--address", "0x02"]);
        let volts = values(&readings)["voltage"].as_f64().unwrap();
        assert!((48.0..50.0).contains(&volts), "{name}: {volts}");
    }
}
