//! Takes one transaction through its stages, or back.

use std::time::Duration;

use super::{Stage, Transaction, Wanted};
use crate::control::Control;
use crate::control::audit::Ending;
use crate::control::set_point::{
    Closed, Hold, PendingCommand, SUPERSEDED, SetPoint, Step, StepResult,
};
use crate::control::stored_value::StoredValue;
use crate::control::wording::rejected;
use crate::model::CommandStatus;

/// How long a device may be left half written, however late the command's deadline is.
const MAX_WRITING_TIME: Duration = Duration::from_mins(1);

impl Control {
    /// Returns the transaction's outcome, or `None` while it waits.
    pub(super) fn advance(
        &mut self,
        transaction: &mut Transaction,
        is_blocked: bool,
    ) -> Option<Result<Ending, Ending>> {
        let outcome = self.run_stages(transaction, is_blocked);
        outcome.map(|is_done| is_done.then(|| self.success(transaction))).transpose()
    }

    /// Returns whether the transaction is done.
    fn run_stages(&mut self, it: &mut Transaction, is_blocked: bool) -> Result<bool, Ending> {
        if it.stage == Stage::Queued {
            if it.deadline <= self.cx.now {
                return Err(Ending::new(CommandStatus::Expired, "its turn did not come in time"));
            } else if is_blocked || it.is_release() && !self.release(it) {
                return Ok(false);
            }
            // A single write is its own check.
            if it.writes.len() == 1 {
                it.next = 1;
            }
            it.stage = Stage::Checking;
        }
        if it.stage == Stage::Checking && self.run_steps(it)? {
            it.stage = Stage::Writing;
            it.next = 0;
            it.deadline = it.deadline.min(self.cx.now + MAX_WRITING_TIME);
        }
        if it.stage == Stage::Writing && self.run_steps(it)? {
            self.commit(it)?;
            it.stage = Stage::Draining;
        }
        if it.stage == Stage::Draining { self.has_drained(it) } else { Ok(false) }
    }

    /// Checks or makes the writes, one at a time. Returns whether all are done.
    fn run_steps(&mut self, it: &mut Transaction) -> Result<bool, Ending> {
        while let Some(write) = it.writes.get(it.next) {
            let at = self.position(&it.entry.device, &write.point);
            let at = at.ok_or_else(|| rejected(Closed::NotWritable.reason()))?;
            if !it.is_step_out {
                self.push_step(it, at)?;
            }
            let set_point = &mut self.set_points[at];
            if it.is_cancelled {
                set_point.withdraw_step(&mut self.cx);
            }
            let Some(StepResult { ending, has_written }) = set_point.step_result.take() else {
                // A reload that replaces the set-point takes the step with it.
                let is_queued = set_point.commands().iter().any(|command| command.step.is_some());
                return if is_queued {
                    Ok(false)
                } else {
                    Err(rejected(Closed::NotWritable.reason()))
                };
            };
            it.is_step_out = false;
            it.has_written |= has_written;
            match ending.status {
                _ if it.is_cancelled => return Err(rejected(SUPERSEDED)),
                CommandStatus::Applied => it.next += 1,
                CommandStatus::Rejected | CommandStatus::Failed if set_point.is_optional() => {
                    it.writes.remove(it.next);
                    it.earlier.truncate(it.next);
                }
                _ if it.writes.len() == 1 => return Err(ending),
                status => {
                    let point = set_point.record.point.trim_start_matches('_');
                    return Err(Ending::new(status, format!("{point}: {}", ending.reason)));
                }
            }
        }
        Ok(true)
    }

    /// Queues the next step at the set-point of this index.
    fn push_step(&mut self, it: &mut Transaction, at: usize) -> Result<(), Ending> {
        let (Wanted { value, hold, .. }, set_point) =
            (&it.writes[it.next], &mut self.set_points[at]);
        if it.is_cancelled {
            return Err(rejected(SUPERSEDED));
        } else if let Some(why) = set_point.target.setting.objection(*value) {
            return Err(rejected(why));
        }
        // The value is held until all are written. Its own hold counts from then.
        let hold = hold.unwrap_or_default().saturating_add(2 * MAX_WRITING_TIME);
        let mut command = PendingCommand::new(it.entry.clone(), *value, it.deadline, Some(hold));
        command.step = Some(Step::Check);
        if it.stage == Stage::Writing {
            command.step = Some(Step::Write { rank: it.next as u32 + 1 });
            it.earlier.push(set_point.earlier_hold());
        }
        set_point.step_result = None;
        set_point.push(command, &mut self.cx);
        it.is_step_out = true;
        Ok(())
    }

    /// Ends the holds of a release's points. Returns false while a write to one is on its way.
    fn release(&mut self, it: &mut Transaction) -> bool {
        let device = &it.entry.device;
        let indexes: Vec<usize> =
            it.points.iter().filter_map(|point| self.position(device, point)).collect();
        if !indexes.iter().all(|&at| self.set_points[at].clear_queue(&mut self.cx)) {
            return false;
        }
        for at in indexes {
            let set_point = &self.set_points[at];
            let point = set_point.record.point.clone();
            if !set_point.is_commanded(&self.cx) {
                self.schedules.give_up(device, &point, &mut self.cx);
            }
            // Another gateway's hold is taken over with the safe value, and then ends at once.
            if set_point.is_held_elsewhere(&self.cx)
                && let Some(value) = set_point.safe_value(&self.cx)
            {
                let wanted = Wanted { point, value, hold: Some(Duration::ZERO) };
                it.writes.extend(self.writes_for(device, &wanted));
            }
            self.set_points[at].cut_short("it was released", self.cx.now);
        }
        true
    }

    /// Starts the holds, now that all values are written.
    fn commit(&mut self, it: &mut Transaction) -> Result<(), Ending> {
        let device = &it.entry.device;
        let mut indexes = Vec::new();
        for Wanted { point, .. } in &it.writes {
            let at = self.position(device, point);
            let held = at.filter(|&at| self.set_points[at].is_held_by(&it.entry.id));
            indexes.push(held.ok_or_else(|| rejected(format!("the hold of {point} was ended")))?);
        }
        for (&at, write) in indexes.iter().zip(&it.writes) {
            let set_point = &mut self.set_points[at];
            if let (Some(hold), Some(length)) = (&mut set_point.hold, write.hold) {
                hold.until = self.cx.now + length.min(set_point.target.max_hold);
                hold.is_slot = it.is_slot() && set_point.target.part_of.is_none();
            } else {
                set_point.make_permanent(&mut self.cx);
            }
        }
        for at in indexes {
            it.let_go.extend(self.follow(at));
        }
        Ok(())
    }

    /// Whether all that the transaction has let go of is back at its safe value, or held anew.
    fn has_drained(&self, it: &Transaction) -> Result<bool, Ending> {
        let named = it.points.iter().filter_map(|point| self.set_point(&it.entry.device, point));
        let mut ending: Vec<&SetPoint> = Vec::new();
        for set_point in named {
            let is_normal =
                |hold: &Hold| set_point.target.setting.parts_for(hold.value).count() == 0;
            let ends_all = it.is_release() || set_point.hold.as_ref().is_some_and(is_normal);
            let is_awaited = |part: &&SetPoint| {
                !part.is_optional() && (ends_all || it.let_go.contains(&part.record.point))
            };
            ending.extend(self.leased_parts(set_point).filter(is_awaited));
            ending.extend(it.is_release().then_some(set_point));
        }
        ending.retain(|set_point| set_point.is_ending(self.cx.now));
        // A slot that takes a released point over has its hold before it has written all parts.
        let is_taken_over =
            self.transactions.iter().any(|other| other.is_slot() && other.blocks(it));
        let is_drained = ending.is_empty() && !(it.is_release() && is_taken_over);
        if is_drained || it.deadline > self.cx.now {
            return Ok(is_drained);
        }
        let mut obstacles = ending.iter().filter_map(|set_point| set_point.revert_obstacle());
        let why =
            obstacles.find(|why| !why.is_empty()).unwrap_or("the device has not answered yet");
        Err(Ending::new(CommandStatus::Expired, format!("{why}; the safe value is still tried")))
    }

    fn success(&self, it: &Transaction) -> Ending {
        let applied = Ending::new(CommandStatus::Applied, "");
        let find = |point: &str| self.set_point(&it.entry.device, point);
        if let [point] = &it.points[..]
            && let Some(set_point) = find(point)
        {
            return match it.values.first() {
                Some(wanted) => applied.holding(Some(wanted.value), &set_point.target.setting),
                None => set_point.with_known_value(applied),
            };
        }
        let stored =
            |it: &Wanted| Some(StoredValue::new(&find(&it.point)?.target.setting, it.value));
        Ending { values: it.values.iter().filter_map(stored).collect(), ..applied }
    }

    /// Undoes the writes of a transaction that has failed, and returns its result.
    pub(super) fn go_back(&mut self, it: &mut Transaction, mut failure: Ending) -> Ending {
        for (write, earlier) in it.writes.iter().zip(it.earlier.drain(..)) {
            let Some(at) = self.position(&it.entry.device, &write.point) else { continue };
            let set_point = &mut self.set_points[at];
            if set_point.is_held_by(&it.entry.id) {
                // The parts that an earlier mode needed may have been let go by now.
                set_point.go_back(earlier.filter(|_| it.stage != Stage::Draining), &mut self.cx);
            }
        }
        if it.has_written && failure.status == CommandStatus::Rejected {
            failure.status = CommandStatus::Failed;
        }
        failure
    }
}
