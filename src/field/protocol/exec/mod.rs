//! `exec://`: the JSON lines that a program prints. `driver::program` runs the program.

#[cfg(test)]
mod tests;
mod time;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;

use super::mqtt::values;
use crate::config::Device;
use crate::field::derived::Derivation;
use crate::field::{BusProtocol, Fault, Origin, Sample, Sink, VariantStatus, payload};
use crate::model::{Annotation, Date, Point, Raw, Uptime, Values};

const MAX_LINE_BYTES: usize = 64 << 10;
/// A program that prints no line for this long is taken to hang, unless its devices say otherwise.
const DEFAULT_TIMEOUT: Duration = Duration::from_hours(1);

/// One message that a line may hold.
struct Message {
    origin: Origin,
    points: Arc<[Point]>,
    device: Device,
    has_warned_of_time: bool,
}

/// The [`BusProtocol`] for a program. Each line gives every message that finds a point in it.
pub struct JsonLines {
    messages: Vec<Message>,
    derivation: Derivation,
    /// The line so far. It is `None` while the rest of one that is too long passes.
    line: Option<Vec<u8>>,
    timeout: Duration,
    /// When the program has been silent for too long. It is set by the first poll after its start.
    silent_at: Option<Uptime>,
    is_hung: bool,
}

impl JsonLines {
    pub fn new(devices: &[(usize, Device)]) -> Self {
        let mut messages = Vec::new();
        for (index, device) in devices {
            messages.extend(device.profile.spoken().iter().enumerate().map(|(message, spec)| {
                Message {
                    origin: Origin { device: *index, message, part: 0 },
                    points: payload::points(spec, "", &mut std::iter::empty()).into(),
                    device: device.clone(),
                    has_warned_of_time: false,
                }
            }));
        }
        Self {
            messages,
            derivation: Derivation::new(devices),
            line: Some(Vec::new()),
            timeout: devices
                .iter()
                .filter_map(|(_, it)| it.timeout)
                .min()
                .unwrap_or(DEFAULT_TIMEOUT),
            silent_at: None,
            is_hung: false,
        }
    }

    fn handle_line(&mut self, line: &[u8], now: Uptime, sink: &mut dyn Sink) {
        let Some(document) = values::parse(line) else { return };
        // A bare number could be the start of a longer one, if the program died while it printed.
        if !document.is_object() && !document.is_array() {
            return sink.fault(Fault::UnreadableLine, now);
        }
        let (mut is_expected, mut is_read) = (false, false);
        for message in &mut self.messages {
            let spec = &message.device.profile.messages[message.origin.message];
            if !values::selects(spec, &document) {
                continue;
            }
            is_expected = true;
            let values: Values = spec.decoded().map(|it| values::read(it, &document)).collect();
            if values.iter().any(|raw| raw != Raw::Absent) {
                is_read = true;
                let date = message.date(&document);
                let sample =
                    Sample { origin: message.origin, points: &message.points, values: &values };
                self.derivation.message(sample, now, &mut DatingSink { date, sink });
            }
        }
        if is_expected && !is_read {
            sink.fault(Fault::UnreadableLine, now);
        }
    }
}

impl Message {
    fn date(&mut self, document: &Json) -> Option<Date> {
        let value = time::find(&self.device.profile.messages[self.origin.message], document)?;
        let unix_ms = time::to_unix_ms(value);
        if unix_ms.is_none() && !std::mem::replace(&mut self.has_warned_of_time, true) {
            log::warn!(
                "{}: a line's time is neither a Unix time nor like 2026-03-01T12:00:00Z with its \
                 offset, so such lines get the time of their arrival",
                self.device.name
            );
        }
        Some(Date { unix_ms: unix_ms?, trusted: true })
    }
}

impl BusProtocol for JsonLines {
    fn handle_open(&mut self) {
        (self.line, self.silent_at, self.is_hung) = (Some(Vec::new()), None, false);
    }

    fn handle_bytes(&mut self, bytes: &[u8], now: Uptime, sink: &mut dyn Sink) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if let Some(line) = &mut self.line {
                line.extend_from_slice(piece);
            }
            if self.line.take_if(|line| line.len() > MAX_LINE_BYTES).is_some() {
                sink.fault(Fault::UnreadableLine, now);
            }
            if piece.ends_with(b"\n") {
                self.silent_at = Some(now + self.timeout);
                if let Some(line) = self.line.replace(Vec::new()) {
                    self.handle_line(&line, now, sink);
                }
            }
        }
    }

    fn poll_transmit(&mut self, now: Uptime, _: &mut dyn Sink) -> Option<Vec<u8>> {
        self.is_hung = *self.silent_at.get_or_insert(now + self.timeout) <= now;
        None
    }

    fn deadline(&self) -> Option<Uptime> {
        self.silent_at.filter(|_| !self.is_hung)
    }

    fn seems_dead(&self) -> bool {
        self.is_hung
    }
}

/// Gives each message the time of its line.
struct DatingSink<'a> {
    date: Option<Date>,
    sink: &'a mut dyn Sink,
}

impl Sink for DatingSink<'_> {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        if self.date.is_none() {
            return self.sink.message(sample, now);
        }
        let annotation = Annotation { date: self.date, ..Annotation::default() };
        let values = &annotation.append_to(sample.values, sample.points.len());
        self.sink.message(Sample { values, ..sample }, now);
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.sink.fault(fault, now);
    }

    fn variant(&mut self, device: usize, status: &VariantStatus) {
        self.sink.variant(device, status);
    }
}
