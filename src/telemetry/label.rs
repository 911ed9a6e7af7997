//! The `limiter` label of a limiter's metrics.

use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;

/// Bounds the series of a program that makes unnamed limiters as it runs. Any more share one label.
const MAX_NUMBERED: usize = 100;

#[derive(Clone)]
pub(super) struct LimiterLabel {
    pub(super) text: Arc<str>,
    /// Keeps an unnamed limiter's number taken, for as long as it or one of its routes lives.
    _number: Option<Arc<()>>,
}

impl LimiterLabel {
    pub(super) fn named(name: &str) -> Self {
        Self { text: name.into(), _number: None }
    }

    /// `name` with the lowest number that is free: `default`, `default-2`, `default-3`.
    pub(super) fn numbered(name: &str) -> Self {
        static HOLDERS: Mutex<[Weak<()>; MAX_NUMBERED]> =
            Mutex::new([const { Weak::new() }; MAX_NUMBERED]);

        let mut holders = lock(&HOLDERS);
        let Some(index) = holders.iter().position(|holder| holder.strong_count() == 0) else {
            return Self::named(&format!("{name}-more"));
        };
        let number = Arc::new(());
        holders[index] = Arc::downgrade(&number);
        let text = if index == 0 { name.to_owned() } else { format!("{name}-{}", index + 1) };
        Self { text: text.into(), _number: Some(number) }
    }

    pub(super) fn with_suffix(&self, suffix: &str) -> Self {
        Self { text: format!("{} {suffix}", self.text).into(), ..self.clone() }
    }
}
