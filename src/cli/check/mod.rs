//! `ampgate check`

mod broker;
mod estimate;
mod lines;

use std::io::{self, Write};

use estimate::Cost;
pub use estimate::estimate;
use serde::Serialize;

use super::output::{Format, print_json, print_table};
use super::{ConfigFile, Failure};
use crate::config::{Config, Uplink};
use crate::observe::plan_size;
use crate::profile::MessageSpec;
use crate::status::CertificateStatus;

/// More than one a minute. Alarms alone cause far fewer.
const MANY_SYNCS_A_DAY: u64 = 1440;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    /// Leave out the estimate of traffic and syncs, which takes a small board some seconds
    #[arg(long)]
    no_estimate: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Route<'a> {
    device: &'a str,
    /// `None` for what the gateway itself says of a device.
    id: Option<u32>,
    message: &'a str,
    topic: &'a str,
    realtime: bool,
    count: u32,
    max_age: String,
    /// The window of the summaries that are sent in place of the messages.
    #[serde(skip_serializing_if = "Option::is_none")]
    summarize: Option<String>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let (config, from_jobs) = crate::manage::loading::load(&args.file.config)?;
    let config = config.with_usable_files()?;
    if !from_jobs.is_empty() {
        log::info!("jobs have replaced {}, and their files are checked", from_jobs.join(", "));
    }
    for certificate in CertificateStatus::all(&config) {
        if let Some(problem) = certificate.defect() {
            log::warn!("the certificate of {} {problem}", certificate.key);
        }
    }
    config.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    let routes = routes(&config);
    let cost = if args.no_estimate { None } else { estimate(&config) };
    if let Some(Cost { fits_budget: Some(false), least_budget_bytes, .. }) = cost {
        log::warn!(
            "this does not fit uplink.budget, so data will be late, and lost once the spool is full; \
             raise the budget to {}, or send less with uplink.interval or uplink.summarize",
            whole_megabytes(least_budget_bytes)
        );
    }
    if args.format.json {
        routes.iter().try_for_each(print_json)?;
        return Ok(cost.iter().try_for_each(print_json)?);
    }
    let interval = config.uplink.as_ref().and_then(|uplink| uplink.interval);
    let row = |route: &Route<'_>| {
        let sent = match (&route.summarize, interval) {
            (Some(window), _) => format!("as a summary of each {window}"),
            _ if route.realtime => "at once".to_owned(),
            (None, Some(interval)) => format!("every {}", humantime::format_duration(interval)),
            (None, None) => format!("{} at a time, or after {}", route.count, route.max_age),
        };
        [
            route.device.to_owned(),
            route.id.map_or("-".to_owned(), |id| format!("{id:#04X}")),
            route.message.to_owned(),
            route.topic.to_owned(),
            sent,
        ]
    };
    if !routes.is_empty() {
        print_table(
            ["DEVICE", "ID", "MESSAGE", "TOPIC", "SENT"],
            &routes.iter().map(row).collect::<Vec<_>>(),
        )?;
        writeln!(io::stdout())?;
    }
    if let Some((cost, uplink)) = cost.zip(config.uplink.as_ref()) {
        print_cost(cost, uplink)?;
    }
    let uplink = config
        .uplink
        .as_ref()
        .map_or("has no [uplink]".into(), |uplink| format!("publishes to {}", uplink.broker.url));
    Ok(writeln!(
        io::stdout(),
        "{} is valid. {} {uplink}.",
        args.file.config.display(),
        config.gateway.id
    )?)
}

fn print_cost(cost: Cost, uplink: &Uplink) -> io::Result<()> {
    let Cost { publishes_per_day, syncs_per_day, syncs_per_day_offline, .. } = cost;
    let tls = if uplink.broker.url.tls { "TLS, " } else { "" };
    let mut out = io::stdout();
    writeln!(
        out,
        "Estimated from simulated values, with each device that is not polled sending at its poll period:\n  \
         link:  {} a month, both ways, with {tls}TCP/IP and keep-alives; {publishes_per_day} publishes a day\n  \
         flash: {syncs_per_day} syncs a day while the link is up, {syncs_per_day_offline} while it is down",
        plan_size(cost.bytes_per_month)
    )?;
    if syncs_per_day > MANY_SYNCS_A_DAY {
        writeln!(
            out,
            "  Messages that wait longer than storage.commit_interval are synced. Raising it spares the flash, \
             and lets a power cut lose that much."
        )?;
    }
    if let Some((bytes, fits)) = uplink.budget.bytes.zip(cost.fits_budget) {
        writeln!(
            out,
            "  It {} the budget of {}: with 31 days and the reserve for alarms, it needs {}.",
            if fits { "fits" } else { "does not fit" },
            plan_size(bytes),
            plan_size(cost.least_budget_bytes)
        )?;
    }
    writeln!(out)
}

/// Rounded up, and spelled as a budget is given.
pub fn whole_megabytes(bytes: u64) -> String {
    format!("{}MB", bytes.div_ceil(1_000_000))
}

fn routes(config: &Config) -> Vec<Route<'_>> {
    let mut routes = Vec::new();
    for (device, topics) in config.devices.iter().zip(&config.routes) {
        // The gateway never calls itself offline.
        let messages =
            if device.is_gateway() { device.profile.spoken() } else { &device.profile.messages };
        for (message, topic) in
            messages.iter().zip(topics.iter().map(|&topic| &config.topics[topic]))
        {
            routes.push(Route {
                device: &device.name,
                id: Some(message.id).filter(|&id| id != MessageSpec::AVAILABILITY_ID),
                message: &message.name,
                topic: &topic.name,
                realtime: topic.realtime,
                count: topic.count,
                max_age: humantime::format_duration(topic.max_age).to_string(),
                summarize: topic.summarize.map(|it| humantime::format_duration(it).to_string()),
            });
        }
    }
    routes
}
