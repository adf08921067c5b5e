//! Commands from their payloads, and results to theirs, as protobuf and as JSON.

mod json;
mod protobuf;
#[cfg(test)]
mod tests;

use bytes::Bytes;
pub use json::{command_to_json, read_schedule, unix_ms};
pub use protobuf::values_of;

use crate::model::{Action, Assignment, Command, CommandResult, MAX_VALUES};

const MAX_PAYLOAD_BYTES: usize = 4096;
/// Two days of quarter hours fit.
const MAX_SCHEDULE_BYTES: usize = 32 << 10;
/// No payload above this is even searched for its id.
const MAX_SEARCHED_BYTES: usize = 256 << 10;
const MAX_SLOTS: usize = 256;
pub const MAX_ID_BYTES: usize = 128;
pub const INEXACT: &str = "value must be a number of up to 28 digits";
const ONE_FORM: &str = "it must have only one of value, values, release and slots";

/// The form of a command and of its result. Each has its own pair of topics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Protobuf,
    Json,
}

/// Why a payload is no command.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed {
    /// The command's id, if it could be read. Without one, no result can be sent.
    pub id: Option<String>,
    pub why: String,
}

impl Encoding {
    /// Parses the payload of a command topic.
    pub fn command(self, payload: &[u8]) -> Result<Command, Malformed> {
        let nameless = |why: &str| Malformed { id: None, why: why.to_owned() };
        let too_large = || nameless("it has more than 4096 bytes");
        if payload.len() > MAX_SEARCHED_BYTES {
            return Err(too_large());
        }
        let outline = match self {
            Self::Protobuf => protobuf::outline(payload).ok_or("it is no protobuf"),
            Self::Json => json::outline(payload).ok_or("it is no JSON object"),
        };
        if payload.len() > MAX_PAYLOAD_BYTES && !matches!(outline, Ok((_, true))) {
            return Err(too_large());
        }
        let (id, _) = outline.map_err(nameless)?;
        if !(1..=MAX_ID_BYTES).contains(&id.len()) {
            return Err(nameless("it has no id of 1 to 128 bytes of text"));
        }
        let command = match self {
            _ if payload.len() > MAX_SCHEDULE_BYTES => Err("it has more than 32 KiB".to_owned()),
            Self::Protobuf => protobuf::command(payload),
            Self::Json => json::command(payload),
        };
        match command.and_then(checked) {
            Ok(command) => Ok(Command { id, ..command }),
            Err(why) => Err(Malformed { id: Some(id), why }),
        }
    }

    /// The payload for a result topic.
    pub fn result(self, result: &CommandResult) -> Bytes {
        match self {
            Self::Protobuf => protobuf::result(result),
            Self::Json => json::result(result),
        }
    }
}

/// Refuses what no gateway could carry out, whatever its encoding.
fn checked(command: Command) -> Result<Command, String> {
    match &command.action {
        Action::Set(values) => check_values(values)?,
        _ if command.hold.is_some() => return Err("hold is only for value and values".to_owned()),
        Action::Release(_) => {}
        Action::Schedule(schedule) if schedule.slots.len() > MAX_SLOTS => {
            return Err(format!("it has more than {MAX_SLOTS} slots"));
        }
        Action::Schedule(schedule) => {
            for (index, slot) in schedule.slots.iter().enumerate() {
                check_values(&slot.values).map_err(|why| in_slot(index, &why))?;
            }
        }
    }
    Ok(command)
}

fn check_values(values: &[Assignment]) -> Result<(), String> {
    if !(1..=MAX_VALUES).contains(&values.len()) {
        return Err(format!("values must have 1 to {MAX_VALUES} points"));
    }
    for (at, Assignment { point, .. }) in values.iter().enumerate() {
        if values[..at].iter().any(|earlier| earlier.point == *point) {
            return Err(format!("{point} is given twice"));
        }
    }
    Ok(())
}

/// Says which slot a mistake is in. People count slots from 1.
pub fn in_slot(index: usize, why: &str) -> String {
    format!("slot {}: {why}", index + 1)
}
