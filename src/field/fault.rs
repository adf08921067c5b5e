//! What can be wrong on a bus. Each kind is counted, and logged at a limited rate.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::protocol::modbus::sunspec::BASES;
use crate::model::Uptime;
use crate::observe::{Throttle, seconds};
use crate::profile::Read;

/// A fault is ongoing when it has come this often, each time soon after the last. Any bus has one
/// now and then, such as the frame that was under way when its port was opened.
const LEAST_IN_A_ROW: u64 = 3;
const CALM: Duration = Duration::from_mins(1);

/// Something that went wrong on a bus. None of these stops the bus from being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This many bytes belonged to no frame.
    Noise(usize),
    Checksum,
    /// The frame ended before its last point. The points that fit were kept.
    Short {
        id: u32,
    },
    /// Its size does not fit, and it has no checksum to vouch for it. It was dropped.
    Misfit {
        id: u32,
    },
    UnknownId {
        id: u32,
    },
    /// A reply that fits no request.
    Unexpected,
    NoAnswer {
        id: u32,
    },
    Refused {
        id: u32,
        code: u8,
    },
    /// A Modbus request timed out.
    Silent {
        unit: u8,
    },
    /// A Modbus gateway says that the unit behind it does not answer.
    Unreachable {
        unit: u8,
    },
    /// A Modbus reply came after its timeout, and was not used.
    Late {
        unit: u8,
    },
    Exception {
        unit: u8,
        read: Read,
        code: u8,
    },
    /// A reply from a unit that no device has.
    OtherUnit {
        unit: u8,
    },
    /// A Solarman stick has this serial number, and the port names another.
    OtherStick {
        serial: u32,
    },
    NotSunSpec {
        unit: u8,
        /// The one that the site gave.
        base: Option<u16>,
    },
    /// A Modbus TCP reply has more bytes than its registers, and they may stand anywhere.
    Garbled {
        unit: u8,
        read: Read,
    },
    /// A Modbus unit keeps failing this read while it answers others.
    Unanswered {
        unit: u8,
        read: Read,
    },
    /// Someone else sends requests on this line.
    OtherMaster,
    /// Its sender sent it again. The repeat was dropped.
    Retransmission,
    /// A publish on a sensor's topic had none of its profile's points.
    Unreadable,
    /// A program's line was too long, was no JSON, or had none of its profile's points.
    UnreadableLine,
}

/// With `_` for each space these name figures of the status, so they are kept for ever.
const KINDS: [&str; 13] = [
    "noise bytes",
    "bad checksums",
    "short frames",
    "unknown ids",
    "unexpected replies",
    "timeouts",
    "refusals",
    "late replies",
    "replies from other units",
    "requests of another master",
    "retransmissions",
    "unreadable publishes",
    "unanswered registers",
];

pub fn fault_kinds() -> impl Iterator<Item = String> {
    KINDS.iter().map(|kind| kind.replace(' ', "_"))
}

impl Fault {
    /// False for what a sound bus has too.
    fn is_error(self) -> bool {
        !matches!(self, Self::UnknownId { .. } | Self::OtherMaster | Self::Retransmission)
    }

    /// An index into [`KINDS`], and how much to count.
    fn tally(self) -> (usize, u64) {
        match self {
            Self::Noise(bytes) => (0, bytes as u64),
            Self::Checksum => (1, 1),
            Self::Short { .. } | Self::Misfit { .. } => (2, 1),
            Self::UnknownId { .. } => (3, 1),
            Self::Unexpected | Self::Garbled { .. } => (4, 1),
            Self::NoAnswer { .. } | Self::Silent { .. } | Self::Unreachable { .. } => (5, 1),
            Self::Refused { .. } | Self::Exception { .. } | Self::NotSunSpec { .. } => (6, 1),
            Self::Late { .. } => (7, 1),
            Self::OtherUnit { .. } | Self::OtherStick { .. } => (8, 1),
            Self::OtherMaster => (9, 1),
            Self::Retransmission => (10, 1),
            Self::Unreadable | Self::UnreadableLine => (11, 1),
            Self::Unanswered { .. } => (12, 1),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Noise(_) => {
                write!(f, "noise between frames; if it lasts, check the baud rate and the wiring")
            }
            Self::Checksum => write!(f, "a frame with a bad checksum"),
            Self::Short { id } => write!(
                f,
                "frame {id:#04X} is shorter than in the profile; the points that fit are kept"
            ),
            Self::Misfit { id } => {
                write!(f, "frame {id:#04X} has no checksum and an unusual size, so it is dropped")
            }
            Self::UnknownId { id } => {
                write!(f, "unknown id {id:#04X}, which no profile on this bus has")
            }
            Self::Unexpected => write!(f, "a reply that fits no request"),
            Self::NoAnswer { id } => write!(f, "no answer to request {id:#04X}"),
            Self::Refused { id, code } => {
                write!(f, "request {id:#04X} was refused with code {code:#04X}")
            }
            Self::Silent { unit } => {
                write!(f, "no answer from unit {unit}; `ampgate doctor` can tell why")
            }
            Self::Unreachable { unit } => {
                write!(f, "the Modbus gateway cannot reach unit {unit}; check the address")
            }
            Self::Late { unit } => {
                write!(f, "unit {unit} answered too late; raise the device's timeout")
            }
            Self::Exception { unit, read, code } => {
                write!(
                    f,
                    "unit {unit} refused {read} with exception {code} ({}){}",
                    exception_name(*code),
                    if *code == 2 { read.numbering_hint() } else { "" }
                )
            }
            Self::OtherUnit { unit } => {
                write!(f, "a reply from unit {unit}, which is no device's address")
            }
            Self::OtherStick { serial } => {
                write!(f, "the stick has the serial number {serial}, and not the one in the port")
            }
            Self::UnreadableLine => write!(
                f,
                "a line is no JSON object of up to 64 KiB with one of the profile's points; print one object a line, and check the paths"
            ),
            Self::NotSunSpec { unit, base: Some(base) } => {
                write!(f, "unit {unit} has no SunSpec marker at its base, {base}")
            }
            Self::NotSunSpec { unit, base: None } => {
                write!(
                    f,
                    "unit {unit} has no SunSpec marker at any of {BASES:?}; if its map is elsewhere, set base"
                )
            }
            Self::Garbled { unit, read } => {
                write!(
                    f,
                    "the reply of unit {unit} for {read} has bytes too many, so it is not used"
                )
            }
            Self::Unanswered { unit, read } => {
                write!(
                    f,
                    "unit {unit} answers other requests, but gives no usable reply for {read}"
                )
            }
            Self::Retransmission => {
                write!(f, "a message was sent again, and the repeat is dropped")
            }
            Self::Unreadable => write!(
                f,
                "a publish has none of its profile's points; check their paths, or narrow the device's source"
            ),
            Self::OtherMaster => {
                write!(f, "another master polls this bus, so we only listen while it does")
            }
        }
    }
}

/// Modbus application protocol 1.1b3, section 7.
fn exception_name(code: u8) -> &'static str {
    match code {
        1 => "illegal function",
        2 => "illegal address",
        3 => "illegal value",
        4 => "device failure",
        5 | 6 => "busy",
        _ => "not a standard one",
    }
}

/// One kind of fault on one bus. It is printed as JSON, so the names are kept for ever.
#[derive(Debug, Serialize, Deserialize)]
pub struct FaultStatus {
    pub kind: String,
    /// False for what a sound bus has too.
    pub is_error: bool,
    /// Since the bus was started.
    pub count: u64,
    /// The last one, in words, and how long ago it was.
    pub last: String,
    pub age_seconds: f64,
    /// It keeps coming.
    pub ongoing: bool,
    /// The last one was a device's word that it is busy.
    #[serde(default)]
    pub busy: bool,
}

#[derive(Default)]
struct Tally {
    total: u64,
    in_a_row: u64,
    last: Option<(Fault, Uptime)>,
    throttle: Throttle,
}

/// The faults of one bus.
pub struct FaultLog {
    bus: String,
    kinds: [Tally; KINDS.len()],
}

impl FaultLog {
    pub fn new(bus: &str) -> Self {
        Self { bus: bus.to_owned(), kinds: Default::default() }
    }

    pub fn record(&mut self, fault: Fault, now: Uptime) {
        let (kind, amount) = fault.tally();
        let Tally { total, in_a_row, last, throttle } = &mut self.kinds[kind];
        let goes_on = last.replace((fault, now)).is_some_and(|(_, then)| now - then < CALM);
        *in_a_row = if goes_on { *in_a_row + 1 } else { 1 };
        *total += amount;
        if throttle.allows(now) {
            log::warn!("{}: {fault} ({} so far: {total})", self.bus, KINDS[kind]);
        } else {
            log::trace!("{}: {fault}", self.bus);
        }
    }

    pub fn status(&self, now: Uptime) -> Vec<FaultStatus> {
        let status = |(kind, tally): (String, &Tally)| {
            let (fault, then) = tally.last?;
            Some(FaultStatus {
                kind,
                is_error: fault.is_error(),
                count: tally.total,
                last: fault.to_string(),
                age_seconds: seconds(now - then),
                ongoing: tally.in_a_row >= LEAST_IN_A_ROW && now - then < CALM,
                busy: matches!(fault, Fault::Exception { code: 5 | 6, .. }),
            })
        };
        fault_kinds().zip(&self.kinds).filter_map(status).collect()
    }

    pub fn log_totals(&self) {
        let counted = KINDS.iter().zip(&self.kinds).filter(|(_, tally)| tally.total > 0);
        let totals: Vec<String> =
            counted.map(|(kind, tally)| format!("{kind}: {}", tally.total)).collect();
        if !totals.is_empty() {
            log::warn!("{}: in all, {}", self.bus, totals.join(", "));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at_ms;

    #[test]
    fn a_fault_is_ongoing_only_while_it_keeps_coming() {
        let mut log = FaultLog::new("bus");
        let ongoing = [0, 100, 200, 210, 220].map(|second| {
            log.record(Fault::Noise(9), at_ms(1000 * second));
            log.status(at_ms(1000 * second))[0].ongoing
        });
        assert_eq!(ongoing, [false, false, false, false, true]);
        let later = &log.status(at_ms(280_000))[0];
        assert_eq!((&*later.kind, later.count, later.ongoing), ("noise_bytes", 45, false));
    }
}
