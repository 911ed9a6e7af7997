//! The `metrics` feature, as Prometheus scrapes it. Some values are totals for the process, so this
//! file has one test.
#![cfg(feature = "metrics")]

mod support;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use support::{millis, named, quota, secs, statuses};
use tower_sliding_window::{Limiter, MemoryStore, SlidingWindowLayer, key};

struct Scraper(PrometheusHandle);

impl Scraper {
    /// The series whose lines have `word`, unless they are zero. Lines are without their prefix,
    /// quotes and label names.
    fn lines(&self, word: &str) -> Vec<String> {
        let mut text = self.0.render().replace("sliding_window_", "").replace('"', "");
        for label in ["limiter=", "outcome=", "kind=", "direction="] {
            text = text.replace(label, "");
        }
        let is_wanted = |line: &&str| {
            line.contains(word)
                && !line.starts_with('#')
                && !line.ends_with(" 0")
                && !line.contains("quantile")
        };
        let mut lines: Vec<_> = text.lines().filter(is_wanted).map(String::from).collect();
        lines.sort();
        lines
    }
}

#[tokio::test(start_paused = true)]
async fn the_metrics_are_there_from_the_start_and_follow_each_event() {
    let early = named("early", "1/min", &MemoryStore::new());
    let scraper = Scraper(PrometheusBuilder::new().install_recorder().unwrap());
    all_are_described_and_zero_at_first(&scraper);
    let _ = early.check_n("key", 0).await.unwrap();
    assert!(scraper.0.render().contains(r#"bans_total{limiter="early"} 0"#));
    drop(early);

    decisions_and_memory(&scraper).await;
    unnamed_limiters(&scraper).await;
    units(&scraper).await;
    bans(&scraper).await;
    waits_and_slots(&scraper).await;
    #[cfg(feature = "serde")]
    reloads(&scraper);
    tokio::time::resume();
    #[cfg(feature = "redis")]
    an_outage(&scraper).await;
}

fn all_are_described_and_zero_at_first(scraper: &Scraper) {
    let _layer = SlidingWindowLayer::for_routes("idle", MemoryStore::new(), key::Global)
        .route("/a", quota("1/s"));
    let text = scraper.0.render();
    let manual = include_str!("../docs/monitoring.md").lines();
    let names: Vec<_> = manual
        .filter_map(|line| line.strip_prefix("| `sliding_window_")?.split('`').next())
        .collect();
    for name in &names {
        assert!(text.contains(&format!("# HELP sliding_window_{name} ")), "{name} in {text}");
    }
    assert_eq!(text.matches("# TYPE").count(), names.len());
    assert!(text.contains(r#"decisions_total{limiter="idle /a",outcome="refused"} 0"#));
    assert!(!text.contains(r#""idle""#));
    assert_eq!(scraper.lines("_"), [""; 0]);
}

async fn decisions_and_memory(scraper: &Scraper) {
    let store = MemoryStore::new();
    let layer = |name, quota| SlidingWindowLayer::new(named(name, quota, &store), key::Global);
    statuses(&layer("d-api", "1/min"), &["/"; 3]).await;
    statuses(&layer("d-trial", "1/min").dry_run(true), &["/"; 2]).await;
    statuses(
        &layer("d-tight", "1/min").and(layer("d-roomy", "9/s")).max_wait(millis(500)),
        &["/"; 4],
    )
    .await;
    named("d-full", "1/min", &MemoryStore::new().max_bytes(0)).check("s3cret").await.unwrap_err();
    let expected = [
        "decisions_total{d-api,allowed} 1",
        "decisions_total{d-api,refused} 2",
        "decisions_total{d-roomy,allowed} 1",
        "decisions_total{d-tight,allowed} 1",
        "decisions_total{d-tight,refused} 3",
        "decisions_total{d-trial,allowed} 1",
        "decisions_total{d-trial,would_refuse} 1",
        "store_errors_total{d-full,full} 1",
        "units_charged_total{d-api} 1",
        "units_charged_total{d-roomy} 1",
        "units_charged_total{d-tight} 1",
        "units_charged_total{d-trial} 1",
    ];
    assert_eq!(scraper.lines("{d-"), expected);
    assert_eq!(scraper.lines("keys "), ["keys 4"]);
    assert_eq!(scraper.lines("bytes "), [format!("bytes {}", store.bytes_held())]);
    drop(store);
    assert_eq!(scraper.lines("keys "), [""; 0]);

    let small = MemoryStore::new().max_bytes(1_000);
    let tiny = named("tiny", "99/min", &small);
    for key in 0..40 {
        let _ = tiny.check(key).await.unwrap();
    }
    assert_eq!(
        scraper.lines("evicted"),
        [format!("keys_evicted_total {}", 40 - small.keys_held())]
    );
}

async fn unnamed_limiters(scraper: &Scraper) {
    let unnamed = || SlidingWindowLayer::new(quota("9/s"), key::Global).route("/a", quota("9/s"));
    let (first, second) = (unnamed(), unnamed());
    statuses(&first, &["/"]).await;
    statuses(&second, &["/", "/", "/a"]).await;
    drop(first);
    statuses(&unnamed(), &["/a"]).await;
    let many: Vec<_> = (0..200).map(|_| Limiter::new(quota("1/s"))).collect();
    assert_eq!(many[199].name(), "default");
    let _ = many[199].check(7).await.unwrap();
    let expected = [
        "units_charged_total{default /a} 1",
        "units_charged_total{default-2 /a} 1",
        "units_charged_total{default-2} 2",
        "units_charged_total{default-more} 1",
        "units_charged_total{default} 1",
    ];
    assert_eq!(scraper.lines("charged_total{default"), expected);
}

async fn units(scraper: &Scraper) {
    let tokens = named("tokens", "9999/min", &MemoryStore::new());
    let _ = tokens.check_n("key", 7).await.unwrap();
    tokens.charge("key", 20).await.unwrap().refund().await.unwrap();
    for cost in [0, 60, 100, 350] {
        tokens.charge("key", 100).await.unwrap().settle(cost).await.unwrap();
    }
    // What is taken back because another store refuses was never admitted.
    let closed = named("closed", "0/min", &MemoryStore::new());
    let _ = Limiter::charge_all([tokens.ask("key").cost(500), closed.ask("key")]).await.unwrap();
    let expected = [
        "decisions_total{tokens,allowed} 6",
        "units_charged_total{tokens} 427",
        "units_refunded_total{tokens} 20",
        "units_settled_total{tokens,down} 140",
        "units_settled_total{tokens,up} 250",
    ];
    assert_eq!(scraper.lines("{tokens"), expected);
    assert_eq!(support::used(&tokens, "key").await, 427 - 20 - 140 + 250);
}

async fn bans(scraper: &Scraper) {
    let logins = named("logins", "1/min, ban 1h", &MemoryStore::new());
    statuses(&SlidingWindowLayer::new(logins.clone(), key::Global).max_wait(secs(1)), &["/"; 5])
        .await;
    for _ in 0..5 {
        let _ = logins.check("key").await.unwrap();
    }
    logins.ban("other", secs(60)).await.unwrap();
    assert_eq!(scraper.lines("bans_total"), ["bans_total{logins} 3"]);
}

async fn waits_and_slots(scraper: &Scraper) {
    let paced = named("paced", "1/s", &MemoryStore::new());
    let waiters = futures_util::future::join_all((0..3).map(|_| paced.acquire("key", 1)));
    let look = async {
        tokio::time::sleep(millis(500)).await;
        scraper.lines("waiting{")
    };
    assert_eq!(tokio::join!(waiters, look).1, ["waiting{paced} 2"]);
    assert_eq!(scraper.lines("wait"), ["wait_seconds_count{paced} 2", "wait_seconds_sum{paced} 3"]);

    let streams = named("streams", "3 in flight", &MemoryStore::new());
    let mut charges = Vec::new();
    for cost in [2, 2, 1] {
        charges.push(streams.charge("key", cost).await.unwrap());
    }
    assert_eq!(scraper.lines("{streams}"), ["slots_in_flight{streams} 3"]);
    charges.pop().unwrap().settle(9).await.unwrap();
    assert_eq!(scraper.lines("{streams}"), ["slots_in_flight{streams} 2"]);
    drop(charges);
    assert_eq!(scraper.lines("{streams}"), [""; 0]);
}

#[cfg(feature = "serde")]
fn reloads(scraper: &Scraper) {
    let rules = |name, key| {
        toml::from_str(&format!("[limit]\nname='{name}'\nkey='{key}'\nquota='1/s'")).unwrap()
    };
    let layer = SlidingWindowLayer::from_rules(&rules("first", "ip"), MemoryStore::new()).unwrap();
    layer.reload(&rules("second", "ip")).unwrap();
    layer.reload(&rules("third", "nobody")).unwrap_err();
    toml::from_str::<tower_sliding_window::Rules>("limits = []").unwrap_err();
    assert_eq!(scraper.lines("reloads"), ["reloads_total{loaded} 1", "reloads_total{rejected} 2"]);
    assert!(scraper.0.render().contains("second") && !scraper.0.render().contains("third"));
}

#[cfg(feature = "redis")]
async fn an_outage(scraper: &Scraper) {
    // Nothing listens on a socket in an empty folder.
    let folder = tempfile::tempdir().unwrap();
    let url = format!("unix://{}/redis.sock", folder.path().display());
    let shared = named("shared", "9/min", &tower_sliding_window::RedisStore::open(url).unwrap());
    for _ in 0..4 {
        assert!(shared.check("key").await.unwrap().is_local());
    }
    assert_eq!(scraper.lines("servers_down"), ["redis_servers_down 1"]);
    assert_eq!(scraper.lines("unavailable"), ["store_errors_total{shared,unavailable} 4"]);
}
