//! The protocols that a profile can name, and the facts about each.
//!
//! Code outside a protocol's own folder asks [`Protocol::spec`], unless it concerns one protocol
//! alone. `field/protocol/mod.rs` says how to add one.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{
    ByteOrder, CanIds, Checksum, Framing, Length, LineFormat, MAX_CAN_ID, ModbusLimits, Slot,
};

/// The payload of a CAN FD frame (ISO 11898-1).
pub(super) const MAX_CAN_BYTES: usize = 64;

/// A profile's `protocol`, with the settings of that protocol's own table.
#[derive(Debug, PartialEq, Eq)]
pub enum Protocol {
    /// A vendor's private serial framing.
    Frame(Framing),
    /// A vendor's lines of text.
    Line(Box<LineFormat>),
    /// The records of JK's inverter BMS.
    JkPb,
    /// Victron's text protocol.
    VeDirect,
    /// The telegrams of a smart meter's P1 port.
    Dsmr,
    Can(CanIds),
    Pylontech(Dialect),
    Modbus(ModbusLimits),
    /// Modbus, with registers that count from wherever the device has each model.
    SunSpec(ModbusLimits),
    /// JSON, published to the local endpoint or printed by a program.
    Mqtt,
}

/// What differs between the batteries that use Pylontech's ASCII framing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub version: u8,
    pub first_address: u8,
}

/// The kinds of port that a protocol runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// A serial port, or a converter that passes its bytes on.
    Serial,
    /// A serial port, a converter, or Modbus TCP.
    SerialOrTcp,
    /// SocketCAN, or an slcan adapter.
    Can,
    /// The gateway's own MQTT endpoint, or a program's output.
    Json,
}

/// All that the configuration, the profile files and the tools need to know about a protocol.
#[derive(Debug)]
pub struct ProtocolSpec {
    /// The value of a profile's `protocol` key.
    pub name: &'static str,
    pub transport: Transport,
    /// The keys and tables that its profiles may have, apart from those that every profile may.
    pub keys: &'static [&'static str],
    /// The speed of the serial port, where neither the profile nor the bus gives one.
    pub baud: Option<u32>,
    /// The default of a profile's `byte_order`.
    pub byte_order: ByteOrder,
    /// The highest id of a message.
    pub max_id: u32,
    /// Where a message's id is the command that asks for it: the commands that change nothing.
    pub read_commands: Option<&'static [u32]>,
    pub max_payload_bytes: usize,
    /// The highest id and the longest payload of a frame that the gateway can send, if it can.
    pub sendable: Option<(u32, usize)>,
    /// The addresses that tell the devices of one line apart, if there are any.
    pub addresses: Option<RangeInclusive<u8>>,
    pub default_address: u8,
    /// A device says nothing unless it is asked.
    pub polls_all: bool,
    /// A device is a stack, and each of its modules answers for itself.
    pub has_modules: bool,
    /// A device lists its models, and a message's registers count from its model's start.
    pub has_models: bool,
    /// What stands before the number in a name such as `module2_voltage`.
    pub module_prefix: Option<&'static str>,
    /// The addresses that `ampgate doctor` tries when a device is silent.
    pub probe_addresses: fn() -> Vec<u8>,
    /// How long it waits at each. `None` stands for most of the device's timeout.
    pub probe_wait: Option<Duration>,
    /// How much longer than a second or two a working device may be silent, if nobody asks it.
    pub pause: Duration,
}

/// The facts that hold unless a protocol says otherwise.
const BASE: ProtocolSpec = ProtocolSpec {
    name: "",
    transport: Transport::Serial,
    keys: &[],
    baud: None,
    byte_order: ByteOrder::Big,
    max_id: 0xFFFF,
    read_commands: None,
    max_payload_bytes: 0,
    sendable: None,
    addresses: None,
    default_address: 1,
    polls_all: false,
    has_modules: false,
    has_models: false,
    module_prefix: None,
    probe_addresses: Vec::new,
    probe_wait: None,
    pause: Duration::ZERO,
};

/// Its limits and addresses depend on the framing: see [`frame_spec`].
#[rustfmt::skip]
const FRAME: ProtocolSpec = ProtocolSpec {
    name: "frame",
    keys: &[
        "[frame]", "[[command]]", "request", "part_bytes", "first_part", "stack",
        "byte", "count", "optional", "when", "sum",
    ],
    byte_order: ByteOrder::Little,
    probe_addresses: || (1..=16).collect(),
    ..BASE
};

/// Its limits and addresses depend on the format.
#[rustfmt::skip]
const LINE: ProtocolSpec = ProtocolSpec {
    name: "line",
    keys: &[
        "[line]", "[[command]]", "request", "stack",
        "byte", "field", "count", "optional", "when", "sum",
    ],
    max_id: u32::MAX,
    probe_addresses: || (1..=16).collect(),
    ..BASE
};

const JK_PB: ProtocolSpec = ProtocolSpec {
    name: "jk-pb",
    keys: &["stack", "byte", "count", "optional", "when", "sum"],
    baud: Some(115_200),
    byte_order: ByteOrder::Little,
    max_id: 0xFF,
    // The settings, the measurements and the identity.
    read_commands: Some(&[1, 2, 3]),
    max_payload_bytes: 300,
    addresses: Some(0..=15),
    polls_all: true,
    probe_addresses: || (1..=15).collect(),
    // The battery at address 0 goes through all addresses in turn.
    pause: Duration::from_secs(7),
    ..BASE
};

const VE_DIRECT: ProtocolSpec =
    ProtocolSpec { name: "vedirect", keys: &["key"], baud: Some(19_200), ..BASE };

const DSMR: ProtocolSpec = ProtocolSpec {
    name: "dsmr",
    keys: &["key"],
    baud: Some(115_200),
    // Before version 5, a meter sends every 10 s.
    pause: Duration::from_secs(10),
    ..BASE
};

#[rustfmt::skip]
const CAN: ProtocolSpec = ProtocolSpec {
    name: "can",
    transport: Transport::Can,
    keys: &[
        "[can]", "keep_alive", "[[command]]", "request", "part_bytes", "first_part",
        "byte", "count", "optional", "when", "sum",
    ],
    byte_order: ByteOrder::Little,
    max_id: MAX_CAN_ID,
    max_payload_bytes: MAX_CAN_BYTES,
    // The gateway sends classic frames only.
    sendable: Some((MAX_CAN_ID, 8)),
    ..BASE
};

#[rustfmt::skip]
const PYLONTECH: ProtocolSpec = ProtocolSpec {
    name: "pylontech",
    keys: &[
        "[pylontech]", "stack", "header", "all_modules",
        "byte", "count", "optional", "when", "sum",
    ],
    max_id: 0xFF,
    // 0x94 changes settings and 0x95 switches the battery off, so a profile cannot name any it likes.
    read_commands: Some(&[0x42, 0x44, 0x47, 0x4F, 0x51, 0x61, 0x62, 0x63, 0x92, 0x93, 0x96]),
    // The length field has 12 bits, and counts hex digits.
    max_payload_bytes: 2047,
    addresses: Some(0..=254),
    polls_all: true,
    has_modules: true,
    module_prefix: Some("module"),
    // Any module of the first group, and the first module of each other group.
    probe_addresses: || (0..16).chain((18..128).step_by(16)).collect(),
    ..BASE
};

const MODBUS: ProtocolSpec = ProtocolSpec {
    name: "modbus",
    transport: Transport::SerialOrTcp,
    keys: &["[modbus]", "table", "present", "registers", "exponent", "watchdog", "when", "sum"],
    // The default of nearly every inverter and meter.
    baud: Some(9600),
    // On a serial line 0 is a broadcast, which nothing answers.
    addresses: Some(1..=255),
    polls_all: true,
    // The rest are reserved (Modbus over serial line 1.02, 2.2).
    probe_addresses: || (1..=247).collect(),
    // A reply names its unit, so one that comes while a later unit is tried counts too.
    probe_wait: Some(Duration::from_millis(60)),
    ..BASE
};

#[rustfmt::skip]
const SUNSPEC: ProtocolSpec = ProtocolSpec {
    name: "sunspec",
    keys: &[
        "[modbus]", "repeat", "present", "absolute", "from_model",
        "registers", "exponent", "watchdog",
    ],
    has_models: true,
    module_prefix: Some("instance"),
    ..MODBUS
};

const MQTT: ProtocolSpec = ProtocolSpec {
    name: "mqtt",
    transport: Transport::Json,
    keys: &["suffix", "match", "time", "path"],
    ..BASE
};

impl ProtocolSpec {
    /// Every protocol, for the errors that say which ones take a key.
    pub const ALL: &[Self] =
        &[FRAME, LINE, JK_PB, VE_DIRECT, DSMR, CAN, PYLONTECH, MODBUS, SUNSPEC, MQTT];

    /// Whether a profile of this protocol may have `key`.
    pub fn takes(&self, key: &str) -> bool {
        self.keys.contains(&key)
    }
}

impl Protocol {
    /// The protocol's facts, with this profile's settings worked in.
    pub fn spec(&self) -> ProtocolSpec {
        match self {
            Self::Frame(framing) => frame_spec(framing),
            Self::Line(format) => ProtocolSpec {
                max_payload_bytes: format.max_payload_bytes(),
                addresses: format.address.as_ref().map(|_| 0..=255),
                ..LINE
            },
            Self::JkPb => JK_PB,
            Self::VeDirect => VE_DIRECT,
            Self::Dsmr => DSMR,
            Self::Can(ids) => ProtocolSpec { addresses: ids.address.map(|it| 0..=it.max()), ..CAN },
            Self::Pylontech(it) => ProtocolSpec { default_address: it.first_address, ..PYLONTECH },
            Self::Modbus(it) => ProtocolSpec { default_address: it.address, ..MODBUS },
            Self::SunSpec(it) => ProtocolSpec { default_address: it.address, ..SUNSPEC },
            Self::Mqtt => MQTT,
        }
    }

    /// The settings of `[modbus]`, if the device is read in registers.
    pub fn modbus(&self) -> Option<ModbusLimits> {
        match *self {
            Self::Modbus(limits) | Self::SunSpec(limits) => Some(limits),
            _ => None,
        }
    }

    pub fn has_addresses(&self) -> bool {
        self.spec().addresses.is_some()
    }

    /// False where a frame does not say which message it is.
    pub fn has_ids(&self) -> bool {
        match self {
            Self::Frame(framing) => framing.id.is_some(),
            Self::Line(format) => format.id.is_some(),
            _ => true,
        }
    }

    /// Whether only its size can show that a frame has lost bytes, or has run into the next.
    pub fn is_unchecked(&self) -> bool {
        match self {
            Self::Frame(it) => it.checksum == Checksum::None && it.length == Length::Delimited,
            Self::Line(format) => format.checksum == Checksum::None,
            _ => false,
        }
    }

    /// Whether one state machine can serve devices of both protocols.
    pub fn shares_a_line_with(&self, other: &Self) -> bool {
        self == other
            || (self.modbus().is_some() && other.modbus().is_some())
            || matches!((self, other), (Self::Can(_), Self::Can(_)))
            || matches!((self, other), (Self::Pylontech(_), Self::Pylontech(_)))
    }
}

fn frame_spec(framing: &Framing) -> ProtocolSpec {
    let (max_id, max_payload_bytes) =
        (framing.id.map_or(0xFF, Slot::max), framing.max_payload_bytes());
    ProtocolSpec {
        max_id,
        max_payload_bytes,
        sendable: Some((max_id, max_payload_bytes)),
        // A request's address must not overflow, and must not be another device's.
        addresses: framing.address.map(|slot| match slot.request_offset {
            0 => 0..=255,
            offset => 1..=offset.min(255 - offset),
        }),
        ..FRAME
    }
}
