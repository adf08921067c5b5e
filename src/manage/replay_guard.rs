//! Lets each job through once, and no change after a newer one of its kind. It reads no clock.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::job::{Job, Refusal};

/// A job that only fetches may be overtaken by this many, as when two people work at once.
const WINDOW: usize = 64;

/// The ids of the jobs that have been taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplayGuard {
    /// The largest id that has left `seen`. No id up to it is taken.
    floor: u64,
    seen: BTreeSet<u64>,
    /// The id of the last change of each kind.
    newest: BTreeMap<String, u64>,
}

impl ReplayGuard {
    /// Notes the job, unless it is refused.
    pub fn admit(&mut self, job: &Job) -> Result<(), Refusal> {
        if self.has_seen(job.id) {
            return Err(Refusal::Repeat);
        }
        let kind = job.task.kind();
        let newest = self.newest.get(kind).copied().unwrap_or_default().max(self.floor);
        if job.id <= newest {
            return Err(Refusal::Older(newest));
        }
        if job.task.is_change() {
            self.newest.insert(kind.to_owned(), job.id);
        }
        self.seen.insert(job.id);
        if self.seen.len() > WINDOW {
            self.floor = self.seen.pop_first().unwrap_or_default();
        }
        Ok(())
    }

    pub fn has_seen(&self, id: u64) -> bool {
        self.seen.contains(&id)
    }
}
