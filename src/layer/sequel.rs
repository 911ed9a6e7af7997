//! What is left to do for an admitted request, once the service has answered it.

use http::{HeaderMap, request};

use super::Headers;
use super::admission::Admission;
use super::respond::report::{self, Brief, Report};
use super::respond::{caching, headers};
use crate::limiter::Group;

/// It is small, because it is copied with the response's future.
pub(super) enum Sequel {
    Nothing,
    /// Headers that need no box and nothing of the charge.
    OneReport {
        report: Brief,
        allows_guessing: bool,
    },
    Reports {
        reports: Vec<Report<'static>>,
        allows_guessing: bool,
    },
    More(Box<Admission>),
}

impl Sequel {
    /// The headers of an admitted group, if all of its limits have theirs ready-made.
    #[inline(always)]
    pub(super) fn headers(
        request: &request::Parts,
        group: &Group,
        style: impl Fn(usize) -> Headers,
    ) -> Option<Self> {
        let allows_guessing = caching::allows_guessing(request);
        if let [part] = group.parts()
            && let Some(report) = Brief::of(part, style(part.origin))
        {
            return Some(Self::OneReport { report, allows_guessing });
        }
        Some(Self::Reports { reports: report::lasting(group, style)?, allows_guessing })
    }

    #[inline(always)]
    pub(super) fn write_headers(&mut self, response: &mut HeaderMap) {
        match self {
            Self::OneReport { report, allows_guessing } => {
                headers::write_unless_shared(&mut [report.expand()], *allows_guessing, response)
            }
            Self::Reports { reports, allows_guessing } => {
                headers::write_unless_shared(reports, *allows_guessing, response)
            }
            Self::Nothing | Self::More(_) => {}
        }
    }

    #[inline]
    pub(super) fn take_admission(&mut self) -> Option<Box<Admission>> {
        match std::mem::replace(self, Self::Nothing) {
            Self::More(admission) => Some(admission),
            _ => None,
        }
    }
}
