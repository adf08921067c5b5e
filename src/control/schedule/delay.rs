//! Draws the random delay of a new schedule.

use super::{DeviceSchedule, StoredSlot};
use crate::model::Schedule;

/// The delay of `new` in milliseconds. It neither interrupts a running slot that `new` has too, nor
/// brings back one that has ended.
pub fn draw(
    new: &Schedule,
    old: Option<&DeviceSchedule>,
    now_ms: i64,
    random: &mut fastrand::Rng,
) -> u64 {
    let most = new.randomize.as_millis() as u64;
    let Some(old) = old else { return random.u64(0..=most) };
    let old_delay = old.stored.delay_ms;
    if old.is_running() && (1..=most).contains(&old_delay) {
        return old_delay;
    }
    let as_sent = |unix_ms: i64| unix_ms.saturating_sub_unsigned(old_delay);
    let is_sent_again =
        |slot: &&StoredSlot| new.slots.iter().any(|it| it.start_unix_ms == as_sent(slot.start_ms));
    let running = old.slots_left().first().filter(|_| old.is_running()).filter(is_sent_again);
    // With a shorter delay, the running slot might be over.
    if running.is_some_and(|slot| as_sent(slot.end_ms) <= now_ms) {
        return old_delay;
    }
    // The running slot's start and the ends of those before it must stay in the past.
    let ends = old.slots_ended().filter(is_sent_again).map(|slot| slot.end_ms);
    let latest = ends.chain(running.map(|slot| slot.start_ms)).max();
    let room = latest.map_or(most, |at| old_delay + now_ms.saturating_sub(at).max(0) as u64);
    random.u64(0..=most.min(room))
}
