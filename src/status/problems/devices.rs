//! Problems of devices: what they say is wrong, and what they do not say.

use super::Problems;
use crate::config::Figure;
use crate::field::doctor::list;
use crate::field::monitor::{BusStatus, DeviceState, DeviceStatus, RaisedAlarm};
use crate::observe::roughly;
use crate::status::Power;

pub const DOCTOR: &str = "stop the gateway and run `ampgate doctor`, which finds the cause.";
pub const BUSY: &str = "The device says that it is busy, as it may be while it starts or updates. \
    If it lasts, look for another client that asks it too, or raise the device's poll and gap.";
/// An alarm that has not been repeated for this long says when it came.
const OLD_ALARM_SECONDS: f64 = 120.0;

impl Problems {
    pub(super) fn on_device(&mut self, device: &DeviceStatus, bus: &BusStatus) {
        let name = &device.name;
        match device.state {
            DeviceState::Waiting => self.warning(
                "device_waiting",
                format!("The device {name} has not been heard yet."),
                &format!("Wait for its first message. If none comes: {}", silence_advice(bus)),
            ),
            DeviceState::Offline => {
                let silence = device
                    .silent_seconds
                    .map_or("has not been heard since the start".into(), |it| {
                        format!("has been silent for {}", roughly(it))
                    });
                let what = format!("The device {name} {silence}.");
                self.error("device_offline", what, &silence_advice(bus));
            }
            DeviceState::Online => {
                self.on_alarms(device);
                self.on_missing_points(device, bus);
            }
        }
        if !device.variant_choices.is_empty() {
            self.warning(
                "variant_unknown",
                format!("The device {name} has not shown which variant it is, so some of its points are withheld."),
                &format!("Set `variant` in its [[device]] to one of {}.", device.variant_choices.join(", ")),
            );
        }
    }

    pub(super) fn in_power(&mut self, power: &Power) {
        for (figure, devices) in &power.open_choices {
            let names = listed(devices).unwrap_or_default();
            self.warning(
                "power_unclear",
                format!(
                    "It is not clear which of {names} count for `{figure}`, so it is not shown."
                ),
                &format!(
                    "Name the devices that do, as in `{figure} = [\"{}\"]` under [power].",
                    devices[0]
                ),
            );
        }
    }

    fn on_alarms(&mut self, DeviceStatus { name, alarms, .. }: &DeviceStatus) {
        const NEXT: &str = "Look at the device's own display or app, and find this in its manual.";
        let in_words = |alarm: &RaisedAlarm| {
            if alarm.stale {
                return format!(
                    "{} (last reported {} ago)",
                    alarm.what,
                    roughly(alarm.age_seconds)
                );
            }
            if alarm.age_seconds < OLD_ALARM_SECONDS {
                return alarm.what.clone();
            }
            format!("{} ({} ago)", alarm.what, roughly(alarm.age_seconds))
        };
        let sentence = |is_warning: bool| {
            let raised = alarms.iter().filter(|alarm| alarm.is_warning == is_warning);
            let words: Vec<String> = raised.map(in_words).collect();
            Some(format!("The device {name} reports {}.", listed(&words)?))
        };
        if let Some(what) = sentence(false) {
            self.error("device_alarm", what, NEXT);
        }
        if let Some(what) = sentence(true) {
            self.warning("device_warning", what, NEXT);
        }
    }

    fn on_missing_points(&mut self, device: &DeviceStatus, bus: &BusStatus) {
        let name = &device.name;
        let mut missing = device.missing_points.clone();
        missing.sort_by_key(|point| !Figure::reads(point));
        if let Some(points) = listed(&missing) {
            let requests = match device.failing_requests.as_slice() {
                [first, others @ ..] if others.len() > 1 => {
                    format!("{first} and {} more requests", others.len())
                }
                few => few.join(" and "),
            };
            let next = if is_busy(bus) {
                BUSY
            } else {
                "Check that its profile is this model's. If the model lacks these points, extend the profile and take them out with `without`. A device that has been mended may take 10 minutes to be asked for them again."
            };
            let what = format!(
                "The device {name} refuses or does not answer {requests}, so these points are missing: {points}."
            );
            return self.warning("points_missing", what, next);
        }
        let stale = device
            .values
            .iter()
            .filter(|it| it.stale && it.has_had_value && Figure::reads(&it.point));
        if let Some(points) = list(stale.map(|it| it.point.as_str()), ", ") {
            let next = match bus.port {
                Some(_) => &format!("Look at the device's own display. If it lasts, {DOCTOR}"),
                None => {
                    "Check its power and its network. If it publishes only what changes, give it a longer `offline_after`, or \"0s\"."
                }
            };
            self.warning(
                "values_stale",
                format!("The device {name} no longer reports {points}."),
                next,
            );
        }
    }
}

fn listed(items: &[String]) -> Option<String> {
    list(items.iter().map(String::as_str), ", ")
}

fn is_busy(bus: &BusStatus) -> bool {
    bus.errors.iter().any(|it| it.ongoing && it.busy)
}

fn silence_advice(bus: &BusStatus) -> String {
    let is_refused = bus.errors.iter().any(|it| it.ongoing && it.kind == "refusals");
    match &bus.port {
        Some(_) if is_busy(bus) => BUSY.to_owned(),
        Some(_) if is_refused => format!("Check that its profile is this model's. Then {DOCTOR}"),
        Some(port) if port.starts_with("tcp://") => {
            format!("Check its power and its address. Then {DOCTOR}")
        }
        Some(_) => format!("Check its power and its wiring. Then {DOCTOR}"),
        None => "Check its power, and that it logs in to the local endpoint and publishes to its source."
            .to_owned(),
    }
}
