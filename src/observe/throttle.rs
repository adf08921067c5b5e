//! Keeps a fault that repeats from filling the log.

use std::time::Duration;

use crate::model::Uptime;

const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// Allows the first event, and then one after each pause. The pauses double while events go on.
#[derive(Debug, Default)]
pub struct Throttle {
    quiet_until: Uptime,
    pause: Duration,
}

impl Throttle {
    pub fn allows(&mut self, now: Uptime) -> bool {
        if now < self.quiet_until {
            return false;
        }
        let has_calmed_down = now - self.quiet_until > self.pause;
        self.pause = if has_calmed_down {
            FIRST_PAUSE
        } else {
            (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE)
        };
        self.quiet_until = now + self.pause;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at_ms;

    #[test]
    fn a_steady_fault_is_logged_less_and_less_until_it_has_been_away() {
        let mut throttle = Throttle::default();
        let seconds = (0..200).chain(1000..1020);
        let logged: Vec<u64> =
            seconds.filter(|second| throttle.allows(at_ms(1000 * second))).collect();
        assert_eq!(logged, [0, 10, 30, 70, 150, 1000, 1010]);
    }
}
