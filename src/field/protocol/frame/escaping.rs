//! Byte stuffing: HDLC (RFC 1662), SLIP (RFC 1055) and COBS, and frames in hex digits.
//!
//! A profile may count the delimiter as part of the frame, by naming it first in `sync` or last in
//! the trailer. It is then not stuffed there.

use crate::field::hex;
use crate::profile::{Escape, Framing};

const HDLC_FLAG: u8 = 0x7E;
const HDLC_ESCAPE: u8 = 0x7D;
const HDLC_FLIP: u8 = 0x20;
const SLIP_END: u8 = 0xC0;
const SLIP_ESCAPE: u8 = 0xDB;
const SLIP_ESCAPED_END: u8 = 0xDC;
const SLIP_ESCAPED_ESCAPE: u8 = 0xDD;
/// A COBS block of this many bytes is not followed by a zero.
const COBS_LONGEST: usize = 254;

/// The byte that ends each frame on the line.
pub fn delimiter(framing: &Framing, escape: Escape) -> u8 {
    match escape {
        Escape::Hdlc => HDLC_FLAG,
        Escape::Slip => SLIP_END,
        Escape::Cobs => 0,
        Escape::Hex => framing.trailer.last().copied().unwrap_or_default(),
    }
}

/// Whether a frame is sent with the delimiter before it too.
pub fn opens_with_delimiter(framing: &Framing, escape: Escape) -> bool {
    matches!(escape, Escape::Hdlc | Escape::Slip)
        || framing.sync.first() == Some(&delimiter(framing, escape))
}

/// The first and the last bytes of a frame, which go on the line as they are.
fn plain_ends(framing: &Framing, escape: Escape) -> (&[u8], &[u8]) {
    if escape == Escape::Hex {
        return (&framing.sync, &framing.trailer);
    }
    let (delimiter, trailer) = ([delimiter(framing, escape)], &framing.trailer);
    let first = usize::from(framing.sync.starts_with(&delimiter));
    let last = usize::from(trailer.ends_with(&delimiter));
    (&framing.sync[..first], &trailer[trailer.len() - last..])
}

/// `frame` as it goes on the line.
pub fn wrap(framing: &Framing, frame: Vec<u8>) -> Vec<u8> {
    let Some(escape) = framing.escape else { return frame };
    let (first, last) = plain_ends(framing, escape);
    let (content, delimiter) =
        (&frame[first.len()..frame.len() - last.len()], delimiter(framing, escape));
    let mut line = match escape {
        Escape::Hdlc | Escape::Slip => vec![delimiter],
        Escape::Cobs | Escape::Hex => first.to_vec(),
    };
    match escape {
        Escape::Hex => {
            hex::put(&mut line, content);
            line.extend(&last[..last.len() - 1]);
        }
        Escape::Cobs => stuff_cobs(content, &mut line),
        Escape::Hdlc | Escape::Slip => {
            for &byte in content {
                match (escape, byte) {
                    (Escape::Hdlc, HDLC_FLAG | HDLC_ESCAPE) => {
                        line.extend([HDLC_ESCAPE, byte ^ HDLC_FLIP]);
                    }
                    (Escape::Slip, SLIP_END) => line.extend([SLIP_ESCAPE, SLIP_ESCAPED_END]),
                    (Escape::Slip, SLIP_ESCAPE) => line.extend([SLIP_ESCAPE, SLIP_ESCAPED_ESCAPE]),
                    _ => line.push(byte),
                }
            }
        }
    }
    line.push(delimiter);
    line
}

/// Puts the frame that `line` holds into the empty `frame`. `line` ends with its only delimiter,
/// apart from one that opens it. `None` if its escaping is broken.
pub fn unwrap(framing: &Framing, escape: Escape, line: &[u8], frame: &mut Vec<u8>) -> Option<()> {
    let (first, last) = plain_ends(framing, escape);
    let delimiter = [delimiter(framing, escape)];
    let content = line.strip_suffix(&delimiter)?;
    let content = content.strip_prefix(&delimiter).unwrap_or(content);
    frame.extend(first);
    match escape {
        Escape::Hex => {
            let start =
                (0..line.len()).rfind(|&at| !first.is_empty() && line[at..].starts_with(first));
            let digits = line[start.unwrap_or(0)..].strip_prefix(first)?.strip_suffix(last)?;
            for byte in hex::bytes(digits) {
                frame.push(byte?);
            }
        }
        Escape::Cobs => unstuff_cobs(content, frame)?,
        Escape::Hdlc | Escape::Slip => {
            let mut bytes = content.iter().copied();
            while let Some(byte) = bytes.next() {
                frame.push(match (escape, byte) {
                    (Escape::Hdlc, HDLC_ESCAPE) => bytes.next()? ^ HDLC_FLIP,
                    (Escape::Slip, SLIP_ESCAPE) => match bytes.next()? {
                        SLIP_ESCAPED_END => SLIP_END,
                        SLIP_ESCAPED_ESCAPE => SLIP_ESCAPE,
                        _ => return None,
                    },
                    _ => byte,
                });
            }
        }
    }
    frame.extend(last);
    Some(())
}

fn stuff_cobs(content: &[u8], line: &mut Vec<u8>) {
    for mut run in content.split(|&byte| byte == 0) {
        while let Some(block) = run.split_off(..COBS_LONGEST) {
            line.push(u8::MAX);
            line.extend(block);
        }
        line.push(run.len() as u8 + 1);
        line.extend(run);
    }
}

fn unstuff_cobs(mut content: &[u8], frame: &mut Vec<u8>) -> Option<()> {
    while let Some(&code) = content.split_off_first() {
        let block = content.split_off(..usize::from(code.checked_sub(1)?))?;
        frame.extend(block);
        if block.len() < COBS_LONGEST && !content.is_empty() {
            frame.push(0);
        }
    }
    Some(())
}
