use std::collections::BTreeMap;

use super::*;
use crate::model::{CommandStatus, Point, PointType};
use crate::source::Source;
use crate::storage::simulated::SimulatedDisk;
use crate::testing::at_ms;

fn config(profile: &str, more: &str) -> Config {
    let text = format!(
        "gateway.id = 'haus.ü'\nlocal = {{}}\nhome_assistant = {{ {more} }}\nbus = [{{ name = 'b', port = 'tty' }}]
        device = [{{ name = 'd', bus = 'b', profile = '{profile}' }}]"
    );
    Config::parse(&Source::new("", "", text)).unwrap()
}

fn bridge(config: &Config) -> Bridge {
    let mut bridge = Bridge::new(config, config.home_assistant.as_ref().unwrap(), RunId(1));
    bridge.handle_loaded(Some(Loaded::default()));
    bridge
}

/// The payloads of the topics that have `part`, of all that waits.
fn sent(bridge: &mut Bridge, part: &str) -> BTreeMap<String, String> {
    let all =
        std::iter::from_fn(|| bridge.poll_publish()).filter(|(topic, _)| topic.contains(part));
    all.map(|(topic, payload)| (topic, String::from_utf8(payload.into()).unwrap())).collect()
}

fn hear(bridge: &mut Bridge, message: usize, points: &[Point], raws: &[Raw<'_>], ms: u64) {
    let origin = Origin { device: 0, message, part: 0 };
    let (points, values) = (points.into(), raws.iter().copied().collect());
    bridge.handle_message(Sample { origin, points: &points, values: &values }, at_ms(ms));
}

fn states(bridge: &mut Bridge) -> Vec<String> {
    sent(bridge, "/state/").into_values().collect()
}

#[test]
fn states_wait_for_the_interval_and_none_is_left_behind_but_an_alarm_goes_at_once() {
    let mut bridge = bridge(&config("ems", ""));
    let points = ["a", "b"].map(|name| Point::new(name, PointType::Integer));
    hear(&mut bridge, 0, &points, &[Raw::Integer(1), Raw::Unavailable], 0);
    assert_eq!(states(&mut bridge), ["1", "None"]);
    hear(&mut bridge, 0, &points, &[Raw::Integer(2), Raw::Integer(3)], 1000);
    hear(&mut bridge, 0, &points, &[Raw::Integer(1), Raw::Absent], 2000);
    assert_eq!((states(&mut bridge).len(), bridge.deadline()), (0, Some(at_ms(5000))));
    bridge.handle_timeout(at_ms(5000));
    assert_eq!(states(&mut bridge), ["3"]);
    assert!(bridge.deadline().is_none_or(|deadline| deadline > at_ms(10_000)));
    for code in [7, 8] {
        hear(&mut bridge, 3, &points[..1], &[Raw::Integer(code)], 5001);
        assert_eq!(states(&mut bridge), [code.to_string()]);
    }
}

#[test]
fn a_state_that_is_replaced_keeps_its_place_and_its_age_in_the_queue() {
    let mut bridge = bridge(&config("ems", ""));
    let points = [Point::new("code", PointType::Integer)];
    hear(&mut bridge, 3, &points, &[Raw::Integer(1)], 0);
    sent(&mut bridge, "");
    for ms in [1000_u64, 2000] {
        hear(&mut bridge, 3, &points, &[Raw::Integer(ms.cast_signed())], ms);
        bridge.handle_timeout(at_ms(ms));
    }
    assert_eq!(bridge.queue(at_ms(3500)).figures(), (1, 0, 2.5));
    assert_eq!(states(&mut bridge), ["2000"]);
    assert_eq!(bridge.queue(at_ms(3500)).figures(), (0, 0, 0.0));
}

#[test]
fn an_alarm_does_not_wait_until_all_is_announced_again_and_alarms_do_not_stop_that() {
    let mut bridge = bridge(&config("ems", ""));
    let many: Vec<_> =
        (0..100).map(|at| Point::new(format!("p{at}"), PointType::Integer)).collect();
    let alarm = [Point::new("code", PointType::Integer)];
    hear(&mut bridge, 0, &many, &[Raw::Integer(0); 100], 0);
    hear(&mut bridge, 3, &alarm, &[Raw::Integer(0)], 0);
    let mut unrepeated = sent(&mut bridge, "");
    bridge.handle_publish("homeassistant/status", b"online", false);
    for code in 1..=500 {
        hear(&mut bridge, 3, &alarm, &[Raw::Integer(code)], 1);
        let next: BTreeMap<_, _> = std::iter::from_fn(|| bridge.poll_publish()).take(2).collect();
        assert_eq!(next["ampgate/haus.ü/ha/state/d/alarm/code"], code.to_string());
        unrepeated.retain(|topic, _| !next.contains_key(topic));
    }
    assert_eq!(unrepeated, BTreeMap::new());
}

#[test]
fn a_reading_from_before_a_write_does_not_take_its_number_back() {
    let mut config = config("deye-3ph-lv", "");
    let (bus, device) = config.devices_on_buses().next().unwrap();
    let writable = Writable::new(bus, device, &device.profile.settings[0]);
    let message = device.profile.messages.iter().position(|it| it.name == "settings").unwrap();
    let points = [writable.setting.point.clone()];
    config.devices[0].writable.push(writable);
    let mut bridge = bridge(&config);
    for ms in [0, 1000] {
        hear(&mut bridge, message, &points, &[Raw::Integer(9000)], ms);
    }
    assert_eq!(sent(&mut bridge, "/setting/").into_values().collect::<Vec<_>>(), ["9000"]);
    let result = CommandResult {
        id: "c".into(),
        status: CommandStatus::Applied,
        value: Some(3000.into()),
        device: "d".into(),
        point: "power_limit".into(),
        ..CommandResult::default()
    };
    bridge.handle_result(&result, at_ms(2000));
    bridge.handle_timeout(at_ms(10_000));
    assert_eq!(sent(&mut bridge, "/setting/").into_values().collect::<Vec<_>>(), ["3000"]);

    let switched_off = CommandResult { value: None, label: "as before".into(), ..result };
    bridge.handle_result(&switched_off, at_ms(11_000));
    assert_eq!(sent(&mut bridge, "/setting/").into_values().collect::<Vec<_>>(), [UNKNOWN]);
}

#[test]
fn a_discovery_topic_has_only_what_home_assistant_allows_and_similar_names_stay_apart() {
    let mut bridge = bridge(&config("ems", ""));
    sent(&mut bridge, "");
    let points = ["ä.x", "ö_x"].map(|name| Point::new(name, PointType::Text));
    let long = "{{ 7 * 7 }}".repeat(30);
    hear(&mut bridge, 0, &points, &[Raw::Text(&long), Raw::Text("")], 0);
    let all = sent(&mut bridge, "");
    let topics: Vec<_> = all.keys().filter(|topic| topic.ends_with("/config")).collect();
    assert_eq!(topics.len(), 2);
    assert!(
        topics.iter().all(|it| it.starts_with("homeassistant/sensor/ampgate_haus__/d___x_")),
        "{topics:?}"
    );
    assert_eq!(all["ampgate/haus.ü/ha/state/d/temperature/ä.x"], long[..255]);
    assert_eq!(all["ampgate/haus.ü/ha/state/d/temperature/ö_x"], "None");
}

#[test]
fn a_removal_is_repeated_until_home_assistant_has_been_there_and_a_silent_module_stays() {
    let battery = config("pylontech-rs485", "");
    let mut bridge = bridge(&battery);
    hear(&mut bridge, 0, &modules()[1..], &[Raw::Integer(1)], 0);
    let removals =
        |bridge: &mut Bridge| sent(bridge, "/config").values().filter(|it| it.is_empty()).count();
    bridge.configure(&battery, at_ms(1));
    assert_eq!(removals(&mut bridge), 0);

    bridge.configure(&config("ems", ""), at_ms(2));
    assert_eq!(removals(&mut bridge), 1);
    for (is_retained, expected) in [(true, 1), (false, 1), (false, 0)] {
        bridge.handle_publish("homeassistant/status", b"online", is_retained);
        assert_eq!(removals(&mut bridge), expected);
    }
    bridge.configure(&config("ems", "discovery_prefix = 'other'"), at_ms(3));
    let all = sent(&mut bridge, "/config");
    assert_eq!(all.len(), 8);
    assert!(all.iter().all(|(topic, payload)| topic.starts_with("other/") != payload.is_empty()));
}

#[test]
fn classes_fit_the_energy_dashboard() {
    for (name, unit, counter, device_class, state_class) in [
        ("imported", "kWh", true, "energy", "total_increasing"),
        ("produced_today", "kWh", false, "energy", "total_increasing"),
        ("Monthly_Yield", "MJ", false, "energy", "total_increasing"),
        ("resettable_reactive_energy", "kvarh", false, "reactive_energy", "total_increasing"),
        ("total_energy", "kWh", false, "energy", "total"),
        ("produced_last_month", "kWh", false, "energy", ""),
        ("remaining", "kWh", false, "energy_storage", "measurement"),
        ("total_capacity", "kWh", false, "energy_storage", "measurement"),
        ("WHRtg", "Wh", false, "energy_storage", "measurement"),
        ("peak_today", "W", false, "power", "measurement"),
        ("module1_soc", "%", false, "battery", "measurement"),
        ("soh", "%", false, "", "measurement"),
        ("l1_power_factor", "", false, "power_factor", "measurement"),
        ("TotVAhImp", "VAh", true, "", "total_increasing"),
    ] {
        let point = Point { unit: unit.into(), counter, ..Point::new(name, PointType::Integer) };
        let found = [classes::device_class(&point), classes::state_class(&point)];
        assert_eq!(found.map(Option::unwrap_or_default), [device_class, state_class], "{name}");
    }
}

#[test]
fn a_daily_total_is_announced_as_rising_energy_and_shown_to_start_again() {
    let config = config("deye-3ph-lv", "interval = '0s'");
    let mut bridge = bridge(&config);
    let messages = &config.devices[0].profile.messages;
    let message = messages.iter().position(|it| it.spec_of("produced_today").is_some()).unwrap();
    let points = [messages[message].spec_of("produced_today").unwrap().point.clone()];
    hear(&mut bridge, message, &points, &[Raw::Integer(123)], 0);
    let announced = sent(&mut bridge, "d_produced_today_").into_values().next().unwrap();
    assert!(announced.contains(r#""device_class":"energy","#), "{announced}");
    assert!(announced.contains(r#""state_class":"total_increasing""#), "{announced}");
    for (ms, expected) in [(5000, &[][..]), (304_000, &[]), (305_000, &["None"])] {
        hear(&mut bridge, message, &points, &[Raw::Integer(0)], ms);
        assert_eq!(states(&mut bridge), expected);
    }
    hear(&mut bridge, message, &points, &[Raw::Integer(1)], 306_000);
    assert_eq!(states(&mut bridge), ["0.1"]);
}

#[test]
fn a_daily_zero_is_shown_at_midnight_and_not_while_the_device_sleeps() {
    let mut bridge = bridge(&config("deye-3ph-lv", "interval = '0s'"));
    let counter = |name| Point { counter: true, ..Point::new(name, PointType::Integer) };
    let points = [counter("produced_today"), counter("produced")];
    let mut shown = Vec::new();
    let asleep = [(12, 900), (0, 0), (0, 0), (13, 901)];
    let midnight = [(0, 901), (0, 901)];
    for (hour, (today, lifetime)) in (0..).zip(asleep.into_iter().chain(midnight)) {
        let raws = [Raw::Integer(today), Raw::Integer(lifetime)];
        hear(&mut bridge, 0, &points, &raws, hour * 3_600_000);
        let states = sent(&mut bridge, "/state/").into_iter();
        shown.extend(states.filter(|it| it.0.ends_with("/produced_today")).map(|it| it.1));
    }
    assert_eq!(shown, ["12", "None", "13", "0"]);
}

fn modules() -> [Point; 2] {
    ["module1_voltage", "module2_voltage"].map(|name| Point::new(name, PointType::Integer))
}

/// The states that are sent by the time `ms`, as `point=state`.
fn states_at(bridge: &mut Bridge, ms: u64) -> Vec<String> {
    bridge.handle_timeout(at_ms(ms));
    let of_modules = sent(bridge, "/state/").into_iter().filter(|it| it.0.contains("/module"));
    of_modules
        .map(|(topic, state)| format!("{}={state}", topic.rsplit('/').next().unwrap()))
        .collect()
}

#[test]
fn a_point_that_leaves_its_message_is_unknown_at_once() {
    let mut bridge = bridge(&config("pylontech-rs485", ""));
    hear(&mut bridge, 0, &modules(), &[Raw::Integer(48), Raw::Integer(49)], 0);
    assert_eq!(states_at(&mut bridge, 0), ["module1_voltage=48", "module2_voltage=49"]);
    hear(&mut bridge, 0, &modules()[..1], &[Raw::Integer(48)], 1000);
    assert_eq!(states_at(&mut bridge, 1000), ["module2_voltage=None"]);
}

#[test]
fn a_polled_point_that_stays_away_is_unknown_until_it_returns_even_across_a_reload() {
    let config = config("pylontech-rs485", "interval = '0s'");
    let mut bridge = bridge(&config);
    hear(&mut bridge, 0, &modules(), &[Raw::Integer(48), Raw::Integer(49)], 0);
    sent(&mut bridge, "");
    bridge.configure(&config, at_ms(500));
    let mut changes = Vec::new();
    for second in 1..=40 {
        let other = if second < 30 { Raw::Absent } else { Raw::Integer(49) };
        hear(&mut bridge, 0, &modules(), &[Raw::Integer(48), other], 1000 * second);
        let states = states_at(&mut bridge, 1000 * second);
        changes.extend(states.iter().map(|state| format!("{second}: {state}")));
    }
    assert_eq!(changes, ["15: module2_voltage=None", "30: module2_voltage=49"]);
}

#[test]
fn a_message_that_comes_only_at_a_change_stands() {
    let mut bridge = bridge(&config("ems", ""));
    for second in 0..20 {
        hear(&mut bridge, 3, &modules()[..1], &[Raw::Integer(7)], 1000 * second);
    }
    assert_eq!(states_at(&mut bridge, 86_400_000), ["module1_voltage=7"]);
}

#[test]
fn a_module_that_left_while_the_gateway_was_away_does_not_keep_its_retained_state() {
    let (config, disk) = (config("pylontech-rs485", ""), SimulatedDisk::default());
    let mut before = bridge(&config);
    hear(&mut before, 0, &modules(), &[Raw::Integer(48), Raw::Integer(49)], 0);
    before.journal().poll_save().unwrap().run(&disk).unwrap();

    let mut bridge = Bridge::new(&config, before.settings(), RunId(2));
    bridge.handle_loaded(Some(Loaded::read(&disk, &disk.sizes()).unwrap()));
    hear(&mut bridge, 0, &modules()[..1], &[Raw::Integer(48)], 0);
    assert_eq!(states_at(&mut bridge, 14_000), ["module1_voltage=48"]);
    assert_eq!(states_at(&mut bridge, 15_000), ["module2_voltage=None"]);
}

#[test]
fn the_endpoint_lets_it_subscribe_to_each_entity_of_a_whole_house() {
    let limits = config("ems", "").local.unwrap().limits;
    assert!(limits.subscriptions > 2000);
    assert_eq!(config("ems", "url = 'mqtt://h'").local.unwrap().limits.subscriptions, 100);
}

#[test]
fn each_mistake_in_its_table_is_named() {
    for (keys, words) in [
        ("", "give the url of Home Assistant's broker, or add [local]"),
        ("username = 'u'", "give its url"),
        ("url = 'homeassistant'", "is not like mqtt://"),
        ("url = 'mqtt://h'\ndiscovery_prefix = 'a/#'", "without wildcards"),
    ] {
        let source = Source::new("", "", format!("gateway.id = 'g'\n[home_assistant]\n{keys}"));
        let error = Config::parse(&source).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_mode_is_a_select_that_follows_the_results_and_its_registers_are_no_entities() {
    let text =
        "gateway.id = 'g'\nlocal = {}\nhome_assistant = {}\nbus = [{ name = 'b', port = 'tty' }]
        device = [{ name = 'd', bus = 'b', profile = 'sungrow-sh', writable = ['battery_mode'] }]";
    let mut bridge = bridge(&Config::parse(&Source::new("", "", text)).unwrap());
    let all = sent(&mut bridge, "");
    let settable: Vec<_> = all.iter().filter(|(_, it)| it.contains("command_topic")).collect();
    let [(topic, payload)] = settable[..] else { panic!("{settable:?}") };
    assert!(topic.starts_with("homeassistant/select/"), "{topic}");
    assert!(payload.contains(r#""options":["normal","hold","charge"]"#), "{payload}");
    assert_eq!(all["ampgate/g/ha/setting/d/battery_mode"], "normal");

    let command = bridge.handle_publish("ampgate/g/ha/set/d/battery_mode", b"charge", false);
    let Action::Set(values) = command.unwrap().unwrap().action else { panic!() };
    assert_eq!(values[0].to_string(), "battery_mode=charge");
    let result = CommandResult { device: "d".into(), values, ..CommandResult::default() };
    bridge.handle_result(&result, at_ms(1));
    assert_eq!(sent(&mut bridge, "/setting/").into_values().collect::<Vec<_>>(), ["charge"]);
}
