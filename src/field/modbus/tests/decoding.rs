use super::*;

#[test]
fn each_type_reads_its_registers() {
    for (keys, words, expected) in [
        ("registers = [1, 0], type = 'u32'", &[177, 0][..], "177"),
        ("registers = [0, 1], type = 'i32'", &[0xFFFF, 0xFE62], "-414"),
        ("registers = [0, 1, 2, 3], type = 'u64'", &[0xFFFF; 4], "18446744073709551615"),
        (
            "registers = [0, 1, 2, 3], type = 'u64', unavailable = [0xFFFFFFFFFFFFFFFF]",
            &[0xFFFF; 4],
            "unavailable",
        ),
        ("registers = [3, 2, 1, 0], type = 'i64'", &[0xFFFE, 0xFFFF, 0xFFFF, 0xFFFF], "-2"),
        ("registers = [0, 1], type = 'f32'", &[0x4366, 0x3333], "230.2"),
        ("registers = [0, 1], type = 'f32', byte_order = 'little'", &[0x6643, 0x3333], "230.2"),
        ("registers = [0, 1, 2, 3], type = 'f64'", &[0x3FF8, 0, 0, 0], "1.5"),
        ("registers = [0], type = 'text', length = 5", &[0x4142, 0x4344, 0x4546], "ABCDE"),
        ("registers = [0], type = 'u16', bit = 8, bits = 4", &[0xA5FF], "5"),
        ("registers = [0], type = 'bool', bit = 15", &[0x8000], "true"),
        ("registers = [0], type = 'bool'", &[0x0100], "true"),
        ("registers = [0], type = 'i8'", &[0x01FF], "-1"),
        ("registers = [0], type = 'u16', scale = 0.1, offset = -100", &[1253], "25.3"),
    ] {
        let words: Vec<_> = (0..).zip(words.iter().copied()).collect();
        assert_eq!(
            decoded(device(&format!("{{ name = 'p', {keys} }}")), &words)[0],
            format!("p={expected}")
        );
    }
}

#[test]
fn a_waking_inverter_s_ones_are_unavailable_only_where_they_are_listed() {
    let points = "{ name = 'a', registers = [0], type = 'u16', scale = 0.1, offset = -100, unavailable = [0xFFFF] },
        { name = 'b', registers = [0, 1], type = 'u32', unavailable = [0xFFFFFFFF] },
        { name = 'c', registers = [0], type = 'i16' }, { name = 'd', sum = ['b', 'c'] }";
    assert_eq!(
        decoded(device(points), &[(0, 0xFFFF), (1, 0xFFFF)])[..4],
        ["a=unavailable", "b=unavailable", "c=-1", "d=unavailable"]
    );
}

#[test]
fn built_in_profiles_agree_on_names_units_and_signs() {
    let minus_500 = -500_i16 as u16;
    for (profile, words, expected) in [
        ("deye-1ph", &[(78, 177), (79, 5000), (80, 1)][..], "imported=6571.3"),
        ("deye-1ph", &[(190, 800), (186, 100), (187, 20)], "battery_power=-800 pv_power=120"),
        ("deye-3ph-lv", &[(625, minus_500), (690, 0)], "grid_power=-500"),
        ("deye-3ph-lv", &[(625, minus_500), (690, 0xFFFF)], "grid_power=-500"),
        (
            "deye-3ph-lv",
            &[(586, 1253), (587, 5310), (591, 100)],
            "battery_temperature=25.3 battery_voltage=53.1 battery_current=-1",
        ),
        ("deye-3ph-hv", &[(625, minus_500), (690, 0)], "grid_power=-500"),
        ("deye-3ph-hv", &[(625, minus_500), (690, 0xFFFF)], "grid_power=-500"),
        ("deye-3ph-hv", &[(21, 8), (625, 40_000)], "grid_power=40000"),
        (
            "deye-3ph-hv",
            &[(587, 4100), (590, 80), (672, 100), (673, 1)],
            "battery_voltage=410 battery_power=-800 pv_power=1010",
        ),
        ("growatt-sph", &[(1010, 8000), (1030, 5000)], "battery_power=-800 grid_power=-500"),
        ("growatt-sph", &[(1012, 8000), (1022, 5000)], "battery_power=800 grid_power=500"),
        (
            "solis-hybrid",
            &[(33_135, 1), (33_134, 28), (33_150, 137)],
            "battery_power=-137 battery_current=-2.8",
        ),
        ("solis-hybrid", &[(33_135, 0), (33_150, 137)], "battery_power=137"),
        (
            "sungrow-sh",
            &[(13_009, 500), (5213, 800), (13_036, 177)],
            "grid_power=-500 battery_power=-800 imported=17.7",
        ),
    ] {
        let values = decoded(built_in(&[profile]).remove(0), words);
        assert!(
            expected.split(' ').all(|it| values.iter().any(|value| value == it)),
            "{profile}: {expected} in {values:?}"
        );
    }
}

/// The device says 230 V, with another exponent in each reply.
fn with_restless_exponent(exponent_at: u16) -> Bench {
    let mut bench = Bench::of_points(&format!(
        "{{ name = 'v', registers = [0], type = 'u16', exponent = '_sf' }},
         {{ name = '_sf', registers = [{exponent_at}], type = 'i16' }}"
    ));
    let mut replies = 0;
    bench.run(12, |asked| {
        replies += 1;
        let (value, exponent) = if replies / 4 % 2 == 0 { (2300, -1_i16) } else { (230, 0) };
        asked.reply(|at| Some(if at == 0 { value } else { exponent as u16 }))
    });
    bench
}

#[test]
fn a_value_and_its_factor_come_from_one_request() {
    let bench = with_restless_exponent(100);
    assert_eq!(bench.reads(), [(0, 101); 10]);
    assert_eq!(bench.log.messages, ["v=230"; 10]);
}

#[test]
fn a_factor_beyond_one_request_s_reach_is_read_before_and_after() {
    let bench = with_restless_exponent(200);
    assert_eq!(bench.reads()[..3], [(200, 1), (0, 1), (200, 1)]);
    assert!((1..10).contains(&bench.log.messages.len()));
    assert!(
        bench.log.messages.iter().all(|message| message == "v=230"),
        "{:?}",
        bench.log.messages
    );
}
