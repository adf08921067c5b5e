//! Problems of the jobs that manage the gateway.

use super::Problems;
use crate::manage::ManageStatus;

impl Problems {
    pub(super) fn in_jobs(&mut self, manage: &ManageStatus) {
        if let Some(why) = &manage.unavailable {
            self.error(
                "jobs_unavailable",
                format!("No job is taken, and the board's own configuration runs: {why}."),
                "Restore that folder, or remove it to forget all jobs, and restart the gateway.",
            );
        }
        // The lines after the first quote the file.
        if let Some(why) = manage.fallback.as_ref().and_then(|why| why.lines().next()) {
            self.error(
                "job_configuration_unusable",
                format!("The board's own configuration runs in place of the one from jobs: {why}."),
                "Send a whole configuration, with `ampgate job … config --replace`.",
            );
        }
    }
}
