//! Decides which gateways get a job next. It does no I/O.

use std::collections::{BTreeSet, VecDeque};

/// A wave of a change is at most this many times the gateways that have succeeded so far.
const GROWTH: usize = 3;

/// What has come of a job at one gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// This includes a gateway that has begun the job, and then gone silent.
    Failed,
    /// It has never answered, which says nothing about the job.
    Unanswered,
}

/// The gateways of one command, in waves.
#[derive(Debug, Default)]
pub struct Rollout {
    pub pending: VecDeque<String>,
    /// Those of the current wave that are still waited for.
    wave: BTreeSet<String>,
    largest_wave: usize,
    is_change: bool,
    max_failures: usize,
    pub succeeded: usize,
    pub failed: usize,
    pub unanswered: usize,
}

impl Rollout {
    pub fn new(
        gateways: Vec<String>,
        largest_wave: usize,
        is_change: bool,
        max_failures: usize,
    ) -> Self {
        Self { pending: gateways.into(), largest_wave, is_change, max_failures, ..Self::default() }
    }

    /// The gateways that are to get the job now.
    pub fn next_wave(&mut self) -> Vec<String> {
        let size = match self.is_change {
            _ if self.is_stopped() => 0,
            true if self.wave.is_empty() => (GROWTH * self.succeeded).clamp(1, self.largest_wave),
            true => 0,
            // To fetch is safe, so a slow gateway holds up no other.
            false => self.largest_wave - self.wave.len(),
        };
        let wave: Vec<String> = self.pending.drain(..size.min(self.pending.len())).collect();
        self.wave.extend(wave.iter().cloned());
        wave
    }

    /// A gateway that is offline does not hold up its wave.
    pub fn pass_over(&mut self, gateway: &str) {
        self.wave.remove(gateway);
    }

    /// A gateway that has begun the job holds up the next wave, even if it was passed over.
    pub fn began(&mut self, gateway: &str) {
        if self.is_change {
            self.wave.insert(gateway.to_owned());
        }
    }

    pub fn ended(&mut self, gateway: &str, outcome: Outcome) {
        self.wave.remove(gateway);
        match outcome {
            Outcome::Succeeded => self.succeeded += 1,
            Outcome::Failed => self.failed += 1,
            Outcome::Unanswered => self.unanswered += 1,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_change && self.failed > self.max_failures
    }

    pub fn is_wave_over(&self) -> bool {
        self.wave.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of the waves over 40 gateways, each of which ends as `outcome` says for its number.
    fn waves(is_change: bool, max_failures: usize, outcome: fn(usize) -> Outcome) -> Vec<usize> {
        let gateways = (0..40).map(|number| number.to_string()).collect();
        let (mut rollout, mut sizes) =
            (Rollout::new(gateways, 20, is_change, max_failures), vec![]);
        while let wave = rollout.next_wave()
            && !wave.is_empty()
        {
            assert!(rollout.next_wave().is_empty());
            sizes.push(wave.len());
            for id in &wave {
                rollout.ended(id, outcome(id.parse().unwrap()));
            }
        }
        sizes
    }

    #[test]
    fn a_silent_gateway_holds_up_no_wave_until_it_begins() {
        let mut rollout = Rollout::new(["a", "b", "c"].map(String::from).into(), 20, true, 0);
        assert_eq!(rollout.next_wave(), ["a"]);
        rollout.pass_over("a");
        assert_eq!(rollout.next_wave(), ["b"]);
        rollout.began("a");
        rollout.ended("b", Outcome::Succeeded);
        assert!(rollout.next_wave().is_empty());
        rollout.ended("a", Outcome::Succeeded);
        assert_eq!(rollout.next_wave(), ["c"]);
    }

    #[test]
    fn waves_grow_with_the_successes_and_stop_at_a_failure() {
        let third_fails = |number| if number == 2 { Outcome::Failed } else { Outcome::Succeeded };
        let two_away = |number| if number < 2 { Outcome::Unanswered } else { Outcome::Succeeded };
        assert_eq!(waves(true, 0, |_| Outcome::Succeeded), [1, 3, 12, 20, 4]);
        assert_eq!(waves(true, 0, third_fails), [1, 3]);
        assert_eq!(waves(true, 1, third_fails), [1, 3, 9, 20, 7]);
        assert_eq!(waves(true, 0, two_away), [1, 1, 1, 3, 12, 20, 2]);
        assert_eq!(waves(false, 0, |_| Outcome::Failed), [20, 20]);
    }
}
