//! Keeps the writes of a mode together, and orders the way back of all that one command has written.
//!
//! A mode is a set-point that writes nothing. The registers behind it are its *parts*: set-points
//! with leases of their own, which are held exactly as long as the mode is. An export limit that
//! must be switched on has a part too.

use super::Control;
use super::set_point::SetPoint;

impl Control {
    /// Ends the holds whose time is up, and with each those of its parts.
    pub(super) fn end_holds(&mut self) {
        for set_point in &mut self.set_points {
            let (device, point) = (&set_point.record.device, &set_point.record.point);
            let is_taken_over =
                self.transactions.iter().any(|it| it.is_slot() && it.is_to_write(device, point));
            set_point.is_hold_kept = is_taken_over || set_point.target.part_of.is_some();
            set_point.is_revert_deferred = is_taken_over;
            set_point.expire(&mut self.cx);
        }
        for whole in 0..self.set_points.len() {
            let SetPoint { target, record, .. } = &self.set_points[whole];
            let is_written = self.transactions.iter().any(|it| it.is_writing(record));
            if !target.parts.is_empty() && !is_written {
                self.follow(whole);
            }
        }
    }

    /// Holds the parts of the value that the set-point of this index holds, and no others. Returns
    /// the names of those whose holds it has ended.
    pub(super) fn follow(&mut self, whole: usize) -> Vec<String> {
        let SetPoint { target, hold, .. } = &self.set_points[whole];
        let is_needed = |part: &str| {
            let mut needed = hold.iter().flat_map(|hold| target.setting.parts_for(hold.value));
            needed.any(|(point, _)| point == part)
        };
        let mut parts = Vec::new();
        for part in target.parts.iter().map(|part| &part.setting.point.name) {
            parts.extend(self.position(&target.device, part).map(|at| (at, is_needed(part))));
        }
        let is_lost = |part: &SetPoint| part.hold.is_none() && !part.is_optional();
        if parts.iter().any(|&(at, is_needed)| is_needed && is_lost(&self.set_points[at])) {
            self.set_points[whole].end_hold("one of its writes is no longer held");
        }
        let until = self.set_points[whole].hold.as_ref().map(|hold| hold.until);
        let mut ended = Vec::new();
        for (at, is_needed) in parts {
            let part = &mut self.set_points[at];
            match (&mut part.hold, until) {
                (Some(hold), Some(until)) if is_needed => hold.until = until,
                (Some(_), _) => {
                    part.end_hold("the value that it was written for has ended");
                    ended.push(part.record.point.clone());
                }
                (None, _) => {}
            }
        }
        ended
    }

    /// Makes each safe value wait for those of the writes that came after its own.
    pub(super) fn order_reverts(&mut self) {
        // The second rule asks whom the first has held back.
        for must_wait in [Self::waits_for_a_part, Self::waits_for_another_value] {
            let is_due = |it: &SetPoint| it.revert_obstacle().is_some();
            let deferred: Vec<usize> = (0..self.set_points.len())
                .filter(|&at| is_due(&self.set_points[at]) && must_wait(self, &self.set_points[at]))
                .collect();
            for at in deferred {
                self.set_points[at].is_revert_deferred = true;
            }
        }
    }

    /// The writes of one value go back strictly in reverse, so the device only passes through states
    /// that it had on the way there. A power that went back before the mode that uses it could start
    /// a charge. The value itself goes last, because its revert reports that all are back.
    fn waits_for_a_part(&self, set_point: &SetPoint) -> bool {
        let Some(own) = &set_point.record.lease else { return false };
        let is_refusing =
            |part: &SetPoint| part.revert_obstacle().is_some() && part.silent_reverts().is_none();
        let matters = |part: &&SetPoint| !(part.is_optional() && is_refusing(part));
        if own.part_of.is_empty() {
            return self.leased_parts(set_point).any(|part| matters(&part));
        }
        let same_device =
            self.set_points.iter().filter(|it| it.record.device == set_point.record.device);
        same_device.filter(matters).any(|other| {
            let Some(lease) = &other.record.lease else { return false };
            // What an earlier mode has left, and the device does not take back, holds up no later one.
            let is_stuck = lease.id != own.id && is_refusing(other);
            lease.part_of == own.part_of
                && lease.rank > own.rank
                && other.hold.is_none()
                && !is_stuck
        })
    }

    /// The values of one command go back in reverse too, but one that fails holds up no other. While
    /// the device is silent they take turns.
    fn waits_for_another_value(&self, set_point: &SetPoint) -> bool {
        let Some(own) = &set_point.record.lease else { return false };
        let same_device =
            self.set_points.iter().filter(|it| it.record.device == set_point.record.device);
        same_device.filter(|other| !other.is_revert_deferred).any(|other| {
            let rank = other.record.lease.as_ref().map_or(0, |lease| lease.rank);
            let has_turn =
                other.silent_reverts().is_some_and(|it| Some(it) <= set_point.silent_reverts());
            (1..rank).contains(&own.rank) && has_turn
        })
    }

    /// The set-points that have a lease which was taken for `whole`.
    pub(super) fn leased_parts(&self, whole: &SetPoint) -> impl Iterator<Item = &SetPoint> {
        self.set_points.iter().filter(|SetPoint { record, .. }| {
            let is_part = record.lease.as_ref().is_some_and(|it| it.part_of == whole.record.point);
            is_part && record.device == whole.record.device
        })
    }
}
