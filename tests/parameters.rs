//! Keys from queries, cookies, paths and numbers are the values that a handler sees.

mod support;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use support::{TestRequest, panic_message, request};
use tower_sliding_window::ErrorKind::{self, InvalidKey, MissingKey};
use tower_sliding_window::{Key, KeyExtractor, key};

fn extract(extractor: &impl KeyExtractor, request: TestRequest) -> Result<Key, ErrorKind> {
    extractor.extract(&request.into_parts().0).map_err(|error| error.kind())
}

#[test]
fn a_query_parameter_is_decoded_as_axum_does() {
    let extractor = key::Query::new("api key");
    for query in
        ["api+key=a+b", "x=1&%61pi%20key=%61%20b&", "api+key=a+b&api+key=a%20b", "api+key=%FF%2"]
    {
        let request = request(&format!("/?{query}"));
        let seen =
            axum::extract::Query::<HashMap<String, String>>::try_from_uri(request.uri()).unwrap();
        assert_eq!(extract(&extractor, request), Ok(Key::from(&seen["api key"])), "{query}");
    }
    let flawed = [
        ("/", MissingKey),
        ("/?api+key=", MissingKey),
        ("/?API+KEY=a", MissingKey),
        ("/?api+key=a&%61pi+key=b", InvalidKey),
        ("/?api+key&api+key=b", InvalidKey),
        (&format!("/?api+key={}", "a".repeat(16_385)), InvalidKey),
    ];
    for (target, kind) in flawed {
        assert_eq!(extract(&extractor, request(target)), Err(kind), "{target}");
    }
}

#[cfg(feature = "cookie")]
#[test]
fn a_cookie_is_found_on_any_line_and_in_any_spelling() {
    let cases: [(&[&[u8]], _); 9] = [
        (&[b"id=a b"], Ok("a b")),
        (&[b"x=1;id = a%20b ; y=2"], Ok("a b")),
        (&[b"x=1", b"%69d=\"a b\"", b"id=%61 b"], Ok("a b")),
        (&[b"junk; x=\xff; id=a+b="], Ok("a+b=")),
        (&[], Err(MissingKey)),
        (&[b"ID=a; xid=a"], Err(MissingKey)),
        (&[b"id="], Err(MissingKey)),
        (&[b"id=a; id=b"], Err(InvalidKey)),
        (&[b"id=a", b"%69d=b"], Err(InvalidKey)),
    ];
    for (lines, expected) in cases {
        let mut request = request("/");
        for line in lines {
            request.headers_mut().append("cookie", http::HeaderValue::from_bytes(line).unwrap());
        }
        assert_eq!(extract(&key::Cookie::new("id"), request), expected.map(Key::from), "{lines:?}");
    }
}

#[test]
fn a_path_parameter_has_one_key_in_all_its_spellings() {
    let cases = [
        ("/tenants/acme", Ok("acme")),
        ("/tenants/%61cme/", Ok("acme")),
        ("/%74enants/acme/users/7?a=b", Ok("acme")),
        ("//tenants//acme", Ok("acme")),
        ("/tenants//acme/a", Ok("acme")),
        ("/./tenants/acme/./a", Ok("acme")),
        ("/tenants/acme%2F%2F/a", Ok("acme")),
        ("/tenants/a+b%20c", Ok("a+b c")),
        ("/tenants/acme%2Fa", Ok("acme")),
        ("/tenants/acme%2F.", Ok("acme")),
        ("/tenants/+007", Ok("7")),
        ("/tenants/00", Ok("0")),
        ("/tenants/0A", Ok("0A")),
        (
            "/tenants/0123ABCD-0123-abcd-0123-456789ABCDEF",
            Ok("0123abcd-0123-abcd-0123-456789abcdef"),
        ),
        ("/tenants/", Err(MissingKey)),
        ("/other/acme", Err(MissingKey)),
        ("/tenants/x/../acme/a", Err(InvalidKey)),
    ];
    for (path, expected) in cases {
        let found = extract(&key::Path::new("/tenants/{tenant}"), request(path));
        assert_eq!(found, expected.map(Key::from), "{path}");
    }
    for (pattern, value) in [("/{a}/v{b}", "2"), ("/a/{*rest}", "v2/c"), ("/{a}/v2/", "a")] {
        assert_eq!(extract(&key::Path::new(pattern), request("/a/v2/c")), Ok(value.into()));
    }
    assert!(panic_message(|| key::Path::new("/tenants")).contains("has no parameter"));
}

#[test]
fn each_url_in_a_path_has_a_key_of_its_own() {
    let extractor = key::Path::new("/repos/{id}");
    for (path, expected) in [
        ("/repos/https%3A%2F%2Fa", Ok("https://a")),
        ("/repos/https:%2f%2f%62/issues", Ok("https://b")),
        ("/repos/git%2Bssh%3A%2F%2Fa%2Fb", Ok("git+ssh://a/b")),
        ("/repos/https%3A%2F%2Fa%2F..%2F..%2Facme", Err(InvalidKey)),
    ] {
        assert_eq!(extract(&extractor, request(path)), expected.map(Key::from), "{path}");
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn on_an_axum_route_an_id_with_a_slash_is_what_its_handler_gets() {
    use axum::routing::get;
    use tower::ServiceExt;

    let limits = tower_sliding_window::SlidingWindowLayer::new(
        support::quota("1/min"),
        key::Path::new("/repos/{id}"),
    );
    let routes = axum::Router::new().route("/repos/{name}", get(""));
    let app = routes.route("/repos/{name}/issues", get("")).fallback("files").layer(limits.clone());
    let deep = axum::Router::new().route("/repos/{id}/{*file}", get("")).layer(limits);
    for (app, path, status) in [
        (&app, "/repos/group%2Fa", 200),
        (&app, "/repos/group%2Fb", 200),
        (&app, "/repos/%67roup%2fa/issues", 429),
        (&app, "/repos/group%2F%2F.%2Fx%2F..%2Fa%2F", 429),
        (&deep, "/repos/group%2Fb/file", 429),
        (&app, "/repos/group%2Fc/file", 200),
        (&app, "/repos/group%2Fd/file", 429),
    ] {
        assert_eq!(app.clone().oneshot(request(path)).await.unwrap().status(), status, "{path}");
    }
}

#[test]
fn equal_values_are_one_key_whatever_their_types() {
    let sevens: [Key; 6] =
        [7_u8.into(), 7_u32.into(), 7_i64.into(), 7_u128.into(), 7_usize.into(), 7.into()];
    assert_eq!(sevens, [Key::from(7_u64); 6]);
    assert_eq!(Key::from(-7_i8), Key::from(-7_i128));
    assert_eq!(Key::from(i128::MAX), Key::from(i128::MAX as u128));
    let powers = || (0..127).map(|bit| 1_i128 << bit);
    let numbers = powers().chain(powers().map(|power| -power)).chain([0, i128::MIN]).map(Key::from);
    let others = [u128::MAX.into(), (1_u128 << 127).into(), u64::MAX.into(), "1".into()];
    assert_eq!(numbers.chain(others).collect::<HashSet<_>>().len(), 260);

    let (v4, v6) = (Ipv4Addr::new(192, 0, 2, 1), "2001:db8::1".parse::<Ipv6Addr>().unwrap());
    let spellings: [Key; 3] =
        [v4.into(), v4.to_ipv6_mapped().into(), SocketAddr::from((v4, 80)).into()];
    assert_eq!(spellings, [Key::from(IpAddr::from(v4)); 3]);
    assert_eq!(Key::from(v6), Key::from(IpAddr::from(v6)));
    assert_eq!(Key::from(Arc::<str>::from("a")), Key::from(b"a".to_vec()));
}

#[test]
fn a_large_number_from_a_fallback_cannot_pose_as_the_first_choice() {
    let fallback = key::Header::new("x-id").or(key::from_fn(|_| Some(u128::MAX)));
    assert_ne!(extract(&fallback, request("/")).unwrap(), u128::MAX.into());
}

#[test]
fn an_extractor_can_be_picked_at_run_time() {
    let boxed: Box<dyn KeyExtractor> = Box::new(key::Query::new("a"));
    let shared: Arc<dyn KeyExtractor> = Arc::new(key::Query::new("b"));
    assert_eq!(extract(&(boxed, shared), request("/?a=1&b=2")), Ok(("1", "2").into()));
}
