//! What a unit makes of an answer and of a refusal.

use std::time::Duration;

use super::{Purpose, RETRY_UNDEFINED, Unit, specs};
use crate::field::payload::Reader;
use crate::field::protocol::modbus::codec::{BUSY, ILLEGAL_ADDRESS, ILLEGAL_VALUE, UNREACHABLE};
use crate::field::protocol::modbus::layout::{Layout, Presence};
use crate::field::protocol::modbus::line::Outcome;
use crate::field::protocol::modbus::sunspec::Discovery;
use crate::field::schedule::{FIRST_RETRY, LONGEST_RETRY, MISSES_UNTIL_SILENT};
use crate::field::{Fault, Sink, Traffic};
use crate::model::Uptime;
use crate::profile::{Protocol, Read};

impl Unit {
    pub fn handle_outcome(
        &mut self,
        read: Read,
        outcome: Outcome,
        reader: &mut Reader,
        now: Uptime,
        sink: &mut dyn Sink,
    ) {
        self.not_before = now;
        self.account(read, &outcome, now);
        let unit = self.device.address();
        match outcome {
            Outcome::NoAnswer => self.missed(read, Fault::Silent { unit }, now, sink),
            Outcome::Garbled => self.missed(read, Fault::Garbled { unit, read }, now, sink),
            Outcome::Exception(code) if UNREACHABLE.contains(&code) => {
                self.missed(read, Fault::Unreachable { unit }, now, sink);
            }
            Outcome::Exception(code) => {
                let was_silent = self.answered(now);
                self.handle_exception(read, code, now, sink);
                if was_silent && let Some(discovery) = &mut self.discovery {
                    discovery.restart_search();
                }
            }
            Outcome::Done(words) => {
                self.answered(now);
                self.handle_words(read, words, now, sink);
            }
        }
        if let Some(round) = self.round.take_if(|round| round.left.is_empty()) {
            self.report(Some(self.polls[round.poll].period), &round.replies, reader, now, sink);
        }
        if self.round.is_none() {
            self.report_missing(now, sink);
        }
    }

    fn handle_words(&mut self, read: Read, words: Vec<u16>, now: Uptime, sink: &mut dyn Sink) {
        match self.purpose {
            Purpose::Marker => {}
            Purpose::Control => {
                self.controls.clear();
                self.failing.answered(read);
                if let Some(failed) = self.failed.take() {
                    self.blame(failed, now, sink);
                }
            }
            Purpose::Probe if self.map_end == Some(read) => self.start_afresh(),
            Purpose::Probe => {
                self.failing.answered(read);
                self.poll_now(read);
            }
            Purpose::Planned => {
                self.failing.answered(read);
                self.missing.answered(read);
                sink.traffic(Traffic::Registers(read, &words));
                self.discover(read, Some(&words), now, sink);
                if let Some(round) = &mut self.round
                    && round.left.pop_front_if(|it| it.0 == read).is_some()
                {
                    round.replies.push((read, words));
                }
            }
        }
    }

    fn handle_exception(&mut self, read: Read, code: u8, now: Uptime, sink: &mut dyn Sink) {
        let is_lasting = matches!(code, ILLEGAL_ADDRESS | ILLEGAL_VALUE);
        match self.purpose {
            Purpose::Marker | Purpose::Control => {}
            Purpose::Probe if is_lasting => {
                // The next round takes it from here.
                self.failing.forget(read);
                self.poll_now(read);
            }
            Purpose::Probe => {
                self.start_control(read, now);
                self.failing.not_before = self.failing.not_before.max(now + FIRST_RETRY / 4);
            }
            Purpose::Planned => {
                // Some devices say "device failure" or "illegal function" for a register that they lack.
                if !is_lasting && (!BUSY.contains(&code) || self.discovery.is_some()) {
                    self.start_control(read, now);
                }
                self.refused(read, code, now, sink);
            }
        }
    }

    fn poll_now(&mut self, read: Read) {
        for poll in self.polls.iter_mut().filter(|poll| poll.reads.contains(&read)) {
            poll.due = Uptime::ZERO;
        }
    }

    /// Takes what another master read.
    pub fn overhear(
        &mut self,
        read: Read,
        outcome: Outcome,
        reader: &mut Reader,
        now: Uptime,
        sink: &mut dyn Sink,
    ) {
        match outcome {
            Outcome::Done(words) => {
                sink.traffic(Traffic::Registers(read, &words));
                self.discover(read, Some(&words), now, sink);
                self.report(None, &[(read, words)], reader, now, sink);
                self.missing.answered(read);
                self.report_missing(now, sink);
            }
            Outcome::Exception(code) => {
                self.discover(read, None, now, sink);
                if matches!(code, ILLEGAL_ADDRESS | ILLEGAL_VALUE) {
                    self.check_refused(read, now, sink);
                }
            }
            Outcome::Garbled | Outcome::NoAnswer => {}
        }
    }

    /// Keeps track of the replies that may still come, after `read` has ended with `outcome`.
    pub fn account(&mut self, read: Read, outcome: &Outcome, now: Uptime) {
        let late_replies = &mut self.late_replies;
        match outcome {
            Outcome::Done(_) | Outcome::Garbled => {
                late_replies.settle(read, false, self.timeout, now)
            }
            Outcome::Exception(code) if !UNREACHABLE.contains(code) => {
                late_replies.settle(read, true, self.timeout, now);
            }
            _ => late_replies.insert(read, self.timeout, now),
        }
    }

    /// Says whether it had been taken for silent.
    fn answered(&mut self, now: Uptime) -> bool {
        self.slowest_reply = self.slowest_reply.max(now - self.asked_at);
        let was_silent = std::mem::take(&mut self.misses) >= MISSES_UNTIL_SILENT;
        if was_silent {
            if self.polls.iter().any(|poll| poll.goes_first) {
                // It may have been swapped or updated meanwhile.
                self.round = None;
            }
            let current = self.round.as_ref().map(|round| round.poll);
            let others =
                self.polls.iter_mut().enumerate().filter(|(index, _)| Some(*index) != current);
            others.for_each(|(_, poll)| poll.due = Uptime::ZERO);
            self.failing.retry_now();
        }
        was_silent
    }

    fn refused(&mut self, read: Read, code: u8, now: Uptime, sink: &mut dyn Sink) {
        let fault = Fault::Exception { unit: self.device.address(), read, code };
        let is_lasting = matches!(code, ILLEGAL_ADDRESS | ILLEGAL_VALUE);
        let Some(mut round) = self.round.take() else {
            let is_searching = self.discovery.as_ref().is_some_and(|it| !it.has_marker());
            if is_lasting || (is_searching && !BUSY.contains(&code)) {
                return self.discover(read, None, now, sink);
            }
            self.not_before = now + FIRST_RETRY;
            return sink.fault(fault, now);
        };
        round.left.pop_front();
        let period = self.polls[round.poll].period;
        if !is_lasting {
            sink.fault(fault, now);
        } else if !self.refusals.learn(read, specs(&self.layouts, &self.device, period)) {
            self.check_refused(read, now, sink);
            if !self.is_expected_to_fail(read) {
                sink.fault(fault, now);
                if self.missing.insert(read) && self.failing.was_answered(read) {
                    // The device had this register until now, so the refusal may be a passing one.
                    self.retry_undefined_at = Some(now + LONGEST_RETRY);
                }
            }
        }
        if is_lasting {
            self.replan();
            self.retry_undefined_at.get_or_insert(now + RETRY_UNDEFINED);
            let is_new = |read: &&Read| {
                self.failing.is_in_rounds(**read)
                    && round.replies.iter().all(|(done, _)| done != *read)
            };
            round.left =
                self.polls[round.poll].reads.iter().filter(is_new).map(|&it| (it, false)).collect();
        }
        self.round = Some(round);
        if self.polls.iter().all(|poll| poll.reads.is_empty()) {
            // It refuses everything: it is starting, or is not what the profile describes.
            self.start_afresh();
            self.not_before = now + LONGEST_RETRY;
        }
    }

    /// Forgets what it has learnt of the registers, and reads the device as at the start.
    pub fn start_afresh(&mut self) {
        if let Protocol::SunSpec(_) = self.device.profile.protocol {
            self.discovery = Some(Discovery::new(self.device.base));
            self.layouts.clear();
        }
        let layouts = std::mem::take(&mut self.layouts);
        self.lay_out(layouts);
    }

    /// Ends a SunSpec map at the `header` that the device keeps failing. In case that was the
    /// line's fault, it is asked for again now and then.
    pub(super) fn end_map_at(&mut self, header: Read, now: Uptime, sink: &mut dyn Sink) {
        self.discover(header, None, now, sink);
        if self.discovery.is_none() {
            self.map_end = Some(header);
            self.failing.insert_missing(header, now);
        }
    }

    /// `words` is `None` if the read was refused.
    fn discover(&mut self, read: Read, words: Option<&[u16]>, now: Uptime, sink: &mut dyn Sink) {
        let Some(discovery) = &mut self.discovery else { return };
        let was_wanted = read.first == discovery.wanted().first;
        match words {
            Some(words) => discovery.offer(read, words),
            // The device has no end mark.
            None => discovery.is_done = was_wanted && discovery.has_marker(),
        }
        if was_wanted && !discovery.has_marker() && discovery.miss_base() {
            sink.fault(
                Fault::NotSunSpec { unit: self.device.address(), base: self.device.base },
                now,
            );
            self.not_before = now + LONGEST_RETRY;
        }
        if let Some(discovery) = self.discovery.take_if(|discovery| discovery.is_done) {
            let ids: Vec<u16> = discovery.models.iter().map(|model| model.id).collect();
            log::info!("{}: has the SunSpec models {ids:?}", self.device.name);
            self.lay_out(Layout::discovered(self.index, &self.device.profile, &discovery.models));
            for layout in self.layouts.iter().filter(|it| it.presence == Presence::Present) {
                sink.expect(layout.origin, &layout.points);
            }
            if self.layouts.is_empty() {
                self.start_afresh();
                self.not_before = now + LONGEST_RETRY;
            }
        }
    }

    /// Reports the messages of one period, or of any.
    fn report(
        &mut self,
        period: Option<Duration>,
        replies: &[(Read, Vec<u16>)],
        reader: &mut Reader,
        now: Uptime,
        sink: &mut dyn Sink,
    ) {
        self.check_parts(replies, reader, now, sink);
        let (device, profile) = (&self.device, &self.device.profile);
        let is_due = |layout: &&Layout| {
            layout.presence == Presence::Present
                && period.is_none_or(|it| it == layout.polled(device).1)
        };
        if !self
            .layouts
            .iter()
            .filter(is_due)
            .all(|it| it.report(profile, replies, reader, now, sink))
        {
            self.start_afresh();
            self.not_before = now + FIRST_RETRY;
        }
    }
}
