//! The `metrics` feature. The gauges are totals for the process, so this file has one test.
#![cfg(feature = "metrics")]

mod support;

use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};
use support::{quota, statuses};
use tower_sliding_window::{Limiter, MemoryStore, SlidingWindowLayer, key};

fn lines(snapshotter: &Snapshotter) -> Vec<String> {
    let line = |(key, _, _, value): (metrics_util::CompositeKey, _, _, DebugValue)| {
        let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
        let value = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(level) => level.into_inner(),
            DebugValue::Histogram(_) => unreachable!(),
        };
        format!("{} {labels:?} {value}", key.key().name())
    };
    let mut lines: Vec<_> = snapshotter.snapshot().into_vec().into_iter().map(line).collect();
    lines.sort();
    lines
}

#[tokio::test]
async fn decisions_errors_and_memory_are_reported() {
    let recorder = DebuggingRecorder::new();
    let snapshotter = recorder.snapshotter();
    recorder.install().unwrap();

    let store = MemoryStore::new();
    let limiter = |name| Limiter::with_store(name, quota("1/min"), store.clone());
    statuses(&SlidingWindowLayer::new(limiter("api"), key::Global), &["/"; 3]).await;
    statuses(&SlidingWindowLayer::new(limiter("trial"), key::Global).dry_run(true), &["/"; 2])
        .await;
    let full = Limiter::with_store("full", quota("1/min"), MemoryStore::new().max_bytes(0));
    full.check("s3cret").await.unwrap_err();

    assert_eq!(
        lines(&snapshotter),
        [
            &format!("sliding_window_bytes [] {}", store.bytes_held()),
            r#"sliding_window_decisions_total ["api", "allowed"] 1"#,
            r#"sliding_window_decisions_total ["api", "refused"] 2"#,
            r#"sliding_window_decisions_total ["trial", "allowed"] 1"#,
            r#"sliding_window_decisions_total ["trial", "would_refuse"] 1"#,
            "sliding_window_keys [] 2",
            r#"sliding_window_store_errors_total ["full", "full"] 1"#,
        ]
    );

    let before = lines(&snapshotter).len();
    let joined = SlidingWindowLayer::new(limiter("tight"), key::Global)
        .and(SlidingWindowLayer::new(
            Limiter::with_store("roomy", quota("9/s"), store.clone()),
            key::Global,
        ))
        .max_wait(support::millis(500));
    statuses(&joined, &["/"; 4]).await;
    let with_joined = lines(&snapshotter);
    for line in
        [r#"["roomy", "allowed"] 1"#, r#"["tight", "allowed"] 1"#, r#"["tight", "refused"] 3"#]
    {
        assert!(with_joined.contains(&format!("sliding_window_decisions_total {line}")), "{line}");
    }
    assert_eq!(with_joined.len(), before + 3);

    drop((store, joined));
    let next = Limiter::new(quota("1/min"));
    next.check("key").await.unwrap();
    assert!(lines(&snapshotter).contains(&"sliding_window_keys [] 1".into()));

    let small = MemoryStore::new().max_bytes(1_000);
    let tiny = Limiter::with_store("tiny", quota("99/min"), small.clone());
    for key in 0..40 {
        tiny.check(key).await.unwrap();
    }
    assert!(
        lines(&snapshotter)
            .contains(&format!("sliding_window_keys_evicted_total [] {}", 40 - small.keys_held()))
    );

    #[cfg(feature = "redis")]
    {
        // Nothing listens on a socket in an empty folder.
        let folder = tempfile::tempdir().unwrap();
        let url = format!("unix://{}/redis.sock", folder.path().display());
        let store = tower_sliding_window::RedisStore::open(url).unwrap();
        let shared = Limiter::with_store("shared", quota("9/min"), store);
        for _ in 0..4 {
            assert!(shared.check("key").await.unwrap().is_local());
        }
        let lines = lines(&snapshotter).join("\n");
        assert!(lines.contains("sliding_window_redis_servers_down [] 1"), "{lines}");
        assert!(lines.contains(r#"store_errors_total ["shared", "unavailable"] 4"#), "{lines}");
    }
}
