//! Reports the gateway's main figures upstream, as a message of a device of its own.

use std::sync::Arc;
use std::time::Duration;

use super::gateway::Gateway;
use super::intake::SampleListener;
use super::reload;
use crate::clock;
use crate::config::{Config, Device, HEALTH_POINTS};
use crate::field::monitor::DeviceState;
use crate::field::{Origin, Sample, Sink, payload};
use crate::model::{Point, Raw, Values};
use crate::status::Status;

/// Turns a status snapshot into the message of the device that stands for the gateway itself.
pub struct Health {
    pub period: Duration,
    origin: Origin,
    points: Arc<[Point]>,
    values: Values,
}

impl Health {
    /// `None` if the gateway makes no report.
    pub fn new(config: &Config) -> Option<Self> {
        let device = config.devices.iter().position(Device::is_gateway)?;
        let Device { poll, profile, .. } = &config.devices[device];
        Some(Self {
            period: *poll,
            origin: Origin { device, message: 0, part: 0 },
            points: payload::points(&profile.messages[0], "", &mut std::iter::empty()).into(),
            values: Values::default(),
        })
    }

    pub fn message(&mut self, status: &Status) -> Sample<'_> {
        let raw = |figure: Option<u64>| {
            figure.and_then(|it| it.try_into().ok()).map_or(Raw::Unavailable, Raw::Integer)
        };
        self.values = figures(status).map(raw).into_iter().take(self.points.len()).collect();
        Sample { origin: self.origin, points: &self.points, values: &self.values }
    }
}

/// In the order of [`HEALTH_POINTS`].
fn figures(status: &Status) -> [Option<u64>; HEALTH_POINTS.len()] {
    let uplink = status.uplink.as_ref();
    let offline = status.devices.iter().filter(|device| device.state == DeviceState::Offline);
    let errors = status.buses.iter().flat_map(|bus| &bus.errors).filter(|it| it.is_error);
    [
        Some(status.uptime_seconds),
        Some(status.faults.len() as u64),
        Some(status.problems.len() as u64),
        Some(offline.count() as u64),
        Some(errors.map(|error| error.count).sum()),
        uplink.map(|it| it.overdue),
        uplink.map(|it| if it.overdue > 0 { it.oldest_seconds as u64 } else { 0 }),
        Some(status.spool.lost.saturating_add(status.spool.lost_by_consumers)),
        Some(status.dead_letters as u64),
        Some(status.spool.used_bytes),
        uplink.map(|it| it.sent_bytes),
        uplink.map(|it| it.connections),
        uplink.and_then(|it| it.budget.limit_bytes),
        uplink.map(|it| it.budget.used_bytes),
        uplink.and_then(|it| it.budget.forecast_bytes),
        status.certificates.iter().filter_map(|it| it.expires).min(),
    ]
}

/// Reports once each period, and never completes. The first report comes after a whole period, so
/// a gateway that restarts again and again sends none.
pub async fn report(gateway: &Gateway) {
    let period = |config: &Config| Health::new(config).map(|health| health.period);
    let report = async |period: &Duration| {
        loop {
            tokio::time::sleep(*period).await;
            // A reload may have moved the device.
            let Some(mut health) = Health::new(&gateway.config()) else { return };
            let (sample, now) = (health.message(&gateway.status()), clock::now());
            if let Some(site) = gateway.site.get() {
                site.handle_sample(sample, now);
            }
            gateway.pipeline.update(|pipeline| pipeline.message(sample, now));
        }
    };
    reload::restart_on_change(gateway.config.subscribe(), period, report).await;
}
