//! Does what the pipeline asks: on the disk, on the uplink and at the consumers.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::gateway::Gateway;
use super::site;
use crate::clock;
use crate::config::consumer;
use crate::consumers::Attempt;
use crate::consumers::driver::{exec, http};
use crate::field::Sink;
use crate::field::requests::BusResponse;
use crate::model::{RunId, Uptime};
use crate::mqtt::{Client, Connector, IpCounter, Options, Will};
use crate::pipeline::{Done, Output};
use crate::storage::workers::Workers;
use crate::uplink::{Action, ConnectionId, Event, MAIN, extra_client_id};
use crate::wire::{Topics, status_payload};

/// The wall clock is read when there is work anyway, and at most this often.
const CLOCK_CHECK: Duration = Duration::from_millis(100);
/// Nothing that the gateway subscribes to is anywhere near this large.
const MAX_INCOMING_BYTES: usize = 256 << 10;

/// The pipeline's I/O: the disk workers, the uplink's MQTT clients and the consumers' attempts.
///
/// Call [`Self::serve`] whenever the pipeline has changed, and at its deadline. It starts what the
/// pipeline asks for and does not wait. The outcomes go back to the pipeline as they come.
pub struct Drivers<'a> {
    run: RunId,
    gateway: &'a Rc<Gateway>,
    pub workers: Workers<Done>,
    /// What the uplink's connections have cost since the last [`Self::serve`].
    pub ip_counter: Rc<IpCounter>,
    connector: Connector,
    clients: BTreeMap<ConnectionId, Client>,
    attempts: JoinSet<()>,
    clock_read: Uptime,
}

impl<'a> Drivers<'a> {
    pub fn new(run: RunId, gateway: &'a Rc<Gateway>, workers: Workers<Done>) -> Self {
        let (clients, attempts) = (BTreeMap::new(), JoinSet::new());
        let ip_counter = Rc::<IpCounter>::default();
        Self {
            run,
            gateway,
            workers,
            connector: Connector::counting(ip_counter.clone()),
            ip_counter,
            clients,
            attempts,
            clock_read: clock::now(),
        }
    }

    /// Carries out all that the pipeline has to do now. False once the pipeline has stopped.
    pub fn serve(&mut self, now: Uptime) -> bool {
        let mut pipeline = self.gateway.pipeline.borrow_mut();
        if now - self.clock_read >= CLOCK_CHECK
            && let Some(reading) = clock::anchor(self.gateway.config().gateway.clock_trusted)
        {
            self.clock_read = now;
            pipeline.handle_clock(reading);
        }
        pipeline.handle_traffic(self.ip_counter.take());
        while let Some(id) = pipeline.job_inbox().poll_ack() {
            if let Some(client) = self.clients.get(&MAIN) {
                client.acknowledge(id);
            }
        }
        while let Some(output) = pipeline.poll(now) {
            match output {
                Output::Stopped => return false,
                Output::Disk(job) => self.workers.start(job),
                Output::BusRequest(bus, order) => {
                    let ticket = order.ticket;
                    if !self.gateway.buses.request(&bus, order, now) {
                        pipeline.response(ticket, BusResponse::Unsent, now);
                    }
                }
                Output::Notice(notice) => {
                    self.gateway.commands.handle_result(&notice.1);
                    if let Some(home) = self.gateway.home.get() {
                        home.handle_result(&notice.1);
                    }
                    if let Some(site) = self.gateway.site.get() {
                        site.publish_result(&notice);
                    }
                }
                Output::Attempt(attempt) => self.attempt(attempt),
                Output::Uplink(id, action) => {
                    if !self.perform(id, action) {
                        self.clients.remove(&id);
                        pipeline.handle_uplink(id, Event::overflow(), now);
                    }
                }
            }
        }
        true
    }

    /// Ends the attempts that are still under way, and with them their programs.
    pub async fn finish(mut self) {
        self.attempts.shutdown().await;
    }

    fn attempt(&mut self, attempt: Attempt) {
        while self.attempts.try_join_next().is_some() {}
        let gateway = self.gateway.clone();
        self.attempts.spawn_local(async move {
            let outcome = match &attempt.consumer.action {
                consumer::Action::Http(webhook) => http::post(webhook, &attempt).await,
                consumer::Action::Exec(program) => exec::run(program, &attempt).await,
                consumer::Action::Set(set) => gateway.commands.attempt(set, &attempt).await,
                consumer::Action::Publish(topic) => {
                    site::publish(gateway.site.get(), topic, &attempt).await
                }
            };
            gateway.pipeline.update(|it| it.handle_outcome(attempt.ticket, outcome, clock::now()));
        });
    }

    /// False if the client did not take the action.
    fn perform(&mut self, id: ConnectionId, action: Action) -> bool {
        match action {
            Action::Connect { afresh } => self.connect(id, afresh),
            Action::Abort => drop(self.clients.remove(&id)),
            _ => return self.clients.get(&id).is_some_and(|client| client.perform(action)),
        }
        true
    }

    fn connect(&mut self, id: ConnectionId, afresh: bool) {
        let config = self.gateway.config();
        let Some(uplink) = &config.uplink else { return };
        let is_main = id == MAIN;
        let mut broker = uplink.broker.clone();
        if !is_main {
            broker.client_id = extra_client_id(uplink, id);
        }
        let will = is_main.then(|| Will {
            topic: Topics::new(&uplink.prefix, &config.gateway.id).status(),
            payload: status_payload(self.run, false, None),
            retain: uplink.retain,
        });
        let options = Options {
            broker,
            persistent: is_main && !afresh,
            will,
            max_incoming_bytes: MAX_INCOMING_BYTES,
            // A job stays with the broker until it is on the flash.
            manual_acks: is_main && config.manage.is_some(),
        };
        let gateway = self.gateway.clone();
        let report =
            move |event| gateway.pipeline.update(|it| it.handle_uplink(id, event, clock::now()));
        self.clients.insert(id, self.connector.connect(options, report));
    }
}
