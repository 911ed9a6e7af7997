//! Local decisions, shed calls, bans, lost refunds and lost logs are all counted.

use futures_util::future::join_all;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tower_sliding_window::OnFailure;

use crate::relay::Relay;
use crate::servers::{Server, default_store, limiter, strict};
use crate::support::millis;

/// Each counter that has moved since the last look, other than decisions and units, by its name
/// and labels.
fn moved(recorder: &DebuggingRecorder) -> Vec<(String, u64)> {
    let counters = recorder.snapshotter().snapshot().into_vec().into_iter();
    let moved = counters.filter_map(|(key, _, _, value)| {
        let labels = key.key().labels().map(|label| format!(" {}", label.value()));
        let name = key.key().name().replace("sliding_window_", "") + &labels.collect::<String>();
        match value {
            DebugValue::Counter(count @ 1..)
                if !name.starts_with("decisions") && !name.starts_with("units") =>
            {
                Some((name, count))
            }
            _ => None,
        }
    });
    moved.collect()
}

#[tokio::test]
async fn each_kind_of_trouble_has_its_counter() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let server = Server::start("maxmemory-policy allkeys-lru").await;
    let relay = Relay::before(server.port);

    let exact = limiter("5/hour", strict(&relay.url));
    let charge = exact.charge("key", 1).await.unwrap();
    server.run("FLUSHALL");
    let _ = exact.check("key").await.unwrap();
    assert_eq!(moved(&recorder), [("redis_logs_lost_total".into(), 1)]);

    relay.lose_next_reply();
    charge.refund().await.unwrap_err();
    assert!(moved(&recorder).contains(&("refunds_lost_total".into(), 1)));

    relay.pace(millis(30));
    for policy in [OnFailure::LimitLocally, OnFailure::Allow] {
        let limiter = limiter("5/hour", default_store(&relay.url).on_failure(policy));
        let answers = join_all((0..8_000).map(|key| limiter.check((policy as u64, key)))).await;
        let shed = answers.iter().filter(|it| it.as_ref().map_or(true, |it| it.is_local())).count();
        assert_eq!(moved(&recorder), [("store_errors_total test busy".into(), shed as u64)]);
    }
}

#[tokio::test]
async fn a_ban_counts_once_however_many_callers_and_replicas_meet_it() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let server = Server::start("").await;
    let replicas = [(); 3].map(|()| limiter("5/hour, ban 1h", strict(&server.url())));
    for key in 0..2 {
        join_all((0..900).map(|call| replicas[call % 3].check(key))).await;
    }
    assert_eq!(moved(&recorder), [("bans_total test".into(), 2)]);
}
