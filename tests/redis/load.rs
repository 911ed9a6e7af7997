//! Steady load from three replicas, for the tests that break something under it.
//!
//! The load moves on to a new key every few calls, so that some keys are always part-way to their
//! limit when the failure comes. The window outlasts the test. Every other call is a group, which
//! also takes a slot in flight and settles an estimate.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use tower_sliding_window::{Decision, Limiter, Quota, RedisStore};

use crate::servers::{eventually, limiter};

const LIMIT: u64 = 10;
const REPLICAS: usize = 3;
const CALLS_PER_KEY: u64 = 60;
const KEYS_AT_ONCE: u64 = 8;

#[derive(Default)]
struct Record {
    calls: u64,
    admissions: HashMap<u64, Admissions>,
    /// For each replica, how many decisions in a row Redis has made.
    shared_streak: [u64; REPLICAS],
    local_decisions: [u64; REPLICAS],
}

#[derive(Debug, Default)]
struct Admissions {
    shared: u64,
    by_replica: [u64; REPLICAS],
    /// For each replica, its own admissions as of its last local one.
    known_when_local: [u64; REPLICAS],
    local: [u64; REPLICAS],
}

pub struct Load {
    record: Arc<Mutex<Record>>,
    callers: JoinSet<()>,
    replicas: Vec<Limiter>,
}

impl Load {
    pub async fn start(open: impl Fn() -> RedisStore) -> Self {
        let replicas = (0..REPLICAS).map(|_| limiter("10/hour", open())).collect();
        let mut load = Self { record: Arc::default(), callers: JoinSet::new(), replicas };
        for replica in (0..REPLICAS).cycle().take(4 * REPLICAS) {
            load.callers.spawn(call(load.replicas[replica].clone(), replica, load.record.clone()));
        }
        load.until_shared().await;
        load
    }

    /// Waits until every replica has made a good run of decisions through Redis.
    pub async fn until_shared(&self) {
        self.record.lock().unwrap().shared_streak = [0; REPLICAS];
        let is_shared = async || self.record.lock().unwrap().shared_streak.iter().all(|&n| n > 300);
        eventually("Redis decides for every replica", is_shared).await;
    }

    /// Waits until every replica has made a good number of decisions by itself.
    pub async fn until_local(&self) {
        self.record.lock().unwrap().local_decisions = [0; REPLICAS];
        let is_local =
            async || self.record.lock().unwrap().local_decisions.iter().all(|&n| n > 100);
        eventually("every replica decides by itself", is_local).await;
    }

    /// Checks the documented bound: Redis admits the limit once for each history that it had, and
    /// a replica admits by itself only while its own admissions are under the limit. Then checks
    /// that the limit is exact again.
    pub async fn finish(mut self, histories: u64) {
        self.until_shared().await;
        self.callers.abort_all();
        while let Some(caller) = self.callers.join_next().await {
            assert!(caller.unwrap_err().is_cancelled(), "a check failed");
        }
        for admissions in self.record.lock().unwrap().admissions.values() {
            assert!(admissions.shared <= histories * LIMIT, "{admissions:?}");
            assert!(admissions.local.iter().all(|&local| local <= LIMIT), "{admissions:?}");
            assert!(admissions.known_when_local.iter().all(|&own| own <= LIMIT), "{admissions:?}");
        }
        for key in 0..20 {
            let mut admitted = 0;
            for replica in self.replicas.iter().cycle().take(30) {
                admitted += u64::from(replica.check(("after", key)).await.unwrap().is_allowed());
            }
            assert_eq!(admitted, LIMIT);
        }
    }
}

/// The key's own decision, beside limits that always have room.
async fn in_a_group(limiter: &Limiter, key: u64) -> Decision {
    let tokens = limiter.ask(("tokens", key)).quota(Quota::per_hour(999_999)).estimate(100);
    let slot = limiter.ask(key).quota(Quota::in_flight(999));
    let charge = Limiter::charge_all([limiter.ask(key), tokens, slot]).await.unwrap();
    let (_, decision) = charge.decisions().next().unwrap();
    assert_eq!(decision.is_allowed(), charge.decision().is_allowed());
    // A settlement whose reply is lost in the failure is an error.
    let _may_be_lost = charge.settle(fastrand::u64(..200)).await;
    decision
}

async fn call(limiter: Limiter, replica: usize, record: Arc<Mutex<Record>>) {
    let mut is_group = false;
    loop {
        let (key, own_before) = {
            let mut record = record.lock().unwrap();
            record.calls += 1;
            let lane = record.calls % KEYS_AT_ONCE;
            // The lanes are staggered, so that their keys are at different stages.
            let key =
                (record.calls / KEYS_AT_ONCE + 7 * lane) / CALLS_PER_KEY * KEYS_AT_ONCE + lane;
            (key, record.admissions.entry(key).or_default().by_replica[replica])
        };
        is_group = !is_group;
        let decision = if is_group {
            in_a_group(&limiter, key).await
        } else {
            limiter.check(key).await.unwrap()
        };
        {
            let record = &mut *record.lock().unwrap();
            let admissions = record.admissions.entry(key).or_default();
            let admitted = u64::from(decision.is_allowed());
            admissions.by_replica[replica] += admitted;
            if decision.is_local() {
                record.shared_streak[replica] = 0;
                record.local_decisions[replica] += 1;
                admissions.local[replica] += admitted;
                let known = &mut admissions.known_when_local[replica];
                *known = (*known).max(admitted * (own_before + 1));
            } else {
                record.shared_streak[replica] += 1;
                admissions.shared += admitted;
            }
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
