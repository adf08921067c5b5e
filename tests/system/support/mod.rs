//! Processes, ports and files for the system tests. Everything waits for an event.

mod certificates;
mod client;
pub mod devices;
mod gateways;
mod mosquitto;
mod process;
mod proxy;
mod pty;
mod shortcuts;
mod site;
mod spool;
mod web;
mod webhook;
mod wire;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use certificates::{authority, issue};
pub use client::Client;
pub use gateways::{Gateways, reserve};
pub use mosquitto::{Mosquitto, Publish, Tap};
pub use process::{Finished, Process};
pub use proxy::Proxy;
pub use pty::Pty;
use serde_json::Value;
pub use shortcuts::*;
pub use site::{BOARD, Site, Sub};
pub use spool::{FIRST, numbers, wait_until, with_backlog};
pub use web::{Browser, curl};
pub use webhook::{Call, Webhook};

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_mins(2);
/// Only a broken test runs this long.
const LONGEST_TEST: Duration = Duration::from_mins(10);

/// Fails a test that keeps getting answers, but never the one that it waits for. Each test has a
/// thread of its own, whose time counts from the first call.
#[track_caller]
fn assert_in_time() {
    thread_local!(static BEGAN: Instant = Instant::now());
    assert!(BEGAN.with(Instant::elapsed) < LONGEST_TEST, "what the test waits for does not come");
}

pub fn ampgate(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ampgate"));
    command.args(args).env_remove("RUST_LOG");
    command
}

/// Runs the binary to its end.
pub fn run(args: &[&str]) -> Finished {
    Process::spawn(&mut ampgate(args)).finish()
}

pub fn python() -> Command {
    Command::new(std::env::var_os("AMPGATE_PYTHON").expect("run the tests with scripts/test"))
}

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A file or folder of the corpus of real devices' traffic. The test fails if it is missing.
#[track_caller]
pub fn corpus(name: &str) -> PathBuf {
    let root = std::env::var_os("AMPGATE_CORPUS")
        .map_or_else(|| in_project("../shared/corpus"), PathBuf::from);
    let path = root.join(name);
    assert!(
        path.exists(),
        "this test needs {name} from the corpus; put the corpus at {}, or set AMPGATE_CORPUS to its folder",
        root.display()
    );
    path
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn json(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))
}

pub fn unhex(digits: &str) -> Vec<u8> {
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

/// One of the board's frames, made without the gateway's code.
pub fn frame(id: u8, sequence: u8, payload: &[u8]) -> Vec<u8> {
    let body = [&[id, sequence, payload.len() as u8], payload].concat();
    let crc = body.iter().fold(0xFFFF_u16, |crc, &byte| {
        (0..8).fold(
            crc ^ u16::from(byte),
            |crc, _| if crc & 1 == 1 { crc >> 1 ^ 0xA001 } else { crc >> 1 },
        )
    });
    [&[0xAA, 0x55], &body[..], &crc.to_le_bytes()].concat()
}

/// The EMS's heartbeats with these values.
pub fn heartbeats(numbers: std::ops::Range<u32>) -> Vec<u8> {
    numbers.flat_map(|number| frame(0x02, number as u8, &number.to_le_bytes())).collect()
}

pub fn alarm(code: u16) -> Vec<u8> {
    frame(0x0F, code as u8, &code.to_le_bytes())
}

/// Waits for the problem of this name, and returns what it says.
pub fn problem(site: &Site, name: &str) -> String {
    let mut what = None;
    wait_until(|| {
        let status = site.status();
        let found = status["problems"].as_array().unwrap().iter().find(|it| it["problem"] == name);
        what = found.map(|it| it["what"].to_string());
        what.is_some()
    });
    what.unwrap()
}

/// Whether the status names this problem now.
pub fn has_problem(site: &Site, name: &str) -> bool {
    site.status()["problems"].as_array().unwrap().iter().any(|it| it["problem"] == name)
}
