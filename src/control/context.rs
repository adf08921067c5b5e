//! The state that all set-points share.

use std::collections::{BTreeMap, VecDeque};

use super::audit::{AuditTrail, Ending, Entry};
use super::claims::Claims;
use super::store::Store;
use crate::config::Config;
use crate::field::requests::{BusRequest, Task};
use crate::model::{CommandStatus, Moment, Uptime};
use crate::observe::{Throttle, printable};

/// What a set-point needs besides its own state. [`super::Control`] lends it to each in turn.
pub struct Context {
    /// This gateway's id.
    pub gateway: String,
    pub store: Store,
    pub claims: Claims,
    pub audit: AuditTrail,
    /// Requests that have yet to be handed to their buses, each with the name of its bus.
    pub bus_requests: VecDeque<(String, BusRequest)>,
    pub now: Uptime,
    /// The calendar's reading at `now`.
    pub clock: Moment,
    /// How many commands have ended with each status since the start.
    pub results: [u64; 7],
    /// Something has ended or begun that others may wait for, so all must be polled again.
    pub has_progressed: bool,
    last_ticket: u64,
    /// The ticket of the last write, by device and register.
    last_writes: BTreeMap<(String, u16), u64>,
    log_limit: Throttle,
}

/// The registers that `task` writes, each with its device.
fn written_by(task: &Task) -> impl Iterator<Item = (String, u16)> {
    let write = match task {
        Task::Write { device, address, words } => Some((device, *address, words.len())),
        _ => None,
    };
    write.into_iter().flat_map(|(device, first, count)| {
        (first..=u16::MAX).take(count).map(|address| (device.clone(), address))
    })
}

impl Context {
    pub fn new(config: &Config, audit: AuditTrail, clock: Moment, now: Uptime) -> Self {
        Self {
            gateway: config.gateway.id.clone(),
            store: Store::new(now),
            claims: Claims::new(&config.site, now),
            audit,
            bus_requests: VecDeque::new(),
            now,
            clock,
            results: [0; 7],
            has_progressed: false,
            last_ticket: 0,
            last_writes: BTreeMap::new(),
            log_limit: Throttle::default(),
        }
    }

    /// Queues a request for a bus, and returns the ticket that its response will carry.
    pub fn request(&mut self, bus: &str, task: Task, send_by: Uptime, is_urgent: bool) -> u64 {
        self.last_ticket += 1;
        self.last_writes.extend(written_by(&task).map(|register| (register, self.last_ticket)));
        let request = BusRequest { ticket: self.last_ticket, send_by, task, is_urgent };
        self.bus_requests.push_back((bus.to_owned(), request));
        self.last_ticket
    }

    /// Whether a write to one of the registers of `task` was requested after `ticket`.
    pub fn was_written_since(&self, ticket: u64, task: &Task) -> bool {
        written_by(task).any(|register| self.last_writes.get(&register) > Some(&ticket))
    }

    /// Adds a command to the audit trail.
    pub fn open(&mut self, entry: Entry) -> Entry {
        self.audit.open(entry, &mut self.store.journal)
    }

    /// Counts, logs and records how a command ended.
    pub fn end(&mut self, entry: Entry, ending: Ending) {
        let Ending { status, reason, held, .. } = &ending;
        self.has_progressed = true;
        self.results[*status as usize] += 1;
        let is_routine = matches!(status, CommandStatus::Applied);
        let level = match status {
            CommandStatus::Reverted | CommandStatus::Scheduled => log::Level::Info,
            _ if !is_routine && self.log_limit.allows(self.now) => log::Level::Warn,
            _ => log::Level::Debug,
        };
        let words = match held {
            Some(_) if !ending.label.is_empty() => format!(" to {}", ending.label),
            Some(value) => format!(" to {value}"),
            None => String::new(),
        };
        let place = format!("{}/{}", entry.device, entry.point);
        let line = format!(
            "command {:?}, {}: {status}{words}; {reason}",
            entry.id,
            place.trim_end_matches('/')
        );
        log::log!(level, "{}", printable(line.trim_end_matches("; ")));
        self.audit.end(entry, ending, &mut self.store.journal, self.clock);
    }
}
