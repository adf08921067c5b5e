//! A job as it travels: the four lines of a minisign signature, and then what they sign. That is a
//! line of JSON, and after it the compressed files of a configuration.

use std::path::{Component, Path};

use minisign_verify::{PublicKey, Signature};
use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
use serde::{Deserialize, Serialize};

use crate::wire::split_line;

/// AWS IoT Core takes 128 KiB in a publish.
pub const MAX_JOB_BYTES: usize = 120_000;
/// What the files of a configuration may hold together, uncompressed.
pub const MAX_FILES_BYTES: u64 = 4 << 20;
pub const MAX_FILES: usize = 200;
pub const MAX_CAPTURE_MS: u64 = 600_000;
/// JSON's numbers are exact up to here in every language.
pub const MAX_ID: u64 = 1 << 53;
const SIGNATURE_LINES: usize = 4;

/// What a signer orders.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// No two jobs of a gateway share it, and a later job has a larger one.
    pub id: u64,
    /// The ids of the gateways that may run it.
    pub gateways: Vec<String>,
    pub task: Task,
}

/// The kinds of job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Task {
    Status,
    Logs,
    Capture {
        bus: String,
        duration_ms: u64,
    },
    History {
        since_ms: i64,
        until_ms: i64,
        devices: Vec<String>,
        points: Vec<String>,
    },
    /// With `replace`, the files of earlier jobs are dropped.
    Config {
        files: Vec<FileEntry>,
        replace: bool,
    },
    CertificateRequest,
    /// The new certificate and those of its issuers, in PEM.
    Certificate {
        chain: String,
    },
    Update(Update),
}

/// One file of a configuration. The contents follow the line of JSON, in the order of the entries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileEntry {
    /// Its path from the configuration's folder.
    pub name: String,
    pub size: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub executable: bool,
}

/// A file to download and install.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    pub url: String,
    pub size: u64,
    pub sha256: String,
    /// It is a release of ampgate. Anything else goes to `manage.hook`.
    pub release: bool,
}

/// Why a payload is not taken as a job.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it has more than {MAX_JOB_BYTES} bytes")]
    TooLarge,
    #[error("it does not start with a minisign signature")]
    Unsigned,
    #[error("it is not signed by one of this gateway's keys")]
    BadSignature,
    #[error("it is malformed, or of a kind that this version lacks: {0}")]
    Malformed(String),
    #[error("it is for other gateways")]
    OtherGateway,
    #[error("it has come before")]
    Repeat,
    #[error("it is older than the job {0}; is the signer's clock right?")]
    Older(u64),
    #[error("too many jobs are waiting")]
    QueueFull,
    #[error("it cannot be stored: {0}")]
    NotStored(String),
}

impl Task {
    /// What results and `ampgate job` call it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Logs => "logs",
            Self::Capture { .. } => "capture",
            Self::History { .. } => "history",
            Self::Config { .. } => "config",
            Self::CertificateRequest => "certificate_request",
            Self::Certificate { .. } => "certificate",
            Self::Update(_) => "update",
        }
    }

    /// Whether an older job of this kind would undo a newer one.
    pub fn is_change(&self) -> bool {
        matches!(self, Self::Config { .. } | Self::Certificate { .. } | Self::Update(_))
    }
}

/// The job in `payload` and the bytes after its line, if one of `keys` has signed it for `gateway`.
/// Nothing is parsed before its signature has been checked.
pub fn open<'a>(
    payload: &'a [u8],
    keys: &[String],
    gateway: &str,
) -> Result<(Job, &'a [u8]), Refusal> {
    if payload.len() > MAX_JOB_BYTES {
        return Err(Refusal::TooLarge);
    }
    let (signature, signed) = split_signature(payload);
    let signature = str::from_utf8(signature).ok().and_then(|it| Signature::decode(it).ok());
    let signature = signature.ok_or(Refusal::Unsigned)?;
    // A key whose id is not the signature's costs only a comparison.
    let mut keys = keys.iter().filter_map(|key| PublicKey::from_base64(key).ok());
    let allow_legacy = true;
    if !keys.any(|key| key.verify(signed, &signature, allow_legacy).is_ok()) {
        return Err(Refusal::BadSignature);
    }
    let (line, rest) = split_line(signed);
    let job: Job =
        serde_json::from_slice(line).map_err(|error| Refusal::Malformed(error.to_string()))?;
    if !(1..=MAX_ID).contains(&job.id) {
        return Err(Refusal::Malformed(format!("id must be 1 to {MAX_ID}")));
    }
    if !job.gateways.iter().any(|it| it == gateway) {
        return Err(Refusal::OtherGateway);
    }
    Ok((job, rest))
}

/// The id that a payload claims to have. It serves only to tell the sender of a refusal.
pub fn claimed_id(payload: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Claim {
        id: u64,
    }

    let (line, _) = split_line(split_signature(payload).1);
    serde_json::from_slice::<Claim>(line).ok().map(|claim| claim.id)
}

/// The job that a payload claims to be. It serves only to tell another sender that it is there.
#[cfg(feature = "fleet")]
pub fn claimed(payload: &[u8]) -> Option<Job> {
    serde_json::from_slice(split_line(split_signature(payload).1).0).ok()
}

fn split_signature(payload: &[u8]) -> (&[u8], &[u8]) {
    let lines = payload.split_inclusive(|&byte| byte == b'\n').take(SIGNATURE_LINES);
    payload.split_at(lines.map(<[u8]>::len).sum())
}

/// The contents of each of `files`, from the bytes after the job's line.
pub fn unpack(files: &[FileEntry], compressed: &[u8]) -> Result<Vec<Vec<u8>>, String> {
    let total = files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size));
    if files.len() > MAX_FILES || total > MAX_FILES_BYTES {
        return Err(format!(
            "a job has at most {MAX_FILES} files of {MAX_FILES_BYTES} bytes in all"
        ));
    }
    if let Some(file) = files.iter().find(|file| !is_plain_path(&file.name)) {
        return Err(format!("{:?} is not a path inside the configuration's folder", file.name));
    }
    let all = decompress_to_vec_zlib_with_limit(compressed, MAX_FILES_BYTES as usize).ok();
    let all = all.filter(|all| all.len() as u64 == total);
    let mut rest = all.as_deref().ok_or("the job's files do not have the sizes that it gives")?;
    let mut contents = Vec::new();
    for file in files {
        let (own, later) = rest.split_at(file.size as usize);
        contents.push(own.to_vec());
        rest = later;
    }
    Ok(contents)
}

fn is_plain_path(name: &str) -> bool {
    let is_plain = Path::new(name).components().all(|it| matches!(it, Component::Normal(_)));
    is_plain && !name.is_empty() && !name.contains('\0')
}

/// What is to be signed: the job's line, and the compressed `contents` of its files.
#[cfg(any(test, fuzzing, feature = "fleet"))]
pub fn to_signed_part(job: &Job, compressed: &[u8]) -> Vec<u8> {
    [&crate::wire::json::to_bytes(job), &b"\n"[..], compressed].concat()
}
