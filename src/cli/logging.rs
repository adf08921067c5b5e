//! Logs on stderr. The journal gets priorities in place of times and levels, which it keeps itself.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use log::Level;

use super::log_queue::LogQueue;
use crate::observe::recent_log;

/// How long the program's end waits for a reader of the log that has stalled.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// The program's log. Dropping it writes out what is still queued.
pub struct Log {
    queue: Option<LogQueue>,
}

impl Log {
    /// For a tool, which may as well wait for its reader.
    pub fn direct(default_level: &str) -> Self {
        builder(default_level).init();
        Self { queue: None }
    }

    /// For the gateway, which must never wait.
    pub fn queued() -> io::Result<Self> {
        let queue = LogQueue::spawn(io::stderr())?;
        let target = env_logger::Target::Pipe(Box::new(queue.clone()));
        let logger = builder("info").target(target).build();
        log::set_max_level(logger.filter());
        // It fails only if there is a logger already.
        let _ = log::set_logger(Box::leak(Box::new(KeepingLogger(logger))));
        Ok(Self { queue: Some(queue) })
    }

    /// Writes out what is still queued.
    pub fn drain(&self) {
        if let Some(queue) = &self.queue {
            queue.drain(DRAIN_TIMEOUT);
        }
    }

    /// Says why the command failed, whatever the log level.
    pub fn fatal(&mut self, failure: &impl Display) {
        let out: &mut dyn Write = match &mut self.queue {
            Some(queue) => queue,
            None => &mut io::stderr(),
        };
        let _ = if goes_to_journal() {
            write_for_journal(out, Level::Error, failure)
        } else {
            writeln!(out, "error: {failure}")
        };
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.drain();
    }
}

/// Also keeps the last lines, for the job `logs`.
struct KeepingLogger(env_logger::Logger);

impl log::Log for KeepingLogger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        self.0.enabled(metadata)
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.0.matches(record) {
            let time = humantime::format_rfc3339_seconds(SystemTime::now());
            recent_log::push(format_args!("{time} {} {}", record.level(), record.args()));
            self.0.log(record);
        }
    }

    fn flush(&self) {}
}

fn builder(default_level: &str) -> env_logger::Builder {
    let filter = env_logger::Env::default().default_filter_or(format!("ampgate={default_level}"));
    let mut builder = env_logger::Builder::from_env(filter);
    if goes_to_journal() {
        builder.format(|out, record| write_for_journal(out, record.level(), record.args()));
    }
    builder.format_target(false);
    builder
}

/// As systemd.exec(5) describes it: the variable is inherited, so it must name stderr itself.
fn goes_to_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

fn write_for_journal(out: &mut dyn Write, level: Level, text: &dyn Display) -> io::Result<()> {
    let priority = match level {
        Level::Error => 3,
        Level::Warn => 4,
        Level::Info => 6,
        Level::Debug | Level::Trace => 7,
    };
    text.to_string().lines().try_for_each(|line| writeln!(out, "<{priority}>{line}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_of_an_entry_has_its_priority() {
        let mut out = Vec::new();
        write_for_journal(&mut out, Level::Warn, &"a.toml:3: wrong\n    3 | x").unwrap();
        assert_eq!(out, b"<4>a.toml:3: wrong\n<4>    3 | x\n");
    }
}
