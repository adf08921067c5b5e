//! Where devices' messages enter the gateway. No queue lies between a bus and the pipeline.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use super::handle::PipelineHandle;
use crate::config::{Bus, Config, Device, Port};
use crate::field::capture::Capture;
use crate::field::monitor::BusMonitor;
use crate::field::requests::BusResponse;
use crate::field::{Fault, Missing, Origin, ReportFilter, Sample, Sink, Traffic, VariantStatus};
use crate::model::{Point, Raw, Uptime, Values};

/// The devices of one bus, or the sensors. Their protocol numbers them from 0, and this maps those
/// numbers to the configuration's, so that a bus runs on through a reload that moves its devices.
pub struct DeviceMap {
    pub devices: Vec<(usize, Device)>,
    /// Their indexes in the configuration.
    indexes: Vec<Cell<usize>>,
}

impl DeviceMap {
    pub fn new(devices_by_index: Vec<(usize, Device)>) -> Rc<Self> {
        let indexes = devices_by_index.iter().map(|(index, _)| Cell::new(*index)).collect();
        let devices = devices_by_index.into_iter().map(|(_, device)| device).enumerate().collect();
        Rc::new(Self { devices, indexes })
    }

    /// Whether these devices are read just as ours are, so that the bus need not restart.
    pub fn fits(&self, devices_by_index: &[(usize, Device)]) -> bool {
        self.devices.len() == devices_by_index.len()
            && self
                .devices
                .iter()
                .zip(devices_by_index)
                .all(|(ours, theirs)| ours.1.is_read_like(&theirs.1))
    }

    /// Takes the indexes of devices that [`fit`](Self::fits).
    pub fn move_to(&self, devices_by_index: &[(usize, Device)]) {
        for (index, (new, _)) in self.indexes.iter().zip(devices_by_index) {
            index.set(*new);
        }
    }
}

/// A part beside the pipeline that wants the devices' messages: the site, or Home Assistant.
pub trait SampleListener {
    /// Sees every message, also those that the report filter then drops.
    fn handle_sample(&self, sample: Sample<'_>, now: Uptime);

    /// Is offered each message that passed the filter. True means that the listener takes it
    /// over, as the site does for a shared device, and the pipeline does not get it.
    fn intercept(&self, _sample: Sample<'_>, _now: Uptime) -> bool {
        false
    }
}

/// Opens an [`Intake`] for each bus, and holds what they share.
pub struct Intakes {
    pipeline: PipelineHandle,
    listeners: RefCell<Vec<Rc<dyn SampleListener>>>,
    /// The devices that were last reported offline, by name, with the points of that report.
    offline_devices: RefCell<BTreeMap<String, Arc<[Point]>>>,
    monitors: RefCell<Vec<Weak<RefCell<BusMonitor>>>>,
    /// The traffic that a job is gathering.
    pub capture: RefCell<Option<Capture>>,
}

impl Intakes {
    pub fn new(pipeline: PipelineHandle) -> Rc<Self> {
        Rc::new(Self {
            pipeline,
            listeners: RefCell::default(),
            offline_devices: RefCell::default(),
            monitors: RefCell::default(),
            capture: RefCell::default(),
        })
    }

    pub fn add_listener(&self, listener: Rc<dyn SampleListener>) {
        self.listeners.borrow_mut().push(listener);
    }

    /// Forgets the devices that `config` no longer has.
    pub fn configure(&self, config: &Config) {
        self.offline_devices
            .borrow_mut()
            .retain(|name, _| config.devices.iter().any(|it| it.name == *name));
    }

    /// The monitors of the intakes that are open.
    pub fn monitors(&self) -> Vec<Rc<RefCell<BusMonitor>>> {
        self.monitors.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    /// The sink for `bus`, or without one for the sensors. It is in the status until it is dropped.
    pub fn open(
        self: &Rc<Self>,
        bus: Option<&Bus>,
        device_map: &Rc<DeviceMap>,
    ) -> ReportFilter<Intake> {
        let (devices, offline) = (&device_map.devices, self.offline_devices.borrow());
        let inherited = devices.iter().map(|(_, it)| offline.get(&it.name).cloned()).collect();
        let monitor = Rc::new(RefCell::new(BusMonitor::new(bus, devices)));
        self.monitors.borrow_mut().retain(|monitor| monitor.strong_count() > 0);
        self.monitors.borrow_mut().push(Rc::downgrade(&monitor));
        let (all, bus) = (self.clone(), bus.map_or("local", |bus| &bus.name).to_owned());
        let intake = Intake { all, bus, device_map: device_map.clone(), monitor, inherited };
        ReportFilter::new(devices, intake)
    }
}

/// The [`Sink`] of one bus. The bus's task calls it with all that it hears, and it passes messages
/// to the listeners and the pipeline, and faults to the bus's monitor.
pub struct Intake {
    all: Rc<Intakes>,
    bus: String,
    device_map: Rc<DeviceMap>,
    monitor: Rc<RefCell<BusMonitor>>,
    /// For each device that was offline when a reload restarted its bus, the points of that report.
    /// The restarted bus does not know of it, so the intake reports the device's return.
    inherited: Vec<Option<Arc<[Point]>>>,
}

impl Intake {
    /// Turns the bus's number of a device into the configuration's.
    fn translate(&self, origin: Origin) -> Origin {
        Origin { device: self.device_map.indexes[origin.device].get(), ..origin }
    }

    fn follow_presence(&mut self, sample: Sample<'_>, now: Uptime) {
        let device = &self.device_map.devices[sample.origin.device].1;
        let (message, inherited) =
            (device.profile.availability_index(), self.inherited[sample.origin.device].take());
        if sample.origin.message == message {
            let mut offline_devices = self.all.offline_devices.borrow_mut();
            match sample.values.iter().next() {
                Some(Raw::Integer(0)) => {
                    offline_devices.insert(device.name.clone(), sample.points.clone())
                }
                _ => offline_devices.remove(&device.name),
            };
        } else if let Some(points) = &inherited {
            let origin = Origin { message, part: 0, ..sample.origin };
            let online = Sample { origin, points, values: &Values::from_iter([Raw::Integer(1)]) };
            self.unfiltered(online, now);
            self.message(online, now);
        }
    }
}

impl Sink for Intake {
    fn message(&mut self, sample: Sample<'_>, now: Uptime) {
        let sample = Sample { origin: self.translate(sample.origin), ..sample };
        if !self.all.listeners.borrow().iter().any(|it| it.intercept(sample, now)) {
            self.all.pipeline.update(|pipeline| pipeline.message(sample, now));
        }
    }

    fn unfiltered(&mut self, sample: Sample<'_>, now: Uptime) {
        self.follow_presence(sample, now);
        self.monitor.borrow_mut().handle_message(sample, now);
        let sample = Sample { origin: self.translate(sample.origin), ..sample };
        for listener in self.all.listeners.borrow().iter() {
            listener.handle_sample(sample, now);
        }
        if self.all.pipeline.borrow().has_recorders() {
            self.all.pipeline.update(|pipeline| pipeline.unfiltered(sample, now));
        }
    }

    fn wants_held_back(&self, origin: Origin) -> bool {
        self.all.pipeline.borrow().wants_held_back(self.translate(origin))
    }

    fn held_back(&mut self, sample: Sample<'_>, now: Uptime) {
        let sample = Sample { origin: self.translate(sample.origin), ..sample };
        self.all.pipeline.update(|pipeline| pipeline.held_back(sample, now));
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.monitor.borrow_mut().faults.record(fault, now);
    }

    fn variant(&mut self, device: usize, status: &VariantStatus) {
        self.monitor.borrow_mut().handle_variant(device, status);
    }

    fn missing(&mut self, device: usize, missing: &Missing) {
        self.monitor.borrow_mut().handle_missing(device, missing);
    }

    fn port(&mut self, port: &Port, error: Option<&std::io::Error>) {
        self.monitor.borrow_mut().handle_port(port, error);
    }

    fn response(&mut self, ticket: u64, answer: BusResponse, now: Uptime) {
        self.all.pipeline.update(|pipeline| pipeline.response(ticket, answer, now));
    }

    fn traffic(&mut self, traffic: Traffic<'_>) {
        if let Some(capture) = self.all.capture.borrow_mut().as_mut()
            && capture.bus == self.bus
        {
            capture.push(traffic, Duration::from_millis(crate::clock::unix_ms() as u64));
        }
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.all.pipeline.update(|pipeline| pipeline.expect(self.translate(origin), points));
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.monitor.borrow().faults.log_totals();
    }
}
