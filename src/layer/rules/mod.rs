//! Limits as data.

mod client_ip;
mod fields;
mod file;
mod key;
mod limit;
mod plan;
mod value;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use http::request::Parts;
use serde::{Deserialize, Deserializer};

use self::fields::in_field;
use self::file::File;
use self::key::Extractor;
use self::limit::{Limit, location};
pub use self::plan::Plan;
use self::value::{Flaw, Value};
use super::hooks::Hook;
use super::member::Member;
use crate::{Error, KeyExtractor, Limiter, Quota, telemetry};

/// Limits as data, for [`SlidingWindowLayer::from_rules`](crate::SlidingWindowLayer::from_rules).
///
/// Read them with any serde format that describes itself, such as TOML, YAML or JSON. Every limit that
/// matches a request applies, as one group. An error names the limit, the field and the fix.
///
/// ```
/// use tower_sliding_window::Rules;
///
/// let rules: Rules = toml::from_str(r#"
///     [client_ip]
///     trust_proxies = ["10.0.0.0/8"]
///
///     [[limit]]
///     name = "address"
///     key = "ip"
///     quota = "100/min"
///     except = ["/health"]
///
///     [[limit]]
///     name = "login"
///     routes = ["POST /login"]
///     key = "ip"
///     quota = "5/15m, ban 1h"
///     refund = ["2xx"]
/// "#)?;
/// assert!(rules.names().eq(["address", "login"]));
/// # Ok::<(), toml::de::Error>(())
/// ```
///
/// | A limit's field | Holds |
/// |---|---|
/// | `name` | its identity, under which its history is kept |
/// | `key` | `ip`, `global`, `route`, `header:NAME`, `query:NAME`, `cookie:NAME`, `path:NAME`, a [registered](Self::with_key) name, or a list of these |
/// | `quota` | a [`Quota`] as text |
/// | `routes` | the [patterns](crate::SlidingWindowLayer::route) that it covers; without any, all |
/// | `except` | the patterns that it leaves out |
/// | `plans` | a quota for each [`Plan`] |
/// | `cost` | a cost for each pattern, or one for all |
/// | `refund` | the statuses that are not charged: `"2xx"`, `404`, `"500-504"` |
/// | `dry_run` | whether it only reports |
///
/// The first three are required. `client_ip` has the settings of [`ClientIp`](crate::key::ClientIp).
/// There can be 10,000 limits with 100,000 routes, and 1,000 entries in a field.
#[derive(Clone)]
pub struct Rules {
    file: File,
    registered: Registered,
}

/// What the program adds to its files, by name.
#[derive(Clone, Default)]
pub(super) struct Registered {
    keys: BTreeMap<String, Extractor>,
    estimates: BTreeMap<String, Hook<Parts, u64>>,
}

impl Rules {
    /// The names of the limits, in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.file.limits.iter().map(|limit| limit.name.as_str())
    }

    /// Lets a limit's `key` be `name`. The layer keeps this for every reload.
    ///
    /// ```
    /// use tower_sliding_window::{MemoryStore, Rules, SlidingWindowLayer, key};
    ///
    /// #[derive(Clone)]
    /// struct Account(i64);
    ///
    /// let text = r#"limit = [{ name = "api", key = "account", quota = "10/s" }]"#;
    /// let account = key::from_fn(|request| request.extensions.get().map(|&Account(id)| id));
    /// let rules = toml::from_str::<Rules>(text)?.with_key("account", account);
    /// let layer = SlidingWindowLayer::from_rules(&rules, MemoryStore::new())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If a file could not refer to `name`: it is built in, or has other characters than letters,
    /// digits, `_`, `-` and `.`.
    #[must_use]
    #[track_caller]
    pub fn with_key(mut self, name: &str, extractor: impl KeyExtractor) -> Self {
        let name = name.trim().to_lowercase();
        assert!(
            key::is_free_name(&name),
            "{name:?} cannot name a key; pick a word such as `account`"
        );
        self.registered.keys.insert(name, Arc::new(extractor));
        self
    }

    /// Gives the limit named `limit` an [`estimate_fn`](crate::SlidingWindowLayer::estimate_fn), as
    /// for the tokens of an LLM. The layer keeps this for every reload.
    ///
    /// That limit can then have no `cost`. If the rules have no such limit, each load logs a warning.
    /// It is no error, so that an operator can take the limit out.
    ///
    /// ```
    /// use tower_sliding_window::{MemoryStore, Rules, SlidingWindowLayer};
    ///
    /// let text = r#"limit = [{ name = "tokens", key = "ip", quota = "10000/min" }]"#;
    /// let rules = toml::from_str::<Rules>(text)?.with_estimate("tokens", |_request| 900);
    /// let layer = SlidingWindowLayer::from_rules(&rules, MemoryStore::new())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_estimate(
        mut self,
        limit: &str,
        estimate: impl Fn(&Parts) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.registered.estimates.insert(limit.trim().into(), Arc::new(estimate));
        self
    }

    /// The name and the plans of each limit that has some.
    pub(super) fn plans(&self) -> impl Iterator<Item = (String, BTreeMap<Plan, Quota>)> {
        let with_plans = self.file.limits.iter().filter(|limit| !limit.plans.is_empty());
        with_plans.map(|limit| (limit.name.clone(), limit.plans.clone()))
    }

    /// Builds a member for each limit. Also returns the keys and estimates that they use: those
    /// `kept` from earlier rules, and those that these add.
    ///
    /// `template` has the store. `limiter` is called only once nothing can fail.
    pub(super) fn members(
        &self,
        (template, kept): (&Limiter, &Registered),
        limiter: impl Fn(&str, Quota) -> Limiter,
    ) -> Result<(Vec<Member>, Registered), Error> {
        let mut registered = kept.clone();
        registered.keys.extend(self.registered.keys.clone());
        registered.estimates.extend(self.registered.estimates.clone());

        let extractors =
            self.file.limits.iter().map(|limit| self.check(limit, template, &registered));
        let extractors = extractors.collect::<Result<Vec<_>, _>>().map_err(Error::config)?;
        for name in registered.estimates.keys().filter(|name| !self.names().any(|own| own == *name))
        {
            tracing::warn!(
                "the program has an estimate for the limit {name:?}, which the rules lack"
            );
        }
        let members = self.file.limits.iter().zip(extractors).map(|(limit, extractor)| {
            if let Some(cost) = limit.cost_that_never_fits() {
                let flaw =
                    format!("{cost} is above every quota, so such requests are always refused");
                tracing::warn!("{}", in_field(&location(&limit.name), "cost", &flaw));
            }
            let mut member = limit.member(limiter(&limit.name, limit.quota), extractor);
            if let Some(estimate) = registered.estimates.get(&limit.name) {
                (member.cost_fn, member.is_metered) = (Some(estimate.clone()), true);
            }
            member
        });
        Ok((members.collect(), registered))
    }

    /// Checks that the store can enforce a limit and that its key is known, and returns its
    /// extractor.
    fn check(
        &self,
        limit: &Limit,
        template: &Limiter,
        registered: &Registered,
    ) -> Result<Extractor, Flaw> {
        let flawed = |field: &str, flaw: &str| in_field(&location(&limit.name), field, flaw);
        let plans = limit.plans.values().map(|quota| ("plans", quota));
        for (field, quota) in [("quota", &limit.quota)].into_iter().chain(plans) {
            let fix = "the store cannot hold bans or slots in flight; give it plain windows";
            template.can_enforce(quota).map_err(|_| flawed(field, fix))?;
        }
        if limit.cost.is_some() && registered.estimates.contains_key(&limit.name) {
            return Err(flawed("cost", "the program estimates this limit's costs; remove it"));
        }
        key::resolve(&limit.key, &self.file.client_ip, &registered.keys)
            .map_err(|it| flawed("key", &it))
    }
}

impl Registered {
    pub(super) fn has_estimates(&self) -> bool {
        !self.estimates.is_empty()
    }
}

impl<'de> Deserialize<'de> for Rules {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer);
        let file = value.and_then(|value| File::read(&value).map_err(serde::de::Error::custom));
        // Most bad files end here, and never reach `reload`.
        let file = file.inspect_err(|_| telemetry::reloads(0, 1))?;
        Ok(Self { file, registered: Registered::default() })
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let File { client_ip, limits } = &self.file;
        f.debug_struct("Rules")
            .field("client_ip", client_ip)
            .field("limits", limits)
            .finish_non_exhaustive()
    }
}
