//! The decisions of a request's limits, with the names that a response gives them.

use super::headers::Headers;
use super::text::Text;
use crate::few::Few;
use crate::quota::Nanos;
use crate::{Decision, Quota};

/// One limit's decision, with what it takes to describe it.
pub(crate) struct Report<'a> {
    pub(super) limiter: &'a str,
    pub(super) quota: &'a Quota,
    pub(super) decision: &'a Decision,
    pub(super) style: Headers,
    /// Which of the limits with this name it is, from 1.
    pub(super) copy: u64,
    /// How many limits of its group have this name.
    pub(super) namesakes: u64,
}

impl<'a> Report<'a> {
    #[inline]
    pub(crate) fn new(
        limiter: &'a str,
        quota: &'a Quota,
        decision: &'a Decision,
        style: Headers,
    ) -> Self {
        Self { limiter, quota, decision, style, copy: 1, namesakes: 1 }
    }

    /// A window's quoted name: `"api"` alone, or `"api-1s"` and `"api-1d"` for several. A name that
    /// another limit has becomes `"api-2"`.
    pub(super) fn push_name(&self, text: &mut Text, window: Nanos) {
        text.push("\"").escaped(self.limiter);
        self.push_copy(text);
        if self.quota.windows().len() > 1 {
            text.push("-").span(window);
        }
        text.push("\"");
    }

    pub(super) fn push_copy(&self, text: &mut Text) {
        if self.copy > 1 {
            text.push("-").number(self.copy);
        }
    }
}

/// Collects a group's reports, and numbers those that share a name.
#[inline]
pub(crate) fn numbered<'a>(reports: impl Iterator<Item = Report<'a>>) -> Few<Report<'a>> {
    let mut reports: Few<_> = reports.collect();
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
