use super::*;
use crate::field::ReportFilter;
use crate::field::testing::device_from_toml;
use crate::testing::at_ms;

/// Writes down each message with its own time, and each fault.
#[derive(Default)]
struct Lines(Vec<String>);

impl Sink for Lines {
    fn message(&mut self, sample: Sample<'_>, _: Uptime) {
        let readings = sample.points.iter().zip(sample.values.iter());
        let shown =
            readings.filter_map(|(it, raw)| Some(format!("{}={}", it.name, it.value(raw)?)));
        let time = sample.date().map(|date| format!("@{}", date.unix_ms));
        self.0.push(shown.chain(time).collect::<Vec<_>>().join(" "));
    }

    fn fault(&mut self, fault: Fault, _: Uptime) {
        self.0.push(format!("{fault:?}"));
    }
}

/// Feeds `output` byte by byte and whole, through the report filter.
fn read(messages: &str, output: &[u8]) -> Vec<String> {
    let devices = [device_from_toml(&format!("protocol = 'json'\nmessage = [{messages}]"))];
    let [single, whole] = [1, output.len()].map(|size| {
        let mut protocol = JsonLines::new(&devices);
        let mut sink = ReportFilter::new(&devices, Lines::default());
        output.chunks(size).for_each(|it| protocol.handle_bytes(it, at_ms(0), &mut sink));
        std::mem::take(&mut sink.sink.0)
    });
    assert_eq!(single, whole);
    whole
}

const PLAIN: &str = "{ id = 1, name = 'm', points = [{ name = 'p', path = 'p' }] }";

#[test]
fn a_bad_line_costs_only_itself() {
    let long = format!("{{\"p\":1,\"pad\":\"{}\"}}", "x".repeat(MAX_LINE_BYTES));
    let bad = [&b"starting"[..], b"{\"p\":12", b"12", b"{\"q\":1}", b"\xFF\x00{", long.as_bytes()];
    for line in bad {
        let output = [b"\xEF\xBB\xBF{\"p\":1}\r\n\n", line, b"\n{\"p\":NaN}\n{\"p\":3"].concat();
        assert_eq!(read(PLAIN, &output), ["p=1", "UnreadableLine", "p=unavailable"]);
    }
}

#[test]
fn a_line_keeps_its_own_time_if_that_names_an_instant() {
    for (time, expected) in [
        (r#""time":"2026-03-01T13:00:00.25+01:00""#, "p=1 @1772366400250"),
        (r#""time":"2026-03-01 12:00:00Z""#, "p=1 @1772366400000"),
        (r#""timestamp":1772366400.25"#, "p=1 @1772366400250"),
        (r#""ts":"1772366400250""#, "p=1 @1772366400250"),
        (r#""ts":1772366400250000000"#, "p=1 @1772366400250"),
        (r#""time":"2026-03-01 12:00:00""#, "p=1"),
        (r#""time":86400"#, "p=1"),
        (r#""time":-1e300"#, "p=1"),
        (r#""time":"NaN""#, "p=1"),
        (r#""time":20260301120000"#, "p=1"),
        (r#""ts":4294967295"#, "p=1"),
        (r#""ts":2147483647"#, "p=1"),
        (r#""time":null,"ts":1772366400"#, "p=1 @1772366400000"),
    ] {
        assert_eq!(read(PLAIN, format!("{{{time},\"p\":1}}\n").as_bytes()), [expected], "{time}");
    }
}

#[test]
fn the_time_outlasts_formulas_and_report_rules() {
    let message = "{ id = 1, name = 'm', time = 'at.s', points = [{ name = '_p', path = 'p' }, \
                   { name = 'twice', value = '2 * _p' }, { name = 'q', path = 'q', on_change = true }] }";
    let line = |second| format!("{{\"at\":{{\"s\":{second}}},\"time\":2e9,\"p\":1,\"q\":5}}\n");
    let output = line(1_772_366_400) + &line(1_772_366_401);
    assert_eq!(
        read(message, output.as_bytes()),
        ["twice=2 q=5 @1772366400000", "twice=2 @1772366401000"]
    );
}

#[test]
fn match_tells_the_lines_of_two_sensors_apart() {
    let message = |id| {
        format!(
            "{{ id = {id}, name = 'm{id}', match = {{ kind = 't', 'at.id' = {id} }}, points = [{{ name = 'p{id}', path = 'p' }}] }}"
        )
    };
    let line = |kind, id| format!("{{\"kind\":\"{kind}\",\"at\":{{\"id\":{id}}},\"p\":9}}\n");
    let output = [line("t", "2"), line("t", "3"), line("h", "1"), line("t", "1.0")].concat();
    assert_eq!(read(&[message(1), message(2)].join(","), output.as_bytes()), ["p2=9", "p1=9"]);
}

#[test]
fn a_program_hangs_when_it_ends_no_line_for_its_timeout() {
    let device =
        device_from_toml(&format!("protocol = 'json'\ntimeout = '5s'\nmessage = [{PLAIN}]"));
    let (mut protocol, sink) = (JsonLines::new(&[device]), &mut Lines::default());
    protocol.poll_transmit(at_ms(0), sink);
    protocol.handle_bytes(b"\n", at_ms(1000), sink);
    protocol.handle_bytes(b"{", at_ms(2000), sink);
    assert_eq!((protocol.deadline(), protocol.seems_dead()), (Some(at_ms(6000)), false));
    protocol.poll_transmit(at_ms(6000), sink);
    assert_eq!((protocol.deadline(), protocol.seems_dead()), (None, true));
}
