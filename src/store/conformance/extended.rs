//! Settlements, bans and slots in flight, each with the right result.

use std::time::Duration;

use super::Harness;
use super::scenarios::{KEY, admitted, charge_at, check_at, quota, secs, used};
use crate::{ErrorKind, Limiter, Quota};

pub(super) async fn run(harness: &mut Harness) {
    if !harness.is_extended() {
        return nothing_is_ignored(harness).await;
    }
    settling_down(harness).await;
    settling_up(harness).await;
    extreme_settlements(harness).await;
    bans(harness).await;
    bans_by_hand(harness).await;
    slots(harness).await;
    usage_has_reset_times(harness).await;
}

async fn nothing_is_ignored(harness: &mut Harness) {
    let limiter = harness.begin(quota("10/60s"));
    let ask = || limiter.ask(KEY);
    for ask in
        [ask().estimate(1), ask().quota(quota("1 in flight")), ask().quota(quota("1/s, ban 1h"))]
    {
        let error = Limiter::charge_all([limiter.ask("other"), ask]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
    }
    assert_eq!(limiter.usage("other").await.unwrap().used(), 0);
    assert_eq!(limiter.ban(KEY, secs(1)).await.unwrap_err().kind(), ErrorKind::Config);
    let settled = charge_at(harness, &limiter, 0, 5).await.settle(2).await;
    assert_eq!((settled.unwrap_err().kind(), used(&limiter).await), (ErrorKind::Config, 5));
}

async fn settling_down(harness: &mut Harness) {
    let limiter = harness.begin(quota("10000/3s"));
    let charge = charge_at(harness, &limiter, 0, 9_000).await;
    harness.set(secs(2));
    charge.settle(8_000).await.unwrap();
    harness.set(secs(3) - Duration::from_micros(1));
    assert_eq!(used(&limiter).await, 8_000);
    harness.set(secs(3));
    assert_eq!(used(&limiter).await, 0, "the entry keeps its time");

    let (expired, before_reset) =
        (charge_at(harness, &limiter, 3, 10).await, charge_at(harness, &limiter, 6, 10).await);
    limiter.reset(KEY).await.unwrap();
    let _ = check_at(harness, &limiter, 6, 7).await;
    expired.settle(1).await.unwrap();
    before_reset.settle(1).await.unwrap();
    assert_eq!(used(&limiter).await, 7, "an entry that is gone takes nothing from others");
}

async fn settling_up(harness: &mut Harness) {
    let limiter = harness.begin(quota("1000/60s"));
    let charge = charge_at(harness, &limiter, 0, 100).await;
    harness.set(secs(10));
    charge.settle(1_500).await.unwrap();
    let refused = charge_at(harness, &limiter, 20, 100).await;
    assert_eq!(refused.decision().retry_after(), Some(secs(50)), "the excess is dated anew");
    refused.settle(900).await.unwrap();
    assert_eq!(used(&limiter).await, 1_500, "a refused request stays free");
    assert_eq!(admitted(harness, &limiter, [60, 69, 70]).await, [70]);
}

async fn extreme_settlements(harness: &mut Harness) {
    for text in ["10000000000000/60s", "10000000000000/60s @ 10s"] {
        let limiter = harness.begin(quota(text));
        let mut charges = Vec::new();
        for _ in 0..1_200 {
            charges.push(charge_at(harness, &limiter, 0, 1).await);
        }
        harness.set(secs(10));
        for charge in charges {
            charge.settle(u64::MAX).await.unwrap();
        }
        assert_eq!(check_at(harness, &limiter, 20, 0).await.retry_after(), Some(secs(50)));
        assert_eq!(check_at(harness, &limiter, 70, 1).await.remaining(), Quota::MAX_LIMIT - 1);
    }
}

async fn bans(harness: &mut Harness) {
    let limiter = harness.begin(quota("2/10s, ban 100s"));
    let too_large = check_at(harness, &limiter, 0, 3).await;
    assert_eq!((too_large.is_allowed(), too_large.is_banned()), (false, false));
    assert_eq!(admitted(harness, &limiter, [0, 1]).await, [0, 1]);
    for (second, cost) in [(5, 1), (6, 1), (50, 0), (104, 2)] {
        let refusal = check_at(harness, &limiter, second, cost).await;
        assert_eq!((refusal.is_banned(), refusal.remaining()), (true, 0));
        assert_eq!(refusal.retry_after(), Some(secs(105 - second)), "refusals don't lengthen it");
    }
    assert_eq!(admitted(harness, &limiter, [105, 105, 105, 204]).await, [105, 105]);
    limiter.reset(KEY).await.unwrap();
    assert_eq!(admitted(harness, &limiter, [204]).await, [204]);

    let limiter = harness.begin(quota("1/100s, ban 10s"));
    assert_eq!(admitted(harness, &limiter, [0]).await, [0]);
    assert_eq!(check_at(harness, &limiter, 5, 1).await.retry_after(), Some(secs(95)));
}

async fn bans_by_hand(harness: &mut Harness) {
    let limiter = harness.begin(quota("2/60s"));
    let _ = check_at(harness, &limiter, 0, 1).await;
    for length in [30, 10, 0] {
        limiter.ban(KEY, secs(length)).await.unwrap();
    }
    for plan in ["2/60s", "9/60s", "1 in flight"] {
        let charge = Limiter::charge_all([limiter.ask(KEY).quota(quota(plan))]).await.unwrap();
        assert!(charge.decision().is_banned(), "{plan}");
        assert_eq!(charge.decision().retry_after(), Some(secs(30)), "the longest ban stays");
    }
    let usage = limiter.usage(KEY).await.unwrap();
    assert_eq!((usage.banned_for(), usage.remaining(), usage.used()), (Some(secs(30)), 0, 1));
    assert_eq!(admitted(harness, &limiter, [29, 30, 30]).await, [30], "the history stays too");

    limiter.ban("unknown", Duration::MAX).await.unwrap();
    assert_eq!(limiter.check("unknown").await.unwrap().retry_after(), Some(Quota::MAX_WINDOW));
    limiter.reset("unknown").await.unwrap();
    assert_eq!(limiter.check("unknown").await.unwrap().remaining(), 1);
}

async fn slots(harness: &mut Harness) {
    let limiter = harness.begin(quota("3 in flight"));
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(charge_at(harness, &limiter, 0, 1).await);
    }
    let refused = charge_at(harness, &limiter, 5, 1).await;
    assert_eq!(refused.decision().retry_after(), Some(secs(1)));
    refused.refund().await.unwrap();
    assert_eq!(used(&limiter).await, 3);
    let windows = Limiter::charge_all([limiter.ask(KEY).quota(quota("1/60s"))]).await.unwrap();
    assert!(windows.decision().is_allowed(), "slots do not count in the same key's windows");

    held.remove(0).settle(1_000).await.unwrap();
    held.remove(0).refund().await.unwrap();
    assert_eq!(used(&limiter).await, 1);

    limiter.reset(KEY).await.unwrap();
    let after_reset = charge_at(harness, &limiter, 6, 3).await;
    held.remove(0).refund().await.unwrap();
    assert_eq!(used(&limiter).await, 3, "a slot that a reset has freed is not freed again");
    after_reset.refund().await.unwrap();
    assert_eq!(used(&limiter).await, 0);
}

async fn usage_has_reset_times(harness: &mut Harness) {
    let (limiter, plan) = (harness.begin(quota("1/s")), quota("5/10s, 20/60s, 30/hour @ 10m"));
    let ask = || limiter.ask(KEY).quota(plan);
    harness.set(secs(1));
    let _ = Limiter::charge_all([ask().cost(2)]).await.unwrap();
    harness.set(secs(15));
    Limiter::charge_all([ask().estimate(1)]).await.unwrap().settle(20).await.unwrap();
    harness.set(secs(30));
    let usage = ask().usage().await.unwrap();
    let windows = usage.windows().iter();
    let windows =
        windows.map(|it| (it.limit(), it.length().as_secs(), it.used(), it.reset_after()));
    let expected = [(5, 10, 0, secs(0)), (20, 60, 22, secs(45)), (30, 3_600, 22, secs(4_170))];
    assert_eq!(Vec::from_iter(windows), expected);
}
