//! Our place on a CAN bus: it decodes what it hears, and sends only what the site and the profiles
//! ask for.

use std::time::Duration;

use super::CanFrame;
use super::decoder::{Decoder, Route};
use crate::config::{Bus, Device};
use crate::field::command_sender::CommandSender;
use crate::field::payload::least_bytes;
use crate::field::polls::Polls;
use crate::field::requests::BusRequests;
use crate::field::{Sink, Traffic};
use crate::model::{Uptime, earliest};
use crate::profile::{KeepAlive, MessageSpec, Request};

/// If an inverter sends the keep-alive too, ours waits until it has missed this many.
const PERIODS_TO_YIELD: u32 = 3;
/// Leaves the bus to the battery and the inverter, and the socket's small buffer time to empty.
const LEAST_GAP: Duration = Duration::from_millis(10);

/// The gateway as a CAN node. It deals in whole frames, so SocketCAN and slcan share it.
pub struct Node {
    decoder: Decoder,
    /// Of each of the decoder's members, in the configuration.
    device_indexes: Vec<usize>,
    command_sender: CommandSender,
    polls: Polls,
    /// For each poll.
    poll_requests: Vec<(Route, CanFrame)>,
    /// The last command, which an adapter may echo.
    last_command: Option<CanFrame>,
    gap: Duration,
    /// When the next command or request may go.
    next_turn: Uptime,
    /// Each with when it is due.
    keep_alives: Vec<(KeepAlive, Uptime)>,
}

/// The frame that asks `device` for a message, if one does.
pub fn request(device: &Device, spec: &MessageSpec) -> Option<CanFrame> {
    let (ids, address) = (device.can_ids(), device.address);
    match spec.request.as_ref()? {
        Request::Frame { id: Some(id), payload } => {
            CanFrame::new(ids.sent_to(*id, address), payload)
        }
        Request::Frame { id: None, payload } => {
            CanFrame::new(ids.sent_by(spec.id, address), payload)
        }
        Request::Remote => {
            let frame =
                CanFrame::new(ids.sent_by(spec.id, address), &vec![0; least_bytes(spec).min(8)]);
            Some(CanFrame { is_remote: true, ..frame? })
        }
        Request::Bytes(_) => None,
    }
}

impl Node {
    pub fn new(bus: &Bus, devices: &[(usize, Device)]) -> Self {
        let wanted = devices.iter().filter(|(_, device)| device.keep_alive);
        let frames = wanted.filter_map(|(_, device)| device.profile.keep_alive.clone());
        let (mut polls, mut poll_requests) = (Polls::new(), Vec::new());
        for (member, indexed @ (_, device)) in devices.iter().enumerate() {
            for spec in device.profile.spoken().iter().filter(|_| !bus.listen_only) {
                let Some(frame) = request(device, spec) else { continue };
                polls.add(indexed, spec, bus);
                poll_requests.push((Route { member, id: spec.id }, frame));
            }
        }
        Self {
            decoder: Decoder::new(devices),
            device_indexes: devices.iter().map(|(index, _)| *index).collect(),
            command_sender: CommandSender::new(devices, |device| device.address),
            polls,
            poll_requests,
            last_command: None,
            gap: devices.iter().map(|(_, device)| device.gap).fold(LEAST_GAP, Duration::max),
            next_turn: Uptime::ZERO,
            keep_alives: frames.map(|it| (it, Uptime::ZERO)).collect(),
        }
    }

    pub fn handle_frame(&mut self, frame: &CanFrame, now: Uptime, sink: &mut dyn Sink) {
        sink.traffic(Traffic::Can(frame));
        if let Some((ours, due)) = self.keep_alives.iter_mut().find(|(ours, _)| ours.id == frame.id)
        {
            *due = now + ours.period * PERIODS_TO_YIELD;
            return;
        }
        let mut ours = self.poll_requests.iter().map(|(_, it)| it).chain(&self.last_command);
        if ours.any(|ours| ours == frame) {
            return;
        }
        let Some(Route { member, id }) = self.decoder.decode(frame, now, sink) else { return };
        let address = self.decoder.device(member).address;
        self.command_sender.handle_frame(address, id, &frame.data, now, sink);
        // One request may bring several messages, from several devices, and another node may ask too.
        if let Some(poll) = self.polls.find(self.device_indexes[member], id)
            && !self.polls.answered(poll)
        {
            self.polls.postpone(poll, now);
        }
    }

    pub fn requests(&self) -> BusRequests {
        self.command_sender.requests.clone()
    }

    /// A keep-alive is made when it is due and never queued, so none is left over from an outage.
    pub fn poll_frame(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<CanFrame> {
        self.command_sender.handle_timeout(now, sink);
        if let Some((poll, true)) = self.polls.handle_timeout(now, sink) {
            self.decoder.withdraw(self.poll_requests[poll].0, now, sink);
        }
        if let Some((frame, due)) = self.keep_alives.iter_mut().find(|(_, due)| *due <= now) {
            *due = now + frame.period;
            return CanFrame::new(frame.id, &frame.data);
        }
        if now < self.next_turn {
            return None;
        }
        let frame = self.next_command(now, sink).or_else(|| self.next_request(now))?;
        self.next_turn = now + self.gap;
        Some(frame)
    }

    fn next_poll(&self) -> Option<Uptime> {
        self.polls.next_due().filter(|_| self.polls.timeout().is_none())
    }

    fn next_command(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<CanFrame> {
        let poll_is_due = self.next_poll().is_some_and(|due| due <= now);
        let outgoing = self.command_sender.next(poll_is_due, now, sink)?;
        let id =
            self.decoder.device(outgoing.member).can_ids().sent_to(outgoing.id, outgoing.address);
        self.last_command = CanFrame::new(id, &outgoing.payload);
        self.last_command.clone()
    }

    fn next_request(&mut self, now: Uptime) -> Option<CanFrame> {
        self.next_poll()?;
        let poll = self.polls.take_due(now)?;
        self.polls.sent(poll, now);
        Some(self.poll_requests[poll].1.clone())
    }

    pub fn deadline(&self) -> Option<Uptime> {
        let next_command = (!self.command_sender.requests.is_empty()).then_some(self.next_turn);
        earliest([
            self.keep_alives.iter().map(|&(_, due)| due).min(),
            self.command_sender.timeout().or(next_command),
            self.polls.timeout().or(self.next_poll().map(|due| due.max(self.next_turn))),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::testing::{Log, built_in, serial_bus};
    use crate::testing::at_ms;

    fn node(keep_alive: bool) -> Node {
        let mut devices = built_in(&["pylontech-can"]);
        devices[0].1.keep_alive = keep_alive;
        Node::new(&serial_bus(), &devices)
    }

    #[test]
    fn no_frame_is_sent_unless_the_site_asks_for_it() {
        assert_eq!(
            (node(false).poll_frame(at_ms(5000), &mut Log::default()), node(false).deadline()),
            (None, None)
        );
    }

    #[test]
    fn after_an_outage_one_fresh_keep_alive_goes_and_no_expired_one() {
        let mut node = node(true);
        assert_eq!(node.poll_frame(at_ms(10), &mut Log::default()), CanFrame::new(0x305, &[0; 8]));
        assert_eq!(
            std::iter::from_fn(|| node.poll_frame(at_ms(60_000), &mut Log::default())).count(),
            1
        );
        assert_eq!(node.deadline(), Some(at_ms(61_000)));
    }

    #[test]
    fn an_inverter_s_keep_alive_silences_ours() {
        let mut node = node(true);
        node.handle_frame(&CanFrame::new(0x305, &[0; 8]).unwrap(), at_ms(10), &mut Log::default());
        assert_eq!(node.deadline(), Some(at_ms(3010)));
    }
}
