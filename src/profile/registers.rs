//! Modbus registers, and rows of them.

use std::fmt;
use std::time::Duration;

use serde::Deserialize;

/// The most registers in one read (Modbus application protocol 1.1b3, 6.3).
pub const MAX_READ: u16 = 125;

/// The two tables of 16-bit registers (Modbus application protocol 1.1b3, 4.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Table {
    Holding,
    Input,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Holding { "holding" } else { "input" })
    }
}

/// One register, by its zero-based address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Register {
    pub table: Table,
    pub address: u16,
}

/// What a device's Modbus server can do, from the profile's `[modbus]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModbusLimits {
    pub max_registers: u16,
    /// The most registers in a row that a read takes along without needing them.
    pub max_unused: u16,
    /// The device lacks function 6.
    pub always_function_16: bool,
    /// The device fills its registers with ones while it has no values.
    pub all_ones_unavailable: bool,
    /// The unit that the device is when it leaves the factory.
    pub address: u8,
    /// How long the device needs after a connection is made, before it takes a request.
    pub connect_delay: Duration,
}

/// Registers in a row, at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Read {
    pub first: Register,
    pub count: u16,
}

impl Read {
    pub fn new(table: Table, address: u16, count: u16) -> Self {
        Self { first: Register { table, address }, count }
    }

    /// What to add to a refusal of this read, if its address looks like a number from a manual.
    pub fn numbering_hint(self) -> &'static str {
        match self.first.address {
            30001..=39999 => {
                "; addresses are zero-based, so a manual's 30001 may be input register 0"
            }
            40001..=49999 => {
                "; addresses are zero-based, so a manual's 40001 may be holding register 0"
            }
            _ => "",
        }
    }

    /// The address after the last.
    pub(super) fn end(self) -> u32 {
        u32::from(self.first.address) + u32::from(self.count)
    }

    pub fn index_of(self, register: Register) -> Option<usize> {
        let index = register.address.checked_sub(self.first.address)?;
        (register.table == self.first.table && index < self.count).then_some(index.into())
    }

    pub fn registers(self) -> impl Iterator<Item = Register> {
        let addresses = (self.first.address..=u16::MAX).take(self.count.into());
        addresses.map(move |address| Register { address, ..self.first })
    }

    /// Whether it has both `register` and the one before.
    pub(super) fn crosses(self, register: Register) -> bool {
        self.index_of(register).is_some_and(|index| index > 0)
    }

    pub(super) fn around(registers: impl Iterator<Item = Register> + Clone) -> Option<Self> {
        let (first, last) = (registers.clone().min()?, registers.max()?);
        Some(Self { first, count: last.address.checked_sub(first.address)?.saturating_add(1) })
    }
}

impl fmt::Display for Read {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Register { table, address } = self.first;
        match self.count {
            1 => write!(f, "{table} register {address}"),
            _ => write!(f, "{table} registers {address} to {}", self.end() - 1),
        }
    }
}
