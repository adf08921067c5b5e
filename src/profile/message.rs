//! A message of a profile.

use std::time::Duration;

use super::report::matches;
use super::{ALARM_TOPIC, Alarm, Formula, PointSpec, Register, ReportRule};
use crate::model::{Point, PointType, Raw};

/// Parts of a name that show a number or a text to be an alarm.
const ALARM_WORDS: [&str; 6] = ["alarm", "fault", "error", "warning", "protection", "code"];

/// A group of points that are read and reported together, such as one CAN frame or one set of
/// registers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MessageSpec {
    pub id: u32,
    pub name: String,
    pub topic: String,
    pub report: ReportRule,
    /// Takes the place of the device's period.
    pub poll: Option<Duration>,
    /// What asks for this message, where the protocol itself does not say.
    pub request: Option<Request>,
    /// `frame` and `can`: it comes in several frames, each a number and this many bytes.
    pub part_bytes: Option<usize>,
    /// The number of the first of those frames, if the profile states it.
    pub first_part: Option<u8>,
    /// After a pause of this length the message is news, even if it says what it said before.
    pub new_after: Option<Duration>,
    /// `pylontech`: the bytes before the first module's data.
    pub header_bytes: usize,
    /// `pylontech`: one request can ask all modules.
    pub all_modules: bool,
    /// `pylontech` and `frame`: it is never asked for, but derived from all modules together.
    pub is_stack: bool,
    /// It has no values while all bits of its registers or of its payload are set.
    pub all_ones_unavailable: bool,
    /// `mqtt`: it comes only on topics that end with these levels.
    pub suffix: Option<String>,
    /// `mqtt`: it comes only in documents that have these values, each at its JSON pointer.
    pub selectors: Vec<(String, serde_json::Value)>,
    /// `mqtt`: the JSON pointer to the time of a program's line, if it is not under a usual key.
    pub time: Option<String>,
    pub points: Vec<PointSpec>,
    pub repeat: Option<Repeat>,
    pub placement: Placement,
    /// Modbus: the message describes a part, such as a battery, that a device has only while this
    /// holds. It reads the message's own registers.
    pub present: Option<Formula>,
}

/// `sunspec`: what a message's registers count from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Placement {
    /// The model whose number is the message's id.
    #[default]
    Model,
    /// They are wire addresses, outside the SunSpec map.
    Absolute,
    /// The first model with this number at which the message is present. They may pass its end.
    FromModel(u16),
}

/// What is sent to ask for a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// As they go on the line.
    Bytes(Vec<u8>),
    /// The protocol frames it, and adds the device's address. Without an id, it has the message's.
    Frame { id: Option<u32>, payload: Vec<u8> },
    /// A CAN remote frame with the message's id.
    Remote,
}

/// `sunspec`: the points whose names have `{}` come again and again, up to the model's end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Repeat {
    pub registers: u16,
}

impl MessageSpec {
    pub const AVAILABILITY: &str = "availability";
    pub const AVAILABILITY_ID: u32 = u32::MAX;

    /// The message that the gateway adds to every profile.
    pub(super) fn availability() -> Self {
        Self {
            id: Self::AVAILABILITY_ID,
            name: Self::AVAILABILITY.to_owned(),
            topic: Self::AVAILABILITY.to_owned(),
            points: vec![PointSpec::new(Point::new("online", PointType::Boolean), Vec::new())],
            ..Self::default()
        }
    }

    pub fn reported(&self) -> impl Iterator<Item = &PointSpec> {
        self.points.iter().filter(|spec| !spec.hidden)
    }

    /// The points of a decoder's message: the reported ones, and the hidden inputs of formulas.
    pub fn decoded(&self) -> impl Iterator<Item = &PointSpec> {
        self.points.iter().filter(|spec| spec.is_decoded())
    }

    /// The message with only the points that `present` reads.
    pub fn presence_check(&self) -> Option<Self> {
        let mut points = Vec::new();
        self.present.as_ref()?.visit_inputs(&mut |input| {
            points.extend(self.points.get(input.point).cloned());
        });
        Some(Self { points, ..Self::default() })
    }

    /// The point that is reported as `name`, which may have a number in it and a module before it.
    pub fn spec_of(&self, name: &str) -> Option<&PointSpec> {
        let find = |name: &str| {
            let is_item = |pattern: &str| matches(&pattern.replacen("{}", "*", 1), name);
            let exact = self.reported().find(|spec| spec.point.name == name);
            exact.or_else(|| self.reported().find(|spec| is_item(&spec.point.name)))
        };
        let (prefix, rest) = name.split_once('_').unwrap_or_default();
        let is_numbered =
            ["module", "instance"].contains(&prefix.trim_end_matches(|c: char| c.is_ascii_digit()));
        find(name).or_else(|| find(rest).filter(|_| is_numbered))
    }

    /// A SunSpec model as a device has it: its id at `address`, its length, and `length` registers.
    /// Points beyond that end are left out, and the repeating ones are spelled out.
    pub fn placed(&self, address: u16, length: u16) -> Self {
        let end = (u32::from(address) + 2 + u32::from(length)).min(1 << 16);
        let place = |spec: &PointSpec, further: u32| {
            let mut spec = spec.clone();
            for field in &mut spec.fields {
                let moves = field.registers.iter_mut().map(|register| (register, further));
                for (register, further) in moves.chain(field.exponent.iter_mut().map(|it| (it, 0)))
                {
                    let moved = u32::from(register.address) + u32::from(address) + further;
                    *register =
                        Register { address: (moved < end).then_some(moved as u16)?, ..*register };
                }
            }
            Some(spec)
        };
        let (repeating, fixed): (Vec<_>, Vec<_>) =
            self.points.iter().partition(|spec| spec.point.name.contains("{}"));
        let mut points: Vec<PointSpec> = fixed.iter().filter_map(|spec| place(spec, 0)).collect();
        if let Some(repeat) = self.repeat {
            for number in 1..=u32::from(u8::MAX) {
                let further = (number - 1) * u32::from(repeat.registers);
                points.extend(repeating.iter().filter_map(|spec| place(spec, further)).map(
                    |mut spec| {
                        spec.point.name = spec.point.name.replacen("{}", &number.to_string(), 1);
                        spec
                    },
                ));
            }
        }
        Self { points, repeat: None, ..self.clone() }
    }
}

impl MessageSpec {
    /// Whether `raw` of `point` is a raised alarm. `topic` is the one that the site routes this
    /// message to, and `point` is as it is reported, with its module and its number in a list.
    pub fn is_raised(&self, topic: &str, point: &Point, raw: Raw<'_>) -> bool {
        self.alarm(topic, point).is_raised(point, raw)
    }

    /// When `point` is a raised alarm: as the profile marks it, or else by default.
    pub fn alarm(&self, topic: &str, point: &Point) -> &Alarm {
        let spec = self.spec_of(&point.name);
        if let Some(marked) = spec.and_then(|spec| spec.alarm.as_ref()) {
            return marked;
        }
        let is_alarm_message = [topic, &self.topic, &self.name].contains(&ALARM_TOPIC);
        let is_multiplexor = spec.is_some_and(|spec| spec.multiplexor);
        if is_alarm_message && !is_multiplexor && self.looks_like_an_alarm(point) {
            &Alarm::UnlessFine
        } else {
            &Alarm::Never
        }
    }

    /// An alarm message may also carry measurements, and counts beside its flags.
    fn looks_like_an_alarm(&self, point: &Point) -> bool {
        if !point.unit.is_empty() || point.counter {
            return false;
        }
        let name = point.name.to_lowercase();
        let has_flags = self.reported().any(|spec| spec.point.kind == PointType::Boolean);
        let is_named_so = ALARM_WORDS.iter().any(|word| name.contains(word));
        match point.kind {
            PointType::Boolean => true,
            PointType::Text => is_named_so,
            _ => is_named_so || !has_flags,
        }
    }
}
