//! The messages that are asked for one at a time, on a bus whose replies name their message.

use std::sync::Arc;
use std::time::Duration;

use super::schedule::{MISSES_UNTIL_SILENT, Schedule};
use super::{Fault, Missing, Sink};
use crate::config::{Bus, Device};
use crate::model::Uptime;
use crate::profile::{MessageSpec, Profile};

/// One message of one device.
pub struct Poll {
    pub device: usize,
    pub id: u32,
    pub timeout: Duration,
    profile: Arc<Profile>,
}

/// Decides which poll goes next, and follows how they are answered. Each has an index, in the order
/// in which they were added.
pub struct Polls {
    all: Vec<Poll>,
    schedule: Schedule<usize>,
    /// The index of the poll that is out, and when it times out.
    asked: Option<(usize, Uptime)>,
}

impl Polls {
    pub fn new() -> Self {
        Self { all: Vec::new(), schedule: Schedule::new(), asked: None }
    }

    /// Add those of one device in a row.
    pub fn add(&mut self, (index, device): &(usize, Device), spec: &MessageSpec, bus: &Bus) {
        self.schedule.insert(self.all.len(), device.period(spec));
        let (timeout, profile) = (device.timeout(bus), device.profile.clone());
        self.all.push(Poll { device: *index, id: spec.id, timeout, profile });
    }

    pub fn get(&self, index: usize) -> &Poll {
        &self.all[index]
    }

    pub fn find(&self, device: usize, id: u32) -> Option<usize> {
        self.all.iter().position(|poll| (poll.device, poll.id) == (device, id))
    }

    /// When the poll that is out will have gone unanswered.
    pub fn timeout(&self) -> Option<Uptime> {
        self.asked.map(|(_, timeout)| timeout)
    }

    /// The index of the poll that is out.
    pub fn asked(&self) -> Option<usize> {
        self.asked.map(|(index, _)| index)
    }

    pub fn next_due(&self) -> Option<Uptime> {
        self.schedule.deadline()
    }

    /// The poll to send now. Follow it with [`Self::sent`].
    pub fn take_due(&mut self, now: Uptime) -> Option<usize> {
        self.schedule.take_due(now)
    }

    /// The last byte of its request leaves at `time`.
    pub fn sent(&mut self, index: usize, time: Uptime) {
        self.asked = Some((index, time + self.all[index].timeout));
    }

    pub fn forget_asked(&mut self) {
        self.asked = None;
    }

    /// Its message has come. True if that was the poll that is out.
    pub fn answered(&mut self, index: usize) -> bool {
        let was_asked = self.asked.take_if(|(asked, _)| *asked == index).is_some();
        if was_asked {
            self.schedule.answered(index);
        }
        was_asked
    }

    /// Its message has come unasked, so it need not be asked for while that goes on.
    pub fn postpone(&mut self, index: usize, now: Uptime) {
        self.schedule.answered(index);
        self.schedule.postpone(index, now);
    }

    /// Returns the poll that has just gone unanswered, and whether to withdraw its points.
    pub fn handle_timeout(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<(usize, bool)> {
        let missed = self.asked.take_if(|(_, timeout)| *timeout <= now).map(|(index, _)| {
            let Poll { device, id, .. } = self.all[index];
            sink.fault(Fault::NoAnswer { id }, now);
            self.schedule.missed(index, now);
            // While the device's first message goes on, nothing else would show that these values are old.
            let first = self.all.iter().position(|poll| poll.device == device).unwrap_or(index);
            let is_stale = self.schedule.misses(index) == Some(MISSES_UNTIL_SILENT)
                && self.schedule.misses(first) == Some(0);
            (index, is_stale)
        });
        self.report_missing(sink);
        missed
    }

    fn report_missing(&mut self, sink: &mut dyn Sink) {
        let Some(failing) = self.schedule.take_failing() else { return };
        for own in self.all.chunk_by(|left, right| left.device == right.device) {
            let (device, profile) = (own[0].device, &own[0].profile);
            let polls = failing.iter().map(|&index| &self.all[index]);
            let ids = polls.filter(|poll| poll.device == device).map(|poll| poll.id);
            let specs = ids.filter_map(|id| Some(&profile.messages[profile.message_index(id)?]));
            sink.missing(device, &Missing::of_messages(specs));
        }
    }
}
