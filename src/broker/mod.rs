//! A small MQTT 3.1.1 server, which `demo` uses as its upstream broker.
//!
//! It takes QoS 0 and 1, delivers at QoS 0, and has wildcards, retained messages and wills. It has
//! no sessions and no authentication, so it is only ever bound to loopback.

pub mod driver;
mod filter;

use std::collections::BTreeMap;

use rmqtt_codec::types::Publish;
use rmqtt_codec::v3::{ConnectAck, ConnectAckReason, LastWill, Packet, QoS, SubscribeReturnCode};

/// Beyond these, a subscription is refused and a message is passed on without being kept.
const MAX_FILTERS: usize = 64;
const MAX_RETAINED: usize = 1024;

/// Names a connection.
pub type ClientKey = u64;

#[derive(Default)]
struct Client {
    filters: Vec<String>,
    will: Option<LastWill>,
}

#[derive(Default)]
pub struct Broker {
    clients: BTreeMap<ClientKey, Client>,
    retained: BTreeMap<String, Publish>,
}

impl Broker {
    /// Returns false if the connection is to be closed. `send` takes what is to go out.
    pub fn handle_packet(
        &mut self,
        from: ClientKey,
        packet: Packet,
        send: &mut impl FnMut(ClientKey, Packet),
    ) -> bool {
        match (packet, self.clients.get_mut(&from)) {
            (Packet::Connect(connect), None) => {
                self.clients.insert(from, Client { filters: Vec::new(), will: connect.last_will });
                let return_code = ConnectAckReason::ConnectionAccepted;
                send(from, Packet::ConnectAck(ConnectAck { return_code, session_present: false }));
            }
            (Packet::Publish(publish), Some(_))
                if publish.qos != QoS::ExactlyOnce && filter::is_topic(&publish.topic) =>
            {
                let packet_id = publish.packet_id;
                self.distribute(*publish, send);
                if let Some(packet_id) = packet_id {
                    send(from, Packet::PublishAck { packet_id });
                }
            }
            (Packet::Subscribe { packet_id, topic_filters }, Some(client)) => {
                let before = client.filters.len();
                let subscribe = |(filter, _): &(_, QoS)| {
                    let filter: &str = AsRef::<str>::as_ref(filter);
                    if !filter::is_filter(filter) || client.filters.len() == MAX_FILTERS {
                        return SubscribeReturnCode::Failure;
                    }
                    client.filters.push(filter.to_owned());
                    SubscribeReturnCode::Success(QoS::AtMostOnce)
                };
                send(
                    from,
                    Packet::SubscribeAck {
                        packet_id,
                        status: topic_filters.iter().map(subscribe).collect(),
                    },
                );
                let retained = self
                    .retained
                    .values()
                    .filter(|publish| any_matches(&client.filters[before..], &publish.topic));
                retained.for_each(|publish| send(from, publish.clone().into()));
            }
            (Packet::Unsubscribe { packet_id, topic_filters }, Some(client)) => {
                client.filters.retain(|filter| topic_filters.iter().all(|gone| gone != filter));
                send(from, Packet::UnsubscribeAck { packet_id });
            }
            (Packet::PingRequest, Some(_)) => send(from, Packet::PingResponse),
            (Packet::Disconnect, Some(client)) => {
                client.will = None;
                return false;
            }
            _ => return false,
        }
        true
    }

    pub fn handle_closed(&mut self, key: ClientKey, send: &mut impl FnMut(ClientKey, Packet)) {
        if let Some(LastWill { qos, retain, topic, message }) =
            self.clients.remove(&key).and_then(|client| client.will)
        {
            let will = Publish {
                dup: false,
                retain,
                qos,
                topic,
                packet_id: None,
                payload: message,
                properties: None,
            };
            self.distribute(will, send);
        }
    }

    fn distribute(&mut self, publish: Publish, send: &mut impl FnMut(ClientKey, Packet)) {
        let publish = Publish { dup: false, qos: QoS::AtMostOnce, packet_id: None, ..publish };
        for (&key, _) in
            self.clients.iter().filter(|(_, client)| any_matches(&client.filters, &publish.topic))
        {
            send(key, Publish { retain: false, ..publish.clone() }.into());
        }
        if publish.retain {
            self.retained.remove(&*publish.topic);
            if !publish.payload.is_empty() && self.retained.len() < MAX_RETAINED {
                self.retained.insert(publish.topic.to_string(), publish);
            }
        }
    }
}

fn any_matches(filters: &[String], topic: &str) -> bool {
    filters.iter().any(|filter| filter::matches(filter, topic))
}
