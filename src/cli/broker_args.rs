//! The options of the commands that talk to a fleet's broker.

use std::path::PathBuf;

use super::Failure;
use crate::clock;
use crate::config::{Broker, BrokerUrl, CredentialFiles, MqttVersion, check_prefix};
use crate::wire::DEFAULT_PREFIX;

#[derive(clap::Args)]
pub struct BrokerArgs {
    // Parsed later, because clap's error would repeat a password that it holds.
    #[arg(help = "The broker: mqtt://host:1883 or mqtts://host:8883")]
    url: String,
    // Taken only to be refused, because clap's error would repeat a password that stands here.
    #[arg(hide = true)]
    surplus: Vec<std::ffi::OsString>,
    /// Listen to this gateway only
    #[arg(long = "gateway", value_name = "ID", value_parser = check_prefix)]
    pub gateways: Vec<String>,
    /// The first levels of the gateways' topics
    #[arg(long, default_value = DEFAULT_PREFIX, value_parser = check_prefix)]
    pub prefix: String,
    /// Keep a session under this id, so that the broker queues what comes while we are away
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub client_id: Option<String>,
    /// The version of MQTT [default: 5, or 3.1.1 if the broker does not speak that]
    #[arg(long, value_name = "VERSION")]
    mqtt_version: Option<MqttVersion>,
    /// The user name at the broker
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// A file whose first line is the password
    #[arg(long, value_name = "FILE", requires = "username")]
    password_file: Option<PathBuf>,
    /// The CA that signed the broker's certificate, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A client certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// A protocol name to offer in the TLS handshake
    #[arg(long, value_name = "NAME")]
    alpn: Vec<String>,
}

impl BrokerArgs {
    /// The one gateway to listen to, if not to all.
    pub fn gateway(&self) -> Option<&str> {
        self.gateways.first().map(String::as_str)
    }

    /// Checks the options. Without `--client-id`, the id is random and names `command`.
    pub fn broker(&self, command: &str) -> Result<Broker, Failure> {
        if self.gateways.len() > 1 {
            return Err(Failure::Usage(format!("{command} takes --gateway only once")));
        }
        self.broker_of_fleet(command)
    }

    /// The same for a command that takes several gateways.
    pub fn broker_of_fleet(&self, command: &str) -> Result<Broker, Failure> {
        if !self.surplus.is_empty() {
            return Err(Failure::Usage(format!(
                "{command} takes one URL and options; a password goes in the file that \
                 --password-file names"
            )));
        }
        if self.gateways.iter().any(|id| id.contains(['/', ' '])) {
            return Err(Failure::Usage(
                "--gateway takes one gateway's id, such as home-42; the levels before it go in --prefix"
                    .into(),
            ));
        }
        let url: BrokerUrl = self.url.parse().map_err(Failure::Usage)?;
        let files = CredentialFiles {
            ca: self.ca_file.clone(),
            cert: self.cert_file.clone(),
            key: self.key_file.clone(),
            password: self.password_file.clone(),
            alpn: self.alpn.clone(),
        };
        if !url.tls && (files.ca.is_some() || files.cert.is_some() || !files.alpn.is_empty()) {
            return Err(Failure::Usage(
                "with TLS options, the URL must start with mqtts://".into(),
            ));
        }
        let random_id = format!("ampgate-{command}-{:08x}", clock::random()? as u32);
        Ok(Broker {
            version: self.mqtt_version,
            username: self.username.clone(),
            files,
            ..Broker::new(url, self.client_id.clone().unwrap_or(random_id))
        })
    }
}
