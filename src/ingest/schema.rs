//! Creates the schema `ampgate`, and brings an older one up to date.

use tokio_postgres::Client;

use super::postgres::Error;

/// Multiranges came with PostgreSQL 14.
const OLDEST_SERVER: i32 = 140_000;

/// The step to one version of the schema.
struct Migration {
    sql: &'static str,
    /// A program that knows only this version can still write afterwards. Keep it low, so that an
    /// upgrade can go process by process, and can be undone.
    oldest_writer: i32,
}

/// The steps to the versions 1, 2, 3 and so on.
const MIGRATIONS: [Migration; 3] = [
    Migration { sql: include_str!("schema/1.sql"), oldest_writer: 1 },
    Migration { sql: include_str!("schema/2.sql"), oldest_writer: 1 },
    Migration { sql: include_str!("schema/3.sql"), oldest_writer: 1 },
];

/// `IF NOT EXISTS` would need the privilege to create what an administrator has already made.
const BEGIN: &str = "
    SELECT pg_advisory_xact_lock(hashtextextended('ampgate schema', 0));
    DO $$ BEGIN
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'ampgate') THEN
            CREATE SCHEMA ampgate;
        END IF;
        IF NOT EXISTS (
            SELECT FROM pg_tables WHERE schemaname = 'ampgate' AND tablename = 'schema_versions'
        ) THEN
            CREATE TABLE ampgate.schema_versions (
                version integer PRIMARY KEY,
                oldest_writer integer NOT NULL,
                applied timestamptz NOT NULL DEFAULT now()
            );
        END IF;
    END $$";

/// Applies the steps that the database lacks, in one transaction. Processes take turns at this.
pub async fn migrate(client: &mut Client) -> Result<(), Error> {
    check_server(client).await?;
    let transaction = client.transaction().await?;
    transaction.batch_execute(BEGIN).await?;
    let query = "SELECT coalesce(max(version), 0), coalesce(max(oldest_writer), 0)
                 FROM ampgate.schema_versions";
    let row = transaction.query_one(query, &[]).await?;
    let (found, oldest_writer): (i32, i32) = (row.try_get(0)?, row.try_get(1)?);
    let ours = MIGRATIONS.len() as i32;
    if oldest_writer > ours {
        return Err(Error::Refused(format!(
            "its schema has the version {found}, and this ampgate knows only {ours}; upgrade ampgate"
        )));
    }
    for (version, migration) in (1_i32..).zip(&MIGRATIONS).skip(found as usize) {
        log::info!("bringing the schema ampgate to version {version}");
        transaction.batch_execute(migration.sql).await?;
        let record = "INSERT INTO ampgate.schema_versions (version, oldest_writer) VALUES ($1, $2)";
        transaction.execute(record, &[&version, &migration.oldest_writer]).await?;
    }
    Ok(transaction.commit().await?)
}

async fn check_server(client: &Client) -> Result<(), Error> {
    let query =
        "SELECT current_setting('server_version_num')::int, current_setting('server_encoding')";
    let row = client.query_one(query, &[]).await?;
    if row.try_get::<_, i32>(0)? < OLDEST_SERVER {
        return Err(Error::Refused("ampgate needs PostgreSQL 14 or later".into()));
    }
    // SQL_ASCII stores any bytes as they are.
    match row.try_get(1)? {
        "UTF8" | "SQL_ASCII" => Ok(()),
        other => Err(Error::Refused(format!(
            "its encoding {other} cannot hold all text; create it with ENCODING 'UTF8'"
        ))),
    }
}
