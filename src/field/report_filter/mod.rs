//! Holds back what says nothing new.
//!
//! A message's rule decides whether it is sent, and then it goes whole. A point with a rule of its
//! own is left out of its message when it is not due. Both compare with what was last sent, so a
//! slow drift passes a deadband in the end. A raised alarm is repeated while it stands, so that a
//! hold which it has caused goes on.
//!
//! History lets a value stand until its run's last message. So a filter that has been holding all
//! back ends with a message without values, which says until when its devices were heard.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Fault, Missing, Origin, Sample, Sink, VariantStatus};
use crate::config::{Device, Port};
use crate::model::{Annotation, Audience, Point, Raw, Uptime, Value, Values};
use crate::profile::{ALARM_TOPIC, Alarm, ReportRule};

/// How often a raised alarm is repeated, unless its rule has a `max_silence`.
const ALARM_REPEAT: Duration = Duration::from_mins(5);
/// History has no finer step, so a shorter silence before the end is not worth a message.
const LEAST_MARKED_SILENCE: Duration = Duration::from_secs(1);

/// A [`Sink`] that applies the report rules (`on_change`, `deadband`, `min_interval`,
/// `max_silence`), and passes on what is left to the sink that it wraps.
pub struct ReportFilter<S: Sink> {
    devices: BTreeMap<usize, Device>,
    messages: BTreeMap<Origin, Tracked>,
    filtered: Values,
    held_back: Values,
    /// When a message was last passed on.
    passed_at: Uptime,
    pub sink: S,
}

struct Tracked {
    points: Arc<[Point]>,
    /// One for each point, or none if no rule applies to any.
    gates: Vec<Gate>,
    heard_at: Uptime,
}

struct Gate {
    report: ReportRule,
    alarm: Alarm,
    /// The longest silence while `alarm` is raised.
    alarm_repeat: Duration,
    /// Without a rule of its own, a point goes whenever its message does.
    has_own_rule: bool,
    is_multiplexor: bool,
    is_due: bool,
    sent_at: Option<Uptime>,
    sent: Values,
}

impl Tracked {
    fn new(device: &Device, sample: Sample<'_>) -> Self {
        let spec = &device.profile.messages[sample.origin.message];
        let of_message = device.report.of_message(spec);
        let gate = |point: &Point| {
            let own = device.report.of_point(spec, &point.name);
            let report = own.over(of_message);
            let repeat = report.max_silence.map_or(ALARM_REPEAT, |period| period.0);
            Gate {
                report,
                alarm: spec.alarm(&spec.topic, point).clone(),
                alarm_repeat: repeat.min(device.report.hold_renewal.unwrap_or(repeat)),
                has_own_rule: own.is_set() && !of_message.is_on_change(),
                is_multiplexor: spec.spec_of(&point.name).is_some_and(|spec| spec.multiplexor),
                is_due: false,
                sent_at: None,
                sent: Values::default(),
            }
        };
        let mut gates: Vec<Gate> = sample.points.iter().map(gate).collect();
        if !gates.iter().any(|gate| gate.report.is_set()) {
            gates = Vec::new();
        }
        Self { points: sample.points.clone(), gates, heard_at: Uptime::ZERO }
    }
}

impl Gate {
    fn is_due(&self, point: &Point, raw: Raw<'_>, now: Uptime) -> bool {
        let (Some(sent_at), Some(sent)) = (self.sent_at, self.sent.iter().next()) else {
            return true;
        };
        let (report, silence) = (&self.report, now - sent_at);
        !self.is_multiplexor
            && silence >= report.min_interval()
            && (!report.is_on_change()
                || silence >= report.max_silence()
                || silence >= self.alarm_repeat && self.alarm.is_raised(point, raw)
                || differs(point, sent, raw, report.deadband()))
    }
}

fn differs(point: &Point, old: Raw<'_>, new: Raw<'_>, deadband: f64) -> bool {
    /// So that a step of exactly the deadband is within it, whatever binary makes of the two.
    const ROUNDING: f64 = 1.0 + 1e-9;
    if old == new {
        return false;
    }
    match (point.value(old), point.value(new)) {
        // The next state of an enumeration is never near.
        (Some(Value::Number(old)), Some(Value::Number(new)))
            if deadband > 0.0 && point.labels.is_empty() =>
        {
            (old.to_f64() - new.to_f64()).abs() > deadband * ROUNDING
        }
        (old, new) => old != new,
    }
}

impl<S: Sink> ReportFilter<S> {
    pub fn new(devices: &[(usize, Device)], sink: S) -> Self {
        let devices = devices.iter().cloned().collect();
        let (filtered, held_back) = Default::default();
        Self {
            devices,
            messages: BTreeMap::new(),
            filtered,
            held_back,
            passed_at: Uptime::ZERO,
            sink,
        }
    }

    /// Passes on the message that was heard last, without its values, if all has been held back for
    /// a while. Consumers do not get it, and it adds no reading upstream or to a summary.
    fn mark_end(&mut self) {
        // A shared device's messages are matched with other gateways' copies. The sensors' filter may
        // outlive the configuration that numbers its devices.
        let can_mark = |origin: &Origin| {
            let device = &self.devices[&origin.device];
            let is_alarm = device.profile.messages[origin.message].topic == ALARM_TOPIC;
            !is_alarm && !device.shared && device.source.is_none()
        };
        let heard = self.messages.iter().filter(|(origin, _)| can_mark(origin));
        if let Some((&origin, last)) = heard.max_by_key(|(_, it)| it.heard_at)
            && last.heard_at - self.passed_at >= LEAST_MARKED_SILENCE
        {
            let annotation = Annotation { audience: Audience::Upstream, date: None };
            let values = &annotation.append_to(&Values::default(), last.points.len());
            self.sink.message(Sample { origin, points: &last.points, values }, last.heard_at);
            self.passed_at = last.heard_at;
        }
    }
}

/// A bus ends by being dropped, at a stop and at a reload that changes it.
impl<S: Sink> Drop for ReportFilter<S> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.mark_end();
        }
    }
}

impl<S: Sink> Sink for ReportFilter<S> {
    fn response(&mut self, ticket: u64, response: super::requests::BusResponse, now: Uptime) {
        self.sink.response(ticket, response, now);
    }

    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        self.sink.unfiltered(sample, now);
        let Some(device) = self.devices.get(&sample.origin.device) else { return };
        if sample.origin.message == device.profile.availability_index() {
            // A receiver takes an offline device's values for unknown, so all are news again.
            self.messages.retain(|origin, _| origin.device != sample.origin.device);
            return self.sink.message(sample, now);
        }
        let tracked =
            self.messages.entry(sample.origin).or_insert_with(|| Tracked::new(device, sample));
        if !Arc::ptr_eq(&tracked.points, sample.points) {
            *tracked = Tracked::new(device, sample);
        }
        let pause = now - std::mem::replace(&mut tracked.heard_at, now);
        if device.profile.messages[sample.origin.message].new_after.is_some_and(|it| pause >= it) {
            tracked.gates.iter_mut().for_each(|gate| gate.sent_at = None);
        }
        if tracked.gates.is_empty() {
            self.passed_at = now;
            return self.sink.message(sample, now);
        }
        for ((gate, point), raw) in
            tracked.gates.iter_mut().zip(&**sample.points).zip(sample.values.iter())
        {
            gate.is_due = raw != Raw::Absent && gate.is_due(point, raw, now);
        }
        let wants_held_back = self.sink.wants_held_back(sample.origin);
        if !tracked.gates.iter().any(|gate| gate.is_due) {
            if wants_held_back {
                self.sink.held_back(sample, now);
            }
            return;
        }
        self.passed_at = now;
        self.filtered.clear();
        self.held_back.clear();
        for (gate, raw) in tracked.gates.iter_mut().zip(sample.values.iter()) {
            let goes =
                raw != Raw::Absent && (gate.is_due || gate.is_multiplexor || !gate.has_own_rule);
            if goes {
                gate.sent_at = Some(now);
                gate.sent.clear();
                gate.sent.push(raw);
            }
            self.filtered.push(if goes { raw } else { Raw::Absent });
            if wants_held_back {
                self.held_back.push(if goes { Raw::Absent } else { raw });
            }
        }
        let is_any_held_back = self.held_back.iter().any(|raw| raw != Raw::Absent);
        if let date @ Some(_) = sample.date() {
            let annotation = Annotation { date, ..Annotation::default() };
            self.filtered = annotation.append_to(&self.filtered, sample.points.len());
            self.held_back = annotation.append_to(&self.held_back, sample.points.len());
        }
        self.sink.message(Sample { values: &self.filtered, ..sample }, now);
        if is_any_held_back {
            self.sink.held_back(Sample { values: &self.held_back, ..sample }, now);
        }
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.sink.fault(fault, now);
    }

    fn variant(&mut self, device: usize, status: &VariantStatus) {
        self.sink.variant(device, status);
    }

    fn missing(&mut self, device: usize, missing: &Missing) {
        self.sink.missing(device, missing);
    }

    fn port(&mut self, port: &Port, error: Option<&std::io::Error>) {
        self.sink.port(port, error);
    }

    fn traffic(&mut self, traffic: super::Traffic<'_>) {
        self.sink.traffic(traffic);
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.sink.expect(origin, points);
    }
}
