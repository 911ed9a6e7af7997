//! URLs, logins, sockets and TLS.

use futures_util::future::join_all;
use tower_sliding_window::{ErrorKind, RedisStore, SlidingWindowLayer, key};

use crate::servers::{Server, eventually, limiter, strict};
use crate::support::{Logs, request, secs, send};

async fn assert_works(store: RedisStore) {
    let limiter = limiter("2/min", store);
    let key = fastrand::u64(..);
    limiter.charge(key, 2).await.unwrap().refund().await.unwrap();
    assert_eq!(limiter.check(key).await.unwrap().remaining(), 1);
    limiter.reset(key).await.unwrap();
    assert_eq!(limiter.check(key).await.unwrap().remaining(), 1);
}

#[test]
fn a_bad_url_names_its_flaw_but_not_its_password() {
    let causes = [
        (":s3cret@localhost:6379", "must start with"),
        ("http://:s3cret@localhost", "must start with"),
        ("redis://:s3cret@", "expected a host"),
        ("redis://:s3cret", "expected a host"),
        ("redis://user:s3cret", "expected a host"),
        ("redis://:s3cret@localhost:99999", "port up to 65535"),
        ("redis://:s3cret@::1", "IPv6 in brackets"),
        ("redis://s3cret@localhost", "a user or a password"),
        ("redis://:s3cret@localhost/zero", "database number"),
        ("redis://:s3cret%ff@localhost", "not UTF-8"),
        ("redis://localhost?password=s3cret", "the only options"),
        ("redis://localhost:1?password=p@s3cret", "the only options"),
        ("redis://localhost?sentinel_password=s3cret", "need `redis+sentinel://`"),
        ("redis+sentinel://:s3cret@localhost", "name the service"),
        ("unix://host/redis.sock?pass=s3cret", "unix:///path"),
    ];
    for (url, cause) in causes {
        let error = RedisStore::open(url).expect_err(url);
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(cause), "{url}: {error}");
        assert!(!format!("{error:?}").contains("s3cret"));
    }
    let store = format!("{:?}", RedisStore::open("redis://u:s3cret@[::1], b:1/2").unwrap());
    assert!(store.contains(r#"["::1:6379", "b:1"]"#) && !store.contains("s3cret"), "{store}");
}

#[tokio::test]
async fn passwords_users_databases_and_sockets() {
    // The commands that the manual says a user needs, and no others.
    let manual = include_str!("../../docs/redis.md");
    let rules =
        manual.lines().find_map(|line| line.strip_prefix("ACL SETUSER limiter on >password"));
    let config = format!("user limiter on >p@ss/w#rd{}\nunixsocket redis.sock", rules.unwrap());
    let server = Server::start(&config).await;
    let (port, socket) = (server.port, server.folder.path().join("redis.sock"));
    let urls = [
        format!("redis://limiter:p%40ss%2Fw%23rd@127.0.0.1:{port}/3"),
        format!(" Valkey://limiter:p@ss/w#rd@localhost:{port}/3/\n"),
        format!("unix://{}?db=3&user=limiter&pass=p%40ss%2Fw%23rd", socket.display()),
    ];
    for url in urls {
        assert_works(strict(&url)).await;
    }
    assert_eq!((server.stat("db3:keys="), server.keys().len()), (3, 0));

    let long = limiter("999/min", strict(&format!("redis://limiter:p@ss/w#rd@127.0.0.1:{port}")));
    let first = long.charge("key", 1).await.unwrap();
    for remaining in (800..998).rev() {
        assert_eq!(long.check("key").await.unwrap().remaining(), remaining);
    }
    first.refund().await.unwrap();

    server.run("CONFIG SET requirepass s3cret");
    assert_works(strict(&format!("redis://:s3cret@127.0.0.1:{port}"))).await;
}

#[tokio::test]
async fn a_wrong_password_or_a_forbidden_command_is_loud() {
    let users = "requirepass right
        user no-scripts on >s3cret ~* +@all -@scripting
        user no-time on >s3cret ~* +@all -time
        user no-push on >s3cret ~* +@all -rpush
        user no-ttl on >s3cret ~* +@all -pexpire
        user no-select on >s3cret ~* +@all -select
        user no-keys on >s3cret ~other:* +@all";
    let server = Server::start(users).await;
    let logins = [
        "",
        ":s3cret",
        "no-scripts:s3cret",
        "no-time:s3cret",
        "no-push:s3cret",
        "no-ttl:s3cret",
        "no-keys:s3cret",
        "no-select:s3cret",
    ];
    let urls = logins.map(|login| format!("redis://{login}@127.0.0.1:{}/1", server.port));
    for url in urls.into_iter().chain([format!("redis://:right@127.0.0.1:{}/99", server.port)]) {
        let logs = Logs::capture(tracing::Level::DEBUG);
        let limiter = limiter("99/min", RedisStore::open(&url).unwrap().timeout(secs(20)));
        for _ in 0..10 {
            let error = limiter.check("key").await.expect_err(&url);
            assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        }
        assert_eq!(logs.count("ERROR"), 1, "{}", logs.text());
        let response = send(&SlidingWindowLayer::new(limiter, key::Global), request("/")).await;
        assert_eq!(response.status(), 500);
        assert!(!response.body().contains("127.0.0.1") && logs.count("s3cret") == 0);
    }
    let admin = redis::Client::open(format!("redis://:right@127.0.0.1:{}/1", server.port));
    let keys = redis::cmd("DBSIZE").query::<u64>(&mut admin.unwrap().get_connection().unwrap());
    assert_eq!(keys, Ok(0), "a failed script left a key behind");
}

#[tokio::test]
async fn a_connection_that_the_server_closed_while_idle_costs_no_decision() {
    let server = Server::start("").await;
    let limiter = limiter("9/min", strict(&server.url()));
    for remaining in [8, 7, 6] {
        assert_eq!(limiter.check("key").await.unwrap().remaining(), remaining);
        server.run("CLIENT KILL TYPE normal");
        // Gives the runtime a turn to see the hang-up, as idle time would.
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    drop(limiter);
    eventually("only this test is connected", async || server.stat("connected_clients:") == 1)
        .await;
}

#[test]
fn a_store_outlives_the_runtime_that_first_used_it() {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let server = runtime().block_on(Server::start(""));
    let limiter = limiter("9/min", strict(&server.url()));
    for remaining in [8, 7, 6] {
        assert_eq!(runtime().block_on(limiter.check("key")).unwrap().remaining(), remaining);
    }
}

#[cfg(not(feature = "redis-tls"))]
#[test]
fn tls_without_its_feature_says_so() {
    assert!(RedisStore::open("rediss://localhost").unwrap_err().to_string().contains("redis-tls"));
}

#[cfg(feature = "redis-tls")]
#[tokio::test]
async fn conforms_over_tls_and_distrusts_strangers() {
    let issue = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (ours, port) = (issue(), crate::servers::free_port());
    let mut server = Server::stopped(&format!(
        "tls-port {port}\ntls-cert-file cert.pem\ntls-key-file key.pem\ntls-auth-clients no"
    ));
    std::fs::write(server.folder.path().join("cert.pem"), ours.cert.pem()).unwrap();
    std::fs::write(server.folder.path().join("key.pem"), ours.signing_key.serialize_pem()).unwrap();
    server.restart().await;

    let store = strict(&format!("rediss://127.0.0.1:{port}"));
    let stranger = limiter("1/s", store.clone().root_certificates(issue().cert.pem()));
    assert_eq!(stranger.check("key").await.unwrap_err().kind(), ErrorKind::Config);
    let store = store.root_certificates(ours.cert.pem());
    tower_sliding_window::store::conformance::run(|clock| store.clock(clock)).await;
}

#[test]
fn a_runtime_that_stalls_after_its_answers_holds_up_nobody_else() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let busy = tokio::runtime::Runtime::new().unwrap();
    let server = busy.block_on(Server::start(""));
    let limiter = limiter("99/min", strict(&server.url()));
    let stalled: Vec<_> = (0..6).map(|_| runtime()).collect();
    for runtime in &stalled {
        busy.block_on(limiter.check("key")).unwrap();
        let answers = runtime.block_on(join_all((0..256).map(|key| limiter.check(key))));
        assert!(answers.iter().all(Result::is_ok));
    }
    assert_eq!(busy.block_on(limiter.usage("key")).unwrap().used(), 6);
}
