//! The time that a program's line gives for itself.

use serde_json::Value as Json;

use crate::profile::MessageSpec;

/// Where the time is looked for, unless the message says.
const USUAL_KEYS: [&str; 3] = ["time", "timestamp", "ts"];
/// September 2001. A smaller number is an uptime, or comes from a clock that was never set.
const LEAST_UNIX_MS: i64 = 1_000_000_000_000;
/// The year 2100. A larger number is a date's digits, or a device's "not set", as is this one.
const MOST_UNIX_MS: i64 = 4_102_444_800_000;
const NOT_SET_MS: i64 = i32::MAX as i64 * 1000;
/// From this on, a number is no time in seconds of the next 3,000 years, but one in a smaller unit.
const MAX_SECONDS: f64 = 1e11;

/// What stands where the message's time would.
pub fn find<'a>(spec: &MessageSpec, document: &'a Json) -> Option<&'a Json> {
    let is_set = |value: &&Json| !value.is_null();
    match &spec.time {
        Some(pointer) => document.pointer(pointer).filter(is_set),
        None => USUAL_KEYS.iter().filter_map(|key| document.get(key)).find(is_set),
    }
}

/// `None` unless it names one instant. A time of day without its offset does not.
pub fn to_unix_ms(value: &Json) -> Option<i64> {
    let unix_ms = match value {
        Json::Number(number) => from_number(number.as_f64()?),
        Json::String(text) => match text.parse() {
            Ok(number) => from_number(number),
            Err(_) => text.parse::<jiff::Timestamp>().ok().map(jiff::Timestamp::as_millisecond),
        },
        _ => None,
    };
    unix_ms.filter(|it| (LEAST_UNIX_MS..MOST_UNIX_MS).contains(it) && *it != NOT_SET_MS)
}

/// Takes seconds, milliseconds, microseconds or nanoseconds since 1970.
fn from_number(number: f64) -> Option<i64> {
    let mut seconds = [1.0, 1e3, 1e6, 1e9].into_iter().map(|per_second| number / per_second);
    seconds.find(|&it| it < MAX_SECONDS).map(|it| (it * 1000.0).round() as i64)
}
