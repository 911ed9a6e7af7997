//! The paths that a service may take a request's path to mean.
//!
//! axum's router matches the path as it was sent, and then decodes each parameter. `NormalizePath`
//! trims slashes first. `ServeDir` and proxies decode the whole path and drop its empty and dot
//! segments, perhaps only after a router has taken a prefix off. The layer cannot know what is
//! behind it, so the limits of all these readings apply.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use crate::{Error, ErrorKind};

/// What `ServeDir` and most file servers answer for a folder.
pub(super) const INDEX: &str = "index.html";
/// Twice what nginx and most CDNs pass. Encoded in full, such a path still fits in a `Uri`.
const MAX_PATH: usize = 16 << 10;
/// The most segments that a router is taken to strip before it hands over to a nested service.
const MAX_PREFIX: usize = 8;

/// What a cleaned segment has in percent-encoding, beside all that is not ASCII.
const ENCODED: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'%')
    .add(b'/')
    .add(b'<')
    .add(b'>')
    .add(b'?')
    .add(b'\\')
    .add(b'`')
    .add(b'{')
    .add(b'}');

/// The readings of `path` that differ from it. Most paths have none.
#[inline]
pub(crate) fn other_readings(path: &str) -> Result<Vec<String>, Error> {
    if is_plain(path) { Ok(Vec::new()) } else { clean(path) }
}

/// Whether cleaning is sure to leave `path` as it is.
#[inline]
fn is_plain(path: &str) -> bool {
    const NEEDS_CLEANING: u8 = 1;
    const NEEDS_CLEANING_AFTER_SLASH: u8 = 2;
    // Shifted right by one, this is the flag above.
    const IS_SLASH: u8 = 4;
    const FLAGS: [u8; 256] = {
        let mut flags = [NEEDS_CLEANING; 256];
        let mut byte = 0;
        while byte < 128 {
            flags[byte as usize] = match byte {
                b'%' | b'"' | b'\\' | b'{' | b'}' => NEEDS_CLEANING,
                b'.' => NEEDS_CLEANING_AFTER_SLASH,
                b'/' => NEEDS_CLEANING_AFTER_SLASH | IS_SLASH,
                _ => 0,
            };
            byte += 1;
        }
        flags
    };
    // This runs for most requests, so it has no branches.
    let (mut found, mut before) = (0, 0);
    for byte in path.bytes() {
        let flags = FLAGS[usize::from(byte)];
        found |= flags & (NEEDS_CLEANING | before >> 1);
        before = flags;
    }
    found == 0
}

#[inline(never)]
fn clean(path: &str) -> Result<Vec<String>, Error> {
    if path.len() > MAX_PATH {
        let message = "the path is longer than 16 KiB, and is encoded or has `.` or `//` in it";
        return Err(Error::new(ErrorKind::InvalidKey, message));
    }
    let inner = path.trim_matches('/');
    let end = if path.ends_with('/') && !inner.is_empty() { "/" } else { "" };
    let trimmed = ["/", inner, end].concat();

    let mut readings = Vec::new();
    let mut add = |reading: String| {
        if reading != path && !readings.contains(&reading) {
            readings.push(reading);
        }
    };
    for path in [path, &trimmed].into_iter().take(if trimmed == path { 1 } else { 2 }) {
        let mut decoded = String::with_capacity(path.len());
        for segment in path.split('/').skip(1) {
            decoded.push('/');
            push_respelled(&mut decoded, segment);
        }
        if has_odd_segment(&decoded) {
            for (prefix_end, _) in decoded.match_indices('/').take(MAX_PREFIX + 1) {
                let (prefix, rest) = decoded.split_at(prefix_end);
                let rest = decode_slashes(rest);
                add([prefix, &flatten(&rest)].concat());
                // What a handler sees in a wildcard.
                add([prefix, &rest].concat());
            }
        }
        add(decoded);
    }
    add(trimmed);
    Ok(readings)
}

/// The canonical percent-encoding of a segment.
pub(super) fn respell(segment: &str) -> String {
    let mut respelled = String::new();
    push_respelled(&mut respelled, segment);
    respelled
}

fn push_respelled(path: &mut String, segment: &str) {
    path.extend(percent_encode(&decode(segment), ENCODED));
}

pub(crate) fn decode(text: &str) -> Cow<'_, [u8]> {
    percent_decode_str(text).into()
}

/// Whether a respelled path might have an empty or a dot segment, or a slash inside one.
fn has_odd_segment(path: &str) -> bool {
    let is_odd = |rest: &[u8]| {
        matches!(rest, [b'/', b'/' | b'.', ..] | [b'%', b'2', b'F', ..] | [b'%', b'5', b'C', ..])
    };
    (0..path.len()).any(|at| is_odd(&path.as_bytes()[at..]))
}

fn decode_slashes(path: &str) -> String {
    let path = path.replace("%2F", "/");
    if std::path::is_separator('\\') { path.replace("%5C", "/") } else { path }
}

/// The path without its empty and dot segments, as a file system reads it.
fn flatten(path: &str) -> String {
    let mut kept = vec![""];
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => kept.truncate((kept.len() - 1).max(1)),
            name => kept.push(name),
        }
    }
    if matches!(path.rsplit('/').next(), Some("" | "." | "..")) {
        kept.push("");
    }
    kept.join("/")
}
