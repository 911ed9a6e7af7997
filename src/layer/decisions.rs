use std::borrow::Cow;

use super::respond::report;
use crate::Decision;
use crate::few::Few;
use crate::limiter::Group;

/// Each limit's decision on a request, by its limiter's name.
///
/// [Joined layers](crate::SlidingWindowLayer::and) and layers made from rules put this in the
/// extensions of each request that they pass, and of each 429. It has the limits that applied, dry
/// runs included.
///
/// ```
/// use axum::Extension;
/// use tower_sliding_window::Decisions;
///
/// async fn handler(Extension(decisions): Extension<Decisions>) -> String {
///     let left = decisions.get("tokens").map(|tokens| tokens.remaining());
///     format!("{left:?} tokens left")
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Decisions(Few<(Cow<'static, str>, Decision)>);

impl Decisions {
    /// The decision of the limiter with this name. Of several, it is the one that matters.
    pub fn get(&self, limiter: &str) -> Option<Decision> {
        Decision::most_important_of(limiter, self.iter())
    }

    /// Each limiter's name and decision, in the order of the layers.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Decision)> {
        self.0.iter().map(|(limiter, decision)| (&**limiter, *decision))
    }

    #[inline]
    pub(super) fn add(&mut self, group: &Group) {
        self.0.reserve(group.parts().len());
        for part in group.parts() {
            let Some(decision) = part.decision() else { continue };
            let kept = report::description(part).map(|kept| Cow::Borrowed(&*kept.name));
            let name = kept.unwrap_or_else(|| part.limiter.name().to_owned().into());
            self.0.push_with(|| (name, *decision));
        }
    }
}
