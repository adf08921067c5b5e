//! The status in each of its forms, seen by Chromium, curl and promtool.

mod figures;
mod guards;
mod history;
mod page;
mod truth;
mod usable;

use std::net::SocketAddr;

use serde_json::Value;

use crate::support::devices::Pymodbus;
use crate::support::{Process, Site, corpus, curl, eventually, json};

const HTTP: &str = "[http]\nlisten = '127.0.0.1:0'\n";
/// It would be markup, a new line of metrics, and an order to a terminal.
const HOSTILE: &str = "<img src=x onerror=alert(1)>\"} 1\n\u{1b}[2J";

/// The device `hybrid`, which publishes to the local endpoint.
fn hybrid(site: &Site) -> &'static str {
    let watts = ["pv", "battery", "grid", "load"]
        .map(|it| format!("{{ name = '{it}_power', path = '{it}', type = 'f64', unit = 'W' }}"));
    let profile = format!(
        "protocol = 'mqtt'\n[[message]]\nid = 1\nname = 'state'\ntopic = 'power'\npoints = [{},
          {{ name = 'soc', path = 'soc', type = 'f64', unit = '%' }},
          {{ name = 'model', path = 'model', type = 'text' }}]",
        watts.join(", ")
    );
    site.save("hybrid.toml", profile);
    "[local]\nlisten = '127.0.0.1:0'\n[[device]]\nname = 'hybrid'\nsource = 'hybrid'\nprofile = 'hybrid.toml'\n"
}

/// The tables of a device on a bus of its own.
fn device(name: &str, port: &str, profile: &str, keys: &str) -> String {
    format!(
        "[[bus]]\nname = '{name}'\nport = '{port}'\n\
         [[device]]\nname = '{name}'\nbus = '{name}'\nprofile = '{profile}'\n{keys}\n"
    )
}

/// Configures the capture of an SMA inverter as the site's device `sma`, in this SunSpec state.
fn sma(site: &Site, state: u16) -> Pymodbus {
    let capture = corpus("modbus/sunspec-sma-sunnyboy-2025-day.regs");
    let line = |state: u16| format!("40220: 8000 8000 0000 {state:04X}");
    let image = std::fs::read_to_string(capture).unwrap().replace(&line(4), &line(state));
    let server = Pymodbus::start("tcp", &[&site.save("sma.regs", image)]);
    let device = device("sma", &server.port, "sunspec", "timeout = '2m'\noffline_after = '2m'");
    site.configure_alone(&format!("{HTTP}{device}"));
    server
}

struct Gateway {
    process: Process,
    http: SocketAddr,
}

impl Gateway {
    fn start(site: &Site) -> Self {
        Self::of(Process::spawn(&mut site.command("run")))
    }

    fn of(mut process: Process) -> Self {
        let line = process.logged("http: listening on");
        Self { process, http: line.rsplit(' ').next().unwrap().parse().unwrap() }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.http)
    }

    /// The first status that is wanted.
    #[track_caller]
    fn status_when(&self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(|| Some(json(&curl(&self.url("/status.json"), &[]).body)).filter(&is_wanted))
    }
}

fn endpoint(site: &Site) -> SocketAddr {
    eventually(|| site.status()["local"]["listening"].as_str()?.parse().ok())
}

/// The object of `list` that has this value under `key`, or null.
fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|it| it[key] == value).unwrap_or(&Value::Null)
}
