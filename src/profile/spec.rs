//! A profile as a whole, once it has been read and checked.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Formula, MessageSpec, PointIndex, PointSpec, Protocol, Setting, Variant, WriteMethod};
use crate::source::choices;

pub const MAX_MESSAGES: usize = 4096;
pub const MAX_POINTS_OF_MESSAGE: usize = 4096;
pub const MAX_POINTS: usize = 65_536;
/// Labels, units and formulas in memory, counting each copy that `like` or a list makes.
pub const MAX_EXPANDED_BYTES: usize = 32 << 20;

/// Describes one kind of device: its protocol, its messages, and what can be written to it.
///
/// [`load`](super::load) makes one from a built-in name, a TOML file or a DBC file, and finds every
/// mistake in it. It never changes afterwards, so the rest of the gateway refers to messages and
/// points by their indexes.
#[derive(Debug, PartialEq)]
pub struct Profile {
    pub description: String,
    pub protocol: Protocol,
    /// The usual speed of the device's serial port.
    pub baud: Option<u32>,
    /// Defaults for the device's keys of the same names.
    pub poll: Option<Duration>,
    pub gap: Duration,
    pub timeout: Option<Duration>,
    pub offline_after: Option<Duration>,
    pub keep_alive: Option<KeepAlive>,
    /// Ids that are expected on the bus and mean nothing to us.
    pub ignore: Vec<u32>,
    /// The device's own, and last the gateway's word on whether it is online.
    pub messages: Vec<MessageSpec>,
    /// What can be written, if the site allows it.
    pub settings: Vec<Setting>,
    pub variants: Vec<Variant>,
    /// It describes a whole network, of which a site has a part.
    pub(super) is_database: bool,
    /// What was passed over in the file.
    pub warnings: Vec<String>,
}

/// The CAN frame that a battery expects from its inverter.
#[derive(Clone, Debug, PartialEq)]
pub struct KeepAlive {
    pub id: u32,
    pub data: Vec<u8>,
    pub period: Duration,
}

impl Profile {
    pub fn new(protocol: Protocol, mut messages: Vec<MessageSpec>) -> Self {
        messages.push(MessageSpec::availability());
        Self {
            description: String::new(),
            protocol,
            baud: None,
            poll: None,
            gap: Duration::ZERO,
            timeout: None,
            offline_after: None,
            keep_alive: None,
            ignore: Vec::new(),
            messages,
            settings: Vec::new(),
            variants: Vec::new(),
            is_database: false,
            warnings: Vec::new(),
        }
    }

    /// The messages that the device itself sends.
    pub fn spoken(&self) -> &[MessageSpec] {
        &self.messages[..self.availability_index()]
    }

    pub fn availability_index(&self) -> usize {
        self.messages.len() - 1
    }

    /// The ids of its commands and of their acknowledgements.
    pub fn command_ids(&self) -> impl Iterator<Item = u32> {
        self.settings.iter().flat_map(|setting| match &setting.method {
            WriteMethod::Frame { id, ack, .. } => vec![*id, ack.id],
            WriteMethod::Registers { .. } | WriteMethod::Mode => Vec::new(),
        })
    }

    pub fn message_index(&self, id: u32) -> Option<usize> {
        self.spoken().iter().position(|message| message.id == id)
    }

    /// Whether the device tells if it has `message` and with which points, and not the profile alone.
    pub fn is_discovered(&self, message: &MessageSpec) -> bool {
        let protocol = self.protocol.spec();
        let tells_all = self.is_database
            || protocol.has_modules
            || protocol.has_models
            || protocol.takes("key");
        (tells_all && message.id != MessageSpec::AVAILABILITY_ID)
            || message.present.is_some()
            || message.points.iter().any(|point| point.list.is_some())
    }

    /// Whether its messages need more than decoding: for variants, derived points or modules.
    pub fn needs_derivation(&self) -> bool {
        let mut points = self.messages.iter().flat_map(|message| &message.points);
        self.protocol.spec().has_modules
            || !self.variants.is_empty()
            || points.any(|spec| spec.is_derived || spec.is_input)
    }

    pub fn is_polled(&self, message: &MessageSpec) -> bool {
        // A stack's message comes whenever the first one does.
        let source = if message.is_stack { &self.messages[0] } else { message };
        self.protocol.spec().polls_all || source.request.is_some()
    }

    pub fn variant_groups(&self) -> usize {
        self.variants.iter().map(|variant| variant.group + 1).max().unwrap_or(0)
    }

    /// The variants of one group, with their indexes.
    pub fn variants_of(&self, group: usize) -> impl Iterator<Item = (usize, &Variant)> {
        self.variants.iter().enumerate().filter(move |(_, variant)| variant.group == group)
    }

    /// The points whose value may need the variant of `group`, itself or through an input.
    pub fn points_that_depend_on(&self, group: usize) -> Vec<&PointSpec> {
        let in_group = |variant: usize| self.variants[variant].group == group;
        let has_factor = |spec: &PointSpec| spec.factors.iter().any(|it| in_group(it.variant));
        let mut found = BTreeMap::new();
        for (message, message_spec) in self.messages.iter().enumerate() {
            for (point, spec) in message_spec.points.iter().enumerate() {
                // An input that is derived stands earlier, so it has been looked at.
                let depends = |part: &Formula| match *part {
                    Formula::Variant(variant) => in_group(variant),
                    Formula::Point(at) => {
                        found.contains_key(&at)
                            || has_factor(&self.messages[at.message].points[at.point])
                    }
                    _ => false,
                };
                if has_factor(spec) || spec.formula.as_ref().is_some_and(|it| it.any(&depends)) {
                    found.insert(PointIndex { message, point }, spec);
                }
            }
        }
        found.into_values().collect()
    }

    /// The indexes of the variants that a user names, with commas between them.
    pub fn find_variants(&self, names: &str) -> Result<Vec<usize>, String> {
        let mut found: Vec<usize> = Vec::new();
        for name in names.split(',').map(str::trim) {
            let Some(index) = self.variants.iter().position(|variant| variant.name == name) else {
                let known = choices(name, self.variants.iter().map(|it| it.name.as_str()));
                return Err(format!("the profile has no variant {name:?}; {known}"));
            };
            let mut earlier = found.iter().map(|&other| &self.variants[other]);
            if let Some(other) = earlier.find(|other| other.group == self.variants[index].group) {
                return Err(format!("a device is either {:?} or {name:?}, not both", other.name));
            }
            found.push(index);
        }
        Ok(found)
    }
}
