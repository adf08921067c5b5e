//! The only place that wires the parts together: [`Pipeline`] joins the logic, and this file joins
//! the drivers to it, all on one thread.

mod pipeline;
mod signals;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;

pub use pipeline::Pipeline;
pub use signals::stop_signal;

use crate::clock;
use crate::config::Config;
use crate::field::{self, Fault, FaultLog, Heard, Origin, Sink, Thinning};
use crate::model::{Point, RunId, Uptime};
use crate::uplink::client::{self, Client, Will};
use crate::uplink::{Action, Event, status_payload};
use crate::wire::Topics;

/// After a stop signal the buses are read this much longer, for what the kernel already holds.
const LAST_READ: Duration = Duration::from_millis(50);
/// The wall clock is read when there is work anyway, and at most this often.
const CLOCK_CHECK: Duration = Duration::from_millis(100);
/// Nothing that the gateway subscribes to is anywhere near this large.
const MAX_INCOMING_BYTES: usize = 256 << 10;

/// The pipeline, for the drivers' tasks. No borrow is held across an `await`.
struct Shared {
    pipeline: RefCell<Pipeline>,
    changed: Notify,
}

impl Shared {
    fn update(&self, change: impl FnOnce(&mut Pipeline)) {
        change(&mut self.pipeline.borrow_mut());
        self.changed.notify_one();
    }
}

/// Runs the gateway, inside a `LocalSet`, until `stop` is ready and the lists have been flushed.
pub async fn run(config: &Config, stop: impl Future<Output = ()>) -> io::Result<()> {
    let run = RunId(clock::random()?);
    log::info!("gateway {} starts the run {run}", config.gateway.id);
    config.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    if config.uplink.is_none() {
        log::warn!("there is no [uplink], so messages go nowhere");
    }
    let read_clock = || clock::anchor(config.gateway.clock_trusted);
    let anchor = std::iter::repeat_with(read_clock).flatten().next().unwrap_or_default();
    let pipeline = RefCell::new(Pipeline::new(config, run, anchor, clock::now()));
    let shared = Rc::new(Shared { pipeline, changed: Notify::new() });

    let mut buses = read_buses(config, &shared);
    let mut stop = std::pin::pin!(async {
        stop.await;
        tokio::time::sleep(LAST_READ).await;
        buses.shutdown().await;
        shared.update(|pipeline| pipeline.stop(clock::now()));
        std::future::pending::<()>().await;
    });
    let mut client = None;
    let mut clock_read = clock::now();
    loop {
        let deadline = {
            let (mut pipeline, now) = (shared.pipeline.borrow_mut(), clock::now());
            if now - clock_read >= CLOCK_CHECK {
                clock_read = now;
                if let Some(reading) = read_clock() {
                    pipeline.handle_clock(reading);
                }
            }
            while let Some(action) = pipeline.poll_uplink(now) {
                if !perform(action, &mut client, || connect(config, run, &shared)) {
                    client = None;
                    pipeline.handle_uplink(
                        Event::Closed {
                            why: "the MQTT client took no more".into(),
                            by_peer: false,
                        },
                        now,
                    );
                }
            }
            if pipeline.is_stopped() {
                log::info!("stopped");
                return Ok(());
            }
            pipeline.deadline()
        };
        tokio::select! {
            () = shared.changed.notified() => {}
            () = clock::sleep_until(deadline) => {}
            () = &mut stop => {}
        }
    }
}

/// False if the client did not take the action.
fn perform(
    action: Action,
    client: &mut Option<Client>,
    connect: impl FnOnce() -> Option<Client>,
) -> bool {
    match (action, &client) {
        (Action::Connect, _) => *client = connect(),
        (Action::Abort, _) => *client = None,
        (Action::Subscribe(filter), Some(client)) => return client.subscribe(filter),
        (Action::Publish { topic, payload, retain }, Some(client)) => {
            return client.publish(topic, payload, retain);
        }
        (Action::Disconnect, Some(client)) => return client.disconnect(),
        (_, None) => return false,
    }
    true
}

fn connect(config: &Config, run: RunId, shared: &Rc<Shared>) -> Option<Client> {
    let uplink = config.uplink.as_ref()?;
    let topic = Topics::new(&uplink.prefix, &config.gateway.id).status();
    let will = Some(Will { topic, payload: status_payload(run, false), retain: uplink.retain });
    let options = client::Options {
        broker: &uplink.broker,
        persistent: true,
        will,
        max_incoming_bytes: MAX_INCOMING_BYTES,
    };
    let shared = shared.clone();
    Some(Client::connect(&options, move |event| {
        shared.update(|pipeline| pipeline.handle_uplink(event, clock::now()))
    }))
}

fn read_buses(config: &Config, shared: &Rc<Shared>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    for (index, bus) in config.buses.iter().cloned().enumerate() {
        let devices = config.devices_on(index);
        let mut sink = Thinning::new(
            &devices,
            BusSink { shared: shared.clone(), faults: FaultLog::new(&bus.name) },
        );
        tasks.spawn_local(async move { field::driver::run(&bus, &devices, &mut sink).await });
    }
    tasks
}

/// Hands one bus's messages straight to the pipeline: there is no queue between them.
struct BusSink {
    shared: Rc<Shared>,
    faults: FaultLog,
}

impl Sink for BusSink {
    fn message(&mut self, heard: Heard<'_>, now: Uptime) {
        self.shared.update(|pipeline| pipeline.message(heard, now));
    }

    fn fault(&mut self, fault: Fault, now: Uptime) {
        self.faults.record(fault, now);
    }

    fn expect(&mut self, origin: Origin, points: &Arc<[Point]>) {
        self.shared.update(|pipeline| pipeline.expect(origin, points));
    }
}

impl Drop for BusSink {
    fn drop(&mut self) {
        self.faults.log_totals();
    }
}
