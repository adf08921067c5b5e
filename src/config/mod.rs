//! The site's configuration and the devices' profiles, from files to checked types.
//!
//! Everything that can be wrong is found here, with its file and line, so no other folder checks
//! a setting again.

mod broker;
mod budget;
mod bus;
mod certificates;
pub mod condition;
pub mod consumer;
mod credentials;
mod device;
mod fallback;
mod fanout;
mod gateway;
mod health;
mod holds;
mod home_assistant;
mod http;
mod late_tls;
mod local;
mod manage;
mod overload;
mod port;
mod power;
mod recorder;
mod reload;
mod report;
mod site;
mod storage;
#[cfg(test)]
mod tests;
mod tls_files;
mod topic;
mod uplink;
mod writable;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use crate::source::{ConfigError, Source};
pub use broker::{Broker, BrokerUrl, MqttVersion};
pub use budget::Budget;
pub use bus::{Bus, Parity};
pub use certificates::{CertificateFile, CertificateState};
pub use consumer::Consumer;
pub use credentials::{CredentialError, CredentialFiles, Credentials, read_regular};
pub use device::Device;
pub use fallback::{Fallback, ReadableParts};
pub use fanout::Fanout;
pub use gateway::Gateway;
pub use health::HEALTH_POINTS;
pub use home_assistant::HomeAssistant;
pub use http::{Http, Listen};
pub use local::{Limits, Local, User};
pub use manage::{Manage, public_key};
pub use port::Port;
pub use power::{Figure, PowerChoices};
pub use recorder::Recorder;
pub use site::Site;
pub use storage::Storage;
pub use topic::{SUMMARY_SUFFIX, Topic};
pub use uplink::{Uplink, check_prefix};
pub use writable::Writable;

pub const DEFAULT_PATH: &str = "/etc/ampgate/ampgate.toml";

/// A site's whole configuration, checked, with its profiles loaded and its routes worked out.
///
/// [`Config::load`] reads it. On a reload, [`Config::reconcile_with`] keeps in the new one what
/// only a restart can change.
#[derive(Clone, Debug)]
pub struct Config {
    pub gateway: Gateway,
    pub uplink: Option<Uplink>,
    pub storage: Storage,
    pub local: Option<Local>,
    pub site: Site,
    pub home_assistant: Option<HomeAssistant>,
    pub http: Option<Http>,
    pub manage: Option<Manage>,
    pub power: PowerChoices,
    pub buses: Vec<Bus>,
    /// The site's, and last perhaps the gateway itself: see [`Device::is_gateway`].
    pub devices: Vec<Device>,
    /// Every topic that a message goes to, or after a reload, went to.
    pub topics: Vec<Topic>,
    /// `routes[device][message]` is an index into `topics`.
    pub routes: Vec<Vec<usize>>,
    pub consumers: Vec<Arc<Consumer>>,
    pub recorders: Vec<Recorder>,
    /// What a later start needs to undo leases if its file is invalid.
    pub fallback: Arc<Fallback>,
    pub certificates: Vec<CertificateFile>,
    /// Of the text of its files and its profiles, so a fleet can tell which gateways run what.
    pub hash: String,
    /// What is allowed but probably not meant.
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    gateway: Option<gateway::Table>,
    uplink: Option<Spanned<uplink::Table>>,
    #[serde(default)]
    storage: storage::Table,
    local: Option<local::Table>,
    site: Option<site::Table>,
    home_assistant: Option<Spanned<home_assistant::Table>>,
    http: Option<http::Table>,
    manage: Option<manage::Table>,
    #[serde(default)]
    power: power::Table,
    #[serde(default)]
    bus: Vec<bus::Table>,
    #[serde(default)]
    device: Vec<device::Table>,
    #[serde(default)]
    topic: Vec<topic::Table>,
    #[serde(default)]
    consumer: Vec<consumer::Table>,
    #[serde(default)]
    recorder: Vec<recorder::Table>,
    /// [`Source::with_includes`] has read them.
    #[serde(rename = "include")]
    _include: Option<serde::de::IgnoredAny>,
}

/// The data folder alone. The rest of the file may be broken, or name keys that we may not read.
pub fn data_dir(path: &Path) -> Result<PathBuf, ConfigError> {
    #[derive(Deserialize)]
    struct Outline {
        gateway: Option<gateway::Table>,
    }

    let find = |source: &Source| gateway::resolve(source.parse_toml::<Outline>()?.gateway, source);
    let source = Source::read(path)?.confidential();
    let found = source
        .with_includes()
        .and_then(|whole| find(&whole))
        .or_else(|why| find(&source.only_table("[gateway]")).map_err(|_| why));
    Ok(found?.data_dir)
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&Source::read(path)?)
    }

    pub fn parse(main: &Source) -> Result<Self, ConfigError> {
        let plain = &main.with_includes()?;
        // An error quotes its line only in a table that is known to have no place for a secret.
        let source = &plain.confidential();
        let file: File = source.parse_toml()?;
        let gateway = gateway::resolve(file.gateway, source)?;
        let uplink =
            file.uplink.map(|table| uplink::resolve(&table, &gateway, source)).transpose()?;
        let storage = storage::resolve(&file.storage, plain)?;
        let mut warnings = Vec::new();
        let serves_home_assistant =
            file.home_assistant.as_ref().is_some_and(|it| it.get_ref().url.is_none());
        let limits =
            if serves_home_assistant { Limits::for_home_assistant() } else { Limits::default() };
        let local =
            file.local.map(|it| local::resolve(&it, limits, source, &mut warnings)).transpose()?;
        let site = site::resolve(file.site.as_ref(), &gateway, source, &mut warnings)?;
        let home_assistant = (file.home_assistant.as_ref())
            .map(|table| home_assistant::resolve(table, &gateway, local.is_some(), source))
            .transpose()?;
        let http = file.http.map(|it| http::resolve(&it, source, &mut warnings)).transpose()?;
        let manage =
            file.manage.map(|it| manage::resolve(&it, uplink.as_ref(), source)).transpose()?;
        let mut buses = bus::resolve(&file.bus, plain)?;
        let mut devices = device::resolve(&file.device, &buses, plain, &mut warnings)?;
        let power = power::resolve(&file.power, &devices, plain)?;
        let certificates = certificates::resolve(source)?;
        health::add_device(&mut devices, uplink.as_ref(), !certificates.is_empty(), source)?;
        bus::adopt_defaults(&mut buses, &devices, &mut warnings);
        overload::warn_of_overload(&buses, &devices, &mut warnings);
        let (topics, routes) = topic::resolve(&file.topic, &devices, plain, &mut warnings)?;
        let consumers =
            consumer::resolve(&file.consumer, &topics, &routes, &devices, source, &mut warnings)?;
        holds::renew_by_alarms(&mut devices, &consumers, &topics, &routes);
        let fallback = Arc::new(Fallback::new(&gateway, &buses, &devices, source)?);
        let mut config = Self {
            gateway,
            uplink,
            storage,
            local,
            site,
            home_assistant,
            http,
            manage,
            power,
            buses,
            devices,
            topics,
            routes,
            consumers,
            recorders: Vec::new(),
            fallback,
            certificates,
            hash: source.files().hash(),
            warnings,
        };
        topic::add_summaries(&file.topic, &mut config, plain)?;
        recorder::add(&file.recorder, &mut config, plain)?;
        site::check_needs(config, source)
    }

    /// What the gateways' MQTT topics start with, upstream and on the site.
    pub fn prefix(&self) -> &str {
        self.uplink.as_ref().map_or(crate::wire::DEFAULT_PREFIX, |uplink| &uplink.prefix)
    }

    /// Whether it has an endpoint or neighbours.
    pub fn has_site(&self) -> bool {
        self.local.is_some() || !self.site.is_lone()
    }

    /// All but the sensors of the local endpoint.
    pub fn devices_on_buses(&self) -> impl Iterator<Item = (&Bus, &Device)> {
        self.devices.iter().filter_map(|device| Some((device.bus_in(&self.buses)?, device)))
    }

    /// The devices of one bus, each with its index in `devices`.
    pub fn devices_on(&self, bus: usize) -> Vec<(usize, Device)> {
        self.devices
            .iter()
            .cloned()
            .enumerate()
            .filter(|(_, device)| device.bus == Some(bus))
            .collect()
    }
}
