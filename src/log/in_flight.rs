//! Slots in flight. Their holders are in this process, so they are a count that never expires.

use super::{Log, NoRoom};
use crate::quota::Nanos;

impl Log {
    #[inline]
    pub(super) fn slots_held(&self) -> u64 {
        self.extras.as_ref().map_or(0, |extras| extras.slots_held)
    }

    pub(super) fn take_slots(
        &mut self,
        slots: u64,
        now: Nanos,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let extras = self.extras_if_room(may_grow)?;
        if extras.slots_held == 0 {
            extras.held_since = now;
        }
        extras.slots_held = extras.slots_held.saturating_add(slots);
        Ok(())
    }

    /// Frees slots that were taken at `time`, and returns how many. Slots from before `held_since`
    /// were already freed by a reset, and must not be freed twice.
    pub(super) fn free_slots(&mut self, time: Nanos, slots: u64) -> u64 {
        let Some(extras) = self.extras.as_mut().filter(|it| it.held_since <= time) else {
            return 0;
        };
        let freed = slots.min(extras.slots_held);
        extras.slots_held -= freed;
        freed
    }
}
