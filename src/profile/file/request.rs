//! A message's `request`.

use toml::Spanned;

use super::schema::RequestTable;
use crate::profile::mixed::Mixed;
use crate::profile::{Protocol, Request};
use crate::source::{ConfigError, Source};

const MAX_BYTES: usize = 256;

pub fn resolve(
    written: &Spanned<Mixed<RequestTable>>,
    protocol: &Protocol,
    source: &Source,
) -> Result<Request, ConfigError> {
    request(written.get_ref(), protocol).map_err(|why| source.error(written, why))
}

fn request(written: &Mixed<RequestTable>, protocol: &Protocol) -> Result<Request, String> {
    let checked = |bytes: &[u8]| match bytes.len() {
        1..=MAX_BYTES => Ok(bytes.to_vec()),
        _ => Err(format!("a request has 1 to {MAX_BYTES} bytes")),
    };
    match (written, protocol) {
        (Mixed::Table(RequestTable { id: None, data, remote: true }), Protocol::Can(_))
            if data.0.is_empty() =>
        {
            Ok(Request::Remote)
        }
        (
            Mixed::Table(RequestTable { id, data, remote: false }),
            Protocol::Can(_) | Protocol::Frame(_),
        ) => {
            let (max_id, max_bytes) = protocol.spec().sendable.unwrap_or_default();
            if id.is_some_and(|id| id > max_id) || data.0.len() > max_bytes {
                return Err(format!(
                    "a request has an id of at most {max_id:#X}, and at most {max_bytes} bytes of data"
                ));
            }
            Ok(Request::Frame { id: *id, payload: data.0.clone() })
        }
        (_, Protocol::Can(_)) => {
            Err("a request is like { id = 0x4200, data = [0] }, or { remote = true }".into())
        }
        (Mixed::Text(text), Protocol::Line(format)) => {
            if text.contains(['\r', '\n']) {
                return Err(
                    "the gateway adds the sync, the checksum and the terminator to a text; \
                            a list of bytes is sent as it is"
                        .into(),
                );
            }
            let mut payload = Vec::new();
            format.to_payload(&checked(text.as_bytes())?, &mut payload);
            Ok(Request::Frame { id: None, payload })
        }
        (Mixed::Text(text), _) => checked(text.as_bytes()).map(Request::Bytes),
        (Mixed::Bytes(bytes), _) => checked(bytes).map(Request::Bytes),
        (_, Protocol::Line(_)) => Err("a request is a line's text, or a list of bytes".into()),
        _ => Err("a request is like { id = 0x10, data = [0] }, or a list of bytes".into()),
    }
}
