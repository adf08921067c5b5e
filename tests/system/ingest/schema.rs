//! Databases that another version of ampgate has written, and settings that are refused.

use super::brokers::Broker;
use super::postgres::Postgres;
use super::{Ingest, command};
use crate::support::{Process, in_project, text, wait_until};

#[test]
fn a_database_of_version_1_opens_whole() {
    open_fixture(&Postgres::start(), |_| {});
}

#[test]
fn a_database_of_version_2_opens_whole() {
    let postgres = Postgres::start();
    open_fixture(&postgres, |postgres| {
        postgres.psql(&["-f", text(&in_project("src/ingest/schema/2.sql"))]);
        postgres.query("INSERT INTO ampgate.schema_versions VALUES (2, 1)");
        postgres.query("INSERT INTO ampgate.members VALUES ('other', 7, 'kept')");
    });
    assert_eq!(
        postgres.query("SELECT client_id FROM ampgate.members WHERE role = 'other'"),
        "kept"
    );
}

/// Loads `ingest-1`, lets `prepare` change it, and checks what `ingest` makes of it.
fn open_fixture(postgres: &Postgres, prepare: fn(&Postgres)) {
    let broker = Broker::mosquitto();
    let fixture = |name: &str| in_project("tests/fixtures/ingest-1").join(name);
    postgres.psql(&["-f", text(&fixture("dump.sql"))]);
    prepare(postgres);
    let ingest = Ingest::start(&broker.url(), &postgres.dsn(), &[]);
    let read = |name| std::fs::read(fixture(name)).unwrap();
    broker.publish(&[
        ("ampgate/home/data".to_owned(), read("home-batch.pb")),
        ("ampgate/barn/catalog/0".to_owned(), read("barn-catalog.pb")),
    ]);
    postgres.wait_for("SELECT count(*) FROM ampgate.readings WHERE gateway = 'barn'", "1");
    assert_eq!(
        postgres.psql(&["-f", text(&fixture("views.sql"))]),
        String::from_utf8(read("views.txt")).unwrap().trim_end()
    );
    wait_until(|| ingest.metric("messages_total") == 2);
    assert_eq!(ingest.metric("repeated_messages_total"), 2);
    let versions = "SELECT array_agg(version ORDER BY version) FROM ampgate.schema_versions";
    assert_eq!(postgres.query(versions), "{1,2,3}");
    assert_eq!(postgres.query("SELECT id FROM ampgate.results WHERE label IS NULL"), "c-1");
}

#[test]
fn a_newer_schema_is_written_only_if_it_allows_that() {
    let (postgres, broker) = (Postgres::start(), Broker::mosquitto());
    let failure = |dsn: &str| Process::spawn(&mut command(&broker.url(), dsn, &[])).finish();
    Ingest::start(&broker.url(), &postgres.dsn(), &[]).process.stop();
    postgres.query("INSERT INTO ampgate.schema_versions VALUES (900, 1)");
    Ingest::start(&broker.url(), &postgres.dsn(), &[]).process.stop();
    postgres.query("INSERT INTO ampgate.schema_versions VALUES (901, 900)");
    failure(&postgres.dsn()).assert_failed(1, "has the version 901");

    postgres.query("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
    failure(&format!("{}?dbname=latin", postgres.dsn())).assert_failed(1, "ENCODING 'UTF8'");
}

#[test]
fn a_mistyped_option_is_refused_before_any_connection() {
    for (dsn, args, words) in [
        ("sslmode=yes", &[][..], "--postgres: sslmode is"),
        ("", &["--retention", "90"], "such as 90d"),
        ("", &["--retention", "6m"], "such as 90d"),
        ("", &["--shard", "3/2"], "such as 1/3"),
        ("", &["--group", "a/b"], "without /"),
        ("", &["--group", "a", "--shard", "1/2"], "cannot be used with"),
    ] {
        let dsn = format!("host=/nonexistent {dsn}");
        let finished = Process::spawn(&mut command("mqtt://127.0.0.1:1", &dsn, args)).finish();
        finished.assert_failed(2, words);
    }
}
