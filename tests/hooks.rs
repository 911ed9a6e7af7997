//! A second hook adds to the first.

mod support;

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::Response;
use support::{quota, request, send, statuses};
use tower_sliding_window::{Decision, SlidingWindowLayer, key};

fn layer(text: &str) -> SlidingWindowLayer {
    SlidingWindowLayer::new(quota(text), key::Global)
}

#[tokio::test]
async fn each_decision_hook_runs_in_order_also_after_a_join() {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let hook = |name: &'static str, layer: SlidingWindowLayer| {
        let calls = calls.clone();
        layer
            .on_decision(move |_, _, decision| calls.lock().unwrap().push((name, decision.limit())))
    };
    statuses(&hook("all", hook("own", layer("1/s")).and(layer("2/s"))), &["/"]).await;
    assert_eq!(*calls.lock().unwrap(), [("own", 1), ("all", 1), ("all", 2)]);
}

#[tokio::test]
async fn a_refusal_hook_gets_the_earlier_ones_response_with_the_cause() {
    let layer = layer("0/s")
        .on_refusal(|_, _| Response::builder().status(418).extension(7_u8).body("first").unwrap())
        .on_refusal(|_, response: Response<Bytes>| {
            let limit = response.extensions().get::<Decision>().unwrap().limit();
            let added = *response.extensions().get::<u8>().unwrap();
            response.map(|body| format!("{}, {limit}, {added}", str::from_utf8(&body).unwrap()))
        });
    let response = send(&layer, request("/")).await;
    assert_eq!((response.status().as_u16(), response.body().as_str()), (418, "first, 0, 7"));
}

#[tokio::test]
async fn the_last_hook_that_gives_a_quota_decides() {
    let layer = layer("9/s")
        .quota_fn(|request| request.uri.path().starts_with("/a").then(|| quota("0/s")))
        .quota_fn(|request| (request.uri.path() == "/a/open").then(|| quota("9/s")));
    assert_eq!(statuses(&layer, &["/", "/a", "/a/open"]).await, [200, 429, 200]);
}

#[tokio::test]
async fn any_hook_can_skip_or_refund_and_the_last_cost_holds() {
    let layer = layer("2/hour")
        .skip_if(|request| request.uri.path() == "/a")
        .skip_if(|request| request.uri.path() == "/b")
        .refund_if(|response| response.status == 404)
        .refund_if(|response| response.status == 500)
        .cost_fn(|_| 9)
        .cost_fn(|_| 2);
    let paths = ["/status/404", "/status/500", "/", "/", "/a", "/b"];
    assert_eq!(statuses(&layer, &paths).await, [404, 500, 200, 429, 200, 200]);
}
