//! What a Victron device and a smart meter send. These follow the devices' own formats, not a profile.

use super::Household;
use crate::field::protocol::telegram::{dsmr, vedirect};

const BATTERY_AH: f64 = 200.0;
const MAINS_V: f64 = 230.0;

/// The two blocks of a battery monitor. The first also has the fields of a solar charger.
pub fn vedirect(home: &Household) -> Vec<u8> {
    let whole = |number: f64| (number.round() as i64).to_string();
    let block = |fields: &[(&str, &str)]| {
        let lines: Vec<String> =
            fields.iter().map(|(label, value)| format!("\r\n{label}\t{value}")).collect();
        vedirect::seal(lines.concat().as_bytes())
    };
    let first = block(&[
        ("PID", "0xA389"),
        ("FW", "0416"),
        ("V", &whole(1000.0 * home.battery_v())),
        ("I", &whole(1000.0 * home.battery_w / home.battery_v())),
        ("P", &whole(home.battery_w)),
        ("T", &whole(home.ambient_c() + 2.0)),
        ("CE", &whole(10.0 * BATTERY_AH * (home.soc - 100.0))),
        ("SOC", &whole(10.0 * home.soc)),
        ("TTG", "-1"),
        ("Alarm", "OFF"),
        ("AR", "0"),
        ("MON", "0"),
        ("VPV", "142000"),
        ("PPV", &whole(home.pv_w)),
        ("CS", if home.pv_w > 0.0 { "3" } else { "0" }),
        ("ERR", "0"),
        ("H19", &whole(home.produced_wh / 10.0)),
    ]);
    let history = block(&[
        ("H1", "-180000"),
        ("H4", &whole(home.charged_wh / 10_000.0)),
        ("H17", &whole(home.discharged_wh / 10.0)),
        ("H18", &whole(home.charged_wh / 10.0)),
    ]);
    [first, history].concat()
}

/// A three-phase meter of DSMR 5 with a gas meter. Its first tariff stands still.
pub fn dsmr(home: &Household) -> Vec<u8> {
    const FIRST_TARIFF_KWH: f64 = 1000.0;
    let seconds = (home.hour * 3600.0) as u32;
    let time = format!("260621{:02}{:02}{:02}S", seconds / 3600, seconds / 60 % 60, seconds % 60);
    let kw = home.grid_w() / 1000.0;
    let (import_kw, export_kw) = (kw.max(0.0).abs(), kw.min(0.0).abs());
    let mut lines = vec![
        "/AMP5\\2SIMULATOR".to_owned(),
        String::new(),
        "1-3:0.2.8(50)".to_owned(),
        format!("0-0:1.0.0({time})"),
        "0-0:96.1.1(414D5047415445)".to_owned(),
    ];
    for (direction, wh) in [(1, home.imported_wh), (2, home.exported_wh)] {
        lines.push(format!("1-0:{direction}.8.1({FIRST_TARIFF_KWH:010.3}*kWh)"));
        lines.push(format!("1-0:{direction}.8.2({:010.3}*kWh)", wh / 1000.0 - FIRST_TARIFF_KWH));
    }
    lines.extend([
        "0-0:96.14.0(0002)".to_owned(),
        format!("1-0:1.7.0({import_kw:06.3}*kW)"),
        format!("1-0:2.7.0({export_kw:06.3}*kW)"),
        "0-0:96.7.21(00004)".to_owned(),
        "0-0:96.7.9(00002)".to_owned(),
    ]);
    // The codes of the three phases lie 20 apart.
    for phase in [20, 40, 60] {
        lines.extend([
            format!("1-0:{}.7.0({MAINS_V:05.1}*V)", phase + 12),
            format!("1-0:{}.7.0({:03.0}*A)", phase + 11, home.grid_w().abs() / MAINS_V / 3.0),
            format!("1-0:{}.7.0({:06.3}*kW)", phase + 1, import_kw / 3.0),
            format!("1-0:{}.7.0({:06.3}*kW)", phase + 2, export_kw / 3.0),
        ]);
    }
    lines.extend([
        "0-1:24.1.0(003)".to_owned(),
        "0-1:96.1.0(474153)".to_owned(),
        format!("0-1:24.2.1({time})(01234.567*m3)"),
        String::new(),
    ]);
    dsmr::seal(lines.join("\r\n").as_bytes())
}
