//! Finds what is wrong in a status snapshot, and says it in words with the next thing to try.
//!
//! To add a problem:
//!
//! 1. Put the fact that shows it into [`Status`], if it is not there. Nothing else is read here.
//!    `pipeline/status.rs` fills in what the logic knows, and `daemon/status.rs` the rest.
//! 2. In the file of its area, call [`Problems::error`] or [`Problems::warning`] with a new name.
//!    A new area gets a file of its own, and a line in [`find`].
//! 3. Add the name to the table of problems in `docs/status.md`.
//!
//! The page, `ampgate status`, the metrics and the health report then show or count it.

mod budget;
mod buses;
mod certificates;
mod commands;
mod consumers;
mod devices;
mod gateway;
mod home_assistant;
mod jobs;
mod local;
mod schedules;
mod site;
mod storage;
mod uplink;

use serde::{Deserialize, Serialize};

use super::Status;

/// Something that a person should look at.
#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    /// A name for programs, such as `device_offline`. It is kept for ever.
    #[serde(rename = "problem")]
    pub name: String,
    /// What is wrong, as a sentence.
    pub what: String,
    /// What to try next, as a sentence.
    pub next: String,
}

/// How urgent a problem is. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Something does not work now.
    Error,
    /// Something needs attention, but the gateway does its work.
    Warning,
}

/// The problems that have been found so far. Each file of this folder adds a method to it.
#[derive(Default)]
struct Problems(Vec<Problem>);

/// The problems that `status` shows, the worst first.
pub fn find(status: &Status) -> Vec<Problem> {
    let mut problems = Problems::default();
    problems.in_storage(status);
    problems.in_commands(status);
    status.schedules.iter().for_each(|schedule| problems.in_schedule(schedule));
    problems.in_gateway(status);
    problems.in_configuration(status);
    status.buses.iter().for_each(|bus| problems.on_bus(bus, &status.devices));
    problems.in_power(&status.power);
    status.uplink.iter().for_each(|uplink| problems.in_uplink(uplink, status));
    status.uplink.iter().for_each(|uplink| problems.in_budget(uplink));
    status.certificates.iter().for_each(|certificate| problems.in_certificate(certificate));
    status.manage.iter().for_each(|manage| problems.in_jobs(manage));
    problems.in_consumers(status);
    problems.in_home_assistant(status);
    problems.in_local(status);
    problems.in_site(status);
    problems.0.sort_by_key(|problem| problem.severity);
    problems.0
}

impl Problems {
    fn error(&mut self, name: &str, what: String, next: &str) {
        let (name, next) = (name.to_owned(), next.to_owned());
        self.0.push(Problem { severity: Severity::Error, name, what, next });
    }

    fn warning(&mut self, name: &str, what: String, next: &str) {
        let (name, next) = (name.to_owned(), next.to_owned());
        self.0.push(Problem { severity: Severity::Warning, name, what, next });
    }
}
