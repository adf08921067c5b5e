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
}

impl Reconnect {
    pub fn new(seed: u64) -> Self {
        Self { backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE, seed), brief_in_a_row: 0 }
    }

    /// A connection that the broker had accepted has ended.
    pub fn ended(&mut self, lasted: Duration, carried_data: bool) {
        self.brief_in_a_row =
            if lasted < STABLE { self.brief_in_a_row.saturating_add(1) } else { 0 };
        if lasted >= STABLE || carried_data && self.brief_in_a_row <= BRIEF_FORGIVEN {
            self.backoff.reset();
        }
    }

    /// True once for each series of brief connections.
    pub fn suspects_a_twin(&self) -> bool {
        self.brief_in_a_row == BRIEF_UNTIL_HINT
    }

    pub fn next_pause(&mut self) -> Duration {
        self.backoff.next_pause()
    }
}
