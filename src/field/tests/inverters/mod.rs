//! The built-in inverter profiles, on registers as their owners have reported them.

mod parts;

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Device;
use crate::field::doctor::{Coverage, Evidence, Finding};
use crate::field::protocol::modbus::codec::{EXCEPTION, Frame, ILLEGAL_ADDRESS, to_bytes};
use crate::field::protocol::modbus::parser::{Parser, Role};
use crate::field::testing::{built_in, serial_bus};
use crate::field::{self, Fault, Sample, Sink, Traffic};
use crate::model::Uptime;
use crate::sim::{Household, NoSink, Player};
use crate::testing::at_ms;

const INVERTERS: [&str; 6] =
    ["deye-1ph", "deye-3ph-lv", "deye-3ph-hv", "growatt-sph", "solis-hybrid", "sungrow-sh"];

/// The last value of each point, and the alarms that were raised.
struct Readings {
    device: Device,
    values: BTreeMap<String, String>,
    raised: BTreeSet<String>,
    evidence: Evidence,
    coverage: Coverage,
    missing: field::Missing,
}

impl Sink for Readings {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        self.evidence.message(sample, now);
        self.coverage.handle_message(sample, now);
        let spec = &self.device.profile.messages[sample.origin.message];
        for (point, raw) in sample.points.iter().zip(sample.values.iter()) {
            self.values.extend(point.value(raw).map(|it| (point.name.clone(), it.to_string())));
            if spec.is_raised(&spec.topic, point, raw) {
                self.raised.insert(point.name.clone());
            }
        }
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.evidence.fault(fault, now);
        self.coverage.handle_fault(fault, now);
    }

    fn traffic(&mut self, traffic: Traffic<'_>) {
        self.coverage.handle_traffic(traffic, Uptime::ZERO);
    }

    fn missing(&mut self, _: usize, missing: &field::Missing) {
        self.missing = missing.clone();
    }
}

impl Readings {
    /// Polls for 20 s. `answer` gives the reply to each request.
    fn of(profile: &str, answer: impl FnMut(&[u8], Uptime) -> Vec<u8>) -> Self {
        Self::until(at_ms(20_000), profile, answer)
    }

    fn until(end: Uptime, profile: &str, mut answer: impl FnMut(&[u8], Uptime) -> Vec<u8>) -> Self {
        let devices = built_in(&[profile]);
        let mut gateway = field::bus_protocol(&serial_bus(), &devices).unwrap();
        let device = devices[0].1.clone();
        let mut readings = Self {
            coverage: Coverage::new(&serial_bus(), &device),
            device,
            values: BTreeMap::new(),
            raised: BTreeSet::new(),
            evidence: Evidence::default(),
            missing: field::Missing::default(),
        };
        let mut now = at_ms(1);
        gateway.handle_open();
        while now < end {
            if let Some(request) = gateway.poll_transmit(now, &mut readings) {
                gateway.handle_bytes(&answer(&request, now), now, &mut readings);
            }
            now = now.max(gateway.deadline().unwrap());
        }
        readings
    }

    /// The device refuses the registers for which `word` gives nothing.
    fn of_words(profile: &str, word: impl Fn(u16) -> Option<u16>) -> Self {
        Self::of_words_until(at_ms(20_000), profile, &|at, _| word(at))
    }

    fn of_words_until(
        end: Uptime,
        profile: &str,
        word: &dyn Fn(u16, Uptime) -> Option<u16>,
    ) -> Self {
        Self::until(end, profile, |bytes, now| {
            let mut parser = Parser::new(false, Role::Server);
            parser.push(bytes);
            let request = parser.next(None).unwrap().ok().unwrap();
            let registers = request.as_read().unwrap().registers();
            let words: Option<Vec<_>> = registers.map(|it| word(it.address, now)).collect();
            let reply = if let Some(words) = words {
                let count = [2 * words.len() as u8];
                Frame { data: count.into_iter().chain(to_bytes(&words)).collect(), ..request }
            } else {
                let function = request.function | EXCEPTION;
                Frame { function, data: vec![ILLEGAL_ADDRESS], ..request }
            };
            reply.to_bytes(false)
        })
    }

    /// `image` is as in `16=34464 169=-91 5213=refused`. All other registers are 0.
    fn of_image(profile: &str, image: &str) -> Self {
        let words: BTreeMap<u16, Option<u16>> = pairs(image)
            .map(|(at, word)| (at.parse().unwrap(), word.parse::<i32>().ok().map(|it| it as u16)))
            .collect();
        Self::of_words(profile, |at| words.get(&at).copied().unwrap_or(Some(0)))
    }

    fn of_models(models: &[Vec<u16>]) -> Self {
        let words = [&[0x5375, 0x6E53], &models.concat()[..], &[0xFFFF, 0]].concat();
        Self::of_words("sunspec", |at| words.get(usize::from(at.checked_sub(40_000)?)).copied())
    }

    fn of_simulator(profile: &str) -> Self {
        let devices = [built_in(&[profile]).remove(0).1];
        let mut player = Player::on_bus(&serial_bus(), &devices, Household::new(0.0, 1), at_ms(0));
        Self::of(profile, |request, now| {
            player.handle_bytes(request, now, &mut NoSink);
            let due = player.deadline().unwrap_or(now).max(now);
            player.poll_transmit(due, &mut NoSink).unwrap()
        })
    }

    #[track_caller]
    fn expect(&self, expected: &str) {
        let found = pairs(expected).map(|(point, _)| {
            format!("{point}={}", self.values.get(point).map_or("absent", String::as_str))
        });
        assert_eq!(found.collect::<Vec<_>>().join(" "), expected);
    }

    fn finding(&self) -> Finding {
        Finding::of_trial(&self.evidence, &self.coverage, &serial_bus(), &self.device)
    }

    fn raised(&self) -> String {
        self.raised.iter().map(String::as_str).collect::<Vec<_>>().join(" ")
    }
}

fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split_whitespace().map(|pair| pair.split_once('=').unwrap())
}

fn check(profile: &str, cases: &[(&str, &str)]) {
    for (image, expected) in cases {
        Readings::of_image(profile, image).expect(expected);
    }
}

#[test]
fn built_in_profiles_agree_on_names_units_and_signs() {
    for (profile, image, expected) in [
        ("deye-1ph", "78=177 79=5000 80=1", "imported=6571.3"),
        ("deye-1ph", "190=800 186=100 187=20", "battery_power=-800 pv_power=120"),
        ("deye-3ph-lv", "625=-500", "grid_power=-500"),
        ("deye-3ph-lv", "625=-500 690=-1", "grid_power=-500"),
        ("deye-3ph-lv", "586=1253 587=5310", "battery_temperature=25.3 battery_voltage=53.1"),
        ("deye-3ph-hv", "625=-500", "grid_power=-500"),
        ("deye-3ph-hv", "625=-500 690=-1", "grid_power=-500"),
        ("deye-3ph-hv", "21=8 625=40000", "grid_power=40000"),
        ("deye-3ph-hv", "587=4100 590=80 595=20", "battery_voltage=410 battery_power=-1000"),
        ("deye-3ph-hv", "672=100 673=1", "pv_power=1010"),
        ("growatt-sph", "1010=8000 1030=5000", "battery_power=-800 grid_power=-500"),
        ("growatt-sph", "1012=8000 1022=5000", "battery_power=800 grid_power=500"),
        ("sungrow-sh", "13009=500 5213=800", "grid_power=-500 battery_power=-800"),
        ("sungrow-sh", "13036=177", "imported=17.7"),
    ] {
        Readings::of_image(profile, image).expect(expected);
    }
}

#[test]
fn a_single_phase_deye_shows_its_scales() {
    check(
        "deye-1ph",
        &[
            (
                "16=54464 17=1 169=-488 172=-310 178=13 175=5141 96=1234",
                "grid_power=-4880 grid_ct_power=-3100 load_power=130 inverter_power=5141 produced=123.4",
            ),
            ("16=14464 17=1 169=-488 178=13", "grid_power=-488 load_power=13"),
            ("169=-488", "grid_power=unavailable"),
            ("183=5300 190=-18 191=-33", "battery_current=0.33"),
            ("183=5200 190=2080 191=400", "battery_current=-40"),
            ("91=1312", "battery_temperature=unavailable heat_sink_temperature=31.2"),
            ("", "transformer_temperature=unavailable charge_voltage_limit=unavailable"),
        ],
    );
}

#[test]
fn a_low_voltage_deye_counts_both_battery_inputs_once_and_imports_above_32_kw() {
    check(
        "deye-3ph-lv",
        &[
            ("587=5000 590=2000 591=4000", "battery_power=-2000 battery_current=-40"),
            ("587=5000 590=2000 591=4000 594=3000 595=1500", "battery_power=-3500"),
            ("587=5000 590=3500 591=4000 594=3000 595=1500", "battery_power=-3500"),
            (
                "587=5000 590=2000 591=4000 594=refused 595=refused",
                "battery_power=-2000 battery_current=-40",
            ),
            ("591=4000 594=3000", "battery_current=-70 battery_temperature=unavailable"),
            ("622=14000 623=14000 624=14000 625=42000", "grid_power=42000"),
            ("622=-6000 623=-6000 624=-6000 625=-18000", "grid_power=-18000"),
            ("616=12000 617=12000 618=12000 619=36000", "grid_ct_power=36000"),
            ("650=11000 651=11000 652=11000 653=33000", "load_power=33000"),
        ],
    );
}

#[test]
fn a_high_voltage_deye_shows_its_firmware_and_its_size() {
    check(
        "deye-3ph-hv",
        &[
            ("15=4246 524=5327 529=83", "exported=532.7 produced_today=8.3"),
            ("15=4248 524=5327 529=8", "exported=5327 produced_today=8"),
            ("15=4386 516=70", "charged=70"),
            ("524=5327", "exported=unavailable"),
            ("21=4 622=12000 623=12000 624=11000 625=35000", "grid_power=35000"),
            ("21=8 622=-15000 623=-15000 624=-15000 625=-45000 690=-1", "grid_power=-45000"),
            // The high word is late.
            ("21=8 622=-100 623=-100 624=-100 625=-300", "grid_power=-300 grid_l1_power=-100"),
            ("21=8 622=100 623=100 624=100 625=300 687=-1 690=-1", "grid_power=300"),
            (
                "21=19 650=33000 651=31000 652=31000 653=29464 659=1",
                "load_power=95000 load_l1_power=33000",
            ),
            ("21=8 664=12000 665=12000 666=12000 667=36000", "generator_power=36000"),
            ("22=1539 672=900 728=800", "pv_power=17000"),
            ("22=515 672=900 728=800", "pv_power=9000"),
            ("210=4380", "charge_voltage_limit=438 battery2_soc=unavailable"),
            ("589=0 593=4100", "battery2_soc=0"),
        ],
    );
}

#[test]
fn a_growatt_shows_the_scale_of_its_battery_s_temperature() {
    check(
        "growatt-sph",
        &[
            ("38=2300 1040=18", "battery_temperature=18"),
            ("38=2300 1040=-3", "battery_temperature=-3"),
            ("38=2300 1040=272", "battery_temperature=27.2"),
            ("38=4000 42=4000 46=4000 1040=18", "battery_temperature=1.8"),
            ("1040=18", "battery_temperature=unavailable"),
            ("93=-25 1013=532", "inverter_temperature=-2.5 battery_voltage=53.2"),
        ],
    );
}

#[test]
fn a_solis_has_the_battery_s_sign_whether_or_not_its_firmware_signs() {
    check(
        "solis-hybrid",
        &[
            ("33135=1 33134=300 33150=1500", "battery_power=-1500 battery_current=-30"),
            ("33135=1 33134=-300 33149=-1 33150=-1500", "battery_power=-1500 battery_current=-30"),
            ("33134=300 33150=1500", "battery_power=1500 battery_current=30"),
            ("33148=65526 33263=32768", "backup_load_power=-10 grid_power=unavailable"),
        ],
    );
}

#[test]
fn a_sungrow_with_older_firmware_is_read_from_its_older_registers() {
    let lacking = "5213=refused 5214=refused 5241=refused 5630=refused";
    check(
        "sungrow-sh",
        &[
            ("5213=-900 5214=-1 5630=-30 5241=4998", "battery_power=900 battery_current=3"),
            (
                &format!("{lacking} 13000=2 13020=30 13021=900 5035=499"),
                "battery_power=900 battery_current=3 grid_frequency=49.9",
            ),
            (
                "13000=4 13020=30 13021=900 5035=4998",
                "battery_power=-900 battery_current=-3 grid_frequency=49.98",
            ),
            ("13020=-30 13021=900", "battery_power=900"),
            ("13020=30 13021=900", "battery_power=unavailable battery_current=unavailable"),
        ],
    );
}

#[test]
fn a_waking_device_s_ones_are_neither_values_nor_alarms() {
    for profile in INVERTERS.into_iter().chain(["eastron-sdm230", "eastron-sdm630"]) {
        let mut readings = Readings::of_words(profile, |_| Some(0xFFFF));
        assert_eq!(readings.raised(), "", "{profile}");
        readings.expect("imported=unavailable grid_power=unavailable");
        assert_eq!(readings.finding().name, "no-values", "{profile}");
        readings.values.retain(|_, value| value != "unavailable");
        assert_eq!(readings.values, BTreeMap::new(), "{profile}");
    }
    Readings::of_image("deye-3ph-lv", "625=-1").expect("grid_power=-1");
    Readings::of_image("growatt-sph", "91=-1 92=-1").expect("produced=unavailable");
}

#[test]
fn faults_are_raised_and_working_states_are_not() {
    for (profile, image, raised) in [
        ("deye-1ph", "59=4 105=4", "fault_bits2 no_grid state"),
        ("deye-3ph-lv", "500=2 553=2", "fan_warning warning_bits"),
        ("deye-3ph-hv", "556=128", "fault_bits1 insulation_fault"),
        ("growatt-sph", "1000=3 105=302", "fault_code state"),
        ("growatt-sph", "1000=5 112=77", ""),
        ("solis-hybrid", "33095=4117 33116=1", "grid_fault_bits state"),
        ("solis-hybrid", "33095=4192", ""),
        ("sungrow-sh", "12999=21760 13051=256", "grid_fault_bits state"),
        ("sungrow-sh", "12999=16384", ""),
    ] {
        assert_eq!(Readings::of_image(profile, image).raised(), raised, "{profile}");
    }
}

#[test]
fn each_simulated_inverter_is_healthy_and_shows_the_household() {
    let home = Household::new(0.0, 1);
    for profile in
        INVERTERS.into_iter().chain(["sunspec", "solaredge", "huawei-sun2000", "goodwe-et"])
    {
        let readings = Readings::of_simulator(profile);
        assert_eq!(readings.raised(), "", "{profile}");
        for (point, expected) in [
            ("pv_power", home.pv_w),
            ("battery_power", home.battery_w),
            ("grid_power", home.grid_w()),
            ("soc", home.soc),
        ] {
            let value: f64 = readings.values[point].parse().unwrap();
            assert!((value - expected).abs() <= 10.0, "{profile} {point}: {value} for {expected}");
        }
    }
}

/// A SunSpec model with its id and its length, whose other registers are 0 unless they are given.
fn model(id: u16, length: u16, words: &[(usize, i32)], texts: &[(usize, &str)]) -> Vec<u16> {
    let mut model = [vec![id, length], vec![0; length.into()]].concat();
    for &(at, word) in words {
        model[at] = word as u16;
    }
    for &(at, text) in texts {
        for (index, letter) in text.bytes().enumerate() {
            model[at + index / 2] |= u16::from(letter) << (8 - 8 * (index % 2));
        }
    }
    model
}

fn made_by(maker: &str, name: &str) -> Vec<u16> {
    model(1, 65, &[], &[(2, maker), (18, name)])
}

#[test]
fn a_sunspec_meter_s_common_names_have_our_signs() {
    let meter =
        |high, low| model(203, 105, &[(18, 2345), (22, -1), (38, high), (39, low), (47, 900)], &[]);
    Readings::of_models(&[made_by("Fronius", ""), meter(0, 1500)])
        .expect("grid_power=234.5 imported=0.9 exported=1.5");
    Readings::of_models(&[made_by("Fronius", ""), meter(0x8000, 1)]).expect("exported=2147483.649");
    Readings::of_models(&[made_by("KOSTAL", ""), meter(-1, -1500)])
        .expect("grid_power=234.5 exported=1.5");
    Readings::of_models(&[made_by("SolarEdge ", ""), made_by("WattNode", ""), meter(0, 1500)])
        .expect("W=234.5 grid_power=-234.5");
    let floats = model(213, 124, &[(28, 0x42C8), (68, 0x447A)], &[]);
    Readings::of_models(&[made_by("SolarEdge", ""), floats]).expect("grid_power=-100 imported=1");
}

#[test]
fn a_sunspec_inverter_s_pv_power_leaves_out_its_battery() {
    let trackers = |watts: [i32; 4], names: [&str; 4]| {
        let words: Vec<_> = (21..).step_by(20).zip(watts).collect();
        model(160, 88, &words, &(11..).step_by(20).zip(names).collect::<Vec<_>>())
    };
    let hybrid = ["MPPT 1", "MPPT 2", "StCha 3", "StDisCha 4"];
    let strings = ["String 1", "String 2", "", ""];
    for (name, trackers, expected) in [
        ("GEN24", trackers([900, 800, 500, 0], hybrid), "pv_power=1700 battery_power=500"),
        ("GEN24", trackers([0, 0, -1, 300], hybrid), "pv_power=0 battery_power=-300"),
        ("SB3.6", trackers([900, 800, -1, -1], [""; 4]), "pv_power=1700 battery_power=unavailable"),
        ("SB3.6", trackers([-1; 4], [""; 4]), "pv_power=unavailable"),
        ("Symo 8.2-3-M", trackers([900, 800, -1, -1], strings), "pv_power=1700"),
        ("Symo Hybrid 5.0-3-S", trackers([900, 800, -1, -1], strings), "pv_power=900"),
    ] {
        Readings::of_models(&[made_by("Any", name), trackers]).expect(expected);
    }
}

#[test]
fn a_sunspec_battery_s_sign_comes_from_its_charge_state_or_its_maker() {
    for (maker, state, watts, expected) in [
        ("Any", 4, 800, "soc=55 voltage=400 battery_power=800 current=2"),
        ("Any", 3, 800, "battery_power=-800 current=-2"),
        ("Any", 4, -800, "battery_power=800 current=2"),
        ("Any", -1, 800, "battery_power=unavailable current=unavailable"),
        ("KOSTAL", -1, 800, "battery_power=-800 current=-2"),
        ("Kostal", -1, 800, "battery_power=-800 current=-2"),
    ] {
        let words = [(11, 55), (16, state), (34, 400), (44, watts / 400), (47, watts)];
        Readings::of_models(&[made_by(maker, ""), model(802, 62, &words, &[])]).expect(expected);
    }
}

#[test]
fn a_sunspec_inverter_raises_its_faults_but_not_its_night() {
    for (state, events, raised) in [(2, 0x0C, ""), (7, 0x01, "Evt1 St")] {
        let inverter = model(103, 50, &[(25, 1234), (26, 1), (38, state), (41, events)], &[]);
        let readings = Readings::of_models(&[made_by("Any", ""), inverter]);
        readings.expect("produced=12.34");
        assert_eq!(readings.raised(), raised);
    }
}

#[test]
fn only_a_sunspec_battery_s_power_and_current_depend_on_its_sign() {
    let profile = built_in(&["sunspec"])[0].1.profile.clone();
    let group = profile.variants[profile.find_variants("charge_positive").unwrap()[0]].group;
    let points = profile.points_that_depend_on(group);
    let names: Vec<&str> = points.iter().map(|spec| spec.point.name.as_str()).collect();
    assert_eq!(names, ["battery_power", "current"]);
}

#[test]
fn a_computed_point_that_lacks_a_register_is_named_as_missing() {
    for (profile, image, point) in [
        ("deye-3ph-lv", "675=refused", "pv_power"),
        ("deye-3ph-hv", "15=4246 690=refused", "grid_power"),
        ("solis-hybrid", "33135=refused 33150=500", "battery_power"),
    ] {
        let readings = Readings::of_image(profile, image);
        let Finding { name, what, .. } = readings.finding();
        assert!(name == "missing-points" && what.contains(point), "{profile}: {what}");
        assert!(readings.missing.derived.iter().any(|it| it == point), "{profile}");
    }
    let one_input = Readings::of_image("deye-3ph-lv", "594=refused 595=refused");
    assert_eq!(one_input.finding().name, "ok");
}

#[test]
fn a_busy_device_is_not_blamed_on_its_profile() {
    let readings = Readings::of("eastron-sdm120", |bytes, _| {
        let mut parser = Parser::new(false, Role::Server);
        parser.push(bytes);
        let request = parser.next(None).unwrap().ok().unwrap();
        Frame { function: request.function | EXCEPTION, data: vec![6], ..request }.to_bytes(false)
    });
    let Finding { name, next, .. } = readings.finding();
    assert!(name == "exception" && next.contains("busy") && !next.contains("profile"), "{next}");
}

#[test]
fn the_simulator_s_lesser_values_are_possible_too() {
    let number = |readings: &Readings, point: &str| readings.values[point].parse::<f64>().unwrap();
    assert!(number(&Readings::of_simulator("deye-3ph-hv"), "battery_voltage") > 160.0);
    let meter = Readings::of_simulator("eastron-sdm630");
    let phases: f64 =
        ["l1_power", "l2_power", "l3_power"].map(|it| number(&meter, it)).iter().sum();
    assert!((phases - number(&meter, "grid_power")).abs() < 1.0);
    let sunspec = Readings::of_simulator("sunspec");
    assert!(number(&sunspec, "VMaxRtg") > number(&sunspec, "VMinRtg") + 20.0);
}
