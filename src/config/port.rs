//! Where a bus is: a serial port, a CAN interface or a host.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::profile::{Protocol, ProtocolSpec, Transport};
use crate::source::refuse_tilde;

/// The registered port (Modbus messaging on TCP/IP 1.0b).
const MODBUS_TCP_PORT: u16 = 502;
/// Where Solarman's sticks and GoodWe's Wi-Fi modules listen.
const STICK_PORT: u16 = 8899;
/// Names in a home network end with these, and files do not.
const LOCAL_DOMAINS: [&str; 6] = [".local", ".lan", ".home", ".internal", ".arpa", ".box"];

/// A bus's `port`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Port {
    Serial(PathBuf),
    Slcan(PathBuf),
    SocketCan(String),
    /// Modbus TCP, at `host:port`.
    Tcp(String),
    /// A serial line behind a converter that passes its bytes on as they are.
    RtuOverTcp(String),
    /// A Solarman stick, which wraps Modbus RTU in its V5 frames.
    Solarman {
        host: String,
        /// The stick's serial number, if the site gives it.
        serial: Option<u32>,
    },
    /// Modbus RTU in datagrams, as GoodWe's Wi-Fi modules take it.
    Udp(String),
    /// A program that prints JSON lines.
    Exec(PathBuf),
}

impl Port {
    /// A relative path starts at `folder`.
    pub fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        const MAX_INTERFACE_NAME: usize = 15;
        let text = text.trim();
        let is_path = ["/", ".", "slcan:///", "exec:///"].iter().any(|it| text.starts_with(it));
        if !is_path && text.contains('@') {
            return Err("a port has no user or password; remove what stands before the @".into());
        }
        let (scheme, place) = text.split_once("://").unwrap_or(("", text));
        match (scheme.to_ascii_lowercase().as_str(), place) {
            ("", path) if !path.is_empty() && !has_broken_scheme(text) => {
                Ok(Self::Serial(device_path(path, folder)?))
            }
            ("slcan", path) if !path.is_empty() => Ok(Self::Slcan(device_path(path, folder)?)),
            ("can", name)
                if (1..=MAX_INTERFACE_NAME).contains(&name.len()) && !name.contains('/') =>
            {
                Ok(Self::SocketCan(name.to_owned()))
            }
            ("tcp", host) => host_and_port(host, Some(MODBUS_TCP_PORT)).map(Self::Tcp),
            ("rtu+tcp", host) => host_and_port(host, None).map(Self::RtuOverTcp),
            ("solarman", place) => solarman(place),
            ("udp", host) => host_and_port(host, Some(STICK_PORT)).map(Self::Udp),
            ("exec", path) if !path.is_empty() => {
                refuse_tilde(Path::new(path))?;
                Ok(Self::Exec(folder.join(path)))
            }
            _ => Err(format!(
                "{text:?} is not a port like /dev/ttyS1, can://can0, slcan:///dev/ttyACM0, \
                 tcp://host:502, rtu+tcp://host:8899, solarman://host, udp://host or exec:///path/to/program"
            )),
        }
    }

    pub fn is_can(&self) -> bool {
        matches!(self, Self::Slcan(_) | Self::SocketCan(_))
    }

    pub fn is_network(&self) -> bool {
        self.is_modbus_server() || matches!(self, Self::RtuOverTcp(_))
    }

    /// Whether the other end speaks Modbus alone and only answers, so that no other master is heard.
    pub fn is_modbus_server(&self) -> bool {
        matches!(self, Self::Tcp(_) | Self::Solarman { .. } | Self::Udp(_))
    }

    /// Refuses a port on which there is nothing to overhear. `key` is how the user has asked for it.
    pub fn check_listen_only(&self, key: &str) -> Result<(), String> {
        match self {
            Self::Exec(_) => Err(format!("a program is sent nothing anyway; remove {key}")),
            _ if self.is_modbus_server() => {
                Err(format!("{self} answers only those who ask; remove {key}"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a protocol that does not run on this kind of port.
    pub fn check_protocol(&self, protocol: &Protocol) -> Result<(), String> {
        let ProtocolSpec { name, transport, .. } = protocol.spec();
        let is_exec = matches!(self, Self::Exec(_));
        let needed = match transport {
            Transport::Json if !is_exec => {
                return Err(format!(
                    "a profile of JSON needs an exec:// port, or a source on the local endpoint, \
                     but this is {self}"
                ));
            }
            Transport::Can if !self.is_can() => "a can:// or slcan:// port",
            Transport::Serial if self.is_modbus_server() => {
                "a serial port, or a converter as rtu+tcp://"
            }
            Transport::Serial | Transport::SerialOrTcp if self.is_can() || is_exec => {
                "a serial port"
            }
            _ => return Ok(()),
        };
        Err(format!("a {name} profile needs {needed}, but this is {self}"))
    }

    /// Refuses an address that a device of `protocol` cannot have on this port.
    pub fn check_address(&self, protocol: &Protocol, address: i64) -> Result<u8, String> {
        let ProtocolSpec { name, transport, addresses, .. } = protocol.spec();
        let (least, most) = match addresses {
            None => return Err(format!("the protocol {name} has no addresses; leave this out")),
            // Modbus TCP has no broadcast, so 0 is a unit like any other.
            _ if transport == Transport::SerialOrTcp && matches!(self, Self::Tcp(_)) => (0, 255),
            Some(range) => range.into_inner(),
        };
        let checked = u8::try_from(address).ok().filter(|address| (least..=most).contains(address));
        checked.ok_or_else(|| format!("address is {address}, but must be {least} to {most}"))
    }
}

/// Such as `tcp:/host` or `can:can0`.
fn has_broken_scheme(text: &str) -> bool {
    let scheme = text.split_once(':').map(|(scheme, _)| scheme.to_ascii_lowercase());
    matches!(
        scheme.as_deref(),
        Some("" | "tcp" | "rtu+tcp" | "can" | "slcan" | "solarman" | "udp" | "exec")
    )
}

/// What follows `solarman://`.
fn solarman(place: &str) -> Result<Port, String> {
    let (host, query) = place.split_once('?').map_or((place, None), |(host, it)| (host, Some(it)));
    let serial = |query: &str| {
        let number = query.strip_prefix("serial=").and_then(|digits| digits.parse().ok());
        number.filter(|&number| number != 0).ok_or(
            "after the ? stands the serial number of the stick, not the inverter's, as in \
             ?serial=2712345678; leave it out to have it found",
        )
    };
    let serial = query.map(serial).transpose()?;
    Ok(Port::Solarman { host: host_and_port(host, Some(STICK_PORT))?, serial })
}

/// Refuses what would be taken for a file in `folder`, but is plainly meant otherwise.
fn device_path(text: &str, folder: &Path) -> Result<PathBuf, String> {
    if text.starts_with('~') {
        return Err(format!("only a shell expands the ~ in {text:?}; give the whole path"));
    }
    if let Some(host) = as_host(text) {
        return Err(format!(
            "{text:?} is a network address; write tcp://{host} for Modbus TCP, \
             rtu+tcp://{host} for a converter that passes bytes on as they are, \
             solarman://{host} for a Solarman stick, or udp://{host} for GoodWe's Wi-Fi"
        ));
    }
    if text.strip_prefix("COM").is_some_and(|number| number.parse::<u8>().is_ok()) {
        return Err(format!(
            "{text} is a name of Windows; here a serial port is like /dev/ttyUSB0"
        ));
    }
    Ok(folder.join(text))
}

fn as_host(text: &str) -> Option<String> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Some(if address.is_ipv6() { format!("[{text}]") } else { text.to_owned() });
    }
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let is_name = LOCAL_DOMAINS.iter().any(|domain| text.ends_with(domain));
    (!text.contains('/') && (has_port || is_name)).then(|| text.to_owned())
}

fn host_and_port(text: &str, default: Option<u16>) -> Result<String, String> {
    let text = text.trim_end_matches('/');
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()),
        None => (text, default),
    };
    let is_ipv6 = host.starts_with('[') && host.ends_with(']');
    match port {
        Some(port @ 1..)
            if !host.is_empty() && (is_ipv6 || !host.contains([':', '/', '@', ' '])) =>
        {
            Ok(format!("{host}:{port}"))
        }
        None if default.is_none() && !host.is_empty() => {
            Err("expected a host and a port, since converters have no standard one, as in rtu+tcp://192.168.1.20:8899".into())
        }
        _ => Err("expected a host and a port of 1 to 65535, as in tcp://192.168.1.20:502".into()),
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serial(path) => write!(f, "{}", path.display()),
            Self::Slcan(path) => write!(f, "slcan://{}", path.display()),
            Self::SocketCan(name) => write!(f, "can://{name}"),
            Self::Tcp(host) => write!(f, "tcp://{host}"),
            Self::RtuOverTcp(host) => write!(f, "rtu+tcp://{host}"),
            Self::Solarman { host, serial: None } => write!(f, "solarman://{host}"),
            Self::Solarman { host, serial: Some(serial) } => {
                write!(f, "solarman://{host}?serial={serial}")
            }
            Self::Udp(host) => write!(f, "udp://{host}"),
            Self::Exec(path) => write!(f, "exec://{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        Port::parse(text, Path::new("/etc")).map(|port| port.to_string())
    }

    #[test]
    fn a_port_is_taken_as_meant() {
        for (typed, meant) in [
            (" TCP://inverter/ ", "tcp://inverter:502"),
            ("/dev/ttyUSB0 ", "/dev/ttyUSB0"),
            ("/dev/serial/by-path/usb-0:1:1", "/dev/serial/by-path/usb-0:1:1"),
            ("solarman://stick", "solarman://stick:8899"),
            ("solarman://stick/?serial=4068039735", "solarman://stick:8899?serial=4068039735"),
            ("udp://[fd00::1]", "udp://[fd00::1]:8899"),
            ("exec:///opt/a@b/read it", "exec:///opt/a@b/read it"),
            ("exec://reader", "exec:///etc/reader"),
            ("meter.pty", "/etc/meter.pty"),
            ("./10.0.0.1", "/etc/./10.0.0.1"),
        ] {
            assert_eq!(parse(typed).as_deref(), Ok(meant));
        }
    }

    #[test]
    fn a_mistake_is_refused_with_its_cause() {
        for (typed, words) in [
            ("192.168.1.20", "tcp://192.168.1.20 "),
            ("192.168.1.20:8899", "rtu+tcp://192.168.1.20:8899"),
            ("inverter:502", "tcp://inverter:502"),
            ("inverter.lan", "tcp://inverter.lan"),
            ("[fd00::1]:502", "tcp://[fd00::1]:502"),
            ("fd00::1", "tcp://[fd00::1]"),
            ("tcp:/inverter:502", "is not a port like"),
            ("can:can0", "is not a port like"),
            ("~/line", "whole path"),
            ("slcan://~/line", "whole path"),
            ("solarman://stick?serial=SA3ES1234", "not the inverter's"),
            ("solarman://stick?sn=2712345678", "?serial="),
            ("exec:/bin/reader", "is not a port like"),
            ("exec://~/reader", "whole path"),
            ("COM3", "Windows"),
            ("modbus://admin:secret@inverter", "no user or password"),
            ("rtu+tcp://converter", "8899"),
        ] {
            let why = parse(typed).unwrap_err();
            assert!(why.contains(words) && !why.contains("secret"), "{typed}: {why}");
        }
    }
}
