//! The estimate's buses, each with the real protocol at one end and simulated devices at the other.

use std::time::Duration;

use crate::config::{Bus, Config};
use crate::field::{self, BusProtocol, Fault, Origin, ReportFilter, Sample, Sink};
use crate::model::{Uptime, earliest};
use crate::pipeline::Pipeline;
use crate::sim::{Household, NoSink, Player};

/// The simulated home has an alarm once a day, in its first hour. A sample that held it would be
/// scaled up to many a day.
const PAST_THE_DAILY_ALARM: Duration = Duration::from_hours(1);

/// A bus with both of its ends.
pub struct Line {
    bus: Bus,
    gateway: Box<dyn BusProtocol>,
    devices: Box<dyn BusProtocol>,
    report_filter: ReportFilter<Forward>,
    /// What the devices are sending, and when it will have arrived.
    reply: Option<(Uptime, Vec<u8>)>,
}

/// Lends the pipeline to one bus at a time.
#[derive(Default)]
struct Forward(Option<Pipeline>);

impl Sink for Forward {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        if let Some(pipeline) = &mut self.0 {
            pipeline.message(sample, now);
        }
    }

    fn unfiltered(&mut self, sample: Sample<'_>, now: Uptime) {
        if let Some(pipeline) = &mut self.0 {
            pipeline.unfiltered(sample, now);
        }
    }

    fn wants_held_back(&self, origin: Origin) -> bool {
        self.0.as_ref().is_some_and(|pipeline| pipeline.wants_held_back(origin))
    }

    fn held_back(&mut self, sample: Sample<'_>, now: Uptime) {
        if let Some(pipeline) = &mut self.0 {
            pipeline.held_back(sample, now);
        }
    }

    fn fault(&mut self, _: Fault, _: Uptime) {}
}

impl Line {
    /// Lets both ends act. Hands `pipeline` back, with the bytes that the devices began to send.
    pub fn turn(
        &mut self,
        pipeline: Pipeline,
        now: Uptime,
        random: &mut fastrand::Rng,
    ) -> Option<(Pipeline, usize)> {
        self.report_filter.sink.0 = Some(pipeline);
        let bytes = self.exchange(now, random);
        Some((self.report_filter.sink.0.take()?, bytes))
    }

    fn exchange(&mut self, now: Uptime, random: &mut fastrand::Rng) -> usize {
        if let Some((_, bytes)) = self.reply.take_if(|(arrival, _)| *arrival <= now) {
            self.gateway.handle_bytes(&bytes, now, &mut self.report_filter);
        }
        if self.reply.is_some() {
            return 0;
        }
        if let Some(request) = self.gateway.poll_transmit(now, &mut self.report_filter) {
            self.devices.handle_bytes(&request, now, &mut NoSink);
        }
        let Some(bytes) = self.devices.poll_transmit(now, &mut NoSink) else { return 0 };
        // Time stamps are never quite regular, and that costs bytes.
        let seconds = 10.0 * bytes.len() as f64 / f64::from(self.bus.baud()) + 0.002 * random.f64();
        self.reply.insert((now + Duration::from_secs_f64(seconds), bytes)).1.len()
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.reply
            .as_ref()
            .map(|(arrival, _)| *arrival)
            .or_else(|| earliest([self.gateway.deadline(), self.devices.deadline()]))
    }
}

pub fn lines(config: &Config, now: Uptime) -> Vec<Line> {
    let line = |(index, bus): (usize, &Bus)| {
        let indexed = config.devices_on(index);
        let devices: Vec<_> = indexed.iter().map(|(_, device)| device.clone()).collect();
        // The other master of a listen-only bus is taken to poll as we would.
        let mut bus = bus.clone();
        bus.listen_only = false;
        let mut gateway = field::bus_protocol(&bus, &indexed)?;
        gateway.handle_open();
        let mut home = Household::new(1.0, 1);
        home.advance(PAST_THE_DAILY_ALARM);
        let devices = Player::on_bus(&bus, &devices, home, now);
        Some(Line {
            bus,
            gateway,
            devices,
            report_filter: ReportFilter::new(&indexed, Forward::default()),
            reply: None,
        })
    };
    config.buses.iter().enumerate().filter_map(line).collect()
}
