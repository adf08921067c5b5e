use super::*;
use crate::config::Config;
use crate::field::testing::device_from_toml;
use crate::field::{ById, payload};
use crate::source::Source;
use crate::testing::at_ms;

/// The messages that have passed, in words.
#[derive(Default)]
struct Log {
    messages: Vec<String>,
}

impl Sink for Log {
    fn message(&mut self, sample: Sample<'_>, _: Uptime) {
        let readings = sample.points.iter().zip(sample.values.iter());
        let shown =
            readings.filter_map(|(it, raw)| Some(format!("{}={}", it.name, it.value(raw)?)));
        self.messages.push(shown.collect::<Vec<_>>().join(" "));
    }

    fn fault(&mut self, fault: Fault, _: Uptime) {
        panic!("{fault:?}");
    }
}

/// Sends one payload a second, and returns what passes.
fn passed(devices: &[(usize, Device)], id: u32, payloads: &[&[u8]]) -> Vec<String> {
    let (mut decoder, mut report_filter) =
        (ById::new(devices), ReportFilter::new(devices, Log::default()));
    for (second, payload) in (0..).zip(payloads) {
        decoder.decode(id, payload, at_ms(1000 * second), &mut report_filter);
    }
    std::mem::take(&mut report_filter.sink.messages)
}

fn pair(of_message: &str, of_a: &str) -> [(usize, Device); 1] {
    [device_from_toml(&format!(
        "protocol = 'can'\n[[message]]\nid = 1\nname = 'm'\n{of_message}\npoints = [\
         {{ name = 'a', byte = 0, type = 'u8', scale = 0.1, {of_a} }}, {{ name = 'b', byte = 1, type = 'u8' }}]"
    ))]
}

#[test]
fn a_message_on_change_goes_whole_and_again_after_its_longest_silence() {
    let payloads: [&[u8]; 6] = [&[1, 1], &[1, 1], &[1, 2], &[1, 2], &[1, 2], &[1, 2]];
    assert_eq!(passed(&pair("on_change = true", ""), 1, &payloads), ["a=0.1 b=1", "a=0.1 b=2"]);
    assert_eq!(passed(&pair("max_silence = '3s'", ""), 1, &payloads).len(), 3);
}

#[test]
fn a_deadband_is_measured_from_what_was_sent_so_a_drift_passes_it() {
    let payloads: [&[u8]; 5] = [&[1, 0], &[2, 0], &[3, 0], &[4, 0], &[2, 0]];
    assert_eq!(
        passed(&pair("on_change = true", "deadband = 0.2"), 1, &payloads),
        ["a=0.1 b=0", "a=0.4 b=0"]
    );
    assert_eq!(
        passed(&pair("", "deadband = 0.2"), 1, &payloads),
        ["a=0.1 b=0", "b=0", "b=0", "a=0.4 b=0", "b=0"]
    );
}

#[test]
fn no_deadband_hides_that_a_value_went_away() {
    let devices = pair("deadband = 1000", "unavailable = [255]");
    assert_eq!(passed(&devices, 1, &[&[1, 0], &[255, 0], &[255, 0], &[1, 0]]).len(), 3);
}

#[test]
fn a_least_interval_thins_a_message_or_a_point() {
    let payloads: [&[u8]; 4] = [&[1, 1], &[2, 2], &[3, 3], &[4, 4]];
    assert_eq!(passed(&pair("min_interval = '3s'", ""), 1, &payloads), ["a=0.1 b=1", "a=0.4 b=4"]);
    assert_eq!(
        passed(&pair("", "min_interval = '2s'"), 1, &payloads),
        ["a=0.1 b=1", "b=2", "a=0.3 b=3", "b=4"]
    );
}

#[expect(clippy::disallowed_methods, reason = "a site names its DBC file by a path")]
fn site(profile: &str, report: &str) -> Vec<(usize, Device)> {
    let folder = tempfile::tempdir().unwrap();
    let dbc = "BO_ 1 M: 2 X\n SG_ page M : 0|8@1+ (1,0) [0|0] \"\" X\n\
               SG_ a m0 : 8|8@1+ (1,0) [0|0] \"\" X\n SG_ b m1 : 8|8@1+ (1,0) [0|0] \"\" X\n";
    std::fs::write(folder.path().join("pages.dbc"), dbc).unwrap();
    let text = format!(
        "gateway.id = 'g'\n[[bus]]\nname = 'b'\nport = 'can://can0'\n\
         [[device]]\nname = 'd'\nbus = 'b'\nprofile = '{profile}'\n[device.report]\n{report}"
    );
    Config::parse(&Source::new("", folder.path(), text)).unwrap().devices_on(0)
}

#[test]
fn each_page_of_a_multiplexed_frame_is_filtered_on_its_own() {
    let payloads: [&[u8]; 6] = [&[0, 1], &[1, 1], &[0, 1], &[1, 1], &[0, 1], &[1, 2]];
    let on_change = passed(&site("pages.dbc", "M = { on_change = true }"), 1, &payloads);
    assert_eq!(on_change, ["page=0 a=1", "page=1 b=1", "page=1 b=2"]);
    let slowed = passed(&site("pages.dbc", "'*' = { min_interval = '4s' }"), 1, &payloads);
    assert_eq!(slowed, ["page=0 a=1", "page=1 b=1", "page=0 a=1", "page=1 b=2"]);
}

#[test]
fn the_narrowest_rule_of_a_site_wins_and_a_star_holds_back_no_alarm() {
    let devices = site(
        "pylontech-can",
        "'*' = { min_interval = '1h' }\ncharge = { min_interval = '0s' }\n'*/so*' = { deadband = 5 }\n'charge/soh' = { deadband = 0 }",
    );
    assert_eq!(passed(&devices, 0x355, &[&[1, 0, 1, 0], &[2, 0, 2, 0]]), ["soc=1 soh=1", "soh=2"]);
    assert_eq!(passed(&devices, 0x356, &[&[1; 6], &[2; 6]]).len(), 1);
    assert_eq!(passed(&devices, 0x359, &[&[0; 5], &[2; 5]]).len(), 2);
}

#[test]
fn after_a_device_was_offline_its_unchanged_values_are_sent_again() {
    let devices = pair("on_change = true", "");
    let (mut decoder, mut report_filter) =
        (ById::new(&devices), ReportFilter::new(&devices, Log::default()));
    let points =
        payload::points(&devices[0].1.profile.messages[1], "", &mut std::iter::empty()).into();
    let (origin, values) =
        (Origin { device: 0, message: 1, part: 0 }, Values::from_iter([Raw::Integer(1)]));
    decoder.decode(1, &[1, 1], at_ms(0), &mut report_filter);
    report_filter.message(Sample { origin, points: &points, values: &values }, at_ms(1));
    decoder.decode(1, &[1, 1], at_ms(1), &mut report_filter);
    assert_eq!(report_filter.sink.messages, ["a=0.1 b=1", "online=true", "a=0.1 b=1"]);
}

#[test]
fn a_node_s_standing_alarm_goes_once_and_each_change_or_recurrence_goes_too() {
    let devices = crate::field::testing::built_in(&["pcs"]);
    let (mut decoder, mut report_filter) =
        (ById::new(&devices), ReportFilter::new(&devices, Log::default()));
    let standing = (0..100).map(|second| (second, 33));
    for (second, code) in standing.chain([(100, 0), (100, 33), (101, 33), (120, 33)]) {
        decoder.decode(0x1F, &[code, 0], at_ms(1000 * second), &mut report_filter);
    }
    assert_eq!(report_filter.sink.messages, ["alarm=33", "alarm=0", "alarm=33", "alarm=33"]);
}

#[test]
fn a_raised_alarm_is_repeated_within_the_hold_that_it_causes_and_a_healthy_one_never() {
    let curtail = |topic: &str, hold: &str| {
        format!(
            "[[consumer]]\nname = 'c'\ntopics = ['{topic}']\nset = {{ device = 'pcs', point = 'power_limit', value = 0, hold = '{hold}' }}"
        )
    };
    for (consumer, repeats) in [
        (String::new(), 3),
        (curtail("alarm", "10m"), 3),
        (curtail("alarm", "1m"), 30),
        (curtail("heartbeat", "1m"), 3),
    ] {
        let text = format!(
            "gateway.id = 'g'\nbus = [{{ name = 'a', port = 'can://can0' }}, {{ name = 'b', port = 'b' }}]\n\
             device = [{{ name = 'd', bus = 'a', profile = 'pylontech-can' }}, \
             {{ name = 'pcs', bus = 'b', profile = 'pcs', writable = ['power_limit'] }}]\n{consumer}"
        );
        let devices = Config::parse(&Source::new("", "", text)).unwrap().devices_on(0);
        let sent = |payload: &[u8]| passed(&devices, 0x359, &vec![payload; 900]).len();
        assert_eq!((sent(&[2, 0, 0, 0, 2]), sent(&[0, 0, 0, 0, 2])), (repeats, 1), "{consumer}");
    }
}

#[test]
fn the_end_is_marked_without_values_and_only_after_a_silence() {
    for (rule, last_ms, expected) in [
        ("on_change = true", 1000, &["a=0.1 b=1", ""][..]),
        ("on_change = true", 999, &["a=0.1 b=1"]),
        ("on_change = true\ntopic = 'alarm'", 1000, &["a=0.1 b=1"]),
        ("", 1000, &["a=0.1 b=1"; 2]),
    ] {
        let devices = pair(rule, "");
        let (mut decoder, mut report_filter) =
            (ById::new(&devices), ReportFilter::new(&devices, Log::default()));
        for ms in [0, last_ms] {
            decoder.decode(1, &[1, 1], at_ms(ms), &mut report_filter);
        }
        report_filter.mark_end();
        assert_eq!(report_filter.sink.messages, expected);
    }
}
