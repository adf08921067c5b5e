//! When it is our turn on a line that only one may use at a time.

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::SmallVec;

use super::{Fault, Sink};
use crate::config::Bus;
use crate::model::Uptime;

/// A data logger may poll only once a minute, and the line is its own in between too.
pub const YIELD: Duration = Duration::from_secs(90);
/// The silence after which a safe value is sent on a line that another master uses.
const URGENT_GAP: Duration = Duration::from_millis(100);
/// After more requests than this without a byte in return, a connection seems dead.
const REQUESTS_UNTIL_UNHEARD: u32 = 3;
/// Over a network, the echo of a request can come after we have sent the next ones.
const MAX_ECHOES: usize = 4;
/// A request of up to this size, such as a Modbus read, is remembered without an allocation.
const SHORT_REQUEST_BYTES: usize = 16;

/// Decides when the gateway may send on a half-duplex line.
///
/// It keeps the gap between frames, listens first on a port that was just opened, and leaves the
/// line to another master. Tell it of all that is sent and received, and ask `may_send` before
/// sending.
pub struct BusAccess {
    listen_only: bool,
    listen_first: Duration,
    byte_time: Duration,
    /// The port was opened, and we have not been told the time since.
    is_just_opened: bool,
    /// Until when we listen for another master.
    not_before: Uptime,
    last_byte: Uptime,
    /// Until when we leave the line to another master.
    yields_until: Uptime,
    /// A safe value waits, so another master gets only a pause and not the line.
    pub is_urgent: bool,
    /// Our last requests, oldest first, until their echo or a reply has been heard.
    echoes: VecDeque<SmallVec<[u8; SHORT_REQUEST_BYTES]>>,
    unheard_requests: u32,
}

impl BusAccess {
    pub fn new(bus: &Bus) -> Self {
        Self {
            listen_only: bus.listen_only,
            listen_first: bus.listen_first,
            byte_time: bus.byte_time(),
            is_just_opened: false,
            not_before: Uptime::ZERO,
            last_byte: Uptime::ZERO,
            yields_until: Uptime::ZERO,
            is_urgent: false,
            echoes: VecDeque::new(),
            unheard_requests: 0,
        }
    }

    pub fn handle_open(&mut self) {
        (self.is_just_opened, self.unheard_requests) = (true, 0);
        self.echoes.clear();
    }

    /// Notes that bytes have arrived.
    pub fn received(&mut self, now: Uptime) {
        (self.last_byte, self.unheard_requests) = (now, 0);
    }

    /// Notes a request on the line, and says whether it is the echo of ours.
    pub fn overhear(&mut self, request: &[u8], now: Uptime, sink: &mut dyn Sink) -> bool {
        if let Some(index) = self.echoes.iter().position(|ours| ours.as_slice() == request) {
            self.echoes.drain(..=index);
            return true;
        }
        if !self.listen_only {
            self.yields_until = now + YIELD;
            sink.fault(Fault::OtherMaster, now);
        }
        false
    }

    /// Our request has its reply, so no echo is to come: the same bytes again are another master's.
    pub fn answered(&mut self) {
        self.echoes.clear();
    }

    /// Notes a request of ours, and returns when its last byte will have left.
    pub fn sent(&mut self, request: &[u8], now: Uptime) -> Uptime {
        self.unheard_requests = self.unheard_requests.saturating_add(1);
        self.sent_one_way(request, now)
    }

    /// Like `sent`, for a frame that expects no reply.
    pub fn sent_one_way(&mut self, frame: &[u8], now: Uptime) -> Uptime {
        if self.echoes.len() == MAX_ECHOES {
            self.echoes.pop_front();
        }
        self.echoes.push_back(SmallVec::from_slice(frame));
        self.last_byte = now + self.byte_time * frame.len() as u32;
        self.last_byte
    }

    /// When a request that is `due` and needs `gap` of silence can go, if ever.
    pub fn turn(&self, due: Uptime, gap: Duration) -> Option<Uptime> {
        let mut yields_until = self.yields_until;
        if self.is_urgent {
            yields_until = yields_until.min(self.last_byte + URGENT_GAP);
        }
        (!self.listen_only)
            .then(|| due.max(self.not_before).max(yields_until).max(self.last_byte + gap))
    }

    pub fn may_send(&mut self, gap: Duration, now: Uptime) -> bool {
        if std::mem::take(&mut self.is_just_opened) {
            self.not_before = self.not_before.max(now + self.listen_first);
        }
        self.turn(now, gap) == Some(now)
    }

    /// Until when the line is left to another master, if it is.
    pub fn yields_until(&self, now: Uptime) -> Option<Uptime> {
        (self.yields_until > now && !self.is_urgent).then_some(self.yields_until)
    }

    pub fn seems_dead(&self) -> bool {
        self.unheard_requests > REQUESTS_UNTIL_UNHEARD
    }
}
