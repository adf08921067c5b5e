//! Writes that wait for the line, and how they went. A write is sent once and never repeated here:
//! only its sender knows whether it is still wanted.

#![cfg_attr(not(test), expect(dead_code, reason = "no command reaches a device yet"))]

use std::collections::VecDeque;

use super::ModbusMachine;
use super::codec::{Frame, MAX_WRITE};
use super::line::Outcome;
use crate::config::profile::{Read, Table};

/// Of those that wait and those whose outcome has not been fetched, together.
const MAX_WRITES: usize = 16;

pub struct Write {
    ticket: u64,
    /// An index into the machine's units.
    pub unit: usize,
    pub target: Read,
    pub request: Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// No such device here, or a number of words that no request can carry.
    Invalid,
    /// The bus is listen-only.
    NotAllowed,
    Full,
}

#[derive(Default)]
pub struct Writes {
    waiting: VecDeque<Write>,
    outcomes: VecDeque<(u64, Outcome)>,
    tickets: u64,
    pub rejected_as_full: u64,
}

impl Writes {
    pub fn next(&self) -> Option<&Write> {
        self.waiting.front()
    }

    pub fn finish(&mut self, outcome: Outcome) {
        self.outcomes.extend(self.waiting.pop_front().map(|write| (write.ticket, outcome)));
    }
}

impl ModbusMachine {
    /// Queues a write of holding registers ahead of all polls, and returns its ticket.
    pub fn write(&mut self, device: usize, address: u16, words: &[u16]) -> Result<u64, Rejection> {
        let unit =
            self.units.iter().position(|unit| unit.index == device).ok_or(Rejection::Invalid)?;
        let (device, writes) = (&self.units[unit].device, &mut self.writes);
        if !(1..=MAX_WRITE).contains(&words.len()) || usize::from(address) + words.len() > 1 << 16 {
            return Err(Rejection::Invalid);
        }
        self.line
            .manners
            .turn(crate::model::Uptime::ZERO, device.gap)
            .ok_or(Rejection::NotAllowed)?;
        if writes.waiting.len() + writes.outcomes.len() == MAX_WRITES {
            writes.rejected_as_full += 1;
            return Err(Rejection::Full);
        }
        let always_function_16 =
            device.profile.protocol.modbus().is_some_and(|it| it.always_function_16);
        writes.tickets += 1;
        writes.waiting.push_back(Write {
            ticket: writes.tickets,
            unit,
            target: Read::new(Table::Holding, address, words.len() as u16),
            request: Frame::write(device.address(), address, words, always_function_16),
        });
        Ok(writes.tickets)
    }

    /// The ticket of a write that has ended, and how.
    pub fn poll_written(&mut self) -> Option<(u64, Outcome)> {
        self.writes.outcomes.pop_front()
    }
}
