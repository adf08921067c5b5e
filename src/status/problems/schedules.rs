//! Problems of schedules.

use super::Problems;
use crate::control::{Obstacle, ScheduleStatus};

impl Problems {
    pub(super) fn in_schedule(&mut self, ScheduleStatus { device, cause, .. }: &ScheduleStatus) {
        let what = |why: &str| format!("The running slot of {device} is not in force: {why}.");
        match cause {
            Some(Obstacle::Fault(why)) => self.error(
                "slot_not_in_force",
                what(why),
                "The gateway tries again for as long as the slot runs. Remove the cause, or replace the schedule.",
            ),
            Some(Obstacle::Command(why)) => self.warning(
                "slot_overridden",
                what(why),
                "If that is not meant, release the command's hold. After a release of the slot itself or a permanent value, send the schedule again.",
            ),
            Some(Obstacle::Writing) | None => {}
        }
    }
}
