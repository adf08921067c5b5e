//! A process between the gateway and a user's program, which ends all that the program started.
//!
//! A process group would not do: a child can leave it, and a gateway that is killed signals no one.
//! The supervisor is a subreaper, so every orphan among the program's descendants becomes its child.
//! The kernel sends it SIGTERM when the gateway dies, and so does the gateway to end a program.
//!
//! It is this same executable, and shares its standard streams with the program. When all others are
//! gone, it writes a [`Report`] as the last bytes on stderr.

#![expect(clippy::disallowed_methods, reason = "the driver for programs")]

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use crate::clock;

/// The first argument of a supervisor. The gateway's id, the program and its arguments follow.
const ARGUMENT: &str = "--supervise";
/// Starts a report. The kind and a number follow.
const REPORT_MARK: &str = "\0ampgate ";
/// How long a supervisor may take to end its program.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);
/// systemd means these for the gateway, so the program must not see them.
const SYSTEMD_VARIABLES: [&str; 4] =
    ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM"];

/// What became of the program.
pub enum Report {
    Ended(ExitStatus),
    NotStarted(io::Error),
}

impl Report {
    fn encode(&self) -> String {
        match self {
            Self::Ended(status) => format!("{REPORT_MARK}status {}", status.into_raw()),
            Self::NotStarted(error) => {
                format!("{REPORT_MARK}errno {}", error.raw_os_error().unwrap_or(libc::EINVAL))
            }
        }
    }

    /// Removes the report from the end of `stderr`, which leaves the program's own words.
    pub fn take_from(stderr: &mut Vec<u8>) -> Option<Self> {
        let start = stderr.iter().rposition(|&byte| byte == 0)?;
        let report = str::from_utf8(&stderr[start..]).ok()?.strip_prefix(REPORT_MARK)?;
        let report = match report.split_once(' ')? {
            ("status", raw) => Self::Ended(ExitStatus::from_raw(raw.parse().ok()?)),
            ("errno", code) => Self::NotStarted(io::Error::from_raw_os_error(code.parse().ok()?)),
            _ => return None,
        };
        stderr.truncate(start);
        Some(report)
    }
}

/// The gateway's hold on a running supervisor. Dropping it ends the program and its children.
pub struct Supervisor {
    /// Its stdout and its stderr are pipes.
    pub process: Child,
    /// It has been told to end the program.
    is_ending: bool,
}

impl Supervisor {
    /// `describe` adds the program with its arguments, and says how to run it.
    pub fn start(describe: impl FnOnce(&mut Command)) -> io::Result<Self> {
        // This path still works after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("supervisor").arg(ARGUMENT).arg(std::process::id().to_string());
        // A signal for the gateway's group, as from a terminal, must not end it before its work is done.
        command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped());
        for variable in SYSTEMD_VARIABLES {
            command.env_remove(variable);
        }
        describe(&mut command);
        Ok(Self { process: command.spawn()?, is_ending: false })
    }

    /// Ends the program and its children, and gives them a moment to go.
    pub async fn end(&mut self) {
        self.signal();
        let _ = tokio::time::timeout(KILL_TIMEOUT, self.process.wait()).await;
    }

    fn signal(&mut self) {
        self.is_ending = true;
        // There is an id only until it has been waited for, so the id cannot be another's.
        if let Some(id) = self.process.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = process::kill_process(id, Signal::TERM);
        }
    }
}

impl Drop for Supervisor {
    /// Only a stop or a reload drops one whose program runs. It blocks here, so that no program
    /// outlives the gateway.
    fn drop(&mut self) {
        if !self.is_ending {
            self.signal();
            let deadline = clock::now() + KILL_TIMEOUT;
            while matches!(self.process.try_wait(), Ok(None)) && clock::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

/// Does a supervisor's work, if this process was started as one.
pub fn run_if_asked() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next()? != ARGUMENT {
        return None;
    }
    let gateway = Pid::from_raw(arguments.next()?.to_str()?.parse::<u32>().ok()?.try_into().ok()?)?;
    let (program, arguments) = (arguments.next()?, arguments.collect());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let ended = runtime.and_then(|it| it.block_on(supervise(gateway, program, arguments)));
    kill_descendants();
    let report = ended.map_or_else(Report::NotStarted, Report::Ended);
    // The gateway may be gone.
    let _ = io::stderr().write_all(report.encode().as_bytes());
    Some(ExitCode::SUCCESS)
}

/// Runs the program until it ends or is to be ended.
async fn supervise(
    gateway: Pid,
    program: OsString,
    arguments: Vec<OsString>,
) -> io::Result<ExitStatus> {
    let mut stop = signal(SignalKind::terminate())?;
    // A reload's signal may be sent to every process of this executable.
    let _reload = signal(SignalKind::hangup())?;
    process::set_child_subreaper(Some(process::getpid()))?;
    process::set_parent_process_death_signal(Some(Signal::TERM))?;
    if process::getppid() != Some(gateway) {
        return Err(rustix::io::Errno::SRCH.into());
    }
    // In a group of its own, a script's `kill 0` spares the supervisor.
    let mut child = Command::new(program).args(arguments).process_group(0).spawn()?;
    tokio::select! {
        status = child.wait() => return status,
        _ = stop.recv() => {}
    }
    // The program has not been waited for, so its id cannot be another's.
    if let Some(group) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
        let _ = process::kill_process_group(group, Signal::KILL);
    }
    let _ = child.start_kill();
    child.wait().await
}

/// Kills one generation after another, as each becomes ours when its parents die. A process that
/// has become another user's is out of reach.
fn kill_descendants() {
    // It fails when no child is left, which spares most programs the search.
    while process::wait(WaitOptions::NOHANG).is_ok() {
        let mut killed = children();
        killed.retain(|&child| process::kill_process(child, Signal::KILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for child in killed {
            let _ = process::waitpid(Some(child), WaitOptions::empty());
        }
    }
}

/// The processes whose parent is this one.
fn children() -> Vec<Pid> {
    let own_id = std::process::id().to_string();
    let child = |entry: std::fs::DirEntry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent's id follow the name, which is in brackets and may hold anything.
        let fields = stat.rsplit(|&byte| byte == b')').next()?;
        let parent = str::from_utf8(fields).ok()?.split_whitespace().nth(1)?;
        (parent == own_id).then_some(id)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
