//! Whatever is pasted as the URL, no password goes into a message or is taken for a host.

use tower_sliding_window::{ErrorKind, RedisStore};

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
        ("redis://host:6380,password=s3cret=,ssl=True", "`redis://:password@host:port`"),
        ("host:6380,password=s3cret=,ssl=True", "`redis://:password@host:port`"),
        ("redis://host:6380,password=p@s3cret", "`redis://:password@host:port`"),
        ("redis://host:6380,secret=p@s3cret", "`redis://:password@host:port`"),
        ("redis://host:6380; PWD = p@s3cret", "`redis://:password@host:port`"),
        ("redis://host:6379 -a p@s3cret", "`redis://:password@host:port`"),
        ("redis://host:6379/0&password=p@s3cret", "`redis://:password@host:port`"),
        ("redis://host,password=s3cret", "`redis://:password@host:port`"),
        ("redis://user%3As3cret%40host", "expected a host"),
        ("redis://:s3cret@a,redis://:s3cret@b", "a second URL"),
        ("redis://host?ssl=s3cret", "`true` or `false`"),
        ("rediss://host?ssl=false", "agree with `rediss://`"),
        ("redis://host?protocol=3&password=p@s3cret", "the only options"),
        ("redis://host#s3cret", "the only options"),
        ("redis://host#insecure", "write `rediss://`"),
        ("redis://host/1?db=2", "given twice"),
        ("redis+sentinel://host/shop,s3cret", "name the service"),
        ("unix:///redis.sock,password=s3cret", "unix:///path"),
        ("unix:///user:s3cret@/redis.sock", "unix:///path"),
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

#[test]
fn no_part_of_an_odd_password_becomes_a_host() {
    let forms = [
        "redis://:PW@host",
        "redis://user:PW@host:6380/1?protocol=3",
        "redis://host:6380,password=PW,ssl=True",
        "redis://host:6380,ssl=True,abortConnect=False,password=PW",
        "redis://host:6380;Password=PW",
        "redis://host:6380?password=PW",
        "redis://host:6380/0?protocol=3&pass=PW",
        "redis+sentinel://:PW@host/shop?sentinel_password=PW",
        "redis+sentinel://host/shop?password=PW",
        "unix:///redis.sock?pass=PW",
        "unix:///redis.sock&pass=PW",
        "redis-cli -u redis://:PW@host",
    ];
    let (mut rng, mut opened) = (fastrand::Rng::with_seed(1), 0);
    for form in forms.iter().cycle().take(20_000) {
        let mut odd = || char::from(rng.choice(*b"@@@:/?#,;=&%+ .").unwrap());
        let url = form.replace("PW", &format!("s3cret{}s3cret{}s3cret", odd(), odd()));
        let store = RedisStore::open(&url);
        assert!(!format!("{store:?}").contains("s3cret"), "{url}: {store:?}");
        opened += usize::from(store.is_ok());
    }
    assert!(opened > 4_000, "{opened}");
}

#[cfg(not(feature = "redis-tls"))]
#[test]
fn tls_without_its_feature_says_so() {
    assert!(RedisStore::open("rediss://localhost").unwrap_err().to_string().contains("redis-tls"));
}
