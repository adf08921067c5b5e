//! The last values of each device on a bus, and the bus's faults. Values stay packed until someone
//! asks. The statuses are printed as JSON, so their names are kept for ever.

mod alarms;
mod device;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;
use std::io;

pub use alarms::RaisedAlarm;
use device::DeviceRecord;
pub use device::{DeviceState, DeviceStatus, TopicOf};
use serde::{Deserialize, Serialize};
pub use value::LastValue;

use super::fault::FaultStatus;
use super::{FaultLog, Missing, Sample, VariantStatus};
use crate::config::{Bus, Device, Port};
use crate::model::{Uptime, Values};

/// A bus on the status page.
#[derive(Debug, Serialize, Deserialize)]
pub struct BusStatus {
    pub name: String,
    /// `None` for the sensors of the local endpoint, and until the first try to open it.
    pub port: Option<String>,
    /// Why the port is not open.
    pub port_error: Option<String>,
    /// The kinds that have occurred.
    pub errors: Vec<FaultStatus>,
}

/// Remembers what the status shows about one bus. Pass it all that the bus's sink gets, and ask for
/// `bus_status` and `device_statuses` at any time.
pub struct BusMonitor {
    name: String,
    /// `None` for the sensors of the local endpoint.
    bus: Option<Bus>,
    port: Option<String>,
    port_error: Option<String>,
    /// The port has been opened, and has not failed since.
    is_open: bool,
    pub faults: FaultLog,
    devices: BTreeMap<usize, DeviceRecord>,
    scratch: Values,
}

impl BusMonitor {
    /// Without a `bus`, the devices are the sensors of the local endpoint.
    pub fn new(bus: Option<&Bus>, devices: &[(usize, Device)]) -> Self {
        Self {
            // The brackets keep the sensors apart from a bus of the same name.
            name: bus.map_or("[local]", |bus| &bus.name).to_owned(),
            bus: bus.cloned(),
            port: None,
            port_error: None,
            is_open: false,
            faults: FaultLog::new(bus.map_or("local", |bus| &bus.name)),
            devices: devices.iter().map(|(index, it)| (*index, DeviceRecord::new(it))).collect(),
            scratch: Values::default(),
        }
    }

    pub fn handle_port(&mut self, port: &Port, error: Option<&io::Error>) {
        self.port.get_or_insert_with(|| port.to_string());
        let was_open = std::mem::replace(&mut self.is_open, error.is_none());
        // A connection on which nothing comes back is made anew. Unless that fails, it is the devices
        // that are silent, and the port is not at fault.
        let is_renewal = |error: &io::Error| {
            was_open && port.is_network() && error.kind() == io::ErrorKind::TimedOut
        };
        self.port_error = error.filter(|it| !is_renewal(it)).map(io::Error::to_string);
    }

    pub fn handle_variant(&mut self, device: usize, status: &VariantStatus) {
        if let Some(record) = self.devices.get_mut(&device) {
            record.variant = status.clone();
        }
    }

    pub fn handle_missing(&mut self, device: usize, missing: &Missing) {
        if let Some(record) = self.devices.get_mut(&device) {
            record.missing = missing.clone();
        }
    }

    pub fn handle_message(&mut self, sample: Sample<'_>, now: Uptime) {
        if let Some(record) = self.devices.get_mut(&sample.origin.device) {
            record.handle_message(sample, self.bus.as_ref(), &mut self.scratch, now);
        }
    }

    pub fn bus_status(&self, now: Uptime) -> BusStatus {
        BusStatus {
            name: self.name.clone(),
            port: self.port.clone(),
            port_error: self.port_error.clone(),
            errors: self.faults.status(now),
        }
    }

    pub fn device_statuses(&self, topic_of: &TopicOf<'_>, now: Uptime) -> Vec<DeviceStatus> {
        let is_port_open = self.port_error.is_none();
        self.devices.values().map(|it| it.status(&self.name, is_port_open, topic_of, now)).collect()
    }
}
