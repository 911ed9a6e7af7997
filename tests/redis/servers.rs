//! Real servers, and stores for them.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use redis::FromRedisValue;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tower_sliding_window::{Charge, Key, Limiter, OnFailure, RedisStore};

use crate::support::{quota, secs};

/// A port below the range that the system hands to outgoing connections, so that it stays free
/// while its server is down.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 100) as u16 * 200;
    let mut ports = std::iter::repeat_with(|| first + TAKEN.fetch_add(1, SeqCst));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

pub fn default_store(url: &str) -> RedisStore {
    RedisStore::open(url).unwrap()
}

/// The rules that the manual says a user needs, after the password.
pub fn manual_acl() -> &'static str {
    let mut lines = include_str!("../../docs/redis.md").lines();
    lines.find_map(|line| line.strip_prefix("ACL SETUSER limiter on >password")).unwrap()
}

/// A store that hides no failure, and outwaits a busy machine.
pub fn strict(url: &str) -> RedisStore {
    default_store(url).on_failure(OnFailure::Refuse).timeout(Duration::from_secs(20))
}

/// A store with the default policy, which takes only a server that has gone for an outage.
pub fn patient(url: &str) -> RedisStore {
    default_store(url).timeout(Duration::from_secs(20))
}

pub fn limiter(text: &str, store: RedisStore) -> Limiter {
    Limiter::with_store("test", quota(text), store)
}

/// Makes `calls` checks of one key at once, going round the replicas. Counts the admitted.
pub async fn admitted_at_once(replicas: &[Limiter], key: impl Into<Key>, calls: usize) -> usize {
    let key = key.into();
    let checks = replicas.iter().cycle().take(calls).map(|replica| replica.check(key));
    join_all(checks).await.into_iter().filter(|it| it.as_ref().unwrap().is_allowed()).count()
}

/// Charges one key at once, in an entry for each call. Only callers under the same quota share an
/// entry, so each has a ban of its own, which it does not earn.
pub async fn charged_apart(limiter: &Limiter, key: Key, calls: usize, cost: u64) -> Vec<Charge> {
    let asks = (1..).map(|ban| limiter.ask(key).cost(cost).quota(limiter.quota().ban(secs(ban))));
    let charges = join_all(asks.take(calls).map(|ask| Limiter::charge_all([ask]))).await;
    let charges = charges.into_iter().map(Result::unwrap);
    charges.inspect(|charge| assert!(charge.decision().is_allowed())).collect()
}

pub fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Waits for something that another process does in its own time.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub struct Server {
    pub port: u16,
    pub folder: TempDir,
    is_sentinel: bool,
    process: Option<Child>,
}

impl Server {
    pub async fn start(config: &str) -> Self {
        let mut server = Self::stopped(config);
        server.restart().await;
        server
    }

    pub fn stopped(config: &str) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let is_sentinel = config.contains("sentinel monitor");
        let base = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
        let text = format!("bind 127.0.0.1\nport {port}\n{base}\n{config}\n");
        std::fs::write(folder.path().join("redis.conf"), text).unwrap();
        Self { port, folder, is_sentinel, process: None }
    }

    pub async fn restart(&mut self) {
        let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        let process = Command::new(&program)
            .arg(self.folder.path().join("redis.conf"))
            .args(self.is_sentinel.then_some("--sentinel"))
            .current_dir(self.folder.path())
            .stdout(Stdio::null())
            .spawn()
            .unwrap_or_else(|error| {
                panic!("these tests need `{program}`; install it or set REDIS_SERVER: {error}")
            });
        let process = self.process.insert(process);
        eventually("the server listens", async || {
            assert_eq!(process.try_wait().unwrap(), None, "`{program}` stopped at start");
            TcpStream::connect(("127.0.0.1", self.port)).await.is_ok()
        })
        .await;
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// `STOP` freezes the server while its socket still accepts, and `CONT` thaws it.
    pub fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.process.as_ref().unwrap().id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn admin(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    /// Runs a command whose words hold no spaces.
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        let mut command = redis::Cmd::new();
        command.arg(line.split(' ').collect::<Vec<_>>());
        let ask = || command.query(&mut redis::Client::open(self.url())?.get_connection()?);
        // Sentinel cuts off a server's clients when it changes the server's role.
        let answer = ask().or_else(|error| if error.is_io_error() { ask() } else { Err(error) });
        answer.unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    pub fn run(&self, line: &str) {
        self.query::<redis::Value>(line);
    }

    pub fn says(&self, line: &str, words: &str) -> bool {
        self.query::<String>(line).contains(words)
    }

    pub fn keys(&self) -> Vec<String> {
        self.query("KEYS *")
    }

    /// A string, or the elements of a list.
    pub fn stored(&self, key: &str) -> Vec<Vec<u8>> {
        let is_list = self.says(&format!("TYPE {key}"), "list");
        self.query(&if is_list { format!("LRANGE {key} 0 -1") } else { format!("MGET {key}") })
    }

    /// The size of the one value that the server has.
    pub fn stored_bytes(&self) -> usize {
        self.stored(&self.keys()[0]).concat().len()
    }

    /// The number after `label` in `INFO everything`, or 0.
    pub fn stat(&self, label: &str) -> u64 {
        let info: String = self.query("INFO everything");
        let after = info.split_once(label).map_or("0", |(_, after)| after);
        after.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
