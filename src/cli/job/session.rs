//! The connection to the broker, over which all of a command's jobs go.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;

use super::exchange::Exchange;
use super::order::Order;
use super::report::Report;
use super::rollout::{Outcome, Rollout};
use super::signer::Signer;
use super::{Args, authority};
use crate::cli::Failure;
use crate::clock;
use crate::config::Broker;
use crate::manage::job::{self, Task};
use crate::model::{Uptime, earliest};
use crate::mqtt::{Cause, Driver, Event, Options};
use crate::observe::{counted, printable};
use crate::receive::{Upstream, below_prefix};
use crate::source::scalar::Name;
use crate::wire::{JobResult, JobState, Topics};

const MAX_INCOMING_BYTES: usize = 2 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long the end waits for the broker to take the last publishes.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// With `--watch`, a request that comes while this many are being answered waits for its repeat.
const MAX_ANSWERING: usize = 100_000;

/// Sends the order to each gateway that the rollout names, and reports what comes of it.
pub struct Session<'a> {
    args: &'a Args,
    driver: Driver,
    order: Order,
    signer: Signer,
    rollout: Rollout,
    report: Report,
    /// By gateway.
    exchanges: BTreeMap<String, Exchange>,
    /// The publishes that the client has had no room for, each with whether it is retained. There
    /// are two for a gateway.
    outbox: VecDeque<(String, Bytes, bool)>,
    unacknowledged: usize,
    has_connected: bool,
}

impl<'a> Session<'a> {
    pub fn new(
        args: &'a Args,
        broker: Broker,
        order: Order,
        signer: Signer,
        rollout: Rollout,
        report: Report,
    ) -> Result<Self, Failure> {
        let persistent = args.broker.client_id.is_some();
        let max_incoming_bytes = MAX_INCOMING_BYTES;
        let options =
            Options { broker, persistent, will: None, max_incoming_bytes, manual_acks: false };
        let mut driver = Driver::new("job", options, LONGEST_PAUSE);
        driver.load_credentials().map_err(|error| Failure::Usage(error.to_string()))?;
        driver.supervisor.connected_level = log::Level::Debug;
        let (exchanges, outbox, unacknowledged, has_connected) = Default::default();
        Ok(Self {
            args,
            driver,
            order,
            signer,
            rollout,
            report,
            exchanges,
            outbox,
            unacknowledged,
            has_connected,
        })
    }

    /// Completes when no more is to be sent or waited for.
    pub async fn run(&mut self) -> io::Result<()> {
        loop {
            while let Some(event) = self.driver.poll_event() {
                self.driver.supervisor.handle_event(&event, clock::now());
                self.handle_event(event).await?;
            }
            let now = clock::now();
            self.pass_over_absent(now);
            self.give_up_on_silent(now)?;
            if !self.order.answers_requests {
                self.begin_wave(now)?;
                if self.exchanges.is_empty()
                    || self.rollout.is_stopped() && self.rollout.is_wave_over()
                {
                    return Ok(());
                }
            }
            self.driver.supervisor.subscriptions.want(self.filters());
            self.driver.transmit(now);
            let deadline = self.send(now);
            self.driver.wait(deadline).await;
        }
    }

    /// Disconnects. It is an error unless the job has succeeded at every gateway.
    pub async fn finish(mut self) -> Result<(), String> {
        let end = clock::now() + FLUSH_TIMEOUT;
        while self.driver.client().is_some() && clock::now() < end {
            self.flush();
            if self.unacknowledged == 0 && self.outbox.is_empty() {
                break;
            }
            self.driver.wait(Some(end)).await;
            while let Some(event) = self.driver.poll_event() {
                self.driver.supervisor.handle_event(&event, clock::now());
                self.unacknowledged -= usize::from(matches!(event, Event::Acknowledged { .. }));
            }
        }
        self.driver.disconnect().await;
        let Rollout { succeeded, failed, unanswered, pending, .. } = &self.rollout;
        let waiting = unanswered + self.exchanges.len();
        if self.order.answers_requests || failed + waiting + pending.len() == 0 {
            return Ok(());
        }
        Err(format!(
            "the job has succeeded at {}, failed at {failed}, is still open at {waiting}, and was not sent to {}",
            counted(*succeeded as u64, "gateway"),
            pending.len()
        ))
    }

    fn topics(&self, gateway: &str) -> Topics {
        Topics::new(&self.args.broker.prefix, gateway)
    }

    /// Filters without wildcards spare us a fleet's retained messages, and work on every broker.
    fn filters(&self) -> BTreeSet<String> {
        if self.order.answers_requests {
            return [self.topics("+").job_result()].into();
        }
        let topics = self.exchanges.keys().map(|gateway| self.topics(gateway));
        topics.flat_map(|topics| [topics.job(), topics.job_result(), topics.status()]).collect()
    }

    fn begin_wave(&mut self, now: Uptime) -> io::Result<()> {
        let wave = self.rollout.next_wave();
        let Rollout { succeeded, failed, pending, .. } = &self.rollout;
        if self.order.is_change && !wave.is_empty() && succeeded + failed + pending.len() > 0 {
            let (size, left) = (counted(wave.len() as u64, "gateway"), pending.len());
            log::info!(
                "a wave of {size} begins; {succeeded} have succeeded, {failed} have failed, {left} are left"
            );
        }
        for gateway in wave {
            let (id, task) = (self.signer.first_id, self.order.task.clone());
            let payload = self.signer.sign(id, &gateway, task, &self.order.compressed)?;
            self.exchanges.insert(gateway, Exchange::new(id, payload, now));
        }
        Ok(())
    }

    /// Publishes the jobs that are due, once their results can be heard. Returns when to look again.
    fn send(&mut self, now: Uptime) -> Option<Uptime> {
        let mut deadline = None;
        for (gateway, exchange) in &mut self.exchanges {
            let topics = Topics::new(&self.args.broker.prefix, gateway);
            let subscriptions = &self.driver.supervisor.subscriptions;
            // The last filter's answer comes after what the broker retains on the others.
            let last = topics.status();
            let is_answered =
                subscriptions.is_granted(&last) || subscriptions.refused().any(|it| it == last);
            let is_listening = self.order.answers_requests
                || is_answered && subscriptions.is_granted(&topics.job_result());
            if is_listening && self.driver.client().is_some() {
                if exchange.send_at.take_if(|due| *due <= now).is_some() {
                    let earlier = exchange.waiting_change();
                    if let Some(id) = earlier {
                        log::warn!(
                            "{gateway}: the broker retains the job {id}, so this one waits only in \
                             the gateway's session, or while this command runs"
                        );
                    }
                    let retain = !self.args.no_retain && earlier.is_none();
                    self.outbox.push_back((topics.job(), exchange.payload.clone(), retain));
                }
                deadline = earliest([deadline, exchange.send_at]);
            }
            deadline =
                earliest([deadline, exchange.away_at, Some(exchange.heard_at + self.args.timeout)]);
        }
        self.flush();
        deadline
    }

    fn flush(&mut self) {
        while let Some(client) = self.driver.client()
            && let Some((topic, payload, retain)) = self.outbox.front()
            && client.publish(topic.clone(), payload.clone(), *retain)
        {
            self.outbox.pop_front();
            self.unacknowledged += 1;
        }
    }

    fn pass_over_absent(&mut self, now: Uptime) {
        for (gateway, exchange) in &mut self.exchanges {
            if exchange.away_at.take_if(|at| *at <= now).is_some() {
                log::info!("{gateway} is offline or busy, and the job waits for it");
                self.rollout.pass_over(gateway);
            }
        }
    }

    fn give_up_on_silent(&mut self, now: Uptime) -> io::Result<()> {
        let timeout = self.args.timeout;
        let silent = self.exchanges.extract_if(.., |_, it| it.heard_at + timeout <= now);
        for (gateway, exchange) in silent.collect::<Vec<_>>() {
            let (outcome, detail) = match exchange.send_at {
                _ if exchange.has_answered => {
                    (Outcome::Failed, "it has begun, but no result has come yet")
                }
                Some(due) if due <= exchange.heard_at => {
                    (Outcome::Unanswered, "it was not sent, for want of the broker")
                }
                _ => (
                    Outcome::Unanswered,
                    "no answer yet; it waits at the broker, for a gateway with [manage]",
                ),
            };
            let result =
                JobResult::new(exchange.id, self.order.task.kind(), JobState::Running, detail);
            self.report.print(&gateway, &result, &[])?;
            self.rollout.ended(&gateway, outcome);
        }
        Ok(())
    }

    async fn handle_event(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::Connected(_) => {
                (self.has_connected, self.unacknowledged) = (true, 0);
                self.outbox.retain(|(_, payload, _)| payload.is_empty());
                // The broker may have lost what it had.
                for exchange in self.exchanges.values_mut().filter(|it| !it.has_answered) {
                    exchange.send_at = Some(exchange.heard_at);
                }
            }
            Event::Closed { why, cause } if !self.has_connected || cause == Cause::Rejected => {
                return Err(io::Error::other(format!("{}: {why}", self.driver.options.broker.url)));
            }
            Event::Subscribed { filter, granted: false } if filter.ends_with("/job/result") => {
                return Err(io::Error::other(format!(
                    "the broker refuses a subscription to {filter}"
                )));
            }
            Event::Refused { reason, .. } => {
                return Err(io::Error::other(format!("the broker refuses the job: {reason}")));
            }
            Event::Acknowledged { .. } => {
                self.unacknowledged = self.unacknowledged.saturating_sub(1)
            }
            Event::Received { topic, payload, retained, .. } => {
                self.driver.supervisor.note_progress();
                match Upstream::classify(&self.args.broker.prefix, &topic, &payload) {
                    Some((Upstream::Status, senders)) => self.handle_status(&senders[0], &payload),
                    Some((Upstream::JobResult, senders)) => {
                        self.handle_result(&senders[0], &payload).await?
                    }
                    _ => self.handle_job(&topic, &payload, retained),
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_status(&mut self, gateway: &str, payload: &[u8]) {
        let Ok(status) = serde_json::from_slice::<Value>(payload) else { return };
        let Some(exchange) = self.exchanges.get_mut(gateway) else { return };
        exchange.handle_status(status["status"] == "online", clock::now());
    }

    /// Notes another sender's job, or an earlier one of ours.
    fn handle_job(&mut self, topic: &str, payload: &[u8], retained: bool) {
        let gateway =
            below_prefix(&self.args.broker.prefix, topic).and_then(|it| it.strip_suffix("/job"));
        let exchange = gateway.and_then(|it| self.exchanges.get_mut(&it.replace('/', ".")));
        if let Some(exchange) = exchange.filter(|_| retained) {
            let other =
                job::claimed(payload).filter(|it| it.id != exchange.id && it.task.is_change());
            exchange.retained_change = other.map(|it| it.id);
        }
    }

    async fn handle_result(&mut self, gateway: &str, payload: &[u8]) -> io::Result<()> {
        let Ok((result, part)) = JobResult::decode(payload) else { return Ok(()) };
        if result.state == JobState::Requested {
            let listed = &self.rollout.pending;
            let is_ours = Name::parse(gateway).is_some()
                && (listed.is_empty() || listed.iter().any(|it| it == gateway));
            let has_room =
                !self.exchanges.contains_key(gateway) && self.exchanges.len() < MAX_ANSWERING;
            if self.order.answers_requests && is_ours && has_room {
                self.answer_request(gateway, &result).await?;
            }
            return Ok(());
        }
        let job_topic = self.topics(gateway).job();
        let Some(exchange) = self.exchanges.get_mut(gateway) else { return Ok(()) };
        if result.id != exchange.id {
            if matches!(result.state, JobState::Succeeded | JobState::Failed) {
                exchange.last_ended = Some(result.id);
            }
            return Ok(());
        }
        self.rollout.began(gateway);
        if !exchange.has_answered && !self.args.no_retain {
            // The gateway has the job, and need not get the retained copy at each of its starts.
            self.outbox.push_back((job_topic, Bytes::new(), true));
        }
        if !exchange.handle_result(&result, part, clock::now()) {
            if result.offset.is_none() {
                log::info!("{gateway}: {}", printable(&result.to_string()));
            }
            return Ok(());
        }
        let Exchange { output, is_second_try, .. } =
            self.exchanges.remove(gateway).unwrap_or_default();
        if result.output_bytes.is_some_and(|bytes| bytes != output.len() as u64) && !is_second_try {
            log::warn!("{gateway}: a part of the output has not arrived, so the job is sent again");
            let id = self.signer.next_id();
            let payload = self.signer.sign(id, gateway, self.order.task.clone(), &[])?;
            let mut exchange = Exchange::new(id, payload, clock::now());
            exchange.is_second_try = true;
            self.exchanges.insert(gateway.to_owned(), exchange);
            return Ok(());
        }
        if result.request.is_some() && !self.order.ca_program.is_empty() {
            return self.answer_request(gateway, &result).await;
        }
        self.end(gateway, &result, &output)
    }

    async fn answer_request(&mut self, gateway: &str, result: &JobResult) -> io::Result<()> {
        let request = result.request.as_deref().unwrap_or_default();
        let id = self.signer.next_id();
        match authority::issue(&self.order.ca_program, gateway, request).await {
            Ok(chain) => {
                let payload = self.signer.sign(id, gateway, Task::Certificate { chain }, &[])?;
                self.exchanges.insert(gateway.to_owned(), Exchange::new(id, payload, clock::now()));
                Ok(())
            }
            Err(why) => {
                self.end(gateway, &JobResult::new(id, "certificate", JobState::Failed, &why), &[])
            }
        }
    }

    fn end(&mut self, gateway: &str, result: &JobResult, output: &[u8]) -> io::Result<()> {
        let has_succeeded = self.report.print(gateway, result, output)?;
        self.rollout
            .ended(gateway, if has_succeeded { Outcome::Succeeded } else { Outcome::Failed });
        Ok(())
    }
}
