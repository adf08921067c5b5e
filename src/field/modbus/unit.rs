//! One Modbus device: what to ask it next, and what to make of its answers.
//!
//! The messages that share a period are read together, in a round of merged requests, and reported
//! when the round ends. A round that is cut short reports the points that it has.

use std::collections::VecDeque;
use std::time::Duration;

use super::codec::{ILLEGAL_ADDRESS, ILLEGAL_VALUE};
use super::layout::Layout;
use super::line::Outcome;
use super::owed::Owed;
use super::sunspec::Discovery;
use crate::config::profile::{MessageSpec, Protocol, Read, Refusals, plan};
use crate::config::{Bus, Device};
use crate::field::payload::Reader;
use crate::field::{Fault, Sink, Traffic};
use crate::model::Uptime;

const MISSES_UNTIL_DEAD: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// A device that was switched off should be noticed soon when it returns.
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// An inverter may lack registers only while it sleeps or starts.
const RETRY_UNDEFINED: Duration = Duration::from_mins(10);
/// A TCP gateway's word for a unit behind it that does not answer.
const UNREACHABLE: [u8; 2] = [10, 11];

struct Poll {
    period: Duration,
    due: Uptime,
    reads: Vec<Read>,
}

struct Round {
    poll: usize,
    /// Each with whether it has timed out before.
    left: VecDeque<(Read, bool)>,
    replies: Vec<(Read, Vec<u16>)>,
}

pub struct Unit {
    pub index: usize,
    pub device: Device,
    pub timeout: Duration,
    pub gap: Duration,
    /// Only RTU can mistake one reply for another.
    pub owed: Option<Owed>,
    discovery: Option<Discovery>,
    layouts: Vec<Layout>,
    polls: Vec<Poll>,
    round: Option<Round>,
    refusals: Refusals,
    retry_undefined_at: Option<Uptime>,
    /// The read that is out only marks the end of late replies.
    is_marking: bool,
    misses: u32,
    not_before: Uptime,
}

impl Unit {
    pub fn new(index: usize, device: &Device, bus: &Bus, is_tcp: bool) -> Self {
        let is_sunspec = matches!(device.profile.protocol, Protocol::SunSpec(_));
        let mut unit = Self {
            index,
            device: device.clone(),
            timeout: device.timeout(bus),
            gap: device.gap.max(bus.frame_silence()),
            owed: (!is_tcp).then(Owed::default),
            discovery: is_sunspec.then(Discovery::default),
            layouts: Vec::new(),
            polls: Vec::new(),
            round: None,
            refusals: Refusals::default(),
            retry_undefined_at: None,
            is_marking: false,
            misses: 0,
            not_before: Uptime::ZERO,
        };
        if !is_sunspec {
            unit.lay_out(Layout::fixed(index, &device.profile));
        }
        unit
    }

    fn lay_out(&mut self, layouts: Vec<Layout>) {
        let period = |layout: &Layout| self.device.period(layout.spec(&self.device.profile));
        let periods: std::collections::BTreeSet<Duration> = layouts.iter().map(period).collect();
        self.polls = periods
            .into_iter()
            .map(|period| Poll { period, due: Uptime::ZERO, reads: Vec::new() })
            .collect();
        (self.layouts, self.round, self.refusals) = (layouts, None, Refusals::default());
        self.replan();
    }

    fn replan(&mut self) {
        let Some(limits) = self.device.profile.protocol.modbus() else { return };
        for poll in &mut self.polls {
            poll.reads =
                plan(specs(&self.layouts, &self.device, poll.period), limits, &self.refusals);
        }
    }

    /// When it next has a request. Its age decides between units, so none can starve another.
    pub fn due(&self) -> Option<Uptime> {
        if self.round.is_some() || self.discovery.is_some() {
            return Some(self.not_before);
        }
        let polls = self.polls.iter().filter(|poll| !poll.reads.is_empty());
        Some(polls.map(|poll| poll.due).min()?.max(self.not_before))
    }

    /// A read that it should answer, for learning about the line.
    pub fn any_read(&self) -> Option<Read> {
        let planned = self.polls.iter().flat_map(|poll| &poll.reads).next().copied();
        planned.or(self.discovery.as_ref().map(Discovery::wanted))
    }

    /// Report how it went with [`Self::handle_outcome`].
    pub fn next_read(&mut self, now: Uptime) -> Option<Read> {
        let next = match (&self.discovery, &self.round) {
            (Some(discovery), _) => discovery.wanted(),
            (None, Some(round)) => round.left.front()?.0,
            (None, None) => self.start_round(now)?,
        };
        let planned = self.polls.iter().flat_map(|poll| &poll.reads).copied();
        let marker = self.owed.as_mut().and_then(|owed| owed.marker(next, planned, now));
        self.is_marking = marker.is_some();
        marker.or(Some(next))
    }

    fn start_round(&mut self, now: Uptime) -> Option<Read> {
        if self.retry_undefined_at.take_if(|at| *at <= now).is_some() {
            self.refusals.undefined.clear();
            self.replan();
        }
        let polls = self.polls.iter_mut().enumerate().filter(|(_, poll)| !poll.reads.is_empty());
        let (index, poll) = polls.min_by_key(|(_, poll)| poll.due)?;
        // Keep the rhythm, but do not catch up in a burst.
        let next = poll.due + poll.period;
        poll.due = if next > now && poll.due != Uptime::ZERO { next } else { now + poll.period };
        let mut left: VecDeque<_> = poll.reads.iter().map(|&read| (read, false)).collect();
        // It may be alive, and silent only about the first registers.
        left.rotate_left(self.misses as usize % left.len());
        self.round
            .insert(Round { poll: index, left, replies: Vec::new() })
            .left
            .front()
            .map(|it| it.0)
    }

    /// Notes a request whose reply is of no use but may still come.
    pub fn abandon(&mut self, read: Read, now: Uptime) {
        self.owed.iter_mut().for_each(|owed| owed.insert(read, self.timeout, now));
    }

    pub fn handle_outcome(
        &mut self,
        read: Read,
        outcome: Outcome,
        reader: &mut Reader,
        now: Uptime,
        sink: &mut dyn Sink,
    ) {
        self.not_before = now;
        match outcome {
            Outcome::NoAnswer => self.missed(read, now, sink),
            Outcome::Exception(code) if UNREACHABLE.contains(&code) => self.missed(read, now, sink),
            _ if self.is_marking => self.answered(),
            Outcome::Exception(code) => {
                self.answered();
                self.refused(read, code, now, sink);
            }
            Outcome::Done(words) => {
                self.answered();
                sink.traffic(Traffic::Registers(read, &words));
                self.discover(read, Some(&words), now, sink);
                if let Some(round) = self
                    .round
                    .as_mut()
                    .filter(|round| round.left.front().is_some_and(|it| it.0 == read))
                {
                    round.left.pop_front();
                    round.replies.push((read, words));
                }
            }
        }
        if let Some(round) = self.round.take_if(|round| round.left.is_empty()) {
            self.report(Some(self.polls[round.poll].period), &round.replies, reader, now, sink);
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
        // What it has read so far would be old by the time that it could go on.
        self.round = None;
        match outcome {
            Outcome::Done(words) => {
                sink.traffic(Traffic::Registers(read, &words));
                self.discover(read, Some(&words), now, sink);
                self.report(None, &[(read, words)], reader, now, sink);
            }
            Outcome::Exception(_) => self.discover(read, None, now, sink),
            Outcome::NoAnswer => {}
        }
    }

    /// The port was lost, and with it the round.
    pub fn handle_open(&mut self) {
        self.round = None;
        self.polls.iter_mut().for_each(|poll| poll.due = Uptime::ZERO);
    }

    fn answered(&mut self) {
        self.owed.iter_mut().for_each(Owed::clear);
        if std::mem::take(&mut self.misses) >= MISSES_UNTIL_DEAD {
            let current = self.round.as_ref().map(|round| round.poll);
            let others =
                self.polls.iter_mut().enumerate().filter(|(index, _)| Some(*index) != current);
            others.for_each(|(_, poll)| poll.due = Uptime::ZERO);
        }
    }

    fn missed(&mut self, read: Read, now: Uptime, sink: &mut dyn Sink) {
        sink.fault(Fault::Silent { unit: self.device.address() }, now);
        self.abandon(read, now);
        self.misses = self.misses.saturating_add(1);
        // A late reply gets as long again to pass, while the line serves the other units.
        let mut pause = self.timeout;
        if let Some(excess) = self.misses.checked_sub(MISSES_UNTIL_DEAD) {
            pause = pause.max(LONGEST_RETRY.min(FIRST_RETRY * (1 << excess.min(16))));
            self.round.iter_mut().for_each(|round| round.left.clear());
        }
        self.not_before = now + pause;
        if let Some(discovery) =
            self.discovery.as_mut().filter(|it| !it.has_marker() && !self.is_marking)
        {
            discovery.miss_base();
        }
        // Once more, after the others.
        if let Some(round) = &mut self.round
            && let Some((read, false)) = round.left.pop_front()
        {
            round.left.push_back((read, true));
        }
    }

    fn refused(&mut self, read: Read, code: u8, now: Uptime, sink: &mut dyn Sink) {
        let fault = Fault::Exception { unit: self.device.address(), read, code };
        let is_lasting = matches!(code, ILLEGAL_ADDRESS | ILLEGAL_VALUE);
        let Some(mut round) = self.round.take() else {
            if is_lasting {
                return self.discover(read, None, now, sink);
            }
            self.not_before = now + FIRST_RETRY;
            return sink.fault(fault, now);
        };
        round.left.pop_front();
        let period = self.polls[round.poll].period;
        if !is_lasting || !self.refusals.learn(read, specs(&self.layouts, &self.device, period)) {
            sink.fault(fault, now);
        }
        if is_lasting {
            self.replan();
            self.retry_undefined_at.get_or_insert(now + RETRY_UNDEFINED);
            let is_new = |read: &&Read| round.replies.iter().all(|(done, _)| done != *read);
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

    fn start_afresh(&mut self) {
        if let Protocol::SunSpec(_) = self.device.profile.protocol {
            self.discovery = Some(Discovery::default());
            self.layouts.clear();
        }
        let layouts = std::mem::take(&mut self.layouts);
        self.lay_out(layouts);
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
            sink.fault(Fault::NotSunSpec { unit: self.device.address() }, now);
            self.not_before = now + LONGEST_RETRY;
        }
        if let Some(discovery) = self.discovery.take_if(|discovery| discovery.is_done) {
            let ids: Vec<u16> = discovery.models.iter().map(|model| model.id).collect();
            log::info!("{}: has the SunSpec models {ids:?}", self.device.name);
            self.lay_out(Layout::discovered(self.index, &self.device.profile, &discovery.models));
            self.layouts.iter().for_each(|layout| sink.expect(layout.origin, &layout.points));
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
        let (device, profile) = (&self.device, &self.device.profile);
        let is_due =
            |layout: &&Layout| period.is_none_or(|it| it == device.period(layout.spec(profile)));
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

fn specs<'a>(
    layouts: &'a [Layout],
    device: &'a Device,
    period: Duration,
) -> impl Iterator<Item = &'a MessageSpec> {
    layouts
        .iter()
        .map(|layout| layout.spec(&device.profile))
        .filter(move |spec| device.period(spec) == period)
}
