//! On each kind of server the store works, or says loudly why it cannot.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tower_sliding_window::{Credentials, ErrorKind, OnFailure, RedisStore};

use crate::cluster::one_node_cluster;
use crate::relay::Relay;
use crate::servers::{Server, default_store, eventually, free_port, limiter, manual_acl, strict};
use crate::support::{Logs, secs};

/// Many keys at once, so that calls would share runs of the script.
pub async fn assert_exact(store: RedisStore) {
    let (limiter, run) = (limiter("3/min", store), fastrand::u64(..));
    for remaining in [2, 1, 0] {
        for decision in join_all((0..300).map(|key| limiter.check((run, key)))).await {
            assert_eq!(decision.map(|it| (it.remaining(), it.is_local())), Ok((remaining, false)));
        }
    }
}

/// Checks and `verify` fail with a set-up error that has these words, and it is logged.
pub async fn assert_set_up_error(store: RedisStore, words: &str) {
    let logs = Logs::capture(tracing::Level::ERROR);
    let store = store.timeout(secs(20));
    let limiter = limiter("9/min", store.clone());
    let checks = join_all((0..5).map(|key| limiter.check(key))).await;
    for error in checks
        .into_iter()
        .map(|check| check.expect_err(words))
        .chain([store.verify().await.expect_err(words)])
    {
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(words), "{error}");
    }
    assert!(logs.count(words) > 0 && logs.count("s3cret") == 0, "{}", logs.text());
}

#[tokio::test]
async fn an_endpoint_that_hides_its_shards_gets_one_slot_a_run() {
    let node = one_node_cluster().await;
    let relay = Relay::before(node.port);
    relay.claim("mode", "cluster", "standalone").reject("CLUSTER", "ERR unknown command 'CLUSTER'");
    assert_exact(default_store(&relay.url).timeout(secs(20))).await;
    assert!(node.stat("errorstat_CROSSSLOT:count=") > 0);

    node.run("CONFIG RESETSTAT");
    let store = strict(&relay.url.replace("redis", "redis+cluster"));
    assert_exact(store.clone()).await;
    assert_eq!((store.verify().await, node.stat("errorstat_CROSSSLOT:count=")), (Ok(()), 0));
}

async fn assert_one_key_a_run(store: RedisStore, server: &Server) {
    store.verify().await.unwrap();
    limiter("1/s", store.clone()).usage("loads the script").await.unwrap();
    server.run("CONFIG RESETSTAT");
    assert_exact(store).await;
    assert_eq!(server.stat("cmdstat_evalsha:calls="), 900);
}

#[tokio::test]
async fn without_resp3_it_works_with_one_key_a_run_as_a_proxy_needs() {
    let server = Server::start("").await;
    for error in [
        "NOPROTO unsupported protocol version",
        "ERR unknown command 'HELLO'",
        "unsupported command 'HELLO'",
    ] {
        let relay = Relay::before(server.port);
        relay.reject("HELLO", error);
        let store = strict(&relay.url);
        assert_one_key_a_run(store, &server).await;
    }
}

#[tokio::test]
async fn envoy_gets_one_key_a_run_in_both_its_forms() {
    const OWN_HELLO: &str = "return {'server', 'envoy-redis-proxy', 'version', '6.0.0', 'proto', 3, \
                             'mode', 'standalone', 'role', 'master'}";
    const UNSUPPORTED: &str = "return {err = \"unsupported command '\" .. ARGV[1] .. \"'\"}";
    let server = Server::start("").await;
    for hello in [OWN_HELLO, UNSUPPORTED] {
        let relay = Relay::before(server.port);
        relay.rewrite(move |command| {
            let script = match &command[0][..] {
                b"EVAL" | b"EVALSHA" => return command,
                b"HELLO" => hello,
                _ => UNSUPPORTED,
            };
            vec![b"EVAL".into(), script.into(), b"0".into(), command[0].clone()]
        });
        let store = default_store(&relay.url).timeout(secs(20));
        assert_one_key_a_run(store, &server).await;
    }
}

#[tokio::test]
async fn a_server_at_maxclients_is_an_outage_that_says_so() {
    for (config, login) in [("", ""), ("user limiter on >s3cret ~* +@all", "limiter:s3cret@")] {
        let (logs, server) = (Logs::capture(tracing::Level::WARN), Server::start(config).await);
        let mut only_client = server.admin();
        let mut allow = |clients: u32| {
            redis::cmd("CONFIG").arg(("SET", "maxclients", clients)).exec(&mut only_client).unwrap()
        };
        allow(1);
        let store =
            default_store(&server.url().replace("//", &format!("//{login}"))).timeout(secs(20));
        for _ in 0..50 {
            let error = store.verify().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::StoreUnavailable);
            assert!(error.to_string().contains("raise its `maxclients`"), "{error}");
        }
        let limiter = limiter("9/min", store);
        assert!(limiter.check("key").await.unwrap().is_local());
        assert!(logs.count("`maxclients`") > 0 && logs.count("TLS") == 0, "{}", logs.text());
        allow(99);
        eventually("it shares", async || limiter.usage("key").await.is_ok()).await;
    }
}

#[tokio::test]
async fn a_server_that_cannot_run_the_script_is_a_set_up_error() {
    let server = Server::start("").await;
    let hello: std::collections::HashMap<String, redis::Value> = server.query("HELLO 2");
    let version: String = redis::from_redis_value_ref(&hello["version"]).unwrap();
    let relay = || Relay::before(server.port);

    let old = relay();
    old.claim("version", &version, "6.0.20");
    assert_set_up_error(default_store(&old.url), "\"6.0.20\", and Redis 7.0 or later").await;

    let no_shebang = relay();
    no_shebang.rewrite(|mut command| {
        if command[0] == b"EVAL" {
            command[1].insert(0, b'\n');
        }
        command
    });
    assert_set_up_error(default_store(&no_shebang.url), "does not compile").await;

    let no_lua = relay();
    no_lua.reject("EVAL", "ERR This instance has Lua scripting support disabled");
    assert_set_up_error(default_store(&no_lua.url), "turn scripting on").await;

    let no_engine = relay();
    no_engine.reject("EVAL", "ERR Could not find scripting engine 'lua'");
    assert_set_up_error(default_store(&no_engine.url), "load Valkey's Lua module").await;

    let renamed = Server::start("rename-command EVAL \"\"\nrename-command EVALSHA \"\"").await;
    assert_set_up_error(default_store(&renamed.url()), "unknown command 'EVAL").await;
}

#[tokio::test]
async fn an_error_that_quotes_the_password_is_not_repeated() {
    let server = Server::start("rename-command AUTH \"\"").await;
    assert_set_up_error(
        default_store(&server.url().replace("//", "//:s3cret@")),
        "unknown command 'AUTH'",
    )
    .await;
    let relay = Relay::before(server.port);
    relay.reject("AUTH", "WRONGPASS s3cret is not it");
    assert_set_up_error(
        default_store(&relay.url.replace("//", "//:s3cret@")),
        "rejected the login",
    )
    .await;
}

#[tokio::test]
async fn an_error_that_nobody_foresaw_is_a_loud_outage() {
    let (logs, server) = (Logs::capture(tracing::Level::WARN), Server::start("").await);
    let relay = Relay::before(server.port);
    relay.reject("EVAL", "ERR max daily request limit exceeded");
    assert!(limiter("9/min", default_store(&relay.url)).check("key").await.unwrap().is_local());
    let says = |words: &str| {
        logs.text().lines().any(|line| line.contains(words) && line.contains("max daily"))
    };
    assert!(says("ERROR") && says("deciding by itself"), "{}", logs.text());
}

/// A store that has never connected limits by itself, and keeps saying what may be wrong.
pub async fn assert_loud_outage(url: &str, lines: usize) {
    let logs = Logs::capture(tracing::Level::ERROR);
    let store = default_store(url);
    assert!(limiter("9/min", store.clone()).check("key").await.unwrap().is_local());
    let names_causes = |text: &str| text.contains("TLS") && text.contains("RESP3");
    eventually("it is logged", async || {
        logs.text().lines().filter(|line| names_causes(line)).count() >= lines
    })
    .await;
    assert!(names_causes(&store.verify().await.unwrap_err().to_string()));
}

#[tokio::test]
async fn twemproxy_is_named_again_and_again() {
    struct Process(std::process::Child);
    impl Drop for Process {
        fn drop(&mut self) {
            self.0.kill().unwrap();
            self.0.wait().unwrap();
        }
    }

    let (server, port) = (Server::start("").await, free_port());
    let config = server.folder.path().join("nutcracker.yml");
    let text = format!(
        "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  servers:\n   - 127.0.0.1:{}:1\n",
        server.port
    );
    std::fs::write(&config, text).unwrap();
    let program = std::env::var("NUTCRACKER").unwrap_or("nutcracker".into());
    let proxy = Command::new(&program)
        .args(["-a", "127.0.0.1", "-s", &free_port().to_string(), "-c"])
        .arg(config)
        .stderr(Stdio::null())
        .spawn();
    let _proxy = Process(proxy.unwrap_or_else(|error| {
        panic!("this test needs twemproxy's `{program}`; install it or set NUTCRACKER: {error}")
    }));
    eventually("it listens", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
        .await;
    assert_loud_outage(&format!("redis://127.0.0.1:{port}"), 2).await;
}

#[tokio::test]
async fn two_standalone_servers_in_one_url_are_a_set_up_error() {
    let (a, b) = (Server::start("").await, Server::start("").await);
    for scheme in ["redis", "redis+cluster"] {
        let url = format!("{scheme}://127.0.0.1:{},127.0.0.1:{}", a.port, b.port);
        assert_set_up_error(default_store(&url), "names several servers").await;
    }
    assert!(a.keys().is_empty() && b.keys().is_empty());
}

fn rotate(server: &Server, password: &str) {
    server.run(&format!("ACL SETUSER limiter resetpass >{password}"));
    server.run("CLIENT KILL USER limiter");
}

#[tokio::test]
async fn credentials_are_asked_for_again_after_a_rotation() {
    let server = Server::start(&format!("user limiter on >first{}", manual_acl())).await;
    let vault = Arc::new(Mutex::new("first"));
    let (shared, url) = (vault.clone(), server.url().replace("//", "//limiter:stale@"));
    let store = strict(&url).credentials(move || {
        std::future::ready(Ok(Credentials::password(*shared.lock().unwrap())))
    });
    let limiter = limiter("9/min", store);
    for (password, remaining) in [("second", 8), ("third", 7), ("fourth", 6)] {
        assert_eq!(limiter.check("key").await.unwrap().remaining(), remaining);
        *vault.lock().unwrap() = password;
        rotate(&server, password);
    }
    assert_exact(
        strict(&server.url()).credentials(async || Ok(Credentials::new("limiter", "fourth"))),
    )
    .await;
    assert!(!format!("{:?}", Credentials::new("s3cret", "s3cret")).contains("s3cret"));
}

#[tokio::test]
async fn credentials_that_cannot_be_had_are_named() {
    let server = Server::start("").await;
    let failing =
        default_store(&server.url()).credentials(async || Err("the vault is sealed".into()));
    assert_set_up_error(failing, "the vault is sealed").await;
    assert_set_up_error(default_store(&server.url()).credentials(async || panic!()), "panicked")
        .await;
}

#[tokio::test]
async fn a_store_that_has_worked_follows_its_policy_when_its_password_stops_working() {
    let server = Server::start(&format!("user limiter on >s3cret{}", manual_acl())).await;
    let url = server.url().replace("//", "//limiter:s3cret@");
    for (policy, expected) in
        [(OnFailure::LimitLocally, Ok(true)), (OnFailure::Refuse, Err(ErrorKind::StoreUnavailable))]
    {
        let logs = Logs::capture(tracing::Level::ERROR);
        let limiter = limiter("99/min", default_store(&url).timeout(secs(20)).on_failure(policy));
        let is_local =
            async || limiter.check("key").await.map(|it| it.is_local()).map_err(|it| it.kind());
        assert_eq!(is_local().await, Ok(false));
        rotate(&server, "other");
        assert_eq!([is_local().await, is_local().await], [expected; 2]);
        assert_eq!((logs.count("WRONGPASS"), logs.count("s3cret")), (1, 0), "{}", logs.text());
        rotate(&server, "s3cret");
        eventually("it shares again", async || limiter.usage("key").await.is_ok()).await;
    }
}
