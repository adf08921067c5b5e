//! The job `certificate`, with openssl as the vendor's CA.

use serde_json::json;

use super::{JOB, MANAGE, Rig};
use crate::support::{
    BOARD, Mosquitto, Site, assert_has, assert_says, authority, issue, json, reserve, text,
};

const NEW_CA: &str = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 9";

/// A gateway with a factory certificate that lasts to the end of `last_year`, and a broker that
/// also takes those of the CA `vendor`.
fn rig(last_year: i32, manage: &str) -> Rig {
    let site = Site::new("", "");
    let ca = authority(&site, "ca");
    issue(&site, &ca, "broker", "127.0.0.1", 2999);
    issue(&site, &ca, "factory", "factory", last_year);
    let mut rig = Rig { site, broker: Mosquitto::start() };
    rig.make_key("fleet");
    for name in ["vendor", "stranger"] {
        rig.tool(&format!("{NEW_CA} -subj /CN={name} -keyout {name}.key -out {name}.pem"));
    }
    rig.tool("cat ca.pem vendor.pem >trusted.pem");
    let [trusted, cert, key] =
        ["trusted.pem", "broker.pem", "broker.key"].map(|it| text(&rig.site.path(it)).to_owned());
    let address = reserve(1)[0];
    issue(&rig.site, &ca, "broker", &address.ip().to_string(), 2999);
    rig.broker = Mosquitto::with(&format!(
        "listener {} {}\ncafile {trusted}\ncertfile {cert}\nkeyfile {key}\nrequire_certificate true\nuse_identity_as_username true",
        address.port(),
        address.ip()
    ));
    let files = "ca_file = 'ca.pem'\ncert_file = 'factory.pem'\nkey_file = 'factory.key'";
    rig.site.configure(&format!("mqtts://{address}"), &format!("{files}{BOARD}{MANAGE}{manage}"));
    rig
}

fn ca_program(ca: &str) -> String {
    format!("openssl x509 -req -CA {ca}.pem -CAkey {ca}.key -days 5")
}

#[test]
fn a_certificate_replaces_the_old_one_only_after_it_has_worked_and_no_key_goes_up() {
    let mut rig = rig(2999, "");
    let mut everything = rig.broker.tap("ampgate/home/job/#");
    let gateway = rig.start();
    let renew = |rig: &Rig, program: &str| rig.job(&["certificate", "--", "sh", "-c", program]);
    renew(&rig, "echo no >&2; exit 3").assert_failed(1, "exit status: 3: no");
    renew(&rig, "cat vendor.key vendor.pem").assert_failed(1, "it belongs to another certificate");
    // This CA takes only P-256 keys, and prints JSON as cfssl does.
    let strict = format!(
        r#"cat >request && openssl req -in request -noout -text | grep -q prime256v1 &&
        printf '{{"cert":"%s"}}' "$({} <request | awk '{{ printf "%s\\n", $0 }}')""#,
        ca_program("stranger")
    );
    renew(&rig, &strict).assert_failed(1, "rolled back: it does not reach the broker");
    let finished =
        renew(&rig, &format!("test $AMPGATE_GATEWAY = home && {}", ca_program("vendor")));
    assert_says(&finished.stdout.join("\n"), &["succeeded: the certificate is valid until"], &[]);
    rig.broker.process.logged("u'home'");

    gateway.stop();
    rig.tool("rm factory.pem factory.key");
    let _gateway = rig.site.start();
    rig.broker.process.logged("u'home'");
    assert_eq!(rig.site.ask("check", &["--no-estimate"]).code, Some(0));
    rig.broker.publish(&format!("{JOB}/end"), b"");
    let publishes =
        std::iter::repeat_with(|| everything.next()).take_while(|it| !it.topic.ends_with("end"));
    let all: String =
        publishes.map(|it| String::from_utf8_lossy(&it.payload).into_owned()).collect();
    assert_says(&all, &["CERTIFICATE REQUEST"], &["PRIVATE KEY"]);
}

#[test]
fn a_gateway_asks_by_itself_in_its_certificates_last_third_or_to_enrol() {
    let this_year = jiff::Timestamp::now().to_string()[..4].parse::<i32>().unwrap();
    for (last_year, manage, why) in
        [(this_year + 1, "", "to renew"), (2999, "enrol = true", "to enrol")]
    {
        let mut rig = rig(last_year, manage);
        let mut results = rig.broker.tap("ampgate/home/job/result");
        let _gateway = rig.start();
        assert_has(
            &super::next_result(&mut results),
            &json!({"state": "requested", "detail": why}),
        );
        // Its result takes the place of the retained request.
        rig.succeed(&["status"]);
        let mut watcher = rig.begin(&[
            "--json",
            "certificate",
            "--watch",
            "--",
            "sh",
            "-c",
            &ca_program("vendor"),
        ]);
        assert_has(
            &json(&watcher.line()),
            &json!({"gateway": "home", "kind": "certificate", "state": "succeeded"}),
        );
        rig.broker.process.logged("u'home'");
    }
}

#[test]
fn a_request_under_another_name_or_with_more_names_never_reaches_the_ca() {
    let rig = Rig::new("");
    for options in [
        "-subj /CN=other",
        "-subj /CN=home/O=admin",
        "-subj /CN=home -addext subjectAltName=DNS:other",
    ] {
        let request = rig
            .tool(&format!("openssl req -new -newkey ed25519 -noenc -keyout key {options}"))
            .stdout
            .join("\n");
        let asked = json!({"state": "requested", "request": request}).to_string();
        rig.broker.publish_with(&["-r"], "ampgate/home/job/result", asked.as_bytes());
        rig.begin(&["certificate", "--watch", "--", "touch", "reached"])
            .logged("asks for something else");
    }
    assert!(!rig.site.path("reached").exists());
}
