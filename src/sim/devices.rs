//! The simulated devices of one line, and the payloads that they have at each moment.

use super::Household;
use super::values::{DeviceModel, PayloadSource};
use crate::config::Device;
use crate::field::payload;
use crate::model::Uptime;
use crate::profile::{MessageSpec, Protocol};

/// One message of one device.
pub struct Stream {
    pub device: usize,
    pub message: usize,
    /// When it is next sent unasked. It is `None` for a message that waits for a request.
    pub due: Option<Uptime>,
    /// How many payloads it has had.
    round: u64,
    pub last_payload: Vec<u8>,
}

/// What every protocol's simulator draws on: the devices, and the home that they measure.
pub struct Devices {
    pub configs: Vec<Device>,
    pub streams: Vec<Stream>,
    device_models: Vec<DeviceModel>,
    home: Household,
    home_time: Uptime,
}

impl Devices {
    pub fn new(devices: &[Device], home: Household, now: Uptime) -> Self {
        let mut streams = Vec::new();
        for (device, config @ Device { profile, .. }) in devices.iter().enumerate() {
            let is_master = profile.protocol == Protocol::JkPb && config.address() == 0;
            for (message, spec) in profile.spoken().iter().enumerate() {
                let due =
                    ((is_master || !profile.is_polled(spec)) && !spec.is_stack).then_some(now);
                streams.push(Stream { device, message, due, round: 0, last_payload: Vec::new() });
            }
        }
        let device_models = devices.iter().map(DeviceModel::of).collect();
        Self { configs: devices.to_vec(), streams, device_models, home, home_time: now }
    }

    /// The device and the message of the stream with this index.
    pub fn describe(&self, stream: usize) -> (&Device, &MessageSpec) {
        let Stream { device, message, .. } = self.streams[stream];
        (&self.configs[device], &self.configs[device].profile.messages[message])
    }

    /// The home, moved on to `now`.
    pub fn home(&mut self, now: Uptime) -> &mut Household {
        self.home.advance(now - self.home_time);
        self.home_time = now;
        &mut self.home
    }

    /// Appends the payload that `stream` has at this moment, as one of `modules` modules.
    pub fn write_payload(&mut self, stream: usize, modules: u8, now: Uptime, out: &mut Vec<u8>) {
        self.home(now);
        let Stream { device, message, round, .. } = &mut self.streams[stream];
        *round += 1;
        let spec = &self.configs[*device].profile.messages[*message];
        let device_model = &self.device_models[*device];
        let mut source =
            PayloadSource { device_model, spec, home: &mut self.home, round: *round, modules };
        payload::write(spec, &mut source, out);
    }
}
