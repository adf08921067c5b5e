//! Decodes a publish into what the database is to keep of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::postgres::storable;
use super::stream::MAX_SEQ;
use crate::model::{Catalog, CatalogHash, MAX_UNIX_MS, Report};
use crate::receive::{Catalogs, Upstream, sender_of};
use crate::wire::command::{self, Encoding};
use crate::wire::{Envelope, JobResult, JobState, ReceivedBatch, open_catalog, proto};

/// What a value and a row cost in memory on their way to the database, at most.
const VALUE_BYTES: usize = 24;
const ROW_BYTES: usize = 256;

/// A payload with its topic, from the broker or from the table `held`.
pub struct Publish {
    pub topic: String,
    pub payload: Bytes,
    /// What the topic carries, and who may have sent it. `None` if it is no gateway's topic.
    pub origin: Option<(Upstream, Vec<String>)>,
    /// The row of `held` that is to go once this is stored.
    pub held_id: Option<i64>,
}

impl Publish {
    pub fn new(prefix: &str, topic: String, payload: Bytes) -> Self {
        let origin = Upstream::classify(prefix, &topic, &payload);
        Self { topic, payload, origin, held_id: None }
    }

    pub fn is_catalog(&self) -> bool {
        matches!(self.origin, Some((Upstream::Catalog, _)))
    }

    pub fn is_status(&self) -> bool {
        matches!(self.origin, Some((Upstream::Status, _)))
    }

    /// The shortest id that the topic may belong to.
    pub fn gateway(&self) -> Option<&str> {
        self.origin.as_ref()?.1.first().map(String::as_str)
    }

    /// Equal for a publish and its repeat.
    pub fn digest(&self) -> Vec<u8> {
        let mut context = ring::digest::Context::new(&ring::digest::SHA256);
        for part in [self.topic.as_bytes(), b"\0", &self.payload] {
            context.update(part);
        }
        context.finish().as_ref().into()
    }
}

/// A publish, decoded.
pub struct Item {
    pub publish: Publish,
    pub content: Content,
}

pub enum Content {
    Catalog(Arc<Catalog>),
    Data(Data),
    Status(Status),
    Result(CommandResult),
    /// Data that cannot be decoded without this catalog.
    Held(CatalogHash),
    /// It cannot be decoded or stored, for this reason.
    SetAside(String),
    /// An empty payload, or a catalog that is already stored.
    Nothing,
}

pub struct Data {
    pub gateway: String,
    pub batches: Vec<ReceivedBatch>,
    pub reports: Vec<Report>,
}

/// The JSON of the topic `status`.
#[derive(Deserialize)]
pub struct Status {
    #[serde(rename = "status")]
    pub state: String,
    pub run: Option<String>,
    pub version: Option<String>,
    pub dead_letters: Option<i64>,
}

/// What came of a command, from either of its encodings.
#[derive(Deserialize)]
pub struct CommandResult {
    pub id: String,
    pub status: String,
    /// It stays text, so that nothing is rounded on the way.
    pub value: Option<Box<RawValue>>,
    pub label: Option<String>,
    /// Each point with its number or its label, if several were set.
    #[serde(default)]
    pub values: BTreeMap<String, Box<RawValue>>,
    pub reason: Option<String>,
    pub device: Option<String>,
    pub point: Option<String>,
    #[serde(default, rename = "time", deserialize_with = "date")]
    pub unix_ms: Option<i64>,
}

fn date<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    let unix_ms = command::unix_ms(&String::deserialize(deserializer)?);
    Ok(unix_ms.filter(|unix_ms| (1..=MAX_UNIX_MS).contains(unix_ms)))
}

impl Content {
    /// A new catalog is added to `catalogs`.
    pub fn decode(publish: &Publish, catalogs: &mut Catalogs) -> Self {
        let payload = &publish.payload;
        let decoded = match &publish.origin {
            // This is how a retained payload is cleared, and how a gateway tests a topic.
            _ if payload.is_empty() => Ok(Self::Nothing),
            None => Err("its topic is not that of a gateway under this prefix".into()),
            Some((Upstream::Catalog, _)) => catalog(payload, catalogs),
            Some((Upstream::Data, senders)) => data(payload, senders, catalogs),
            Some((Upstream::Status, _)) => from_json(payload).map(Self::Status),
            Some((Upstream::Result(Encoding::Json), _)) => from_json(payload).map(Self::Result),
            Some((Upstream::Result(Encoding::Protobuf), _)) => result(payload).map(Self::Result),
            Some((Upstream::JobResult, _)) => job_result(payload),
        };
        decoded.unwrap_or_else(|why| Self::SetAside(storable(&why).into()))
    }

    /// About how much memory it takes until it is committed. A small payload may inflate to much.
    pub fn bytes(&self) -> usize {
        let of_batch = |ReceivedBatch { batch, .. }: &ReceivedBatch| {
            let values: usize = batch.messages().map(|message| batch.width(message)).sum();
            2 * batch.packed_bytes() + ROW_BYTES * batch.count() as usize + VALUE_BYTES * values
        };
        let of_report = |report| ROW_BYTES * (1 + highest_seqs(report).len());
        match self {
            Self::Data(Data { batches, reports, .. }) => {
                batches.iter().map(of_batch).chain(reports.iter().map(of_report)).sum()
            }
            Self::Catalog(catalog) => {
                catalog.types.iter().map(|kind| ROW_BYTES * (1 + kind.points.len())).sum()
            }
            _ => ROW_BYTES,
        }
    }
}

fn catalog(payload: &[u8], catalogs: &mut Catalogs) -> Result<Content, String> {
    let catalog = open_catalog(payload).map_err(|error| error.to_string())?;
    let hash = catalog.hash;
    if catalogs.get(hash).is_some() {
        return Ok(Content::Nothing);
    }
    catalogs.add(catalog, &mut Vec::new());
    Ok(catalogs.get(hash).map_or(Content::Nothing, Content::Catalog))
}

fn data(payload: &[u8], senders: &[String], catalogs: &mut Catalogs) -> Result<Content, String> {
    let envelope = Envelope::open(payload).map_err(|error| error.to_string())?;
    let mut lacking = None;
    let found = envelope.batches(|hash| {
        let catalog = catalogs.get(hash);
        lacking = catalog.is_none().then_some(hash);
        catalog
    });
    if let Some(hash) = lacking {
        return Ok(Content::Held(hash));
    }
    let batches = found.map_err(|error| error.to_string())?;
    let gateway = sender_of(&batches, senders).map_err(|error| error.to_string())?.to_owned();
    let of_batches = batches.iter().map(|it| it.batch.seqs().end - 1);
    if of_batches.chain(envelope.reports.iter().flat_map(highest_seqs)).any(|seq| seq > MAX_SEQ) {
        return Err(format!("it has a message number above {MAX_SEQ}"));
    }
    Ok(Content::Data(Data { gateway, batches, reports: envelope.reports }))
}

/// The highest number that a report names for each of its topics.
fn highest_seqs(report: &Report) -> Vec<u64> {
    match report {
        Report::RunStart { previous, .. } => {
            previous.iter().flat_map(|end| end.last_seqs.values().copied()).collect()
        }
        Report::Extent(extent) => extent.last_seqs.values().copied().collect(),
        Report::Loss(loss) => vec![loss.seqs.end - 1],
        Report::Withheld(span) => vec![span.seqs.end - 1],
        // It counts only for numbers that are known to exist.
        Report::Gone(_) => Vec::new(),
    }
}

fn from_json<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(payload).map_err(|error| format!("not a gateway's JSON: {error}"))
}

/// A job's end is stored beside the commands' results, with its kind in place of a point.
fn job_result(payload: &[u8]) -> Result<Content, String> {
    let (result, _) = JobResult::decode(payload).map_err(|error| error.to_string())?;
    if result.state == JobState::Running {
        return Ok(Content::Nothing);
    }
    Ok(Content::Result(CommandResult {
        id: format!("job-{}", result.id),
        status: result.state.name().to_owned(),
        value: None,
        reason: Some(result.detail).filter(|detail| !detail.is_empty()),
        device: None,
        point: Some(result.kind).filter(|kind| !kind.is_empty()),
        label: None,
        values: BTreeMap::new(),
        unix_ms: result
            .time
            .map(|seconds| seconds.saturating_mul(1000))
            .filter(|ms| (1..=MAX_UNIX_MS).contains(ms)),
    }))
}

fn result(payload: &[u8]) -> Result<CommandResult, String> {
    let result = proto::CommandResult::decode(payload)
        .map_err(|error| format!("not a command's result: {error}"))?;
    let status = proto::command_result::Status::try_from(result.status)
        .map_or_else(|_| result.status.to_string(), |status| status.as_str_name().to_lowercase());
    let unless_empty = |text: String| (!text.is_empty()).then_some(text);
    Ok(CommandResult {
        values: command::values_of(&result),
        id: result.id,
        status,
        label: unless_empty(result.label),
        value: result.value.and_then(|value| RawValue::from_string(value.to_string()).ok()),
        reason: unless_empty(result.reason),
        device: unless_empty(result.device),
        point: unless_empty(result.point),
        unix_ms: (1..=MAX_UNIX_MS).contains(&result.time_ms).then_some(result.time_ms),
    })
}
