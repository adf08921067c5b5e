//! What a gateway publishes on `job/result`: a line of JSON, and after it perhaps a part of the
//! job's output.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// The payload was not taken as a job, so nothing was done.
    Refused,
    #[default]
    Running,
    Succeeded,
    Failed,
    /// No job has asked for this: the gateway wants a certificate.
    Requested,
}

/// One publish about a job. Each job that was taken has one that says `succeeded` or `failed`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobResult {
    pub id: u64,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kind: String,
    pub state: JobState,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// In seconds since 1970, if the clock was synchronised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<i64>,
    /// A certificate signing request, in PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// Where in the compressed output the bytes after this line belong.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// The size of the compressed output, all of which has been published before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_bytes: Option<u64>,
}

impl JobState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Requested => "requested",
        }
    }
}

impl JobResult {
    /// So that a result fits the smallest packet that `uplink.max_packet_size` allows.
    const MAX_DETAIL_BYTES: usize = 500;

    pub fn new(id: u64, kind: &str, state: JobState, detail: &str) -> Self {
        let detail = &detail[..detail.floor_char_boundary(Self::MAX_DETAIL_BYTES)];
        Self { id, kind: kind.to_owned(), state, detail: detail.to_owned(), ..Self::default() }
    }

    pub fn encode(&self) -> Bytes {
        super::json::to_bytes(self)
    }

    /// The payload for the part of the job's output that starts at `offset`.
    pub fn encode_part(id: u64, offset: u64, part: &[u8]) -> Bytes {
        let line = Self { id, offset: Some(offset), ..Self::default() }.encode();
        [&line, &b"\n"[..], part].concat().into()
    }

    /// Whether `payload` is a part of an output, which only the job's sender has a use for.
    pub fn is_part(payload: &[u8]) -> bool {
        Self::decode(payload).is_ok_and(|(line, _)| line.offset.is_some())
    }

    /// The line, and the bytes after it.
    pub fn decode(payload: &[u8]) -> serde_json::Result<(Self, &[u8])> {
        let (line, part) = split_line(payload);
        Ok((serde_json::from_slice(line)?, part))
    }
}

impl fmt::Display for JobResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind.is_empty() { "job" } else { &self.kind };
        write!(f, "{kind} {} {}", self.id, self.state.name())?;
        if self.detail.is_empty() { Ok(()) } else { write!(f, ": {}", self.detail) }
    }
}

/// What stands before and after the first line feed.
pub fn split_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    match bytes.iter().position(|&byte| byte == b'\n') {
        Some(end) => (&bytes[..end], &bytes[end + 1..]),
        None => (bytes, &[]),
    }
}
