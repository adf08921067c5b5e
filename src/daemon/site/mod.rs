//! Joins the site to the pipeline: `live/` topics, commands, the `publish` consumer, sensors that publish to
//! the endpoint, and devices that other gateways hear too.

mod certificates;
mod duplicates;
mod sensors;
mod storage;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};

use tokio::sync::watch;
use tokio::task::spawn_local;

use self::duplicates::DeduplicatorDriver;
use self::sensors::SensorDriver;
use self::storage::StorageDriver;
use super::handle::PipelineHandle;
use super::home::HomeAssistantDriver;
use super::intake::{Intakes, SampleListener};
use super::local_publisher::LocalPublisher;
use crate::broker::{Broker, Message, QoS};
use crate::clock;
use crate::config::Config;
use crate::consumers::{self, Attempt, Outcome, Unavailable};
use crate::control::{Notice, Source};
use crate::field::Sample;
use crate::model::Uptime;
use crate::observe::printable;
use crate::site::{Inbound, Interests, Site, Subscription};
use crate::status::Status;
use crate::storage::Area;
use crate::storage::workers::Folders;
use crate::wire::{MAX_PAYLOAD_BYTES, Topics, json};

const SOURCES: [Source; 2] = [Source::Site, Source::SiteJson];

/// Connects the [`Site`], which is the local endpoint and the links to other gateways, to the rest.
///
/// The intakes pass it the devices' messages, and the main loop the commands' results. What
/// arrives from the site goes through [`handle_inbound`](Self::handle_inbound). To shut it down,
/// call [`stop`](Self::stop), stop the pipeline, and call [`finish`](Self::finish).
pub struct SiteDriver {
    pipeline: PipelineHandle,
    site: Rc<Site>,
    publisher: Rc<LocalPublisher>,
    home: OnceCell<Rc<HomeAssistantDriver>>,
    topics: Topics,
    /// The topic and QoS of each message, by the indexes of its device and of itself.
    live_topics: RefCell<Vec<Vec<(String, QoS)>>>,
    sensors: Rc<SensorDriver>,
    /// `None` without other gateways.
    duplicates: Option<Rc<DeduplicatorDriver>>,
    /// `None` without `[local]`.
    storage: Option<Rc<StorageDriver>>,
    is_stopping: Cell<bool>,
}

/// Makes an attempt of a `publish` consumer. It is done once the subscribers' sessions have the
/// message, and the persistent ones have it on flash. While one session is full none gets it, so a
/// second attempt makes no duplicate.
pub async fn publish(driver: Option<&Rc<SiteDriver>>, topic: &str, attempt: &Attempt) -> Outcome {
    let absent = |why: &str| Outcome::Unavailable(Unavailable::Unreachable, why.into());
    let Some(driver) = driver else {
        return absent("the gateway was started without [local]");
    };
    let payload = consumers::driver::body(attempt).await;
    if payload.len() > MAX_PAYLOAD_BYTES {
        return Outcome::Refused(format!(
            "{} bytes are too many for one publish; lower max_messages",
            payload.len()
        ));
    }
    let message = Message::new(topic.to_owned(), payload.clone(), QoS::AtLeastOnce);
    let (endpoint, timeout) = (driver.site.endpoint(), attempt.consumer.timeout);
    let is_ready = |broker: &Broker| {
        driver.is_stopping.get() || broker.client_without_room(&message, clock::now()).is_none()
    };
    let ready = async {
        driver.site.wait_for_sessions().await;
        endpoint.until(is_ready).await;
    };
    let is_late = tokio::time::timeout(timeout, ready).await.is_err();
    if let Some(client) = endpoint.broker().client_without_room(&message, clock::now()) {
        return absent(&format!("the queue of the local client \"{}\" is full", printable(client)));
    }
    if is_late || driver.is_stopping.get() {
        return absent("the local endpoint is starting or stopping");
    }
    if let Some(round) = endpoint.update(|broker, now| broker.publish_durably(message, now)) {
        // The sessions have it even if the disk hangs.
        let _ = tokio::time::timeout(timeout, endpoint.until(|broker| broker.is_safe(round))).await;
    }
    Outcome::Done(attempt.consumer.passes_output().then_some(payload))
}

/// The `live/` topic of each message. Only real-time messages get QoS 1, because only they are
/// worth queuing for a client that is away.
fn live_topics(config: &Config) -> Vec<Vec<(String, QoS)>> {
    let topics = Topics::new(config.prefix(), &config.gateway.id);
    let qos = |topic: usize| {
        if config.topics[topic].realtime { QoS::AtLeastOnce } else { QoS::AtMostOnce }
    };
    let devices = config.devices.iter().zip(&config.routes).map(|(device, routes)| {
        let messages = device.profile.messages.iter().zip(routes);
        messages
            .map(|(message, &topic)| (topics.live(&device.name, &message.name), qos(topic)))
            .collect()
    });
    devices.collect()
}

impl SampleListener for SiteDriver {
    /// Publishes the message on its `live/` topic.
    fn handle_sample(&self, sample: Sample<'_>, now: Uptime) {
        let (topic, qos) = &self.live_topics.borrow()[sample.origin.device][sample.origin.message];
        if self.publisher.is_wanted(topic, *qos) {
            let (arrival, mut payload) = (self.pipeline.borrow().clock(now), Vec::new());
            let time = sample.date().map_or(arrival, |date| arrival.at_date(date.unix_ms));
            // Writing to a `Vec` cannot fail.
            let _ = json::write_live(&mut payload, time, sample.points, sample.values);
            self.publisher.publish(Message::new(topic.clone(), payload.into(), *qos));
        }
    }

    /// A shared device's message waits until the gateways have settled which of them delivers it.
    fn intercept(&self, sample: Sample<'_>, now: Uptime) -> bool {
        self.duplicates.as_ref().is_some_and(|duplicates| duplicates.offer(sample, now))
    }
}

/// Passes control's claims on shared points to the other gateways. This future never completes.
async fn send_claims(site: Rc<Site>, pipeline: PipelineHandle) {
    loop {
        site.tell_claims(pipeline.until(|it| it.control_mut().poll_claims(clock::now())).await);
    }
}

impl SiteDriver {
    /// Starts the site's tasks. [`configure`](Self::configure) must follow before any of them runs.
    pub fn start(
        current: &watch::Sender<Rc<Config>>,
        pipeline: &PipelineHandle,
        intakes: &Rc<Intakes>,
        folders: &Folders,
    ) -> Rc<Self> {
        let config = &*current.borrow().clone();
        let run = pipeline.borrow().run();
        let driver = Rc::new_cyclic(|driver: &Weak<Self>| {
            let driver = driver.clone();
            let on_inbound = move |inbound| {
                if let Some(driver) = driver.upgrade() {
                    driver.handle_inbound(inbound);
                }
            };
            let site = Site::start(config, run.0, folders.of(Area::Site), Box::new(on_inbound));
            Self {
                pipeline: pipeline.clone(),
                home: OnceCell::new(),
                topics: Topics::new(config.prefix(), &config.gateway.id),
                live_topics: RefCell::default(),
                sensors: SensorDriver::start(pipeline, intakes, &site),
                duplicates: (!config.site.is_lone())
                    .then(|| DeduplicatorDriver::start(config, run, pipeline, folders, &site)),
                storage: config
                    .local
                    .is_some()
                    .then(|| StorageDriver::start(pipeline, folders, site.endpoint())),
                publisher: LocalPublisher::start(site.clone()),
                site,
                is_stopping: Cell::new(false),
            }
        });
        intakes.add_listener(driver.clone());
        if config.late_tls_errors().next().is_some() {
            spawn_local(certificates::retry_until_usable(driver.site.clone(), current.clone()));
        }
        if !config.site.is_lone() {
            spawn_local(send_claims(driver.site.clone(), pipeline.clone()));
        }
        driver
    }

    /// Call it before a reload, while the pipeline still has the `running` configuration.
    pub fn prepare_reload(&self, running: &Config, next: &Config) {
        if let Some(duplicates) = &self.duplicates {
            duplicates.configure(running, next);
        }
    }

    /// Applies a configuration, and lets Home Assistant use the local endpoint.
    pub fn configure(&self, config: &Config, home: Option<&Rc<HomeAssistantDriver>>) {
        self.live_topics.replace(live_topics(config));
        self.sensors.configure(config);
        self.site.configure(config);
        let subscriptions = config.devices.iter().flat_map(|device| &device.subscriptions);
        let mut filters: Vec<_> = subscriptions.map(|it| it.topic.clone()).collect();
        filters.extend(SOURCES.map(|source| self.topics.command(source.encoding())));
        if let Some(home) = home {
            self.home.get_or_init(|| home.clone()).attach(&self.publisher);
            filters.extend(home.local_filters());
        }
        let sources = config.devices.iter().filter_map(|device| device.source.clone()).collect();
        self.site.listen_to(Interests { filters, sources });
    }

    /// Closes the endpoint and the links. After it, no message comes from the site.
    pub async fn stop(&self) {
        self.is_stopping.set(true);
        if let Some(duplicates) = &self.duplicates {
            duplicates.stop();
        }
        self.publisher.stop_waiting();
        self.site.stop().await;
        self.sensors.stop();
        if let Some(storage) = &self.storage {
            storage.finish().await;
        }
    }

    /// Makes the last writes, after the pipeline has stopped.
    pub async fn finish(&self) {
        if let Some(duplicates) = &self.duplicates {
            duplicates.finish().await;
        }
    }

    /// All subscriptions on the site, or those that a publish to `topic` would reach.
    pub async fn subscriptions(&self, topic: Option<&str>) -> Result<Vec<Subscription>, String> {
        self.site.subscriptions(topic).await
    }

    /// Publishes a command's result on the local endpoint, whoever sent the command, since each
    /// result tells what a device now holds.
    pub fn publish_result(&self, (source, result): &Notice) {
        let encoding = source.encoding();
        let (topic, payload) = (self.topics.result(encoding), encoding.result(result));
        self.publisher.publish(Message::new(topic, payload, QoS::AtLeastOnce));
    }

    pub fn add_status(&self, status: &mut Status, config: &Config, now: Uptime) {
        status.local = self.site.local_status();
        status.site = Some(self.site.status());
        status.duplicates = self.duplicates.as_ref().and_then(|duplicates| duplicates.counters());
        self.site.add_queues(&mut status.queues, now);
        status.queues.extend(self.duplicates.as_ref().and_then(|duplicates| duplicates.queue(now)));
        status.faults.extend(self.site.fault());
        status.unusable_certificates = certificates::errors(config);
    }

    fn handle_inbound(&self, inbound: Inbound) {
        if let (Inbound::Link { peer, is_up }, Some(home)) = (&inbound, self.home.get()) {
            home.handle_peer(*peer, *is_up);
        }
        match (inbound, &self.duplicates) {
            (Inbound::Reading { message, sent, receipt }, _) => {
                self.sensors.take(&message, sent, receipt)
            }
            (Inbound::Link { peer, is_up }, Some(duplicates)) => {
                duplicates.handle_link(peer, is_up);
                self.pipeline.update(|it| it.control_mut().handle_link(peer, is_up, clock::now()));
            }
            (Inbound::Claims { peer, claims }, _) => {
                self.pipeline
                    .update(|it| it.control_mut().handle_claims(peer, &claims, clock::now()));
            }
            (Inbound::Note { peer, note }, Some(duplicates)) => duplicates.handle_note(peer, note),
            (Inbound::Message(message), _) => {
                if let Some(home) = self.home.get() {
                    home.handle_local(&message);
                }
                self.pass_to_control(&message);
            }
            (Inbound::Link { .. } | Inbound::Note { .. }, None) => {}
        }
    }

    /// Hands control a command, or a payload that a device subscribes to.
    fn pass_to_control(&self, Message { topic, payload, retain, may_command, .. }: &Message) {
        let source = SOURCES.into_iter().find(|it| *topic == self.topics.command(it.encoding()));
        self.pipeline.update(|it| match source {
            Some(source) if *may_command => {
                it.control_mut().receive(payload, source, *retain, clock::now())
            }
            Some(_) => it.control_mut().ignore("its sender may not send commands", clock::now()),
            None => it.control_mut().forward(topic, payload, clock::now()),
        });
    }
}
