//! The values of one point, gathered into equal steps of time.
//!
//! A value stands until the next one, unless that is so late that the time between them is a gap.

use std::ops::Range;
use std::time::Duration;

/// A period has this many steps, so a day has one for every two minutes.
const STEPS: i64 = 720;
const LEAST_STEP_MS: i64 = 1000;
/// A pause is no gap if it is at most this many times the one before it.
const PAUSES_UNTIL_GAP: i64 = 3;
/// That holds up to this length, which is three rounds of a slow data logger.
pub const LONGEST_LEARNED_PAUSE: Duration = Duration::from_mins(16);

/// A period, and its steps.
#[derive(Clone, Debug)]
pub struct Axis {
    pub unix_ms: Range<i64>,
    pub step_ms: i64,
}

impl Axis {
    pub fn new(unix_ms: Range<i64>) -> Self {
        let step_ms = ((unix_ms.end - unix_ms.start + STEPS - 1) / STEPS).max(LEAST_STEP_MS);
        Self { unix_ms, step_ms }
    }

    pub fn steps(&self) -> usize {
        ((self.unix_ms.end - self.unix_ms.start + self.step_ms - 1) / self.step_ms) as usize
    }
}

/// What a point did during one step.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub min: f64,
    pub max: f64,
    /// The time for which it had a value.
    known_ms: f64,
    /// The integral of its positive values, in its unit times milliseconds.
    pub positive: f64,
    /// The same for the magnitude of its negative values.
    pub negative: f64,
}

impl Step {
    /// Weighted by time.
    pub fn mean(&self) -> f64 {
        (self.positive - self.negative) / self.known_ms
    }
}

/// Call [`Self::push`] for each value in the order of time, and [`Self::close`] where they end.
pub struct Series {
    axis: Axis,
    /// A step is `None` if all of it is in a gap.
    pub steps: Vec<Option<Step>>,
    /// A pause of this length is never a gap.
    hold_ms: i64,
    /// The value that stands, and since when.
    last: Option<(i64, f64)>,
    last_pause_ms: i64,
}

impl Series {
    pub fn new(axis: &Axis, hold: Duration) -> Self {
        let hold_ms = i64::try_from(hold.as_millis()).unwrap_or(i64::MAX);
        let steps = vec![None; axis.steps()];
        Self { axis: axis.clone(), steps, hold_ms, last: None, last_pause_ms: 0 }
    }

    pub fn push(&mut self, unix_ms: i64, value: f64) {
        let pause_ms = self.last.map(|(since_ms, _)| unix_ms - since_ms);
        self.close(unix_ms);
        self.last_pause_ms = pause_ms.unwrap_or(0);
        self.last = Some((unix_ms, value));
    }

    /// Ends the value that stands. Before a gap, it counts only for its own millisecond.
    pub fn close(&mut self, unix_ms: i64) {
        let Some((since_ms, value)) = self.last.take() else { return };
        let learned_ms =
            (PAUSES_UNTIL_GAP * self.last_pause_ms).min(LONGEST_LEARNED_PAUSE.as_millis() as i64);
        let is_gap = unix_ms - since_ms > self.hold_ms.max(learned_ms);
        let until_ms = if is_gap { since_ms + 1 } else { unix_ms.max(since_ms + 1) };
        self.fill(since_ms..until_ms, value);
    }

    fn fill(&mut self, unix_ms: Range<i64>, value: f64) {
        let Axis { unix_ms: period, step_ms } = &self.axis;
        let mut at_ms = unix_ms.start.max(period.start) - period.start;
        let end_ms = unix_ms.end.min(period.end) - period.start;
        while at_ms < end_ms {
            let index = at_ms / step_ms;
            let next_ms = end_ms.min((index + 1) * step_ms);
            let blank =
                Step { min: value, max: value, known_ms: 0.0, positive: 0.0, negative: 0.0 };
            let step = self.steps[index as usize].get_or_insert(blank);
            let length_ms = (next_ms - at_ms) as f64;
            (step.min, step.max) = (step.min.min(value), step.max.max(value));
            step.known_ms += length_ms;
            step.positive += value.max(0.0) * length_ms;
            step.negative += (-value).max(0.0) * length_ms;
            at_ms = next_ms;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two hours in steps of 10 s, from values at these seconds.
    fn series(hold: Duration, values: &[(i64, f64)], end: i64) -> Series {
        let mut series = Series::new(&Axis::new(0..7_200_000), hold);
        for &(second, value) in values {
            series.push(1000 * second, value);
        }
        series.close(1000 * end);
        series
    }

    fn means(series: &Series, count: usize) -> Vec<Option<f64>> {
        series.steps[..count].iter().map(|step| step.as_ref().map(Step::mean)).collect()
    }

    #[test]
    fn a_mean_is_weighted_by_time_and_each_sign_has_its_own_integral() {
        let series = series(Duration::from_secs(15), &[(-3, 100.0), (8, -300.0)], 10);
        let Step { min, max, positive, negative, .. } = series.steps[0].unwrap();
        assert_eq!(means(&series, 2), [Some(20.0), None]);
        assert_eq!(
            [min, max, positive, negative].map(|it| it as i64),
            [-300, 100, 800_000, 600_000]
        );
    }

    #[test]
    fn a_long_pause_is_a_gap_unless_the_point_is_sent_on_change() {
        let values = [(0, 1.0), (1, 1.0), (35, 2.0)];
        let polled = series(Duration::from_secs(15), &values, 60);
        assert_eq!(means(&polled, 4), [Some(1.0), None, None, Some(2.0)]);
        let on_change = series(Duration::MAX, &values, 50);
        assert_eq!(
            means(&on_change, 6),
            [Some(1.0), Some(1.0), Some(1.0), Some(1.5), Some(2.0), None]
        );
    }

    #[test]
    fn a_slow_sender_shows_its_pace_and_an_outage_does_not() {
        let known =
            |values| series(Duration::from_mins(1), values, 0).steps.iter().flatten().count();
        assert_eq!(known(&[(0, 1.0), (300, 1.0), (600, 1.0), (900, 1.0)]), 1 + 60 + 1);
        assert_eq!(known(&[(0, 1.0), (3000, 1.0), (6000, 1.0)]), 3);
    }
}
