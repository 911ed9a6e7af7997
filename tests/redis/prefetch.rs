//! What prefetching does to each of the store's other promises. Time moves only when told to.

use std::time::Duration;

use futures_util::FutureExt;
use tower_sliding_window::{
    Decision, Limiter, MemoryStore, OnFailure, RedisStore, SlidingWindowLayer, key,
};

use crate::relay::Relay;
use crate::servers::{Server, eventually, limiter, strict};
use crate::support::{Clock, Logs, header, millis, named, quota, request, secs, send, used};

const QUOTA: &str = "100000/hour @ 1m";
const PREFETCH: Duration = Duration::from_millis(100);

struct Setup {
    server: Server,
    clock: Clock,
}

impl Setup {
    async fn new() -> Self {
        let clock = Clock::default();
        clock.set(secs(6_001));
        Self { server: Server::start("").await, clock }
    }

    fn plain_store(&self) -> RedisStore {
        strict(&self.server.url()).clock(self.clock.reader())
    }

    /// A replica that prefetches, and one that does not.
    fn replicas(&self, text: &str) -> [Limiter; 2] {
        [self.plain_store().prefetch(PREFETCH), self.plain_store()].map(|it| limiter(text, it))
    }

    fn scripts_run(&self) -> u64 {
        self.server.stat("cmdstat_evalsha:calls=")
    }
}

async fn admit(limiter: &Limiter, calls: u64) {
    for _ in 0..calls {
        assert!(limiter.check(0).await.unwrap().is_allowed());
    }
}

/// The answer, if it needs no call to Redis. Otherwise the call is withdrawn or taken back.
fn without_redis(limiter: &Limiter) -> Option<Decision> {
    limiter.check(0).now_or_never().map(Result::unwrap)
}

#[tokio::test]
async fn a_busy_key_rarely_asks_and_takes_no_more_than_its_demand_or_a_sixteenth_of_the_room() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas("3000/hour @ 1m");
    let mut most_held = 0;
    for spent in 1..=3_000 {
        assert_eq!(busy.check(0).await.unwrap().remaining(), 3_000 - spent);
        let held = used(&other, 0).await - spent;
        assert!(held < spent && held <= (3_000 - spent) / 15, "{held} held after {spent}");
        most_held = most_held.max(held);
    }
    assert!(!busy.check(0).await.unwrap().is_allowed());
    assert!(most_held > 100 && setup.scripts_run() < 3_000 + 150, "{}", setup.scripts_run());
}

#[tokio::test]
async fn nothing_is_taken_by_default_nor_for_an_exact_window_a_ban_or_a_slow_key() {
    for (text, prefetch, pause) in [
        (QUOTA, Duration::ZERO, 0),
        ("100000/hour", PREFETCH, 0),
        ("9999/s, 100000/hour @ 1m", PREFETCH, 0),
        ("100000/hour @ 1m, ban 1h", PREFETCH, 0),
        (QUOTA, PREFETCH, 110),
    ] {
        let setup = Setup::new().await;
        let (busy, other) = (setup.plain_store().prefetch(prefetch), setup.plain_store());
        let [busy, other] = [busy, other].map(|store| limiter(text, store));
        for spent in 1..=40 {
            admit(&busy, 1).await;
            assert_eq!(used(&other, 0).await, spent, "{text}");
            setup.clock.advance(millis(pause));
        }
    }
}

#[tokio::test]
async fn units_go_back_when_the_time_is_up_the_slot_ends_or_the_store_is_dropped() {
    for (start, pause) in
        [(secs(6_001), PREFETCH), (millis(6_059_950), millis(50)), (secs(6_001), secs(0))]
    {
        let setup = Setup::new().await;
        setup.clock.set(start);
        let [busy, other] = setup.replicas(QUOTA);
        admit(&busy, 100).await;
        assert!(used(&other, 0).await > 100);
        let _kept = Some(busy).filter(|_| !pause.is_zero());
        setup.clock.advance(pause);
        eventually("the units are back", async || used(&other, 0).await == 100).await;
    }
}

#[tokio::test]
async fn remaining_is_what_redis_last_showed_less_what_was_spent_here() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas(QUOTA);
    admit(&busy, 100).await;
    let _ = other.check_n(0, 5_000).await.unwrap();
    setup.clock.advance(millis(40));
    let decision = without_redis(&busy).unwrap();
    assert_eq!((decision.remaining(), decision.is_local()), (99_899, false));
    assert_eq!(decision.reset_after(), secs(3_659) - millis(40));
    assert_eq!(used(&busy, 0).await, 5_101);
    assert_eq!(busy.check(0).await.unwrap().remaining(), 94_898);
}

#[tokio::test]
async fn a_ban_holds_at_once_on_its_replica_and_within_the_time_on_others() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas(QUOTA);
    admit(&busy, 100).await;
    other.ban(0, secs(1)).await.unwrap();
    assert!(without_redis(&busy).unwrap().is_allowed());
    setup.clock.advance(PREFETCH);
    assert!(busy.check(0).await.unwrap().is_banned());

    setup.clock.advance(secs(1));
    admit(&busy, 100).await;
    busy.ban(0, secs(1)).await.unwrap();
    assert!(busy.check(0).await.unwrap().is_banned());
    assert_eq!(used(&other, 0).await, 201);
}

#[tokio::test]
async fn units_that_were_on_their_way_during_a_ban_are_not_spent() {
    let setup = Setup::new().await;
    let ([_, other], relay) = (setup.replicas(QUOTA), Relay::before(setup.server.port));
    let busy = limiter(QUOTA, strict(&relay.url).clock(setup.clock.reader()).prefetch(PREFETCH));
    admit(&busy, 100).await;
    assert_eq!(used(&busy, 0).await, 100);
    let mut fetch = Box::pin(busy.check(0));
    relay.hold_replies(true);
    assert!(fetch.as_mut().now_or_never().is_none());
    eventually("units are taken", async || used(&other, 0).await > 101).await;
    relay.hold_replies(false);
    busy.ban(0, secs(1)).await.unwrap();
    let _ = fetch.await.unwrap();
    assert!(busy.check(0).await.unwrap().is_banned());
    assert_eq!(used(&other, 0).await, 101);
}

#[tokio::test]
async fn a_caller_who_leaves_takes_no_units_with_it() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas(QUOTA);
    admit(&busy, 100).await;
    assert_eq!(used(&busy, 0).await, 100);
    setup.server.signal("STOP");
    let mut fetch = Box::pin(busy.check(0));
    assert!(fetch.as_mut().now_or_never().is_none());
    setup.server.signal("CONT");
    eventually("units are taken", async || used(&other, 0).await > 101).await;
    drop(fetch);
    eventually("they are back", async || used(&other, 0).await == 100).await;
    admit(&busy, 1).await;
    assert!(without_redis(&busy).is_some());
}

#[tokio::test]
async fn a_refusal_is_remembered_with_its_wait_until_a_reset_can_be_heard_of() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas("5/hour @ 1m, ban 2h");
    admit(&busy, 5).await;
    assert!(busy.check(0).await.unwrap().is_banned());
    other.reset(0).await.unwrap();
    setup.clock.advance(millis(99));
    assert_eq!(without_redis(&busy).unwrap().retry_after(), Some(secs(7_200) - millis(99)));
    setup.clock.advance(millis(1));
    admit(&busy, 5).await;

    assert!(busy.check(0).await.unwrap().is_banned());
    busy.reset(0).await.unwrap();
    admit(&busy, 5).await;
}

#[tokio::test]
async fn a_remembered_refusal_is_for_its_own_cost_and_ends_with_its_wait_or_a_refund() {
    let setup = Setup::new().await;
    let [busy, _] = setup.replicas("10/s @ 10ms");
    let first = busy.charge(0, 9).await.unwrap();
    assert!(!busy.check_n(0, 2).await.unwrap().is_allowed());
    admit(&busy, 1).await;
    assert!(!busy.check(0).await.unwrap().is_allowed());
    first.refund().await.unwrap();
    admit(&busy, 9).await;

    setup.clock.advance(millis(950));
    for _ in 0..2 {
        assert_eq!(busy.check(0).await.unwrap().retry_after(), Some(millis(50)));
    }
    setup.clock.advance(millis(50));
    admit(&busy, 10).await;
}

#[tokio::test]
async fn a_reset_is_not_undone_by_the_units_that_come_back() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas(QUOTA);
    admit(&busy, 100).await;
    other.reset(0).await.unwrap();
    admit(&other, 7).await;
    setup.clock.advance(PREFETCH);
    assert_eq!(busy.check(0).await.unwrap().remaining(), 100_000 - 8);
}

#[tokio::test]
async fn a_changed_quota_applies_at_once() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas(QUOTA);
    admit(&busy, 100).await;
    busy.set_quota(quota("101/hour @ 1m"));
    admit(&busy, 1).await;
    assert!(!busy.check(0).await.unwrap().is_allowed());
    busy.set_quota(quota(QUOTA));
    admit(&busy, 100).await;
    busy.set_quota(quota("202/hour"));
    admit(&busy, 1).await;
    assert_eq!(used(&other, 0).await, 202);
}

#[tokio::test]
async fn settlements_and_refunds_add_up_whether_or_not_their_stock_is_still_there() {
    let (setup, mut rng) = (Setup::new().await, fastrand::Rng::with_seed(5));
    let [busy, other] = setup.replicas("99999999/hour @ 1s");
    let (mut open, mut total) = (Vec::new(), 0);
    for _ in 0..5_000 {
        setup.clock.advance(Duration::from_micros(rng.u64(..1_000)));
        open.push(busy.charge(0, 50).await.unwrap());
        if open.len() > 40 || rng.bool() {
            let cost = if rng.u8(..) == 0 { 90_000 } else { [0, 20, 50, 80][rng.usize(..4)] };
            open.remove(rng.usize(..open.len())).settle(cost).await.unwrap();
            total += cost;
        }
    }
    assert!(setup.scripts_run() < 3_000, "{}", setup.scripts_run());
    setup.clock.advance(PREFETCH);
    let total = total + 50 * open.len() as u64;
    eventually("the total is right", async || used(&other, 0).await == total).await;
}

#[tokio::test]
async fn an_excess_past_the_limit_refuses_at_once_on_its_replica() {
    let setup = Setup::new().await;
    let [busy, _] = setup.replicas(QUOTA);
    admit(&busy, 100).await;
    busy.charge(0, 1).await.unwrap().settle(200_000).await.unwrap();
    assert!(!busy.check(0).await.unwrap().is_allowed());
}

#[tokio::test]
async fn a_group_spends_from_stock_only_if_all_of_it_is_admitted() {
    for own_quota in ["20/hour", "20/hour @ 1m"] {
        let setup = Setup::new().await;
        let (store, [_, other]) = (setup.plain_store().prefetch(PREFETCH), setup.replicas(QUOTA));
        let (global, own) = (limiter(QUOTA, store.clone()), named("own", own_quota, &store));
        let mut admitted = 0;
        for call in 0..900 {
            let charge = Limiter::charge_all([global.ask(0), own.ask(call / 30)]).await.unwrap();
            admitted += u64::from(charge.decision().is_allowed());
            assert_eq!(charge.decision_of("test").unwrap().remaining(), 100_000 - admitted);
        }
        assert!(admitted == 600 && used(&other, 0).await > 600);
        assert_eq!(used(&global, 0).await, 600);
    }
}

#[tokio::test]
async fn joined_layers_answer_from_stock_with_their_headers() {
    let setup = Setup::new().await;
    let store = setup.plain_store().prefetch(PREFETCH);
    let [a, b] =
        ["a", "b"].map(|it| SlidingWindowLayer::new(named(it, QUOTA, &store), key::Global));
    let layer = a.and(b);
    for left in (99_500..100_000).rev() {
        let state = header(&send(&layer, request("/")).await, "ratelimit");
        assert_eq!(state, format!(r#""a";r={left};t=3659, "b";r={left};t=3659"#));
    }
    assert!(setup.scripts_run() < 30, "{}", setup.scripts_run());
}

#[tokio::test]
async fn in_an_outage_the_replica_counts_what_it_has_spent_and_not_what_it_took() {
    let mut setup = Setup::new().await;
    let store = setup.plain_store().on_failure(OnFailure::LimitLocally).prefetch(PREFETCH);
    let busy = limiter("1000/hour @ 1m", store);
    admit(&busy, 300).await;
    let refunded = busy.charge(0, 9).await.unwrap();
    setup.clock.advance(PREFETCH);
    admit(&busy, 100).await;
    refunded.refund().await.unwrap();
    setup.server.kill();
    admit(&busy, 600).await;
    let decision = busy.check(0).await.unwrap();
    assert!(decision.is_local() && !decision.is_allowed());
}

#[tokio::test]
async fn requests_that_may_wait_take_nothing_that_could_get_a_client_banned() {
    let setup = Setup::new().await;
    let [busy, other] = setup.replicas("1000/hour @ 1m, ban 1h");
    for _ in 0..100 {
        let _ = busy.acquire(0, 1).await.unwrap();
    }
    assert!(other.check_n(0, 900).await.unwrap().is_allowed());
}

#[tokio::test]
async fn a_waiter_gets_the_units_that_another_replica_returns() {
    let setup = Setup::new().await;
    let ([busy, _], [waiting, _]) = (setup.replicas(QUOTA), setup.replicas(QUOTA));
    admit(&busy, 100).await;
    let scripts = setup.scripts_run();
    let waiter = tokio::spawn(async move { waiting.acquire(0, 99_900).await });
    eventually("it is refused", async || setup.scripts_run() > scripts).await;
    setup.clock.advance(PREFETCH);
    eventually("it is admitted", async || waiter.is_finished()).await;
    assert_eq!(waiter.await.unwrap().unwrap().remaining(), 0);
}

#[tokio::test]
async fn a_look_does_not_count_the_replicas_own_units() {
    let setup = Setup::new().await;
    let [busy, _] = setup.replicas(QUOTA);
    admit(&busy, 100).await;
    // Once a limit in another store has refused, this one is only looked at.
    let closed = named("closed", "0/s", &MemoryStore::new());
    let charge = Limiter::charge_all([closed.ask(0), busy.ask(0).cost(99_900)]).await.unwrap();
    assert!(charge.decision_of("test").unwrap().is_allowed());
}

#[tokio::test]
async fn units_go_back_by_tokios_paused_time() {
    let (server, start) = (Server::start("").await, tokio::time::Instant::now());
    let store = || strict(&server.url()).clock(move || secs(1) + start.elapsed());
    let [busy, other] = [store().prefetch(secs(30)), store()].map(|it| limiter(QUOTA, it));
    let mut spent = 0;
    while used(&other, 0).await == spent {
        admit(&busy, 1).await;
        spent += 1;
    }
    tokio::time::pause();
    tokio::time::advance(secs(100)).await;
    tokio::time::resume();
    eventually("the units are back", async || used(&other, 0).await == spent).await;
    assert!(start.elapsed() < secs(120));
}

#[tokio::test]
async fn units_whose_reply_is_lost_stay_charged_and_are_logged() {
    let (setup, logs) = (Setup::new().await, Logs::capture(tracing::Level::WARN));
    let relay = Relay::before(setup.server.port);
    let busy = limiter(QUOTA, strict(&relay.url).clock(setup.clock.reader()).prefetch(PREFETCH));
    admit(&busy, 100).await;
    assert_eq!(used(&busy, 0).await, 100);
    relay.lose_next_reply();
    busy.check(0).await.unwrap_err();
    assert_eq!(used(&busy, 0).await, 176);
    assert_eq!(logs.count("taken ahead may stay charged"), 1);
}
