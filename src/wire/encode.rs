//! Batches to payloads: rows become columns, columns become deltas, and deflate takes the rest.

use bytes::Bytes;
use prost::Message as _;

use super::deflate::Deflater;
use super::{proto, report, state};
use crate::model::{Anchor, Batch, Point, PointType, Raw, RawIter, Report};

/// The most packed message bytes to put in one envelope. A cell packs into at least one byte and
/// encodes into at most four times its size, so this keeps a receiver's limits.
pub const MAX_ENVELOPE_PACKED_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Encoder {
    deflater: Deflater,
}

impl Encoder {
    /// One envelope. Times are fixed here, as late as possible, because the clock may have been
    /// set since the messages came.
    pub fn batches<'a>(&mut self, batches: impl IntoIterator<Item = (&'a Batch, Anchor)>) -> Bytes {
        // Concatenated protobuf messages merge, so only one batch's columns exist at a time.
        let mut plain = Vec::new();
        for (batch, anchor) in batches {
            let batches = vec![to_proto(batch, anchor)];
            plain.append(&mut proto::Envelope { batches, ..Default::default() }.encode_to_vec());
        }
        self.deflater.shrink(plain).into()
    }

    pub fn reports<'a>(&mut self, reports: impl IntoIterator<Item = &'a Report>) -> Bytes {
        self.deflater.shrink(plain_reports(reports)).into()
    }
}

/// An envelope of reports that is not deflated.
pub fn plain_reports<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Vec<u8> {
    let mut envelope = proto::Envelope::default();
    reports.into_iter().for_each(|each| report::put(&mut envelope, each));
    envelope.encode_to_vec()
}

fn to_proto(batch: &Batch, anchor: Anchor) -> proto::Batch {
    let header = proto::Batch {
        topic: batch.topic.to_string(),
        run: batch.run.0,
        first_seq: batch.seqs().start,
        catalog: batch.catalog.hash.0,
        time_untrusted: !anchor.trusted,
        ..Default::default()
    };
    let mut columns = Columns { batch: header, ..Default::default() };
    let mut rows = Vec::with_capacity(batch.count() as usize);
    let mut previous_ms = 0;
    for message in batch.messages() {
        let unix_ms = anchor.unix_ms(message.time_ms);
        columns.batch.messages.push(message.type_index);
        columns.batch.times.push(unix_ms - previous_ms);
        previous_ms = unix_ms;
        rows.push((message.type_index, RawIter::new(message.values)));
    }
    rows.sort_by_key(|&(type_index, _)| type_index);
    for rows in rows.chunk_by_mut(|a, b| a.0 == b.0) {
        let Some(kind) = batch.catalog.types.get(rows[0].0 as usize) else { continue };
        for point in kind.points.iter() {
            for (_, values) in rows.iter_mut() {
                columns.push(point, values.next().unwrap_or(Raw::Absent));
            }
        }
    }
    columns.finish()
}

#[derive(Default)]
struct Columns {
    batch: proto::Batch,
    previous_integer: i64,
    state: u32,
    state_count: u32,
}

impl Columns {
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

    fn finish(mut self) -> proto::Batch {
        if self.state != state::PRESENT {
            self.end_state_run();
        }
        self.batch
    }
}
