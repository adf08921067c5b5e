//! How the pipeline is doing. These types are printed as JSON, so their names are kept for ever.

use std::time::Duration;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use super::Pipeline;
use super::batch::ListStatus;
use crate::consumers::ConsumerStatus;
use crate::control::{ControlStatus, ScheduleStatus};
use crate::ledger::account::TopicAccount;
use crate::model::{Uptime, count_seqs};
use crate::mqtt::Outage;
use crate::observe::{QueueStatus, seconds};
use crate::spool::Index;
use crate::uplink::budget::{BudgetState, BudgetStatus};
use crate::uplink::resend::ResendStatus;
use crate::uplink::{Class, Connections, Meter, Progress};

/// A link that acknowledges nothing for this long has stalled. Even GPRS answers sooner.
const STALL: Duration = Duration::from_secs(5);

/// The pipeline's part of the gateway's status. The fields mean what they mean there.
pub struct PipelineStatus {
    pub gateway: String,
    pub run: String,
    pub time: String,
    pub time_trusted: bool,
    pub uptime_seconds: u64,
    pub faults: Vec<String>,
    pub early_flushes: u64,
    pub uplink: Option<UplinkStatus>,
    pub spool: SpoolStatus,
    pub consumers: Vec<ConsumerStatus>,
    pub commands: ControlStatus,
    pub schedules: Vec<ScheduleStatus>,
    pub dead_letters: usize,
    pub dead_letters_dropped: u64,
    pub topics: Vec<TopicStatus>,
    pub queues: Vec<QueueStatus>,
}

/// What has become of the messages for upstream, since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub delivered: u64,
    /// Still waiting. This includes the messages of earlier runs.
    pub queued: u64,
    pub lost: u64,
    /// Not written to the disk, whether delivered or not.
    pub unprotected: u64,
    /// Left to the spool by a queue in memory.
    pub deferred: u64,
    /// This counts reports, not messages.
    pub reports_dropped: u64,
}

/// How the uplink is doing. `backlog` includes earlier runs; the other counts are since the start.
#[derive(Debug, Serialize, Deserialize)]
pub struct UplinkStatus {
    /// The installer looks for it with grep, so no object may come before it.
    pub connected: bool,
    /// The extra connections that are open.
    pub lanes: usize,
    /// All messages that the broker has yet to acknowledge.
    pub backlog: u64,
    /// Those of `backlog` that are late. The others wait for their batch, or are on their way.
    #[serde(default)]
    pub overdue: u64,
    pub delivered: u64,
    pub lost: u64,
    pub oldest_seconds: f64,
    /// `None` unless a backlog is being read from the spool, faster than it grows.
    pub drain_seconds: Option<f64>,
    pub url: String,
    /// Why the last connection or attempt ended, while there is none.
    pub last_error: Option<String>,
    /// The kind of `last_error`.
    pub outage: Option<Outage>,
    /// For how long the broker has acknowledged nothing, while a connection has stalled.
    pub stalled_seconds: Option<f64>,
    pub connections: u64,
    pub publishes: u64,
    /// Of MQTT's PUBLISH packets, without TLS and TCP/IP.
    pub sent_bytes: u64,
    /// Since midnight in UTC, or since the start if that was later.
    pub sent_bytes_today: u64,
    /// The time that `sent_bytes_today` covers.
    #[serde(default)]
    pub today_seconds: u64,
    /// What the tries to connect have cost, both ways, with TLS and without TCP/IP.
    #[serde(default)]
    pub handshake_bytes: u64,
    /// All that the uplink has cost on the network interface, both ways.
    #[serde(default)]
    pub ip_bytes: u64,
    /// Until the next try, during a pause.
    pub retry_seconds: Option<f64>,
    /// `"5"` or `"3.1.1"`, while connected.
    pub mqtt_version: Option<String>,
    /// The gateway's own topics that the broker does not take. `topics` has those of the data.
    #[serde(default)]
    pub refused_publishes: Vec<String>,
    #[serde(default)]
    pub refused_subscriptions: Vec<String>,
    #[serde(default)]
    pub resend: ResendStatus,
    #[serde(default)]
    pub budget: BudgetStatus,
}

/// A topic's list, and the counts of its messages.
#[derive(Debug, Serialize, Deserialize)]
pub struct TopicStatus {
    #[serde(flatten)]
    pub list: ListStatus,
    #[serde(flatten)]
    pub totals: TopicTotals,
}

/// How full the spool is, and what it has lost.
#[derive(Debug, Serialize, Deserialize)]
pub struct SpoolStatus {
    /// Without `kept_bytes`.
    pub used_bytes: u64,
    /// Delivered data that stays for `storage.keep`, and gives way when room is needed.
    #[serde(default)]
    pub kept_bytes: u64,
    pub max_bytes: u64,
    /// The syncs that were asked for and are done, since the start.
    pub syncs: u64,
    /// The messages that a queue in memory has left to the spool, since the start.
    pub deferred: u64,
    /// The messages that upstream will never get, since the start. A gateway whose `[uplink]` was
    /// removed can still lose the backlog that it had.
    #[serde(default)]
    pub lost: u64,
    /// The messages that consumers will never get, since the start. It is the sum over all of them.
    #[serde(default)]
    pub lost_by_consumers: u64,
    /// The reports that found no room, since the start.
    #[serde(default)]
    pub reports_dropped: u64,
    /// The consumers that are not configured any more and have lost messages since the start.
    #[serde(default)]
    pub removed_consumers: Vec<RemovedConsumer>,
}

/// A consumer that was removed or renamed while messages waited for it.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemovedConsumer {
    pub name: String,
    /// In messages.
    pub lost: u64,
}

/// The counts of a topic's messages.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TopicTotals {
    /// Since the start.
    pub received: u64,
    /// Not yet acknowledged by the uplink, those of earlier runs included.
    pub backlog: u64,
    /// Those of `backlog` that have left the topic's list, while the uplink is behind.
    #[serde(default)]
    pub overdue: u64,
    /// The broker does not take the topic, so it is left in the spool for a while.
    pub refused: bool,
}

impl Pipeline {
    pub fn status(&mut self, now: Uptime) -> PipelineStatus {
        self.outbox.pace(&self.ledger, now);
        let (consumers, cx) = self.consumers_with_context(now);
        let (consumers, time) = (consumers.status(&cx), self.clock(now));
        let uplink = self.uplink.as_ref().map(|uplink| self.uplink_status(uplink, now));
        let is_behind = uplink.as_ref().is_none_or(|uplink| uplink.overdue > 0);
        let topic = |list: ListStatus| TopicStatus {
            totals: self.topic_totals(&list.name, is_behind),
            list,
        };
        PipelineStatus {
            gateway: self.catalog.gateway.clone(),
            run: self.run().to_string(),
            time: time.date(),
            time_trusted: time.trusted,
            uptime_seconds: (now - self.started).as_secs(),
            faults: self.disk_fault().into_iter().chain(self.control.fault()).collect(),
            early_flushes: self.batcher.early_flushes,
            uplink,
            spool: self.spool_status(),
            commands: self.control.status(now),
            schedules: self.control.schedules(),
            dead_letters: self.consumers.dead_count(),
            dead_letters_dropped: self.consumers.dropped_letters(),
            topics: self.batcher.status(now).map(topic).collect(),
            queues: self.queues(&consumers, now),
            consumers,
        }
    }

    pub fn counts(&self) -> Counts {
        Counts {
            delivered: self.ledger.totals.delivered,
            queued: self.ledger.queued(),
            lost: self.ledger.totals.lost,
            unprotected: self.spool.unprotected(),
            deferred: self.outbox.deferred,
            reports_dropped: self.ledger.reports_dropped,
        }
    }

    fn uplink_status(&self, uplink: &Connections, now: Uptime) -> UplinkStatus {
        let (main, meter) = (&uplink.main, &self.meter);
        let Counts { queued: backlog, delivered, lost, .. } = self.counts();
        let (outbox, resend) = (&self.outbox, self.outbox.resends.status());
        let is_owed = self.ledger.owed() > 0;
        let pause = main.supervisor.next_try().map(|due| due - now);
        let budget = outbox.budget.status(
            is_owed || !outbox.backlog.is_idle() || resend.waiting > 0,
            pause.is_some_and(|pause| pause < outbox.connect_wait()),
        );
        let is_draining = main.is_up() && is_owed && !budget.holds_backlog;
        let drain = meter.time_to_drain(backlog, Progress::of(&self.ledger, now));
        let stall = main.unanswered_since().map(|since| now - since).filter(|&it| it >= STALL);
        let is_flowing = main.is_up() && stall.is_none() && budget.state == BudgetState::OnPace;
        let unix_ms = self.clock(now).unix_ms;
        UplinkStatus {
            connected: main.is_up(),
            lanes: uplink.extras_up(),
            backlog,
            overdue: self.overdue(is_flowing),
            delivered,
            lost,
            oldest_seconds: seconds(self.backlog_age(now).unwrap_or_default()),
            drain_seconds: if is_draining { drain.map(seconds) } else { None },
            url: main.url().to_string(),
            last_error: main.supervisor.last_error(),
            outage: main.supervisor.outage(),
            stalled_seconds: stall.map(seconds),
            connections: meter.connections,
            publishes: meter.publishes,
            sent_bytes: meter.bytes,
            sent_bytes_today: meter.bytes_today(unix_ms),
            today_seconds: Meter::counted_today(unix_ms, now - self.started).as_secs(),
            handshake_bytes: meter.handshake_bytes,
            ip_bytes: meter.ip_bytes,
            retry_seconds: pause.map(|pause| seconds(pause.max(outbox.connect_wait()))),
            mqtt_version: main.version().map(str::to_owned),
            refused_publishes: main.refused_publishes(),
            refused_subscriptions: main.supervisor.refused_filters(),
            resend,
            budget,
        }
    }

    /// How many messages are late. While the link flows, only those are that had to be left to the
    /// spool.
    fn overdue(&self, is_flowing: bool) -> u64 {
        let flushed = self.flushed_backlog(|_| true);
        if !is_flowing {
            return flushed;
        }
        if self.ledger.owed() == 0 && self.outbox.backlog.is_idle() {
            return 0;
        }
        flushed.saturating_sub(self.outbox.queues[Class::Fresh as usize].messages())
    }

    /// The unacknowledged messages of the wanted topics, without those that are still in a list.
    fn flushed_backlog(&self, is_wanted: impl Fn(&str) -> bool) -> u64 {
        let mut count = 0_u64;
        for run in self.ledger.runs() {
            for topic in run.topics.iter().filter(|topic| is_wanted(&topic.name)) {
                let mut unsettled = topic.unsettled();
                if run.id == self.run() && topic.flushed_seq < topic.last_seq {
                    unsettled.remove(topic.flushed_seq + 1..topic.last_seq + 1);
                }
                count = count.saturating_add(count_seqs(unsettled.iter()));
            }
        }
        count
    }

    fn spool_status(&self) -> SpoolStatus {
        let ledger = &self.ledger;
        let removed = ledger.lost_by.iter().filter(|(name, _)| !self.consumers.knows(name));
        SpoolStatus {
            used_bytes: self.spool.used_bytes(),
            kept_bytes: self.spool.index().map_or(0, Index::kept_bytes),
            max_bytes: self.spool.max_bytes(),
            syncs: self.spool.syncs().1,
            deferred: self.outbox.deferred,
            lost: ledger.totals.lost,
            lost_by_consumers: ledger.lost_by.values().copied().fold(0, u64::saturating_add),
            reports_dropped: ledger.reports_dropped,
            removed_consumers: removed
                .map(|(name, &lost)| RemovedConsumer { name: name.to_string(), lost })
                .collect(),
        }
    }

    fn topic_totals(&self, name: &str, is_behind: bool) -> TopicTotals {
        let ledger = &self.ledger;
        let accounts = ledger.runs().filter_map(|run| run.topic(name));
        TopicTotals {
            received: ledger.current.topic(name).map_or(0, |topic| topic.last_seq),
            backlog: accounts
                .map(|it| count_seqs(it.unsettled().iter()))
                .fold(0, u64::saturating_add),
            overdue: if is_behind { self.flushed_backlog(|it| it == name) } else { 0 },
            refused: self.outbox.backlog.is_held(name),
        }
    }

    /// How long the oldest message has waited for the uplink.
    fn backlog_age(&self, now: Uptime) -> Option<Duration> {
        self.oldest_unsettled(|topic| Some(&topic.settled), now)
    }

    fn queues(&self, consumers: &[ConsumerStatus], now: Uptime) -> Vec<QueueStatus> {
        let (ledger, dropped) = (&self.ledger, self.spool.dropped());
        let unwritten = ledger.current.topics.iter().filter_map(|topic| {
            Some(now - topic.arrivals.time_of(self.spool.first_unwritten(&topic.name)?)?)
        });
        let mut queues = vec![
            QueueStatus::new("spool_write", self.spool.unprotected() - dropped, dropped)
                .aged(unwritten.max()),
            self.consumers.dead_queue(self.started, now),
        ];
        if !ledger.current.is_local {
            queues.extend(["uplink_realtime", "uplink_fresh"].iter().zip(&self.outbox.queues).map(
                |(name, queue)| {
                    QueueStatus::new(name, queue.messages(), 0)
                        .aged(queue.oldest().map(|since| now - since))
                },
            ));
            queues.extend([
                QueueStatus::new("uplink", ledger.queued(), ledger.totals.lost)
                    .aged(self.backlog_age(now)),
                QueueStatus::new("reports", ledger.reports.len() as u64, ledger.reports_dropped)
                    .aged(ledger.reports_since.map(|since| now - since)),
            ]);
        }
        for ConsumerStatus { name, backlog, lost, .. } in consumers {
            let oldest = self.oldest_unsettled(|topic| Some(&topic.cursor(name)?.settled), now);
            queues.push(QueueStatus::new("consumer", *backlog, *lost).of(name).aged(oldest));
        }
        queues
    }

    /// The age of the oldest message that is not in `settled`. A message of an earlier run counts as
    /// old as this run.
    fn oldest_unsettled(
        &self,
        settled: impl Fn(&TopicAccount) -> Option<&RangeSet<u64>>,
        now: Uptime,
    ) -> Option<Duration> {
        let ages = self.ledger.runs().flat_map(|run| &run.topics).filter_map(|topic| {
            let first = settled(topic)?.gaps(&(1..topic.last_seq + 1)).next()?.start;
            Some(now - topic.arrivals.time_of(first).unwrap_or(self.started))
        });
        ages.max()
    }
}
