//! Tells the sink which registers a unit lacks, and takes back the values that they last had.

use std::collections::BTreeSet;

use super::Unit;
use crate::field::missing::needs_register;
use crate::field::protocol::modbus::layout::Presence;
use crate::field::protocol::modbus::overlap;
use crate::field::{Missing, Sample, Sink};
use crate::model::{Raw, Uptime};
use crate::profile::{PointSpec, Read};

/// The single values that a unit refuses or fails. One stays here while it is tried again.
#[derive(Default)]
pub struct MissingReads {
    current: BTreeSet<Read>,
    /// What the sink was last told.
    reported: BTreeSet<Read>,
}

impl MissingReads {
    /// Says whether it is new.
    pub fn insert(&mut self, read: Read) -> bool {
        self.current.insert(read)
    }

    pub fn answered(&mut self, read: Read) {
        self.current.retain(|&missing| !overlap(missing, read));
    }

    pub fn clear(&mut self) {
        self.current.clear();
    }
}

impl Unit {
    /// Does nothing unless the missing registers have changed.
    pub(super) fn report_missing(&mut self, now: Uptime, sink: &mut dyn Sink) {
        let MissingReads { current, reported } = &self.missing;
        if current == reported {
            return;
        }
        let new = current.difference(reported).copied();
        self.withdraw(&new.filter(|&read| self.failing.was_answered(read)).collect(), now, sink);

        let profile = &self.device.profile;
        let mut missing = Missing {
            requests: current.iter().map(Read::to_string).collect(),
            ..Missing::default()
        };
        let is_lacking = |register| current.iter().any(|read| read.index_of(register).is_some());
        for layout in self.layouts.iter().filter(|it| it.presence == Presence::Present) {
            let message = &profile.messages[layout.origin.message];
            for spec in layout.spec(profile).reported() {
                if is_read_by(spec, current) {
                    missing.points.push(spec.point.name.clone());
                } else if needs_register(spec, message, profile, &is_lacking) {
                    missing.derived.push(spec.point.name.clone());
                }
            }
        }
        sink.missing(self.index, &missing);
        self.missing.reported = current.clone();
    }

    /// Reports the points in `reads` as unavailable, so that nobody goes on showing an old value.
    fn withdraw(&self, reads: &BTreeSet<Read>, now: Uptime, sink: &mut dyn Sink) {
        for layout in self.layouts.iter().filter(|it| it.presence == Presence::Present) {
            let spec = layout.spec(&self.device.profile);
            let is_lost = |point: &PointSpec| {
                let mut terms = point.sum.iter().filter_map(|&(term, _)| spec.points.get(term));
                is_read_by(point, reads) || terms.any(|term| is_read_by(term, reads))
            };
            let raw_of = |point| if is_lost(point) { Raw::Unavailable } else { Raw::Absent };
            if spec.decoded().any(is_lost) {
                let values = &spec.decoded().map(raw_of).collect();
                sink.message(Sample { origin: layout.origin, points: &layout.points, values }, now);
            }
        }
    }
}

fn is_read_by(spec: &PointSpec, reads: &BTreeSet<Read>) -> bool {
    let is_hit = |register| reads.iter().any(|read| read.index_of(register).is_some());
    spec.fields.iter().any(|field| field.all_registers().any(is_hit))
}
