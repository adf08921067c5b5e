//! What follows from the broker's answer to a publish: an acknowledgement, a refusal or a hang-up.

use std::time::Duration;

use super::{CATALOG_PAUSE, Sender};
use crate::model::{Uptime, doubled};
use crate::uplink::Context;
use crate::uplink::open_connection::OpenConnection;
use crate::uplink::refusals::OwnTopic;
use crate::uplink::window::{BARE, PublishKind};

const LONGEST_CATALOG_PAUSE: Duration = Duration::from_hours(1);
/// How long refused reports and a refused status stay away. Nothing waits for them.
const REPORTS_PAUSE: Duration = Duration::from_mins(10);

impl Sender {
    /// Takes a PUBACK. For data, this settles its messages in the ledger.
    pub fn acknowledged(
        &mut self,
        conn: &mut OpenConnection,
        ticket: u64,
        cx: &mut Context<'_>,
        now: Uptime,
    ) {
        let Some(sent) = conn.window.ack(ticket, now) else { return };
        self.size_limit.acknowledged(sent.bytes);
        let mut was_refused = false;
        if let Some(topic) = sent.kind.topic() {
            self.denied_topics.clear(topic);
            was_refused = self.refused_topics.remove(topic);
        }
        if was_refused {
            // The broker's rules have changed, perhaps for the reports too.
            self.reports_not_before = now;
        }
        if let Some(own) = OwnTopic::of(&sent.kind) {
            self.refusals.clear(own);
        }
        match sent.kind {
            PublishKind::Status => {}
            PublishKind::Result(of) => self.results[of as usize].acknowledged(),
            PublishKind::Probe(_) => conn.probe_was_taken = !was_refused,
            PublishKind::Catalog(hash) => {
                conn.catalog_refusals = 0;
                self.catalogs.answered(hash, true);
            }
            PublishKind::Reports(reports) => cx.outbox.confirm_reports(&reports, cx.ledger),
            PublishKind::Data(publish) | PublishKind::Trial(publish) => {
                conn.carried_data = true;
                cx.outbox.confirm(&publish, cx.ledger);
            }
        }
    }

    /// Takes a PUBACK that says no. What was refused is kept, and tried again later.
    pub fn refused(
        &mut self,
        conn: &mut OpenConnection,
        ticket: u64,
        reason: &str,
        cx: &mut Context<'_>,
        now: Uptime,
    ) {
        let Some(sent) = conn.window.ack(ticket, now) else { return };
        let own = OwnTopic::of(&sent.kind);
        let topic = match sent.kind {
            PublishKind::Probe(topic) if self.is_refused(topic.as_deref()) => {
                for publish in conn.unstage_topic(topic.as_deref()) {
                    cx.outbox.refused(&publish, cx.ledger, now);
                }
                self.topics.data(topic.as_deref())
            }
            PublishKind::Probe(_) => {
                conn.probe_was_taken = true;
                return;
            }
            PublishKind::Status => {
                conn.status_again = Some(now + REPORTS_PAUSE);
                self.topics.status()
            }
            PublishKind::Result(of) => {
                self.results[of as usize].refused(now);
                self.results[of as usize].topic()
            }
            PublishKind::Catalog(hash) => {
                self.catalogs.answered(hash, false);
                let pause = doubled(CATALOG_PAUSE, conn.catalog_refusals, LONGEST_CATALOG_PAUSE);
                conn.paused_until = now + pause;
                conn.catalog_refusals = conn.catalog_refusals.saturating_add(1);
                self.topics.catalog(hash)
            }
            PublishKind::Reports(_) => {
                self.reports_not_before = now + REPORTS_PAUSE;
                self.topics.data(None)
            }
            PublishKind::Data(publish) | PublishKind::Trial(publish) => {
                cx.outbox.refused(&publish, cx.ledger, now);
                self.refused_topics.insert(publish.topic.as_deref().unwrap_or(BARE).to_owned());
                self.topics.data(publish.topic.as_deref())
            }
        };
        if self.log_limit.allows(now) {
            log::warn!(
                "uplink: the broker refused a publish to {topic} ({reason}); it is kept, and tried again"
            );
        }
        if let Some(own) = own {
            self.refusals.refused(own, topic);
        }
    }

    /// Learns what it can from the broker's closing `conn`. True if it found a likely cause.
    pub fn hung_up(
        &mut self,
        conn: &mut OpenConnection,
        cx: &mut Context<'_>,
        now: Uptime,
    ) -> bool {
        let first = conn.window.in_flight().next().map(|sent| &sent.kind);
        if let Some(&PublishKind::Result(of)) = first
            && self.results[of as usize].hung_up(now)
        {
            log::warn!(
                "uplink: the broker keeps hanging up on results; does it allow their topics?"
            );
            self.refusals.refused(OwnTopic::Result(of), self.results[of as usize].topic());
            return true;
        }
        let blamed = match first {
            Some(PublishKind::Status) => Some((OwnTopic::Status, self.topics.status())),
            Some(PublishKind::Catalog(hash)) => {
                Some((OwnTopic::Catalog, self.topics.catalog(*hash)))
            }
            _ => None,
        };
        if conn.status_again.is_some() && !conn.window.has_answer() {
            // It hangs up without a status too, so that was not the cause.
            self.refusals.clear(OwnTopic::Status);
        } else if let Some((own, topic)) = blamed
            && self.refusals.hung_up(own, &topic, now)
            && self.log_limit.allows(now)
        {
            log::warn!(
                "uplink: the broker keeps hanging up on {topic}; does it allow that topic and its size?"
            );
        }
        // The broker takes packets in order, so the one that it minded is among the unanswered.
        let Some(largest) = conn.window.in_flight().max_by_key(|sent| sent.bytes) else {
            return false;
        };
        let bytes = largest.bytes;
        match &largest.kind {
            PublishKind::Trial(_) => {
                if self.size_limit.failed_trial(bytes)
                    && let Some(publish) = conn.window.take_trial()
                {
                    // If there are more like it, they must not take up every connection.
                    cx.outbox.hold(&publish.spans[0].topic, now);
                    self.dead_letter(publish, cx, now);
                }
                return true;
            }
            PublishKind::Data(_) | PublishKind::Reports(_) if self.size_limit.hung_up_on(bytes) => {
                let limit = self.size_limit.bytes();
                log::info!(
                    "uplink: a packet of {bytes} bytes went unanswered; staying within {limit} for a while"
                );
                return true;
            }
            _ => {}
        }
        let Some(topic) = self.denied_topics.hung_up_on(&conn.window) else { return false };
        let topic = Some(topic.as_str()).filter(|&topic| topic != BARE);
        if let Some(topic) = topic {
            cx.outbox.hold(&topic.into(), now);
        } else {
            self.reports_not_before = now + REPORTS_PAUSE;
            self.refusals.refused(OwnTopic::Reports, self.topics.data(None));
        }
        let name = self.topics.data(topic);
        log::warn!(
            "uplink: the broker keeps hanging up on {name}; does it allow that topic? What is for it is kept"
        );
        true
    }
}
