//! A value for any point: from the household where its name says what it is, made up otherwise.

use std::collections::BTreeMap;

use super::Household;
use crate::config::Device;
use crate::field::payload::Writer;
use crate::model::{Point, PointType, Raw};
use crate::profile::{Coding, Count, Digits, Field, MessageSpec, PointSpec, Reference};

const CELLS: u8 = 15;
const SENSORS: u8 = 5;
const MODULE_AH: f64 = 100.0;
/// How many 48 V modules a high-voltage battery has in series.
const MODULES_IN_SERIES: f64 = 8.0;
const RATED_W: f64 = 6000.0;
const STORED_WH: f64 = 10_000.0;
/// What stands in the names of a phase's points, and of the voltages between two phases.
const PHASES: [&str; 9] = ["l1_", "l2_", "l3_", "phA", "phB", "phC", "L1", "L2", "L3"];
const BETWEEN_PHASES: [&str; 7] = ["LL", "phAB", "phBC", "phCA", "L1L2", "L2L3", "L3L1"];
/// The simulated inverter's alarm code for a low grid frequency.
const LOW_FREQUENCY: f64 = 33.0;

/// What stands in the names of the sets of bits that are 0 while all is well.
const CLEAR_BITS: [&str; 10] =
    ["protections", "Evt", "Alrm", "AlmRst", "Vnd", "Msk", "ActCtl", "StorCtl", "RtSt", "ThrotSrc"];
/// The labels that a device has while all is well.
const WORKING: [&str; 8] =
    ["normal", "running", "generating", "on-grid", "MPPT", "CONNECTED", "ON", "none"];

/// What a profile as a whole says about how to play it.
#[derive(Default)]
pub struct DeviceModel {
    /// The device converts power: it runs warm, and watches the grid.
    is_inverter: bool,
    /// It measures the grid connection and nothing else.
    is_meter: bool,
    has_high_voltage_battery: bool,
    /// By message id and point index: the raw values that other points look for.
    selectors: BTreeMap<(u32, usize), Vec<i64>>,
    /// The variants that it plays: the device's, and the first of each other group.
    variants: Vec<usize>,
    /// The values by which those show themselves, each with its message's id and its point's name.
    variant_values: Vec<(u32, String, f64)>,
}

impl DeviceModel {
    pub fn of(device: &Device) -> Self {
        let profile = &device.profile;
        let has = |name| profile.spoken().iter().any(|spec| spec.spec_of(name).is_some());
        let mut device_model = Self {
            is_meter: has("grid_power") && !has("soc") && !has("pv_power"),
            has_high_voltage_battery: profile.description.contains("high-voltage"),
            ..Self::default()
        };
        for group in 0..profile.variant_groups() {
            let chosen = profile.variants_of(group).find(|(it, _)| device.variants.contains(it));
            let Some((index, variant)) = chosen.or(profile.variants_of(group).next()) else {
                continue;
            };
            device_model.variants.push(index);
            for (at, value) in &variant.simulate {
                let spec = &profile.messages[at.message];
                let name = spec.points[at.point].point.name.clone();
                device_model.variant_values.push((spec.id, name, value.as_f64()));
            }
        }
        for spec in profile.spoken() {
            let mut select = |on: Reference, raw| {
                let id = on.message.map_or(spec.id, |other| profile.messages[other].id);
                let choices = device_model.selectors.entry((id, on.point)).or_default();
                choices.extend((!choices.contains(&raw)).then_some(raw));
            };
            for point in &spec.points {
                if let Some(Count::Point(on)) = point.list {
                    let per_item = point.fields.first().map_or(1, |it| point.count_per_item(it));
                    select(on, i64::from(list_length(&point.point)) * per_item as i64);
                }
                for when in point.fields.iter().filter_map(|field| field.when.as_ref()) {
                    when.raws.iter().for_each(|raws| select(when.on, *raws.end()));
                }
            }
            device_model.is_inverter |= spec.points.iter().any(|point| point.point.unit == "Hz");
        }
        device_model
    }

    fn variant_value(&self, message: &MessageSpec, point: &Point) -> Option<f64> {
        let found = self
            .variant_values
            .iter()
            .find(|(id, name, _)| *id == message.id && *name == point.name);
        found.map(|&(.., value)| value)
    }

    /// The raw value that reads as `raw` once the factors of its variants are applied.
    fn without_factors(&self, spec: &PointSpec, raw: f64) -> f64 {
        let factors = spec.factors.iter().rev().filter(|it| self.variants.contains(&it.variant));
        factors.fold(raw, |raw, factor| (raw - factor.plus as f64) / factor.times as f64)
    }
}

fn list_length(point: &Point) -> u8 {
    if point.name.contains("cell") { CELLS } else { SENSORS }
}

/// SunSpec's names for what a device can do, not what it does now.
fn is_rating(point: &Point) -> bool {
    ["Rtg", "Max", "Ext"].iter().any(|word| point.name.contains(word))
}

/// How many phases or strings share the power or the current that the point is one part of.
fn parts(point: &Point) -> f64 {
    let has = |word: &&str| point.name.contains(word);
    match point.unit.as_str() {
        "W" | "VA" if PHASES.iter().any(has) => 3.0,
        "W" | "A" if ["pv", "_DC"].iter().any(has) && !has(&"pv_") => 2.0,
        _ => 1.0,
    }
}

/// The values of one message at one moment.
pub struct PayloadSource<'a> {
    pub device_model: &'a DeviceModel,
    pub spec: &'a MessageSpec,
    pub home: &'a mut Household,
    /// How often the message has been sent.
    pub round: u64,
    /// The battery's current is shared by this many.
    pub modules: u8,
}

impl Writer for PayloadSource<'_> {
    fn list_length(&mut self, point: &Point) -> u8 {
        list_length(point)
    }

    fn raw(&mut self, index: usize, field: &Field) -> Raw<'static> {
        let spec = &self.spec.points[index];
        let point = &spec.point;
        if let Some(raw) = self.selector(index) {
            return Raw::Integer(raw);
        }
        let variant_value = self.device_model.variant_value(self.spec, point).or(spec.simulate);
        match point.kind {
            PointType::Boolean if variant_value.is_some() => {
                return Raw::Integer((variant_value != Some(0.0)).into());
            }
            PointType::Text if point.name == "_meter_function" => {
                return Raw::Text("Export+Import");
            }
            PointType::Text => return Raw::Text("AMPGATE"),
            PointType::Boolean => return Raw::Integer(point.name.contains("allowed").into()),
            _ => {}
        }
        let is_state = (spec.alarm.is_some() || point.name == "_state") && !point.labels.is_empty();
        if is_state && point.name != "alarm" && variant_value.is_none() {
            return Raw::Integer(self.state(point).unwrap_or(0));
        }
        let value = spec.write.map(|limits| limits.safe.unwrap_or(limits.min).as_f64());
        let raw = match variant_value.or(value).or_else(|| self.quantity(point)) {
            Some(value) if variant_value.is_some() => point.unscale(value),
            Some(value) => self.device_model.without_factors(spec, point.unscale(value)),
            None => self.made_up(index, point),
        };
        if point.has_exponent {
            // By the unit alone, so that the points that share an exponent agree on it.
            let exponent = match point.unit.as_str() {
                "A" | "Hz" => -2,
                "V" | "%" | "°C" => -1,
                _ => 0,
            };
            return Raw::Scaled(fitted(raw / 10_f64.powi(exponent.into()), field), exponent);
        }
        match point.kind {
            PointType::Float => Raw::Float(raw as f32),
            PointType::Double => Raw::Double(raw),
            _ => Raw::Integer(fitted(raw, field)),
        }
    }
}

fn fitted(raw: f64, field: &Field) -> i64 {
    if matches!(field.coding, Coding::Signed | Coding::SignAndMagnitude) {
        let most = (field.mask() / 2) as i64;
        return (raw.round() as i64).clamp(-most - 1, most);
    }
    let most = match field.digits {
        Some(Digits::Bcd { .. }) => 100_u64.pow(field.size as u32) - 1,
        _ => field.mask(),
    };
    (raw.round() as u64).min(most) as i64
}

impl PayloadSource<'_> {
    /// The value of a point that others depend on. A multiplexor takes its values in turn.
    fn selector(&self, index: usize) -> Option<i64> {
        let choices = self.device_model.selectors.get(&(self.spec.id, index))?;
        let turn = match index {
            _ if !self.spec.points[index].multiplexor => 0,
            0 => self.round,
            // A multiplexor within another must not keep step with it.
            _ => fastrand::Rng::with_seed(self.round + index as u64).u64(..),
        };
        choices.get(turn as usize % choices.len().max(1)).copied()
    }

    /// In the point's unit.
    fn quantity(&mut self, point: &Point) -> Option<f64> {
        let has = |word: &str| point.name.contains(word);
        let (noise, home) = (self.home.noise(), &*self.home);
        let is_inverter = self.device_model.is_inverter && self.spec.topic != "battery";
        let per_wh = if point.unit == "kWh" { 0.001 } else { 1.0 };
        let (is_meter, is_battery) = (
            self.device_model.is_meter || self.spec.topic == "meter",
            self.spec.topic == "battery",
        );
        let in_series =
            if self.device_model.has_high_voltage_battery { MODULES_IN_SERIES } else { 1.0 };
        let whole = match point.unit.as_str() {
            "W" | "A" | "V" | "%" if has("battery2") => 0.0,
            "°C" if is_inverter => home.ambient_c() + 8.0 + home.pv_w / 300.0 + 0.1 * noise,
            "°C" => home.ambient_c() + 2.0 + home.battery_w.abs() / 1000.0 + 0.1 * noise,
            "Hz" => home.frequency_hz,
            "%" if has("soh") || has("SoH") => 98.0,
            "%" => home.soc,
            "%/s" => 100.0,
            "V" if has("discharge") || point.name == "VMin" && is_battery => 45.0 * in_series,
            "V" if has("limit") || point.name == "VMax" && is_battery => 53.2 * in_series,
            "V" if has("Ofs") => 0.0,
            "V" if has("PPV") || BETWEEN_PHASES.into_iter().any(has) => 400.0 + noise,
            "V" if has("cell") || has("Cell") => {
                home.battery_v() / f64::from(CELLS) + 0.0015 * noise
            }
            "V" if has("pv") || has("DC") => 350.0 + 5.0 * noise,
            "V" if is_inverter && point.name.starts_with("VMax") => 253.0,
            "V" if is_inverter && point.name.starts_with("VMin") => 207.0,
            "V" if is_inverter && !has("battery") && !has("Bat") => 230.0 + noise,
            "V" => home.battery_v() * in_series + 0.005 * noise,
            "A" if has("limit") || is_rating(point) => 50.0,
            "A" if has("pv") || has("DC") => home.pv_w / 350.0,
            "A" if self.device_model.is_meter => {
                let phases = if has("mean") || PHASES.iter().copied().any(has) { 3.0 } else { 1.0 };
                home.grid_w().abs() / 230.0 / phases
            }
            "A" if is_inverter && !has("battery") => home.load_w / 230.0,
            "A" => home.battery_w / home.battery_v() / in_series / f64::from(self.modules),
            "Ah" if has("remaining") => MODULE_AH * home.soc / 100.0,
            "Ah" => MODULE_AH,
            "W" | "VA" | "var" if is_rating(point) => RATED_W,
            "Wh" if is_rating(point) => STORED_WH,
            "Wh" if has("Avail") => STORED_WH * home.soc / 100.0,
            "W" if has("pv_") || has("pv1") || has("pv2") || has("DC") => home.pv_w,
            "W" if has("pv") || has("generator") => 0.0,
            "W" if has("import") => home.grid_w().max(0.0),
            "W" if has("export") => (-home.grid_w()).max(0.0),
            "W" if has("discharge") => (-home.battery_w).max(0.0),
            "W" if has("load") => home.load_w,
            "W" if has("grid") || is_meter => home.grid_w(),
            "VA" if is_meter => home.grid_w().abs(),
            "W" if has("battery") || has("charge") || is_battery => home.battery_w,
            "W" | "VA" => home.pv_w - home.battery_w,
            "var" => 50.0 + 5.0 * noise,
            "°" => 8.0 + noise,
            "kWh" if has("today") => (home.produced_wh * per_wh) % 30.0,
            "Wh" | "kWh" if has("capacity") => STORED_WH * per_wh,
            "Wh" | "kWh" if has("discharged") => home.discharged_wh * per_wh,
            "Wh" | "kWh" if has("charged") => home.charged_wh * per_wh,
            "Wh" | "kWh" => home.produced_wh * per_wh,
            _ if point.name == "heartbeat" => self.round as f64,
            _ if point.name == "alarm" && is_inverter && home.grid_is_disturbed() => LOW_FREQUENCY,
            _ if point.name.ends_with("_SF") => 0.0,
            _ if has("power_factor") || has("PF") => 1.0,
            _ if has("fault_code") || has("alarm_bits") || has("warning_bits") => 0.0,
            _ if CLEAR_BITS.into_iter().any(has) => 0.0,
            _ if point.name.ends_with("Conn") || point.name == "DA" || has("DERMode") => 1.0,
            _ if point.name == "N" || point.name == "NPrt" => 2.0,
            _ if point.name == "max_cell" => CELLS.into(),
            _ if point.name == "min_cell" => 1.0,
            _ if point.name == "sensors" => SENSORS.into(),
            _ if point.name == "inputs_outputs" => 0.0,
            _ if has("cycles") => (home.charged_wh / 10_000.0).floor(),
            _ if has("modules") && !has("offline") => 2.0,
            _ if self.spec.topic == "alarm" || has("offline") || point.name.starts_with('_') => 0.0,
            _ => return None,
        };
        Some(whole / parts(point))
    }

    /// The raw value of a point with labels, in a device that works well.
    fn state(&self, point: &Point) -> Option<i64> {
        let flow = match self.home.battery_w {
            watts if watts > 0.0 => "charging",
            watts if watts < 0.0 => "discharging",
            _ => "idle",
        };
        let find = |word: &str| point.labels.iter().find(|(_, it)| it.eq_ignore_ascii_case(word));
        let fitting = find(flow).or_else(|| WORKING.into_iter().find_map(find));
        fitting.or(point.labels.first_key_value()).map(|(&raw, _)| raw)
    }

    /// A raw value. A third of the points are constant, a third step now and then, and a third
    /// move a little each time.
    fn made_up(&mut self, index: usize, point: &Point) -> f64 {
        if let Some(raw) = self.state(point) {
            return raw as f64;
        }
        let base = fastrand::Rng::with_seed(index as u64).u32(..5000);
        f64::from(base)
            + match index % 3 {
                0 => 0.0,
                1 => ((self.round + u64::from(base)) / 30 % 8) as f64,
                _ => 3.0 * self.home.noise(),
            }
    }
}
