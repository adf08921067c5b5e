//! Chooses the devices that count for each headline figure, from the names and signs that the
//! built-in profiles agree on. The status and the history go by the same rules.

use crate::config::{Config, Figure, PowerChoices};

/// What a device says of one point, in W, %, V or A.
#[derive(Clone, Copy, PartialEq)]
pub enum Report {
    /// It has given no value.
    Lacking,
    /// It has given values, but has no current one.
    Silent,
    Value(f64),
}

/// Gives the report of a point, from its device's index and its name.
pub type Reports<'a> = dyn Fn(usize, &str) -> Report + 'a;

/// A point that counts for a figure.
#[derive(Clone, Copy)]
pub struct Source {
    /// An index into the configuration's devices.
    pub device: usize,
    pub point: &'static str,
}

impl Source {
    pub fn value(self, reports: &Reports<'_>) -> Option<f64> {
        let Report::Value(value) = reports(self.device, self.point) else { return None };
        Some(value * self.factor(reports)?)
    }

    /// What turns the point's value into the figure.
    pub fn factor(self, reports: &Reports<'_>) -> Option<f64> {
        if self.point != "current" {
            return Some(1.0);
        }
        let Report::Value(volts) = reports(self.device, "voltage") else { return None };
        Some(volts)
    }
}

/// What turns a value of `point` into the unit of a [`Report`]. `None` if the unit does not fit.
pub fn unit_factor(point: &str, unit: &str) -> Option<f64> {
    let base = match point {
        "soc" => "%",
        "voltage" => "V",
        "current" => "A",
        _ if unit == "kW" => return Some(1000.0),
        _ => "W",
    };
    (unit == base).then_some(1.0)
}

/// A device, as far as its profile tells what it is.
struct Known<'a> {
    name: &'a str,
    /// Its profile's description.
    kind: &'a str,
    has_grid_power: bool,
    is_inverter: bool,
}

/// The points that only an inverter, or a meter for the whole house, reports.
const INVERTER_POINTS: [&str; 3] = ["pv_power", "load_power", "inverter_power"];

/// The site's choices, and the rules for what it leaves open.
pub struct Rules<'a> {
    devices: Vec<Known<'a>>,
    choices: &'a PowerChoices,
}

impl<'a> Rules<'a> {
    pub fn new(config: &'a Config) -> Self {
        let mut devices = Vec::new();
        for device in &config.devices {
            // SunSpec's profile has the points of every kind of device, so it tells nothing.
            let has = |point| !device.profile.protocol.spec().has_models && device.declares(point);
            let has_grid_power = has(Figure::Grid.name());
            let is_inverter = has_grid_power && INVERTER_POINTS.into_iter().any(has);
            let (name, kind) = (device.name.as_str(), device.profile.description.as_str());
            devices.push(Known { name, kind, has_grid_power, is_inverter });
        }
        Self { devices, choices: &config.power }
    }

    pub fn names(&self, sources: &[Source]) -> Vec<String> {
        sources.iter().map(|it| self.devices[it.device].name.to_owned()).collect()
    }

    /// The points whose sum is `figure`. Some of them may have no value now, or all.
    pub fn sources(&self, figure: Figure, reports: &Reports<'_>) -> Vec<Source> {
        let mut ranks = self.ranks(figure, reports);
        // A mean of two charges is a figure that no device reports.
        if figure == Figure::Soc {
            ranks = ranks.concat().into_iter().map(|source| vec![source]).collect();
        }
        let has_value = |rank: &&Vec<Source>| rank.iter().any(|it| it.value(reports).is_some());
        let best = ranks.iter().find(has_value).or(ranks.iter().find(|rank| !rank.is_empty()));
        best.cloned().unwrap_or_default()
    }

    /// The devices among which the site must choose before there can be `figure`.
    pub fn open_choice(&self, figure: Figure, reports: &Reports<'_>) -> Vec<String> {
        let candidates = match figure {
            _ if self.choices.contains_key(&figure) => return Vec::new(),
            Figure::Grid => match self.grid_candidates(reports)[..] {
                // An inverter that works and has never told the grid's power may have no meter.
                [device]
                    if reports(device, figure.name()) == Report::Lacking
                        && INVERTER_POINTS
                            .iter()
                            .any(|it| reports(device, it) != Report::Lacking) =>
                {
                    self.with_grid_power(reports)
                }
                ref candidates => candidates.to_vec(),
            },
            Figure::Battery => match self.with_battery_power(reports) {
                [inverters, batteries, _] if inverters.is_empty() && self.are_mixed(&batteries) => {
                    batteries
                }
                _ => return Vec::new(),
            },
            _ => return Vec::new(),
        };
        if candidates.len() < 2 {
            return Vec::new();
        }
        candidates.into_iter().map(|device| self.devices[device].name.to_owned()).collect()
    }

    /// Groups of sources that each give the whole figure, the best first.
    fn ranks(&self, figure: Figure, reports: &Reports<'_>) -> Vec<Vec<Source>> {
        let all = 0..self.devices.len();
        let groups: Vec<Vec<usize>> = match (self.choices.get(&figure), figure) {
            (Some(names), _) => {
                let index = |name: &String| self.devices.iter().position(|it| it.name == name);
                vec![names.iter().filter_map(index).collect()]
            }
            (None, Figure::Grid) => {
                let candidates = self.grid_candidates(reports);
                if candidates.len() == 1 { vec![candidates] } else { Vec::new() }
            }
            // An inverter and its battery report the same power, so only one kind is summed. A
            // solar charger knows only its own share of it.
            (None, Figure::Battery) => match self.with_battery_power(reports) {
                [inverters, batteries, chargers]
                    if inverters.is_empty() && batteries.is_empty() =>
                {
                    vec![chargers]
                }
                [inverters, batteries, _] if self.are_mixed(&batteries) => vec![inverters],
                [inverters, batteries, _] => vec![inverters, batteries],
            },
            // The charge is the battery's to know.
            (None, Figure::Soc) => {
                let (inverters, batteries) = all.partition(|&it| self.is_inverter(it, reports));
                vec![batteries, inverters]
            }
            (None, _) => vec![all.collect()],
        };
        let sources = |devices: Vec<usize>| {
            devices.into_iter().filter_map(|device| self.source(figure, device, reports)).collect()
        };
        groups.into_iter().map(sources).collect()
    }

    /// The best point that `device` has for `figure`.
    fn source(&self, figure: Figure, device: usize, reports: &Reports<'_>) -> Option<Source> {
        let has = |point| reports(device, point) != Report::Lacking;
        // Meters and inverters have a current too.
        let is_battery = || has("soc") && !self.is_inverter(device, reports);
        let mut points = figure.points().iter().copied();
        let point = points.find(|&point| has(point) && (point != "current" || is_battery()))?;
        Some(Source { device, point })
    }

    /// The inverters, the batteries and the solar chargers that tell a battery's power.
    fn with_battery_power(&self, reports: &Reports<'_>) -> [Vec<usize>; 3] {
        let tells = |&device: &usize| self.source(Figure::Battery, device, reports).is_some();
        let has_ac_side = |&device: &usize| {
            let ac = [Figure::Inverter, Figure::Grid, Figure::Load];
            ac.iter().any(|it| reports(device, it.name()) != Report::Lacking)
        };
        let all = (0..self.devices.len()).filter(tells);
        let (others, batteries): (Vec<_>, _) = all.partition(|&it| self.is_inverter(it, reports));
        let (inverters, chargers) = others.into_iter().partition(has_ac_side);
        [inverters, batteries, chargers]
    }

    /// Batteries of one profile are packs in parallel. Those of different profiles may be one
    /// battery that is read over two wires.
    fn are_mixed(&self, batteries: &[usize]) -> bool {
        batteries.windows(2).any(|pair| self.devices[pair[0]].kind != self.devices[pair[1]].kind)
    }

    /// An inverter measures at the grid connection, and a bare meter may be anywhere. A device that
    /// is silent keeps its place, so that a sub-meter does not take it.
    fn grid_candidates(&self, reports: &Reports<'_>) -> Vec<usize> {
        let all = self.with_grid_power(reports).into_iter();
        let (inverters, meters): (Vec<_>, _) = all.partition(|&it| self.is_inverter(it, reports));
        if inverters.is_empty() { meters } else { inverters }
    }

    fn with_grid_power(&self, reports: &Reports<'_>) -> Vec<usize> {
        let has_grid_power = |&device: &usize| {
            self.devices[device].has_grid_power
                || reports(device, Figure::Grid.name()) != Report::Lacking
        };
        (0..self.devices.len()).filter(has_grid_power).collect()
    }

    fn is_inverter(&self, device: usize, reports: &Reports<'_>) -> bool {
        let has = |point| reports(device, point) != Report::Lacking;
        self.devices[device].is_inverter
            || INVERTER_POINTS.into_iter().any(has)
            || has("grid_power") && has("battery_power")
    }
}
