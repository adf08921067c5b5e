//! `protocol = "modbus"` and `"sunspec"`: a client for RTU, TCP, and RTU over TCP or UDP.
//!
//! `codec` and `parser` know the bytes, `line` pairs a request with its reply, and `unit` decides
//! what to ask one device. This file gives polls and commands their turns. `solarman` wraps it all
//! for a stick.

pub mod codec;
mod late_replies;
mod layout;
mod line;
mod mbap;
pub mod parser;
pub mod solarman;
pub mod sunspec;
#[cfg(test)]
mod tests;
mod transaction;
mod unit;

use std::time::Duration;

use codec::{EXCEPTION, Frame, UNREACHABLE};
use line::{Event, Line, Outcome};
use transaction::Transaction;
use unit::Unit;

use crate::config::{Bus, Device};
use crate::field::payload::Reader;
use crate::field::requests::{BusRequests, BusResponse};
use crate::field::{BusProtocol, Fault, Sink};
use crate::model::{Uptime, earliest};
use crate::profile::Read;

/// Whether two reads have a register in common.
pub fn overlap(one: Read, other: Read) -> bool {
    one.index_of(other.first).is_some() || other.index_of(one.first).is_some()
}

/// What the request that is out is for, with the index of its unit.
#[derive(Clone, Copy)]
enum Job {
    Poll(usize, Read),
    /// A read before a transaction: to learn whether the port echoes, or to see late replies out.
    Preamble(usize, Read),
    Transaction,
}

/// The [`BusProtocol`] for Modbus and SunSpec. It has one request on the line at a time: control's
/// reads and writes first, and otherwise the poll that has been due longest.
pub struct ModbusProtocol {
    line: Line,
    units: Vec<Unit>,
    requests: BusRequests,
    transaction: Option<Transaction>,
    /// Requests have had so many turns that they wait for one poll.
    is_polls_turn: bool,
    job: Option<Job>,
    reader: Reader,
}

impl ModbusProtocol {
    pub fn new(bus: &Bus, devices: &[(usize, Device)]) -> Self {
        let delays =
            devices.iter().filter_map(|(_, it)| Some(it.profile.protocol.modbus()?.connect_delay));
        let bus =
            &Bus { listen_first: delays.fold(bus.listen_first, Duration::max), ..bus.clone() };
        let line = Line::new(bus, devices.first().map_or(0, |(_, device)| device.address()));
        let units = devices.iter().map(|(index, device)| Unit::new(*index, device, bus));
        Self {
            units: units.collect(),
            line,
            requests: BusRequests::default(),
            transaction: None,
            is_polls_turn: false,
            job: None,
            reader: Reader::default(),
        }
    }

    fn unit_at(&self, address: u8) -> Option<usize> {
        self.units.iter().position(|unit| unit.device.address() == address)
    }

    /// The unit whose poll is next, and from when.
    fn next_poll(&self) -> Option<(Uptime, usize)> {
        self.units.iter().enumerate().filter_map(|(index, unit)| Some((unit.due()?, index))).min()
    }

    /// Like `next_poll`, but a transaction goes ahead of all polls.
    fn next_turn(&self) -> Option<(Uptime, usize)> {
        self.transaction
            .as_ref()
            .map(|transaction| (Uptime::ZERO, transaction.unit))
            .or_else(|| self.next_poll())
    }

    fn least_gap(&self) -> Duration {
        self.units.iter().map(|unit| unit.gap).min().unwrap_or_default()
    }

    fn take_request(&mut self, now: Uptime, sink: &mut dyn Sink) {
        if let Some(late) = self.transaction.take_if(|transaction| transaction.send_by <= now) {
            sink.response(late.ticket, BusResponse::Unsent, now);
        }
        let poll_is_due = self.next_poll().is_some_and(|(due, _)| due <= now);
        while self.transaction.is_none()
            && let Some(request) = self.requests.take(poll_is_due, now, sink)
        {
            let ticket = request.ticket;
            match Transaction::new(request, &self.units) {
                Ok(transaction) => self.transaction = Some(transaction),
                Err(refusal) => sink.response(ticket, refusal, now),
            }
        }
    }

    /// Tells the senders of the requests that cannot go in time why, while another master has the line.
    fn refuse_requests(&mut self, until: Uptime, now: Uptime, sink: &mut dyn Sink) {
        loop {
            self.take_request(now, sink);
            let Some(transaction) =
                self.transaction.take_if(|transaction| transaction.send_by <= until)
            else {
                return;
            };
            let why = "another master polls the bus, so the gateway sends nothing on it";
            sink.response(transaction.ticket, BusResponse::Unavailable(why.into()), now);
        }
    }

    fn finish(&mut self, outcome: Outcome, now: Uptime, sink: &mut dyn Sink) {
        match self.job.take() {
            Some(Job::Poll(unit, read)) => {
                self.units[unit].handle_outcome(read, outcome, &mut self.reader, now, sink);
            }
            Some(Job::Preamble(unit, read)) => {
                self.units[unit].account(read, &outcome, now);
                let is_stuck = |transaction: &mut Transaction| {
                    matches!(outcome, Outcome::NoAnswer | Outcome::Garbled)
                        || !self.line.can_confirm(&transaction.request)
                };
                if let Some(transaction) = self.transaction.take_if(is_stuck) {
                    sink.response(transaction.ticket, transaction.response(Outcome::NoAnswer), now);
                }
            }
            Some(Job::Transaction) => {
                let Some(transaction) = self.transaction.take() else { return };
                if transaction.field.is_some() {
                    self.units[transaction.unit].account(transaction.target, &outcome, now);
                }
                sink.response(transaction.ticket, transaction.response(outcome), now);
            }
            None => {}
        }
    }

    fn handle_events(&mut self, now: Uptime, sink: &mut dyn Sink) {
        while let Some(event) = self.line.poll_event(now, sink) {
            match event {
                Event::Outcome(outcome) => self.finish(outcome, now, sink),
                Event::Overheard { unit, read, outcome } => match self.unit_at(unit) {
                    Some(index) => {
                        self.units[index].overhear(read, outcome, &mut self.reader, now, sink)
                    }
                    None => sink.fault(Fault::OtherUnit { unit }, now),
                },
                Event::Stray(reply) => self.handle_stray(&reply, now, sink),
            }
        }
    }

    fn handle_stray(&mut self, reply: &Frame, now: Uptime, sink: &mut dyn Sink) {
        if reply.function & EXCEPTION != 0 && UNREACHABLE.iter().any(|&code| reply.data == [code]) {
            return sink.fault(Fault::Unreachable { unit: reply.unit }, now);
        }
        let Some(index) = self.unit_at(reply.unit) else {
            return sink.fault(Fault::OtherUnit { unit: reply.unit }, now);
        };
        let unit = &mut self.units[index];
        if !(unit.late_replies.includes(reply) || unit.pairs_by_id && unit.has_timed_out()) {
            sink.fault(Fault::Unexpected, now);
        } else if unit.handle_late_reply() {
            sink.fault(Fault::Late { unit: reply.unit }, now);
        }
    }
}

impl BusProtocol for ModbusProtocol {
    fn handle_open(&mut self) {
        // The driver gives up a connection that seems dead before it sends the request.
        let was_sent = !self.seems_dead();
        self.line.handle_open();
        self.units.iter_mut().for_each(Unit::handle_open);
        match self.job.take() {
            // One that has been sent must not go twice. Its sender gives up on the answer.
            Some(Job::Transaction) => self.transaction = None,
            Some(Job::Poll(unit, read)) if was_sent => self.units[unit].handle_hang_up(read),
            Some(Job::Poll(..) | Job::Preamble(..)) | None => {}
        }
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        self.line.push(bytes, now);
        self.handle_events(now, sink);
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        if self.line.poll_idle(now) {
            self.handle_events(now, sink);
        }
        if let Some(outcome) = self.line.expire(now) {
            self.finish(outcome, now, sink);
        }
        self.line.bus_access.is_urgent = self.requests.has_urgent(now)
            || self
                .transaction
                .as_ref()
                .is_some_and(|transaction| transaction.is_urgent && transaction.send_by > now);
        if let Some(until) = self.line.bus_access.yields_until(now) {
            self.refuse_requests(until, now, sink);
        }
        // Requests are taken at the last moment, so that one which comes during a gap is not passed over.
        if self.job.is_some() || !self.line.bus_access.may_send(self.least_gap(), now) {
            return None;
        }
        if self.transaction.is_none() && self.requests.take_reread() {
            self.units.iter_mut().for_each(Unit::start_afresh);
        }
        if !self.is_polls_turn {
            self.take_request(now, sink);
            self.is_polls_turn = self.transaction.is_none() && !self.requests.is_empty();
        }
        let (due, index) = self.next_turn()?;
        let unit = &mut self.units[index];
        if !self.line.bus_access.may_send(unit.gap, now) || due > now {
            return None;
        }
        self.is_polls_turn = false;
        unit.pairs_by_id = self.line.pairs_by_id();
        let address = unit.device.address();
        let (job, request) = match &self.transaction {
            Some(transaction) => {
                let preamble = if transaction.field.is_some() {
                    unit.marker(transaction.target, now)
                } else {
                    (!self.line.can_confirm(&transaction.request))
                        .then(|| unit.any_read().unwrap_or(transaction.target))
                };
                preamble.map_or((Job::Transaction, transaction.request.clone()), |read| {
                    (Job::Preamble(index, read), Frame::read(address, read))
                })
            }
            None => unit
                .next_read(now)
                .map(|read| (Job::Poll(index, read), Frame::read(address, read)))?,
        };
        self.job = Some(job);
        let timeout =
            if let Job::Poll(_, read) = job { unit.timeout_of(read) } else { unit.timeout };
        Some(self.line.send(request, timeout, now, sink))
    }

    fn deadline(&self) -> Option<Uptime> {
        let next = self.line.timeout().or_else(|| {
            if self.transaction.is_none() && !self.is_polls_turn && !self.requests.is_empty() {
                return self.line.bus_access.turn(Uptime::ZERO, self.least_gap());
            }
            let (due, index) = self.next_turn()?;
            self.line.bus_access.turn(due, self.units[index].gap)
        });
        earliest([next, self.line.idle_at()])
    }

    fn requests(&self) -> Option<BusRequests> {
        Some(self.requests.clone())
    }

    fn seems_dead(&self) -> bool {
        self.line.bus_access.seems_dead()
    }
}
