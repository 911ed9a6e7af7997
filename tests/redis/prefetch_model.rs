//! Several replicas prefetch one key, and every admission is counted by the clock that they share.

use std::time::Duration;

use futures_util::FutureExt;
use tower_sliding_window::Limiter;

use crate::relay::Relay;
use crate::servers::{Server, eventually, limiter, strict};
use crate::support::{Clock, millis, most_in_any_window, secs, used};

const LIMIT: usize = 4_000;
/// The first two replicas reach Redis through relays: one gets late replies, and one dies.
const LATE: usize = 0;
const DYING: usize = 1;

struct Fleet {
    server: Server,
    clock: Clock,
    now: Duration,
    relays: Vec<Relay>,
    replicas: Vec<Limiter>,
    rng: fastrand::Rng,
    /// The time of each unit that was admitted.
    units: Vec<Duration>,
    from_stock: usize,
}

impl Fleet {
    async fn start(slot: &str, prefetch: Duration, seed: u64) -> Self {
        let (server, clock) = (Server::start("").await, Clock::default());
        let relays = vec![Relay::before(server.port), Relay::before(server.port)];
        let urls = relays.iter().map(|it| it.url.clone()).chain([server.url(), server.url()]);
        let replica = |url: String| {
            let store = strict(&url).clock(clock.reader()).prefetch(prefetch);
            limiter(&format!("{LIMIT}/s @ {slot}"), store)
        };
        let (replicas, rng) = (urls.map(replica).collect(), fastrand::Rng::with_seed(seed));
        let (now, units) = (Duration::ZERO, Vec::new());
        let mut fleet = Self { server, clock, now, relays, replicas, rng, units, from_stock: 0 };
        fleet.advance(secs(100) + Duration::from_micros(500));
        fleet
    }

    fn advance(&mut self, by: Duration) {
        self.now += by;
        self.clock.set(self.now);
    }

    /// Returns whether the answer came without Redis.
    async fn ask(&mut self, replica: usize, cost: u64) -> bool {
        let mut check = Box::pin(self.replicas[replica].check_n(0, cost));
        let at_once = check.as_mut().now_or_never();
        let is_from_stock = at_once.is_some();
        let decision = if let Some(answer) = at_once { answer } else { check.await };
        if decision.unwrap().is_allowed() {
            self.units.extend((0..cost).map(|_| self.now));
            self.from_stock += usize::from(is_from_stock);
        }
        is_from_stock
    }

    /// Each millisecond brings three times what the limit allows. The replicas get shares of
    /// 64 : 16 : 4 : 1, and swap them now and then, so that some go idle with units in hand.
    async fn demand(&mut self, time: Duration, mut replicas: Vec<usize>, max_cost: u64) {
        for _ in 0..time.as_millis() {
            if self.rng.u8(..) < 4 {
                self.rng.shuffle(&mut replicas);
            }
            for _ in 0..24 / (1 + max_cost) {
                let rank = self.rng.u64(..).trailing_zeros() as usize / 2;
                let cost = self.rng.u64(1..=max_cost);
                self.ask(replicas[rank % replicas.len()], cost).await;
            }
            self.advance(millis(1));
        }
    }

    /// Takes every unit as soon as it is free. After calmer demand, that shows any which was spent
    /// later than Redis counts it.
    async fn flood(&mut self, time: Duration, replica: usize) {
        for _ in 0..time.as_millis() {
            let mut before = usize::MAX;
            while std::mem::replace(&mut before, self.units.len()) != self.units.len() {
                self.ask(replica, 1).await;
            }
            self.advance(millis(1));
        }
    }

    /// Makes a replica busy, until it answers from stock.
    async fn stock_up(&mut self, replica: usize) {
        let before = self.from_stock;
        while self.from_stock < before + 100 {
            self.ask(replica, 1).await;
        }
    }

    /// Redis answers a call that takes units ahead, and the reply is held up for `delay`.
    async fn reply_late(&mut self, delay: Duration) {
        self.stock_up(LATE).await;
        // Looking gives the stock back, so the next call fetches.
        let (late, observer) = (self.replicas[LATE].clone(), self.replicas[3].clone());
        let before = used(&late, 0).await;
        self.relays[LATE].hold_replies(true);
        let mut check = Box::pin(late.check(0));
        assert!(check.as_mut().now_or_never().is_none());
        eventually("units are taken", async || used(&observer, 0).await > before + 10).await;
        self.units.push(self.now);
        self.demand(delay, vec![2, 3], 1).await;
        self.relays[LATE].hold_replies(false);
        assert!(check.await.unwrap().is_allowed());
        assert!(!self.ask(LATE, 1).await, "units that came too late were spent");
    }
}

#[tokio::test]
async fn no_window_passes_its_limit_with_a_late_reply_and_a_replica_that_dies() {
    for (seed, (slot, prefetch)) in (1..).zip([("10ms", 100), ("250ms", 20), ("100ms", 100)]) {
        let mut fleet = Fleet::start(slot, millis(prefetch), seed).await;
        fleet.reply_late(millis(150)).await;
        fleet.demand(millis(800), vec![0, 1, 2, 3], 3).await;
        fleet.flood(millis(1_500), LATE).await;

        fleet.advance(secs(2));
        let before = fleet.units.len();
        fleet.stock_up(DYING).await;
        let charged = used(&fleet.replicas[3], 0).await as usize;
        assert!(charged > fleet.units.len() - before, "it holds no units");
        drop(fleet.relays.remove(DYING));
        fleet.demand(millis(900), vec![0, 2, 3], 1).await;
        fleet.flood(millis(1_500), 2).await;

        assert!(fleet.from_stock > 2 * LIMIT, "{} came from stock", fleet.from_stock);
        assert_eq!(most_in_any_window(fleet.units, secs(1)), LIMIT, "slots of {slot}");
    }
}

#[tokio::test]
async fn full_demand_gets_98_percent_of_the_quota_and_idle_replicas_hold_none() {
    let mut fleet = Fleet::start("10ms", millis(100), 4).await;
    fleet.demand(secs(12), vec![0, 1, 2, 3], 1).await;
    // Counter mode alone gives up one slot in each window, which is 1% here.
    for first in (0..LIMIT).step_by(100) {
        let ten_limits_took = fleet.units[first + 10 * LIMIT] - fleet.units[first];
        assert!(secs(10).div_duration_f64(ten_limits_took) >= 0.98, "{ten_limits_took:?}");
    }

    fleet.advance(secs(2));
    let before = fleet.units.len();
    for replica in 0..4 {
        fleet.stock_up(replica).await;
    }
    let spent = (fleet.units.len() - before) as u64;
    let store = strict(&fleet.server.url()).clock(fleet.clock.reader());
    let observer = limiter(&format!("{LIMIT}/s @ 10ms"), store);
    assert!(used(&observer, 0).await > spent);
    fleet.advance(millis(10));
    eventually("all units are back", async || used(&observer, 0).await == spent).await;
}
