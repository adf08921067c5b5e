//! The running gateway: joins the I/O to the [`Pipeline`](crate::pipeline::Pipeline), which has all
//! the logic of a message's way and does no I/O itself.
//!
//! [`run`] is the main loop. It and every task run on one thread. Disk jobs, the printing of log
//! lines and slow work such as checking a password run on others.
//!
//! | Module | What it does |
//! |---|---|
//! | `gateway` | Owns the parts, and starts, reconfigures and stops them |
//! | `handle` | Shares the pipeline between the tasks |
//! | `buses`, `intake` | Read the devices, and hand their messages to the pipeline |
//! | `drivers` | Does what the pipeline asks of the disk, the uplink, the buses and the consumers |
//! | `site`, `home`, `local_publisher` | Join the local endpoint, other gateways and Home Assistant |
//! | `admin`, `status`, `health`, `systemd` | Tell people and programs how the gateway is doing |
//! | `jobs`, `stored_jobs` | Carry out the vendor's signed jobs, and read what they have left |
//! | `fallback`, `held_copies` | Finish what the last run left open |

pub mod admin;
mod buses;
mod commands;
pub mod drivers;
pub mod fallback;
mod gateway;
mod handle;
mod health;
mod held_copies;
pub mod home;
pub mod intake;
mod jobs;
mod journal;
mod local_publisher;
mod reload;
mod signals;
#[cfg(test)]
mod simulation;
mod site;
mod status;
mod stored_jobs;
mod systemd;

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::time::Duration;

pub use health::Health;
pub use reload::ReloadSignal;
pub use signals::stop_signal;
pub use stored_jobs::{Jobs, load_at_start};

use self::drivers::Drivers;
use self::gateway::Gateway;
use crate::clock;
use crate::config::Config;
use crate::model::{RunId, earliest};
use crate::pipeline::{Counts, Start};
use crate::storage::Area;
use crate::storage::workers::{Folder, Workers};

/// How long a stop waits for devices to take their safe values.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// A process that has just been killed may hold its lock for a moment longer.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// What is to follow a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Stop,
    /// A job has changed what only a start can apply.
    Restart,
}

/// Runs the gateway, inside a `LocalSet`, until `stop` completes or a job needs a restart, and the
/// shutdown is done.
pub async fn run(
    config: &Config,
    jobs: Jobs,
    reloads: Option<ReloadSignal>,
    stop: impl Future<Output = ()>,
) -> io::Result<Exit> {
    let folder = lock_folder(&config.gateway.data_dir).await?;
    let start = begin_run(config)?;
    let run = start.run;
    if config.uplink.is_none() && config.consumers.is_empty() && config.storage.keep.is_zero() {
        log::warn!(
            "there is no [uplink] or [[consumer]], and storage.keep is 0s, so messages are not kept"
        );
    }
    let workers = Workers::spawn(&folder)?;
    let mut timer = clock::Timer::new()?;
    let gateway = Gateway::start(config, jobs, start, workers.folders.clone());
    let pipeline = &gateway.pipeline;
    let mut drivers = Drivers::new(run, &gateway, workers);
    let (ip_counter, exit) = (drivers.ip_counter.clone(), Cell::new(Exit::Stop));
    // This future never completes. The loop below ends when the pipeline says that it has stopped.
    let mut lifecycle = std::pin::pin!(async {
        let mut stop = std::pin::pin!(stop);
        tokio::select! {
            () = &mut stop => {}
            () = jobs::serve(&gateway, ip_counter) => exit.set(Exit::Restart),
            () = reload::on_signal(reloads, &gateway) => {}
            () = health::report(&gateway) => {}
            () = held_copies::recover(&gateway.config, pipeline, &gateway.folders) => {}
        }
        if exit.get() == Exit::Restart {
            log::info!("restarting, to apply what a reload cannot");
            systemd::reloading();
        } else {
            systemd::stopping();
        }
        let stop_instead = async {
            if exit.get() == Exit::Restart {
                stop.await;
                exit.set(Exit::Stop);
            }
        };
        tokio::join!(gateway.stop(), stop_instead);
        std::future::pending::<()>().await;
    });
    let mut services = tokio::task::JoinSet::new();
    services.spawn_local(admin::serve(config.gateway.data_dir.clone(), gateway.clone()));
    services.spawn_local(gateway.clone().serve_http());
    services.spawn_local(fallback::port_files::resolve_for_orphans(pipeline.clone()));
    let mut watchdog = systemd::Watchdog::new();
    systemd::ready();
    while let now = clock::now()
        && drivers.serve(now)
    {
        pipeline.notify_polled();
        let wanted = pipeline.borrow().deadline();
        watchdog.pipeline_ran(wanted, now);
        let deadline = earliest([wanted, watchdog.deadline()]);
        tokio::select! {
            () = pipeline.changed() => {}
            () = drivers.ip_counter.changed() => {}
            Some(done) = drivers.workers.done() => pipeline.borrow_mut().handle_done(done, clock::now()),
            slept = timer.sleep_until(deadline) => slept?,
            () = &mut lifecycle => {}
        }
    }
    drivers.finish().await;
    if let Some(site) = gateway.site.get() {
        site.finish().await;
    }
    log_totals(config, pipeline.borrow().counts());
    Ok(exit.get())
}

fn begin_run(config: &Config) -> io::Result<Start> {
    let run = RunId(clock::random()?);
    log::info!("gateway {} starts the run {run}", config.gateway.id);
    config.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    // A reading fails only if the process is preempted in the middle of it.
    let anchor = loop {
        if let Some(anchor) = clock::anchor(config.gateway.clock_trusted) {
            break anchor;
        }
    };
    if !anchor.trusted {
        log::info!("the clock is not synchronised; times are marked untrusted until it is");
    }
    Ok(Start { run, boot: clock::boot_id()?, anchor, now: clock::now() })
}

fn log_totals(config: &Config, counts: Counts) {
    let Counts { delivered, queued, lost, unprotected, .. } = counts;
    log::debug!("{counts:?}");
    let upstream = config.uplink.as_ref().map_or(String::new(), |_| {
        format!("delivered: {delivered}, not delivered: {queued}, given up: {lost}, ")
    });
    log::info!("stopped; messages {upstream}not written to the spool: {unprotected}");
}

/// Locks the data folder. This fails only if another process has it. Whatever else is wrong with
/// the folder, the gateway runs, and the spool keeps trying.
async fn lock_folder(data_dir: &Path) -> io::Result<Folder> {
    let folder = Folder::new(data_dir, Area::Spool);
    let deadline = clock::now() + LOCK_TIMEOUT;
    while let Err(error) = folder.lock()
        && error.kind() == io::ErrorKind::ResourceBusy
    {
        if clock::now() >= deadline {
            return Err(error);
        }
        tokio::time::sleep(LOCK_TIMEOUT / 25).await;
    }
    Ok(folder)
}
