//! Which of the uplink's own topics the broker does not take. The outbox knows that of the data.

use std::collections::BTreeMap;
use std::time::Duration;

use super::ResultOf;
use super::window::PublishKind;
use crate::model::{Uptime, doubled};

/// This many hang-ups in a row on one kind of publish are taken for a refusal.
const HANG_UPS_UNTIL_REFUSED: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// What has gone wrong with each kind of publish since one was last acknowledged.
#[derive(Default)]
pub struct Refusals(BTreeMap<OwnTopic, Record>);

#[derive(Default)]
struct Record {
    /// The topic, once it counts as refused.
    topic: Option<String>,
    hang_ups: u32,
    not_before: Uptime,
}

/// The kinds of publish that are not devices' data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnTopic {
    Status,
    Catalog,
    Reports,
    Result(ResultOf),
}

impl OwnTopic {
    pub fn of(kind: &PublishKind) -> Option<Self> {
        match kind {
            PublishKind::Status => Some(Self::Status),
            PublishKind::Catalog(_) => Some(Self::Catalog),
            PublishKind::Reports(_) => Some(Self::Reports),
            PublishKind::Result(of) => Some(Self::Result(*of)),
            PublishKind::Probe(_) | PublishKind::Trial(_) | PublishKind::Data(_) => None,
        }
    }
}

impl Refusals {
    pub fn refused(&mut self, own: OwnTopic, topic: String) {
        self.0.entry(own).or_default().topic = Some(topic);
    }

    /// The broker hung up on such a publish. True if that now counts as a refusal. Each further
    /// try costs a connection, so it is put off for longer.
    pub fn hung_up(&mut self, own: OwnTopic, topic: &str, now: Uptime) -> bool {
        let record = self.0.entry(own).or_default();
        record.hang_ups = record.hang_ups.saturating_add(1);
        let Some(repeats) = record.hang_ups.checked_sub(HANG_UPS_UNTIL_REFUSED) else {
            return false;
        };
        record.topic = Some(topic.to_owned());
        record.not_before = now + doubled(FIRST_PAUSE, repeats, LONGEST_PAUSE);
        true
    }

    pub fn clear(&mut self, own: OwnTopic) {
        self.0.remove(&own);
    }

    /// When the next try is due, if hang-ups have put it off.
    pub fn paused_until(&self, own: OwnTopic, now: Uptime) -> Option<Uptime> {
        self.0.get(&own).map(|record| record.not_before).filter(|&due| now < due)
    }

    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.0.values().filter_map(|record| record.topic.as_deref())
    }
}
