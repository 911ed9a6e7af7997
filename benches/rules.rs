//! What routes, spellings and rules from a file cost a request, and what a reload costs.

use std::net::SocketAddr;

use benches::{hello, in_turns, ready, request_timer, seconds, table, wanted};
use http::{Request, Uri};
use tower::{Layer, Service, service_fn};
use tower_sliding_window::{MemoryStore, Quota, Rules, SlidingWindowLayer, key};

/// Makes a layer with this many limits.
type Build<'a> = &'a dyn Fn(usize) -> SlidingWindowLayer;

const QUOTA: &str = "1000000/10ms";

fn route(number: usize) -> String {
    format!("/api/v1/service-{number}/items/{{id}}")
}

fn text(limits: usize, more: &str) -> String {
    let limit = |number| {
        let route = route(number);
        format!(
            "[[limit]]\nname = 'l{number}'\nroutes = 'GET {route}'\nkey = 'ip'\nquota = '{QUOTA}'\n{more}\n"
        )
    };
    (0..limits).map(limit).collect()
}

fn from_text(text: &str) -> SlidingWindowLayer {
    SlidingWindowLayer::from_rules(&toml::from_str(text).unwrap(), MemoryStore::new()).unwrap()
}

fn in_code(limits: usize) -> SlidingWindowLayer {
    let layer = SlidingWindowLayer::for_routes("l", MemoryStore::new(), key::ClientIp::new());
    let quota: Quota = QUOTA.parse().unwrap();
    (0..limits).fold(layer, |layer, number| layer.route(&route(number), quota))
}

/// Requests for the first `routes` routes in a random order.
fn timer(layer: &SlidingWindowLayer, routes: usize) -> Box<dyn FnMut() -> f64> {
    let uri = |number| {
        let path = route(number % routes).replace("{id}", "7");
        Uri::from_static(path.leak())
    };
    let mut uris: Vec<_> = (0..routes.max(1_000)).map(uri).collect();
    fastrand::shuffle(&mut uris);
    request_timer(layer.layer(service_fn(hello)), uris, 200)
}

/// The nanoseconds that it takes to read `path` and refuse its request.
fn refusal_timer(layer: &SlidingWindowLayer, path: String) -> impl FnMut() -> f64 + use<> {
    const CALLS: u32 = 200;
    let (mut service, peer) =
        (layer.layer(service_fn(hello)), SocketAddr::from(([192, 0, 2, 1], 1)));
    move || {
        let call = |_| {
            let request = Request::get(&path).extension(peer).body(Default::default()).unwrap();
            assert!(ready(service.call(request)).unwrap().status().is_client_error());
        };
        seconds(|| (0..CALLS).for_each(call)) * 1e9 / f64::from(CALLS)
    }
}

fn main() {
    let file = |limits| from_text(&text(limits, ""));
    let with_address = |limits| {
        let address =
            format!("[[limit]]\nname = 'all'\nkey = 'ip'\nquota = '{QUOTA}'\nexcept = '/health'");
        let more = "plans = { pro = '9/s' }\ncost = { '/api/v1/{s}/items/9' = 9 }\nrefund = '5xx'";
        from_text(&(text(limits, more) + &address))
    };
    let rows: [(&str, Build, usize); 4] = [
        ("rules; requests go to ten routes", &file, 10),
        ("rules; requests go to every route", &file, usize::MAX),
        ("the same with plans, costs, refunds and a limit for all", &with_address, usize::MAX),
        ("routes in code; requests go to every route", &in_code, usize::MAX),
    ];
    table(&["Limits", "10, ns", "1,000, ns", "Ratio", "9,999, ns"]);
    for (name, layer, routes) in rows.into_iter().filter(|row| wanted(row.0)) {
        let [mut a, mut b, mut c] =
            [10, 1_000, 9_999].map(|limits| timer(&layer(limits), routes.min(limits)));
        let [few, many] = in_turns(101, [&mut a, &mut b]);
        // Taking turns with this one would empty the processor's caches for the others.
        let [most] = in_turns(21, [&mut c]);
        println!("| {name} | {few:.0} | {many:.0} | {:.2} | {most:.0} |", many / few);
    }

    println!();
    table(&["The path", "Key", "ns", "Against a plain one of its length"]);
    let tangle = "//v1/projects/1/./a%2Fb/./c%2Fd/./e%2Ff/./g%2Fh/./i";
    let paths = [
        ("ends in `7/`", "/v1/projects/1/7/".to_owned()),
        ("ends in `a%20b`", "/v1/projects/1/a%20b".to_owned()),
        ("ends in `./7`", "/v1/projects/1/./7".to_owned()),
        ("ends in 8 kB of `/.`", "/v1/projects/1/a%2Fb".to_owned() + &"/.".repeat(4_000)),
        (
            "has as many readings as it may",
            "/v1/projects/1/a%2Fb/%61//b//b".to_owned() + &"/..".repeat(10),
        ),
        ("has too many, and is 8 kB", tangle.to_owned() + &"/a".repeat(4_000)),
    ];
    for (name, path) in paths.iter().filter(|row| wanted(row.0)) {
        for key in ["'ip'", "['route', 'path:p']"] {
            let limit = format!("name = 'a', routes = '/v1/projects/{{p}}/{{*r}}', key = {key}");
            let layer = from_text(&format!("limit = [{{ {limit}, quota = '0/s' }}]"));
            let timer = |path: &str| refusal_timer(&layer, path.to_owned());
            let plain = format!("{:a<1$}", "/v1/projects/1/", path.len());
            let [odd, plain] = in_turns(21, [&mut timer(path), &mut timer(&plain)]);
            println!("| {name} | `{key}` | {odd:.0} | {:.1} |", odd / plain);
        }
    }

    println!();
    table(&["Routes in code", "Adding them, ms"]);
    for routes in [200, 2_000, 20_000].into_iter().filter(|_| wanted("adding")) {
        let [time] = in_turns(5, [&mut || seconds(|| in_code(routes).layer(service_fn(hello)))]);
        println!("| {routes} | {:.2} |", time * 1e3);
    }

    println!();
    table(&["Limits", "Reading TOML, ms", "`reload`, ms"]);
    for limits in [10, 1_000, 10_000].into_iter().filter(|_| wanted("reload")) {
        let text = text(limits, "");
        let (layer, rules) = (from_text(&text), toml::from_str(&text).unwrap());
        let _service = layer.layer(service_fn(hello));
        let mut read = || seconds(|| toml::from_str::<Rules>(&text).unwrap());
        let [read, reload] =
            in_turns(5, [&mut read, &mut || seconds(|| layer.reload(&rules).unwrap())]);
        println!("| {limits} | {:.2} | {:.2} |", read * 1e3, reload * 1e3);
    }
}
