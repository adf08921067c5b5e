//! The status in Prometheus's text format, version 0.0.4. The names are kept for ever.

use std::fmt::Write;

use super::{BudgetState, BudgetStatus, Severity, Status, UplinkStatus};
use crate::field::monitor::{DeviceState, DeviceStatus};
use crate::observe::QueueStatus;
use crate::site::{LocalStatus, SiteStatus};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The body of `/metrics`.
pub fn render(status: &Status) -> String {
    let mut text = Text::default();
    text.gateway(status);
    text.queues(&status.queues);
    text.field(status);
    text.consumers(status);
    text.commands(status);
    status.uplink.iter().for_each(|uplink| text.uplink(uplink));
    status.local.iter().for_each(|local| text.local(local));
    status.site.iter().for_each(|site| text.site(site));
    if let Some(manage) = &status.manage {
        text.family("jobs_refused_total", "Payloads that were not taken as jobs.")
            .is(manage.refused as f64);
    }
    text.out
}

/// The text so far. [`family`](Self::family) names a metric, and the samples that follow are its.
#[derive(Default)]
pub struct Text {
    pub out: String,
    /// The name and the help text of the current metric.
    family: (&'static str, &'static str),
    /// Whether its header is written. A metric without samples gets none.
    is_begun: bool,
}

/// The format.
impl Text {
    /// A name that ends in `_total` is a counter, and any other a gauge.
    pub fn family(&mut self, name: &'static str, help: &'static str) -> &mut Self {
        self.family = (name, help);
        self.is_begun = false;
        self
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: f64) -> &mut Self {
        let (out, (name, help)) = (&mut self.out, self.family);
        // A `String` takes every write.
        if !std::mem::replace(&mut self.is_begun, true) {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(out, "# HELP ampgate_{name} {help}\n# TYPE ampgate_{name} {kind}");
        }
        let _ = write!(out, "ampgate_{name}");
        for (index, (key, text)) in labels.iter().enumerate() {
            let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let _ = write!(out, "{}{key}=\"{text}\"", if index == 0 { '{' } else { ',' });
        }
        let _ = writeln!(out, "{} {value}", if labels.is_empty() { "" } else { "}" });
        self
    }

    /// Writes the only sample of a metric that has no labels.
    pub fn is(&mut self, value: f64) {
        self.sample(&[], value);
    }

    /// A sample for each value of one label.
    fn by<'a>(&mut self, key: &str, samples: impl IntoIterator<Item = (&'a str, f64)>) {
        for (text, value) in samples {
            self.sample(&[(key, text)], value);
        }
    }
}

/// The metrics.
impl Text {
    fn gateway(&mut self, status: &Status) {
        let Status { gateway, version, spool, .. } = status;
        self.family("info", "The gateway's id and version.")
            .sample(&[("gateway", gateway), ("version", version)], 1.0);
        self.family("uptime_seconds", "Time since the start.").is(status.uptime_seconds as f64);
        self.family("healthy", "Whether /healthz passes.").is(status.faults.is_empty().into());
        let problems =
            |severity| status.problems.iter().filter(|it| it.severity == severity).count() as f64;
        self.family("problems", "What the status page lists as wrong.").by(
            "severity",
            [("error", problems(Severity::Error)), ("warning", problems(Severity::Warning))],
        );
        self.family("clock_trusted", "Whether the clock is set.").is(status.time_trusted.into());
        self.family("spool_used_bytes", "The spool's size, without what is only kept.")
            .is(spool.used_bytes as f64);
        self.family("spool_kept_bytes", "Delivered data that is kept.").is(spool.kept_bytes as f64);
        self.family("spool_max_bytes", "The spool's cap.").is(spool.max_bytes as f64);
        self.family("spool_syncs_total", "Requests for a sync that were met.")
            .is(spool.syncs as f64);
        self.family("spool_deferred_messages_total", "Left to the spool by a queue in memory.")
            .is(spool.deferred as f64);
        self.family("early_flushes_total", "Lists flushed because their pool was full.")
            .is(status.early_flushes as f64);
        if let Some(http) = &status.http {
            self.family("http_requests_total", "HTTP requests.").is(http.requests as f64);
            self.family("http_refused_total", "Requests with a wrong password or host.")
                .is(http.refused as f64);
            self.family("http_cut_off_total", "Connections that were slow, malformed or too many.")
                .is(http.cut_off as f64);
        }
    }

    fn queues(&mut self, queues: &[QueueStatus]) {
        let mut family = |name, help, figure: fn(&QueueStatus) -> f64| {
            self.family(name, help);
            for queue in queues {
                let value = figure(queue);
                match &queue.name {
                    Some(name) => self.sample(&[("queue", &queue.queue), ("name", name)], value),
                    None => self.sample(&[("queue", &queue.queue)], value),
                };
            }
        };
        family("queue_depth", "Entries that wait.", |it| it.depth as f64);
        family("queue_dropped_total", "Entries dropped for good.", |it| it.dropped as f64);
        family("queue_oldest_seconds", "How long the oldest entry has waited.", |it| {
            it.oldest_seconds
        });
    }

    fn field(&mut self, Status { buses, devices, topics, power, .. }: &Status) {
        self.family("bus_up", "Whether the bus's port is open.")
            .by("bus", buses.iter().map(|it| (&*it.name, it.port_error.is_none().into())));
        self.family("bus_errors_total", "What went wrong on a bus, by kind.");
        for bus in buses {
            // From zero, or a rate would miss the first of each kind.
            for kind in crate::field::fault_kinds() {
                let count = bus.errors.iter().find(|it| it.kind == kind).map_or(0, |it| it.count);
                self.sample(&[("bus", &bus.name), ("kind", &kind)], count as f64);
            }
        }
        self.family("device_up", "Whether the device is online.").by(
            "device",
            devices.iter().map(|it| (&*it.name, (it.state == DeviceState::Online).into())),
        );
        self.family("device_alarms", "The alarms and warnings that the device has raised.")
            .by("device", devices.iter().map(|it| (&*it.name, it.alarms.len() as f64)));
        let stale = |it: &DeviceStatus| it.values.iter().filter(|last| last.stale).count() as f64;
        self.family("device_stale_values", "The values that the device no longer reports.")
            .by("device", devices.iter().map(|it| (&*it.name, stale(it))));
        self.family("device_messages_total", "Messages heard from the device.")
            .by("device", devices.iter().map(|it| (&*it.name, it.messages as f64)));
        self.family("device_silent_seconds", "Time since the device was last heard.")
            .by("device", devices.iter().filter_map(|it| Some((&*it.name, it.silent_seconds?))));
        self.family("topic_messages_total", "Messages numbered on the topic.")
            .by("topic", topics.iter().map(|it| (&*it.list.name, it.totals.received as f64)));
        self.family("topic_backlog_messages", "Messages of the topic that the uplink owes.")
            .by("topic", topics.iter().map(|it| (&*it.list.name, it.totals.backlog as f64)));
        let flows = [
            ("pv", power.pv),
            ("battery", power.battery),
            ("grid", power.grid),
            ("load", power.load),
        ];
        self.family("power_watts", "Positive while charging, and on import.")
            .by("flow", flows.into_iter().filter_map(|(flow, watts)| Some((flow, watts?))));
        if let Some(soc) = power.soc {
            self.family("battery_charge_ratio", "The state of charge.").is(soc / 100.0);
        }
    }

    fn uplink(&mut self, uplink: &UplinkStatus) {
        self.family("uplink_up", "Whether the broker is connected.").is(uplink.connected.into());
        self.family("uplink_stalled", "Whether the connected broker has stopped acknowledging.")
            .is(uplink.stalled_seconds.is_some().into());
        self.family("uplink_overdue_messages", "The backlog, without what waits for its batch.")
            .is(uplink.overdue as f64);
        self.family("uplink_lanes", "Further connections that are open.").is(uplink.lanes as f64);
        self.family("uplink_connections_total", "Connections made.").is(uplink.connections as f64);
        self.family("uplink_delivered_messages_total", "Acknowledged by the broker.")
            .is(uplink.delivered as f64);
        let resend = &uplink.resend;
        self.family("resend_requests_total", "Requests to resend.").is(resend.requests as f64);
        self.family("resend_refused_total", "Those refused, in whole or in part.")
            .is(resend.refused as f64);
        self.family("resend_waiting_messages", "Yet to be sent again.").is(resend.waiting as f64);
        self.family("resend_sent_messages_total", "Sent again.").is(resend.sent as f64);
        self.family("resend_gone_messages_total", "Asked for, and not kept.")
            .is(resend.gone as f64);
        self.family("resend_bytes_total", "What counts against the limit.").is(resend.bytes as f64);
        self.family("uplink_publishes_total", "MQTT publishes.").is(uplink.publishes as f64);
        self.family("uplink_sent_bytes_total", "Their size, without TLS and TCP/IP.")
            .is(uplink.sent_bytes as f64);
        self.family("uplink_handshake_bytes_total", "What the tries to connect have cost.")
            .is(uplink.handshake_bytes as f64);
        self.family("uplink_ip_bytes_total", "All that the uplink has cost, both ways.")
            .is(uplink.ip_bytes as f64);
        if let Some(seconds) = uplink.drain_seconds {
            self.family("uplink_drain_seconds", "Time until the backlog is gone.").is(seconds);
        }
        self.budget(&uplink.budget);
    }

    fn budget(&mut self, budget: &BudgetStatus) {
        for (name, help, figure) in [
            ("budget_used_bytes", "This month's IP bytes, both ways.", Some(budget.used_bytes)),
            ("budget_limit_bytes", "What a month may cost.", budget.limit_bytes),
            ("budget_pace_bytes", "What may have been used by now.", budget.pace_bytes),
            ("budget_forecast_bytes", "What the month will have cost.", budget.forecast_bytes),
            ("budget_renews_seconds", "Time until the next month.", Some(budget.renews_seconds)),
        ] {
            if let Some(figure) = figure {
                self.family(name, help).is(figure as f64);
            }
        }
        let holds = [
            ("backlog", budget.holds_backlog),
            ("interval", budget.state >= BudgetState::Stretching),
            ("fresh", budget.state >= BudgetState::Holding),
            ("connection", budget.holds_connection),
        ];
        self.family("budget_holding", "Whether the budget holds this back.")
            .by("what", holds.map(|(what, is_held)| (what, is_held.into())));
    }

    fn consumers(&mut self, Status { consumers, .. }: &Status) {
        self.family("consumer_up", "Whether the consumer is available.")
            .by("consumer", consumers.iter().map(|it| (&*it.name, it.available.into())));
        self.family("consumer_deliveries", "Deliveries under way, by state.");
        for it in consumers {
            for (state, count) in
                [("in_flight", it.in_flight), ("waiting", it.waiting), ("set_aside", it.set_aside)]
            {
                self.sample(&[("consumer", &it.name), ("state", state)], count as f64);
            }
        }
        self.family("consumer_outcomes_total", "Deliveries, by outcome.");
        for it in consumers {
            for (outcome, count) in [
                ("done", it.done),
                ("retried", it.retried),
                ("delayed", it.delayed),
                ("dead", it.dead),
            ] {
                self.sample(&[("consumer", &it.name), ("outcome", outcome)], count as f64);
            }
        }
        self.family("consumer_lane_depth", "Deliveries that a lane holds.");
        for it in consumers {
            for (&depth, lane) in it.lanes.iter().zip(1_u32..) {
                self.sample(&[("consumer", &it.name), ("lane", &lane.to_string())], depth as f64);
            }
        }
    }

    fn commands(&mut self, Status { commands: it, duplicates, .. }: &Status) {
        let outcomes = [
            ("applied", it.applied),
            ("rejected", it.rejected),
            ("expired", it.expired),
            ("failed", it.failed),
            ("reverted", it.reverted),
            ("scheduled", it.scheduled),
            ("repeated", it.repeated),
            ("malformed", it.malformed),
        ];
        self.family("commands_total", "Commands, by outcome.")
            .by("outcome", outcomes.map(to_float));
        self.family("holds", "Set-points that are held, or due to be let go.")
            .is(it.holds.len() as f64);
        let Some(it) = duplicates else { return };
        let outcomes = [
            ("won", it.won),
            ("dropped", it.dropped),
            ("unanswered", it.unanswered),
            ("taken_over", it.taken_over),
        ];
        self.family("shared_messages_total", "Messages of shared devices, by outcome.")
            .by("outcome", outcomes.map(to_float));
    }

    fn local(&mut self, LocalStatus { broker, .. }: &LocalStatus) {
        let counters = &broker.counters;
        self.family("local_clients", "Connected clients.").is(broker.clients as f64);
        self.family("local_sessions", "Sessions.").is(broker.sessions as f64);
        self.family("local_subscriptions", "Subscriptions.").is(broker.subscriptions as f64);
        self.family("local_queued_bytes", "What waits in all sessions.")
            .is(broker.queued_bytes as f64);
        self.family("local_retained_bytes", "Retained messages.").is(broker.retained_bytes as f64);
        self.family("local_connections_total", "Connections.").is(counters.connections as f64);
        self.family("local_publishes_total", "Publishes.").is(counters.published as f64);
        let refusals = [
            ("connection", counters.refused_connections),
            ("publish", counters.refused_publishes),
            ("subscription", counters.refused_subscriptions),
            ("retain", counters.not_retained),
            ("packet", counters.protocol_errors),
        ];
        self.family("local_refused_total", "What the endpoint refused.")
            .by("kind", refusals.map(to_float));
    }

    fn site(&mut self, site: &SiteStatus) {
        self.family("site_has_majority", "Whether most gateways are connected.")
            .is(site.has_majority.into());
        self.family("site_member_up", "Whether that gateway is connected.")
            .by("member", site.members.iter().map(|it| (&*it.gateway, it.connected.into())));
        self.family("site_unsent_bytes", "What waits on the link to that gateway.")
            .by("member", site.members.iter().map(|it| (&*it.gateway, it.unsent_bytes as f64)));
        let led = |name: &String| {
            site.groups.iter().filter(|it| it.leader.as_ref() == Some(name)).count()
        };
        self.family("site_groups_led", "Raft groups that the gateway leads.")
            .by("member", site.members.iter().map(|it| (&*it.gateway, led(&it.gateway) as f64)));
        self.family("site_forwarded_total", "Publishes sent to other gateways.")
            .is(site.forwarded as f64);
    }
}

fn to_float((label, count): (&str, u64)) -> (&str, f64) {
    (label, count as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        let mut text = Text::default();
        text.family("unused", "Has no sample.");
        text.family("x_total", "Help.").by("k", [("a\"} 1\nb\\", 2.0)]);
        let head = "# HELP ampgate_x_total Help.\n# TYPE ampgate_x_total counter\n";
        assert_eq!(text.out, format!("{head}{}\n", r#"ampgate_x_total{k="a\"} 1\nb\\"} 2"#));
    }
}
