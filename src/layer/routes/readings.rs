//! The paths that a service may take a request's path to mean.
//!
//! axum's router matches the path as it was sent, and then decodes each parameter. `NormalizePath`
//! trims slashes first. `ServeDir` and proxies decode the whole path and drop its empty and dot
//! segments, perhaps only after a router has taken a prefix off. The layer cannot know what is
//! behind it, so the limits of all these readings apply.

use std::borrow::Cow;

use http::Uri;
use percent_encoding::{percent_decode_str, percent_encode_byte};

use crate::{Error, ErrorKind};

/// What `ServeDir` and most file servers answer for a folder.
pub(super) const INDEX: &str = "index.html";
/// Twice what nginx and most CDNs pass. Encoded in full, such a path still fits in a `Uri`.
const MAX_PATH: usize = 16 << 10;
/// The most segments that a router is taken to strip before it hands over to a nested service.
const MAX_PREFIX: usize = 8;

/// Each reading costs about what a plain path of its length does, so their number is bounded, and so
/// is their length in all: a multiple of the path's own, and some more. A path with two URLs in it has five.
const MAX_READINGS: usize = 16;
const MAX_GROWTH: usize = 5;
const SPARE_BYTES: usize = 1 << 10;

/// Whether a cleaned segment has this byte as it is, and not in percent-encoding.
const IS_UNENCODED: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], b'!');
    while byte <= b'~' {
        table[byte as usize] = !matches!(
            byte,
            b'"' | b'#' | b'%' | b'/' | b'<' | b'>' | b'?' | b'\\' | b'`' | b'{' | b'}'
        );
        byte += 1;
    }
    table
};

/// A request's own URI and its other readings. They are in its extensions while it is tried under each.
#[derive(Clone)]
pub(crate) struct Sent {
    pub(crate) uri: Uri,
    pub(crate) readings: Vec<String>,
}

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
    let mut readings =
        Readings { path, room: MAX_GROWTH * path.len() + SPARE_BYTES, found: Vec::new() };
    let respelled = respell(path);
    readings.add_respelled(&respelled)?;
    if path.starts_with("//") || path.ends_with("//") {
        readings.add_respelled(&trim(&respelled))?;
        readings.add(&trim(path), "")?;
    }
    Ok(readings.found)
}

/// The path with one slash for those that it starts with, and one for those that it ends with.
fn trim(path: &str) -> String {
    let inner = path.trim_matches('/');
    let end = if path.ends_with('/') && !inner.is_empty() { "/" } else { "" };
    ["/", inner, end].concat()
}

struct Readings<'a> {
    path: &'a str,
    /// The bytes that further readings may take.
    room: usize,
    found: Vec<String>,
}

impl Readings<'_> {
    /// Adds the reading that these two parts make, unless it is known.
    fn add(&mut self, start: &str, end: &str) -> Result<(), Error> {
        let is_same = |known: &str| {
            known.len() == start.len() + end.len() && known.strip_prefix(start) == Some(end)
        };
        if is_same(self.path) || self.found.iter().any(|known| is_same(known)) {
            return Ok(());
        }
        if self.found.len() == MAX_READINGS || self.room < start.len() + end.len() {
            let message =
                "the path can be read in too many ways; put fewer of `//`, `/.` and `%2F` in it";
            return Err(Error::new(ErrorKind::InvalidKey, message));
        }
        self.room -= start.len() + end.len();
        self.found.push([start, end].concat());
        Ok(())
    }

    fn add_respelled(&mut self, path: &str) -> Result<(), Error> {
        if ["//", "/.", "%2F", "%5C"].iter().any(|odd| path.contains(odd)) {
            self.add_for_each_prefix(path)?;
        }
        self.add(path, "")
    }

    /// Adds what a nested service makes of `path`, for each prefix that a router may have taken off.
    /// It goes from the longest prefix to none, so that each part of the path is read once.
    fn add_for_each_prefix(&mut self, path: &str) -> Result<(), Error> {
        let prefix_ends: Vec<_> = path.match_indices('/').take(MAX_PREFIX + 1).collect();
        // What a handler sees in a wildcard, and what a file server does.
        let (mut decoded, mut flat) = (String::new(), Flattened::default());
        let (mut read_from, known) = (path.len(), self.found.len());
        for (prefix_end, _) in prefix_ends.into_iter().rev() {
            let part = decode_slashes(&path[prefix_end..read_from]);
            decoded.insert_str(0, &part);
            flat.prepend(&part);
            self.add(&path[..prefix_end], &decoded)?;
            self.add(&path[..prefix_end], &flat.path)?;
            read_from = prefix_end;
        }
        // The cleanest goes first, because a limit takes its key from the first reading that it matches.
        self.found[known..].reverse();
        Ok(())
    }
}

/// The end of a path without its empty and dot segments, as a file system reads it.
#[derive(Default)]
struct Flattened {
    path: String,
    /// The `..` segments that have not yet met the segment that they undo.
    steps_up: usize,
}

impl Flattened {
    /// `part` starts with a slash.
    fn prepend(&mut self, part: &str) {
        if self.path.is_empty() && ["/", "/.", "/.."].iter().any(|end| part.ends_with(end)) {
            self.path.push('/');
        }
        // Each run of kept segments, from the last.
        let (mut kept, mut run_end, mut end) = (Vec::new(), part.len(), part.len());
        for segment in part.as_bytes()[1..].rsplit(|&byte| byte == b'/') {
            let start = end - segment.len() - 1;
            let is_name = !matches!(segment, b"" | b"." | b"..");
            if !is_name || self.steps_up > 0 {
                self.steps_up =
                    self.steps_up + usize::from(segment == b"..") - usize::from(is_name);
                kept.extend(Some(&part[end..run_end]).filter(|run| !run.is_empty()));
                run_end = start;
            }
            end = start;
        }
        kept.push(&part[..run_end]);
        self.path.insert_str(0, &kept.into_iter().rev().collect::<String>());
    }
}

/// The canonical percent-encoding of each segment of `path`.
pub(super) fn respell(path: &str) -> String {
    let (mut respelled, mut rest) = (String::with_capacity(path.len()), path.as_bytes());
    let digit = |digit: &u8| char::from(*digit).to_digit(16);
    while let [first, after @ ..] = rest {
        let escaped = match rest {
            [b'%', high, low, ..] => digit(high).zip(digit(low)),
            _ => None,
        };
        let byte;
        (byte, rest) =
            escaped.map_or((*first, after), |(high, low)| ((high << 4 | low) as u8, &after[2..]));
        if IS_UNENCODED[usize::from(byte)] || *first == b'/' {
            respelled.push(byte.into());
        } else {
            respelled += percent_encode_byte(byte);
        }
    }
    respelled
}

pub(crate) fn decode(text: &str) -> Cow<'_, [u8]> {
    percent_decode_str(text).into()
}

fn decode_slashes(path: &str) -> String {
    let path = if path.contains("%2F") { path.replace("%2F", "/") } else { path.into() };
    if std::path::is_separator('\\') { path.replace("%5C", "/") } else { path }
}
