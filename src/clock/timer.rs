//! A timer that wakes the process once for each deadline.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::now;
use crate::model::Uptime;

/// For the loops that sleep between every two messages.
///
/// tokio's timers wake the process once or twice on the way to a deadline that is over 64 ms away.
/// This is a timer of the kernel's, which spares those wakes at the price of a descriptor.
/// Elsewhere, [`super::sleep_until`] will do.
pub struct Timer {
    descriptor: AsyncFd<OwnedFd>,
    /// The time since the boot that the kernel's timer is set to. Zero is never.
    set_to: Duration,
}

impl Timer {
    #[expect(deprecated, reason = "`AsyncFd` is sound for a descriptor that it owns")]
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Boottime, flags)?;
        let descriptor = AsyncFd::with_interest(timer, Interest::READABLE)?;
        Ok(Self { descriptor, set_to: Duration::ZERO })
    }

    /// Sleeps until `deadline`, or for ever if there is none. The future may be dropped at any time.
    pub async fn sleep_until(&mut self, deadline: Option<Uptime>) -> io::Result<()> {
        let Some(deadline) = deadline else {
            self.set(Duration::ZERO)?;
            return std::future::pending().await;
        };
        if deadline <= now() {
            tokio::task::yield_now().await;
            return Ok(());
        }
        // With whole milliseconds, a busy loop seldom has to set it anew.
        self.set(Duration::from_millis(deadline.as_millis() as u64 + 1))?;
        // It may still be ready from an earlier deadline.
        while now() < deadline {
            self.descriptor.readable().await?.clear_ready();
        }
        Ok(())
    }

    fn set(&mut self, time: Duration) -> io::Result<()> {
        if time != self.set_to {
            let it_value = Timespec::try_from(time).map_err(io::Error::other)?;
            let once = Itimerspec { it_value, it_interval: Timespec::default() };
            timerfd_settime(&self.descriptor, TimerfdTimerFlags::ABSTIME, &once)?;
            self.set_to = time;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_sleep_never_ends_early_whatever_sleep_was_dropped_before_it() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut timer = Timer::new().unwrap();
            let after = |ms| now() + Duration::from_millis(ms);
            let never = Uptime::ZERO + Duration::MAX;
            for dropped in [None, Some(after(1)), Some(after(3_600_000)), Some(never)] {
                let _ = timer.sleep_until(dropped).now_or_never();
                tokio::time::sleep(Duration::from_millis(5)).await;
                let deadline = after(10);
                timer.sleep_until(Some(deadline)).await.unwrap();
                assert!(now() >= deadline, "after {dropped:?}");
            }
            assert!(timer.sleep_until(None).now_or_never().is_none());
            assert!(timer.sleep_until(Some(never)).now_or_never().is_none());
        });
    }
}
