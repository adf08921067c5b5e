//! The types that all other folders share. This folder imports nothing else of ours.

mod annotation;
mod backoff;
mod batch;
pub mod behaviour;
mod catalog;
mod command;
pub mod filter;
mod moment;
mod point;
mod reading;
mod report;
mod resend;
mod span;
mod time;
mod values;
pub mod varint;

pub use annotation::{Annotation, Audience, Date, SummaryMark};
pub use backoff::{Backoff, doubled, retry_pause};
pub use batch::{Batch, Message};
pub use catalog::{Catalog, CatalogHash, MessageType};
pub use command::{
    Action, Assignment, Command, CommandResult, CommandStatus, MAX_VALUES, PointValue, Schedule,
    Slot, parse_decimal,
};
pub use moment::Moment;
pub use point::{Point, PointType};
pub use reading::{Number, Reading, Value};
pub use report::{Loss, LossCause, Report, RunEnd, RunExtent, RunId, RunState, count_seqs};
pub use resend::{MAX_REQUEST_RANGES, Period, ResendRequest};
pub use span::{Span, within};
pub use time::{Anchor, MAX_UNIX_MS, Uptime, earliest, parse_duration};
pub use values::{Raw, RawIter, Values};

/// Names a dead letter. It counts up, and is not used again.
pub type LetterId = u64;
