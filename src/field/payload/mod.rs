//! Bytes and registers to values and back, as a profile's points describe them.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;

pub use reader::{EXPONENTS, Reader, Registers};
pub use writer::{Writer, write, write_registers};

use crate::model::{Point, Raw};
use crate::profile::{Coding, Field, MessageSpec, PointSpec, Profile, Reference};

/// The decoded points of `spec`, with `prefix` before each name and each list spelled out.
pub fn points(
    spec: &MessageSpec,
    prefix: &str,
    list_lengths: &mut dyn Iterator<Item = u16>,
) -> Vec<Point> {
    let mut points = Vec::new();
    for spec in spec.decoded() {
        let count = if spec.list.is_some() { list_lengths.next().unwrap_or(0) } else { 1 };
        points.extend((1..=count).map(|item| Point {
            name: format!("{prefix}{}", spec.point.name.replacen("{}", &item.to_string(), 1)),
            ..spec.point.clone()
        }));
    }
    points
}

/// The fewest bytes that a frame with all of the message's points can have.
pub fn least_bytes(spec: &MessageSpec) -> usize {
    // A text may be sent without its padding, and so takes a byte at least.
    let mut spec = spec.clone();
    let fields = spec.points.iter_mut().flat_map(|point| &mut point.fields);
    fields.filter(|field| field.coding == Coding::Text).for_each(|field| field.size = 1);
    spec.part_bytes.map_or_else(|| Reader::default().read(&spec, &[]), |bytes| bytes + 1)
}

/// The messages whose points are known before the device has spoken, each by its index.
pub fn fixed_points(profile: &Profile) -> impl Iterator<Item = (usize, Arc<[Point]>)> {
    let fixed =
        profile.messages.iter().enumerate().filter(|(_, spec)| !profile.is_discovered(spec));
    fixed.map(|(index, spec)| (index, spec.reported().map(|it| it.point.clone()).collect()))
}

/// The first field of `point` whose condition holds, or what stands for its value if none does.
fn choose(
    point: &PointSpec,
    raw_of: impl Fn(Reference) -> Option<i64>,
) -> Result<&Field, Raw<'static>> {
    for field in &point.fields {
        let Some(when) = &field.when else { return Ok(field) };
        match raw_of(when.on) {
            Some(raw) if when.raws.iter().any(|raws| raws.contains(&raw)) => return Ok(field),
            Some(_) => {}
            // The value has come, but not yet the message that says how to read it.
            None if when.on.message.is_some() => return Err(Raw::Unavailable),
            None => break,
        }
    }
    Err(Raw::Absent)
}

pub(super) fn integer(raw: Raw<'_>) -> Option<i64> {
    if let Raw::Integer(integer) | Raw::Scaled(integer, 0) = raw { Some(integer) } else { None }
}
