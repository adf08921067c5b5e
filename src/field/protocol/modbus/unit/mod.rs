//! One Modbus device: what to ask it next.
//!
//! The messages that share a period are read together, in a round of merged requests, and reported
//! when the round ends. A round that is cut short reports the points that it has.

mod answers;
mod failing;
mod misses;
mod missing;
mod parts;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use failing::FailingReads;
use missing::MissingReads;
use smallvec::SmallVec;

use super::late_replies::LateReplies;
use super::layout::{Layout, Presence};
use super::sunspec::Discovery;
use crate::config::{Bus, Device};
use crate::field::requests::BusResponse;
use crate::model::{Uptime, earliest};
use crate::profile::{Field, MessageSpec, Protocol, Read, Refusals, plan};

/// A round that another master held up for this long would report old values as new.
const STALE_ROUND: Duration = Duration::from_mins(1);
/// An inverter may lack registers only while it sleeps or starts.
const RETRY_UNDEFINED: Duration = Duration::from_mins(10);

/// What the read that is out is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// It is part of a round, or of the search for SunSpec models.
    Planned,
    /// It marks the end of late replies.
    Marker,
    /// It shows whether the device is still there after a failure.
    Control,
    /// It tries a failing read again, outside the rounds.
    Probe,
}

struct Poll {
    period: Duration,
    due: Uptime,
    reads: Vec<Read>,
    /// It reads the model, the version or the parts, which say how to take the other values. So it
    /// goes first, at the start and after an outage.
    goes_first: bool,
}

struct Round {
    poll: usize,
    /// Each with whether it has timed out before.
    left: VecDeque<(Read, bool)>,
    replies: SmallVec<[(Read, Vec<u16>); 4]>,
}

/// Plans the reads of one Modbus device, and turns their outcomes into messages.
///
/// When it is `due`, send `next_read` and pass the result to `handle_outcome`. It learns which
/// registers the device lacks, and plans around them.
pub struct Unit {
    pub index: usize,
    pub device: Device,
    pub timeout: Duration,
    pub gap: Duration,
    pub late_replies: LateReplies,
    /// The line cannot mistake one reply for another.
    pub pairs_by_id: bool,
    discovery: Option<Discovery>,
    layouts: Vec<Layout>,
    polls: Vec<Poll>,
    round: Option<Round>,
    refusals: Refusals,
    retry_undefined_at: Option<Uptime>,
    retry_checks_at: Option<Uptime>,
    failing: FailingReads,
    missing: MissingReads,
    /// Where a SunSpec map ends without saying so.
    map_end: Option<Read>,
    /// The read that has just failed, and the control reads that are left, with the next one last.
    failed: Option<Read>,
    controls: Vec<Read>,
    controls_made: usize,
    purpose: Purpose,
    asked_at: Uptime,
    slowest_reply: Duration,
    /// How long the last read that timed out was waited for.
    last_timeout: Option<Duration>,
    misses: u32,
    not_before: Uptime,
}

impl Unit {
    pub fn new(index: usize, device: &Device, bus: &Bus) -> Self {
        let is_sunspec = matches!(device.profile.protocol, Protocol::SunSpec(_));
        let mut unit = Self {
            index,
            device: device.clone(),
            timeout: device.timeout(bus),
            gap: device.gap.max(bus.frame_silence()),
            late_replies: LateReplies::default(),
            pairs_by_id: false,
            discovery: is_sunspec.then(|| Discovery::new(device.base)),
            layouts: Vec::new(),
            polls: Vec::new(),
            round: None,
            refusals: Refusals::default(),
            retry_undefined_at: None,
            retry_checks_at: None,
            failing: FailingReads::default(),
            missing: MissingReads::default(),
            map_end: None,
            failed: None,
            controls: Vec::new(),
            controls_made: 0,
            purpose: Purpose::Planned,
            asked_at: Uptime::ZERO,
            slowest_reply: Duration::ZERO,
            last_timeout: None,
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
        let unknown = layouts.iter().filter(|layout| layout.presence != Presence::Present);
        let checks: BTreeSet<Duration> = unknown.map(|it| it.polled(&self.device).1).collect();
        let periods: BTreeSet<Duration> =
            layouts.iter().map(period).chain(checks.clone()).collect();
        let poll = |period| Poll {
            period,
            due: Uptime::ZERO,
            reads: Vec::new(),
            goes_first: checks.contains(&period) || tells_variant(&self.device, period),
        };
        self.polls = periods.into_iter().map(poll).collect();
        self.polls.sort_by_key(|poll| !poll.goes_first);
        (self.layouts, self.round, self.refusals) = (layouts, None, Refusals::default());
        (self.failing, self.map_end, self.failed) = (FailingReads::default(), None, None);
        self.missing.clear();
        self.replan();
    }

    fn replan(&mut self) {
        let Some(limits) = self.device.profile.protocol.modbus() else { return };
        for poll in &mut self.polls {
            poll.reads =
                plan(specs(&self.layouts, &self.device, poll.period), limits, &self.refusals);
        }
        let planned = self.polls.iter().flat_map(|poll| &poll.reads).copied();
        self.failing.follow(&planned.chain(self.map_end).collect());
    }

    fn has_reads(&self, poll: &Poll) -> bool {
        poll.reads.iter().any(|&read| self.failing.is_in_rounds(read))
    }

    /// When the next round is due, and the index of its poll.
    fn next_round(&self) -> Option<(Uptime, usize)> {
        let polls = self.polls.iter().enumerate().filter(|(_, poll)| self.has_reads(poll));
        polls.map(|(index, poll)| (poll.due, index)).min()
    }

    /// When it next has a request. Its age decides between units, so none can starve another.
    pub fn due(&self) -> Option<Uptime> {
        if self.round.is_some() || self.discovery.is_some() || !self.controls.is_empty() {
            return Some(self.not_before);
        }
        let (round, probe) = (self.next_round(), self.failing.next_probe());
        Some(earliest([round.map(|it| it.0), probe.map(|it| it.0)])?.max(self.not_before))
    }

    /// A read that it should answer, for learning about the line.
    pub fn any_read(&self) -> Option<Read> {
        let mut planned = self.polls.iter().flat_map(|poll| &poll.reads).copied();
        planned
            .find(|&read| self.failing.is_in_rounds(read))
            .or(self.discovery.as_ref().map(Discovery::wanted))
    }

    /// Report how it went with [`Self::handle_outcome`].
    pub fn next_read(&mut self, now: Uptime) -> Option<Read> {
        if now - self.not_before > STALE_ROUND + self.gap {
            self.round = None;
        }
        self.asked_at = now;
        if let Some(control) = self.controls.pop() {
            (self.purpose, self.controls_made) =
                (Purpose::Control, self.controls_made.wrapping_add(1));
            return Some(control);
        }
        // A probe goes between two rounds, when it has waited longer than they.
        let is_first = |due| due <= now && self.next_round().is_none_or(|(round, _)| due < round);
        let probe = self.failing.next_probe().filter(|&(due, _)| is_first(due));
        let (next, purpose) = match (&self.discovery, &self.round, probe) {
            (Some(discovery), ..) => (discovery.wanted(), Purpose::Planned),
            (None, Some(round), _) => (round.left.front()?.0, Purpose::Planned),
            (None, None, Some((_, probe))) => (probe, Purpose::Probe),
            (None, None, None) => (self.start_round(now)?, Purpose::Planned),
        };
        let marker = self.marker(next, now);
        self.purpose = if marker.is_some() { Purpose::Marker } else { purpose };
        marker.or(Some(next))
    }

    /// The read to make first, if a late reply could pass for that of `next`.
    pub fn marker(&mut self, next: Read, now: Uptime) -> Option<Read> {
        if self.pairs_by_id {
            return None;
        }
        let planned = self.polls.iter().flat_map(|poll| &poll.reads).copied();
        self.late_replies.marker(next, &planned.chain([next]), now)
    }

    /// Where this device has a point of the message with the id `message`.
    pub fn field(&self, message: u32, point: &str) -> Result<Field, BusResponse> {
        if self.discovery.is_some() {
            return Err(BusResponse::Unavailable("the device has not yet told its models".into()));
        }
        let specs = self.layouts.iter().map(|layout| layout.spec(&self.device.profile));
        let mut points = specs.filter(|spec| spec.id == message).flat_map(|spec| &spec.points);
        let field =
            points.find(|spec| spec.point.name == point).and_then(|spec| spec.fields.first());
        field
            .cloned()
            .ok_or_else(|| BusResponse::Refused("the device does not have this point".into()))
    }

    fn start_round(&mut self, now: Uptime) -> Option<Read> {
        if self.retry_undefined_at.take_if(|at| *at <= now).is_some() {
            self.refusals.undefined.clear();
            self.replan();
        }
        self.retry_checks(now);
        let (_, index) = self.next_round()?;
        let poll = &mut self.polls[index];
        // Keep the interval, but do not catch up in a burst.
        let next = poll.due + poll.period;
        poll.due = if next > now && poll.due != Uptime::ZERO { next } else { now + poll.period };
        let reads = poll.reads.iter().filter(|&&read| self.failing.is_in_rounds(read));
        let mut left: VecDeque<_> = reads.map(|&read| (read, false)).collect();
        // It may be alive, and silent only about the first registers.
        left.rotate_left(self.misses as usize % left.len());
        self.round
            .insert(Round { poll: index, left, replies: SmallVec::new() })
            .left
            .front()
            .map(|it| it.0)
    }

    /// The port was lost while `read` was out. Some devices hang up on a register that they lack.
    pub fn handle_hang_up(&mut self, read: Read) {
        // Connecting again takes time too, which spaces the probes.
        self.start_control(read, self.asked_at + self.timeout / 2);
        self.try_next_base();
    }

    /// The port was lost, and with it the round.
    pub fn handle_open(&mut self) {
        self.round = None;
        self.polls.iter_mut().for_each(|poll| poll.due = Uptime::ZERO);
    }
}

/// Whether a variant's `when` reads one of the messages that have this period.
fn tells_variant(device: &Device, period: Duration) -> bool {
    let mut tells = false;
    for when in device.profile.variants.iter().filter_map(|variant| variant.when.as_ref()) {
        when.visit_inputs(&mut |input| {
            tells |= device.period(&device.profile.messages[input.message]) == period;
        });
    }
    tells
}

fn specs<'a>(
    layouts: &'a [Layout],
    device: &'a Device,
    period: Duration,
) -> impl Iterator<Item = &'a MessageSpec> {
    let polled = layouts.iter().map(|layout| layout.polled(device));
    polled.filter(move |(_, its_period)| *its_period == period).map(|(spec, _)| spec)
}
