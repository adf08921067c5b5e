//! Jobs: signed orders from the vendor to fetch something from a gateway, or to change it.
//!
//! A job's way is the same for each kind. [`job::open`] checks its signature, [`State::admit`] that
//! it is new, and [`store`] keeps it until its one result has reached the broker. `daemon::jobs`
//! drives these steps, and `cli::job` is the vendor's end.
//!
//! | File | Job |
//! |---|---|
//! | `job` | The format of a job, and its signature |
//! | `state`, `replay_guard` | The queue, how far its first job has come, and which ids have been seen |
//! | `changes`, `loading` | The files that jobs have brought, and the configuration that results |
//! | `trust` | Whose signatures count, as jobs rotate the keys |
//! | `installer` | What the gateway and the privileged `ampgate install` tell each other |
//! | `store` | All of this on the flash |

pub mod changes;
pub mod installer;
pub mod job;
pub mod loading;
mod replay_guard;
mod state;
pub mod store;
#[cfg(any(test, fuzzing))]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod trust;

pub use state::{Stage, State, Trial};

use serde::{Deserialize, Serialize};

use crate::wire::JobResult;

/// How jobs are doing. This is printed as JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct ManageStatus {
    /// The hash of the configuration in force.
    pub configuration: String,
    /// The payloads since the start that were not taken as jobs, apart from repeats.
    pub refused: u64,
    /// The jobs that came again since the start, and were not run again.
    pub repeated: u64,
    /// The one that runs, or else the last to end. A `status` job does not count.
    pub last_job: Option<JobResult>,
    /// Why no job can be taken.
    pub unavailable: Option<String>,
    /// Why the board's own configuration runs in place of the one that jobs have brought.
    pub fallback: Option<String>,
}
