//! Logs that the script of release 0.1.0 writes go on as if this release had written them.

use fastrand::Rng;
use redis::{Connection, RedisResult, Script};
use tower_sliding_window::{Charge, Limiter, MemoryStore, Quota};

use crate::servers::{Server, limiter, strict};
use crate::support::{Clock, quota, secs};

/// That script, as commit cb6e463 sends it. Never change this file.
const RELEASED_SCRIPT: &str = include_str!("format-1.lua");
const START_MICROS: u64 = 1_800_000_000_000_000;

/// One log on Redis, and the same in memory.
struct Twins {
    released: (Script, Connection),
    name: String,
    redis: Limiter,
    memory: Limiter,
    clock: Clock,
    micros: u64,
}

impl Twins {
    async fn on(server: &Server) -> Self {
        let clock = Clock::default();
        let redis = limiter("1/s", strict(&server.url()).clock(clock.reader()));
        let memory =
            Limiter::with_store("test", quota("1/s"), MemoryStore::new().clock(clock.reader()));
        server.run("FLUSHALL");
        redis.reset("key").await.unwrap();
        let name = server.keys().remove(0);
        server.run("FLUSHALL");
        let released = (Script::new(RELEASED_SCRIPT), server.admin());
        Self { released, name, redis, memory, clock, micros: START_MICROS }
    }

    fn advance(&mut self, micros: u64) {
        self.micros += micros;
        self.clock.set(std::time::Duration::from_micros(self.micros));
    }

    fn set_quota(&self, quota: Quota) {
        self.redis.set_quota(quota);
        self.memory.set_quota(quota);
    }

    /// Runs the released script, whose requests and replies are big-endian doubles.
    fn run_released(&mut self, request: &[u64]) -> RedisResult<Vec<u64>> {
        let pack = |numbers: &[u64]| -> Vec<u8> {
            numbers.iter().flat_map(|&n| (n as f64).to_be_bytes()).collect()
        };
        let (script, connection) = &mut self.released;
        let mut call = script.key(&self.name);
        call.arg(pack(&[self.micros, self.micros % 1_000_003, 60_000])).arg(pack(request));
        let (reply,): (Vec<u8>,) = call.invoke(connection)?;
        Ok(reply.as_chunks().0.iter().map(|&bytes| f64::from_be_bytes(bytes) as u64).collect())
    }

    fn check_request(&self, cost: u64) -> Vec<u64> {
        let (quota, micros) =
            (self.redis.quota(), |length: std::time::Duration| length.as_micros() as u64);
        let windows = quota.windows().iter();
        let windows =
            windows.flat_map(|w| [w.limit(), micros(w.length()), w.resolution().map_or(0, micros)]);
        [1, cost, 0, 0].into_iter().chain(windows).collect()
    }

    /// Makes random calls with the released script.
    async fn before_upgrade(&mut self, rng: &mut Rng, plan: &Plan) {
        let mut admitted = Vec::new();
        for call in 0..plan.calls {
            self.advance(rng.u64(..plan.most_pause));
            self.set_quota(plan.quota_at(call));
            let cost = plan.cost_at(call, rng);
            let reply = self.run_released(&self.check_request(cost)).unwrap();
            let charge = self.memory.charge("key", cost).await.unwrap();
            assert_eq!(reply[0] == 0, charge.decision().is_allowed());
            admitted.extend((reply[0] == 0).then(|| ([3, cost, reply[1], reply[2]], charge)));
            if rng.u8(..100) < plan.refund_percent && !admitted.is_empty() {
                let (refund, charge) = admitted.swap_remove(rng.usize(..admitted.len()));
                self.run_released(&refund).unwrap();
                charge.refund().await.unwrap();
            }
        }
    }

    /// Makes random calls with this release, and compares every answer.
    async fn after_upgrade(&mut self, rng: &mut Rng, plan: &Plan) {
        let mut admitted: Vec<[Charge; 2]> = Vec::new();
        for call in 0..plan.calls.clamp(40, 400) {
            let context = format!("{plan:?}, call {call}");
            // Long enough, in all, for every older entry to expire.
            let pause = if rng.u8(..20) == 0 {
                30_000_000
            } else {
                plan.most_pause * u64::from(rng.bool())
            };
            self.advance(rng.u64(..=pause));
            self.set_quota(quota(plan.quotas[rng.usize(..plan.quotas.len())]));
            if rng.bool() {
                assert_eq!(
                    self.redis.usage("key").await,
                    self.memory.usage("key").await,
                    "{context}"
                );
            }
            let cost = if rng.u8(..8) == 0 {
                rng.u64(..=self.redis.quota().windows()[0].limit())
            } else {
                1
            };
            let charges = [
                self.redis.charge("key", cost).await.unwrap(),
                self.memory.charge("key", cost).await.unwrap(),
            ];
            assert_eq!(charges[0].decision(), charges[1].decision(), "{context}");
            admitted.push(charges);
            if cost > 1 || rng.u8(..4) == 0 {
                let index = if cost > 1 { admitted.len() - 1 } else { rng.usize(..admitted.len()) };
                for charge in admitted.swap_remove(index) {
                    charge.refund().await.unwrap();
                }
            }
        }
    }
}

#[derive(Debug)]
struct Plan {
    /// Each has its share of the calls, in this order.
    quotas: &'static [&'static str],
    calls: usize,
    /// Calls cost 1 before this one.
    costs_from: usize,
    most_pause: u64,
    refund_percent: u8,
}

impl Plan {
    fn quota_at(&self, call: usize) -> Quota {
        quota(self.quotas[call * self.quotas.len() / self.calls])
    }

    fn cost_at(&self, call: usize, rng: &mut Rng) -> u64 {
        if call < self.costs_from { 1 } else { rng.u64(1..6) }
    }
}

#[tokio::test]
async fn every_kind_of_log_goes_on_with_the_same_answers() {
    let (server, mut rng) = (Server::start("").await, Rng::with_seed(1));
    let quotas: [&[&str]; 6] = [
        &["3000/min"],
        &["40/min"],
        &["20/s, 3000/min"],
        &["3000/min @ 1s"],
        &["20/s, 3000/min @ 250ms"],
        &["3000/min", "900/20s", "50/s"],
    ];
    for (quotas, calls) in
        quotas.into_iter().flat_map(|quotas| [1, 15, 16, 33, 90, 700].map(|calls| (quotas, calls)))
    {
        for costs_from in [0, calls / 2, calls] {
            // Some logs are young, and some have been losing entries for a while.
            let most_pause = rng.choice([60_000_000, 400_000_000]).unwrap() / calls as u64;
            let refund_percent = rng.choice([0, 0, 20, 100]).unwrap();
            let (plan, mut twins) = (
                Plan { quotas, calls, costs_from, most_pause, refund_percent },
                Twins::on(&server).await,
            );
            twins.before_upgrade(&mut rng, &plan).await;
            twins.after_upgrade(&mut rng, &plan).await;
        }
    }
}

#[tokio::test]
async fn a_long_log_is_migrated_without_reading_its_pages_and_keeps_a_ttl() {
    let server = Server::start("").await;
    let mut twins = Twins::on(&server).await;
    twins.set_quota(quota("20000/hour"));
    for _ in 0..10_000 {
        twins.advance(1_000);
        twins.run_released(&twins.check_request(2)).unwrap();
    }
    let before = server.stored(&twins.name);
    server.run("CONFIG RESETSTAT");
    let refusal = twins.redis.check("key").await.unwrap();
    assert_eq!(refusal.retry_after(), Some(secs(3_600) - secs(9_999) / 1_000));
    assert!(server.stat("cmdstat_lindex:calls=") < 10);
    assert_eq!(server.stored(&twins.name)[..1_249], before[..1_249]);
    assert!(server.query::<i64>(&format!("PTTL {}", twins.name)) > 3_590_000);
}

#[tokio::test]
async fn the_released_script_fails_on_a_migrated_log_and_leaves_it_whole() {
    let server = Server::start("").await;
    for calls in [3, 300] {
        let mut twins = Twins::on(&server).await;
        twins.set_quota(quota("999/hour"));
        for _ in 0..calls {
            twins.advance(1_000);
            twins.run_released(&twins.check_request(1)).unwrap();
        }
        assert_eq!(twins.redis.check("key").await.unwrap().remaining(), 998 - calls);
        let before = server.stored(&twins.name);
        assert!(twins.run_released(&twins.check_request(1)).is_err());
        assert_eq!(server.stored(&twins.name), before);
    }
}
