//! What is stored for a point: its lease, its write budget and its newest command.

use std::fmt;
use std::time::Duration;

use prost::Message;

use super::Source;
use crate::config::Writable;
use crate::model::Moment;
use crate::profile::WriteMethod;

const PREFIX: &str = "point/";
/// The key prefix of a lease whose device's name another device has taken.
pub const ORPHAN_PREFIX: &str = "orphan/";
/// The period over which a profile's `daily_writes` are counted.
pub const BUDGET_PERIOD: Duration = Duration::from_hours(24);
/// How far a sender's clock may be ahead of ours.
pub const MAX_CLOCK_LEAD: Duration = Duration::from_mins(5);

/// How long after a revert a slow device may still show a commanded value.
const SETTLING_TIME: Duration = Duration::from_mins(1);
/// How many of a lease's commanded values are remembered.
const MAX_COMMANDED: usize = 16;

/// When a command was issued.
#[derive(Clone, Copy)]
pub enum IssueTime {
    /// The command states no time, so it counts as issued when it arrived.
    OnArrival,
    /// The time that the command states, by its sender's clock.
    Stated(Moment),
    /// A consumer made the command from a message that was received at this time.
    Caused(Moment),
}

/// What the journal holds for one writable point. Fields are only ever added.
#[derive(Clone, PartialEq, Message)]
pub struct PointRecord {
    #[prost(string, tag = "1")]
    pub device: String,
    #[prost(string, tag = "2")]
    pub point: String,
    #[prost(message, optional, tag = "3")]
    pub lease: Option<Lease>,
    /// How many writes have been made since `budget_start`.
    #[prost(uint32, tag = "4")]
    writes: u32,
    #[prost(message, optional, tag = "5")]
    budget_start: Option<Moment>,
    /// When the newest command that was taken was issued.
    #[prost(message, optional, tag = "6")]
    pub newest: Option<Moment>,
    /// When that command arrived.
    #[prost(message, optional, tag = "7")]
    newest_came: Option<Moment>,
    /// The raw values that were commanded last, under `lease` or else under `undone`.
    #[prost(uint64, repeated, tag = "8")]
    pub commanded: Vec<u64>,
    /// The lease that was undone last.
    #[prost(message, optional, tag = "9")]
    undone: Option<Lease>,
    #[prost(message, optional, tag = "10")]
    undone_at: Option<Moment>,
}

/// Says that the device may hold a value that we gave it, and how to undo that. It has no end time,
/// because a start undoes every lease.
#[derive(Clone, PartialEq, Message)]
pub struct Lease {
    /// The id of the command that holds the lease.
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(enumeration = "Source", tag = "2")]
    pub source: i32,
    /// The value to restore, as a decimal. If it is empty, `bits_before` are restored.
    #[prost(string, tag = "3")]
    pub safe: String,
    /// What the device held before the first command.
    #[prost(uint64, tag = "4")]
    pub bits_before: u64,
    /// Where the lease was taken. Leases of the first release have neither this nor `gateway`.
    #[prost(message, optional, tag = "5")]
    pub place: Option<Place>,
    /// The id of the gateway that took it.
    #[prost(string, tag = "6")]
    pub gateway: String,
    /// The point had no safe value, so `safe` is only what `bits_before` meant at the time.
    #[prost(bool, tag = "7")]
    pub is_as_before: bool,
    /// For a shared point, the term of the command's claim. It is 0 if that is not known.
    #[prost(uint64, tag = "8")]
    pub term: u64,
    /// Its place, from 1, among the writes of a transaction, which are undone from the last to the
    /// first. It is 0 for a command with one write.
    #[prost(uint32, tag = "9")]
    pub rank: u32,
    /// The point that this one was written for, which reports the revert of both. It may be empty.
    #[prost(string, tag = "10")]
    pub part_of: String,
    /// The register is persistent, and held the value already. So a start need not write it.
    #[prost(bool, tag = "11")]
    pub is_unwritten: bool,
    /// A schedule's slot holds it.
    #[prost(bool, tag = "12")]
    pub is_slot: bool,
}

impl Lease {
    /// The same lease, marked as taken at `target` by `gateway`.
    pub fn taken_at(self, target: &Writable, gateway: &str) -> Self {
        Self { place: Some(Place::of(target)), gateway: gateway.to_owned(), ..self }
    }

    /// The same lease, without what identifies the command that holds it.
    pub fn without_command(self) -> Self {
        Self { id: String::new(), source: Source::Gateway as i32, term: 0, is_slot: false, ..self }
    }
}

/// Where a point is, whatever the configuration calls its bus and its device.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Place {
    #[prost(string, tag = "1")]
    pub port: String,
    #[prost(uint32, tag = "2")]
    address: u32,
    /// The point's first register, if it has registers.
    #[prost(uint32, optional, tag = "3")]
    register: Option<u32>,
    /// The id of the point's command, if it is sent as a frame.
    #[prost(uint32, optional, tag = "4")]
    frame_id: Option<u32>,
}

impl Place {
    pub fn of(target: &Writable) -> Self {
        let registers = target.setting.field.registers.iter();
        Self {
            port: target.port.clone(),
            address: target.address.into(),
            register: registers.map(|register| register.address.into()).min(),
            frame_id: match target.setting.method {
                WriteMethod::Frame { id, .. } => Some(id),
                WriteMethod::Registers { .. } | WriteMethod::Mode => None,
            },
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { port, address, register, frame_id } = self;
        match (frame_id, register) {
            (Some(id), _) => write!(f, "{port}, id {id:#04X}"),
            (None, Some(register)) => write!(f, "{port}, address {address}, register {register}"),
            (None, None) => write!(f, "{port}, address {address}"),
        }
    }
}

impl PointRecord {
    pub fn new(device: &str, point: &str) -> Self {
        Self { device: device.to_owned(), point: point.to_owned(), ..Self::default() }
    }

    /// The record's key in the journal.
    pub fn key(&self) -> String {
        format!("{PREFIX}{}/{}", self.device, self.point)
    }

    /// A key for the record that is not the key of any set-point.
    pub fn orphan_key(&self) -> String {
        let place = self.lease.as_ref().and_then(|lease| lease.place.clone()).unwrap_or_default();
        let hash = crc32fast::hash(&place.encode_to_vec());
        format!("{ORPHAN_PREFIX}{}/{}/{hash:08x}", self.device, self.point)
    }

    /// Whether `key` is the key of a point's record.
    pub fn is_key(key: &str) -> bool {
        key.starts_with(PREFIX) || key.starts_with(ORPHAN_PREFIX)
    }

    /// Remembers a raw value that a command is about to write.
    pub fn note_commanded(&mut self, bits: u64) {
        self.commanded.retain(|&earlier| earlier != bits);
        if self.commanded.len() >= MAX_COMMANDED {
            self.commanded.remove(0);
        }
        self.commanded.push(bits);
    }

    /// Remembers a lease whose safe value has just been written.
    pub fn note_undone(&mut self, lease: Lease, clock: Moment) {
        self.undone = Some(lease.without_command());
        self.undone_at = Some(clock);
    }

    /// Forgets the last lease, which no longer says what the device should hold.
    pub fn forget_undone(&mut self) {
        self.undone = None;
        self.undone_at = None;
        self.commanded.clear();
    }

    /// Whether a lease was undone so recently that a slow device may not show it yet.
    pub fn is_settling(&self, clock: Moment) -> bool {
        self.undone_at.and_then(|at| clock.since(at)).is_some_and(|age| age < SETTLING_TIME)
    }

    /// The lease that has just been undone at `place`, if `bits` are one of its commanded values.
    /// The device is then slow to show its safe value.
    pub fn still_shown(&self, bits: u64, place: &Place, clock: Moment) -> Option<&Lease> {
        let lease = self.undone.as_ref().filter(|it| it.place.as_ref() == Some(place))?;
        (self.is_settling(clock) && self.commanded.contains(&bits)).then_some(lease)
    }

    /// Whether the open lease may have left `bits` in a device. An older version stored no
    /// commanded values, so then it may have left any but the one before.
    pub fn may_have_left(&self, bits: u64) -> bool {
        let is_commanded = self.commanded.is_empty() || self.commanded.contains(&bits);
        is_commanded && self.lease.as_ref().is_some_and(|lease| lease.bits_before != bits)
    }

    /// How many writes count against the daily budget, and for how much longer.
    pub fn spent(&self, clock: Moment) -> (u32, Duration) {
        let age = self.budget_start.and_then(|start| clock.since(start)).unwrap_or_default();
        let rest = BUDGET_PERIOD.saturating_sub(age);
        (if rest.is_zero() { 0 } else { self.writes }, rest)
    }

    /// Takes one write from the daily budget. Returns false if none is left. The period starts
    /// again, with its count kept, if a boot without a clock has made its age unknown.
    pub fn spend_write(&mut self, daily_writes: u32, clock: Moment) -> bool {
        match self.budget_start.and_then(|start| clock.since(start)) {
            Some(age) if age >= BUDGET_PERIOD => {
                self.writes = 0;
                self.budget_start = Some(clock);
            }
            Some(_) => {}
            None => self.budget_start = Some(clock),
        }
        let is_left = self.writes < daily_writes;
        self.writes += u32::from(is_left);
        is_left
    }

    /// Whether a command that was issued later has already been taken. For a shared point,
    /// `owners_newest` is the issue time of its owner's newest command.
    pub fn is_older(
        &self,
        issued: IssueTime,
        owners_newest: Option<Moment>,
        clock: Moment,
    ) -> bool {
        // Two gateways that hear one alarm receive it at nearly the same time, and neither is late.
        let owners_newest = if let IssueTime::Stated(_) = issued { owners_newest } else { None };
        let issued = match issued {
            IssueTime::OnArrival => return false,
            // A sender whose clock is ahead must not shut out an alarm that came after its command.
            IssueTime::Caused(at) if self.newest_came.is_some_and(|came| !is_later(came, at)) => {
                return false;
            }
            IssueTime::Stated(at) | IssueTime::Caused(at) => at,
        };
        // No command is taken that far ahead, so our own clock was wrong then.
        let horizon_ms = clock.unix_ms.saturating_add(MAX_CLOCK_LEAD.as_millis() as i64);
        let is_credible = |at: &Moment| !(at.trusted && clock.trusted) || at.unix_ms <= horizon_ms;
        self.newest
            .into_iter()
            .chain(owners_newest)
            .filter(is_credible)
            .any(|newest| is_later(newest, issued))
    }

    /// Remembers the issue time of a command that has been taken.
    pub fn note_newest(&mut self, issued: IssueTime, clock: Moment) {
        self.newest_came = Some(clock);
        self.newest = Some(match issued {
            IssueTime::OnArrival => clock,
            IssueTime::Stated(at) | IssueTime::Caused(at) => at,
        });
    }
}

fn is_later(one: Moment, other: Moment) -> bool {
    if one.trusted && other.trusted {
        return one.unix_ms > other.unix_ms;
    }
    one.since(other).is_some_and(|lead| !lead.is_zero())
}
