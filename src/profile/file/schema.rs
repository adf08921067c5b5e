//! The tables of a profile's file as they are written. docs/profiles.md says what each key means.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::alarm;
use super::write::{WriteTable, Writes};
use crate::profile::mixed::{Bytes, Mixed};
use crate::profile::report::Deadband;
use crate::profile::{self, ByteOrder, can_ids, framing, line_format};
use crate::source::scalar::{Exact, Name, Period};

/// A whole file. A key that it leaves out comes from the profile that it extends.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub description: Option<String>,
    pub extends: Option<Spanned<String>>,
    #[serde(default)]
    pub without: Vec<Spanned<String>>,
    pub protocol: Option<Spanned<ProtocolName>>,
    pub baud: Option<Spanned<i64>>,
    pub poll: Option<Spanned<Period>>,
    pub gap: Option<Spanned<Period>>,
    pub timeout: Option<Spanned<Period>>,
    pub offline_after: Option<Spanned<Period>>,
    pub byte_order: Option<ByteOrder>,
    #[serde(default)]
    pub ignore: Vec<u32>,
    pub keep_alive: Option<Spanned<KeepAliveTable>>,
    pub frame: Option<Spanned<framing::Table>>,
    pub line: Option<Spanned<line_format::Table>>,
    pub can: Option<Spanned<can_ids::Table>>,
    pub pylontech: Option<Spanned<DialectTable>>,
    pub modbus: Option<Spanned<ModbusTable>>,
    #[serde(default)]
    pub message: Vec<MessageTable>,
    #[serde(default)]
    pub variant: Vec<VariantTable>,
    #[serde(default)]
    pub command: Vec<CommandTable>,
    pub settings: Option<SettingsTable>,
    #[serde(default)]
    pub mode: Vec<ModeTable>,
}

/// The values of `protocol`.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum ProtocolName {
    Frame,
    Line,
    #[serde(rename = "jk-pb")]
    JkPb,
    Vedirect,
    Dsmr,
    Can,
    Pylontech,
    Modbus,
    Sunspec,
    #[serde(alias = "json")]
    Mqtt,
}

/// The `[pylontech]` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DialectTable {
    pub version: Option<u8>,
    pub first_address: Option<u8>,
}

/// The `[modbus]` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModbusTable {
    pub max_registers: Option<Spanned<i64>>,
    pub max_unused: Option<Spanned<i64>>,
    pub always_function_16: Option<bool>,
    pub address: Option<Spanned<i64>>,
    pub connect_delay: Option<Spanned<Period>>,
    pub all_ones_unavailable: Option<bool>,
}

/// The `keep_alive` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeepAliveTable {
    pub id: Spanned<i64>,
    pub data: Spanned<Vec<u8>>,
    pub period: Spanned<Period>,
}

/// One `[[message]]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MessageTable {
    pub id: Option<Spanned<Mixed>>,
    pub name: Spanned<Name>,
    pub topic: Option<Name>,
    pub on_change: Option<bool>,
    pub deadband: Option<Deadband>,
    pub max_silence: Option<Period>,
    pub min_interval: Option<Period>,
    pub new_after: Option<Period>,
    pub all_ones_unavailable: Option<bool>,
    pub poll: Option<Spanned<Period>>,
    pub request: Option<Spanned<Mixed<RequestTable>>>,
    pub part_bytes: Option<Spanned<i64>>,
    pub first_part: Option<Spanned<i64>>,
    pub stack: Option<Spanned<bool>>,
    pub header: Option<Spanned<i64>>,
    pub all_modules: Option<Spanned<bool>>,
    pub table: Option<Spanned<profile::Table>>,
    pub repeat: Option<Spanned<i64>>,
    pub absolute: Option<Spanned<bool>>,
    pub from_model: Option<Spanned<i64>>,
    pub present: Option<Spanned<String>>,
    pub suffix: Option<Spanned<String>>,
    pub r#match: Option<Spanned<BTreeMap<String, serde_json::Value>>>,
    pub time: Option<Spanned<String>>,
    pub like: Option<Spanned<String>>,
    #[serde(default)]
    pub without: Vec<Spanned<String>>,
    #[serde(default)]
    pub points: Vec<PointTable>,
}

/// A message's `request`, for the gateway to frame.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RequestTable {
    pub id: Option<u32>,
    #[serde(default)]
    pub data: Bytes,
    #[serde(default)]
    pub remote: bool,
}

/// One entry of a message's `points`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(clippy::struct_excessive_bools, reason = "the file's own keys")]
pub struct PointTable {
    pub name: Spanned<String>,
    pub byte: Option<Spanned<i64>>,
    pub field: Option<Spanned<i64>>,
    pub key: Option<Spanned<String>>,
    pub registers: Option<Spanned<Vec<Spanned<i64>>>>,
    pub path: Option<Spanned<String>>,
    pub table: Option<Spanned<profile::Table>>,
    pub r#type: Option<Type>,
    pub length: Option<Spanned<i64>>,
    pub byte_order: Option<ByteOrder>,
    pub bit: Option<Spanned<i64>>,
    pub bits: Option<Spanned<i64>>,
    pub decimals: Option<Spanned<i64>>,
    #[serde(default)]
    pub signed: bool,
    #[serde(default)]
    pub sign_bit: bool,
    pub equals: Option<u64>,
    pub unavailable: Option<Vec<Spanned<i128>>>,
    #[serde(default)]
    pub negate: bool,
    #[serde(default)]
    pub counter: bool,
    pub measurement: Option<bool>,
    #[serde(default)]
    pub list: bool,
    pub count: Option<Spanned<Mixed>>,
    pub stride: Option<Spanned<i64>>,
    #[serde(default)]
    pub counts_bytes: bool,
    pub when: Option<Spanned<BTreeMap<String, Raws>>>,
    pub sum: Option<Spanned<Vec<String>>>,
    pub value: Option<Spanned<String>>,
    pub factor: Option<Spanned<BTreeMap<String, Exact>>>,
    pub optional: Option<Spanned<bool>>,
    pub exponent: Option<Spanned<String>>,
    pub scale: Option<Exact>,
    pub offset: Option<Exact>,
    #[serde(default)]
    pub unit: String,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub alarm: Option<Spanned<alarm::Key>>,
    pub on_change: Option<bool>,
    pub deadband: Option<Deadband>,
    pub max_silence: Option<Period>,
    pub min_interval: Option<Period>,
    pub write: Option<Spanned<WriteTable>>,
    pub simulate: Option<Exact>,
}

impl PointTable {
    pub fn name(&self) -> &str {
        self.name.get_ref()
    }

    /// About how much memory the keys of unbounded size take once the point is in use.
    pub fn expanded_bytes(&self) -> usize {
        /// An entry of a map or a list, or the part of a formula that one letter can make.
        const ENTRY: usize = 64;
        /// Each item of a list has its own labels and unit.
        const ITEMS: usize = 1024;
        let labels: usize = self.labels.values().map(|text| ENTRY + text.len()).sum();
        let copies = if self.name().contains("{}") { ITEMS } else { 1 };
        let entries = self.unavailable.as_ref().map_or(0, Vec::len)
            + self.sum.as_ref().map_or(0, |terms| terms.get_ref().len())
            + self.factor.as_ref().map_or(0, |factors| factors.get_ref().len())
            + self.value.as_ref().map_or(0, |text| text.get_ref().len());
        [
            (labels + self.unit.len()).saturating_mul(copies),
            ENTRY * entries,
            self.key.as_ref().map_or(0, |key| key.get_ref().len()),
            self.path.as_ref().map_or(0, |path| path.get_ref().len()),
            self.alarm.as_ref().map_or(0, |key| key.get_ref().expanded_bytes(self.labels.len())),
        ]
        .into_iter()
        .fold(0, usize::saturating_add)
    }
}

/// The values of a point's `type`.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Type {
    U8,
    I8,
    U16,
    I16,
    U24,
    I24,
    U32,
    I32,
    U48,
    U64,
    I64,
    F32,
    F64,
    Bool,
    Text,
    Bcd,
    Hex,
    Decimal,
}

/// The raw values for which a `when` holds.
#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "expected a raw value, or { from = 0, to = 9 }")]
pub enum Raws {
    One(i64),
    Range { from: i64, to: i64 },
}

/// One `[[variant]]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VariantTable {
    pub name: Spanned<Name>,
    #[serde(default)]
    pub group: String,
    pub when: Option<Spanned<String>>,
    pub evidence: Option<Spanned<String>>,
    pub simulate: Option<Spanned<BTreeMap<String, Exact>>>,
}

/// The `[settings]` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsTable {
    #[serde(default)]
    pub points: Vec<PointTable>,
    #[serde(default)]
    pub parameters: BTreeMap<String, Exact>,
}

/// One `[[mode]]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModeTable {
    pub point: Spanned<Name>,
    pub name: Spanned<Name>,
    pub writes: Spanned<Writes>,
}

/// One `[[command]]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandTable {
    pub id: Spanned<Mixed>,
    #[serde(default)]
    pub data: Bytes,
    pub point: PointTable,
    pub ack: Spanned<AckTable>,
}

/// A command's `ack` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AckTable {
    pub id: Spanned<Mixed>,
    pub byte: Option<u16>,
    pub field: Option<u8>,
    pub sequence: Option<u16>,
    pub timeout: Option<Spanned<Period>>,
}
