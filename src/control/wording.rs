//! The words that the audit trail keeps of a command, each within a bound.

use super::audit::{Ending, Entry, SCHEDULE};
use crate::model::{Action, Assignment, CommandStatus, PointValue};

/// What a release has asked for.
pub const RELEASE: &str = "release";
/// Longer names are cut before they enter the audit trail. No real name is this long.
const MAX_NAME_CHARS: usize = 80;
/// The same for a reason, and for the words that say what was asked for.
const MAX_TEXT_CHARS: usize = 1000;

pub fn rejected(why: impl AsRef<str>) -> Ending {
    Ending::new(CommandStatus::Rejected, cut(why.as_ref(), MAX_TEXT_CHARS))
}

fn cut(text: &str, chars: usize) -> String {
    text.chars().take(chars).collect()
}

pub fn shortened(text: &str) -> String {
    cut(text, MAX_NAME_CHARS)
}

/// Notes in `entry` what is asked for.
pub fn describe(action: &Action, entry: &mut Entry) {
    let (point, text) = match action {
        Action::Set(values) => match &values[..] {
            [Assignment { point, value: PointValue::Number(it) }] => (Some(point), it.to_string()),
            [only] => (Some(&only.point), only.to_string()),
            _ => (None, values.iter().map(Assignment::to_string).collect::<Vec<_>>().join(" ")),
        },
        Action::Release(point) => (point.as_ref(), RELEASE.to_owned()),
        Action::Schedule(schedule) => (None, format!("{SCHEDULE}{} slot(s)", schedule.slots.len())),
    };
    entry.point = point.map(|point| shortened(point)).unwrap_or_default();
    entry.value = cut(&text, MAX_TEXT_CHARS);
}
