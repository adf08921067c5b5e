//! The inverters that may or may not have a meter and batteries.

use std::cell::Cell;

use super::*;

/// A SolarEdge's map with an inverter whose DC power is 1000 W. Each meter is a function and a power.
fn solaredge_map(between: &[Vec<u16>], meters: &[(&str, i32)]) -> Vec<u16> {
    let mut models = vec![
        vec![0x5375, 0x6E53],
        model(1, 65, &[], &[(2, "SolarEdge")]),
        model(103, 50, &[(31, 1000)], &[]),
    ];
    models.extend_from_slice(between);
    for &(function, watts) in meters {
        models.push(model(1, 65, &[], &[(2, "WattNode"), (34, function)]));
        models.push(model(203, 105, &[(18, watts), (39, 2500), (47, 1500)], &[]));
    }
    [models.concat(), vec![0xFFFF, 0]].concat()
}

/// The word of a battery at `address`, if it is one of `batteries`: each a capacity, a power and a charge.
fn battery_word(batteries: &[[f32; 3]], address: u16) -> Option<u16> {
    let mut placed = [57_600, 57_856, 58_368].into_iter().zip(batteries);
    let (base, [capacity, power, soc]) =
        placed.find(|(base, _)| (*base..base + 154).contains(&address))?;
    let float = match (address - base) & !1 {
        66 => *capacity,
        116 => *power,
        132 => *soc,
        _ => 0.0,
    };
    Some((float.to_bits() >> (16 * (address % 2))) as u16)
}

fn solaredge(map: &[u16], batteries: &[[f32; 3]]) -> Readings {
    Readings::of_words("solaredge", |at| {
        map.get(usize::from(at.checked_sub(40_000)?)).copied().or(battery_word(batteries, at))
    })
}

#[test]
fn solaredge_s_grid_meter_is_found_by_its_function() {
    let both = [("Production", 900), ("Export+Import", -300)];
    solaredge(&solaredge_map(&[], &both), &[]).expect("grid_power=300 imported=1.5 exported=2.5");
    let trackers = [model(160, 68, &[], &[])];
    solaredge(&solaredge_map(&trackers, &both), &[]).expect("grid_power=300");
    solaredge(&solaredge_map(&[], &[("Consumption", 900)]), &[]).expect("grid_power=absent W=900");
    solaredge(&solaredge_map(&[], &[("", 7), ("", 8)]), &[]).expect("grid_power=-7");
}

#[test]
fn solaredge_s_totals_cover_the_batteries_that_it_has() {
    let map = solaredge_map(&[], &[]);
    let two = solaredge(&map, &[[10_000.0, 500.0, 80.0], [5000.0, -100.0, 20.0], [f32::MIN; 3]]);
    two.expect("battery_power=400 soc=60 pv_power=1400 battery2_soc=20 battery3_soc=absent");
    let starting = solaredge(&map, &[[10_000.0, f32::MAX, 3000.0]]);
    starting.expect("battery1_power=unavailable soc=unavailable");
    for absent in [&[][..], &[[0.0; 3]; 3], &[[f32::NAN; 3]; 3], &[[f32::MIN; 3]; 3]] {
        let readings = solaredge(&map, absent);
        readings.expect("pv_power=1000 battery_power=absent soc=absent grid_power=absent");
        assert_eq!((readings.finding().name, readings.missing), ("ok", field::Missing::default()));
    }
}

#[test]
fn silence_about_a_second_battery_shows_that_there_is_none() {
    let mut device = Player::on_bus(
        &serial_bus(),
        &[built_in(&["goodwe-et"]).remove(0).1],
        Household::new(0.0, 1),
        at_ms(0),
    );
    let readings = Readings::of("goodwe-et", |request, now| {
        if u16::from_be_bytes([request[2], request[3]]) == 35_266 {
            return Vec::new();
        }
        device.handle_bytes(request, now, &mut NoSink);
        device.poll_transmit(now, &mut NoSink).unwrap()
    });
    assert!(readings.values["battery_power"].parse::<f64>().is_ok());
    assert_eq!(readings.missing, field::Missing::default());
}

#[test]
fn huawei_has_the_common_signs_and_leaves_out_what_it_lacks() {
    let readings = Readings::of_image(
        "huawei-sun2000",
        "32065=3000 32066=2301 32069=1150 37100=1 37113=-1 37114=-250 37119=-1 37120=-1234 37122=99 \
         37760=555 37762=2 37765=-1 37766=-800 32087=32767 32008=128 32089=768",
    );
    readings.expect(
        "pv_power=3000 grid_power=250 exported=12.34 imported=0.99 soc=55.5 battery_power=-800 \
         grid_l1_voltage=230.1 inverter_temperature=unavailable",
    );
    assert_eq!(readings.raised(), "alarm_bits1 no_grid state");
    let marked = Readings::of_image("huawei-sun2000", "37113=32767 37114=-1 37760=-1");
    let refused = Readings::of_words("huawei-sun2000", |at| (at < 37_000).then_some(0));
    for readings in [marked, refused] {
        readings.expect("pv_power=0 grid_power=absent imported=absent soc=absent charged=absent");
        assert_eq!((readings.finding().name, readings.missing), ("ok", field::Missing::default()));
    }
}

#[test]
fn huawei_reports_no_power_of_a_meter_or_a_battery_that_is_offline() {
    let readings = Readings::of_image(
        "huawei-sun2000",
        "37100=0 37114=250 37762=0 37760=555 37766=800 37000=0 37004=555 37022=250",
    );
    readings.expect("grid_power=absent soc=absent battery_power=absent battery_temperature=absent");
}

#[test]
fn a_meter_that_drops_out_has_no_values_until_it_is_back() {
    for (absent_reads, expected) in [(3..99, "grid_power=unavailable"), (3..4, "grid_power=-40")] {
        let reads = Cell::new(0);
        let readings = Readings::of_words("huawei-sun2000", |at| {
            reads.set(reads.get() + u32::from(at == 37_100));
            Some(match at {
                37_100 => u16::from(!absent_reads.contains(&reads.get())),
                37_114 => 40,
                _ => 0,
            })
        });
        readings.expect(expected);
    }
}

#[test]
fn goodwe_s_models_differ_in_their_words_and_their_totals() {
    for (image, expected) in [
        // A single-phase model leaves the high word at 0.
        ("35128=-1 35126=1788 35140=-164", "grid_power=164 grid_l2_voltage=unavailable"),
        ("35139=-1 35140=25536", "grid_power=40000"),
        ("35106=45000 35138=44000 35140=40000", "grid_power=-40000 load_power=4000"),
        ("35183=500 35264=-1 35265=-1254 35266=3", "battery_power=754 battery2_power=1254"),
        ("35183=500 35266=refused", "battery_power=-500 battery2_power=absent"),
        ("35184=1", "soc=unavailable battery_temperature=unavailable"),
        (
            "36015=17956 36016=18816 36017=19014 36018=-23815 36104=refused 36120=refused",
            "exported=10.514 imported=3254.462",
        ),
        ("36107=3555 36123=15", "exported=35.55 imported=0.15"),
        ("35196=47186", "exported=absent soc=absent"),
    ] {
        let readings = Readings::of_image("goodwe-et", image);
        readings.expect(expected);
        assert_eq!(readings.missing, field::Missing::default(), "{image}");
    }
    let faulty = Readings::of_image("goodwe-et", "35187=3 35190=512 35184=1 37012=1");
    assert_eq!(faulty.raised(), "battery_alarm_bits fault_bits no_grid state");
}

#[test]
fn a_battery_is_found_late_and_leaves_no_partial_total_when_it_is_lost() {
    let map = solaredge_map(&[], &[]);
    let battery = [10_000.0, -500.0, 50.0];
    let until = |seconds: u64| {
        Readings::of_words_until(at_ms(1000 * seconds), "solaredge", &|at, now| {
            let batteries = match now.as_millis() / 1000 {
                ..8 => &[][..],
                80..90 => &[battery, [f32::NAN; 3]],
                _ => &[battery; 2],
            };
            map.get(usize::from(at.checked_sub(40_000)?)).copied().or(battery_word(batteries, at))
        })
    };
    until(75).expect("battery_power=-1000 pv_power=0");
    until(86).expect(
        "battery_power=unavailable soc=unavailable pv_power=unavailable battery2_soc=unavailable",
    );
    until(96).expect("battery_power=-1000 soc=50 pv_power=0");
}
