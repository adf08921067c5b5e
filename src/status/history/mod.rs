//! The page's history: the power flows of a period, and any point's plot and CSV. All of this reads
//! the spool, so it runs off the gateway's thread. The names in the JSON are kept for ever.

mod flows;
mod request;

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

pub use request::Request;
use request::Subject;
use serde::Serialize;

use crate::config::{Config, Device};
use crate::history::chart::{Chart, Holds, ONLINE, Present};
use crate::history::series::{Axis, LONGEST_LEARNED_PAUSE, Step};
use crate::history::{Error, History, Query, ReadOnlySpool, Record, csv};
use crate::profile::MessageSpec;

/// A value stands for this many of its periods.
const PERIODS_HELD: u32 = 3;
/// How long a value stands if its device does not tell.
const USUAL_HOLD: Duration = Duration::from_mins(1);
/// How far back to look for the value of a point that is sent only when it changes.
const LONGEST_LOOK_BACK: Duration = Duration::from_hours(24);

/// What a thread needs to read the running gateway's history.
pub struct Archive {
    pub config: Config,
    pub present: Present,
}

/// The body of `/history.json`.
#[derive(Serialize)]
struct Answer<T> {
    /// In seconds since 1970, like `to` and `kept_since`.
    from: i64,
    to: i64,
    step_seconds: f64,
    kept_since: Option<i64>,
    time_trusted: bool,
    #[serde(flatten)]
    content: T,
}

/// One point's values in each step.
#[derive(Default, Serialize)]
struct Plot {
    unit: String,
    labels: BTreeMap<i64, String>,
    min: Vec<Option<f64>>,
    mean: Vec<Option<f64>>,
    max: Vec<Option<f64>>,
}

impl Archive {
    /// The plot of the request's point, or without one the power flows.
    pub fn json(&self, request: &Request) -> Result<Vec<u8>, Error> {
        let axis = Axis::new(request.unix_ms.clone());
        let Some(subject) = &request.subject else {
            let chart = self.flows_chart(&axis)?;
            return answer(&axis, &chart, flows::Flows::new(&self.config, &chart, &axis));
        };
        let Subject { device, point, .. } = subject;
        let chart =
            self.chart(&axis, vec![device.clone()], vec![point.clone()], &|kind, found| {
                let is_wanted = subject.is(&kind.name, &found.name);
                is_wanted.then(|| self.hold(device, &kind.name, point))
            })?;
        answer(&axis, &chart, Plot::new(&chart))
    }

    /// Writes each reading of `subject` in the request's period, as `ampgate history --csv` does.
    pub fn write_csv(
        &self,
        request: &Request,
        subject: &Subject,
        out: &mut impl Write,
    ) -> Result<(), Error> {
        let spool = ReadOnlySpool::new(&self.config.gateway.data_dir);
        let query = Query {
            unix_ms: request.unix_ms.clone(),
            devices: vec![subject.device.clone()],
            points: vec![subject.point.clone()],
            has_late_copies: spool.has_late_messages(),
        };
        let mut history = History::open_unchecked(&spool, &query)?;
        csv::write_header(out)?;
        while let records = history.next_records()?
            && !records.is_empty()
        {
            let readings = records.iter().flat_map(Record::readings);
            for reading in readings.filter(|it| subject.is(it.message, it.point)) {
                csv::write_row(out, &reading)?;
            }
        }
        Ok(out.flush()?)
    }

    fn flows_chart(&self, axis: &Axis) -> Result<Chart, Error> {
        let wanted = flows::wanted_points(&self.config);
        if wanted.is_empty() {
            return Ok(Chart::default());
        }
        let devices = wanted.iter().map(|(device, _)| (*device).to_owned()).collect();
        let points = wanted.iter().map(|(_, point)| (*point).to_owned()).collect();
        self.chart(axis, devices, points, &|kind, point| {
            let is_wanted = wanted.contains(&(&kind.device, &point.name));
            is_wanted.then(|| self.hold(&kind.device, &kind.name, &point.name))
        })
    }

    fn chart(
        &self,
        axis: &Axis,
        devices: Vec<String>,
        mut points: Vec<String>,
        holds: &Holds<'_>,
    ) -> Result<Chart, Error> {
        let look_back_ms = self.look_back(&devices, &points).as_millis() as i64;
        let unix_ms = axis.unix_ms.start - look_back_ms..axis.unix_ms.end;
        points.push(ONLINE.to_owned());
        let spool = ReadOnlySpool::new(&self.config.gateway.data_dir);
        let query = Query { unix_ms, devices, points, has_late_copies: spool.has_late_messages() };
        Chart::read(&spool, &query, axis, holds, self.present)
    }

    /// How long before a period a value may have come that still stands at its beginning.
    fn look_back(&self, devices: &[String], points: &[String]) -> Duration {
        let mut longest = LONGEST_LEARNED_PAUSE;
        for device in self.config.devices.iter().filter(|it| devices.contains(&it.name)) {
            for spec in device.profile.spoken() {
                let present = points.iter().filter(|point| spec.spec_of(point).is_some());
                longest = present.map(|it| self.hold_of(device, spec, it)).fold(longest, Ord::max);
            }
        }
        longest.min(LONGEST_LOOK_BACK)
    }

    /// For how long a value stands without a newer one, by today's configuration.
    fn hold(&self, device: &str, message: &str, point: &str) -> Duration {
        let known = self.config.devices.iter().find(|it| it.name == device).and_then(|device| {
            let spec = device.profile.spoken().iter().find(|spec| spec.name == message)?;
            Some(self.hold_of(device, spec, point))
        });
        known.unwrap_or(USUAL_HOLD)
    }

    fn hold_of(&self, device: &Device, spec: &MessageSpec, point: &str) -> Duration {
        let rule = device.report.of_point(spec, point).over(device.report.of_message(spec));
        let held_back = if rule.is_on_change() { rule.max_silence() } else { Duration::ZERO };
        let silence = match device.bus_in(&self.config.buses) {
            Some(bus) => device.offline_after(bus),
            None => device.offline_after.filter(|it| !it.is_zero()),
        };
        let pause = silence.unwrap_or(USUAL_HOLD).max(PERIODS_HELD * device.period(spec));
        pause.saturating_add(held_back.max(rule.min_interval()))
    }
}

impl Plot {
    /// There are several lines only if messages share the point's name, or if its unit has changed.
    /// The one that appeared last is taken.
    fn new(chart: &Chart) -> Self {
        let Some(line) = chart.lines.last() else { return Self::default() };
        let column = |figure: fn(&Step) -> f64| {
            // Rounding takes away what binary fractions have added.
            let rounded = |step: &Step| (1e6 * figure(step)).round() / 1e6;
            line.series.steps.iter().map(|step| step.as_ref().map(rounded)).collect()
        };
        Self {
            unit: line.point.unit.clone(),
            labels: line.point.labels.clone(),
            min: column(|step| step.min),
            mean: column(Step::mean),
            max: column(|step| step.max),
        }
    }
}

fn answer(axis: &Axis, chart: &Chart, content: impl Serialize) -> Result<Vec<u8>, Error> {
    let answer = Answer {
        from: axis.unix_ms.start / 1000,
        to: axis.unix_ms.end / 1000,
        step_seconds: axis.step_ms as f64 / 1000.0,
        kept_since: chart.kept_since_ms.map(|ms| ms / 1000),
        time_trusted: !chart.has_doubtful_times,
        content,
    };
    serde_json::to_vec(&answer).map_err(|error| Error::Io(error.into()))
}
