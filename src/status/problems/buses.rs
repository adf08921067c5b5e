//! Problems of buses.

use super::Problems;
use super::devices::{BUSY, DOCTOR};
use crate::field::doctor::list;
use crate::field::monitor::{BusStatus, DeviceState, DeviceStatus};

impl Problems {
    pub(super) fn on_bus(&mut self, bus: &BusStatus, devices: &[DeviceStatus]) {
        let name = &bus.name;
        let devices = || devices.iter().filter(|it| it.bus == *name);
        if let (Some(port), Some(why)) = (&bus.port, &bus.port_error) {
            let names = list(devices().map(|it| it.name.as_str()), ", ").unwrap_or_default();
            // All else on this bus follows from it.
            return self.error(
                "port_closed",
                format!(
                    "The bus {name} cannot use {port}: {why}. So nothing is heard from {names}."
                ),
                &format!("{} The gateway keeps trying.", port_advice(port)),
            );
        }
        let has_offline = devices().any(|it| it.state == DeviceState::Offline);
        for device in devices() {
            self.on_device(device, bus);
        }
        for error in &bus.errors {
            if error.is_error && error.ongoing && !(has_offline && error.kind == "timeouts") {
                let next = match &bus.port {
                    Some(_) if error.busy => BUSY,
                    Some(port) => {
                        &format!("{} If it lasts, {DOCTOR}", error_advice(&error.kind, port))
                    }
                    None => "Compare what the sensor publishes with its profile.",
                };
                let (count, kind, last) = (error.count, error.kind.replace('_', " "), &error.last);
                let what = format!("The bus {name} has had {count} {kind}. The last: {last}.");
                self.warning("bus_errors", what, next);
            }
        }
    }
}

fn port_advice(port: &str) -> &'static str {
    match port.split_once("://") {
        Some(("tcp" | "rtu+tcp", _)) => {
            "Check the host and the port, and that no other client holds the device's only connection."
        }
        Some(("can", _)) => {
            "Check that the interface is there and up: ip -details link show type can."
        }
        _ => "Check that the adapter is plugged in and that the bus's port names it.",
    }
}

/// Only damaged or lost bytes on a line of our own point to its wiring.
fn error_advice(kind: &str, port: &str) -> &'static str {
    match kind {
        "refusals" | "short_frames" | "unanswered_registers" => {
            "Check that the profile is this model's."
        }
        "late_replies" => "Raise the device's timeout.",
        "replies_from_other_units" => "Check the devices' addresses.",
        "unexpected_replies" => "Check the profile, and that no other client shares the line.",
        _ if port.starts_with("tcp://") => {
            "Check the network, and the device's address and timeout."
        }
        "timeouts" => {
            "Check that the profile is this model's, the device's timeout, and the wiring."
        }
        _ => "Check the wiring and the termination.",
    }
}
