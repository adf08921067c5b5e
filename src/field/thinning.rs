//! Holds back messages that say nothing new.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Fault, Heard, Origin, Sink};
use crate::config::Device;
use crate::config::profile::Profile;
use crate::model::{Point, Uptime, Values};

/// Passes an `on_change` message on only when it differs from its last one.
pub struct Thinning<S> {
    profiles: BTreeMap<usize, Arc<Profile>>,
    last: BTreeMap<Origin, Values>,
    pub sink: S,
}

impl<S> Thinning<S> {
    pub fn new(devices: &[(usize, Device)], sink: S) -> Self {
        let profiles =
            devices.iter().map(|(index, device)| (*index, device.profile.clone())).collect();
        Self { profiles, last: BTreeMap::new(), sink }
    }
}

impl<S: Sink> Sink for Thinning<S> {
    fn message(&mut self, heard: Heard<'_>, now: Uptime) {
        let Origin { device, message, .. } = heard.origin;
        if self.profiles.get(&device).is_some_and(|profile| profile.messages[message].on_change) {
            let last = self.last.entry(heard.origin).or_default();
            if last == heard.values {
                return;
            }
            last.clone_from(heard.values);
        }
        self.sink.message(heard, now);
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.sink.fault(fault, now);
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.sink.expect(origin, points);
    }
}
