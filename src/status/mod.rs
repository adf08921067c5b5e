//! How the gateway is doing: one snapshot, made when someone asks, for the page, the metrics, the
//! terminal and the report upstream. It is printed as JSON, so its names are kept for ever.

mod certificates;
pub mod history;
pub mod http;
pub mod metrics;
mod power;
pub mod problems;
pub mod queues;

pub use certificates::CertificateStatus;
pub use power::Power;
pub use problems::{Problem, Severity};
use serde::{Deserialize, Serialize};

use crate::consumers::ConsumerStatus;
use crate::control::{ControlStatus, ScheduleStatus};
use crate::field::monitor::{BusStatus, DeviceStatus};
use crate::observe::QueueStatus;
use crate::pipeline::{PipelineStatus, SpoolStatus};
pub use crate::pipeline::{TopicStatus, UplinkStatus};
use crate::status::http::HttpStatus;
pub use crate::uplink::budget::{BudgetState, BudgetStatus};

/// All that the gateway can say about itself at one moment.
///
/// The daemon starts from the pipeline's part, adds what its drivers know, and then derives `power`
/// and `problems`. The page, the metrics and `ampgate status` only present it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub gateway: String,
    pub run: String,
    pub version: String,
    pub time: String,
    pub time_trusted: bool,
    pub uptime_seconds: u64,
    /// What is wrong with the gateway itself. A link or a device that is down is no fault of its own.
    pub faults: Vec<String>,
    /// All that a person should look at, the worst first.
    pub problems: Vec<Problem>,
    pub power: Power,
    /// Lists that were flushed because their pool was full.
    pub early_flushes: u64,
    pub uplink: Option<UplinkStatus>,
    pub spool: SpoolStatus,
    pub local: Option<crate::site::LocalStatus>,
    pub site: Option<crate::site::SiteStatus>,
    /// `None` unless devices are shared with other gateways.
    pub duplicates: Option<crate::site::duplicates::Counters>,
    #[serde(default)]
    pub certificates: Vec<CertificateStatus>,
    /// What has been wrong since the start with the files of `[local]` or `[site]`.
    #[serde(default)]
    pub unusable_certificates: Vec<String>,
    pub http: Option<HttpStatus>,
    pub home_assistant: Option<crate::home_assistant::HomeAssistantStatus>,
    pub reload: ReloadStatus,
    /// `None` without `[manage]`.
    pub manage: Option<crate::manage::ManageStatus>,
    pub consumers: Vec<ConsumerStatus>,
    pub commands: ControlStatus,
    #[serde(default)]
    pub schedules: Vec<ScheduleStatus>,
    pub dead_letters: usize,
    /// The dead letters that were removed since the start, to stay under their cap.
    pub dead_letters_dropped: u64,
    pub topics: Vec<TopicStatus>,
    pub queues: Vec<QueueStatus>,
    pub buses: Vec<BusStatus>,
    pub devices: Vec<DeviceStatus>,
}

/// How the running gateway differs from its configuration file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReloadStatus {
    /// The keys that have changed, and that only a start can apply.
    pub needs_restart: Vec<String>,
    /// Why the last reload changed nothing.
    pub error: Option<String>,
}

/// The status of a gateway that is only a pipeline. The daemon adds what its drivers know.
impl From<PipelineStatus> for Status {
    fn from(pipeline: PipelineStatus) -> Self {
        Self {
            gateway: pipeline.gateway,
            run: pipeline.run,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            time: pipeline.time,
            time_trusted: pipeline.time_trusted,
            uptime_seconds: pipeline.uptime_seconds,
            faults: pipeline.faults,
            early_flushes: pipeline.early_flushes,
            uplink: pipeline.uplink,
            spool: pipeline.spool,
            consumers: pipeline.consumers,
            commands: pipeline.commands,
            schedules: pipeline.schedules,
            dead_letters: pipeline.dead_letters,
            dead_letters_dropped: pipeline.dead_letters_dropped,
            topics: pipeline.topics,
            queues: pipeline.queues,
            problems: Vec::new(),
            power: Power::default(),
            buses: Vec::new(),
            devices: Vec::new(),
            certificates: Vec::new(),
            unusable_certificates: Vec::new(),
            http: None,
            local: None,
            site: None,
            duplicates: None,
            home_assistant: None,
            reload: ReloadStatus::default(),
            manage: None,
        }
    }
}
