//! A command to a device, and what comes of it.

use std::fmt;
use std::time::Duration;

use rust_decimal::Decimal;

/// The most points that one command or one slot sets.
pub const MAX_VALUES: usize = 16;

/// A request to one device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Command {
    pub id: String,
    pub device: String,
    pub action: Action,
    pub expires_unix_ms: Option<i64>,
    pub ttl: Option<Duration>,
    pub hold: Option<Duration>,
    pub issued_unix_ms: Option<i64>,
}

/// What a command asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Sets all of these points, in this order, or none.
    Set(Vec<Assignment>),
    /// Ends the hold of this point, or of all the device's points.
    Release(Option<String>),
    /// Takes the place of the device's schedule.
    Schedule(Schedule),
}

impl Action {
    /// Sets one point.
    pub fn set(point: &str, value: PointValue) -> Self {
        Self::Set(vec![Assignment { point: point.to_owned(), value }])
    }
}

impl Default for Action {
    fn default() -> Self {
        Self::Set(Vec::new())
    }
}

/// A point, and the value that it is to have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub point: String,
    pub value: PointValue,
}

impl fmt::Display for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.point, self.value)
    }
}

/// A value as a command gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PointValue {
    /// In the point's unit.
    Number(Decimal),
    /// One of the point's labels, or for a flag `true` or `false`.
    Label(String),
}

impl PointValue {
    /// `None` unless it is `true` or `false`.
    pub fn as_boolean(&self) -> Option<bool> {
        match self {
            Self::Number(_) => None,
            Self::Label(label) => label.parse().ok(),
        }
    }
}

impl fmt::Display for PointValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Label(label) => label.fmt(f),
        }
    }
}

/// The values that a device is to hold at times to come. One with no slots cancels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// `None` stands for one more than the stored schedule's.
    pub version: Option<u64>,
    /// All slots are delayed by one random time of up to this.
    pub randomize: Duration,
    pub slots: Vec<Slot>,
}

/// One span of time in a [`Schedule`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub start_unix_ms: i64,
    pub duration: Duration,
    pub values: Vec<Assignment>,
}

/// How far a command has come. The numbers are stored, and are those of `command.proto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum CommandStatus {
    Pending = 0,
    Applied = 1,
    Rejected = 2,
    Expired = 3,
    Failed = 4,
    Reverted = 5,
    Scheduled = 6,
}

impl fmt::Display for CommandStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What a command's sender is told.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommandResult {
    pub id: String,
    pub status: CommandStatus,
    /// What the device holds now.
    pub value: Option<Decimal>,
    /// The label of `value`, or empty.
    pub label: String,
    /// What the device holds now, if several points were set.
    pub values: Vec<Assignment>,
    pub reason: String,
    pub device: String,
    pub point: String,
    /// `None` if the clock was not trusted.
    pub unix_ms: Option<i64>,
    /// Its id and status may be those of other results too, as with a slot that resumes. So its
    /// JSON also says where and when it came about.
    pub is_one_of_several: bool,
}

/// A number as JSON or a person writes it. `None` unless a decimal holds it exactly.
pub fn parse_decimal(text: &str) -> Option<Decimal> {
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let mut value = Decimal::from_str_exact(digits).ok().filter(|_| !digits.contains('_'))?;
    let scale = i64::from(value.scale()) - i64::from(exponent.parse::<i16>().ok()?);
    value.set_scale(scale.max(0).try_into().ok()?).ok()?;
    (scale..0).try_fold(value, |value, _| value.checked_mul(Decimal::TEN)).map(|it| it.normalize())
}
