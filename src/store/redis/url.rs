//! Reads a Redis URL. No message here quotes it, because any part of a bad one may be a password.

use std::fmt;

use http::uri::Authority;
use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};

use crate::Error;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// Where a server listens.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Address {
    Tcp(String, u16),
    Unix(std::path::PathBuf),
}

impl Address {
    /// Another node of the same cluster, which leaves the host out when it is this one's.
    pub(super) fn neighbor(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp(own, _) if host.is_empty() => Self::Tcp(own.clone(), port),
            _ => Self::Tcp(host.to_owned(), port),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// All that a URL says.
#[derive(Clone)]
pub(super) struct Target {
    /// The server, or some nodes of a cluster, or the sentinels.
    pub(super) addresses: Vec<Address>,
    pub(super) tls: bool,
    pub(super) login: RedisConnectionInfo,
    pub(super) sentinel: Option<Sentinel>,
}

#[derive(Clone)]
pub(super) struct Sentinel {
    pub(super) service: String,
    pub(super) login: RedisConnectionInfo,
}

type Flaw = &'static str;

impl Target {
    pub(super) fn parse(url: &str) -> Result<Self, Error> {
        read(url.trim()).map_err(|flaw| Error::config(format!("invalid Redis URL: {flaw}")))
    }
}

fn read(url: &str) -> Result<Target, Flaw> {
    const SCHEMES: Flaw = "it must start with `redis://`, `rediss://`, `redis+cluster://`, \
                           `redis+sentinel://` or `unix://`";
    let (scheme, rest) = url.split_once("://").ok_or(SCHEMES)?;
    let scheme = scheme.to_ascii_lowercase().replace("valkey", "redis");
    let (tls, kind) = match scheme.split_once(['+', '-']).unwrap_or((&scheme, "")) {
        ("unix", "") | ("redis", "unix") => return read_unix(rest),
        ("redis", kind @ ("" | "cluster" | "sentinel")) => (false, kind),
        ("rediss", kind @ ("" | "cluster" | "sentinel")) => (true, kind),
        _ => return Err(SCHEMES),
    };
    if tls && !cfg!(feature = "redis-tls") {
        return Err("`rediss://` needs this crate's `redis-tls` feature");
    }

    // Cut in this order, so that passwords may hold `@`, `/`, `#` and `?` unescaped.
    let (rest, sentinel_options) = rest.split_at(rest.find("?sentinel_").unwrap_or(rest.len()));
    let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    // In `host?password=a@b`, the `b` must not be taken for a host and then logged as one.
    let hides_option = credentials.split_once('?').is_some_and(|(_, query)| query.contains('='));
    if hides_option || rest.contains(['?', '#']) {
        return Err("the only options are `sentinel_username` and `sentinel_password`; \
                    write a `?` in a password as `%3F`");
    }
    let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
    let mut path = path.split('/').filter(|segment| !segment.is_empty());

    let sentinel = if kind == "sentinel" {
        let service = path.next().ok_or("the path must name the service, as in `/mymaster`")?;
        Some(Sentinel { service: decode(service)?, login: sentinel_login(sentinel_options)? })
    } else if sentinel_options.is_empty() {
        None
    } else {
        return Err("sentinel options need `redis+sentinel://`");
    };
    let database =
        path.next().map_or(Ok(0), str::parse::<u32>).ok().filter(|_| path.next().is_none());
    let database = database.ok_or("the path must end in a database number, or be left out")?;

    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    if !user.is_empty() && !credentials.contains(':') {
        return Err("a lone word before `@` could be a user or a password; \
                    write `:password@` or `user:password@`");
    }
    let default_port = if sentinel.is_some() { SENTINEL_PORT } else { REDIS_PORT };
    let addresses = hosts.split(',').map(|host| read_host(host.trim(), default_port));
    Ok(Target {
        addresses: addresses.collect::<Result<_, _>>()?,
        tls,
        login: login(user, password)?.set_db(database.into()),
        sentinel,
    })
}

fn read_unix(rest: &str) -> Result<Target, Flaw> {
    const SHAPE: Flaw =
        "expected `unix:///path/to/socket`, with `db`, `user` and `pass` as options";
    let info = format!("unix://{rest}").into_connection_info().map_err(|_| SHAPE)?;
    let ConnectionAddr::Unix(path) = info.addr() else { return Err(SHAPE) };
    let addresses = vec![Address::Unix(path.clone())];
    Ok(Target { addresses, tls: false, login: info.redis_settings().clone(), sentinel: None })
}

fn read_host(text: &str, default_port: u16) -> Result<Address, Flaw> {
    const SHAPE: Flaw = "expected a host and an optional port up to 65535, with IPv6 in brackets";
    let authority: Authority = text.parse().map_err(|_| SHAPE)?;
    let host = authority.host();
    let port = if host == text { Some(default_port) } else { authority.port_u16() };
    let port = port.filter(|_| !host.is_empty()).ok_or(SHAPE)?;
    Ok(Address::Tcp(host.trim_matches(['[', ']']).to_owned(), port))
}

fn sentinel_login(options: &str) -> Result<RedisConnectionInfo, Flaw> {
    let (mut user, mut password) = ("", "");
    for option in options.trim_start_matches('?').split('&').filter(|option| !option.is_empty()) {
        match option.split_once('=') {
            Some(("sentinel_username", value)) => user = value,
            Some(("sentinel_password", value)) => password = value,
            _ => return Err("the only options are `sentinel_username` and `sentinel_password`"),
        }
    }
    login(user, password)
}

fn login(user: &str, password: &str) -> Result<RedisConnectionInfo, Flaw> {
    let mut login = RedisConnectionInfo::default();
    if !user.is_empty() {
        login = login.set_username(decode(user)?);
    }
    // Without a password the client would not log in at all, and so not as this user.
    if !user.is_empty() || !password.is_empty() {
        login = login.set_password(decode(password)?);
    }
    Ok(login)
}

fn decode(text: &str) -> Result<String, Flaw> {
    let text = percent_decode_str(text).decode_utf8();
    text.map(String::from).map_err(|_| "a `%` escape is not UTF-8; write a plain `%` as `%25`")
}
