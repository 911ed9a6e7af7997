//! Edges of the rule that calls through a store reach only by luck.

use std::time::Duration;

use super::merge::Merge;
use super::*;

const SECOND: Nanos = 1_000_000_000;

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// A check as the memory store makes it, by the fast path where that applies.
fn check(log: &mut Log, quota: &Quota, cost: u64, now: Nanos) -> Decision {
    let Some(decision) = log.decide_fast(quota, cost, now) else {
        return log.check(quota, cost, now, &|_| true).ok().unwrap();
    };
    if decision.is_allowed() {
        log.record_fast(now);
    }
    decision
}

fn inheriting(units: u64, latest: Nanos, retention: Nanos) -> EvictedBound {
    EvictedBound::new(vec![Summary { units, latest, retention }], None).unwrap()
}

/// With no clean-up in between, expired pages are used again. Runs of equal times span pages.
#[test]
fn a_long_log_that_reuses_its_pages_counts_exactly_and_does_not_grow() {
    let quota = quota("1000000/4us, 9000000/20us");
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut log, mut entries, mut now) = (Log::default(), Vec::<(Nanos, u64)>::new(), 0);
        for _ in 0..300 {
            let (most_cost, pause) = (rng.u64(1..3), rng.u64(..4));
            for _ in 0..rng.usize(..600) {
                let cost = rng.u64(1..=most_cost);
                now += pause;
                assert!(check(&mut log, &quota, cost, now).is_allowed());
                entries.push((now, cost));
            }
            entries.retain(|(time, _)| time + 20_000 > now);
            let start = rng.usize(..=entries.len());
            for (time, cost) in entries[start..].iter_mut().take(rng.usize(..200)) {
                assert_eq!(log.refund(log.stamp(*time), *cost, now), std::mem::take(cost));
            }
            // Each edge is searched for from where the last search ended.
            let mut edge = now;
            while edge + 20_000 > now + 1 && edge > 0 && rng.u8(..40) > 0 {
                let later = entries.iter().filter(|(time, _)| *time >= edge);
                assert_eq!(log.count_from(edge).0, later.map(|(_, cost)| cost).sum::<u64>());
                edge = entries[rng.usize(..entries.len())].0 + rng.u64(..2);
            }
            assert!(log.heap_bytes() < 500_000, "{} bytes", log.heap_bytes());
        }
    }
}

#[test]
fn a_refund_returns_what_it_found_and_finds_nothing_twice() {
    let mut log = Log::default();
    let _ = check(&mut log, &quota("9/s"), 1, 5);
    let _ = check(&mut log, &quota("9/s"), 3, 6);
    assert_eq!([2, 2, 2].map(|cost| log.refund(log.stamp(6), cost, 7)), [2, 1, 0]);
}

#[test]
fn one_check_under_a_higher_limit_keeps_more_units_exact() {
    let (mut log, low, high) = (Log::default(), quota("10/hour"), quota("60000/hour"));
    for quota in [low, low, high] {
        let _ = check(&mut log, &quota, 1, 1);
    }
    assert!(log.exact_units(&quota("1/s")) >= 60_000);

    // A quota of the present length is not a former one, whatever its limit.
    let _ = check(&mut log, &quota("9000000/s"), 1, 2);
    assert_eq!(log.exact_units(&quota("1/s")), 1 << 16);
}

#[test]
fn entries_merge_within_a_slot_or_a_coarse_bucket_and_not_at_a_windows_edge() {
    let merged = |text: &str, retention, times: &[Nanos], now| {
        let mut entries = times.iter().map(|&time| Entry { time, cost: 1 }).collect();
        let merge = Merge { quota: &quota(text), now, retention, exact_units: 0 };
        let has_merged = merge.apply(&mut entries, 0);
        (has_merged, entries.iter().map(|entry| entry.time).collect::<Vec<_>>())
    };
    let two_windows = "9/10ns, 99/1us @ 100ns";
    assert_eq!(merged(two_windows, 1_100, &[1, 2], 12), (true, vec![2]));
    assert_eq!(merged(two_windows, 1_100, &[1, 2], 11), (false, vec![1, 2]));
    // A retention of 40,960 makes buckets of 11.
    assert_eq!(merged("9/10ns", 40_960, &[1, 11, 12, 22, 23], 999), (true, vec![11, 22, 23]));
}

#[test]
fn a_reset_log_is_kept_until_the_clock_ticks_or_the_shared_counters_expire() {
    let mut log = Log::default();
    log.reset(None, 5);
    assert_eq!([log.tidy(5), log.tidy(6)], [Some(6), None]);

    log.reset(Some(&inheriting(3, 4, 100)), 5);
    assert_eq!([log.tidy(204), log.tidy(205)], [Some(205), None]);
}

#[test]
fn inherited_units_expire_on_time_and_are_evicted_again_only_if_kept_longer() {
    let mut log = Log::default();
    log.inherit(inheriting(5, 10 * SECOND, 60 * SECOND));
    let refusal = check(&mut log, &quota("5/min"), 1, 30 * SECOND);
    assert_eq!(refusal.retry_after(), Some(Duration::from_secs(40)));
    assert_eq!(log.summary().units, 0, "the shared counters still hold them");
    let _ = check(&mut log, &quota("5/hour"), 1, 30 * SECOND);
    assert_eq!(log.summary().units, 5);
}

#[test]
fn a_logs_weight_counts_its_ban_and_its_pages() {
    let (mut log, quota) = (Log::default(), quota("9999/hour"));
    for now in 1..=2_049 + 256 {
        let _ = check(&mut log, &quota, 1, now);
    }
    log.refund(log.stamp(2_305), 1, 2_305);
    let Weight { entries, units, latest } = log.weight(2_305).unwrap();
    assert_eq!((entries, units, latest), (2 * 256, 2_304, 2_304));

    log.ban_for(Duration::from_nanos(10), 3_000);
    let units_at = |now| log.weight(now).unwrap().units;
    assert_eq!([units_at(3_009), units_at(3_010)], [Quota::MAX_LIMIT, 2_304]);
}

#[cfg(feature = "redis")]
#[test]
fn a_ban_can_be_lifted_and_prefetched_units_refunded_by_their_first_stamp() {
    let mut log = Log::default();
    log.ban_for(Duration::from_secs(1), 0);
    log.lift_ban();
    assert!(check(&mut log, &quota("9/s"), 3, 8).is_allowed());
    log.merged_since(2);
    assert_eq!(log.refund(log.stamp(2), 2, 9), 2);
}
