//! At the memory cap, light keys may be counted too high. None is counted too low or locked out.

mod support;

use futures_util::FutureExt;
use support::{Clock, Logs, millis, most_in_any_window, quota, secs};
use tower_sliding_window::{Decision, ErrorKind, Key, Limiter, MemoryStore};

fn check(limiter: &Limiter, key: impl Into<Key>, cost: u64) -> Decision {
    limiter.check_n(key, cost).now_or_never().unwrap().unwrap()
}

/// How many of `calls` checks in a row are admitted.
fn admitted(limiter: &Limiter, key: impl Into<Key>, calls: u64) -> u64 {
    let key = key.into();
    (0..calls).filter(|_| check(limiter, key, 1).is_allowed()).count() as u64
}

fn used(limiter: &Limiter, key: impl Into<Key>) -> u64 {
    limiter.usage(key).now_or_never().unwrap().unwrap().used()
}

struct Capped {
    store: MemoryStore,
    clock: Clock,
    cap: usize,
}

impl Capped {
    fn new(cap: usize) -> Self {
        let clock = Clock::default();
        Self { store: MemoryStore::new().max_bytes(cap).clock(clock.reader()), clock, cap }
    }

    fn limiter(&self, name: &str, text: &str) -> Limiter {
        Limiter::with_store(name, quota(text), self.store.clone())
    }

    fn assert_within_cap(&self) {
        assert!(self.store.bytes_held() <= self.cap + self.cap / 5, "{:?}", self.store);
    }

    /// One request from each key, 100 µs apart. Returns how many were refused.
    fn flood(&self, limiter: &Limiter, keys: std::ops::Range<u64>, cost: u64) -> usize {
        let is_refused = |&key: &u64| {
            self.clock.advance(millis(1) / 10);
            self.assert_within_cap();
            !check(limiter, key, cost).is_allowed()
        };
        keys.filter(is_refused).count()
    }
}

#[test]
fn three_million_keys_lock_nobody_out_and_free_nobody() {
    let logs = Logs::capture(tracing::Level::INFO);
    let capped = Capped::new(16 << 20);
    let limiter = capped.limiter("api", "100/day");
    for client in 0..200 {
        assert_eq!(admitted(&limiter, ("blocked", client), 101), 100);
        assert_eq!(admitted(&limiter, ("heavy", client), 40), 40);
        assert!(check(&limiter, ("costly", client), 60).is_allowed());
    }
    assert_eq!(capped.flood(&limiter, 0..3_000_000, 1), 0);

    for client in 0..200 {
        assert_eq!(check(&limiter, ("blocked", client), 1).retry_after(), Some(secs(86_100)));
        assert_eq!(admitted(&limiter, ("heavy", client), 100), 60);
        assert_eq!(used(&limiter, ("costly", client)), 60);
        assert!((90..=100).contains(&admitted(&limiter, ("new", client), 101)));
        assert!((90..=99).contains(&admitted(&limiter, client * 15_000, 101)));
    }
    capped.assert_within_cap();
    assert!((1..=20).contains(&logs.count("counted too high")), "{}", logs.text());
}

#[test]
fn no_key_is_counted_too_low_or_passes_its_limit_whatever_is_evicted() {
    let quotas =
        ["5/10s", "3/s, 12/20s", "40/30s @ 2s", "2/s, 9/10s @ 1s", "2/500ms, 3/2s, 60/40s"];
    for (seed, text) in (0..15).zip(quotas.into_iter().cycle()) {
        let (mut rng, capped) = (
            fastrand::Rng::with_seed(seed),
            Capped::new([3 << 10, 12 << 10, 40 << 10][seed as usize % 3]),
        );
        let (limiters, now) =
            (["a", "b"].map(|name| capped.limiter(name, text)), capped.clock.reader());
        let mut admissions = vec![Vec::new(); 2 * 500];
        for _ in 0..20_000 {
            capped.clock.advance(millis(rng.u64(..8)));
            let spread = if rng.bool() { 20 } else { 1_000 };
            let (log, cost) = (rng.usize(..spread), rng.u64(1..=2));
            let usage = limiters[log % 2].usage(log as u64).now_or_never().unwrap().unwrap();
            for length in limiters[0].quota().windows().iter().map(|window| window.length()) {
                let held = admissions[log].iter().filter(|&&time| now() - time < length).count();
                assert!(usage.used_in(length) >= Some(held as u64), "seed {seed}: counted too low");
            }
            let charge =
                limiters[log % 2].charge(log as u64, cost).now_or_never().unwrap().unwrap();
            if charge.decision().is_allowed() && rng.u8(..8) > 0 {
                admissions[log].extend((0..cost).map(|_| now()));
            } else {
                charge.refund().now_or_never().unwrap().unwrap();
            }
            capped.assert_within_cap();
        }
        assert!(admissions.iter().map(Vec::len).sum::<usize>() > 300, "seed {seed}");
        for (times, window) in admissions
            .iter()
            .flat_map(|times| quota(text).windows().to_vec().into_iter().map(move |w| (times, w)))
        {
            assert!(
                most_in_any_window(times.clone(), window.length()) as u64 <= window.limit(),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn an_endless_flood_does_not_pile_up_and_leaves_nothing_behind() {
    let capped = Capped::new(256 << 10);
    let limiter = capped.limiter("api", "20/s");
    // 10,000 keys a window, for 30 windows.
    assert_eq!(capped.flood(&limiter, 0..300_000, 1), 0);
    assert!((0..100).all(|client| admitted(&limiter, ("new", client), 20) >= 15));
    for _ in 0..40 {
        capped.clock.advance(secs(1));
        used(&limiter, "light");
    }
    assert_eq!(capped.store.bytes_held(), 0);
}

#[test]
fn a_flood_on_one_limiter_costs_anothers_clients_nothing() {
    let capped = Capped::new(256 << 10);
    let (tokens, logins) =
        (capped.limiter("tokens", "99999/day"), capped.limiter("logins", "5/day"));
    assert!((0..50).all(|client| admitted(&logins, client, 2) == 2));
    assert_eq!(capped.flood(&tokens, 0..100_000, 900), 0);
    assert!((0..50).all(|client| admitted(&logins, client, 9) == 3));
    assert!((50..100).all(|client| admitted(&logins, client, 9) == 5));
}

#[test]
fn keys_that_one_costly_request_has_filled_are_heavy_too() {
    let capped = Capped::new(1 << 20);
    let (tokens, api) = (capped.limiter("tokens", "1000/day"), capped.limiter("api", "100/day"));
    assert_eq!(capped.flood(&tokens, 0..3_500, 900), 0);
    assert_eq!(capped.flood(&api, 0..100_000, 1), 0);
    assert!((0..3_500).all(|key| used(&tokens, key) == 900));
    assert!((3_500..20_000).all(|key| used(&tokens, key) == 0));
}

#[test]
fn a_days_shared_counts_do_not_fill_a_short_window() {
    // The keys of the three-million test for each byte of cap, over twelve hours.
    let capped = Capped::new(256 << 10);
    let limiter = capped.limiter("api", "2/min, 100/day");
    let is_refused = |&key: &u64| {
        capped.clock.advance(millis(900));
        !check(&limiter, key, 1).is_allowed()
    };
    assert_eq!((0..48_000).filter(is_refused).count(), 0);
    assert!((0..100).any(|key| used(&limiter, ("new", key)) > 2));
    capped.assert_within_cap();
}

#[test]
fn a_few_keys_on_a_long_plan_do_not_make_a_flood_pile_up_in_a_short_one() {
    let capped = Capped::new(256 << 10);
    let (free, paid) = (capped.limiter("api", "20/s"), capped.limiter("api", "10000/day"));
    // 4,000 keys a second. All of them together are more than the counters can tell apart.
    for thousand in (0..300_000).step_by(1_000) {
        capped.clock.advance(millis(150));
        assert_eq!(capped.flood(&free, thousand + 1..thousand + 1_000, 1), 0, "after {thousand}");
        assert_eq!(capped.flood(&paid, thousand..thousand + 1, 1), 0);
    }
    assert!(used(&paid, "new") > 20);
}

#[test]
fn many_limiters_stay_within_the_cap() {
    let capped = Capped::new(32 << 10);
    let limiters: Vec<_> =
        (0..200).map(|name| capped.limiter(&name.to_string(), "999/day")).collect();
    for limiter in &limiters {
        assert_eq!(capped.flood(limiter, 0..50, 1), 0);
    }
    assert!(limiters.iter().all(|limiter| (0..50).all(|key| used(limiter, key) >= 1)));
}

/// A store in which `"key"` has spent its whole quota, and has then been evicted by heavier keys.
fn with_evicted_key(text: &str) -> (Capped, Limiter) {
    let capped = Capped::new(16 << 10);
    let limiter = capped.limiter("api", text);
    assert!(check(&limiter, "key", 5).is_allowed());
    crowd_out(&capped, 0);
    (capped, limiter)
}

fn crowd_out(capped: &Capped, round: u64) {
    let heavy = capped.limiter("api", "99/s");
    (0..100).for_each(|key| _ = check(&heavy, (round, key), 6));
    capped.clock.advance(secs(1));
}

#[test]
fn an_evicted_key_waits_as_long_as_it_is_told_and_no_longer() {
    let (capped, limiter) = with_evicted_key("5/min");
    let wait = check(&limiter, "key", 1).retry_after().unwrap();
    assert!((secs(59)..=secs(60)).contains(&wait), "{wait:?}");
    capped.clock.advance(wait - millis(1));
    assert!(!check(&limiter, "key", 1).is_allowed());
    capped.clock.advance(millis(1));
    assert_eq!(admitted(&limiter, "key", 6), 5);
}

#[test]
fn a_reset_frees_an_evicted_key_for_good() {
    let (capped, limiter) = with_evicted_key("5/min");
    limiter.reset("key").now_or_never().unwrap().unwrap();
    for _ in 0..40 {
        capped.clock.advance(secs(1));
        assert_eq!(used(&limiter, "key"), 0);
    }
    assert_eq!(admitted(&limiter, "key", 6), 5);
}

#[test]
fn switching_plans_between_evictions_sheds_no_history() {
    let (capped, _) = with_evicted_key("5/min");
    let daily = capped.limiter("api", "5/day");
    assert!(!check(&daily, "key", 1).is_allowed());
    for round in 1..=3 {
        crowd_out(&capped, round);
        capped.clock.advance(secs(200));
        assert!(used(&daily, "key") >= 5, "round {round}");
    }
}

#[test]
fn growing_logs_keep_to_the_cap_and_are_still_served() {
    let costs_and_quotas = [(1, "1000000/day"), (2, "1000000/day"), (1, "9/s, 1000000/day @ 2s")];
    for ((cost, text), keys) in costs_and_quotas.into_iter().flat_map(|it| [(it, 1), (it, 100)]) {
        let capped = Capped::new(64 << 10);
        let (limiter, mut admitted) = (capped.limiter("api", text), 0);
        for request in 0..20_000 {
            capped.clock.advance(millis(900));
            admitted += u64::from(check(&limiter, request % keys, cost).is_allowed());
            capped.assert_within_cap();
        }
        // Beside a short window, a key that has just been evicted waits for that window.
        assert!(admitted > 19_000, "{text}: {admitted}");
        let counted: u64 = (0..keys).map(|key| used(&limiter, key)).sum();
        assert!(
            (admitted * cost..admitted * cost * 11 / 10).contains(&counted),
            "{text}: {counted}"
        );
    }
}

#[test]
fn a_change_of_quota_or_a_reset_for_every_key_keeps_to_the_cap() {
    let capped = Capped::new(1 << 20);
    let limiter = capped.limiter("api", "9/day");
    capped.flood(&limiter, 0..11_000, 1);
    limiter.set_quota(quota("9/hour"));
    capped.flood(&limiter, 0..11_000, 0);
    for key in 0..11_000 {
        limiter.reset(key).now_or_never().unwrap().unwrap();
        capped.assert_within_cap();
    }
}

#[test]
fn expired_keys_go_before_live_ones() {
    let logs = Logs::capture(tracing::Level::INFO);
    // No scheduled sweep is due in this time.
    let capped = Capped::new(2_400);
    let limiter = capped.limiter("api", "1000000/s");
    for round in 0..20 {
        assert_eq!(admitted(&limiter, round, 150), 150);
        capped.clock.advance(secs(1));
    }
    assert_eq!(logs.text(), "");
}

#[test]
fn threads_that_race_at_the_cap_admit_nothing_extra() {
    let capped = Capped::new(64 << 10);
    let limiter = capped.limiter("api", "30/day");
    let counts: Vec<Vec<u64>> = std::thread::scope(|scope| {
        let race = || (0..3_000).map(|key| admitted(&limiter, key, 10)).collect();
        [(); 4].map(|()| scope.spawn(race)).into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    let totals: Vec<u64> =
        (0..3_000).map(|key| counts.iter().map(|counts| counts[key]).sum()).collect();
    assert_eq!(totals.iter().max(), Some(&30));
}

#[test]
fn a_cap_too_small_for_one_key_is_an_error() {
    let error =
        Capped::new(100).limiter("api", "1/s").check("key").now_or_never().unwrap().unwrap_err();
    assert!(error.kind() == ErrorKind::StoreFull && error.to_string().contains("max_bytes"));
}

#[test]
fn a_flood_frees_no_ban_and_no_slot_and_strands_none() {
    let capped = Capped::new(64 << 10);
    let (logins, streams) =
        (capped.limiter("logins", "1/s, ban 1h"), capped.limiter("streams", "1 in flight"));
    let take_slot = |key| streams.charge(key, 1).now_or_never().unwrap().unwrap();
    let held: Vec<_> = (0..50).map(take_slot).collect();
    for key in 0..500 {
        capped.clock.advance(secs(2));
        admitted(&logins, key, 2);
        capped.assert_within_cap();
    }
    assert!(capped.store.keys_held() < 500, "some bans are evicted");
    capped.clock.advance(secs(10));
    assert!((0..500).all(|key| check(&logins, key, 1).is_banned()));
    assert!((0..50).all(|key| !take_slot(key).decision().is_allowed()));
    drop(held);
    assert!((0..50).all(|key| used(&streams, key) == 0));

    logins.reset(0).now_or_never().unwrap().unwrap();
    assert!(!check(&logins, 0, 0).is_banned());
    capped.clock.advance(secs(3_600));
    assert!((0..500).all(|key| !check(&logins, key, 0).is_banned()));
}

#[test]
fn a_flood_of_bans_bans_no_key_of_another_limiter() {
    let capped = Capped::new(64 << 10);
    let (logins, api) = (capped.limiter("logins", "1/s, ban 1d"), capped.limiter("api", "9/min"));
    for key in 0..10_000 {
        admitted(&logins, key, 2);
    }
    capped.assert_within_cap();
    assert!((0..1_000).all(|key| !check(&api, key, 1).is_banned()));
}

#[test]
fn groups_and_settlements_keep_to_the_cap_and_count_nothing_too_low() {
    let capped = Capped::new(64 << 10);
    let (requests, tokens) =
        (capped.limiter("requests", "999/day"), capped.limiter("tokens", "99999/day"));
    for key in 0..5_000 {
        let group = Limiter::charge_all([requests.ask(key), tokens.ask(key).estimate(10)]);
        group.now_or_never().unwrap().unwrap().settle(30).now_or_never().unwrap().unwrap();
        capped.assert_within_cap();
    }
    assert!((0..5_000).all(|key| used(&requests, key) >= 1 && used(&tokens, key) >= 30));
}

#[test]
fn groups_of_known_keys_that_keep_growing_keep_to_the_cap() {
    let capped = Capped::new(256 << 10);
    let limiters = ["a", "b"].map(|name| capped.limiter(name, "1000000/hour"));
    for call in 0..40_000 {
        let asks = limiters.iter().map(|limiter| limiter.ask(call % 100).cost(2));
        assert!(Limiter::charge_all(asks).now_or_never().unwrap().unwrap().decision().is_allowed());
        capped.assert_within_cap();
    }
    assert!(limiters.iter().all(|limiter| (0..100).all(|key| used(limiter, key) >= 800)));
}

#[test]
fn a_store_full_of_slots_in_flight_is_an_error_until_one_is_freed() {
    let streams = Capped::new(16 << 10).limiter("streams", "1 in flight");
    let take_slot = |key| streams.charge(key, 1).now_or_never().unwrap();
    let held: Vec<_> = (0..1_000).map_while(|key| take_slot(key).ok()).collect();
    assert_eq!(take_slot(1_000).unwrap_err().kind(), ErrorKind::StoreFull);
    drop(held);
    assert!(take_slot(1_000).unwrap().decision().is_allowed());
}

#[test]
fn a_growing_log_takes_the_room_of_expired_keys_and_evicts_nobody() {
    let (capped, logs) = (Capped::new(16 << 10), Logs::capture(tracing::Level::WARN));
    let (brief, lasting) = (capped.limiter("brief", "9/s"), capped.limiter("lasting", "1200/hour"));
    assert_eq!((admitted(&lasting, "light", 1), admitted(&lasting, "heavy", 1)), (1, 1));
    capped.flood(&brief, 0..130, 1);
    capped.clock.advance(secs(2));
    assert_eq!(admitted(&lasting, "heavy", 1_300), 1_199);
    assert_eq!((capped.store.keys_held(), logs.text().as_str()), (2, ""));
}
