//! Checks a schedule as a whole, against its points' limits and their write budgets.

use std::time::Duration;

use super::stored::{StoredSchedule, StoredSlot, until};
use super::{Schedules, delay};
use crate::control::lease::BUDGET_PERIOD;
use crate::control::set_point::SetPoint;
use crate::control::stored_value::StoredValue;
use crate::control::transaction::Wanted;
use crate::control::{Control, MAX_WAITING_SCHEDULES, Request};
use crate::model::{MAX_UNIX_MS, Schedule, Slot};
use crate::wire::command::in_slot;

const MAX_RANDOMIZE: Duration = Duration::from_hours(1);

/// A slot with all that it writes, the parts of its modes too.
type Planned = (StoredSlot, Vec<Wanted>);

impl Control {
    /// Returns the schedule as it is to be stored, or why it is rejected.
    pub(in crate::control) fn validate_schedule(
        &mut self,
        request: &Request,
        schedule: &Schedule,
    ) -> Result<StoredSchedule, String> {
        let (id, device) = (&request.command.id, &request.command.device);
        let newest = self.schedules.newest(device);
        let version = match (schedule.version, newest) {
            (None, _) if request.source.is_upstream() => return Err("it has no version".into()),
            (None, newest) => newest.map_or(0, |it| it.version).saturating_add(1),
            // The audit trail no longer has the id, and the sender tries again.
            (Some(version), Some(it)) if version == it.version && *id == it.id => {
                return Ok(it.clone());
            }
            (Some(version), Some(it)) if version <= it.version => {
                return Err(format!("its version must be above {}, which is stored", it.version));
            }
            (Some(version), _) => version,
        };
        if !self.cx.store.is_loaded || self.cx.store.is_out(self.cx.now) {
            return Err(super::CANNOT_STORE.into());
        } else if self.schedules.incoming.len() >= MAX_WAITING_SCHEDULES {
            return Err("too many schedules wait to be stored".into());
        } else if schedule.randomize > MAX_RANDOMIZE {
            return Err("randomize must be 1h at most".into());
        } else if newest.is_none() {
            // One that is stored can be cancelled even if its device has gone.
            self.points_to_release(device, None)?;
        }
        let Schedules { stored, random, .. } = &mut self.schedules;
        let delay_ms = delay::draw(schedule, stored.get(device), self.cx.clock.unix_ms, random);
        let mut planned = Vec::new();
        for (index, slot) in schedule.slots.iter().enumerate() {
            let plan = self.plan(device, slot, index as u32 + 1, delay_ms);
            planned.push(plan.map_err(|why| in_slot(index, &why))?);
        }
        planned.sort_by_key(|(slot, _)| slot.start_ms);
        for ((one, _), (next, _)) in planned.iter().zip(planned.iter().skip(1)) {
            if next.start_ms < one.end_ms {
                return Err(format!("the slots {} and {} overlap", one.number, next.number));
            }
        }
        for set_point in self.set_points.iter().filter(|it| it.record.device == *device) {
            self.check_budget(set_point, &planned)?;
        }
        Ok(StoredSchedule {
            device: device.clone(),
            id: id.clone(),
            source: request.source as i32,
            version,
            delay_ms,
            slots: planned.into_iter().map(|(slot, _)| slot).collect(),
        })
    }

    fn plan(
        &self,
        device: &str,
        slot: &Slot,
        number: u32,
        delay_ms: u64,
    ) -> Result<Planned, String> {
        if slot.duration < Duration::from_millis(1) {
            return Err("its duration is zero".into());
        } else if !(0..=MAX_UNIX_MS).contains(&slot.start_unix_ms) {
            return Err("its start is no time between the years 1970 and 9999".into());
        }
        for set_point in slot.values.iter().filter_map(|it| self.set_point(device, &it.point)) {
            let (point, longest) = (&set_point.record.point, set_point.target.max_hold);
            if slot.duration > longest {
                let longest = humantime::format_duration(longest);
                return Err(format!("its duration is above {longest}, the max_hold of {point}"));
            }
        }
        let (mut values, mut writes) = (Vec::new(), Vec::new());
        for wanted in self.validate_values(device, &slot.values, Some(slot.duration))? {
            let set_point = self.set_point(device, &wanted.point);
            values.extend(set_point.map(|it| StoredValue::new(&it.target.setting, wanted.value)));
            writes.extend(self.writes_for(device, &wanted));
        }
        let start_ms = slot.start_unix_ms + delay_ms as i64;
        let end_ms = start_ms + slot.duration.as_millis() as i64;
        Ok((StoredSlot { number, start_ms, end_ms, values }, writes))
    }

    /// Refuses slots that would write a persistent register too often in any 24 hours, or more
    /// often than what is left of its present day allows.
    fn check_budget(&self, set_point: &SetPoint, planned: &[Planned]) -> Result<(), String> {
        let Some(budget) = set_point.target.setting.limits.daily_writes else { return Ok(()) };
        let (spent, rest_of_day) = set_point.record.spent(self.cx.clock);
        let starts = self.write_times(set_point, planned);
        for (at, &start_ms) in starts.iter().enumerate() {
            let day_before_ms = start_ms - BUDGET_PERIOD.as_millis() as i64;
            let mut count = starts[..=at].iter().filter(|&&it| it > day_before_ms).count() as u32;
            if self.cx.clock.trusted && until(start_ms, self.cx.clock) < rest_of_day {
                count = count.saturating_add(spent);
            }
            if count > budget {
                let point = set_point.target.part_of.as_ref().unwrap_or(&set_point.record.point);
                return Err(format!(
                    "it would take {point} past its budget of {budget} writes a day, of which \
                     {spent} are used"
                ));
            }
        }
        Ok(())
    }

    /// The Unix times at which the slots would write the point with a value that counts. The safe
    /// value does not, nor one that the point holds already.
    fn write_times(&self, set_point: &SetPoint, planned: &[Planned]) -> Vec<i64> {
        let clock = self.cx.clock;
        let now_ms = if clock.trusted { clock.unix_ms } else { 0 };
        let mut held = set_point.hold.as_ref().map(|hold| (hold.value, now_ms));
        let mut starts = Vec::new();
        for (slot, writes) in planned.iter().filter(|(slot, _)| slot.end_ms > now_ms) {
            let own = writes.iter().find(|write| write.point == set_point.record.point);
            let Some(&Wanted { value, .. }) = own else { continue };
            let start_ms = slot.start_ms.max(now_ms);
            if held != Some((value, start_ms))
                && set_point.target.setting.limits.safe != Some(value)
            {
                starts.push(start_ms);
            }
            held = Some((value, slot.end_ms));
        }
        starts
    }
}
