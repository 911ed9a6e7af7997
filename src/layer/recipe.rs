//! What a layer is made of, and the policy that its services get from that.

use std::ops::Deref;
use std::sync::Arc;

use super::member::Member;
use super::policy::Policy;
#[cfg(feature = "serde")]
use super::reload::{FromRules, Live};

/// One of the layers that were joined.
#[derive(Clone)]
pub(super) enum Piece {
    Code(Box<Member>),
    #[cfg(feature = "serde")]
    Rules(FromRules),
}

pub(super) type Setting = Arc<dyn Fn(&mut Member) + Send + Sync>;

impl Piece {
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

pub(super) fn policy_of(pieces: &[Piece]) -> Arc<Policy> {
    // Rules count as joined however many limits they have, so that a reload breaks no handler.
    let is_joined = !matches!(pieces, [Piece::Code(_)]);
    Arc::new(Policy::new(pieces.iter().flat_map(Piece::members).collect(), is_joined))
}

/// The policy in force.
#[derive(Clone)]
pub(super) enum Current {
    Fixed(Arc<Policy>),
    #[cfg(feature = "serde")]
    Live(Arc<Live>),
}

/// One request's view of it.
pub(super) enum Loaded<'a> {
    Fixed(&'a Arc<Policy>),
    #[cfg(feature = "serde")]
    Live(arc_swap::Guard<Arc<Policy>>),
}

impl Current {
    pub(super) fn new(pieces: &[Piece]) -> Self {
        #[cfg(feature = "serde")]
        if let Some(live) = Live::follow(pieces) {
            return Self::Live(live);
        }
        Self::Fixed(policy_of(pieces))
    }

    #[inline(always)]
    pub(super) fn load(&self) -> Loaded<'_> {
        match self {
            Self::Fixed(policy) => Loaded::Fixed(policy),
            #[cfg(feature = "serde")]
            Self::Live(live) => Loaded::Live(live.policy.load()),
        }
    }
}

impl Deref for Loaded<'_> {
    type Target = Arc<Policy>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Policy> {
        match self {
            Self::Fixed(policy) => policy,
            #[cfg(feature = "serde")]
            Self::Live(policy) => policy,
        }
    }
}
