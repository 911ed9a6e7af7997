use std::fmt;

use redis::{FromRedisValue, Value};

/// A server's `maxmemory-policy`, if it would tell.
#[derive(Clone, Default)]
pub(crate) struct EvictionPolicy(Option<String>);

impl EvictionPolicy {
    pub(crate) fn named(name: &str) -> Self {
        Self(Some(name.trim().to_owned()).filter(|name| !name.is_empty()))
    }

    /// From the reply to `INFO memory`.
    pub(crate) fn from_info(reply: Value) -> Self {
        let info = String::from_redis_value(reply).unwrap_or_default();
        Self::named(
            info.lines().find_map(|line| line.strip_prefix("maxmemory_policy:")).unwrap_or(""),
        )
    }

    pub(super) fn name(&self) -> Option<&str> {
        self.0.as_deref()
    }

    pub(crate) fn is_known(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn is_known_to_evict(&self) -> bool {
        self.is_known() && self.may_evict()
    }

    /// Every log has a TTL, so the `volatile-*` policies evict them as the `allkeys-*` ones do.
    pub(crate) fn may_evict(&self) -> bool {
        self.0.as_deref() != Some("noeviction")
    }
}

/// What is wrong with a policy that may evict, and the fix.
impl fmt::Display for EvictionPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(name) => write!(f, "its `maxmemory-policy` is {name:?}, which evicts live logs")?,
            None => f.write_str("its `maxmemory-policy` cannot be read without `+info`")?,
        }
        f.write_str("; it must be `noeviction`")
    }
}
