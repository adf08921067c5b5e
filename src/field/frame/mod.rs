//! `protocol = "frame"`: sync bytes, a header, a payload and a checksum.

mod codec;
mod parser;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use codec::build;
use parser::{Found, Parser};

use super::payload::ById;
use super::schedule::Schedule;
use super::{Fault, Machine, Sink};
use crate::config::Device;
use crate::config::profile::Framing;
use crate::model::{Uptime, earliest};

/// After this much silence, a frame that stopped halfway no longer hides a whole one inside it.
const IDLE: Duration = Duration::from_millis(50);
const REPLY_TIMEOUT: Duration = Duration::from_millis(500);

pub struct FrameMachine {
    parser: Parser,
    decoder: ById,
    idle_at: Option<Uptime>,
    /// The id and the request of each polled message.
    requests: Vec<(u32, Vec<u8>)>,
    schedule: Schedule<usize>,
    /// The index of the request that is out, and when it times out.
    asked: Option<(usize, Uptime)>,
}

impl FrameMachine {
    pub fn new(framing: &Framing, devices: &[(usize, Device)], polls: bool) -> Self {
        let mut requests = Vec::new();
        let mut schedule = Schedule::new();
        for (_, device) in devices {
            for spec in &device.profile.messages {
                let Some(request) = &spec.request else { continue };
                if polls {
                    schedule.insert(requests.len(), device.period(spec));
                }
                requests.push((spec.id, request.clone()));
            }
        }
        let (parser, decoder) = (Parser::new(framing.clone()), ById::new(devices));
        Self { parser, decoder, idle_at: None, requests, schedule, asked: None }
    }

    fn parse(&mut self, idle: bool, now: Uptime, sink: &mut dyn Sink) {
        loop {
            let believable = |id, length| {
                !idle && self.decoder.usual_bytes(id).is_some_and(|usual| length <= usual)
            };
            match self.parser.next(believable) {
                None => return,
                Some(Found::Fault(fault)) => sink.fault(fault, now),
                // A two-wire adapter echoes, and a request may be framed like its reply.
                Some(Found::Frame { whole, .. })
                    if self.requests.iter().any(|(_, request)| request == whole) => {}
                Some(Found::Frame { id, payload, .. }) => {
                    self.decoder.decode(id, payload, now, sink);
                    if let Some((index, _)) =
                        self.asked.take_if(|(index, _)| self.requests[*index].0 == id)
                    {
                        self.schedule.answered(index);
                    }
                }
            }
        }
    }
}

impl Machine for FrameMachine {
    fn handle_open(&mut self) {
        self.parser.clear();
        (self.idle_at, self.asked) = (None, None);
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        self.parser.push(bytes);
        self.parse(false, now, sink);
        self.idle_at = (!self.parser.is_empty()).then(|| now + IDLE);
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        if self.idle_at.take_if(|at| *at <= now).is_some() {
            self.parse(true, now, sink);
        }
        if let Some((index, _)) = self.asked.take_if(|(_, timeout)| *timeout <= now) {
            sink.fault(Fault::NoAnswer { id: self.requests[index].0 }, now);
            self.schedule.missed(index, now);
        }
        if self.asked.is_some() {
            return None;
        }
        let index = self.schedule.take_due(now)?;
        self.asked = Some((index, now + REPLY_TIMEOUT));
        Some(self.requests[index].1.clone())
    }

    fn deadline(&self) -> Option<Uptime> {
        earliest([
            self.idle_at,
            self.asked.map(|(_, timeout)| timeout).or_else(|| self.schedule.deadline()),
        ])
    }
}
