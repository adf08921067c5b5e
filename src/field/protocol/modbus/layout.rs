//! The messages that one unit has, and their values from its registers.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::sunspec::Model;
use crate::config::Device;
use crate::field::payload::{self, Reader, Registers};
use crate::field::{Origin, Sample, Sink};
use crate::model::{Point, PointType, Raw, Uptime};
use crate::profile::{
    ByteOrder, Coding, Field, MessageSpec, Placement, PointSpec, Profile, Read, Register, Table,
};

/// How often a device is asked for a part that it has never had.
pub const CHECK_PERIOD: Duration = Duration::from_mins(1);

/// Whether a device has the part that a message describes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Unknown,
    Absent,
    /// A message without `present` is always this.
    Present,
    /// It was there, so its registers are still read in every round.
    Lost,
}

/// One message of a unit, with the points that it reports.
pub struct Layout {
    pub origin: Origin,
    pub points: Arc<[Point]>,
    pub presence: Presence,
    /// The message at its place in a SunSpec map. A model has its id as a last, hidden point.
    placed: Option<MessageSpec>,
    /// The points that tell its presence.
    check: Option<MessageSpec>,
}

impl Layout {
    fn new(origin: Origin, spec: &MessageSpec, prefix: &str) -> Self {
        Self {
            origin,
            points: payload::points(spec, prefix, &mut std::iter::empty()).into(),
            presence: if spec.present.is_some() { Presence::Unknown } else { Presence::Present },
            placed: None,
            check: spec.presence_check(),
        }
    }

    pub fn fixed(device: usize, profile: &Profile) -> Vec<Self> {
        let layout = |(message, spec)| Self::new(Origin { device, message, part: 0 }, spec, "");
        profile.spoken().iter().enumerate().map(layout).collect()
    }

    /// The models that the profile knows, and then its further messages.
    pub fn discovered(device: usize, profile: &Profile, models: &[Model]) -> Vec<Self> {
        let mut layouts: Vec<Self> = (0..models.len())
            .filter_map(|index| Self::of_model(device, profile, models, index))
            .collect();
        for (message, spec) in profile.spoken().iter().enumerate() {
            let origin = Origin { device, message, part: 0 };
            match spec.placement {
                Placement::Model => {}
                Placement::Absolute => layouts.push(Self::new(origin, spec, "")),
                Placement::FromModel(id) => {
                    for model in models.iter().filter(|model| model.id == id) {
                        let placed = spec.placed(model.address, u16::MAX);
                        if placed.points.len() == spec.points.len() {
                            let layout = Self::new(origin, &placed, "");
                            layouts.push(Self { placed: Some(placed), ..layout });
                        }
                    }
                }
            }
        }
        layouts
    }

    fn of_model(device: usize, profile: &Profile, models: &[Model], index: usize) -> Option<Self> {
        let model = models[index];
        let message = profile.message_index(model.id.into())?;
        if profile.messages[message].placement != Placement::Model {
            return None;
        }
        let part = models[..index].iter().filter(|earlier| earlier.id == model.id).count();
        let prefix =
            if part == 0 { Cow::from("") } else { format!("instance{}_", part + 1).into() };
        let mut spec = profile.messages[message].placed(model.address, model.length);
        let layout = Self::new(Origin { device, message, part }, &spec, &prefix);
        let id = Field {
            registers: vec![Register { table: Table::Holding, address: model.address }],
            ..Field::new(0, 2, ByteOrder::Big, Coding::Unsigned)
        };
        spec.points.push(PointSpec {
            hidden: true,
            ..PointSpec::new(Point::new("ID", PointType::Integer), vec![id])
        });
        (!layout.points.is_empty()).then_some(Self { placed: Some(spec), ..layout })
    }

    pub fn spec<'a>(&'a self, profile: &'a Profile) -> &'a MessageSpec {
        self.placed.as_ref().unwrap_or(&profile.messages[self.origin.message])
    }

    /// What is read of it, and how often: all of it, or only what tells its presence.
    pub fn polled<'a>(&'a self, device: &'a Device) -> (&'a MessageSpec, Duration) {
        match (&self.check, self.presence) {
            (Some(check), Presence::Unknown | Presence::Absent) => {
                (check, CHECK_PERIOD.max(device.poll))
            }
            _ => (self.spec(&device.profile), device.period(self.spec(&device.profile))),
        }
    }

    /// Whether `read` has a register that tells its presence.
    pub fn is_checked_by(&self, read: Read) -> bool {
        let fields = self.check.iter().flat_map(|it| &it.points).flat_map(|it| &it.fields);
        fields.flat_map(Field::all_registers).any(|register| read.index_of(register).is_some())
    }

    /// Reports the points that `replies` hold. False if another model now stands in this one's
    /// place, as it may after a firmware update.
    pub fn report(
        &self,
        profile: &Profile,
        replies: &Registers,
        reader: &mut Reader,
        now: Uptime,
        sink: &mut dyn Sink,
    ) -> bool {
        let spec = self.spec(profile);
        reader.clear();
        reader.read_registers(spec, replies);
        if self.placed.is_some()
            && spec.placement == Placement::Model
            && matches!(reader.raws.last(), Some(&Raw::Integer(id)) if id != i64::from(spec.id))
        {
            return false;
        }
        if !reader.is_blank() {
            sink.message(
                Sample { origin: self.origin, points: &self.points, values: &reader.values },
                now,
            );
        }
        true
    }
}
