//! Writes the rows of all tables but `messages` and `streams`.
//!
//! Each table gets its rows in one statement, as a JSON array. They are inserted in the order of
//! their keys, so that two writers cannot deadlock.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::content::{CommandResult, Content, Item, Publish};
use super::message_types::{Definition, TypeIds};
use super::postgres::{Error, storable};
use super::stream::parse_run;
use crate::model::{Catalog, Loss, LossCause, MAX_VALUES, RunId};

const TYPES: &str = r#"
    WITH given AS (
        SELECT * FROM json_to_recordset($1::json) AS (id bigint, definition json)
    ), added AS (
        INSERT INTO ampgate.message_types
        SELECT id, definition ->> 'device', definition ->> 'message' FROM given ORDER BY id
        ON CONFLICT DO NOTHING RETURNING id
    )
    INSERT INTO ampgate.points
    SELECT id, position, point, unit, scale, "offset", labels
    FROM given, ROWS FROM (json_to_recordset(definition -> 'points')
            AS (point text, unit text, scale numeric, "offset" numeric, labels jsonb))
        WITH ORDINALITY AS p (point, unit, scale, "offset", labels, position)
    WHERE id = ANY (ARRAY(SELECT id FROM added))"#;
const CATALOGS: &str = "
    INSERT INTO ampgate.catalogs
    SELECT hash, gateway, decode(payload, 'base64')
    FROM json_to_recordset($1::json) AS (hash text, gateway text, payload text)
    ORDER BY hash ON CONFLICT DO NOTHING";
const LOSSES: &str = "
    INSERT INTO ampgate.losses (stream, seqs, cause)
    SELECT stream, int8range(start, until), cause
    FROM json_to_recordset($1::json) AS (stream bigint, start bigint, until bigint, cause text)";
const CONSUMER_LOSSES: &str = "
    INSERT INTO ampgate.consumer_losses (gateway, consumer, run, topic, first_seq, last_seq, cause)
    SELECT * FROM json_to_recordset($1::json) AS (gateway text, consumer text, run text, topic text,
        first_seq bigint, last_seq bigint, cause text)
    ORDER BY 1, 2, 3, 4, 5, 6 ON CONFLICT DO NOTHING";
const RUNS: &str = "
    INSERT INTO ampgate.runs AS old (gateway, run, ended, clean)
    SELECT * FROM json_to_recordset($1::json)
        AS (gateway text, run text, ended boolean, clean boolean)
    ON CONFLICT (gateway, run) DO UPDATE SET ended = true, clean = coalesce(old.clean, excluded.clean)
    WHERE excluded.ended";
/// Only an extent that comes after a request settles a run. [`RUNS`] has locked these rows.
const EXTENTS: &str = "
    UPDATE ampgate.runs SET unsure = false
    FROM json_to_recordset($1::json) AS given (gateway text, run text)
    WHERE (runs.gateway, runs.run) = (given.gateway, given.run) AND unsure AND asked";
/// A will has no count of dead letters, so the last one stays.
const STATUSES: &str = "
    INSERT INTO ampgate.statuses AS old (gateway, status, run, version, dead_letters)
    SELECT * FROM json_to_recordset($1::json)
        AS (gateway text, status text, run text, version text, dead_letters bigint)
    ON CONFLICT (gateway) DO UPDATE SET
        status = excluded.status, run = excluded.run, version = excluded.version,
        dead_letters = coalesce(excluded.dead_letters, old.dead_letters),
        changed = CASE WHEN (old.status, old.run) = (excluded.status, excluded.run)
            THEN old.changed ELSE now() END";
const RESULTS: &str = "
    INSERT INTO ampgate.command_results
        (digest, gateway, id, status, value, reason, device, point, label, time)
    SELECT decode(digest, 'base64'), gateway, id, status, value, reason, device, point, label,
        'epoch'::timestamptz + unix_ms * interval '1 millisecond'
    FROM json_to_recordset($1::json) AS (digest text, gateway text, id text, status text,
        value numeric, reason text, device text, point text, label text, unix_ms bigint)
    ORDER BY 1 ON CONFLICT DO NOTHING";
const SET_ASIDE: &str = "
    INSERT INTO ampgate.set_aside (digest, topic, payload, reason)
    SELECT decode(digest, 'base64'), topic, decode(payload, 'base64'), reason
    FROM json_to_recordset($1::json) AS (digest text, topic text, payload text, reason text)
    ORDER BY 1 ON CONFLICT DO NOTHING";
const HELD: &str = "
    INSERT INTO ampgate.held (catalog, topic, payload)
    SELECT catalog, topic, decode(payload, 'base64')
    FROM json_to_recordset($1::json) AS (catalog text, topic text, payload text)";
const RELEASED: &str = "
    DELETE FROM ampgate.held
    WHERE id = ANY (ARRAY(SELECT json_array_elements_text($1::json)::bigint))";

/// What a transaction has learnt of a run. The default is that it exists.
#[derive(Default)]
pub struct RunNews {
    /// Its gateway has told how far it has come.
    pub has_extent: bool,
    pub has_ended: bool,
    pub is_clean: Option<bool>,
}

/// The rows that one transaction is to write.
#[derive(Default)]
pub struct Records {
    types: BTreeMap<i64, Value>,
    catalogs: Vec<Value>,
    losses: Vec<Value>,
    consumer_losses: Vec<Value>,
    runs: BTreeMap<(String, RunId), RunNews>,
    /// Each gateway's last.
    statuses: BTreeMap<String, Value>,
    results: Vec<Value>,
    set_aside: Vec<Value>,
    held: Vec<Value>,
    released: Vec<Value>,
}

impl Records {
    /// Adds the rows of any item but those of its batches and reports.
    pub fn add(&mut self, Item { publish, content }: &Item, type_ids: &mut TypeIds) {
        self.released.extend(publish.held_id.map(Value::from));
        let gateway = || storable(publish.gateway().unwrap_or_default());
        let text = |text: &Option<String>| text.as_deref().map(|it| storable(it).into_owned());
        match content {
            Content::Data(_) | Content::Nothing => {}
            Content::Catalog(catalog) => self.add_catalog(catalog, publish, type_ids),
            Content::Status(status) => {
                let row = json!({
                    "gateway": gateway(),
                    "status": storable(&status.state),
                    "run": text(&status.run),
                    "version": text(&status.version),
                    "dead_letters": status.dead_letters,
                });
                self.statuses.insert(gateway().into(), row);
                if let Some(run) = status.run.as_deref().and_then(parse_run) {
                    self.run(&gateway(), run);
                }
            }
            Content::Result(result) => {
                self.results.extend(result_rows(result, &gateway(), &publish.digest()));
            }
            Content::Held(hash) => self.held.push(json!({
                "catalog": hash.to_string(),
                "topic": storable(&publish.topic),
                "payload": BASE64_STANDARD.encode(&publish.payload),
            })),
            Content::SetAside(reason) => self.set_aside.push(json!({
                "digest": BASE64_STANDARD.encode(publish.digest()),
                "topic": storable(&publish.topic),
                "payload": BASE64_STANDARD.encode(&publish.payload),
                "reason": reason,
            })),
        }
    }

    pub fn add_loss(&mut self, stream: i64, seqs: &Range<u64>, cause: &str) {
        let (start, until) = (seqs.start, seqs.end);
        self.losses.push(json!({"stream": stream, "start": start, "until": until, "cause": cause}));
    }

    pub fn add_consumer_loss(&mut self, gateway: &str, consumer: &str, loss: &Loss) {
        self.consumer_losses.push(json!({
            "gateway": storable(gateway),
            "consumer": storable(consumer),
            "run": loss.run.to_string(),
            "topic": storable(&loss.topic),
            "first_seq": loss.seqs.start,
            "last_seq": loss.seqs.end - 1,
            "cause": name(loss.cause),
        }));
    }

    /// Notes that a run exists, and lets the caller say more of it.
    pub fn run(&mut self, gateway: &str, run: RunId) -> &mut RunNews {
        self.runs.entry((storable(gateway).into(), run)).or_default()
    }

    /// Call it within a transaction.
    pub async fn write(self, client: &Client) -> Result<(), Error> {
        let extents = self.runs.iter().filter(|(_, news)| news.has_extent).map(run_row).collect();
        for (statement, rows) in [
            (TYPES, self.types.into_values().collect()),
            (CATALOGS, self.catalogs),
            (LOSSES, self.losses),
            (CONSUMER_LOSSES, self.consumer_losses),
            (RUNS, self.runs.iter().map(run_row).collect()),
            (EXTENTS, extents),
            (STATUSES, self.statuses.into_values().collect()),
            (RESULTS, self.results),
            (SET_ASIDE, self.set_aside),
            (HELD, self.held),
            (RELEASED, self.released),
        ] {
            if !rows.is_empty() {
                let rows = Value::Array(rows).to_string();
                client.execute_typed(statement, &[(&rows, Type::TEXT)]).await?;
            }
        }
        Ok(())
    }

    /// The types go with their catalog, so whoever finds a catalog in the database can rely on them.
    fn add_catalog(&mut self, catalog: &Catalog, publish: &Publish, type_ids: &mut TypeIds) {
        if !type_ids.contains(&catalog.types) {
            for (&id, kind) in type_ids.get(&catalog.types).iter().zip(catalog.types.iter()) {
                let row = || json!({"id": id, "definition": Definition::of(kind)});
                self.types.entry(id).or_insert_with(row);
            }
        }
        self.catalogs.push(json!({
            "hash": catalog.hash.to_string(),
            "gateway": storable(&catalog.gateway),
            "payload": BASE64_STANDARD.encode(&publish.payload),
        }));
    }
}

fn run_row(((gateway, run), news): (&(String, RunId), &RunNews)) -> Value {
    json!({
        "gateway": gateway,
        "run": run.to_string(),
        "ended": news.has_ended,
        "clean": news.is_clean,
    })
}

/// How the database spells a cause.
pub fn name(cause: LossCause) -> &'static str {
    match cause {
        LossCause::Missing => "missing",
        LossCause::Evicted => "evicted",
        LossCause::TooLarge => "too_large",
        LossCause::ConsumerRemoved => "consumer_removed",
    }
}

/// One row for the result, or one for each of its `values`. All have digests of their own.
fn result_rows(result: &CommandResult, gateway: &str, digest: &[u8]) -> Vec<Value> {
    let row = |digest: &[u8], point: Option<&str>, value: Option<&str>, label: Option<&str>| {
        json!({
            "digest": BASE64_STANDARD.encode(digest),
            "gateway": gateway,
            "id": storable(&result.id),
            "status": storable(&result.status),
            "value": value,
            "reason": result.reason.as_deref().map(storable),
            "device": result.device.as_deref().map(storable),
            "point": point.map(storable),
            "label": label.map(storable),
            "unix_ms": result.unix_ms,
        })
    };
    if result.values.is_empty() {
        let value = result.value.as_ref().map(|value| value.get());
        return vec![row(digest, result.point.as_deref(), value, result.label.as_deref())];
    }
    let mut rows = Vec::new();
    for (index, (point, raw)) in (0..).zip(result.values.iter().take(MAX_VALUES)) {
        let label: Option<String> = serde_json::from_str(raw.get()).ok();
        let value = label.is_none().then(|| raw.get());
        rows.push(row(&[digest, &[index]].concat(), Some(point), value, label.as_deref()));
    }
    rows
}
