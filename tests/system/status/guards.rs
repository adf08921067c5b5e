//! Who is let in, and who is cut off.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Gateway, HTTP};
use crate::support::{BOARD, PATIENCE, Site, alarm, ampgate, connected, curl, json, self_signed};

/// All that comes until the gateway hangs up.
fn rest(mut stream: &TcpStream) -> String {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8(bytes).unwrap()
}

#[test]
fn a_password_guards_all_but_the_health_check() {
    let site = Site::new("", "");
    let (certificate, key) = self_signed(&"127.0.0.1");
    let certificate = site.save("cert.pem", certificate);
    site.save("key.pem", key);
    let typed = File::open(site.save("typed", "pä:ss")).unwrap();
    let hash = String::from_utf8(ampgate(&["hash-password"]).stdin(typed).output().unwrap().stdout)
        .unwrap();
    let keys =
        format!("password_hash = '{}'\ncert_file = 'cert.pem'\nkey_file = 'key.pem'", hash.trim());
    site.configure_alone(&format!("{HTTP}{keys}"));
    let gateway = Gateway::start(&site);
    let get = |path: &str, args: &[&str]| {
        let url = format!("https://{}{path}", gateway.http);
        curl(&url, &[&["--cacert", &certificate], args].concat())
    };

    for path in ["/", "/status.json", "/metrics", "/history.json", "/history.csv", "/absent"] {
        let page = get(path, &[]);
        assert!(page.code == 401 && page.head.contains("www-authenticate: basic"), "{path}");
    }
    assert_eq!(get("/healthz", &[]).body, "ok\n");
    assert_eq!(get("/metrics", &["--user", "anyone:pä:ss"]).code, 200);
    assert_eq!(get("/metrics", &["--user", "anyone:pä"]).code, 401);
    assert_eq!(json(&get("/status.json", &["--user", ":pä:ss"]).body)["http"]["refused"], 1);
}

#[test]
fn an_open_page_is_read_only_and_answers_to_no_strangers_name() {
    let site = Site::new("", "");
    site.configure_alone(&format!("{HTTP}hosts = ['ESS.example.com']"));
    let gateway = Gateway::start(&site);
    for (path, args, code) in [
        ("/status.json", ["--header", "Host: rebound.example.com:8080"], 403),
        ("/status.json", ["--header", "Host: ess.example.com"], 200),
        ("/status.json", ["--header", "Host: localhost:8080"], 200),
        ("/status.json", ["--data", "{}"], 405),
        ("/metrics?a=b", ["--head", "--http1.0"], 200),
        ("/../ampgate.toml", ["--path-as-is", "--get"], 404),
    ] {
        let page = curl(&gateway.url(path), &args);
        assert_eq!(page.code, code, "{path} {args:?}");
        assert!(page.head.contains("content-security-policy: default-src 'none'"));
    }
}

#[test]
fn slow_huge_and_numerous_requests_are_cut_off_while_telemetry_flows() {
    let (_broker, mut sub, site) = connected(&format!("{HTTP}{BOARD}"));
    let gateway = Gateway::start(&site);
    gateway.status_when(|it| it["buses"][0]["port"].is_string());
    let send = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(gateway.http).unwrap();
        // It may hang up before we are done.
        let _ = stream.write_all(bytes);
        stream
    };

    let huge = format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(1 << 20));
    assert!(!rest(&send(huge.as_bytes())).contains("200 OK"));
    assert!(rest(&send(b"\x16\x03\x01\0\r\n\r\n")).starts_with("HTTP/1.1 400"));

    let slow: Vec<TcpStream> = (0..100).map(|_| send(b"GET /metrics HTTP/1.1\r\nX: ")).collect();
    site.line.write(&alarm(7));
    assert_eq!(sub.next()["value"], 7);
    // With 32 places, all but 31 of them made room for this one.
    let status = gateway.status_when(|_| true);
    assert!(status["http"]["cut_off"].as_u64() >= Some(100 - 31), "{}", status["http"]);
    assert!(slow.iter().all(|stream| rest(stream).is_empty()));
    gateway.status_when(|it| it["http"]["cut_off"] == 102);
    gateway.process.stop();
}
