//! The names of the MQTT topics, upstream and local.

use super::command::Encoding;
use crate::model::CatalogHash;

/// The first level of every topic, unless another is configured.
pub const DEFAULT_PREFIX: &str = "ampgate";

/// The topics of one gateway, or with `+` for its id, filters for all.
#[derive(Clone, Debug)]
pub struct Topics {
    root: String,
}

impl Topics {
    pub fn new(prefix: &str, gateway: &str) -> Self {
        Self { root: format!("{prefix}/{gateway}") }
    }

    /// `data/<topic>`, or `data` for what belongs to no single topic.
    pub fn data(&self, topic: Option<&str>) -> String {
        match topic {
            Some(topic) => [&self.root, "/data/", topic].concat(),
            None => [&self.root, "/data"].concat(),
        }
    }

    pub fn catalog(&self, hash: CatalogHash) -> String {
        format!("{}/catalog/{hash}", self.root)
    }

    pub fn catalog_request(&self) -> String {
        format!("{}/request/catalog", self.root)
    }

    pub fn resend_request(&self) -> String {
        format!("{}/request/resend", self.root)
    }

    pub fn command(&self, encoding: Encoding) -> String {
        format!("{}/command{}", self.root, ending(encoding))
    }

    pub fn result(&self, encoding: Encoding) -> String {
        format!("{}/result{}", self.root, ending(encoding))
    }

    pub fn job(&self) -> String {
        format!("{}/job", self.root)
    }

    pub fn job_result(&self) -> String {
        format!("{}/job/result", self.root)
    }

    pub fn status(&self) -> String {
        format!("{}/status", self.root)
    }

    /// The topic of a message's latest values on the local endpoint.
    pub fn live(&self, device: &str, message: &str) -> String {
        format!("{}/live/{device}/{message}", self.root)
    }

    /// What the topics for Home Assistant start with.
    pub fn home_assistant(&self) -> String {
        format!("{}/ha", self.root)
    }

    /// What a receiver subscribes to. Catalogs come first, so that retained ones precede data.
    pub fn filters(&self) -> [String; 3] {
        ["catalog/+", "status", "data/#"].map(|rest| format!("{}/{rest}", self.root))
    }
}

fn ending(encoding: Encoding) -> &'static str {
    if encoding == Encoding::Json { "/json" } else { "" }
}

/// The size of a QoS 1 PUBLISH packet in MQTT 3.1.1 (section 3.3). Version 5 adds one byte.
pub fn publish_packet_bytes(topic: &str, payload_bytes: usize) -> usize {
    let (topic_length, packet_id) = (2, 2);
    let rest = topic_length + topic.len() + packet_id + payload_bytes;
    1 + prost::length_delimiter_len(rest) + rest
}
