//! `ampgate ingest`

use std::net::SocketAddr;
use std::time::Duration;

use super::broker_args::BrokerArgs;
use super::{Failure, block_on};
use crate::ingest::{self, Dsn, Settings, Shard, Share};
use crate::{daemon, model};

/// Data is removed by whole days.
const SHORTEST_RETENTION: Duration = Duration::from_hours(24);
const LONGEST_RETENTION: Duration = Duration::from_hours(100 * 366 * 24);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    broker: BrokerArgs,
    // Parsed later, because clap's error would repeat a password that it holds.
    #[arg(
        long,
        value_name = "DSN",
        help = "The database, as psql takes it: postgresql://user@host/dbname, or key=value pairs. \
                The password comes from PGPASSWORD or ~/.pgpass"
    )]
    postgres: String,
    /// Share the load with the other processes of this group, by a shared subscription
    #[arg(long, value_name = "NAME", value_parser = parse_group, conflicts_with = "shard")]
    group: Option<String>,
    /// Store only the Kth of N parts of the fleet, for a broker without shared subscriptions
    #[arg(long, value_name = "K/N")]
    shard: Option<Shard>,
    /// Remove data that is older than this, such as 90d [default: keep it for ever]
    #[arg(long, value_name = "TIME", value_parser = parse_retention)]
    retention: Option<Duration>,
    /// Serve /metrics and /healthz here, such as 127.0.0.1:9470
    #[arg(long, value_name = "ADDRESS")]
    http: Option<SocketAddr>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let settings = Settings {
        broker: args.broker.broker("ingest")?,
        has_client_id: args.broker.client_id.is_some(),
        prefix: args.broker.prefix.clone(),
        gateway: args.broker.gateway().map(str::to_owned),
        share: match (&args.group, args.shard) {
            (Some(name), _) => Share::Group(name.clone()),
            (None, Some(shard)) => Share::Shard(shard),
            (None, None) => Share::All,
        },
        dsn: dsn(&args.postgres)?,
        retention: args.retention,
        http: args.http,
    };
    block_on(async { ingest::run(&settings, daemon::stop_signal()?).await })
}

fn dsn(text: &str) -> Result<Dsn, Failure> {
    // Without a home folder there are no default files, and none is to be taken from elsewhere.
    let home = std::env::home_dir().unwrap_or_else(|| "/nonexistent".into());
    let login = whoami::username().unwrap_or_default();
    Dsn::parse(text, |name| std::env::var(name).ok(), &home, &login)
        .map_err(|why| Failure::Usage(format!("--postgres: {why}")))
}

/// MQTT 5, section 4.8.2, forbids the three characters.
fn parse_group(name: &str) -> Result<String, &'static str> {
    let is_forbidden = |letter: char| letter.is_control() || "/+#".contains(letter);
    if !(1..=128).contains(&name.len()) || name.contains(is_forbidden) {
        return Err("expected a name without /, + or #, such as db");
    }
    Ok(name.into())
}

/// A bare number is refused, and so is `6m`, which someone may mean as months.
fn parse_retention(text: &str) -> Result<Duration, &'static str> {
    let allowed = SHORTEST_RETENTION..=LONGEST_RETENTION;
    let retention = model::parse_duration(text).filter(|span| allowed.contains(span));
    retention.ok_or("expected a time from a day to 100 years with its unit, such as 90d or 2y")
}
