//! Validates a command as far as that is possible without the device, and passes it on: to its
//! point, to a transaction or to the schedules.

use std::collections::BTreeSet;
use std::time::Duration;

use rust_decimal::Decimal;

use super::audit::{Ending, Entry};
use super::lease::{IssueTime, MAX_CLOCK_LEAD};
use super::schedule::StoredSchedule;
use super::set_point::SetPoint;
use super::transaction::Wanted;
use super::wording::{describe, rejected, shortened};
use super::{Control, Request};
use crate::model::{Action, Assignment, Command, CommandStatus, PointType, PointValue, Uptime};
use crate::profile::Setting;
use crate::source::choices;

/// A command that has passed validation.
enum Admitted {
    /// With the command's deadline.
    Set(Vec<Wanted>, Uptime),
    /// The points to release, and the command's deadline.
    Release(Vec<String>, Uptime),
    Schedule(StoredSchedule),
}

impl Control {
    /// Records a command, and queues or rejects it. A repeated id gets its first result again.
    pub(super) fn admit(&mut self, request: &Request) {
        let Request { command, source, .. } = request;
        if self.cx.audit.repeat(&command.id, *source, &mut self.cx.store.journal) {
            self.repeats += 1;
            return;
        }
        let mut entry = Entry::new(&command.id, *source, self.cx.clock);
        entry.device = shortened(&command.device);
        describe(&command.action, &mut entry);
        entry.hold_ms = command.hold.map(|hold| hold.as_millis() as u64);
        let validated = self.validate(request);
        entry.was_not_admitted = validated.is_err();
        let entry = self.cx.open(entry);
        match validated {
            Ok(Admitted::Set(values, deadline)) => self.begin_set(entry, values, deadline),
            Ok(Admitted::Release(points, deadline)) => self.begin_release(entry, points, deadline),
            Ok(Admitted::Schedule(schedule)) => self.schedules.store(entry, schedule, &mut self.cx),
            Err(ending) => self.cx.end(entry, ending),
        }
    }

    fn validate(&mut self, request: &Request) -> Result<Admitted, Ending> {
        let Command { device, action, hold, .. } = &request.command;
        if let Some(parse_error) = &request.parse_error {
            return Err(rejected(parse_error));
        } else if request.is_retained {
            return Err(rejected("it is retained, and a command must not be"));
        }
        let (deadline, issued) = self.times(request)?;
        let deadline = deadline.ok_or_else(|| rejected("it has no deadline; give expires"));
        match action {
            Action::Schedule(schedule) => {
                self.validate_schedule(request, schedule).map(Admitted::Schedule).map_err(rejected)
            }
            Action::Set(values) => {
                let deadline = deadline?;
                let wanted = self.validate_values(device, values, *hold).map_err(rejected)?;
                self.check_order(device, &wanted, issued).map_err(rejected)?;
                for Wanted { point, hold, .. } in &wanted {
                    self.note_newest(device, point, issued);
                    // A permanent value has no end after which a slot could go on.
                    if hold.is_none() {
                        self.schedules.give_up(device, point, &mut self.cx);
                    }
                }
                Ok(Admitted::Set(wanted, deadline))
            }
            Action::Release(point) => {
                let deadline = deadline?;
                let points = self.points_to_release(device, point.as_deref()).map_err(rejected)?;
                for point in &points {
                    self.note_newest(device, point, issued);
                }
                Ok(Admitted::Release(points, deadline))
            }
        }
    }

    /// Checks each value against its point, and finds how long it is held.
    pub(super) fn validate_values(
        &self,
        device: &str,
        values: &[Assignment],
        hold: Option<Duration>,
    ) -> Result<Vec<Wanted>, String> {
        let mut found = Vec::new();
        for Assignment { point, value } in values {
            let set_point = self.open_set_point(device, point)?;
            let number = self.validate_value(set_point, value, hold);
            let named = |why| if values.len() > 1 { format!("{point}: {why}") } else { why };
            found.push((&set_point.target, number.map_err(named)?));
        }
        // The values of one command end together.
        let held = found.iter().filter(|(target, _)| !target.permanent);
        let default_hold = held.map(|(target, _)| target.default_hold).min();
        let wanted = found.into_iter().map(|(target, value)| Wanted {
            point: target.setting.point.name.clone(),
            value,
            hold: if target.permanent { hold } else { hold.or(default_hold) },
        });
        Ok(wanted.collect())
    }

    fn validate_value(
        &self,
        set_point: &SetPoint,
        value: &PointValue,
        hold: Option<Duration>,
    ) -> Result<Decimal, String> {
        let (setting, longest) = (&set_point.target.setting, set_point.target.max_hold);
        let number = number_of(setting, value)?;
        if let Some(why) = setting.objection(number) {
            Err(why)
        } else if hold.is_some_and(|hold| hold.is_zero() || hold > longest) {
            let longest = humantime::format_duration(longest);
            Err(format!("hold must be 1ms to {longest}, which is the point's max_hold"))
        } else if !self.cx.store.is_loaded && set_point.safe_value(&self.cx) != Some(number) {
            Err("its lease cannot be stored: the disk fails".to_owned())
        } else {
            Ok(number)
        }
    }

    /// The safe value is what a point gets when all else fails, so the order of commands does not
    /// stand in its way.
    fn check_order(
        &self,
        device: &str,
        wanted: &[Wanted],
        issued: IssueTime,
    ) -> Result<(), String> {
        for Wanted { point, value, .. } in wanted {
            let set_point = self.open_set_point(device, point)?;
            if let Some(why) = self.order_objection(set_point, issued)
                && set_point.safe_value(&self.cx) != Some(*value)
            {
                return Err(why.to_owned());
            }
        }
        Ok(())
    }

    fn order_objection(&self, set_point: &SetPoint, issued: IssueTime) -> Option<&'static str> {
        let clock = self.cx.clock;
        let owners_newest = self.cx.claims.get(&set_point.target).and_then(|claim| claim.issued);
        match issued {
            // If it were taken, every command until that time would count as older.
            IssueTime::Stated(at) if at.since(clock) > Some(MAX_CLOCK_LEAD) => {
                Some("it is issued more than 5m ahead of the gateway's clock")
            }
            _ if set_point.record.is_older(issued, owners_newest, clock) => {
                Some("a command that was issued later has come before it")
            }
            _ => None,
        }
    }

    fn note_newest(&mut self, device: &str, point: &str, issued: IssueTime) {
        let Some(at) = self.position(device, point) else { return };
        if self.order_objection(&self.set_points[at], issued).is_none() {
            self.set_points[at].record.note_newest(issued, self.cx.clock);
        }
        self.set_points[at].save(&mut self.cx);
    }

    /// The point that is named, or else all of the device's.
    pub(super) fn points_to_release(
        &self,
        device: &str,
        point: Option<&str>,
    ) -> Result<Vec<String>, String> {
        if let Some(point) = point {
            return self.open_set_point(device, point).map(|_| vec![point.to_owned()]);
        }
        let own = self.commandable().filter(|it| it.record.device == device);
        let points: Vec<String> = own.map(|it| it.record.point.clone()).collect();
        if points.is_empty() { Err(self.why_no_device(&shortened(device))) } else { Ok(points) }
    }

    /// The set-point that a command names, if it takes commands.
    fn open_set_point(&self, device: &str, point: &str) -> Result<&SetPoint, String> {
        match self.set_point(device, point).filter(|it| it.target.part_of.is_none()) {
            Some(SetPoint { closed: Some(closed), .. }) => Err(closed.reason().to_owned()),
            Some(set_point) => Ok(set_point),
            None => Err(self.why_not_writable(&shortened(device), &shortened(point))),
        }
    }

    fn commandable(&self) -> impl Iterator<Item = &SetPoint> {
        self.set_points.iter().filter(|it| it.closed.is_none() && it.target.part_of.is_none())
    }

    fn why_no_device(&self, device: &str) -> String {
        let devices: BTreeSet<&str> = self.commandable().map(|it| &*it.record.device).collect();
        format!("no device of that name has writable points; {}", choices(device, devices))
    }

    fn why_not_writable(&self, device: &str, point: &str) -> String {
        let own = self.commandable().filter(|it| it.record.device == device);
        let points: Vec<&str> = own.map(|it| &*it.record.point).collect();
        let whole = self.set_point(device, point).and_then(|it| it.target.part_of.as_ref());
        let mut listable = self.all_settings.iter().filter(|it| it.setting.is_listable());
        let hint = if let Some(whole) = whole {
            format!("it is written as a part of {whole}")
        } else if listable.any(|it| it.is(device, point)) {
            "list it in the device's writable".to_owned()
        } else if !points.is_empty() {
            choices(point, points)
        } else {
            self.why_no_device(device)
        };
        format!("{device}/{point} is not writable; {hint}")
    }

    /// Returns the command's deadline if it has one, and when it was issued.
    fn times(&self, request: &Request) -> Result<(Option<Uptime>, IssueTime), Ending> {
        let Command { expires_unix_ms, ttl, issued_unix_ms, .. } = request.command;
        let clock = self.cx.clock;
        let unsure = "the gateway's clock is not set, so its deadline cannot be judged";
        if ttl.is_some() && request.source.is_upstream() {
            return Err(rejected("ttl is for the site alone; give expires"));
        } else if expires_unix_ms.or(issued_unix_ms).is_some() && !clock.trusted {
            return Err(rejected(unsure));
        } else if issued_unix_ms
            .zip(expires_unix_ms)
            .is_some_and(|(issued, expires)| issued > expires)
        {
            return Err(rejected("it is issued after it expires"));
        }
        let age = clock.since(request.received).ok_or_else(|| rejected(unsure))?;
        let until_expiry = expires_unix_ms.and_then(|expires| clock.at_date(expires).since(clock));
        let lives = until_expiry.into_iter().chain(ttl.map(|ttl| ttl.saturating_sub(age))).min();
        if lives == Some(Duration::ZERO) {
            return Err(Ending::new(CommandStatus::Expired, "it came after its deadline"));
        }
        let issued = match issued_unix_ms.map(|issued| clock.at_date(issued)) {
            Some(issued) => IssueTime::Stated(issued),
            None if request.source == super::Source::Consumer => {
                IssueTime::Caused(request.received)
            }
            None => IssueTime::OnArrival,
        };
        Ok((lives.map(|lives| self.cx.now + lives), issued))
    }
}

/// The number that a command means. Only a flag takes `true` and `false` for 1 and 0: for a power
/// limit, `true` would be 1 W.
fn number_of(setting: &Setting, value: &PointValue) -> Result<Decimal, String> {
    match (setting.number_of(value), value.as_boolean()) {
        (Err(_), Some(is_on)) if is_flag(setting) => Ok(u8::from(is_on).into()),
        (Err(_), Some(_)) => {
            Err(format!("{} is no flag, so it takes neither true nor false", setting.point.name))
        }
        (number, _) => number,
    }
}

/// Whether the point is a `bool`, or a plain number that its profile allows to be only 0 or 1.
fn is_flag(setting: &Setting) -> bool {
    let point = &setting.point;
    let has_fractions = point.has_exponent || setting.to_bits(Decimal::new(5, 1), 0).is_some();
    let is_zero_or_one = setting.full_range == (Decimal::ZERO..=Decimal::ONE) && !has_fractions;
    point.kind == PointType::Boolean || is_zero_or_one && point.unit.is_empty()
}
