//! What each request is answered with. The paths are kept for ever.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use tokio::sync::Mutex;

use super::auth::BasicAuth;
use super::history::HistoryRoutes;
use super::response::{Response, ok, plain_text, whole, with};
use super::{HttpStatus, SnapshotSource, Sources, host};
use crate::clock;
use crate::config::Http;
use crate::model::Uptime;
use crate::status::history::Request;
use crate::status::{Status, metrics};

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The page's files, each with its path and its content type.
const FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", SCRIPT, include_str!("page/page.js")),
    ("/chart.js", SCRIPT, include_str!("page/chart.js")),
    ("/delivery.js", SCRIPT, include_str!("page/delivery.js")),
    ("/devices.js", SCRIPT, include_str!("page/devices.js")),
    ("/elements.js", SCRIPT, include_str!("page/elements.js")),
    ("/history.js", SCRIPT, include_str!("page/history.js")),
    ("/power.js", SCRIPT, include_str!("page/power.js")),
    ("/top.js", SCRIPT, include_str!("page/top.js")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

/// The page's script marks its requests with this header.
const FROM_SCRIPT: &str = "x-requested-with";
/// The time limit of a connection that may read history. A download on a slow link needs it.
const HISTORY_TIMEOUT: Duration = Duration::from_mins(5);

/// After a snapshot, the next waits this many times as long as it took. So however many are asked
/// for, they take a tenth of the thread.
const PAUSE_FACTOR: u32 = 9;

/// Answers requests: checks the password or the host, and then serves a file or a snapshot.
pub struct Routes {
    source: SnapshotSource,
    history: HistoryRoutes,
    auth: Option<BasicAuth>,
    hosts: Vec<String>,
    next_snapshot: Mutex<Uptime>,
    counts: Rc<RefCell<HttpStatus>>,
}

impl Routes {
    pub fn new(config: &Http, sources: Sources, counts: Rc<RefCell<HttpStatus>>) -> Self {
        let (auth, hosts) = (config.password.clone().map(BasicAuth::new), config.hosts.clone());
        let (source, history) = (sources.snapshot, HistoryRoutes::new(sources.archive));
        Self { source, history, auth, hosts, next_snapshot: Mutex::default(), counts }
    }

    /// `deadline` is the connection's, and is put off for a request that needs longer.
    pub async fn answer(&self, request: &Parts, peer: IpAddr, deadline: &Cell<Uptime>) -> Response {
        self.counts.borrow_mut().requests += 1;
        if ![Method::GET, Method::HEAD].contains(&request.method) {
            let response = plain_text(StatusCode::METHOD_NOT_ALLOWED, "This page is read-only.\n");
            return with(response, header::ALLOW, "GET, HEAD");
        }
        let path = request.uri.path();
        // It tells one bit, to updaters and load balancers that have no password.
        if path == "/healthz" {
            return self.snapshot(health).await;
        }
        if let Some(refusal) = self.refusal(request, peer).await {
            return refusal;
        }
        match (path, FILES.iter().find(|(known, ..)| *known == path)) {
            ("/status.json", _) => self.snapshot(json).await,
            ("/metrics", _) => {
                self.snapshot(|status| ok(metrics::CONTENT_TYPE, whole(metrics::render(status))))
                    .await
            }
            ("/history.json" | "/history.csv", _) => {
                deadline.set(clock::now() + HISTORY_TIMEOUT);
                match Request::parse(request.uri.query().unwrap_or_default()) {
                    Ok(request) if path == "/history.csv" => self.history.download(request).await,
                    Ok(request) => self.history.chart(request).await,
                    Err(why) => plain_text(StatusCode::BAD_REQUEST, why + "\n"),
                }
            }
            (_, Some(&(_, kind, text))) => ok(kind, whole(text)),
            (_, None) => {
                plain_text(StatusCode::NOT_FOUND, "Try /, /status.json, /metrics or /healthz.\n")
            }
        }
    }

    /// The response to a request that may not see the status, or `None` if it may.
    async fn refusal(&self, request: &Parts, peer: IpAddr) -> Option<Response> {
        let header = |name| request.headers.get(name).map(HeaderValue::as_bytes);
        let Some(auth) = &self.auth else {
            // A browser always names the host, so a request without one is no DNS rebinding.
            if header(header::HOST).is_none_or(|name| host::is_ours(name, &self.hosts)) {
                return None;
            }
            self.counts.borrow_mut().refused += 1;
            return Some(plain_text(
                StatusCode::FORBIDDEN,
                "Use the gateway's IP address, or add this name to `hosts` in [http].\n",
            ));
        };
        if let Some(authorization) = header(header::AUTHORIZATION) {
            if auth.accepts(authorization, peer).await {
                return None;
            }
            self.counts.borrow_mut().refused += 1;
            // A challenge would make the browser hide the refusal from the page, behind a prompt.
            if request.headers.contains_key(FROM_SCRIPT) {
                return Some(plain_text(StatusCode::UNAUTHORIZED, "The password is wrong.\n"));
            }
        }
        let response =
            plain_text(StatusCode::UNAUTHORIZED, "Give the password, with any user name.\n");
        Some(with(response, header::WWW_AUTHENTICATE, r#"Basic realm="ampgate", charset="UTF-8""#))
    }

    async fn snapshot(&self, render: fn(&Status) -> Response) -> Response {
        let mut next = self.next_snapshot.lock().await;
        clock::sleep_until(Some(*next)).await;
        let began = clock::now();
        let response = render(&(self.source)());
        let ended = clock::now();
        *next = ended + ((ended - began) * PAUSE_FACTOR).min(super::CONNECTION_TIMEOUT / 10);
        response
    }
}

fn health(status: &Status) -> Response {
    if status.faults.is_empty() {
        plain_text(StatusCode::OK, "ok\n")
    } else {
        plain_text(StatusCode::SERVICE_UNAVAILABLE, "failing; `ampgate status` says why\n")
    }
}

fn json(status: &Status) -> Response {
    match serde_json::to_vec(status) {
        Ok(json) => ok("application/json", whole(json)),
        Err(_) => plain_text(StatusCode::INTERNAL_SERVER_ERROR, "The status cannot be written.\n"),
    }
}
