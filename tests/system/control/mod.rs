//! Commands and device subscriptions, against mosquitto and pymodbus.

mod fallback;
mod floods;
mod frames;
mod leases;
mod registers;
mod schedules;
mod shared_devices;

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::devices::Pymodbus;
use crate::support::{BOARD, Mosquitto, Process, Site, Tap, json};

const COMMANDS: &str = "ampgate/home/command/json";

const PROFILE: &str = "protocol = 'modbus'
[[message]]
id = 1
name = 'settings'
points = [
  { name = 'limit', registers = [900], type = 'u16', unit = 'A', write = { min = 0, max = 100, safe = 20 } },
  { name = 'stored', registers = [901], type = 'u16', write = { min = 0, max = 9, safe = 0, persistent = true, daily_writes = 4 } },
  { name = 'power', registers = [903, 902], type = 'i32', scale = 0.1, write = { min = -9000, max = 9000 } },
  { name = 'flag', registers = [904], type = 'bool', bit = 4, write = { min = 0, max = 1 } },
  { name = 'share', registers = [905], type = 'u16', exponent = '_factor', write = { min = 0, max = 100 } },
  { name = '_factor', registers = [906], type = 'i16' },
  { name = 'absent', registers = [999], type = 'u16', write = { min = 0, max = 9, safe = 0 } },
  { name = 'unlisted', registers = [907], type = 'u16', write = { min = 0, max = 9 } },
]";
const WRITABLE: &str = "writable = ['limit', 'stored', 'power', 'flag', 'share', 'absent']";

/// The gateway `home` with the board's devices and an `inverter` that pymodbus plays.
struct Rig {
    site: Site,
    broker: Mosquitto,
    results: Tap,
    inverter: Pymodbus,
}

/// The time that is `seconds` from now.
fn date(seconds: i64) -> String {
    let (now, span) = (SystemTime::now(), Duration::from_secs(seconds.unsigned_abs()));
    humantime::format_rfc3339_seconds(if seconds < 0 { now - span } else { now + span }).to_string()
}

fn command(id: &str, point: &str, value: impl Into<Value>) -> Value {
    json!({"id": id, "device": "inverter", "point": point, "value": value.into(), "expires": date(600)})
}

fn with(mut command: Value, key: &str, value: &str) -> Value {
    command[key] = value.into();
    command
}

impl Rig {
    /// `kind` is as for [`Pymodbus::start`].
    fn new(kind: &str) -> Self {
        let (site, mut broker) = (Site::new("", ""), Mosquitto::start());
        site.save("inverter.toml", PROFILE);
        let inverter = Pymodbus::start(
            kind,
            &[&site.save("image", "900: 004D 0000 0005 0000 8001 03E8 FFFF 0000")],
        );
        let rig = Self { results: broker.tap("ampgate/home/result/#"), site, broker, inverter };
        rig.configure("", WRITABLE);
        rig
    }

    /// `uplink` and `inverter` continue those tables.
    fn configure(&self, uplink: &str, inverter: &str) {
        let device = format!(
            "[[bus]]\nname = 'rs485'\nport = '{}'\n[[device]]\nname = 'inverter'\nbus = 'rs485'\n\
             profile = 'inverter.toml'\ntimeout = '20s'\n{inverter}",
            self.inverter.port
        );
        self.site.configure(&self.broker.url(), &format!("{uplink}{BOARD}{device}"));
    }

    fn start(&mut self) -> Process {
        let gateway = self.site.start();
        self.broker.process.logged(&format!("home 1 {COMMANDS}"));
        gateway
    }

    fn send(&self, command: &Value) {
        self.broker.publish(COMMANDS, command.to_string().as_bytes());
    }

    /// The next result for `id` with `status`. Delivery is at least once, so others may come first.
    #[track_caller]
    fn result(&mut self, id: &str, status: &str) -> Value {
        loop {
            let publish = self.results.next_on("result/json");
            let result = json(str::from_utf8(&publish.payload).unwrap());
            if result["id"] == id {
                if result["status"] == status {
                    return result;
                }
                assert!(status == "reverted" || result["status"] == "reverted", "{result}");
            }
        }
    }

    /// Shows that nothing was written since the last write that was looked at.
    #[track_caller]
    fn assert_no_write(&mut self) {
        let set = self.site.ask("set", &["inverter", "power", "1234.5", "--hold=1ms", "--ttl=2m"]);
        let applied = set.stdout.first().map(String::as_str);
        assert_eq!(applied, Some("applied: inverter/power is 1234.5"), "{}", set.stderr);
        assert_eq!([0; 2].map(|_| self.inverter.next_write()), ["16 902 12345 0", "16 902 5 0"]);
    }
}
