//! Which request goes next on a bus that carries one at a time.
//!
//! Requests that get answers come first and keep their interval. Silent ones fill the gaps, less and
//! less often, so they cost the others nothing.

use std::time::Duration;

use crate::model::{Uptime, doubled};

/// A request is silent after this many misses in a row, or if it has never been answered.
pub const MISSES_UNTIL_SILENT: u32 = 3;
pub const FIRST_RETRY: Duration = Duration::from_secs(1);
/// For a device that is switched off: it should be noticed soon when it returns.
pub const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// For a request that nothing has ever answered while others are: it is probably not supported.
const LONGEST_RETRY_IF_UNSUPPORTED: Duration = Duration::from_mins(5);
/// On a bus with no gaps, one silent request gets a turn this often.
const FORCED_TURN: Duration = Duration::from_secs(10);

struct Entry<T> {
    request: T,
    period: Duration,
    due: Uptime,
    answered: bool,
    misses: u32,
}

impl<T> Entry<T> {
    fn is_silent(&self) -> bool {
        !self.answered || self.is_failing()
    }

    fn is_failing(&self) -> bool {
        self.misses >= MISSES_UNTIL_SILENT
    }
}

/// The periodic requests of one bus. Take the next with `take_due`, report how it went with
/// `answered` or `missed`, and come back at `deadline`.
pub struct Schedule<T> {
    entries: Vec<Entry<T>>,
    last_silent_turn: Uptime,
    /// The failing requests have changed since they were last taken.
    is_dirty: bool,
}

impl<T: Copy + PartialEq> Schedule<T> {
    pub fn new() -> Self {
        Self { entries: Vec::new(), last_silent_turn: Uptime::ZERO, is_dirty: false }
    }

    /// Adds `request`, due at once, unless it is there.
    pub fn insert(&mut self, request: T, period: Duration) {
        if self.entries.iter().all(|entry| entry.request != request) {
            self.entries.push(Entry {
                request,
                period,
                due: Uptime::ZERO,
                answered: false,
                misses: 0,
            });
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(T) -> bool) {
        for entry in self.entries.extract_if(.., |entry| !keep(entry.request)) {
            self.is_dirty |= entry.is_failing();
        }
    }

    /// The requests that keep going unanswered, if they have changed.
    pub fn take_failing(&mut self) -> Option<Vec<T>> {
        if !std::mem::take(&mut self.is_dirty) {
            return None;
        }
        Some(self.entries.iter().filter(|it| it.is_failing()).map(|it| it.request).collect())
    }

    /// How often in a row `request` has gone unanswered. `None` if it is not planned.
    pub fn misses(&self, request: T) -> Option<u32> {
        self.entries.iter().find(|entry| entry.request == request).map(|entry| entry.misses)
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.entries.iter().map(|entry| entry.due).min()
    }

    /// The request to send now. Report how it went with [`Self::answered`] or [`Self::missed`].
    pub fn take_due(&mut self, now: Uptime) -> Option<T> {
        let silent_first = now - self.last_silent_turn >= FORCED_TURN;
        let due = self.entries.iter_mut().filter(|entry| entry.due <= now);
        let entry = due.min_by_key(|entry| (entry.is_silent() != silent_first, entry.due))?;
        if entry.is_silent() {
            self.last_silent_turn = now;
        }
        // Keep the interval, but do not catch up in a burst.
        let next = entry.due + entry.period;
        entry.due = if next > now && entry.due != Uptime::ZERO { next } else { now + entry.period };
        Some(entry.request)
    }

    pub fn answered(&mut self, request: T) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.request == request) {
            self.is_dirty |= entry.is_failing();
            (entry.answered, entry.misses) = (true, 0);
        }
    }

    /// Puts `request` off by a period and a half, so that it stays out while another asks as often.
    pub fn postpone(&mut self, request: T, now: Uptime) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.request == request) {
            entry.due = now + entry.period * 3 / 2;
        }
    }

    pub fn missed(&mut self, request: T, now: Uptime) {
        let bus_is_alive = self.entries.iter().any(|entry| !entry.is_silent());
        let Some(entry) = self.entries.iter_mut().find(|entry| entry.request == request) else {
            return;
        };
        entry.misses = entry.misses.saturating_add(1);
        self.is_dirty |= entry.misses == MISSES_UNTIL_SILENT;
        if entry.is_silent() {
            let longest = if bus_is_alive && !entry.answered {
                LONGEST_RETRY_IF_UNSUPPORTED
            } else {
                LONGEST_RETRY
            };
            entry.due = entry.due.max(now + doubled(FIRST_RETRY, entry.misses - 1, longest));
        }
    }
}
