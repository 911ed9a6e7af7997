//! Builds header values and bodies without `fmt`, which would cost more than the decision.

use bytes::Bytes;
use http::{HeaderName, HeaderValue};

use crate::quota::{Nanos, Span};

pub(super) struct Text(Vec<u8>);

impl Text {
    pub(super) fn new() -> Self {
        Self(Vec::with_capacity(256))
    }

    #[inline]
    pub(super) fn push(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    pub(super) fn number(&mut self, number: u64) -> &mut Self {
        self.push(itoa::Buffer::new().format(number))
    }

    /// Starts an item of a list.
    #[inline]
    pub(super) fn next_item(&mut self) -> &mut Self {
        if self.0.is_empty() { self } else { self.push(", ") }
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
        for byte in text.bytes() {
            if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
                self.0.push(byte);
            } else if self.0.last() != Some(&b'-') {
                self.0.push(b'-');
            }
        }
        self
    }

    pub(super) fn span(&mut self, length: Nanos) -> &mut Self {
        let (count, unit) = Span(length).in_largest_unit();
        self.number(count).push(unit)
    }

    /// Text for the inside of a quoted string. JSON and Structured Fields escape printable ASCII
    /// alike; control characters, which neither may hold, become spaces.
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

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn into_body(self) -> Bytes {
        self.0.into()
    }

    /// Copies the text out and starts afresh. Sharing one buffer costs more in reference counts.
    pub(super) fn take_header(&mut self) -> Option<HeaderValue> {
        let value = HeaderValue::from_bytes(&self.0).ok();
        self.0.clear();
        value
    }

    pub(super) fn take_header_name(&mut self) -> Option<HeaderName> {
        let name = HeaderName::from_bytes(&self.0).ok();
        self.0.clear();
        name
    }
}

/// Rounded up, so that waiting this long is always enough.
pub(super) fn whole_seconds(wait: Nanos) -> u64 {
    wait.div_ceil(1_000_000_000)
}

pub(super) fn whole_millis(wait: Nanos) -> u64 {
    wait.div_ceil(1_000_000)
}
