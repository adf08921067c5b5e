//! Has a standing alarm repeated often enough to keep up the hold that it causes.

use std::sync::Arc;
use std::time::Duration;

use super::consumer::Action;
use super::{Consumer, Device, Topic};

/// Gives each device half of the shortest hold that one of its messages can cause.
pub fn renew_by_alarms(
    devices: &mut [Device],
    consumers: &[Arc<Consumer>],
    topics: &[Topic],
    routes: &[Vec<usize>],
) {
    for consumer in consumers {
        let chain = std::iter::successors(Some(consumer), |step| {
            consumers.iter().find(|it| step.next.as_ref() == Some(&it.name))
        });
        let holds = chain.take(consumers.len()).filter_map(|step| hold_of(step, devices));
        let Some(renewal) = holds.min().map(|hold| hold / 2) else { continue };
        for (device, routes) in devices.iter_mut().zip(routes) {
            if routes.iter().any(|&topic| consumer.takes(&topics[topic].name)) {
                let earlier = device.report.hold_renewal.unwrap_or(renewal);
                device.report.hold_renewal = Some(earlier.min(renewal));
            }
        }
    }
}

/// `None` if the consumer sets nothing, or a permanent value.
fn hold_of(consumer: &Consumer, devices: &[Device]) -> Option<Duration> {
    let Action::Set(set) = &consumer.action else { return None };
    let mut writable = devices.iter().flat_map(|device| &device.writable);
    let target = writable.find(|it| it.is(&set.device, &set.point))?;
    set.hold.or((!target.permanent).then_some(target.default_hold))
}
