//! Makes attempts: posts to webhooks, and runs programs. Dropping a future ends its attempt, and kills
//! what it started.

#![expect(clippy::disallowed_methods, reason = "the consumers' driver")]

pub mod exec;
pub mod http;

use bytes::Bytes;

use super::attempt::{Attempt, Outcome};
use super::redact::Redacted;

/// The most bytes of a step's output that can be passed on.
const MAX_OUTPUT_BYTES: usize = 64 << 10;

/// The attempt's payload as bytes. A large one is rendered on another thread.
pub async fn body(attempt: &Attempt) -> Bytes {
    if !attempt.payload.is_small() {
        let payload = attempt.payload.clone();
        if let Ok(body) = tokio::task::spawn_blocking(move || payload.render()).await {
            return body;
        }
    }
    attempt.payload.render()
}

/// The start of what a consumer said, and whether there was more.
#[derive(Default)]
struct Output {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl Output {
    fn push(&mut self, bytes: &[u8]) {
        let room = MAX_OUTPUT_BYTES - self.bytes.len();
        self.is_cut |= bytes.len() > room;
        self.bytes.extend(&bytes[..bytes.len().min(room)]);
    }

    /// The outcome of a call that has succeeded. An output that was cut short is never passed on.
    fn into_done(self, attempt: &Attempt) -> Outcome {
        match (attempt.consumer.passes_output(), self.is_cut) {
            (false, _) => Outcome::Done(None),
            (true, false) => Outcome::Done(Some(self.bytes.into())),
            (true, true) => Outcome::Refused(format!(
                "its output is over the {} KiB that can be passed on",
                MAX_OUTPUT_BYTES >> 10
            )),
        }
    }
}

/// Says `what` went wrong, followed by the consumer's own words if it has any.
fn reason(what: impl std::fmt::Display, words: &Redacted) -> String {
    match words.as_str() {
        "" => what.to_string(),
        words => format!("{what}: {words}"),
    }
}

fn timed_out(attempt: &Attempt) -> String {
    format!("timed out after {}", humantime::format_duration(attempt.consumer.timeout))
}
