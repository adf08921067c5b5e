//! Telling people what is going on.

mod queue;
pub mod recent_log;
mod throttle;
mod words;

pub use queue::{QueueStatus, seconds};
pub use throttle::Throttle;
pub use words::{counted, plan_size, roughly};

/// `text` with its control characters spelled out, so that a device or a peer cannot forge a log
/// line or steer a terminal.
pub fn printable(text: &str) -> std::borrow::Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let spelled = |letter: char| {
        if letter.is_control() { letter.escape_default().to_string() } else { letter.to_string() }
    };
    text.chars().map(spelled).collect::<String>().into()
}
