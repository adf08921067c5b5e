//! `http`: one POST on a connection of its own. Redirects are not followed.

use std::error::Error;
use std::io;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::{Output, reason, timed_out};
use crate::config::consumer::Webhook;
use crate::consumers::attempt::{Attempt, Outcome, Unavailable};
use crate::consumers::redact::{Redacted, is_in_word};
use crate::net::Stream;
use crate::wire::Payload;

const MAX_HEAD_BYTES: usize = 32 << 10;
/// A refusal's body explains it, but is not worth a long wait.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(1);
/// Only this much of a refusal's body is looked at.
const EXPLANATION_BYTES: usize = 1024;

type Failure = Box<dyn Error>;

/// Posts the payload once. The response's status decides the outcome.
pub async fn post(webhook: &Webhook, attempt: &Attempt) -> Outcome {
    let body = super::body(attempt).await;
    let deadline = Instant::now() + attempt.consumer.timeout;
    let stream = match timeout_at(deadline, connect(webhook)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) => return unavailable(Unavailable::Unreachable, webhook, &error),
        Err(_) => {
            let why = format!("{webhook}: connecting {}", timed_out(attempt));
            return Outcome::Unavailable(Unavailable::Unreachable, why);
        }
    };
    let request = request(webhook, attempt, body);
    match exchange(stream, request, attempt.consumer.passes_output(), deadline).await {
        Ok((head, output)) => outcome_of(&head, output, attempt),
        Err(error) if error.is::<tokio::time::error::Elapsed>() => {
            Outcome::Unavailable(Unavailable::Silent, timed_out(attempt))
        }
        // In TLS 1.3, a server refuses our certificate only after the handshake.
        Err(error) if crate::tls::cause(&*error).is_some() => {
            unavailable(Unavailable::Unreachable, webhook, &*error)
        }
        Err(error) => unavailable(Unavailable::Silent, webhook, &*error),
    }
}

fn unavailable(absence: Unavailable, webhook: &Webhook, error: &(dyn Error + 'static)) -> Outcome {
    let why = match crate::tls::cause(error) {
        Some(error) => crate::tls::explain(error, crate::tls::Peer::Server),
        None => error.source().unwrap_or(error).to_string(),
    };
    Outcome::Unavailable(absence, format!("{webhook}: {why}"))
}

async fn connect(webhook: &Webhook) -> io::Result<Box<dyn Stream>> {
    let tls = webhook.tls.as_ref().map(|tls| tls.get().map_err(io::Error::other)).transpose()?;
    let stream = TcpStream::connect((webhook.host.as_str(), webhook.port)).await?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(Box::new(stream)) };
    let name = ServerName::try_from(webhook.host.clone()).map_err(io::Error::other)?;
    Ok(Box::new(tokio_rustls::TlsConnector::from(tls).connect(name, stream).await?))
}

fn request(webhook: &Webhook, attempt: &Attempt, body: Bytes) -> Request<Full<Bytes>> {
    let is_json = matches!(attempt.payload, Payload::Readings(..))
        || serde_json::from_slice::<serde::de::IgnoredAny>(&body).is_ok();
    let content_type = if is_json {
        "application/json"
    } else if str::from_utf8(&body).is_ok() {
        "text/plain; charset=utf-8"
    } else {
        "application/octet-stream"
    };
    let length = body.len().to_string();
    let mut request = Request::new(Full::new(body));
    *request.method_mut() = hyper::Method::POST;
    *request.uri_mut() = webhook.target.expose().parse().unwrap_or_default();
    request.headers_mut().clone_from(webhook.headers.expose());
    for (name, value) in [
        ("host", webhook.authority.as_str()),
        ("user-agent", concat!("ampgate/", env!("CARGO_PKG_VERSION"))),
        ("content-type", content_type),
        ("content-length", &length),
        ("idempotency-key", &attempt.key),
        ("connection", "close"),
    ] {
        if let Ok(value) = HeaderValue::from_str(value) {
            request.headers_mut().entry(name).or_insert(value);
        }
    }
    request
}

async fn exchange(
    stream: Box<dyn Stream>,
    request: Request<Full<Bytes>>,
    needs_body: bool,
    deadline: Instant,
) -> Result<(Parts, Output), Failure> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).title_case_headers(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    let communicate = async move {
        let (head, mut body) =
            timeout_at(deadline, sender.send_request(request)).await??.into_parts();
        let mut output = Output::default();
        let read = async {
            while !output.is_cut
                && let Some(frame) = body.frame().await
            {
                output.push(frame?.data_ref().map_or(&[], |data| data));
            }
            hyper::Result::Ok(())
        };
        if !head.status.is_success() {
            let _ = timeout_at(deadline.min(Instant::now() + EXPLANATION_TIMEOUT), read).await;
        } else if needs_body {
            timeout_at(deadline, read).await??;
        }
        Ok((head, output))
    };
    // The connection's own failure shows in the response.
    let drive = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = communicate => outcome,
        outcome = drive => outcome,
    }
}

fn explanation(body: &[u8], attempt: &Attempt) -> Redacted {
    let mut start = body;
    if body.len() > EXPLANATION_BYTES {
        let last_gap = body[..EXPLANATION_BYTES].iter().rposition(|&byte| !is_in_word(byte));
        start = &body[..last_gap.unwrap_or(0)];
    }
    Redacted::new(start, &attempt.consumer.secrets())
}

fn outcome_of(head: &Parts, output: Output, attempt: &Attempt) -> Outcome {
    let why = || reason(format_args!("HTTP {}", head.status), &explanation(&output.bytes, attempt));
    match (head.status.as_u16(), retry_after(&head.headers, SystemTime::now())) {
        (200..300, _) => output.into_done(attempt),
        (429, asked) | (408 | 502..=504, asked @ Some(_)) => {
            Outcome::Unavailable(Unavailable::Overloaded(asked), why())
        }
        (408 | 502..=504, None) => Outcome::Unavailable(Unavailable::Busy, why()),
        (400..500, _) => Outcome::Refused(why()),
        _ => Outcome::Failed(why()),
    }
}

/// The pause that a `Retry-After` header asks for (RFC 9110, 10.2.3), in seconds or as a date.
/// A date is measured from the server's own clock, because ours may be wrong.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let asked = text(header::RETRY_AFTER)?.parse().ok().map(Duration::from_secs).or_else(|| {
        let now = date(header::DATE).unwrap_or(now);
        Some(date(header::RETRY_AFTER)?.duration_since(now).unwrap_or_default())
    })?;
    Some(asked.clamp(Duration::from_secs(1), Duration::from_hours(24)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_by_the_servers_clock_within_a_second_and_a_day() {
        for (value, seconds) in [
            ("120", Some(120)),
            ("0", Some(1)),
            ("99999999999", Some(86_400)),
            ("Sun, 01 Mar 2026 12:05:00 GMT", Some(300)),
            ("Sun, 01 Mar 2026 11:00:00 GMT", Some(1)),
            ("-5", None),
            ("soon", None),
        ] {
            let pairs =
                [(header::RETRY_AFTER, value), (header::DATE, "Sun, 01 Mar 2026 12:00:00 GMT")];
            let headers = pairs.map(|(name, value)| (name, HeaderValue::from_static(value)));
            let asked = retry_after(&headers.into_iter().collect(), SystemTime::UNIX_EPOCH);
            assert_eq!(asked.map(|asked| asked.as_secs()), seconds, "{value}");
        }
    }
}
