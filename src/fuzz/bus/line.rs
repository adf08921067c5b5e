//! Drives a bus's protocol in virtual time, as its driver would, and records what it does.

use std::time::Duration;

use crate::config::Device;
use crate::field::requests::{BusRequest, BusResponse, Expected, Task};
use crate::field::{BusProtocol, Fault, Origin, Sample, Sink};
use crate::fuzz::script;
use crate::model::{PointType, Raw, Uptime, Values};
use crate::profile::WriteMethod;

/// A wait ends early after so many deadlines, which keeps an input quick.
const MAX_TURNS: usize = 32;
const MAX_TURNS_AT_ONE_TIME: usize = 256;
const ORDER_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
enum Event {
    Message(Origin, Values),
    Fault(Fault),
    BusResponse(u64, BusResponse),
    Sent(Vec<u8>),
}

#[derive(Debug, Default, PartialEq)]
pub struct Record {
    events: Vec<(Uptime, Event)>,
    /// Its pieces depend on how the bytes came, but not its sum.
    noise_bytes: usize,
}

impl Record {
    pub fn has_message(&self) -> bool {
        self.events.iter().any(|(_, event)| matches!(event, Event::Message(..)))
    }

    pub fn has_sent(&self) -> bool {
        self.events.iter().any(|(_, event)| matches!(event, Event::Sent(_)))
    }
}

impl Sink for Record {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        assert_fits_its_points(sample);
        self.events.push((now, Event::Message(sample.origin, sample.values.clone())));
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        match fault {
            Fault::Noise(bytes) => self.noise_bytes += bytes,
            _ => self.events.push((now, Event::Fault(fault))),
        }
    }

    fn response(&mut self, ticket: u64, answer: BusResponse, now: Uptime) {
        let is_earlier =
            |event: &Event| matches!(event, Event::BusResponse(it, _) if *it == ticket);
        assert!(!self.events.iter().any(|(_, it)| is_earlier(it)), "an order has two answers");
        self.events.push((now, Event::BusResponse(ticket, answer)));
    }
}

/// Upstream would get a value of another type as unavailable.
pub fn assert_fits_its_points(sample: Sample<'_>) {
    use PointType::{Boolean, Double, Float, Integer, Text, Unsigned};
    assert_eq!(sample.points.len(), sample.values.iter().count());
    for (point, raw) in sample.points.iter().zip(sample.values.iter()) {
        let fits = match (point.kind, raw) {
            (Integer | Unsigned, Raw::Scaled(..)) => point.has_exponent,
            (_, Raw::Absent | Raw::Unavailable)
            | (Integer | Unsigned | Boolean, Raw::Integer(_))
            | (Float, Raw::Float(_))
            | (Double, Raw::Double(_))
            | (Text, Raw::Text(_)) => true,
            _ => false,
        };
        assert!(fits, "{raw:?} is no value of {point:?}");
    }
}

pub struct Line {
    protocol: Box<dyn BusProtocol>,
    now: Uptime,
    received_bytes: usize,
    tickets: u64,
    /// The last frame on the line, until it has its reply.
    pub asked: Vec<u8>,
    pub record: Record,
}

impl Line {
    pub fn new(protocol: Box<dyn BusProtocol>) -> Self {
        let (asked, record) = Default::default();
        let mut line =
            Self { protocol, now: Uptime::ZERO, received_bytes: 0, tickets: 0, asked, record };
        line.reopen();
        line
    }

    pub fn reopen(&mut self) {
        self.protocol.handle_open();
        self.asked.clear();
        self.serve();
    }

    pub fn receive(&mut self, bytes: &[u8], sizes: &[u8]) {
        for piece in script::pieces(bytes, sizes) {
            self.protocol.handle_bytes(piece, self.now, &mut self.record);
        }
        self.received_bytes += bytes.len();
        assert!(self.record.noise_bytes <= self.received_bytes, "noise is counted twice");
        self.serve();
    }

    pub fn wait(&mut self, pause: Duration) {
        let end = self.now + pause;
        for _ in 0..MAX_TURNS {
            self.now = self.protocol.deadline().map_or(end, |deadline| deadline.min(end));
            self.serve();
            if self.now == end {
                return;
            }
        }
    }

    pub fn await_request(&mut self) {
        for _ in 0..MAX_TURNS {
            let Some(deadline) = self.protocol.deadline().filter(|_| self.asked.is_empty()) else {
                return;
            };
            self.now = deadline;
            self.serve();
        }
    }

    /// `bytes` pick a setting. If they also hold an address and words, those are written instead.
    pub fn request(&mut self, device: &Device, bytes: &[u8]) {
        let (Some(requests), settings @ [_, ..]) =
            (self.protocol.requests(), &device.profile.settings[..])
        else {
            return;
        };
        let ([choice, high, low], words) = script::head(bytes);
        let (setting, device) = (script::pick(settings, choice), device.name.clone());
        let task = match (&setting.method, words.as_chunks().0) {
            (&WriteMethod::Registers { message }, []) => {
                Task::Read { device, message, point: setting.point.name.clone() }
            }
            (WriteMethod::Registers { .. }, words) => {
                let words = words.iter().take(4).copied().map(u16::from_be_bytes).collect();
                Task::Write { device, address: u16::from_be_bytes([high, low]), words }
            }
            (WriteMethod::Mode, _) => return,
            (WriteMethod::Frame { id, data, ack }, _) => {
                let (ack, field) = (*ack, setting.field.clone());
                let expected = Expected { ack, field, bits: low.into(), timeout: ORDER_TIME };
                Task::Frame {
                    device,
                    id: *id,
                    payload: data.clone(),
                    expected: Some(expected.into()),
                }
            }
        };
        self.tickets += 1;
        requests.push(
            BusRequest {
                ticket: self.tickets,
                send_by: self.now + ORDER_TIME,
                task,
                is_urgent: false,
            },
            self.now,
        );
        self.serve();
    }

    /// Lets the protocol do all that is due.
    fn serve(&mut self) {
        for _ in 0..MAX_TURNS_AT_ONE_TIME {
            if let Some(bytes) = self.protocol.poll_transmit(self.now, &mut self.record) {
                self.asked.clone_from(&bytes);
                self.record.events.push((self.now, Event::Sent(bytes)));
            }
            if self.protocol.deadline().is_none_or(|deadline| deadline > self.now) {
                return;
            }
        }
        panic!("the protocol spins");
    }
}
