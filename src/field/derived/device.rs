//! Completes the messages of one device.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rust_decimal::{Decimal, RoundingStrategy};

use super::detect::detect;
use super::evaluate::Scope;
use super::inputs::{Arrival, Inputs, NoValue};
use super::layout::Layout;
use super::modules::Modules;
use super::variants::Variants;
use crate::config::Device;
use crate::field::{Origin, Sample, Sink, payload};
use crate::model::{Point, PointType, Raw, Uptime, Values};
use crate::profile::Formula;

/// A value that had to wait for a variant or an input is still reported if it is no older.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// A device may have been swapped or updated after a silence of this many periods, and this long.
const SWAP_PERIODS: u32 = 3;
const LEAST_SWAP_TIME: Duration = Duration::from_secs(15);
/// A data logger may ask only every five minutes.
const LONGEST_PAUSE: Duration = Duration::from_mins(6);

/// What is kept about one device between its messages, to compute its derived points.
pub struct DeviceState {
    index: usize,
    layouts: BTreeMap<Origin, Layout>,
    /// The last message from the device.
    arrival: Arrival,
    swap_time: Duration,
    /// The first message since the last silence.
    heard_since: Uptime,
    /// Another master does the asking, in its own time.
    pub is_overheard: bool,
    context: Context,
}

/// The values, modules and variants from which derived points are computed.
struct Context {
    device: Device,
    inputs: Inputs,
    modules: Modules,
    variants: Variants,
    /// The buffer for the message that is passed on.
    output: Values,
}

/// Which points of a message to report.
#[derive(Clone, Copy, PartialEq)]
enum Selection {
    All,
    /// Those that had to wait, and now have a value.
    Pending,
}

impl DeviceState {
    pub fn new(index: usize, device: &Device) -> Self {
        let period = device.profile.spoken().iter().map(|spec| device.period(spec)).min();
        Self {
            index,
            layouts: BTreeMap::new(),
            arrival: Arrival::default(),
            swap_time: LEAST_SWAP_TIME.max(SWAP_PERIODS * period.unwrap_or_default()),
            heard_since: Uptime::ZERO,
            is_overheard: false,
            context: Context {
                device: device.clone(),
                inputs: Inputs::default(),
                modules: Modules::default(),
                variants: Variants::new(device),
                output: Values::default(),
            },
        }
    }

    pub fn reported_points(&self, origin: Origin, decoded: &Arc<[Point]>) -> Arc<[Point]> {
        Layout::new(&self.context.device.profile, origin.message, decoded).reported
    }

    /// Until that message is expected again, other formulas find its points unavailable. If the part
    /// was there before, they cannot even ask that, since a total without it would be wrong.
    pub fn handle_absent(&mut self, message: usize, is_lost: bool) {
        let why = if is_lost { NoValue::Missing } else { NoValue::Unavailable };
        self.context.inputs.absent_messages.insert(message, why);
    }

    pub fn handle_expected(&mut self, message: usize) {
        self.context.inputs.absent_messages.remove(&message);
    }

    pub fn handle_message(&mut self, sample: Sample<'_>, now: Uptime, sink: &mut dyn Sink) {
        let origin = sample.origin;
        let silence = now - self.arrival.time;
        if silence >= self.swap_time || self.arrival.number == 0 {
            self.context.inputs.clear();
            // A slow master's rounds are shorter than its pauses, which are no sign of a swap.
            let round = self.arrival.time - self.heard_since;
            if !(self.is_overheard && (round..LONGEST_PAUSE).contains(&silence)) {
                self.context.variants.forget();
            }
            self.heard_since = now;
        }
        self.arrival = Arrival { time: now, number: self.arrival.number + 1 };
        let profile = &self.context.device.profile;
        let new_layout = match self.layouts.get(&origin) {
            Some(layout) if Arc::ptr_eq(&layout.decoded, sample.points) => None,
            _ => Some(Layout::new(profile, origin.message, sample.points)),
        };
        let finds_modules = origin.message == 0 && profile.protocol.spec().takes("stack");
        let mut is_stack_due = false;
        if finds_modules {
            let last =
                new_layout.as_ref().or(self.layouts.get(&origin)).and_then(|it| it.slots.last());
            let count = last.map_or(0, |slot| slot.key.module + 1);
            is_stack_due = self.follow_modules(origin.part, count, now, sink);
        }
        if let Some(old) = new_layout.and_then(|layout| self.layouts.insert(origin, layout)) {
            old.slots.iter().for_each(|slot| self.context.inputs.remove(slot.key));
        }
        if let Some(layout) = self.layouts.get_mut(&origin) {
            layout.values.clear();
            sample.values.iter().for_each(|raw| layout.values.push(raw));
            layout.arrival = self.arrival;
            self.context.learn(origin, layout);
            self.context.report(origin, layout, Selection::All, now, sink);
        }
        for (&other, layout) in &mut self.layouts {
            let can_wait = other != origin && now - layout.arrival.time <= LONGEST_WAIT;
            if can_wait && layout.slots.iter().any(|slot| slot.is_pending) {
                self.context.report(other, layout, Selection::Pending, now, sink);
            }
        }
        if is_stack_due {
            self.report_stack(now, sink);
        }
        if let Some(status) = self.context.variants.take_status() {
            sink.variant(self.index, &status);
        }
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.context.modules.deadline()
    }

    pub fn handle_timeout(&mut self, now: Uptime, sink: &mut dyn Sink) {
        if self.context.modules.handle_timeout(now) {
            self.report_stack(now, sink);
        }
    }

    /// `part` is a module's number from 1, or 0 for a reply that holds all `count` modules.
    /// True if the points of the whole stack are now due.
    fn follow_modules(
        &mut self,
        part: usize,
        count: usize,
        now: Uptime,
        sink: &mut dyn Sink,
    ) -> bool {
        let mut is_due = true;
        match part.checked_sub(1) {
            Some(module) => is_due = self.context.modules.heard_one(module, now),
            None => self.context.modules.heard_all(count, now),
        }
        while let Some(module) = self.context.modules.take_dropped(part == 0, now) {
            log::warn!("{}: module {} has dropped out", self.context.device.name, module + 1);
            self.withdraw(module, now, sink);
            is_due = true;
        }
        is_due
    }

    /// Reports each point of a module as unavailable, so that nobody goes on showing its last value.
    fn withdraw(&mut self, module: usize, now: Uptime, sink: &mut dyn Sink) {
        let Context { device, output, .. } = &mut self.context;
        for (&origin, layout) in &self.layouts {
            let has_module = layout.slots.iter().any(|slot| slot.key.module == module);
            if !has_module || device.profile.messages[origin.message].is_stack {
                continue;
            }
            output.clear();
            for slot in layout.slots.iter().filter(|slot| !slot.is_hidden) {
                output.push(if slot.key.module == module { Raw::Unavailable } else { Raw::Absent });
            }
            sink.message(Sample { origin, points: &layout.reported, values: output }, now);
        }
    }

    fn report_stack(&mut self, now: Uptime, sink: &mut dyn Sink) {
        let profile = self.context.device.profile.clone();
        for (message, spec) in profile.spoken().iter().enumerate().filter(|(_, it)| it.is_stack) {
            let origin = Origin { device: self.index, message, part: 0 };
            let layout = self.layouts.entry(origin).or_insert_with(|| {
                let points = payload::points(spec, "", &mut std::iter::empty()).into();
                Layout::new(&profile, message, &points)
            });
            layout.arrival = self.arrival;
            self.context.report(origin, layout, Selection::All, now, sink);
        }
    }
}

impl Context {
    /// Keeps the inputs that a message brings, and looks at the variant again.
    fn learn(&mut self, origin: Origin, layout: &Layout) {
        let specs = &self.device.profile.messages[origin.message].points;
        for (slot, raw) in layout.slots.iter().zip(layout.values.iter()) {
            if raw != Raw::Absent && specs[slot.key.index.point].is_input {
                self.inputs.set(slot.key, Ok(raw), layout.arrival);
            }
        }
        // A later instance of a SunSpec model describes another device, such as an inverter's meter.
        let is_sunspec = self.device.profile.protocol.spec().has_models;
        let module = layout.slots.first().map(|slot| slot.key.module);
        let scope = Scope {
            device: &self.device,
            inputs: &self.inputs,
            modules: &self.modules,
            variants: None,
            message: origin.message,
            arrival: layout.arrival,
            module: if is_sunspec { Some(0) } else { module },
            item: 1,
        };
        detect(&mut self.variants, &scope);
    }

    fn report(
        &mut self,
        origin: Origin,
        layout: &mut Layout,
        selection: Selection,
        now: Uptime,
        sink: &mut dyn Sink,
    ) {
        let message = &self.device.profile.messages[origin.message];
        let decoded = layout.values.iter().chain(std::iter::repeat(Raw::Absent));
        self.output.clear();
        for (slot, raw) in layout.slots.iter_mut().zip(decoded) {
            let spec = &message.points[slot.key.index.point];
            let scope = Scope {
                device: &self.device,
                inputs: &self.inputs,
                modules: &self.modules,
                variants: Some(&self.variants),
                message: origin.message,
                arrival: layout.arrival,
                module: (!message.is_stack).then_some(slot.key.module),
                item: 1,
            };
            let outcome = match &spec.formula {
                Some(formula) => derive(formula, &spec.point, &scope),
                None => self.variants.apply(spec, raw),
            };
            if spec.formula.is_some() && spec.is_input && outcome != Ok(Raw::Absent) {
                self.inputs.set(slot.key, outcome, layout.arrival);
            }
            let was_pending = slot.is_pending;
            slot.is_pending = matches!(outcome, Err(NoValue::Missing | NoValue::Withheld(_)));
            if slot.is_hidden {
                continue;
            }
            if let Err(NoValue::Withheld(group)) = outcome {
                self.variants.note_withheld(group, now);
            }
            let raw = match outcome {
                _ if selection == Selection::Pending && (!was_pending || slot.is_pending) => {
                    Raw::Absent
                }
                Ok(raw) => raw,
                Err(NoValue::Missing) if !slot.was_reported => Raw::Absent,
                Err(_) => Raw::Unavailable,
            };
            slot.was_reported |= raw != Raw::Absent;
            self.output.push(raw);
        }
        // Even a blank message shows that the device has answered.
        let is_heard = selection == Selection::All && !message.is_stack;
        if is_heard || self.output.iter().any(|raw| raw != Raw::Absent) {
            sink.message(Sample { origin, points: &layout.reported, values: &self.output }, now);
        }
    }
}

/// The raw value of a derived point. It is absent from a message that brings none of its inputs.
fn derive(formula: &Formula, point: &Point, scope: &Scope<'_>) -> Result<Raw<'static>, NoValue> {
    let (mut reads_own_message, mut has_news) = (false, false);
    formula.visit_inputs(&mut |index| {
        if index.message == scope.message {
            reads_own_message = true;
            has_news |= scope.input(index).is_ok_and(|input| input.arrival == scope.arrival);
        }
    });
    if reads_own_message && !has_news {
        return Ok(Raw::Absent);
    }
    to_raw(scope.evaluate(formula)?, point).ok_or(NoValue::Unavailable)
}

fn to_raw(value: Decimal, point: &Point) -> Option<Raw<'static>> {
    /// An `i64` holds this many digits.
    const DIGITS: u32 = 18;
    if point.kind == PointType::Boolean {
        return Some(Raw::Integer((!value.is_zero()).into()));
    }
    if point.has_exponent {
        let fits = i64::try_from(value.mantissa()).is_ok();
        let value = if fits { value } else { value.round_sf(DIGITS)? };
        return Some(Raw::Scaled(value.mantissa().try_into().ok()?, -(value.scale() as i8)));
    }
    let steps = value.checked_div(point.scale)?;
    let rounded = steps.round_dp_with_strategy(0, RoundingStrategy::MidpointAwayFromZero);
    rounded.try_into().ok().map(Raw::Integer)
}
