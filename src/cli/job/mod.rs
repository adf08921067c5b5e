//! `ampgate job`: signs a job, sends it to gateways, and waits for their results.
//!
//! | File | Job |
//! |---|---|
//! | `order`, `folder` | Turn the arguments, and a configuration's folder, into a job |
//! | `signer` | Signs it |
//! | `rollout` | Decides which gateways get it next |
//! | `session`, `exchange` | Talk to the broker, and follow one gateway's answers |
//! | `authority` | Hands a request to the vendor's CA program |
//! | `report` | Prints results and outputs |

mod authority;
mod exchange;
mod folder;
mod order;
mod report;
mod rollout;
mod session;
mod signer;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::order::{Kind, Order};
use self::report::Report;
use self::rollout::Rollout;
use self::session::Session;
use self::signer::Signer;
use super::broker_args::BrokerArgs;
use super::output::Format;
use super::{Failure, block_on, parse_duration, stop_after};
use crate::manage::job::MAX_ID;
use crate::source::read_bounded;
use crate::source::scalar::Name;

#[derive(clap::Args)]
#[command(
    subcommand_precedence_over_arg = true,
    mut_arg("gateways", |it| it.help("A gateway's id; repeat it, or give several with commas")),
    mut_args(|it| { let is_option = !it.is_positional(); it.global(is_option) }),
)]
pub struct Args {
    #[command(flatten)]
    broker: BrokerArgs,
    /// A file with one gateway's id on each line
    #[arg(long = "gateways", value_name = "FILE")]
    list: Option<PathBuf>,
    /// The minisign secret key to sign with
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// A file whose first line is that key's password [default: ask, if it has one]
    #[arg(long, value_name = "FILE")]
    key_password_file: Option<PathBuf>,
    /// Stop waiting for a gateway that has said nothing for this long; its job stays
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    timeout: Duration,
    /// The most gateways in one wave; a change begins with one, and its waves grow to this
    #[arg(long, value_name = "N", default_value = "16", value_parser = clap::value_parser!(u16).range(1..))]
    wave: u16,
    /// Begin no further wave of a change when more than this many gateways have failed
    #[arg(long, value_name = "N", default_value = "0")]
    max_failures: usize,
    /// Save what each gateway fetches in this folder, and do not print it
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// For a broker without retained messages; a job then waits only in the gateway's session
    #[arg(long)]
    no_retain: bool,
    /// The job's id [default: the microseconds since 1970]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..MAX_ID))]
    id: Option<u64>,
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    kind: Kind,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let broker = args.broker.broker_of_fleet("job")?;
    let gateways = gateways(args).map_err(Failure::Usage)?;
    let order = Order::new(&args.kind).map_err(Failure::Usage)?;
    if gateways.is_empty() && !order.answers_requests {
        return Err(Failure::Usage(
            "name a gateway with --gateway, or a list with --gateways".into(),
        ));
    }
    let report = Report::new(&order, gateways.len(), args.format, args.output.as_deref())?;
    let no_key =
        || Failure::Usage("give the minisign secret key to sign with, as --key FILE".into());
    let key = args.key.as_deref().ok_or_else(no_key)?;
    let signer = Signer::load(key, args.key_password_file.as_deref(), args.id);
    let signer = signer.map_err(Failure::Usage)?;
    let rollout = Rollout::new(gateways, args.wave.into(), order.is_change, args.max_failures);
    let mut session = Session::new(args, broker, order, signer, rollout, report)?;
    block_on(async {
        let stop = stop_after(None)?;
        tokio::select! {
            outcome = session.run() => outcome?,
            () = stop => {}
        }
        session.finish().await.map_err(io::Error::other)
    })
}

/// The ids in the order in which they were given, each once.
fn gateways(args: &Args) -> Result<Vec<String>, String> {
    let mut ids = Vec::new();
    for id in args.broker.gateways.iter().flat_map(|it| it.split(',')) {
        ids.push(Name::parse(id).ok_or("--gateway takes ids such as home-42")?.0);
    }
    if let Some(path) = &args.list {
        ids.extend(read_list(path).map_err(|why| format!("{}: {why}", path.display()))?);
    }
    let mut seen = BTreeSet::new();
    ids.retain(|id| seen.insert(id.clone()));
    Ok(ids)
}

/// No error quotes a line, because the file could be a key that was named by mistake.
fn read_list(path: &Path) -> Result<Vec<String>, String> {
    let bytes = read_bounded(path)?;
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n");
    let mut ids = Vec::new();
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let id = line.split('#').next().unwrap_or_default().trim();
        if !id.is_empty() {
            let wrong = || format!("line {number} is not one gateway's id, such as home-42");
            ids.push(Name::parse(id).ok_or_else(wrong)?.0);
        }
    }
    if ids.is_empty() { Err("it names no gateway".into()) } else { Ok(ids) }
}
