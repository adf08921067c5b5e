//! `ampgate schedule`

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::output::{Format, print_json, print_table};
use super::set::{date, parse_id, parse_value, plain, submit};
use super::{ConfigFile, Failure, parse_duration};
use crate::clock;
use crate::control::{ScheduleStatus, SlotStatus};
use crate::daemon::admin::Request;
use crate::model::{self, Action, Assignment, Command, MAX_UNIX_MS, Schedule, Slot};
use crate::observe::printable;
use crate::source::{Source, choices};
use crate::status::Status;
use crate::wire::command::{in_slot, read_schedule, unix_ms};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("change").args(["json_file", "slot", "cancel"]).requires("device")))]
pub struct Args {
    /// As the configuration names it [default: show all]
    device: Option<String>,
    /// Replace the schedule with the one in this JSON file; - is standard input
    #[arg(value_name = "FILE")]
    json_file: Option<PathBuf>,
    /// Replace the schedule with these slots, such as
    /// 2026-03-02T01:00:00+01:00,3h,battery_mode=charge. START may also be now or +10m
    #[arg(long, value_name = "START,DURATION,POINT=VALUE,…")]
    slot: Vec<String>,
    /// Drop all slots, and end the running one
    #[arg(long)]
    cancel: bool,
    /// Delay all slots by one random time of up to this
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "change")]
    randomize: Option<Duration>,
    /// It must be above the stored schedule's [default: the file's, or else the next]
    #[arg(long, value_name = "NUMBER", requires = "change")]
    version: Option<u64>,
    /// Repeating an id gets the first result [default: the file's, or else a random one]
    #[arg(long, value_parser = parse_id, requires = "change")]
    id: Option<String>,
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    if let Some(command) = args.command()? {
        check_for_past_slots(&command)?;
        submit(&command, &args.file, args.format)?;
        if args.format.json {
            return Ok(());
        }
    }
    show(args)
}

impl Args {
    /// `None` if the schedule is only to be shown.
    fn command(&self) -> Result<Option<Command>, Failure> {
        let Some(device) = &self.device else { return Ok(None) };
        let mut command = match &self.json_file {
            Some(path) => read(path, device)?,
            None if self.slot.is_empty() && !self.cancel => return Ok(None),
            None => {
                let now_ms = clock::unix_ms();
                let slots = self.slot.iter().enumerate().map(|(index, text)| {
                    parse_slot(text, now_ms).map_err(|why| Failure::Usage(in_slot(index, &why)))
                });
                let slots = slots.collect::<Result<_, _>>()?;
                let action = Action::Schedule(Schedule { slots, ..Schedule::default() });
                Command { action, ..Command::default() }
            }
        };
        if let Action::Schedule(schedule) = &mut command.action {
            schedule.version = self.version.or(schedule.version);
            schedule.randomize = self.randomize.unwrap_or(schedule.randomize);
        }
        command.id = self.id.clone().unwrap_or(command.id);
        if command.id.is_empty() {
            command.id = format!("schedule-{:016x}", clock::random()?);
        }
        Ok(Some(Command { device: device.clone(), ..command }))
    }
}

/// A wrong year or offset would otherwise pass without a word, and wipe out the stored schedule.
fn check_for_past_slots(command: &Command) -> Result<(), Failure> {
    let Action::Schedule(schedule) = &command.action else { return Ok(()) };
    let mut past = 0;
    for (index, slot) in schedule.slots.iter().enumerate() {
        let age_ms = clock::unix_ms().saturating_sub(slot.start_unix_ms);
        if u128::try_from(age_ms).is_ok_and(|age_ms| age_ms >= slot.duration.as_millis()) {
            log::warn!("{}", in_slot(index, "its time has passed already"));
            past += 1;
        }
    }
    if past > 0 && past == schedule.slots.len() {
        let why = "no slot is still to come, so the stored schedule stays; --cancel removes it";
        return Err(Failure::Usage(why.into()));
    }
    Ok(())
}

fn read(path: &Path, device: &str) -> Result<Command, Failure> {
    let source = Source::read(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
    let command = read_schedule(source.text()).map_err(|why| source.file_error(printable(&why)))?;
    if !["", device].contains(&command.device.as_str()) {
        return Err(source.file_error(format!("it is for the device {:?}", command.device)).into());
    }
    Ok(command)
}

fn parse_slot(text: &str, now_ms: i64) -> Result<Slot, String> {
    let parts: Vec<&str> = text.split(',').map(str::trim).collect();
    let [start, duration, values @ ..] = &parts[..] else {
        return Err("expected START,DURATION,POINT=VALUE, such as now,3h,battery_mode=hold".into());
    };
    let start_unix_ms = match start.strip_prefix('+') {
        _ if *start == "now" => Some(now_ms),
        Some(delay) => model::parse_duration(delay)
            .and_then(|delay| now_ms.checked_add(delay.as_millis().try_into().ok()?)),
        None => unix_ms(start),
    };
    let assignment = |text: &&str| {
        let (point, value) = text.split_once('=').ok_or("expected POINT=VALUE")?;
        Ok(Assignment { point: point.trim().to_owned(), value: parse_value(value.trim())? })
    };
    Ok(Slot {
        start_unix_ms: start_unix_ms.filter(|start| (0..=MAX_UNIX_MS).contains(start)).ok_or(
            "its start must be now, like +10m, or have seconds and an offset, as in \
             2026-03-02T01:00:00+01:00",
        )?,
        duration: parse_duration(duration)?,
        values: values.iter().map(assignment).collect::<Result<_, &str>>()?,
    })
}

/// Prints the slots that have not ended.
fn show(args: &Args) -> Result<(), Failure> {
    let is_wanted = |device: &String| args.device.as_ref().is_none_or(|wanted| wanted == device);
    let mut status: Status = args.file.ask(&Request::Status)?;
    let mut slots: Vec<(String, SlotStatus)> = args.file.ask(&Request::Slots)?;
    let devices = status.devices.iter().map(|it| it.name.as_str());
    let devices = devices.chain(status.schedules.iter().map(|it| it.device.as_str()));
    if let Some(name) = args.device.as_ref().filter(|name| devices.clone().all(|it| it != *name)) {
        let known = choices(name, devices.collect::<BTreeSet<_>>());
        return Err(Failure::Usage(format!("no device is named {name:?}; {known}")));
    }
    status.schedules.retain(|schedule| is_wanted(&schedule.device));
    slots.retain(|(device, _)| is_wanted(device));
    if args.format.json {
        for ScheduleStatus { device, version, .. } in &status.schedules {
            let own: Vec<_> = slots.iter().filter(|it| it.0 == *device).map(|it| &it.1).collect();
            print_json(&serde_json::json!({"device": device, "version": version, "slots": own}))?;
        }
        return Ok(());
    }
    if status.schedules.is_empty() {
        writeln!(io::stdout(), "no schedule is stored")?;
    }
    summaries(&status).try_for_each(|line| writeln!(io::stdout(), "{}", printable(&line)))?;
    let row = |(device, slot): (String, SlotStatus)| {
        [device, date(slot.start), date(slot.end), values(&slot)]
    };
    let rows: Vec<_> = slots.into_iter().map(row).collect();
    if !rows.is_empty() {
        print_table(["DEVICE", "START", "END", "VALUES"], &rows)?;
    }
    Ok(())
}

/// One line for each stored schedule, with its running slot and its next.
pub fn summaries(status: &Status) -> impl Iterator<Item = String> {
    status.schedules.iter().map(|schedule| {
        let ScheduleStatus { device, version, slots_left, running, next, obstacle, .. } = schedule;
        let mut parts = vec![format!("{device}: schedule {version}, {slots_left} slot(s) left")];
        if let Some(slot) = running {
            let (values, end) = (values(slot), date(slot.end));
            parts.push(match obstacle {
                None => format!("now {values} until {end}"),
                Some(why) => format!("{values} is due until {end}: {why}"),
            });
        }
        parts.extend(next.iter().map(|it| format!("next {} at {}", values(it), date(it.start))));
        if *slots_left > 0 && !status.time_trusted {
            parts.push("none starts until the clock is set".to_owned());
        }
        parts.join("; ")
    })
}

fn values(slot: &SlotStatus) -> String {
    let values = slot.values.iter().map(|(point, value)| format!("{point}={}", plain(value)));
    values.collect::<Vec<_>>().join(" ")
}
