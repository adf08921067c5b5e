use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{PATIENCE, assert_in_time, json};

/// A child whose output can be waited for. It is killed when dropped.
pub struct Process {
    name: String,
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
    /// The lines of stderr that have been looked at.
    log: Vec<String>,
    /// Those of them that [`Self::wait_until_ready`] has passed over.
    early: VecDeque<String>,
}

pub struct Finished {
    pub code: Option<i32>,
    pub stdout: Vec<String>,
    pub stderr: String,
}

impl Finished {
    /// The JSON lines of a command that succeeded.
    pub fn objects(&self) -> Vec<Value> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout.iter().map(|line| json(line)).collect()
    }

    #[track_caller]
    pub fn assert_failed(&self, code: i32, words: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(words),
            "exit {:?}: {}",
            self.code,
            self.stderr
        );
    }
}

fn lines(stream: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(stream).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    receiver
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        assert_in_time();
        let name = format!(
            "{} {}",
            command.get_program().display(),
            command.get_args().next().unwrap_or_default().display()
        );
        let spawned =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| {
            panic!("{name}: {error}; scripts/test installs what the tests need")
        });
        let (stdout, stderr) =
            (lines(child.stdout.take().unwrap()), lines(child.stderr.take().unwrap()));
        Self { name, child, stdout, stderr, log: Vec::new(), early: VecDeque::new() }
    }

    /// The next line of stdout, or `None` if the process ends first.
    #[track_caller]
    pub fn try_line(&mut self) -> Option<String> {
        assert_in_time();
        match self.stdout.recv_timeout(PATIENCE) {
            Ok(line) => Some(line),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("no line from {}", self.name),
        }
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        self.try_line().unwrap_or_else(|| panic!("{} ended without another line", self.name))
    }

    /// The next line of stderr that has `words`, or `None` if the process ends first.
    #[track_caller]
    pub fn try_logged(&mut self, words: &str) -> Option<String> {
        assert_in_time();
        while let Some(line) = self.early.pop_front() {
            if line.contains(words) {
                return Some(line);
            }
        }
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.stderr.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => self.log.push(line),
                Err(RecvTimeoutError::Disconnected) => return None,
                Err(RecvTimeoutError::Timeout) => panic!("{} did not log {words:?}", self.name),
            }
            if let Some(line) = self.log.last().filter(|line| line.contains(words)) {
                return Some(line.clone());
            }
        }
    }

    #[track_caller]
    pub fn logged(&mut self, words: &str) -> String {
        self.try_logged(words)
            .unwrap_or_else(|| panic!("{} ended without logging {words:?}", self.name))
    }

    /// Waits for a line with `words`. A start's lines come in any order, so those before it can
    /// still be waited for.
    #[track_caller]
    pub fn wait_until_ready(&mut self, words: &str) {
        self.logged(words);
        self.early = self.log.iter().cloned().collect();
        self.early.pop_back();
    }

    /// A number from `/proc/PID/status`, summed over the threads if `each_thread`.
    pub fn stat(&self, key: &str, each_thread: bool) -> u64 {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let value = |task: std::fs::DirEntry| {
            let status = std::fs::read_to_string(task.path().join("status")).ok()?;
            let line = status.lines().find_map(|line| line.strip_prefix(key))?;
            line.split_whitespace().nth(1)?.parse::<u64>().ok()
        };
        tasks.flatten().filter_map(value).take(if each_thread { usize::MAX } else { 1 }).sum()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGHUP, and returns the line that says what came of it.
    #[track_caller]
    pub fn reload(&mut self) -> String {
        self.signal(Signal::HUP);
        self.logged("reloaded")
    }

    /// Where the local endpoint listens.
    #[track_caller]
    pub fn endpoint(&mut self) -> std::net::SocketAddr {
        self.logged("local: listening on").rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// Sends SIGTERM, and expects a clean end.
    pub fn stop(self) -> Finished {
        self.signal(Signal::TERM);
        let finished = self.finish();
        assert_eq!(finished.code, Some(0), "{}", finished.stderr);
        finished
    }

    pub fn finish(mut self) -> Finished {
        self.try_logged("\n");
        let code = self.child.wait().unwrap().code();
        Finished { code, stdout: self.stdout.iter().collect(), stderr: self.log.join("\n") }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            self.log.extend(self.stderr.try_iter());
            let tail = self.log[self.log.len().saturating_sub(40)..].join("\n");
            #[expect(clippy::print_stderr, reason = "the harness shows it with the failure")]
            {
                eprintln!("--- {}\n{tail}", self.name);
            }
        }
    }
}
