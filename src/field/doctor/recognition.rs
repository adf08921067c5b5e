//! Tells which built-in protocol some bytes are, for a device that its own profile cannot read.

use std::path::Path;
use std::sync::Arc;

use super::{Evidence, Finding};
use crate::config::{Bus, Device, Port};
use crate::field;
use crate::model::Uptime;
use crate::profile;

/// The profiles whose frames no other device has, each with what to call its device.
const KNOWN: [(&str, &str); 4] = [
    ("vedirect", "a Victron device on VE.Direct"),
    ("dsmr", "a smart meter's P1 port"),
    ("jk-pb", "a JK inverter BMS"),
    ("jk", "a JK BMS"),
];

/// A device that has been recognised by its bytes.
pub struct Recognised {
    profile: &'static str,
    kind: &'static str,
    has_master: bool,
}

/// A device of a built-in profile, with its default settings.
pub fn built_in_device(name: &str) -> Option<Device> {
    Some(Device::new(name, Arc::new(profile::load(name, Path::new("")).ok()?)))
}

impl Recognised {
    /// The protocol of `bytes`, if it is a known one.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bus = Bus::new("", Port::Serial("".into()), None);
        KNOWN.into_iter().filter(|_| !bytes.is_empty()).find_map(|(profile, kind)| {
            let other = built_in_device(profile)?;
            let mut evidence = Evidence::default();
            field::bus_protocol(&bus, &[(0, other)])?.handle_bytes(
                bytes,
                Uptime::ZERO,
                &mut evidence,
            );
            // A JK's own request may only be the echo of our probe.
            let has_master = profile == "jk-pb" && evidence.has_other_master();
            let is_heard = evidence.messages > 0 || evidence.other_unit().is_some();
            (is_heard || has_master).then_some(Self { profile, kind, has_master })
        })
    }

    /// Whether that is the protocol of `device` anyway.
    pub fn is_read_by(&self, device: &Device) -> bool {
        built_in_device(self.profile)
            .is_some_and(|it| it.profile.protocol == device.profile.protocol)
    }

    /// It was heard with the settings of `bus`. Without a profile, nothing is wrong with that.
    pub fn finding(&self, bus: &Bus, has_profile: bool) -> Finding {
        let Self { profile, kind, has_master } = self;
        let mut next = vec![format!(
            "Set profile = \"{profile}\" for the device, or give --profile {profile}."
        )];
        if matches!(bus.port, Port::Serial(_)) {
            next.push(format!("It was heard with {}.", Finding::settings(bus)));
        }
        if *has_master {
            next.push("The battery at address 0 is the master, so set listen_only = true, and give each battery a device with its address.".into());
        }
        let name = if has_profile { "other-profile" } else { "ok" };
        Finding::new(name, format!("The line works, and this is {kind}."), next.join(" "))
    }
}
