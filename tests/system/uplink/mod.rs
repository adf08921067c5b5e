//! The uplink against mosquitto, through a link that misbehaves.

mod batching;
mod budget;
mod clock;
mod negotiation;
mod refusals;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use ampgate::Decoder;
use serde_json::Value;

use crate::support::{
    BOARD, FIRST, Mosquitto, PATIENCE, Proxy, Site, Sub, alarm, connected, frame, heartbeats,
    in_outage, json, numbers, proxied, wait_until, with_backlog,
};

const VERSIONS: [&str; 2] = ["version = '3.1.1'", "version = '5'"];
const CONNECT: u8 = 1;
const CONNACK: u8 = 2;
const PUBLISH: u8 = 3;
const PUBACK: u8 = 4;
const SUBSCRIBE: u8 = 8;

fn kind(packet: &[u8]) -> u8 {
    packet[0] >> 4
}

/// A broker whose access rules deny `filter`. It reads them once, as it starts.
fn denying(filter: &str) -> Mosquitto {
    let rules = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&rules, format!("topic readwrite #\ntopic deny {filter}\n")).unwrap();
    Mosquitto::with(&format!("acl_file {}", rules.path().display()))
}

fn status(broker: &mut Mosquitto) -> Value {
    json(str::from_utf8(&broker.tap("ampgate/home/status").next().payload).unwrap())
}

#[test]
fn the_status_is_retained_and_the_will_tells_of_a_kill() {
    for version in VERSIONS {
        let (mut broker, mut sub, site) =
            connected(&format!("{version}\nclient_id = 'unit-7'\n{BOARD}"));
        let gateway = site.start();
        let protocol = if version.contains('5') { "p5" } else { "p2" };
        broker.process.logged(&format!("as unit-7 ({protocol}, c0, k60"));
        site.line.write(&alarm(1));
        let (run, online) = (sub.next()["run"].clone(), status(&mut broker));
        assert!(online["status"] == "online" && online["run"] == run, "{online}");
        drop(gateway);
        sub.0.logged("offline");
        assert_eq!(status(&mut broker)["status"], "offline");
    }
}

#[test]
fn a_link_that_swallows_bytes_is_given_up_and_nothing_is_lost() {
    for version in VERSIONS {
        let (_broker, proxy, mut sub, site) =
            proxied(&format!("{version}\nack_timeout = '2s'\nkeep_alive = '1h'\n{BOARD}"));
        let mut gateway = site.start();
        site.line.write(&alarm(1));
        sub.next();
        proxy.set_filter(|_, _| Vec::new());
        site.line.write(&heartbeats(FIRST..FIRST + 100));
        gateway.logged("trying again");
        proxy.set_filter(|_, packet| packet);
        assert_eq!(sub.numbers(100), numbers(100));
    }
}

#[test]
fn a_second_client_with_our_id_is_hinted_at() {
    let broker = Mosquitto::start();
    let sites = [(); 2].map(|()| Site::new(&broker.url(), BOARD));
    let mut gateways = sites.each_ref().map(Site::start);
    let pause = |line: String| line.rsplit(' ').nth(1).unwrap().parse::<f64>().unwrap();
    assert!(pause(gateways[0].logged("trying again")) <= 0.5);
    gateways[0].logged("is a second client using the client id \"home\"?");
}

/// A profile whose one message can be made large, and cannot be compressed.
fn wide_site(url: &str, settings: &str) -> Site {
    let device = "[[bus]]\nname = 'b'\nport = 'line'\n[[device]]\nname = 'd'\nbus = 'b'\nprofile = 'wide.toml'";
    let site = Site::new(url, &format!("{settings}\n{device}"));
    let text = |at| {
        format!("{{ name = 'text{at}', byte = {}, type = 'text', length = 1000 }}", 4 + 1000 * at)
    };
    let texts = [0, 1, 2].map(text).join(", ");
    let points = format!("{{ name = 'number', byte = 0, type = 'u32' }}, {texts}");
    let framing = "[frame]\nid = { byte = 2 }\nlength = { byte = 3, size = 2 }\nchecksum = 'xor8'";
    let message = format!("[[message]]\nid = 1\nname = 'wide'\npoints = [{points}]");
    site.save("wide.toml", format!("protocol = 'frame'\n{framing}\n{message}"));
    site
}

fn wide_frame(number: u32, text_bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number.into());
    let mut body =
        [&[1][..], &(4 + text_bytes as u16).to_le_bytes(), &number.to_le_bytes()].concat();
    body.extend(std::iter::repeat_with(|| random.alphanumeric() as u8).take(text_bytes));
    [&[0xAA, 0x55], &body[..], &[body.iter().fold(0, |all, byte| all ^ byte)]].concat()
}

#[test]
fn too_large_a_packet_leads_to_smaller_batches_and_one_message_is_set_aside() {
    let packets = VERSIONS.map(|version| (version, "max_packet_size 1500"));
    for (version, limit) in packets.into_iter().chain([("", "message_size_limit 1500")]) {
        let broker = Mosquitto::with(limit);
        let mut sub = Sub::start(&broker.url());
        let site = wide_site(&broker.url(), version);
        let _gateway = site.start();
        (1..=60).for_each(|number| {
            site.line.write(&wide_frame(number, if number == 20 { 3000 } else { 200 }))
        });
        let report = sub.0.logged("reported lost");
        assert!(report.ends_with("wide 20 to 20 reported lost: too large for the broker"));
        let mut arrived: Vec<u64> =
            sub.take(2 * 59).iter().filter_map(|it| it["value"].as_u64()).collect();
        arrived.sort_unstable();
        assert_eq!(arrived, (1..=60).filter(|&number| number != 20).collect::<Vec<_>>());

        let letter = site.dead_letters(1).remove(0);
        assert!(letter["consumer"] == "uplink" && letter["first_seq"] == 20, "{letter}");
        let whole = site.ask("dead", &["show", "--json", &letter["id"].to_string()]).objects();
        assert_eq!(whole[0]["payload"][0]["value"], 20);
    }
}

#[test]
fn a_broker_that_drops_what_passes_100_a_second_gets_the_whole_backlog_and_alarms_overtake_it() {
    let (broker, proxy, mut sub) = in_outage();
    let site = with_backlog(&proxy, "max_packet_size = '1kB'\nkeep_alive = '5s'", 100_000);
    let mut passed = std::collections::VecDeque::new();
    proxy.set_filter(move |is_up, packet| {
        passed.retain(|at: &Instant| at.elapsed() < Duration::from_secs(1));
        if is_up && kind(&packet) == PUBLISH {
            if passed.len() >= 100 {
                return Vec::new();
            }
            passed.push_back(Instant::now());
        }
        packet
    });
    proxy.restore(broker.port);
    let _gateway = site.start();
    site.line.write(&alarm(7));
    let before_the_alarm = sub.until(|reading| reading["topic"] == "alarm").len();
    assert!(before_the_alarm < 50_000);
    let rest = sub.take(100_000 - before_the_alarm);
    assert!(rest.iter().all(|reading| reading["topic"] == "heartbeat"));
}

#[test]
fn packet_ids_wrap_and_acknowledgements_are_reordered_or_withheld() {
    for version in VERSIONS {
        let (_broker, proxy, mut sub, site) =
            proxied(&format!("{version}\nmax_rate = 0\nkeep_alive = '5s'\n{BOARD}"));
        let (mut publishes, mut acknowledgements, mut delayed) = (0, 0, Vec::new());
        proxy.set_filter(move |_, packet| match kind(&packet) {
            // It never reaches the broker, so confirming it by mistake would lose it.
            PUBLISH => {
                publishes += 1;
                if publishes == 300 { Vec::new() } else { packet }
            }
            PUBACK => {
                acknowledgements += 1;
                if (10..250).contains(&acknowledgements) && acknowledgements % 3 == 0 {
                    delayed = packet;
                    return Vec::new();
                }
                [packet, std::mem::take(&mut delayed)].concat()
            }
            _ => packet,
        });
        let _gateway = site.start();
        let mut codes = Vec::new();
        for code in 0..500 {
            site.line.write(&alarm(code));
            if code < 280 {
                codes.extend(sub.numbers(1));
            }
        }
        codes.extend(sub.numbers(220));
        assert_eq!(codes, (0..500).collect::<Vec<_>>());
    }
}

#[test]
fn by_default_what_an_acl_denies_is_kept() {
    let (strict, open) = (denying("ampgate/home/data/heartbeat"), Mosquitto::start());
    let (mut sub, proxy) = (Sub::start(&strict.url()), Proxy::to(strict.port));
    let site = Site::new(&proxy.url(), BOARD);
    let mut gateway = site.start();
    site.line.write(&heartbeats(FIRST..FIRST + 15));
    gateway.logged("refused a publish to ampgate/home/data/heartbeat (NotAuthorized)");
    site.line.write(&alarm(1));
    assert_eq!(sub.next()["topic"], "alarm");

    let mut sub = Sub::start(&open.url());
    proxy.cut();
    proxy.restore(open.port);
    let heartbeats =
        std::iter::repeat_with(|| sub.next()).filter(|reading| reading["topic"] == "heartbeat");
    let values: std::collections::BTreeSet<_> =
        heartbeats.take(15).map(|it| it["value"].as_u64().unwrap() as u32).collect();
    assert!(values.into_iter().eq(numbers(15)));
}

#[test]
fn a_version_5_broker_s_limit_on_publishes_in_flight_is_kept() {
    let limits = "max_inflight_messages 2\nretain_available false\nmax_keepalive 10";
    let (mut broker, proxy) = (Mosquitto::with(limits), Proxy::cut_off());
    let mut sub = Sub::with(&broker.url(), &["--mqtt-version", "5"]);
    let settings = "version = '5'\nretain = false\nmax_rate = 0\nmax_packet_size = '1kB'";
    let site = with_backlog(&proxy, settings, 5000);
    let (mut in_flight, (report, reports)) = (0, mpsc::channel());
    proxy.set_filter(move |_, packet| {
        in_flight += i32::from(kind(&packet) == PUBLISH) - i32::from(kind(&packet) == PUBACK);
        let _ = report.send(in_flight);
        packet
    });
    proxy.restore(broker.port);
    let _gateway = site.start();
    broker.process.logged("as home (p5");
    assert_eq!(sub.numbers(5000), numbers(5000));
    assert!(reports.recv_timeout(PATIENCE).is_ok() && reports.try_iter().max() <= Some(2));
}

#[test]
fn a_broker_that_has_forgotten_us_gets_the_catalog_and_the_subscription_again() {
    for version in VERSIONS {
        let proxy = Proxy::cut_off();
        let site = Site::new(&proxy.url(), &format!("{version}\n{BOARD}"));
        let _gateway = site.start();
        for _ in 0..2 {
            let mut broker = Mosquitto::start();
            let mut tap = broker.tap("ampgate/home/catalog/+");
            proxy.restore(broker.port);
            proxy.wait_for_connection();
            broker.process.logged("home 1 ampgate/home/request/catalog");
            let catalog = tap.next().payload;
            broker.publish("ampgate/home/request/catalog", b"");
            assert_eq!(tap.next().payload, catalog);
            proxy.cut();
        }
    }
}

#[test]
fn with_an_interval_one_publish_holds_all_ordinary_topics() {
    let mut broker = Mosquitto::start();
    let (mut tap, mut decoder) = (broker.tap("#"), Decoder::new());
    let site = Site::new(&broker.url(), &format!("interval = '1h'\n{BOARD}"));
    let gateway = site.start();
    site.line.write(&[heartbeats(0..40), frame(0x01, 0, &[1, 0]), alarm(9)].concat());
    assert_eq!(tap.next_batch(&mut decoder).0.topic, "ampgate/home/data/alarm");
    gateway.stop();
    let (publish, values) = tap.next_batch(&mut decoder);
    assert_eq!((publish.topic.as_str(), values.len()), ("ampgate/home/data", 41));
}

#[test]
fn check_estimates_the_month_s_bytes_and_the_day_s_syncs() {
    let cost = |settings: &str| {
        let site = Site::new("mqtt://127.0.0.1", &format!("{settings}\n{BOARD}"));
        let cost = site.ask("check", &["--json"]).objects().pop().unwrap();
        ["bytes_per_month", "publishes_per_day", "syncs_per_day", "syncs_per_day_offline"]
            .map(|key| cost[key].as_u64().unwrap())
    };
    let ([bytes, publishes, syncs, offline], metered) = (cost(""), cost("interval = '60s'"));
    // Five topics, each flushed every 2 or 3 s; a sync every 5 or 6 s while data waits.
    assert!((140_000..220_000).contains(&publishes));
    assert!(syncs == 0 && (14_000..17_500).contains(&offline));
    assert!(
        (1400..1600).contains(&metered[1]) && (12_000..17_500).contains(&metered[2]),
        "{metered:?}"
    );
    assert!(metered[0] < 100_000_000 && bytes > 10 * metered[0], "{bytes} {metered:?}");
}

#[test]
fn check_names_the_summaries_and_what_causes_syncs() {
    let check = |settings: &str| {
        let site = Site::new("mqtt://127.0.0.1", &format!("{settings}\n{BOARD}"));
        site.ask("check", &[]).stdout.join("\n")
    };
    let (usual, summarized) = (check(""), check("summarize = '5m'"));
    for words in ["as a summary of each 5m", "storage.commit_interval"] {
        assert!(summarized.contains(words) && !usual.contains(words), "{summarized}");
    }
}

#[test]
fn check_says_whether_the_budget_is_enough() {
    let check = |settings: &str, args: &[&str]| {
        Site::new("mqtt://127.0.0.1", &format!("{settings}\n{BOARD}")).ask("check", args)
    };
    let enough = check("summarize = '5m'\nbudget = '6MB'", &["--json"]);
    let cost = enough.objects().pop().unwrap();
    assert_eq!((&cost["fits_budget"], enough.stderr.as_str()), (&true.into(), ""));
    assert_eq!(cost["publishes_per_day"], 288);
    assert!((3_000_000..5_000_000).contains(&cost["bytes_per_month"].as_u64().unwrap()), "{cost}");

    let short = check("interval = '5m'\nbudget = '6MB'", &[]);
    assert_eq!(short.code, Some(0));
    assert!(short.stdout.concat().contains("does not fit the budget of 6 MB"));
    assert!(short.stderr.contains("raise the budget to 1"), "{}", short.stderr);
}

#[test]
fn lanes_are_further_connections_that_carry_the_backlog_and_then_leave() {
    let (mut broker, proxy, mut sub) = in_outage();
    let settings = "max_packet_size = '1kB'\nmax_rate = 10\nfanout = { lanes = 2, window = '1s' }";
    let site = with_backlog(&proxy, settings, 20_000);
    proxy.restore(broker.port);
    let _gateway = site.start();
    assert_eq!(sub.numbers(20_000), numbers(20_000));
    for _ in 0..2 {
        broker.process.logged(" as home-lane");
    }
    wait_until(|| site.status()["uplink"]["lanes"] == 0);
    assert_eq!(site.status()["uplink"]["connected"], true);
}
