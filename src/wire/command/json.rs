//! Commands and results as JSON. Numbers keep their digits, and values their order.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::{INEXACT, ONE_FORM, checked, in_slot};
use crate::model::{
    Action, Assignment, Command, CommandResult, CommandStatus, Moment, PointValue, Schedule, Slot,
    parse_decimal, parse_duration,
};

pub const KEYS: [&str; 13] = [
    "id",
    "device",
    "point",
    "value",
    "expires",
    "ttl",
    "hold",
    "issued",
    "values",
    "release",
    "version",
    "randomize",
    "slots",
];

/// The id of a command, and whether it is a schedule.
pub fn outline(payload: &[u8]) -> Option<(String, bool)> {
    let fields = Fields::parse(payload).ok()?;
    Some((fields.text("id").ok().flatten().unwrap_or_default(), fields.raw("slots").is_some()))
}

pub fn command(payload: &[u8]) -> Result<Command, String> {
    let fields = Fields::parse(payload)?;
    fields.check_keys(&KEYS)?;
    fields.text("device")?.ok_or("it has no device")?;
    fields.command()
}

/// Reads a schedule that a person has saved. Its id and its device are empty if it names none.
pub fn read_schedule(text: &str) -> Result<Command, String> {
    let fields = Fields::parse(text.as_bytes())?;
    fields.check_keys(&KEYS)?;
    fields.raw("slots").ok_or("it has no slots")?;
    checked(fields.command()?)
}

/// Numbers stay text until they are decimals, so that nothing is rounded on the way.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

/// A map would hide a key that is given twice.
impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

impl<'a> Fields<'a> {
    fn parse(payload: &'a [u8]) -> Result<Self, String> {
        let payload = payload.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(payload);
        serde_json::from_slice(payload).map_err(|error| format!("it is no JSON object: {error}"))
    }

    fn raw(&self, key: &str) -> Option<&str> {
        let (_, raw) = self.0.iter().find(|(own, _)| own == key)?;
        Some(raw.get()).filter(|&raw| raw != "null")
    }

    fn text(&self, key: &str) -> Result<Option<String>, String> {
        self.raw(key)
            .map(serde_json::from_str)
            .transpose()
            .map_err(|_| format!("{key} must be a string"))
    }

    fn parsed<T>(
        &self,
        key: &str,
        example: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let wrong = || format!("{key} must be like \"{example}\"");
        self.text(key).map_err(|_| wrong())?.map(|text| parse(&text).ok_or_else(wrong)).transpose()
    }

    fn span(&self, key: &str) -> Result<Option<Duration>, String> {
        self.parsed(key, "60s", parse_duration)
    }

    fn date(&self, key: &str) -> Result<Option<i64>, String> {
        self.parsed(key, "2026-03-01T12:00:30Z", unix_ms)
    }

    /// An unknown key is refused: a misspelt `hold` would be held for longer than was meant.
    fn check_keys(&self, known: &[&str]) -> Result<(), String> {
        for (at, (key, _)) in self.0.iter().enumerate() {
            if !known.contains(&key.as_str()) {
                return Err(format!("unknown key {key:?}"));
            } else if self.0[..at].iter().any(|(earlier, _)| earlier == key) {
                return Err(format!("{key} is given twice"));
            }
        }
        Ok(())
    }

    fn command(&self) -> Result<Command, String> {
        Ok(Command {
            id: self.text("id")?.unwrap_or_default(),
            device: self.text("device")?.unwrap_or_default(),
            action: self.action()?,
            expires_unix_ms: self.date("expires")?,
            ttl: self.span("ttl")?,
            hold: self.span("hold")?,
            issued_unix_ms: self.date("issued")?,
        })
    }

    fn action(&self) -> Result<Action, String> {
        let is_release = match self.raw("release") {
            None | Some("false") => false,
            Some("true") => true,
            Some(_) => return Err("release must be true or false".into()),
        };
        let (point, slots) = (self.text("point")?, self.raw("slots"));
        if slots.is_none() && self.raw("version").or(self.raw("randomize")).is_some() {
            return Err("version and randomize are only for slots; \"slots\":[] cancels".into());
        }
        match (self.raw("value"), self.raw("values"), is_release, slots) {
            (None, None, false, None) => Err("it has no value".into()),
            (Some(raw), None, false, None) => {
                Ok(Action::set(&point.ok_or("it has no point")?, value(raw)?))
            }
            (None, None, true, None) => Ok(Action::Release(point)),
            (None, Some(_), false, None) | (None, None, false, Some(_)) if point.is_some() => {
                Err("point is only for value and release".into())
            }
            (None, Some(raw), false, None) => values(raw).map(Action::Set),
            (None, None, false, Some(raw)) => self.schedule(raw).map(Action::Schedule),
            _ => Err(ONE_FORM.into()),
        }
    }

    fn schedule(&self, slots: &str) -> Result<Schedule, String> {
        let slots: Vec<Fields<'_>> =
            serde_json::from_str(slots).map_err(|_| "slots must be a list of objects")?;
        let slots = slots.iter().enumerate();
        let version = self.raw("version").map(|raw| raw.parse().ok().filter(|&it: &u64| it > 0));
        Ok(Schedule {
            version: version
                .map(|it| it.ok_or("version must be a whole number from 1"))
                .transpose()?,
            randomize: self.span("randomize")?.unwrap_or_default(),
            slots: slots
                .map(|(index, fields)| fields.slot().map_err(|why| in_slot(index, &why)))
                .collect::<Result<_, _>>()?,
        })
    }

    fn slot(&self) -> Result<Slot, String> {
        self.check_keys(&["start", "duration", "values"])?;
        Ok(Slot {
            start_unix_ms: self.date("start")?.ok_or("it has no start")?,
            duration: self.span("duration")?.ok_or("it has no duration")?,
            values: values(self.raw("values").ok_or("it has no values")?)?,
        })
    }
}

fn values(raw: &str) -> Result<Vec<Assignment>, String> {
    let Fields(members) =
        Fields::parse(raw.as_bytes()).map_err(|_| "values must be like {\"limit\":40}")?;
    let assignment = |(point, raw): (String, &RawValue)| {
        Ok(Assignment { value: value(raw.get()).map_err(|why| format!("{point}: {why}"))?, point })
    };
    members.into_iter().map(assignment).collect()
}

fn value(raw: &str) -> Result<PointValue, &'static str> {
    match raw {
        "true" | "false" => Ok(PointValue::Label(raw.to_owned())),
        "null" => Err("value must be a number or a label"),
        _ if raw.starts_with('"') => {
            serde_json::from_str(raw).map(PointValue::Label).map_err(|_| "a label must be Unicode")
        }
        _ => parse_decimal(raw).map(PointValue::Number).ok_or(INEXACT),
    }
}

/// Parses a time of RFC 3339, section 5.6. The offset is handled here, because humantime knows only
/// UTC.
pub fn unix_ms(text: &str) -> Option<i64> {
    let (local, offset_minutes) = if let Some(local) = text.strip_suffix(['Z', 'z']) {
        (local, 0)
    } else {
        let (local, offset) = text.split_at_checked(text.len().checked_sub(6)?)?;
        let sign = [("+", 1), ("-", -1)].into_iter().find(|(sign, _)| offset.starts_with(sign))?.1;
        let (hours, minutes) = offset[1..].split_once(':')?;
        let below = |limit, text: &str| text.parse().ok().filter(|it| (0..limit).contains(it));
        (local, sign * (60 * below(24_i64, hours)? + below(60, minutes)?))
    };
    let local = local.replace(['t', ' '], "T");
    let since_1970 =
        humantime::parse_rfc3339(&format!("{local}Z")).ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(since_1970.as_millis() as i64 - 60_000 * offset_minutes)
}

/// A JSON object that is written member by member, and leaves out those that are `None`.
#[derive(Default)]
struct Object(Vec<(String, Box<RawValue>)>);

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, raw)| (key, raw)))
    }
}

impl Object {
    fn add(&mut self, key: &str, value: Option<impl Serialize>) {
        let raw = value.and_then(|value| serde_json::value::to_raw_value(&value).ok());
        self.0.extend(raw.map(|raw| (key.to_owned(), raw)));
    }

    fn add_text(&mut self, key: &str, text: &str) {
        self.add(key, Some(text).filter(|text| !text.is_empty()));
    }

    fn add_span(&mut self, key: &str, span: Option<Duration>) {
        self.add(key, span.map(|span| humantime::format_duration(span).to_string()));
    }

    fn add_date(&mut self, key: &str, unix_ms: Option<i64>) {
        self.add(key, unix_ms.map(|unix_ms| Moment::default().at_date(unix_ms).date()));
    }

    /// A number is written with the decimal's own digits, which a float might round.
    fn add_value(&mut self, key: &str, value: &PointValue) {
        match value {
            PointValue::Number(number) => {
                self.add(key, RawValue::from_string(number.to_string()).ok());
            }
            PointValue::Label(label) => self.add(key, Some(label.as_str())),
        }
    }

    fn add_values(&mut self, values: &[Assignment]) {
        let mut object = Self::default();
        for Assignment { point, value } in values {
            object.add_value(point, value);
        }
        self.add("values", (!values.is_empty()).then_some(object));
    }
}

pub fn result(result: &CommandResult) -> Bytes {
    let mut object = Object::default();
    object.add("id", Some(result.id.as_str()));
    object.add_text("status", &result.status.to_string());
    if let Some(number) = result.value {
        object.add_value("value", &PointValue::Number(number));
    }
    object.add_text("label", &result.label);
    object.add_values(&result.values);
    let has_reason = !matches!(result.status, CommandStatus::Applied | CommandStatus::Scheduled);
    object.add("reason", has_reason.then_some(result.reason.as_str()));
    // One that answers no command names its device and point instead.
    if result.id.is_empty() || result.is_one_of_several {
        object.add_text("device", &result.device);
        object.add_text("point", &result.point);
    }
    object.add_date("time", result.unix_ms.filter(|_| result.is_one_of_several));
    crate::wire::json::to_bytes(&object)
}

/// The JSON that reads as `command`.
pub fn command_to_json(command: &Command) -> String {
    let mut object = Object::default();
    object.add_text("id", &command.id);
    object.add("device", Some(command.device.as_str()));
    match &command.action {
        Action::Set(values) => object.add_values(values),
        Action::Release(point) => {
            object.add("point", point.as_deref());
            object.add("release", Some(true));
        }
        Action::Schedule(Schedule { version, randomize, slots }) => {
            object.add("version", *version);
            object.add_span("randomize", Some(*randomize));
            object.add("slots", Some(slots.iter().map(slot_object).collect::<Vec<_>>()));
        }
    }
    object.add_date("expires", command.expires_unix_ms);
    object.add_span("ttl", command.ttl);
    object.add_span("hold", command.hold);
    object.add_date("issued", command.issued_unix_ms);
    String::from_utf8_lossy(&crate::wire::json::to_bytes(&object)).into_owned()
}

fn slot_object(slot: &Slot) -> Object {
    let mut object = Object::default();
    object.add_date("start", Some(slot.start_unix_ms));
    object.add_span("duration", Some(slot.duration));
    object.add_values(&slot.values);
    object
}
