//! What routes, spellings and rules from a file cost a request, and what a reload costs.

use benches::{hello, in_turns, request_timer, seconds, table, wanted};
use http::Uri;
use tower::{Layer, service_fn};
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

/// Requests for the first `routes` routes in a random order, with `id` at the end.
fn timer(layer: &SlidingWindowLayer, routes: usize, id: &str) -> Box<dyn FnMut() -> f64> {
    let uri = |number| {
        let path = route(number % routes).replace("{id}", id);
        Uri::from_static(path.leak())
    };
    let mut uris: Vec<_> = (0..routes.max(1_000)).map(uri).collect();
    fastrand::shuffle(&mut uris);
    request_timer(layer.layer(service_fn(hello)), uris, 200)
}

fn main() {
    let file = |limits| from_text(&text(limits, ""));
    let with_address = |limits| {
        let address =
            format!("[[limit]]\nname = 'all'\nkey = 'ip'\nquota = '{QUOTA}'\nexcept = '/health'");
        let more = "plans = { pro = '9/s' }\ncost = { '/export' = 9 }\nrefund = '5xx'";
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
            [10, 1_000, 9_999].map(|limits| timer(&layer(limits), routes.min(limits), "7"));
        let [few, many] = in_turns(101, [&mut a, &mut b]);
        // Taking turns with this one would empty the processor's caches for the others.
        let [most] = in_turns(21, [&mut c]);
        println!("| {name} | {few:.0} | {many:.0} | {:.2} | {most:.0} |", many / few);
    }

    println!();
    table(&["The path ends in", "ns", "Against a plain one"]);
    let (layer, worst) = (file(10), "./a%2Fb/../".repeat(1_400));
    let ends = [
        ("`7/`", "7/"),
        ("`a%20b`", "a%20b"),
        ("`./7`", "./7"),
        ("15 KB of dots and slashes", &worst),
    ];
    for (name, id) in ends.into_iter().filter(|row| wanted(row.0)) {
        let [odd, plain] = in_turns(9, [&mut timer(&layer, 10, id), &mut timer(&layer, 10, "7")]);
        println!("| {name} | {odd:.0} | {:.1} |", odd / plain);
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
