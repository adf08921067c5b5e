//! The last lines of the log, kept in memory for the job `logs`. The gateway may not read the
//! system's journal.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

const MAX_BYTES: usize = 64 << 10;
const MAX_LINE_BYTES: usize = 1000;

/// It is `None` until [`keep`] has been called, so a gateway without jobs spends nothing on it.
static RECENT: Mutex<Option<Kept>> = Mutex::new(None);

#[derive(Default)]
struct Kept {
    lines: VecDeque<String>,
    bytes: usize,
    dropped: u64,
}

fn recent() -> MutexGuard<'static, Option<Kept>> {
    RECENT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps the lines from now on.
pub fn keep() {
    recent().get_or_insert_default();
}

/// Adds a line, and drops the oldest ones to make room.
pub fn push(line: impl Display) {
    let Some(kept) = &mut *recent() else { return };
    let mut line = super::printable(&line.to_string()).into_owned();
    line.truncate(line.floor_char_boundary(MAX_LINE_BYTES));
    line.push('\n');
    kept.bytes += line.len();
    kept.lines.push_back(line);
    while kept.bytes > MAX_BYTES
        && let Some(oldest) = kept.lines.pop_front()
    {
        kept.bytes -= oldest.len();
        kept.dropped += 1;
    }
}

/// The lines that are kept, oldest first, and how many earlier ones were dropped.
pub fn read() -> (String, u64) {
    let Some(kept) = &*recent() else { return Default::default() };
    (kept.lines.iter().map(String::as_str).collect(), kept.dropped)
}
