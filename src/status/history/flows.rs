//! The headline figures in each step of a period, and the energy that they add up to.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::config::{Config, Figure};
use crate::history::chart::{Chart, Line};
use crate::history::series::{Axis, Step};
use crate::status::power::round;
use crate::status::power::sources::{Report, Rules, unit_factor};

const WATT_MS_IN_KWH: f64 = 3.6e9;

/// The figures that any device has reported during the period, by their names.
#[derive(Serialize)]
pub struct Flows {
    figures: BTreeMap<&'static str, Flow>,
}

/// One figure over the period.
#[derive(Default, Serialize)]
struct Flow {
    /// The groups of devices whose sum it has been. The group that counted longest is the first.
    sources: Vec<Vec<String>>,
    mean: Vec<Option<f64>>,
    /// The indexes of the steps in which some of the group's devices gave nothing.
    partial: Vec<usize>,
    /// What has flowed while it was positive. Gaps add nothing, and the charge has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    positive_kwh: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    negative_kwh: Option<f64>,
}

/// The names of the devices and points that the figures may need.
pub fn wanted_points(config: &Config) -> Vec<(&str, &str)> {
    let mut wanted = Vec::new();
    for device in &config.devices {
        let mut points = Figure::ALL.map(Figure::name).to_vec();
        if device.declares("soc") && !device.declares(Figure::Battery.name()) {
            points.extend(["voltage", "current"]);
        }
        points.push("charge_rate");
        let declared = points.into_iter().filter(|point| device.declares(point));
        wanted.extend(declared.map(|point| (device.name.as_str(), point)));
    }
    wanted
}

/// The lines of one device that have values, each with the factor for its unit.
struct Inputs<'a>(Vec<(&'a Line, f64)>);

impl<'a> Inputs<'a> {
    fn new(device: &str, chart: &'a Chart) -> Self {
        let has_values = |line: &Line| line.series.steps.iter().any(Option::is_some);
        let lines = chart.lines.iter().filter(|line| line.device == device && has_values(line));
        Self(
            lines
                .filter_map(|it| Some((it, unit_factor(&it.point.name, &it.point.unit)?)))
                .collect(),
        )
    }

    fn step(&self, point: &str, at: usize) -> Option<(Step, f64)> {
        let mut named = self.0.iter().filter(|(line, _)| line.point.name == point);
        named.find_map(|(line, factor)| Some((line.series.steps[at]?, *factor)))
    }

    fn report(&self, point: &str, at: usize) -> Report {
        match self.step(point, at) {
            Some((step, factor)) => Report::Value(factor * step.mean()),
            None if self.0.iter().any(|(line, _)| line.point.name == point) => Report::Silent,
            None => Report::Lacking,
        }
    }
}

impl Flows {
    pub fn new(config: &Config, chart: &Chart, axis: &Axis) -> Self {
        let inputs: Vec<_> = config.devices.iter().map(|it| Inputs::new(&it.name, chart)).collect();
        let rules = Rules::new(config);
        let flows = Figure::ALL.map(|it| (it.name(), Flow::new(it, &rules, &inputs, axis)));
        Self { figures: flows.into_iter().filter(|(_, flow)| !flow.sources.is_empty()).collect() }
    }
}

impl Flow {
    fn new(figure: Figure, rules: &Rules<'_>, inputs: &[Inputs<'_>], axis: &Axis) -> Self {
        let (mut flow, mut positive, mut negative) = (Self::default(), 0.0, 0.0);
        let mut uses = BTreeMap::<Vec<String>, usize>::new();
        for at in 0..axis.steps() {
            let reports = |device: usize, point: &str| inputs[device].report(point, at);
            let (sources, mut sum, mut is_whole) = (rules.sources(figure, &reports), None, true);
            for source in &sources {
                let step = inputs[source.device].step(source.point, at);
                let Some(((step, unit), factor)) = step.zip(source.factor(&reports)) else {
                    is_whole = false;
                    continue;
                };
                *sum.get_or_insert(0.0) += unit * factor * step.mean();
                positive += unit * factor * step.positive;
                negative += unit * factor * step.negative;
            }
            flow.mean.push(sum.map(|sum| round(figure, sum)));
            if sum.is_some() {
                *uses.entry(rules.names(&sources)).or_default() += 1;
                flow.partial.extend((!is_whole).then_some(at));
            }
        }
        flow.sources = uses.keys().cloned().collect();
        flow.sources.sort_by_key(|group| Reverse(uses[group]));
        if figure != Figure::Soc {
            let kwh = |watt_ms: f64| Some((1e6 * watt_ms / WATT_MS_IN_KWH).round() / 1e6);
            (flow.positive_kwh, flow.negative_kwh) = (kwh(positive), kwh(negative));
        }
        flow
    }
}
