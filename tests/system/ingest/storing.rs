//! What one `ingest` makes of each kind of publish.

use std::io::Write;
use std::process::{Command, Stdio};

use super::Ingest;
use super::brokers::Broker;
use super::payloads::proto::point::Type;
use super::payloads::{DAY_MS, RUN, Sender, now_ms, point, proto};
use super::postgres::Postgres;
use crate::support::{Client, curl, wait_until};

const VALUES: &str = "SELECT string_agg(value::text, ' ' ORDER BY value) FROM ampgate.readings";

fn start(args: &[&str]) -> (Postgres, Broker, Ingest) {
    let (postgres, broker) = (Postgres::start(), Broker::mosquitto());
    let ingest = Ingest::start(&broker.url(), &postgres.dsn(), args);
    (postgres, broker, ingest)
}

#[test]
fn values_stay_exact_and_text_stays_text() {
    let (postgres, broker, _ingest) = start(&[]);
    let scaled = |name, kind, scale: &str, offset: &str| proto::Point {
        scale: scale.into(),
        offset: offset.into(),
        ..point(name, kind)
    };
    let label = |raw| vec![proto::Label { raw, text: "on\0'".into() }];
    let home = Sender::with(
        "home",
        vec![
            proto::Point { unit: "°C".into(), ..scaled("a", Type::Integer, "0.1", "-273.1") },
            point("b", Type::Integer),
            scaled("c", Type::Unsigned, "0.001", ""),
            scaled("d", Type::Boolean, "5", "1"),
            proto::Point { has_exponent: true, ..point("e", Type::Integer) },
            proto::Point { labels: label(3), ..scaled("f", Type::Integer, "0.50", "") },
            proto::Point { labels: label(1 << 40), ..point("g", Type::Integer) },
            point("h", Type::Float),
            point("i", Type::Float),
            point("j", Type::Double),
            point("k", Type::Double),
            point("l\0", Type::Text),
            point("m", Type::Text),
            point("n absent", Type::Integer),
            point("o unavailable", Type::Text),
        ],
    );
    let raws = [0, 2984, i64::MIN, -1, 7, -4999, 3, 1 << 40];
    let batch = proto::Batch {
        times: vec![1_772_366_400_123],
        states: vec![13 * 4, 4 + 1, 4 + 2],
        integers: raws.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect(),
        exponents: vec![-7],
        floats: vec![230.2, f32::NAN],
        doubles: vec![1.5e300, -5e-324],
        texts: vec!["'); --\0\\N\t{\"ä\"}".into(), "007".into()],
        ..home.batch(1..2)
    };
    let all_absent =
        proto::Batch { states: vec![15 * 4 + 1], integers: vec![], ..home.batch(2..3) };
    broker.publish([&home.catalog, &home.data(all_absent), &home.data(batch)]);

    let (huge, tiny) = (format!("15{}", "0".repeat(299)), format!("-0.{}5", "0".repeat(323)));
    postgres.wait_for(
        "SELECT point, value, text, unit, label FROM ampgate.readings ORDER BY point",
        &format!(
            "a|25.3||°C|\nb|-9223372036854775808|||\nc|18446744073709551.615|||\nd|1|||\n\
             e|-0.0004999|||\nf|1.5|||on␀'\ng|1099511627776|||on␀'\nh|230.2|||\ni||||\n\
             j|{huge}|||\nk|{tiny}|||\nl␀||'); --␀\\N\t{{\"ä\"}}||\nm||007||\no unavailable||||"
        ),
    );
    assert_eq!(
        postgres.query(
            "SELECT DISTINCT time, gateway, run, topic, seq, device, message, time_trusted
             FROM ampgate.readings"
        ),
        "2026-03-01 12:00:00.123+00|home|f0000000000000ab|power|1|meter|power|t"
    );
    assert_eq!(postgres.query("SELECT received FROM ampgate.streams"), "{[1,3)}");
}

#[test]
fn the_views_account_for_every_number_once() {
    let (postgres, broker, ingest) = start(&[]);
    let home = Sender::new("home");
    let loss = |first_seq, last_seq| proto::Loss {
        run: RUN,
        topic: "power".into(),
        first_seq,
        last_seq,
        cause: proto::loss::Cause::Evicted.into(),
    };
    let last_seqs = [("power".into(), 12), ("alarm".into(), 1)].into_iter().collect();
    let previous = Some(proto::RunEnd { run: RUN, clean: false, last_seqs });
    let reports = proto::Envelope {
        run_starts: vec![proto::RunStart { run: 2, previous }],
        losses: vec![loss(5, 8)],
        consumer_losses: vec![proto::ConsumerLoss {
            consumer: "hook".into(),
            loss: Some(loss(1, 2)),
        }],
        ..Default::default()
    };
    // An untrusted time may differ when the message comes again.
    let untrusted = proto::Batch { time_untrusted: true, times: vec![5, 0], ..home.batch(3..5) };
    let result = proto::CommandResult {
        id: "c-1".into(),
        status: 1,
        value: Some(25.3),
        device: "meter".into(),
        time_ms: 1_772_366_400_123,
        ..Default::default()
    };
    let publishes = [
        home.catalog.clone(),
        home.data(untrusted),
        home.counting(3..6),
        home.on("data", &reports),
        home.counting(8..10),
        home.on("result", &result),
        home.raw(
            "result/json",
            r#"{"id":"c-2","status":"reverted","value":0.1000000000000000000001}"#,
        ),
        home.raw(
            "result/json",
            r#"{"id":"s/1","status":"applied","values":{"battery_mode":"hold","limit":40},"time":"2026-03-01T12:00:00.123Z"}"#,
        ),
        home.raw("status", r#"{"status":"online","run":"02","version":"1","dead_letters":3}"#),
    ];
    broker.publish(publishes.iter().chain(&publishes));
    wait_until(|| ingest.metric("repeated_messages_total") == 9);
    postgres.wait_for("SELECT status FROM ampgate.gateways", "online");
    broker.publish([&home.raw("status", r#"{"status":"offline","run":"02","version":"1"}"#)]);

    postgres.wait_for(
        "SELECT gateway, status, dead_letters, missing, lost FROM ampgate.gateways",
        "home|offline|3|6|2",
    );
    assert_eq!(postgres.query(VALUES), "3 4 5 8 9");
    assert_eq!(
        postgres.query(
            "SELECT topic, first_seq, last_seq, state, cause FROM ampgate.gaps ORDER BY 1, 2"
        ),
        "alarm|1|1|open|\npower|1|2|open|\npower|6|7|lost|evicted\npower|10|12|open|"
    );
    assert_eq!(
        postgres.query("SELECT id, status, point, value, label, time = '2026-03-01 12:00:00.123' FROM ampgate.results ORDER BY 1, 3"),
        "c-1|applied||25.3||t\nc-2|reverted||0.1000000000000000000001||f\n\
         s/1|applied|battery_mode||hold|t\ns/1|applied|limit|40||t"
    );
    assert_eq!(postgres.query("SELECT consumer, last_seq FROM ampgate.consumer_losses"), "hook|2");
    assert_eq!(
        postgres.query("SELECT run, clean FROM ampgate.runs WHERE ended"),
        "f0000000000000ab|f"
    );

    wait_until(|| ingest.metric("missing_messages") == 6);
    let mut promtool = Command::new("promtool");
    let mut promtool = promtool.args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    let metrics = curl(&format!("{}/metrics", ingest.http), &[]).body;
    promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success(), "{metrics}");
}

#[test]
fn a_missing_tail_and_a_missed_run_are_asked_for_and_end_as_filled_or_gone() {
    let (postgres, broker, _ingest) = start(&[]);
    let (home, mut gateway) = (Sender::new("home"), Client::clean(broker.address, "home"));
    gateway.subscribe("ampgate/home/request/resend", 1).unwrap();
    broker.publish([&home.catalog, &home.counting(1..3)]);
    gateway.next();
    let extent = |run, previous, state: proto::extent::State, last| {
        let last_seqs = [("power".into(), last)].into_iter().collect();
        let extents = vec![proto::Extent { run, previous, state: state.into(), last_seqs }];
        home.on("data", &proto::Envelope { extents, ..Default::default() })
    };
    broker.publish([&extent(RUN, Some(7), proto::extent::State::Running, 5)]);
    postgres.wait_for(
        "SELECT run, ended, unsure FROM ampgate.runs ORDER BY 1",
        "0000000000000007|f|t\nf0000000000000ab|f|f",
    );
    gateway.next();

    // The gateway's answer to another receiver names more than there ever was.
    let gone = vec![proto::SeqRange { run: 7, topic: "power".into(), first_seq: 1, last_seq: 99 }];
    broker.publish([
        &extent(7, None, proto::extent::State::Ended, 4),
        &home.on("data", &proto::Envelope { gone, ..Default::default() }),
        &home.counting(3..6),
    ]);
    postgres.wait_for(VALUES, "1 2 3 4 5");
    assert_eq!(
        postgres.query("SELECT run, first_seq, last_seq, state, cause FROM ampgate.gaps"),
        "0000000000000007|1|4|lost|gone"
    );
}

#[test]
fn an_early_payload_outlives_the_process_and_its_catalog_is_asked_for() {
    let (postgres, broker, ingest) = start(&[]);
    let (home, mut gateway) = (Sender::new("home"), Client::clean(broker.address, "home"));
    gateway.subscribe("ampgate/home/request/catalog", 1).unwrap();
    broker.publish([&home.counting(1..3), &home.counting(2..4)]);
    postgres.wait_for("SELECT count(*) FROM ampgate.held", "2");
    ingest.process.stop();

    let _ingest = Ingest::start(&broker.url(), &postgres.dsn(), &[]);
    assert_eq!(gateway.next(), format!("ampgate/home/request/catalog {:016x}", home.hash));
    broker.publish([&home.catalog]);
    postgres.wait_for(VALUES, "1 2 3");
    postgres.wait_for("SELECT count(*) FROM ampgate.held", "0");
}

#[test]
fn what_cannot_be_decoded_or_stored_is_set_aside_and_blocks_nothing() {
    let (postgres, broker, ingest) = start(&[]);
    ingest.process.stop();
    postgres.query("ALTER TABLE ampgate.messages ADD CONSTRAINT lucky CHECK (seq <> 13)");
    let (home, barn) = (Sender::new("home"), Sender::new("barn"));
    // It does not compress, so it is too long for an index.
    let mut random = fastrand::Rng::with_seed(1);
    let long_topic: String = (0..4000).map(|_| random.alphanumeric()).collect();
    broker.publish([
        &home.catalog,
        &home.counting(1..2),
        &home.raw("data", "noise"),
        &home.raw("data", "noise"),
        &home.raw("status", "\0"),
        &home.raw("result/json", r#"{"id":"c","status":"applied","value":"much"}"#),
        &home.raw("catalog/0000000000000000", "noise"),
        &home.data(proto::Batch { first_seq: 1 << 63, ..home.batch(1..2) }),
        &home.data(proto::Batch { times: vec![-1], ..home.batch(3..4) }),
        &home.data(proto::Batch { topic: long_topic, ..home.batch(1..2) }),
        &barn.data(home.batch(4..5)),
        &home.counting(13..14),
        &home.counting(2..3),
    ]);
    let _ingest = Ingest::start(&broker.url(), &postgres.dsn(), &[]);
    postgres.wait_for(VALUES, "1 2");
    postgres.wait_for("SELECT count(*) FROM ampgate.set_aside", "9");
    let reasons = postgres.query("SELECT reason FROM ampgate.set_aside");
    for words in ["number above", "1970 to 9999", "index row", "gateway \"home\"", "\"lucky\""] {
        assert!(reasons.contains(words), "{words}: {reasons}");
    }

    // This is how the manual says to try them again.
    postgres.query(
        "ALTER TABLE ampgate.messages DROP CONSTRAINT lucky;
         WITH again AS (DELETE FROM ampgate.set_aside RETURNING topic, payload)
         INSERT INTO ampgate.held (topic, payload) SELECT * FROM again",
    );
    postgres.wait_for(VALUES, "1 2 13");
    postgres.wait_for(
        "SELECT (SELECT count(*) FROM ampgate.held), count(*) FROM ampgate.set_aside",
        "0|8",
    );
}

#[test]
fn nothing_is_acknowledged_while_the_database_is_away_or_cannot_commit() {
    let (mut postgres, broker, mut ingest) = start(&[]);
    let home = Sender::new("home");
    broker.publish([&home.catalog, &home.counting(1..2)]);
    postgres.wait_for(VALUES, "1");
    assert_eq!(ingest.health().0, 200);

    postgres.crash();
    broker.publish([&home.counting(2..3)]);
    ingest.process.logged("trying again");
    assert_eq!(ingest.health(), (503, "the database is away\n".into()));
    postgres.restart();
    postgres.wait_for(VALUES, "1 2");

    // This trigger fails the commit itself.
    postgres.query(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN RAISE 'no room' USING errcode = 'disk_full'; END $$;
         CREATE CONSTRAINT TRIGGER fail AFTER UPDATE ON ampgate.streams
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail()",
    );
    broker.publish([&home.counting(3..4)]);
    ingest.process.logged("no room");
    drop(ingest);
    postgres.query("DROP FUNCTION fail CASCADE");
    postgres.crash();
    let mut ingest = Ingest::spawn(&broker.url(), &postgres.dsn(), &[]);
    ingest.process.logged("trying again");
    postgres.restart();
    postgres.wait_for(VALUES, "1 2 3");
    assert_eq!(postgres.query("SELECT count(*) FROM ampgate.set_aside"), "0");
}

#[test]
fn retention_drops_old_days_but_not_what_a_wrong_clock_has_just_sent() {
    let (postgres, broker, ingest) = start(&[]);
    let home = Sender::new("home");
    let at = |seq, time, time_untrusted| {
        home.data(proto::Batch { times: vec![time], time_untrusted, ..home.batch(seq..seq + 1) })
    };
    let (old, recent) = (now_ms() - 10 * DAY_MS, now_ms() - 6 * DAY_MS);
    let year_9999 = 253_402_300_799_999;
    let times = [(old, false), (recent, false), (old, true), (0, false), (year_9999, false)];
    let publishes: Vec<_> = (1..).zip(times).map(|(seq, it)| at(seq, it.0, it.1)).collect();
    broker.publish([&home.catalog].into_iter().chain(&publishes));
    postgres.wait_for(VALUES, "1 2 3 4 5");
    assert_eq!(
        postgres.query("SELECT time FROM ampgate.readings WHERE seq > 3 ORDER BY seq"),
        "1970-01-01 00:00:00+00\n9999-12-31 23:59:59.999+00"
    );
    ingest.process.stop();
    postgres.query(
        "INSERT INTO ampgate.set_aside
         VALUES ('1', 'old', '', '', '2020-01-01'), ('2', 'new', '', '', now())",
    );

    let _ingest = Ingest::start(&broker.url(), &postgres.dsn(), &["--retention", "7d"]);
    postgres.wait_for(VALUES, "2 3 4 5");
    postgres.wait_for("SELECT topic FROM ampgate.set_aside", "new");
    // What has expired is no gap, and does not come back. A partition that is gone is made again.
    broker.publish([&publishes[0], &at(6, recent, false)]);
    postgres.wait_for(VALUES, "2 3 4 5 6");
    postgres.query("SELECT ampgate.expire(now() - interval '3 days')");
    broker.publish([&at(7, recent, false)]);
    postgres.wait_for(VALUES, "3 4 5 7");
    assert_eq!(postgres.query("SELECT count(*) FROM ampgate.gaps"), "0");
}

#[test]
fn only_the_backlog_is_stored_under_a_new_id_and_the_old_id_loses_nothing_by_it() {
    const STORED: &str =
        "SELECT string_agg(gateway || seq, ' ' ORDER BY gateway, seq) FROM ampgate.readings";
    let (postgres, broker, mut ingest) = start(&[]);
    let (old, new) = (Sender::new("old"), Sender::new("new"));
    let last_seqs = [("power".into(), 5)].into_iter().collect();
    let previous = Some(proto::RunEnd { run: RUN, clean: true, last_seqs });
    let run_starts = vec![proto::RunStart { run: 2, previous }];
    let end = proto::Envelope { run_starts, ..Default::default() };
    broker.publish([&old.catalog, &new.catalog, &old.counting(1..2)]);
    postgres.wait_for(STORED, "old1");

    // The next process finds both ids in its queue.
    ingest.process.stop();
    broker.publish([&old.counting(2..4), &new.on("data", &end), &new.counting(3..6)]);
    ingest = Ingest::start(&broker.url(), &postgres.dsn(), &[]);
    postgres.wait_for(STORED, "new4 new5 old1 old2 old3");
    assert_eq!(postgres.query("SELECT count(*) FROM ampgate.gaps"), "0");

    broker.publish([&old.on("data", &end), &old.counting(4..5)]);
    postgres.wait_for(STORED, "new4 new5 old1 old2 old3 old4");
    assert_eq!(postgres.query("SELECT gateway, first_seq FROM ampgate.gaps"), "old|5");
    ingest.process.stop();
}

#[test]
fn a_status_is_unknown_after_a_lost_session_until_it_is_heard_again() {
    const STATUS: &str = "SELECT status FROM ampgate.gateways";
    let (postgres, mut broker, ingest) = start(&[]);
    let online = Sender::new("home").raw("status", r#"{"status":"online","run":"02"}"#);
    broker.publish([&online]);
    postgres.wait_for(STATUS, "online");
    broker.restart();
    postgres.wait_for(STATUS, "unknown");
    wait_until(|| {
        broker.publish([&online]);
        postgres.query(STATUS) == "online"
    });

    ingest.process.stop();
    broker.restart();
    let _ingest = Ingest::start(&broker.url(), &postgres.dsn(), &[]);
    postgres.wait_for(STATUS, "unknown");
}
