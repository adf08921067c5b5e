//! What `ampgate status` and `ampgate audit` print about commands. The fields' names never change.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::audit::Entry;
use super::context::Context;
use super::device_subscriptions::SubscriptionStatus;
use super::recovery::Orphan;
use super::schedule::{DeviceSchedule, Obstacle, StoredSlot};
use super::set_point::SetPoint;
use super::stored_value::StoredValue;
use super::wording::RELEASE;
use super::{Control, Source};
use crate::model::{CommandResult, CommandStatus, Moment, Uptime, parse_decimal};
use crate::observe::QueueStatus;

/// What has become of the commands since the start, and the values that are held now.
#[derive(Debug, Serialize, Deserialize)]
pub struct ControlStatus {
    pub applied: u64,
    pub rejected: u64,
    pub expired: u64,
    pub failed: u64,
    pub reverted: u64,
    #[serde(default)]
    pub scheduled: u64,
    /// Commands with a known id, which got their first result again.
    pub repeated: u64,
    /// Commands that had no id to answer to, or were too large.
    pub malformed: u64,
    /// Commands that came faster than they could be validated.
    pub dropped: u64,
    /// Results that upstream has yet to acknowledge.
    pub results_waiting: usize,
    /// Results that upstream will never get.
    pub results_dropped: u64,
    pub holds: Vec<HoldStatus>,
    pub subscriptions: Vec<SubscriptionStatus>,
}

/// A point that holds a commanded value, or waits for its safe value.
#[derive(Debug, Serialize, Deserialize)]
pub struct HoldStatus {
    pub device: String,
    pub point: String,
    /// The id of the command.
    pub id: String,
    /// The value that is held. It is `None` once the safe value is due.
    pub value: Option<f64>,
    /// The label of `value`, if it has one.
    #[serde(default)]
    pub label: Option<String>,
    pub unit: String,
    pub seconds_left: u64,
    /// Why the safe value has not been written yet.
    pub obstacle: Option<String>,
    /// The configuration lacks the point where it was set, so nothing is tried.
    #[serde(default)]
    pub orphaned: bool,
}

/// A device's stored schedule.
#[derive(Debug, Serialize, Deserialize)]
pub struct ScheduleStatus {
    pub device: String,
    pub version: u64,
    /// The slots that have not ended, the running one included.
    pub slots_left: usize,
    pub running: Option<SlotStatus>,
    pub next: Option<SlotStatus>,
    /// Why the device does not hold all values of the running slot. It is left out if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    /// The same with its kind, from which the gateway finds its problems.
    #[serde(skip)]
    pub cause: Option<Obstacle>,
}

/// One slot of a schedule.
#[derive(Debug, Serialize, Deserialize)]
pub struct SlotStatus {
    /// In Unix seconds, with the random delay.
    pub start: i64,
    pub end: i64,
    /// Each point with its number or its label.
    pub values: Map<String, Value>,
}

/// One entry of the audit trail.
#[derive(Debug, Serialize, Deserialize)]
pub struct AuditLine {
    pub received: String,
    pub ended: Option<String>,
    pub source: String,
    pub id: String,
    pub device: String,
    pub point: String,
    /// What was asked for, or for `reverted` what was restored.
    pub value: Option<f64>,
    /// The same in words, if it is a label, several values, a release or a schedule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    pub hold_ms: Option<u64>,
    pub status: String,
    pub reason: String,
}

impl Control {
    pub fn status(&self, now: Uptime) -> ControlStatus {
        let count = |status: CommandStatus| self.cx.results[status as usize];
        ControlStatus {
            applied: count(CommandStatus::Applied),
            rejected: count(CommandStatus::Rejected),
            expired: count(CommandStatus::Expired),
            failed: count(CommandStatus::Failed),
            reverted: count(CommandStatus::Reverted),
            scheduled: count(CommandStatus::Scheduled),
            repeated: self.repeats,
            malformed: self.malformed,
            dropped: self.dropped,
            results_waiting: self.cx.audit.unacked(),
            results_dropped: self.cx.audit.dropped,
            holds: (self.set_points.iter().filter_map(|set_point| self.hold(set_point, now)))
                .chain(self.orphans.iter().filter_map(|it| orphan(it, &self.cx.gateway)))
                .collect(),
            subscriptions: self.subscriptions.status(),
        }
    }

    /// The stored schedules, those that have ended or were cancelled too.
    pub fn schedules(&self) -> Vec<ScheduleStatus> {
        let status = |schedule: &DeviceSchedule| {
            let mut slots = schedule.slots_left().iter().map(slot);
            let cause = self.slot_obstacle(schedule);
            ScheduleStatus {
                device: schedule.stored.device.clone(),
                version: schedule.stored.version,
                slots_left: slots.len(),
                running: if schedule.is_running() { slots.next() } else { None },
                next: slots.next(),
                obstacle: cause.as_ref().map(|it| it.why().to_owned()),
                cause,
            }
        };
        self.schedules.iter().map(status).collect()
    }

    /// The slots that have not ended, each with its device.
    pub fn slots(&self) -> Vec<(String, SlotStatus)> {
        let mut slots = Vec::new();
        for schedule in self.schedules.iter() {
            let device = &schedule.stored.device;
            slots.extend(schedule.slots_left().iter().map(|it| (device.clone(), slot(it))));
        }
        slots
    }

    /// The values that are held, as results, for a listener that has not heard the earlier ones.
    pub fn held_values(&self) -> Vec<CommandResult> {
        let result = |SetPoint { record, hold, .. }: &SetPoint| CommandResult {
            device: record.device.clone(),
            point: record.point.clone(),
            value: hold.as_ref().map(|hold| hold.value),
            ..CommandResult::default()
        };
        self.set_points.iter().map(result).filter(|result| result.value.is_some()).collect()
    }

    /// The queues of commands, of results, and of payloads for devices.
    pub fn queues(&self, now: Uptime) -> [QueueStatus; 3] {
        let Context { audit, store, clock, .. } = &self.cx;
        // What an untrusted clock cannot date is from before this boot.
        let age = |then| clock.at(now).since(then).unwrap_or(now - Uptime::ZERO);
        let mut commands = QueueStatus::new("commands", 0, self.dropped);
        commands.add(self.inbox.len(), self.inbox.front().map(|first| age(first.received)));
        for queue in self.set_points.iter().map(SetPoint::commands) {
            commands.add(queue.len(), queue.front().map(|first| age(first.entry.received)));
        }
        let oldest = self.transactions.first().map(|first| age(first.entry.received));
        commands.add(self.transactions.len(), oldest);
        let results = QueueStatus::new("results", audit.unacked() as u64, audit.dropped)
            .aged(audit.oldest_unacked(&store.journal).map(age).max());
        [commands, results, self.subscriptions.queue(now)]
    }

    /// The audit trail, oldest first.
    pub fn audit(&self) -> Vec<AuditLine> {
        self.cx.audit.entries(&self.cx.store.journal).iter().map(line).collect()
    }

    /// A part is shown by the point that it was written for, unless it alone fails to go back.
    fn hold(&self, set_point: &SetPoint, now: Uptime) -> Option<HoldStatus> {
        let SetPoint { record, hold, target, .. } = set_point;
        let (lease, hold) = (record.lease.as_ref()?, hold.as_ref());
        let is_due = set_point.revert_obstacle().is_some();
        let parts = self.leased_parts(set_point).filter(|_| is_due);
        let mut obstacles = parts.chain([set_point]).filter_map(SetPoint::revert_obstacle);
        let obstacle = obstacles.find(|why| !why.is_empty());
        let is_shown = if lease.part_of.is_empty() {
            hold.is_some() || is_due
        } else {
            let whole = self.set_point(&record.device, &lease.part_of);
            obstacle.is_some() && whole.and_then(SetPoint::revert_obstacle).is_none()
        };
        is_shown.then(|| HoldStatus {
            device: record.device.clone(),
            point: record.point.clone(),
            id: lease.id.clone(),
            value: hold.and_then(|hold| hold.value.to_string().parse().ok()),
            label: hold.and_then(|hold| target.setting.label_of(hold.value)).map(str::to_owned),
            unit: target.setting.point.unit.clone(),
            seconds_left: hold.map_or(0, |hold| (hold.until - now).as_secs()),
            obstacle: obstacle.map(str::to_owned),
            orphaned: false,
        })
    }
}

fn slot(slot: &StoredSlot) -> SlotStatus {
    let member = |StoredValue { point, number, label }: &StoredValue| {
        (point.clone(), number.parse().map_or_else(|_| label.as_str().into(), Value::Number))
    };
    SlotStatus {
        start: slot.start_ms / 1000,
        end: slot.end_ms / 1000,
        values: slot.values.iter().map(member).collect(),
    }
}

fn orphan(orphan: &Orphan, gateway: &str) -> Option<HoldStatus> {
    let record = &orphan.record;
    Some(HoldStatus {
        device: record.device.clone(),
        point: record.point.clone(),
        id: record.lease.as_ref()?.id.clone(),
        value: None,
        label: None,
        unit: String::new(),
        seconds_left: 0,
        obstacle: Some(orphan.obstacle(gateway)),
        orphaned: true,
    })
}

fn line(entry: &Entry) -> AuditLine {
    let result = entry.result();
    let asked = parse_decimal(&entry.value);
    let has_own_words = asked.is_none() && (result.label.is_empty() || entry.value == RELEASE);
    let words = if has_own_words { &entry.value } else { &result.label };
    let source = match entry.source() {
        _ if entry.is_slot => "schedule",
        Source::Uplink | Source::UplinkJson => "uplink",
        Source::Site | Source::SiteJson => "site",
        Source::Socket => "set",
        Source::Consumer => "consumer",
        Source::Gateway => "gateway",
        Source::HomeAssistant => "home_assistant",
    };
    AuditLine {
        received: entry.received.date(),
        ended: entry.ended.map(Moment::date),
        source: source.to_owned(),
        value: result.value.or(asked).and_then(|value| value.to_string().parse().ok()),
        text: (!words.is_empty()).then(|| words.clone()),
        hold_ms: entry.hold_ms,
        status: result.status.to_string(),
        id: result.id,
        device: result.device,
        point: result.point,
        reason: result.reason,
    }
}
