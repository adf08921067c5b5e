//! Serial frames that name their device and their message: `protocol = "frame"`, `"line"` and
//! `"jk-pb"`. Each is a [`Format`], and one state machine serves them all.

mod binary;
mod codec;
mod echo;
mod escaping;
mod format;
mod jk_pb;
mod line;
mod parser;
#[cfg(test)]
mod private_tests;
mod repeats;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use echo::Echo;
pub use format::{Format, Head, Side};
pub use parser::{Found, Parser};
use repeats::Repeats;

use crate::config::{Bus, Device};
use crate::field::bus_access::BusAccess;
use crate::field::command_sender::{CommandSender, Outgoing};
use crate::field::payload::least_bytes;
use crate::field::polls::Polls;
use crate::field::requests::BusRequests;
use crate::field::{BusProtocol, ById, Fault, Sink};
use crate::model::{Uptime, earliest};
pub use crate::profile::MODBUS;
use crate::profile::{MessageSpec, Protocol};

/// After this much silence, a frame that stopped halfway no longer hides a whole one inside it.
const IDLE: Duration = Duration::from_millis(50);
/// Where replies have no id, the least silence before a request, so that a second line such as
/// `OK` is not taken for the next reply.
const GAP_WITHOUT_IDS: Duration = Duration::from_millis(100);

/// The format that `devices` share, for one side of their line. `None` for other protocols.
pub fn format(devices: &[&Device], side: Side) -> Option<Box<dyn Format>> {
    Some(match &devices.first()?.profile.protocol {
        Protocol::Frame(framing) => Box::new(binary::Binary::new(framing, side, devices)),
        Protocol::Line(format) => Box::new(line::Lines { format: (**format).clone(), side }),
        Protocol::JkPb => Box::new(jk_pb::JkPb),
        _ => return None,
    })
}

/// A device's address, if its frames carry one.
pub fn address_of(device: &Device) -> Option<u8> {
    device.profile.protocol.has_addresses().then(|| device.address())
}

/// Whether the bytes that ask `device` for a message are also a whole reply.
fn is_like_reply(request: &[u8], spec: &MessageSpec, device: &Device) -> bool {
    let Some(format) = format(&[device], Side::Gateway) else { return false };
    let mut parser = Parser::new(format, Vec::new());
    parser.expect_reply();
    parser.push(request);
    parser.handle_idle();
    matches!(parser.next(|_, _| true), Some(Found::Frame { head, payload, .. })
        if head.id.is_none_or(|id| id == spec.id) && payload.len() >= least_bytes(spec))
}

/// The [`BusProtocol`] for these formats. It decodes the frames that arrive, polls the messages
/// that have a request, and sends commands.
pub struct FrameProtocol {
    parser: Parser,
    command_sender: CommandSender,
    /// By address. Without addresses there is one for all devices.
    decoders: BTreeMap<Option<u8>, ById>,
    /// Without a sequence, nothing tells a retransmission from news.
    repeats: Option<Repeats>,
    idle_at: Option<Uptime>,
    /// Each has the request of its index in the parser.
    polls: Polls,
    /// The address of each poll's device.
    addresses: Vec<Option<u8>>,
    /// The polls whose reply can have the bytes of their request.
    like_replies: Vec<usize>,
    echo: Echo,
    /// The poll whose request was last on the line, until a frame has answered it.
    open_request: Option<usize>,
    has_ids: bool,
    /// Until when a late reply without an id could pass for the next request's.
    quiet_until: Uptime,
    bus_access: BusAccess,
    gap: Duration,
}

impl FrameProtocol {
    pub fn new(bus: &Bus, devices: &[(usize, Device)]) -> Option<Self> {
        let protocol = &devices.first()?.1.profile.protocol;
        let format = format(&devices.iter().map(|it| &it.1).collect::<Vec<_>>(), Side::Gateway)?;
        let (mut polls, mut requests, mut addresses) = (Polls::new(), Vec::new(), Vec::new());
        let mut like_replies = Vec::new();
        let mut by_address: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for indexed @ (_, device) in devices {
            by_address.entry(address_of(device)).or_default().push(indexed.clone());
            for spec in device.profile.spoken() {
                let Some(request) = format.request(spec, device.address()) else { continue };
                like_replies
                    .extend(is_like_reply(&request, spec, device).then_some(requests.len()));
                polls.add(indexed, spec, bus);
                requests.push(request);
                addresses.push(address_of(device));
            }
        }
        let has_sequence = matches!(protocol, Protocol::Frame(it) if it.sequence.is_some());
        let least_gap = if protocol.has_ids() { Duration::ZERO } else { GAP_WITHOUT_IDS };
        Some(Self {
            parser: Parser::new(format, requests),
            command_sender: CommandSender::new(devices, address_of),
            decoders: by_address
                .iter()
                .map(|(&address, devices)| (address, ById::new(devices)))
                .collect(),
            repeats: has_sequence.then(Repeats::default),
            idle_at: None,
            polls,
            addresses,
            like_replies,
            echo: Echo::default(),
            open_request: None,
            has_ids: protocol.has_ids(),
            quiet_until: Uptime::ZERO,
            bus_access: BusAccess::new(bus),
            gap: devices.iter().map(|(_, device)| device.gap).fold(least_gap, Duration::max),
        })
    }

    fn parse(&mut self, now: Uptime, sink: &mut dyn Sink) {
        loop {
            let asked = self.polls.asked().filter(|it| self.like_replies.contains(it));
            self.parser.overlook(asked.filter(|_| self.echo.is_over()));
            let believable = |id, length| {
                let mut usual = self.decoders.values().filter_map(|it| it.usual_bytes(id));
                usual.any(|usual| length <= usual)
            };
            match self.parser.next(believable) {
                None => return,
                Some(Found::Fault(fault)) => {
                    self.echo.handle_damage();
                    sink.fault(fault, now);
                }
                Some(Found::Request(request)) => {
                    self.bus_access.overhear(request, now, sink);
                    let request = request.to_vec();
                    self.open_request = self.parser.requests().iter().position(|it| *it == request);
                    if self.polls.asked().is_some_and(|it| self.parser.requests()[it] == request) {
                        self.echo.handle_copy();
                    }
                }
                Some(Found::Frame { head: Head { address, id, .. }, payload, whole }) => {
                    let Some(decoder) = self.decoders.get_mut(&address) else {
                        sink.fault(Fault::OtherUnit { unit: address.unwrap_or(0) }, now);
                        continue;
                    };
                    let asked =
                        self.open_request.take().filter(|&it| self.addresses[it] == address);
                    let Some(id) =
                        id.or(decoder.only_id()).or(asked.map(|it| self.polls.get(it).id))
                    else {
                        sink.fault(Fault::Unexpected, now);
                        continue;
                    };
                    self.command_sender.handle_frame(address, id, payload, now, sink);
                    let sender = decoder.sender(id);
                    let poll = sender.and_then(|sender| self.polls.find(sender, id));
                    let is_repeat = (self.repeats.as_mut().zip(sender))
                        .is_some_and(|(repeats, sender)| repeats.is_repeat(sender, whole, now));
                    // A device that is asked again may well answer the same.
                    if is_repeat && poll.is_none() {
                        sink.fault(Fault::Retransmission, now);
                        continue;
                    }
                    decoder.decode(id, payload, now, sink);
                    if poll.is_some_and(|poll| self.polls.answered(poll)) {
                        self.bus_access.answered();
                        self.echo.handle_end(true);
                    }
                }
            }
        }
    }

    fn handle_timeouts(&mut self, now: Uptime, sink: &mut dyn Sink) {
        if self.idle_at.take_if(|at| *at <= now).is_some() {
            self.parser.handle_idle();
            self.parse(now, sink);
        }
        if let Some((index, is_stale)) = self.polls.handle_timeout(now, sink) {
            if !self.parser.is_empty() {
                self.echo.handle_damage();
            }
            self.echo.handle_end(false);
            let poll = self.polls.get(index);
            if !self.has_ids {
                self.quiet_until = now + 2 * poll.timeout;
            }
            if is_stale && let Some(decoder) = self.decoders.get_mut(&self.addresses[index]) {
                decoder.withdraw(poll.id, now, sink);
            }
        }
        self.command_sender.handle_timeout(now, sink);
    }
}

impl BusProtocol for FrameProtocol {
    fn handle_open(&mut self) {
        self.parser.clear();
        self.bus_access.handle_open();
        self.polls.forget_asked();
        (self.idle_at, self.open_request, self.echo) = (None, None, Echo::default());
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        self.bus_access.received(now);
        self.parser.push(bytes);
        self.parse(now, sink);
        self.idle_at = (!self.parser.is_empty()).then(|| now + IDLE);
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        self.handle_timeouts(now, sink);
        self.bus_access.is_urgent = self.command_sender.requests.has_urgent(now);
        if self.polls.timeout().is_some()
            || self.command_sender.is_busy()
            || !self.bus_access.may_send(self.gap, now)
            || now < self.quiet_until
        {
            return None;
        }
        let poll_is_due = self.polls.next_due().is_some_and(|due| due <= now);
        if let Some(Outgoing { address, id, sequence, payload, .. }) =
            self.command_sender.next(poll_is_due, now, sink)
        {
            let frame =
                self.parser.format().build(Head { address, id: Some(id), sequence }, &payload);
            self.bus_access.sent_one_way(&frame, now);
            return Some(frame);
        }
        let index = self.polls.take_due(now)?;
        let request = self.parser.requests()[index].clone();
        self.polls.sent(index, self.bus_access.sent(&request, now));
        self.open_request = Some(index);
        self.echo.handle_sent();
        self.parser.expect_reply();
        Some(request)
    }

    fn deadline(&self) -> Option<Uptime> {
        let command_due = (!self.command_sender.requests.is_empty()).then_some(Uptime::ZERO);
        let next_turn = || {
            let due = command_due.or(self.polls.next_due())?;
            self.bus_access.turn(due.max(self.quiet_until), self.gap)
        };
        let timeout = self.polls.timeout().or(self.command_sender.timeout());
        earliest([self.idle_at, timeout.or_else(next_turn)])
    }

    fn requests(&self) -> Option<BusRequests> {
        Some(self.command_sender.requests.clone())
    }

    fn seems_dead(&self) -> bool {
        self.bus_access.seems_dead()
    }
}
