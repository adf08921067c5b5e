//! Joins the uplink to the rest: messages and commands' results go up, and commands come down.

use super::Pipeline;
use crate::config::Config;
use crate::control::Source;
use crate::model::Uptime;
use crate::uplink::{
    Action, ConnectionId, Connections, Context, Event, HeldResult, MAIN, Progress, ResultOf,
};
use crate::wire::command::Encoding;

impl Pipeline {
    /// Takes an event of one of the uplink's MQTT connections, such as an acknowledgement.
    pub fn handle_uplink(&mut self, connection: ConnectionId, mut event: Event, now: Uptime) {
        let Some(uplink) = &mut self.uplink else { return };
        uplink.main.restore_topic(&mut event);
        match &event {
            // An empty payload is how a retained job is cleared.
            Event::Received { topic, payload, packet_id, .. }
                if self.takes_jobs && *topic == uplink.main.topics().job() =>
            {
                self.job_inbox.receive((!payload.is_empty()).then_some(payload), *packet_id)
            }
            Event::Received { topic, payload, retained, packet_id } => {
                self.job_inbox.receive(None, *packet_id);
                if let Some(count) = &mut self.own_results {
                    *count += u64::from(!retained && *topic == uplink.main.topics().job_result());
                }
                let is_on =
                    |source: &Source| *topic == uplink.main.topics().command(source.encoding());
                match [Source::Uplink, Source::UplinkJson].into_iter().find(is_on) {
                    Some(source) => self.control.receive(payload, source, *retained, now),
                    None => self.control.forward(topic, payload, now),
                }
            }
            Event::Connected(connack) if connection == MAIN => {
                self.meter.connected(connack, Progress::of(&self.ledger, now))
            }
            Event::Handshake { bytes } => self.meter.handshake_bytes += bytes,
            Event::Oversized => self.control.ignore("it is too large", now),
            _ => {}
        }
        let mut cx = Context::new(&mut self.outbox, &mut self.ledger);
        uplink.handle_event(connection, event, &mut cx, now);
    }

    /// Takes the IP bytes that the uplink's connections have cost since the last call.
    pub fn handle_traffic(&mut self, ip_bytes: u64) {
        self.meter.ip_bytes += ip_bytes;
        self.outbox.budget.count(ip_bytes);
    }

    /// Lets the uplink pull its next publish from the outbox, if it has room for one.
    pub(super) fn poll_uplink(&mut self, now: Uptime) -> Option<(ConnectionId, Action)> {
        let uplink = self.uplink.as_mut()?;
        uplink.main.status_details().dead_letters = self.consumers.dead_count();
        let mut cx = Context::new(&mut self.outbox, &mut self.ledger);
        let (connection, action) = uplink.poll(&mut cx, now)?;
        if connection == MAIN && matches!(action, Action::Connect { .. }) {
            self.job_inbox.connection_ended();
        }
        self.meter.count(&action, self.clock(now).unix_ms);
        Some((connection, action))
    }

    /// Subscribes to the commands, to any jobs, and to the topics that are forwarded to devices.
    pub(super) fn subscribe(&mut self, config: &Config) {
        self.takes_jobs = config.manage.is_some();
        let Some(Connections { main, .. }) = &mut self.uplink else { return };
        let commands = [Encoding::Protobuf, Encoding::Json].map(|it| main.topics().command(it));
        let jobs = self.takes_jobs.then(|| main.topics().job());
        let own_results = self.own_results.map(|_| main.topics().job_result());
        let forwarded = self.control.subscribed_topics().map(str::to_owned);
        main.subscribe(forwarded.chain(commands).chain(jobs).chain(own_results));

        let details = main.status_details();
        details.configuration = self.takes_jobs.then(|| config.hash.clone());
        details.problems = self.takes_jobs.then(|| details.problems.take().unwrap_or_default());
    }

    /// Gives the uplink the next command's result, once the broker has the one before.
    pub(super) fn forward_result(&mut self, now: Uptime) {
        let Some(Connections { main, .. }) = &mut self.uplink else { return };
        let Some(was_taken) = main.poll_result() else { return };
        if was_taken {
            self.control.confirm_result(now);
        }
        if let Some((source, result)) = self.control.next_result(now) {
            let encoding = source.encoding();
            let (topic, payload) = (main.topics().result(encoding), encoding.result(&result));
            main.send_result(ResultOf::Command, HeldResult { topic, payload, retain: false });
        }
    }

    /// Lets a harness stand in for the uplink's connections.
    #[cfg(any(test, fuzzing))]
    pub fn uplink_context(&mut self) -> Context<'_> {
        Context::new(&mut self.outbox, &mut self.ledger)
    }
}
