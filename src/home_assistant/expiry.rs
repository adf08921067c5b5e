//! Finds the states whose points are no longer reported, though their device may still answer.
//!
//! Home Assistant shows a retained state as current for ever. So the state of a module that has
//! left its stack, or of a register that the device now refuses, must be made unknown.

use std::collections::BTreeMap;

use crate::model::{Uptime, earliest};

/// When each state ends, by its topic. The entities bound it.
#[derive(Default)]
pub struct Expiry {
    ends: BTreeMap<String, Uptime>,
    /// No state ends before this.
    next_check: Option<Uptime>,
}

impl Expiry {
    /// `None` lets the state stand.
    pub fn set(&mut self, topic: &str, end: Option<Uptime>) {
        match (end, self.ends.get_mut(topic)) {
            (Some(end), Some(known)) => *known = end,
            (Some(end), None) => drop(self.ends.insert(topic.to_owned(), end)),
            (None, _) => drop(self.ends.remove(topic)),
        }
        self.next_check = earliest([self.next_check, end]);
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.next_check
    }

    /// The topics of the states that have ended.
    pub fn take_due(&mut self, now: Uptime) -> Vec<String> {
        if self.next_check.is_none_or(|next| now < next) {
            return Vec::new();
        }
        let due = self.ends.extract_if(.., |_, end| *end <= now).map(|(topic, _)| topic).collect();
        self.next_check = self.ends.values().copied().min();
        due
    }
}
