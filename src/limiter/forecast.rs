//! Works out when a waiter's turn will come, counting those ahead of it.

use super::Group;
use super::line::Ahead;
use super::part::Part;
use super::replies::join;
use crate::Decision;
use crate::store::Reply;

impl Group<'_> {
    /// Predicts each part's answer, assuming that the waiters `ahead` of it are admitted first,
    /// each as soon as it fits. It charges nothing.
    pub(super) async fn forecast(&mut self, ahead: impl Fn(usize) -> Ahead) {
        let (mut owners, mut peeks) = (Vec::new(), Vec::new());
        for (at, part) in self.parts.iter().enumerate().filter(|(_, part)| !part.is_dry_run) {
            if ahead(at).units == 0 || !part.quota().can_fit(part.total_cost()) {
                peeks.push(part.peek(part.quota(), part.total_cost()));
            } else {
                let windows = 0..part.quota().windows().len();
                peeks.extend(windows.map(|window| turn_in(part, window, ahead(at))));
            }
            owners.resize(peeks.len(), at);
        }
        owners.iter().for_each(|&at| self.parts[at].answer = None);
        for (at, answer) in owners.into_iter().zip(join(peeks).await) {
            // An error is kept, or else the longest wait.
            let severity =
                |answer: &Result<Decision, _>| answer.as_ref().map_or(u64::MAX, |it| it.wait);
            let held = &mut self.parts[at].answer;
            if held.as_ref().is_none_or(|held| severity(held) < severity(&answer)) {
                *held = Some(answer);
            }
        }
    }
}

/// When the request's turn comes in one window. Under a queue, a window admits one limit's worth
/// each round, which lasts as long as the window. So the wait is the full rounds ahead, plus the
/// time until the remainder fits. That is exact for one window and equal costs, and otherwise a
/// lower bound.
fn turn_in(part: &Part, index: usize, ahead: Ahead) -> Reply<Decision> {
    let (quota, window, cost) = (*part.quota(), part.quota().windows()[index], part.total_cost());
    let left_over = ahead.common_cost.filter(|&it| it == cost).map_or(0, |it| window.limit % it);
    let units_a_round = window.limit - left_over;
    let units_before_our_last = ahead.units.saturating_add(cost) - 1;
    let rounds = if quota.is_in_flight() { 0 } else { units_before_our_last / units_a_round };
    let with_less_room = quota.lowered(index, units_before_our_last % units_a_round);
    part.peek(&with_less_room, 1).and_then(move |decision| {
        let rest = if decision.is_allowed() { 0 } else { decision.wait };
        let wait = rounds.saturating_mul(window.length).saturating_add(rest);
        Ok(decision.behind_others(&quota, index, wait.max(1)))
    })
}
