//! Finds a topic that the broker does not allow, where it says so only by hanging up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::window::Window;

/// After this many hang-ups a topic's packets go alone, so that the next one has a single cause.
const HANG_UPS_UNTIL_ALONE: u32 = 2;

/// For each topic, the hang-ups that it was in flight at since its last acknowledgement.
#[derive(Default)]
pub struct Suspects(BTreeMap<Arc<str>, u32>);

impl Suspects {
    pub fn goes_alone(&self, topic: Option<&Arc<str>>) -> bool {
        topic
            .and_then(|topic| self.0.get(topic))
            .is_some_and(|&count| count >= HANG_UPS_UNTIL_ALONE)
    }

    pub fn clear(&mut self, topic: Option<&str>) {
        topic.and_then(|topic| self.0.remove(topic));
    }

    /// The topic that is to blame, if it has come to that.
    pub fn hung_up_on(&mut self, window: &Window) -> Option<Arc<str>> {
        let topics: BTreeSet<&Arc<str>> =
            window.flights().filter_map(|flight| flight.load.topic()).collect();
        let culprit = topics
            .first()
            .copied()
            .filter(|topic| topics.len() == 1 && self.goes_alone(Some(topic)))
            .cloned();
        for topic in topics {
            let count = self.0.entry(topic.clone()).or_default();
            *count = count.saturating_add(1);
        }
        culprit
    }
}
