//! The results of commands and of jobs on their way up. One of each is held at a time, until the
//! broker has it.

use std::time::Duration;

use bytes::Bytes;

use crate::model::Uptime;

/// A broker that does not allow the topic must not cost the data its connections.
const PAUSE: Duration = Duration::from_mins(10);
const HANG_UPS_UNTIL_PAUSE: u32 = 3;

/// What a result is of. Each kind has its own topics, so neither waits for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResultOf {
    Command,
    Job,
}

/// A result that is to be published.
#[derive(Clone)]
pub struct HeldResult {
    pub topic: String,
    pub payload: Bytes,
    pub retain: bool,
}

/// The result that is to be published next, and how the last ones went.
#[derive(Default)]
pub struct Results {
    pub held: Option<HeldResult>,
    /// The last one has been acknowledged, and its owner is yet to hear.
    pub was_taken: bool,
    pub not_before: Uptime,
    hang_ups: u32,
}

impl Results {
    /// The topic of the result that is held.
    pub fn topic(&self) -> String {
        self.held.as_ref().map(|held| held.topic.clone()).unwrap_or_default()
    }

    pub fn acknowledged(&mut self) {
        self.held = None;
        self.was_taken = true;
        self.hang_ups = 0;
    }

    pub fn refused(&mut self, now: Uptime) {
        self.not_before = now + PAUSE;
    }

    /// The broker closed the connection with the result unanswered. True if results now pause.
    pub fn hung_up(&mut self, now: Uptime) -> bool {
        self.hang_ups += 1;
        let pauses = self.hang_ups >= HANG_UPS_UNTIL_PAUSE;
        if pauses {
            self.refused(now);
        }
        pauses
    }
}
