//! `sub`, `decode`, and the Python example.

mod healing;
mod sessions;

use std::path::Path;

use ampgate::Decoder;

use crate::support::{
    BOARD, Mosquitto, Process, Publish, Site, Sub, alarm, frame, heartbeats, in_project, python,
    run, text,
};

/// A point of each kind.
const EVERYTHING: &str = r#"
protocol = "frame"
[[message]]
id = 1
name = "numbers"
topic = "all"
points = [
  { name = "scaled", byte = 0, type = "i16", scale = 0.1, offset = -273.1, unit = "°C", unavailable = [0x8000] },
  { name = "state", byte = 2, type = "u8", bits = 2, labels = { 0 = "idle", 1 = "charging" } },
  { name = "flag", byte = 2, type = "bool", bit = 7 },
  { name = "huge", byte = 3, type = "u64" },
  { name = "signed", byte = 11, type = "i64" },
]
[[message]]
id = 2
name = "others"
topic = "all"
points = [
  { name = "float", byte = 0, type = "f32" },
  { name = "double", byte = 4, type = "f64", scale = 2 },
  { name = "text", byte = 12, type = "text", length = 16 },
]
"#;

fn assorted_frames() -> Vec<u8> {
    let numbers = |scaled: i16, state: u8, huge: u64, signed: i64| {
        frame(
            1,
            0,
            &[&scaled.to_le_bytes()[..], &[state], &huge.to_le_bytes(), &signed.to_le_bytes()]
                .concat(),
        )
    };
    let others = |float: f32, double: f64, text: &str| {
        frame(2, 0, &[&float.to_le_bytes()[..], &double.to_le_bytes(), text.as_bytes()].concat())
    };
    let round = [
        others(230.2, 0.1, "a \"b\"\n\u{1b}[2J ü"),
        numbers(2984, 0x81, u64::MAX, i64::MIN),
        numbers(i16::MIN, 2, 0, i64::MAX),
        others(f32::NAN, f64::INFINITY, ""),
        frame(1, 0, &[1, 0]),
        others(-1.5e-7, -4.25, "$(x)"),
    ];
    round.concat().repeat(3)
}

/// Runs the assorted frames through the gateway. Returns `sub`'s lines, and the saved payloads with
/// the catalog first.
fn publish_assorted(broker: &mut Mosquitto) -> (Site, Vec<String>, Vec<String>) {
    let (mut tap, mut sub) = (broker.tap("#"), Sub::start(&broker.url()));
    let device = "[[bus]]\nname = 'b'\nport = 'line'\n[[device]]\nname = 'd'\nbus = 'b'\nprofile = 'all.toml'";
    let site = Site::new(&broker.url(), device);
    site.save("all.toml", EVERYTHING);
    let _gateway = site.start();
    site.line.write(&assorted_frames());
    let payloads = ["catalog/", "data/all", "data/all"].map(|part| tap.next_on(part).payload);
    let files = payloads
        .iter()
        .enumerate()
        .map(|(at, payload)| site.save(&format!("{at}.pb"), payload))
        .collect();
    (site, (0..3 * 19).map(|_| sub.0.line()).collect(), files)
}

#[test]
fn the_python_example_and_decode_give_the_same_readings_as_sub() {
    let (site, from_sub, files) = publish_assorted(&mut Mosquitto::start());
    assert!(
        from_sub[0].ends_with(r#""value":230.2}"#)
            && from_sub[4].ends_with(r#""value":1,"label":"charging"}"#)
    );
    assert!(
        from_sub[6].ends_with(r#""value":18446744073709551615}"#)
            && from_sub[8].contains(r#""value":null"#)
    );
    assert_eq!(
        run(&["decode", "--json", "--catalog", &files[0], &files[1], &files[2]]).stdout,
        from_sub
    );

    assert_python_reads(&site, &files, &from_sub);
}

#[test]
fn the_python_example_reads_an_interval_s_publish() {
    let mut broker = Mosquitto::start();
    let (mut tap, mut sub) = (broker.tap("#"), Sub::start(&broker.url()));
    let site = Site::new(&broker.url(), &format!("interval = '1h'\n{BOARD}"));
    let gateway = site.start();
    let mut random = fastrand::Rng::with_seed(1);
    let noise = (0..300_u16).flat_map(|at| frame(0x01, at as u8, &[random.u8(..4), 1]));
    site.line.write(&[noise.collect(), heartbeats(0..100), alarm(9)].concat());
    let catalog = site.save("catalog.pb", tap.next_on("catalog/").payload);
    tap.next_on("data/alarm");
    assert_eq!(sub.next()["value"], 9);
    gateway.stop();
    let data = site.save("data.pb", tap.next_on("/data").payload);
    let from_sub: Vec<_> = (0..400).map(|_| sub.0.line()).collect();
    assert_python_reads(&site, &[catalog, data], &from_sub);
}

/// `files` are saved payloads, with the catalog first. Today's decoder reads them, and so does the
/// first release's, with that release's `.proto` files.
fn assert_python_reads(site: &Site, files: &[String], from_sub: &[String]) {
    for manual in ["", "tests/fixtures/manual-0.1.0"] {
        assert_decoder_reads(&in_project(manual), site, files, from_sub);
    }
}

fn assert_decoder_reads(manual: &Path, site: &Site, files: &[String], from_sub: &[String]) {
    let protos = ["ampgate/v1/catalog.proto", "ampgate/v1/data.proto"];
    let mut protoc = python();
    protoc.args([
        "-m",
        "grpc_tools.protoc",
        "-I",
        text(&manual.join("proto")),
        "--python_out",
        text(&site.path("")),
    ]);
    assert!(protoc.args(protos).status().unwrap().success());
    let example = Process::spawn(
        python()
            .arg("-B")
            .arg(manual.join("docs/decode.py"))
            .args(files)
            .env("PYTHONPATH", site.path("")),
    )
    .finish();
    assert_eq!(
        example.objects(),
        from_sub.iter().map(|line| crate::support::json(line)).collect::<Vec<_>>()
    );
}

#[test]
fn a_device_s_text_cannot_steer_the_terminal() {
    let (_site, _, files) = publish_assorted(&mut Mosquitto::start());
    let table = run(&["decode", "--catalog", &files[0], &files[2], &files[1]]).stdout;
    assert!(table[0].starts_with("TIME") && table.len() == 1 + 3 * 19);
    assert!(table.iter().any(|line| line.ends_with(r#"a "b"\n\u{1b}[2J ü"#)), "{table:#?}");
}

/// A payload of 64 kB that inflates to 64 MB.
fn bomb() -> Vec<u8> {
    let deflated = miniz_oxide::deflate::compress_to_vec(&vec![0; 64 << 20], 1);
    let mut payload = vec![15 << 3 | 2];
    prost::encode_length_delimiter(deflated.len(), &mut payload).unwrap();
    [payload, deflated].concat()
}

#[test]
fn malformed_and_inflating_payloads_are_refused_in_words() {
    let mut broker = Mosquitto::start();
    let (site, _, files) = publish_assorted(&mut broker);
    let good = std::fs::read(&files[1]).unwrap();
    let mut sub = Sub::start(&broker.url());
    for (payload, words) in [
        (b"{\"not\": \"protobuf\"}".to_vec(), "not an ampgate payload"),
        (good[..good.len() / 2].to_vec(), "not an ampgate payload"),
        (vec![15 << 3 | 2, 3, 0xFF, 0xFF, 0xFF], "compressed part is damaged"),
        (bomb(), "too large: more than 4194304 bytes when inflated"),
        (vec![0; 5 << 20], "too large: more than 4194304 bytes"),
    ] {
        let bad = site.save("bad.pb", &payload);
        run(&["decode", "--catalog", &files[0], &bad]).assert_failed(1, words);
        run(&["decode", "--catalog", &bad, &files[1]]).assert_failed(1, words);
        for topic in ["ampgate/other/data/all", "ampgate/other/catalog/0"] {
            broker.publish(topic, &payload);
            assert!(sub.0.logged(&format!("{topic}: refused a payload")).contains(words));
        }
    }
    broker.publish("ampgate/home/data/all", &good);
    assert_eq!(sub.next()["value"], 230.2);
}

#[test]
fn decode_names_the_catalog_that_it_lacks() {
    let mut broker = Mosquitto::start();
    let (_site, _, files) = publish_assorted(&mut broker);
    let mut tap = broker.tap("ampgate/+/catalog/+");
    let hash = tap.next().topic.rsplit('/').next().unwrap().to_owned();
    let board = Site::new(&broker.url(), BOARD);
    let _gateway = board.start();
    let other = board.save("other.pb", tap.next().payload);
    run(&["decode", "--catalog", &other, &files[1]])
        .assert_failed(1, &format!("it needs the catalog {hash}"));
    let error = Decoder::new().decode(&std::fs::read(&files[1]).unwrap()).unwrap_err();
    assert_eq!(error.missing_catalog(), Some(hash));
}

#[test]
fn sub_drops_repeats_and_asks_for_a_catalog_that_it_missed() {
    let mut broker = Mosquitto::start();
    let mut tap = broker.tap("#");
    let site = Site::new(&broker.url(), &format!("retain = false\n{BOARD}"));
    let _gateway = site.start();
    site.line.write(&alarm(1));
    let Publish { topic, payload, .. } = tap.next_on("data/alarm");

    let mut sub = Sub::start(&broker.url());
    broker.publish(&topic, &payload);
    broker.publish(&topic, &payload);
    site.line.write(&alarm(2));
    assert_eq!(sub.numbers(2), [1, 2]);
    assert!(sub.0.stop().stderr.contains("messages received: 2, repeats dropped: 1"));
}
