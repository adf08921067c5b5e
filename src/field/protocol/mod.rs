//! The protocols that devices speak, each in a folder of its own.
//!
//! # Adding a protocol
//!
//! 1. **State its facts** in `profile/protocol.rs`: a variant of [`Protocol`], and a
//!    [`ProtocolSpec`](crate::profile::ProtocolSpec) with its ports, keys, defaults, addresses and
//!    the doctor's probe. Add the spec to `ProtocolSpec::ALL`. If devices with different settings
//!    can share a bus, say so in [`Protocol::shares_a_line_with`].
//! 2. **Let a profile name it.** In `profile/file/schema.rs`, add a variant of `ProtocolName` and
//!    any table such as `[modbus]`. In `profile/file/protocol.rs`, add its arm, and its name in the
//!    error "protocol is missing".
//! 3. **Write its state machine** in a folder here, as a [`BusProtocol`], and give it an arm in
//!    [`bus_protocol`]. Wrap it in `Deriving` for formulas and variants, unless it decodes with
//!    `ById`, which adds them itself.
//!    Serial frames that name their device and their message need only a `frame::Format`.
//! 4. **Write the device's side** in `sim/protocol.rs`, so that `ampgate sim` can play it.
//! 5. **Fuzz its parser**, with a harness in `src/fuzz/bus` and a target in `fuzz/src/bin`.
//!
//! Once both enums have their variant, the compiler names each missing arm. The configuration, the
//! daemon and the tools need no change, because they ask the `ProtocolSpec`.

pub mod can;
pub mod exec;
pub mod frame;
pub mod modbus;
pub mod mqtt;
pub mod pylontech;
pub mod telegram;

use telegram::{TelegramProtocol, dsmr, vedirect};

use super::BusProtocol;
use super::derived::Deriving;
use crate::config::{Bus, Device, Port};
use crate::profile::Protocol;

/// The state machine that reads `devices` on `bus`. They share a protocol, and each comes with its
/// index in the configuration. It is `None` if there is no device to read on a bus.
pub fn bus_protocol(bus: &Bus, devices: &[(usize, Device)]) -> Option<Box<dyn BusProtocol>> {
    Some(match &devices.first()?.1.profile.protocol {
        Protocol::Frame(_) | Protocol::Line(_) | Protocol::JkPb => {
            Box::new(frame::FrameProtocol::new(bus, devices)?)
        }
        Protocol::VeDirect => Box::new(TelegramProtocol::<vedirect::Blocks>::new(devices)),
        Protocol::Dsmr => Box::new(TelegramProtocol::<dsmr::Telegrams>::new(devices)),
        Protocol::Can(_) => Box::new(can::SlcanProtocol::new(bus, devices)),
        Protocol::Pylontech(_) => {
            Box::new(Deriving::new(pylontech::PylontechProtocol::new(bus, devices), devices))
        }
        Protocol::Modbus(_) | Protocol::SunSpec(_) => match bus.port {
            Port::Solarman { serial, .. } => Box::new(Deriving::new(
                modbus::solarman::Solarman::new(bus, serial, devices),
                devices,
            )),
            _ => Box::new(Deriving::new(modbus::ModbusProtocol::new(bus, devices), devices)),
        },
        Protocol::Mqtt => Box::new(exec::JsonLines::new(devices)),
    })
}
