//! Reads a message's values into buffers that are reused.

use super::{choose, integer};
use crate::model::{PointType, Raw, Values};
use crate::profile::{Coding, Count, Field, MessageSpec, PointSpec, Read, Reference, Register};

/// SunSpec's range for a scale factor. It leaves out 0x8000, "not implemented".
pub const EXPONENTS: std::ops::RangeInclusive<i8> = -10..=10;

/// The replies that a message's registers are taken from.
pub type Registers = [(Read, Vec<u16>)];

/// Turns a payload or registers into raw values. One serves a whole bus, so that reading a message
/// allocates nothing.
#[derive(Default)]
pub struct Reader {
    pub values: Values,
    /// The length of each decoded list that was read, which decides what points there are.
    pub list_lengths: Vec<u16>,
    /// The value of each point so far, for the points that depend on it. A text is absent here.
    pub raws: Vec<Raw<'static>>,
    bytes: Vec<u8>,
}

impl Reader {
    pub fn clear(&mut self) {
        self.values.clear();
        self.list_lengths.clear();
    }

    pub fn is_blank(&self) -> bool {
        self.values.iter().all(|raw| raw == Raw::Absent)
    }

    /// Appends a value for each decoded point; those that do not fit are absent. Returns how many
    /// bytes the points take, which is more than `payload` has if it is short.
    pub fn read(&mut self, spec: &MessageSpec, payload: &[u8]) -> usize {
        self.read_with(spec, payload, |_, _| None)
    }

    /// `elsewhere` gives the last raw value of a point of another message, by their indexes.
    pub fn read_with(
        &mut self,
        spec: &MessageSpec,
        payload: &[u8],
        elsewhere: impl Fn(usize, usize) -> Option<i64>,
    ) -> usize {
        self.raws.clear();
        let (mut base, mut end) = (0, 0);
        let has_no_values = spec.all_ones_unavailable && payload.iter().all(|&it| it == u8::MAX);
        for point in &spec.points {
            let raw_of = |Reference { message, point }| match message {
                Some(message) => elsewhere(message, point),
                None => integer(self.raws[point]),
            };
            let field = match choose(point, raw_of) {
                Ok(field) => field,
                Err(otherwise) => {
                    self.derive(point, otherwise);
                    continue;
                }
            };
            let mut at = base + field.byte;
            if point.is_optional && payload.len() < at + field.size {
                self.derive(point, Raw::Unavailable);
                continue;
            }
            let items = |told: i64| {
                list_length(told / point.count_per_item(field) as i64, payload.len() / field.size)
            };
            let count = match point.list {
                None => 1,
                Some(Count::Fixed(count)) => count,
                Some(Count::Point(teller)) => items(raw_of(teller).unwrap_or(0)),
                Some(Count::LeadingByte) => {
                    at += 1;
                    items(payload.get(at - 1).copied().unwrap_or(0).into())
                }
            };
            end = end.max(at);
            let mut raw = Raw::Absent;
            for _ in 0..count {
                let rest = payload.get(at..).unwrap_or_default();
                // Text may be sent without its padding.
                let is_text = field.coding == Coding::Text && !rest.is_empty();
                let size = if is_text { field.size.min(rest.len()) } else { field.size };
                raw = match rest.get(..size) {
                    Some(_) if has_no_values => self.push(point, Raw::Unavailable),
                    bytes => self.push_field(point, field, bytes),
                };
                end = end.max(at + size);
                at += point.stride.unwrap_or(size);
            }
            if let Some(list) = point.list {
                base = if matches!(list, Count::Fixed(_)) { base } else { at };
                self.list_lengths.extend(point.is_decoded().then_some(count));
            }
            self.raws.push(raw);
        }
        end
    }

    /// Appends a value for each decoded point; those whose registers did not come are absent.
    pub fn read_registers(&mut self, spec: &MessageSpec, replies: &Registers) {
        self.raws.clear();
        let mut bytes = std::mem::take(&mut self.bytes);
        let has_no_values = spec.all_ones_unavailable && is_all_ones(spec, replies);
        for point in &spec.points {
            let field = match choose(point, |on| integer(self.raws[on.point])) {
                Ok(field) => field,
                Err(otherwise) => {
                    self.derive(point, otherwise);
                    continue;
                }
            };
            let replies = replies_for(field, replies);
            bytes.clear();
            for &register in &field.registers {
                let Some(word) = words_of(register, replies).next() else { break };
                bytes.extend_from_slice(&word.to_be_bytes());
            }
            let raw = match (bytes.get(..field.size), field.exponent) {
                (Some(_), _) if has_no_values => self.push(point, Raw::Unavailable),
                (Some(bytes), Some(exponent)) => {
                    self.push(point, scaled(field.read(bytes), words_of(exponent, replies)))
                }
                (bytes, _) => self.push_field(point, field, bytes),
            };
            self.raws.push(raw);
        }
        self.bytes = bytes;
    }

    /// For a point that has no field to read: its sum, or else `otherwise`.
    fn derive(&mut self, point: &PointSpec, otherwise: Raw<'static>) {
        let start = if point.sum.is_empty() { otherwise } else { Raw::Integer(0) };
        let raw =
            point.sum.iter().fold(start, |total, &(index, sign)| match (total, self.raws[index]) {
                (Raw::Absent, _) | (_, Raw::Absent) => Raw::Absent,
                (Raw::Integer(total), Raw::Integer(term)) => {
                    let total = term.checked_mul(sign).and_then(|term| total.checked_add(term));
                    total.map_or(Raw::Unavailable, Raw::Integer)
                }
                _ => Raw::Unavailable,
            });
        self.push(point, raw);
        self.raws.push(raw);
    }

    fn push_field(
        &mut self,
        point: &PointSpec,
        field: &Field,
        bytes: Option<&[u8]>,
    ) -> Raw<'static> {
        match bytes {
            None => self.push(point, Raw::Absent),
            Some([0, ..]) if field.coding == Coding::Text && field.unavailable.contains(&0) => {
                self.push(point, Raw::Unavailable)
            }
            Some(bytes) if field.coding == Coding::Text => {
                let text = String::from_utf8_lossy(
                    bytes.split(|&byte| byte == 0).next().unwrap_or_default(),
                );
                self.push(point, Raw::Text(text.trim_end_matches(' ')));
                Raw::Absent
            }
            Some(bytes) => match (field.read(bytes), point.point.kind) {
                (Raw::Float(float), PointType::Double) => {
                    self.push(point, Raw::Double(float.into()))
                }
                (raw, _) => self.push(point, raw),
            },
        }
    }

    fn push<'a>(&mut self, point: &PointSpec, raw: Raw<'a>) -> Raw<'a> {
        if point.is_decoded() {
            self.values.push(raw);
        }
        raw
    }
}

/// A count that promises more than a byte can, and more than the `most` that a payload could hold,
/// is cut to where it still overruns that payload. So a damaged one cannot make 65,535 points.
fn list_length(count: i64, most: usize) -> u16 {
    let bound = u16::try_from(most + 1).unwrap_or(u16::MAX).max(u8::MAX.into());
    count.clamp(0, bound.into()) as u16
}

/// The one reply that has all of `field`, so that its words are of one instant. Failing that, all.
fn replies_for<'a>(field: &Field, replies: &'a Registers) -> &'a Registers {
    if replies.len() == 1 {
        return replies;
    }
    let has_all =
        |(read, _): &&(Read, _)| field.all_registers().all(|it| read.index_of(it).is_some());
    replies.iter().find(has_all).map_or(replies, std::slice::from_ref)
}

/// Whether the message's registers in `replies` are all 0xFFFF. Two of them could just be a -1.
fn is_all_ones(spec: &MessageSpec, replies: &Registers) -> bool {
    let fields = spec.points.iter().flat_map(|point| &point.fields);
    let registers = fields.flat_map(|field| field.registers.iter().copied());
    let mut words = registers.filter_map(|it| Some((it, words_of(it, replies).next()?)));
    let Some((first, u16::MAX)) = words.next() else { return false };
    let mut spans_values = false;
    let are_ones = words.all(|(register, word)| {
        spans_values |= register.address.abs_diff(first.address) > 1;
        word == u16::MAX
    });
    are_ones && spans_values
}

fn words_of(register: Register, replies: &Registers) -> impl Iterator<Item = u16> {
    replies.iter().filter_map(move |(read, words)| words.get(read.index_of(register)?).copied())
}

/// `exponents` has the exponent as often as it was read. If it changed, either may be the value's.
fn scaled(raw: Raw<'static>, mut exponents: impl Iterator<Item = u16>) -> Raw<'static> {
    let Some(word) = exponents.next().filter(|&first| exponents.all(|word| word == first)) else {
        return Raw::Absent;
    };
    match (raw, i8::try_from(word as i16)) {
        (Raw::Integer(value), Ok(exponent)) if EXPONENTS.contains(&exponent) => {
            Raw::Scaled(value, exponent)
        }
        _ => Raw::Unavailable,
    }
}
