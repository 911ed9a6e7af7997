//! The one value that a request gives for a header, a query parameter or a cookie.

use std::fmt;

use crate::{Error, ErrorKind};

/// Room for a large JWT, and a bound on what one request can have hashed.
const MAX_VALUE: usize = 16 << 10;

/// A named place in a request.
#[derive(Clone)]
pub(super) struct Source {
    /// As in "the `x-api-key` header".
    description: String,
    missing: Error,
}

impl Source {
    pub(super) fn new(name: &str, kind: &str) -> Self {
        let description = format!("the `{name}` {kind}");
        let missing = Error::new(ErrorKind::MissingKey, format!("{description} is missing"));
        Self { description, missing }
    }

    /// Two different values are an error, since the limiter and the handler might read different
    /// ones.
    #[inline]
    pub(super) fn only_value<T: AsRef<[u8]>>(
        &self,
        mut values: impl Iterator<Item = T>,
    ) -> Result<T, Error> {
        let value = values.next().ok_or_else(|| self.missing.clone())?;
        if value.as_ref().len() > MAX_VALUE {
            Err(self.invalid("is longer than 16 KiB"))
        } else if values.any(|other| other.as_ref() != value.as_ref()) {
            Err(self.invalid("appears twice, with different values"))
        } else if value.as_ref().is_empty() {
            Err(self.missing.clone())
        } else {
            Ok(value)
        }
    }

    #[cold]
    pub(super) fn invalid(&self, flaw: &str) -> Error {
        Error::new(ErrorKind::InvalidKey, format!("{} {flaw}", self.description))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
