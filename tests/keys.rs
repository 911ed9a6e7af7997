//! Extractors tell clients apart, and nothing that a client sends makes it another.

mod support;

use std::net::{IpAddr, SocketAddr};

use http::{HeaderValue, Request};
use support::{Logs, json, panic_message, quota, request, send, with_header};
use tower_sliding_window::key::{self, ClientIp};
use tower_sliding_window::{
    Error, ErrorKind, IpNet, Key, KeyExtractor, Limiter, SlidingWindowLayer,
};

const XFF: &str = "x-forwarded-for";

fn parts(peer: &str, name: &str, lines: &[&[u8]]) -> http::request::Parts {
    let mut request = Request::builder();
    if !peer.is_empty() {
        request = request.extension(SocketAddr::new(peer.parse().unwrap(), 4000));
    }
    for line in lines {
        request = request.header(name, HeaderValue::from_bytes(line).unwrap());
    }
    request.body(()).unwrap().into_parts().0
}

fn behind_proxy() -> ClientIp {
    ClientIp::new().trust_proxies(["10.0.0.0/8".parse().unwrap()])
}

/// Asserts whom each header value names, when it comes from the proxy at 10.0.0.1.
#[track_caller]
fn assert_clients(extractor: ClientIp, name: &str, cases: &[(&str, &str)]) {
    for (value, client) in cases {
        let found = extractor.address(&parts("10.0.0.1", name, &[value.as_bytes()])).unwrap();
        assert_eq!(found.to_string(), *client, "{name}: {value}");
    }
}

fn key_of(extractor: &ClientIp, peer: &str) -> Key {
    extractor.extract(&parts(peer, XFF, &[])).unwrap()
}

#[test]
fn the_header_is_read_from_the_right_up_to_the_first_untrusted_entry() {
    assert_clients(
        behind_proxy(),
        XFF,
        &[
            ("192.0.2.1, 203.0.113.7", "203.0.113.7"),
            ("192.0.2.2,203.0.113.7 ,\t10.9.9.9", "203.0.113.7"),
            ("10.0.0.3, 10.0.0.2", "10.0.0.3"),
            ("203.0.113.7, ::ffff:10.0.0.2", "203.0.113.7"),
            ("203.0.113.7, 64:ff9b::10.0.0.2", "64:ff9b::a00:2"),
            ("203.0.113.7,, 10.0.0.2,", "203.0.113.7"),
            ("\", 203.0.113.7", "203.0.113.7"),
            ("", "10.0.0.1"),
        ],
    );
}

#[test]
fn ports_brackets_and_other_spellings_do_not_count() {
    assert_clients(
        behind_proxy(),
        XFF,
        &[
            ("203.0.113.7:5001", "203.0.113.7"),
            ("\"203.0.113.7\"", "203.0.113.7"),
            ("::ffff:203.0.113.7:12345", "203.0.113.7"),
            ("[::FFFF:203.0.113.7]:80", "203.0.113.7"),
            ("[2001:db8::1]:443", "2001:db8::1"),
            ("[2001:DB8:0::1]", "2001:db8::1"),
            ("2001:db8::1:443", "2001:db8::1:443"),
            ("fe80::1%eth0", "fe80::1"),
        ],
    );
}

#[test]
fn the_walk_never_passes_an_unreadable_entry() {
    let junk =
        ["junk", "unknown", "1.2.3", "01.2.3.4", "1.2.3.4:x", "[::1]x", "[::1]:x", "[::1", "é"];
    for junk in junk {
        assert_clients(
            behind_proxy(),
            XFF,
            &[
                (&format!("192.0.2.1, {junk}"), "10.0.0.1"),
                (&format!("192.0.2.1, {junk}, 10.0.0.2"), "10.0.0.2"),
            ],
        );
    }
}

#[test]
fn the_last_line_comes_first_whatever_the_others_hold() {
    for first in [&b"192.0.2.1"[..], b"\xff\xfe\"", &[b'x'; 100_000]] {
        let request = parts("10.0.0.1", XFF, &[first, b"203.0.113.7", b"10.0.0.2"]);
        assert_eq!(behind_proxy().address(&request).unwrap().to_string(), "203.0.113.7");
    }
}

#[test]
fn work_is_bounded_however_long_the_header_is() {
    let padded = |length: usize| format!("{:length$}", "203.0.113.7");
    assert_clients(
        behind_proxy(),
        XFF,
        &[
            (&format!("{},203.0.113.7", "\"".repeat(1 << 20)), "203.0.113.7"),
            (&format!("203.0.113.7{}", ",10.0.0.2".repeat(63)), "203.0.113.7"),
            (&format!("203.0.113.7{}", ",10.0.0.2".repeat(64)), "10.0.0.2"),
            (&format!("203.0.113.7{}", ",".repeat(1 << 20)), "10.0.0.1"),
            (&padded(1024), "203.0.113.7"),
            (&format!("x,{}", padded(1024)), "203.0.113.7"),
            (&padded(1025), "10.0.0.1"),
            (&format!("x,{}", padded(1025)), "10.0.0.1"),
        ],
    );
}

#[test]
fn forwarded_is_read_in_its_own_syntax() {
    assert_clients(
        behind_proxy().header("Forwarded"),
        "forwarded",
        &[
            (r#"for=192.0.2.1, For="[2001:db8::1]:4711";proto=https"#, "2001:db8::1"),
            (r#"by=10.0.0.9; for = "203.0.113.7:_port" ;secret, for=10.0.0.2"#, "203.0.113.7"),
            (r#"for="unclosed, for=203.0.113.7"#, "203.0.113.7"),
            (r#"for=203.0.113.7;host="x, for=192.0.2.1;y=""#, "203.0.113.7"),
            (r#"for=203.0.113.7;host="a\", for=192.0.2.1;b=\\""#, "203.0.113.7"),
            (r#"host="open;for=192.0.2.1"#, "10.0.0.1"),
            ("for=192.0.2.1, for=unknown", "10.0.0.1"),
            ("for=192.0.2.1, for=_hidden, for=10.0.0.2", "10.0.0.2"),
            ("for=192.0.2.1, proto=https", "10.0.0.1"),
            ("for=192.0.2.1;for=192.0.2.2", "10.0.0.1"),
        ],
    );
}

#[test]
fn only_the_chosen_header_is_read() {
    assert_clients(behind_proxy(), "forwarded", &[("for=203.0.113.7", "10.0.0.1")]);
    let cloudflare = behind_proxy().header(" CF-Connecting-IP");
    assert_clients(cloudflare.clone(), XFF, &[("203.0.113.7", "10.0.0.1")]);
    assert_clients(cloudflare, "cf-connecting-ip", &[("2001:db8::1:443", "2001:db8::1:443")]);

    let name = "CloudFront-Viewer-Address";
    assert_clients(
        behind_proxy().header(name),
        name,
        &[
            ("203.0.113.7:46532", "203.0.113.7"),
            ("2001:db8::1:443", "2001:db8::1"),
            ("[2001:db8::1]:443", "2001:db8::1"),
        ],
    );
}

#[test]
fn a_hop_count_trusts_by_position() {
    let chain = "192.0.2.1, 203.0.113.7, 198.51.100.1";
    for (hops, client) in
        [(0, "10.0.0.1"), (1, "198.51.100.1"), (2, "203.0.113.7"), (32, "192.0.2.1")]
    {
        assert_clients(ClientIp::new().trust_hops(hops), XFF, &[(chain, client)]);
    }
}

#[test]
fn only_a_trusted_peer_is_believed() {
    let client = |extractor: ClientIp, peer| {
        extractor.address(&parts(peer, XFF, &[b"203.0.113.7"])).unwrap().to_string()
    };
    assert_eq!(client(behind_proxy(), "198.51.100.1"), "198.51.100.1");
    assert_eq!(client(ClientIp::new().trust_unix_socket(), "10.0.0.1"), "10.0.0.1");
    assert_eq!(client(behind_proxy(), "::ffff:10.0.0.1"), "203.0.113.7");
    let range = |text: &str| ClientIp::new().trust_proxies([text.parse().unwrap()]);
    assert_eq!(client(range("::ffff:10.0.0.0/104"), "10.200.0.1"), "203.0.113.7");
    assert_eq!(client(range("::ffff:10.0.0.0/104"), "11.0.0.1"), "11.0.0.1");
    assert_eq!(client(range("::ffff:10.0.0.0/64"), "10.0.0.1"), "10.0.0.1");
    assert_eq!(client(range("fd00::/8"), "fd00::1"), "203.0.113.7");
}

#[test]
fn an_undeclared_proxy_earns_one_warning() {
    let warnings = |extractor: ClientIp, peer: &str, name: &str| {
        let logs = Logs::capture(tracing::Level::WARN);
        for _ in 0..3 {
            let client = extractor.clone().address(&parts(peer, name, &[b"203.0.113.7"]));
            assert_eq!(client.unwrap().to_string(), peer);
        }
        logs.count("trust_proxies")
    };
    for peer in [
        "10.0.0.1",
        "127.0.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "::1",
        "fd00::1",
        "fe80::1",
        "35.191.7.7",
        "130.211.3.9",
    ] {
        assert_eq!(warnings(ClientIp::new(), peer, XFF), 1, "{peer}");
    }
    assert_eq!(warnings(ClientIp::new().header("x-real-ip"), "198.51.100.1", "x-real-ip"), 1);
    assert_eq!(warnings(ClientIp::new(), "198.51.100.1", XFF), 0);
    assert_eq!(warnings(ClientIp::new(), "2001:db8::1", XFF), 0);
    assert_eq!(warnings(ClientIp::new(), "10.0.0.1", "x-other"), 0);
    assert_eq!(warnings(behind_proxy(), "192.168.0.1", XFF), 1);
    assert_eq!(warnings(behind_proxy().header("x-real-ip"), "198.51.100.1", "x-real-ip"), 0);
}

/// Asks about eight clients, three times each. Returns how many keys they got, and the warnings.
fn behind(extractor: ClientIp, request: impl Fn(&str) -> http::request::Parts) -> (usize, String) {
    let logs = Logs::capture(tracing::Level::WARN);
    let key = |number| extractor.extract(&request(&format!("203.0.113.{}", number % 8))).unwrap();
    let keys: std::collections::HashSet<_> = (0..24).map(key).collect();
    assert!(logs.text().lines().count() <= 1, "{}", logs.text());
    (keys.len(), logs.text())
}

#[test]
fn the_recipes_for_google_and_fly_work_and_each_near_miss_warns() {
    let google = |client: &str| {
        parts("35.191.0.9", XFF, &[format!("192.0.2.66, {client},198.51.100.7").as_bytes()])
    };
    let fly = |client: &str| {
        let mut request = parts("172.16.0.2", XFF, &[format!("{client}, 198.51.100.7").as_bytes()]);
        request.headers.insert("fly-client-ip", client.parse().unwrap());
        request
    };
    let cdn = |client: &str| parts("198.51.100.9", XFF, &[client.as_bytes()]);
    let trusting = |ranges: &[&str]| {
        ClientIp::new().trust_proxies(ranges.iter().map(|it| it.parse().unwrap()))
    };

    let recipes = [
        behind(trusting(&["35.191.0.0/16", "130.211.0.0/22", "198.51.100.7/32"]), google),
        behind(ClientIp::new().trust_hops(2), google),
        behind(ClientIp::new().trust_hops(1).header("Fly-Client-IP"), fly),
    ];
    assert_eq!(recipes, [const { (8, String::new()) }; 3]);

    let near_misses = [
        (behind(ClientIp::new(), google), "ignoring `x-forwarded-for`"),
        (behind(ClientIp::new(), fly), "ignoring `x-forwarded-for`"),
        (behind(ClientIp::new(), cdn), "ignoring `x-forwarded-for`"),
        (behind(trusting(&["35.191.0.0/16", "130.211.0.0/22"]), google), "ending at one address"),
        (behind(ClientIp::new().trust_hops(1), fly), "ending at one address"),
    ];
    for ((keys, warning), words) in near_misses {
        assert!(keys == 1 && warning.contains(words) && !warning.contains("203.0"), "{warning}");
    }
}

#[test]
fn a_client_that_forges_the_header_among_honest_ones_causes_no_warning() {
    let is_honest = |client: &str| client.ends_with(".1");
    let direct = |client: &str| {
        parts("198.51.100.9", XFF, &[client.as_bytes()][usize::from(is_honest(client))..])
    };
    let proxied = |client: &str| {
        let header =
            if is_honest(client) { client.into() } else { format!("{client}, 192.0.2.66") };
        parts("10.0.0.1", XFF, &[header.as_bytes()])
    };
    assert_eq!(behind(ClientIp::new(), direct), (1, String::new()));
    assert_eq!(behind(behind_proxy(), proxied), (2, String::new()));
}

#[test]
fn a_proxy_that_sends_another_header_is_told_which() {
    for name in ["x-real-ip", "cf-connecting-ip"] {
        let proxied = |client: &str| parts("10.0.0.1", name, &[client.as_bytes()]);
        for extractor in [behind_proxy(), ClientIp::new().trust_hops(1), ClientIp::new()] {
            let (keys, warning) = behind(extractor, proxied);
            assert!(keys == 1 && warning.contains(&format!("`{name}`")), "{warning}");
            assert!(warning.contains("`ClientIp::header`") && !warning.contains("203.0"));
        }
        assert_eq!(behind(behind_proxy().header(name), proxied), (8, String::new()));
    }
}

#[test]
fn a_trusted_proxy_that_never_names_a_client_is_told_apart_from_health_checks() {
    for (every, warnings) in [(500, 0), (usize::MAX, 1)] {
        let (logs, extractor) = (Logs::capture(tracing::Level::WARN), behind_proxy());
        for number in 1..3_000 {
            let lines = &[&b"203.0.113.7"[..]][..usize::from(number % every == 0)];
            extractor.extract(&parts("10.0.0.1", XFF, lines)).unwrap();
        }
        assert_eq!(logs.count("puts no address in `x-forwarded-for`"), warnings);
    }
}

#[test]
fn a_hop_count_needs_no_peer_as_on_lambda() {
    let proxied = parts("", XFF, &[b"192.0.2.1, 203.0.113.7"]);
    for (hops, client) in [(1, "203.0.113.7"), (2, "192.0.2.1")] {
        assert_eq!(ClientIp::new().trust_hops(hops).address(&proxied).unwrap().to_string(), client);
    }
    let unnamed = ClientIp::new().trust_hops(1).address(&parts("", XFF, &[])).unwrap_err();
    assert!(unnamed.kind() == ErrorKind::MissingPeer && unnamed.to_string().contains(XFF));
    let error = behind_proxy().address(&proxied).unwrap_err().to_string();
    assert!(error.contains("your axum is 0.8") && error.contains("axum 0.7"), "{error}");
}

#[test]
fn a_unix_socket_proxy_must_be_declared_and_must_name_the_client() {
    let proxied = parts("", XFF, &[b"192.0.2.1, 203.0.113.7"]);
    assert!(
        ClientIp::new().address(&proxied).unwrap_err().to_string().contains("trust_unix_socket")
    );
    let unix = ClientIp::new().trust_unix_socket();
    assert_eq!(unix.address(&proxied).unwrap().to_string(), "203.0.113.7");
    assert_eq!(
        unix.address(&parts("", XFF, &[b"unix:"])).unwrap_err().kind(),
        ErrorKind::MissingPeer
    );
    assert_eq!(ClientIp::new().or(key::Global).extract(&proxied), Ok(key::Global.into()));
}

#[test]
fn ipv6_is_grouped_and_ipv4_inside_it_is_unwrapped() {
    let default = ClientIp::new();
    assert_eq!(key_of(&default, "2001:db8:0:1::1"), key_of(&default, "2001:db8:0:ff::2"));
    assert_ne!(key_of(&default, "2001:db8:0:1::1"), key_of(&default, "2001:db8:0:100::1"));
    for spelling in ["::ffff:192.0.2.1", "64:ff9b::192.0.2.1"] {
        assert_eq!(key_of(&default, spelling), key_of(&default, "192.0.2.1"));
        assert_ne!(key_of(&default, spelling), key_of(&default, "::ffff:192.0.2.2"));
    }
    for bits in 0..=128 {
        let extractor = ClientIp::new().ipv6_prefix(bits);
        let base = 0xffff_0db8_u128 << 96;
        let key = |flipped: u128| {
            key_of(&extractor, &std::net::Ipv6Addr::from(base ^ flipped).to_string())
        };
        assert_eq!(key(0), key(u128::MAX.unbounded_shr(bits.into())));
        assert!(bits == 0 || key(0) != key(1 << (128 - bits)));
        assert_eq!(key(0), IpNet::new_assert(IpAddr::V6(base.into()), bits).into());
    }
}

#[test]
fn random_headers_never_panic_and_never_hide_the_proxys_entry() {
    let mut rng = fastrand::Rng::with_seed(7);
    let pieces =
        ["\"", "\\", ",", ";", "=", " ", "[", "]", ":", "%", "for", "::1", "10.0.0.2", "é"];
    for (name, entry) in [(XFF, "203.0.113.7"), ("forwarded", "for=\"203.0.113.7:1\"")] {
        let extractor = behind_proxy().header(name);
        for _ in 0..5_000 {
            let junk: String = (0..rng.u8(..12)).map(|_| rng.choice(pieces).unwrap()).collect();
            assert!(extractor.extract(&parts("10.0.0.1", name, &[junk.as_bytes()])).is_ok());
            assert_clients(
                extractor.clone(),
                name,
                &[(&format!("{junk}, {entry}"), "203.0.113.7")],
            );
        }
    }
}

fn header_key(name: &str, lines: &[&[u8]]) -> Result<Key, Error> {
    key::Header::new(name).extract(&parts("", name, lines))
}

#[test]
fn a_header_value_is_its_key_however_it_is_sent() {
    assert_eq!(header_key("X-Api-Key", &[b" k1\t", b"k1"]), Ok("k1".into()));
    assert_eq!(header_key("x-api-key", &[b"\xffK 1"]), Ok(b"\xffK 1".into()));
    assert_eq!(header_key("authorization", &[b"bEARER   Token"]), Ok("Bearer Token".into()));

    let kind = |lines: &[&[u8]]| header_key("x-api-key", lines).unwrap_err().kind();
    assert_eq!([kind(&[]), kind(&[b" "])], [ErrorKind::MissingKey; 2]);
    assert_eq!([kind(&[b"k1", b"k2"]), kind(&[&[b'k'; 16_385]])], [ErrorKind::InvalidKey; 2]);
}

#[test]
fn a_host_is_one_key_in_all_its_spellings() {
    for name in ["Host", "x-forwarded-host"] {
        for host in
            ["example.com", "Example.com", "example.com:80", "example.com.", "EXAMPLE.com.:1"]
        {
            assert_eq!(header_key(name, &[host.as_bytes()]), Ok("example.com".into()), "{host}");
        }
        assert_eq!(header_key(name, &[b"[2001:DB8:0::01]:443"]), Ok("[2001:db8::1]".into()));
        assert_eq!(header_key(name, &[b"a:80@b"]).unwrap_err().kind(), ErrorKind::InvalidKey);
        assert_eq!(header_key(name, &[b":80"]).unwrap_err().kind(), ErrorKind::MissingKey);
    }
    let outgoing = with_header(request("http://192.0.2.9/"), "host", "example.com").into_parts().0;
    assert_eq!(key::Header::new("host").extract(&outgoing), Ok("example.com".into()));
}

#[tokio::test]
async fn a_host_has_one_budget_over_both_versions_of_http() {
    let layer = SlidingWindowLayer::new(quota("2/min"), key::Header::new("host"));
    let address = support::serve(axum::Router::new().fallback("inner").layer(layer)).await;
    assert_eq!(support::Client::connect(address).await.send(request("/")).await.status(), 200);
    let mut client = support::http2_client(address).await;
    for (request, status) in [
        (request("http://LocalHost.:80/"), 200),
        (request("http://localhost/"), 429),
        (request("http://example.com/"), 200),
        (with_header(request("http://localhost/"), "host", "made-up.example"), 400),
    ] {
        assert_eq!(client.send_request(request).await.unwrap().status(), status);
    }
}

#[test]
fn a_fallback_cannot_pose_as_the_first_choice() {
    fn first_two() -> impl KeyExtractor {
        key::Extension::<String>::new().or(key::Header::new("a"))
    }
    let chain = first_two().or(key::Header::new("b")).or(ClientIp::new());
    let key = |name, value: &[&[u8]]| chain.extract(&parts("192.0.2.1", name, value));
    let mut signed_in = parts("192.0.2.1", "a", &[b"other"]);
    signed_in.extensions.insert("192.0.2.1".to_owned());

    let keys = [
        chain.extract(&signed_in),
        key("a", &[b"192.0.2.1"]),
        key("b", &[b"192.0.2.1"]),
        key("c", &[]),
    ];
    let keys = keys.map(Result::unwrap);
    assert_eq!(std::collections::HashSet::from(keys).len(), 4);
    assert_eq!([keys[0], keys[3]], ["192.0.2.1".into(), IpAddr::from([192, 0, 2, 1]).into()]);
    assert_eq!(key("a", &[b"1", b"2"]).unwrap_err().kind(), ErrorKind::InvalidKey);
}

#[tokio::test]
async fn a_limiter_finds_the_keys_that_extractors_make() {
    let limiter = Limiter::new(quota("5/min"));
    let path = key::from_fn(|request| Some(Key::from(request.uri.path())));
    send(&SlidingWindowLayer::new(limiter.clone(), (ClientIp::new(), path)), request("/a")).await;
    send(&SlidingWindowLayer::new(limiter.clone(), key::Global), request("/a")).await;
    let client = IpAddr::from([192, 0, 2, 1]);
    assert_eq!(limiter.usage((client, "/a")).await.unwrap().used(), 1);
    assert_eq!(limiter.usage((client, "/b")).await.unwrap().used(), 0);
    assert_eq!(limiter.usage(key::Global).await.unwrap().used(), 1);
}

#[tokio::test]
async fn a_missing_header_is_a_400_that_names_it() {
    let layer = SlidingWindowLayer::new(quota("5/min"), key::Header::new("X-Api-Key"));
    let response = send(&layer, request("/")).await;
    assert_eq!(response.status(), 400);
    assert_eq!(json(&response)["detail"], "the `x-api-key` header is missing");
    assert_eq!(send(&layer, with_header(request("/"), "x-api-key", "k")).await.status(), 200);
}

#[test]
fn bad_settings_fail_when_they_are_built() {
    assert!(panic_message(|| key::Header::new("x api")).contains("not a valid header name"));
    assert!(panic_message(|| ClientIp::new().ipv6_prefix(129)).contains("at most 128 bits"));
    assert!(panic_message(|| ClientIp::new().trust_hops(33)).contains("at most 32"));
}
