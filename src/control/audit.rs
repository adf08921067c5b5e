//! The audit trail, which stores each command with its result.
//!
//! It also answers a repeated id with the first result, and remembers which results upstream has
//! yet to acknowledge. Commands that failed validation have a ring of their own, so that a flood of
//! them pushes out no others.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use prost::Message;
use rust_decimal::Decimal;

use super::Source;
use super::store::Store;
use super::stored_value::StoredValue;
use crate::model::{CommandResult, CommandStatus, Moment, RunId, Uptime, parse_decimal};
use crate::profile::Setting;
use crate::storage::journal::{Journal, Version};

const PREFIX: &str = "entry/";
/// What the `value` of a schedule's entry starts with. That of no other entry does.
pub const SCHEDULE: &str = "schedule with ";
/// The sizes of the two rings: for commands that were admitted, and for the others.
const MAX_ENTRIES: [usize; 2] = [2048, 256];
/// The most results that wait for the disk. Any more are reported without waiting.
const MAX_UNREPORTED: usize = 256;
/// The most answers to repeated commands that wait for the uplink.
const MAX_REPEATS: usize = 64;

/// One command and its result, as the journal holds it. Fields are only ever added.
#[derive(Clone, Message)]
#[expect(clippy::struct_excessive_bools, reason = "they are fields of a stored format")]
pub struct Entry {
    #[prost(uint64, tag = "1")]
    number: u64,
    #[prost(fixed64, tag = "2")]
    run: u64,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(enumeration = "Source", tag = "4")]
    pub source: i32,
    #[prost(string, tag = "5")]
    pub device: String,
    #[prost(string, tag = "6")]
    pub point: String,
    /// What was asked for: a decimal, or else words such as `limit=40 floor=10` or `release`.
    #[prost(string, tag = "7")]
    pub value: String,
    #[prost(uint64, optional, tag = "8")]
    pub hold_ms: Option<u64>,
    #[prost(message, required, tag = "9")]
    pub received: Moment,
    /// The command failed validation.
    #[prost(bool, tag = "10")]
    pub was_not_admitted: bool,
    #[prost(enumeration = "CommandStatus", tag = "11")]
    status: i32,
    #[prost(string, tag = "12")]
    reason: String,
    /// What the device held in the end.
    #[prost(string, tag = "13")]
    held: String,
    #[prost(message, optional, tag = "14")]
    pub ended: Option<Moment>,
    /// Upstream has yet to acknowledge the result.
    #[prost(bool, tag = "15")]
    is_unacked: bool,
    /// The label of `held`.
    #[prost(string, tag = "16")]
    label: String,
    /// What the device held in the end, if several points were set.
    #[prost(message, repeated, tag = "17")]
    values: Vec<StoredValue>,
    /// It is the outcome of a schedule's slot.
    #[prost(bool, tag = "18")]
    pub is_slot: bool,
    /// See [`CommandResult::is_one_of_several`].
    #[prost(bool, tag = "19")]
    pub is_one_of_several: bool,
}

impl Entry {
    pub fn new(id: &str, source: Source, received: Moment) -> Self {
        Self { id: id.to_owned(), source: source as i32, received, ..Self::default() }
    }

    fn entry_id(&self) -> EntryId {
        EntryId { run: self.run, number: self.number }
    }

    fn key(&self) -> String {
        self.entry_id().key()
    }

    /// False for a slot's entry, and for the one that records the end of a hold. The latter has its
    /// command's id but no value.
    fn is_command(&self) -> bool {
        !self.value.is_empty() && !self.is_slot || self.was_not_admitted
    }

    fn is_schedule(&self) -> bool {
        self.value.starts_with(SCHEDULE)
    }

    /// The index of the ring that holds the entry.
    fn ring(&self) -> usize {
        self.was_not_admitted.into()
    }

    pub fn result(&self) -> CommandResult {
        CommandResult {
            id: self.id.clone(),
            status: match self.status() {
                CommandStatus::Applied if self.is_schedule() => CommandStatus::Scheduled,
                status => status,
            },
            label: self.label.clone(),
            values: self.values.iter().map(StoredValue::to_assignment).collect(),
            is_one_of_several: self.is_one_of_several,
            value: parse_decimal(&self.held),
            reason: self.reason.clone(),
            device: self.device.clone(),
            point: self.point.clone(),
            unix_ms: self.ended.filter(|moment| moment.trusted).map(|moment| moment.unix_ms),
        }
    }
}

/// Identifies an entry in the journal. Thousands are held, so it is not kept as a key's text.
#[derive(Clone, Copy, PartialEq, Eq)]
struct EntryId {
    run: u64,
    number: u64,
}

impl EntryId {
    fn key(self) -> String {
        format!("{PREFIX}{:016x}/{}", self.run, self.number)
    }

    fn read(self, journal: &Journal) -> Option<Entry> {
        Entry::decode(journal.get(&self.key())?).ok()
    }
}

/// Spares a search for an id from decoding every entry.
type IdHash = u32;

fn id_hash(id: &str) -> IdHash {
    crc32fast::hash(id.as_bytes())
}

/// How a command ended.
#[derive(Default)]
pub struct Ending {
    pub status: CommandStatus,
    pub reason: String,
    pub held: Option<Decimal>,
    /// The label of `held`, or empty.
    pub label: String,
    /// Takes the place of `held` when several points were set.
    pub values: Vec<StoredValue>,
}

impl Ending {
    pub fn new(status: CommandStatus, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), ..Self::default() }
    }

    /// The same, with the value that the device now holds at `setting`.
    pub fn holding(self, held: Option<Decimal>, setting: &Setting) -> Self {
        let label = held.and_then(|value| setting.label_of(value)).unwrap_or_default().to_owned();
        Self { held, label, ..self }
    }

    /// The same, with the value that `setting` has got back. One with a switch gets no number: its
    /// switch is back too, and a limit of 0 that is switched off must not read as a limit of 0.
    pub fn restoring(self, restored: Option<Decimal>, setting: &Setting) -> Self {
        if restored.is_some() && setting.has_switch() {
            return Self { label: "as before".to_owned(), ..self };
        }
        self.holding(restored, setting)
    }
}

/// A result, and where its command came from.
pub type Notice = (Source, CommandResult);

/// An index of the entries in the journal, and the queues of results that wait to be reported.
///
/// Each command is passed to [`Self::open`] and later to [`Self::end`]. Its result then comes out
/// of [`Self::poll_notice`] for local listeners, and out of [`Self::next_unacked`] for upstream.
#[derive(Default)]
pub struct AuditTrail {
    run: u64,
    pub has_uplink: bool,
    last_number: u64,
    /// The entries, oldest first.
    rings: [VecDeque<(EntryId, IdHash)>; 2],
    /// Results that wait until the journal has been written up to their version.
    unreported: VecDeque<(Version, Notice)>,
    /// The results that upstream has yet to get, by ring.
    unacked: [VecDeque<(Version, EntryId)>; 2],
    repeats: VecDeque<Notice>,
    /// The result that the uplink is sending.
    sent: Option<EntryId>,
    /// Results that upstream will never get.
    pub dropped: u64,
}

impl AuditTrail {
    pub fn new(run: RunId) -> Self {
        Self { run: run.0, ..Self::default() }
    }

    /// Takes in what earlier runs stored. A command that was left without a result has failed,
    /// unless it is a schedule that `is_stored`.
    pub fn adopt(
        &mut self,
        stored: &BTreeMap<String, Bytes>,
        journal: &mut Journal,
        clock: Moment,
        is_stored: impl Fn(&Entry) -> bool,
    ) {
        let own = stored.iter().filter(|(key, _)| key.starts_with(PREFIX));
        let mut entries: Vec<Entry> =
            own.filter_map(|(_, value)| Entry::decode(&**value).ok()).collect();
        entries.sort_by_key(|entry| entry.number);
        for entry in entries {
            // The remainder keeps a damaged number from overflowing the count.
            self.last_number = self.last_number.max(entry.number % (1 << 62));
            self.add_to_ring(&entry, journal);
            if entry.status() == CommandStatus::Pending {
                let ending = if entry.is_schedule() && is_stored(&entry) {
                    Ending::new(CommandStatus::Scheduled, "")
                } else {
                    Ending::new(CommandStatus::Failed, "the gateway restarted before it was done")
                };
                self.end(entry, ending, journal, clock);
            } else if entry.is_unacked && self.has_uplink {
                self.unacked[entry.ring()].push_back((0, entry.entry_id()));
            }
        }
    }

    /// Numbers and stores the entry of a new command.
    pub fn open(&mut self, mut entry: Entry, journal: &mut Journal) -> Entry {
        self.last_number += 1;
        entry.number = self.last_number;
        entry.run = self.run;
        journal.put(entry.key(), entry.encode_to_vec());
        self.add_to_ring(&entry, journal);
        entry
    }

    /// Stores the result of a command, and queues it to be reported.
    pub fn end(&mut self, mut entry: Entry, ending: Ending, journal: &mut Journal, clock: Moment) {
        // A program that knows no schedules would take their status for a command without a result.
        entry.set_status(match ending.status {
            CommandStatus::Scheduled => CommandStatus::Applied,
            status => status,
        });
        entry.label = ending.label;
        entry.values = ending.values;
        entry.held = ending.held.map(|value| value.normalize().to_string()).unwrap_or_default();
        entry.reason = ending.reason;
        entry.ended = Some(clock);
        entry.is_unacked = self.has_uplink;
        let is_stored = journal.get(&entry.key()).is_some();
        let version = journal.put(entry.key(), entry.encode_to_vec());
        if !is_stored {
            self.add_to_ring(&entry, journal);
        }
        if entry.is_unacked {
            self.unacked[entry.ring()].push_back((version, entry.entry_id()));
        }
        self.unreported.push_back((version, (entry.source(), entry.result())));
    }

    /// Returns whether `id` is known. If it is, its first result is reported again, or will be when
    /// there is one.
    pub fn repeat(&mut self, id: &str, source: Source, journal: &mut Journal) -> bool {
        let Some(entry) = self.find(id, journal) else { return false };
        if entry.status() != CommandStatus::Pending {
            self.unreported.push_back((journal.version(), (source, entry.result())));
            if source.is_upstream() && self.repeats.len() < MAX_REPEATS {
                self.repeats.push_back((source, entry.result()));
            } else {
                self.dropped += u64::from(source.is_upstream());
            }
        }
        true
    }

    /// The next result for local listeners. It is held back until a restart would give the same
    /// one.
    pub fn poll_notice(&mut self, store: &Store, now: Uptime) -> Option<Notice> {
        let is_full = self.unreported.len() > MAX_UNREPORTED;
        let ready =
            self.unreported.pop_front_if(|(version, _)| is_full || store.has_tried(*version, now));
        ready.map(|(_, notice)| notice)
    }

    pub fn has_unreported(&self) -> bool {
        !self.unreported.is_empty()
    }

    /// The next result for upstream. [`Self::confirm`] must follow before another is asked for.
    pub fn next_unacked(&mut self, store: &Store, now: Uptime) -> Option<Notice> {
        for unacked in &mut self.unacked {
            while let Some((_, entry_id)) =
                unacked.pop_front_if(|(version, _)| store.has_tried(*version, now))
            {
                if let Some(entry) = entry_id.read(&store.journal) {
                    self.sent = Some(entry_id);
                    return Some((entry.source(), entry.result()));
                }
            }
        }
        self.repeats.pop_front_if(|_| self.unreported.is_empty())
    }

    /// Notes that upstream has acknowledged the result that was being sent.
    pub fn confirm(&mut self, journal: &mut Journal) {
        if let Some(entry) = self.sent.take().and_then(|entry_id| entry_id.read(journal)) {
            journal.put(entry.key(), Entry { is_unacked: false, ..entry }.encode_to_vec());
        }
    }

    pub fn unacked(&self) -> usize {
        self.unacked.iter().map(VecDeque::len).sum::<usize>() + usize::from(self.sent.is_some())
    }

    /// The end times of the results that have waited longest for upstream.
    pub fn oldest_unacked(&self, journal: &Journal) -> impl Iterator<Item = Moment> {
        let firsts = self.unacked.iter().filter_map(|unacked| Some(unacked.front()?.1));
        firsts.chain(self.sent).filter_map(|entry_id| entry_id.read(journal)?.ended)
    }

    /// All entries, oldest first.
    pub fn entries(&self, journal: &Journal) -> Vec<Entry> {
        let mut entries: Vec<Entry> = self
            .rings
            .iter()
            .flatten()
            .filter_map(|(entry_id, _)| entry_id.read(journal))
            .collect();
        entries.sort_by_key(|entry| entry.number);
        entries
    }

    fn find(&self, id: &str, journal: &Journal) -> Option<Entry> {
        let wanted = id_hash(id);
        let likely = self.rings.iter().flatten().filter(|(_, hash)| *hash == wanted);
        likely
            .filter_map(|(entry_id, _)| entry_id.read(journal))
            .filter(|entry| entry.id == id && entry.is_command())
            .max_by_key(|entry| entry.number)
    }

    /// Indexes an entry, and deletes the oldest one if its ring is full.
    fn add_to_ring(&mut self, entry: &Entry, journal: &mut Journal) {
        let (ring, unacked) = (&mut self.rings[entry.ring()], &mut self.unacked[entry.ring()]);
        if ring.len() == MAX_ENTRIES[entry.ring()]
            && let Some((oldest, _)) = ring.pop_front()
        {
            let before = unacked.len();
            unacked.retain(|(_, entry_id)| *entry_id != oldest);
            self.dropped += (before - unacked.len()) as u64;
            journal.remove(oldest.key());
        }
        ring.push_back((entry.entry_id(), id_hash(&entry.id)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn audit_of<'a>(ids: impl IntoIterator<Item = &'a str>) -> (AuditTrail, Journal) {
        let (mut audit, mut journal) = (AuditTrail::new(RunId(1)), Journal::default());
        for id in ids {
            let entry = Entry::new(id, Source::Uplink, Moment::default());
            audit.open(Entry { value: "1".into(), ..entry }, &mut journal);
        }
        (audit, journal)
    }

    #[test]
    fn an_id_with_the_hash_of_another_is_no_repeat() {
        assert_eq!(id_hash("plumless"), id_hash("buckeroo"));
        let (mut audit, mut journal) = audit_of(["plumless"]);
        assert!(audit.repeat("plumless", Source::Uplink, &mut journal));
        assert!(!audit.repeat("buckeroo", Source::Uplink, &mut journal));
    }

    #[test]
    fn a_full_trail_forgets_its_oldest_command_and_no_other() {
        let ids: Vec<String> = (0..=MAX_ENTRIES[0]).map(|number| number.to_string()).collect();
        let (mut audit, mut journal) = audit_of(ids.iter().map(String::as_str));
        let known = ["0", "1", "2048"].map(|id| audit.repeat(id, Source::Uplink, &mut journal));
        assert_eq!((known, audit.entries(&journal).len()), ([false, true, true], 2048));
        assert_eq!(journal.get(&EntryId { run: 1, number: 1 }.key()), None);
    }
}
