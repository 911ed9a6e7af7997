//! A rules file reads the same however it is written, and an error says what to change.
#![cfg(feature = "serde")]

mod support;

use support::SlowStore;
use tower_sliding_window::{MemoryStore, Rules, SlidingWindowLayer, key};

const TOML: &str = r#"
[client_ip]
trust_proxies = ["10.0.0.1/32", "::1/128"]
trust_hops = 1
trust_unix_socket = true
header = "x-real-ip"
ipv6_prefix = 64

[[limit]]
name = "api"
routes = ["POST /v1/{org}"]
except = ["/v1/health"]
key = ["header:x-api-key", "path:org"]
quota = "10/s, 1000/day"
plans = { pro = "100/s" }
cost = { "POST /v1/export" = 1000 }
refund = ["5xx", "404"]
dry_run = true
"#;

const YAML: &str = "
limit:
  - dry_run: yes
    routes: post  /v1/{org}
    except: /v1/health
    key: 'Header: X-Api-Key, PATH:{org}'
    quota: [10 per second, 1000-D]
    plans: { Pro: 100 rps }
    cost:
      Post /v1/export: 1_000
    refund: [5XX, 404]
    name: ' api '
client_ip:
  trust_proxies: 10.0.0.1, [::1]
  trust_hops: '1'
  trust_unix_socket: True
  header: X-Real-IP
  ipv6_prefix: 64
";

const JSON: &str = r#"{
    "client_ip": {
        "trust_proxies": ["10.0.0.1 / 32", " 0:0::1"], "trust_hops": 1.0, "trust_unix_socket": "true",
        "header": "X-REAL-IP", "ipv6_prefix": 64
    },
    "limit": {
        "name": "api", "routes": "POST /v1/{org}", "except": ["/v1/health"],
        "key": ["header:X-API-KEY", "path:org"], "quota": "10/s|1000/day", "plans": {"PRO": "100/s"},
        "cost": {"POST /v1/export": 1e3}, "refund": "500-599, 404", "dry_run": true
    }
}"#;

#[test]
fn every_format_and_spelling_gives_the_same_rules() {
    let expected = format!("{:?}", toml::from_str::<Rules>(TOML).unwrap());
    for part in [
        "10.0.0.1/32",
        "x-real-ip",
        "/v1/health",
        "x-api-key",
        "100/s",
        "500..=599",
        "dry_run: true",
    ] {
        assert!(expected.contains(part), "{part} is not in {expected}");
    }
    for line_end in ["\n", "\r\n"] {
        let [toml, yaml, json] = [TOML, YAML, JSON].map(|text| text.replace('\n', line_end));
        let read: [Rules; 3] = [
            toml::from_str(&toml).unwrap(),
            serde_saphyr::from_str(&yaml).unwrap(),
            serde_json::from_str(&json).unwrap(),
        ];
        read.iter().for_each(|rules| assert_eq!(format!("{rules:?}"), expected));
    }
}

fn error_in(text: &str) -> String {
    match toml::from_str::<Rules>(text) {
        Err(error) => error.message().to_owned(),
        Ok(rules) => {
            let rules = rules.with_key("account", key::Global).with_estimate("tokens", |_| 1);
            SlidingWindowLayer::from_rules(&rules, MemoryStore::new()).expect_err(text).to_string()
        }
    }
}

#[test]
fn an_error_names_the_limit_the_field_and_the_fix() {
    let too_many = format!("routes = {:?}", vec!["/"; 1_001]);
    let flaws = [
        ("qouta = '1/s'", "unknown field \"qouta\"; did you mean `quota`?"),
        ("dryRun = true", "did you mean `dry_run`?"),
        ("route = '/a'", "did you mean `routes`?"),
        ("burst = 5", "expected one of `name`, `routes`"),
        ("quota = '1/month'", "field `quota`: invalid quota \"1/month\": months and years vary"),
        (
            "quota = 100",
            "field `quota`: invalid quota \"100\": expected a count and a window, such as",
        ),
        ("quota = { count = 1 }", "field `quota`: expected one value, such as \"100/min\""),
        ("key = 'acount'", "field `key`: unknown key \"acount\", which the program has not given"),
        ("key = 'acount'", "did you mean `account`?"),
        ("key = ['ip', 'haeder:x-id']", "did you mean `header:x-id`?"),
        ("key = 'remote_address'", "expected one of `ip`, `global`"),
        ("key = 'header'", "field `key`: `header` needs a name; write `header:NAME`"),
        ("key = 'header:x id'", "field `key`: \"x id\" is not a valid header name"),
        ("key = []", "field `key`: it needs 1 to 8 parts"),
        ("key = 'path:id'", "field `key`: no route has the parameter `id`"),
        ("key = 'path:id'\nroutes = ['/{id}', '/a']", "field `key`: `/a` has no parameter `id`"),
        (
            "routes = '/users/:id'",
            "field `routes`: invalid route \"/users/:id\": write a parameter",
        ),
        ("routes = '/a,/b'", "field `routes`: \"/a,/b\" looks like several routes"),
        ("routes = []", "field `routes`: it is empty; leave it out"),
        (&too_many, "field `routes`: it has 1001 entries, and can have 1000"),
        ("except = 'health'", "field `except`: invalid route \"health\": the path must start with"),
        ("plans = { pro = 'fast' }", "field `plans`: plan \"pro\": invalid quota"),
        ("plans = { pro = '1/s', PRO = '2/s' }", "is given twice; keep one"),
        ("plans = ['pro']", "field `plans`: expected a table, such as"),
        ("cost = { '/a' = -1 }", "field `cost`: route \"/a\": \"-1\" is not a whole number"),
        ("cost = { '/{a}' = 1, '/{b}' = 2 }", "field `cost`: the route \"/{b}\" is given twice"),
        ("cost = 0.5", "field `cost`: \"0.5\" is not a whole number"),
        ("refund = 'ok'", "field `refund`: \"ok\" is not a status; write one such as \"2xx\""),
        ("refund = '504-500'", "is not a status"),
        ("refund = 600", "is not a status"),
        ("dry_run = 'maybe'", "field `dry_run`: expected true or false"),
    ];
    for (flaw, words) in flaws {
        let sound = ["key = 'ip'", "quota = '1/s'"];
        let rest = sound.iter().filter(|line| !flaw.starts_with(&line[..3]));
        let rest = rest.copied().collect::<Vec<_>>().join("\n");
        let error = error_in(&format!("[[limit]]\n{flaw}\n{rest}\nname = 'login'"));
        assert!(error.starts_with("limit \"login\"") && error.contains(words), "{flaw}: {error}");
    }
}

#[test]
fn an_exception_or_a_cost_that_leaves_nothing_to_limit_is_an_error() {
    let (never, outside) = ("field `except`: it covers all", "is outside the limit's `routes`");
    for (fields, flaw) in [
        ("routes = '/a'\nexcept = '/a'", Some(never)),
        ("routes = ['GET /a/{id}', '/a/b/']\nexcept = '/a/{*rest}'", Some(never)),
        (
            "routes = ['/v1/{id}.pdf', 'HEAD /%62']\nexcept = ['/v{n}/{file}', 'GET /b']",
            Some(never),
        ),
        ("except = ['/', '/{*all}']", Some(never)),
        ("except = '/{*all}'", None),
        ("routes = '/a'\nexcept = 'GET /a'", None),
        ("routes = ['/a', '/b']\nexcept = '/a'", None),
        ("routes = '/a/'\nexcept = '/a/{id}'", None),
        ("routes = '/a/{*rest}'\nexcept = ['/a/{b}', '/a/{b}/{c}']", None),
        ("routes = '/a/{id}'\nexcept = ['/a/7', '/a/{id}.pdf']", None),
        ("routes = '/v1/{*rest}'\ncost = { '/export' = 9 }", Some(outside)),
        ("routes = 'GET /a'\ncost = { 'POST /a' = 9 }", Some(outside)),
        ("routes = '/{id}.pdf'\ncost = { '/{id}.csv' = 9 }", Some(outside)),
        ("routes = '/a/{id}'\ncost = { '/a/7/b' = 9 }", Some(outside)),
        ("except = '/a/{*rest}'\ncost = { '/a/b' = 9 }", Some("is left out by `/a/{*rest}`")),
        ("routes = '/v1/{*rest}'\ncost = { 'POST /{v}/export' = 9 }", None),
        ("routes = 'GET /a/{id}'\ncost = { 'HEAD /{*all}' = 9, '/a/7/' = 2 }", None),
        ("routes = '/x{id}'\ncost = { '/{id}.csv' = 9 }", None),
    ] {
        let error = toml::from_str::<Rules>(&limit("a", fields)).err().map(|it| it.to_string());
        match (flaw, error) {
            (Some(flaw), Some(error)) => assert!(error.contains(flaw), "{fields}: {error}"),
            (flaw, error) => assert_eq!(error.as_deref(), flaw, "{fields}"),
        }
    }
}

/// A limit with `name` and `more`.
fn limit(name: impl std::fmt::Display, more: &str) -> String {
    format!("[[limit]]\nname = '{name}'\nkey = 'ip'\nquota = '1/s'\n{more}\n")
}

#[test]
fn what_is_wrong_with_the_whole_is_named_too() {
    let many = |count, more: &str| (0..count).map(|at| limit(at, more)).collect::<String>();
    let client_ip = |line| format!("limit = []\n[client_ip]\n{line}");
    let flaws = [
        (String::new(), "the rules have no `limit`"),
        ("[[limits]]".into(), "unknown field \"limits\"; did you mean `limit`?"),
        ("limit = ['a']".into(), "limit number 1: expected a table"),
        (limit("a", "") + "[[limit]]\nkey = 'ip'", "limit number 2, field `name`: it is missing"),
        (limit("é", ""), "limit number 1, field `name`: the limiter name \"é\" is not printable"),
        (
            "[[limit]]\nname = 'a'\nquota = '1/s'".into(),
            "\"a\", field `key`: it is missing; add one",
        ),
        (
            limit("a", "") + &limit("b", "") + &limit("A", ""),
            "\"A\", field `name`: it is repeated, in limits number 1 and 3",
        ),
        (limit("tokens", "cost = 2"), "field `cost`: the program estimates"),
        (many(33, ""), "limit \"32\", field `routes`: it shares requests with 32 other limits"),
        (
            many(32, "routes = '/{*all}'") + &limit("x", "routes = 'PUT /a/{b}'"),
            "limit \"x\", field `routes`",
        ),
        (many(10_001, ""), "10001 limits, and can have 10000"),
        (
            client_ip("trust_proxy = '::1'"),
            "`client_ip`: unknown field \"trust_proxy\"; did you mean",
        ),
        (
            client_ip("trust_proxies = '10.0.0.0/33'"),
            "field `trust_proxies`: \"10.0.0.0/33\" is not a range or an address; write",
        ),
        (
            client_ip("trust_hops = 33"),
            "field `trust_hops`: \"33\" is not a whole number from 0 to 32",
        ),
        (client_ip("ipv6_prefix = 129"), "from 0 to 128"),
        (client_ip("header = 'a b'"), "field `header`: \"a b\" is not a valid header name"),
    ];
    for (text, words) in flaws {
        let error = error_in(&text);
        assert!(error.contains(words), "{words}: {error}");
    }
    let apart = many(32, "except = '/a'") + &limit("x", "routes = '/a'");
    assert_eq!(toml::from_str::<Rules>(&apart).unwrap().names().len(), 33);

    let twice = r#"{"limit": [{"name": "a", "key": "ip", "quota": "1/s", "quota": "2/s"}]}"#;
    let error = serde_json::from_str::<Rules>(twice).unwrap_err().to_string();
    assert!(error.contains("limit \"a\", field `quota`: it is given twice"), "{error}");
    let yaml = |line| {
        serde_saphyr::from_str::<Rules>(&format!(
            "limit:\n- name: a\n  key: ip\n  quota: 1/s\n  {line}"
        ))
    };
    assert!(yaml("routes:").unwrap_err().to_string().contains("field `routes`: it is empty"));
    let plans = format!("{:?}", yaml("except:\n  plans: { off: 1/s, 1.10: 2/s }").unwrap());
    assert!(plans.contains("\"off\"") && plans.contains("\"1.10\""), "{plans}");
    assert!(serde_saphyr::from_str::<Rules>("# nothing yet\n").is_err());

    let banning = toml::from_str(&limit("a", "plans = { pro = '1/s, ban 1h' }")).unwrap();
    let error = SlidingWindowLayer::from_rules(&banning, SlowStore::default()).unwrap_err();
    assert!(error.to_string().contains("field `plans`: the store cannot hold bans"), "{error}");
}
