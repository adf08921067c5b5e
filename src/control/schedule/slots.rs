//! Gives each running slot its points, and takes them from the slots that have ended.

use std::time::Duration;

use super::CANNOT_STORE;
use crate::control::Control;
use crate::control::set_point::SetPoint;
use crate::control::wording::rejected;
use crate::model::Assignment;

/// The longest that one attempt waits for a silent device.
const ATTEMPT_TIME: Duration = Duration::from_mins(1);

impl Control {
    pub(in crate::control) fn poll_schedules(&mut self) {
        self.schedules.poll_incoming(&mut self.cx);
        if self.is_stopping {
            return;
        }
        for schedule in self.schedules.stored.values_mut() {
            schedule.advance(&mut self.cx);
        }
        self.fit_holds();
        let running = self.schedules.iter().filter(|schedule| schedule.is_running());
        for device in running.map(|it| it.stored.device.clone()).collect::<Vec<_>>() {
            self.apply_slot(&device);
        }
    }

    /// Lets each hold of a slot end when that slot does.
    fn fit_holds(&mut self) {
        let is_slots = |it: &&mut SetPoint| it.hold.as_ref().is_some_and(|hold| hold.is_slot);
        for set_point in self.set_points.iter_mut().filter(is_slots) {
            let Some(schedule) = self.schedules.stored.get(&set_point.record.device) else {
                continue;
            };
            let is_running = schedule.running_id().is_some_and(|id| set_point.is_held_by(&id));
            match (&mut set_point.hold, schedule.time_left(self.cx.clock)) {
                (Some(hold), Some(left)) if is_running && left <= set_point.target.max_hold => {
                    hold.until = self.cx.now + left;
                }
                _ => {
                    let holder =
                        set_point.record.lease.as_ref().and_then(|it| it.id.rsplit_once('/'));
                    let why = if holder.is_some_and(|(id, _)| id == schedule.stored.id) {
                        "its slot has ended"
                    } else {
                        "its schedule was replaced"
                    };
                    set_point.cut_short(why, self.cx.now);
                }
            }
        }
    }

    /// Starts a transaction for the values of the device's running slot whose points are free.
    fn apply_slot(&mut self, device: &str) {
        let (clock, now) = (self.cx.clock, self.cx.now);
        let Some(schedule) = self.schedules.stored.get(device) else { return };
        let Some(left) = schedule.time_left(clock) else { return };
        if !clock.trusted || schedule.not_before > now {
            return;
        }
        let mut values = schedule.wanted();
        values.retain(|value| !self.is_held_by_slot(device, value));
        let missing = values.len();
        values.retain(|value| self.is_free(device, &value.point));
        let obstacle = if values.is_empty() {
            let is_trying =
                self.transactions.iter().any(|it| it.is_slot() && it.entry.device == device);
            (missing > 0 && !is_trying).then_some("a command held its points")
        } else if self.cx.store.is_out(now) {
            Some(CANNOT_STORE)
        } else {
            let entry = schedule.entry(values.clone(), clock);
            // A reload may have changed the limits since the schedule was checked.
            match self.validate_values(device, &values, Some(left)) {
                Ok(wanted) => self.begin_set(entry, wanted, now + left.min(ATTEMPT_TIME)),
                Err(why) => {
                    self.schedules.handle_outcome(entry, rejected(why), false, &mut self.cx)
                }
            }
            None
        };
        if let (Some(why), Some(schedule)) = (obstacle, self.schedules.stored.get_mut(device)) {
            schedule.obstacle = Some(why.to_owned());
        }
    }

    fn is_held_by_slot(&self, device: &str, wanted: &Assignment) -> bool {
        let Some(SetPoint { hold: Some(hold), target, .. }) = self.set_point(device, &wanted.point)
        else {
            return false;
        };
        hold.is_slot && target.setting.number_of(&wanted.value) == Ok(hold.value)
    }

    /// Whether no command has the point, and no transaction is at work on it.
    fn is_free(&self, device: &str, point: &str) -> bool {
        !self.transactions.iter().any(|transaction| transaction.occupies(device, point))
            && self.set_point(device, point).is_none_or(|it| !it.is_commanded(&self.cx))
    }
}
