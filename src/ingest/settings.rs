//! What an `ingest` process is to do, and which part of the fleet is its own.

use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use super::content::Publish;
use super::postgres::Dsn;
use crate::config::Broker;
use crate::receive::{below_prefix, dotted_ids_filter};
use crate::wire::Topics;
use crate::wire::command::Encoding;

pub struct Settings {
    pub broker: Broker,
    /// The user has chosen `broker.client_id`. Otherwise the database gives each process one.
    pub has_client_id: bool,
    pub prefix: String,
    /// The only gateway to listen to.
    pub gateway: Option<String>,
    pub share: Share,
    pub dsn: Dsn,
    pub retention: Option<Duration>,
    /// Where to serve metrics and health.
    pub http: Option<SocketAddr>,
}

/// How processes divide the fleet's publishes among them.
pub enum Share {
    /// This one takes them all.
    All,
    /// The broker divides them, by a shared subscription of this name.
    Group(String),
    /// Each process gets them all, and stores those of its own gateways.
    Shard(Shard),
}

/// One of several parts of the fleet. A hash of its id decides which part a gateway is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    remainder: u32,
    count: u32,
}

impl Shard {
    fn has(self, gateway: &str) -> bool {
        crc32fast::hash(gateway.as_bytes()) % self.count == self.remainder
    }
}

/// Shards may be counted from 0 or from 1, so `0/3` and `3/3` are the same.
impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |digits: &str| digits.trim().parse::<u32>().ok();
        match text.split_once('/').and_then(|(index, count)| number(index).zip(number(count))) {
            Some((index, count @ 1..)) if index <= count => {
                Ok(Self { remainder: index % count, count })
            }
            _ => Err("expected K/N for the Kth of N shards, such as 1/3"),
        }
    }
}

impl Settings {
    /// The filter that brings the readings. Without it there is nothing to do.
    pub fn data_filter(&self) -> String {
        let [_, _, data] = self.topics().filters();
        self.shared(data)
    }

    /// Catalogs and statuses are not shared, because a shared subscription gets nothing that is
    /// retained, and would not keep a gateway's statuses in order.
    pub fn filters(&self) -> Vec<String> {
        let topics = self.topics();
        let [catalogs, statuses, _] = topics.filters();
        let mut filters = vec![catalogs, statuses, self.data_filter()];
        filters
            .extend([Encoding::Protobuf, Encoding::Json].map(|it| self.shared(topics.result(it))));
        filters.push(self.shared(topics.job_result()));
        // It is for RabbitMQ, which has no shared subscriptions.
        if self.gateway.is_none() && !matches!(self.share, Share::Group(_)) {
            filters.push(dotted_ids_filter(&self.prefix));
        }
        filters
    }

    /// Whether this process is to store `publish`.
    pub fn takes(&self, publish: &Publish) -> bool {
        match publish.gateway() {
            // A session outlives its filters. What it brings of another prefix is set aside.
            None => below_prefix(&self.prefix, &publish.topic).is_none(),
            // Any shard may be the one that has asked for a catalog.
            Some(gateway) => publish.is_catalog() || self.stores(gateway),
        }
    }

    /// Whether `gateway` is in this process's part of the fleet.
    pub fn stores(&self, gateway: &str) -> bool {
        match &self.share {
            Share::Shard(shard) => shard.has(gateway),
            _ => true,
        }
    }

    /// Equal for the processes that listen to the same gateways, in whatever shares.
    pub fn scope(&self) -> String {
        format!("{}/{}", self.prefix, self.gateway.as_deref().unwrap_or("+"))
    }

    /// Equal for the processes that can take each other's place.
    pub fn role(&self) -> String {
        match &self.share {
            Share::All => self.scope(),
            Share::Group(name) => format!("{} group {name}", self.scope()),
            Share::Shard(Shard { remainder, count }) => {
                format!("{} shard {remainder}/{count}", self.scope())
            }
        }
    }

    /// The client id of the process that has `number` in this role, at the database `installation`.
    pub fn client_id(&self, installation: &str, number: u32) -> String {
        if self.has_client_id {
            return self.broker.client_id.clone();
        }
        let checksum = crc32fast::hash(format!("{installation} {}", self.role()).as_bytes());
        format!("ampgate-ingest-{checksum:08x}-{number}")
    }

    fn topics(&self) -> Topics {
        Topics::new(&self.prefix, self.gateway.as_deref().unwrap_or("+"))
    }

    fn shared(&self, filter: String) -> String {
        match &self.share {
            Share::Group(name) => format!("$share/{name}/{filter}"),
            _ => filter,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_have_each_gateway_once_whether_they_count_from_0_or_from_1() {
        for names in [["0/3", "1/3", "2/3"], ["1/3", "2/3", "3/3"]] {
            let shards = names.map(|name| name.parse::<Shard>().unwrap());
            let gateways = || (0..300).map(|number| format!("home-{number}"));
            assert!(gateways().all(|id| shards.iter().filter(|it| it.has(&id)).count() == 1));
            assert!(shards.iter().all(|shard| gateways().filter(|id| shard.has(id)).count() > 70));
        }
        for wrong in ["", "1", "4/3", "0/0", "-1/3", "1/3/5"] {
            assert!(wrong.parse::<Shard>().is_err(), "{wrong}");
        }
    }
}
