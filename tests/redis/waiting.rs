//! Waiters share round trips to a distant server.

use futures_util::future::join_all;

use crate::relay::Relay;
use crate::servers::{Server, eventually, limiter, strict};
use crate::support::{Clock, millis, secs, used};

#[tokio::test]
async fn a_thousand_waiters_that_fit_take_a_few_runs_of_the_script() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let relay = Relay::before(server.port);
    relay.delay(millis(20));
    let upstream = limiter("1000/s", strict(&relay.url).clock(clock.reader()));
    let waiters = join_all((0..3_000).map(|_| {
        let upstream = upstream.clone();
        tokio::spawn(async move { upstream.acquire(0, 1).await.unwrap() })
    }));
    let observer = limiter("1000/s", strict(&server.url()).clock(clock.reader()));
    let mut looks = 0;
    for _ in 0..2 {
        eventually("the window is full", async || {
            looks += 1;
            used(&observer, 0).await == 1_000
        })
        .await;
        clock.advance(secs(1));
    }
    assert!(waiters.await.into_iter().all(|decision| decision.unwrap().is_allowed()));
    let runs = server.stat("cmdstat_evalsha:calls=") - looks;
    assert!(runs < 1_000, "{runs} runs");
}
