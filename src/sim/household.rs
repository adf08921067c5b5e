//! A home with a roof of panels and a battery, through a summer day.

use std::f64::consts::PI;
use std::time::Duration;

const PV_PEAK_W: f64 = 6000.0;
const CAPACITY_WH: f64 = 10_000.0;
const MAX_BATTERY_W: f64 = 3000.0;
const LEAST_SOC: f64 = 10.0;
const HOUR: f64 = 3600.0;

/// The powers and charges of a simulated home. `advance` moves it on in time.
pub struct Household {
    /// Simulated seconds for each real one.
    speed: f64,
    random: fastrand::Rng,
    /// Since midnight.
    pub hour: f64,
    cloud: f64,
    appliance_w: f64,
    pub pv_w: f64,
    pub load_w: f64,
    /// Positive while charging.
    pub battery_w: f64,
    pub soc: f64,
    pub produced_wh: f64,
    pub charged_wh: f64,
    pub discharged_wh: f64,
    pub imported_wh: f64,
    pub exported_wh: f64,
    pub frequency_hz: f64,
}

impl Household {
    /// Starts at 8 in the morning, so that there is soon something to see.
    pub fn new(speed: f64, seed: u64) -> Self {
        let mut home = Self {
            speed,
            random: fastrand::Rng::with_seed(seed),
            hour: 8.0,
            cloud: 0.1,
            appliance_w: 0.0,
            pv_w: 0.0,
            load_w: 0.0,
            battery_w: 0.0,
            soc: 24.0,
            produced_wh: 4_210_000.0,
            charged_wh: 1_630_000.0,
            discharged_wh: 1_520_000.0,
            imported_wh: 2_870_000.0,
            exported_wh: 1_940_000.0,
            frequency_hz: 50.0,
        };
        home.step(0.0);
        home
    }

    pub fn advance(&mut self, real: Duration) {
        let seconds = (real.as_secs_f64() * self.speed).min(24.0 * HOUR);
        let steps = (seconds / 60.0).ceil();
        (0..steps as u32).for_each(|_| self.step(seconds / steps));
    }

    /// From -1 to 1.
    pub fn noise(&mut self) -> f64 {
        2.0 * self.random.f64() - 1.0
    }

    /// Positive on import.
    pub fn grid_w(&self) -> f64 {
        self.load_w + self.battery_w - self.pv_w
    }

    pub fn battery_v(&self) -> f64 {
        48.0 + 0.035 * self.soc + self.battery_w / 6000.0
    }

    /// In the utility room.
    pub fn ambient_c(&self) -> f64 {
        20.0 + 3.0 * ((self.hour - 9.0) * PI / 12.0).sin()
    }

    /// Once a day the grid sags, which the inverter reports.
    pub fn grid_is_disturbed(&self) -> bool {
        (8.4..8.9).contains(&self.hour)
    }

    fn step(&mut self, seconds: f64) {
        self.hour = (self.hour + seconds / HOUR) % 24.0;
        self.cloud = (self.cloud + self.noise() * 0.01 * seconds.sqrt()).clamp(0.0, 0.5);
        if self.random.f64() < seconds / 900.0 {
            self.appliance_w = [0.0, 0.0, 0.0, 150.0, 800.0, 2000.0][self.random.usize(..6)];
        }
        let sun = ((self.hour - 6.0) * PI / 14.0).sin().max(0.0);
        let peak = |at: f64, watts: f64| watts * (-(self.hour - at).powi(2)).exp();
        self.pv_w = PV_PEAK_W * sun * sun * (1.0 - self.cloud);
        self.load_w =
            250.0 + peak(7.0, 700.0) + peak(19.5, 1500.0) + self.appliance_w + 8.0 * self.noise();

        let most = if self.soc < 100.0 { MAX_BATTERY_W } else { 0.0 };
        let least = if self.soc > LEAST_SOC { -MAX_BATTERY_W } else { 0.0 };
        self.battery_w = (self.pv_w - self.load_w).clamp(least, most);
        let battery_wh = self.battery_w * seconds / HOUR;
        self.soc = (self.soc + 100.0 * battery_wh / CAPACITY_WH).clamp(LEAST_SOC, 100.0);
        self.charged_wh += battery_wh.max(0.0);
        self.discharged_wh -= battery_wh.min(0.0);
        self.produced_wh += self.pv_w * seconds / HOUR;
        let grid_wh = self.grid_w() * seconds / HOUR;
        self.imported_wh += grid_wh.max(0.0);
        self.exported_wh -= grid_wh.min(0.0);
        let nominal_hz = if self.grid_is_disturbed() { 49.7 } else { 50.0 };
        self.frequency_hz += 0.3 * (nominal_hz - self.frequency_hz) + 0.01 * self.noise();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_battery_fills_by_day_and_feeds_the_house_by_night() {
        let mut home = Household::new(HOUR, 1);
        home.advance(Duration::from_secs(7));
        assert!(
            home.soc > 90.0 && home.pv_w > 2000.0,
            "{} % and {} W at 15:00",
            home.soc,
            home.pv_w
        );
        home.advance(Duration::from_secs(7));
        assert!(
            home.soc < 90.0 && home.pv_w == 0.0 && home.battery_w < 0.0,
            "{} % at 22:00",
            home.soc
        );
    }
}
