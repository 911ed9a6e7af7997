//! Several limits in one decision, which every store must support.

use super::Harness;
use super::scenarios::{KEY, check_at, quota, secs, used};
use crate::Limiter;

pub(super) async fn run(harness: &mut Harness) {
    all_or_none(harness).await;
    one_log_twice(harness).await;
    racing_groups(harness).await;
}

async fn all_or_none(harness: &mut Harness) {
    let roomy = harness.begin(quota("100/60s"));
    let short = harness.beside(&roomy, "short", quota("1/10s"));
    let long = harness.beside(&roomy, "long", quota("5/60s"));
    let group = || Limiter::charge_all([roomy.ask(KEY), short.ask(KEY), long.ask(KEY).cost(3)]);
    let first = group().await.unwrap();
    assert_eq!((first.decision().is_allowed(), first.decision().remaining()), (true, 0));

    for _ in 0..2 {
        harness.set(secs(4));
        let refused = group().await.unwrap();
        assert_eq!(refused.decision().retry_after(), Some(secs(56)), "the longest wait");
        let each = refused.decisions().map(|(_, it)| (it.retry_after(), it.remaining()));
        assert_eq!(Vec::from_iter(each), [(None, 99), (Some(secs(6)), 0), (Some(secs(56)), 2)]);
        refused.refund().await.unwrap();
        assert_eq!([used(&roomy).await, used(&short).await, used(&long).await], [1, 1, 3]);
    }
    first.refund().await.unwrap();
    assert_eq!([used(&roomy).await, used(&short).await, used(&long).await], [0; 3]);
}

async fn one_log_twice(harness: &mut Harness) {
    let limiter = harness.begin(quota("10/60s"));
    let twice =
        |cost| Limiter::charge_all([limiter.ask(KEY).cost(cost), limiter.ask(KEY).cost(cost)]);
    let too_large = twice(6).await.unwrap().decision();
    assert_eq!((too_large.is_allowed(), too_large.retry_after()), (false, None));

    let _ = check_at(harness, &limiter, 0, 2).await;
    harness.set(secs(10));
    let charge = twice(3).await.unwrap();
    assert_eq!((charge.decision().remaining(), used(&limiter).await), (2, 8));
    assert_eq!(twice(3).await.unwrap().decision().retry_after(), Some(secs(60)));
    assert_eq!(twice(2).await.unwrap().decision().retry_after(), Some(secs(50)));
    charge.refund().await.unwrap();
    assert_eq!(used(&limiter).await, 2);
}

async fn racing_groups(harness: &mut Harness) {
    let tight = harness.begin(quota("5/60s"));
    let roomy = harness.beside(&tight, "roomy", quota("1000/60s"));
    let mut racers = tokio::task::JoinSet::new();
    for racer in 0..100 {
        let mut asks = [tight.ask(KEY), roomy.ask(KEY)];
        asks.rotate_left(racer % 2);
        racers.spawn(async { Limiter::charge_all(asks).await.unwrap().decision().is_allowed() });
    }
    assert_eq!(racers.join_all().await.into_iter().filter(|&allowed| allowed).count(), 5);
    assert_eq!([used(&tight).await, used(&roomy).await], [5, 5]);
}
