//! The kernel's clocks. Only drivers call this; logic takes `now`.

mod timer;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};
pub use timer::Timer;

use crate::model::{Anchor, Uptime};

/// The time since the boot. It counts through a suspend too, and is the same for every process.
pub fn now() -> Uptime {
    let time = clock_gettime(ClockId::Boottime);
    Uptime::ZERO + Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The wall clock, right or not, in milliseconds since 1970.
#[expect(clippy::disallowed_methods, reason = "the driver for the wall clock")]
pub fn unix_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

/// Sleeps until `deadline`, or for ever if there is none.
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
    // SAFETY: `timex` is plain integers, for which zero is valid.
    let mut timex: libc::timex = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes only to `timex`. With no mode bits set it changes nothing.
    let state = unsafe { libc::adjtimex(&raw mut timex) };
    state >= 0 && says_synchronised(state, &timex)
}

/// Each time daemon leaves another sign in the kernel that it has set the clock.
fn says_synchronised(state: libc::c_int, timex: &libc::timex) -> bool {
    /// The kernel starts with this estimate of its error, in microseconds, and never exceeds it.
    const UNKNOWN_ERROR: libc::c_long = 16_000_000;
    // chrony gives an estimate, but clears the kernel's flag only with `rtcsync`.
    let has_estimate = timex.maxerror < UNKNOWN_ERROR;
    // busybox ntpd clears the flag and gives no estimate, so the kernel sets the flag again within
    // a second. What lasts is the offset that it has measured and the kernel is slewing away.
    let is_slewing = timex.status & libc::STA_PLL != 0 && timex.offset != 0;
    state != libc::TIME_ERROR || has_estimate || is_slewing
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

#[cfg(test)]
mod tests {
    use libc::{STA_PLL, STA_UNSYNC, TIME_ERROR, TIME_OK};

    use super::*;

    #[test]
    #[expect(unsafe_code, reason = "`timex` has private fields")]
    fn the_clock_is_trusted_under_each_time_daemon_once_it_has_an_answer() {
        for (daemon, state, status, maxerror, offset, expected) in [
            ("none", TIME_ERROR, STA_UNSYNC, 16_000_000, 0, false),
            ("ntpd at its start", TIME_ERROR, STA_PLL | STA_UNSYNC, 16_000_000, 0, false),
            ("timesyncd", TIME_OK, STA_PLL, 500, 120, true),
            ("chrony without rtcsync", TIME_ERROR, STA_UNSYNC, 17_000, 0, true),
            ("busybox at an update", TIME_OK, STA_PLL, 16_000_000, 0, true),
            ("busybox a second later", TIME_ERROR, STA_PLL | STA_UNSYNC, 16_000_000, -900, true),
        ] {
            // SAFETY: `timex` is plain integers, for which zero is valid.
            let mut timex: libc::timex = unsafe { std::mem::zeroed() };
            (timex.status, timex.maxerror, timex.offset) = (status, maxerror, offset);
            assert_eq!(says_synchronised(state, &timex), expected, "{daemon}");
        }
    }
}
