//! The JSON on the `status` topic.

use bytes::Bytes;
use serde::Serialize;

use crate::model::RunId;

/// What a status says beside whether the gateway is online. A change is announced.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct StatusDetails {
    pub dead_letters: usize,
    /// The configuration's hash. Only a gateway with `[manage]` gives this and the problems.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub configuration: Option<String>,
    /// The names of the open problems.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problems: Option<Vec<String>>,
}

#[derive(Serialize)]
struct Payload<'a> {
    status: &'static str,
    run: String,
    version: &'static str,
    #[serde(flatten)]
    details: Option<&'a StatusDetails>,
}

/// The payload of a status. `details` is `None` for the will, which cannot know them.
pub fn status_payload(run: RunId, online: bool, details: Option<&StatusDetails>) -> Bytes {
    let status = if online { "online" } else { "offline" };
    let version = env!("CARGO_PKG_VERSION");
    super::json::to_bytes(&Payload { status, run: run.to_string(), version, details })
}
