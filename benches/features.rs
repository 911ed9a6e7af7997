//! What each feature costs, through `Limiter` and through the layer, on both stores, with few keys
//! and with many. Each figure is a multiple of the first row's, which takes turns with it.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use benches::{Redis, in_turns, table, wanted};
use http::{HeaderName, HeaderValue, Request, Response, Uri};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{
    Charge, Limiter, MemoryStore, Meter, Quota, RedisStore, SlidingWindowLayer, Store, key,
};

const FEW_KEYS: u32 = 100;
const MANY_KEYS: u32 = 100_000;
const ROUTES: u32 = 100;
const QUOTA: &str = "1000000000000/s";
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Plain,
    TextKey,
    ProxyHeader,
    Routes,
    TwoWindows,
    Costs,
    CounterMode,
    Group,
    Settling,
    Slot,
    Rules,
}

impl Work {
    fn limiters(self, store: &Arc<dyn Store>) -> [Limiter; 3] {
        let quota = match self {
            Self::TwoWindows => format!("{QUOTA}, 1000000000/100ms").parse().unwrap(),
            Self::CounterMode => format!("{QUOTA} @ 100ms").parse().unwrap(),
            Self::Slot => Quota::in_flight(1_000_000),
            _ => QUOTA.parse().unwrap(),
        };
        ["a", "b", "c"].map(|name| Limiter::with_store(name, quota, store.clone()))
    }

    fn layer(self, store: &Arc<dyn Store>) -> SlidingWindowLayer {
        let by_address = |limiter| SlidingWindowLayer::new(limiter, key::ClientIp::new());
        let route = |number| format!("GET /api/v1/service-{number}/items/{{id}}");
        let [a, b, c] = self.limiters(store);
        match self {
            Self::TextKey => SlidingWindowLayer::new(a, key::Header::new("x-api-key")),
            Self::ProxyHeader => {
                let proxies = ["10.0.0.0/8".parse().unwrap()];
                SlidingWindowLayer::new(a, key::ClientIp::new().trust_proxies(proxies))
            }
            Self::Routes => (0..ROUTES)
                .fold(by_address(a.clone()), |layer, it| layer.route(&route(it), a.quota())),
            Self::Costs => by_address(a).cost_fn(|_| cost()),
            Self::Group => by_address(a).and(by_address(b)).and(by_address(c)),
            Self::Settling => by_address(a).estimate_fn(|_| 500),
            Self::Rules => {
                let limit = |it| {
                    let route = route(it);
                    format!("[[limit]]\nname='{it}'\nroutes='{route}'\nkey='ip'\nquota='{QUOTA}'\n")
                };
                let rules = toml::from_str(&(0..ROUTES).map(limit).collect::<String>()).unwrap();
                SlidingWindowLayer::from_rules(&rules, store.clone()).unwrap()
            }
            _ => by_address(a),
        }
    }

    async fn through_limiter(self, [a, b, c]: &[Limiter; 3], client: &Client) {
        let (key, admitted) = (client.address, |charge: &Charge| charge.decision().is_allowed());
        assert!(match self {
            Self::TextKey => a.check(client.api_key).await.unwrap().is_allowed(),
            Self::Costs => a.check_n(key, cost()).await.unwrap().is_allowed(),
            Self::Group => {
                admitted(&Limiter::charge_all([a, b, c].map(|it| it.ask(key))).await.unwrap())
            }
            Self::Settling | Self::Slot => {
                let charge = a.charge(key, if self == Self::Slot { 1 } else { 500 }).await.unwrap();
                admitted(&charge) && charge.settle(cost()).await.is_ok()
            }
            _ => a.check(key).await.unwrap().is_allowed(),
        });
    }
}

fn cost() -> u64 {
    fastrand::u64(1..=1_000)
}

/// Each keeps to one route, so that routes add no logs.
struct Client {
    address: Ipv4Addr,
    api_key: &'static str,
    forwarded_for: &'static str,
    uri: Uri,
}

impl Client {
    fn new(number: u32) -> Self {
        let address = Ipv4Addr::from_bits(0xC612_0000 + number);
        let path = format!("/api/v1/service-{}/items/7", number % ROUTES);
        Self {
            address,
            api_key: format!("sk-{number:037}").leak(),
            forwarded_for: format!("{address}, 10.0.0.2").leak(),
            uri: Uri::from_static(path.leak()),
        }
    }

    /// Every row's request has one header, so that building it takes the same time.
    fn request(&self, work: Work) -> Request<Body> {
        let (peer, name, value) = match work {
            Work::ProxyHeader => ([10, 0, 0, 1].into(), FORWARDED_FOR, self.forwarded_for),
            _ => (self.address, API_KEY, self.api_key),
        };
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = self.uri.clone();
        request.headers_mut().insert(name, HeaderValue::from_static(value));
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from((peer, 4000))));
        request
    }
}

fn handler(request: Request<Body>) -> std::future::Ready<Result<Response<Body>, Infallible>> {
    request.extensions().get::<Meter>().inspect(|meter| meter.set(cost()));
    benches::hello(request)
}

/// One column of the table.
struct Setting<'a> {
    runtime: &'a Runtime,
    redis: Option<&'a Redis>,
    is_layer: bool,
    clients: &'static [Client],
}

impl Setting<'_> {
    /// Gives the nanoseconds of one call. Redis gets 256 callers.
    fn timer(&self, work: Work) -> impl FnMut() -> f64 {
        let (store, callers, calls): (Arc<dyn Store>, _, _) = match self.redis {
            Some(redis) => {
                let store = RedisStore::open(&redis.url).unwrap().timeout(Duration::from_secs(10));
                (Arc::new(store.prefix(format!("{:x}:", fastrand::u32(..)))), 256, 200)
            }
            None => (Arc::new(MemoryStore::new()), 1, 300_000),
        };
        let (limiters, service) =
            (work.limiters(&store), work.layer(&store).layer(service_fn(handler)));
        let &Self { is_layer, clients, .. } = self;
        move || {
            let (start, mut tasks) = (Instant::now(), JoinSet::new());
            for (limiters, service) in
                std::iter::repeat_n((limiters.clone(), service.clone()), callers)
            {
                let caller = async move {
                    for _ in 0..calls {
                        let client = &clients[fastrand::usize(..clients.len())];
                        if is_layer {
                            let response = service.clone().oneshot(client.request(work)).await;
                            assert_eq!(response.unwrap().status(), 200);
                        } else {
                            work.through_limiter(&limiters, client).await;
                        }
                    }
                };
                tasks.spawn_on(caller, self.runtime.handle());
            }
            self.runtime.block_on(tasks.join_all());
            start.elapsed().as_nanos() as f64 / (callers * calls) as f64
        }
    }
}

fn main() {
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (redis, clients) =
        (Redis::start(), &*Vec::from_iter((0..MANY_KEYS).map(Client::new)).leak());
    for (store, redis) in [("Memory", None), ("Redis", Some(&redis))] {
        let columns = [(false, FEW_KEYS), (false, MANY_KEYS), (true, FEW_KEYS), (true, MANY_KEYS)];
        let settings = columns.map(|(is_layer, keys)| Setting {
            runtime,
            redis,
            is_layer,
            clients: &clients[..keys as usize],
        });
        table(&[store, "`Limiter`, 100 keys", "100,000", "Layer, 100 keys", "100,000"]);
        for (name, work) in [
            ("an address, one window, a cost of 1; in ns", Work::Plain),
            ("a text key of 40 bytes", Work::TextKey),
            ("an address behind two proxies", Work::ProxyHeader),
            ("100 routes", Work::Routes),
            ("100 rules from a file", Work::Rules),
            ("two windows", Work::TwoWindows),
            ("costs of 1 to 1,000", Work::Costs),
            ("counter mode", Work::CounterMode),
            ("a group of three", Work::Group),
            ("an estimate, settled up or down", Work::Settling),
            ("a slot, taken and freed", Work::Slot),
        ] {
            let is_wanted = |Setting { is_layer, clients, .. }: &Setting| {
                let interface = if *is_layer { "layer" } else { "Limiter" };
                wanted(&format!("{store}/{name}/{interface}/{} keys", clients.len()))
            };
            let cell = |setting: &Setting| match work {
                _ if !is_wanted(setting) => String::new(),
                Work::ProxyHeader | Work::Routes | Work::Rules if !setting.is_layer => {
                    String::new()
                }
                Work::Plain => format!("{:.0}", in_turns(9, [&mut setting.timer(work)])[0]),
                _ => {
                    let (mut ours, mut plain) = (setting.timer(work), setting.timer(Work::Plain));
                    let [ours, plain] = in_turns(5, [&mut ours, &mut plain]);
                    format!("{:.2}", ours / plain)
                }
            };
            if settings.iter().any(is_wanted) {
                println!("| {name} | {} |", settings.each_ref().map(cell).join(" | "));
            }
        }
        println!();
    }
}
