//! Logins, sockets and runtimes.

use futures_util::future::join_all;
use tower_sliding_window::{ErrorKind, RedisStore, SlidingWindowLayer, key};

use crate::servers::{Server, eventually, limiter, manual_acl, one_thread, strict};
use crate::support::{Logs, request, secs, send};

async fn assert_works(store: RedisStore) {
    let limiter = limiter("2/min", store);
    let key = fastrand::u64(..);
    limiter.charge(key, 2).await.unwrap().refund().await.unwrap();
    assert_eq!(limiter.check(key).await.unwrap().remaining(), 1);
    limiter.reset(key).await.unwrap();
    assert_eq!(limiter.check(key).await.unwrap().remaining(), 1);
}

#[tokio::test]
async fn passwords_users_databases_and_sockets() {
    let config = format!("user limiter on >p@ss/w#rd{}\nunixsocket redis.sock", manual_acl());
    let server = Server::start(&config).await;
    let (port, socket) = (server.port, server.folder.path().join("redis.sock"));
    let urls = [
        format!("redis://limiter:p%40ss%2Fw%23rd@127.0.0.1:{port}/3"),
        format!(" Valkey://limiter:p@ss/w#rd@localhost:{port}/3/\n"),
        format!("redis://limiter:p@ss/w#rd@127.0.0.1:{port}?protocol=resp3&db=3"),
        format!("unix://{}?db=3&user=limiter&pass=p%40ss%2Fw%23rd", socket.display()),
    ];
    for url in urls {
        assert_works(strict(&url)).await;
    }
    assert_eq!((server.stat("db3:keys="), server.keys().len()), (4, 0));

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
        user no-set on >s3cret ~* +@all -set
        user no-mget on >s3cret ~* +@all -mget
        user no-select on >s3cret ~* +@all -select
        user no-keys on >s3cret ~other:* +@all";
    let server = Server::start(users).await;
    let logins = [
        "",
        ":s3cret",
        "no-scripts:s3cret",
        "no-time:s3cret",
        "no-set:s3cret",
        "no-mget:s3cret",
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

#[test]
fn a_runtime_that_stalls_after_its_answers_holds_up_nobody_else() {
    let busy = tokio::runtime::Runtime::new().unwrap();
    let server = busy.block_on(Server::start(""));
    let limiter = limiter("99/min", strict(&server.url()));
    let stalled: Vec<_> = (0..6).map(|_| one_thread()).collect();
    for runtime in &stalled {
        let _ = busy.block_on(limiter.check("key")).unwrap();
        let answers = runtime.block_on(join_all((0..256).map(|key| limiter.check(key))));
        assert!(answers.iter().all(Result::is_ok));
    }
    assert_eq!(busy.block_on(limiter.usage("key")).unwrap().used(), 6);
}
