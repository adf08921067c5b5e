//! What the uplink may send next, and what becomes of it.
//!
//! The queues here are only a cache of the spool. A batch that waits too long, or finds no room,
//! is dropped from memory and noted as owed; it comes back as part of the backlog.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::backlog::Backlog;
use super::budget::Budget;
use super::queue::Queue;
use super::resend::Resends;
use super::{Class, Publish, Sizes};
use crate::ledger::Ledger;
use crate::ledger::account::Priority;
use crate::ledger::clock::Timeline;
use crate::model::{Anchor, Batch, LetterId, LossCause, Report, Span, Uptime, earliest};
use crate::wire::Encoder;

/// A batch that is this late is left to the spool, because the backlog is sent in fewer bytes.
const STALE: Duration = Duration::from_secs(10);
const MAX_REPORTS_AT_ONCE: usize = 256;
/// Beyond this, a message that is too large is reported lost without being saved.
const MAX_NEW_DEAD_LETTERS: usize = 8;

/// The parts of the pipeline that the uplink's connections borrow for a call.
pub struct Context<'a> {
    pub outbox: &'a mut Outbox,
    pub ledger: &'a mut Ledger,
}

impl<'a> Context<'a> {
    pub fn new(outbox: &'a mut Outbox, ledger: &'a mut Ledger) -> Self {
        Self { outbox, ledger }
    }
}

/// The messages that wait for the uplink. It outlives every connection.
///
/// The pipeline adds each batch with [`Self::push`], which sends nothing. A connection that has
/// room pulls an encoded [`Publish`] with [`Self::take`], and must give it back in one of four ways:
/// [`Self::confirm`] when the broker acknowledges it, [`Self::refused`] when the broker says no,
/// [`Self::disconnected`] when the connection ends, or [`Self::dead_letter`] when it can never fit.
/// Each of these keeps the ledger up to date. [`Self::handle_timeout`] is due at [`Self::deadline`].
#[derive(Default)]
pub struct Outbox {
    /// The real-time and the fresh batches.
    pub queues: [Queue; 2],
    pub backlog: Backlog,
    pub resends: Resends,
    /// Says what may be taken on a metered link.
    pub budget: Budget,
    /// Messages that are too large for the broker. The pipeline takes them out, and stores them as
    /// dead letters.
    pub new_dead_letters: VecDeque<Publish>,
    /// Dead letters that are to be sent again. The cap on dead letters bounds this queue.
    replays: VecDeque<Publish>,
    /// Dead letters that were sent again, with whether the broker took them.
    pub replayed: Vec<(LetterId, bool)>,
    /// With `uplink.interval`: its length, and when it next ends.
    interval: Option<(Duration, Uptime)>,
    /// Fresh batches may be taken without waiting for the interval, until their queue is empty.
    releasing: bool,
    is_stopping: bool,
    /// While the spool does not work, batches stay in memory for as long as they can.
    pub spool_works: bool,
    encoder: Encoder,
    /// Messages that found no room in a queue, or waited too long, and were left to the spool.
    pub deferred: u64,
}

impl Outbox {
    pub fn set_interval(&mut self, length: Option<Duration>, now: Uptime) {
        if length != self.interval.map(|(length, _)| length) {
            self.interval = length.map(|length| (length, now + length));
            self.release();
        }
    }

    /// Queues a batch. If that overfills its queue, the oldest are left to the spool.
    pub fn push(&mut self, topic: usize, batch: Batch, ledger: &mut Ledger, now: Uptime) {
        let class = match Class::of(ledger.current.topics[topic].priority()) {
            Class::Realtime if self.budget.admit_alarm(&batch) => Class::Realtime,
            Class::Realtime if self.spool_works => return self.defer(&batch, ledger),
            Class::Fresh if self.budget.admit_health(&batch) => Class::Realtime,
            _ => Class::Fresh,
        };
        let waits = self.is_mixed(class);
        let is_stretched = class == Class::Fresh && !self.budget.is_on_pace();
        let queue = &mut self.queues[class as usize];
        queue.push(batch, waits || is_stretched, now);
        self.releasing |= waits && queue.is_half_full();
        while let Some(oldest) = self.queues[class as usize].pop_if_overfull() {
            self.defer(&oldest, ledger);
        }
    }

    /// True once for each interval that ends. Flush the lists then, and call [`Self::release`].
    pub fn interval_ended(&mut self, now: Uptime) -> bool {
        let Some((length, end)) = self.interval.as_mut().filter(|(_, end)| *end <= now) else {
            return false;
        };
        *end = if *end + *length > now { *end + *length } else { now + *length };
        true
    }

    /// Ends the interval early for summaries that come once in `window`, unless it is longer than
    /// that. If it does, flush the lists and call [`Self::release`].
    pub fn end_interval_with_summaries(&mut self, window: Duration, now: Uptime) -> bool {
        let Some((length, end)) = self.interval.as_mut().filter(|(length, _)| *length <= window)
        else {
            return false;
        };
        // The next summaries may be a little late, and must not find that it has just ended.
        *end = now + *length + *length / 60;
        true
    }

    /// Lets the fresh batches go without waiting for the interval.
    pub fn release(&mut self) {
        self.releasing = !self.queues[Class::Fresh as usize].is_empty();
    }

    /// Lets the budget work out what may be taken now. Call it before each poll of the uplink.
    pub fn pace(&mut self, ledger: &Ledger, now: Uptime) {
        let Self { budget, backlog, .. } = self;
        let has_backlog = || !backlog.is_idle() || ledger.owed() > 0;
        budget.advance(ledger.current.clock(now), has_backlog, now);
        backlog.is_paced = !budget.is_on_pace() || !budget.admits_backlog();
    }

    /// How long the budget makes the next try to connect wait.
    pub fn connect_wait(&self) -> Duration {
        self.budget.connect_wait(!self.queues[Class::Realtime as usize].is_empty())
    }

    /// Nothing is waiting in memory.
    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(Queue::is_empty)
    }

    /// The next publish of `class`. It is larger than `sizes` allow only if it is a single message.
    pub fn take(&mut self, class: Class, sizes: Sizes, ledger: &mut Ledger) -> Option<Publish> {
        if ledger.clock.is_holding() {
            return None;
        }
        let publish = self.next_publish(class, self.budget.limit_sizes(sizes), ledger)?;
        self.budget.note_taken(&publish, !self.queues[Class::Fresh as usize].is_empty());
        ledger.clock.note_sent();
        Some(publish)
    }

    fn next_publish(&mut self, class: Class, sizes: Sizes, ledger: &mut Ledger) -> Option<Publish> {
        let mixed = self.is_mixed(class);
        match class {
            Class::Backlog if self.is_stopping => return None,
            Class::Backlog => return self.next_of_backlog(sizes, ledger),
            Class::Fresh if !self.budget.admits_fresh() => return None,
            _ if mixed && !self.releasing => return None,
            _ => {}
        }
        let (since, batches) = loop {
            let (since, mut batches) = self.queues[class as usize].take(mixed)?;
            let held: Vec<Batch> = batches
                .extract_if(.., |batch| self.spool_works && self.backlog.is_held(&batch.topic))
                .collect();
            for batch in &held {
                self.defer(batch, ledger);
            }
            if !batches.is_empty() {
                break (since, batches);
            }
        };
        // What has been merged, or gathered for an interval, must not block an alarm on a slow link.
        let max_bytes = match class {
            Class::Fresh => sizes.max_bytes.min(sizes.second_bytes),
            _ => sizes.max_bytes,
        };
        let (publish, rest) = Publish::pack(
            class,
            batches,
            mixed,
            &ledger.current.timeline(),
            max_bytes,
            &mut self.encoder,
        );
        let queue = &mut self.queues[class as usize];
        queue.put_back(rest, since);
        self.releasing &= !(mixed && queue.is_empty());
        Some(publish)
    }

    /// The real-time backlog goes first as far as its quota allows, and otherwise after the ordinary.
    fn next_of_backlog(&mut self, sizes: Sizes, ledger: &mut Ledger) -> Option<Publish> {
        let is_admitted = self.budget.admits_backlog();
        if is_admitted && let Some(replay) = self.replays.pop_front() {
            return Some(replay);
        }
        if self.budget.admits_realtime_backlog()
            && let Some(publish) = self.backlog.take(Priority::Realtime, sizes, ledger)
        {
            self.budget.charge_realtime_backlog(&publish);
            return Some(publish);
        }
        if !is_admitted {
            return None;
        }
        (self.backlog.take(Priority::Ordinary, sizes, ledger))
            .or_else(|| self.backlog.take(Priority::Realtime, sizes, ledger))
            .or_else(|| self.resends.take(sizes))
    }

    /// The broker has acknowledged `publish`.
    pub fn confirm(&mut self, publish: &Publish, ledger: &mut Ledger) {
        self.replayed.extend(publish.letter.map(|id| (id, true)));
        if publish.is_resend {
            self.resends.confirm(publish);
        }
        if publish.class == Class::Realtime && self.queues[Class::Realtime as usize].is_empty() {
            self.budget.note_alarms_delivered();
        }
        for span in &publish.spans {
            if !publish.is_resend {
                ledger.confirm(span);
            }
            self.backlog.release(&span.topic);
        }
    }

    /// The connection has ended, and these were not acknowledged. The newest comes first.
    /// If it `timed_out`, ordinary data may have been too much at once, and comes back as backlog.
    pub fn disconnected(
        &mut self,
        publishes: impl IntoIterator<Item = Publish>,
        timed_out: bool,
        ledger: &mut Ledger,
        now: Uptime,
    ) {
        for publish in publishes {
            if publish.letter.is_some() {
                self.replays.push_front(publish);
                continue;
            }
            if publish.is_resend {
                self.resends.queue.give_back();
                continue;
            }
            let class = publish.class;
            let is_deferred = timed_out && self.spool_works && class == Class::Fresh;
            if is_deferred {
                self.deferred += publish.messages();
            }
            if is_deferred || class == Class::Backlog {
                publish.spans.iter().for_each(|span| ledger.owe(span));
            } else {
                self.queues[class as usize].put_back(publish.batches, now);
            }
            self.releasing |= class == Class::Fresh;
        }
        self.backlog.pause(ledger);
        self.resends.queue.pause();
    }

    /// Leaves `topic` in the spool for a while, which is longer each time.
    pub fn hold(&mut self, topic: &Arc<str>, now: Uptime) {
        self.backlog.hold(topic, now);
    }

    /// The broker said no.
    pub fn refused(&mut self, publish: &Publish, ledger: &mut Ledger, now: Uptime) {
        self.replayed.extend(publish.letter.map(|id| (id, false)));
        for span in &publish.spans {
            if !publish.is_resend {
                ledger.owe(span);
            }
            self.hold(&span.topic, now);
        }
        if publish.is_resend {
            self.resends.queue.give_back();
        } else if publish.class == Class::Backlog {
            self.backlog.restart(ledger);
        }
    }

    /// `publish` is one message that is too large for the broker.
    pub fn dead_letter(&mut self, publish: Publish, ledger: &mut Ledger) {
        if let Some(id) = publish.letter {
            self.replayed.push((id, false));
        } else if publish.is_resend {
            self.resends.queue.give_back();
            publish.spans.into_iter().for_each(|span| self.resends.gone(span));
        } else if self.new_dead_letters.len() < MAX_NEW_DEAD_LETTERS {
            self.new_dead_letters.push_back(publish);
        } else {
            publish.spans.iter().for_each(|span| ledger.give_up(span, LossCause::TooLarge));
        }
    }

    pub fn replay(&mut self, id: LetterId, batches: Vec<Batch>, anchor: Anchor) {
        let timeline = Timeline { anchor, steps: Vec::new() };
        let (publish, _) =
            Publish::pack(Class::Backlog, batches, false, &timeline, usize::MAX, &mut self.encoder);
        self.replays.push_back(Publish { letter: Some(id), ..publish });
    }

    pub fn has_reports(&self, ledger: &Ledger) -> bool {
        let may_answer = !self.is_stopping && self.budget.admits_backlog();
        !ledger.reports.is_empty() || may_answer && !self.resends.answers().is_empty()
    }

    /// The oldest reports that fit `max_bytes`, at least one, and their payload. The ledger's go before
    /// the answers to requests.
    pub fn reports(&mut self, max_bytes: usize, ledger: &Ledger) -> (Vec<Report>, Bytes) {
        let are_answers = ledger.reports.is_empty();
        let mut reports: Vec<Report> = if are_answers {
            self.resends.answers().to_vec()
        } else {
            ledger.reports.iter().take(MAX_REPORTS_AT_ONCE).cloned().collect()
        };
        loop {
            let payload = self.encoder.reports(&reports);
            if payload.len() <= max_bytes || reports.len() <= 1 {
                if are_answers {
                    self.resends.spend(payload.len());
                }
                return (reports, payload);
            }
            reports.truncate(reports.len() / 2);
        }
    }

    /// The broker has acknowledged `reports`.
    pub fn confirm_reports(&mut self, reports: &[Report], ledger: &mut Ledger) {
        ledger.confirm_reports(reports);
        self.resends.confirm_answers(reports);
    }

    /// Leaves the backlog for the next run. What is in memory can still be taken.
    pub fn stop(&mut self, ledger: &mut Ledger) {
        self.is_stopping = true;
        self.budget.end_interval();
        self.resends.queue.pause();
        self.backlog.pause(ledger);
    }

    pub fn has_interval(&self) -> bool {
        self.interval.is_some()
    }

    pub fn deadline(&self) -> Option<Uptime> {
        let stale = [Class::Realtime, Class::Fresh].map(|class| self.stale_at(class));
        let interval_end = self.interval.map(|(_, end)| end);
        earliest(stale.into_iter().chain([
            interval_end,
            self.backlog.deadline(),
            self.resends.deadline(),
            self.budget.deadline(),
        ]))
    }

    pub fn handle_timeout(&mut self, ledger: &mut Ledger, now: Uptime) {
        self.backlog.handle_timeout(now);
        for class in [Class::Realtime, Class::Fresh] {
            while self.stale_at(class).is_some_and(|at| at <= now) {
                if let Some((_, batch)) = self.queues[class as usize].pop() {
                    self.defer(&batch, ledger);
                }
            }
        }
        self.releasing &= !self.queues[Class::Fresh as usize].is_empty();
    }

    /// Leaves a batch to the spool.
    fn defer(&mut self, batch: &Batch, ledger: &mut Ledger) {
        self.deferred += batch.count();
        ledger.owe(&Span::of(batch));
    }

    /// When the oldest batch of `class` is to be left to the spool.
    fn stale_at(&self, class: Class) -> Option<Uptime> {
        if !self.spool_works {
            return None;
        }
        let oldest = self.queues[class as usize].oldest()?;
        if class == Class::Realtime {
            return if self.budget.limits_alarms() { None } else { Some(oldest + STALE) };
        }
        if self.is_stopping && !self.budget.admits_fresh() {
            return Some(oldest);
        }
        let interval = self.interval.map_or(Duration::ZERO, |(length, _)| length);
        Some(oldest + interval.max(self.budget.longest_wait()) + STALE)
    }

    /// Whether the topics of `class` share a publish, as they do with `uplink.interval`.
    fn is_mixed(&self, class: Class) -> bool {
        class == Class::Fresh && self.interval.is_some()
    }
}
