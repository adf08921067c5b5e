//! Decodes the payloads of a bus on which an id tells the device and the message.

mod parts;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parts::Parts;

use crate::config::Device;
use crate::field::derived::Derivation;
use crate::field::payload::{Reader, integer, points};
use crate::field::{Fault, Origin, Sample, Sink};
use crate::model::{Point, Raw, Uptime};
use crate::profile::Profile;

/// Decodes payloads for the protocols in which a frame's id names its message: CAN and private
/// framings. It joins messages that come in parts, and adds the derived points.
pub struct ById {
    entries: BTreeMap<u32, Entry>,
    ignored: BTreeSet<u32>,
    reader: Reader,
    derivation: Derivation,
}

struct Entry {
    origin: Origin,
    profile: Arc<Profile>,
    /// The points, once it has been heard, and the list lengths that they were made for.
    points: Option<Arc<[Point]>>,
    list_lengths: Vec<u16>,
    /// The size of the last payload, or the least that the profile expects.
    usual_bytes: usize,
    /// The size of the last payload, even if that was dropped.
    last_bytes: Option<usize>,
    /// Of the last payload, for the messages that depend on this one.
    raws: Vec<Raw<'static>>,
    /// The parts so far, of a message that comes in several frames.
    parts: Parts,
}

impl ById {
    pub fn new(devices: &[(usize, Device)]) -> Self {
        let mut reader = Reader::default();
        let mut entries = BTreeMap::new();
        for (index, device) in devices {
            for (message, spec) in device.profile.spoken().iter().enumerate() {
                if spec.is_stack {
                    continue;
                }
                reader.clear();
                let entry = Entry {
                    origin: Origin { device: *index, message, part: 0 },
                    profile: device.profile.clone(),
                    points: None,
                    list_lengths: Vec::new(),
                    usual_bytes: reader.read(spec, &[]),
                    last_bytes: None,
                    raws: Vec::new(),
                    parts: Parts::default(),
                };
                entries.insert(spec.id, entry);
            }
        }
        // An adapter may echo what we send.
        let ours = devices.iter().flat_map(|(_, device)| &device.subscriptions).map(|it| &it.id);
        let ignored = devices.iter().flat_map(|(_, device)| &device.profile.ignore);
        let ignored = ignored.chain(ours).copied().collect();
        Self { entries, ignored, reader, derivation: Derivation::new(devices) }
    }

    /// How long the payload of `id` usually is, if a profile has that id.
    pub fn usual_bytes(&self, id: u32) -> Option<usize> {
        self.entries.get(&id).map(|entry| entry.usual_bytes)
    }

    /// The id of the only message that there is.
    pub fn only_id(&self) -> Option<u32> {
        self.entries.keys().next().copied().filter(|_| self.entries.len() == 1)
    }

    /// The index of the device that sends `id`.
    pub fn sender(&self, id: u32) -> Option<usize> {
        self.entries.get(&id).map(|entry| entry.origin.device)
    }

    /// Reports the points of `id` as unavailable, if they have been reported before.
    pub fn withdraw(&mut self, id: u32, now: Uptime, sink: &mut dyn Sink) {
        if let Some(Entry { origin, points: Some(points), .. }) = self.entries.get(&id) {
            let values = &points.iter().map(|_| Raw::Unavailable).collect();
            self.derivation.message(Sample { origin: *origin, points, values }, now, sink);
        }
    }

    pub fn decode(&mut self, id: u32, payload: &[u8], now: Uptime, sink: &mut dyn Sink) {
        let Some(entry) = self.entries.get_mut(&id) else {
            if !self.ignored.contains(&id) {
                sink.fault(Fault::UnknownId { id }, now);
            }
            return;
        };
        let profile = entry.profile.clone();
        let spec = &profile.messages[entry.origin.message];
        if spec.part_bytes.is_some_and(|size| !entry.parts.join(spec, payload, size)) {
            return;
        }
        let whole =
            if spec.part_bytes.is_some() { &self.entries[&id].parts.joined } else { payload };
        let elsewhere = |message: usize, point: usize| {
            integer(*self.entries.get(&profile.messages[message].id)?.raws.get(point)?)
        };
        self.reader.clear();
        let needed = self.reader.read_with(spec, whole, elsewhere);
        let is_short = needed > whole.len();
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if profile.protocol.is_unchecked() && spec.part_bytes.is_none() {
            // Bytes that no point reads are spare ones only if they are there each time.
            let size = payload.len();
            let is_usual = entry.last_bytes.replace(size).is_none_or(|last| last == size);
            if is_short || (size > needed && !is_usual && size != entry.usual_bytes) {
                return sink.fault(Fault::Misfit { id }, now);
            }
        }
        match (is_short, spec.part_bytes) {
            (true, Some(_)) => return,
            (true, None) => sink.fault(Fault::Short { id }, now),
            (false, _) => entry.usual_bytes = payload.len(),
        }
        entry.parts.finish();
        entry.raws.clone_from(&self.reader.raws);
        if self.reader.is_blank() {
            return;
        }
        if self.reader.list_lengths != entry.list_lengths {
            entry.list_lengths.clone_from(&self.reader.list_lengths);
            entry.points = None;
        }
        let points = entry.points.get_or_insert_with(|| {
            points(spec, "", &mut entry.list_lengths.iter().copied()).into()
        });
        let sample = Sample { origin: entry.origin, points, values: &self.reader.values };
        self.derivation.message(sample, now, sink);
    }
}
