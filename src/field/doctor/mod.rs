//! Names why a device is silent or incomplete, from what a trial on its bus showed, and says what
//! to do next.

mod coverage;
mod evidence;
mod recognition;

use std::io::{self, ErrorKind};

pub use coverage::{Coverage, list};
pub use evidence::Evidence;
use evidence::is_refusal;
pub use recognition::{Recognised, built_in_device};

use super::Fault;
use crate::config::{Bus, Device, Parity, Port};
use crate::profile::Protocol;

const WHEN_BUSY: &str = "The device is busy, as while it starts, updates or serves another client. Try again later, or give it a longer `gap`.";
const STICK_ADVICE: &str = "A stick that its inverter powers is off at night. Some answer only with ?serial= and the number on their label, and some speak Modbus TCP at tcp://HOST:8899 or :502 instead.";
const UDP_ADVICE: &str =
    "A GoodWe's unit is 247. Its newer modules speak Modbus TCP at tcp://HOST:502 instead.";

/// The doctor's result for one device: what it saw, and what the user should do next.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Finding {
    /// For programs, and kept for ever.
    #[serde(rename = "finding")]
    pub name: &'static str,
    pub what: String,
    pub next: String,
}

impl Finding {
    fn new(name: &'static str, what: impl Into<String>, next: impl Into<String>) -> Self {
        Self { name, what: what.into(), next: next.into() }
    }

    pub fn is_good(&self) -> bool {
        self.name == "ok"
    }

    pub fn is_second_master(&self) -> bool {
        self.name == "second-master"
    }

    /// Why the port did not open, or failed. `holders` are the processes that have it open.
    pub fn of_port(error: &io::Error, bus: &Bus, holders: &[String]) -> Self {
        let (port, bitrate) = (&bus.port, bus.bitrate);
        let (name, next) = match (error.kind(), port) {
            (ErrorKind::NetworkDown, Port::SocketCan(name)) => {
                ("interface-down", format!("Bring it up: sudo ip link set {name} up type can bitrate {bitrate}"))
            }
            (ErrorKind::NetworkUnreachable, Port::SocketCan(name)) => (
                "bus-off",
                format!(
                    "Check the bit rate, that CAN-H and CAN-L are not swapped, and a 120 ohm resistor at each end. Then: \
                     sudo ip link set {name} down; sudo ip link set {name} up type can bitrate {bitrate}. \
                     The example can0.service does that after each bus-off."
                ),
            ),
            (ErrorKind::NotFound, Port::SocketCan(_)) => ("no-port", "List the interfaces: ip link show type can".into()),
            (_, Port::Exec(_)) => (
                "program-fails",
                "Run it by hand, as the gateway's user. It must be executable, and print one JSON object a line.".into(),
            ),
            (ErrorKind::NotFound, _) if port.is_network() => {
                ("unreachable", "Check the name's spelling, or give the device's IP address.".into())
            }
            (_, Port::Solarman { .. }) => ("unreachable", format!("Check the host. {STICK_ADVICE}")),
            (_, Port::Udp(_)) => ("unreachable", format!("Check the host. {UDP_ADVICE}")),
            (_, Port::Tcp(_) | Port::RtuOverTcp(_)) => (
                "unreachable",
                "Check the host and the port, and that Modbus TCP is switched on in the device. Many take only one client at a time.".into(),
            ),
            (ErrorKind::NotFound, _) => {
                ("no-port", "Plug the adapter in, and look for its name: ls -l /dev/serial/by-id".into())
            }
            (ErrorKind::PermissionDenied, _) => (
                "no-permission",
                "Join the port's group, usually dialout, and log in again: sudo usermod -aG dialout $USER".into(),
            ),
            (ErrorKind::ResourceBusy, _) if holders.is_empty() => {
                ("in-use", "Stop the other program first. It may be the gateway itself, or ModemManager.".into())
            }
            (ErrorKind::ResourceBusy, _) => ("in-use", format!("Stop it first. It is open in {}.", holders.join(", "))),
            _ => ("cannot-open", "Check that this is the right port.".into()),
        };
        Self::new(name, format!("{port}: {error}."), next)
    }

    /// What a trial with the site's own settings comes to.
    pub fn of_trial(evidence: &Evidence, coverage: &Coverage, bus: &Bus, device: &Device) -> Self {
        let refusal = evidence.faults.iter().copied().find(is_refusal);
        if evidence.has_other_master() && !bus.listen_only {
            return Self::second_master();
        }
        if let Some(fault) =
            evidence.faults.iter().find(|it| matches!(it, Fault::OtherStick { .. }))
        {
            let next = "If this is the right stick, correct ?serial= or leave it out.";
            return Self::new("other-stick", format!("A stick answers, but {fault}."), next);
        }
        if evidence.has(|it| matches!(it, Fault::Late { .. })) {
            let timeout = humantime::format_duration(device.timeout(bus));
            let longer = humantime::format_duration(4 * device.timeout(bus));
            let what = format!("The device answers, but later than its timeout of {timeout}.");
            return Self::new("late-replies", what, format!("Set timeout = \"{longer}\" for it."));
        }
        if evidence.messages > 0 {
            return Self::of_coverage(coverage, bus);
        }
        if let Some(refusal) = refusal {
            let next = if coverage.is_only_busy() {
                WHEN_BUSY
            } else {
                "The wiring and the settings are right. Check that the profile is this model's; `ampgate read --raw --registers` shows what it has."
            };
            return Self::new(
                "exception",
                format!("The device answers, but refuses: {refusal}."),
                next,
            );
        }
        if let Some(unit) = evidence.other_unit() {
            return Self::other_address(unit, device);
        }
        let is_misfit = |fault: &&Fault| {
            matches!(fault, Fault::Unexpected | Fault::Garbled { .. } | Fault::Unanswered { .. })
        };
        if !bus.listen_only
            && let Some(fault) = evidence.faults.iter().find(is_misfit)
        {
            let next = "The wiring and the settings are right. Check that the profile is this model's, and that \
                        no other client shares a converter; `ampgate record --profile` shows the bytes.";
            return Self::new(
                "bad-replies",
                format!("The device answers, but nothing can be used: {fault}."),
                next,
            );
        }
        if evidence.has(|it| *it == Fault::UnreadableLine) {
            let what = format!("The program prints, but {}.", Fault::UnreadableLine);
            return Self::new("other-profile", what, "`ampgate record` shows what it prints.");
        }
        if evidence.is_understood() {
            let what = "Intact frames arrive, but none that the profile has.";
            return Self::new(
                "other-profile",
                what,
                "Try another profile; `ampgate record` saves the traffic to try them on.",
            );
        }
        if evidence.is_unreachable() && matches!(bus.port, Port::Solarman { .. }) {
            return Self::new(
                "exception",
                format!("The stick answers, but gets no reply from unit {}.", device.address()),
                "The inverter may be asleep. Otherwise check the address, and that the profile is this model's.",
            );
        }
        if evidence.is_unreachable() {
            return Self::new(
                "exception",
                format!("A Modbus gateway answers, but cannot reach unit {}.", device.address()),
                "Check the address, and the gateway's baud rate and its wiring to the device.",
            );
        }
        Self::of_silence(evidence, bus, device)
    }

    pub fn second_master() -> Self {
        Self::new(
            "second-master",
            "Another master polls this bus, and two would garble each other.",
            "Set listen_only = true to get what it reads, or use another port of the device.",
        )
    }

    /// For a device that is heard.
    fn of_coverage(coverage: &Coverage, bus: &Bus) -> Self {
        if coverage.has_no_values() {
            return Self::new(
                "no-values",
                "The device is heard, but has no value for any point.",
                "It may be starting or asleep, so try again later. If it stays so, check that the profile is this model's.",
            );
        }
        let missing = coverage.missing();
        let withheld = coverage.withheld().map(|(points, variants)| {
            (
                format!("The device has not shown which variant it is, so these points are withheld: {points}."),
                format!("Set `variant` for it to one of {variants}."),
            )
        });
        match (missing, withheld) {
            (Some(missing), withheld) if !coverage.has_essentials() => {
                let mut next = match coverage.causes() {
                    Some(causes) if coverage.is_only_busy() => {
                        format!("The line works, but {causes}. {WHEN_BUSY}")
                    }
                    Some(causes) => format!(
                        "The line works, but {causes}. Check that the profile is this model's."
                    ),
                    None if coverage.is_asking() => {
                        "Check that the profile is this model's.".to_owned()
                    }
                    None if bus.listen_only && !bus.port.is_can() => {
                        "The other master has not asked for them.".to_owned()
                    }
                    None => "The device has not sent them. Check that the profile is this model's."
                        .to_owned(),
                };
                if let Some((what, cure)) = withheld {
                    next = format!("{next} {what} {cure}");
                }
                Self::new(
                    "missing-points",
                    format!("The device is heard, but these points are missing: {missing}."),
                    next,
                )
            }
            (_, Some((mut what, next))) => {
                if let Some(causes) = coverage.causes() {
                    what = format!("{what} The line works, but {causes}.");
                }
                Self::new("unknown-variant", what, next)
            }
            (missing, None) => {
                let next =
                    missing.map(|it| format!("This model does not send the profile's {it}."));
                Self::new("ok", "The device is heard and understood.", next.unwrap_or_default())
            }
        }
    }

    fn of_silence(evidence: &Evidence, bus: &Bus, device: &Device) -> Self {
        let wiring = match bus.port {
            Port::SocketCan(_) => {
                "See whether `ip -details link show type can` says BUS-OFF. Check the bit rate, CAN-H and CAN-L, and a 120 ohm resistor at each end. A battery with no inverter may need keep_alive = true."
            }
            Port::Slcan(_) => {
                "Check the bit rate, CAN-H and CAN-L, and a 120 ohm resistor at each end. A battery with no inverter may need keep_alive = true."
            }
            Port::Tcp(_) => {
                "Check the address. If this is a converter that passes bytes on as they are, use rtu+tcp://, and for a Solarman stick solarman://."
            }
            Port::RtuOverTcp(_) => {
                "Check the converter's baud rate and its wiring. If it speaks Modbus TCP, use tcp://, and for a Solarman stick solarman://."
            }
            Port::Solarman { .. } => STICK_ADVICE,
            Port::Udp(_) => UDP_ADVICE,
            Port::Exec(_) => {
                "The program must print one JSON object a line, and flush its output after each."
            }
            Port::Serial(_) if device.profile.protocol == Protocol::Dsmr => {
                "A meter sends only while its request pin has 5 V, and its signal is inverted, so use a cable made for P1. Some grid operators must first switch the port on."
            }
            Port::Serial(_) if device.profile.protocol == Protocol::VeDirect => {
                "Check that the device's TX goes to the adapter's RX, the ground, and that the device is on."
            }
            Port::Serial(_) => {
                "Swap A and B, check the cable's pins and the ground, and that the device is on with this port enabled."
            }
        };
        if evidence.is_garbage() && !evidence.has_only_adapter_answers() {
            let protocol = device.profile.protocol.spec().name;
            let what = format!("Bytes arrive, but make no {protocol} frame.");
            Self::new("garbage", what, format!("The device may speak another protocol. {wiring}"))
        } else if evidence.is_mostly_echo() && !bus.port.is_can() {
            Self::new(
                "echo-only",
                "Only our own requests come back: the adapter works, but nothing answers.",
                wiring,
            )
        } else if bus.listen_only && !bus.port.is_can() && device.profile.protocol.has_addresses() {
            let next = format!(
                "A data logger may ask only every few minutes; `ampgate read --listen-only --wait 6m` waits for it. \
                 Without another master, remove listen_only. Otherwise: {wiring}"
            );
            Self::new("no-bytes", "Nothing arrives, and with listen_only we do not ask.", next)
        } else if device.profile.protocol.modbus().is_some() {
            let next = format!(
                "{wiring} Check the profile too: some devices say nothing about registers that they lack."
            );
            Self::new("no-bytes", "Nothing arrives.", next)
        } else {
            Self::new("no-bytes", "Nothing arrives.", wiring)
        }
    }

    pub fn other_address(found: u8, device: &Device) -> Self {
        let what = match (&device.profile.protocol, device.address) {
            (Protocol::Can(_), None) => format!("The profile's frames come from address {found}."),
            _ => format!(
                "Nothing answers at address {}, but address {found} does.",
                device.address()
            ),
        };
        Self::new("other-unit", what, format!("Set address = {found} for the device."))
    }

    /// For a line that was examined without a profile.
    pub fn alive() -> Self {
        Self::new(
            "ok",
            "A device is there, and the line's settings are right.",
            "Give --profile to see whether it fits.",
        )
    }

    /// The device was understood with the settings of `found`.
    pub fn other_settings(found: &Bus, was_garbage: bool) -> Self {
        let symptom = if was_garbage { "Only garbage" } else { "Nothing" };
        let what = format!("{symptom} arrives with these settings, but the device is there.");
        Self::new("other-settings", what, format!("Set {} for the bus.", Self::settings(found)))
    }

    /// As the configuration spells them.
    pub fn settings(bus: &Bus) -> String {
        let parity = match bus.parity {
            _ if bus.port.is_can() => return format!("bitrate = {}", bus.bitrate),
            Parity::None => "none",
            Parity::Even => "even",
            Parity::Odd => "odd",
        };
        format!("baud = {} and parity = \"{parity}\"", bus.baud())
    }
}
