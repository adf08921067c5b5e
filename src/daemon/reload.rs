//! SIGHUP: the configuration is read again, and what has changed in it is applied.

use std::io;
use std::rc::Rc;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::gateway::Gateway;
use super::{fallback, systemd};
use crate::config::Config;
use crate::manage::loading;
use crate::status::ReloadStatus;

/// The signal that asks for a reload.
pub struct ReloadSignal(Signal);

impl ReloadSignal {
    /// SIGHUP is caught from this call on.
    pub fn new() -> io::Result<Self> {
        Ok(Self(signal(SignalKind::hangup())?))
    }
}

/// Reloads at each signal, and never completes. If it is dropped in the middle of a reload, the
/// gateway can still be stopped.
pub async fn on_signal(signal: Option<ReloadSignal>, gateway: &Gateway) {
    if let Some(ReloadSignal(mut hangups)) = signal {
        while hangups.recv().await.is_some() {
            systemd::reloading();
            match reload(gateway).await {
                Ok(needs_restart) => {
                    match &needs_restart[..] {
                        [] => log::info!("reloaded"),
                        keys => {
                            log::warn!("reloaded, but a restart is needed for {}", keys.join(", "))
                        }
                    }
                    gateway.reload_status.replace(ReloadStatus { needs_restart, error: None });
                }
                Err(why) => {
                    log::error!("not reloaded, so nothing has changed: {why}");
                    gateway.reload_status.borrow_mut().error = Some(why);
                }
            }
            fallback::last_data_dir::note(&gateway.jobs.path, &gateway.config());
            systemd::ready();
        }
    }
    std::future::pending().await
}

/// Returns the keys whose change needs a restart.
async fn reload(gateway: &Gateway) -> Result<Vec<String>, String> {
    let _reloading = gateway.reloading.lock().await;
    let (path, state) = (gateway.jobs.path.clone(), gateway.jobs.state.borrow().clone());
    let load = move || loading::for_reload(&path, &state);
    let loaded = spawn_blocking(load).await;
    let mut config =
        loaded.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?;
    config.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    let needs_restart = config.reconcile_with(&gateway.config());
    gateway.reconfigure(config).await;
    gateway.jobs.fallback.take();
    Ok(needs_restart)
}

/// Runs `task` with its `part` of the configuration, and starts it anew whenever a reload changes
/// that part. While the part is `None`, nothing runs. This future never completes.
pub async fn restart_on_change<T: PartialEq>(
    mut config: watch::Receiver<Rc<Config>>,
    part: fn(&Config) -> Option<T>,
    task: impl AsyncFn(&T),
) {
    loop {
        let settings = part(&config.borrow());
        let work = async {
            if let Some(settings) = &settings {
                task(settings).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            // No request is served with settings that are gone.
            biased;
            Ok(_) = config.wait_for(|config| part(config) != settings) => {}
            () = work => {}
        }
    }
}
