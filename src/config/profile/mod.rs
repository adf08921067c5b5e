//! Profiles: what a device's bytes mean, as data. Code knows only protocols.

mod built_in;
mod file;
mod framing;
mod point;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

pub use built_in::BUILT_IN;
pub use framing::{Checksum, Framing, Slot};
pub use point::{ByteOrder, Coding, Field, PointSpec};

use super::error::choices;
use super::{ConfigError, Port, Source};

#[derive(Debug)]
pub struct Profile {
    pub description: String,
    pub protocol: Protocol,
    /// The usual speed of the device's serial port.
    pub baud: Option<u32>,
    /// Ids that are expected on the bus and mean nothing to us.
    pub ignore: Vec<u32>,
    pub messages: Vec<MessageSpec>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Protocol {
    Frame(Framing),
    Can,
    Pylontech(Dialect),
}

/// What differs between the batteries that use Pylontech's ASCII framing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub version: u8,
    pub first_address: u8,
}

#[derive(Debug)]
pub struct MessageSpec {
    pub id: u32,
    pub name: String,
    pub topic: String,
    /// Sent only when a value differs from the last time.
    pub on_change: bool,
    /// Takes the place of the device's period.
    pub poll: Option<Duration>,
    /// `frame`: the bytes that ask for this message.
    pub request: Option<Vec<u8>>,
    /// `pylontech`: the bytes before the first module's data.
    pub header_bytes: usize,
    /// `pylontech`: one request can ask all modules.
    pub all_modules: bool,
    pub points: Vec<PointSpec>,
}

impl Protocol {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Frame(_) => "frame",
            Self::Can => "can",
            Self::Pylontech(_) => "pylontech",
        }
    }
}

impl Profile {
    pub fn parse(source: &Source) -> Result<Self, ConfigError> {
        file::parse(source)
    }

    pub fn message_index(&self, id: u32) -> Option<usize> {
        self.messages.iter().position(|message| message.id == id)
    }

    /// Whether the device tells which points `message` has, and not the profile alone.
    pub fn is_discovered(&self, message: &MessageSpec) -> bool {
        matches!(self.protocol, Protocol::Pylontech(_))
            || message.points.iter().any(|point| point.list)
    }

    pub fn check_port(&self, port: &Port) -> Result<(), String> {
        match (self.protocol == Protocol::Can, port.is_can()) {
            (true, false) => {
                Err(format!("a CAN profile needs a can:// or slcan:// port, but this is {port}"))
            }
            (false, true) => Err(format!(
                "a {} profile needs a serial port, but this is {port}",
                self.protocol.name()
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Invalid(#[from] ConfigError),
}

/// The text of a built-in profile.
pub fn built_in_text(name: &str) -> Result<&'static str, LoadError> {
    let found = BUILT_IN.iter().find(|(known, _)| *known == name);
    found.map(|(_, text)| *text).ok_or_else(|| {
        let known = choices(name, BUILT_IN.iter().map(|(known, _)| *known));
        LoadError::NotFound(format!(
            "{name:?} is no built-in profile and no path of a .toml file; {known}"
        ))
    })
}

/// A built-in profile by its name, or a file by its path from `folder`.
pub fn load(name: &str, folder: &Path) -> Result<Profile, LoadError> {
    let source = if name.contains(['/', '.']) {
        Source::read(&folder.join(name)).map_err(|error| LoadError::NotFound(error.to_string()))?
    } else {
        Source::new(name, "", built_in_text(name)?)
    };
    Ok(Profile::parse(&source)?)
}
