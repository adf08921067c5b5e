//! The last value of each point that a formula reads.

use std::collections::BTreeMap;

use crate::model::{Raw, Uptime, Values};
use crate::profile::PointIndex;

/// One value of a point, which may have one for each module and for each item of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub index: PointIndex,
    /// The module of a stack or the instance of a SunSpec model, from 0. Otherwise 0.
    pub module: usize,
    /// The number in a list, from 1. Otherwise 0.
    pub item: usize,
}

/// When a message came. The number tells messages apart in a capture that has no times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arrival {
    pub time: Uptime,
    pub number: u64,
}

/// Why there is no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoValue {
    /// The device says so, or the arithmetic has no result.
    Unavailable,
    /// An input has not been heard, or too long ago.
    Missing,
    /// It depends on the variant, which is not known for the group with this index.
    Withheld(usize),
}

/// The last value of one point, and when it came.
#[derive(Default)]
pub struct Input {
    pub arrival: Arrival,
    packed: Values,
    no_value: Option<NoValue>,
}

impl Input {
    pub fn raw(&self) -> Result<Raw<'_>, NoValue> {
        match self.no_value {
            Some(why) => Err(why),
            None => self.packed.iter().next().ok_or(NoValue::Missing),
        }
    }
}

/// It is bounded by the points that the device's messages have.
#[derive(Default)]
pub struct Inputs {
    values: BTreeMap<Key, Input>,
    /// The indexes of the messages whose part the device lacks, each with what its points give.
    pub absent_messages: BTreeMap<usize, NoValue>,
}

impl Inputs {
    pub fn set(&mut self, key: Key, raw: Result<Raw<'_>, NoValue>, arrival: Arrival) {
        let input = self.values.entry(key).or_default();
        (input.arrival, input.no_value) = (arrival, raw.err());
        input.packed.clear();
        input.packed.push(raw.unwrap_or(Raw::Absent));
    }

    pub fn get(&self, key: Key) -> Option<&Input> {
        self.values.get(&key)
    }

    /// The numbers of the items that a list has in one module.
    pub fn items(&self, index: PointIndex, module: usize) -> impl Iterator<Item = usize> {
        let first = Key { index, module, item: 0 };
        self.values.range(first..=Key { item: usize::MAX, ..first }).map(|(key, _)| key.item)
    }

    pub fn remove(&mut self, key: Key) {
        self.values.remove(&key);
    }

    pub fn clear(&mut self) {
        self.values.clear();
    }
}
