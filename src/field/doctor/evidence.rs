//! The bytes, frames and faults that one trial on a bus has shown.

use crate::field::{Fault, Sample, Sink, Traffic};
use crate::model::Uptime;

/// Enough to compare what came back with what was sent.
const MAX_KEPT_BYTES: usize = 4096;
/// Switching a driver on or off can put a byte or two on any line.
const GLITCH_BYTES: usize = 2;

/// What one trial showed.
#[derive(Default)]
pub struct Evidence {
    sent: Vec<u8>,
    received: Vec<u8>,
    pub(super) messages: usize,
    /// Intact frames of the protocol, whatever they said.
    pub(super) frames: usize,
    /// The first of each kind.
    pub(super) faults: Vec<Fault>,
}

impl Sink for Evidence {
    fn message(&mut self, _: Sample<'_>, _: Uptime) {
        self.messages += 1;
    }

    fn fault(&mut self, fault: Fault, _: Uptime) {
        let kind = std::mem::discriminant;
        if self.faults.iter().all(|known| kind(known) != kind(&fault)) {
            self.faults.push(fault);
        }
    }

    fn traffic(&mut self, traffic: Traffic<'_>) {
        let (kept, bytes) = match traffic {
            Traffic::Sent(bytes) => (&mut self.sent, bytes),
            Traffic::Received(bytes) => (&mut self.received, bytes),
            Traffic::Can(_) | Traffic::Registers(..) => return self.frames += 1,
        };
        kept.extend(bytes.iter().take(MAX_KEPT_BYTES - kept.len()));
    }
}

impl Evidence {
    pub(super) fn has(&self, wanted: impl Fn(&Fault) -> bool) -> bool {
        self.faults.iter().any(wanted)
    }

    pub fn has_other_master(&self) -> bool {
        self.has(|fault| *fault == Fault::OtherMaster)
    }

    /// Whether anything intact came, which shows that the line's settings are right.
    pub fn is_understood(&self) -> bool {
        let is_damage = |fault: &Fault| {
            matches!(
                fault,
                Fault::Noise(_)
                    | Fault::Checksum
                    | Fault::NoAnswer { .. }
                    | Fault::Silent { .. }
                    | Fault::Unreachable { .. }
            )
        };
        self.messages + self.frames > 0 || self.has(|fault| !is_damage(fault))
    }

    /// Whether a request of ours got its reply.
    pub fn is_answered(&self) -> bool {
        self.messages + self.frames > 0 || self.has(is_refusal)
    }

    pub fn other_unit(&self) -> Option<u8> {
        self.faults.iter().find_map(|fault| {
            if let Fault::OtherUnit { unit } = *fault { Some(unit) } else { None }
        })
    }

    /// How many of the bytes that came are not ours, coming back.
    pub fn foreign_bytes(&self) -> usize {
        let mut echo = self.sent.iter().peekable();
        self.received.iter().filter(|byte| echo.next_if_eq(byte).is_none()).count()
    }

    /// Whether all that came is the late echo of `earlier` requests, or of this trial's.
    pub fn is_echo_of(&self, earlier: &[u8]) -> bool {
        let sent = [earlier, &self.sent].concat();
        sent.windows(self.received.len().max(1)).any(|bytes| bytes == self.received)
    }

    pub fn received(&self) -> &[u8] {
        &self.received
    }

    pub fn sent(&self) -> &[u8] {
        &self.sent
    }

    /// An slcan adapter answers each command with a byte of its own.
    pub(super) fn has_only_adapter_answers(&self) -> bool {
        self.received.iter().all(|byte| b"\r\x07zZ".contains(byte))
    }

    pub(super) fn is_mostly_echo(&self) -> bool {
        self.received.len() > self.foreign_bytes().max(GLITCH_BYTES)
    }

    pub fn is_garbage(&self) -> bool {
        !self.is_understood() && !self.is_unreachable() && self.foreign_bytes() > GLITCH_BYTES
    }

    pub(super) fn is_unreachable(&self) -> bool {
        self.has(|fault| matches!(fault, Fault::Unreachable { .. }))
    }
}

pub(super) fn is_refusal(fault: &Fault) -> bool {
    matches!(fault, Fault::Exception { .. } | Fault::Refused { .. } | Fault::NotSunSpec { .. })
}
