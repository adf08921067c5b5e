//! Runs a new configuration or certificate on trial, and keeps it or rolls it back.
//!
//! A trial begins as a reload, so the buses are read throughout and a held set-point stays. Only a
//! key that a reload cannot apply makes it a restart.

use std::time::Duration;

use super::queue::Ending;
use super::{Failure, Worker};
use crate::clock;
use crate::config::{CertificateFile, Config};
use crate::field::monitor::DeviceState;
use crate::manage::{Stage, Trial, loading};
use crate::status::{ReloadStatus, Status};
use crate::wire::{JobResult, JobState};

const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// A trial fails on one of these problems, unless it was open before.
const FATAL_PROBLEMS: [&str; 5] =
    ["storage_failing", "not_listening", "no_majority", "topic_refused", "subscription_refused"];

impl Worker<'_> {
    /// Tries `trial.changes` for at least `shortest`, or half of `manage.trial` if that is less.
    pub(super) async fn try_out(
        &self,
        id: u64,
        mut trial: Trial,
        shortest: Duration,
    ) -> Result<Ending, Failure> {
        let (path, mut state) = (self.jobs.path.clone(), self.jobs.state.borrow().clone());
        state.changes = trial.changes.clone();
        let load = move |_: &_| Ok(loading::for_reload(&path, &state)?);
        let mut next = self.on_disk(load).await?;
        let before = self.gateway.config();
        let url = |config: &Config| config.uplink.as_ref().map(|it| it.broker.url.to_string());
        let detail = match url(&next) {
            Some(new) if url(&before).as_ref() != Some(&new) => {
                format!("its trial begins; if it passes, the result goes to {new}")
            }
            _ => "its trial begins".to_owned(),
        };
        self.report_progress(id, &trial.kind, &detail).await;

        let longest = before.manage.as_ref().ok_or("[manage] has been removed")?.trial;
        trial.longest_ms = longest.as_millis() as u64;
        trial.shortest_ms = shortest.min(longest / 2).as_millis() as u64;
        let status = self.gateway.status();
        trial.known_problems = status.problems.iter().map(|it| it.name.clone()).collect();
        let route = |config: &Config| config.uplink.clone().map(|it| (it.broker, it.prefix));
        trial.changes_uplink = route(&before) != route(&next);
        trial.changed_devices = changed_devices(&status, &before, &next);

        let reloading = self.gateway.reloading.lock().await;
        let before = self.gateway.config();
        trial.awaits_restart = !next.reconcile_with(&before).is_empty();
        let stage = Stage::Trial(trial.clone().into());
        self.commit(Vec::new(), &mut |state| state.stage = stage.clone()).await?;
        if trial.awaits_restart {
            return Ok(Ending::Restart);
        }
        self.gateway.pipeline.update(|pipeline| pipeline.set_trial(true));
        self.gateway.reconfigure(next).await;
        drop(reloading);
        let verdict = self.watch(id, &trial).await;
        Ok(self.end_trial(id, &trial, verdict, Some(&before)).await)
    }

    /// Goes on with a trial that has begun with this run.
    pub(super) async fn resume_trial(&self, id: u64, trial: &Trial) -> Ending {
        let verdict = self.watch(id, trial).await;
        self.end_trial(id, trial, verdict, None).await
    }

    /// Waits until the trial has passed, or says why its time ran out.
    async fn watch(&self, id: u64, trial: &Trial) -> Result<(), String> {
        let started = clock::now();
        let [shortest, longest] = [trial.shortest_ms, trial.longest_ms].map(Duration::from_millis);
        let note = JobResult::new(id, &trial.kind, JobState::Running, "on trial");
        self.jobs.running.replace(Some(note.clone()));
        let has_published =
            tokio::time::timeout(longest, self.test_link(trial, &note)).await.is_ok();
        self.gateway.pipeline.update(|it| it.hear_own_results(false, &self.gateway.config()));
        if has_published {
            clock::sleep_until(Some(started + shortest)).await;
        }
        loop {
            let hears_jobs = self.gateway.pipeline.borrow().hears_jobs();
            match obstacle(&self.gateway.status(), trial, has_published && hears_jobs) {
                None => return Ok(()),
                Some(why) if clock::now() >= started + longest => return Err(why),
                Some(_) => tokio::time::sleep(CHECK_PERIOD).await,
            }
        }
    }

    /// Completes when `note` has got through with the new settings. A broker of MQTT 3.1.1 also
    /// acknowledges what its rules drop, so there the note must come back to us.
    async fn test_link(&self, trial: &Trial, note: &JobResult) {
        let pipeline = &self.gateway.pipeline;
        let version = pipeline.until(|it| it.mqtt_version()).await;
        if version != "3.1.1" || !trial.changes_uplink {
            return self.publish(note.encode(), false).await;
        }
        pipeline.update(|it| it.hear_own_results(true, &self.gateway.config()));
        pipeline.until(|it| it.own_results_heard()).await;
        self.publish(note.encode(), false).await;
        pipeline.until(|it| it.own_results_heard().filter(|&count| count > 0)).await;
    }

    /// Stores the result, and leaves the gateway with what is then in force. `before` is the
    /// configuration to go back to, if this run has had it.
    async fn end_trial(
        &self,
        id: u64,
        trial: &Trial,
        verdict: Result<(), String>,
        before: Option<&Config>,
    ) -> Ending {
        let _reloading = self.gateway.reloading.lock().await;
        let mut kept = Config::clone(&self.gateway.config());
        let passed = self.result(id, &trial.kind, JobState::Succeeded, &describe(trial, &kept));
        let verdict = match verdict {
            Ok(()) => (self.commit(Vec::new(), &mut |state| state.finish(passed.clone())).await)
                .map_err(|error| format!("it cannot be stored: {error}")),
            failed => failed,
        };
        let Err(why) = verdict else {
            if let (Some(manage), Some((_, rotation))) = (&mut kept.manage, &trial.rotation) {
                manage.keys.clone_from(&rotation.keys);
                self.tell_installer_of_rotation().await;
            }
            self.gateway.reload_status.replace(ReloadStatus::default());
            if self.jobs.started_on_trial {
                return Ending::Restart;
            }
            return self.leave_trial_with(kept).await;
        };
        let ending = match before {
            Some(before) => self.leave_trial_with(before.clone()).await,
            None => Ending::Restart,
        };
        let failed = self.result(id, &trial.kind, JobState::Failed, &format!("rolled back: {why}"));
        if matches!(ending, Ending::Restart) {
            // If this is not stored, the start rolls back all the same, with other words.
            let _ = self.commit(Vec::new(), &mut |state| state.finish(failed.clone())).await;
        } else {
            self.commit_when_possible(&mut |state| state.finish(failed.clone())).await;
        }
        ending
    }

    async fn leave_trial_with(&self, mut config: Config) -> Ending {
        if !config.reconcile_with(&self.gateway.config()).is_empty() {
            return Ending::Restart;
        }
        self.gateway.pipeline.update(|pipeline| pipeline.set_trial(self.jobs.started_on_trial));
        self.gateway.reconfigure(config).await;
        Ending::Tried
    }
}

/// What a trial that has passed leaves in force.
fn describe(trial: &Trial, config: &Config) -> String {
    let certificate = config.certificates.iter().find(|it| it.key == "uplink.cert_file");
    match certificate.filter(|_| trial.kind == "certificate").and_then(CertificateFile::expiry) {
        Some(expiry) => format!("the certificate is valid until {}", crate::tls::date(expiry)),
        None if trial.unused_files.is_empty() => {
            format!("the configuration {} is in force", config.hash)
        }
        None => {
            let unused = trial.unused_files.join(", ");
            format!("the configuration {} is in force, but it does not name {unused}", config.hash)
        }
    }
}

/// The devices that answer now, and that `next` keeps but reads in another way.
fn changed_devices(status: &Status, before: &Config, next: &Config) -> Vec<String> {
    let mut names = Vec::new();
    for (bus, device) in before.devices_on_buses() {
        let is_changed = next.devices_on_buses().any(|(new_bus, new)| {
            new.name == device.name && (new_bus != bus || !new.is_read_like(device))
        });
        if is_changed && is_online(status, &device.name) {
            names.push(device.name.clone());
        }
    }
    names
}

fn is_online(status: &Status, name: &str) -> bool {
    status.devices.iter().any(|it| it.name == name && it.state == DeviceState::Online)
}

/// What keeps the trial from passing now.
fn obstacle(status: &Status, trial: &Trial, reaches_broker: bool) -> Option<String> {
    let uplink = status.uplink.as_ref()?;
    if !uplink.connected {
        let why = uplink.last_error.as_deref().unwrap_or("no answer");
        return Some(format!("it does not reach the broker {}: {why}", uplink.url));
    }
    let is_new = |name: &String| !trial.known_problems.contains(name);
    let mut problems = status.problems.iter();
    if let Some(problem) =
        problems.find(|it| FATAL_PROBLEMS.contains(&&*it.name) && is_new(&it.name))
    {
        return Some(problem.what.clone());
    }
    if !reaches_broker {
        let is_old = uplink.mqtt_version.as_deref() == Some("3.1.1");
        let hint =
            if is_old { ", or does not let the gateway read its own job/result" } else { "" };
        return Some(format!("the broker {} does not allow the topics of jobs{hint}", uplink.url));
    }
    let silent = trial.changed_devices.iter().find(|name| !is_online(status, name))?;
    Some(format!("the device {silent} no longer answers"))
}
