//! `exec`: a program under a supervisor, with the payload on its stdin.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::{Output, reason, timed_out};
use crate::config::consumer::Program;
use crate::consumers::attempt::{Attempt, Outcome, Unavailable};
use crate::consumers::redact::{Redacted, is_in_word};
use crate::supervisor::{Report, Supervisor};

/// `EX_TEMPFAIL` of sysexits.h.
const TRY_LATER: i32 = 75;
/// The last words on stderr say most about a failure. The supervisor's report is among these bytes.
const STDERR_BYTES: usize = 260;
/// A process that cannot be killed may hold the pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

fn start(program: &Program, attempt: &Attempt) -> io::Result<Supervisor> {
    Supervisor::start(|command| {
        command.args(program.command_line.expose()).current_dir(&program.folder);
        command.stdin(Stdio::piped());
        command.env("AMPGATE_IDEMPOTENCY_KEY", &attempt.key).env("AMPGATE_TOPIC", &*attempt.topic);
    })
}

/// The supervisor's own status, or `None` if the program had to be ended.
async fn wait(supervisor: &mut Supervisor, attempt: &Attempt) -> Option<ExitStatus> {
    tokio::select! {
        status = supervisor.process.wait() => return status.ok(),
        () = sleep(attempt.consumer.timeout) => {}
        () = attempt.abandoned() => {}
    }
    supervisor.end().await;
    None
}

/// Feeds the program, and collects what it says until it has ended.
async fn communicate(
    supervisor: &mut Supervisor,
    attempt: &Attempt,
    body: &[u8],
    output: &mut Output,
    errors: &mut Vec<u8>,
) -> Option<ExitStatus> {
    let Child { stdin, stdout, stderr, .. } = &mut supervisor.process;
    let (stdin, stdout, stderr) = (stdin.take(), stdout.take(), stderr.take());
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A program need not read it.
            let _ = stdin.write_all(body).await;
        }
    };
    let keep_last = |bytes: &[u8]| {
        errors.extend(bytes);
        if errors.len() > STDERR_BYTES {
            let excess = errors.len() - STDERR_BYTES;
            let cut_word = errors[excess..].iter().take_while(|&&byte| is_in_word(byte));
            errors.drain(..excess + cut_word.count());
        }
    };
    let mut pipes = std::pin::pin!(async {
        tokio::join!(feed, drain(stdout, |bytes| output.push(bytes)), drain(stderr, keep_last));
    });
    let mut end = std::pin::pin!(wait(supervisor, attempt));
    tokio::select! {
        () = &mut pipes => end.await,
        status = &mut end => {
            let _ = timeout(LAST_OUTPUT, pipes).await;
            status
        }
    }
}

/// Runs the program once. Its exit status decides the outcome.
pub async fn run(program: &Program, attempt: &Attempt) -> Outcome {
    let not_started = |error: io::Error| {
        let why = format!("cannot start {}: {error}", program.name);
        Outcome::Unavailable(Unavailable::Unreachable, why)
    };
    let body = super::body(attempt).await;
    let mut supervisor = match start(program, attempt) {
        Ok(supervisor) => supervisor,
        Err(error) => return not_started(error),
    };
    let (mut output, mut errors) = (Output::default(), Vec::new());
    let own_status = communicate(&mut supervisor, attempt, &body, &mut output, &mut errors).await;
    let report = Report::take_from(&mut errors);
    let why = |what: String| reason(what, &Redacted::new(&errors, &attempt.consumer.secrets()));
    let status = match (own_status, report) {
        (None, _) => return Outcome::Unavailable(Unavailable::Silent, why(timed_out(attempt))),
        (Some(status), None) => {
            return Outcome::Failed(why(format!("its supervisor gave no report, {status}")));
        }
        (Some(_), Some(Report::NotStarted(error))) => return not_started(error),
        (Some(_), Some(Report::Ended(status))) => status,
    };
    match status.code() {
        Some(0) => output.into_done(attempt),
        Some(TRY_LATER) => Outcome::Unavailable(Unavailable::Busy, why(status.to_string())),
        _ => Outcome::Failed(why(status.to_string())),
    }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>, mut take: impl FnMut(&[u8])) {
    let Some(mut pipe) = pipe else { return };
    let mut buffer = vec![0; 8192];
    while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
        take(&buffer[..count]);
    }
}
