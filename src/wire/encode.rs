//! Batches to payloads: rows become columns, columns become deltas, and deflate takes the rest.

use std::borrow::Borrow;
use std::iter::Peekable;
use std::mem::take;
use std::ops::Range;

use bytes::Bytes;
use prost::Message as _;
use smallvec::SmallVec;

use super::deflate::Deflater;
use super::{proto, report, state};
use crate::model::{Anchor, Audience, Batch, Message, Point, PointType, Raw, RawIter, Report};

/// The most packed message bytes to put in one envelope. A cell packs into at least one byte and
/// encodes into at most four times its size, so this keeps a receiver's limits.
pub const MAX_ENVELOPE_PACKED_BYTES: usize = 512 << 10;
/// The key and the length of `Batch.times`, and its first entry, which is a whole date.
const FIRST_TIME_BYTES: usize = 9;
/// A shorter column is not worth a block of its own.
const LEAST_COLUMN_BYTES: usize = 48;
/// The columns of a longer envelope are freed, so that one large batch does not hold memory for good.
const MAX_REUSED_BYTES: usize = 2048;
/// The messages of a batch that are put in order without an allocation.
const FEW_ROWS: usize = 8;

/// Makes the payloads of the `data` topics. Keep one, because it reuses the compressor's tables.
#[derive(Default)]
pub struct Encoder {
    deflater: Deflater,
    /// The last batch's columns, whose memory the next one reuses.
    columns: proto::Batch,
}

impl Encoder {
    /// One envelope. Times are fixed here, as late as possible, because the clock may have been
    /// set since the messages came.
    pub fn batches(
        &mut self,
        batches: impl IntoIterator<Item = (impl Borrow<Batch>, Anchor)>,
    ) -> Bytes {
        // Concatenated protobuf messages merge, so only one batch's columns exist at a time.
        let mut plain = Vec::new();
        for (batch, anchor) in batches {
            for_each_part(batch.borrow(), anchor, &mut self.columns, |part| {
                open_batch(part, &mut plain);
                // A `Vec` takes every write.
                let _ = part.encode(&mut plain);
            });
        }
        if plain.len() > MAX_REUSED_BYTES {
            self.columns = proto::Batch::default();
        }
        self.deflater.shrink(plain).into()
    }

    /// The envelope of [`Self::batches`] in fewer bytes and more time, for a link that is metered.
    pub fn batches_tightly(
        &mut self,
        batches: impl IntoIterator<Item = (impl Borrow<Batch>, Anchor)>,
    ) -> Bytes {
        let (mut plain, mut ends) = (Vec::new(), Vec::new());
        for (batch, anchor) in batches {
            for_each_part(batch.borrow(), anchor, &mut self.columns, |part| {
                for column in append_in_columns(take(part), &mut plain) {
                    if column.len() >= LEAST_COLUMN_BYTES {
                        ends.extend([column.start, column.end]);
                    }
                }
            });
        }
        ends.push(plain.len());
        ends.dedup();
        self.deflater.shrink_columns(plain, &ends).into()
    }

    /// One envelope of reports.
    pub fn reports<'a>(&mut self, reports: impl IntoIterator<Item = &'a Report>) -> Bytes {
        self.deflater.shrink(plain_reports(reports)).into()
    }
}

/// An envelope of reports that is not deflated.
pub fn plain_reports<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Vec<u8> {
    let mut envelope = proto::Envelope::default();
    for report in reports {
        report::put(&mut envelope, report);
    }
    envelope.encode_to_vec()
}

/// Appends the key and the length that `batch` has in an envelope, and makes room for its fields.
fn open_batch(batch: &proto::Batch, envelope: &mut Vec<u8>) {
    /// The key of `Envelope.batches`: field 1, with a length.
    const BATCHES_KEY: u8 = 1 << 3 | 2;
    let length = batch.encoded_len();
    envelope.reserve(1 + prost::length_delimiter_len(length) + length);
    envelope.push(BATCHES_KEY);
    // A `Vec` takes every write.
    let _ = prost::encode_length_delimiter(length, envelope);
}

/// Appends `batch` to an envelope, and returns where its times and its values are.
///
/// Protobuf takes fields in any order. Those that all batches share stand together here, so that
/// they are one repeat to deflate.
fn append_in_columns(mut batch: proto::Batch, envelope: &mut Vec<u8>) -> [Range<usize>; 2] {
    let empty = proto::Batch::default;
    open_batch(&batch, envelope);
    let parts = [
        proto::Batch { topic: take(&mut batch.topic), ..empty() },
        proto::Batch { run: take(&mut batch.run), catalog: take(&mut batch.catalog), ..empty() },
        proto::Batch {
            first_seq: take(&mut batch.first_seq),
            messages: take(&mut batch.messages),
            ..empty()
        },
        proto::Batch { times: take(&mut batch.times), ..empty() },
        batch,
    ];
    let [.., times, values] = parts.map(|part| {
        let start = envelope.len();
        envelope.append(&mut part.encode_to_vec());
        start..envelope.len()
    });
    [times.start + FIRST_TIME_BYTES..times.end, values]
}

/// On the wire, all times of a batch are trusted or none is. So a message that brings its own date
/// may cut `batch` in parts. Each is made in `part`, and given to `visit`.
fn for_each_part(
    batch: &Batch,
    anchor: Anchor,
    part: &mut proto::Batch,
    mut visit: impl FnMut(&mut proto::Batch),
) {
    let mut messages = batch.messages().peekable();
    let mut first_seq = batch.seqs().start;
    loop {
        fill_part(part, batch, &mut messages, first_seq, anchor);
        first_seq += part.messages.len() as u64;
        visit(part);
        if messages.peek().is_none() {
            return;
        }
    }
}

/// Fills `part` with the next of `messages`, and those after it whose times are as trusted as its own.
fn fill_part<'a>(
    part: &mut proto::Batch,
    batch: &Batch,
    messages: &mut Peekable<impl Iterator<Item = Message<'a>>>,
    first_seq: u64,
    anchor: Anchor,
) {
    let trusted = messages.peek().map_or(anchor.trusted, |&it| batch.date(it, anchor).trusted);
    part.clear();
    part.topic.push_str(&batch.topic);
    part.run = batch.run.0;
    part.first_seq = first_seq;
    part.catalog = batch.catalog.hash.0;
    part.time_untrusted = !trusted;
    part.withheld_before = if first_seq == batch.seqs().start { batch.withheld_before } else { 0 };
    let mut rows = SmallVec::<[_; FEW_ROWS]>::with_capacity(batch.count() as usize);
    let mut previous_ms = 0;
    while let Some(mut message) = messages.next_if(|&it| batch.date(it, anchor).trusted == trusted)
    {
        let mut unix_ms = batch.date(message, anchor).unix_ms;
        if batch.audience(message) == Audience::Consumers {
            // Only its number matters. No values and a repeated time take the fewest bytes.
            message.values = &[];
            if !rows.is_empty() {
                unix_ms = previous_ms;
            }
        }
        part.messages.push(message.type_index);
        part.times.push(unix_ms - previous_ms);
        previous_ms = unix_ms;
        rows.push((message.type_index, RawIter::new(message.values)));
    }
    rows.sort_by_key(|&(type_index, _)| type_index);
    let mut columns = Columns { batch: part, previous_integer: 0, state: 0, state_count: 0 };
    for rows in rows.chunk_by_mut(|a, b| a.0 == b.0) {
        let Some(kind) = batch.catalog.types.get(rows[0].0 as usize) else { continue };
        for point in kind.points.iter() {
            for (_, values) in rows.iter_mut() {
                columns.push(point, values.next().unwrap_or(Raw::Absent));
            }
        }
    }
    columns.finish();
}

/// Appends values to the columns of a batch. Integers become differences, and the states of the
/// cells are run-length encoded.
struct Columns<'a> {
    batch: &'a mut proto::Batch,
    previous_integer: i64,
    state: u32,
    state_count: u32,
}

impl Columns<'_> {
    fn push(&mut self, point: &Point, raw: Raw<'_>) {
        use PointType::{Boolean, Double, Float, Integer, Text, Unsigned};
        match (point.kind, raw) {
            (_, Raw::Absent) => return self.push_state(state::ABSENT),
            (Integer | Unsigned | Boolean, Raw::Integer(value)) => {
                self.push_integer(point, value, 0)
            }
            (Integer | Unsigned, Raw::Scaled(value, exponent)) if point.has_exponent => {
                self.push_integer(point, value, exponent);
            }
            (Float, Raw::Float(value)) => self.batch.floats.push(value),
            (Double, Raw::Double(value)) => self.batch.doubles.push(value),
            (Text, Raw::Text(text)) => self.batch.texts.push(text.to_owned()),
            // A value of the wrong type, if there ever were one, must not shift those after it.
            _ => return self.push_state(state::UNAVAILABLE),
        }
        self.push_state(state::PRESENT);
    }

    fn push_integer(&mut self, point: &Point, value: i64, exponent: i8) {
        self.batch.integers.push(value.wrapping_sub(self.previous_integer));
        self.previous_integer = value;
        if point.has_exponent {
            self.batch.exponents.push(exponent.into());
        }
    }

    fn push_state(&mut self, state: u32) {
        if state != self.state {
            self.end_state_run();
            self.state = state;
        }
        self.state_count += 1;
    }

    fn end_state_run(&mut self) {
        if self.state_count > 0 {
            self.batch.states.push(self.state_count << state::BITS | self.state);
        }
        self.state_count = 0;
    }

    fn finish(mut self) {
        if self.state != state::PRESENT {
            self.end_state_run();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Annotation, Date, MessageType, RunId, Values};
    use crate::wire::{Envelope, seal_catalog};

    #[test]
    fn a_copy_for_consumers_keeps_only_its_number_and_a_copy_with_a_date_keeps_that() {
        let (device, name, topic) = ("d".into(), "m".into(), "t".into());
        let points = [Point::new("p", PointType::Integer)].into();
        let kind = MessageType { device, id: 1, name, topic, points };
        let catalog = std::sync::Arc::new(seal_catalog("g", &[kind]));
        let mut batch = Batch::new(RunId(1), "t".into(), catalog.clone(), 1);
        for (audience, date) in [
            (Audience::Consumers, None),
            (Audience::Upstream, None),
            (Audience::All, Some(Date { unix_ms: 30, trusted: false })),
            (Audience::All, Some(Date { unix_ms: 40, trusted: true })),
        ] {
            let values = Values::from_iter([Raw::Integer(7)]);
            let values = Annotation { audience, date }.append_to(&values, 1);
            batch.push(Message { type_index: 0, time_ms: 5, values: values.as_bytes() });
        }
        let anchor = Anchor { boot_unix_ms: 1000, trusted: true };
        let facts = |it: crate::model::Reading<'_>| {
            let since_1970 = it.time.duration_since(std::time::UNIX_EPOCH).unwrap();
            (it.seq, since_1970.as_millis(), it.time_trusted)
        };
        let consumed: Vec<_> = batch.readings(anchor).map(facts).collect();
        assert_eq!(consumed, [(1, 1005, true), (3, 30, false), (4, 40, true)]);

        let payload = Encoder::default().batches([(&batch, anchor)]);
        let parts = Envelope::open(&payload).unwrap().batches(|_| Some(catalog.clone())).unwrap();
        let upstream: Vec<_> = parts.iter().flat_map(|it| it.readings().map(facts)).collect();
        assert_eq!(upstream, [(2, 1005, true), (3, 30, false), (4, 40, true)]);
        assert!(parts.iter().flat_map(|it| it.batch.seqs()).eq(1..5));
    }
}
