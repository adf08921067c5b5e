//! A payload's bytes to values and back, as a profile's points describe them.

use std::sync::Arc;

use super::{Fault, Heard, Origin, Sink};
use crate::config::Device;
use crate::config::profile::{Coding, Field, MessageSpec, PointSpec, Profile};
use crate::model::{Point, Raw, Uptime, Values};

/// Reads payloads into buffers that it reuses.
#[derive(Default)]
pub struct Reader {
    pub values: Values,
    /// The length of each reported list that was read, which decides what points there are.
    pub list_lengths: Vec<u8>,
    /// The raw value of each point so far, for `when`.
    integers: Vec<Option<i64>>,
}

impl Reader {
    pub fn clear(&mut self) {
        self.values.clear();
        self.list_lengths.clear();
    }

    /// Appends a value for each reported point; those that do not fit are absent. Returns how many
    /// bytes the points take, which is more than `payload` has if it is short.
    pub fn read(&mut self, spec: &MessageSpec, payload: &[u8]) -> usize {
        self.integers.clear();
        let (mut base, mut end) = (0, 0);
        for point in &spec.points {
            let Some(field) = choose(point, &self.integers) else {
                self.integers.push(None);
                self.push(point, Raw::Absent);
                continue;
            };
            let mut at = base + field.byte;
            let mut count = 1;
            if point.list {
                count = payload.get(at).copied().unwrap_or(0);
                at += 1;
                base = at + usize::from(count) * field.size;
                self.list_lengths.extend((!point.is_hidden()).then_some(count));
            }
            let mut integer = None;
            for _ in 0..count {
                integer = self.read_one(point, field, payload.get(at..).unwrap_or_default());
                at += field.size;
            }
            self.integers.push(integer);
            end = end.max(at);
        }
        end
    }

    fn read_one(&mut self, point: &PointSpec, field: &Field, rest: &[u8]) -> Option<i64> {
        let raw = match rest.get(..field.size) {
            // Text may be sent without its padding.
            _ if field.coding == Coding::Text && !rest.is_empty() => {
                let bytes = &rest[..field.size.min(rest.len())];
                let text = String::from_utf8_lossy(
                    bytes.split(|&byte| byte == 0).next().unwrap_or_default(),
                );
                self.push(point, Raw::Text(text.trim_end_matches(' ')));
                return None;
            }
            Some(bytes) => number(field, field.order.read(bytes)),
            None => Raw::Absent,
        };
        self.push(point, raw);
        if let Raw::Integer(integer) = raw { Some(integer) } else { None }
    }

    fn push(&mut self, point: &PointSpec, raw: Raw<'_>) {
        if !point.is_hidden() {
            self.values.push(raw);
        }
    }
}

fn choose<'a>(point: &'a PointSpec, earlier: &[Option<i64>]) -> Option<&'a Field> {
    let holds = |(index, raw): (usize, i64)| earlier.get(index) == Some(&Some(raw));
    point.fields.iter().find(|field| field.when.is_none_or(holds))
}

fn number(field: &Field, word: u64) -> Raw<'static> {
    let bits = word >> field.bit & field.mask();
    match (field.coding, field.equals) {
        _ if field.unavailable.contains(&bits) => Raw::Unavailable,
        (_, Some(pattern)) => Raw::Integer((bits == pattern).into()),
        (Coding::Signed, _) => {
            Raw::Integer((bits << (64 - field.bits)) as i64 >> (64 - field.bits))
        }
        (Coding::Float, _) if field.size == 4 => Raw::Float(f32::from_bits(bits as u32)),
        (Coding::Float, _) => Raw::Double(f64::from_bits(bits)),
        _ => Raw::Integer(bits as i64),
    }
}

/// The reported points of `spec`, with `prefix` before each name and each list spelled out.
pub fn points(
    spec: &MessageSpec,
    prefix: &str,
    list_lengths: &mut dyn Iterator<Item = u8>,
) -> Vec<Point> {
    let mut points = Vec::new();
    for spec in spec.points.iter().filter(|spec| !spec.is_hidden()) {
        let count = if spec.list { list_lengths.next().unwrap_or(0) } else { 1 };
        points.extend((1..=count).map(|item| Point {
            name: format!("{prefix}{}", spec.point.name.replacen("{}", &item.to_string(), 1)),
            ..spec.point.clone()
        }));
    }
    points
}

/// Where [`write`] gets its values.
pub trait Writer {
    fn list_length(&mut self, point: &Point) -> u8;

    /// The value of the point with the index `index`, or of its list's item `item`.
    fn raw(&mut self, index: usize, item: u8, field: &Field) -> Raw<'static>;
}

/// Appends a payload that [`Reader::read`] reads as the values of `writer`.
pub fn write(spec: &MessageSpec, writer: &mut dyn Writer, out: &mut Vec<u8>) {
    let mut integers = Vec::new();
    let mut base = out.len();
    for (index, point) in spec.points.iter().enumerate() {
        let field = choose(point, &integers);
        integers.push(None);
        let Some(field) = field else { continue };
        let mut at = base + field.byte;
        let count = if point.list { writer.list_length(&point.point) } else { 1 };
        out.resize(
            out.len().max(at + usize::from(point.list) + usize::from(count) * field.size),
            0,
        );
        if point.list {
            out[at] = count;
            at += 1;
            base = at + usize::from(count) * field.size;
        }
        for (item, bytes) in (0..count).zip(out[at..].chunks_mut(field.size)) {
            let raw = writer.raw(index, item, field);
            integers[index] = if let Raw::Integer(integer) = raw { Some(integer) } else { None };
            write_one(field, raw, bytes);
        }
    }
}

fn write_one(field: &Field, raw: Raw<'_>, bytes: &mut [u8]) {
    let bits = match (raw, field.equals) {
        (Raw::Text(text), _) => {
            return bytes.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
        }
        (Raw::Integer(0), Some(pattern)) => !pattern,
        (Raw::Integer(_), Some(pattern)) => pattern,
        (Raw::Integer(integer) | Raw::Scaled(integer, _), _) => integer as u64,
        (Raw::Float(float), _) => float.to_bits().into(),
        (Raw::Double(double), _) => double.to_bits(),
        (Raw::Absent | Raw::Unavailable, _) => field.unavailable.first().copied().unwrap_or(0),
    };
    let others = field.order.read(bytes) & !(field.mask() << field.bit);
    field.order.write(others | (bits & field.mask()) << field.bit, bytes);
}

/// Decodes the payloads of a bus on which an id tells the device and the message.
pub struct ById {
    /// Sorted by id.
    entries: Vec<Entry>,
    ignored: Vec<u32>,
    reader: Reader,
}

struct Entry {
    id: u32,
    origin: Origin,
    profile: Arc<Profile>,
    /// The points, and the list lengths that they were made for.
    points: Arc<[Point]>,
    list_lengths: Vec<u8>,
    /// The size of the last payload, or the least that the profile expects.
    usual_bytes: usize,
}

impl ById {
    pub fn new(devices: &[(usize, Device)]) -> Self {
        let mut reader = Reader::default();
        let mut entries = Vec::new();
        for (index, device) in devices {
            for (message, spec) in device.profile.messages.iter().enumerate() {
                entries.push(Entry {
                    id: spec.id,
                    origin: Origin { device: *index, message, part: 0 },
                    profile: device.profile.clone(),
                    points: points(spec, "", &mut std::iter::empty()).into(),
                    list_lengths: Vec::new(),
                    usual_bytes: reader.read(spec, &[]),
                });
            }
        }
        entries.sort_by_key(|entry| entry.id);
        let ignored =
            devices.iter().flat_map(|(_, device)| &device.profile.ignore).copied().collect();
        Self { entries, ignored, reader }
    }

    /// How long the payload of `id` usually is, if a profile has that id.
    pub fn usual_bytes(&self, id: u32) -> Option<usize> {
        self.find(id).map(|index| self.entries[index].usual_bytes)
    }

    pub fn decode(&mut self, id: u32, payload: &[u8], now: Uptime, sink: &mut dyn Sink) {
        let Some(index) = self.find(id) else {
            if !self.ignored.contains(&id) {
                sink.fault(Fault::UnknownId { id }, now);
            }
            return;
        };
        let entry = &mut self.entries[index];
        let spec = &entry.profile.messages[entry.origin.message];
        self.reader.clear();
        if self.reader.read(spec, payload) > payload.len() {
            sink.fault(Fault::Short { id }, now);
        } else {
            entry.usual_bytes = payload.len();
        }
        if self.reader.values.iter().all(|raw| raw == Raw::Absent) {
            return;
        }
        if self.reader.list_lengths != entry.list_lengths {
            entry.list_lengths.clone_from(&self.reader.list_lengths);
            entry.points = points(spec, "", &mut entry.list_lengths.iter().copied()).into();
        }
        sink.message(
            Heard { origin: entry.origin, points: &entry.points, values: &self.reader.values },
            now,
        );
    }

    fn find(&self, id: u32) -> Option<usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.id).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::testing::{Log, device_from_toml};

    fn read(points: &str, payload: &[u8]) -> Vec<String> {
        let profile =
            format!("protocol = 'frame'\n[[message]]\nid = 1\nname = 'm'\npoints = [{points}]");
        let mut log = Log::default();
        ById::new(&[device_from_toml(&profile)]).decode(1, payload, Uptime::ZERO, &mut log);
        log.messages
    }

    #[test]
    fn each_type_reads_its_bytes() {
        for (keys, payload, expected) in [
            ("type = 'i16'", &[0xFF, 0xFF][..], "-1"),
            ("type = 'u16', byte_order = 'big'", &[1, 2], "258"),
            ("type = 'i24'", &[0xFE, 0xFF, 0xFF], "-2"),
            ("type = 'u64'", &[0xFF; 8], "18446744073709551615"),
            ("type = 'i64'", &[0xFF; 8], "-1"),
            ("type = 'f32', byte_order = 'big'", &[0x43, 0x66, 0x33, 0x33], "230.2"),
            ("type = 'i16', bit = 6, bits = 4", &[0xC0, 0x03], "-1"),
            ("type = 'bool', bit = 7", &[0x80], "true"),
            ("type = 'u8', bit = 2, bits = 2, equals = 1", &[0b1000], "false"),
            ("type = 'i16', scale = 0.1, unavailable = [0x8000]", &[0, 0x80], "unavailable"),
            ("type = 'i16', unavailable = [-32768]", &[0, 0x80], "unavailable"),
            ("type = 'text', length = 8", b"BYD \0\xFF\xFF\xFF", "BYD"),
            ("type = 'text', length = 8", b"a\"\nb", "a\"\nb"),
        ] {
            assert_eq!(
                read(&format!("{{ name = 'p', byte = 0, {keys} }}"), payload),
                [format!("p={expected}")]
            );
        }
    }

    #[test]
    fn points_after_a_list_count_from_its_end() {
        let points = "{ name = 't{}', byte = 1, type = 'u8', list = true }, { name = 'z', byte = 0, type = 'u8' }";
        assert_eq!(read(points, &[0, 2, 7, 8, 9]), ["t1=7 t2=8 z=9"]);
        assert_eq!(read(points, &[0, 2, 7]), ["t1=7"]);
        assert!(read(points, &[0]).is_empty());
    }
}
