//! Fast paths for limits in memory: a lone check, and a group whose limits all have room.

use tokio::time::Instant;

use super::part::Part;
use super::{Group, Limiter};
use crate::store::{Check, Extended};
use crate::{Decision, Error, Key, MemoryStore};

/// A limiter in memory whose initial quota is still in force, and has windows.
pub(crate) struct FastLimiter<'a> {
    limiter: &'a Limiter,
    store: &'a MemoryStore,
}

impl Limiter {
    #[inline(always)]
    pub(crate) fn fast_path(&self) -> Option<FastLimiter<'_>> {
        let applies = self.0.changed_quota.get().is_none() && !self.0.initial_quota.is_in_flight();
        Some(FastLimiter { limiter: self, store: self.0.memory.as_ref().filter(|_| applies)? })
    }
}

impl FastLimiter<'_> {
    /// [`Limiter::check`], with no future.
    #[inline(always)]
    pub(crate) fn check(self, key: Key) -> Result<Decision, Error> {
        let Self { limiter, store } = self;
        let quota = &limiter.0.initial_quota;
        limiter.counted(store.check_now(limiter.log(key, quota), quota, 1), 1)
    }
}

impl Group<'_> {
    /// Returns whether the group is admitted. If not, nothing is charged or decided.
    #[inline]
    pub(super) fn admit_in_memory(&mut self) -> bool {
        if self.parts.len() > Limiter::MAX_GROUP || !admit(&mut self.parts, &mut None) {
            return false;
        }
        let store_of = |part: &Part| part.limiter.0.memory.as_ref().map(Extended::id);
        let spans_stores = self.parts.iter().any(|it| store_of(it) != store_of(&self.parts[0]));
        for part in self.parts.iter() {
            part.limiter.0.memory.as_ref().inspect(|store| store.keep_to_the_cap());
            if spans_stores {
                part.note_room();
            }
        }
        true
    }
}

/// Each key stays locked while those after it are decided, so the step is atomic even across stores.
/// Two parts about one log need the same lock, so such a group is left to the general path.
fn admit(parts: &mut [Part], instant: &mut Option<Instant>) -> bool {
    let Some((part, others)) = parts.split_first_mut() else { return true };
    let Some(store) = &part.limiter.0.memory else { return false };
    let check = Check { log: part.log(), quota: part.quota(), cost: part.cost };
    let admitted = store.admit_with(check, instant, |instant| admit(others, instant));
    admitted.map(|answer| part.checked(Ok(answer))).is_some()
}
