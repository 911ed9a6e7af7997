//! Layers whose limits come from [`Rules`], and change while they run.
//!
//! A reload builds a whole new policy beside the old one, and swaps a pointer. A request keeps the
//! policy that it started with.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::definition::{Definition, Setting, policy_of};
use super::member::Member;
use super::policy::Policy;
use super::rules::Registered;
use crate::sync::lock;
use crate::{Error, Limiter, Plan, Quota, Rules, SlidingWindowLayer, Store, key, telemetry};

/// The rules of a layer and of all its clones.
struct SharedRules {
    /// Supplies the store for the limits.
    template: Limiter,
    loaded: ArcSwap<LoadedRules>,
    policies: Mutex<Vec<Weak<Reloadable>>>,
}

#[derive(Default)]
struct LoadedRules {
    members: Vec<Member>,
    limiters: HashMap<String, Limiter>,
    plans: HashMap<String, BTreeMap<Plan, Quota>>,
    registered: Registered,
}

/// Rules as part of a layer, with the builder calls to apply again after each reload.
#[derive(Clone)]
pub(super) struct FromRules {
    shared: Arc<SharedRules>,
    pub(super) settings: Vec<Setting>,
}

/// A policy that is rebuilt whenever any of its rules are reloaded.
pub(super) struct Reloadable {
    definitions: Vec<Definition>,
    pub(super) policy: ArcSwap<Policy>,
}

impl SlidingWindowLayer {
    /// Enforces `rules`, with their logs in `store`.
    ///
    /// The limits act as [joined](Self::and) layers do. A setting that is made on this layer applies to
    /// each, over what the rules say, and lasts through every [reload](Self::reload). It cannot end a
    /// limit's dry run.
    ///
    /// ```
    /// use tower_sliding_window::{Headers, MemoryStore, Rules, SlidingWindowLayer};
    ///
    /// let text = r#"limit = [{ name = "address", key = "ip", quota = "100/min" }]"#;
    /// let layer = SlidingWindowLayer::from_rules(&toml::from_str::<Rules>(text)?, MemoryStore::new())?
    ///     .headers(Headers::XRateLimit);
    ///
    /// layer.reload(&toml::from_str(&text.replace("100", "50"))?)?;
    /// assert_eq!(layer.limiter("address").unwrap().quota().to_string(), "50/min");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a limit's key is unknown, or the store cannot enforce its quota.
    pub fn from_rules(rules: &Rules, store: impl Store) -> Result<Self, Error> {
        let template = Limiter::template("rules", Arc::new(store))?;
        let shared =
            SharedRules { template, loaded: ArcSwap::default(), policies: Mutex::default() };
        shared.load(rules)?;
        Ok(Self::of(vec![Definition::Rules(FromRules {
            shared: Arc::new(shared),
            settings: Vec::new(),
        })]))
    }

    /// Replaces the rules, for every clone of this layer and every service made from one.
    ///
    /// Each request sees the old rules or the new, and none waits. A limit keeps its history by its
    /// name. Requests that are held or in flight finish under the rules that they began with.
    ///
    /// # Errors
    ///
    /// As [`Self::from_rules`], and then nothing changes. Also if this layer has no rules, or joins two
    /// sets of them.
    pub fn reload(&self, rules: &Rules) -> Result<(), Error> {
        let mut shared_rules = shared_rules(self.definitions());
        let reloaded = match (shared_rules.next(), shared_rules.next()) {
            (Some(shared), None) => shared.load(rules),
            (None, _) => Err(Error::config("only a layer made by `from_rules` can reload")),
            _ => Err(Error::config(
                "this layer joins two sets of rules; reload each through a clone from before `and`",
            )),
        };
        telemetry::reloads(reloaded.is_ok().into(), reloaded.is_err().into());
        match &reloaded {
            Ok(()) => tracing::info!(limits = rules.names().len(), "reloaded the rules"),
            Err(error) => tracing::warn!("keeping the rules as they were: {error}"),
        }
        reloaded
    }

    /// The limiter of the rules' limit with this name, for [`usage`](Limiter::usage),
    /// [`reset`](Limiter::reset) and [`ban`](Limiter::ban). It keeps the limit's present `quota`.
    /// For one of its `plans`, use [`Self::limiter_for`].
    pub fn limiter(&self, name: &str) -> Option<Limiter> {
        shared_rules(self.definitions())
            .find_map(|it| it.loaded.load().limiters.get(name.trim()).cloned())
    }

    /// [`Self::limiter`] under the quota that a request with `plan` gets, as for a usage endpoint.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use tower_sliding_window::{MemoryStore, Plan, SlidingWindowLayer};
    ///
    /// let text = r#"limit = [{ name = "api", key = "query:key", quota = "5/s", plans.pro = "90/s" }]"#;
    /// let layer = SlidingWindowLayer::from_rules(&toml::from_str(text)?, MemoryStore::new())?;
    ///
    /// let pro = layer.limiter_for("api", &Plan::new("pro")).unwrap();
    /// assert_eq!(pro.usage("key-1").await?.remaining(), 90);
    /// # Ok(()) }
    /// ```
    pub fn limiter_for(&self, name: &str, plan: &Plan) -> Option<Limiter> {
        shared_rules(self.definitions()).find_map(|shared| {
            let loaded = shared.loaded.load();
            let limiter = loaded.limiters.get(name.trim())?;
            let quota = loaded.plans.get(limiter.name()).and_then(|plans| plans.get(plan));
            Some(quota.map_or_else(|| limiter.clone(), |quota| limiter.with_quota(*quota)))
        })
    }
}

fn shared_rules(definitions: &[Definition]) -> impl Iterator<Item = &SharedRules> {
    definitions.iter().filter_map(|definition| match definition {
        Definition::Rules(rules) => Some(&*rules.shared),
        Definition::Code(_) => None,
    })
}

/// One global lock for all reloads, since a policy can depend on several sets of rules. No request
/// takes it.
fn reload_lock() -> MutexGuard<'static, ()> {
    static RELOAD_LOCK: Mutex<()> = Mutex::new(());
    lock(&RELOAD_LOCK)
}

impl SharedRules {
    fn load(&self, rules: &Rules) -> Result<(), Error> {
        let _reloading = reload_lock();
        let old = self.loaded.load_full();
        let limiter = |name: &str, quota| match old.limiters.get(name) {
            Some(limiter) => limiter.with_quota(quota),
            None => self.template.in_same_store(name, quota),
        };
        let (members, registered) = rules.members((&self.template, &old.registered), limiter)?;
        let limiters = members.iter().map(|it| (it.limiter.name().to_owned(), it.limiter.clone()));
        self.loaded.store(Arc::new(LoadedRules {
            limiters: limiters.collect(),
            plans: rules.plans().collect(),
            members,
            registered,
        }));
        for reloadable in lock(&self.policies).iter().filter_map(Weak::upgrade) {
            reloadable.policy.store(policy_of(&reloadable.definitions));
        }
        Ok(())
    }
}

impl FromRules {
    pub(super) fn members(&self) -> Vec<Member> {
        let loaded = self.shared.loaded.load_full();
        // A member that matches no request. It keeps the `Meter` in the extensions even if a reload
        // removes every metered limit, so that handlers do not fail.
        let mut placeholder = Member::new(self.shared.template.clone(), Arc::new(key::Global));
        (placeholder.routes_only, placeholder.dry_run) = (true, true);
        placeholder.is_metered = loaded.registered.has_estimates();

        let mut members = [&loaded.members[..], &[placeholder]].concat();
        for member in &mut members {
            let dry_run = member.dry_run;
            self.settings.iter().for_each(|setting| setting(member));
            // `.dry_run(false)` must not enforce what the operator is only trying out.
            member.dry_run |= dry_run;
        }
        members
    }
}

impl Reloadable {
    /// `None` if no definition comes from rules.
    pub(super) fn subscribe(definitions: &[Definition]) -> Option<Arc<Self>> {
        shared_rules(definitions).next()?;
        let _reloading = reload_lock();
        let reloadable = Arc::new(Self {
            definitions: definitions.to_vec(),
            policy: policy_of(definitions).into(),
        });
        for shared in shared_rules(definitions) {
            let mut policies = lock(&shared.policies);
            policies.retain(|policy| policy.strong_count() > 0);
            policies.push(Arc::downgrade(&reloadable));
        }
        Some(reloadable)
    }
}
