//! Finds out how large a packet may be. A version 3.1.1 broker does not say: it just hangs up.
//!
//! So does a link that fails, and the two must not be confused. A hang-up only makes batches
//! smaller for a while. A single message is given up only when the broker has hung up on it, alone
//! on the line, on several connections in a row, each time just after taking an empty payload on
//! its topic.

/// No broker's limit is below this, so a hang-up on less is about something else.
const LEAST_LIMIT_BYTES: usize = 256;
const TRIALS: u32 = 4;
/// For a message as large as one that has already failed them all.
const TRIALS_WITH_PRECEDENT: u32 = 2;
/// Packets of twice the size are tried after this many acknowledgements. Each time that fails, it
/// takes four times as many.
const FIRST_PATIENCE: u32 = 8;
const MOST_PATIENCE: u32 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Send,
    /// Send it alone, after an empty payload.
    Try,
    SetAside,
}

/// What hang-ups have suggested. It is forgotten when a packet as large as `blamed` gets through.
struct Suspicion {
    limit: usize,
    /// The largest packet that was hung up on.
    blamed: usize,
    patience: u32,
    acknowledgements: u32,
    /// The limit has been raised since the last hang-up.
    is_probing: bool,
    failed_trials: u32,
    /// The size of the last message that failed all its trials.
    precedent: Option<usize>,
}

pub struct SizeLimit {
    /// From the configuration and the CONNACK.
    stated: usize,
    /// The largest packet that this connection has had acknowledged.
    proven: usize,
    suspicion: Option<Suspicion>,
}

impl SizeLimit {
    pub fn new(stated: usize) -> Self {
        Self { stated, proven: 0, suspicion: None }
    }

    pub fn connected(&mut self, stated: usize) {
        (self.stated, self.proven) = (stated, 0);
    }

    pub fn stated(&self) -> usize {
        self.stated
    }

    /// What a packet of several messages should stay within.
    pub fn bytes(&self) -> usize {
        self.suspicion.as_ref().map_or(self.stated, |suspicion| suspicion.limit.min(self.stated))
    }

    /// For a packet of a single message.
    pub fn verdict(&self, bytes: usize) -> Verdict {
        if bytes > self.stated {
            Verdict::SetAside
        } else if bytes > self.bytes() {
            Verdict::Try
        } else {
            Verdict::Send
        }
    }

    pub fn acknowledged(&mut self, bytes: usize) {
        self.proven = self.proven.max(bytes);
        self.suspicion.take_if(|suspicion| bytes >= suspicion.blamed);
        let Some(suspicion) = &mut self.suspicion else { return };
        if bytes > suspicion.limit {
            (suspicion.limit, suspicion.failed_trials) = (bytes, 0);
        }
        suspicion.precedent.take_if(|precedent| bytes >= *precedent);
        suspicion.acknowledgements += 1;
        if suspicion.acknowledgements >= suspicion.patience {
            suspicion.limit = self.stated.min(2 * suspicion.limit);
            (suspicion.acknowledgements, suspicion.is_probing) = (0, true);
        }
    }

    /// The broker hung up with a packet of `bytes` on its way. True if that lowers the limit.
    pub fn hung_up_on(&mut self, bytes: usize) -> bool {
        if bytes <= self.proven.max(LEAST_LIMIT_BYTES) {
            return false;
        }
        let limit = self.proven.max(bytes / 2).max(LEAST_LIMIT_BYTES);
        let first = Suspicion {
            limit,
            blamed: bytes,
            patience: FIRST_PATIENCE,
            acknowledgements: 0,
            is_probing: false,
            failed_trials: 0,
            precedent: None,
        };
        let suspicion = self.suspicion.get_or_insert(first);
        if std::mem::take(&mut suspicion.is_probing) {
            suspicion.patience = MOST_PATIENCE.min(4 * suspicion.patience);
        }
        (suspicion.limit, suspicion.blamed, suspicion.acknowledgements) =
            (limit, suspicion.blamed.max(bytes), 0);
        true
    }

    /// The link has failed in a way that no packet causes, so earlier trials prove nothing.
    pub fn link_failed(&mut self) {
        if let Some(suspicion) = &mut self.suspicion {
            suspicion.failed_trials = 0;
        }
    }

    /// The broker hung up on a message of `bytes` that was on trial. True if that was its last.
    pub fn failed_trial(&mut self, bytes: usize) -> bool {
        let Some(suspicion) = &mut self.suspicion else { return false };
        let has_precedent = suspicion.precedent.is_some_and(|precedent| bytes >= precedent);
        (suspicion.failed_trials, suspicion.acknowledgements) = (suspicion.failed_trials + 1, 0);
        suspicion.blamed = suspicion.blamed.max(bytes);
        let is_last =
            suspicion.failed_trials >= if has_precedent { TRIALS_WITH_PRECEDENT } else { TRIALS };
        if is_last {
            suspicion.failed_trials = 0;
            suspicion.precedent = suspicion.precedent.filter(|_| has_precedent).or(Some(bytes));
        }
        is_last
    }
}
