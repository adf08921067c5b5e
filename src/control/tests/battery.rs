//! A device with two plain points and a mode, and what the tests of commands to it share.

use std::collections::BTreeMap;

use super::rig::{Rig, parse};
use crate::config::Config;
use crate::control::Source;
use crate::model::Assignment;

pub const LIMIT: u16 = 900;
pub const FLOOR: u16 = 901;
pub const POWER: u16 = 910;
pub const FORCED: u16 = 911;
pub const DISCHARGE: u16 = 912;
pub const TIMER: u16 = 913;
/// What the device holds at first.
pub const FIRST: [(u16, u16); 6] =
    [(LIMIT, 77), (FLOOR, 5), (POWER, 100), (FORCED, 0), (DISCHARGE, 90), (TIMER, 0)];
/// The daily writes of each register but `FLOOR` and `TIMER`.
pub const BUDGET: usize = 12;

const POINTS: &str = "
    { name = 'limit', registers = [900], type = 'u16', write = { min = 0, max = 100, WEARS } },
    { name = 'floor', registers = [901], type = 'u16', labels = { 0 = 'off' }, write = { min = 0, max = 100 } }]
    [[mode]]
    point = 'battery_mode'
    name = 'hold'
    writes = { _discharge = 0, _forced = 1 }
    [[mode]]
    point = 'battery_mode'
    name = 'charge'
    writes = { _timer = 60, _power = 'charge_power', _forced = 2 }
    [settings]
    parameters = { charge_power = 2500 }
    points = [
    { name = '_power', registers = [910], type = 'u16', write = { min = 0, max = 9000, WEARS } },
    { name = '_forced', registers = [911], type = 'u16', write = { min = 0, max = 2, WEARS } },
    { name = '_discharge', registers = [912], type = 'u16', write = { min = 0, max = 100, WEARS } },
    { name = '_timer', registers = [913], type = 'u16', write = { min = 0, max = 600, optional = true } }";
pub const WRITABLE: &str =
    "{ point = 'limit', max_hold = '4h' }, { point = 'floor', max_hold = '4h' }, 'battery_mode'";

pub fn configuration(writable: &str) -> Config {
    parse(POINTS, writable, &[("WEARS", &format!("persistent = true, daily_writes = {BUDGET}"))])
}

impl Rig {
    pub fn battery() -> Self {
        Self::battery_with(configuration(WRITABLE))
    }

    pub fn battery_with(config: Config) -> Self {
        let mut rig = Self::with(config);
        rig.registers = FIRST.into();
        rig
    }

    /// The registers that differ from their first values.
    pub fn changed(&self) -> Vec<(u16, u16)> {
        let first = BTreeMap::from(FIRST);
        let all = self.registers.iter().map(|(&address, &word)| (address, word));
        all.filter(|(address, word)| first.get(address) != Some(word)).collect()
    }

    /// A command from upstream with these members, and 30 s to live.
    pub fn ask(&mut self, id: &str, members: &str) {
        let json =
            format!(r#"{{"id":"{id}","device":"d","expires":"{}",{members}}}"#, self.date(30));
        self.control.receive(json.as_bytes(), Source::UplinkJson, false, self.now);
    }

    /// The schedule `s<version>`. A slot is the seconds until its start, its seconds, and its values.
    pub fn schedule(&mut self, version: u64, slots: &[(i64, u64, &str)]) {
        let json = self.schedule_json(version, slots);
        self.control.receive(json.as_bytes(), Source::UplinkJson, false, self.now);
    }

    pub fn schedule_json(&self, version: u64, slots: &[(i64, u64, &str)]) -> String {
        let slot = |(start, seconds, values): &(i64, u64, &str)| {
            let start = self.date(*start);
            format!(r#"{{"start":"{start}","duration":"{seconds}s","values":{{{values}}}}}"#)
        };
        let slots = slots.iter().map(slot).collect::<Vec<_>>().join(",");
        format!(r#"{{"id":"s{version}","device":"d","version":{version},"slots":[{slots}]}}"#)
    }

    /// Takes the results so far, each as its id, its status and what the device holds.
    pub fn heard(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        for result in self.results.drain(..) {
            let mut words = vec![result.id, result.status.to_string()];
            let label = Some(result.label).filter(|label| !label.is_empty());
            words.extend(label.or(result.value.map(|value| value.to_string())));
            words.extend(result.values.iter().map(Assignment::to_string));
            lines.push(words.join(" "));
        }
        lines
    }

    /// Acknowledges all results that upstream is owed, and returns each as its id and its status.
    pub fn upstream(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        while let Some((_, result)) = self.control.next_result(self.now) {
            lines.push(format!("{} {}", result.id, result.status));
            self.control.confirm_result(self.now);
        }
        lines
    }
}
