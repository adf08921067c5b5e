//! Decides at each start which configuration runs.

use std::path::Path;

use super::Jobs;
use crate::config::Config;
use crate::manage::changes::Changes;
use crate::manage::loading::Board;
use crate::manage::{Stage, State, store};
use crate::observe::recent_log;
use crate::source::ConfigError;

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
