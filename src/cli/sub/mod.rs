//! `ampgate sub`: prints what gateways publish, each message once.

mod events;
mod stdout;

use std::io;
use std::path::{Path, PathBuf};

use super::broker_args::BrokerArgs;
use super::output::{Format, Printer};
use super::{Failure, block_on};
use crate::config::Broker;
use crate::observe::printable;
use crate::receive::driver::{self, OutputEvent};
use crate::receive::state_folder::StateFolder;
use crate::receive::store::{InMemory, Store};
use crate::receive::{Arrival, Receiver, Subscriber, below_prefix, dotted_ids_filter};
use crate::storage::Area;
use crate::storage::workers::Folder;
use crate::wire::command::Encoding;
use crate::wire::{ReceivedBatch, Topics};
use crate::{clock, daemon};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    broker: BrokerArgs,
    /// Where to keep what that session needs [default: under `$XDG_STATE_HOME/ampgate/sub`]
    #[arg(long, value_name = "DIR", requires = "client_id")]
    state: Option<PathBuf>,
    /// Also print statuses, results, losses and gaps, as objects with an `event` key. Implies --json
    #[arg(long)]
    events: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    check(args)?;
    let broker = args.broker.broker("sub")?;
    let persistent = args.broker.client_id.is_some();
    let topics = Topics::new(&args.broker.prefix, args.broker.gateway().unwrap_or("+"));
    let [catalogs, statuses, data] = topics.filters();
    let dotted_ids = dotted_ids_filter(&args.broker.prefix);
    let mut filters = vec![catalogs, statuses, data.clone()];
    if args.broker.gateway().is_none() {
        filters.push(dotted_ids.clone());
    }
    if args.events {
        filters.extend([Encoding::Protobuf, Encoding::Json].map(|it| topics.result(it)));
        filters.push(topics.job_result());
    }
    let mut subscriber = Subscriber::new("sub", &broker, persistent, filters)
        .map_err(|error| Failure::Usage(error.to_string()))?;
    let folder = state_folder(args, &broker)?;
    let (mut store, mut receiver) = open_state(folder.as_ref(), &args.broker.prefix)?;
    let printer = Printer::new(Format { json: args.format.json || args.events });
    let mut output = Output { printer, with_events: args.events, persistent, is_unsynced: false };
    if persistent {
        output.explain(stdout::prepare())?;
    }
    block_on(async {
        let stop = daemon::stop_signal()?;
        let receive = driver::run(
            &mut subscriber,
            &mut receiver,
            &mut *store,
            |event| match event {
                OutputEvent::Subscribed { refused } if refused.contains(&data) => {
                    Err(io::Error::other(format!(
                        "{}: the broker refused the subscription to {data}",
                        broker.url
                    )))
                }
                OutputEvent::Subscribed { refused } => {
                    if refused.contains(&dotted_ids) {
                        log::info!(
                            "only RabbitMQ needs {dotted_ids}, for gateways whose ids have a dot"
                        );
                    }
                    log::info!("subscribed at {}", broker.url);
                    Ok(())
                }
                // The session outlives its filters, and to go on would acknowledge and lose this.
                OutputEvent::Publish { topic, .. }
                    if persistent && is_foreign_data(&args.broker.prefix, topic) =>
                {
                    Err(io::Error::other(format!(
                        "the session brings {}, which is not under --prefix {}; give the prefix that \
                     it was started with, or another --client-id",
                        printable(topic),
                        args.broker.prefix
                    )))
                }
                OutputEvent::Publish { arrival, .. } => output.print(arrival),
                OutputEvent::Flush => output.flush(),
            },
        );
        let outcome = tokio::select! {
            error = receive => Err(error),
            () = stop => Ok(()),
        };
        subscriber.disconnect().await;
        outcome
    })?;
    sum_up(&receiver, persistent);
    Ok(())
}

/// Whether `topic` is a gateway's data under another prefix.
fn is_foreign_data(prefix: &str, topic: &str) -> bool {
    below_prefix(prefix, topic).is_none() && topic.split('/').any(|level| level == "data")
}

/// Readings and events go to stdout, and notices to the log.
struct Output {
    printer: Printer,
    with_events: bool,
    /// The session promises that no reading is lost.
    persistent: bool,
    is_unsynced: bool,
}

impl Output {
    fn print(&mut self, arrival: &Arrival) -> io::Result<()> {
        for notice in &arrival.notices {
            log::log!(notice.level(), "{notice}");
        }
        self.is_unsynced |= !arrival.batches.is_empty();
        let printed = self.printer.print(arrival.batches.iter().flat_map(ReceivedBatch::readings));
        self.explain(printed)?;
        if self.with_events {
            // A gap is called filled only after its readings.
            let printed = self.print_events(arrival);
            self.explain(printed)?;
        }
        Ok(())
    }

    fn print_events(&mut self, arrival: &Arrival) -> io::Result<()> {
        let mut lines = Vec::new();
        for notice in &arrival.notices {
            lines.extend(events::of_notice(notice)?);
        }
        if let Some(announcement) = &arrival.announcement {
            match events::of_announcement(announcement) {
                Ok(line) => lines.push(line),
                Err(error) => log::warn!(
                    "{}: refused a status or a result: {error}",
                    printable(&announcement.gateway)
                ),
            }
        }
        self.is_unsynced |= !lines.is_empty();
        lines.iter().try_for_each(|line| self.printer.print_line(line))
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.persistent && std::mem::take(&mut self.is_unsynced) {
            self.explain(stdout::sync())?;
        }
        Ok(())
    }

    /// A closed pipe is a normal end for someone who only watches, as through `head`. For a
    /// session it is a failure, which a supervisor must see.
    fn explain(&self, outcome: io::Result<()>) -> io::Result<()> {
        match outcome {
            Err(error) if self.persistent => Err(io::Error::other(format!(
                "cannot write the readings: {error}; those that were not written are kept for the next start"
            ))),
            outcome => outcome,
        }
    }
}

fn check(args: &Args) -> Result<(), Failure> {
    let fault = if matches!(args.broker.prefix.split('/').next(), Some("$share" | "$queue")) {
        "--prefix cannot be a shared subscription, because sub needs all numbers of a gateway to \
         tell repeats and gaps; divide the work with --gateway"
    } else if args.state.as_ref().is_some_and(|path| path.starts_with("~")) {
        "--state starts with ~, which only a shell expands; give the whole path"
    } else {
        return Ok(());
    };
    Err(Failure::Usage(fault.into()))
}

/// Takes the folder for the session's state, if there is a session.
fn state_folder(args: &Args, broker: &Broker) -> Result<Option<Folder>, Failure> {
    let path = match (&args.broker.client_id, &args.state) {
        (None, _) => return Ok(None),
        (_, Some(path)) => path.clone(),
        (_, None) => state_home()?.join("ampgate/sub").join(session_name(broker)),
    };
    let folder = Folder::new(&path, Area::Receiver);
    folder.lock().map_err(|error| {
        io::Error::other(match error.kind() {
            io::ErrorKind::ResourceBusy => format!(
                "another ampgate is using the state in {}; each sub needs its own --client-id and --state",
                path.display()
            ),
            _ => format!("cannot keep the session's state: {error}; choose a folder with --state"),
        })
    })?;
    log::info!("the session's state is in {}", path.display());
    Ok(Some(folder))
}

fn open_state<'a>(
    folder: Option<&'a Folder>,
    prefix: &str,
) -> io::Result<(Box<dyn Store + 'a>, Receiver)> {
    let Some(folder) = folder else {
        return Ok((Box::new(InMemory::default()), Receiver::new(prefix)));
    };
    let (store, receiver) = StateFolder::open(folder, prefix, clock::random()?, clock::now())?;
    Ok((Box::new(store), receiver))
}

/// The XDG Base Directory Specification says to ignore a value that is not an absolute path.
fn state_home() -> Result<PathBuf, Failure> {
    let given = std::env::var_os("XDG_STATE_HOME").filter(|it| Path::new(it).is_absolute());
    let usual = || Some(std::env::home_dir()?.join(".local/state"));
    given.map(PathBuf::from).or_else(usual).ok_or_else(|| {
        Failure::Usage("this user has no home folder; choose a folder with --state".into())
    })
}

/// A file name for a client id at one broker. The checksum keeps ids apart that look the same here.
fn session_name(Broker { client_id, url, .. }: &Broker) -> String {
    let session = format!("{client_id}@{}-{}", url.host.to_lowercase(), url.port);
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "@.-".contains(letter);
    let plain = session.chars().take(200).map(|letter| if is_plain(letter) { letter } else { '_' });
    format!("{}-{:08x}", plain.collect::<String>(), crc32fast::hash(session.as_bytes()))
}

fn sum_up(receiver: &Receiver, persistent: bool) {
    for notice in receiver.outstanding() {
        log::warn!("still open: {notice}");
    }
    let fate = if persistent { "are kept for the next start" } else { "were never decoded" };
    for (hash, gateway, payloads) in receiver.held() {
        log::warn!(
            "still open: {}: {payloads} payloads {fate}, for want of the catalog {hash}",
            printable(gateway)
        );
    }
    if let dropped @ 1.. = receiver.dropped() {
        log::warn!("{dropped} payloads were dropped, because too many waited for their catalogs");
    }
    let totals = receiver.totals();
    log::info!(
        "messages received: {}, repeats dropped: {}, given up by their gateways: {}",
        totals.received,
        totals.repeats,
        totals.lost
    );
}
