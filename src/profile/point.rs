//! A point of a profile: what it means, and where its bits stand.

use super::{Alarm, Factor, Field, Formula, Reference, ReportRule, WriteLimits};
use crate::model::Point;

/// One point of a message: what it means, and where its value comes from.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::struct_excessive_bools, reason = "they do not depend on each other")]
pub struct PointSpec {
    /// A list's name has `{}` where the item's number goes.
    pub point: Point,
    /// Read for the sake of another point or of the layout, but not reported.
    pub hidden: bool,
    /// Several values in a row. Later points count their bytes from its end, if that varies.
    pub list: Option<Count>,
    /// The bytes from one item of a list to the next, if that is more than an item's own.
    pub stride: Option<usize>,
    /// The list's count is of its bytes, not of its items.
    pub counts_bytes: bool,
    /// Where the value stands. The first field whose `when` holds is used.
    pub fields: Vec<Field>,
    /// `mqtt`: in place of fields.
    pub path: Option<JsonPath>,
    /// `vedirect` and `dsmr`: what a telegram calls the value.
    pub key: Option<String>,
    /// In place of fields: the indexes of earlier points to add up, each with its sign.
    pub sum: Vec<(usize, i64)>,
    /// In place of fields: it is computed from other points, once its message has been decoded.
    pub is_derived: bool,
    /// It is `None` for a derived point whose inputs an extending profile has taken away.
    pub formula: Option<Formula>,
    /// A formula reads it, so a decoder passes it on even if it is hidden.
    pub is_input: bool,
    /// What the device's variant multiplies the value by.
    pub factors: Vec<Factor>,
    /// Some devices' payloads end before it. It is then unavailable, and the payload is not short.
    pub is_optional: bool,
    /// False for a number that has no mean, such as a code, an index or a bit field.
    pub is_measurement: bool,
    /// It only tells which other points a frame has, so a change in it is no news.
    pub multiplexor: bool,
    /// `None` leaves it to the default of [`super::MessageSpec::alarm`].
    pub alarm: Option<Alarm>,
    pub report: ReportRule,
    pub write: Option<WriteLimits>,
    /// The value that the simulator gives it.
    pub simulate: Option<f64>,
}

impl PointSpec {
    pub fn new(point: Point, fields: Vec<Field>) -> Self {
        Self {
            point,
            hidden: false,
            list: None,
            stride: None,
            counts_bytes: false,
            fields,
            path: None,
            key: None,
            sum: Vec::new(),
            is_derived: false,
            formula: None,
            is_input: false,
            factors: Vec::new(),
            is_optional: false,
            is_measurement: true,
            multiplexor: false,
            alarm: None,
            report: ReportRule::default(),
            write: None,
            simulate: None,
        }
    }

    /// The bytes from one item of its list to the next.
    pub fn step(&self, field: &Field) -> usize {
        self.stride.unwrap_or(field.size)
    }

    /// What its list's count says for each item.
    pub fn count_per_item(&self, field: &Field) -> usize {
        if self.counts_bytes { self.step(field) } else { 1 }
    }

    /// False for a point of `[settings]`, which only a command reads.
    pub fn is_polled(&self) -> bool {
        !self.hidden || self.write.is_none()
    }

    /// Whether it has a place in the messages that a decoder makes.
    pub fn is_decoded(&self) -> bool {
        !self.hidden || self.is_input
    }
}

/// Where a value stands in a JSON document.
#[derive(Clone, Debug, PartialEq)]
pub struct JsonPath {
    /// As in RFC 6901.
    pub pointer: String,
    /// Numbers that mean no value.
    pub unavailable: Vec<f64>,
}

/// What gives the length of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    LeadingByte,
    Point(Reference),
    /// An array. Unlike the others, it does not move the points after it.
    Fixed(u16),
}
