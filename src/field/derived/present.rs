//! Computes a message's `present` from the values of that message alone.

use super::evaluate::Scope;
use super::inputs::{Arrival, Inputs, Key, NoValue};
use super::modules::Modules;
use crate::config::Device;
use crate::model::{Raw, Values};
use crate::profile::PointIndex;

/// Whether the device has the part that the message with this index describes. `values` are its
/// decoded points. It is `None` if the answer depends on a register that did not come.
pub fn is_present(device: &Device, message: usize, values: &Values) -> Option<bool> {
    let spec = &device.profile.messages[message];
    let (mut inputs, arrival) = (Inputs::default(), Arrival::default());
    let decoded = spec.points.iter().enumerate().filter(|(_, it)| it.is_decoded());
    for ((point, it), raw) in decoded.zip(values.iter()) {
        if it.is_input && raw != Raw::Absent {
            let key = Key { index: PointIndex { message, point }, module: 0, item: 0 };
            inputs.set(key, Ok(raw), arrival);
        }
    }
    let modules = &Modules::default();
    let scope = Scope {
        device,
        inputs: &inputs,
        modules,
        variants: None,
        message,
        arrival,
        module: Some(0),
        item: 1,
    };
    match scope.holds(spec.present.as_ref()?) {
        Err(NoValue::Missing) => None,
        outcome => Some(outcome == Ok(true)),
    }
}
