//! A value for any point: from the household where its name says what it is, made up otherwise.

use super::Household;
use crate::config::profile::{Coding, Field, MessageSpec};
use crate::field::payload::Writer;
use crate::model::{Point, PointType, Raw};

const CELLS: u8 = 15;
const SENSORS: u8 = 5;
const MODULE_AH: f64 = 100.0;
/// The simulated inverter's alarm code for a low grid frequency.
const LOW_FREQUENCY: f64 = 33.0;

/// The values of one message at one moment.
pub struct Moment<'a> {
    pub spec: &'a MessageSpec,
    pub home: &'a mut Household,
    /// The device converts power: it runs warm, and watches the grid.
    pub is_inverter: bool,
    /// How often the message has been sent.
    pub round: u64,
    /// The battery's current is shared by this many.
    pub modules: u8,
}

impl Writer for Moment<'_> {
    fn list_length(&mut self, point: &Point) -> u8 {
        if point.name.contains("cell") { CELLS } else { SENSORS }
    }

    fn raw(&mut self, index: usize, _: u8, field: &Field) -> Raw<'static> {
        let point = &self.spec.points[index].point;
        let value = self.quantity(point).map(|value| point.unscale(value));
        let mut conditions =
            self.spec.points.iter().flat_map(|point| &point.fields).filter_map(|field| field.when);
        let raw = match (point.kind, conditions.find(|&(selector, _)| selector == index)) {
            (PointType::Text, _) => return Raw::Text("AMPGATE"),
            (PointType::Boolean, _) => {
                return Raw::Integer((point.name.contains("allowed")).into());
            }
            (_, Some((_, selected))) => return Raw::Integer(selected),
            _ => value.unwrap_or_else(|| self.made_up(index, point)),
        };
        match (point.kind, field.coding) {
            (PointType::Float, _) => Raw::Float(raw as f32),
            (PointType::Double, _) => Raw::Double(raw),
            (_, Coding::Signed) => {
                let most = (field.mask() / 2) as i64;
                Raw::Integer((raw.round() as i64).clamp(-most - 1, most))
            }
            _ => Raw::Integer((raw.round() as u64).min(field.mask()) as i64),
        }
    }
}

impl Moment<'_> {
    /// In the point's unit.
    fn quantity(&mut self, point: &Point) -> Option<f64> {
        let has = |word: &str| point.name.contains(word);
        let (noise, home) = (self.home.noise(), &*self.home);
        let per_wh = if point.unit == "kWh" { 0.001 } else { 1.0 };
        Some(match point.unit.as_str() {
            "°C" if self.is_inverter => home.ambient_c() + 8.0 + home.pv_w / 300.0 + 0.1 * noise,
            "°C" => home.ambient_c() + 2.0 + home.battery_w.abs() / 1000.0 + 0.1 * noise,
            "Hz" => home.frequency_hz,
            "%" if has("soh") => 98.0,
            "%" => home.soc,
            "V" if has("discharge") => 45.0,
            "V" if has("limit") => 53.2,
            "V" if has("cell") => home.battery_v() / f64::from(CELLS) + 0.0015 * noise,
            "V" if has("grid") => 230.0 + noise,
            "V" => home.battery_v() + 0.005 * noise,
            "A" if has("limit") => 50.0,
            "A" => home.battery_w / home.battery_v() / f64::from(self.modules),
            "Ah" if has("remaining") => MODULE_AH * home.soc / 100.0,
            "Ah" => MODULE_AH,
            "W" if has("pv") => home.pv_w,
            "W" if has("load") => home.load_w,
            "W" if has("grid") => home.grid_w(),
            "W" if has("battery") || has("charge") => home.battery_w,
            "Wh" | "kWh" if has("discharged") => home.discharged_wh * per_wh,
            "Wh" | "kWh" if has("charged") => home.charged_wh * per_wh,
            "Wh" | "kWh" => home.produced_wh * per_wh,
            _ if point.name == "heartbeat" => self.round as f64,
            _ if point.name == "alarm" && self.is_inverter && home.grid_is_disturbed() => {
                LOW_FREQUENCY
            }
            _ if has("cycles") => (home.charged_wh / 10_000.0).floor(),
            _ if has("modules") && !has("offline") => 2.0,
            _ if self.spec.topic == "alarm" || has("offline") || point.name.starts_with('_') => 0.0,
            _ => return None,
        })
    }

    /// A raw value. A third of the points are constant, a third step now and then, and a third
    /// move a little each time.
    fn made_up(&mut self, index: usize, point: &Point) -> f64 {
        if let Some(&raw) = point.labels.keys().next() {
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
