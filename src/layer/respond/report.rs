//! The decisions of a request's limits, with the names that a response gives them.

use super::headers::{self, Headers};
use super::text::Text;
use crate::description::{Description, HeaderParts};
use crate::few::Few;
use crate::limiter::{Group, Part};
use crate::quota::{Nanos, Window};
use crate::{Decision, Quota};

/// One limit's decision, with what it takes to describe it.
pub(crate) struct Report<'a> {
    pub(super) limiter: &'a str,
    pub(super) quota: &'a Quota,
    pub(super) decision: Decision,
    pub(super) style: Headers,
    description: Option<&'static Description>,
    /// 1 for the first limit with this name, 2 for the second, and so on.
    pub(super) ordinal: u32,
    /// How many limits of its group have this name.
    pub(super) same_name_count: u16,
}

impl<'a> Report<'a> {
    #[inline(always)]
    fn new(limiter: &'a str, quota: &'a Quota, decision: Decision, style: Headers) -> Self {
        Self { limiter, quota, decision, style, description: None, ordinal: 1, same_name_count: 1 }
    }

    #[inline(always)]
    fn described(description: &'static Description, decision: Decision, style: Headers) -> Self {
        let report = Self::new(&description.name, &description.quota, decision, style);
        Self { description: Some(description), ..report }
    }

    /// The pre-rendered header parts, unless there are none or the name has been given a number.
    #[inline]
    pub(super) fn header_parts(&self) -> Option<&'static HeaderParts> {
        Some(&self.description.filter(|_| self.ordinal == 1)?.header_parts)
    }

    /// A window's quoted name: `"api"` alone, or `"api-1s"` and `"api-1d"` for several. A name that
    /// another limit has becomes `"api-2"`.
    #[inline(always)]
    pub(super) fn push_name(&self, text: &mut Text, window: Nanos) {
        match self
            .header_parts()
            .and_then(|header_parts| header_parts.names.get(window_index(self.quota, window)))
        {
            Some(name) => _ = text.push_bytes(name),
            None => self.write_name(text, window),
        }
    }

    fn write_name(&self, text: &mut Text, window: Nanos) {
        text.push("\"").escaped(self.limiter);
        self.push_ordinal(text);
        if self.quota.windows().len() > 1 {
            text.push("-").span(window);
        }
        text.push("\"");
    }

    #[inline]
    pub(super) fn push_ordinal(&self, text: &mut Text) {
        if self.ordinal > 1 {
            text.push("-").number(self.ordinal.into());
        }
    }
}

/// The index of the window with this length. A quota in flight reports length 0, and has one
/// window.
#[inline(always)]
fn window_index(quota: &Quota, window: Nanos) -> usize {
    quota.windows().iter().position(|it| it.length == window).unwrap_or(0)
}

#[inline]
pub(crate) fn description(part: &Part) -> Option<&'static Description> {
    part.uses_initial_quota().then(|| part.limiter.description(describe))?
}

pub(crate) fn describe(limiter: &str, quota: &Quota) -> HeaderParts {
    let report = Report::new(limiter, quota, Decision::UNLIMITED, Headers::default());
    let name = |window: &Window| {
        let mut text = Text::new();
        report.write_name(&mut text, window.length);
        text.as_bytes().into()
    };
    let mut policy = Text::new();
    headers::push_policy(&report, &mut policy);
    HeaderParts { policy: policy.leak_header(), names: quota.windows().iter().map(name).collect() }
}

/// A single limit's [`Report`] of an admission, in half the size, since it is moved with the
/// future.
pub(crate) struct CompactReport {
    description: &'static Description,
    remaining: u64,
    wait: Nanos,
    /// The index of the window that the decision describes.
    window: u8,
    style: Headers,
}

impl CompactReport {
    /// `decision` is an admission by the description's windows.
    #[inline(always)]
    pub(crate) fn new(
        description: &'static Description,
        decision: &Decision,
        style: Headers,
    ) -> Self {
        let window = window_index(&description.quota, decision.window) as u8;
        Self { description, remaining: decision.remaining, wait: decision.wait, window, style }
    }

    /// `None` for a dry run, or if a custom store has judged by other windows.
    #[inline(always)]
    pub(crate) fn of(part: &Part, style: Headers) -> Option<Self> {
        let decision = part.decision().filter(|_| !part.is_dry_run)?;
        let compact = Self::new(description(part)?, decision, style);
        let kept = compact.expand().decision;
        ((kept.limit, kept.window) == (decision.limit, decision.window)).then_some(compact)
    }

    #[inline(always)]
    pub(crate) fn expand(&self) -> Report<'static> {
        let Self { description, remaining, wait, window, style } = *self;
        let Window { limit, length, .. } = description.quota.windows()[usize::from(window)];
        let decision = Decision { limit, window: length, remaining, wait, flags: 0 };
        Report::described(description, decision, style)
    }
}

/// The enforced limits that have a decision, and each log once.
#[inline(always)]
fn reported<'a, 'g>(group: &'a Group<'g>) -> impl Iterator<Item = (&'a Part<'g>, &'a Decision)> {
    let parts = group.parts().iter().filter(|part| !part.is_dry_run && !part.is_repeat());
    parts.filter_map(|part| Some((part, part.decision()?)))
}

/// A report for each enforced limit. `style` maps a member's index to its header style.
#[inline(always)]
pub(crate) fn of<'a>(group: &'a Group, style: impl Fn(usize) -> Headers) -> Few<Report<'a>> {
    let mut reports = Few::Empty;
    reports.reserve(group.parts().len());
    for (part, decision) in reported(group) {
        let report =
            Report::new(part.limiter.name(), part.quota(), *decision, style(part.member_index));
        reports.push_with(|| Report { description: description(part), ..report });
    }
    number_repeated_names(&mut reports);
    reports
}

/// The same reports in a form that outlives the group, if every limit has a description.
#[inline]
pub(crate) fn owned(
    group: &Group,
    style: impl Fn(usize) -> Headers,
) -> Option<Vec<Report<'static>>> {
    let mut reports = Vec::with_capacity(group.parts().len());
    for (part, decision) in reported(group) {
        reports.push(Report::described(description(part)?, *decision, style(part.member_index)));
    }
    number_repeated_names(&mut reports);
    Some(reports)
}

#[inline(always)]
fn number_repeated_names(reports: &mut [Report<'_>]) {
    for later in 1..reports.len() {
        for earlier in 0..later {
            if reports[earlier].limiter.eq_ignore_ascii_case(reports[later].limiter) {
                reports[earlier].same_name_count += 1;
                reports[later].same_name_count += 1;
                reports[later].ordinal += 1;
            }
        }
    }
}
