//! What one device has last reported, and which of that is still current.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::alarms::{self, RaisedAlarm};
use super::value::LastValue;
use crate::config::{Bus, Device, Figure};
use crate::field::{Cadence, Missing, Origin, Sample, VariantStatus};
use crate::model::{Point, Raw, Uptime, Values};
use crate::observe::seconds;

/// A DBC file may describe tens of thousands, and a status is made on the runtime's thread.
pub const MAX_VALUES: usize = 1000;
const MAX_ALARMS: usize = 100;
/// A measurement that nobody asks for is current for at least this long.
const LEAST_TIMEOUT: Duration = Duration::from_mins(1);
/// A value whose request is known to fail is stale after this many periods.
const PERIODS_WHILE_FAILING: u32 = 2;

/// Gives the topic that the site has for a device's message, from the device's name and the
/// message's index.
pub type TopicOf<'a> = dyn Fn(&str, usize) -> Option<&'a str> + 'a;

/// A device on the status page.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub name: String,
    pub description: String,
    pub bus: String,
    pub state: DeviceState,
    /// The variant that was configured or has been detected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    /// The variants to choose from, while points are withheld for want of one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variant_choices: Vec<String>,
    /// The points that it does not give, although it answers other requests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_points: Vec<String>,
    /// The requests that it refuses or does not answer, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failing_requests: Vec<String>,
    /// Since the start, before any is held back.
    pub messages: u64,
    /// `None` if it has never been heard.
    pub silent_seconds: Option<f64>,
    /// Those that were raised when the device last reported them.
    #[serde(default)]
    pub alarms: Vec<RaisedAlarm>,
    pub values: Vec<LastValue>,
    pub values_omitted: usize,
}

/// Whether a device is sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceState {
    /// Not heard yet, and not overdue either.
    Waiting,
    Online,
    Offline,
}

/// All that is remembered of one device.
pub struct DeviceRecord {
    device: Device,
    state: DeviceState,
    pub variant: VariantStatus,
    pub missing: Missing,
    messages: u64,
    last_heard: Option<Uptime>,
    went_offline: Option<Uptime>,
    last: BTreeMap<Origin, LastMessage>,
}

/// The last value of each point of a message. A message may bring only some of its points.
struct LastMessage {
    points: Arc<[Point]>,
    values: Values,
    /// One for each point.
    reports: Vec<Reported>,
    /// By a point's index, the value that it had before it became unavailable, and that value's time.
    /// A refused request makes its points unavailable, which does not end an alarm.
    withdrawn: BTreeMap<usize, (Values, Uptime)>,
    cadence: Cadence,
}

impl LastMessage {
    /// Call it before `values` are taken in.
    fn note_withdrawn(&mut self, values: &Values, is_missing: impl Fn(&str) -> bool) {
        for (at, (old, new)) in self.values.iter().zip(values.iter()).enumerate() {
            match (old, new) {
                (Raw::Absent, _) | (_, Raw::Absent) => {}
                (Raw::Unavailable, Raw::Unavailable) if is_missing(&self.points[at].name) => {}
                (Raw::Unavailable, _) => drop(self.withdrawn.remove(&at)),
                (_, Raw::Unavailable) => {
                    self.withdrawn.insert(at, (Values::from_iter([old]), self.reports[at].time));
                }
                _ => {}
            }
        }
    }

    fn withdrawn(&self, at: usize) -> Option<(Raw<'_>, Uptime)> {
        let (value, time) = self.withdrawn.get(&at)?;
        Some((value.iter().next()?, *time))
    }
}

/// When a point was last reported, and whether it has ever had a value.
#[derive(Clone, Copy, Default)]
struct Reported {
    time: Uptime,
    has_had_value: bool,
}

impl DeviceRecord {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            state: DeviceState::Waiting,
            variant: VariantStatus::default(),
            missing: Missing::default(),
            messages: 0,
            last_heard: None,
            went_offline: None,
            last: BTreeMap::new(),
        }
    }

    pub fn handle_message(
        &mut self,
        Sample { origin, points, values }: Sample<'_>,
        bus: Option<&Bus>,
        scratch: &mut Values,
        now: Uptime,
    ) {
        let device = &self.device;
        if origin.message == device.profile.availability_index() {
            if values.iter().next() == Some(Raw::Integer(0)) {
                (self.state, self.went_offline) = (DeviceState::Offline, Some(now));
            }
            return;
        }
        (self.state, self.last_heard) = (DeviceState::Online, Some(now));
        self.messages += 1;
        let spec = &device.profile.messages[origin.message];
        let blank = || LastMessage {
            points: points.clone(),
            values: Values::default(),
            reports: vec![Reported::default(); points.len()],
            withdrawn: BTreeMap::new(),
            cadence: bus.map(|bus| Cadence::new(device, bus, spec)).unwrap_or_default(),
        };
        let last = self.last.entry(origin).or_insert_with(blank);
        if !Arc::ptr_eq(&last.points, points) {
            *last = LastMessage { cadence: last.cadence, ..blank() };
        }
        last.cadence.observe(now);
        last.note_withdrawn(values, |name| is_missing(&self.missing, name));
        last.values.update(values, scratch);
        for (reported, raw) in last.reports.iter_mut().zip(values.iter()) {
            if raw != Raw::Absent {
                reported.time = now;
                reported.has_had_value |= raw != Raw::Unavailable;
            }
        }
    }

    pub fn status(
        &self,
        bus: &str,
        is_port_open: bool,
        topic_of: &TopicOf<'_>,
        now: Uptime,
    ) -> DeviceStatus {
        let Device { name, profile, .. } = &self.device;
        let (mut values, mut values_omitted, mut raised) = (Vec::new(), 0, Vec::new());
        for (origin, last) in &self.last {
            let spec = &profile.messages[origin.message];
            let topic = topic_of(name, origin.message).unwrap_or(&spec.topic);
            let has_alarms = alarms::may_be_in(spec, topic);
            let period = self.device.period(spec);
            for (at, ((point, raw), reported)) in
                last.points.iter().zip(last.values.iter()).zip(&last.reports).enumerate()
            {
                if raw == Raw::Absent {
                    continue;
                }
                let age = now - reported.time;
                let is_lacking = || is_missing(&self.missing, &point.name);
                let is_failing =
                    age > PERIODS_WHILE_FAILING * period && (!is_port_open || is_lacking());
                let is_stale = self.state == DeviceState::Offline
                    || is_failing
                    || self.timeout(last.cadence, point).is_some_and(|timeout| age > timeout);
                if has_alarms && raised.len() < MAX_ALARMS {
                    let withdrawn = last.withdrawn(at).filter(|_| is_lacking());
                    let (raw, time) = withdrawn.unwrap_or((raw, reported.time));
                    let stale = is_stale || withdrawn.is_some();
                    let has_ended = stale && self.went_offline.is_some_and(|it| it >= time);
                    let alarm = RaisedAlarm::of(spec, topic, point, raw, now - time);
                    raised
                        .extend(alarm.filter(|_| !has_ended).map(|it| RaisedAlarm { stale, ..it }));
                }
                if values.len() < MAX_VALUES || Figure::reads(&point.name) {
                    let value = LastValue::new(&spec.name, point, raw, age, is_stale);
                    values.push(LastValue { has_had_value: reported.has_had_value, ..value });
                } else {
                    values_omitted += 1;
                }
            }
        }
        DeviceStatus {
            name: name.clone(),
            description: profile.description.clone(),
            bus: bus.to_owned(),
            state: self.state,
            variant: self.variant.known.clone(),
            variant_choices: self.variant.choices.clone(),
            missing_points: self.missing_points(&values),
            failing_requests: self.missing.requests.clone(),
            messages: self.messages,
            silent_seconds: self.last_heard.map(|last| seconds(now - last)),
            alarms: raised,
            values,
            values_omitted,
        }
    }

    /// For how long a value is current. A state or an alarm that nobody asks for may come only when
    /// it changes, so it has no limit.
    fn timeout(&self, cadence: Cadence, point: &Point) -> Option<Duration> {
        let least = self.device.offline_after.unwrap_or(LEAST_TIMEOUT);
        let is_limited = !point.unit.is_empty() && !least.is_zero();
        cadence.timeout().or_else(|| is_limited.then(|| cadence.likely_timeout(least)))
    }

    fn missing_points(&self, values: &[LastValue]) -> Vec<String> {
        let has_value = |name: &str| {
            values.iter().any(|it| it.point == name && !it.value.is_null() && !it.stale)
        };
        let derived = self.missing.derived.iter().filter(|name| !has_value(name));
        self.missing.points.iter().chain(derived).cloned().collect()
    }
}

fn is_missing(missing: &Missing, name: &str) -> bool {
    missing.points.iter().chain(&missing.derived).any(|it| it == name)
}
