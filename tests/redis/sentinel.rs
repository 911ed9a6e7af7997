//! The store finds the primary through Sentinel, and follows a failover.

use tower_sliding_window::{ErrorKind, RedisStore};

use crate::load::Load;
use crate::servers::{Server, eventually, free_port, limiter, strict};

/// A primary, its replica and a sentinel that is ready to swap them.
async fn deployment() -> [Server; 3] {
    let primary = Server::start("").await;
    let replica = Server::start(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    eventually("the replica is in step", async || primary.says("INFO replication", "state=online"))
        .await;
    let sentinel = Server::start(&format!(
        "sentinel monitor shop 127.0.0.1 {} 1
         sentinel down-after-milliseconds shop 1500
         sentinel failover-timeout shop 3000",
        primary.port
    ))
    .await;
    eventually("the sentinel knows the replica", async || {
        format!("{:?}", sentinel.query::<redis::Value>("SENTINEL REPLICAS shop")).contains("\"ok\"")
    })
    .await;
    [primary, replica, sentinel]
}

#[tokio::test(flavor = "multi_thread")]
async fn failover_under_load() {
    let [mut primary, replica, sentinel] = deployment().await;
    // The first sentinel in the list is down.
    let url =
        format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/shop/2", free_port(), sentinel.port);
    let blocked = limiter("1/hour", strict(&url));
    assert!(blocked.check("blocked").await.unwrap().is_allowed());
    eventually("the replica has the key", async || replica.stat("db2:keys=") == 1).await;
    let load = Load::start(|| RedisStore::open(&url).unwrap()).await;

    primary.kill();
    load.until_local().await;
    load.finish(2).await;
    assert!(replica.says("INFO replication", "role:master") && replica.stat("db2:keys=") > 1);
    assert!(!blocked.check("blocked").await.unwrap().is_allowed());
}

#[tokio::test]
async fn a_primary_that_is_demoted_in_place_is_left() {
    let [primary, replica, sentinel] = deployment().await;
    let limiter =
        limiter("9/hour", strict(&format!("redis+sentinel://127.0.0.1:{}/shop", sentinel.port)));
    let _ = limiter.check("key").await.unwrap();
    eventually("the replica has the key", async || replica.keys().len() == 1).await;

    sentinel.run("SENTINEL FAILOVER shop");
    eventually("the replica is promoted", async || replica.says("INFO replication", "role:master"))
        .await;
    primary.run(&format!("REPLICAOF 127.0.0.1 {}", replica.port));
    eventually("a check gets through", async || limiter.check("key").await.is_ok()).await;
    assert_eq!(limiter.usage("key").await.unwrap().used(), 2);
}

#[tokio::test]
async fn sentinels_have_their_own_password_and_mistakes_are_named() {
    let primary = Server::start("").await;
    let config = format!("sentinel monitor shop 127.0.0.1 {} 1\nrequirepass s@cret", primary.port);
    let sentinel = Server::start(&config).await;
    let check = async |url: &str| {
        let url = url.replace("HOST", &format!("127.0.0.1:{}", sentinel.port));
        limiter("9/min", strict(&url)).check("key").await
    };
    assert!(check("redis+sentinel://HOST/shop?sentinel_password=s@cret").await.is_ok());
    let mistakes = [
        ("redis+sentinel://HOST/shop", "NOAUTH"),
        ("redis+sentinel://HOST/shoe?sentinel_password=s@cret", "knows no service \"shoe\""),
        ("redis://:s@cret@HOST", "is a sentinel"),
    ];
    for (url, cause) in mistakes {
        let error = check(url).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(cause), "{error}");
    }
}
