//! The decisions of a request's limits, with the names that a response gives them.

use std::sync::OnceLock;

use super::headers::Headers;
use super::text::Text;
use crate::few::Few;
use crate::limiter::Group;
use crate::quota::Nanos;
use crate::{Decision, Quota};

/// One limit's decision, with what it takes to describe it.
pub(crate) struct Report<'a> {
    pub(super) limiter: &'a str,
    pub(super) quota: &'a Quota,
    pub(super) decision: &'a Decision,
    pub(super) style: Headers,
    /// Where its policy can be kept for the next response.
    pub(super) policy: Option<&'a OnceLock<Option<&'static [u8]>>>,
    /// Which of the limits with this name it is, from 1.
    pub(super) copy: u64,
    /// How many limits of its group have this name.
    pub(super) namesakes: u64,
}

impl Report<'_> {
    /// A window's quoted name: `"api"` alone, or `"api-1s"` and `"api-1d"` for several. A name that
    /// another limit has becomes `"api-2"`.
    #[inline]
    pub(super) fn push_name(&self, text: &mut Text, window: Nanos) {
        text.push("\"").escaped(self.limiter);
        self.push_copy(text);
        if self.quota.windows().len() > 1 {
            text.push("-").span(window);
        }
        text.push("\"");
    }

    #[inline]
    pub(super) fn push_copy(&self, text: &mut Text) {
        if self.copy > 1 {
            text.push("-").number(self.copy);
        }
    }
}

/// A report for each enforced limit that has a decision, and for each log once. `style` is that of
/// the layer with this place.
#[inline(always)]
pub(crate) fn of<'a>(group: &'a Group, style: impl Fn(usize) -> Headers) -> Few<Report<'a>> {
    let mut reports = Few::Empty;
    for part in group.parts().iter().filter(|part| !part.is_dry_run && !part.is_repeat()) {
        let Some(decision) = part.decision() else { continue };
        let (limiter, quota, style) = (part.limiter.name(), part.quota(), style(part.origin));
        let policy = part.description();
        reports.push_with(|| Report {
            limiter,
            quota,
            decision,
            style,
            policy,
            copy: 1,
            namesakes: 1,
        });
    }
    for later in 1..reports.len() {
        for earlier in 0..later {
            if reports[earlier].limiter.eq_ignore_ascii_case(reports[later].limiter) {
                reports[earlier].namesakes += 1;
                reports[later].namesakes += 1;
                reports[later].copy += 1;
            }
        }
    }
    reports
}
