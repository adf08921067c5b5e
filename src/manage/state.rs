//! All that the gateway remembers of jobs. It is stored whole at each step, so a power cut leaves
//! the step done or not begun.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::changes::Changes;
use super::job::{Job, Refusal};
use super::replay_guard::ReplayGuard;
use super::trust::{Rotation, Trust};
use crate::wire::{JobResult, JobState};

pub const MAX_QUEUED: usize = 16;
/// The installer hears of each rotation at once, so it needs older ones only if it was not running.
const MAX_ROTATIONS: usize = 16;
/// A job that the gateway has not lived through this often may be what ends it.
const MAX_STARTS: u32 = 3;

/// The jobs that have been taken, and what they have changed.
///
/// Jobs run one at a time. The first of the queue goes through [`Self::begin`], perhaps a
/// [`Stage::Trial`], [`Self::finish`] and [`Self::delivered`]. [`Self::start_up`] is called once in
/// each run, before the configuration is read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    guard: ReplayGuard,
    /// The ids of the jobs whose results the broker does not have yet.
    pub queue: VecDeque<u64>,
    /// How far the first of them has come.
    pub stage: Stage,
    /// What has passed its trial.
    pub changes: Changes,
    /// The stored name of the private key that waits for its certificate.
    pub next_key: Option<String>,
    pub trust: Trust,
    pub rotations: VecDeque<Rotation>,
    /// The result of the last job that was not a `status`.
    pub last: Option<JobResult>,
}

/// How far a job has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Waiting,
    /// It has been started this often.
    Running(u32),
    Trial(Box<Trial>),
    /// Only its result has yet to reach the broker.
    Done(JobResult),
}

/// A configuration or a certificate that runs, and may yet be rolled back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// The kind of its job.
    pub kind: String,
    pub changes: Changes,
    /// The trust that follows if it is kept, unless that stays as it is.
    pub rotation: Option<(Trust, Rotation)>,
    /// It must last this long, and is rolled back if it has not passed after `longest_ms`.
    pub shortest_ms: u64,
    pub longest_ms: u64,
    /// The problems that were open before it, and so are not held against it.
    pub known_problems: Vec<String>,
    /// The devices that answered before it, and that it reads in another way.
    pub changed_devices: Vec<String>,
    /// It logs in otherwise, or has other topics, so the broker's rules may differ.
    pub changes_uplink: bool,
    /// The files from jobs that it does not name, for its result to say.
    pub unused_files: Vec<String>,
    /// It begins with the gateway's next start.
    pub awaits_restart: bool,
}

impl State {
    /// Queues the job, unless it is refused.
    pub fn admit(&mut self, job: &Job) -> Result<(), Refusal> {
        if self.queue.len() >= MAX_QUEUED && !self.has_seen(job.id) {
            return Err(Refusal::QueueFull);
        }
        self.guard.admit(job)?;
        self.queue.push_back(job.id);
        Ok(())
    }

    pub fn has_seen(&self, id: u64) -> bool {
        self.guard.has_seen(id)
    }

    /// Counts a start of the first job. False if it has had too many.
    pub fn begin(&mut self) -> bool {
        let starts = if let Stage::Running(starts) = self.stage { starts + 1 } else { 1 };
        self.stage = Stage::Running(starts);
        starts <= MAX_STARTS
    }

    /// Ends the first job. A trial is kept if the job has succeeded, and else rolled back.
    pub fn finish(&mut self, result: JobResult) {
        if result.kind != "status" {
            self.last = Some(JobResult { request: None, ..result.clone() });
        }
        let has_succeeded = result.state == JobState::Succeeded;
        let Stage::Trial(trial) = std::mem::replace(&mut self.stage, Stage::Done(result)) else {
            return;
        };
        if !has_succeeded {
            return;
        }
        self.changes = trial.changes;
        if let Some((_, key)) = &self.changes.certificate {
            self.next_key.take_if(|next| next == key);
        }
        if let Some((trust, rotation)) = trial.rotation {
            self.trust = trust;
            if self.rotations.len() == MAX_ROTATIONS {
                self.rotations.pop_front();
            }
            self.rotations.push_back(rotation);
        }
    }

    /// The broker has the first job's result.
    pub fn delivered(&mut self) {
        self.queue.pop_front();
        self.stage = Stage::Waiting;
    }

    /// Begins a trial that has waited for this start, and rolls back one that the last run did not
    /// live through.
    pub fn start_up(&mut self) {
        match &mut self.stage {
            Stage::Trial(trial) if trial.awaits_restart => trial.awaits_restart = false,
            _ => self.roll_back("the gateway stopped, crashed or lost power during the trial"),
        }
    }

    /// Fails the job whose trial this is, if there is one.
    pub fn roll_back(&mut self, why: &str) {
        if let (Stage::Trial(trial), Some(&id)) = (&self.stage, self.queue.front()) {
            let detail = format!("rolled back: {why}");
            self.finish(JobResult::new(id, &trial.kind, JobState::Failed, &detail));
        }
    }

    /// What the gateway is to run with.
    pub fn changes_in_force(&self) -> &Changes {
        if let Stage::Trial(trial) = &self.stage { &trial.changes } else { &self.changes }
    }
}
