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

    /// Holds the parts of the value that the set-point of this index holds, and no others.
    pub(super) fn follow(&mut self, whole: usize) {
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
        for (at, is_needed) in parts {
            let part = &mut self.set_points[at];
            match (&mut part.hold, until) {
                (Some(hold), Some(until)) if is_needed => hold.until = until,
                (Some(_), _) => part.end_hold("the value that it was written for has ended"),
                (None, _) => {}
            }
        }
    }

    /// Makes each safe value wait for those of the writes that came after its own. A mode waits for
    /// all its parts, because its revert tells that the device is back to normal.
    pub(super) fn order_reverts(&mut self) {
        for at in 0..self.set_points.len() {
            let set_point = &self.set_points[at];
            if set_point.revert_obstacle().is_none() {
                continue;
            }
            let must_wait = if set_point.target.setting.is_mode() {
                self.leased_parts(set_point).next().is_some()
            } else {
                self.set_points.iter().any(|other| self.goes_back_before(other, set_point))
            };
            self.set_points[at].is_revert_deferred |= must_wait;
        }
    }

    /// While the device is silent the two take turns, so that one register cannot hold up another.
    fn goes_back_before(&self, one: &SetPoint, other: &SetPoint) -> bool {
        let (Some(own), Some(others)) = (&one.record.lease, &other.record.lease) else {
            return false;
        };
        let (device, point) = (&one.record.device, &one.record.point);
        let is_later = *device == other.record.device && (1..own.rank).contains(&others.rank);
        let has_turn = one.silent_reverts().is_some_and(|it| Some(it) <= other.silent_reverts());
        let is_taken_over =
            || self.transactions.iter().any(|it| it.is_slot() && it.is_to_write(device, point));
        is_later && has_turn && !is_taken_over()
    }

    /// The set-points that have a lease which was taken for `whole`.
    pub(super) fn leased_parts(&self, whole: &SetPoint) -> impl Iterator<Item = &SetPoint> {
        self.set_points.iter().filter(|SetPoint { record, .. }| {
            let is_part = record.lease.as_ref().is_some_and(|it| it.part_of == whole.record.point);
            is_part && record.device == whole.record.device
        })
    }
}
