//! A segment: messages of one run, one log and one catalog. All three are in its name, so damage
//! inside it costs no more than the blocks that it hits.
//!
//! The first byte of a block's body tells its kind. A header block opens the file. A messages block
//! holds records: the number as a varint, then the message as [`Message::pack`] writes it.

use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use prost::Message as _;
use smallvec::SmallVec;

use crate::model::{Anchor, Catalog, CatalogHash, Message, RunId, varint};
use crate::storage::Disk;
use crate::storage::block::Blocks;

const HEADER: u8 = 0;
pub const MESSAGES: u8 = 1;
/// A range must be able to end after it.
const MAX_SEQ: u64 = u64::MAX - 1;
/// A number of 20 digits, two of 16, three marks and an extension of 8 letters.
const MAX_NAME_BYTES: usize = 63;

/// Which of the two logs. Real-time messages and summaries are synced at once, and evicted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Log {
    Realtime,
    Ordinary,
}

impl Log {
    pub const ALL: [Self; 2] = [Self::Realtime, Self::Ordinary];

    pub fn of(realtime: bool) -> Self {
        if realtime { Self::Realtime } else { Self::Ordinary }
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Realtime => "realtime",
            Self::Ordinary => "ordinary",
        }
    }
}

/// What a segment's file name says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    /// Counts up across runs and logs.
    pub number: u64,
    pub run: RunId,
    pub catalog: CatalogHash,
    pub log: Log,
}

impl SegmentName {
    pub fn parse(file: &str) -> Option<Self> {
        let (stem, extension) = file.split_once('.')?;
        let mut parts = stem.split('-');
        let name = Self {
            number: parts.next()?.parse().ok().filter(|&number| number < u64::MAX / 2)?,
            run: RunId(u64::from_str_radix(parts.next()?, 16).ok()?),
            catalog: CatalogHash::parse(parts.next()?)?,
            log: Log::ALL.into_iter().find(|log| log.extension() == extension)?,
        };
        (name.to_string() == file).then_some(name)
    }

    /// Like `to_string`, without an allocation.
    pub fn file(&self) -> heapless::String<MAX_NAME_BYTES> {
        heapless::format!("{self}").unwrap_or_default()
    }

    /// What its blocks' checksums are bound to.
    pub fn identity(&self) -> u64 {
        self.run.0 ^ self.number
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:010}-{}-{}.{}", self.number, self.run, self.catalog, self.log.extension())
    }
}

/// What is known of a run. Each segment opens with it, and the ledger holds it too, so that either
/// can stand in for the other.
#[derive(Clone, PartialEq, prost::Message)]
pub struct RunFacts {
    /// The kernel's boot id, which the times count from.
    #[prost(bytes = "vec", tag = "1")]
    pub boot: Vec<u8>,
    #[prost(sint64, tag = "2")]
    boot_unix_ms: i64,
    #[prost(bool, tag = "3")]
    time_trusted: bool,
    #[prost(message, repeated, tag = "4")]
    pub topics: Vec<TopicFacts>,
    /// It had no uplink.
    #[prost(bool, tag = "5")]
    pub is_local: bool,
    /// Oldest first.
    #[prost(message, repeated, tag = "6")]
    pub steps: Vec<ClockStep>,
}

/// A trusted clock has stepped after messages were sent. Those keep the times that they had.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct ClockStep {
    /// It does not apply to the messages that were received up to this uptime.
    #[prost(sint64, tag = "1")]
    pub until_ms: i64,
    /// How far the clock went forward.
    #[prost(sint64, tag = "2")]
    pub by_ms: i64,
}

/// What is known of one topic of a run.
#[derive(Clone, PartialEq, prost::Message)]
pub struct TopicFacts {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bool, tag = "2")]
    pub realtime: bool,
    /// The highest number given so far.
    #[prost(uint64, tag = "3")]
    pub last_seq: u64,
    #[prost(message, repeated, tag = "4")]
    pub cursors: Vec<CursorFacts>,
    /// Only in a segment's header: upstream needs no number below this. Acknowledgements are saved
    /// without a sync, and a power cut that costs them must not have all kept data sent again.
    #[prost(uint64, tag = "5")]
    pub settled_below: u64,
    /// Only in a segment's header: all numbers from this one on are withheld, and in no summary.
    #[prost(uint64, optional, tag = "6")]
    pub withheld_from: Option<u64>,
    /// It carries summaries. `realtime` then tells only its log.
    #[prost(bool, tag = "7")]
    pub is_summary: bool,
}

/// A consumer of the topic, other than the uplink.
#[derive(Clone, PartialEq, prost::Message)]
pub struct CursorFacts {
    #[prost(string, tag = "1")]
    pub consumer: String,
    /// What it needs no more: the first number of each range, and the one after its last.
    #[prost(uint64, repeated, tag = "2")]
    pub settled: Vec<u64>,
    /// Only the configuration from before an upgrade's trial has this consumer on the topic.
    #[prost(bool, tag = "3")]
    pub is_provisional: bool,
}

impl RunFacts {
    pub fn new(boot: Vec<u8>, anchor: Anchor, topics: Vec<TopicFacts>, is_local: bool) -> Self {
        let Anchor { boot_unix_ms, trusted: time_trusted } = anchor;
        Self { boot, boot_unix_ms, time_trusted, topics, is_local, steps: Vec::new() }
    }

    pub fn anchor(&self) -> Anchor {
        Anchor { boot_unix_ms: self.boot_unix_ms, trusted: self.time_trusted }
    }

    pub(super) fn to_header(&self) -> Vec<u8> {
        [&[HEADER], &self.encode_to_vec()[..]].concat()
    }
}

/// The lowest and the highest number of each topic in some part of a log, and the span of its times.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Most writes hold one topic.
    topics: SmallVec<[(Arc<str>, Range<u64>); 1]>,
    times_ms: Option<Range<i64>>,
}

impl Summary {
    pub fn add(&mut self, topic: &Arc<str>, seqs: Range<u64>) {
        match self.topics.iter_mut().find(|(known, _)| known == topic) {
            Some((_, known)) => *known = known.start.min(seqs.start)..known.end.max(seqs.end),
            None => self.topics.push((topic.clone(), seqs)),
        }
    }

    /// Notes when a message was received, in milliseconds since boot.
    pub fn add_time(&mut self, time_ms: i64) {
        let end = time_ms.saturating_add(1);
        let known = self.times_ms.get_or_insert(time_ms..end);
        *known = known.start.min(time_ms)..known.end.max(end);
    }

    pub fn times_ms(&self) -> Option<Range<i64>> {
        self.times_ms.clone()
    }

    pub fn first_seq(&self, topic: &str) -> Option<u64> {
        self.topics.iter().find(|(known, _)| **known == *topic).map(|(_, seqs)| seqs.start)
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(topic, seqs)| self.add(topic, seqs));
        if let Some(times) = &other.times_ms {
            self.add_time(times.start);
            self.add_time(times.end - 1);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, Range<u64>)> {
        self.topics.iter().map(|(topic, seqs)| (topic, seqs.clone()))
    }
}

/// Reads one segment block by block, and steps over what is damaged.
pub struct SegmentReader {
    pub name: SegmentName,
    blocks: Blocks,
    /// `None` if it is damaged, and then no message can be understood.
    pub catalog: Option<Arc<Catalog>>,
    pub header: Option<RunFacts>,
    /// The numbers that have been read so far.
    pub summary: Summary,
}

impl SegmentReader {
    pub fn new(name: SegmentName, bytes: u64, catalog: Option<Arc<Catalog>>) -> Self {
        let blocks = Blocks::new(name.to_string(), name.identity(), bytes);
        Self { name, blocks, catalog, header: None, summary: Summary::default() }
    }

    /// Leaves out what comes before `offset`, which [`Self::offset`] gave for the same segment.
    #[must_use]
    pub fn starting_at(mut self, offset: u64) -> Self {
        self.blocks.seek(offset);
        self
    }

    pub fn offset(&self) -> u64 {
        self.blocks.offset()
    }

    /// Gives `visit` the topic, the number and the message of each record of the next block. False
    /// at the end.
    pub fn read_block(
        &mut self,
        disk: &dyn Disk,
        mut visit: impl FnMut(&str, u64, Message<'_>),
    ) -> io::Result<bool> {
        match self.blocks.next(disk)?.and_then(<[u8]>::split_first) {
            Some((&HEADER, body)) => self.header = RunFacts::decode(body).ok(),
            Some((&MESSAGES, mut body)) => {
                while let Some((seq @ 1..=MAX_SEQ, message)) =
                    varint::take(&mut body).zip(Message::unpack(&mut body))
                {
                    let kind = self
                        .catalog
                        .as_ref()
                        .and_then(|catalog| catalog.types.get(message.type_index as usize));
                    // Upstream would refuse a batch with no topic, and all that is sent with it.
                    if let Some(kind) = kind.filter(|kind| !kind.topic.is_empty()) {
                        self.summary.add(&kind.topic, seq..seq + 1);
                        self.summary.add_time(message.time_ms);
                        visit(&kind.topic, seq, message);
                    }
                }
            }
            Some(_) => {}
            None => {
                let bytes = std::mem::take(&mut self.blocks.damaged_bytes);
                if bytes > 0 {
                    log::warn!("spool: {bytes} damaged bytes in {} were stepped over", self.name);
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads to the end, for the header and the summary.
    pub fn survey(mut self, disk: &dyn Disk) -> io::Result<Self> {
        while self.read_block(disk, |_, _, _| {})? {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MessageType;
    use crate::storage::block;
    use crate::storage::simulated::SimulatedDisk;
    use crate::wire::seal_catalog;

    #[test]
    fn the_longest_name_fits() {
        let (run, catalog) = (RunId(u64::MAX), CatalogHash(u64::MAX));
        for log in Log::ALL {
            let name = SegmentName { number: u64::MAX, run, catalog, log };
            assert_eq!(name.file().as_str(), name.to_string());
        }
    }

    #[test]
    fn a_message_whose_type_is_unknown_or_has_no_topic_is_stepped_over() {
        let kind = |topic: &str| {
            let (device, name) = ("d".into(), "m".into());
            MessageType { device, id: 1, name, topic: topic.into(), points: [].into() }
        };
        let catalog = Arc::new(seal_catalog("g", &[kind(""), kind("t")]));
        let name =
            SegmentName { number: 1, run: RunId(1), catalog: catalog.hash, log: Log::Ordinary };
        let (mut body, mut bytes, disk) = (vec![MESSAGES], Vec::new(), SimulatedDisk::default());
        for (seq, type_index) in [(1, 0), (2, 2), (3, 1)] {
            varint::put(&mut body, seq);
            Message { type_index, time_ms: 0, values: &[] }.pack(&mut body);
        }
        block::put(&mut bytes, name.identity(), 0, &body);
        disk.write(&name.to_string(), 0, &bytes).unwrap();
        let reader = SegmentReader::new(name, bytes.len() as u64, Some(catalog));
        let summary = reader.survey(&disk).unwrap().summary;
        assert_eq!(summary.iter().collect::<Vec<_>>(), [(&"t".into(), 3..4)]);
    }
}
