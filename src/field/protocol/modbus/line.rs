//! One request at a time on a line, and which of the frames that come back is its reply.

use std::time::Duration;

use super::codec::{DATAGRAM_PREFIX, EXCEPTION, Frame, WRITE_ONE, to_words};
use super::mbap::{Padding, TransactionIds, begins_with_answer};
use super::parser::{Parser, Role};
use crate::config::{Bus, Port};
use crate::field::bus_access::BusAccess;
use crate::field::{Fault, Sink};
use crate::model::Uptime;
use crate::profile::Read;

/// Beyond this many, the oldest request that got no reply is taken for lost.
const MAX_UNANSWERED: usize = 32;
/// After this much silence, a TCP reply whose header has a wrong length is taken as whole.
const IDLE: Duration = Duration::from_millis(30);
/// After a timeout our transaction ids jump by this much. A server that counts by itself would
/// otherwise give its late reply the id of our next request.
const TRANSACTION_JUMP: u16 = 100;

/// How a Modbus request ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// With the registers, if they were asked for.
    Done(Vec<u16>),
    Exception(u8),
    /// The reply has come, but its registers cannot be trusted.
    Garbled,
    NoAnswer,
}

/// What a frame on the line has turned out to be.
pub enum Event {
    /// How our request went.
    Outcome(Outcome),
    /// What another master read.
    Overheard { unit: u8, read: Read, outcome: Outcome },
    /// A reply to no request that is out.
    Stray(Frame),
}

/// Our request that waits for its reply.
struct Pending {
    request: Frame,
    timeout: Uptime,
    saw_echo: bool,
    saw_noise: bool,
    /// A reply that fits in all but its transaction id.
    other_id: Option<Frame>,
}

/// Another master's last request.
struct Foreign {
    request: Frame,
    /// An earlier one had the same shape and got no reply, so the next reply may be to either.
    is_ambiguous: bool,
}

/// Pairs Modbus requests with their replies, despite echoes, late replies and other masters.
///
/// `send` one request, `push` the bytes that arrive, and drain `poll_event`. Call `expire` at
/// `timeout`, and `poll_idle` at `idle_at`.
pub struct Line {
    pub bus_access: BusAccess,
    is_tcp: bool,
    byte_time: Duration,
    parser: Parser,
    idle_at: Option<Uptime>,
    /// A connection of our own to a server, which has no other master and no echo.
    is_private: bool,
    is_udp: bool,
    transaction_id: u16,
    transaction_ids: TransactionIds,
    padding: Padding,
    pending: Option<Pending>,
    foreign: Option<Foreign>,
    /// The requests, ours too, that got no reply since their unit last answered. Oldest first.
    unanswered: Vec<Frame>,
    /// Whether the port repeats what we send. The first read tells.
    echoes: Option<bool>,
}

impl Line {
    /// The doctor tries address after address on one connection, each with a new line. Their
    /// transactions start apart, so that a slow reply to one does not pass for the next one's.
    pub fn new(bus: &Bus, first_unit: u8) -> Self {
        let is_tcp = matches!(bus.port, Port::Tcp(_));
        let is_private = bus.port.is_modbus_server() && !bus.listen_only;
        Self {
            bus_access: BusAccess::new(bus),
            is_tcp,
            byte_time: bus.byte_time(),
            parser: Parser::new(
                is_tcp,
                if bus.listen_only { Role::Listener } else { Role::Client },
            ),
            idle_at: None,
            is_private,
            is_udp: matches!(bus.port, Port::Udp(_)),
            transaction_ids: TransactionIds::Unknown,
            padding: Padding::default(),
            transaction_id: u16::from(first_unit) << 8,
            pending: None,
            foreign: None,
            unanswered: Vec::new(),
            echoes: is_private.then_some(false),
        }
    }

    pub fn handle_open(&mut self) {
        self.bus_access.handle_open();
        self.parser.clear();
        (self.pending, self.foreign, self.echoes) = (None, None, self.is_private.then_some(false));
    }

    /// The echo of a function 6 request is its reply to the letter. Until we know whether the port
    /// echoes, we could not tell a write that was done from one that nothing heard.
    pub fn can_confirm(&self, request: &Frame) -> bool {
        request.function != WRITE_ONE || self.echoes.is_some()
    }

    /// Whether a transaction id keeps a late reply from passing for another.
    pub fn pairs_by_id(&self) -> bool {
        self.is_tcp && self.transaction_ids != TransactionIds::Own
    }

    pub fn timeout(&self) -> Option<Uptime> {
        self.pending.as_ref().map(|pending| pending.timeout)
    }

    pub fn idle_at(&self) -> Option<Uptime> {
        self.idle_at
    }

    /// Whether the line has just become idle, so that there may be a new event.
    pub fn poll_idle(&mut self, now: Uptime) -> bool {
        let is_idle = self.idle_at.take_if(|at| *at <= now).is_some();
        if is_idle {
            self.parser.handle_idle();
        }
        is_idle
    }

    pub fn send(
        &mut self,
        mut request: Frame,
        reply_timeout: Duration,
        now: Uptime,
        sink: &mut dyn Sink,
    ) -> Vec<u8> {
        if self.is_tcp {
            self.transaction_id = self.transaction_id.wrapping_add(1);
            request.transaction_id = self.transaction_id;
        }
        if let left @ 1.. = self.parser.clear() {
            sink.fault(Fault::Noise(left), now);
        }
        let bytes = request.to_bytes(self.is_tcp);
        let reply_bytes = request.as_read().map_or(8, |read| 5 + 2 * u32::from(read.count));
        let timeout =
            self.bus_access.sent(&bytes, now) + reply_timeout + self.byte_time * reply_bytes;
        self.pending =
            Some(Pending { request, timeout, saw_echo: false, saw_noise: false, other_id: None });
        self.foreign = None;
        bytes
    }

    pub fn push(&mut self, bytes: &[u8], now: Uptime) {
        self.bus_access.received(now);
        self.parser.push(bytes);
        self.idle_at = self.is_tcp.then(|| now + IDLE);
    }

    /// How the request that is out has ended, if it has just timed out.
    pub fn expire(&mut self, now: Uptime) -> Option<Outcome> {
        let Pending { request, other_id, .. } = self.pending.take_if(|it| it.timeout <= now)?;
        if let Some(reply) = other_id {
            // A server that has repeated our ids must fail to twice.
            self.transaction_ids = match self.transaction_ids {
                TransactionIds::Repeated => TransactionIds::Unknown,
                _ => TransactionIds::Own,
            };
            let may_be_late = self.unanswered.iter().any(|earlier| earlier.unit == request.unit);
            if self.transaction_ids == TransactionIds::Own && !may_be_late {
                return Some(outcome(&reply));
            }
        }
        self.transaction_id = self.transaction_id.wrapping_add(TRANSACTION_JUMP);
        self.give_up(request);
        Some(Outcome::NoAnswer)
    }

    fn give_up(&mut self, request: Frame) {
        self.unanswered.retain(|earlier| *earlier != request);
        if self.unanswered.len() == MAX_UNANSWERED {
            self.unanswered.remove(0);
        }
        self.unanswered.push(request);
    }

    pub fn poll_event(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Event> {
        loop {
            if self.is_udp {
                self.parser.skip(&DATAGRAM_PREFIX);
            }
            let ours = self.pending.as_ref().map(|pending| &pending.request);
            let asked = ours.or(self.foreign.as_ref().map(|foreign| &foreign.request));
            let Some(found) = self.parser.next(asked) else {
                if self.parser.is_empty() {
                    self.idle_at = None;
                }
                return None;
            };
            match found {
                Ok(frame) => {
                    let event = if self.is_tcp && self.is_private {
                        self.classify_tcp(frame, now, sink)
                    } else {
                        self.classify(frame, now, sink)
                    };
                    if event.is_some() {
                        return event;
                    }
                }
                Err(noise) => {
                    if let Some(pending) = &mut self.pending {
                        pending.saw_noise = true;
                    }
                    sink.fault(Fault::Noise(noise), now);
                }
            }
        }
    }

    fn classify_tcp(
        &mut self,
        mut reply: Frame,
        now: Uptime,
        sink: &mut dyn Sink,
    ) -> Option<Event> {
        let Some(pending) = &mut self.pending else { return Some(Event::Stray(reply)) };
        let request = &pending.request;
        let has_our_id = reply.transaction_id == request.transaction_id;
        let is_late = self.transaction_ids != TransactionIds::Own
            && self.unanswered.iter().any(|it| it.transaction_id == reply.transaction_id);
        // Some servers answer for any unit with their own.
        let is_from_unit = has_our_id || reply.unit == request.unit;
        if !is_from_unit || !begins_with_answer(&reply, request) || (is_late && !has_our_id) {
            if !has_our_id {
                return Some(Event::Stray(reply));
            }
            // A converter may have passed on a late reply under our id, and ours may yet come.
            sink.fault(Fault::Unexpected, now);
            return None;
        }
        let is_sound = self.padding.trim(&mut reply, request);
        if has_our_id {
            self.transaction_ids = TransactionIds::Repeated;
        } else if self.transaction_ids != TransactionIds::Own {
            // It may be meant for another client, so it counts only if ours never comes.
            pending.other_id = is_sound.then_some(reply);
            return None;
        }
        self.pending = None;
        self.bus_access.answered();
        self.unanswered.retain(|request| request.unit != reply.unit);
        Some(Event::Outcome(if is_sound { outcome(&reply) } else { Outcome::Garbled }))
    }

    /// For RTU frames, and in a capture.
    fn classify(&mut self, mut frame: Frame, now: Uptime, sink: &mut dyn Sink) -> Option<Event> {
        let echoes = self.echoes;
        let is_reply = |pending: &mut Pending| {
            let may_be_echo =
                frame == pending.request && !pending.saw_echo && echoes != Some(false);
            frame.answers(&pending.request) && !may_be_echo
        };
        if let Some(pending) = self.pending.take_if(is_reply) {
            self.bus_access.answered();
            self.unanswered.retain(|request| request.unit != frame.unit);
            // Noise may have been a damaged echo.
            self.echoes = echoes.or((!pending.saw_noise).then_some(false));
            return Some(Event::Outcome(outcome(&frame)));
        }
        if self.is_private || !frame.is_request() {
            if self.is_tcp
                && let Some(foreign) = &self.foreign
                && !self.padding.trim(&mut frame, &foreign.request)
            {
                return Some(Event::Stray(frame));
            }
            let Some(foreign) = self.foreign.take_if(|it| frame.answers(&it.request)) else {
                return Some(Event::Stray(frame));
            };
            self.unanswered.retain(|request| request.unit != frame.unit);
            if foreign.is_ambiguous {
                return None;
            }
            let read = foreign.request.as_read()?;
            return Some(Event::Overheard { unit: frame.unit, read, outcome: outcome(&frame) });
        }
        if self.bus_access.overhear(&frame.to_bytes(self.is_tcp), now, sink) {
            // A late reply to function 6 looks like this too, and says nothing about the port.
            if frame.function != WRITE_ONE {
                self.echoes = Some(true);
            }
            if let Some(pending) = &mut self.pending {
                pending.saw_echo = true;
            }
            return None;
        }
        let shape =
            |frame: &Frame| (frame.unit, frame.function, frame.as_read().map(|read| read.count));
        // The other master has the line now, though a reply to what came before may be on its way.
        let ours = self.pending.take().map(|pending| pending.request);
        let event = ours.is_some().then_some(Event::Outcome(Outcome::NoAnswer));
        if let Some(request) = ours.or(self.foreign.take().map(|foreign| foreign.request)) {
            self.give_up(request);
        }
        let is_ambiguous =
            self.unanswered.iter().any(|it| shape(it) == shape(&frame) && it.data != frame.data);
        self.foreign = Some(Foreign { request: frame, is_ambiguous });
        event
    }
}

fn outcome(reply: &Frame) -> Outcome {
    match reply.data[..] {
        [code] if reply.function & EXCEPTION != 0 => Outcome::Exception(code),
        [_, ref words @ ..] if words.len().is_multiple_of(2) => Outcome::Done(to_words(words)),
        _ => Outcome::Done(Vec::new()),
    }
}
