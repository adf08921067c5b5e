//! CAN through a serial adapter that speaks the LAWICEL ASCII protocol.

use super::slcan_setup::Setup;
use super::{CanFrame, FD_LENGTHS, MAX_EXTENDED_ID, MAX_STANDARD_ID, Node};
use crate::config::{Bus, Device};
use crate::field::requests::BusRequests;
use crate::field::{BusProtocol, Fault, Sink, hex};
use crate::model::{Uptime, earliest};

/// `T`, an id, a length, 64 bytes and a time stamp.
const MAX_LINE_BYTES: usize = 1 + 8 + 1 + 128 + 4;
/// The adapter's answer to a command that it did not take.
const BELL: u8 = 0x07;

/// The [`BusProtocol`] for an slcan adapter. It sets the adapter up, and turns its lines into the
/// frames of a [`Node`].
pub struct SlcanProtocol {
    setup: Setup,
    line: Vec<u8>,
    node: Node,
}

impl SlcanProtocol {
    pub fn new(bus: &Bus, devices: &[(usize, Device)]) -> Self {
        Self { setup: Setup::new(bus), line: Vec::new(), node: Node::new(bus, devices) }
    }

    fn end_line(&mut self, now: Uptime, sink: &mut dyn Sink) {
        match self.line[..] {
            // Answers to commands, echoes of our own, and remote frames.
            []
            | [b'z' | b'Z' | b'C' | b'O' | b'L']
            | [b'S' | b'M', _]
            | [b'r' | b'R', _, _, _, _, ..] => {}
            _ => match from_slcan(&self.line) {
                Some(frame) => {
                    self.setup.handle_frame(now);
                    self.node.handle_frame(&frame, now, sink);
                }
                None => sink.fault(Fault::Noise(self.line.len()), now),
            },
        }
        self.line.clear();
    }
}

impl BusProtocol for SlcanProtocol {
    fn handle_open(&mut self) {
        self.line.clear();
        self.setup.handle_open();
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        for &byte in bytes {
            if byte == BELL || (byte == b'\r' && self.line.is_empty()) {
                self.setup.handle_response(byte != BELL);
            }
            if matches!(byte, b'\r' | b'\n' | BELL) {
                self.end_line(now, sink);
                continue;
            }
            // These letters are no hex digits, so what stands before one is not part of its frame.
            if matches!(byte, b't' | b'T') && !self.line.is_empty()
                || self.line.len() > MAX_LINE_BYTES
            {
                self.end_line(now, sink);
            }
            self.line.push(byte);
        }
    }

    fn poll_transmit(&mut self, now: Uptime, sink: &mut dyn Sink) -> Option<Vec<u8>> {
        if let Some(commands) = self.setup.poll_transmit(now) {
            return Some(commands);
        }
        self.node.poll_frame(now, sink).map(|frame| {
            if frame.is_remote { remote_line(&frame) } else { to_slcan(frame.id, &frame.data) }
        })
    }

    fn deadline(&self) -> Option<Uptime> {
        earliest([self.setup.deadline(), self.node.deadline()])
    }

    fn requests(&self) -> Option<BusRequests> {
        Some(self.node.requests())
    }

    fn can_node(&mut self) -> Option<&mut Node> {
        Some(&mut self.node)
    }
}

/// `t` opens a classic frame, `r` a remote one, and `d` or `b` one of CAN FD. A capital letter means
/// a 29-bit id.
pub fn from_slcan(line: &[u8]) -> Option<CanFrame> {
    let (&kind, mut rest) = line.split_first()?;
    let is_extended = kind.is_ascii_uppercase();
    let (id_digits, max_id) = if is_extended { (8, MAX_EXTENDED_ID) } else { (3, MAX_STANDARD_ID) };
    let id = hex::number(rest.split_off(..id_digits)?).filter(|&id| id <= max_id)?;
    let length = match (kind.to_ascii_lowercase(), hex::number(rest.split_off(..1)?)? as usize) {
        (b't', length @ 0..=8) => length,
        (b'r', length @ 0..=8) => {
            let frame = CanFrame::new(id, &[0; 8][..length])?;
            return Some(CanFrame { is_extended, is_remote: true, ..frame });
        }
        (b'd' | b'b', code) => FD_LENGTHS[code],
        _ => return None,
    };
    let data = hex::bytes(rest.split_off(..2 * length)?).collect::<Option<_>>()?;
    let is_time_stamp = rest.len() == 4 && hex::number(rest).is_some();
    (rest.is_empty() || is_time_stamp).then_some(CanFrame {
        id,
        is_extended,
        is_remote: false,
        data,
    })
}

fn remote_line(CanFrame { id, is_extended, data, .. }: &CanFrame) -> Vec<u8> {
    let start = if *is_extended { format!("R{id:08X}") } else { format!("r{id:03X}") };
    format!("{start}{}\r", data.len()).into_bytes()
}

/// The line for a frame of up to 64 bytes, padded to a length that CAN FD has.
pub fn to_slcan(id: u32, data: &[u8]) -> Vec<u8> {
    let code = FD_LENGTHS.iter().position(|&length| length >= data.len()).unwrap_or(15);
    let kind = if code <= 8 { 't' } else { 'd' };
    let start = match id {
        ..=MAX_STANDARD_ID => format!("{kind}{id:03X}{code:X}"),
        _ => format!("{}{id:08X}{code:X}", kind.to_ascii_uppercase()),
    };
    let line_bytes = start.len() + 2 * FD_LENGTHS[code];
    let mut line = start.into_bytes();
    hex::put(&mut line, data);
    line.resize(line_bytes, b'0');
    line.push(b'\r');
    line
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::config::Port;
    use crate::field::testing::{Log, built_in, feed};
    use crate::testing::{at_ms, seeded};

    fn protocol(listen_only: bool) -> SlcanProtocol {
        let mut bus = Bus::new("can", Port::Slcan("tty".into()), None);
        bus.listen_only = listen_only;
        SlcanProtocol::new(&bus, &built_in(&["pylontech-can"]))
    }

    #[test]
    fn the_adapter_is_set_up_once_for_each_opening_and_gets_no_frame() {
        let (mut protocol, mut log) = (protocol(false), Log::default());
        assert_eq!(protocol.poll_transmit(Uptime::ZERO, &mut log).unwrap(), b"C\rS6\rO\r");
        assert_eq!(protocol.poll_transmit(Uptime::ZERO, &mut log), None);
        protocol.handle_open();
        assert!(protocol.poll_transmit(Uptime::ZERO, &mut log).is_some());
        assert_eq!(
            self::protocol(true).poll_transmit(Uptime::ZERO, &mut log).unwrap(),
            b"C\rS6\rL\r"
        );
    }

    #[test]
    fn an_adapter_without_l_is_opened_in_silent_mode_and_no_other_gets_o() {
        let frame = &b"t35541A006400\r"[..];
        for (ms, heard, is_bitrate_guessed, gets_o) in [
            (10, &b"\x07\r\r"[..], false, false),
            (900, frame, false, false),
            (10, b"\r\r\x07", false, true),
            (10, b"\r\r\x07", true, true),
            (10, b"", false, true),
            (10, frame, false, true),
            (10, b"", true, false),
        ] {
            let bus = Bus::new("can", Port::Slcan("tty".into()), None);
            let bus = Bus { listen_only: true, is_bitrate_guessed, ..bus };
            let (mut protocol, mut log) = (SlcanProtocol::new(&bus, &[]), Log::default());
            protocol.poll_transmit(at_ms(0), &mut log);
            protocol.handle_bytes(heard, at_ms(ms), &mut log);
            let sent = protocol.poll_transmit(at_ms(1300), &mut log);
            assert_eq!(sent, gets_o.then(|| b"M1\rO\r".to_vec()), "{heard:?}");
            assert_eq!(protocol.deadline(), None);
        }
    }

    #[test]
    fn a_short_frame_gives_the_points_that_fit() {
        let log = feed(
            &mut protocol(false),
            b"\r\x07t35541A006400\rt35531a0064ABCD\rr3558\rt3550\r",
            &[1],
        );
        assert_eq!(log.messages, ["soc=26 soh=100", "soc=26"]);
        assert_eq!((log.faults, log.noise_bytes), (vec![Fault::Short { id: 0x355 }; 2], 0));
    }

    #[test]
    fn malformed_lines_are_noise() {
        for line in
            ["t35591A0064000000000000", "t35541A0064", "t35541A00640G", "tFFF0", "t+5541A006400"]
        {
            let log = feed(&mut protocol(false), format!("{line}\r").as_bytes(), &[1]);
            assert_eq!(log, Log { noise_bytes: line.len(), ..Log::default() });
        }
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn every_good_frame_is_found_however_the_noisy_bytes_are_split(
            parts in vec((vec(any::<u8>(), 0..50), 0..=100_u8), 1..20),
            sizes in vec(1..40_usize, 1..6),
        ) {
            let with_noise = |(noise, soc): &(Vec<u8>, u8)| [noise.clone(), to_slcan(0x355, &[*soc, 0, 9, 0])].concat();
            let stream: Vec<u8> = parts.iter().flat_map(with_noise).collect();
            let log = feed(&mut protocol(false), &stream, &sizes);
            let expected: Vec<String> = parts.iter().map(|(_, soc)| format!("soc={soc} soh=9")).collect();
            prop_assert_eq!(&log.messages, &expected);
            prop_assert_eq!(log, feed(&mut protocol(false), &stream, &[usize::MAX]));
        }
    }
}
