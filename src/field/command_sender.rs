//! Sends requests as frames, on a serial line or on CAN, and waits for a command's acknowledgement.

use super::Sink;
use super::requests::{BusRequest, BusRequests, BusResponse, Expected, Task};
use crate::config::Device;
use crate::model::Uptime;

/// A command that has been sent and is not acknowledged yet.
struct Awaited {
    ticket: u64,
    address: Option<u8>,
    expected: Box<Expected>,
    sequence: u32,
    until: Uptime,
    /// What the device last said, in a frame that it sends anyway.
    last_reported: Option<u64>,
}

/// A frame to send, before the protocol has put its framing around it.
pub struct Outgoing {
    /// An index into the devices of the bus.
    pub member: usize,
    pub address: Option<u8>,
    pub id: u32,
    pub sequence: u32,
    pub payload: Vec<u8>,
}

/// Sends one command at a time, and matches it with its acknowledgement.
///
/// The protocol calls `next` when the line is free, and passes each received frame to `handle_frame`.
/// It calls `handle_timeout` at `timeout`.
pub struct CommandSender {
    pub requests: BusRequests,
    /// The name and the address of each device of the bus.
    devices: Vec<(String, Option<u8>)>,
    awaited: Option<Awaited>,
    sequence: Option<u32>,
    /// The last frame, if it got no acknowledgement. Sent again, it keeps its sequence.
    unacknowledged: Option<(usize, u32, Vec<u8>)>,
}

impl CommandSender {
    pub fn new(devices: &[(usize, Device)], address_of: fn(&Device) -> Option<u8>) -> Self {
        Self {
            requests: BusRequests::default(),
            devices: devices.iter().map(|(_, it)| (it.name.clone(), address_of(it))).collect(),
            awaited: None,
            sequence: None,
            unacknowledged: None,
        }
    }

    /// A lease may outlive its device's name. Without addresses, its frame needs none.
    fn member(&self, name: &str) -> Option<usize> {
        let has_no_addresses = self.devices.iter().all(|(_, address)| address.is_none());
        let named = self.devices.iter().position(|(known, _)| known == name);
        named.or((has_no_addresses && !self.devices.is_empty()).then_some(0))
    }

    pub fn is_busy(&self) -> bool {
        self.awaited.is_some()
    }

    pub fn timeout(&self) -> Option<Uptime> {
        self.awaited.as_ref().map(|awaited| awaited.until)
    }

    pub fn handle_timeout(&mut self, now: Uptime, sink: &mut dyn Sink) {
        if let Some(Awaited { ticket, last_reported, .. }) =
            self.awaited.take_if(|it| it.until <= now)
        {
            let silent = || BusResponse::Unavailable("the device does not acknowledge".into());
            sink.response(ticket, last_reported.map_or_else(silent, BusResponse::Differs), now);
        }
    }

    pub fn next(
        &mut self,
        poll_is_due: bool,
        now: Uptime,
        sink: &mut dyn Sink,
    ) -> Option<Outgoing> {
        if self.is_busy() {
            return None;
        }
        let BusRequest { ticket, task, .. } = self.requests.take(poll_is_due, now, sink)?;
        let Task::Frame { device, id, payload, expected } = task else {
            sink.response(ticket, BusResponse::Refused("this device has no registers".into()), now);
            return None;
        };
        let Some(member) = self.member(&device) else {
            sink.response(
                ticket,
                BusResponse::Unavailable("the bus has no such device".into()),
                now,
            );
            return None;
        };
        let address = self.devices[member].1;
        let is_again =
            self.unacknowledged.take().is_some_and(|last| last == (member, id, payload.clone()));
        // A device may drop a frame like its last one, which after our restart would be likely.
        let last = *self.sequence.get_or_insert(now.as_millis() as u32);
        let sequence = *self.sequence.insert(last.wrapping_add(u32::from(!is_again)));
        if let Some(expected) = expected {
            self.unacknowledged = Some((member, id, payload.clone()));
            let until = now + expected.timeout;
            self.awaited =
                Some(Awaited { ticket, address, expected, sequence, until, last_reported: None });
        } else {
            sink.response(ticket, BusResponse::Done, now);
        }
        Some(Outgoing { member, address, id, sequence, payload })
    }

    pub fn handle_frame(
        &mut self,
        address: Option<u8>,
        id: u32,
        payload: &[u8],
        now: Uptime,
        sink: &mut dyn Sink,
    ) {
        let Some(awaited) =
            self.awaited.as_mut().filter(|it| (it.address, it.expected.ack.id) == (address, id))
        else {
            return;
        };
        let Expected { ack, field, bits: wanted, .. } = &*awaited.expected;
        let is_ours =
            ack.sequence.is_none_or(|at| payload.get(at) == Some(&(awaited.sequence as u8)));
        if !is_ours {
            return;
        }
        let bytes = payload.get(ack.byte..ack.byte + field.size);
        let Some(bits) = bytes.and_then(|bytes| field.try_take_bits(bytes)) else { return };
        if bits != *wanted && ack.sequence.is_none() {
            // It may have left the device before our command came.
            awaited.last_reported = Some(bits);
            return;
        }
        sink.response(
            awaited.ticket,
            if bits == *wanted { BusResponse::Done } else { BusResponse::Differs(bits) },
            now,
        );
        (self.awaited, self.unacknowledged) = (None, None);
    }
}
