//! What the gateway knows of jobs, and the configuration that follows from it at a start.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use tokio::sync::{Mutex, Notify};

use crate::config::Config;
use crate::manage::changes::Changes;
use crate::manage::loading::Board;
use crate::manage::{ManageStatus, Stage, State, store};
use crate::observe::{QueueStatus, recent_log};
use crate::source::ConfigError;
use crate::wire::JobResult;

/// What the gateway knows of jobs. [`load_at_start`] makes it, and `jobs` works on it.
#[derive(Default)]
pub struct Jobs {
    /// The board's own configuration file.
    pub path: PathBuf,
    /// It changes only once the flash has the change.
    pub state: RefCell<State>,
    /// Held while the folder is written.
    pub(super) saving: Mutex<()>,
    pub(super) queued: Notify,
    /// The job that is under way, if it is one that takes a while.
    pub(super) running: RefCell<Option<JobResult>>,
    pub(super) refused: Cell<u64>,
    pub(super) repeated: Cell<u64>,
    /// Why the stored state cannot be used.
    pub(super) unavailable: Option<String>,
    /// Why the board's own configuration runs in place of the jobs'.
    pub fallback: RefCell<Option<String>>,
    /// The run began with [`crate::config::Storage::is_trial`], which only a restart ends.
    pub(super) started_on_trial: bool,
}

impl Jobs {
    /// `None` without `[manage]`. `dropped` counts the jobs that found no room in the inbox.
    pub fn status(&self, config: &Config, dropped: u64) -> Option<(ManageStatus, QueueStatus)> {
        config.manage.as_ref()?;
        let state = self.state.borrow();
        let status = ManageStatus {
            configuration: config.hash.clone(),
            refused: self.refused.get() + dropped,
            repeated: self.repeated.get(),
            last_job: self.running.borrow().clone().or_else(|| state.last.clone()),
            unavailable: self.unavailable.clone(),
            fallback: self.fallback.borrow().clone(),
        };
        Some((status, QueueStatus::new("jobs", state.queue.len() as u64, dropped)))
    }
}

/// The configuration to run, and the jobs. It fails only if the board's own file is invalid.
/// `is_upgrade` tells that an upgrade has this program on trial.
pub fn load_at_start(path: &Path, is_upgrade: bool) -> Result<(Config, Jobs), ConfigError> {
    let board = Board::load(path)?;
    if board.config.manage.is_some() {
        recent_log::keep();
    }
    let (mut state, unavailable) = match board.state() {
        Ok(state) => (state, None),
        Err(error) => {
            log::error!("jobs: none is taken, and the board's own configuration runs: {error}");
            (State::default(), Some(error.to_string()))
        }
    };
    if matches!(state.stage, Stage::Trial(_)) {
        state.start_up();
        if let Err(error) = board.in_force(&state) {
            state.roll_back(&error.to_string());
        }
        // A trial that is not noted as begun could crash the gateway again and again.
        if let Err(error) = store::save(&board.folder, &state) {
            state.roll_back(&format!("its start cannot be stored: {error}"));
        }
    }
    let (mut config, fallback) = match board.in_force(&state) {
        Ok(config) => (config, None),
        Err(error) => {
            log::error!("the board's own configuration runs in place of the jobs': {error}");
            (without_files(&board, &state)?, Some(error.to_string()))
        }
    };
    // The other configuration may come back, so what it would have kept is kept.
    let may_go_back = matches!(state.stage, Stage::Trial(_)) || fallback.is_some();
    config.storage.is_trial = is_upgrade || may_go_back || unavailable.is_some();
    let jobs = Jobs {
        path: path.to_owned(),
        state: state.into(),
        unavailable,
        fallback: fallback.into(),
        started_on_trial: config.storage.is_trial,
        ..Jobs::default()
    };
    Ok((config, jobs))
}

/// The board's own files with the keys in force, and with the jobs' certificate if that is whole.
fn without_files(board: &Board, state: &State) -> Result<Config, ConfigError> {
    let mut state = state.clone();
    state.changes.files.clear();
    board.in_force(&state).or_else(|_| {
        state.changes = Changes::default();
        board.in_force(&state)
    })
}
