//! What is left to do for an admitted request, once the service has answered it.

use http::{HeaderMap, request};

use super::Headers;
use super::admission::Admission;
use super::respond::report::{self, CompactReport, Report};
use super::respond::{caching, headers};
use crate::limiter::Group;

/// Kept small, because it is moved with the response's future.
pub(super) enum AfterResponse {
    Nothing,
    /// One limit's headers, which need no allocation.
    OneReport {
        report: CompactReport,
        allows_heuristic_caching: bool,
    },
    Reports {
        reports: Vec<Report<'static>>,
        allows_heuristic_caching: bool,
    },
    Admission(Box<Admission>),
}

impl AfterResponse {
    /// The headers of an admitted group, if all of its limits have theirs ready-made.
    #[inline(always)]
    pub(super) fn headers(
        request: &request::Parts,
        group: &Group,
        style: impl Fn(usize) -> Headers,
    ) -> Option<Self> {
        let allows_heuristic_caching = caching::allows_heuristic_caching(request);
        if let [part] = group.parts()
            && let Some(report) = CompactReport::of(part, style(part.member_index))
        {
            return Some(Self::OneReport { report, allows_heuristic_caching });
        }
        Some(Self::Reports { reports: report::owned(group, style)?, allows_heuristic_caching })
    }

    #[inline(always)]
    pub(super) fn write_headers(&mut self, response: &mut HeaderMap) {
        match self {
            Self::OneReport { report, allows_heuristic_caching } => headers::write_unless_shared(
                &mut [report.expand()],
                *allows_heuristic_caching,
                response,
            ),
            Self::Reports { reports, allows_heuristic_caching } => {
                headers::write_unless_shared(reports, *allows_heuristic_caching, response)
            }
            Self::Nothing | Self::Admission(_) => {}
        }
    }

    #[inline]
    pub(super) fn take_admission(&mut self) -> Option<Box<Admission>> {
        match std::mem::replace(self, Self::Nothing) {
            Self::Admission(admission) => Some(admission),
            _ => None,
        }
    }
}
