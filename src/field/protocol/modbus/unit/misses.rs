//! What a unit makes of a read that gets no usable reply.
//!
//! Either the device is gone, or it does not have one of the registers. A control read tells which:
//! a request that the device is known to answer, or else one for a single value.

use std::collections::BTreeSet;
use std::time::Duration;

use super::failing::Stage;
use super::{Purpose, RETRY_UNDEFINED, Unit, specs};
use crate::field::protocol::modbus::late_replies::shape;
use crate::field::protocol::modbus::layout::Presence;
use crate::field::protocol::modbus::sunspec::Discovery;
use crate::field::schedule::{FIRST_RETRY, LONGEST_RETRY, MISSES_UNTIL_SILENT};
use crate::field::{Fault, Sink};
use crate::model::{Uptime, doubled};
use crate::profile::{Read, Table};

/// The first one may itself ask for a register that the device lacks.
const CONTROLS: usize = 2;
/// After a probe has failed, the rounds have the line for this many times as long as it took.
const PAUSE_FACTOR: u32 = 2;
/// A probe may take this many times as long as the device's slowest reply, or else
/// [`LEAST_PROBE_TIMEOUT`].
const PROBE_TIMEOUT_FACTOR: u32 = 4;
const LEAST_PROBE_TIMEOUT: Duration = Duration::from_millis(250);

impl Unit {
    /// How long the reply to `read` is waited for. Where a late reply does no harm, a probe gets
    /// less than the whole timeout.
    pub fn timeout_of(&self, read: Read) -> Duration {
        let is_quick = self.purpose == Purpose::Probe
            && self.pairs_by_id
            && self.failing.stage(read) != Some(Stage::Confirming);
        let quick = (PROBE_TIMEOUT_FACTOR * self.slowest_reply).max(LEAST_PROBE_TIMEOUT);
        if is_quick { quick.min(self.timeout) } else { self.timeout }
    }

    /// A reply has come too late, so its read was only slow. Says whether it had the whole timeout.
    pub fn handle_late_reply(&mut self) -> bool {
        (self.failed, self.slowest_reply) = (None, self.timeout);
        self.last_timeout.is_none_or(|waited| waited == self.timeout)
    }

    pub fn has_timed_out(&self) -> bool {
        self.last_timeout.is_some()
    }

    pub(super) fn missed(&mut self, read: Read, fault: Fault, now: Uptime, sink: &mut dyn Sink) {
        if self.purpose != Purpose::Probe {
            sink.fault(fault, now);
        }
        self.misses = self.misses.saturating_add(1);
        self.last_timeout = Some(self.timeout_of(read));
        self.start_control(read, now);
        // A late reply gets as long again to pass, while the line serves the other units. A
        // converter could pass it on under the next request's id, but not at another length.
        let is_distinct = self.controls.last().is_some_and(|&next| shape(next) != shape(read));
        let is_harmless = self.pairs_by_id && is_distinct;
        let is_over = matches!(fault, Fault::Garbled { .. });
        let mut pause = if is_harmless || is_over { Duration::ZERO } else { self.timeout };
        // Silence at one SunSpec base says nothing about the others.
        let search = self.discovery.as_ref().filter(|it| !it.has_marker());
        let allowed = MISSES_UNTIL_SILENT.max(search.map_or(0, Discovery::base_count));
        if let Some(excess) = self.misses.checked_sub(allowed) {
            pause = pause.max(doubled(FIRST_RETRY, excess, LONGEST_RETRY));
            self.round.iter_mut().for_each(|round| round.left.clear());
        }
        self.not_before = now + pause;
        self.try_next_base();
        // Once more, after the others.
        if matches!(self.purpose, Purpose::Planned | Purpose::Marker)
            && let Some(round) = &mut self.round
            && let Some((read, false)) = round.left.pop_front()
        {
            round.left.push_back((read, true));
        }
    }

    /// Moves the search for a SunSpec map on, if there is one.
    pub(super) fn try_next_base(&mut self) {
        if let Some(discovery) = self.discovery.as_mut().filter(|it| !it.has_marker()) {
            discovery.miss_base();
        }
    }

    /// Plans the control reads that follow a failure of `read`.
    pub(super) fn start_control(&mut self, read: Read, now: Uptime) {
        match self.purpose {
            Purpose::Marker | Purpose::Control => return,
            Purpose::Probe => self.failing.not_before = now + PAUSE_FACTOR * (now - self.asked_at),
            Purpose::Planned => {}
        }
        let mut candidates: Vec<Read> = match &self.discovery {
            // The marker and the first model's header.
            Some(discovery) => {
                Vec::from_iter(discovery.base.map(|base| Read::new(Table::Holding, base, 4)))
            }
            None => self.failing.sound().filter(|&it| it != read).collect(),
        };
        if candidates.is_empty() {
            candidates.extend(self.single_values().into_iter().filter(|&it| it != read));
        }
        if !candidates.is_empty() {
            let first = self.controls_made % candidates.len();
            candidates.rotate_left(first);
        }
        // A reply of another shape also shows that the late one will not come.
        candidates.sort_by_key(|&it| shape(it) == shape(read));
        self.controls = candidates.into_iter().take(CONTROLS).rev().collect();
        self.failed = Some(read);
    }

    /// The reads for each value alone.
    fn single_values(&self) -> BTreeSet<Read> {
        let present = self.layouts.iter().filter(|layout| layout.presence == Presence::Present);
        let specs = present.map(|layout| layout.spec(&self.device.profile));
        let fields = specs.flat_map(|spec| &spec.points).flat_map(|point| &point.fields);
        let alone = fields.filter_map(|field| {
            let first = *field.registers.iter().min()?;
            let is_own = |register: &_| field.registers.contains(register);
            let count = Read { first, count: 4 }.registers().take_while(is_own).count();
            Some(Read { first, count: count as u16 })
        });
        alone.filter(|&read| self.failing.is_in_rounds(read)).collect()
    }

    /// A control read was answered, so it is `read` itself that the device fails.
    pub(super) fn blame(&mut self, read: Read, now: Uptime, sink: &mut dyn Sink) {
        let before = self.failing.stage(read);
        if self.discovery.is_some() {
            self.failing.failed(read, RETRY_UNDEFINED, now);
            if before.is_some() {
                self.end_map_at(read, now, sink);
            }
            return;
        }
        let is_expected = self.map_end == Some(read) || self.is_expected_to_fail(read);
        if before.is_some_and(|stage| stage != Stage::InRounds) && !is_expected {
            sink.fault(Fault::Unanswered { unit: self.device.address(), read }, now);
        }
        if before == Some(Stage::Splitting) && self.split(read) {
            return;
        }
        let has_rounds = self.polls.iter().any(|poll| self.has_reads(poll));
        self.failing.failed(read, if has_rounds { RETRY_UNDEFINED } else { LONGEST_RETRY }, now);
        if before == Some(Stage::Confirming) {
            self.check_refused(read, now, sink);
        }
        if before == Some(Stage::Confirming) && !is_expected {
            self.missing.insert(read);
            log::warn!(
                "{}: gives no usable reply for {read}, so these points are missing: {}",
                self.device.name,
                self.points_in(read).join(", ")
            );
        }
        if let Some(round) = &mut self.round {
            round.left.retain(|&(read, _)| self.failing.is_in_rounds(read));
        }
    }

    /// False if `read` is a single value.
    fn split(&mut self, read: Read) -> bool {
        let Some(poll) = self.polls.iter().find(|poll| poll.reads.contains(&read)) else {
            return false;
        };
        let is_split = self.refusals.learn(read, specs(&self.layouts, &self.device, poll.period));
        if is_split {
            self.replan();
        } else {
            // It stays in the plan, to be probed.
            self.refusals.undefined.retain(|&register| read.index_of(register).is_none());
        }
        is_split
    }

    fn points_in(&self, read: Read) -> Vec<&str> {
        let specs = self.layouts.iter().map(|layout| layout.spec(&self.device.profile));
        let is_in = |register| read.index_of(register).is_some();
        let points = specs.flat_map(|spec| &spec.points);
        let hit =
            points.filter(|it| it.fields.iter().any(|field| field.all_registers().any(is_in)));
        hit.map(|spec| spec.point.name.as_str()).collect()
    }
}
