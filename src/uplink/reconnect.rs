//! How long to wait before the next connection.

use std::time::Duration;

use crate::model::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// A connection that ends sooner was brief.
const STABLE: Duration = Duration::from_mins(1);
/// On a bad link, brief connections that carry data are worth making at once. Two clients that
/// throw each other out look the same, so this has an end.
const BRIEF_FORGIVEN: u32 = 10;
const BRIEF_UNTIL_HINT: u32 = 3;

pub struct Reconnect {
    backoff: Backoff,
    brief_in_a_row: u32,
    has_hinted: bool,
}

impl Reconnect {
    pub fn new(seed: u64) -> Self {
        Self {
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE, seed),
            brief_in_a_row: 0,
            has_hinted: false,
        }
    }

    /// A connection that the broker had accepted has ended.
    pub fn ended(&mut self, lasted: Duration, made_progress: bool) {
        self.brief_in_a_row =
            if lasted < STABLE { self.brief_in_a_row.saturating_add(1) } else { 0 };
        self.has_hinted &= lasted < STABLE;
        if lasted >= STABLE || made_progress && self.brief_in_a_row <= BRIEF_FORGIVEN {
            self.backoff.reset();
        }
    }

    /// True once for each series of brief connections.
    pub fn suspects_a_twin(&mut self) -> bool {
        self.brief_in_a_row >= BRIEF_UNTIL_HINT && !std::mem::replace(&mut self.has_hinted, true)
    }

    pub fn next_pause(&mut self) -> Duration {
        self.backoff.next_pause()
    }
}
