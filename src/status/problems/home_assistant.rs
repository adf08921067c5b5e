//! Problems of the connection to Home Assistant's broker.

use super::Problems;
use super::uplink::in_words;
use crate::status::Status;

impl Problems {
    pub(super) fn in_home_assistant(&mut self, status: &Status) {
        let Some(home) = &status.home_assistant else { return };
        if let Some(why) = &home.error {
            self.error(
                "home_assistant_down",
                format!("Home Assistant's broker {}: {why}.", in_words(home.outage)),
                "Check that it runs, and the url and the login in [home_assistant].",
            );
        }
        for filter in &home.refused_subscriptions {
            let cost = if filter.ends_with("/status") {
                "entities are not announced again when Home Assistant restarts"
            } else {
                "Home Assistant cannot set points"
            };
            self.warning(
                "home_assistant_refused",
                format!("Home Assistant's broker refuses the subscription to {filter}, so {cost}."),
                "Allow this gateway to subscribe to it in that broker's access rules.",
            );
        }
        if let Some(refused) = &home.refused_publishes {
            self.error(
                "home_assistant_refused",
                format!(
                    "Home Assistant's broker refuses publishes on {} topics, such as {} ({}).",
                    refused.topics, refused.first, refused.reason
                ),
                "Allow this gateway to publish there in that broker's access rules.",
            );
        }
    }
}
