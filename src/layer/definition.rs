//! A layer's definitions, in code or from rules, and the policy that is built from them.

use std::ops::Deref;
use std::sync::Arc;

use super::member::Member;
use super::policy::Policy;
#[cfg(feature = "serde")]
use super::reload::{FromRules, Reloadable};

/// One of the layers that were joined.
#[derive(Clone)]
pub(super) enum Definition {
    Code(Box<Member>),
    #[cfg(feature = "serde")]
    Rules(FromRules),
}

pub(super) type Setting = Arc<dyn Fn(&mut Member) + Send + Sync>;

impl Definition {
    pub(super) fn set(&mut self, setting: &Setting) {
        match self {
            Self::Code(member) => setting(member),
            #[cfg(feature = "serde")]
            Self::Rules(rules) => rules.settings.push(setting.clone()),
        }
    }

    fn members(&self) -> Vec<Member> {
        match self {
            Self::Code(member) => vec![Member::clone(member)],
            #[cfg(feature = "serde")]
            Self::Rules(rules) => rules.members(),
        }
    }
}

pub(super) fn policy_of(definitions: &[Definition]) -> Arc<Policy> {
    // Rules always count as joined, so that a reload down to one limit does not take `Decisions`
    // away from handlers.
    let is_joined = !matches!(definitions, [Definition::Code(_)]);
    Arc::new(Policy::new(definitions.iter().flat_map(Definition::members).collect(), is_joined))
}

/// The policy in force.
#[derive(Clone)]
pub(super) enum PolicyHandle {
    Fixed(Arc<Policy>),
    #[cfg(feature = "serde")]
    Reloadable(Arc<Reloadable>),
}

/// The policy that one request keeps to, even if a reload happens meanwhile.
pub(super) enum PolicyGuard<'a> {
    Fixed(&'a Arc<Policy>),
    #[cfg(feature = "serde")]
    Reloadable(arc_swap::Guard<Arc<Policy>>),
}

impl PolicyHandle {
    pub(super) fn new(definitions: &[Definition]) -> Self {
        #[cfg(feature = "serde")]
        if let Some(reloadable) = Reloadable::subscribe(definitions) {
            return Self::Reloadable(reloadable);
        }
        Self::Fixed(policy_of(definitions))
    }

    #[inline(always)]
    pub(super) fn load(&self) -> PolicyGuard<'_> {
        match self {
            Self::Fixed(policy) => PolicyGuard::Fixed(policy),
            #[cfg(feature = "serde")]
            Self::Reloadable(reloadable) => PolicyGuard::Reloadable(reloadable.policy.load()),
        }
    }
}

impl Deref for PolicyGuard<'_> {
    type Target = Arc<Policy>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Policy> {
        match self {
            Self::Fixed(policy) => policy,
            #[cfg(feature = "serde")]
            Self::Reloadable(policy) => policy,
        }
    }
}
