//! The subcommands of `ampgate job`, and the task that each stands for.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::folder;
use crate::cli::{history, parse_duration};
use crate::manage::job::{MAX_CAPTURE_MS, Task, Update};
use crate::source::{read_bounded, sha256_of_file};
use crate::tls::{self, Part};

#[derive(clap::Subcommand)]
pub enum Kind {
    /// Fetch the status, as `ampgate status` shows it
    Status,
    /// Fetch the last lines of the log
    Logs,
    /// Fetch a bus's traffic, for `ampgate replay`
    Capture {
        /// The name of a `[[bus]]`
        #[arg(long, value_name = "NAME")]
        bus: String,
        /// How long to listen; at most 10m
        #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
        duration: Duration,
    },
    /// Fetch the readings that the spool holds, as JSON lines
    History(history::Selection),
    /// Try a configuration, which is kept if the gateway is healthy and reaches its broker
    Config {
        /// Holds ampgate.toml and the files that it names, or only the files that are to change
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Drop the files that earlier jobs have brought
        #[arg(long)]
        replace: bool,
        /// Also send the files that `password_file` names, which the broker can then read
        #[arg(long)]
        with_passwords: bool,
    },
    /// Give a gateway a new certificate; without a CA program or --chain, print its request
    Certificate {
        /// Send this certificate, which answers the gateway's last request
        #[arg(long, value_name = "FILE", conflicts_with = "program")]
        chain: Option<PathBuf>,
        /// Answer the gateways that ask by themselves, until Ctrl-C
        #[arg(long, requires = "program")]
        watch: bool,
        /// The CA program and its arguments; it reads a request and prints a certificate, in PEM
        #[arg(last = true, value_name = "PROGRAM")]
        program: Vec<OsString>,
    },
    /// Have a file downloaded and installed
    Update(UpdateArgs),
}

#[derive(clap::Args)]
pub struct UpdateArgs {
    /// Where the gateway gets it, over HTTPS
    #[arg(value_name = "UPDATE_URL")]
    from: String,
    /// A copy of that file, for its size and its hash
    #[arg(long, value_name = "FILE", required_unless_present = "sha256")]
    file: Option<PathBuf>,
    /// Its SHA-256, in place of --file
    #[arg(long, value_name = "HEX", requires = "size", conflicts_with = "file")]
    sha256: Option<String>,
    /// Its size, with --sha256
    #[arg(long, value_name = "BYTES", requires = "sha256")]
    size: Option<u64>,
    /// Give it to manage.hook even if it is named like a release, ampgate….deb or ampgate….tar.gz
    #[arg(long)]
    hook: bool,
}

/// What each gateway is to do.
pub struct Order {
    pub task: Task,
    /// The files that follow the job's line.
    pub compressed: Vec<u8>,
    /// It answers each certificate signing request.
    pub ca_program: Vec<OsString>,
    /// Nothing is sent to a gateway until it has asked for a certificate.
    pub answers_requests: bool,
    /// A failure stops the rollout.
    pub is_change: bool,
}

impl Order {
    pub fn new(kind: &Kind) -> Result<Self, String> {
        let (mut compressed, mut ca_program, mut answers_requests) = Default::default();
        let task = match kind {
            Kind::Status => Task::Status,
            Kind::Logs => Task::Logs,
            Kind::Capture { bus, duration } => match u64::try_from(duration.as_millis()) {
                Ok(duration_ms @ 1..=MAX_CAPTURE_MS) => {
                    Task::Capture { bus: bus.clone(), duration_ms }
                }
                _ => return Err(format!("--duration must be 1ms to {}s", MAX_CAPTURE_MS / 1000)),
            },
            Kind::History(selection) => {
                let period = selection.period(crate::clock::unix_ms())?;
                let (devices, points) = (selection.device.clone(), selection.point.clone());
                Task::History { since_ms: period.start, until_ms: period.end, devices, points }
            }
            Kind::Config { folder, replace, with_passwords } => {
                let files;
                (files, compressed) = folder::pack(folder, *with_passwords)?;
                Task::Config { files, replace: *replace }
            }
            Kind::Certificate { chain: Some(path), .. } => {
                let chain = read_bounded(path).and_then(|pem| certificates_in(&pem));
                Task::Certificate {
                    chain: chain.map_err(|why| format!("{}: {why}", path.display()))?,
                }
            }
            Kind::Certificate { watch, program, .. } => {
                (ca_program, answers_requests) = (program.clone(), *watch);
                Task::CertificateRequest
            }
            Kind::Update(args) => Task::Update(update(args)?),
        };
        let is_change = task.is_change() || !Vec::is_empty(&ca_program);
        Ok(Self { task, compressed, ca_program, answers_requests, is_change })
    }
}

/// The certificates of a PEM text, without whatever else it holds, such as a private key.
pub fn certificates_in(pem: &[u8]) -> Result<String, String> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    const LINE_LETTERS: usize = 64;

    let mut lines = Vec::new();
    for der in tls::certificates(pem, Part::Cert).map_err(|error| error.to_string())? {
        lines.push("-----BEGIN CERTIFICATE-----".to_owned());
        lines.extend(der.chunks(LINE_LETTERS / 4 * 3).map(|it| BASE64_STANDARD.encode(it)));
        lines.push("-----END CERTIFICATE-----".to_owned());
    }
    Ok(lines.join("\n") + "\n")
}

fn update(args: &UpdateArgs) -> Result<Update, String> {
    let url: Option<hyper::Uri> = args.from.parse().ok();
    let is_https = |url: &hyper::Uri| {
        url.scheme_str() == Some("https")
            && url.authority().is_some_and(|it| !it.as_str().contains('@'))
    };
    let url = url
        .filter(is_https)
        .ok_or("an update's URL must be like https://host/path, with no password")?;
    let (sha256, size) = match &args.file {
        Some(path) => {
            let both = sha256_of_file(path).and_then(|hash| Ok((hash, path.metadata()?.len())));
            both.map_err(|error| format!("{}: {error}", path.display()))?
        }
        None => {
            (args.sha256.clone().unwrap_or_default().to_lowercase(), args.size.unwrap_or_default())
        }
    };
    if sha256.len() != 64 || !sha256.bytes().all(|it| it.is_ascii_hexdigit()) {
        return Err("--sha256 takes 64 hex digits".into());
    }
    if size == 0 {
        return Err("the update is empty".into());
    }
    let is_named_like_release =
        args.file.iter().map(PathBuf::as_path).chain([Path::new(url.path())]).any(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("ampgate") && [".deb", ".tar.gz"].iter().any(|end| name.ends_with(end))
        });
    Ok(Update {
        url: args.from.clone(),
        size,
        sha256,
        release: is_named_like_release && !args.hook,
    })
}
