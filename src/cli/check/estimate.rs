//! What a configuration will cost. The real protocols, pipeline and encoder are run against
//! simulated devices in virtual time, and what they would send and sync is counted.

use std::time::Duration;

use serde::Serialize;

use super::broker::{Broker, Counts};
use super::lines::{Line, lines};
use crate::config::{Budget, Config, Uplink};
use crate::daemon::Health;
use crate::field::Sink;
use crate::model::{Anchor, RunId, Uptime, earliest};
use crate::pipeline::{Pipeline, Start};

const DAY: Duration = Duration::from_hours(24);
const DAYS_A_MONTH: f64 = 30.0;
/// A budget must last through the longest month.
const MOST_DAYS_A_MONTH: f64 = 31.0;
/// Devices are discovered, and catalogs sent, before counting begins.
const WARM_UP: Duration = Duration::from_secs(20);
const SHORTEST_SAMPLE: Duration = Duration::from_mins(5);
/// After this many bytes on the buses a sample ends with its cycle, so that `check` stays quick.
const ENOUGH_BUS_BYTES: usize = 256 << 10;
/// After this many it ends at once. A cycle that is cut short makes the estimate too high.
const MAX_BUS_BYTES: usize = 4 << 20;

/// What a gateway is expected to send, and how often it will sync its flash.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cost {
    /// IP bytes, both ways.
    pub bytes_per_month: u64,
    pub publishes_per_day: u64,
    pub syncs_per_day: u64,
    pub syncs_per_day_offline: u64,
    /// The smallest budget under which nothing has to wait.
    pub least_budget_bytes: u64,
    /// `None` without a budget.
    pub fits_budget: Option<bool>,
}

/// `None` without an uplink.
pub fn estimate(config: &Config) -> Option<Cost> {
    let mut config = config.clone();
    // With its budget, the simulated gateway would hold back what does not fit.
    let budget = config.uplink.as_mut()?.budget.bytes.take();
    let uplink = config.uplink.as_ref()?;
    // The simulated gateway has nothing to tell the user.
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    let [online, offline] = [true, false].map(|is_online| sample(&config, uplink, is_online));
    log::set_max_level(level);
    let (online, offline) = (online?, offline?);

    let bytes_per_day = online.per_day(online.counts.bytes);
    let least_budget_bytes = (MOST_DAYS_A_MONTH * bytes_per_day / Budget::PACED_SHARE) as u64;
    Some(Cost {
        bytes_per_month: (DAYS_A_MONTH * bytes_per_day) as u64,
        publishes_per_day: online.per_day(online.counts.publishes).round() as u64,
        syncs_per_day: online.per_day(online.counts.syncs).round() as u64,
        syncs_per_day_offline: offline.per_day(offline.counts.syncs).round() as u64,
        least_budget_bytes,
        fits_budget: budget.map(|bytes| least_budget_bytes <= bytes),
    })
}

/// What was counted in `span` of virtual time.
struct Sample {
    span: Duration,
    counts: Counts,
}

impl Sample {
    fn per_day(&self, count: usize) -> f64 {
        count as f64 * DAY.div_duration_f64(self.span.max(Duration::from_millis(1)))
    }
}

/// The longest time for which messages are gathered. A sample is a whole number of these.
fn cycle(config: &Config, uplink: &Uplink) -> Duration {
    let longest_age = config.topics.iter().map(|topic| topic.max_age).max();
    let longest_window = config.topics.iter().filter_map(|topic| topic.summarize).max();
    let gathering = uplink.interval.max(longest_window).or(longest_age);
    gathering.unwrap_or_default().max(Duration::from_secs(1))
}

/// Long enough for a health report, and for ten of the rarest message.
fn full_span(config: &Config, uplink: &Uplink) -> Duration {
    let periods = (config.devices.iter().filter(|device| !device.is_gateway()))
        .flat_map(|device| device.profile.messages.iter().map(|message| device.period(message)));
    (10 * periods.max().unwrap_or_default())
        .max(uplink.health_interval.unwrap_or_default())
        .max(SHORTEST_SAMPLE)
}

fn sample(config: &Config, uplink: &Uplink, is_online: bool) -> Option<Sample> {
    let mut now = Uptime::ZERO + Duration::from_secs(1);
    let anchor = Anchor { boot_unix_ms: 1_800_000_000_000, trusted: true };
    let run = RunId(0x9E37_79B9_7F4A_7C15);
    let mut pipeline = Pipeline::new(config, Start { run, boot: Vec::new(), anchor, now });
    let (mut lines, mut random) = (lines(config, now), fastrand::Rng::with_seed(1));
    let mut broker = Broker::new(uplink, is_online);
    // Half a period rounds the number of reports in the sample to the nearest.
    let mut health = Health::new(config).map(|health| (now + WARM_UP + health.period / 2, health));

    let (cycle, full_span) = (cycle(config, uplink), full_span(config, uplink));
    let (mut start, mut cycle_end) = (None, now + WARM_UP);
    let mut bus_bytes = 0;
    loop {
        for line in &mut lines {
            let bytes;
            (pipeline, bytes) = line.turn(pipeline, now, &mut random)?;
            bus_bytes += bytes;
        }
        if let Some((due, health)) = &mut health
            && *due <= now
        {
            *due = now + health.period;
            let status = pipeline.status(now).into();
            pipeline.message(health.message(&status), now);
        }
        broker.serve(&mut pipeline, now);

        match start {
            None if now >= cycle_end || bus_bytes >= ENOUGH_BUS_BYTES / 2 => {
                broker.counts = Counts::default();
                (start, cycle_end) = (Some(now), now + cycle);
            }
            Some(start) if now >= cycle_end => {
                if now - start >= full_span || bus_bytes >= ENOUGH_BUS_BYTES {
                    return Some(Sample { span: now - start, counts: broker.counts });
                }
                cycle_end = cycle_end + cycle;
            }
            Some(start) if bus_bytes >= MAX_BUS_BYTES => {
                // A stop sends what is still waiting. Its sync is no part of the sample.
                let syncs = broker.counts.syncs;
                pipeline.stop(now);
                broker.serve(&mut pipeline, now);
                return Some(Sample {
                    span: now - start,
                    counts: Counts { syncs, ..broker.counts },
                });
            }
            _ => {}
        }
        let own = [pipeline.deadline(), health.as_ref().map(|(due, _)| *due)];
        let next = earliest(lines.iter().map(Line::deadline).chain(own)).unwrap_or(cycle_end);
        now = next.min(cycle_end).max(now + Duration::from_micros(100));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Source;

    /// What a summarized device sends, with `tables` after its own.
    fn counts(tables: &str) -> Counts {
        let text = format!(
            "gateway.id = 'home'\n[uplink]\nurl = 'mqtt://broker'\nsummarize = '1m'\n\
             health_interval = '0s'\n[storage]\ncommit_interval = '5m'\n\
             [[bus]]\nname = 'b'\nport = 'p'\n\
             [[device]]\nname = 'pcs'\nbus = 'b'\nprofile = 'pcs'\n{tables}"
        );
        let config = Config::parse(&Source::new("gateway", "", text)).unwrap();
        sample(&config, config.uplink.as_ref().unwrap(), true).unwrap().counts
    }

    #[test]
    fn summaries_cost_the_same_whatever_a_report_rule_holds_back() {
        let (all, few) = (counts(""), counts("[device.report]\n'*' = { min_interval = '1h' }"));
        assert!(all.publishes >= 5, "{} publishes", all.publishes);
        assert_eq!((few.publishes, few.bytes), (all.publishes, all.bytes));
    }

    #[test]
    fn a_recorder_is_triggered_and_its_syncs_are_counted() {
        let recorder = "[[recorder]]\ntrigger = 'pcs/frequency > 0'\nafter = '90s'";
        assert!(counts(recorder).syncs > counts("").syncs);
    }
}
