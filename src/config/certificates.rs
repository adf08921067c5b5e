//! The certificates that the configuration names, and when they expire.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::Config;
use super::credentials::read_regular;
use crate::source::{ConfigError, Source};
use crate::tls::{self, Part};

/// A certificate is reported for this long before it expires.
const NOTICE: Duration = Duration::from_hours(30 * 24);

/// One `ca_file` or `cert_file`.
#[derive(Clone)]
pub struct CertificateFile {
    /// Such as `uplink.cert_file`.
    pub key: String,
    part: Part,
    /// The path, if each connection reads the file again.
    live_path: Option<PathBuf>,
    /// The expiry when the configuration was read.
    expiry: Option<u64>,
}

/// How near a certificate is to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CertificateState {
    Valid,
    Expiring,
    Expired,
    Unreadable,
}

impl CertificateState {
    pub fn at(expiry: Option<u64>, unix_ms: i64) -> Self {
        let now = unix_ms.max(0) as u64 / 1000;
        match expiry {
            None => Self::Unreadable,
            Some(expiry) if expiry < now => Self::Expired,
            Some(expiry) if expiry < now + NOTICE.as_secs() => Self::Expiring,
            Some(_) => Self::Valid,
        }
    }
}

impl CertificateFile {
    /// When the certificate that the next connection will use expires, in seconds since 1970.
    pub fn expiry(&self) -> Option<u64> {
        self.live_path.as_ref().map_or(self.expiry, |path| read_expiry(path, self.part))
    }
}

impl Config {
    /// Has the uplink show this certificate in place of the one that its table names.
    pub fn use_client_certificate(&mut self, cert: PathBuf, key: PathBuf) {
        let Some(uplink) = self.uplink.as_mut().filter(|it| it.broker.url.tls) else { return };
        let broker = &mut uplink.broker;
        (broker.files.cert, broker.files.key) = (Some(cert.clone()), Some(key));
        broker.files_digest = broker.files.digest();
        broker.files_error = broker.files.load(true).err().map(|why| {
            broker.files_error.take().unwrap_or_else(|| ConfigError::in_file("[uplink]", why))
        });
        let key = "uplink.cert_file".to_owned();
        self.certificates.retain(|file| file.key != key);
        let file = CertificateFile { key, part: Part::Cert, live_path: Some(cert), expiry: None };
        self.certificates.push(file);
    }
}

/// Leaves out the path, which may be a key that was pasted in its place.
impl std::fmt::Debug for CertificateFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.key)
    }
}

/// The tables that can name a certificate, without their other keys.
#[derive(Deserialize)]
struct Outline {
    uplink: Option<Table>,
    home_assistant: Option<Table>,
    local: Option<Table>,
    site: Option<Table>,
    http: Option<Table>,
    #[serde(default)]
    consumer: Vec<Table>,
}

#[derive(Deserialize)]
struct Table {
    name: Option<String>,
    ca_file: Option<Spanned<PathBuf>>,
    cert_file: Option<Spanned<PathBuf>>,
}

pub fn resolve(source: &Source) -> Result<Vec<CertificateFile>, ConfigError> {
    let outline: Outline = source.parse_toml()?;
    let mut files = Vec::new();
    let mut add = |name: &str, table: &Table, is_read_again: bool| {
        for (part, path) in [(Part::Ca, &table.ca_file), (Part::Cert, &table.cert_file)] {
            let Some(path) = path else { continue };
            let path = source.path(path)?;
            let expiry = read_expiry(&path, part);
            // A file that is read only once and cannot be used is an error of its own table.
            if is_read_again || expiry.is_some() {
                let live_path = is_read_again.then_some(path);
                let key = format!("{name}.{}", part.key());
                files.push(CertificateFile { key, part, live_path, expiry });
            }
        }
        Ok(())
    };
    for (name, table, is_read_again) in [
        ("uplink", &outline.uplink, true),
        ("home_assistant", &outline.home_assistant, true),
        ("local", &outline.local, false),
        ("site", &outline.site, false),
        ("http", &outline.http, false),
    ] {
        if let Some(table) = table {
            add(name, table, is_read_again)?;
        }
    }
    for table in &outline.consumer {
        add(&format!("consumer.{}", table.name.as_deref().unwrap_or_default()), table, false)?;
    }
    Ok(files)
}

fn read_expiry(path: &Path, part: Part) -> Option<u64> {
    tls::expiry(&read_regular(path)?, part)
}
