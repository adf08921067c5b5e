//! The built-in battery profiles, on frames that are built here.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::{Bus, Device, Port};
use crate::field::ById;
use crate::field::protocol::pylontech::codec::Frame;
use crate::field::testing::{built_in, serial_bus};
use crate::field::{BusProtocol, Fault, Sample, Sink};
use crate::model::{Uptime, earliest};
use crate::profile::{BUILT_IN, Profile, Protocol};
use crate::sim::{Household, NoSink, Player};
use crate::testing::at_ms;

/// A gateway with one battery.
struct Gateway {
    device: Device,
    decoder: ById,
    protocol: Box<dyn BusProtocol>,
    latest: Latest,
}

/// The last word on each point.
struct Latest {
    profile: Arc<Profile>,
    readings: BTreeMap<String, Reading>,
}

struct Reading {
    value: String,
    topic: String,
    is_raised: bool,
}

impl Sink for Latest {
    fn message(&mut self, sample: Sample<'_>, _: Uptime) {
        let spec = &self.profile.messages[sample.origin.message];
        for (point, raw) in sample.points.iter().zip(sample.values.iter()) {
            let Some(value) = point.value(raw) else { continue };
            let reading = Reading {
                value: value.to_string(),
                topic: spec.topic.clone(),
                is_raised: spec.is_raised(&spec.topic, point, raw),
            };
            self.readings.insert(point.name.clone(), reading);
        }
    }

    fn fault(&mut self, _: Fault, _: Uptime) {}
}

fn bus_for(profile: &Profile) -> Bus {
    match profile.protocol {
        Protocol::Can(_) => Bus::new("can", Port::Slcan("tty".into()), None),
        _ => serial_bus(),
    }
}

fn bytes(hex: &str) -> Vec<u8> {
    let digits = hex.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

impl Gateway {
    fn new(name: &str) -> Self {
        let devices = built_in(&[name]);
        let device = devices[0].1.clone();
        Self {
            decoder: ById::new(&devices),
            protocol: crate::field::bus_protocol(&bus_for(&device.profile), &devices).unwrap(),
            latest: Latest { profile: device.profile.clone(), readings: BTreeMap::new() },
            device,
        }
    }

    /// Hears the payload of a CAN or serial frame.
    fn hears(&mut self, id: u32, payload: &str) -> &mut Self {
        self.decoder.decode(id, &bytes(payload), at_ms(1), &mut self.latest);
        self
    }

    /// Overhears a module's reply in Pylontech's framing. `payload` starts after the header.
    fn overhears(&mut self, second: u64, module: u8, command: u8, payload: &str) -> &mut Self {
        let Protocol::Pylontech(dialect) = self.device.profile.protocol else { panic!() };
        let address = self.device.address() + module - 1;
        let header = if command == 0x92 { vec![address] } else { vec![0, address] };
        for (code, payload) in [(command, vec![address]), (0, [header, bytes(payload)].concat())] {
            let frame = Frame { version: dialect.version, address, code, payload: &payload };
            self.protocol.handle_bytes(&frame.to_bytes(), at_ms(1000 * second), &mut self.latest);
        }
        self
    }

    /// Talks to the simulator for some seconds.
    fn reads_simulator(&mut self) {
        let (bus, mut now) = (bus_for(&self.device.profile), at_ms(1));
        let devices = [self.device.clone()];
        let mut player = Player::on_bus(&bus, &devices, Household::new(0.0, 1), now);
        self.protocol.handle_open();
        while now < at_ms(12_000) {
            if let Some(bytes) = self.protocol.poll_transmit(now, &mut self.latest) {
                player.handle_bytes(&bytes, now, &mut NoSink);
            }
            if let Some(bytes) = player.poll_transmit(now, &mut NoSink) {
                self.protocol.handle_bytes(&bytes, now, &mut self.latest);
            }
            now = now.max(earliest([self.protocol.deadline(), player.deadline()]).unwrap());
        }
    }

    fn show(&self, points: &str) -> String {
        let value = |point| self.latest.readings.get(point).map_or("none", |it| &it.value);
        points.split(' ').map(value).collect::<Vec<_>>().join(" ")
    }

    /// The names of the raised alarms, in alphabetical order.
    fn raised(&self) -> String {
        let raised = self.latest.readings.iter().filter(|(_, reading)| reading.is_raised);
        raised.map(|(name, _)| name.trim_start_matches("module1_")).collect::<Vec<_>>().join(" ")
    }
}

const TOTALS: &str = "soc voltage current battery_power";

#[test]
fn every_battery_has_the_totals_and_alarms_of_which_a_healthy_one_raises_none() {
    let home = Household::new(0.0, 1);
    let expected = [home.soc, home.battery_v(), home.battery_w / home.battery_v(), home.battery_w];
    let mut batteries = 0;
    for (name, _) in BUILT_IN {
        let profile = &built_in(&[name])[0].1.profile;
        // Inverters speak Modbus, and the board's own nodes have no such topic.
        let has_topic = profile.spoken().iter().any(|spec| spec.topic == "battery");
        if profile.protocol.modbus().is_some() || !has_topic {
            continue;
        }
        batteries += 1;
        let mut gateway = Gateway::new(name);
        gateway.reads_simulator();
        for (point, expected) in TOTALS.split(' ').zip(expected) {
            let value: f64 = gateway.show(point).parse().expect(name);
            assert!((value / expected - 1.0).abs() < 0.05, "{name} {point}: {value}, {expected}");
        }
        assert!(gateway.latest.readings.values().any(|it| it.topic == "alarm"), "{name}");
        assert_eq!(gateway.raised(), "", "{name}");
        let mut alarms = profile.spoken().iter().filter(|spec| spec.topic == "alarm");
        assert!(alarms.all(|spec| gateway.device.report.of_message(spec).is_on_change()), "{name}");
    }
    assert_eq!(batteries, 15);
}

const CAN: [&str; 7] = [
    "pylontech-can",
    "byd-can",
    "deye-can",
    "discover-can",
    "dyness-can",
    "lg-resu-can",
    "seplos-can",
];
const LIMITS: &str = "charge_current_limit discharge_current_limit";

#[test]
fn limits_are_magnitudes_whatever_their_sign_on_the_wire() {
    for name in CAN {
        for payload in ["1402 F401 2003 C201", "1402 F401 E0FC C201", "1402 0CFE E0FC C201"] {
            assert_eq!(Gateway::new(name).hears(0x351, payload).show(LIMITS), "50 80", "{name}");
        }
    }
    for payload in ["D002 AFC8 01F4 FCE0 C0", "D002 AFC8 01F4 0320 C0"] {
        let mut gateway = Gateway::new("pylontech-rs485");
        gateway.overhears(1, 1, 0x92, payload);
        assert_eq!(gateway.show("module1_discharge_current_limit"), "80");
    }
}

#[test]
fn a_can_field_that_is_not_filled_has_no_value() {
    for (id, payload, points) in [
        (0x351, "FFFF 0080 FFFF 0000", "charge_voltage_limit discharge_voltage_limit"),
        (0x351, "FFFF 0080 FFFF FFFF", LIMITS),
        (0x355, "FFFF FFFF 0000", "soc soh fine_soc"),
        (0x356, "0080 0080 0080", "voltage current temperature battery_power"),
        (0x373, "0000 FFFF 0000 FFFF", "min_cell_voltage max_cell_voltage"),
        (0x373, "0000 FFFF 0000 FFFF", "min_cell_temperature max_cell_temperature"),
        (0x378, "FFFFFFFF FFFFFFFF", "charged discharged"),
    ] {
        let shown = Gateway::new("seplos-can").hears(id, payload).show(points);
        assert!(shown.split(' ').all(|value| value == "unavailable"), "{points}: {shown}");
    }
    let mut gateway = Gateway::new("pylontech-can");
    gateway.hears(0x356, "8813 FFFF FFFF");
    assert_eq!(gateway.show("current temperature battery_power"), "-0.1 -0.1 -5");
}

#[test]
fn a_deye_s_fault_counters_are_not_taken_for_its_limits() {
    let mut gateway = Gateway::new("deye-can");
    gateway.hears(0x351, "4802 6400 FC08 E001").hears(0x351, "0000 0000 0300 0000");
    assert_eq!(gateway.show(LIMITS), "10 230");
    assert_eq!(gateway.show("charge_voltage_limit discharge_voltage_limit"), "58.4 48");
}

#[test]
fn a_deye_s_power_has_the_sign_of_its_mode() {
    for (maker, expected) in [("4459303031", "-10 -500"), ("50594C4F4E", "10 500")] {
        let mut gateway = Gateway::new("deye-can");
        gateway.hears(0x35E, maker).hears(0x356, "8813 6400 C800");
        assert_eq!(gateway.show("current battery_power"), expected);
    }
}

/// 13 V, and the raw values -100, 3,000 and 6,000 for the current and the capacities.
fn jbd(protections: &str, switches: &str, tail: &str) -> String {
    format!(
        "0514 FF9C 0BB8 1770 0001 0000 00000000 {protections} 21 32 {switches} 04 01 0B77 {tail}"
    )
}

#[test]
fn a_jbd_counts_in_large_units_if_either_flag_says_so() {
    let (small, large) = ("-1 30 60 -13", "-10 300 600 -130");
    for (switches, tail, expected) in [
        ("03", "", small),
        ("03", "37 0000 1770 0BB8 0000", small),
        ("03", "88 0000 1770 0BB8 0000", large),
        ("83", "", large),
        ("83", "88 0000 1770 0BB8 0000", large),
    ] {
        let mut gateway = Gateway::new("jbd");
        gateway.hears(3, &jbd("0000", switches, tail));
        let points = "current remaining_capacity total_capacity battery_power";
        assert_eq!(gateway.show(points), expected, "{switches} {tail}");
    }
}

#[test]
fn frames_raise_their_alarms_by_name_and_states_raise_none() {
    for (name, id, payload, expected) in [
        ("jbd", 3, &*jbd("0401", "03", ""), "high_cell_voltage_alarm short_circuit_alarm"),
        ("jbd", 3, &jbd("2000", "03", ""), "other_alarm"),
        // The owner has turned charging off.
        ("jbd", 3, &jbd("1000", "02", ""), ""),
        ("daly", 0x98, "08 00 00 00000000 00", "low_cell_voltage_alarm voltage_faults"),
        ("daly", 0x98, "00 00 08 00000000 00", "current_alarm current_faults"),
        ("daly", 0x98, "00 00 00 00000100 00", "other_faults"),
        // It is full.
        ("daly", 0x98, "00 00 30 00000000 00", ""),
        ("deye-can", 0x359, "8000 0000 0000 0000", "faults low_charge_temperature_alarm"),
        ("deye-can", 0x359, "0000 0000 0000 4000", "faults"),
        ("deye-can", 0x364, "01 00 00 01 02 000000", "modules_offline"),
        ("lg-resu-can", 0x359, "0010 0000", "cell_imbalance_warning warnings"),
        ("lg-resu-can", 0x359, "0000 0100", "alarms"),
        ("seplos-can", 0x359, "0000 0010 02", "cell_warning"),
        ("byd-can", 0x372, "0100 0000 0000 0100", "modules_offline"),
        ("pylontech-can", 0x35C, "F800", ""),
    ] {
        assert_eq!(Gateway::new(name).hears(id, payload).raised(), expected, "{name} {payload}");
    }
}

#[test]
fn modules_raise_their_alarms_by_name_and_states_raise_none() {
    let seplos =
        |events: &str| format!("020000 0100 0000 14 {events} 03 FFFF 02 0000 0000 000000000000");
    for (name, payload, expected) in [
        ("pylontech-rs485", "020002 0100 000000 00 0E 80 0000", "cell_voltage_alarm"),
        ("pylontech-rs485", "020000 0101 000000 00 0E 80 0000", "temperature_alarm"),
        ("pylontech-rs485", "020000 0100 000200 00 0E 80 0000", "voltage_state"),
        (
            "pace-rs485",
            "020000 0100 000000 4000 0E00 00 0000 0000",
            "protections short_circuit_alarm",
        ),
        ("pace-rs485", "020000 0100 000000 0000 0E00 00 0000 0080", "low_soc_warning warnings"),
        ("pace-rs485", "020000 0100 000000 0000 0E00 04 0000 0000", "faults"),
        // It is full, and balances its cells.
        ("pace-rs485", "020000 0100 000000 0080 0E00 00 FFFF 0000", ""),
        ("seplos-rs485", &seplos("000200000000"), "event2 high_cell_voltage_alarm"),
        // It heats and balances its cells, and waits to be topped up.
        ("seplos-rs485", &seplos("000000400002"), ""),
    ] {
        let mut gateway = Gateway::new(name);
        gateway.overhears(1, 1, 0x44, payload);
        assert_eq!(gateway.show("module1_voltage_state").len(), 1, "{name} {payload}");
        assert_eq!(gateway.raised(), expected, "{name} {payload}");
    }
}

#[test]
fn a_pylontech_module_has_its_capacities_above_65_ah_and_never_their_marker() {
    for (items, expected) in [
        ("FFFF 04 FFFF 0001 0124F8 0186A0", "75 100"),
        ("FFFF 06 FFFF 0001 0124F8 0186A0 00000000", "75 100"),
        ("FFFF 02 FFFF 0001", "unavailable unavailable"),
    ] {
        let mut gateway = Gateway::new("pylontech-rs485");
        gateway.overhears(1, 1, 0x42, &format!("010CE4 010000 000A C350 {items}"));
        assert_eq!(gateway.show("module1_remaining_capacity module1_total_capacity"), expected);
        assert_eq!(gateway.show("module1_temperature1"), "unavailable", "0 K is no reading");
    }
}

#[test]
fn packs_add_up_by_their_capacities_and_one_that_drops_out_is_an_alarm() {
    // At 50 V, one discharges 10 A with 20 of 100 Ah left, and the other 5 A with 180 of 300 Ah.
    let spare = "0000 0000 0000 0000";
    for (name, packs) in [
        ("pace-rs485", ["FC18 C350 07D0 03 2710 0001 2710", "FE0C C350 4650 03 7530 0001 7530"]),
        (
            "seplos-rs485",
            [
                &format!("FC18 1388 07D0 0A 2710 00C8 2710 0001 03E8 1388 {spare}"),
                &format!("FE0C 1388 4650 0A 7530 0258 7530 0001 03E8 1388 {spare}"),
            ],
        ),
    ] {
        let mut gateway = Gateway::new(name);
        let [first, second] = packs.map(|pack| format!("010CE4 010B77 {pack}"));
        for time in [1, 2] {
            gateway.overhears(time, 1, 0x42, &first).overhears(time, 2, 0x42, &second);
        }
        assert_eq!((&*gateway.show(TOTALS), &*gateway.raised()), ("50 50 -15 -750", ""), "{name}");
        for time in 3..15 {
            gateway.overhears(time, 1, 0x42, &first);
        }
        assert_eq!(gateway.show(TOTALS), "20 50 -10 -500", "{name}");
        assert_eq!(gateway.show("module2_current"), "unavailable", "{name}");
        assert_eq!(gateway.raised(), "modules_offline", "{name}");
    }
}

#[test]
fn a_frame_of_all_ones_and_a_charge_of_255_percent_are_no_values() {
    for name in CAN {
        let mut gateway = Gateway::new(name);
        gateway.hears(0x356, "FFFF FFFF FFFF FFFF").hears(0x355, "FF00 FF00");
        assert_eq!(
            gateway.show("voltage current temperature soc soh"),
            ["unavailable"; 5].join(" "),
            "{name}"
        );
    }
    let mut gateway = Gateway::new("pylontech-can");
    assert_eq!(gateway.hears(0x356, "8813 FFFF FFFF").show("current temperature"), "-0.1 -0.1");
}

#[test]
fn a_simulated_daly_names_cells_and_sensors_that_it_can_have() {
    let mut gateway = Gateway::new("daly");
    gateway.reads_simulator();
    assert_eq!(gateway.show("cells max_cell min_cell sensors"), "15 15 1 5");
}
