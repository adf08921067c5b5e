//! Finds each run's clock, and the segments that may hold a period. It reads only their beginnings.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::sync::Arc;

use super::Error;
use super::selection::{Query, Selection};
use crate::config::SUMMARY_SUFFIX;
use crate::ledger::account::RunAccount;
use crate::ledger::clock::Timeline;
use crate::ledger::{recovery, stored};
use crate::model::{Anchor, Catalog, CatalogHash, Message, MessageType, RunId, SummaryMark};
use crate::spool::{Index, LedgerSlot, Log, Segment, SegmentName, SegmentReader, load_catalog};
use crate::storage::Disk;
use crate::wire::seal_catalog;

/// A message is stored well within this time of its stamp, unless it is a copy that was held.
const SLACK_MS: i64 = 60_000;

/// A segment, with all that is needed to understand it.
pub struct Source {
    pub name: SegmentName,
    pub bytes: u64,
    pub selection: Arc<Selection>,
    pub timeline: Arc<Timeline>,
}

impl Source {
    pub fn reader(&self) -> SegmentReader {
        SegmentReader::new(self.name, self.bytes, Some(self.selection.catalog.clone()))
    }

    pub fn log_gone(&self) {
        log_gone(self.name);
    }
}

fn log_gone(name: SegmentName) {
    log::warn!("spool: {name} was removed while it was being read, so readings may be missing");
}

/// `None` for a catalog that cannot be read.
type Selections = BTreeMap<CatalogHash, Option<Arc<Selection>>>;

/// A segment whose beginning has been read.
struct Probed<'a> {
    segment: &'a Segment,
    selection: &'a Arc<Selection>,
    /// The stamp of its first message.
    first_ms: i64,
}

/// What the beginnings of the segments tell.
#[derive(Default)]
pub struct Survey {
    /// The segments that may hold what is asked for.
    pub sources: Vec<Source>,
    /// The date of the earliest message in the spool.
    pub kept_since_ms: Option<i64>,
}

/// A query that a person has typed is checked: a name that the spool lacks is an error, and a
/// clock that was not set is logged.
pub fn survey(disk: &dyn Disk, query: &Query, is_typed: bool) -> Result<Survey, Error> {
    let index = Index::new(&disk.open()?);
    let selections = selections(disk, index.segments(), query)?;
    let catalogs = selections.values().flatten().map(|it| &it.catalog);
    let types: Vec<_> =
        catalogs.flat_map(|it| it.types.iter().filter(|kind| !is_summary(kind, it))).collect();
    if is_typed && !types.is_empty() {
        query.check(&types).map_err(Error::Unknown)?;
    }

    let (_, ledger) = LedgerSlot::load(disk)?;
    let accounts = ledger.and_then(|bytes| stored::decode(&bytes)).unwrap_or_default().runs;
    let mut runs: BTreeMap<RunId, Vec<&Segment>> = BTreeMap::new();
    for segment in index.segments() {
        runs.entry(segment.name.run).or_default().push(segment);
    }
    let mut survey = Survey::default();
    for (id, segments) in runs {
        let known = accounts.iter().find(|run| run.id == id).cloned();
        let mut run = known.unwrap_or_else(|| RunAccount::new(id, Vec::new(), Anchor::default()));
        let mut probed = Vec::new();
        for segment in segments.into_iter().rev() {
            if let Some(Some(selection)) = selections.get(&segment.name.catalog) {
                probed.extend(probe(disk, segment, selection, &mut run)?);
            } else {
                log::warn!("spool: {} is left out, as its catalog cannot be read", segment.name);
            }
        }
        let timeline = Arc::new(run.timeline());
        let first_ms = probed.iter().map(|it| it.first_ms).min().map(|ms| timeline.unix_ms(ms));
        survey.kept_since_ms = survey.kept_since_ms.into_iter().chain(first_ms).min();
        if is_typed {
            note_unset_clock(id, &timeline, first_ms, query);
        }
        survey
            .sources
            .extend(Log::ALL.iter().flat_map(|&log| choose(&probed, log, &timeline, query)));
    }
    Ok(survey)
}

/// Whether `kind` carries the summaries of another type of its catalog.
fn is_summary(kind: &MessageType, catalog: &Catalog) -> bool {
    let raw_topic = kind.topic.strip_suffix(SUMMARY_SUFFIX);
    raw_topic.is_some_and(|topic| {
        catalog
            .types
            .iter()
            .any(|it| *it.topic == *topic && it.device == kind.device && it.id == kind.id)
    })
}

fn selections(disk: &dyn Disk, segments: &[Segment], query: &Query) -> io::Result<Selections> {
    let (mut selections, none) = (Selections::new(), Arc::new(seal_catalog("", &[])));
    for hash in segments.iter().map(|segment| segment.name.catalog) {
        if let Entry::Vacant(entry) = selections.entry(hash) {
            let catalog = load_catalog(disk, hash, &none)?;
            entry.insert(catalog.map(|it| Arc::new(Selection::new(it, query))));
        }
    }
    Ok(selections)
}

/// Reads up to the first message. The header may know more of the clock than the ledger does.
/// `None` if the segment has no message that can be read.
fn probe<'a>(
    disk: &dyn Disk,
    segment: &'a Segment,
    selection: &'a Arc<Selection>,
    run: &mut RunAccount,
) -> io::Result<Option<Probed<'a>>> {
    let catalog = &selection.catalog;
    let mut reader = SegmentReader::new(segment.name, segment.bytes, Some(catalog.clone()));
    let (mut first_ms, mut has_more) = (None::<i64>, true);
    while first_ms.is_none() && has_more {
        has_more = reader.read_block(disk, |_, _, message: Message<'_>| {
            // A summary has the time of its window's start, which is long before it is stored.
            let width = catalog.types[message.type_index as usize].points.len();
            if SummaryMark::read(message.values, width).is_none() {
                first_ms = Some(first_ms.map_or(message.time_ms, |ms| ms.min(message.time_ms)));
            }
        })?;
    }
    if first_ms.is_none() && reader.offset() < segment.bytes {
        log_gone(segment.name);
    }
    if let Some(header) = reader.header {
        recovery::learn_clock(run, header);
    }
    Ok(first_ms.map(|first_ms| Probed { segment, selection, first_ms }))
}

/// The segments of `log` that may reach into the period. `probed` are newest first. Each ends where
/// the next begins.
fn choose(probed: &[Probed<'_>], log: Log, timeline: &Arc<Timeline>, query: &Query) -> Vec<Source> {
    let stamps = timeline.stamps_around(&query.unix_ms);
    let mut next_ms = i64::MAX;
    let mut sources = Vec::new();
    for &Probed { segment, selection, first_ms } in probed {
        if segment.name.log != log {
            continue;
        }
        let overlaps = first_ms.saturating_sub(SLACK_MS) < stamps.end
            && next_ms.saturating_add(SLACK_MS) >= stamps.start;
        if (overlaps || query.has_late_copies) && !selection.is_empty() {
            let (selection, timeline) = (selection.clone(), timeline.clone());
            sources.push(Source { name: segment.name, bytes: segment.bytes, selection, timeline });
        }
        next_ms = first_ms;
    }
    sources.reverse();
    sources
}

/// A clock that was never set can put a run far from the period that it really belongs to.
fn note_unset_clock(run: RunId, timeline: &Timeline, first: Option<i64>, query: &Query) {
    if !timeline.anchor.trusted && first.is_some_and(|ms| !query.unix_ms.contains(&ms)) {
        log::info!(
            "the clock of the run {run} was not set, so the period may miss its readings; \
             `--since 1970-01-01` has them all"
        );
    }
}
