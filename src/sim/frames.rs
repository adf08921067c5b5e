//! The device's side of serial frames and of CAN: it answers requests, and acknowledges commands.

use super::devices::Devices;
use crate::config::Device;
use crate::field::protocol::can::{self, CanFrame};
use crate::field::protocol::frame::{self, Found, Head, Parser, Side};
use crate::model::Uptime;
use crate::profile::{ALARM_TOPIC, MessageSpec, WriteMethod};

/// Requests are short, so only this much of what was received is kept.
const MAX_RECEIVED_BYTES: usize = 1024;

/// Devices with serial frames.
pub struct Frames {
    commands: Parser,
    /// The request of each stream, if it has one.
    requests: Vec<Option<Vec<u8>>>,
    /// A request may be any bytes, so it is looked for at the end of these.
    received: Vec<u8>,
    /// The sequence number of each device's next frame.
    sequences: Vec<u32>,
}

impl Frames {
    pub fn new(devices: &[Device]) -> Option<Self> {
        let format = frame::format(&devices.iter().collect::<Vec<_>>(), Side::Device)?;
        let mut requests = Vec::new();
        for device in devices {
            let messages = device.profile.spoken().iter();
            requests.extend(messages.map(|spec| format.request(spec, device.address())));
        }
        Some(Self {
            commands: Parser::new(format, requests.iter().flatten().cloned().collect()),
            requests,
            received: Vec::new(),
            sequences: vec![0; devices.len()],
        })
    }

    fn build(&mut self, devices: &Devices, device: usize, id: u32, payload: &[u8]) -> Vec<u8> {
        let sequence = self.sequences[device];
        self.sequences[device] = sequence.wrapping_add(1);
        let address = frame::address_of(&devices.configs[device]);
        self.commands.format().build(Head { address, id: Some(id), sequence }, payload)
    }

    pub fn answer(&mut self, bytes: &[u8], devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        self.commands.push(bytes);
        while let Some(found) = self.commands.next(|_, _| false) {
            let Found::Frame { head, payload, .. } = found else { continue };
            let payload = payload.to_vec();
            for (index, device) in devices.configs.iter().enumerate() {
                let is_command =
                    |id| head.id == Some(id) && head.address == frame::address_of(device);
                for (id, reply) in acknowledgements(device, is_command, head.sequence, &payload) {
                    out.extend(self.build(devices, index, id, &reply));
                }
            }
        }
        for &byte in bytes {
            if self.received.len() == 2 * MAX_RECEIVED_BYTES {
                self.received.drain(..MAX_RECEIVED_BYTES);
            }
            self.received.push(byte);
            let is_asked =
                |it: &Option<Vec<u8>>| it.as_ref().is_some_and(|it| self.received.ends_with(it));
            if let Some(stream) = self.requests.iter().position(is_asked) {
                self.received.clear();
                self.write(stream, devices, now, out);
            }
        }
    }

    pub fn write(&mut self, index: usize, devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        let mut payload = Vec::new();
        devices.write_payload(index, 1, now, &mut payload);
        let mut last = std::mem::replace(&mut devices.streams[index].last_payload, payload.clone());
        last.resize(payload.len(), 0);
        let (stream, (_, spec)) = (&devices.streams[index], devices.describe(index));
        // A serial device that sends unasked raises and clears an alarm. It does not repeat it.
        if spec.topic == ALARM_TOPIC && stream.due.is_some() && last == payload {
            return;
        }
        for part in parts(&payload, spec) {
            out.extend(self.build(devices, stream.device, spec.id, &part));
        }
    }
}

/// CAN devices behind an slcan adapter.
#[derive(Default)]
pub struct Slcan {
    line: Vec<u8>,
}

impl Slcan {
    pub fn answer(&mut self, bytes: &[u8], devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        for &byte in bytes {
            if byte != b'\r' {
                self.line.extend((self.line.len() < MAX_RECEIVED_BYTES).then_some(byte));
            } else if let Some(frame) = can::from_slcan(&std::mem::take(&mut self.line)) {
                Self::answer_frame(&frame, devices, now, out);
            }
        }
    }

    fn answer_frame(frame: &CanFrame, devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        for stream in 0..devices.streams.len() {
            let (device, spec) = devices.describe(stream);
            if can::request(device, spec).as_ref() == Some(frame) {
                Self::write(stream, devices, now, out);
            }
        }
        for device in &devices.configs {
            let ids = device.can_ids();
            let is_command = |id| ids.sent_to(id, device.address) == frame.id;
            for (id, reply) in acknowledgements(device, is_command, 0, &frame.data) {
                out.extend(can::to_slcan(ids.sent_by(id, device.address), &reply));
            }
        }
    }

    pub fn write(stream: usize, devices: &mut Devices, now: Uptime, out: &mut Vec<u8>) {
        let mut payload = Vec::new();
        devices.write_payload(stream, 1, now, &mut payload);
        let (device, spec) = devices.describe(stream);
        let id = device.can_ids().sent_by(spec.id, device.address);
        out.extend(parts(&payload, spec).iter().flat_map(|part| can::to_slcan(id, part)));
    }
}

/// The id and the payload of each frame that acknowledges a command, with the value that it gives.
fn acknowledgements(
    device: &Device,
    is_command: impl Fn(u32) -> bool,
    sequence: u32,
    payload: &[u8],
) -> Vec<(u32, Vec<u8>)> {
    let mut replies = Vec::new();
    for setting in &device.profile.settings {
        if let WriteMethod::Frame { id, ack, .. } = &setting.method
            && is_command(*id)
            && let Some(value) =
                payload.get(setting.field.byte..setting.field.byte + setting.field.size)
        {
            let end = (ack.byte + value.len()).max(ack.sequence.map_or(0, |at| at + 1));
            let mut reply = vec![0; end];
            reply[ack.byte..][..value.len()].copy_from_slice(value);
            if let Some(at) = ack.sequence {
                reply[at] = sequence as u8;
            }
            replies.push((ack.id, reply));
        }
    }
    replies
}

/// The payload, or its numbered parts.
fn parts(payload: &[u8], spec: &MessageSpec) -> Vec<Vec<u8>> {
    let Some(size) = spec.part_bytes else { return vec![payload.to_vec()] };
    let part =
        |(number, chunk): (u8, &[u8])| [&[number], chunk, &vec![0; size - chunk.len()]].concat();
    (spec.first_part.unwrap_or(1)..=u8::MAX).zip(payload.chunks(size)).map(part).collect()
}
