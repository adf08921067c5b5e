//! The command line: one file a subcommand.

#![expect(clippy::disallowed_methods, reason = "the commands are drivers")]

mod audit;
mod broker_args;
mod check;
mod dead;
mod decode;
mod demo;
mod doctor;
mod hash_password;
mod history;
#[cfg(feature = "fleet")]
mod ingest;
mod init;
mod install;
#[cfg(feature = "fleet")]
mod job;
mod line;
mod log_queue;
mod logging;
mod output;
mod profiles;
mod read;
mod record;
mod replay;
mod run;
mod schedule;
mod set;
mod sim;
mod status;
mod sub;
mod subs;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Parser, Subcommand};

use self::logging::Log;
use crate::daemon::admin;
use crate::profile::LoadError;
use crate::source::ConfigError;
use crate::{config, model};

/// A telemetry gateway for home-storage inverters: serial and CAN in, batched protobuf over MQTT out
#[derive(Parser)]
#[command(
    name = "ampgate",
    version,
    after_help = "New here? Try `ampgate demo`. RUST_LOG=debug says more."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Run(ConfigFile),
    /// Run the gateway with simulated devices and an embedded broker, and print what arrives there
    Demo(demo::Args),
    /// Write a commented configuration
    Init(init::Args),
    /// Validate the configuration, touching no device, and print where each message goes
    Check(check::Args),
    /// Show how the running gateway is doing
    Status(status::Args),
    /// Print or export the readings that the spool holds, whether or not the gateway runs
    History(history::Args),
    /// Set points of a device for a while, or release them, through the running gateway
    Set(set::Args),
    /// Show, replace or cancel a device's schedule, through the running gateway
    Schedule(schedule::Args),
    /// Print the running gateway's commands and their results
    Audit(audit::Args),
    /// List, show, replay or purge the running gateway's dead letters
    Dead(dead::Args),
    /// Subscribe at a broker and print the readings; repeats are dropped and gaps reported
    Sub(sub::Args),
    /// Store a fleet's readings in PostgreSQL, each once
    #[cfg(feature = "fleet")]
    Ingest(ingest::Args),
    /// Send a signed job to gateways, and wait for the results
    #[cfg(feature = "fleet")]
    Job(Box<job::Args>),
    /// Install the update that the gateway has downloaded; systemd runs this as root
    Install(ConfigFile),
    /// Show the subscriptions at the site's local MQTT endpoints
    Subs(subs::Args),
    /// Read a password from standard input, and print its hash for a `[[local.user]]`
    HashPassword,
    /// Decode saved payloads
    Decode(decode::Args),
    /// Read a device once
    Read(read::Args),
    /// Save a bus's traffic, for `replay`
    Record(record::Args),
    /// Find out why a bus is silent; it never writes to a device
    Doctor(doctor::Args),
    /// Decode a CAN log or a file of raw serial bytes, with no hardware
    Replay(replay::Args),
    /// Play devices on a new pseudo-terminal, a serial port or a TCP port
    Sim(sim::Args),
    /// List the built-in profiles, print one, or make one of a register table
    Profiles(profiles::Args),
}

#[derive(clap::Args)]
struct ConfigFile {
    /// The configuration file
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_PATH, global = true)]
    config: PathBuf,
}

impl ConfigFile {
    /// Asks the gateway that runs with this file.
    fn ask<T: serde::de::DeserializeOwned>(&self, request: &admin::Request) -> Result<T, Failure> {
        self.ask_slow(request, Duration::ZERO)
    }

    /// The same, for a request that is known to take up to `longest`.
    fn ask_slow<T: serde::de::DeserializeOwned>(
        &self,
        request: &admin::Request,
        longest: Duration,
    ) -> Result<T, Failure> {
        const TIMEOUT: Duration = Duration::from_secs(30);
        let reply =
            admin::ask(&config::data_dir(&self.config)?, request, longest.saturating_add(TIMEOUT))?;
        Ok(serde_json::from_value(reply).map_err(io::Error::from)?)
    }
}

/// Why a subcommand failed, which decides the exit status.
#[derive(Debug, thiserror::Error)]
enum Failure {
    /// Bad usage or configuration: exit status 2.
    #[error("{0}")]
    Usage(String),
    /// A failure at run time: exit status 1.
    #[error(transparent)]
    Run(#[from] io::Error),
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl From<LoadError> for Failure {
    fn from(error: LoadError) -> Self {
        Self::Usage(error.to_string())
    }
}

/// The command line's definition.
#[must_use]
pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

/// The `ampgate` program.
#[must_use]
pub fn main() -> ExitCode {
    if let Some(code) = crate::supervisor::run_if_asked() {
        return code;
    }
    keep_one_heap();
    let command = Cli::try_parse().unwrap_or_else(|error| without_value(error).exit()).command;
    let mut log = match command {
        Command::Run(_) => match Log::queued() {
            Ok(log) => log,
            Err(error) => return fail(&mut Log::direct("info"), &error.into()),
        },
        // The demo's own lines tell its story.
        Command::Demo(_) => Log::direct("warn"),
        _ => Log::direct("info"),
    };
    let outcome = match command {
        Command::Run(args) => run::run(&args, &log),
        Command::Demo(args) => demo::run(&args),
        Command::Init(args) => init::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Status(args) => status::run(&args),
        Command::History(args) => history::run(&args),
        Command::Set(args) => set::run(&args),
        Command::Schedule(args) => schedule::run(&args),
        Command::Audit(args) => audit::run(&args),
        Command::Dead(args) => dead::run(&args),
        Command::Sub(args) => sub::run(&args),
        #[cfg(feature = "fleet")]
        Command::Ingest(args) => ingest::run(&args),
        #[cfg(feature = "fleet")]
        Command::Job(args) => job::run(&args),
        Command::Install(args) => install::run(&args),
        Command::Subs(args) => subs::run(&args),
        Command::HashPassword => hash_password::run(),
        Command::Decode(args) => decode::run(&args),
        Command::Read(args) => read::run(&args),
        Command::Record(args) => record::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Sim(args) => sim::run(&args),
        Command::Profiles(args) => profiles::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading, `head` for one, has seen enough.
        Err(Failure::Run(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(failure) => fail(&mut log, &failure),
    }
}

fn fail(log: &mut Log, failure: &Failure) -> ExitCode {
    log.fatal(failure);
    ExitCode::from(if matches!(failure, Failure::Usage(_)) { 2 } else { 1 })
}

/// clap repeats a value that it has refused, and that may be a password or a URL with one. A
/// parser's own message says what is wrong, and quotes the value where that is safe.
fn without_value(mut error: clap::Error) -> clap::Error {
    let is_option = |argument: &ContextValue| argument.to_string().starts_with('-');
    let repeated = match error.kind() {
        ErrorKind::ValueValidation | ErrorKind::TooManyValues => ContextKind::InvalidValue,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        ErrorKind::UnknownArgument
            if !error.get(ContextKind::InvalidArg).is_some_and(is_option) =>
        {
            ContextKind::InvalidArg
        }
        _ => return error,
    };
    error.insert(repeated, ContextValue::String("…".into()));
    error
}

/// glibc gives threads heaps of their own, and each keeps what it has once held. Work that borrows a
/// thread, as a reload does, would fill one after another.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "no crate of ours wraps mallopt"))]
fn keep_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two integers, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Runs `work` on the one thread that does all of it.
fn block_on(work: impl Future<Output = io::Result<()>>) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A name look-up cannot be cancelled, and is not worth waiting for.
    runtime.shutdown_background();
    Ok(outcome?)
}

/// The future completes at a stop signal, or when `duration` has passed.
fn stop_after(duration: Option<Duration>) -> io::Result<impl Future<Output = ()>> {
    let signal = crate::daemon::stop_signal()?;
    let end = duration.map(|duration| crate::clock::now() + duration);
    Ok(async move {
        tokio::select! {
            () = signal => {}
            () = crate::clock::sleep_until(end) => {}
        }
    })
}

/// A time such as `90s` or `5m`; a bare number is seconds.
fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = model::parse_duration(text).or_else(|| model::parse_duration(&format!("{text}s")));
    parsed.ok_or_else(|| {
        "expected a time with its unit in small letters, such as 500ms, 30s or 5m".to_owned()
    })
}

/// Names the file in an error about it.
fn in_file(path: &std::path::Path, error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{}: {error}", path.display()))
}
