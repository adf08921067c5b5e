//! Profiles: what a device's bytes mean, as data. Code knows only protocols.
//!
//! A [`Profile`] has a [`Protocol`] and [`MessageSpec`]s. A message has [`PointSpec`]s, and a point
//! has the [`Field`] that its bits stand in. `file` reads a profile from TOML, and [`dbc`] from DBC.

mod alarm;
mod brands;
mod built_in;
mod can_ids;
mod checksum;
pub mod dbc;
pub mod digits;
mod field;
mod file;
mod formula;
mod framing;
pub mod import;
pub mod line_format;
mod locate;
mod message;
mod mixed;
mod plan;
mod point;
mod protocol;
mod registers;
pub mod report;
mod setting;
mod spec;
#[cfg(test)]
mod tests;
mod variant;

use std::path::Path;

pub use alarm::{ALARM_TOPIC, Alarm, AlarmValue};
pub use built_in::BUILT_IN;
pub use can_ids::{CanIds, IdPattern, MAX_CAN_ID, MAX_STANDARD_ID};
pub use checksum::{Checksum, MODBUS};
pub use digits::Digits;
pub use field::{ByteOrder, Coding, Condition, Field, Reference};
pub use formula::{Aggregate, Formula, Function, Pattern, PointIndex};
pub use framing::{Escape, Framing, Length, Slot};
pub use line_format::LineFormat;
pub use locate::{LoadError, built_in_text};
pub use message::{MessageSpec, Placement, Repeat, Request};
pub use plan::{Refusals, plan};
pub use point::{Count, JsonPath, PointSpec};
pub use protocol::{Dialect, Protocol, ProtocolSpec, Transport};
pub use registers::{MAX_READ, ModbusLimits, Read, Register, Table};
pub use report::ReportRule;
pub use setting::{Ack, Operand, PartWrite, Setting, Watchdog, WriteLimits, WriteMethod};
pub use spec::{KeepAlive, Profile};
pub use variant::{Factor, Variant};

use crate::source::{ConfigError, Source};

impl Profile {
    /// Reads a TOML profile, and those that it extends.
    pub fn parse(source: &Source) -> Result<Self, ConfigError> {
        file::parse(source)
    }
}

/// A built-in profile by its name, or a file by its path from `folder`.
pub fn load(name: &str, folder: &Path) -> Result<Profile, LoadError> {
    load_beside(name, &Source::new("", folder, ""))
}

/// The same, for a profile that a configuration names.
pub fn load_beside(name: &str, named_in: &Source) -> Result<Profile, LoadError> {
    let source = locate::find(name, named_in)?;
    Ok(if locate::is_dbc(name) { dbc::parse(&source) } else { Profile::parse(&source) }?)
}
