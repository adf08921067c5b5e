//! The text that `candump` prints, plain or as a log (`-L`).

use std::time::Duration;

use super::{CanFrame, MAX_EXTENDED_ID};
use crate::field::hex;

/// Earlier stamps count from the start of the log or of the machine, not from 1970.
const YEAR_2000: Duration = Duration::from_hours(262_968);

#[derive(Debug, PartialEq, Eq)]
pub struct Logged {
    pub since_1970: Option<Duration>,
    pub frame: CanFrame,
}

/// `Ok(None)` for a line that holds no data frame: a blank, a comment, a remote or error frame.
pub fn parse_line(line: &str) -> Result<Option<Logged>, &'static str> {
    const NOT_CANDUMP: &str = "expected candump's `can0 351 [2] 48 02` or `(1.5) can0 351#4802`";
    let mut line = line.trim();
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let mut since_1970 = None;
    if let Some((stamp, rest)) = line.strip_prefix('(').and_then(|line| line.split_once(')')) {
        since_1970 = humantime::parse_duration(&format!("{}s", stamp.trim()))
            .ok()
            .filter(|&time| time >= YEAR_2000);
        line = rest;
    }
    let words: Vec<&str> = line.split_whitespace().collect();
    let (id, digits) = if let Some((id, data)) =
        words.iter().take(2).find_map(|word| word.split_once('#'))
    {
        // CAN FD has a second # and a digit of flags.
        let data =
            data.strip_prefix('#').map_or(Some(data), |data| data.get(1..)).ok_or(NOT_CANDUMP)?;
        if data.starts_with(['R', 'r']) {
            return Ok(None);
        }
        (id, data.to_owned())
    } else {
        let at = words
            .iter()
            .position(|word| word.starts_with('['))
            .filter(|&at| at > 0)
            .ok_or(NOT_CANDUMP)?;
        if words.get(at + 1) == Some(&"remote") {
            return Ok(None);
        }
        let length: usize = words[at].trim_matches(['[', ']']).parse().map_err(|_| NOT_CANDUMP)?;
        let bytes = words[at + 1..]
            .get(..length)
            .ok_or("the frame has fewer bytes than its length says")?;
        (words[at - 1], bytes.concat())
    };
    let id = hex::number(id.as_bytes()).ok_or("the id is not a hex number")?;
    if digits.len() > 2 * 64 {
        return Err("the frame has more than 64 bytes");
    }
    let data = hex::bytes(digits.as_bytes())
        .collect::<Option<_>>()
        .ok_or("the data is not pairs of hex digits")?;
    Ok((id <= MAX_EXTENDED_ID).then_some(Logged { since_1970, frame: CanFrame { id, data } }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_the_same_frame() {
        for (line, micros) in [
            ("  can0  35A   [2]  48 0F", None),
            ("can0\t35a\t[2]\t48 0f   'H.'\r", None),
            (" (000.000123)  can0  RX - -  35A   [2]  48 0F", None),
            ("(1788287635.872058) can0 35A#480F R", Some(1_788_287_635_872_058)),
            ("(5.0) can0 35A##1480F", None),
        ] {
            let frame = CanFrame { id: 0x35A, data: [0x48, 0x0F].into() };
            assert_eq!(
                parse_line(line),
                Ok(Some(Logged { since_1970: micros.map(Duration::from_micros), frame }))
            );
        }
    }

    #[test]
    fn lines_without_data_are_passed_over_and_broken_ones_refused() {
        for line in [
            "",
            "# note",
            "(1.0) can0 123#R",
            "can0 123 [2] remote request",
            "(1.0) can0 20000004#0000",
        ] {
            assert_eq!(parse_line(line), Ok(None), "{line}");
        }
        for line in ["hello", "can0 351 [8] 48 02", "can0 351#480", "can0 35G#48", "[1] 00"] {
            assert!(parse_line(line).is_err(), "{line}");
        }
    }
}
