//! Makes responses, each with the headers that guard the page.

use std::io;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::header::{self, HeaderName, HeaderValue};

type Body = BoxBody<Bytes, io::Error>;
pub type Response = hyper::Response<Body>;

const TEXT: &str = "text/plain; charset=utf-8";

/// The page may load only its own files, and the browser refuses to make markup of any string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

/// A body that is all there.
pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(io::Error::other).boxed()
}

pub fn plain_text(code: StatusCode, text: impl Into<Bytes>) -> Response {
    let mut response = ok(TEXT, whole(text));
    *response.status_mut() = code;
    response
}

pub fn ok(content_type: &'static str, body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let response = Response::new(body);
    headers.into_iter().fold(response, |response, (name, value)| with(response, name, value))
}

pub fn with(mut response: Response, name: HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
