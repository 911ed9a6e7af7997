//! Quotas read what people type, and name what is wrong with the rest.

mod support;

use std::time::Duration;

use support::{panic_message, secs};
use tower_sliding_window::{ErrorKind, Limiter, MemoryStore, Quota};

#[test]
fn spellings_of_one_quota_agree() {
    let both = Quota::per_second(10).and(Quota::per_day(1_000));
    let spellings: [(Quota, &[&str]); 10] = [
        (
            Quota::per_minute(100),
            &[
                "100/min",
                "100 per minute",
                " 100 PER Minute\n",
                "100/m",
                "100/60s",
                "100r/m",
                "100 RPM",
                "100 a minute",
                "\"100/min\"",
                "100 requests / 1 min",
                "100\u{a0}/\tMIN",
                "100 req every 60 seconds",
                "100-M",
                "100-min",
                "100 qpm",
                "100 calls per minute",
            ],
        ),
        (Quota::new(5, secs(900)), &["5/15m", "5 per 15 minutes", "5 in 15 min", "5/0.25h"]),
        (Quota::per_second(10), &["10 / S", "10/sec", "10rps", "10/1000ms", "10/s;", "10-S"]),
        (
            Quota::per_day(1_000),
            &["1_000/day", "1000/24h", "1K/d", "1000-D", "1000-24H", "1k tokens/day"],
        ),
        (Quota::new(3, secs(5_400)), &["3/1h30m", "3/1h 30m", "3/90min"]),
        (Quota::new(0, secs(604_800)), &["0/week"]),
        (
            both,
            &[
                "10/s; 1000/day",
                "1000/day,10/s",
                "10/s AND 1000/day",
                "10/s\r\n1000/day",
                "10/second|1000/day",
            ],
        ),
        (Quota::per_day(9).resolution(secs(60)), &["9/day @ 1m", "9/1d@minute"]),
        (
            Quota::in_flight(4),
            &[
                "4 in flight",
                " 4 In-Flight\n",
                "4 inflight",
                "4 requests in flight",
                "4 concurrent requests",
                "9 in flight, 4 in_flight",
            ],
        ),
        (
            Quota::new(5, secs(900)).ban(secs(3_600)),
            &[
                "5/15m, ban 1h",
                "5/15m; BAN 60 min",
                "5/15m ban 1h",
                "5/15m,ban=1h",
                "ban: 1h\r\n5/15m",
                "5 per 15 minutes, then ban for 1 hour",
                "5/15m and 1h ban",
            ],
        ),
    ];
    for (quota, texts) in spellings {
        for text in texts {
            assert_eq!(text.parse(), Ok(quota), "{text:?}");
        }
    }
}

#[test]
fn what_is_ambiguous_or_wrong_names_its_cause() {
    let long = "1/s,".repeat(200);
    let causes = [
        ("1,000/day", "comma between digits"),
        ("1.000/day", "thousands or decimals"),
        ("1/M", "minute or month"),
        ("5/15M", "minute or month"),
        ("100/month", "vary in length"),
        ("100/1y", "vary in length"),
        ("5/1 5m", "side by side"),
        ("100/60", "needs a unit"),
        ("100/fortnight", "needs a unit"),
        ("100/", "needs a unit"),
        ("10/s burst 20", "nothing after it"),
        ("100", "a count and a window"),
        ("", "a count and a window"),
        ("-1/s", "whole number"),
        ("/s", "whole number"),
        ("1 000/s", "whole number"),
        ("10 cats/s", "followed only by"),
        ("1/18446744073709551615s 1000ms", "out of range"),
        ("1/0s", "longer than zero"),
        ("1/4000d", "ten years"),
        ("1/99999999999999999999999d", "out of range"),
        ("99999999999999999999999/s", "at most 10_000_000_000_000"),
        ("1/s, 2/min, 3/h, 4/day, 5/week", "four windows"),
        ("9/min @ 1h", "not be longer than its window"),
        ("4 in flight, 10/s", "join layers or asks"),
        ("4 in flight/min", "a count and nothing more"),
        ("in flight", "whole number"),
        ("4 in flight, ban 1h", "no window that could start a ban"),
        ("ban 1h", "a count and a window"),
        ("5/s, ban", "has a length"),
        ("5/s, ban 60", "has a length"),
        ("5/s, ban 0s", "longer than zero"),
        ("5/s, ban 1M", "minute or month"),
        ("5/s, ban 1h, ban 2h", "at most one ban"),
        (&long, "longer than 512 bytes"),
    ];
    for (text, cause) in causes {
        let error = text.parse::<Quota>().expect_err(text);
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(cause), "{text:?}: {error}");
    }
}

#[test]
fn each_hint_works_when_it_is_followed() {
    let meanings = [
        ("6,1", "6/min"),
        ("throttle:60,10", "60/10m"),
        ("1,500", "1500/day"),
        ("1,000", "1000/day"),
        ("1,000/day", "1000/day"),
        ("10/M", "10/min"),
        ("10/PT1M", "10/min"),
        ("1M/day", "1000000/day"),
        ("1M TPD", "1000000/day"),
    ];
    for (text, meant) in meanings {
        let error = text.parse::<Quota>().unwrap_err().to_string();
        let mut offered = error.split('`').skip(1).step_by(2);
        assert!(offered.any(|hint| hint.parse() == Ok(support::quota(meant))), "{error}");
    }
}

#[test]
fn every_quota_reads_back_from_its_text() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2_000 {
        let unit = rng.choice([1, 1_000, 1_000_000, 1_000_000_000, 60_000_000_000]).unwrap();
        let windows = (0..rng.u8(1..=4)).map(|_| {
            let length = rng.u64(1..5_000);
            let quota =
                Quota::new(rng.u64(..=Quota::MAX_LIMIT), Duration::from_nanos(length * unit));
            let slot = Duration::from_nanos(rng.u64(1..=length) * unit);
            if rng.bool() { quota.resolution(slot) } else { quota }
        });
        let quota = windows.reduce(Quota::and).unwrap();
        let with_ban = quota.ban(Duration::from_nanos(rng.u64(1..5_000) * unit));
        for quota in [quota, with_ban, Quota::in_flight(rng.u64(..=Quota::MAX_LIMIT))] {
            assert_eq!(quota.to_string().parse(), Ok(quota));
        }
    }
}

#[test]
fn windows_combine_in_any_order() {
    let [a, b, c] = [Quota::per_second(9), Quota::per_hour(50), Quota::per_hour(20)];
    assert_eq!(b.and(a).and(c).to_string(), "9/s, 20/hour");
    assert_eq!(c.and(b).and(a), a.and(c));
    assert_eq!(a.and(c).resolution(secs(1)).to_string(), "9/s, 20/hour @ 1s");
}

#[test]
fn bad_settings_fail_when_they_are_built() {
    assert!(panic_message(|| Quota::new(1, Duration::ZERO)).contains("longer than zero"));
    assert!(panic_message(|| Quota::per_second(u64::MAX)).contains("limit must be at most"));
    assert!(panic_message(|| Quota::per_day(1).resolution(Duration::MAX)).contains("resolution"));
    assert!(panic_message(|| Quota::per_day(1).resolution(Duration::ZERO)).contains("resolution"));
    assert!(panic_message(|| Quota::in_flight(4).and(Quota::per_day(1))).contains("join layers"));
    assert!(panic_message(|| Quota::per_day(1).ban(Duration::MAX)).contains("ten years"));
    assert!(Quota::try_new(1, Duration::MAX).unwrap_err().to_string().contains("ten years"));

    let named = |name: &str| Limiter::try_with_store(name, Quota::per_day(1), MemoryStore::new());
    for (name, cause) in [(" ", "1 to 128"), (&"x".repeat(129), "1 to 128"), ("a\r\nb", "ASCII")] {
        assert!(named(name).unwrap_err().to_string().contains(cause));
    }
    assert_eq!(named(" api\n").unwrap().name(), "api");
}

#[cfg(feature = "serde")]
#[test]
fn serde_uses_the_text_both_ways() {
    let quota: Quota = serde_json::from_str(r#""10 / S; 1_000 per day""#).unwrap();
    assert_eq!(serde_json::to_string(&quota).unwrap(), r#""10/s, 1000/day""#);
    let error = serde_json::from_str::<Quota>(r#""1/M""#).unwrap_err();
    assert!(error.to_string().contains("minute or month"));
}
