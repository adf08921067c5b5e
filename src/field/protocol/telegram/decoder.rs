//! From a telegram's entries to the messages of one device.
//!
//! One profile serves many models, so a message has only the points whose keys the device has sent.

use std::sync::Arc;

use super::Entry;
use crate::config::Device;
use crate::field::derived::Derivation;
use crate::field::{Origin, Sample, Sink};
use crate::model::{Point, Raw, Uptime, Values};
use crate::profile::{Coding, MessageSpec, PointSpec, Profile};

pub struct Decoder {
    device: usize,
    profile: Arc<Profile>,
    messages: Vec<Known>,
    values: Values,
    derivation: Derivation,
}

/// The points that the device has of one message.
struct Known {
    /// For each point of the profile's message.
    has: Vec<bool>,
    points: Arc<[Point]>,
}

impl Decoder {
    pub fn new(indexed @ (index, device): &(usize, Device)) -> Self {
        let none =
            |spec: &MessageSpec| Known { has: vec![false; spec.points.len()], points: [].into() };
        Self {
            device: *index,
            profile: device.profile.clone(),
            messages: device.profile.spoken().iter().map(none).collect(),
            values: Values::default(),
            derivation: Derivation::new(std::slice::from_ref(indexed)),
        }
    }

    pub fn decode(&mut self, entries: &[Entry<'_>], now: Uptime, sink: &mut dyn Sink) {
        // If a key stands twice, the later one belongs to a history.
        let entry_of = |point: &PointSpec| {
            let key = point.key.as_deref().filter(|_| point.is_decoded())?;
            entries.iter().find(|entry| entry.key.eq_ignore_ascii_case(key))
        };
        for (message, (spec, known)) in
            self.profile.spoken().iter().zip(&mut self.messages).enumerate()
        {
            if spec.points.iter().all(|point| entry_of(point).is_none()) {
                continue;
            }
            known.learn(message, spec, |point| entry_of(point).is_some());
            self.values.clear();
            for point in known.specs(spec) {
                self.values.push(entry_of(point).map_or(Raw::Absent, |entry| read(point, entry)));
            }
            let origin = Origin { device: self.device, message, part: 0 };
            let sample = Sample { origin, points: &known.points, values: &self.values };
            self.derivation.message(sample, now, sink);
        }
    }
}

impl Known {
    fn specs<'a>(&self, spec: &'a MessageSpec) -> impl Iterator<Item = &'a PointSpec> {
        spec.points.iter().zip(&self.has).filter(|(_, has)| **has).map(|(point, _)| point)
    }

    /// Adds the points that are in this telegram, and those that are derived from them.
    fn learn(&mut self, message: usize, spec: &MessageSpec, is_sent: impl Fn(&PointSpec) -> bool) {
        let before = self.points.len();
        for (point, has) in spec.points.iter().zip(&mut self.has) {
            *has |= is_sent(point);
        }
        for (index, point) in spec.points.iter().enumerate() {
            let Some(formula) = point.formula.as_ref().filter(|_| point.is_decoded()) else {
                continue;
            };
            let (mut reads_own, mut has_input) = (false, false);
            formula.visit_inputs(&mut |input| {
                reads_own |= input.message == message;
                has_input |= input.message == message && self.has[input.point];
            });
            self.has[index] = has_input || !reads_own;
        }
        if self.specs(spec).count() != before {
            self.points = self.specs(spec).map(|it| it.point.clone()).collect();
        }
    }
}

fn read<'a>(spec: &PointSpec, entry: &Entry<'a>) -> Raw<'a> {
    let Some(field) = spec.fields.first() else { return Raw::Absent };
    if field.coding == Coding::Text {
        return Raw::Text(&entry.value[..entry.value.floor_char_boundary(field.size)]);
    }
    let shift = entry.unit.map_or(Some(0), |unit| power_of_ten(unit, &spec.point.unit));
    match (field.read(entry.value.as_bytes()), shift) {
        (raw, Some(0)) => raw,
        (Raw::Scaled(digits, exponent), Some(shift)) => Raw::Scaled(digits, exponent + shift),
        _ => Raw::Unavailable,
    }
}

/// What turns a value in the unit `sent` into one in `wanted`. `None` if they measure other things.
fn power_of_ten(sent: &str, wanted: &str) -> Option<i8> {
    let is_kilo_of = |large: &str, small: &str| {
        large.strip_prefix(['k', 'K']).is_some_and(|rest| rest.eq_ignore_ascii_case(small))
    };
    if wanted.is_empty() || sent.eq_ignore_ascii_case(wanted) || (sent, wanted) == ("m3", "m³") {
        Some(0)
    } else if is_kilo_of(sent, wanted) {
        Some(3)
    } else {
        is_kilo_of(wanted, sent).then_some(-3)
    }
}
