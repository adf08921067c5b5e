//! Takes in what sensors publish, and has it acknowledged once it is synced.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use tokio::sync::Notify;
use tokio::task::spawn_local;

use crate::broker::{Message, Receipt, Sent};
use crate::clock;
use crate::config::Config;
use crate::daemon::handle::PipelineHandle;
use crate::daemon::intake::{DeviceMap, Intake, Intakes};
use crate::field::ReportFilter;
use crate::field::protocol::mqtt::{Publish, Sensors};
use crate::pipeline::Checkpoint;
use crate::pipeline::Pipeline;
use crate::site::Site;

/// Acts as the bus of the sensors that publish to the local endpoint.
///
/// The site passes it each such publish. It decodes the readings into the pipeline, and lets the
/// endpoint acknowledge the publish once the spool has synced them.
pub struct SensorDriver {
    pipeline: PipelineHandle,
    intakes: Rc<Intakes>,
    /// `None` without sensors, and once stopped.
    running: RefCell<Option<Running>>,
    /// The topics that a sensor's readings have gone to in this run.
    topics: RefCell<BTreeSet<usize>>,
    /// The readings that no sync has been asked for yet: the spool's position before the first of
    /// them, and the receipt of the last.
    unsecured: RefCell<Option<(Checkpoint, Receipt)>>,
    arrived: Notify,
    replaced: Notify,
}

struct Running {
    device_map: Rc<DeviceMap>,
    sensors: Sensors,
    intake: ReportFilter<Intake>,
}

impl SensorDriver {
    pub fn start(pipeline: &PipelineHandle, intakes: &Rc<Intakes>, site: &Rc<Site>) -> Rc<Self> {
        let driver = Rc::new(Self {
            pipeline: pipeline.clone(),
            intakes: intakes.clone(),
            running: RefCell::default(),
            topics: RefCell::default(),
            unsecured: RefCell::default(),
            arrived: Notify::new(),
            replaced: Notify::new(),
        });
        spawn_local(driver.clone().acknowledge_when_synced(site.clone()));
        spawn_local(driver.clone().detect_silence());
        driver
    }

    pub fn configure(&self, config: &Config) {
        let placed = config.devices.iter().cloned().enumerate();
        let placed: Vec<_> = placed.filter(|(_, device)| device.source.is_some()).collect();
        self.topics
            .borrow_mut()
            .extend(placed.iter().flat_map(|(index, _)| &config.routes[*index]));
        match &mut *self.running.borrow_mut() {
            Some(Running { device_map, .. }) if device_map.fits(&placed) => {
                device_map.move_to(&placed)
            }
            running if placed.is_empty() => *running = None,
            running => {
                let device_map = DeviceMap::new(placed);
                let intake = self.intakes.open(None, &device_map);
                *running = Some(Running {
                    sensors: Sensors::new(&device_map.devices, clock::now()),
                    intake,
                    device_map,
                });
                self.replaced.notify_one();
            }
        }
    }

    /// Decodes one publish. `sent` is `None` for QoS 0.
    pub fn take(&self, message: &Message, sent: Option<Sent>, receipt: Receipt) {
        let Some(Running { sensors, intake, .. }) = &mut *self.running.borrow_mut() else { return };
        // Nobody waits for one of QoS 0, so it costs no sync.
        if sent.is_some() {
            let mut unsecured = self.unsecured.borrow_mut();
            match &mut *unsecured {
                Some((_, last)) => *last = receipt,
                None => *unsecured = Some((self.pipeline.borrow().checkpoint(), receipt)),
            }
            self.arrived.notify_one();
        }
        let publish = Publish {
            client: &message.publisher,
            topic: &message.topic,
            payload: &message.payload,
            packet_id: sent.map(|sent| sent.packet_id),
            dup: sent.is_some_and(|sent| sent.dup),
        };
        sensors.handle_publish(&publish, clock::now(), intake);
    }

    pub fn stop(&self) {
        self.running.take();
    }

    /// Readings that come during one sync share the next.
    async fn acknowledge_when_synced(self: Rc<Self>, site: Rc<Site>) {
        loop {
            self.arrived.notified().await;
            let Some((since, receipt)) = self.unsecured.take() else { continue };
            let topics = Vec::from_iter(self.topics.borrow().clone());
            let until = self.pipeline.update(Pipeline::secure);
            self.pipeline
                .until(|pipeline| pipeline.is_safe(&since, &until, &topics).then_some(()))
                .await;
            site.handle_safe(receipt);
        }
    }

    async fn detect_silence(self: Rc<Self>) {
        loop {
            let deadline = (self.running.borrow_mut().as_mut())
                .and_then(|Running { sensors, intake, .. }| sensors.poll(clock::now(), intake));
            tokio::select! {
                () = clock::sleep_until(deadline) => {}
                () = self.replaced.notified() => {}
            }
        }
    }
}
