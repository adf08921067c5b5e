//! The trials on one device, in the order that finds a cause soonest.

use std::cell::Cell;
use std::io::{self, Write};
use std::time::Duration;

use super::trial::{self, Goal};
use crate::config::{Bus, Device, Parity, Port};
use crate::field::doctor::{Evidence, Finding, Recognised, built_in_device};
use crate::field::driver::{self, Connection};
use crate::field::protocol::modbus::sunspec::search_time;
use crate::profile::{Checksum, Protocol};

/// The commonest first.
const BAUDS: [u32; 8] = [9600, 19_200, 115_200, 2400, 4800, 38_400, 57_600, 1200];
const BITRATES: [u32; 4] = [500_000, 250_000, 125_000, 1_000_000];
/// A stick serves one inverter, and takes seconds for each address that does not answer.
const STICK_ADDRESSES: [u8; 5] = [1, 2, 3, 247, 127];
/// For a device that speaks unasked, about once a second.
const LISTEN: Duration = Duration::from_millis(1500);
/// Those of a smart meter, from version 4 on and before it.
const METER_BAUDS: [u32; 2] = [115_200, 9600];
/// A meter may send only every 10 s, and its telegram takes up to 1 s.
const METER_LISTENS: usize = 8;
/// A meter's telegram falls into two of those at most, unless it sends each second.
const METER_BUSY_LISTENS: usize = 3;
/// In timeouts: how late a reply is still waited for.
const LATENESS: u32 = 6;

/// Finds out why one device cannot be read, by trials on its bus.
pub struct Examination<'a> {
    pub bus: &'a Bus,
    pub device: &'a Device,
    pub known_addresses: Vec<u8>,
    /// Without one, any answer is a good one.
    pub has_profile: bool,
    pub scans: bool,
    /// Some trial has brought bytes that were not ours.
    pub has_heard_bytes: Cell<bool>,
}

fn progress(text: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{text}");
}

impl Examination<'_> {
    pub async fn run(&self) -> Finding {
        let holders = || match &self.bus.port {
            Port::Serial(path) | Port::Slcan(path) => driver::holders(path),
            _ => Vec::new(),
        };
        match self.examine().await {
            Err(error) => Finding::of_port(&error, self.bus, &holders()),
            Ok(mut finding) => {
                // A program that does not lock the port can take the replies away from us.
                if matches!(finding.name, "no-bytes" | "garbage") && !holders().is_empty() {
                    finding.next = format!(
                        "{} The port is also open in {}.",
                        finding.next,
                        holders().join(", ")
                    );
                }
                finding
            }
        }
    }

    fn asks(&self) -> bool {
        let profile = &self.device.profile;
        !self.bus.listen_only && profile.spoken().iter().any(|spec| profile.is_polled(spec))
    }

    /// How long one request of a scan is given.
    fn ask_time(&self) -> Duration {
        self.device.timeout(self.bus) * 3 / 5
    }

    /// Another protocol's finding, if that is what a trial on `bus` has heard.
    fn recognise(&self, evidence: &Evidence, bus: &Bus) -> Option<Finding> {
        self.has_heard_bytes.set(self.has_heard_bytes.get() || evidence.is_garbage());
        if bus.port.is_can() || bus.port.is_modbus_server() {
            return None;
        }
        let found = Recognised::from_bytes(evidence.received())?;
        (!found.is_read_by(self.device)).then(|| found.finding(bus, self.has_profile))
    }

    async fn examine(&self) -> io::Result<Finding> {
        let (bus, device, asks) = (self.bus, self.device, self.asks());
        let mut connection = driver::open(bus).await?;
        let mut is_noisy = false;
        if asks && !bus.listen_first.is_zero() {
            progress(format_args!("{}: listening for another master", bus.port));
            let never = Bus { listen_first: Duration::MAX, ..bus.clone() };
            let evidence = trial(&mut connection, &never, device, bus.listen_first).await?;
            if let Some(found) = self.recognise(&evidence, bus) {
                return Ok(found);
            } else if evidence.has_other_master() {
                return Ok(Finding::second_master());
            }
            is_noisy = evidence.is_garbage();
        }
        // Bytes that nobody asked for may be a master at another speed, or only a floating line.
        if is_noisy && self.scans {
            drop(connection);
            if let Some(found) = self.scan_settings(false, true).await? {
                return Ok(found);
            }
            connection = driver::open(bus).await?;
        }
        let (doing, time) = if asks {
            ("asking", LATENESS * device.timeout(bus) + search_time(bus, device))
        } else {
            ("listening to", 3 * LISTEN + device.profile.protocol.spec().pause)
        };
        progress(format_args!("{}: {doing} {}", bus.port, device.name));
        let goal = if self.has_profile { Goal::AllPoints } else { Goal::FirstMessage };
        let (evidence, coverage) =
            trial::run(&mut connection, &at_once(bus), device, goal, time).await?;
        if !evidence.is_answered()
            && let Some(found) = self.recognise(&evidence, bus)
        {
            return Ok(found);
        }
        let finding = Finding::of_trial(&evidence, &coverage, bus, device);
        if !self.has_profile
            && matches!(
                finding.name,
                "ok" | "no-values" | "missing-points" | "exception" | "other-profile"
            )
        {
            return Ok(Finding::alive());
        }
        if evidence.is_understood() || !self.scans {
            return Ok(finding);
        }
        drop(connection);
        Ok(self.scan(&evidence).await?.unwrap_or(finding))
    }

    /// Looks for the device with other settings, protocols and addresses.
    async fn scan(&self, evidence: &Evidence) -> io::Result<Option<Finding>> {
        let (asks, is_garbage) = (self.asks(), evidence.is_garbage());
        let protocol = &self.device.profile.protocol;
        if asks
            && (!self.has_profile || self.is_serial_battery())
            && let Some(found) = self.ask_for_jk().await?
        {
            return Ok(Some(found));
        }
        // A meter's own two speeds need a long wait each, and are the likeliest.
        let is_meter = *protocol == Protocol::Dsmr;
        if is_meter && let Some(found) = self.wait_for_meter().await? {
            return Ok(Some(found));
        }
        // A JK-PB's request is a write to any other Modbus device, so it is not tried at other speeds.
        let may_ask = asks && *protocol != Protocol::JkPb;
        if (may_ask || is_garbage || self.bus.port.is_can())
            && let Some(found) = self.scan_settings(may_ask, is_garbage).await?
        {
            return Ok(Some(found));
        }
        if asks
            && !is_garbage
            && let Some(found) = self.scan_addresses().await?
        {
            return Ok(Some(found));
        }
        if is_meter { Ok(None) } else { self.wait_for_meter().await }
    }

    /// The site's bus at another speed, if its port has one. `None` if it carries no serial line.
    fn bus_at(&self, baud: u32) -> Option<Bus> {
        match self.bus.port {
            Port::Serial(_) => {
                Some(Bus { baud: Some(baud), parity: Parity::None, ..at_once(self.bus) })
            }
            Port::RtuOverTcp(_) => Some(at_once(self.bus)),
            _ => None,
        }
    }

    /// Whether the profile is one that an owner might try on a JK.
    fn is_serial_battery(&self) -> bool {
        let Device { profile, .. } = self.device;
        let is_checked = match &profile.protocol {
            Protocol::Frame(framing) => framing.checksum != Checksum::None,
            other => matches!(other, Protocol::Pylontech(_) | Protocol::JkPb),
        };
        is_checked && profile.spoken().iter().any(|spec| spec.topic == "battery")
    }

    /// An older JK says nothing unless it is asked. Its request is no frame to any other device.
    async fn ask_for_jk(&self) -> io::Result<Option<Finding>> {
        let Some(jk) = built_in_device("jk") else { return Ok(None) };
        let Some(bus) = jk.profile.baud.and_then(|baud| self.bus_at(baud)) else { return Ok(None) };
        progress(format_args!("{}: asking for a JK BMS", bus.port));
        let evidence =
            trial(&mut driver::open(&bus).await?, &bus, &jk, 2 * jk.timeout(&bus)).await?;
        Ok(self.recognise(&evidence, &bus))
    }

    /// Listens for as long as a smart meter may pause, unless the line has been silent throughout.
    async fn wait_for_meter(&self) -> io::Result<Option<Finding>> {
        if !self.has_heard_bytes.get() {
            return Ok(None);
        }
        let mut buses: Vec<Bus> =
            METER_BAUDS.into_iter().filter_map(|it| self.bus_at(it)).collect();
        buses.dedup();
        let Some(meter) = built_in_device("dsmr") else { return Ok(None) };
        for bus in &buses {
            progress(format_args!("{}: listening for a smart meter", bus.port));
            let (mut connection, mut received, mut busy) =
                (driver::open(bus).await?, Vec::new(), 0);
            for _ in 0..METER_LISTENS {
                let evidence = trial(&mut connection, bus, &meter, LISTEN).await?;
                received.extend(evidence.received());
                busy += usize::from(!evidence.received().is_empty());
                match Recognised::from_bytes(&received) {
                    Some(found) if !found.is_read_by(self.device) => {
                        return Ok(Some(found.finding(bus, self.has_profile)));
                    }
                    Some(_) => return Ok(Some(Finding::other_settings(bus, true))),
                    None if busy == METER_BUSY_LISTENS => break,
                    None => {}
                }
            }
        }
        Ok(None)
    }

    async fn scan_settings(&self, asks: bool, was_garbage: bool) -> io::Result<Option<Finding>> {
        let ours = self.bus;
        let listen_first = if asks { Duration::ZERO } else { Duration::MAX };
        let with = |baud, parity| Bus { baud: Some(baud), parity, listen_first, ..ours.clone() };
        let mut others: Vec<Bus> = match ours.port {
            Port::Serial(_) => [Parity::None, Parity::Even, Parity::Odd]
                .into_iter()
                .flat_map(|parity| BAUDS.map(|baud| with(baud, parity)))
                .collect(),
            // A node at the wrong bit rate destroys the others' frames, unless it only listens.
            Port::Slcan(_) => BITRATES
                .map(|bitrate| Bus {
                    bitrate,
                    is_bitrate_guessed: true,
                    listen_only: true,
                    ..ours.clone()
                })
                .into(),
            _ => Vec::new(),
        };
        others.retain(|bus| {
            (bus.baud(), bus.parity, bus.bitrate) != (ours.baud(), ours.parity, ours.bitrate)
        });
        for (index, bus) in others.iter().enumerate() {
            progress(format_args!(
                "{}: trying {} ({} of {})",
                bus.port,
                Finding::settings(bus),
                index + 1,
                others.len()
            ));
            let mut connection = match driver::open(bus).await {
                // The adapter lacks this speed or parity.
                Err(error) if error.kind() != io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            let time = match (asks, &bus.port) {
                // The adapter may need a second try to open silently.
                (_, Port::Slcan(_)) => 2 * LISTEN,
                (true, _) => self.ask_time() + 64 * bus.byte_time(),
                (false, _) => LISTEN,
            };
            let evidence = trial(&mut connection, bus, self.device, time).await?;
            if let Some(found) = self.recognise(&evidence, bus) {
                return Ok(Some(found));
            } else if evidence.is_understood() {
                return Ok(Some(Finding::other_settings(bus, was_garbage)));
            }
        }
        Ok(None)
    }

    async fn scan_addresses(&self) -> io::Result<Option<Finding>> {
        let (bus, port) = (at_once(self.bus), &self.bus.port);
        let protocol = self.device.profile.protocol.spec();
        if protocol.addresses.is_none() {
            return Ok(None);
        }
        let mut addresses = (protocol.probe_addresses)();
        if matches!(port, Port::Tcp(_)) {
            // A server that is the device itself often answers only at one of these.
            addresses.splice(..0, [255, 0]);
        }
        let mut time = protocol.probe_wait.map_or(self.ask_time(), |it| it + 16 * bus.byte_time());
        if matches!(port, Port::Solarman { .. } | Port::Udp(_)) {
            (addresses, time) = (STICK_ADDRESSES.to_vec(), self.ask_time());
        }
        let mut connection = driver::open(&bus).await?;
        let mut sent = Vec::new();
        let is_new = |address: &u8| !self.known_addresses.contains(address);
        for (index, address) in addresses.iter().copied().filter(is_new).enumerate() {
            if index % 16 == 0 {
                progress(format_args!(
                    "{port}: trying other addresses ({} of {})",
                    index + 1,
                    addresses.len()
                ));
            }
            let device =
                Device { address: Some(address), gap: Duration::ZERO, ..self.device.clone() };
            let mut evidence = trial(&mut connection, &bus, &device, time).await?;
            if evidence.is_garbage() {
                // A long reply had only begun. Let it end, and ask again with a longer wait.
                tokio::time::sleep(self.ask_time()).await;
                evidence = trial(&mut connection, &bus, &device, 2 * LISTEN).await?;
            }
            self.has_heard_bytes.set(self.has_heard_bytes.get() || evidence.is_garbage());
            if evidence.has_other_master() && !evidence.is_echo_of(&sent) {
                return Ok(Some(Finding::second_master()));
            }
            sent.extend(evidence.sent());
            let found = evidence.other_unit().or(evidence.is_answered().then_some(address));
            if let Some(found) = found.filter(is_new) {
                return Ok(Some(Finding::other_address(found, self.device)));
            }
        }
        Ok(None)
    }
}

fn at_once(bus: &Bus) -> Bus {
    Bus { listen_first: Duration::ZERO, ..bus.clone() }
}

/// A trial that only asks whether anything is there.
async fn trial(
    connection: &mut Connection,
    bus: &Bus,
    device: &Device,
    time: Duration,
) -> io::Result<Evidence> {
    Ok(trial::run(connection, bus, device, Goal::FirstMessage, time).await?.0)
}
