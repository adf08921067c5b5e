//! Which of a profile's points a device has given so far, and when to stop waiting for the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::config::{Bus, Device};
use crate::field::missing::needs_register;
use crate::field::protocol::modbus::codec::{BUSY, ILLEGAL_ADDRESS, ILLEGAL_VALUE};
use crate::field::protocol::modbus::overlap;
use crate::field::{Fault, Origin, Sample, Traffic, VariantStatus};
use crate::model::{Point, Uptime, Value};
use crate::profile::{MessageSpec, Placement, PointSpec, Profile, Read, Register, Transport};

/// A device that is only heard has said all that it says when nothing new comes for this long.
const SETTLED: Duration = Duration::from_millis(2500);
/// A failing read, the pause after it and the next probe take up to this many timeouts.
const TIMEOUTS_UNTIL_SETTLED: u32 = 4;
/// A device that keeps failing is given up on after this long.
const LONGEST: Duration = Duration::from_mins(1);
/// One profile serves many makes of battery, and each sends only some of its frames. All send these.
const ESSENTIALS: [&str; 3] = ["soc", "voltage", "current"];
const MAX_LISTED: usize = 12;
const MAX_CAUSES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Absent,
    Unavailable,
    Known,
}

struct Message {
    points: Arc<[Point]>,
    states: Vec<State>,
    is_heard: bool,
}

/// Tracks which points one device has given. Pass it all that the sink gets, and stop at
/// `settled_at`.
pub struct Coverage {
    profile: Arc<Profile>,
    /// We ask for every message.
    is_asking: bool,
    /// How long a request and its retry can take.
    request_timeout: Duration,
    messages: BTreeMap<Origin, Message>,
    registers: BTreeSet<Register>,
    variant: VariantStatus,
    /// The faults that can explain a missing point.
    causes: Vec<Fault>,
    /// A read has failed in a way that takes some probes to narrow down.
    is_probing: bool,
    /// When the device first and last told us something that we did not have.
    news: Option<(Uptime, Uptime)>,
}

impl Coverage {
    pub fn new(bus: &Bus, device: &Device) -> Self {
        let profile = device.profile.clone();
        Self {
            is_asking: !bus.listen_only && profile.spoken().iter().all(|it| profile.is_polled(it)),
            request_timeout: SETTLED
                .max(TIMEOUTS_UNTIL_SETTLED * device.timeout(bus) + 2 * device.gap),
            profile,
            messages: BTreeMap::new(),
            registers: BTreeSet::new(),
            variant: VariantStatus::default(),
            causes: Vec::new(),
            is_probing: false,
            news: None,
        }
    }

    pub fn is_asking(&self) -> bool {
        self.is_asking
    }

    fn note_news(&mut self, now: Uptime) {
        self.news = Some((self.news.map_or(now, |(first, _)| first), now));
    }

    pub fn handle_expected(&mut self, origin: Origin, points: &Arc<[Point]>) {
        if self.messages.get(&origin).is_none_or(|known| known.points != *points) {
            let states = vec![State::Absent; points.len()];
            self.messages
                .insert(origin, Message { points: points.clone(), states, is_heard: false });
        }
    }

    pub fn handle_message(&mut self, sample: Sample<'_>, now: Uptime) {
        self.handle_expected(sample.origin, sample.points);
        let Some(message) = self.messages.get_mut(&sample.origin) else { return };
        let mut is_news = !std::mem::replace(&mut message.is_heard, true);
        let values = sample.points.iter().zip(sample.values.iter());
        for (known, (point, raw)) in message.states.iter_mut().zip(values) {
            let state = match point.value(raw) {
                None => continue,
                Some(Value::Unavailable) => State::Unavailable,
                Some(_) => State::Known,
            };
            is_news |= *known == State::Absent;
            *known = state;
        }
        if is_news {
            self.note_news(now);
        }
    }

    pub fn handle_traffic(&mut self, traffic: Traffic<'_>, now: Uptime) {
        let Traffic::Registers(read, _) = traffic else { return };
        let before = self.registers.len();
        self.registers.extend(read.registers());
        if self.registers.len() > before {
            self.note_news(now);
        }
    }

    pub fn handle_variant(&mut self, status: &VariantStatus) {
        self.variant = status.clone();
    }

    pub fn handle_fault(&mut self, fault: Fault, now: Uptime) {
        match fault {
            // It reads what it likes, in its own time.
            Fault::OtherMaster => self.is_asking = false,
            Fault::Exception { code: ILLEGAL_ADDRESS | ILLEGAL_VALUE, .. }
            | Fault::NoAnswer { .. }
            | Fault::Refused { .. }
            | Fault::Short { .. } => self.add_cause(fault),
            Fault::Exception { .. } | Fault::Garbled { .. } => {
                self.is_probing = true;
                self.add_cause(fault);
            }
            Fault::Unanswered { .. } if !self.causes.contains(&fault) => {
                self.is_probing = true;
                self.add_cause(fault);
                self.note_news(now);
            }
            Fault::Silent { .. } | Fault::Unreachable { .. } => {
                self.is_probing = true;
                if self.news.is_some() {
                    self.note_news(now);
                }
            }
            _ => {}
        }
    }

    /// A read that was split makes way for its parts.
    fn add_cause(&mut self, fault: Fault) {
        let is_replaced = |earlier: &Fault| match read_of(*earlier).zip(read_of(fault)) {
            Some((earlier, later)) => overlap(earlier, later),
            None => *earlier == fault,
        };
        self.causes.retain(|earlier| !is_replaced(earlier));
        if self.causes.len() < MAX_CAUSES {
            self.causes.push(fault);
        }
    }

    /// When nothing more is to be expected. `None` until the device has said something.
    pub fn settled_at(&self) -> Option<Uptime> {
        let (first, last) = self.news?;
        // A stack may have further modules.
        if !self.is_asking || self.profile.protocol.spec().has_modules {
            return Some(last + SETTLED);
        }
        let has_messages =
            !self.messages.is_empty() && self.unheard().all(|spec| self.is_refused(spec));
        let is_explained = !self.is_probing && !self.causes.is_empty();
        let has_points = is_explained || self.missing().is_none();
        let pause = match (has_messages && has_points, self.withheld()) {
            (true, None) => Duration::ZERO,
            // The evidence for a variant may come with the next round.
            (true, Some(_)) => SETTLED,
            (false, _) => self.request_timeout,
        };
        Some((last + pause).min(first + LONGEST.max(2 * self.request_timeout)))
    }

    /// The messages that should have come by now, and have not.
    fn unheard(&self) -> impl Iterator<Item = &MessageSpec> {
        let seems_dead = |&(index, spec): &(usize, &MessageSpec)| {
            let mut parts =
                self.messages.iter().filter(|(origin, _)| origin.message == index).peekable();
            if parts.peek().is_none() {
                return self.is_expected(spec);
            }
            parts.all(|(_, message)| !message.is_heard)
        };
        self.profile.spoken().iter().enumerate().filter(seems_dead).map(|(_, spec)| spec)
    }

    /// Whether the device has refused a register of each of the message's points.
    fn is_refused(&self, spec: &MessageSpec) -> bool {
        let refuses = |register| {
            let refusals = self.causes.iter().filter(|it| matches!(it, Fault::Exception { .. }));
            refusals.filter_map(|&it| read_of(it)).any(|read| read.index_of(register).is_some())
        };
        spec.points.iter().flat_map(|it| &it.fields).all(|field| field.all_registers().any(refuses))
    }

    fn is_expected(&self, spec: &MessageSpec) -> bool {
        let is_seldom = spec.topic == "alarm" || spec.poll.is_some_and(|period| period > SETTLED);
        let protocol = self.profile.protocol.spec();
        // A device says itself which models, keys and parts it has.
        let is_optional = protocol.has_models || protocol.takes("key") || spec.present.is_some();
        if is_optional || spec.is_stack || spec.reported().next().is_none() {
            return false;
        }
        // A DBC file describes a whole network, of which a site has a part.
        let may_be_absent =
            protocol.transport == Transport::Can && self.profile.is_discovered(spec);
        self.is_asking || !(is_seldom || may_be_absent)
    }

    /// The points in this state, each with its spec.
    fn points(&self, wanted: State) -> impl Iterator<Item = (&str, &PointSpec)> {
        self.messages.iter().flat_map(move |(origin, message)| {
            let spec = &self.profile.messages[origin.message];
            let is_due = message.is_heard || self.is_asking;
            let points = message.points.iter().zip(&message.states);
            let points = points.filter(move |(_, state)| is_due && **state == wanted);
            points.filter_map(|(point, _)| Some((point.name.as_str(), spec.spec_of(&point.name)?)))
        })
    }

    /// The names of the points that have not come. One that depends on another is left out.
    pub fn missing(&self) -> Option<String> {
        let is_plain = |spec: &PointSpec| spec.fields.iter().any(|field| field.when.is_none());
        let absent = self
            .points(State::Absent)
            .filter(|(_, spec)| is_plain(spec) || self.lacks_input(spec))
            .map(|it| it.0);
        let is_unnamed = |spec: &&MessageSpec| {
            self.messages.keys().all(|origin| self.profile.messages[origin.message].id != spec.id)
        };
        let unheard = self.unheard().filter(is_unnamed).flat_map(MessageSpec::reported);
        list(absent.chain(unheard.map(|spec| spec.point.name.as_str())), ", ")
    }

    /// Whether the point is a sum or a formula, and something that it reads has not come.
    fn lacks_input(&self, spec: &PointSpec) -> bool {
        if !spec.fields.is_empty() {
            return false;
        }
        if self.profile.protocol.modbus().is_none() {
            return !self.causes.is_empty();
        }
        let has_it = |it: &&MessageSpec| it.points.iter().any(|own| std::ptr::eq(own, spec));
        let is_lacking = |register| !self.registers.contains(&register);
        let message = self.profile.messages.iter().find(has_it);
        message.is_some_and(|message| {
            // A SunSpec formula may read a model that the device does not claim to have.
            let has_addresses = !self.profile.protocol.spec().has_models
                || message.placement == Placement::Absolute;
            has_addresses && needs_register(spec, message, &self.profile, &is_lacking)
        })
    }

    /// Whether the device says "no value" for every point that it gives.
    pub fn has_no_values(&self) -> bool {
        // A point with a factor or a formula may only be withheld.
        let is_as_sent = |spec: &PointSpec| spec.factors.is_empty() && !spec.is_derived;
        self.points(State::Known).next().is_none()
            && self.points(State::Unavailable).any(|(_, spec)| is_as_sent(spec))
    }

    /// Whether requests have failed, and only because the device was busy.
    pub fn is_only_busy(&self) -> bool {
        let is_busy =
            |it: &Fault| matches!(it, Fault::Exception { code, .. } if BUSY.contains(code));
        !self.causes.is_empty() && self.causes.iter().all(is_busy)
    }

    /// The points that are withheld for want of a variant, and the variants to choose from.
    pub fn withheld(&self) -> Option<(String, String)> {
        let known: Vec<&str> = self.variant.known.iter().flat_map(|it| it.split(", ")).collect();
        let names = |group| self.profile.variants_of(group).map(|(_, it)| it.name.as_str());
        let mut unknown = (0..self.profile.variant_groups())
            .filter(|&group| names(group).all(|name| !known.contains(&name)));
        unknown.find_map(|group| {
            let dependents = self.profile.points_that_depend_on(group);
            let depends = |spec: &PointSpec| dependents.iter().any(|it| std::ptr::eq(*it, spec));
            let points = self.points(State::Unavailable).filter(|(_, spec)| depends(spec));
            list(points.map(|it| it.0), ", ").zip(list(names(group), ", "))
        })
    }

    /// Whether a battery that speaks unasked has sent what every make of it sends.
    pub fn has_essentials(&self) -> bool {
        let has = |name| self.points(State::Known).any(|(known, _)| known == name);
        self.profile.protocol.spec().transport == Transport::Can && ESSENTIALS.into_iter().all(has)
    }

    /// The faults behind the missing points, in words.
    pub fn causes(&self) -> Option<String> {
        let is_open = |fault: &&Fault| {
            read_of(**fault)
                .is_none_or(|read| read.registers().any(|it| !self.registers.contains(&it)))
        };
        let (mut unanswered, mut causes) = (Vec::new(), Vec::new());
        for fault in self.causes.iter().filter(is_open) {
            match fault {
                Fault::Unanswered { read, .. } => unanswered.push(read.to_string()),
                _ => causes.push(fault.to_string()),
            }
        }
        let reads = list(unanswered.iter().map(String::as_str), ", ");
        causes.extend(reads.map(|reads| format!("there is no usable reply for {reads}")));
        list(causes.iter().map(String::as_str), "; ")
    }
}

fn read_of(fault: Fault) -> Option<Read> {
    match fault {
        Fault::Exception { read, .. }
        | Fault::Garbled { read, .. }
        | Fault::Unanswered { read, .. } => Some(read),
        _ => None,
    }
}

/// The first few items, and how many more there are. `None` if there is none.
pub fn list<'a>(mut items: impl Iterator<Item = &'a str>, separator: &str) -> Option<String> {
    let first: Vec<&str> = items.by_ref().take(MAX_LISTED).collect();
    match items.count() {
        0 => (!first.is_empty()).then(|| first.join(separator)),
        more => Some(format!("{} and {more} more", first.join(separator))),
    }
}
