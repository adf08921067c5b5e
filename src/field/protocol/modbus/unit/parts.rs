//! Follows which optional parts a unit has, such as a meter or a second battery.
//!
//! Until a part has been found, only the registers of its message's `present` are read. A device
//! may refuse those, or stay silent about them. That shows the part to be absent, and is no fault.

use super::{Poll, Unit};
use crate::field::derived::is_present;
use crate::field::payload::{Reader, Registers};
use crate::field::protocol::modbus::layout::{CHECK_PERIOD, Presence};
use crate::field::{Sample, Sink};
use crate::model::{Raw, Uptime};
use crate::profile::Read;

impl Unit {
    /// Whether `read` asks for a part, and the device has never answered it.
    pub(super) fn is_expected_to_fail(&self, read: Read) -> bool {
        self.layouts.iter().any(|it| it.is_checked_by(read)) && !self.failing.was_answered(read)
    }

    /// Looks at what `replies` say about each part.
    pub(super) fn check_parts(
        &mut self,
        replies: &Registers,
        reader: &mut Reader,
        now: Uptime,
        sink: &mut dyn Sink,
    ) {
        for index in 0..self.layouts.len() {
            let layout = &self.layouts[index];
            if replies.iter().any(|(read, _)| layout.is_checked_by(*read)) {
                reader.clear();
                reader.read_registers(layout.spec(&self.device.profile), replies);
                match is_present(&self.device, layout.origin.message, &reader.values) {
                    Some(true) => self.found(index, sink),
                    Some(false) => self.lacks(index, now, sink),
                    None => {}
                }
            }
        }
    }

    /// The device does not have the registers of `read`.
    pub(super) fn check_refused(&mut self, read: Read, now: Uptime, sink: &mut dyn Sink) {
        if self.is_expected_to_fail(read) {
            self.retry_checks_at.get_or_insert(now + CHECK_PERIOD);
        }
        for index in 0..self.layouts.len() {
            let layout = &self.layouts[index];
            // A part that has been found may get by without this register.
            let is_answered = self.failing.was_answered(read);
            if layout.is_checked_by(read) && (layout.presence == Presence::Unknown || is_answered) {
                self.lacks(index, now, sink);
            }
        }
    }

    /// Whether the message with this index is present at any of its possible places.
    fn has_part(&self, message: usize) -> bool {
        self.layouts
            .iter()
            .any(|it| it.origin.message == message && it.presence == Presence::Present)
    }

    fn found(&mut self, index: usize, sink: &mut dyn Sink) {
        if self.has_part(self.layouts[index].origin.message) {
            return;
        }
        let layout = &mut self.layouts[index];
        layout.presence = Presence::Present;
        sink.expect(layout.origin, &layout.points);
        self.replan();
    }

    fn lacks(&mut self, index: usize, now: Uptime, sink: &mut dyn Sink) {
        let layout = &mut self.layouts[index];
        let origin = layout.origin;
        match layout.presence {
            Presence::Unknown => {
                layout.presence = Presence::Absent;
                if !self.has_part(origin.message) {
                    sink.absent(origin, false);
                }
            }
            Presence::Present => {
                layout.presence = Presence::Lost;
                let name = &self.device.profile.messages[origin.message].name;
                log::warn!("{}: no longer has the part {name:?}", self.device.name);
                sink.absent(origin, true);
                // Nobody must go on showing its last values.
                let values = &layout.points.iter().map(|_| Raw::Unavailable).collect();
                sink.message(Sample { origin, points: &layout.points, values }, now);
            }
            Presence::Absent | Presence::Lost => {}
        }
    }

    /// Plans the refused checks again when they are due. An inverter that starts may lack its battery.
    pub(super) fn retry_checks(&mut self, now: Uptime) {
        if self.retry_checks_at.take_if(|at| *at <= now).is_some() {
            let is_check =
                |first| self.layouts.iter().any(|it| it.is_checked_by(Read { first, count: 1 }));
            self.refusals.undefined.retain(|&register| !is_check(register));
            self.replan();
            let is_refused = |read: &Read| self.is_expected_to_fail(*read);
            let has_check = |poll: &Poll| poll.goes_first && poll.reads.iter().any(is_refused);
            if let Some(index) = self.polls.iter().position(has_check) {
                self.polls[index].due = Uptime::ZERO;
            }
        }
    }
}
