//! What is stored: key names, values from earlier releases, and values that are not ours.

use std::net::IpAddr;

use futures_util::future::join_all;
use tower_sliding_window::{Error, ErrorKind, Key, Limiter, RedisStore, key};

use crate::servers::{Server, charged_apart, limiter, strict};
use crate::support::{Clock, quota, secs};

/// Each line is a key's name and its elements in hex. In format 2, one element alone is a string.
/// Never change these files: add one for a new format.
const SAMPLES: [&str; 2] = [include_str!("sample-v1.txt"), include_str!("sample-v2.txt")];
const SAMPLE_START: u64 = 1_800_000_000;

/// For each sample log: its key, its quota, and the costs admitted at 0 s, 1 s and so on.
fn sample_logs(format: usize) -> Vec<(Key, &'static str, Vec<u64>)> {
    let address = |text: &str| Key::from(text.parse::<IpAddr>().unwrap());
    let mut logs = vec![
        ("user-7".into(), "3/hour", vec![1, 1, 1]),
        ("a key that is too long to be held by value".into(), "10/hour", vec![1, 1, 7, 1]),
        (7.into(), "150/hour", vec![1; 150]),
        (address("192.0.2.1"), "5/s, 60/hour @ 10m", vec![2; 30]),
        (address("2001:db8::1"), "1/hour", vec![1]),
        (("a", 1).into(), "1/hour", vec![1]),
        (key::Global.into(), "1/hour", vec![1]),
    ];
    if format > 1 {
        logs.push((8.into(), "300/hour", vec![1; 300]));
        logs.push((9.into(), "900/hour", vec![3; 300]));
    }
    logs
}

fn sample_limiter(server: &Server, clock: &Clock, text: &str) -> Limiter {
    let store = strict(&server.url()).clock(clock.reader());
    Limiter::with_store("api GET /users/{id}", quota(text), store)
}

#[tokio::test]
async fn logs_stored_in_each_format_open_whole() {
    for (format, sample) in (1..).zip(SAMPLES) {
        let (server, clock) = (Server::start("").await, Clock::default());
        for (name, elements) in sample.lines().map(|line| line.split_once(' ').unwrap()) {
            let command = if format > 1 && !elements.contains(' ') { "SET" } else { "RPUSH" };
            for hex in elements.split(' ') {
                let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
                let element: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
                redis::cmd(command).arg(name).arg(element).exec(&mut server.admin()).unwrap();
            }
        }
        for (key, text, costs) in sample_logs(format) {
            let limiter = sample_limiter(&server, &clock, text);
            clock.set(secs(SAMPLE_START + 400));
            assert_eq!(limiter.usage(key).await.unwrap().used(), costs.iter().sum::<u64>());
            assert_eq!(limiter.check(key).await.unwrap().retry_after(), Some(secs(3_200)));
            clock.set(secs(SAMPLE_START + 3_600));
            assert_eq!(limiter.check(key).await.unwrap().remaining(), costs[0] - 1);
        }
    }
}

#[tokio::test]
#[ignore = "prints the sample for a new format"]
async fn print_sample() {
    let (server, clock) = (Server::start("").await, Clock::default());
    for (key, text, costs) in sample_logs(SAMPLES.len()) {
        let limiter = sample_limiter(&server, &clock, text);
        for (cost, second) in costs.into_iter().zip(SAMPLE_START..) {
            clock.set(secs(second));
            assert!(limiter.check_n(key, cost).await.unwrap().is_allowed());
        }
    }
    for name in server.keys() {
        let hex = |element: &Vec<u8>| element.iter().map(|byte| format!("{byte:02x}")).collect();
        let elements: Vec<String> = server.stored(&name).iter().map(hex).collect();
        println!("{name} {}", elements.join(" "));
    }
}

#[tokio::test]
async fn names_have_the_prefix_and_the_version_but_no_key_text() {
    let server = Server::start("").await;
    let store = strict(&server.url()).prefix("shop:");
    let _ = Limiter::with_store("a:{b} *", quota("1/min"), store).check("s3cret").await.unwrap();
    let name = server.keys().remove(0);
    let digest = name.strip_prefix("shop:v1:a%3A%7Bb%7D%20%2A:").unwrap();
    assert!(digest.len() == 32 && digest.bytes().all(|byte| byte.is_ascii_hexdigit()));
    assert!(!String::from_utf8_lossy(&server.stored(&name).concat()).contains("s3cret"));
}

/// A command that rewrites the string at `@`, which the Lua knows as `V`.
fn rewrite_string(lua: &str) -> String {
    format!("EVAL redis.call('SET',KEYS[1],{lua}) 1 @").replace("V:", "redis.call('GET',KEYS[1]):")
}

/// The same for an element of a list.
fn rewrite_element(index: i64, lua: &str) -> String {
    let element = format!("redis.call('LINDEX',KEYS[1],{index}):");
    format!("EVAL redis.call('LSET',KEYS[1],{index},{lua}) 1 @").replace("V:", &element)
}

/// Runs `damage` on a log of `entries`, and returns the error of a check that needs its first page.
async fn error_after(server: &Server, entries: u64, damage: &str) -> Error {
    let clock = Clock::default();
    let store = RedisStore::open(server.url()).unwrap().timeout(secs(20)).clock(clock.reader());
    let limiter = limiter("999/hour", store);
    server.run("FLUSHALL");
    for second in 0..entries {
        clock.set(secs(second));
        let _ = limiter.check(0).await.unwrap();
    }
    server.run(&damage.replace('@', &server.keys()[0]));
    clock.set(secs(3_600));

    let answers = join_all([1, 0, 0, 0, 0, 2].map(|key| limiter.check(key))).await;
    assert!([0, 5].iter().all(|&at| answers[at].as_ref().is_ok_and(|it| !it.is_local())));
    assert!(answers[1..5].iter().all(Result::is_err), "{damage}");
    limiter.reset(0).await.unwrap();
    assert_eq!(limiter.check(0).await.unwrap().remaining(), 998);
    answers[1].clone().unwrap_err()
}

#[tokio::test]
async fn a_foreign_or_damaged_value_fails_that_key_alone() {
    let server = Server::start("").await;
    let of_header = ["'xyz'..V:sub(4)", "V:sub(1,20)..'zz'..V:sub(23)", "V:sub(1,29)..V:sub(31)"];
    let of_string = ["SET @ 17".to_owned(), format!("SET @ {}", "x".repeat(99))];
    let of_string = of_string.into_iter().chain(of_header.map(rewrite_string));
    let of_list = [
        "EVAL redis.call('DEL',KEYS[1])redis.call('HSET',KEYS[1],1,1) 1 @".to_owned(),
        "RPUSH @ x".to_owned(),
        "RPUSH @ sw1".to_owned(),
        format!("RPUSH @ {}", "x".repeat(199)),
        format!("RPUSH @ sw1{}", "x".repeat(99)),
        "RPOP @".to_owned(),
        "LPOP @".to_owned(),
        "LSET @ 0 short".to_owned(),
        format!("LSET @ 0 {}", "z".repeat(151)),
        rewrite_element(-1, "V:sub(1,-2)"),
    ];
    let of_list = of_list.into_iter().chain(of_header.map(|lua| rewrite_element(-1, lua)));
    for (entries, damage) in of_string.map(|it| (20, it)).chain(of_list.map(|it| (300, it))) {
        let error = error_after(&server, entries, &damage).await;
        assert_eq!(error.kind(), ErrorKind::StoreDamaged, "{error}");
        assert!(error.to_string().contains("foreign or damaged"));
    }
}

#[tokio::test]
async fn a_value_from_a_later_format_says_so() {
    let server = Server::start("").await;
    let later = "'sw3'..V:sub(4)";
    for (entries, damage) in
        [(1, "SET @ sw3".into()), (20, rewrite_string(later)), (300, rewrite_element(-1, later))]
    {
        let error = error_after(&server, entries, &damage).await;
        assert_eq!(error.kind(), ErrorKind::StoreDamaged);
        assert!(error.to_string().contains("format 3, which a later release wrote"), "{error}");
    }
}

#[tokio::test]
async fn notes_that_a_later_release_puts_in_the_header_are_kept() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let limiter = limiter("999/hour", strict(&server.url()).clock(clock.reader()));
    let _ = limiter.check(0).await.unwrap();
    let name = server.keys().remove(0);
    // 15 bytes that the format knows, and a note. The header's length and checksum grow by 21.
    let mut value = server.stored(&name).remove(0);
    let checksum = (u32::from(u16::from_le_bytes([value[26], value[27]])) + 21) % 65_521;
    value[7] = 21;
    value.splice(26..28, [&checksum.to_le_bytes()[..2], &[0; 15], b"a note"].concat());
    redis::cmd("SET").arg(&name).arg(value).exec(&mut server.admin()).unwrap();

    // It grows long, gets costs and a shorter quota, and becomes short again.
    for (second, text, calls) in [(1, "999/hour", 300), (2, "999/min", 10), (3_601, "999/hour", 1)]
    {
        clock.set(secs(second));
        limiter.set_quota(quota(text));
        charged_apart(&limiter, 0.into(), calls, 2).await;
        assert_eq!(server.stored(&name).pop().unwrap()[43..49], *b"a note");
    }
    assert_eq!(limiter.usage(0).await.unwrap().used(), 22);
}

#[tokio::test]
async fn a_refund_does_not_carry_a_damaged_page_into_the_state() {
    let server = Server::start("").await;
    let limiter = limiter("999/min", strict(&server.url()));
    let first = limiter.charge("key", 1).await.unwrap();
    charged_apart(&limiter, "key".into(), 300, 1).await;
    server.run(&format!("LSET {} 0 {}", server.keys()[0], "z".repeat(112)));
    assert_eq!(first.refund().await.unwrap_err().kind(), ErrorKind::StoreDamaged);
}
