//! An input is the query string of a request for history.

use super::{Reached, Target};
use crate::history::series::Axis;
use crate::status::history::Request;

/// What the status page, or anyone who can reach it, asks of the history.
pub const HISTORY_REQUEST: Target = Target { run, seeds, heap_mib: 16 };

fn run(input: &[u8]) -> Reached {
    let Ok(Request { unix_ms, .. }) = Request::parse(&String::from_utf8_lossy(input)) else {
        return false;
    };
    // The period bounds the work, and the steps bound the memory.
    assert!(unix_ms.start >= 0 && unix_ms.end - unix_ms.start <= 25 * 3_600_000, "{unix_ms:?}");
    assert!((1..=720).contains(&Axis::new(unix_ms).steps()));
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let queries = [
        "from=0&to=1",
        "from=1772323200&to=1772413200&device=inverter&point=soc",
        "point=W&message=103&device=z%C3%A4hler&to=%37&from=6",
    ];
    queries.map(Vec::from).into()
}
