//! Home Assistant's part of the gateway's status.

use serde::{Deserialize, Serialize};

use crate::mqtt::Outage;

/// How the bridge is doing. `ampgate status --json` prints this, so its names are kept for ever.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HomeAssistantStatus {
    /// Whether it is connected to its broker. Always true on the local endpoint.
    pub connected: bool,
    /// Why it is not connected.
    pub error: Option<String>,
    /// The kind of `error`.
    pub outage: Option<Outage>,
    /// The announcements and states that are yet to be published.
    pub waiting: usize,
    /// The filters that its broker refuses.
    pub refused_subscriptions: Vec<String>,
    pub refused_publishes: Option<RefusedPublish>,
}

/// The topics whose last publish the broker refused. Only MQTT 5 can tell.
#[derive(Debug, Serialize, Deserialize)]
pub struct RefusedPublish {
    pub topics: usize,
    /// One of them, and the broker's reason for it.
    pub first: String,
    pub reason: String,
}
