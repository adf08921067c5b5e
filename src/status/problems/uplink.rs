//! Problems of the connection to the broker.

use super::Problems;
use crate::mqtt::Outage;
use crate::observe::roughly;
use crate::status::{Status, UplinkStatus};

/// What a broker does during an outage, to follow its name in a sentence.
pub fn in_words(outage: Option<Outage>) -> &'static str {
    match outage {
        Some(Outage::Unreachable) | None => "cannot be reached",
        Some(Outage::Dropped) => "is no longer connected",
        Some(Outage::Refused) => "was reached, but a login or a certificate was refused",
        Some(Outage::BadFiles) => "is not tried, because a file cannot be used",
    }
}

impl Problems {
    fn in_connection(&mut self, uplink: &UplinkStatus) {
        let url = &uplink.url;
        if let Some(why) = &uplink.last_error {
            let next = match (uplink.outage, uplink.connections) {
                (Some(Outage::Refused), _) => {
                    "Compare the login and the certificates in [uplink] with what the broker expects, and reload."
                }
                (Some(Outage::BadFiles), _) => "Mend the file until `ampgate check` passes.",
                (_, 0) => {
                    "Check the board's network, and the url, the certificates and the login in [uplink]."
                }
                _ => "It has worked before, so check the board's network, and then the broker.",
            };
            let retry = match uplink.retry_seconds {
                Some(seconds) if seconds > 60.0 => {
                    format!("in {}, or at a reload", roughly(seconds))
                }
                Some(seconds) => format!("in {}", roughly(seconds.ceil())),
                None => "under way".to_owned(),
            };
            let state = in_words(uplink.outage);
            let what = format!("The broker at {url} {state}: {why}. The next try is {retry}.");
            self.error("uplink_down", what, next);
        } else if let Some(seconds) = uplink.stalled_seconds {
            self.error(
                "uplink_stalled",
                format!("The broker at {url} has acknowledged nothing for {}.", roughly(seconds)),
                "Check the board's network, and then the broker. The messages are kept, and the gateway connects anew after uplink.ack_timeout.",
            );
        } else if !uplink.connected && !uplink.budget.holds_connection {
            self.warning(
                "uplink_connecting",
                format!("The broker at {url} has not answered yet."),
                "Wait for this try to connect to end.",
            );
        }
    }

    pub(super) fn in_uplink(&mut self, uplink: &UplinkStatus, status: &Status) {
        self.in_connection(uplink);
        for topic in status.topics.iter().filter(|topic| topic.totals.refused) {
            self.error(
                "topic_refused",
                format!("The broker does not take the topic {}.", topic.list.name),
                "Allow this gateway to publish to it in the broker's access rules. Its messages are kept.",
            );
        }
        for topic in &uplink.refused_publishes {
            self.error(
                "topic_refused",
                format!("The broker does not take publishes to {topic}."),
                "Allow this gateway to publish to it in the broker's access rules.",
            );
        }
        if uplink.resend.limited {
            self.warning(
                "resend_limited",
                "Receivers have asked for more than may be sent again in a day, so the rest waits.".to_owned(),
                "Find out why the broker loses data or a receiver keeps asking, or raise uplink.resend_limit.",
            );
        }
        for filter in &uplink.refused_subscriptions {
            self.warning(
                "subscription_refused",
                format!("The broker refuses the subscription to {filter}, so nothing that is published there reaches this gateway."),
                "Allow this gateway to subscribe to it in the broker's access rules. Telemetry is not affected.",
            );
        }
    }
}
