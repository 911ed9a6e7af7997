//! What is stored: key names, values from earlier releases, and values that are not ours.

use std::net::IpAddr;

use futures_util::future::join_all;
use redis::Commands;
use tower_sliding_window::{ErrorKind, Key, Limiter, RedisStore, key};

use crate::servers::{Server, limiter, strict};
use crate::support::{Clock, quota, secs};

/// A key's name and its elements in hex. Never change this file: add one for a new format.
const SAMPLE_V1: &str = include_str!("sample-v1.txt");
const SAMPLE_START: u64 = 1_800_000_000;

/// For each sample log: its key, its quota, and the costs admitted at 0 s, 1 s and so on.
fn sample_logs() -> Vec<(Key, &'static str, Vec<u64>)> {
    let address = |text: &str| Key::from(text.parse::<IpAddr>().unwrap());
    vec![
        ("user-7".into(), "3/hour", vec![1, 1, 1]),
        ("a key that is too long to be held by value".into(), "10/hour", vec![1, 1, 7, 1]),
        (7.into(), "150/hour", vec![1; 150]),
        (address("192.0.2.1"), "5/s, 60/hour @ 10m", vec![2; 30]),
        (address("2001:db8::1"), "1/hour", vec![1]),
        (("a", 1).into(), "1/hour", vec![1]),
        (key::Global.into(), "1/hour", vec![1]),
    ]
}

fn sample_limiter(server: &Server, clock: &Clock, text: &str) -> Limiter {
    let store = strict(&server.url()).clock(clock.reader());
    Limiter::with_store("api GET /users/{id}", quota(text), store)
}

fn elements(server: &Server, name: &str) -> Vec<Vec<u8>> {
    server.query(&format!("LRANGE {name} 0 -1"))
}

#[tokio::test]
async fn logs_stored_in_format_1_open_whole() {
    let (server, clock) = (Server::start("").await, Clock::default());
    for (name, elements) in SAMPLE_V1.lines().map(|line| line.split_once(' ').unwrap()) {
        for hex in elements.split(' ') {
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let element: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
            let () = server.admin().rpush(name, element).unwrap();
        }
    }
    for (key, text, costs) in sample_logs() {
        let limiter = sample_limiter(&server, &clock, text);
        clock.set(secs(SAMPLE_START + 200));
        assert_eq!(limiter.usage(key).await.unwrap().used(), costs.iter().sum::<u64>());
        assert_eq!(limiter.check(key).await.unwrap().retry_after(), Some(secs(3_400)));
        clock.set(secs(SAMPLE_START + 3_600));
        assert_eq!(limiter.check(key).await.unwrap().remaining(), costs[0] - 1);
    }
}

#[tokio::test]
#[ignore = "prints the sample for a new format"]
async fn print_sample() {
    let (server, clock) = (Server::start("").await, Clock::default());
    for (key, text, costs) in sample_logs() {
        let limiter = sample_limiter(&server, &clock, text);
        for (cost, second) in costs.into_iter().zip(SAMPLE_START..) {
            clock.set(secs(second));
            assert!(limiter.check_n(key, cost).await.unwrap().is_allowed());
        }
    }
    for name in server.keys() {
        let hex = |element: &Vec<u8>| element.iter().map(|byte| format!("{byte:02x}")).collect();
        let elements: Vec<String> = elements(&server, &name).iter().map(hex).collect();
        println!("{name} {}", elements.join(" "));
    }
}

#[tokio::test]
async fn names_have_the_prefix_and_the_version_but_no_key_text() {
    let server = Server::start("").await;
    let store = strict(&server.url()).prefix("shop:");
    Limiter::with_store("a:{b} *", quota("1/min"), store).check("s3cret").await.unwrap();
    let name = server.keys().remove(0);
    let digest = name.strip_prefix("shop:v1:a%3A%7Bb%7D%20%2A:").unwrap();
    assert!(digest.len() == 32 && digest.bytes().all(|byte| byte.is_ascii_hexdigit()));
    assert!(!String::from_utf8_lossy(&elements(&server, &name).concat()).contains("s3cret"));
}

#[tokio::test]
async fn a_foreign_or_damaged_value_fails_that_key_alone() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let store = RedisStore::open(server.url()).unwrap().timeout(secs(20)).clock(clock.reader());
    let limiter = limiter("99/min", store);
    let rewrite = |lua: &str| {
        format!("EVAL redis.call('LSET',KEYS[1],-1,{lua}) 1 @")
            .replace("LAST", "redis.call('LINDEX',KEYS[1],-1)")
    };
    let damages = [
        "SET @ 17".to_owned(),
        "RPUSH @ x".to_owned(),
        format!("RPUSH @ {}", "x".repeat(99)),
        "RPOP @".to_owned(),
        "LPOP @".to_owned(),
        "LSET @ 0 short".to_owned(),
        format!("LSET @ 0 {}", "z".repeat(112)),
        rewrite("LAST:sub(1,-2)"),
        rewrite("'xyz'..LAST:sub(4)"),
        rewrite("LAST:sub(1,20)..'zz'..LAST:sub(23)"),
    ];
    for damage in damages {
        server.run("FLUSHALL");
        for second in 0..20 {
            clock.set(secs(second));
            limiter.check(0).await.unwrap();
        }
        server.run(&damage.replace('@', &server.keys()[0]));
        // An entry expires, so the check has to look at the first page.
        clock.set(secs(60));

        let answers = join_all([1, 0, 0, 0, 0, 2].map(|key| limiter.check(key))).await;
        let error = answers[1].as_ref().expect_err(&damage);
        assert_eq!(error.kind(), ErrorKind::StoreDamaged, "{error}");
        assert!(error.to_string().contains("foreign or damaged"));
        assert!([0, 5].iter().all(|&at| answers[at].as_ref().is_ok_and(|it| !it.is_local())));

        limiter.reset(0).await.unwrap();
        assert_eq!(limiter.check(0).await.unwrap().remaining(), 98);
    }
}

#[tokio::test]
async fn a_refund_does_not_carry_a_damaged_time_into_the_header() {
    let server = Server::start("").await;
    let limiter = limiter("99/min", strict(&server.url()));
    let first = limiter.charge("key", 1).await.unwrap();
    join_all((0..20).map(|_| limiter.check("key"))).await;
    server.run(&format!("LSET {} 0 {}", server.keys()[0], "z".repeat(112)));
    assert_eq!(first.refund().await.unwrap_err().kind(), ErrorKind::StoreDamaged);
}

#[tokio::test]
async fn a_long_log_gives_its_memory_back_and_counter_mode_stays_small() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let limiter = limiter("2000/min", strict(&server.url()).clock(clock.reader()));
    let bytes = || elements(&server, &server.keys()[0]).concat().len();
    join_all((0..1_000).map(|_| limiter.check("key"))).await;
    assert_eq!(bytes(), 43 + 7 * 1_000);
    clock.set(secs(60));
    limiter.check("key").await.unwrap();
    assert_eq!(bytes(), 43 + 7);

    limiter.set_quota(quota("5/s, 99999/hour @ 1m"));
    for _ in 0..3_000 {
        clock.advance(secs(2));
        assert!(limiter.check("key").await.unwrap().is_allowed());
    }
    assert!(bytes() < 1_600, "{}", bytes());
}
