//! How the requests of two patterns relate, for finding rules that can never apply.

use super::pattern::Pattern;
use super::segment::Segment;

/// Whether every request that matches `inner` matches `outer`.
pub(crate) fn covers(outer: &Pattern, inner: &Pattern) -> bool {
    let has_method = match inner.method() {
        Some(method) => outer.rank(method).is_some(),
        None => outer.method().is_none(),
    };
    has_method && path_covers(outer.cleaned_segments(), inner.cleaned_segments())
}

/// Whether some request matches both, with or without a last slash.
pub(crate) fn overlaps(a: &Pattern, b: &Pattern) -> bool {
    let share_method = match (a.method(), b.method()) {
        (Some(of_a), Some(of_b)) => a.rank(of_b).or(b.rank(of_a)).is_some(),
        _ => true,
    };
    share_method && paths_overlap(a.cleaned_segments(), b.cleaned_segments())
}

fn path_covers(outer: &[Segment], inner: &[Segment]) -> bool {
    let ([first, outer_rest @ ..], [other, inner_rest @ ..]) = (outer, inner) else {
        return outer.is_empty() && inner.is_empty();
    };
    let ((prefix, suffix), (start, end)) = (first.ends(), other.ends());
    // A parameter or a wildcard takes at least one byte.
    let has_value =
        !matches!(other, Segment::Literal(text) if text.len() <= prefix.len() + suffix.len());
    match first {
        Segment::Literal(_) => first == other && path_covers(outer_rest, inner_rest),
        Segment::Parameter { .. } => {
            let fits = start.starts_with(prefix) && end.ends_with(suffix) && has_value;
            fits && !other.is_wildcard() && path_covers(outer_rest, inner_rest)
        }
        Segment::Wildcard { .. } => {
            start.starts_with(prefix) && (has_value || !inner_rest.is_empty())
        }
    }
}

fn paths_overlap(a: &[Segment], b: &[Segment]) -> bool {
    let is_end = |path: &[Segment]| path.is_empty() || path == [Segment::Literal(String::new())];
    let ([first_a, rest_a @ ..], [first_b, rest_b @ ..]) = (a, b) else {
        return is_end(a) && is_end(b);
    };
    let is_open = first_a.is_wildcard() || first_b.is_wildcard();
    segments_overlap(first_a, first_b) && (is_open || paths_overlap(rest_a, rest_b))
}

fn segments_overlap(a: &Segment, b: &Segment) -> bool {
    let ((start_a, end_a), (start_b, end_b)) = (a.ends(), b.ends());
    let a_fits_b = (start_a.starts_with(start_b), end_a.ends_with(end_b));
    let b_fits_a = (start_b.starts_with(start_a), end_b.ends_with(end_a));
    match (a, b) {
        (Segment::Literal(_), Segment::Literal(_)) => a == b,
        (Segment::Literal(_), _) => a_fits_b == (true, true),
        (_, Segment::Literal(_)) => b_fits_a == (true, true),
        _ => (a_fits_b.0 || b_fits_a.0) && (a_fits_b.1 || b_fits_a.1),
    }
}
