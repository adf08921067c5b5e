//! Reads back what the spool holds, oldest first, without the gateway's help. Summaries are left
//! out, because their messages are here themselves.
//!
//! The spool is not in the order of time: there are two logs, clocks step, and a shared device's
//! copy is stored late. So [`History::open`] first goes through the segments that may hold the
//! period, and notes the earliest wanted time in each *chunk* of them. [`History::next_records`]
//! then merges the chunks, and holds only those whose times overlap.

pub mod chart;
pub mod csv;
mod folder;
mod selection;
pub mod series;
mod survey;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

pub use folder::{ReadOnlySpool, note_own_times};
pub use selection::Query;
use selection::Selection;
use survey::{Source, Survey};

use crate::model::{
    Annotation, Audience, Date, Message, MessageType, RawIter, Reading, RunId, SummaryMark, Values,
    varint,
};
use crate::spool::SegmentReader;
use crate::storage::Disk;

const CHUNK_BYTES: u64 = 64 << 10;
/// This much of what is wanted stays in memory after the first pass. The rest is read twice.
const CACHE_BYTES: usize = 4 << 20;
/// [`History::next_records`] gives about this many at a time.
const RECORDS_AT_ONCE: usize = 256;

// The flags of a message in an extract.
const IS_TRUSTED: u64 = 1;
const FOR_CONSUMERS: u64 = 2;
const FOR_UPSTREAM: u64 = 4;

/// Why there is no history to give.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The query names a device or a point that the spool does not have.
    #[error("{0}")]
    Unknown(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Consecutive blocks of a segment, with at least one wanted message.
struct Chunk {
    /// An index into the sources.
    source: usize,
    offsets: Range<u64>,
    earliest_ms: i64,
    /// The bytes of its [`Extract`], if the cache had room for them.
    cached: Option<Vec<u8>>,
}

/// The wanted part of a chunk. Each message has its number, its flags, its Unix time in place of
/// its stamp, and only the wanted values.
struct Extract {
    packed: Vec<u8>,
    earliest_ms: i64,
}

/// The wanted values of one message.
pub struct Record {
    selection: Arc<Selection>,
    type_index: usize,
    run: RunId,
    seq: u64,
    unix_ms: i64,
    flags: u64,
    values: Vec<u8>,
}

impl Record {
    pub fn readings(&self) -> impl Iterator<Item = Reading<'_>> {
        let kind = self.kind();
        let time = UNIX_EPOCH + Duration::from_millis(self.unix_ms as u64);
        let points = self.selection.points[self.type_index].iter().map(|&at| &kind.points[at]);
        points.zip(RawIter::new(&self.values)).filter_map(move |(point, raw)| {
            Some(Reading {
                time,
                time_trusted: self.flags & IS_TRUSTED != 0,
                gateway: &self.selection.catalog.gateway,
                run: self.run.0,
                topic: &kind.topic,
                seq: self.seq,
                device: &kind.device,
                message: &kind.name,
                point: &point.name,
                value: point.value(raw)?,
                unit: Some(point.unit.as_str()).filter(|unit| !unit.is_empty()),
                label: point.label(raw),
            })
        })
    }

    fn kind(&self) -> &MessageType {
        &self.selection.catalog.types[self.type_index]
    }

    /// Whether this is upstream's copy of the shared device's message that `other` is the
    /// consumers' copy of. Both have the same time.
    fn replaces(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.kind(), other.kind());
        self.flags & FOR_UPSTREAM != 0
            && other.flags & FOR_CONSUMERS != 0
            && (&ours.device, &ours.name) == (&theirs.device, &theirs.name)
            && self.readings().map(|it| it.value).eq(other.readings().map(|it| it.value))
    }
}

/// The answer to one [`Query`], as the spool was when it was opened. What is damaged, or is removed
/// meanwhile, is left out and logged.
pub struct History<'a> {
    disk: &'a dyn Disk,
    unix_ms: Range<i64>,
    sources: Vec<Source>,
    /// Those that have not been loaded, with the earliest last.
    chunks: Vec<Chunk>,
    /// By time, run, topic and number. So a message that was written twice is here once.
    loaded: BTreeMap<(i64, RunId, Arc<str>, u64), Record>,
    /// The date of the earliest message in the spool, whatever the query.
    kept_since_ms: Option<i64>,
    /// The date of each run's last message, in the segments that were read.
    run_ends_ms: BTreeMap<RunId, i64>,
}

impl<'a> History<'a> {
    pub fn open(disk: &'a dyn Disk, query: &Query) -> Result<Self, Error> {
        Self::with_cache(disk, query, CACHE_BYTES)
    }

    /// Like [`Self::open`], but a device or a point that the spool lacks just has no readings.
    pub fn open_unchecked(disk: &'a dyn Disk, query: &Query) -> Result<Self, Error> {
        Self::new(disk, query, survey::survey(disk, query, false)?, CACHE_BYTES)
    }

    pub fn with_cache(disk: &'a dyn Disk, query: &Query, room: usize) -> Result<Self, Error> {
        Self::new(disk, query, survey::survey(disk, query, true)?, room)
    }

    fn new(
        disk: &'a dyn Disk,
        query: &Query,
        Survey { sources, kept_since_ms }: Survey,
        mut room: usize,
    ) -> Result<Self, Error> {
        let (mut chunks, mut run_ends_ms) = (Vec::new(), BTreeMap::new());
        for (index, source) in sources.iter().enumerate() {
            let mut reader = source.reader();
            let mut has_more = true;
            while has_more {
                let start = reader.offset();
                let end = start + CHUNK_BYTES;
                let Extract { mut packed, earliest_ms } =
                    extract(disk, source, &query.unix_ms, &mut reader, end)?;
                has_more = reader.offset() >= end;
                if !packed.is_empty() {
                    packed.shrink_to_fit();
                    room = room.saturating_sub(packed.len());
                    let (offsets, cached) = (start..reader.offset(), (room > 0).then_some(packed));
                    chunks.push(Chunk { source: index, offsets, earliest_ms, cached });
                }
            }
            if reader.offset() < source.bytes {
                source.log_gone();
            }
            if let Some(stamps) = reader.summary.times_ms() {
                let end_ms = run_ends_ms.entry(source.name.run).or_default();
                *end_ms = source.timeline.unix_ms(stamps.end).max(*end_ms);
            }
        }
        chunks.sort_unstable_by_key(|chunk| Reverse(chunk.earliest_ms));
        let unix_ms = query.unix_ms.clone();
        Ok(Self {
            disk,
            unix_ms,
            sources,
            chunks,
            loaded: BTreeMap::new(),
            kept_since_ms,
            run_ends_ms,
        })
    }

    /// The next few messages. There are none at the end.
    pub fn next_records(&mut self) -> io::Result<Vec<Record>> {
        let mut records = Vec::new();
        while records.len() < RECORDS_AT_ONCE
            && let Some(unix_ms) = self.load_earliest()?
        {
            let first = records.len();
            while let Some(entry) = self.loaded.first_entry().filter(|it| it.key().0 == unix_ms) {
                records.push(entry.remove());
            }
            for at in (first..records.len()).rev() {
                let is_copy = records[at].flags & FOR_CONSUMERS != 0;
                if is_copy && records[first..].iter().any(|it| it.replaces(&records[at])) {
                    records.remove(at);
                }
            }
        }
        Ok(records)
    }

    /// Loads every message of the earliest time that is left, and returns that time.
    fn load_earliest(&mut self) -> io::Result<Option<i64>> {
        loop {
            let earliest = self.loaded.first_key_value().map(|(key, _)| key.0);
            let is_due = |chunk: &mut Chunk| earliest.is_none_or(|ms| chunk.earliest_ms <= ms);
            let Some(chunk) = self.chunks.pop_if(is_due) else { return Ok(earliest) };
            self.load(chunk)?;
        }
    }

    fn load(&mut self, Chunk { source, offsets, cached, .. }: Chunk) -> io::Result<()> {
        let source = &self.sources[source];
        let packed = if let Some(packed) = cached {
            packed
        } else {
            let mut reader = source.reader().starting_at(offsets.start);
            let found = extract(self.disk, source, &self.unix_ms, &mut reader, offsets.end)?;
            if reader.offset() < offsets.end {
                source.log_gone();
            }
            found.packed
        };
        let mut rest = packed.as_slice();
        while let Some(seq) = varint::take(&mut rest)
            && let Some(flags) = varint::take(&mut rest)
            && let Some(message) = Message::unpack(&mut rest)
        {
            let record = Record {
                selection: source.selection.clone(),
                type_index: message.type_index as usize,
                run: source.name.run,
                seq,
                unix_ms: message.time_ms,
                flags,
                values: message.values.to_vec(),
            };
            let key = (record.unix_ms, record.run, record.kind().topic.clone(), seq);
            self.loaded.insert(key, record);
        }
        Ok(())
    }
}

/// Reads on until the offset `end`, or to the end of the segment if that comes first.
fn extract(
    disk: &dyn Disk,
    source: &Source,
    period: &Range<i64>,
    reader: &mut SegmentReader,
    end: u64,
) -> io::Result<Extract> {
    let Source { selection, timeline, .. } = source;
    let (mut packed, mut earliest_ms, mut values) = (Vec::new(), i64::MAX, Values::default());
    let mut visit = |_: &str, seq: u64, message: Message<'_>| {
        let wanted = &selection.points[message.type_index as usize];
        if wanted.is_empty() {
            return;
        }
        let width = selection.catalog.types[message.type_index as usize].points.len();
        if SummaryMark::read(message.values, width).is_some() {
            return;
        }
        let Annotation { audience, date } = Annotation::read(message.values, width);
        let Date { unix_ms, trusted } = date.unwrap_or_else(|| Date {
            unix_ms: timeline.unix_ms(message.time_ms),
            trusted: timeline.anchor.trusted,
        });
        if !period.contains(&unix_ms) {
            return;
        }
        values.clear();
        let (mut raws, mut next) = (RawIter::new(message.values), 0);
        for &at in wanted {
            let Some(raw) = raws.nth(at - next) else { break };
            values.push(raw);
            next = at + 1;
        }
        let copy = match audience {
            Audience::All => 0,
            Audience::Consumers => FOR_CONSUMERS,
            Audience::Upstream => FOR_UPSTREAM,
        };
        varint::put(&mut packed, seq);
        varint::put(&mut packed, if trusted { copy | IS_TRUSTED } else { copy });
        Message { time_ms: unix_ms, values: values.as_bytes(), ..message }.pack(&mut packed);
        earliest_ms = earliest_ms.min(unix_ms);
    };
    while reader.offset() < end && reader.read_block(disk, &mut visit)? {}
    Ok(Extract { packed, earliest_ms })
}
