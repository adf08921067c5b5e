//! `ampgate run`

use super::{ConfigFile, Failure, block_on};
use crate::config::Config;
use crate::daemon;

pub fn run(args: &ConfigFile) -> Result<(), Failure> {
    let config = Config::load(&args.config)?;
    block_on(async {
        daemon::survive_hangups()?;
        daemon::run(&config, daemon::stop_signal()?).await
    })
}
