//! An input opens with the sizes of the pieces that bytes come in. Each step is some of a program's
//! output. It is played whole and in pieces, and the same must happen both times.

use std::sync::{Arc, LazyLock};

use super::{Reached, Target, script};
use crate::config::Device;
use crate::field::protocol::exec::JsonLines;
use crate::field::{BusProtocol, Fault, ReportFilter, Sample, Sink};
use crate::model::{MAX_UNIX_MS, Moment, Uptime};
use crate::profile::Profile;
use crate::source::Source;
use crate::wire::json::write_live;

/// The lines of an `exec://` port's program.
pub const JSON_LINES: Target = Target { run, seeds, heap_mib: 32 };

const OUTPUT: u8 = b'o';
const PROFILE: &str = "protocol = 'json'
[[message]]
id = 1
name = 'm'
points = [
  { name = 'number', path = 'n', on_change = true },
  { name = 'flag', path = 'list[0]', type = 'bool' },
  { name = 'text', path = 'a.b', type = 'text' },
  { name = 'square', value = 'number * number' },
]
[[message]]
id = 2
name = 'chosen'
match = { kind = 7 }
time = 'at'
points = [{ name = 'whole', path = 'n', type = 'i32' }]";

static DEVICE: LazyLock<Device> = LazyLock::new(|| {
    Device::new("device", Arc::new(Profile::parse(&Source::new("", "", PROFILE)).unwrap()))
});

/// Each message with its time, and `None` for each fault.
#[derive(Debug, Default, PartialEq)]
struct Record(Vec<Option<(Vec<u8>, Option<i64>)>>);

impl Sink for Record {
    fn message(&mut self, sample: Sample<'_>, _: Uptime) {
        let time = sample.date().map(|date| date.unix_ms);
        assert!(time.is_none_or(|it| (0..=MAX_UNIX_MS).contains(&it)));
        let mut json = Vec::new();
        write_live(&mut json, Moment::default(), sample.points, sample.values).unwrap();
        serde_json::from_slice::<serde::de::IgnoredAny>(&json).unwrap();
        self.0.push(Some((json, time)));
    }

    fn fault(&mut self, _: Fault, _: Uptime) {
        self.0.push(None);
    }
}

fn run(input: &[u8]) -> Reached {
    let (sizes, steps) = script::parse(input);
    let [in_pieces, whole] = [sizes, &[]].map(|sizes| {
        let devices = [(0, DEVICE.clone())];
        let mut protocol = JsonLines::new(&devices);
        let mut sink = ReportFilter::new(&devices, Record::default());
        for piece in steps.iter().flat_map(|(_, bytes)| script::pieces(bytes, sizes)) {
            protocol.handle_bytes(piece, Uptime::ZERO, &mut sink);
        }
        std::mem::take(&mut sink.sink)
    });
    assert_eq!(in_pieces, whole);
    whole.0.iter().any(Option::is_some)
}

fn seeds() -> Vec<Vec<u8>> {
    let lines = [
        r#"{"time":"2026-03-01T12:00:00.5+01:00","n":-1.5e3,"list":["ON"],"a":{"b":"\u00b0+"}}"#,
        r#"{"kind":7,"at":1772366400250,"ts":1772366400.25,"n":12,"list":[nan]}"#,
    ];
    let seed = |line| {
        let mut seed = vec![1, 7];
        script::push(&mut seed, OUTPUT, format!("starting\r\n{line}\n").as_bytes());
        seed
    };
    lines.map(seed).into()
}
