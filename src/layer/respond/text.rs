//! Builds header values and bodies without `fmt`, which would cost more than the decision.

use bytes::Bytes;
use http::HeaderValue;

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
}

/// Rounded up, so that waiting this long is always enough.
pub(super) fn whole_seconds(wait: Nanos) -> u64 {
    wait.div_ceil(1_000_000_000)
}
