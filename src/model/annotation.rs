//! What sets a summary, or a copy of a shared device's message, apart from an ordinary message.
//!
//! An annotation is packed after the value of the message's last point. So it goes through the lists
//! and the spool with the values, survives a crash with them, and costs other messages nothing.

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{Raw, RawIter, RunId, Values};

/// The last value of an annotation. Few other messages end with its bytes, so few need be unpacked.
const MARK: &str = "+";

const FOR_CONSUMERS: i64 = 1;
const FOR_UPSTREAM: i64 = 2;
const HAS_DATE: i64 = 4;
const IS_TRUSTED: i64 = 8;

/// Who gets a message's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audience {
    #[default]
    All,
    /// Another gateway delivers it upstream. Ours goes there with no values, so that its number
    /// leaves no gap.
    Consumers,
    /// The gateway that was to deliver it upstream has failed to. Our consumers have it already,
    /// under another number. Or a report filter has held it back from them, and it is summarized.
    Upstream,
}

/// A time on the calendar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Date {
    pub unix_ms: i64,
    pub trusted: bool,
}

impl Date {
    pub fn to_system_time(self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.unix_ms as u64)
    }
}

/// The default is an ordinary message, which has no annotation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Annotation {
    pub audience: Audience,
    /// When an earlier run heard it, or the time that a program gave it. The clock of the run that
    /// numbers it cannot tell that.
    pub date: Option<Date>,
}

impl Annotation {
    /// The values of a message that has `width` points, followed by this annotation.
    pub fn append_to(self, values: &Values, width: usize) -> Values {
        let points = values.iter().chain(std::iter::repeat(Raw::Absent)).take(width);
        points.chain(self.head()).chain([Raw::Text(MARK)]).collect()
    }

    fn head(self) -> [Raw<'static>; 2] {
        let mut flags = match self.audience {
            Audience::All => 0,
            Audience::Consumers => FOR_CONSUMERS,
            Audience::Upstream => FOR_UPSTREAM,
        };
        if let Some(date) = self.date {
            flags |= HAS_DATE | if date.trusted { IS_TRUSTED } else { 0 };
        }
        [flags, self.date.map_or(0, |date| date.unix_ms)].map(Raw::Integer)
    }

    /// Finds the annotation in the packed values of a message that has `width` points.
    pub fn read(packed: &[u8], width: usize) -> Self {
        if !packed.ends_with(MARK.as_bytes()) {
            return Self::default();
        }
        let mut rest = RawIter::new(packed).skip(width);
        let (Some(Raw::Integer(flags)), Some(Raw::Integer(unix_ms))) = (rest.next(), rest.next())
        else {
            return Self::default();
        };
        let audience = match flags & (FOR_CONSUMERS | FOR_UPSTREAM) {
            FOR_CONSUMERS => Audience::Consumers,
            FOR_UPSTREAM => Audience::Upstream,
            _ => Audience::All,
        };
        let date = Date {
            unix_ms: unix_ms.clamp(0, super::MAX_UNIX_MS),
            trusted: flags & IS_TRUSTED != 0,
        };
        Self { audience, date: (flags & HAS_DATE != 0).then_some(date) }
    }
}

/// What a summary covers. It is the rest of the summary's annotation, so it is on the flash exactly
/// when the summary is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SummaryMark {
    /// The run of the last message in the window.
    pub run: RunId,
    pub last_seq: u64,
    /// The window. It is empty if the clock was not trusted.
    pub unix_ms: Range<i64>,
}

impl SummaryMark {
    /// Appends an annotation with this mark to the values of all of a summary's points.
    pub fn append_to(&self, values: &mut Values, date: Option<Date>) {
        let own = [self.run.0 as i64, self.last_seq as i64, self.unix_ms.start, self.unix_ms.end];
        let head = Annotation { audience: Audience::All, date }.head();
        for raw in head.into_iter().chain(own.map(Raw::Integer)).chain([Raw::Text(MARK)]) {
            values.push(raw);
        }
    }

    /// `None` unless these are the packed values of a summary that has `width` points.
    pub fn read(packed: &[u8], width: usize) -> Option<Self> {
        if !packed.ends_with(MARK.as_bytes()) {
            return None;
        }
        let mut rest = RawIter::new(packed).skip(width + Annotation::default().head().len());
        let mut next = || if let Raw::Integer(value) = rest.next()? { Some(value) } else { None };
        Some(Self {
            run: RunId(next()? as u64),
            last_seq: next()? as u64,
            unix_ms: next()?..next()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_annotation_is_read_back_and_values_that_look_like_one_are_not_one() {
        let lookalike = Values::from_iter([Raw::Integer(1), Raw::Integer(0), Raw::Text(MARK)]);
        assert_eq!(Annotation::read(lookalike.as_bytes(), 3), Annotation::default());
        let dates = [true, false].map(|trusted| Some(Date { unix_ms: 7, trusted }));
        for audience in [Audience::All, Audience::Consumers, Audience::Upstream] {
            for date in dates.into_iter().chain([None]) {
                let annotation = Annotation { audience, date };
                let values = annotation.append_to(&lookalike, 4);
                assert_eq!(Annotation::read(values.as_bytes(), 4), annotation);
                assert!(values.iter().take(3).eq(lookalike.iter()));
            }
        }
    }
}
