//! `ampgate status`

use std::io::{self, Write};

use super::output::{Format, print_json, print_table};
use super::{ConfigFile, Failure};
use crate::config::Figure;
use crate::consumers::ConsumerStatus;
use crate::daemon::admin::Request;
use crate::field::monitor::{BusStatus, DeviceState, DeviceStatus, LastValue};
use crate::observe::{plan_size, printable, roughly};
use crate::status::{BudgetStatus, Power, Severity, Status, TopicStatus, UplinkStatus};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    format: Format,
    /// Print nothing, and exit with 0 only if the gateway runs and its disk works
    #[arg(long)]
    check: bool,
    /// Print each device's last values too
    #[arg(long, conflicts_with = "check")]
    values: bool,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let status: Status = args.file.ask(&Request::Status)?;
    match status.faults.first() {
        Some(fault) if args.check => Err(io::Error::other(fault.clone()).into()),
        None if args.check => Ok(()),
        _ if args.format.json => Ok(print_json(&status)?),
        _ => Ok(print(&status, args.values)?),
    }
}

pub fn print(status: &Status, with_values: bool) -> io::Result<()> {
    let Status { gateway, version, run, spool, devices, .. } = status;
    let uptime = roughly(status.uptime_seconds as f64);
    say(&format!("gateway {gateway}, version {version}, run {run}, up for {uptime}"))?;
    for problem in &status.problems {
        let severity = if problem.severity == Severity::Error { "error" } else { "warning" };
        say(&format!("{severity}: {}", problem.what))?;
        say(&format!("  next: {}", problem.next))?;
    }
    say(if status.problems.is_empty() { "All is well." } else { "" })?;
    power(&status.power).iter().try_for_each(|line| say(line))?;
    status.uplink.iter().try_for_each(|it| say(&uplink(it)))?;
    status.uplink.iter().try_for_each(|it| say(&month(&it.budget)))?;
    let [used, max, kept] = [spool.used_bytes, spool.max_bytes, spool.kept_bytes].map(size);
    say(&format!("spool: {used} of {max}, and {kept} of delivered data"))?;
    print_holds(status)?;
    super::schedule::summaries(status).try_for_each(|line| say(&line))?;
    super::subs::print_site(status)?;
    if let Some(manage) = &status.manage {
        say(&format!("jobs: configuration {}, {} refused", manage.configuration, manage.refused))?;
        manage.last_job.iter().try_for_each(|job| say(&format!("  last: {job}")))?;
    }
    if let Some(address) = status.http.as_ref().and_then(|http| http.listening.as_ref()) {
        say(&format!("http: listening on {address}"))?;
    }
    table(["DEVICE", "BUS", "STATE", "MESSAGES", "LAST HEARD"], devices.iter().map(device_row))?;
    table(["BUS", "PORT", "ERRORS"], status.buses.iter().map(bus_row))?;
    table(["TOPIC", "LIST", "RECEIVED", "BACKLOG"], status.topics.iter().map(topic_row))?;
    table(
        ["CONSUMER", "STATE", "BACKLOG", "DONE", "DEAD", "LOST", "LAST ERROR"],
        status.consumers.iter().map(consumer_row),
    )?;
    if !with_values {
        return Ok(());
    }
    let values =
        devices.iter().flat_map(|device| device.values.iter().map(|it| value_row(device, it)));
    table(["DEVICE", "MESSAGE", "POINT", "VALUE", "AGE"], values)
}

fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
}

/// Prints nothing if there is no row.
fn table<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = rows.collect();
    if rows.is_empty() {
        return Ok(());
    }
    say("")?;
    print_table(titles, &rows)
}

fn size(bytes: u64) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..1_048_576 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1_048_576.0),
    }
}

fn power(power: &Power) -> Option<String> {
    let signed = |watts: f64, plus, minus, still| {
        let way = match watts {
            0.0 => still,
            ..0.0 => minus,
            _ => plus,
        };
        format!("{way} {} W", watts.abs())
    };
    let with_devices = |(figure, words): (Figure, Option<String>)| {
        let devices = power.sources.get(figure.name()).map(|it| it.devices.join(" + "));
        match (words, devices) {
            (Some(words), Some(devices)) => Some(format!("{words} ({devices})")),
            (None, Some(devices)) => Some(format!("no more {} from {devices}", figure.name())),
            (words, None) => words,
        }
    };
    let parts = [
        (Figure::Pv, power.pv.map(|watts| format!("sun {watts} W"))),
        (Figure::Inverter, power.inverter.map(|watts| format!("inverter {watts} W"))),
        (Figure::Load, power.load.map(|watts| format!("house {watts} W"))),
        (Figure::Grid, power.grid.map(|it| signed(it, "importing", "exporting", "grid"))),
        (Figure::Battery, power.battery.map(|it| signed(it, "charging", "discharging", "battery"))),
        (Figure::Soc, power.soc.map(|soc| format!("battery at {soc} %"))),
    ];
    let known: Vec<String> = parts.into_iter().filter_map(with_devices).collect();
    (!known.is_empty()).then(|| format!("power: {}", known.join(", ")))
}

fn uplink(uplink: &UplinkStatus) -> String {
    let UplinkStatus { overdue, delivered, lost, .. } = uplink;
    let state = match uplink {
        UplinkStatus { stalled_seconds: Some(_), .. } => "stalled",
        UplinkStatus { connected: true, .. } => "connected",
        UplinkStatus { last_error: None, budget, .. } if budget.holds_connection => {
            "closed for the budget"
        }
        _ => "not connected",
    };
    let outlook = match uplink.drain_seconds {
        Some(seconds) => format!(" (gone in about {})", roughly(seconds)),
        None if uplink.budget.holds_backlog => " (held for the budget)".to_owned(),
        None if *overdue > 0 => format!(" (the oldest for {})", roughly(uplink.oldest_seconds)),
        None => String::new(),
    };
    let sent = plan_size(uplink.sent_bytes);
    format!(
        "uplink: {state}; backlog {overdue}{outlook}, delivered {delivered}, lost {lost}; {sent} sent since the start"
    )
}

fn month(budget: &BudgetStatus) -> String {
    let (used, renews) = (plan_size(budget.used_bytes), roughly(budget.renews_seconds as f64));
    let limit = budget.limit_bytes.map(|bytes| format!(" of {}", plan_size(bytes)));
    let forecast = budget.forecast_bytes.map(|bytes| format!(", {} forecast", plan_size(bytes)));
    let [limit, forecast] = [limit, forecast].map(Option::unwrap_or_default);
    format!("month: {used}{limit} used{forecast}; starts anew in {renews}")
}

fn print_holds(status: &Status) -> io::Result<()> {
    for hold in &status.commands.holds {
        let state = match (hold.value, &hold.obstacle) {
            (Some(value), _) => {
                let value = hold.label.clone().unwrap_or(format!("{value} {}", hold.unit));
                format!("held at {} for {} s more", value.trim_end(), hold.seconds_left)
            }
            (None, Some(why)) => format!("its safe value is due, but {why}"),
            (None, None) => "its safe value is being written".to_owned(),
        };
        say(&format!("{}/{}: {state}", hold.device, hold.point))?;
    }
    Ok(())
}

fn device_row(device: &DeviceStatus) -> [String; 5] {
    let state = match device.state {
        DeviceState::Waiting => "waiting",
        DeviceState::Online => "online",
        DeviceState::Offline => "offline",
    };
    let heard = device.silent_seconds.map_or("never".into(), |it| format!("{} ago", roughly(it)));
    let state = device.variant.as_ref().map_or(state.into(), |it| format!("{state} ({it})"));
    [device.name.clone(), device.bus.clone(), state, device.messages.to_string(), heard]
}

fn bus_row(bus: &BusStatus) -> [String; 3] {
    let counts = bus.errors.iter().map(|it| format!("{}: {}", it.kind.replace('_', " "), it.count));
    let errors: Vec<String> = bus.port_error.iter().cloned().chain(counts).collect();
    let errors = if errors.is_empty() { "none".to_owned() } else { errors.join(", ") };
    [bus.name.clone(), bus.port.clone().unwrap_or_else(|| "-".into()), errors]
}

fn topic_row(TopicStatus { list, totals }: &TopicStatus) -> [String; 4] {
    let waiting = if list.realtime {
        "real-time".into()
    } else {
        format!("{} of {}", list.waiting, list.count)
    };
    [list.name.clone(), waiting, totals.received.to_string(), totals.overdue.to_string()]
}

fn value_row(device: &DeviceStatus, last: &LastValue) -> [String; 5] {
    let number = last.rounded().unwrap_or_else(|| last.value.to_string());
    let value = match (&last.value, &last.label, &last.unit) {
        (serde_json::Value::Null, ..) => "unavailable".to_owned(),
        (serde_json::Value::String(text), ..) => text.clone(),
        (_, Some(label), _) => format!("{number} ({label})"),
        (_, _, Some(unit)) => format!("{number} {unit}"),
        _ => number,
    };
    let age = format!("{}{}", roughly(last.age_seconds), if last.stale { ", stale" } else { "" });
    [device.name.clone(), last.message.clone(), last.point.clone(), value, age]
}

fn consumer_row(consumer: &ConsumerStatus) -> [String; 7] {
    let state = match consumer {
        ConsumerStatus { available: false, .. } => "unavailable".to_owned(),
        ConsumerStatus { fanning_out: true, lanes, .. } => format!("on {} lanes", lanes.len()),
        ConsumerStatus { set_aside: 1.., .. } => "retrying".to_owned(),
        ConsumerStatus { waiting: 1.., .. } => "waiting".to_owned(),
        ConsumerStatus { last_error: Some(_), .. } => "failing".to_owned(),
        _ => "ok".to_owned(),
    };
    let [backlog, done, dead, lost] =
        [consumer.backlog, consumer.done, consumer.dead, consumer.lost].map(|it| it.to_string());
    let error = consumer.last_error.clone().unwrap_or_default();
    [consumer.name.clone(), state, backlog, done, dead, lost, error]
}
