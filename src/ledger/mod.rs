//! What has become of each message, kept as ranges of numbers. The messages themselves are in the
//! spool.
//!
//! For the uplink, a number is in one of three states. It is *settled* once it has been
//! acknowledged or reported lost. It is *owed* while only the spool has it. Otherwise it is in
//! memory: in a list, in the outbox or in flight. Each other consumer has a *cursor* with its own
//! settled ranges. When all of them have settled a segment's numbers, it is *kept* for a while
//! and then deleted. The numbers of a summarized topic are [`withheld`].

pub mod account;
mod arrivals;
pub mod clock;
mod consumers;
pub mod cursors;
mod extent;
pub mod recordings;
pub mod recovery;
pub mod stored;
pub mod windows;
pub mod withheld;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::model::{Anchor, Loss, LossCause, Report, RunId, Span, Uptime, count_seqs, within};
use crate::spool::{ClockStep, RunFacts};
use account::{RunAccount, Stage, TopicAccount};
use clock::ClockGuard;
use recordings::Recordings;
use windows::ClosedWindows;

/// Reached only by very many restarts in one outage. Then old reports are dropped.
const MAX_REPORTS: u64 = 4096;
/// Under a small cap there are fewer, so that the ledger leaves room for data.
const CAP_BYTES_PER_REPORT: u64 = 512;

/// How soon a change has to be on the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Nothing has changed since the last save.
    #[default]
    Saved,
    /// It can wait, because losing it costs only repeats.
    Lazy,
    /// It must be saved and synced now.
    Durable,
}

/// What has become of the messages for upstream, since the process started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub delivered: u64,
    pub lost: u64,
}

/// The accounts of all runs that are not finished with, and the reports of restarts and losses that
/// upstream has yet to acknowledge. It does no I/O.
///
/// - At the start, [`Self::adopt`] takes in what [`recovery`] has found of earlier runs.
/// - The outbox calls [`Self::owe`] when messages leave memory, [`Self::read_back`] when they
///   return, and [`Self::confirm`] when the broker acknowledges them.
/// - The other consumers call [`Self::take_for`] and [`Self::settle_for`].
/// - [`Self::evicted`] and [`Self::not_found`] turn what the spool no longer has into reports of
///   loss.
///
/// Each change raises `urgency`, by which the pipeline decides when to save the ledger in the form
/// of [`stored`].
#[derive(Debug)]
pub struct Ledger {
    /// Oldest first.
    pub earlier: Vec<RunAccount>,
    pub current: RunAccount,
    pub reports: VecDeque<Report>,
    /// When `reports` last ceased to be empty.
    pub reports_since: Option<Uptime>,
    pub windows: ClosedWindows,
    pub recordings: Recordings,
    pub urgency: Urgency,
    pub clock: ClockGuard,
    /// Something has been settled or a segment closed, so it is worth looking for finished ones.
    pub may_free_segments: bool,
    pub totals: Totals,
    /// How many messages each other consumer has lost.
    pub lost_by: BTreeMap<Arc<str>, u64>,
    /// See [`crate::config::Storage::is_trial`].
    pub is_trial: bool,
    max_reports: usize,
    pub reports_dropped: u64,
}

impl Ledger {
    pub fn new(current: RunAccount, cap_bytes: u64) -> Self {
        Self {
            earlier: Vec::new(),
            current,
            reports: VecDeque::new(),
            reports_since: None,
            windows: ClosedWindows::default(),
            recordings: Recordings::default(),
            urgency: Urgency::Saved,
            clock: ClockGuard::default(),
            may_free_segments: false,
            totals: Totals::default(),
            lost_by: BTreeMap::new(),
            is_trial: false,
            max_reports: MAX_REPORTS.min(cap_bytes / CAP_BYTES_PER_REPORT) as usize,
            reports_dropped: 0,
        }
    }

    /// Oldest first.
    pub fn runs(&self) -> impl DoubleEndedIterator<Item = &RunAccount> {
        self.earlier.iter().chain([&self.current])
    }

    pub fn runs_mut(&mut self) -> impl Iterator<Item = &mut RunAccount> {
        self.earlier.iter_mut().chain([&mut self.current])
    }

    /// What the header of a new segment says.
    pub fn header(&self) -> RunFacts {
        let mut facts = self.current.facts();
        // Numbers that are given up count as settled, so that must wait until upstream has been told.
        if !self.reports.iter().any(|report| matches!(report, Report::Loss(_))) {
            for (facts, topic) in facts.topics.iter_mut().zip(&self.current.topics) {
                let first = topic.unsettled().first().map(|seqs| seqs.start);
                facts.settled_below = first.unwrap_or(topic.last_seq + 1);
            }
        }
        for (facts, topic) in facts.topics.iter_mut().zip(&self.current.topics) {
            facts.withheld_from =
                topic.withheld.unsummarized.get(&(u64::MAX - 1)).map(|it| it.start);
        }
        facts
    }

    pub fn run(&self, id: RunId) -> Option<&RunAccount> {
        self.runs().rev().find(|run| run.id == id)
    }

    /// Takes in what earlier runs left, and opens this one with a report.
    pub fn adopt(&mut self, mut earlier: Vec<RunAccount>, reports: Vec<Report>) {
        let mut reports = VecDeque::from(reports);
        let successors: Vec<(RunId, bool)> = earlier
            .iter()
            .skip(1)
            .chain([&self.current])
            .map(|run| (run.id, run.is_local))
            .collect();
        for (run, (successor, is_local)) in earlier.iter_mut().zip(successors) {
            run.settle_uplink_if_local();
            for topic in &mut run.topics {
                topic.owed = topic.unsettled();
                topic.flushed_seq = topic.last_seq;
            }
            if run.stage != Stage::Reported && !(run.is_local && is_local) {
                reports.push_back(Report::RunStart { run: successor, previous: Some(run.end()) });
            }
            run.stage = Stage::Reported;
        }
        if earlier.is_empty() && !self.current.is_local {
            reports.push_back(Report::RunStart { run: self.current.id, previous: None });
        }
        reports.append(&mut self.reports);
        self.earlier = earlier;
        self.reports = reports;
        // The report of a run's end names the last number of a recording that is yet to be sent.
        for span in self.owed_by_earlier_runs() {
            self.report_withheld_before(&span);
        }
        if self.is_trial {
            self.open_provisional_cursors();
        }
        self.correct_this_boot();
        self.bound_reports();
        self.urgency = Urgency::Durable;
        self.may_free_segments = true;
    }

    fn owed_by_earlier_runs(&self) -> Vec<Span> {
        let mut spans = Vec::new();
        for run in &self.earlier {
            for topic in &run.topics {
                let span = |seqs| Span { run: run.id, topic: topic.name.clone(), seqs };
                spans.extend(topic.owed.iter().cloned().map(span));
            }
        }
        spans
    }

    /// Upstream has acknowledged `span`.
    pub fn confirm(&mut self, span: &Span) {
        self.totals.delivered += count_seqs(&self.settle(span));
    }

    /// Gives up what is not settled of `span`, and reports it.
    pub fn give_up(&mut self, span: &Span, cause: LossCause) {
        for seqs in self.settle(span) {
            self.totals.lost = self.totals.lost.saturating_add(seqs.end - seqs.start);
            self.report_withheld_before(&span.with(seqs.clone()));
            let topic = span.topic.to_string();
            self.report(Loss { run: span.run, topic, seqs, cause, consumer: None });
        }
    }

    /// Queues the report of a loss, or extends one that it continues.
    pub fn report(&mut self, new: Loss) {
        let continued = self.reports.iter_mut().rev().find_map(|report| match report {
            Report::Loss(loss)
                if (loss.run, &loss.topic, &loss.consumer, loss.cause, loss.seqs.end)
                    == (new.run, &new.topic, &new.consumer, new.cause, new.seqs.start) =>
            {
                Some(loss)
            }
            _ => None,
        });
        match continued {
            Some(loss) => loss.seqs.end = new.seqs.end,
            None => self.reports.push_back(Report::Loss(new)),
        }
        self.mark(Urgency::Lazy);
        self.bound_reports();
    }

    /// `span` has been evicted. What is still in memory may yet go from there.
    pub fn evicted(&mut self, span: &Span) {
        if let Some(topic) = self.topic_mut(span) {
            topic.evicted_below = topic.evicted_below.max(span.seqs.end);
        }
        self.give_up_owed(span, LossCause::Evicted);
        self.give_up_untaken(span);
        // Without a sync, the run after a crash would put the loss down to damage.
        self.mark(Urgency::Durable);
    }

    /// `span` was looked for in the spool, and is not there.
    pub fn not_found(&mut self, span: &Span) {
        let causes = self.topic_mut(span).map(|topic| topic.causes(span.seqs.clone()));
        for (seqs, cause) in causes.into_iter().flatten() {
            self.give_up_owed(&span.with(seqs), cause);
        }
    }

    fn give_up_owed(&mut self, span: &Span, cause: LossCause) {
        let Some(topic) = self.topic_mut(span) else { return };
        for seqs in within(&topic.owed, &span.seqs) {
            self.give_up(&span.with(seqs), cause);
        }
    }

    /// `span` has left memory without being acknowledged.
    pub fn owe(&mut self, span: &Span) {
        if let Some(topic) = self.topic_mut(span) {
            topic.owed.extend(topic.settled.gaps(&span.seqs));
        }
    }

    /// `span` has been read back into memory.
    pub fn read_back(&mut self, span: &Span) {
        if let Some(topic) = self.topic_mut(span) {
            topic.owed.remove(span.seqs.clone());
        }
    }

    /// Keeps `reports_since` up to date.
    pub fn date_reports(&mut self, now: Uptime) {
        self.reports_since = (!self.reports.is_empty()).then(|| self.reports_since.unwrap_or(now));
    }

    /// A report that has grown since it was sent stays, and is sent again.
    pub fn confirm_reports(&mut self, sent: &[Report]) {
        self.reports.retain(|report| !sent.contains(report));
        for report in sent {
            if let Report::Withheld(span) = report {
                self.confirm_withheld(span);
            }
        }
        self.mark(Urgency::Lazy);
    }

    /// The messages that are neither acknowledged nor given up.
    pub fn queued(&self) -> u64 {
        let topics = self.runs().flat_map(|run| &run.topics);
        topics.fold(0, |sum, topic| sum.saturating_add(count_seqs(topic.unsettled().iter())))
    }

    /// The messages for upstream that only the spool has.
    pub fn owed(&self) -> u64 {
        count_seqs(self.runs().flat_map(|run| &run.topics).flat_map(|topic| topic.owed.iter()))
    }

    /// Notes a change that has to be saved.
    pub fn mark(&mut self, urgency: Urgency) {
        self.urgency = self.urgency.max(urgency);
    }

    /// Takes a reading of the wall clock. True if the times of unsent messages have changed.
    pub fn handle_clock(&mut self, reading: Anchor) -> bool {
        let before = self.current.anchor;
        // A reading that comes during a hold is soon followed by another.
        if self.clock.is_holding() || !self.current.anchor.follow(reading) {
            return false;
        }
        if !before.trusted {
            self.clock.sent_until = None;
        }
        if let Some(until) = self.clock.sent_until {
            let by_ms = reading.boot_unix_ms.saturating_sub(before.boot_unix_ms);
            self.current.remember(ClockStep { until_ms: until.as_millis(), by_ms });
        }
        self.correct_this_boot();
        if reading.trusted {
            self.clock.times_changed();
            self.mark(Urgency::Durable);
        } else {
            // A clock that is being played with must not wear the flash out.
            self.mark(Urgency::Lazy);
        }
        true
    }

    /// Gives the clock to the earlier runs of this boot that had no trusted one. The others keep
    /// theirs, because nobody knows what they have sent.
    fn correct_this_boot(&mut self) {
        for run in &mut self.earlier {
            if run.boot == self.current.boot && !run.anchor.trusted {
                run.anchor.follow(self.current.anchor);
                if run.anchor.trusted {
                    self.clock.times_changed();
                }
            }
        }
    }

    /// Settles `span` for the uplink, and returns the numbers that were not settled before.
    fn settle(&mut self, span: &Span) -> SmallVec<[Range<u64>; 1]> {
        let Some(topic) = self.topic_mut(span) else { return SmallVec::new() };
        let new = topic.settled.gaps(&span.seqs).collect();
        topic.settled.insert(span.seqs.clone());
        topic.owed.remove(span.seqs.clone());
        self.may_free_segments = true;
        self.mark(Urgency::Lazy);
        new
    }

    /// The account of `span`'s topic, unless its run had no uplink.
    pub fn topic(&self, span: &Span) -> Option<&TopicAccount> {
        self.run(span.run).filter(|run| !run.is_local)?.topic(&span.topic)
    }

    /// The account of `span`'s topic. `None` for an empty span.
    pub fn topic_mut(&mut self, span: &Span) -> Option<&mut TopicAccount> {
        let mut runs = std::iter::once(&mut self.current).chain(&mut self.earlier);
        let run = runs.find(|run| run.id == span.run && !span.seqs.is_empty())?;
        run.topics.iter_mut().find(|topic| topic.name == span.topic)
    }

    /// Drops the oldest reports beyond the bound. Those of a loss go last.
    fn bound_reports(&mut self) {
        while self.reports.len() > self.max_reports {
            if self.reports_dropped == 0 {
                log::warn!(
                    "spool: more than {} reports are waiting, so the oldest are dropped",
                    self.max_reports
                );
            }
            let other = self.reports.iter().position(|it| !matches!(it, Report::Loss(_)));
            self.reports.remove(other.unwrap_or(0));
            self.reports_dropped += 1;
        }
    }
}
