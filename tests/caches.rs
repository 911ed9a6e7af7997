//! Nothing about one client gets into a cache that all share.

mod support;

use std::convert::Infallible;

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use support::{TestRequest, header, quota, request, send, with_header};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{Headers, SlidingWindowLayer, key};

const DATE: &str = "Fri, 01 Jan 2100 00:00:00 GMT";

#[tokio::test]
async fn the_layers_own_answers_are_not_stored() {
    let refusing = SlidingWindowLayer::new(quota("0/min"), key::Global);
    let layers = [
        refusing.clone(),
        refusing.clone().on_refusal(|_, _| Response::new("a page from nothing")),
        SlidingWindowLayer::new(quota("9/min"), key::Header::new("x-api-key")),
    ];
    for layer in layers {
        for request in
            [request("/"), with_header(request("POST /"), "content-type", "application/grpc")]
        {
            assert_eq!(header(&send(&layer, request).await, "cache-control"), "no-store");
        }
    }
    let own_rule = refusing.on_refusal(|_, _| {
        Response::builder().header("cache-control", "private, max-age=1").body("").unwrap()
    });
    assert_eq!(header(&send(&own_rule, request("/")).await, "cache-control"), "private, max-age=1");
}

/// Whether a response with these `fields` gets rate limit headers, which must not vary by style.
async fn has_figures(request: TestRequest, fields: &str) -> bool {
    let fields: Vec<_> = fields.lines().map(|line| line.split_once(": ").unwrap()).collect();
    let inner = service_fn(|_| {
        let head = fields
            .iter()
            .fold(Response::builder(), |head, &(name, value)| head.header(name, value));
        std::future::ready(Ok::<_, Infallible>(head.body(Full::<Bytes>::default()).unwrap()))
    });
    let mut found = Vec::new();
    for style in [Headers::Draft11, Headers::XRateLimit, Headers::OpenAi] {
        let layer = SlidingWindowLayer::new(quota("9/min"), key::Global).headers(style);
        let response = layer.layer(inner).oneshot(request.clone()).await.unwrap();
        found.push(response.headers().len() > fields.len());
    }
    assert_eq!(found, [found[0]; 3]);
    found[0]
}

#[tokio::test]
async fn what_a_shared_cache_may_keep_has_no_figures() {
    let shared = [
        "cache-control: public, max-age=60",
        "cache-control: MAX-AGE=\"60\"",
        "cache-control: public",
        "cache-control: max-age=0\ncache-control: s-maxage=60",
        "cache-control: max-age=0,stale-while-revalidate=60",
        "cache-control: private=\"set-cookie\", max-age=60",
        "cache-control: no-store\ncdn-cache-control: max-age=60",
        "cloudflare-cdn-cache-control: max-age=60",
        "surrogate-control: max-age=60",
        "x-accel-expires: 60",
        &format!("expires: {DATE}"),
        &format!("last-modified: {DATE}"),
    ];
    for fields in shared {
        assert!(!has_figures(request("/"), fields).await, "{fields}");
    }
    let own = [
        "",
        "cache-control: private, max-age=60",
        "cache-control: public\ncache-control: No-Store",
        "cache-control: max-age=0, must-revalidate",
        "cdn-cache-control: no-store",
        "surrogate-control: content=\"ESI/1.0\"",
        "x-accel-expires: 0",
        "expires: 0",
        &format!("cache-control: no-cache\nlast-modified: {DATE}\nexpires: {DATE}"),
    ];
    for fields in own {
        assert!(has_figures(request("/"), fields).await, "{fields}");
    }
    for request in [request("PUT /"), with_header(request("/"), "authorization", "Bearer a")] {
        assert!(has_figures(request, &format!("last-modified: {DATE}")).await);
    }
}
