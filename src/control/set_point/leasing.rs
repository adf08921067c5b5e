//! Opens a set-point's lease, with the value that it is to return to.

use super::SetPoint;
use crate::control::context::Context;
use crate::control::lease::{Lease, Place};
use crate::control::write_sequence::{WriteError, WriteSequence};

const NO_SAFE_VALUE: &str = "the point has no safe value that the device can hold";
const MAY_BE_STUCK: &str = "the device may still hold the value of an earlier lease that cannot go \
                            back, so its value before is not known; see safe_value_due in `ampgate status`";

impl SetPoint {
    /// Gives the point a lease if the first command needs one. Returns whether it is new.
    pub(super) fn open_lease(&mut self, cx: &Context) -> Result<bool, WriteError> {
        let Some(lease) = self.new_lease(cx)? else { return Ok(false) };
        self.record.lease = Some(lease);
        if !self.record.is_settling(cx.clock) {
            self.record.forget_undone();
        }
        Ok(true)
    }

    /// The lease that the first command would open, if it needs one.
    pub(super) fn new_lease(&self, cx: &Context) -> Result<Option<Lease>, WriteError> {
        let (Some(running), Some(command)) = (&self.running, self.queue.front()) else {
            return Ok(None);
        };
        if command.hold.is_none() || self.record.lease.is_some() {
            return Ok(None);
        }
        let (sequence, setting) = (&running.sequence, &self.target.setting);
        let shown = sequence.bits_before.and_then(|bits| {
            self.record.still_shown(bits, &Place::of(&self.target), cx.clock).cloned()
        });
        let mut lease = match (setting.limits.safe, shown) {
            (Some(safe), _) if setting.to_bits(safe, sequence.exponent).is_none() => {
                return Err(WriteError::Refused(NO_SAFE_VALUE.into()));
            }
            (Some(safe), _) => Lease {
                safe: safe.to_string(),
                bits_before: sequence.bits_before.unwrap_or(0),
                ..Lease::default()
            },
            (None, Some(last)) => last,
            (None, None) => self.lease_as_before(sequence)?,
        };
        command.sign(&mut lease, &self.target);
        lease.is_unwritten = setting.limits.daily_writes.is_some() && !self.was_written;
        Ok(Some(lease.taken_at(&self.target, &cx.gateway)))
    }

    /// A lease that returns to what `sequence` has read, if that can be the device's own value.
    fn lease_as_before(&self, sequence: &WriteSequence) -> Result<Lease, WriteError> {
        let setting = &self.target.setting;
        let bits = sequence.bits_before.ok_or_else(|| WriteError::Refused(NO_SAFE_VALUE.into()))?;
        // An inverter that wakes has no values yet, so the command waits.
        let Some(value) = setting.to_value(bits, sequence.exponent) else {
            return Err(WriteError::Unavailable("the device shows no value to return to".into()));
        };
        if !setting.full_range.contains(&value) {
            // A site cannot give a part a safe value.
            let advice = if self.target.part_of.is_some() { "" } else { "; set safe" };
            return Err(WriteError::Unavailable(format!(
                "the device shows {}, which is outside the profile's range and no value to return to{advice}",
                setting.show(value)
            )));
        }
        if self.orphaned.iter().any(|orphan| orphan.may_have_left(bits)) {
            return Err(WriteError::Refused(MAY_BE_STUCK.into()));
        }
        // A value keeps its meaning if the scale changes meanwhile, and bits do not.
        let safe = sequence.value_before(setting).map(|it| it.to_string()).unwrap_or_default();
        Ok(Lease { safe, bits_before: bits, is_as_before: true, ..Lease::default() })
    }
}
