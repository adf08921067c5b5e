//! Carries the [`Bridge`]'s messages to Home Assistant's broker, or to the local endpoint, and back.

mod client;

use std::cell::{OnceCell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::Notify;
use tokio::task::spawn_local;

use self::client::BrokerClient;
use super::handle::PipelineHandle;
use super::intake::SampleListener;
use super::journal::{JournalDriver, Owner};
use super::local_publisher::LocalPublisher;
use crate::broker::Message;
use crate::clock;
use crate::config::{Config, HomeAssistant};
use crate::control::Source;
use crate::field::Sample;
use crate::home_assistant::{Bridge, HomeAssistantStatus, OFFLINE};
use crate::model::{CommandResult, Uptime, earliest};
use crate::mqtt::Event;
use crate::observe::QueueStatus;
use crate::storage::Area;
use crate::storage::journal::{Journal, Loaded};
use crate::storage::workers::Folders;

/// This many publishes go at once, and then none for a while: an announcement of everything must
/// fit a session's queue at the speed at which Home Assistant reads.
const BURST: usize = 16;
const BURST_PAUSE: Duration = Duration::from_millis(50);

/// Gives the [`Bridge`] its I/O: the broker or the local endpoint, the journal, and the clock.
///
/// The rest of the daemon calls the `handle_` methods with samples, results and local publishes.
/// Each wakes a task, which publishes what the bridge then has, in bursts. At shutdown, call
/// [`Self::stop`] and [`Self::publish_offline`].
pub struct HomeAssistantDriver {
    pipeline: PipelineHandle,
    /// Empty without a local endpoint.
    local: OnceCell<Rc<LocalPublisher>>,
    bridge: RefCell<Bridge>,
    /// `None` while the local endpoint serves as Home Assistant's broker.
    client: RefCell<Option<BrokerClient>>,
    /// The gateways of the site. They do not change while the gateway runs.
    members: Vec<String>,
    journal_driver: JournalDriver,
    changed: Notify,
}

impl SampleListener for HomeAssistantDriver {
    fn handle_sample(&self, sample: Sample<'_>, now: Uptime) {
        if self.bridge.borrow_mut().handle_message(sample, now) {
            self.changed.notify_one();
        }
    }
}

impl HomeAssistantDriver {
    pub fn start(
        config: &Config,
        settings: &HomeAssistant,
        pipeline: &PipelineHandle,
        folders: &Folders,
    ) -> Rc<Self> {
        let run = pipeline.borrow().run();
        let home = Rc::new(Self {
            pipeline: pipeline.clone(),
            local: OnceCell::new(),
            bridge: RefCell::new(Bridge::new(config, settings, run)),
            client: RefCell::default(),
            members: config.site.names.clone(),
            journal_driver: JournalDriver::new(folders.of(Area::HomeAssistant)),
            changed: Notify::new(),
        });
        let held = pipeline.borrow().control().held_values();
        for result in &held {
            home.handle_result(result);
        }
        let this = home.clone();
        spawn_local(async move {
            tokio::join!(this.journal_driver.keep(&*this), this.serve());
        });
        home
    }

    /// Applies a reload.
    pub fn configure(&self, config: &Config) {
        self.update(|bridge| {
            bridge.configure(config, clock::now());
            if let Some(client) = &mut *self.client.borrow_mut() {
                client.configure(bridge);
            }
        });
    }

    /// Gives it the local endpoint, which it uses while it has no broker of its own.
    pub fn attach(&self, local: &Rc<LocalPublisher>) {
        self.local.get_or_init(|| local.clone());
    }

    pub fn handle_result(&self, result: &CommandResult) {
        self.update(|bridge| bridge.handle_result(result, clock::now()));
    }

    /// What the bridge subscribes to on the local endpoint.
    pub fn local_filters(&self) -> Vec<String> {
        let bridge = self.bridge.borrow();
        if bridge.settings().broker.is_some() { Vec::new() } else { bridge.filters().into() }
    }

    pub fn handle_local(&self, message: &Message) {
        if self.bridge.borrow().settings().broker.is_none() {
            self.receive(&message.topic, &message.payload, message.retain, message.may_command);
        }
    }

    /// The local endpoint has no will for a gateway that dies, so the others of its site publish
    /// that it is offline. When they meet again, each says anew that it is online.
    pub fn handle_peer(&self, peer: usize, is_up: bool) {
        let Some(local) = self.local.get() else { return };
        if self.client.borrow().is_some() {
            return;
        }
        if is_up {
            self.update(|bridge| bridge.publish_again(&bridge.will_topic()));
        } else if let Some(name) = self.members.get(peer) {
            local.retain(self.bridge.borrow().will_topic_of(name), OFFLINE.into());
        }
    }

    pub fn status(&self) -> HomeAssistantStatus {
        let waiting = self.bridge.borrow().waiting();
        let mut status = HomeAssistantStatus { connected: true, waiting, ..Default::default() };
        if let Some(client) = &*self.client.borrow() {
            client.add_status(&mut status);
        }
        status
    }

    pub fn queue(&self, now: Uptime) -> QueueStatus {
        self.bridge.borrow().queue(now)
    }

    /// Marks the gateway offline on the local endpoint. At another broker, the will does that.
    pub fn publish_offline(&self) {
        if let Some(local) = self.local.get()
            && self.client.borrow().is_none()
        {
            local.retain(self.bridge.borrow().will_topic(), OFFLINE.into());
        }
    }

    /// Saves the counters. Call it after the last sample.
    pub async fn stop(&self) {
        self.bridge.borrow_mut().stop();
        self.journal_driver.finish(self).await;
    }

    fn update<T>(&self, change: impl FnOnce(&mut Bridge) -> T) -> T {
        self.changed.notify_one();
        change(&mut self.bridge.borrow_mut())
    }

    fn receive(&self, topic: &str, payload: &[u8], is_retained: bool, may_command: bool) {
        let Some(command) =
            self.update(|bridge| bridge.handle_publish(topic, payload, is_retained))
        else {
            return;
        };
        self.pipeline.update(|it| {
            if may_command {
                it.control_mut().receive_command(
                    command,
                    Source::HomeAssistant,
                    is_retained,
                    clock::now(),
                );
            } else {
                it.control_mut()
                    .ignore("Home Assistant's user lacks commands = true", clock::now());
            }
        });
    }

    async fn serve(&self) {
        let mut next_burst = Uptime::ZERO;
        loop {
            self.handle_events();
            let now = clock::now();
            self.handle_timeout(now);
            if next_burst <= now && (0..BURST).all(|_| self.send_one()) {
                next_burst = now + BURST_PAUSE;
            }
            self.journal_driver.follow(self.bridge.borrow_mut().journal());
            let pause_end = (now < next_burst).then_some(next_burst);
            let deadline = earliest([self.bridge.borrow().deadline(), pause_end]);
            let client_ready =
                OptionFuture::from(self.client.borrow().as_ref().map(BrokerClient::wait));
            tokio::select! {
                () = self.changed.notified() => {}
                () = clock::sleep_until(deadline) => {}
                Some(()) = client_ready => {}
            }
        }
    }

    /// False if there is nothing to send, or no room for it.
    fn send_one(&self) -> bool {
        if let Some(client) = &mut *self.client.borrow_mut() {
            return client.send_one(&mut self.bridge.borrow_mut());
        }
        let Some(local) = self.local.get() else { return false };
        let Some((topic, payload)) = self.bridge.borrow_mut().poll_publish() else { return false };
        local.retain(topic, payload);
        true
    }

    /// Also replaces the client after a reload that has changed the broker.
    fn handle_timeout(&self, now: Uptime) {
        let (mut bridge, mut client) = (self.bridge.borrow_mut(), self.client.borrow_mut());
        bridge.handle_timeout(now);
        let wanted = bridge.settings().broker.as_ref();
        if wanted != client.as_ref().map(|client| &client.driver.options.broker) {
            *client = wanted.map(|broker| BrokerClient::new(broker, &bridge));
            bridge.handle_connected();
        }
        if let Some(client) = &mut *client {
            client.handle_timeout(&mut bridge, now);
        }
    }

    fn handle_events(&self) {
        // The client is borrowed only briefly, because a command calls into the rest of the daemon.
        let poll_event = || self.client.borrow().as_ref()?.driver.poll_event();
        while let Some(event) = poll_event() {
            if let Event::Received { topic, payload, retained, .. } = &event {
                self.receive(topic, payload, *retained, true);
            } else if let Some(client) = &mut *self.client.borrow_mut() {
                client.handle_event(event, &mut self.bridge.borrow_mut(), clock::now());
            }
        }
    }
}

impl Owner for HomeAssistantDriver {
    const RISK: &str = "home assistant: counters are not guarded across a restart";

    fn journal(&self) -> RefMut<'_, Journal> {
        RefMut::map(self.bridge.borrow_mut(), Bridge::journal)
    }

    fn handle_loaded(&self, loaded: Option<Loaded>) {
        self.update(|bridge| bridge.handle_loaded(loaded));
    }
}
