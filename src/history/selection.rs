//! What is asked for, and which points of a catalog that means.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::model::{Catalog, MessageType};
use crate::observe::printable;

/// Which readings are wanted. An empty list stands for all.
pub struct Query {
    pub unix_ms: Range<i64>,
    pub devices: Vec<String>,
    pub points: Vec<String>,
    /// A shared device's copy can be stored days after it was heard, and a program's line long after
    /// its own time. With such messages, no segment is skipped for its times.
    pub has_late_copies: bool,
}

impl Query {
    /// Refuses a device or a point that none of `types` has, and names those that there are.
    pub(super) fn check(&self, types: &[&MessageType]) -> Result<(), String> {
        let devices = types.iter().map(|kind| kind.device.as_str());
        check_names("device", &self.devices, &devices.collect(), "")?;
        let chosen = types.iter().filter(|kind| allows(&self.devices, &kind.device));
        let points = chosen.flat_map(|kind| kind.points.iter()).map(|point| point.name.as_str());
        let owner = match self.devices.as_slice() {
            [] => String::new(),
            devices => format!(" of {}", devices.join(" or ")),
        };
        check_names("point", &self.points, &points.collect(), &owner)
    }
}

fn allows(wanted: &[String], name: &str) -> bool {
    wanted.is_empty() || wanted.iter().any(|it| it == name)
}

fn check_names(
    noun: &str,
    wanted: &[String],
    known: &BTreeSet<&str>,
    owner: &str,
) -> Result<(), String> {
    let Some(name) = wanted.iter().find(|name| !known.contains(name.as_str())) else {
        return Ok(());
    };
    let known = known.iter().copied().collect::<Vec<_>>().join(", ");
    Err(format!("the spool has no {noun} {name:?}{owner}; it has {}", printable(&known)))
}

/// A query, applied to one catalog.
pub struct Selection {
    pub catalog: Arc<Catalog>,
    /// For each message type, the indexes of its wanted points, in rising order.
    pub points: Vec<Vec<usize>>,
}

impl Selection {
    pub fn new(catalog: Arc<Catalog>, query: &Query) -> Self {
        let wanted = |kind: &MessageType| {
            let is_wanted = |&at: &usize| {
                allows(&query.devices, &kind.device) && allows(&query.points, &kind.points[at].name)
            };
            (0..kind.points.len()).filter(is_wanted).collect()
        };
        Self { points: catalog.types.iter().map(wanted).collect(), catalog }
    }

    pub fn is_empty(&self) -> bool {
        self.points.iter().all(Vec::is_empty)
    }
}
