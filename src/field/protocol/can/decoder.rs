//! Finds the device and the message of a CAN frame, by the bits of its id that the profiles heed.

use std::collections::{BTreeMap, BTreeSet};

use super::CanFrame;
use crate::config::Device;
use crate::field::{ById, Fault, Sink};
use crate::model::Uptime;
use crate::profile::IdPattern;

/// Whose a frame is, and the id that the profile has for it.
#[derive(Clone, Copy)]
pub struct Route {
    /// An index into the devices that the decoder was given.
    pub member: usize,
    pub id: u32,
}

struct Member {
    device: Device,
    by_id: ById,
    is_heard: bool,
}

/// Decodes the frames of a bus, or of a log.
pub struct Decoder {
    members: Vec<Member>,
    routes: BTreeMap<IdPattern, Route>,
    /// Those of the routes, the one with the most bits first.
    masks: Vec<u32>,
}

impl Decoder {
    pub fn new(devices: &[(usize, Device)]) -> Self {
        let mut routes = BTreeMap::new();
        // What is only ignored goes in first, and so gives way to another device's message.
        for (member, (_, device)) in devices.iter().enumerate() {
            for &id in &device.profile.ignore {
                routes.insert(device.can_ids().pattern(id, device.address), Route { member, id });
            }
            for id in device.subscriptions.iter().map(|it| it.id) {
                let sent = device.can_ids().sent_to(id, device.address);
                routes.insert(IdPattern::whole(sent), Route { member, id });
            }
        }
        for (member, (_, device)) in devices.iter().enumerate() {
            routes.extend(messages(device).into_iter().map(|(it, id)| (it, Route { member, id })));
        }
        let masks: BTreeSet<u32> = routes.keys().map(|pattern| pattern.mask).collect();
        let mut masks: Vec<u32> = masks.into_iter().collect();
        masks.sort_by_key(|mask| mask.count_zeros());
        let member = |indexed: &(usize, Device)| Member {
            device: indexed.1.clone(),
            by_id: ById::new(std::slice::from_ref(indexed)),
            is_heard: false,
        };
        Self { members: devices.iter().map(member).collect(), routes, masks }
    }

    pub fn device(&self, member: usize) -> &Device {
        &self.members[member].device
    }

    pub fn withdraw(&mut self, Route { member, id }: Route, now: Uptime, sink: &mut dyn Sink) {
        self.members[member].by_id.withdraw(id, now, sink);
    }

    /// Returns the frame's route, if a profile has its id.
    pub fn decode(&mut self, frame: &CanFrame, now: Uptime, sink: &mut dyn Sink) -> Option<Route> {
        let patterns =
            self.masks.iter().map(|&it| IdPattern::of_frame(frame.id, frame.is_extended, it));
        let Some(&route) = patterns.into_iter().find_map(|it| self.routes.get(&it)) else {
            let other_unit = self.other_address(frame).map(|unit| Fault::OtherUnit { unit });
            sink.fault(other_unit.unwrap_or(Fault::UnknownId { id: frame.id }), now);
            return None;
        };
        let member = &mut self.members[route.member];
        member.is_heard |= member.by_id.sender(route.id).is_some();
        member.by_id.decode(route.id, &frame.data, now, sink);
        Some(route)
    }

    /// The address in a frame that a device which is still silent could send. Once it has been
    /// heard, other addresses are just other devices.
    fn other_address(&self, frame: &CanFrame) -> Option<u8> {
        let silent = self.members.iter().filter(|member| !member.is_heard);
        let mut addressed = silent.map(|it| &it.device).filter(|it| it.can_ids().address.is_some());
        addressed.find_map(|device| {
            device.profile.spoken().iter().find_map(|spec| {
                let place = device.can_ids().address_in(spec.id, device.address)?;
                let any = device.can_ids().pattern(spec.id, device.address).without(place.mask());
                let is_its = any == IdPattern::of_frame(frame.id, frame.is_extended, any.mask);
                is_its.then(|| place.take(frame.id))
            })
        })
    }
}

/// The pattern of each of a device's messages, with its id.
///
/// A DBC file may have one message in several layouts, by its source. The one that is written with
/// the device's address is then taken, and if there is none, none is.
fn messages(device: &Device) -> Vec<(IdPattern, u32)> {
    let ids = device.can_ids();
    let mut alike: BTreeMap<IdPattern, Vec<u32>> = BTreeMap::new();
    for spec in device.profile.spoken() {
        alike.entry(ids.pattern(spec.id, device.address)).or_default().push(spec.id);
    }
    let choose = |(pattern, candidates): (IdPattern, Vec<u32>)| match candidates[..] {
        [only] => Some((pattern, only)),
        _ => Some((
            pattern,
            candidates.into_iter().find(|&id| ids.sent_by(id, device.address) == id)?,
        )),
    };
    alike.into_iter().filter_map(choose).collect()
}
