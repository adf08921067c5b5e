//! A schedule and its progress, as the journal holds them.
//!
//! The keys carry the version of the format. A program that does not know them leaves them as they
//! are. Within a version, fields are only ever added.

use std::time::Duration;

use prost::Message;

use crate::control::Source;
use crate::control::stored_value::StoredValue;
use crate::model::Moment;

pub const SCHEDULE_PREFIX: &str = "schedule-v1/";
pub const PROGRESS_PREFIX: &str = "progress-v1/";
/// A slot with no more than this left does not resume after a boot. That is stored ahead of its end,
/// so a power cut just after the end cannot bring the slot back.
pub const CLOSING_TIME: Duration = Duration::from_secs(10);

/// One device's schedule. One that has been cancelled stays, with no slots, for its version.
#[derive(Clone, Message)]
pub struct StoredSchedule {
    #[prost(string, tag = "1")]
    pub device: String,
    /// The id of the command that brought it.
    #[prost(string, tag = "2")]
    pub id: String,
    #[prost(enumeration = "Source", tag = "3")]
    pub source: i32,
    #[prost(uint64, tag = "4")]
    pub version: u64,
    /// The random delay, which the slots' times already have in them.
    #[prost(uint64, tag = "5")]
    pub delay_ms: u64,
    /// In the order of their times.
    #[prost(message, repeated, tag = "6")]
    pub slots: Vec<StoredSlot>,
}

/// One slot. Its times are Unix times.
#[derive(Clone, Message)]
pub struct StoredSlot {
    /// Its place in the command, from 1.
    #[prost(uint32, tag = "1")]
    pub number: u32,
    #[prost(int64, tag = "2")]
    pub start_ms: i64,
    #[prost(int64, tag = "3")]
    pub end_ms: i64,
    #[prost(message, repeated, tag = "4")]
    pub values: Vec<StoredValue>,
}

/// How far a schedule has come. It changes often, so it is stored apart from the slots.
#[derive(Clone, Message)]
pub struct Progress {
    /// It counts only for the schedule of this version.
    #[prost(uint64, tag = "1")]
    pub version: u64,
    /// How many slots are over. It never goes down, so no step of the clock repeats a slot.
    #[prost(uint32, tag = "2")]
    pub ended: u32,
    /// The slot after those, once it has started.
    #[prost(message, optional, tag = "3")]
    pub running: Option<RunningSlot>,
}

/// A slot that has started.
#[derive(Clone, Message)]
pub struct RunningSlot {
    /// A time at which the clock was trusted.
    #[prost(message, required, tag = "1")]
    pub noted_at: Moment,
    /// How much of the slot was left then.
    #[prost(uint64, tag = "2")]
    pub left_ms: u64,
    /// The audit trail has a result for it.
    #[prost(bool, tag = "3")]
    pub has_outcome: bool,
    /// The points that it no longer sets: they were released, or given a permanent value.
    #[prost(string, repeated, tag = "4")]
    pub given_up: Vec<String>,
}

/// The time from the clock's reading to a Unix time, or zero if that has passed.
pub fn until(unix_ms: i64, clock: Moment) -> Duration {
    Duration::from_millis(unix_ms.saturating_sub(clock.unix_ms).max(0) as u64)
}

impl RunningSlot {
    /// Whether it was noted within [`CLOSING_TIME`] of its end.
    pub fn is_closing(&self) -> bool {
        Duration::from_millis(self.left_ms) <= CLOSING_TIME
    }

    /// How much of `slot` is left, by the uptime or by the calendar, whichever ends it first.
    /// `None` after a boot whose clock is not trusted.
    pub fn left(&self, slot: &StoredSlot, clock: Moment) -> Option<Duration> {
        // With a clock that has gone back, nobody can tell whether the slot's time is over.
        let has_gone_back = clock.trusted && clock.unix_ms < self.noted_at.unix_ms;
        if !clock.is_of_same_boot(self.noted_at) && (has_gone_back || self.is_closing()) {
            return Some(Duration::ZERO);
        }
        let left = Duration::from_millis(self.left_ms).saturating_sub(clock.since(self.noted_at)?);
        Some(if clock.trusted { left.min(until(slot.end_ms, clock)) } else { left })
    }
}
