//! Finds out how large a packet may be. A version 3.1.1 broker does not say: it just hangs up.
//!
//! So does a link that fails, and the two must not be confused. A hang-up only makes batches
//! smaller for a while. A single message is given up only when the broker has hung up on it, alone
//! on the line, on several connections in a row, each time just after taking an empty payload on its topic.

use std::time::Duration;

use crate::model::Uptime;

const TRIALS: u32 = 4;
/// Larger batches are tried again after this many acknowledgements; after twice as many each time.
const FIRST_PATIENCE: u64 = 32;
/// How long a size that failed its trials is not tried again.
const VERDICT_HOLDS: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Send,
    /// Send it alone, after an empty payload.
    Try,
    SetAside,
}

pub struct SizeLimit {
    /// From the configuration and the CONNACK.
    stated: usize,
    /// The largest packet that this connection has had acknowledged.
    proven: usize,
    suspected: Option<usize>,
    acknowledgements: u64,
    patience: u64,
    /// How many trials in a row have failed, and the largest of them.
    failed_trials: (u32, usize),
    /// The size that failed its trials, and until when that counts.
    refused: Option<(usize, Uptime)>,
}

impl SizeLimit {
    pub fn new(stated: usize) -> Self {
        Self {
            stated,
            proven: 0,
            suspected: None,
            acknowledgements: 0,
            patience: FIRST_PATIENCE / 2,
            failed_trials: (0, 0),
            refused: None,
        }
    }

    pub fn connected(&mut self, stated: usize) {
        (self.stated, self.proven) = (stated, 0);
    }

    pub fn stated(&self) -> usize {
        self.stated
    }

    /// What a packet of several messages should stay within.
    pub fn bytes(&self) -> usize {
        self.suspected.map_or(self.stated, |suspected| suspected.min(self.stated))
    }

    /// For a packet of a single message.
    pub fn verdict(&self, bytes: usize, now: Uptime) -> Verdict {
        if bytes > self.stated
            || self.refused.is_some_and(|(refused, until)| bytes >= refused && now < until)
        {
            Verdict::SetAside
        } else if bytes > self.bytes() {
            Verdict::Try
        } else {
            Verdict::Send
        }
    }

    pub fn acknowledged(&mut self, bytes: usize) {
        self.proven = self.proven.max(bytes);
        self.acknowledgements += 1;
        if bytes > self.bytes() || bytes >= self.failed_trials.1 {
            self.failed_trials = (0, 0);
        }
        let Some(suspected) = self.suspected else { return };
        if bytes > suspected || self.acknowledgements >= self.patience {
            self.acknowledgements = 0;
            self.suspected =
                Some(2 * suspected.max(bytes)).filter(|&doubled| doubled < self.stated);
        }
        if self.suspected.is_none() && self.proven > self.stated / 2 {
            self.patience = FIRST_PATIENCE / 2;
        }
    }

    /// The broker hung up with a packet of `bytes` on its way. True if that lowers the limit.
    pub fn hung_up_on(&mut self, bytes: usize) -> bool {
        // Without an acknowledgement of something smaller, size is not what it is about.
        let suspicious = (1..bytes).contains(&self.proven);
        if suspicious {
            self.suspected = Some(self.proven.max(bytes / 2));
            (self.acknowledgements, self.patience) = (0, self.patience.saturating_mul(2));
        }
        suspicious
    }

    /// The link has failed in a way that no packet causes, so earlier trials prove nothing.
    pub fn link_failed(&mut self) {
        self.failed_trials = (0, 0);
    }

    /// The broker hung up on a packet of `bytes` that was on trial.
    pub fn failed_trial(&mut self, bytes: usize, now: Uptime) {
        let (count, largest) = (self.failed_trials.0 + 1, self.failed_trials.1.max(bytes));
        self.failed_trials = (count, largest);
        if count == TRIALS {
            (self.refused, self.failed_trials) = (Some((largest, now + VERDICT_HOLDS)), (0, 0));
        }
    }
}
