//! One job at one gateway, from its sending to its result. It does no I/O.

use std::time::Duration;

use bytes::Bytes;

use crate::model::Uptime;
use crate::wire::{JobResult, JobState};

/// A gateway that has come online and is silent for this long may have lost its session.
const RESEND_PAUSE: Duration = Duration::from_secs(15);
/// A gateway that has not answered for this long is taken to be away, even without a status.
const AWAY_AFTER: Duration = Duration::from_secs(30);
/// No gateway sends more, whatever a broker may pass off as its output.
const MAX_OUTPUT_BYTES: usize = 8 << 20;

/// A job that is waited for.
#[derive(Default)]
pub struct Exchange {
    pub id: u64,
    pub payload: Bytes,
    /// When to publish the job, or to publish it again. A gateway runs it only once.
    pub send_at: Option<Uptime>,
    pub has_answered: bool,
    /// When it was made, or the gateway last said something about it.
    pub heard_at: Uptime,
    /// The compressed output so far.
    pub output: Vec<u8>,
    /// The gateway's last status, so that only news counts.
    is_online: Option<bool>,
    /// When it counts as away unless it has answered.
    pub away_at: Option<Uptime>,
    /// The change that the broker retains for this gateway, and the last job that has ended there.
    pub retained_change: Option<u64>,
    pub last_ended: Option<u64>,
    /// It is sent because the output of another did not arrive whole.
    pub is_second_try: bool,
}

impl Exchange {
    pub fn new(id: u64, payload: Bytes, now: Uptime) -> Self {
        Self {
            id,
            payload,
            send_at: Some(now),
            heard_at: now,
            away_at: Some(now + AWAY_AFTER),
            ..Self::default()
        }
    }

    /// The id of an earlier change that may be waiting, and that a retained job would wipe out.
    pub fn waiting_change(&self) -> Option<u64> {
        self.retained_change.filter(|&id| self.last_ended.is_none_or(|last| last < id))
    }

    /// Takes the gateway's status.
    pub fn handle_status(&mut self, is_online: bool, now: Uptime) {
        if self.is_online.replace(is_online) == Some(is_online) || self.has_answered {
            return;
        }
        if is_online {
            self.send_at.get_or_insert(now + RESEND_PAUSE);
        } else if let Some(away_at) = &mut self.away_at {
            *away_at = now;
        }
    }

    /// Takes a publish about this job. True if it is the last.
    pub fn handle_result(&mut self, result: &JobResult, part: &[u8], now: Uptime) -> bool {
        (self.has_answered, self.heard_at) = (true, now);
        (self.send_at, self.away_at) = (None, None);
        // After a restart, the gateway sends its output again from the start, in other parts.
        if let Some(offset) =
            result.offset.map(|it| it as usize).filter(|&it| it <= self.output.len())
            && offset + part.len() <= MAX_OUTPUT_BYTES
        {
            self.output.truncate(offset);
            self.output.extend_from_slice(part);
        }
        result.state != JobState::Running
    }
}
