//! Turns the readings of a period into a [`Series`] for each point. The memory that it needs does
//! not grow with their number.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::time::Duration;

use super::series::{Axis, Series};
use super::{Error, History, IS_TRUSTED, Query, Record};
use crate::model::{CatalogHash, MessageType, Point, PointType, Raw, RawIter, RunId};
use crate::profile::MessageSpec;
use crate::storage::Disk;

/// Each takes 35 kB.
const MAX_LINES: usize = 128;
/// The point of a device's `availability` message. A query must ask for it, so that a device's
/// values end when it goes offline.
pub const ONLINE: &str = "online";

/// Says for how long a point's value stands without a newer one. `None` leaves the point out.
pub type Holds<'a> = dyn Fn(&MessageType, &Point) -> Option<Duration> + 'a;

/// The run that is going on, whose values stand until now.
#[derive(Clone, Copy)]
pub struct Present {
    pub run: RunId,
    pub unix_ms: i64,
}

/// The series of one point.
pub struct Line {
    pub device: String,
    pub message: String,
    pub point: Point,
    pub series: Series,
}

/// The answer to a query for a chart.
#[derive(Default)]
pub struct Chart {
    pub lines: Vec<Line>,
    /// The date of the earliest message in the spool.
    pub kept_since_ms: Option<i64>,
    /// Some readings were taken while the clock was not set.
    pub has_doubtful_times: bool,
}

/// Where the values of a catalog's point go, and how they are scaled.
struct Target {
    line: usize,
    scale: f64,
    offset: f64,
    is_unsigned: bool,
}

impl Chart {
    /// `query` starts before `axis`, for the values that stand at its beginning.
    pub fn read(
        disk: &dyn Disk,
        query: &Query,
        axis: &Axis,
        holds: &Holds<'_>,
        present: Present,
    ) -> Result<Self, Error> {
        let mut history = History::open_unchecked(disk, query)?;
        let mut run_ends_ms = std::mem::take(&mut history.run_ends_ms);
        run_ends_ms.insert(present.run, present.unix_ms);
        let end_of = |run| run_ends_ms.get(&run).map_or(0, |&ms| ms.min(axis.unix_ms.end));
        let mut chart = Self { kept_since_ms: history.kept_since_ms, ..Self::default() };
        let mut targets = BTreeMap::<(CatalogHash, usize), _>::new();
        let mut run = present.run;
        while let records = history.next_records()?
            && !records.is_empty()
        {
            for record in &records {
                if record.run != run {
                    chart.close(|_| true, end_of(run).min(record.unix_ms));
                    run = record.run;
                }
                let targets =
                    match targets.entry((record.selection.catalog.hash, record.type_index)) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(chart.targets(record, axis, holds)?),
                    };
                chart.add(record, targets);
                chart.has_doubtful_times |=
                    record.flags & IS_TRUSTED == 0 && axis.unix_ms.contains(&record.unix_ms);
            }
        }
        chart.close(|_| true, end_of(run));
        Ok(chart)
    }

    /// One for each value of the records of this type. It adds the lines that are new.
    fn targets(
        &mut self,
        record: &Record,
        axis: &Axis,
        holds: &Holds<'_>,
    ) -> io::Result<Vec<Option<Target>>> {
        let (kind, mut targets) = (record.kind(), Vec::new());
        for &at in &record.selection.points[record.type_index] {
            let point = &kind.points[at];
            let Some(hold) = holds(kind, point) else {
                targets.push(None);
                continue;
            };
            let is_same = |it: &Line| {
                (&it.device, &it.message) == (&kind.device, &kind.name)
                    && (&it.point.name, &it.point.unit) == (&point.name, &point.unit)
            };
            let line = self.lines.iter().position(is_same).unwrap_or(self.lines.len());
            if line == MAX_LINES {
                return Err(io::Error::other(format!("a chart has at most {MAX_LINES} points")));
            }
            if line == self.lines.len() {
                let (device, message) = (kind.device.clone(), kind.name.clone());
                let series = Series::new(axis, hold);
                self.lines.push(Line { device, message, point: point.clone(), series });
            }
            let (scale, offset) = (point.scale.as_f64(), point.offset.as_f64());
            let is_unsigned = point.kind == PointType::Unsigned;
            targets.push(Some(Target { line, scale, offset, is_unsigned }));
        }
        Ok(targets)
    }

    fn add(&mut self, record: &Record, targets: &[Option<Target>]) {
        let (kind, mut raws) = (record.kind(), RawIter::new(&record.values));
        if kind.id == MessageSpec::AVAILABILITY_ID {
            if raws.next() == Some(Raw::Integer(0)) {
                self.close(|line| line.device == kind.device, record.unix_ms);
            }
            return;
        }
        for (target, raw) in targets.iter().zip(raws).filter(|(_, raw)| *raw != Raw::Absent) {
            let Some(target) = target else { continue };
            let series = &mut self.lines[target.line].series;
            match target.value(raw) {
                Some(value) => series.push(record.unix_ms, value),
                None => series.close(record.unix_ms),
            }
        }
    }

    fn close(&mut self, is_wanted: impl Fn(&Line) -> bool, unix_ms: i64) {
        for line in self.lines.iter_mut().filter(|line| is_wanted(line)) {
            line.series.close(unix_ms);
        }
    }
}

impl Target {
    /// A chart needs no exact decimals, which would take most of its time.
    fn value(&self, raw: Raw<'_>) -> Option<f64> {
        let whole = |bits: i64| if self.is_unsigned { bits as u64 as f64 } else { bits as f64 };
        let unscaled = match raw {
            Raw::Integer(bits) => whole(bits),
            Raw::Scaled(bits, exponent) => whole(bits) * 10_f64.powi(exponent.into()),
            Raw::Float(value) => value.into(),
            Raw::Double(value) => value,
            Raw::Absent | Raw::Unavailable | Raw::Text(_) => return None,
        };
        Some(unscaled * self.scale + self.offset).filter(|value| value.is_finite())
    }
}
