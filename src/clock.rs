//! The kernel's clocks. Only drivers call this; logic takes `now`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use crate::model::{Anchor, Uptime};

/// Counts through a suspend too, and is the same for every process of one boot.
pub fn now() -> Uptime {
    let time = clock_gettime(ClockId::Boottime);
    Uptime::ZERO + Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sleeps for ever if there is no deadline.
pub async fn sleep_until(deadline: Option<Uptime>) {
    match deadline.map(|deadline| deadline - now()) {
        // tokio would round up to its next millisecond.
        Some(Duration::ZERO) => tokio::task::yield_now().await,
        Some(pause) => tokio::time::sleep(pause).await,
        None => std::future::pending().await,
    }
}

/// What the wall clock says now. `None` if the process was held up between reading the two clocks.
#[expect(clippy::disallowed_methods, reason = "the driver for the wall clock")]
pub fn anchor(always_trusted: bool) -> Option<Anchor> {
    // Asked first: a clock that is set right after this must not vouch for the time before.
    let trusted = always_trusted || is_synchronised();
    let before = now();
    let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let boot_unix_ms = unix.as_millis() as i64 - before.as_millis();
    (now() - before < Duration::from_millis(2)).then_some(Anchor { boot_unix_ms, trusted })
}

#[expect(unsafe_code, reason = "no crate of ours wraps adjtimex")]
fn is_synchronised() -> bool {
    // SAFETY: `timex` is plain integers, for which zero is valid, and the call writes only to it.
    // With no mode bits set it changes nothing.
    let state = unsafe { libc::adjtimex(&mut std::mem::zeroed()) };
    state >= 0 && state != libc::TIME_ERROR
}

/// Tells this boot from all others. If the kernel does not say, no other run shares it.
#[expect(clippy::disallowed_methods, reason = "the driver for the kernel's clocks")]
pub fn boot_id() -> std::io::Result<Vec<u8>> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let id = u128::from_str_radix(&text.trim().replace('-', ""), 16)
        .or_else(|_| random().map(u128::from))?;
    Ok(id.to_be_bytes().into())
}

/// 64 bits that no other run will have, even on a board that boots the same way each time.
pub fn random() -> std::io::Result<u64> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    bytes
        .map(|bytes| u64::from_le_bytes(bytes.expose()))
        .map_err(|_| std::io::Error::other("the kernel gives no random bytes"))
}
