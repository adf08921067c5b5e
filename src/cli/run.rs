//! `ampgate run`

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::logging::Log;
use super::{ConfigFile, Failure, block_on};
use crate::daemon::{self, Exit, fallback};

pub fn run(args: &ConfigFile, log: &Log) -> Result<(), Failure> {
    // An upgrade may replace the file, and the kernel then gives no usable path.
    let program = std::env::current_exe();
    let is_upgrade = std::env::var_os("AMPGATE_TRIAL").is_some();
    let (config, jobs) = match daemon::load_at_start(&args.config, is_upgrade) {
        Ok(loaded) => loaded,
        Err(invalid) => {
            if let Err(error) = block_on(fallback::undo_leases(&args.config)) {
                log::warn!("open leases cannot be undone: {error}");
            }
            return Err(invalid.into());
        }
    };
    let mut exit = Exit::Stop;
    block_on(async {
        let reloads = daemon::ReloadSignal::new()?;
        let stop = daemon::stop_signal()?;
        match fallback::undo_leases_left_behind(&args.config, &config).await {
            Ok(()) => fallback::last_data_dir::note(&args.config, &config),
            // The note stays, so the next start tries again.
            Err(error) => log::error!("leases in the last data folder cannot be undone: {error}"),
        }
        exit = daemon::run(&config, jobs, Some(reloads), stop).await?;
        Ok(())
    })?;
    if exit == Exit::Restart {
        log.drain();
        // The process keeps its id, so this needs nothing of whoever has started it.
        let error = Command::new(program?).args(std::env::args_os().skip(1)).exec();
        return Err(io::Error::other(format!("cannot restart for a job: {error}")).into());
    }
    Ok(())
}
