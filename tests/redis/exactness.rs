//! Redis gives the memory store's answers, to every replica.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use tower_sliding_window::store::{Check, Extended, LogId, Receipt, Reply, conformance};
use tower_sliding_window::{
    Decision, MemoryStore, Quota, RedisStore, SlidingWindowLayer, Store, Usage, key,
};

use crate::servers::{Server, admitted_at_once, eventually, limiter, strict};
use crate::support::{quota, secs, statuses};

#[tokio::test]
async fn conforms() {
    let server = Server::start("").await;
    conformance::run(|clock| strict(&server.url()).clock(clock)).await;
}

/// Asks both stores and compares, which also covers what the model leaves open.
struct Both {
    redis: RedisStore,
    memory: MemoryStore,
    /// For each limiter, the quota in counter mode that it has had, or `None` once it has left that
    /// for another. The stores merge slots at different moments, which only another quota can see.
    slotted: Mutex<HashMap<String, Option<Quota>>>,
}

impl Both {
    fn must_agree(&self, log: LogId<'_>, quota: &Quota) -> bool {
        let mut slotted = self.slotted.lock().unwrap();
        match slotted.get_mut(log.limiter()) {
            Some(before) => {
                *before = before.filter(|before| before == quota);
                return before.is_some();
            }
            None if quota.windows().iter().all(|window| window.resolution().is_none()) => {}
            None => _ = slotted.insert(log.limiter().into(), Some(*quota)),
        }
        true
    }
}

fn same<T: PartialEq + Debug + Send + 'static>(redis: Reply<T>, memory: Reply<T>) -> Reply<T> {
    Reply::later(async {
        let (answer, expected) = (redis.await, memory.await);
        assert_eq!(answer, expected);
        answer
    })
}

/// Keeps both stores' stamps in the receipt.
fn agreed(
    redis: (Decision, Receipt),
    memory: (Decision, Receipt),
    must_agree: bool,
) -> (Decision, Receipt) {
    let ((decision, Receipt([a, b, ..])), (expected, Receipt([c, d, ..]))) = (redis, memory);
    assert!(decision == expected || !must_agree, "{decision:?} is not {expected:?}");
    (decision, Receipt([a, b, c, d]))
}

impl Extended for Both {
    fn id(&self) -> usize {
        self.redis.id()
    }

    fn check_all(
        &self,
        checks: &[Check<'_>],
        may_charge: bool,
    ) -> Reply<Option<Vec<(Decision, Receipt)>>> {
        let (redis, memory) =
            (self.redis.check_all(checks, may_charge), self.memory.check_all(checks, may_charge));
        let must_agree = checks.iter().all(|check| self.must_agree(check.log, check.quota));
        Reply::later(async move {
            let both = redis.await?.unwrap().into_iter().zip(memory.await?.unwrap());
            Ok(Some(both.map(|(redis, memory)| agreed(redis, memory, must_agree)).collect()))
        })
    }

    fn record(&self, check: Check<'_>) -> Reply<()> {
        same(self.redis.record(check), self.memory.record(check))
    }

    fn ban(&self, log: LogId<'_>, length: Duration) -> Reply<()> {
        same(self.redis.ban(log, length), self.memory.ban(log, length))
    }
}

impl Store for Both {
    fn extended(&self) -> Option<&dyn Extended> {
        Some(self)
    }

    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        let (redis, memory) =
            (self.redis.check(log, quota, cost), self.memory.check(log, quota, cost));
        let must_agree = self.must_agree(log, quota);
        Reply::later(async move { Ok(agreed(redis.await?, memory.await?, must_agree)) })
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        let Receipt([a, b, c, d]) = receipt;
        let (redis, memory) = (Receipt([a, b, 0, 0]), Receipt([c, d, 0, 0]));
        same(self.redis.refund(log, redis, cost), self.memory.refund(log, memory, cost))
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        let redis = self.redis.usage(log, quota);
        if self.must_agree(log, quota) { same(redis, self.memory.usage(log, quota)) } else { redis }
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        same(self.redis.reset(log), self.memory.reset(log))
    }
}

#[tokio::test]
async fn every_answer_is_the_memory_stores() {
    let server = Server::start("").await;
    conformance::run(|clock| {
        let clock = Arc::new(clock);
        let copy = clock.clone();
        let redis = strict(&server.url()).clock(move || copy());
        Both { redis, memory: MemoryStore::new().clock(move || clock()), slotted: Mutex::default() }
    })
    .await;
}

#[tokio::test]
async fn two_replicas_admit_exactly_the_limit_between_them() {
    let server = Server::start("").await;
    let running = || limiter("5/60s", strict(&server.url()));
    let frozen = || limiter("5/60s", strict(&server.url()).prefix("frozen:").clock(|| secs(7)));
    assert_eq!(admitted_at_once(&[running(), running()], "key", 100).await, 5);
    assert_eq!(admitted_at_once(&[frozen(), frozen()], "key", 100).await, 5);
}

#[tokio::test]
async fn a_routes_quota_is_shared_over_replicas() {
    let server = Server::start("").await;
    let replica = || {
        SlidingWindowLayer::new(limiter("9/min", strict(&server.url())), key::ClientIp::new())
            .route("POST /login/{user}", quota("1/min"))
            .refund_if(|response| response.status.is_server_error())
    };
    assert_eq!(statuses(&replica(), &["POST /login/a", "/status/500"]).await, [200, 500]);
    assert_eq!(statuses(&replica(), &["POST /login/b"]).await, [429]);
    assert_eq!(statuses(&replica(), &["/"; 10]).await[8..], [200, 429]);
}

#[tokio::test]
async fn a_replicas_own_clock_does_not_matter() {
    let server = Server::start("").await;
    let [a, b] = [(); 2].map(|()| limiter("1/10s", strict(&server.url())));
    assert!(a.check("key").await.unwrap().is_allowed());
    tokio::time::pause();
    tokio::time::advance(secs(30)).await;
    tokio::time::resume();
    assert!(b.check("key").await.unwrap().retry_after().is_some_and(|wait| wait <= secs(10)));
}

#[tokio::test]
async fn a_clock_that_reads_tokios_paused_time_sees_it() {
    let (server, start) = (Server::start("").await, tokio::time::Instant::now());
    let limiter = limiter("1/min", strict(&server.url()).clock(move || start.elapsed()));
    assert!(limiter.check("key").await.unwrap().is_allowed());
    tokio::time::pause();
    tokio::time::advance(secs(61)).await;
    assert!(limiter.check("key").await.unwrap().is_allowed());
    assert_eq!(limiter.check("key").await.unwrap().retry_after(), Some(secs(60)));
}

#[tokio::test]
async fn a_flushed_script_is_sent_again() {
    let server = Server::start("").await;
    let limiter = limiter("3/min", strict(&server.url()));
    for remaining in [2, 1, 0] {
        assert_eq!(limiter.check("key").await.unwrap().remaining(), remaining);
        server.run("SCRIPT FLUSH");
    }
}

#[tokio::test]
async fn every_key_has_a_ttl_that_covers_its_window() {
    let server = Server::start("").await;
    let limiter = limiter("1/hour", strict(&server.url()));
    let _ = limiter.check("key").await.unwrap();
    let key = server.keys().remove(0);
    let ttl = || server.query::<i64>(&format!("PTTL {key}"));
    assert!((3_590_000..=3_601_101).contains(&ttl()));

    server.run(&format!("PERSIST {key}"));
    assert!(!limiter.check("key").await.unwrap().is_allowed());
    assert!((3_590_000..=3_601_101).contains(&ttl()));
    limiter.set_quota(quota("1/day"));
    assert!(!limiter.check("key").await.unwrap().is_allowed());
    assert!(ttl() > 86_390_000);

    limiter.reset("key").await.unwrap();
    limiter.set_quota(quota("1/500ms"));
    let start = std::time::Instant::now();
    let _ = limiter.check("key").await.unwrap();
    eventually("the key is gone", async || server.keys().is_empty()).await;
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[tokio::test]
async fn a_busy_keys_ttl_covers_its_newest_entry_after_every_admission() {
    // Each kind of log has a renewal of its own.
    let kinds = [("1000/hour", 1, 3_600), ("1000/hour", 2, 3_600), ("1000/hour @ 1m", 1, 3_660)];
    join_all(kinds.map(async |(text, cost, seconds_kept)| {
        let server = Server::start("").await;
        let (limiter, mut admin) = (limiter(text, strict(&server.url())), server.admin());
        // A rewrite of the log would set the TTL anyway, so a burst first makes room in it. The rest
        // goes on for twice the 1.1 s that a TTL has to spare, which only Redis's own clock can tell.
        for admitted in 0..45 {
            if admitted >= 34 {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            let before = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
            assert!(limiter.check_n("key", cost).await.unwrap().is_allowed());
            let expiry: u64 =
                redis::cmd("PEXPIRETIME").arg(server.keys()).query(&mut admin).unwrap();
            let needed = before + seconds_kept * 1_000;
            assert!(expiry > needed, "{text}, cost {cost}: it ends {} ms early", needed - expiry);
        }
    }))
    .await;
}

#[tokio::test]
async fn waiting_checks_share_calls_and_a_flood_does_not_starve_other_keys() {
    let server = Server::start("").await;
    let limiter = limiter("5000/min", strict(&server.url()));
    let _ = limiter.check("warm-up").await.unwrap();
    server.run("CONFIG RESETSTAT");
    // The quiet key's call is queued last of all, but is answered among the first. The server is
    // frozen until then, so that the flood cannot be worked off as it arrives.
    server.signal("STOP");
    let answered = Cell::new(0);
    let keys = std::iter::repeat_n("flood", 15_000).chain(["quiet"]);
    let checks = keys.map(async |key| {
        let decision = limiter.check(key).await.unwrap();
        (answered.replace(answered.get() + 1), decision.is_allowed())
    });
    let thaw = async {
        tokio::task::yield_now().await;
        server.signal("CONT");
    };
    let (outcomes, ()) = tokio::join!(tokio::task::unconstrained(join_all(checks)), thaw);
    assert_eq!(outcomes.iter().filter(|(_, admitted)| *admitted).count(), 5_001);
    assert!(outcomes[15_000].0 < 1_000, "answered as number {}", outcomes[15_000].0);
    assert!(server.stat("cmdstat_evalsha:calls=") < 200);
}

#[tokio::test]
async fn a_cancelled_wait_is_not_charged() {
    let server = Server::start("").await;
    let limiter = limiter("9/min", strict(&server.url()));
    let _ = limiter.check("key").await.unwrap();
    server.signal("STOP");
    assert!(
        tokio::time::timeout(Duration::from_millis(50), limiter.acquire("key", 5)).await.is_err()
    );
    server.signal("CONT");
    eventually("the charge and its refund have run", async || {
        server.stat("cmdstat_setrange:calls=") == 1
    })
    .await;
    assert_eq!(limiter.usage("key").await.unwrap().used(), 1);
}
