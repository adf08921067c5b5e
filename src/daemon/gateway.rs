//! Starts, reconfigures and stops the parts of a running gateway, each in the right order.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, watch};

use super::RELEASE_TIMEOUT;
use super::buses::Buses;
use super::commands::Commands;
use super::handle::PipelineHandle;
use super::home::HomeAssistantDriver;
use super::intake::Intakes;
use super::site::SiteDriver;
use super::stored_jobs::Jobs;
use crate::clock;
use crate::config::{Config, Port};
use crate::history;
use crate::pipeline::{Pipeline, Start};
use crate::status::ReloadStatus;
use crate::status::http::HttpStatus;
use crate::storage::workers::Folders;

/// After a stop signal the buses are read this much longer, for what the kernel already holds.
const LAST_READ: Duration = Duration::from_millis(50);

/// Owns the pipeline and the parts that feed it.
///
/// [`start`](Self::start) spawns the parts' tasks, [`reconfigure`](Self::reconfigure) applies a
/// reload, and [`stop`](Self::stop) ends them. The main loop must keep polling the pipeline during
/// the last two. A part never sees the `Gateway`: it is given the handles that it needs. Only what
/// spans all parts takes the whole: the main loop, the status, a reload and the admin socket.
pub struct Gateway {
    pub pipeline: PipelineHandle,
    /// The configuration that is in force.
    pub config: watch::Sender<Rc<Config>>,
    pub folders: Folders,
    pub intakes: Rc<Intakes>,
    pub buses: Buses,
    pub commands: Commands,
    /// Empty until there has been a `[home_assistant]`.
    pub home: OnceCell<Rc<HomeAssistantDriver>>,
    /// Empty for a gateway that has no local endpoint and no neighbours.
    pub site: OnceCell<Rc<SiteDriver>>,
    /// The HTTP server's counters, for as long as it runs.
    pub http_status: RefCell<Weak<RefCell<HttpStatus>>>,
    pub reload_status: RefCell<ReloadStatus>,
    /// Held around [`Self::reconfigure`], which a signal and a job may both want.
    pub reloading: Mutex<()>,
    pub jobs: Jobs,
}

impl Gateway {
    pub fn start(config: &Config, jobs: Jobs, start: Start, folders: Folders) -> Rc<Self> {
        let pipeline = PipelineHandle::new(Pipeline::new(config, start));
        let gateway = Rc::new(Self {
            config: watch::Sender::new(Rc::new(config.clone())),
            folders,
            intakes: Intakes::new(pipeline.clone()),
            buses: Buses::default(),
            commands: Commands::new(pipeline.clone()),
            home: OnceCell::new(),
            site: OnceCell::new(),
            http_status: RefCell::default(),
            reload_status: RefCell::default(),
            reloading: Mutex::default(),
            jobs,
            pipeline,
        });
        gateway.configure_parts(config);
        gateway
    }

    pub fn config(&self) -> Rc<Config> {
        self.config.borrow().clone()
    }

    /// Applies `next`, which [`Config::reconcile_with`] has made fit for a running gateway.
    pub async fn reconfigure(&self, next: Config) {
        // A point that will no longer be writable gets its safe value while its bus is still open.
        let running = self.config();
        let interim = running.without_writes_lost_in(&next);
        if interim.devices != running.devices {
            self.pipeline.update(|it| it.control_mut().configure(&interim, clock::now()));
            self.wait_for_safe_values().await;
        }
        self.buses.close_changed(&next).await;

        // Nothing is awaited from here on, so no task sees old device indexes beside new ones.
        if let Some(site) = self.site.get() {
            site.prepare_reload(&running, &next);
        }
        let next = Rc::new(next);
        self.config.send_replace(next.clone());
        self.intakes.configure(&next);
        self.pipeline.update(|pipeline| pipeline.configure(&next, clock::now()));
        self.configure_parts(&next);
    }

    /// Releases the leases, stops all that feeds the pipeline, and then tells the pipeline to stop.
    pub async fn stop(&self) {
        self.pipeline.update(|pipeline| pipeline.release_leases(clock::now()));
        self.wait_for_safe_values().await;
        if let Some(home) = self.home.get() {
            home.publish_offline();
        }
        tokio::time::sleep(LAST_READ).await;
        self.buses.close().await;
        if let Some(home) = self.home.get() {
            home.stop().await;
        }
        if let Some(site) = self.site.get() {
            site.stop().await;
        }
        self.pipeline.update(|pipeline| pipeline.stop(clock::now()));
    }

    /// Starts the parts that `config` asks for, and updates those that run.
    fn configure_parts(&self, config: &Config) {
        let Self { pipeline, folders, intakes, .. } = self;
        // Home Assistant comes first, because the site asks it which topics it listens to.
        if let Some(home) = self.home.get() {
            home.configure(config);
        } else if let Some(settings) = &config.home_assistant {
            let start = || HomeAssistantDriver::start(config, settings, pipeline, folders);
            intakes.add_listener(self.home.get_or_init(start).clone());
        }
        if config.has_site() {
            let start = || SiteDriver::start(&self.config, pipeline, intakes, folders);
            self.site.get_or_init(start).configure(config, self.home.get());
        }
        if config.buses.iter().any(|bus| matches!(bus.port, Port::Exec(_)))
            && let Err(error) = history::note_own_times(&config.gateway.data_dir)
        {
            log::warn!("a search of the history may miss lines that bring an old time: {error}");
        }
        self.buses.start(config, intakes);
    }

    /// Waits, for a limited time, until the points whose leases have ended have their safe values.
    async fn wait_for_safe_values(&self) {
        let done = self.pipeline.until(|it| it.control().has_released_leases().then_some(()));
        if tokio::time::timeout(RELEASE_TIMEOUT, done).await.is_err() {
            log::error!("a device has not taken its safe value; its lease is kept, to try again");
        }
    }
}
