//! What the query string of a request for history asks for.

use std::ops::Range;

use percent_encoding::percent_decode_str;

use crate::model::MAX_UNIX_MS;

/// The longest period, which bounds the work. A day has 25 hours when summer time ends.
const MAX_HOURS: i64 = 25;

/// A period, and perhaps one point.
#[derive(Debug, PartialEq)]
pub struct Request {
    pub unix_ms: Range<i64>,
    pub subject: Option<Subject>,
}

/// A point of a device.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub device: String,
    /// It is needed only where several messages have a point of this name.
    pub message: Option<String>,
    pub point: String,
}

impl Subject {
    pub fn is(&self, message: &str, point: &str) -> bool {
        self.point == point && self.message.as_ref().is_none_or(|it| it == message)
    }
}

impl Request {
    /// Reads `from=…&to=…&device=…&message=…&point=…`. The error is a sentence for people.
    pub fn parse(query: &str) -> Result<Self, String> {
        let text = |key: &str| {
            let value = query.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
            value.map(|it| percent_decode_str(it).decode_utf8_lossy().into_owned())
        };
        let unix_ms = |key: &str| {
            let ms = text(key).and_then(|it| it.parse::<i64>().ok()?.checked_mul(1000));
            ms.filter(|ms| (0..=MAX_UNIX_MS).contains(ms))
                .ok_or_else(|| format!("Give `{key}` in whole seconds since 1970."))
        };
        let unix_ms = unix_ms("from")?..unix_ms("to")?;
        if !(1..=MAX_HOURS * 3_600_000).contains(&(unix_ms.end - unix_ms.start)) {
            return Err(format!("`to` must be after `from`, by at most {MAX_HOURS} hours."));
        }
        let subject = match (text("device"), text("point")) {
            (Some(device), Some(point)) => {
                Some(Subject { device, message: text("message"), point })
            }
            (None, None) => None,
            _ => return Err("Give both `device` and `point`.".to_owned()),
        };
        Ok(Self { unix_ms, subject })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_read_or_refused_with_its_cause() {
        let subject = Some(Subject { device: "zähler".into(), message: None, point: "W".into() });
        let request = Request::parse("to=3&from=1&point=W&device=z%C3%A4hler");
        assert_eq!(request, Ok(Request { unix_ms: 1000..3000, subject }));
        for (query, words) in [
            ("", "`from`"),
            ("from=-1&to=1", "`from`"),
            ("from=1&to=9223372036854775807", "`to` in whole"),
            ("from=1&to=1", "must be after"),
            ("from=0&to=90001", "25 hours"),
            ("from=1&to=2&point=W", "both"),
        ] {
            assert!(Request::parse(query).unwrap_err().contains(words), "{query}");
        }
    }
}
