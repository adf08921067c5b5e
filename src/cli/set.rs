//! `ampgate set`

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::Value;

use super::output::Format;
use super::{ConfigFile, Failure, parse_duration};
use crate::clock;
use crate::daemon::admin::Request;
use crate::model::{Action, Assignment, Command, MAX_UNIX_MS, PointValue, parse_decimal};
use crate::observe::printable;
use crate::status::Status;
use crate::wire::command::{Encoding, MAX_ID_BYTES, command_to_json, unix_ms};

const TTL: Duration = Duration::from_secs(10);
/// A mode takes many requests, and some devices answer only one a second.
const TTL_OF_SEVERAL: Duration = Duration::from_mins(1);

#[derive(clap::Args)]
pub struct Args {
    /// As the configuration names it
    device: String,
    /// One of the device's `writable`
    #[arg(required_unless_present = "release")]
    point: Option<String>,
    /// A number in the point's unit, a label such as charge, or for a flag true or false
    #[arg(allow_negative_numbers = true, value_parser = parse_value)]
    #[arg(required_unless_present_any = ["forget", "release"])]
    value: Option<PointValue>,
    /// Further points and their values. All are set, in order, or none
    #[arg(allow_negative_numbers = true, value_name = "POINT VALUE")]
    more: Vec<String>,
    /// Keep it up this long, and then write the safe value [default: the point's max_hold]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    #[expect(clippy::doc_markdown, reason = "it is printed as help")]
    hold: Option<Duration>,
    /// Give up if the device has not taken it by then [default: 10s for one number, else 1m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Repeating an id gets the first result, and writes nothing [default: a random one]
    #[arg(long, value_parser = parse_id)]
    id: Option<String>,
    /// End the point's hold now, or without a point all the device's holds
    #[arg(long, conflicts_with_all = ["value", "hold", "forget"])]
    release: bool,
    /// Write nothing, and drop the lease of a point whose device is gone or has moved
    #[arg(long, conflicts_with_all = ["value", "hold", "id", "json"])]
    forget: bool,
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    format: Format,
}

/// A text with no letter in it is a mistyped number, not a label.
pub fn parse_value(text: &str) -> Result<PointValue, &'static str> {
    match parse_decimal(text) {
        Some(number) => Ok(PointValue::Number(number)),
        None if text.contains(char::is_alphabetic) => Ok(PointValue::Label(text.to_owned())),
        None => Err("expected a number such as 40 or -2.5, or a label"),
    }
}

pub fn parse_id(text: &str) -> Result<String, &'static str> {
    (1..=MAX_ID_BYTES)
        .contains(&text.len())
        .then(|| text.to_owned())
        .ok_or("expected 1 to 128 bytes")
}

pub fn run(args: &Args) -> Result<(), Failure> {
    if args.forget {
        return forget(args);
    }
    let action = args.action()?;
    let is_number =
        |it: &PointValue| matches!(it, PointValue::Number(_)) || it.as_boolean().is_some();
    let is_one_number = args.more.is_empty() && args.value.as_ref().is_some_and(is_number);
    let command = Command {
        id: args.id.clone().unwrap_or(format!("set-{:016x}", clock::random()?)),
        device: args.device.clone(),
        action,
        ttl: args.ttl.or(Some(if is_one_number { TTL } else { TTL_OF_SEVERAL })),
        hold: args.hold,
        ..Command::default()
    };
    let result = submit(&command, &args.file, args.format)?;
    if args.format.json {
        return Ok(());
    }
    let (device, say) =
        (&args.device, |line: String| writeln!(io::stdout(), "{}", printable(&line)));
    let only = result.get("label").or(result.get("value"));
    let Action::Set(values) = &command.action else {
        return Ok(say(match (&args.point, only) {
            (Some(point), Some(value)) => format!("released: {device}/{point} is {}", plain(value)),
            (Some(point), None) => format!("released: {device}/{point} was not held"),
            (None, _) => format!("released: all points of {device}"),
        })?);
    };
    for Assignment { point, .. } in values {
        let value = only.unwrap_or(&result["values"][point]);
        say(format!("applied: {device}/{point} is {}", plain(value)))?;
    }
    Ok(hold_line(&command.id, &args.file).map_or(Ok(()), say)?)
}

impl Args {
    fn action(&self) -> Result<Action, Failure> {
        let (Some(point), Some(value)) = (&self.point, &self.value) else {
            return Ok(Action::Release(self.point.clone()));
        };
        let mut values = vec![Assignment { point: point.clone(), value: value.clone() }];
        for pair in self.more.chunks(2) {
            let value = pair.get(1).map_or(Err("it has no value"), |text| parse_value(text));
            let value = value.map_err(|why| Failure::Usage(format!("{}: {why}", pair[0])))?;
            values.push(Assignment { point: pair[0].clone(), value });
        }
        Ok(Action::Set(values))
    }
}

/// Has the running gateway carry out a command. Returns its result if that is a success. With
/// `--json` it prints the result, whatever it is.
pub fn submit(command: &Command, file: &ConfigFile, format: Format) -> Result<Value, Failure> {
    let json = command_to_json(command);
    Encoding::Json.command(json.as_bytes()).map_err(|error| Failure::Usage(error.why))?;
    let json: String = file.ask_slow(&Request::Set(json), command.ttl.unwrap_or_default())?;
    let result: Value = serde_json::from_str(&json).map_err(io::Error::from)?;
    let text = |key| printable(result[key].as_str().unwrap_or_default()).into_owned();
    if format.json {
        writeln!(io::stdout(), "{json}")?;
    }
    if !["applied", "scheduled"].contains(&text("status").as_str()) {
        return Err(io::Error::other(format!("{}: {}", text("status"), text("reason"))).into());
    }
    Ok(result)
}

/// A number or a label, without quotes.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Says until when the command of this id holds. `None` if it holds nothing, or the gateway does
/// not say.
fn hold_line(id: &str, file: &ConfigFile) -> Option<String> {
    let status: Status = file.ask(&Request::Status).ok()?;
    let hold = status.commands.holds.iter().find(|hold| hold.id == id && hold.value.is_some())?;
    // The status rounds down.
    let seconds = hold.seconds_left + 1;
    let until = date(unix_ms(&status.time)? / 1000 + seconds as i64);
    let left = humantime::format_duration(Duration::from_secs(seconds));
    Some(format!("it is held for {left}, until {until}"))
}

fn forget(Args { device, point, file, .. }: &Args) -> Result<(), Failure> {
    let point = point.clone().unwrap_or_default();
    let count: usize =
        file.ask(&Request::Forget { device: device.clone(), point: point.clone() })?;
    if count == 0 {
        let why = format!("{device}/{point} has no lease that waits for its device");
        return Err(io::Error::other(why).into());
    }
    Ok(writeln!(io::stdout(), "forgotten: the lease of {device}/{point}")?)
}

/// A Unix time in RFC 3339.
pub fn date(seconds: i64) -> String {
    let since_1970 = Duration::from_secs(seconds.clamp(0, MAX_UNIX_MS / 1000) as u64);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_1970).to_string()
}
