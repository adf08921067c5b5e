//! `protocol = "modbus"` and `"sunspec"`: a client for RTU, TCP and RTU over TCP.
//!
//! `codec` knows the bytes, `line` pairs a request with its reply, and `unit` decides what to ask
//! one device. This file gives the units and the writes their turns.

pub mod codec;
mod layout;
mod line;
mod owed;
pub mod sunspec;
#[cfg(test)]
mod tests;
mod unit;
mod writes;

use codec::{EXCEPTION, Frame, UNREACHABLE};
use line::{Event, Line, Outcome};
use unit::Unit;
use writes::Writes;

use super::payload::Reader;
use super::{Fault, Machine, Sink};
use crate::config::profile::Read;
use crate::config::{Bus, Device};
use crate::model::Uptime;

/// What the request that is out is for, with the index of its unit.
#[derive(Clone, Copy)]
enum Job {
    Poll(usize, Read),
    /// A read before the first write, to learn whether the port echoes.
    EchoTest(usize, Read),
    Write,
}

pub struct ModbusMachine {
    line: Line,
    units: Vec<Unit>,
    writes: Writes,
    job: Option<Job>,
    reader: Reader,
}

impl ModbusMachine {
    pub fn new(bus: &Bus, devices: &[(usize, Device)]) -> Self {
        let line = Line::new(bus, devices.first().map_or(0, |(_, device)| device.address()));
        let units =
            devices.iter().map(|(index, device)| Unit::new(*index, device, bus, line.is_tcp));
        Self {
            units: units.collect(),
            line,
            writes: Writes::default(),
            job: None,
            reader: Reader::default(),
        }
    }

    fn unit_at(&self, address: u8) -> Option<usize> {
        self.units.iter().position(|unit| unit.device.address() == address)
    }

    /// The unit whose turn is next, and from when. A write goes ahead of all polls.
    fn next_turn(&self) -> Option<(Uptime, usize)> {
        let for_write = self.writes.next().map(|write| (Uptime::ZERO, write.unit));
        let dues =
            self.units.iter().enumerate().filter_map(|(index, unit)| Some((unit.due()?, index)));
        for_write.or_else(|| dues.min())
    }

    fn finish(&mut self, outcome: Outcome, now: Uptime, sink: &mut dyn Sink) {
        match self.job.take() {
            Some(Job::Poll(unit, read)) => {
                self.units[unit].handle_outcome(read, outcome, &mut self.reader, now, sink);
            }
            Some(Job::EchoTest(unit, read)) => {
                self.units[unit].account(read, &outcome, now);
                if self.writes.next().is_some_and(|write| !self.line.can_confirm(&write.request)) {
                    self.writes.finish(Outcome::NoAnswer);
                }
            }
            Some(Job::Write) => self.writes.finish(outcome),
            None => {}
        }
    }

    fn stray(&self, reply: &Frame) -> Fault {
        if reply.function & EXCEPTION != 0 && UNREACHABLE.iter().any(|&code| reply.data == [code]) {
            return Fault::Unreachable { unit: reply.unit };
        }
        match self.unit_at(reply.unit).map(|index| &self.units[index].owed) {
            None => Fault::OtherUnit { unit: reply.unit },
            Some(Some(owed)) if owed.is_empty() => Fault::Unexpected,
            Some(_) => Fault::Late { unit: reply.unit },
        }
    }
}

impl Machine for ModbusMachine {
    fn handle_open(&mut self) {
        self.line.handle_open();
        self.units.iter_mut().for_each(Unit::handle_open);
        // A write that has waited out a lost port is no longer wanted.
        self.job = None;
        while self.writes.next().is_some() {
            self.writes.finish(Outcome::NoAnswer);
        }
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        self.line.push(bytes, now);
        while let Some(event) = self.line.poll_event(now, sink) {
            match event {
                Event::Outcome(outcome) => self.finish(outcome, now, sink),
                Event::Overheard { unit, read, outcome } => match self.unit_at(unit) {
                    Some(index) => {
                        self.units[index].overhear(read, outcome, &mut self.reader, now, sink)
                    }
                    None => sink.fault(Fault::OtherUnit { unit }, now),
                },
                Event::Stray(reply) => sink.fault(self.stray(&reply), now),
            }
        }
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        if self.line.expire(now) {
            self.finish(Outcome::NoAnswer, now, sink);
        }
        let (due, index) = self.next_turn().filter(|_| self.job.is_none())?;
        let unit = &mut self.units[index];
        if !self.line.manners.may_send(unit.gap, now) || due > now {
            return None;
        }
        let address = unit.device.address();
        let (job, request) = match self.writes.next() {
            Some(write) if self.line.can_confirm(&write.request) => {
                (Job::Write, write.request.clone())
            }
            Some(write) => {
                let read = unit.any_read().unwrap_or(write.target);
                (Job::EchoTest(index, read), Frame::read(address, read))
            }
            None => unit
                .next_read(now)
                .map(|read| (Job::Poll(index, read), Frame::read(address, read)))?,
        };
        self.job = Some(job);
        Some(self.line.send(request, unit.timeout, now, sink))
    }

    fn deadline(&self) -> Option<Uptime> {
        self.line.timeout().or_else(|| {
            let (due, index) = self.next_turn()?;
            self.line.manners.turn(due, self.units[index].gap)
        })
    }

    fn is_unheard(&self) -> bool {
        self.line.manners.is_unheard()
    }
}
