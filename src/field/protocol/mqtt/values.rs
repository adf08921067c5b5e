//! From a payload to a point's raw value.

use serde_json::Value as Json;

use crate::model::{Point, PointType, Raw};
use crate::profile::{MessageSpec, PointSpec};

const MAX_TEXT_BYTES: usize = 1024;

/// What is no JSON, such as the `ON` of ESPHome, is one text. `None` if there is nothing.
pub fn parse(payload: &[u8]) -> Option<Json> {
    let text = String::from_utf8_lossy(payload);
    let text =
        text.trim_matches(|letter: char| letter.is_whitespace() || "\0\u{FEFF}".contains(letter));
    if text.is_empty() {
        return None;
    }
    let mut document = serde_json::from_str(text);
    if document.is_err() && text.starts_with(['{', '[']) {
        document = serde_json::from_str(&null_for_bare_words(text));
    }
    Some(document.unwrap_or_else(|_| text.into()))
}

/// Firmware prints a failed measurement as `nan`, `-inf` or `ovf`, none of which is JSON. With
/// `null` in its place, it costs only its own point.
fn null_for_bare_words(mut text: &str) -> String {
    let ends_word = |letter: char| letter.is_whitespace() || "{}[],:\"".contains(letter);
    let mut repaired = String::with_capacity(text.len());
    while let Some(first) = text.chars().next() {
        let length = match first {
            '"' => quoted_length(text),
            _ if ends_word(first) => first.len_utf8(),
            _ => text.find(ends_word).unwrap_or(text.len()),
        };
        let (token, rest) = text.split_at(length);
        let is_json = ends_word(first) || serde_json::from_str::<Json>(token).is_ok();
        repaired.push_str(if is_json { token } else { "null" });
        text = rest;
    }
    repaired
}

/// The length of the JSON string that `text` starts with, its quotes included.
fn quoted_length(text: &str) -> usize {
    let mut is_escaped = false;
    for (at, byte) in text.bytes().enumerate().skip(1) {
        if byte == b'"' && !is_escaped {
            return at + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    text.len()
}

/// Whether `document` has all the values of the message's `match`.
pub fn selects(spec: &MessageSpec, document: &Json) -> bool {
    spec.selectors.iter().all(|(pointer, wanted)| match document.pointer(pointer) {
        Some(value) if wanted.is_number() => number(value) == wanted.as_f64(),
        value => value == Some(wanted),
    })
}

/// Absent if the path leads nowhere; unavailable if to something that is no such value.
pub fn read<'a>(spec: &PointSpec, document: &'a Json) -> Raw<'a> {
    let Some((path, value)) =
        spec.path.as_ref().and_then(|path| Some((path, document.pointer(&path.pointer)?)))
    else {
        return Raw::Absent;
    };
    let raw = match (spec.point.kind, value) {
        (PointType::Text, Json::String(text)) => {
            Some(Raw::Text(&text[..text.floor_char_boundary(MAX_TEXT_BYTES)]))
        }
        (PointType::Text, _) => None,
        (PointType::Boolean, _) => flag(value).map(|is_on| Raw::Integer(is_on.into())),
        _ => number(value)
            .filter(|number| !path.unavailable.contains(number))
            .and_then(|number| numeric(&spec.point, value, number)),
    };
    raw.unwrap_or(Raw::Unavailable)
}

fn flag(value: &Json) -> Option<bool> {
    let is_one_of =
        |words: [&str; 3], text: &str| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match value {
        Json::String(text) if is_one_of(["on", "true", "online"], text) => Some(true),
        Json::String(text) if is_one_of(["off", "false", "offline"], text) => Some(false),
        _ => number(value).map(|number| number != 0.0),
    }
}

fn number(value: &Json) -> Option<f64> {
    match value {
        Json::Number(number) => number.as_f64(),
        Json::String(text) => text.trim().parse().ok().filter(|number: &f64| number.is_finite()),
        Json::Bool(flag) => Some(u8::from(*flag).into()),
        _ => None,
    }
}

fn numeric(point: &Point, value: &Json, number: f64) -> Option<Raw<'static>> {
    // A counter may have more digits than a double.
    let whole = value.as_i64().or_else(|| number.to_string().parse().ok());
    match (point.kind, point.has_exponent, whole) {
        (PointType::Double, ..) => Some(Raw::Double(number)),
        (_, false, whole) => whole.map(Raw::Integer),
        (_, true, Some(whole)) => Some(Raw::Scaled(whole, 0)),
        (_, true, None) => {
            // The shortest digits that give this double, which are those that the sensor wrote.
            let text = format!("{number:e}");
            let (digits, exponent) = text.split_once('e')?;
            let decimals = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
            let exponent = exponent.parse::<i8>().ok()?.checked_sub(decimals as i8)?;
            Some(Raw::Scaled(digits.replace('.', "").parse().ok()?, exponent))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bare_word_costs_only_its_own_value() {
        let payload = br#"{"a":nan,"b":[-inf, 1e999,2.5],"c":"x\\","d":"\" nan","e":true}"#;
        let expected =
            json!({"a": null, "b": [null, null, 2.5], "c": "x\\", "d": "\" nan", "e": true});
        assert_eq!(parse(payload), Some(expected));
        assert_eq!(parse(b"[not json"), Some(json!("[not json")));
    }

    #[test]
    fn a_number_keeps_its_last_digit() {
        let point = Point { has_exponent: true, ..Point::new("p", PointType::Integer) };
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let written = (1.0 + 99_999.0 * random.f64()).to_string();
            let value = parse(written.as_bytes()).unwrap();
            let raw = numeric(&point, &value, number(&value).unwrap()).unwrap();
            assert_eq!(point.value(raw).unwrap().to_string(), written);
        }
    }
}
