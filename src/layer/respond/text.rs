//! Builds header values and bodies without `fmt`, which would cost more than the decision.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};

use crate::quota::{Nanos, Span};

/// The size of the stack buffer. Most texts fit, and a larger one takes longer to zero than it
/// saves.
const SHORT: usize = 96;

pub(super) struct Text {
    short: [u8; SHORT],
    len: usize,
    /// The text, once it is longer.
    long: Vec<u8>,
}

impl Text {
    #[inline]
    pub(super) fn new() -> Self {
        Self { short: [0; SHORT], len: 0, long: Vec::new() }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, text: &str) -> &mut Self {
        self.push_bytes(text.as_bytes())
    }

    #[inline(always)]
    pub(super) fn push_bytes(&mut self, text: &[u8]) -> &mut Self {
        match self.short.get_mut(self.len..self.len + text.len()) {
            Some(room) => room.copy_from_slice(text),
            None => self.push_long(text),
        }
        self.len += text.len();
        self
    }

    #[inline]
    fn push_long(&mut self, text: &[u8]) {
        if self.len <= SHORT {
            self.move_to_heap();
        }
        self.long.extend_from_slice(text);
    }

    #[inline(never)]
    fn move_to_heap(&mut self) {
        self.long = Vec::with_capacity(3 * SHORT);
        self.long.extend_from_slice(&self.short[..self.len]);
    }

    #[inline(always)]
    pub(super) fn number(&mut self, number: u64) -> &mut Self {
        self.push(itoa::Buffer::new().format(number))
    }

    /// Starts an item of a list.
    #[inline]
    pub(super) fn next_item(&mut self) -> &mut Self {
        if self.len == 0 { self } else { self.push(", ") }
    }

    /// A time as Go prints it, such as `20ms`, `1.5s` or `6m0s`, rounded up to a millisecond.
    pub(super) fn go_duration(&mut self, time: Nanos) -> &mut Self {
        let millis = whole_millis(time);
        if millis < 1_000 {
            return self.number(millis).push("ms");
        }
        let (seconds, fraction) = (millis / 1_000, millis % 1_000);
        if seconds >= 3_600 {
            self.number(seconds / 3_600).push("h");
        }
        if seconds >= 60 {
            self.number(seconds / 60 % 60).push("m");
        }
        self.number(seconds % 60);
        if fraction > 0 {
            let mut with_leading_zeros = itoa::Buffer::new();
            self.push(".")
                .push(with_leading_zeros.format(1_000 + fraction)[1..].trim_end_matches('0'));
        }
        self.push("s")
    }

    /// Text for a part of a header's name. Each run of what a name cannot hold becomes a `-`.
    pub(super) fn token(&mut self, text: &str) -> &mut Self {
        let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c);
        for (index, word) in text.split(is_separator).filter(|word| !word.is_empty()).enumerate() {
            self.push(if index == 0 { "" } else { "-" }).push(word);
        }
        self
    }

    pub(super) fn span(&mut self, length: Nanos) -> &mut Self {
        let (count, unit) = Span(length).in_largest_unit();
        self.number(count).push(unit)
    }

    /// Text for the inside of a quoted string. JSON and Structured Fields escape printable ASCII
    /// alike; control characters, which neither may hold, become spaces.
    #[inline]
    pub(super) fn escaped(&mut self, mut text: &str) -> &mut Self {
        let is_special = |byte: u8| byte < b' ' || byte == b'"' || byte == b'\\';
        while let Some(at) = text.bytes().position(is_special) {
            self.push(&text[..at]).push(match text.as_bytes()[at] {
                b'"' => "\\\"",
                b'\\' => "\\\\",
                _ => " ",
            });
            text = &text[at + 1..];
        }
        self.push(text)
    }

    #[inline]
    pub(super) fn as_bytes(&self) -> &[u8] {
        self.short.get(..self.len).unwrap_or(&self.long)
    }

    #[inline]
    pub(super) fn body_after(&self, start: &str) -> Bytes {
        [start.as_bytes(), self.as_bytes()].concat().into()
    }

    /// A header that is never freed, so that its clones need no reference count.
    pub(super) fn leak_header(&self) -> Option<HeaderValue> {
        HeaderValue::from_maybe_shared(Bytes::from_static(self.as_bytes().to_vec().leak())).ok()
    }

    /// Copies the text out and starts afresh. Sharing one buffer costs more in reference counts.
    #[inline(always)]
    pub(super) fn take_header(&mut self) -> Option<HeaderValue> {
        let value = HeaderValue::from_bytes(self.as_bytes()).ok();
        self.len = 0;
        value
    }

    pub(super) fn take_header_name(&mut self) -> Option<HeaderName> {
        let name = HeaderName::from_bytes(self.as_bytes()).ok();
        self.len = 0;
        name
    }
}

/// Counts and waits are mostly small, and then need no allocation.
#[inline(always)]
pub(super) fn number_header(number: u64) -> HeaderValue {
    static SMALL: LazyLock<Vec<String>> =
        LazyLock::new(|| (0..=1_000).map(|number| number.to_string()).collect());
    match usize::try_from(number).ok().and_then(|number| SMALL.get(number)) {
        Some(text) => HeaderValue::from_static(text),
        None => number.into(),
    }
}

/// Rounded up, so that waiting this long is always enough.
pub(super) fn whole_seconds(wait: Nanos) -> u64 {
    wait.div_ceil(1_000_000_000)
}

pub(super) fn whole_millis(wait: Nanos) -> u64 {
    wait.div_ceil(1_000_000)
}
