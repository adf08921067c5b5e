use std::sync::Arc;
use std::time::Duration;

use super::device::MAX_VALUES;
use super::*;
use crate::field::Origin;
use crate::field::testing::{built_in, serial_bus};
use crate::model::{Point, PointType, Raw};
use crate::testing::at_ms;

fn monitor(profile: &str) -> BusMonitor {
    BusMonitor::new(Some(&serial_bus()), &built_in(&[profile]))
}

fn points(count: usize) -> Arc<[Point]> {
    (0..count).map(|index| Point::new(format!("p{index}"), PointType::Integer)).collect()
}

fn status(monitor: &BusMonitor, ms: u64) -> DeviceStatus {
    monitor.device_statuses(&|_, _| None, at_ms(ms)).remove(0)
}

fn hear(
    monitor: &mut BusMonitor,
    points: &Arc<[Point]>,
    raws: &[Raw<'_>],
    ms: u64,
) -> DeviceStatus {
    let origin = Origin { device: 0, message: 0, part: 0 };
    let values = &raws.iter().copied().collect();
    monitor.handle_message(Sample { origin, points, values }, at_ms(ms));
    status(monitor, ms)
}

fn shown(status: &DeviceStatus) -> Vec<String> {
    status.values.iter().map(|it| format!("{}={}", it.point, it.value)).collect()
}

fn stale(status: &DeviceStatus) -> Vec<bool> {
    status.values.iter().map(|it| it.stale).collect()
}

#[test]
fn a_point_that_is_left_out_keeps_its_value_until_the_points_change() {
    use Raw::{Absent, Integer, Unavailable};
    let (mut monitor, two) = (monitor("ems"), points(2));
    assert_eq!(shown(&hear(&mut monitor, &two, &[Integer(1), Absent], 0)), ["p0=1"]);
    assert_eq!(shown(&hear(&mut monitor, &two, &[Absent, Integer(2)], 0)), ["p0=1", "p1=2"]);
    assert_eq!(
        shown(&hear(&mut monitor, &two, &[Unavailable, Integer(3)], 0)),
        ["p0=null", "p1=3"]
    );
    assert_eq!(shown(&hear(&mut monitor, &points(2), &[Integer(4), Absent], 0)), ["p0=4"]);
}

#[test]
fn a_polled_point_goes_stale_while_its_message_still_comes() {
    let (mut monitor, two) = (monitor("eastron-sdm120"), points(2));
    hear(&mut monitor, &two, &[Raw::Integer(1); 2], 0);
    for second in 1..=15 {
        let status = hear(&mut monitor, &two, &[Raw::Absent, Raw::Integer(2)], 1000 * second);
        assert_eq!(stale(&status), [false; 2]);
    }
    let later = status(&monitor, 16_000);
    assert_eq!(stale(&later), [true, false]);
    assert_eq!(later.values.iter().map(|it| it.age_seconds).collect::<Vec<_>>(), [16.0, 1.0]);

    // A request that is known to fail needs no such patience.
    let missing = Missing { points: vec!["p1".into()], ..Missing::default() };
    monitor.handle_missing(0, &missing);
    assert_eq!([19_000, 19_001].map(|ms| stale(&status(&monitor, ms))[1]), [false, true]);
}

#[test]
fn of_what_nobody_asks_for_only_a_measurement_goes_stale() {
    let code = Point::new("code", PointType::Integer);
    let two = [Point { unit: "W".into(), ..code.clone() }, code].into();
    let mut monitor = monitor("ems");
    hear(&mut monitor, &two, &[Raw::Integer(1); 2], 0);
    assert_eq!(stale(&status(&monitor, 300_000)), [false; 2]);
    hear(&mut monitor, &two, &[Raw::Integer(1); 2], 1000);
    assert_eq!(stale(&status(&monitor, 61_000)), [false; 2]);
    assert_eq!(stale(&status(&monitor, 62_000)), [true, false]);
}

#[test]
fn a_derived_point_is_missing_only_while_it_has_no_value() {
    let (mut monitor, two) = (monitor("ems"), points(2));
    let (points, derived) = (vec!["p0".into()], vec!["p1".into()]);
    monitor.handle_missing(0, &Missing { requests: Vec::new(), points, derived });
    assert_eq!(hear(&mut monitor, &two, &[Raw::Absent; 2], 0).missing_points, ["p0", "p1"]);
    assert_eq!(hear(&mut monitor, &two, &[Raw::Absent, Raw::Integer(1)], 0).missing_points, ["p0"]);
    assert_eq!(status(&monitor, 9000).missing_points, ["p0", "p1"]);
}

#[test]
fn values_beyond_the_bound_are_only_counted_unless_the_power_flow_needs_them() {
    let mut all = points(MAX_VALUES + 7).to_vec();
    all.push(Point::new("soc", PointType::Integer));
    let raws = vec![Raw::Integer(1); all.len()];
    let status = hear(&mut monitor("ems"), &all.into(), &raws, 0);
    assert_eq!((&*status.values[MAX_VALUES].point, status.values_omitted), ("soc", 7));
}

#[test]
fn a_message_that_the_site_routes_to_the_alarms_raises_them() {
    let mut monitor = monitor("ems");
    assert!(hear(&mut monitor, &points(1), &[Raw::Integer(3)], 0).alarms.is_empty());
    assert_eq!(monitor.device_statuses(&|_, _| Some("alarm"), at_ms(0))[0].alarms[0].what, "p0: 3");
}

#[test]
fn alarms_are_put_in_words() {
    for (profile, message, name, raw, words) in [
        ("deye-1ph", "inverter", "state", 4, Some("state: fault")),
        ("deye-1ph", "inverter", "state", 2, None),
        (
            "pylontech-rs485",
            "alarm",
            "module2_low_voltage_alarm",
            1,
            Some("module 2 low voltage alarm"),
        ),
        ("pylontech-can", "modules", "modules_offline", 1, Some("1 module offline")),
        ("sunspec", "103", "St", 7, Some("state: fault")),
        ("sunspec", "103", "Evt1", 0x85, Some("events: ground fault and over temp")),
        ("pace-rs485", "alarm", "protections", 0x84, Some("protections: bit 2")),
        ("bms", "alarm", "alarm", 33, Some("alarm: 33")),
    ] {
        let profile = built_in(&[profile]).remove(0).1.profile;
        let spec = profile.spoken().iter().find(|spec| spec.name == message).unwrap();
        let point = Point { name: name.into(), ..spec.spec_of(name).unwrap().point.clone() };
        let alarm = RaisedAlarm::of(spec, &spec.topic, &point, Raw::Integer(raw), Duration::ZERO);
        assert_eq!(alarm.map(|it| it.what).as_deref(), words);
    }
}

#[test]
fn numbers_have_the_digits_that_mean_something() {
    for (unit, scale, raw, expected) in [
        ("W", "1", Raw::Double(-1.136_868_4e-13), "0"),
        ("V", "1", Raw::Float(230.0), "230.0"),
        ("Hz", "1", Raw::Scaled(50, 0), "50.00"),
        ("", "1", Raw::Float(0.987_654), "0.988"),
        ("", "1", Raw::Double(5.0), "5"),
        ("V", "0.001", Raw::Integer(3300), "3.300"),
        ("A", "0.0009765625", Raw::Integer(1000), "0.97656"),
        ("", "1", Raw::Integer(i64::MAX), "9223372036854775807"),
    ] {
        let (unit, scale) = (unit.into(), scale.parse().unwrap());
        let point = Point { scale, unit, ..Point::new("p", PointType::Integer) };
        let value = LastValue::new("m", &point, raw, Duration::ZERO, false);
        assert_eq!(value.rounded().unwrap(), expected);
    }
}

#[test]
fn an_alarm_stands_until_the_device_says_otherwise_or_is_offline() {
    let (mut monitor, one) = (monitor("eastron-sdm120"), points(1));
    let alarms = |monitor: &BusMonitor, ms| {
        let status = monitor.device_statuses(&|_, _| Some("alarm"), at_ms(ms)).remove(0);
        let in_words = |it: &RaisedAlarm| format!("{} {} {}", it.what, it.age_seconds, it.stale);
        status.alarms.iter().map(in_words).collect::<Vec<_>>()
    };
    let refused = Missing { points: vec!["p0".into()], ..Missing::default() };
    hear(&mut monitor, &one, &[Raw::Integer(3)], 0);
    assert_eq!(alarms(&monitor, 1000), ["p0: 3 1 false"]);
    assert_eq!(alarms(&monitor, 60_000), ["p0: 3 60 true"]);

    hear(&mut monitor, &one, &[Raw::Unavailable], 61_000);
    assert!(alarms(&monitor, 61_000).is_empty(), "the device itself has said so");
    monitor.handle_missing(0, &refused);
    assert_eq!(alarms(&monitor, 62_000), ["p0: 3 62 true"]);
    hear(&mut monitor, &one, &[Raw::Integer(0)], 63_000);
    assert!(alarms(&monitor, 63_000).is_empty());

    hear(&mut monitor, &one, &[Raw::Integer(4)], 64_000);
    hear(&mut monitor, &one, &[Raw::Unavailable], 65_000);
    assert_eq!(alarms(&monitor, 65_000), ["p0: 4 1 true"]);
    let message = built_in(&["eastron-sdm120"])[0].1.profile.availability_index();
    let (origin, values) = (Origin { device: 0, message, part: 0 }, [Raw::Integer(0)]);
    let offline = Sample { origin, points: &one, values: &values.into_iter().collect() };
    monitor.handle_message(offline, at_ms(66_000));
    assert!(alarms(&monitor, 66_000).is_empty());
    hear(&mut monitor, &one, &[Raw::Absent], 67_000);
    assert!(alarms(&monitor, 67_000).is_empty());
}

#[test]
fn a_silent_connection_closes_the_port_only_if_no_new_one_can_be_made() {
    let (mut monitor, port) = (monitor("eastron-sdm120"), Port::Tcp("meter:502".into()));
    let timeout = io::Error::from(io::ErrorKind::TimedOut);
    let is_closed = [Some(&timeout), None, Some(&timeout), Some(&timeout)].map(|error| {
        monitor.handle_port(&port, error);
        monitor.bus_status(at_ms(0)).port_error.is_some()
    });
    assert_eq!(is_closed, [true, false, false, true]);
}
