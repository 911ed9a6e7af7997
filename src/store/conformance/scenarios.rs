//! Faults that users of other limiters have met, each with the right result.

use std::time::Duration;

use super::Harness;
use crate::{Charge, Decision, Key, Limiter, Quota};

pub(super) const KEY: &str = "key";
const DAY: u64 = 86_400;

pub(super) async fn run(harness: &mut Harness) {
    window_slides(harness).await;
    waits_are_exact(harness).await;
    long_windows_hold(harness).await;
    costs(harness).await;
    extreme_numbers(harness).await;
    several_windows(harness).await;
    the_tightest_window_speaks(harness).await;
    quota_changes(harness).await;
    refunds(harness).await;
    logs_are_separate(harness).await;
    counter_mode(harness).await;
    racing_checks(harness).await;
    clock_steps_back(harness).await;
}

pub(super) fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(super) fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

pub(super) async fn charge_at(
    harness: &Harness,
    limiter: &Limiter,
    second: u64,
    cost: u64,
) -> Charge {
    harness.set(secs(second));
    limiter.charge(KEY, cost).await.unwrap()
}

pub(super) async fn check_at(
    harness: &Harness,
    limiter: &Limiter,
    second: u64,
    cost: u64,
) -> Decision {
    charge_at(harness, limiter, second, cost).await.decision()
}

/// Of one request at each of `seconds`, those that are admitted.
pub(super) async fn admitted(
    harness: &Harness,
    limiter: &Limiter,
    seconds: impl IntoIterator<Item = u64>,
) -> Vec<u64> {
    let mut admitted = Vec::new();
    for second in seconds {
        if check_at(harness, limiter, second, 1).await.is_allowed() {
            admitted.push(second);
        }
    }
    admitted
}

pub(super) async fn used(limiter: &Limiter) -> u64 {
    limiter.usage(KEY).await.unwrap().used()
}

async fn window_slides(harness: &mut Harness) {
    let limiter = harness.begin(quota("10/60s"));
    assert_eq!(admitted(harness, &limiter, 0..120).await, Vec::from_iter((0..10).chain(60..70)));

    let limiter = harness.begin(quota("2/10s"));
    assert_eq!(admitted(harness, &limiter, 0..=10).await, [0, 1, 10], "refusals are not recorded");

    let limiter = harness.begin(Quota::per_second(2));
    for step in 0..20 {
        harness.set(Duration::from_millis(500 * step));
        let decision = limiter.check(KEY).await.unwrap();
        assert!(decision.is_allowed(), "an entry as old as the window has expired");
    }
}

async fn waits_are_exact(harness: &mut Harness) {
    let limiter = harness.begin(quota("2/60s"));
    for (second, is_allowed) in [(0, true), (10, true), (15, false)] {
        let decision = check_at(harness, &limiter, second, 1).await;
        assert_eq!(
            (decision.is_allowed(), decision.reset_after()),
            (is_allowed, secs(60 - second))
        );
    }
    assert_eq!(check_at(harness, &limiter, 20, 1).await.retry_after(), Some(secs(40)));

    let tick = Duration::from_micros(1);
    harness.set(secs(60) - tick);
    assert_eq!(limiter.check(KEY).await.unwrap().retry_after(), Some(tick));
    assert!(check_at(harness, &limiter, 60, 1).await.is_allowed());
}

async fn long_windows_hold(harness: &mut Harness) {
    let limiter = harness.begin(quota("5/365d"));
    let times = [0, 0, 0, 0, 0, 30 * DAY, 364 * DAY, 365 * DAY];
    assert_eq!(admitted(harness, &limiter, times).await, [0, 0, 0, 0, 0, 365 * DAY]);
}

async fn costs(harness: &mut Harness) {
    let limiter = harness.begin(quota("10/60s"));
    assert!(check_at(harness, &limiter, 0, 5).await.is_allowed());
    let too_large = check_at(harness, &limiter, 0, 100).await;
    assert_eq!((too_large.is_allowed(), too_large.retry_after()), (false, None));
    assert!(check_at(harness, &limiter, 0, 0).await.is_allowed());
    assert_eq!(used(&limiter).await, 5);

    let limiter = harness.begin(quota("10/60s"));
    let _ = check_at(harness, &limiter, 0, 1).await;
    let _ = check_at(harness, &limiter, 10, 7).await;
    let refusal = check_at(harness, &limiter, 20, 5).await;
    assert_eq!((refusal.remaining(), refusal.retry_after()), (2, Some(secs(50))));
    assert!(check_at(harness, &limiter, 20, 1).await.is_allowed());
}

async fn extreme_numbers(harness: &mut Harness) {
    let limiter = harness.begin(quota("0/s"));
    for cost in [0, 1] {
        let refusal = check_at(harness, &limiter, 0, cost).await;
        assert_eq!((refusal.is_allowed(), refusal.retry_after()), (false, None));
    }

    let limiter = harness.begin(Quota::new(Quota::MAX_LIMIT, Quota::MAX_WINDOW));
    assert!(!check_at(harness, &limiter, 0, u64::MAX).await.is_allowed());
    assert_eq!(check_at(harness, &limiter, 0, Quota::MAX_LIMIT - 1).await.remaining(), 1);
    assert_eq!(check_at(harness, &limiter, 0, 2).await.retry_after(), Some(Quota::MAX_WINDOW));

    // A log that never empties, until its running total is past what a double holds.
    let limiter = harness.begin(Quota::new(Quota::MAX_LIMIT, secs(2)));
    let _ = check_at(harness, &limiter, 0, Quota::MAX_LIMIT / 2 - 1).await;
    for second in 1..2_000 {
        let decision = check_at(harness, &limiter, second, Quota::MAX_LIMIT / 2 - 1).await;
        assert_eq!((decision.is_allowed(), decision.remaining()), (true, 2));
    }
}

async fn several_windows(harness: &mut Harness) {
    for text in ["2/s, 5/60s", "5/60s, 2/s"] {
        let limiter = harness.begin(quota(text));
        let ten_a_second = (0..30).map(|request| request / 10);
        assert_eq!(admitted(harness, &limiter, ten_a_second).await, [0, 0, 1, 1, 2]);
        assert_eq!(check_at(harness, &limiter, 2, 2).await.retry_after(), Some(secs(58)));
    }
}

async fn the_tightest_window_speaks(harness: &mut Harness) {
    let limiter = harness.begin(quota("4/s, 3/min, 2/hour, 1/day"));
    assert_eq!(admitted(harness, &limiter, [0, 0]).await, [0]);

    let limiter = harness.begin(quota("3/10s, 5/60s, 9/hour"));
    // The second, the cost, and the limit and length of the window that the decision describes.
    let calls = [
        (0, 2, (3, 10)),
        (10, 1, (5, 60)), // as much room as the first window, but it returns later
        (55, 2, (5, 60)),
        (55, 2, (3, 10)), // both refuse, and the first for longer
        (65, 3, (5, 60)),
        (65, 4, (3, 10)), // can never fit in the first
    ];
    for (second, cost, (limit, length)) in calls {
        let decision = check_at(harness, &limiter, second, cost).await;
        let described = (decision.limit(), decision.window(), decision.is_local());
        assert_eq!(described, (limit, secs(length), false), "cost {cost} at {second} s");
    }
}

async fn quota_changes(harness: &mut Harness) {
    let limiter = harness.begin(quota("3/60s"));
    admitted(harness, &limiter, [0, 10, 20]).await;
    limiter.set_quota(quota("1/60s"));
    assert_eq!(check_at(harness, &limiter, 30, 1).await.retry_after(), Some(secs(50)));
    limiter.set_quota(quota("5/60s"));
    assert_eq!(admitted(harness, &limiter, [30; 5]).await, [30, 30]);

    limiter.set_quota(quota("0/60s"));
    assert_eq!(check_at(harness, &limiter, 90, 1).await.retry_after(), None);

    let limiter = harness.begin(quota("1/60s"));
    assert_eq!(admitted(harness, &limiter, [1]).await, [1]);
    limiter.set_quota(quota("1/60s @ 10s"));
    assert_eq!(check_at(harness, &limiter, 20, 1).await.retry_after(), Some(secs(50)));

    let short = harness.begin(quota("1/10s"));
    let long = harness.limiter(short.name(), quota("1/100s"));
    assert_eq!(admitted(harness, &short, [0]).await, [0]);
    assert!(!check_at(harness, &long, 5, 1).await.is_allowed());
    assert_eq!(admitted(harness, &short, [50]).await, [50]);
    harness.set(secs(99));
    assert_eq!(used(&long).await, 2, "even a refused check keeps the history for its window");
}

async fn refunds(harness: &mut Harness) {
    let limiter = harness.begin(quota("4/60s"));
    let only = charge_at(harness, &limiter, 0, 1).await;
    harness.set(secs(60));
    only.refund().await.unwrap();
    assert_eq!(used(&limiter).await, 0);

    let limiter = harness.begin(quota("4/60s"));
    let first = charge_at(harness, &limiter, 0, 1).await;
    let second = charge_at(harness, &limiter, 10, 2).await;
    let _ = charge_at(harness, &limiter, 20, 1).await;
    second.refund().await.unwrap();
    let refusal = check_at(harness, &limiter, 30, 4).await;
    assert_eq!((refusal.remaining(), refusal.retry_after()), (2, Some(secs(50))));

    harness.set(secs(60));
    first.refund().await.unwrap();
    assert_eq!(used(&limiter).await, 1, "a refund after expiry removes nothing");

    let before_reset = charge_at(harness, &limiter, 60, 1).await;
    limiter.reset(KEY).await.unwrap();
    let after_reset = charge_at(harness, &limiter, 60, 1).await;
    before_reset.refund().await.unwrap();
    assert_eq!(used(&limiter).await, 1, "a refund after a reset removes nothing");
    after_reset.refund().await.unwrap();
    assert_eq!(used(&limiter).await, 0);
}

async fn logs_are_separate(harness: &mut Harness) {
    let one = quota("1/60s");
    let a = harness.begin(one);
    let a_b = harness.limiter(&format!("{}:b", a.name()), one);
    let long = "x".repeat(100);
    let texts = ["c", "b:c", "", "\0", "7", "{x}", "}", &long, &long[1..]];
    let keys = texts.map(Key::from).into_iter().chain([7.into(), ("b", "c").into()]);
    for expected in [true, false] {
        for (position, key) in keys.clone().enumerate() {
            for limiter in [&a, &a_b] {
                let decision = limiter.check(key).await.unwrap();
                assert_eq!(decision.is_allowed(), expected, "key number {position}");
            }
        }
    }
    a.reset("c").await.unwrap();
    assert_eq!(a.usage("c").await.unwrap().remaining(), 1);
    assert_eq!(a.usage("b:c").await.unwrap().remaining(), 0);
    assert_eq!(a_b.usage("c").await.unwrap().remaining(), 0);
}

async fn counter_mode(harness: &mut Harness) {
    let limiter = harness.begin(quota("3/60s @ 10s"));
    let first = charge_at(harness, &limiter, 1, 1).await;
    assert_eq!(admitted(harness, &limiter, [9, 11, 12]).await, [9, 11]);
    assert_eq!(check_at(harness, &limiter, 20, 2).await.retry_after(), Some(secs(50)));
    first.refund().await.unwrap();
    assert_eq!(admitted(harness, &limiter, [20, 69, 70, 70]).await, [20, 70]);
}

async fn racing_checks(harness: &mut Harness) {
    let limiter = harness.begin(quota("5/60s"));
    let mut racers = tokio::task::JoinSet::new();
    for _ in 0..100 {
        let limiter = limiter.clone();
        racers.spawn(async move { limiter.check(KEY).await.unwrap().is_allowed() });
    }
    assert_eq!(racers.join_all().await.into_iter().filter(|&allowed| allowed).count(), 5);
}

async fn clock_steps_back(harness: &mut Harness) {
    let limiter = harness.begin(quota("2/10s"));
    assert_eq!(admitted(harness, &limiter, [100, 50, 50]).await, [100, 50]);
    assert_eq!(check_at(harness, &limiter, 50, 2).await.retry_after(), Some(secs(60)));
    assert!(check_at(harness, &limiter, 110, 2).await.is_allowed());
}
