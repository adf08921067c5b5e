//! Reads the gateway's id and the kind of payload from a topic.
//!
//! RabbitMQ takes a `.` in a topic for a `/`. There the gateway `home.42` publishes on
//! `ampgate/home.42/data/t`, and a subscriber gets `ampgate/home/42/data/t`. So
//! `ampgate/plant/data/data/t` may be the topic `t` of `plant.data`, or the topic `data.t` of
//! `plant`, and only the payload can tell.

use crate::model::CatalogHash;
use crate::wire::command::Encoding;

/// What a gateway's topic carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upstream {
    Data,
    Catalog,
    Status,
    /// What came of a command.
    Result(Encoding),
    JobResult,
}

/// A filter for the gateways that RabbitMQ hides from `prefix/+/data/#`, because a dot gives their
/// topics more levels. RabbitMQ reads `*.*` as any two levels. To other brokers it is a plain name,
/// so there the filter matches nothing, and the gateway `home` cannot pass for `home.42`.
pub fn dotted_ids_filter(prefix: &str) -> String {
    format!("{prefix}/+/*.*/#")
}

/// What follows the prefix in `topic`, if it has that prefix.
pub fn below_prefix<'a>(prefix: &str, topic: &'a str) -> Option<&'a str> {
    let rest = match topic.strip_prefix(prefix) {
        Some(rest) => rest,
        None => topic.strip_prefix(&prefix.replace('.', "/"))?,
    };
    rest.strip_prefix('/')
}

impl Upstream {
    /// The kind of a publish, and the gateways that may have sent it, the shortest id first. Only
    /// data can have more than one.
    pub fn classify(prefix: &str, topic: &str, payload: &[u8]) -> Option<(Self, Vec<String>)> {
        let levels: Vec<&str> = below_prefix(prefix, topic)?.split('/').collect();
        let mut senders = Vec::new();
        for id_levels in 1..levels.len() {
            let (id, tail) = levels.split_at(id_levels);
            match tail {
                ["data", ..] => senders.push(id.join(".")),
                // The id ends in `.catalog`.
                ["catalog", "data" | "status"] => {}
                ["catalog", hash] if senders.is_empty() || CatalogHash::parse(hash).is_some() => {
                    return Some((Self::Catalog, vec![id.join(".")]));
                }
                // A status is JSON, and no data payload starts with a brace.
                ["status"] if senders.is_empty() || payload.starts_with(b"{") => {
                    return Some((Self::Status, vec![id.join(".")]));
                }
                ["result"] if senders.is_empty() => {
                    return Some((Self::Result(Encoding::Protobuf), vec![id.join(".")]));
                }
                ["result", "json"] if senders.is_empty() => {
                    return Some((Self::Result(Encoding::Json), vec![id.join(".")]));
                }
                ["job", "result"] if senders.is_empty() => {
                    return Some((Self::JobResult, vec![id.join(".")]));
                }
                // These end in the names of devices and points, which could be any of the above.
                ["ha", "state" | "setting" | "set" | "online", ..] => break,
                _ => {}
            }
        }
        if senders.is_empty() { None } else { Some((Self::Data, senders)) }
    }

    /// The gateway and the kind of a topic that has only one meaning.
    #[cfg(test)]
    pub fn parse(prefix: &str, topic: &str) -> Option<(String, Self)> {
        let (kind, mut senders) = Self::classify(prefix, topic, &[])?;
        Some((senders.remove(0), kind))
    }
}

#[cfg(test)]
mod tests {
    use super::Upstream::{Catalog, Data, Status};
    use super::*;

    #[test]
    fn an_id_has_its_dots_whether_or_not_the_broker_keeps_them() {
        for (topic, payload, expected) in [
            ("a.b/home/data", "", Some((Data, "home"))),
            ("a.b/home/data/status", "", Some((Data, "home"))),
            ("a.b/home.42/catalog/1f", "", Some((Catalog, "home.42"))),
            ("a/b/home/42/catalog/1f", "", Some((Catalog, "home.42"))),
            ("a/b/10/0/0/7/data/cells/1", "", Some((Data, "10.0.0.7"))),
            ("a/b/home/ha/status", "{}", Some((Status, "home.ha"))),
            ("a/b/plant/data/status", "{}", Some((Status, "plant.data"))),
            ("a/b/plant/data/catalog/0123456789abcdef", "", Some((Catalog, "plant.data"))),
            ("a/b/plant/data/catalog/size", "", Some((Data, "plant"))),
            ("a/b/plant/data/data/t", "", Some((Data, "plant plant.data"))),
            ("a/b/plant/catalog/data", "", Some((Data, "plant.catalog"))),
            ("a/b/plant/catalog/status", "{}", Some((Status, "plant.catalog"))),
            ("a/b/home/42/result/json", "", Some((Upstream::Result(Encoding::Json), "home.42"))),
            ("a/b/home/result", "", Some((Upstream::Result(Encoding::Protobuf), "home"))),
            ("a/b/home/data/result", "", Some((Data, "home"))),
            ("a/b/home/42/request/catalog", "", None),
            ("a/b/home/ha/state/inverter/data/status", "", None),
            ("a.bc/home/data", "", None),
        ] {
            let found = Upstream::classify("a.b", topic, payload.as_bytes());
            assert_eq!(
                found.map(|(kind, senders)| (kind, senders.join(" "))),
                expected.map(|(kind, senders)| (kind, senders.to_owned())),
                "{topic}"
            );
        }
    }
}
