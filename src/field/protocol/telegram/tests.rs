use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::field::bus_protocol;
use crate::field::testing::{Log, built_in, feed, serial_bus};
use crate::testing::seeded;

fn hear(profile: &str, bytes: &[u8]) -> Log {
    feed(bus_protocol(&serial_bus(), &built_in(&[profile])).unwrap().as_mut(), bytes, &[1])
}

/// A block of fields such as `V=12000 I=5`.
fn block(fields: &str) -> Vec<u8> {
    vedirect::seal(format!(" {fields}").replace(' ', "\r\n").replace('=', "\t").as_bytes())
}

/// A telegram of these lines, up to its `!`.
fn text(lines: &str) -> Vec<u8> {
    format!("/ABC5METER  {lines} ").replace(' ', "\r\n").into_bytes()
}

#[test]
fn noise_with_bare_line_feeds_counts_as_the_bytes_that_came() {
    assert_eq!(hear("dsmr", b"a\nb\nc\n!\r\n").noise_bytes, 7);
}

#[test]
fn a_victron_has_only_the_points_that_it_sends() {
    for (fields, expected) in [
        (
            "V=12800 I=-1500 P=-20 SOC=--- TTG=-1 Relay=Off",
            "voltage=12.8 current=-1.5 battery_power=-20 soc=unavailable time_to_go=unavailable relay=false",
        ),
        (
            "V=26000 I=2000 T=--- NEW=1",
            "voltage=26 current=2 battery_power=52 temperature=unavailable",
        ),
        ("V=12000 I=1000 P=12 MON=-9", "voltage=12 current=1 battery_power=unavailable"),
        ("PPV=130 CS=3 OR=0x00000009 LOAD=ON", "pv_power=130 load_on=true state=3 off_reasons=9"),
    ] {
        assert_eq!(hear("vedirect", &block(fields)).messages, [expected]);
    }
    let alarm = &hear("vedirect", &block("AR=5")).messages[0];
    assert!(
        alarm.contains("low_voltage_alarm=true high_voltage_alarm=false low_soc_alarm=true"),
        "{alarm}"
    );
}

#[test]
fn a_shunt_s_totals_are_a_battery_s_only_in_the_mode_of_a_battery_monitor() {
    for (mode, expected) in
        [("", "discharged=1.5"), (" MON=0", "discharged=1.5"), (" MON=3", "discharged=unavailable")]
    {
        let blocks = [block(&format!("V=12000{mode}")), block("H17=150")].concat();
        assert_eq!(hear("vedirect", &blocks).messages[1], expected);
    }
}

#[test]
fn a_hex_message_anywhere_and_any_checksum_cost_no_block() {
    let whole = block("PID=0xA053 PPV=7");
    for end in [&b"\n"[..], b"\xFE"] {
        for at in (0..whole.len() - 1).chain([whole.len()]) {
            let stream = [&whole[..at], b":A0002000148", end, &whole[at..], &whole].concat();
            let log = hear("vedirect", &stream);
            assert_eq!(
                (log.messages.len(), log.faults, log.noise_bytes),
                (4, vec![], 0),
                "at {at}"
            );
        }
    }
    let padded = |length| block(&format!("PPV=7 X={}", "A".repeat(length)));
    let stream: Vec<u8> = (0..256).flat_map(padded).collect();
    assert_eq!(hear("vedirect", &stream).messages, ["pv_power=7"; 256]);
}

#[test]
fn damage_that_keeps_a_block_s_sum_is_seen_in_its_form() {
    for fields in ["V=12\0 I=5", "V=12 I=5 V=13", "V=12I=5"] {
        let log = hear("vedirect", &block(fields));
        assert_eq!((log.messages.len(), log.faults), (0, vec![Fault::Checksum]), "{fields}");
    }
}

#[test]
fn meters_of_other_countries_give_the_common_names_in_the_common_units() {
    for (lines, expected) in [
        (
            "1-0:1.7.0(000000286*W) 1-0:2.7.0(000000000*W) 1-0:1.8.0(006545766*Wh)",
            &["grid_power=286", "imported=6545.766"][..],
        ),
        (
            "1-0:1.7.0*255(-002124.86*W) 1-0:2.8.0*255(00019949.3221493*kWh)",
            &["grid_power=-2124.86", "exported=19949.3221493"],
        ),
        (
            "1-0:16.7.0(-0012*W) 1-0:3.8.0(00000021.988*kVArh)",
            &["grid_power=-12", "reactive_imported=21.988"],
        ),
        (
            "1-0:1.7.0(0000.000*kW) 1-0:2.7.0(0001.727*kW) 1-0:32.7.0(230.1*A)",
            &["grid_power=-1727 l1_voltage=unavailable"],
        ),
        ("0-0:98.1.0( 1-0:1.8.0(1*kWh) ) 1-0:1.8.0(2*kWh)", &["imported=2"]),
        (
            "0-1:24.1.0(007) 0-1:24.2.1(200512134558S)(8.5*m3) 0-3:24.1.0(003) 0-3:24.2.3(200512134558S)(9*m3)",
            &["gas=9 water=8.5"],
        ),
        ("0-1:24.1.0(004) 0-1:24.2.1(260215200523W)(240.860*GJ)", &["heat=240.86"]),
        ("0-1:24.1.0(003) 0-1:24.2.1(632525252525S)(00000.000)", &["gas=unavailable"]),
        (
            "0-2:24.1.0(3) 0-2:24.3.0(201022100000)(2C)(60)(1)(0-2:24.2.0)(m3) (03575.334)",
            &["gas=3575.334"],
        ),
    ] {
        assert_eq!(hear("dsmr", &dsmr::seal(&text(lines))).messages, expected);
    }
}

#[test]
fn a_crc_may_lack_its_leading_zeros_and_a_file_its_carriage_returns() {
    let sealed = (0..).map(|watts| dsmr::seal(&text(&format!("1-0:1.7.0({watts}*W)"))));
    let short =
        sealed.map(|it| String::from_utf8(it).unwrap()).find(|it| it.contains("!0")).unwrap();
    for telegram in [short.replace("!0", "!"), short.replace('\r', ""), short.trim().to_lowercase()]
    {
        let is_intact = telegram.contains("ABC");
        assert_eq!(
            hear("dsmr", telegram.as_bytes()).messages.len(),
            usize::from(is_intact),
            "{telegram}"
        );
    }
}

#[test]
fn a_telegram_without_a_crc_is_held_to_its_parity_and_its_form() {
    let old = |lines: &str| [text(lines), b"!\r\n".to_vec()].concat();
    let good = old("1-0:1.7.0(0001.01*kW)");
    let with_parity: Vec<u8> =
        good.iter().map(|&it| it | (it.count_ones() as u8 & 1) << 7).collect();
    assert_eq!(hear("dsmr", &[&good[..], &with_parity].concat()).messages, ["grid_power=1010"; 2]);
    let mut flipped = with_parity;
    flipped[26] ^= 1;
    for bad in [
        flipped,
        old("1-0:1.7.0(001-0:2.7.0(0001.01*kW)"),
        old("1-0:1.7.0(1*kW) 1-0:1.7.0(2*kW)"),
        old("1-3:0.2.8(50) 1-0:1.7.0(0001.01*kW)"),
    ] {
        let log = hear("dsmr", &bad);
        assert_eq!((log.messages.len(), log.faults), (0, vec![Fault::Checksum]));
    }
}

#[test]
fn an_old_telegram_that_ends_with_its_mark_is_read_when_nothing_follows() {
    let mut protocol = bus_protocol(&serial_bus(), &built_in(&["dsmr"])).unwrap();
    let mut log = feed(protocol.as_mut(), &[text("1-0:1.7.0(1*kW)"), b"!".to_vec()].concat(), &[1]);
    let idle_at = protocol.deadline().unwrap();
    protocol.poll_transmit(idle_at, &mut log);
    assert_eq!((log.messages, protocol.deadline()), (vec!["grid_power=1000".into()], None));
}

#[test]
fn without_a_crc_a_value_of_another_width_counts_only_when_it_repeats() {
    let old = |kw: &str| [text(&format!("1-0:1.7.0({kw}*kW)")), b"!\r\n".to_vec()].concat();
    let stream = ["0001.01", "000101", "0001.02", "001.02", "0001.03", "02.0", "03.0"].map(old);
    let expected = ["1010", "1020", "1030", "3000"].map(|watts| format!("grid_power={watts}"));
    assert_eq!(hear("dsmr", &stream.concat()).messages, expected);
}

#[test]
fn a_term_that_a_meter_lacks_is_nothing_and_one_that_cannot_be_read_is_unknown() {
    for (lines, expected) in [
        ("1-0:1.8.1(000200.000*kWh)", "tariff1_imported=200 imported=200"),
        (
            "1-0:1.8.1(2*kWh) 1-0:1.8.2(*kWh)",
            "tariff1_imported=2 tariff2_imported=unavailable imported=unavailable",
        ),
        ("1-0:1.7.0(00.000*kW) 1-0:2.7.0(01.500*kVA)", "grid_power=unavailable"),
        ("1-0:1.7.255*255(002124.86*W)", "grid_power=2124.86"),
    ] {
        assert_eq!(hear("dsmr", &dsmr::seal(&text(lines))).messages, [expected]);
    }
}

proptest! {
    #![proptest_config(seeded(50))]

    #[test]
    fn every_good_telegram_is_found_after_noise_and_after_one_that_was_cut(
        parts in vec((vec(0x3B..=0xFF_u8, 0..40), 0..20_usize, 0..9000_u32), 1..6),
    ) {
        let charger = |watts| block(&format!("PID=0xA053 PPV={watts}"));
        let meter = |watts| dsmr::seal(&text(&format!("1-0:1.7.0({watts}*W)")));
        for (profile, point, make) in [("vedirect", "pv_power", &charger as &dyn Fn(u32) -> Vec<u8>), ("dsmr", "grid_power", &meter)] {
            let with_noise = |(noise, cut, watts): &(Vec<u8>, usize, u32)| [&make(1)[..*cut], noise, &make(*watts)].concat();
            let mut log = hear(profile, &parts.iter().flat_map(with_noise).collect::<Vec<u8>>());
            log.messages.retain(|it| it.starts_with(point));
            let expected: Vec<String> = parts.iter().map(|(.., watts)| format!("{point}={watts}")).collect();
            prop_assert_eq!(log.messages, expected);
        }
    }
}
