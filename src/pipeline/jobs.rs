//! What jobs need of the pipeline: their way down and up the uplink, and a trial that loses nothing.

use bytes::Bytes;

use super::Pipeline;
use crate::config::Config;
use crate::model::Uptime;
use crate::uplink::budget::BudgetStatus;
use crate::uplink::{HeldResult, JobInbox, ResultOf};

impl Pipeline {
    pub fn job_inbox(&mut self) -> &mut JobInbox {
        &mut self.job_inbox
    }

    /// Whether the broker has the last payload that [`Self::send_job_result`] was given.
    pub fn has_sent_job_result(&self) -> bool {
        self.uplink.as_ref().is_some_and(|it| it.main.has_sent(ResultOf::Job))
    }

    /// Call it only when [`Self::has_sent_job_result`]. The payload outlasts a lost connection.
    pub fn send_job_result(&mut self, payload: Bytes, retain: bool) {
        if let Some(uplink) = &mut self.uplink {
            let topic = uplink.main.topics().job_result();
            uplink.main.send_result(ResultOf::Job, HeldResult { topic, payload, retain });
        }
    }

    /// The largest payload that the broker is known or expected to take.
    pub fn max_payload_bytes(&self) -> usize {
        self.uplink.as_ref().map_or(0, |uplink| uplink.main.max_payload_bytes())
    }

    /// Whether there is a connection on which the broker has granted the subscription to jobs.
    pub fn hears_jobs(&self) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| {
            let main = &uplink.main;
            main.is_up() && main.supervisor.subscriptions.is_granted(&main.topics().job())
        })
    }

    /// The version of MQTT, while there is a connection.
    pub fn mqtt_version(&self) -> Option<&'static str> {
        self.uplink.as_ref()?.main.version()
    }

    /// Subscribes to the gateway's own `job/result`, or ends that.
    pub fn hear_own_results(&mut self, is_wanted: bool, config: &Config) {
        self.own_results = is_wanted.then_some(0);
        self.subscribe(config);
    }

    /// How many publishes have come back, once the broker has granted that subscription.
    pub fn own_results_heard(&self) -> Option<u64> {
        let main = &self.uplink.as_ref()?.main;
        let is_granted = main.supervisor.subscriptions.is_granted(&main.topics().job_result());
        if is_granted { self.own_results } else { None }
    }

    pub fn budget(&mut self, now: Uptime) -> BudgetStatus {
        self.outbox.pace(&self.ledger, now);
        self.outbox.budget.status(false, false)
    }

    /// Names the open problems in the uplink's status.
    pub fn announce_problems(&mut self, names: Vec<String>) {
        if let Some(uplink) = &mut self.uplink {
            uplink.main.status_details().problems = Some(names);
        }
    }

    /// On trial, a consumer that [`Self::configure`] removes keeps its backlog. The first
    /// `configure` after the trial gives that up, or hands it back.
    pub fn set_trial(&mut self, is_trial: bool) {
        self.ledger.is_trial = is_trial;
    }
}
