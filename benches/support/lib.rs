//! What the benchmarks share.

#[path = "../../tests/redis/relay.rs"]
mod relay;
mod requests;
mod sorted_set;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tower_sliding_window::{Ask, Limiter, MemoryStore, Quota};

pub use self::relay::Relay;
pub use self::requests::{hello, request_timer};
pub use self::sorted_set::SortedSet;

/// A command-line argument, counted from 1. The `--bench` that Cargo adds is not one.
pub fn argument(number: usize) -> Option<String> {
    std::env::args().filter(|argument| argument != "--bench").nth(number)
}

/// Whether a row was asked for. The first argument, if any, is a part of the rows' names.
pub fn wanted(row: &str) -> bool {
    argument(1).is_none_or(|part| row.contains(&part))
}

pub fn table(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Runs the contenders in turn, `rounds` times after a warm-up, and returns each one's median.
/// Taking turns spreads any drift in the machine's speed over all of them.
pub fn in_turns<const N: usize>(rounds: usize, mut run: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    let mut results = [const { Vec::new() }; N];
    for _ in 0..=rounds {
        results.iter_mut().zip(&mut run).for_each(|(results, run)| results.push(run()));
    }
    results.map(|results| median(results[1..].to_vec()))
}

/// The nanoseconds that one call takes, when `threads` threads each make `calls` of them over
/// `keys` random keys. Every call must return `expected`.
pub fn time_calls(
    threads: usize,
    calls: u32,
    keys: u64,
    expected: bool,
    call: impl Fn(u64) -> bool + Sync,
) -> f64 {
    let start = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                let mut rng = fastrand::Rng::new();
                assert!((0..calls).all(|_| call(rng.u64(..keys)) == expected));
            });
        }
    });
    start.elapsed().as_nanos() as f64 / f64::from(calls)
}

#[inline]
pub fn admits(limiter: &Limiter, key: u64) -> bool {
    ready(limiter.check(key)).unwrap().is_allowed()
}

/// What `.await` does with a future that is ready.
#[inline(always)]
pub fn ready<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the future was not ready"),
    }
}

pub fn limiter(quota: &str, store: MemoryStore) -> Limiter {
    Limiter::with_store("api", quota.parse::<Quota>().unwrap(), store)
}

/// An ask that gets an entry of its own on Redis. Only callers under the same quota share one, so each
/// `caller` has a different ban, which it does not earn.
pub fn ask_apart(limiter: &Limiter, key: u64, caller: u64) -> Ask {
    limiter.ask(key).quota(limiter.quota().ban(Duration::from_secs(caller + 1)))
}

/// A clock that moves only when told to.
#[derive(Clone, Default)]
pub struct Clock(Arc<AtomicU64>);

impl Clock {
    pub fn advance(&self, by: Duration) {
        self.0.store(self.0.load(Relaxed) + by.as_nanos() as u64, Relaxed);
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    pub fn store(&self) -> MemoryStore {
        let clock = self.clone();
        MemoryStore::new().clock(move || clock.now())
    }
}

/// A `redis-server` on a free loopback port.
pub struct Redis {
    pub url: String,
    pub port: u16,
    process: Child,
    _folder: tempfile::TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// A cluster whose one node holds every slot.
    pub fn start_as_cluster() -> Self {
        let bus = free_address().port().to_string();
        let redis = Self::start_with(&["--cluster-enabled", "yes", "--cluster-port", &bus]);
        redis.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
        wait_until(|| redis.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok"));
        redis
    }

    fn start_with(options: &[&str]) -> Self {
        let (address, folder) = (free_address(), tempfile::tempdir().unwrap());
        let process =
            Command::new(std::env::var("REDIS_SERVER").as_deref().unwrap_or("redis-server"))
                .args(["--bind", "127.0.0.1", "--save", "", "--port", &address.port().to_string()])
                .args(options)
                .current_dir(&folder)
                .stdout(Stdio::null())
                .spawn()
                .expect("this benchmark needs `redis-server`");
        let redis = Self {
            url: format!("redis://{address}"),
            port: address.port(),
            process,
            _folder: folder,
        };
        wait_until(|| TcpStream::connect(address).is_ok());
        redis
    }

    pub fn query<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        let mut connection = redis::Client::open(&*self.url).unwrap().get_connection().unwrap();
        redis::Cmd::new().arg(words).query(&mut connection).unwrap()
    }

    /// A number from `INFO`.
    pub fn stat(&self, name: &str) -> f64 {
        self.query::<redis::InfoDict>(&["INFO"]).get(name).unwrap()
    }

    /// The longest run of a script since `CONFIG RESETSTAT`.
    pub fn slowest_script(&self) -> Duration {
        self.query::<()>(&["CONFIG", "SET", "latency-tracking-info-percentiles", "100"]);
        let stats: redis::InfoDict = self.query(&["INFO", "latencystats"]);
        let line: String = stats.get("latency_percentiles_usec_evalsha").unwrap();
        Duration::from_secs_f64(line.split_once('=').unwrap().1.parse::<f64>().unwrap() / 1e6)
    }

    /// The time spent in scripts since `CONFIG RESETSTAT`.
    pub fn script_micros(&self) -> f64 {
        let stats: redis::InfoDict = self.query(&["INFO", "commandstats"]);
        let line: String = stats.get("cmdstat_evalsha").unwrap();
        line.split(',').find_map(|field| field.strip_prefix("usec=")).unwrap().parse().unwrap()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn wait_until(is_up: impl Fn() -> bool) {
    let poll = |_| {
        std::thread::sleep(Duration::from_millis(50));
        is_up()
    };
    assert!((0..200).any(poll), "redis-server did not start");
}
