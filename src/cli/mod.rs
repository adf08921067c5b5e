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
#[expect(clippy::large_enum_variant, reason = "a process has one")]
enum Command {
    /// Run the gateway
    Run(ConfigFile),
    #[command(flatten)]
    Tool(Tool),
}

// Only the chosen command's options are built, which spares the gateway's memory. A doc comment on
// a struct of options would then replace its command's description, so those have plain comments.
#[derive(Subcommand)]
#[command(defer = true)]
enum Tool {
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
        Command::Tool(Tool::Demo(_)) => Log::direct("warn"),
        Command::Tool(_) => Log::direct("info"),
    };
    let outcome = match command {
        Command::Run(args) => run::run(&args, &log),
        Command::Tool(tool) => run_tool(tool),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading, `head` for one, has seen enough.
        Err(Failure::Run(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(failure) => fail(&mut log, &failure),
    }
}

/// The tools need much stack. In `main`, the gateway would keep that memory for as long as it runs.
#[inline(never)]
fn run_tool(tool: Tool) -> Result<(), Failure> {
    match tool {
        Tool::Demo(args) => demo::run(&args),
        Tool::Init(args) => init::run(&args),
        Tool::Check(args) => check::run(&args),
        Tool::Status(args) => status::run(&args),
        Tool::History(args) => history::run(&args),
        Tool::Set(args) => set::run(&args),
        Tool::Schedule(args) => schedule::run(&args),
        Tool::Audit(args) => audit::run(&args),
        Tool::Dead(args) => dead::run(&args),
        Tool::Sub(args) => sub::run(&args),
        #[cfg(feature = "fleet")]
        Tool::Ingest(args) => ingest::run(&args),
        #[cfg(feature = "fleet")]
        Tool::Job(args) => job::run(&args),
        Tool::Install(args) => install::run(&args),
        Tool::Subs(args) => subs::run(&args),
        Tool::HashPassword => hash_password::run(),
        Tool::Decode(args) => decode::run(&args),
        Tool::Read(args) => read::run(&args),
        Tool::Record(args) => record::run(&args),
        Tool::Doctor(args) => doctor::run(&args),
        Tool::Replay(args) => replay::run(&args),
        Tool::Sim(args) => sim::run(&args),
        Tool::Profiles(args) => profiles::run(&args),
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
    // The gateway's future is large, and would otherwise leave a copy of itself on the stack.
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, Box::pin(work));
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

#[cfg(test)]
mod tests {
    #[test]
    fn building_a_command_s_options_leaves_its_description() {
        let descriptions = |command: &clap::Command| -> Vec<_> {
            let own = command.get_subcommands().filter(|it| it.get_name() != "help");
            own.map(|it| (it.get_about().cloned(), it.get_long_about().cloned())).collect()
        };
        let mut command = super::command();
        let before = descriptions(&command);
        command.build();
        assert_eq!(descriptions(&command), before);
    }
}
