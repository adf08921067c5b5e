//! A task for each bus.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::task::{JoinHandle, spawn_local};

use super::intake::{DeviceMap, Intakes};
use crate::config::{Bus, Config};
use crate::field;
use crate::field::requests::{BusRequest, BusRequests};
use crate::model::Uptime;

/// The running buses, by name. Each task reads its port and hands messages to an intake.
#[derive(Default)]
pub struct Buses(RefCell<BTreeMap<String, Running>>);

struct Running {
    bus: Bus,
    device_map: Rc<DeviceMap>,
    /// `None` if the bus's protocol cannot write.
    requests: Option<BusRequests>,
    task: JoinHandle<()>,
}

impl Buses {
    /// Starts the buses that are not running. Those that are must be as `config` has them.
    pub fn start(&self, config: &Config, intakes: &Rc<Intakes>) {
        let mut buses = self.0.borrow_mut();
        for (index, bus) in config.buses.iter().enumerate() {
            let devices = config.devices_on(index);
            if let Some(running) = buses.get(&bus.name) {
                running.device_map.move_to(&devices);
            } else if let Some(running) = Running::start(bus, DeviceMap::new(devices), intakes) {
                buses.insert(bus.name.clone(), running);
            }
        }
    }

    /// Queues a request for the bus `name`. False if that bus is closed or its queue is full.
    pub fn request(&self, name: &str, request: BusRequest, now: Uptime) -> bool {
        let buses = self.0.borrow();
        let requests = buses.get(name).and_then(|running| running.requests.as_ref());
        requests.is_some_and(|requests| requests.push(request, now))
    }

    /// See [`BusRequests::reread`].
    pub fn reread(&self, name: &str) {
        if let Some(requests) = self.0.borrow().get(name).and_then(|it| it.requests.as_ref()) {
            requests.reread();
        }
    }

    /// Ends the buses that `next` lacks or changes, and waits until their ports are closed.
    pub async fn close_changed(&self, next: &Config) {
        let stays = |running: &Running| {
            let index = next.buses.iter().position(|bus| *bus == running.bus);
            index.is_some_and(|index| running.device_map.fits(&next.devices_on(index)))
        };
        let changed: Vec<_> =
            self.0.borrow_mut().extract_if(.., |_, running| !stays(running)).collect();
        for (name, _) in &changed {
            log::info!("{name}: its settings or devices have changed, so it is closed");
        }
        close(changed.into_iter().map(|(_, running)| running)).await;
    }

    pub async fn close(&self) {
        close(self.0.take().into_values()).await;
    }
}

async fn close(buses: impl Iterator<Item = Running>) {
    let tasks: Vec<_> = buses.map(|it| it.task).collect();
    tasks.iter().for_each(JoinHandle::abort);
    futures_util::future::join_all(tasks).await;
}

impl Running {
    /// `None` for a bus without devices.
    fn start(bus: &Bus, device_map: Rc<DeviceMap>, intakes: &Rc<Intakes>) -> Option<Self> {
        let mut machine = field::bus_protocol(bus, &device_map.devices)?;
        let requests = machine.requests();
        let mut intake = intakes.open(Some(bus), &device_map);
        let (own_bus, own_device_map) = (bus.clone(), device_map.clone());
        let task = spawn_local(async move {
            field::driver::run(&own_bus, &own_device_map.devices, machine.as_mut(), &mut intake)
                .await
        });
        Some(Self { bus: bus.clone(), device_map, requests, task })
    }
}
