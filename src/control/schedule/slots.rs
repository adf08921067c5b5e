//! Gives each running slot its points, and takes them from the slots that have ended.

use std::time::Duration;

use super::{CANNOT_STORE, DeviceSchedule};
use crate::control::Control;
use crate::control::set_point::SetPoint;
use crate::control::transaction::Transaction;
use crate::model::Assignment;

/// The longest that one attempt waits for a silent device.
const ATTEMPT_TIME: Duration = Duration::from_mins(1);

/// Why a device does not hold all values of its running slot.
#[derive(Clone, Debug)]
pub enum Obstacle {
    /// The writes are on their way, and none has failed.
    Writing,
    /// A command has one of its points, as someone has asked for.
    Command(String),
    /// The device, the configuration, the disk or the clock does not allow it.
    Fault(String),
}

impl Obstacle {
    pub(super) fn taken(point: &str) -> Self {
        Self::Command(format!("a command has taken {point} from it"))
    }

    pub fn why(&self) -> &str {
        match self {
            Self::Writing => "it is being written",
            Self::Command(why) | Self::Fault(why) => why,
        }
    }
}

impl Control {
    pub(in crate::control) fn poll_schedules(&mut self) {
        self.schedules.poll_incoming(&mut self.cx);
        if self.is_stopping {
            return;
        }
        for set_point in &self.set_points {
            let schedule = self.schedules.stored.get_mut(&set_point.record.device);
            if let Some((schedule, why)) = schedule.zip(set_point.slot_obstacle()) {
                schedule.obstacle = Some(Obstacle::Fault(why.to_owned()));
            }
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
        let (mut values, mut wanted, mut obstacle) = (Vec::new(), Vec::new(), None);
        let mut rejection = None;
        for value in schedule.wanted() {
            let is_it = |it: &&Transaction| it.occupies(device, &value.point);
            let transaction = self.transactions.iter().find(is_it);
            if self.is_held_by_slot(device, &value) || transaction.is_some_and(Transaction::is_slot)
            {
                continue;
            }
            let set_point = self.set_point(device, &value.point);
            if transaction.is_some() || set_point.is_some_and(|it| it.is_commanded(&self.cx)) {
                obstacle = Some(Obstacle::Command(format!("a command holds {}", value.point)));
                continue;
            }
            // A reload may have taken one point away. That does not stop the others.
            match self.validate_values(device, std::slice::from_ref(&value), Some(left)) {
                Ok(valid) => {
                    wanted.extend(valid);
                    values.push(value);
                }
                Err(why) => rejection = Some((schedule.entry(vec![value], clock), why)),
            }
        }
        if !wanted.is_empty() && self.cx.store.is_out(now) {
            obstacle = Some(Obstacle::Fault(CANNOT_STORE.to_owned()));
        } else if !wanted.is_empty() {
            self.begin_set(schedule.entry(values, clock), wanted, now + left.min(ATTEMPT_TIME));
        }
        if let Some(schedule) = self.schedules.stored.get_mut(device) {
            schedule.obstacle = obstacle.or(schedule.obstacle.take());
            if let Some((entry, why)) = rejection {
                schedule.reject(entry, why, &mut self.cx);
            }
        }
    }

    /// Why the device does not hold all values of its running slot.
    pub(in crate::control) fn slot_obstacle(&self, schedule: &DeviceSchedule) -> Option<Obstacle> {
        let is_held = |value: &Assignment| self.is_held_by_slot(&schedule.stored.device, value);
        if schedule.wanted().iter().all(is_held) {
            schedule.given_up().first().map(|point| Obstacle::taken(point))
        } else if self.cx.clock.trusted {
            schedule.obstacle.clone().or(Some(Obstacle::Writing))
        } else {
            Some(Obstacle::Fault("the clock is not set".to_owned()))
        }
    }

    fn is_held_by_slot(&self, device: &str, wanted: &Assignment) -> bool {
        let Some(SetPoint { hold: Some(hold), target, .. }) = self.set_point(device, &wanted.point)
        else {
            return false;
        };
        hold.is_slot && target.setting.number_of(&wanted.value) == Ok(hold.value)
    }
}
