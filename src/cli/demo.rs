//! `ampgate demo`: the real gateway between simulated devices on ptys and an embedded broker.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::task::spawn_local;

use super::output::{Format, Printer, Row, value_for_people};
use super::{Failure, block_on, in_file, parse_duration, stop_after};
use crate::config::{Broker, Config, Http, Listen};
use crate::field::driver::drive;
use crate::model::Batch;
use crate::mqtt::{Client, Connector, Options};
use crate::receive::driver::{self, OutputEvent};
use crate::receive::store::InMemory;
use crate::receive::{Receiver, Subscriber};
use crate::sim::{Household, NoSink, Player, Pty};
use crate::source::Source;
use crate::wire::command::Encoding;
use crate::wire::{DEFAULT_PREFIX, Encoder, ReceivedBatch, Topics, publish_packet_bytes};
use crate::{broker, clock, daemon};

const GATEWAY: &str = "demo";
const DEVICES: [&str; 4] = ["ems", "pcs", "bms", "meter"];
/// The board's own devices do not tell where the power flows.
const METER_PROFILE: &str = "
description = 'A meter for the whole house'
protocol = 'frame'
[[message]]
id = 0x31
name = 'power'
topic = 'power'
points = [
  { name = 'pv_power', byte = 0, type = 'i16', unit = 'W' },
  { name = 'load_power', byte = 2, type = 'i16', unit = 'W' },
  { name = 'battery_power', byte = 4, type = 'i16', unit = 'W' },
  { name = 'grid_power', byte = 6, type = 'i16', unit = 'W' },
]";
/// A day passes in 144 s.
const SPEED: f64 = 600.0;
/// Quick enough that some lists fill up, and others run out of time.
const PERIOD: &str = "250ms";

#[derive(clap::Args)]
pub struct Args {
    /// Stop after this time, such as 30s [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    block_on(async {
        let stop = stop_after(args.duration)?;
        let url = format!("mqtt://{}", broker::driver::spawn().await?);
        let ptys = DEVICES.iter().map(|_| Pty::open()).collect::<io::Result<Vec<_>>>()?;
        let data_dir = TemporaryFolder::new()?;
        let mut config = configure(&url, &ptys, &data_dir.0)?;
        let (listener, page) = listen()?;
        config.http = Some(Http::open(listener));
        config.gateway.data_dir.clone_from(&data_dir.0);
        let mut display = Display::new(args.format);
        display.introduce(&url, page, &ptys)?;

        let (subscribed, gone_offline) = (Notify::new(), Notify::new());
        let gateway = async {
            subscribed.notified().await;
            for (mut pty, device) in ptys.into_iter().zip(config.devices.clone()) {
                let mut player = Player::new(&[device], Household::new(SPEED, 1), clock::now());
                spawn_local(async move { drop(drive(&mut pty, &mut player, &mut NoSink).await) });
            }
            daemon::run(&config, daemon::Jobs::default(), None, stop).await?;
            let _ = tokio::time::timeout(Duration::from_secs(1), gone_offline.notified()).await;
            io::Result::Ok(())
        };
        let topics = Topics::new(DEFAULT_PREFIX, GATEWAY);
        let observer = Broker::new(url.parse().map_err(io::Error::other)?, "demo-observer".into());
        let (commands, results) = (topics.command(Encoding::Json), topics.result(Encoding::Json));
        let filters = topics.filters().into_iter().chain([results.clone()]).collect();
        let mut subscriber =
            Subscriber::new("sub", &observer, false, filters).map_err(io::Error::other)?;
        let (mut operator, mut store) = (None, InMemory::default());
        let (mut receiver, mut statuses) = (Receiver::new(DEFAULT_PREFIX), 0);
        let observe = driver::run(&mut subscriber, &mut receiver, &mut store, |event| {
            match event {
                OutputEvent::Subscribed { .. } => subscribed.notify_one(),
                OutputEvent::Flush => {}
                // The gateway's second status is its last word.
                OutputEvent::Publish { topic, .. } if topic == topics.status() => {
                    statuses += 1;
                    if statuses == 2 {
                        gone_offline.notify_one();
                    }
                    if operator.is_none() {
                        let command = command();
                        display.say(&format!("{commands} <- {command}"))?;
                        operator = Some(send(&observer, commands.clone(), command));
                    }
                }
                OutputEvent::Publish { topic, payload, .. } if topic == results => {
                    display.say(&format!("{topic} -> {}", String::from_utf8_lossy(payload)))?
                }
                OutputEvent::Publish { topic, payload, arrival } => {
                    display.show(topic, payload.len(), &arrival.batches)?
                }
            }
            Ok(())
        });
        tokio::select! {
            outcome = gateway => outcome?,
            error = observe => return Err(error),
        }
        display.sum_up()
    })
}

/// Limits the PCS's power for three seconds.
fn command() -> String {
    let expires = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(30));
    let command = serde_json::json!({
        "id": "c-1",
        "device": "pcs",
        "point": "power_limit",
        "value": 2000,
        "hold": "3s",
        "expires": expires.to_string(),
    });
    command.to_string()
}

/// Publishes as the vendor's cloud would, for as long as the client is kept.
fn send(broker: &Broker, topic: String, payload: String) -> Client {
    let broker = Broker { client_id: "demo-operator".into(), ..broker.clone() };
    let options = Options {
        broker,
        persistent: false,
        will: None,
        max_incoming_bytes: 1024,
        manual_acks: false,
    };
    let client = Connector::default().connect(options, drop);
    // A new client's queue is empty.
    let _ = client.publish(topic, payload.into(), false);
    client
}

struct TemporaryFolder(PathBuf);

impl TemporaryFolder {
    fn new() -> io::Result<Self> {
        let path = std::env::temp_dir().join(format!("ampgate-demo-{:016x}", clock::random()?));
        std::fs::create_dir(&path).map_err(|error| in_file(&path, error))?;
        Ok(Self(path))
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// On the usual port, or else on a free one.
fn listen() -> io::Result<(Listen, SocketAddr)> {
    let usual = Http::DEFAULT_LISTEN;
    let listener = TcpListener::bind(usual).or_else(|_| TcpListener::bind((usual.ip(), 0)))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    Ok((Listen::On(Arc::new(listener)), address))
}

#[expect(clippy::disallowed_methods, reason = "a profile is named by its file")]
fn configure(url: &str, ptys: &[Pty], folder: &Path) -> io::Result<Config> {
    std::fs::write(folder.join("meter.toml"), METER_PROFILE)?;
    let mut text =
        format!("[gateway]\nid = '{GATEWAY}'\nclock = 'trusted'\n[uplink]\nurl = '{url}'\n");
    for (name, pty) in DEVICES.iter().zip(ptys) {
        let profile = if *name == "meter" { "meter.toml" } else { name };
        let _ = writeln!(text, "[[bus]]\nname = '{name}'\nport = '{}'", pty.path.display());
        let _ = writeln!(
            text,
            "[[device]]\nname = '{name}'\nbus = '{name}'\nprofile = '{profile}'\npoll = '{PERIOD}'"
        );
        if *name == "pcs" {
            text += "writable = [{ point = 'power_limit', safe = 5000 }]\n";
        }
    }
    Config::parse(&Source::new("demo", folder, text)).map_err(io::Error::other)
}

/// Prints what arrives, and adds up its MQTT packets.
#[derive(Default)]
struct Display {
    /// With `--json`. Then all else goes to stderr.
    readings: Option<Printer>,
    encoder: Encoder,
    messages: u64,
    publishes: u64,
    bytes: usize,
    /// What the same messages would take in the same encoding, one a publish.
    bytes_unbatched: usize,
}

impl Display {
    fn new(format: Format) -> Self {
        Self { readings: format.json.then(|| Printer::new(format)), ..Self::default() }
    }

    fn say(&self, text: &str) -> io::Result<()> {
        if self.readings.is_some() {
            writeln!(io::stderr(), "{text}")
        } else {
            writeln!(io::stdout(), "{text}")
        }
    }

    fn introduce(&self, url: &str, page: SocketAddr, ptys: &[Pty]) -> io::Result<()> {
        let ports: Vec<String> = DEVICES
            .iter()
            .zip(ptys)
            .map(|(name, pty)| format!("{name} on {}", pty.path.display()))
            .collect();
        self.say(&format!(
            "Simulated devices: {}. Their day starts at 08:00 and passes in 144 s.",
            ports.join(", ")
        ))?;
        self.say(&format!(
            "The gateway publishes to an embedded broker; `ampgate sub {url}` listens too."
        ))?;
        self.say(&format!("Its status page is at http://{page}/ until Ctrl-C.\n"))?;
        match self.readings {
            None => self.say(&format!(
                "{:12}  {:12} {:>8} {:>6}  LATEST",
                "TIME (UTC)", "TOPIC", "MESSAGES", "BYTES"
            )),
            Some(_) => Ok(()),
        }
    }

    fn show(
        &mut self,
        topic: &str,
        payload_bytes: usize,
        batches: &[ReceivedBatch],
    ) -> io::Result<()> {
        let bytes = publish_packet_bytes(topic, payload_bytes);
        for received in batches {
            let ReceivedBatch { batch, anchor } = received;
            for (message, seq) in batch.messages().zip(batch.seqs()) {
                let mut alone =
                    Batch::new(batch.run, batch.topic.clone(), batch.catalog.clone(), seq);
                alone.push(message);
                self.bytes_unbatched +=
                    publish_packet_bytes(topic, self.encoder.batches([(&alone, *anchor)]).len());
            }
            self.messages += batch.count();
            match &mut self.readings {
                Some(printer) => printer.print(received.readings())?,
                None => self.say(&summary(received, bytes))?,
            }
        }
        if !batches.is_empty() {
            self.publishes += 1;
            self.bytes += bytes;
        }
        Ok(())
    }

    fn sum_up(&self) -> io::Result<()> {
        let Self { messages, publishes, bytes, bytes_unbatched, .. } = *self;
        let saved = bytes_unbatched.saturating_sub(bytes);
        self.say(&format!(
            "\n{messages} messages arrived in {publishes} publishes, {bytes} bytes of MQTT.\n\
             One publish a message would take {bytes_unbatched} bytes: {saved} bytes saved ({:.0} %).",
            100.0 * saved as f64 / bytes_unbatched.max(1) as f64
        ))
    }
}

/// One line for a batch, with the last value of each point.
fn summary(received: &ReceivedBatch, bytes: usize) -> String {
    let mut latest = std::collections::BTreeMap::new();
    let mut time = String::new();
    for reading in received.readings() {
        time = humantime::format_rfc3339_millis(reading.time).to_string();
        let name = if reading.point == reading.topic {
            reading.device.to_owned()
        } else {
            format!("{} {}", reading.device, reading.point)
        };
        latest.insert(name, value_for_people(&Row::from(reading)));
    }
    let values: Vec<String> =
        latest.iter().map(|(name, value)| format!("{name} {value}")).collect();
    let batch = &received.batch;
    format!(
        "{:12}  {:12} {:8} {bytes:6}  {}",
        time.get(11..23).unwrap_or_default(),
        batch.topic,
        batch.count(),
        values.join(", ")
    )
}
