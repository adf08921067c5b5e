//! Runs the program of an `exec://` port under a supervisor, and feeds its output to a protocol.

use std::convert::Infallible;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::process::{ChildStderr, ChildStdout};

use crate::clock;
use crate::field::{BusProtocol, Sink, Traffic};
use crate::model::Uptime;
use crate::observe::{Throttle, printable};
use crate::supervisor::{Report, Supervisor};

/// Output is taken no faster than 5,000 lines and 1 MB a second. A faster program waits at its
/// pipe, so it loses nothing and cannot starve the other buses.
const LINE_TIME: Duration = Duration::from_micros(200);
const BYTE_TIME: Duration = Duration::from_micros(1);
/// A pause that is shorter than this is put off, since the timer is too coarse for it.
const LEAST_PAUSE: Duration = Duration::from_millis(10);
/// The last words on stderr say most about a failure. The supervisor's report is among these bytes.
const STDERR_BYTES: usize = 260;
/// A process that cannot be killed may hold the pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

/// A running program. Dropping it ends the program and its children.
pub struct Program {
    supervisor: Supervisor,
    name: String,
    stdout: ChildStdout,
    stderr: ChildStderr,
    /// It has ended with the status 0.
    pub has_succeeded: bool,
}

impl Program {
    /// It runs in its own folder, with no arguments and no input.
    pub fn start(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let name = path.display().to_string();
        let metadata = path.metadata().map_err(|error| {
            let hint =
                if name.contains([' ', '?']) { "; for arguments, write a script" } else { "" };
            io::Error::new(error.kind(), format!("{error}{hint}"))
        })?;
        if !metadata.is_file() || metadata.permissions().mode() & 0o111 == 0 {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "it is no executable file",
            ));
        }
        let mut supervisor = Supervisor::start(|command| {
            command.arg(&path).current_dir(path.parent().unwrap_or(&path)).stdin(Stdio::null());
            // Python would otherwise keep its lines until it has 8 KiB of them.
            command.env("PYTHONUNBUFFERED", "1");
        })?;
        let pipes = supervisor.process.stdout.take().zip(supervisor.process.stderr.take());
        let (stdout, stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { supervisor, name, stdout, stderr, has_succeeded: false })
    }

    /// Runs `protocol` until the program ends or hangs, and returns what became of it.
    pub async fn serve(
        &mut self,
        protocol: &mut dyn BusProtocol,
        sink: &mut dyn Sink,
    ) -> io::Result<Infallible> {
        let mut errors = Vec::new();
        let outcome = {
            let mut stderr = std::pin::pin!(log_errors(&mut self.stderr, &self.name, &mut errors));
            let mut stdout = std::pin::pin!(feed(&mut self.stdout, protocol, sink));
            tokio::select! {
                outcome = &mut stdout => {
                    if outcome.is_ok() {
                        let _ = tokio::time::timeout(LAST_OUTPUT, stderr).await;
                    }
                    outcome
                }
                () = &mut stderr => stdout.await,
            }
        };
        self.supervisor.end().await;
        outcome?;
        let what = match Report::take_from(&mut errors) {
            Some(Report::NotStarted(error)) if error.kind() == io::ErrorKind::NotFound => {
                "its interpreter is not found; check its #! line, and that its lines end without CR"
                    .into()
            }
            Some(Report::NotStarted(error)) => format!("it cannot be started: {error}"),
            Some(Report::Ended(status)) => {
                self.has_succeeded = status.success();
                format!("the program has ended with {status}")
            }
            None => "the program has ended".into(),
        };
        let words = last_line(&errors).map(|line| format!(", after it said: {line}"));
        Err(io::Error::other(what + &words.unwrap_or_default()))
    }
}

/// Ends without an error when the output does.
async fn feed(
    stdout: &mut ChildStdout,
    protocol: &mut dyn BusProtocol,
    sink: &mut dyn Sink,
) -> io::Result<()> {
    let (mut buffer, mut not_before) = ([0; 1024], Uptime::ZERO);
    protocol.handle_open();
    protocol.poll_transmit(clock::now(), sink);
    while !protocol.seems_dead() {
        tokio::select! {
            // A line that has arrived counts, even if we were too busy to see it in time.
            biased;
            read = stdout.read(&mut buffer) => {
                let (bytes, now) = (&buffer[..read?], clock::now());
                if bytes.is_empty() {
                    // The last line may lack its end.
                    protocol.handle_bytes(b"\n", now, sink);
                    return Ok(());
                }
                sink.traffic(Traffic::Received(bytes));
                protocol.handle_bytes(bytes, now, sink);
                protocol.poll_transmit(now, sink);
                let lines = bytes.split(|&byte| byte == b'\n').count() as u32 - 1;
                pace(&mut not_before, (LINE_TIME * lines).max(BYTE_TIME * bytes.len() as u32)).await;
            }
            () = clock::sleep_until(protocol.deadline()) => {
                protocol.poll_transmit(clock::now(), sink);
            }
        }
    }
    Err(io::Error::new(
        io::ErrorKind::TimedOut,
        "the program has printed no line within its timeout",
    ))
}

/// Accounts for output that is worth `time`, and waits if the program is ahead.
async fn pace(not_before: &mut Uptime, time: Duration) {
    let now = clock::now();
    *not_before = now.max(*not_before) + time;
    if *not_before - now >= LEAST_PAUSE {
        clock::sleep_until(Some(*not_before)).await;
    }
}

/// Logs a line now and then, and keeps the last bytes in `kept`.
async fn log_errors(stderr: &mut ChildStderr, name: &str, kept: &mut Vec<u8>) {
    let (mut buffer, mut throttle, mut not_before) = ([0; 1024], Throttle::default(), Uptime::ZERO);
    while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
        kept.extend_from_slice(&buffer[..count]);
        kept.drain(..kept.len().saturating_sub(STDERR_BYTES));
        if kept.ends_with(b"\n")
            && let Some(line) = last_line(kept)
            && throttle.allows(clock::now())
        {
            log::info!("{name}: {line}");
        }
        pace(&mut not_before, BYTE_TIME * count as u32).await;
    }
}

fn last_line(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes);
    text.lines().map(str::trim).rfind(|line| !line.is_empty()).map(|it| printable(it).to_string())
}
