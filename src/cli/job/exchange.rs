//! One job at one gateway, from its sending to its result. It does no I/O.

use std::time::Duration;

use bytes::Bytes;

use crate::model::Uptime;
use crate::wire::{JobResult, JobState};

/// A gateway that has come online and is silent for this long may have lost its session.
const RESEND_PAUSE: Duration = Duration::from_secs(15);
/// No gateway sends more, whatever a broker may pass off as its output.
const MAX_OUTPUT_BYTES: usize = 8 << 20;

/// A job that is waited for.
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
}

impl Exchange {
    pub fn new(id: u64, payload: Bytes, now: Uptime) -> Self {
        let (has_answered, output, is_online) = Default::default();
        Self { id, payload, send_at: Some(now), has_answered, heard_at: now, output, is_online }
    }

    /// Takes the gateway's status. True if it is news that the job waits for the gateway.
    pub fn handle_status(&mut self, is_online: bool, now: Uptime) -> bool {
        if self.is_online.replace(is_online) == Some(is_online) || self.has_answered {
            return false;
        }
        if is_online {
            self.send_at.get_or_insert(now + RESEND_PAUSE);
        }
        !is_online
    }

    /// Takes a publish about this job. True if it is the last.
    pub fn handle_result(&mut self, result: &JobResult, part: &[u8], now: Uptime) -> bool {
        (self.has_answered, self.heard_at, self.send_at) = (true, now, None);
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
