//! The writes of the built-in profiles, against the registers and values that `docs/battery-modes.md`
//! has the sources of.

use std::collections::BTreeMap;

use super::rig::Rig;
use crate::config::Config;
use crate::source::Source;

type Writes = &'static [(u16, u16)];

/// The upper words of 1000 and of 3300 as floats. Their lower words are 0 and 0x4000.
const F32_1000: u16 = 0x447A;
const F32_3300: u16 = 0x454E;

/// A profile, a point with its value, and the writes. A SunSpec register counts from its model.
#[rustfmt::skip]
const CASES: [(&str, &str, &str, Writes); 24] = [
    ("deye-3ph-lv", "battery_mode", r#""hold""#, &[(109, 0)]),
    ("deye-3ph-hv", "battery_mode", r#""charge""#, &[(127, 100), (130, 1), (146, 0)]),
    ("deye-3ph-hv", "power_limit", "1000", &[(143, 100)]),
    ("deye-1ph", "battery_mode", r#""hold""#, &[(211, 0)]),
    ("deye-1ph", "battery_mode", r#""charge""#, &[
        (268, 100), (269, 100), (270, 100), (271, 100), (272, 100), (273, 100),
        (274, 5), (275, 5), (276, 5), (277, 5), (278, 5), (279, 5), (232, 5), (248, 255),
    ]),
    ("deye-1ph", "power_limit", "1000", &[(245, 1000)]),
    ("sungrow-sh", "battery_mode", r#""hold""#, &[(33047, 1), (13049, 0)]),
    ("sungrow-sh", "battery_mode", r#""charge""#, &[(13051, 2500), (13050, 0xAA), (13049, 2)]),
    ("sungrow-sh", "power_limit", "1000", &[(13073, 1000), (13086, 0xAA)]),
    ("growatt-sph", "battery_mode", r#""hold""#, &[(1100, 0), (1101, 5947), (1102, 1)]),
    ("growatt-sph", "battery_mode", r#""charge""#, &[(1092, 1), (1100, 0), (1101, 5947), (1102, 1)]),
    ("growatt-sph", "power_limit_percent", "60", &[(123, 600), (122, 1)]),
    ("solis-hybrid", "battery_mode", r#""hold""#, &[(43110, 17), (43024, 100)]),
    ("solis-hybrid", "battery_mode", r#""charge""#, &[(43024, 100), (43110, 49)]),
    ("goodwe-et", "battery_mode", r#""hold""#, &[(47512, 0), (47511, 2)]),
    ("goodwe-et", "battery_mode", r#""charge""#, &[(47512, 2500), (47511, 2)]),
    ("goodwe-et", "power_limit", "1000", &[(47510, 1000), (47509, 1)]),
    ("huawei-sun2000", "battery_mode", r#""hold""#, &[(47077, 0), (47078, 0)]),
    ("huawei-sun2000", "battery_mode", r#""charge""#, &[(47247, 0), (47248, 2500), (47083, 5), (47100, 1)]),
    ("huawei-sun2000", "power_limit_percent", "60", &[(47418, 600), (47415, 7)]),
    ("solaredge", "battery_mode", r#""hold""#, &[
        (0xE004, 4), (0xE00A, 7), (0xE00B, 300), (0xE00C, 0), (0xE00D, 7), (0xE010, 0), (0xE011, 0),
    ]),
    ("solaredge", "power_limit", "1000", &[(0xE002, 0), (0xE003, F32_1000), (0xE000, 5)]),
    ("sunspec", "battery_mode", r#""charge""#, &[(15, 300), (17, 1), (12, -100_i16 as u16), (5, 2)]),
    ("sunspec", "WMaxLimPct", "60", &[(5, 60), (7, 300), (9, 1)]),
];

/// What a device holds at first: 4 in most registers, which is in their ranges.
fn first_values() -> BTreeMap<u16, u16> {
    let mut registers: BTreeMap<u16, u16> =
        CASES.iter().flat_map(|it| it.3).map(|it| (it.0, 4)).collect();
    let zeros =
        [5, 9, 17, 122, 130, 1092, 47077, 47100, 47246, 47247, 47509, 0xE001, 0xE004, 0xE00C];
    registers.extend(zeros.map(|address| (address, 0)));
    registers.extend([(900, 0), (0xE00D, 7), (0xE002, 0x4000), (0xE003, F32_3300)]);
    registers.extend([(0xE010, 0x4000), (0xE011, F32_3300)]);
    registers
}

fn configuration(profile: &str, writable: &str) -> Result<Config, String> {
    let text = format!(
        "gateway.id = 'g'\nbus = [{{ name = 'b', port = '/line' }}]\n\
         device = [{{ name = 'd', bus = 'b', profile = '{profile}', writable = [{writable}] }}]"
    );
    Config::parse(&Source::new("", "", text)).map_err(|error| error.to_string())
}

#[test]
fn each_mode_and_limit_writes_its_registers_and_puts_them_back() {
    for (profile, point, value, writes) in CASES {
        let mut rig = Rig::with(configuration(profile, &format!("'{point}'")).unwrap());
        rig.registers = first_values();
        rig.ask("a", &format!(r#""point":"{point}","value":{value},"hold":"50s""#));
        rig.pass(49);
        assert_eq!(rig.writes, writes, "{profile} {value}: {:?}", rig.results);
        rig.pass(5);
        assert_eq!((rig.results.len(), &rig.registers), (2, &first_values()), "{profile} {value}");
    }
}

#[test]
fn an_export_limit_stays_and_is_not_reported_as_back_until_it_has_been_switched_off() {
    let mut rig = Rig::with(configuration("goodwe-et", "'power_limit'").unwrap());
    rig.registers = [(900, 0), (47509, 0), (47510, 0)].into();
    rig.ask("a", r#""point":"power_limit","value":5000,"hold":"2s""#);
    rig.pass(1);
    rig.read_only = Some(47509);
    rig.pass(10);
    assert_eq!((rig.registers[&47510], rig.heard()), (5000, vec!["a applied 5000".into()]));
    assert_eq!(rig.control.status(rig.now).holds[0].point, "power_limit");
    rig.read_only = None;
    rig.pass(20);
    assert_eq!((rig.registers[&47510], rig.heard()), (0, vec!["a reverted as before".into()]));
}

#[test]
fn a_limit_that_is_switched_off_again_is_not_reported_as_a_limit_of_0() {
    let mut rig = Rig::with(configuration("goodwe-et", "'power_limit'").unwrap());
    rig.registers = [(900, 0), (47509, 0), (47510, 0)].into();
    rig.ask("a", r#""point":"power_limit","value":5000"#);
    rig.pass(1);
    rig.ask("b", r#""point":"power_limit","release":true"#);
    rig.pass(1);
    let told: Vec<_> = rig.results.iter().map(|it| (it.value, it.label.as_str())).collect();
    assert_eq!(told, [(Some(5000.into()), ""), (None, "as before"), (None, "as before")]);
}

#[test]
fn a_site_cannot_list_what_would_not_undo_itself() {
    for (writable, words) in [
        ("'battery_mode', 'StorCtl_Mod'", "are the same bits; list one"),
        ("{ point = 'battery_mode', permanent = true }", "cannot be permanent"),
        ("{ point = 'battery_mode', safe = 2 }", "always goes back to normal"),
        ("{ point = 'battery_mode', parameters = { power = 1 } }", "no parameter \"power\""),
        ("{ point = 'battery_mode', parameters = { discharge_percent = 101 } }", "does not fit"),
    ] {
        let error = configuration("sunspec", writable).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
    assert!(configuration("sungrow-sh", "'_ems_mode'").err().unwrap().contains("cannot write"));
}
