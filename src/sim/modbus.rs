//! Plays the Modbus and SunSpec devices of one line. Registers that no point has read as zero.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Household;
use super::values::{DeviceModel, PayloadSource};
use crate::config::Device;
use crate::field::payload::{self, Reader};
use crate::field::protocol::modbus::codec::{
    EXCEPTION, Frame, ILLEGAL_ADDRESS, ILLEGAL_FUNCTION, ILLEGAL_VALUE, WRITE_MANY, WRITE_ONE,
    to_bytes, to_words,
};
use crate::field::protocol::modbus::parser::{Parser, Role};
use crate::field::protocol::modbus::sunspec::{BASES, END, MARKER};
use crate::model::Value;
use crate::profile::{Field, MessageSpec, Placement, Profile, Read, Register, Table};

/// A hybrid inverter with a meter has one of each family of models, not all.
const OTHER_MODELS: [u32; 12] = [101, 102, 111, 112, 113, 201, 202, 204, 211, 212, 213, 214];
const STRINGS: u16 = 2;
/// The model that names a device, and each meter that has a name of its own.
const COMMON_MODEL: u32 = 1;

/// A Modbus server with one unit for each device.
pub struct Server {
    is_tcp: bool,
    parser: Parser,
    units: BTreeMap<u8, Unit>,
}

struct Unit {
    profile: Arc<Profile>,
    device_model: DeviceModel,
    specs: Vec<MessageSpec>,
    /// What does not follow the household: SunSpec's headers, and what was written.
    fixed: BTreeMap<Register, u16>,
    round: u64,
}

impl Server {
    pub fn new(devices: &[Device], is_tcp: bool) -> Self {
        let units = devices.iter().map(|device| (device.address(), Unit::new(device))).collect();
        Self { is_tcp, parser: Parser::new(is_tcp, Role::Server), units }
    }

    /// Forgets a request that was cut off.
    pub fn reset(&mut self) {
        self.parser.clear();
    }

    pub fn answer(&mut self, bytes: &[u8], home: &mut Household, out: &mut Vec<u8>) {
        self.parser.push(bytes);
        while let Some(found) = self.parser.next(None) {
            let Some(request) = found.ok().filter(|it| self.is_tcp || it.is_request()) else {
                continue;
            };
            let Some(unit) = self.units.get_mut(&request.unit) else { continue };
            let reply = match unit.answer(&request, home) {
                Ok(data) => Frame { data, ..request },
                Err(code) => {
                    Frame { function: request.function | EXCEPTION, data: vec![code], ..request }
                }
            };
            out.extend(reply.to_bytes(self.is_tcp));
        }
    }
}

/// The simulated home has one battery, so `battery2` and its like are not present.
fn is_further_battery(spec: &MessageSpec) -> bool {
    spec.present.is_some() && spec.name.ends_with(|last| ('2'..='9').contains(&last))
}

impl Unit {
    fn new(device: &Device) -> Self {
        let profile = &device.profile;
        let mut unit = Self {
            profile: profile.clone(),
            device_model: DeviceModel::of(device),
            specs: Vec::new(),
            fixed: BTreeMap::new(),
            round: 0,
        };
        let played = profile.spoken().iter().filter(|spec| !is_further_battery(spec));
        if profile.protocol.spec().has_models {
            unit.lay_out_map(&played.collect::<Vec<_>>());
        } else {
            unit.specs = played.cloned().collect();
        }
        unit
    }

    /// Puts the models in a SunSpec map, and the other messages beside it.
    fn lay_out_map(&mut self, specs: &[&MessageSpec]) {
        let has_choice = specs.iter().any(|it| it.id == 103);
        let is_chosen = |it: &&MessageSpec| !has_choice || !OTHER_MODELS.contains(&it.id);
        let mut models: Vec<&MessageSpec> = specs
            .iter()
            .copied()
            .filter(|it| it.placement == Placement::Model)
            .filter(is_chosen)
            .collect();
        if specs.iter().any(|it| it.placement == Placement::FromModel(COMMON_MODEL as u16))
            && let Some(&common) = models.iter().find(|it| it.id == COMMON_MODEL)
            && let Some(meter) = models.iter().position(|it| it.topic == "meter")
        {
            models.insert(meter, common);
        }
        let mut fix = |address, words| {
            self.fixed.extend(Read::new(Table::Holding, address, 2).registers().zip(words))
        };
        fix(BASES[0], MARKER);
        let (mut address, mut last_places) = (BASES[0] + 2, BTreeMap::new());
        for spec in models {
            let registers =
                spec.points.iter().flat_map(|it| &it.fields).flat_map(Field::all_registers);
            let last = registers.map(|register| register.address).max().unwrap_or(1);
            let repeats = spec.repeat.map_or(0, |repeat| (STRINGS - 1) * repeat.registers);
            let length = last.saturating_sub(1).saturating_add(repeats);
            let Some(next) = address.checked_add(length.saturating_add(2)) else { break };
            fix(address, [spec.id as u16, length]);
            self.specs.push(spec.placed(address, length));
            last_places.insert(spec.id as u16, address);
            address = next;
        }
        fix(address, [END, 0]);
        self.specs.extend(specs.iter().filter_map(|spec| match spec.placement {
            Placement::Model => None,
            Placement::Absolute => Some((*spec).clone()),
            Placement::FromModel(id) => Some(spec.placed(*last_places.get(&id)?, u16::MAX)),
        }));
    }

    /// The reply's data, or an exception code.
    fn answer(&mut self, request: &Frame, home: &mut Household) -> Result<Vec<u8>, u8> {
        match (request.as_read(), request.function, &request.data[..]) {
            (Some(read), ..) => self.read(read, home),
            (_, WRITE_ONE, &[high, low, ref bytes @ ..])
            | (_, WRITE_MANY, &[high, low, _, _, _, ref bytes @ ..])
                if bytes.len() >= 2 =>
            {
                self.write(u16::from_be_bytes([high, low]), to_words(bytes))?;
                Ok(request.data[..4].to_vec())
            }
            _ => Err(ILLEGAL_FUNCTION),
        }
    }

    fn read(&mut self, read: Read, home: &mut Household) -> Result<Vec<u8>, u8> {
        let most = self.profile.protocol.modbus().map_or(0, |limits| limits.max_registers);
        if !(1..=most).contains(&read.count) {
            return Err(ILLEGAL_VALUE);
        }
        if read.registers().count() < read.count.into() {
            return Err(ILLEGAL_ADDRESS);
        }
        self.round += 1;
        let is_asked = |field: &Field| field.all_registers().any(|it| read.index_of(it).is_some());
        let mut words = BTreeMap::new();
        for spec in
            self.specs.iter().filter(|it| it.points.iter().flat_map(|it| &it.fields).any(is_asked))
        {
            let mut source = PayloadSource {
                device_model: &self.device_model,
                spec,
                home,
                round: self.round,
                modules: 1,
            };
            payload::write_registers(spec, &mut source, is_asked, &mut words);
        }
        let word =
            |register| self.fixed.get(&register).or(words.get(&register)).copied().unwrap_or(0);
        let words: Vec<u16> = read.registers().map(word).collect();
        Ok(std::iter::once(2 * read.count as u8).chain(to_bytes(&words)).collect())
    }

    /// Takes one whole point that the profile can write, within its limits.
    fn write(&mut self, address: u16, words: Vec<u16>) -> Result<(), u8> {
        let target = Read::new(Table::Holding, address, words.len() as u16);
        let is_target = |field: &Field| {
            field.registers.len() == words.len()
                && field.registers.iter().all(|&it| target.index_of(it).is_some())
        };
        let mut points = self.specs.iter().flat_map(|spec| &spec.points);
        let (point, limits) = points
            .find_map(|it| Some((it, it.write.filter(|_| it.fields.iter().any(is_target))?)))
            .ok_or(ILLEGAL_ADDRESS)?;
        let mut alone = point.clone();
        alone.fields.iter_mut().for_each(|field| field.when = None);
        let (mut reader, written) = (Reader::default(), [(target, words)]);
        reader.read_registers(
            &MessageSpec { points: vec![alone], ..MessageSpec::default() },
            &written,
        );
        match reader.raws.first().and_then(|&raw| point.point.value(raw)) {
            Some(Value::Number(value))
                if !(limits.min.as_f64()..=limits.max.as_f64()).contains(&value.to_f64()) =>
            {
                Err(ILLEGAL_VALUE)
            }
            _ => {
                self.fixed.extend(target.registers().zip(written[0].1.iter().copied()));
                Ok(())
            }
        }
    }
}
