//! Reads a Redis URL. No message here quotes it, because any part of a bad one may be a password.

use std::fmt;
use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, IntoConnectionInfo};

use super::Credentials;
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
    /// Another node of the same cluster, which leaves the host out, or gives `?`, when it does not
    /// know the name that clients reach it by.
    pub(super) fn cluster_peer(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp(own, _) if matches!(host, "" | "?") => Self::Tcp(own.clone(), port),
            _ => Self::Tcp(host.to_owned(), port),
        }
    }

    #[cfg(feature = "redis-tls")]
    pub(super) fn host(&self) -> Option<&str> {
        if let Self::Tcp(host, _) = self { Some(host) } else { None }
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
#[derive(Clone, Default)]
pub(super) struct Target {
    /// The server, or some nodes of a cluster, or the sentinels.
    pub(super) addresses: Vec<Address>,
    /// Whether the scheme says so. A cluster is also recognised without that.
    pub(super) is_cluster: bool,
    pub(super) tls: bool,
    /// Whether TLS trusts any certificate.
    pub(super) is_insecure: bool,
    pub(super) login: Option<Credentials>,
    pub(super) database: u32,
    pub(super) sentinel: Option<Sentinel>,
}

#[derive(Clone)]
pub(super) struct Sentinel {
    pub(super) service: String,
    pub(super) login: Option<Credentials>,
}

type Flaw = &'static str;

const OPTIONS: [&str; 7] =
    ["protocol", "ssl", "tls", "ssl_cert_reqs", "db", "sentinel_username", "sentinel_password"];
const UNKNOWN_OPTION: Flaw = "the only options are `ssl`, `tls`, `ssl_cert_reqs`, `protocol`, `db`, \
    `sentinel_username`, `sentinel_password` and `#insecure`; write a password as in \
    `redis://:password@host`, and a `?` in it as `%3F`";
const NOT_A_URL: Flaw = "it has `name=value` settings, as a connection string does; write \
    `redis://:password@host:port`, with `rediss` for TLS, and a `=` in the password as `%3D`";
const BAD_DATABASE: Flaw = "the path must end in a database number, or be left out";

impl Target {
    pub(super) fn parse(url: &str) -> Result<Self, Error> {
        read(url.trim()).map_err(|flaw| Error::config(format!("invalid Redis URL: {flaw}")))
    }

    /// Whether the addresses must be nodes of one cluster.
    pub(super) fn names_several_servers(&self) -> bool {
        self.sentinel.is_none()
            && self.addresses.iter().any(|address| *address != self.addresses[0])
    }

    fn apply(&mut self, options: &str) -> Result<(), Flaw> {
        let (mut sentinel_user, mut sentinel_password) = ("", "");
        for option in options.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').ok_or(UNKNOWN_OPTION)?;
            match (name.to_ascii_lowercase().as_str(), value.to_ascii_lowercase().as_str()) {
                // The store picks the protocol itself, and works alike in both.
                ("protocol", "2" | "3" | "resp2" | "resp3") => {}
                ("protocol", _) => return Err("`protocol` must be `resp2` or `resp3`"),
                ("ssl" | "tls", "true" | "1" | "yes") => self.tls = true,
                ("ssl" | "tls", "false" | "0" | "no") if !self.tls => {}
                ("ssl" | "tls", _) => {
                    return Err("`ssl` must be `true` or `false`, and agree with `rediss://`");
                }
                ("ssl_cert_reqs", "none" | "cert_none") => self.is_insecure = true,
                ("ssl_cert_reqs", "required" | "cert_required") => {}
                ("ssl_cert_reqs", _) => return Err("`ssl_cert_reqs` must be `required` or `none`"),
                ("db", _) if self.database == 0 => {
                    self.database = value.parse().map_err(|_| "`db` must be a database number")?
                }
                ("db", _) => return Err("the database is given twice"),
                ("sentinel_username" | "sentinel_password", _) if self.sentinel.is_none() => {
                    return Err("sentinel options need `redis+sentinel://`");
                }
                ("sentinel_username", _) => sentinel_user = value,
                ("sentinel_password", _) => sentinel_password = value,
                _ => return Err(UNKNOWN_OPTION),
            }
        }
        if let Some(sentinel) = &mut self.sentinel {
            sentinel.login = login(sentinel_user, sentinel_password)?;
        }
        match (self.tls, self.is_insecure) {
            (true, _) if !cfg!(feature = "redis-tls") => {
                Err("TLS needs this crate's `redis-tls` feature")
            }
            (false, true) => {
                Err("trusting any certificate means nothing without TLS; write `rediss://`")
            }
            _ => Ok(()),
        }
    }
}

fn read(url: &str) -> Result<Target, Flaw> {
    const SCHEMES: Flaw = "it must start with `redis://`, `rediss://`, `redis+cluster://`, \
                           `redis+sentinel://` or `unix://`";
    let no_scheme = if has_settings(url) { NOT_A_URL } else { SCHEMES };
    let (scheme, rest) = url.split_once("://").ok_or(no_scheme)?;
    let scheme = scheme.to_ascii_lowercase().replace("valkey", "redis");
    let (tls, kind) = match scheme.split_once(['+', '-']).unwrap_or((&scheme, "")) {
        ("unix", "") | ("redis", "unix") => return read_unix(rest),
        ("redis", kind @ ("" | "cluster" | "sentinel")) => (false, kind),
        ("rediss", kind @ ("" | "cluster" | "sentinel")) => (true, kind),
        _ => return Err(SCHEMES),
    };

    // Cut in this order, so that passwords may hold `@`, `/`, `#` and `?` unescaped.
    let (rest, is_insecure) =
        rest.strip_suffix("#insecure").map_or((rest, false), |rest| (rest, true));
    let (rest, options) = split_options(rest);
    let (credentials, place) = rest.rsplit_once('@').unwrap_or(("", rest));
    // In `host?password=a@b`, the `b` must not be taken for a host and then looked up as one.
    if credentials.split_once('?').is_some_and(|(_, query)| query.contains('='))
        || place.contains(['?', '#'])
    {
        return Err(UNKNOWN_OPTION);
    }
    if has_settings(rest) || place.contains('=') {
        return Err(NOT_A_URL);
    }
    if rest.contains("://") {
        return Err("it holds a second URL; list more nodes as in `redis://host1:7000,host2:7000`");
    }

    let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
    let mut path = path.split('/').filter(|segment| !segment.is_empty());
    let sentinel = (kind == "sentinel").then(|| read_service(path.next())).transpose()?;
    let database = path.next().map_or(Ok(0), str::parse).ok().filter(|_| path.next().is_none());

    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    if !user.is_empty() && !credentials.contains(':') {
        return Err("a lone word before `@` could be a user or a password; \
                    write `:password@` or `user:password@`");
    }
    let default_port = if sentinel.is_some() { SENTINEL_PORT } else { REDIS_PORT };
    let addresses = hosts.split(',').map(|host| read_host(host.trim(), default_port));
    let mut target = Target {
        database: database.ok_or(BAD_DATABASE)?,
        addresses: addresses.collect::<Result<_, _>>()?,
        is_cluster: kind == "cluster",
        tls,
        is_insecure,
        login: login(user, password)?,
        sentinel,
    };
    target.apply(options)?;
    Ok(target)
}

/// The options start at the first `?` that is followed by one of them.
fn split_options(text: &str) -> (&str, &str) {
    let starts_options = |after: &str| {
        let name = after.split_once('=').map(|(name, _)| name);
        after.is_empty()
            || OPTIONS.iter().any(|known| name.is_some_and(|name| name.eq_ignore_ascii_case(known)))
    };
    let mut splits = text.match_indices('?').map(|(at, _)| (&text[..at], &text[at + 1..]));
    splits.find(|(_, after)| starts_options(after)).unwrap_or((text, ""))
}

/// Whether a password is given as in `host:6380,password=..` or `host -a ..`. It may hold an `@`,
/// after which a part of it would pass for a host.
fn has_settings(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let names_secret = |setting: &str| {
        let name = setting.split_once('=').map_or("", |(name, _)| name.trim());
        name.ends_with("password") || ["pass", "passwd", "pwd", "auth", "token"].contains(&name)
    };
    let is_endpoint = |first: &str| {
        first
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    };
    text.split([',', ';', '&', ' ', '/']).skip(1).any(names_secret)
        || text
            .split_once([',', ';'])
            .is_some_and(|(first, rest)| is_endpoint(first) && rest.contains('='))
        || text.split_whitespace().any(|word| matches!(word, "-a" | "--pass"))
}

fn read_unix(rest: &str) -> Result<Target, Flaw> {
    const SHAPE: Flaw =
        "expected `unix:///path/to/socket`, with `db`, `user` and `pass` as options";
    let info = format!("unix://{rest}").into_connection_info().map_err(|_| SHAPE)?;
    let ConnectionAddr::Unix(path) = info.addr() else { return Err(SHAPE) };
    let text = path.to_string_lossy();
    if has_settings(&text) || text.split_once(':').is_some_and(|(_, after)| after.contains('@')) {
        return Err(SHAPE);
    }
    let settings = info.redis_settings();
    let login = settings.password().map(|password| Credentials {
        user: settings.username().map(String::from),
        password: password.into(),
    });
    let database = settings.db().try_into().map_err(|_| SHAPE)?;
    Ok(Target {
        addresses: vec![Address::Unix(path.clone())],
        login,
        database,
        ..Target::default()
    })
}

/// Whatever passes here is logged and looked up, so it must be a host and nothing else.
fn read_host(text: &str, default_port: u16) -> Result<Address, Flaw> {
    const SHAPE: Flaw = "expected a host and an optional port up to 65535, with IPv6 in brackets";
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => rest.split_once(']').filter(|(host, _)| host.parse::<Ipv6Addr>().is_ok()),
        None => Some(text.split_at(text.find(':').unwrap_or(text.len())))
            .filter(|(host, _)| is_name(host)),
    }
    .ok_or(SHAPE)?;
    let port = if port.is_empty() {
        Some(default_port)
    } else {
        port.strip_prefix(':').and_then(|port| port.parse().ok())
    };
    Ok(Address::Tcp(host.to_owned(), port.ok_or(SHAPE)?))
}

fn read_service(segment: Option<&str>) -> Result<Sentinel, Flaw> {
    let service = decode(segment.unwrap_or(""))?;
    if service.is_empty() || service.contains(|c: char| c.is_whitespace() || ",;&=".contains(c)) {
        return Err("the path must name the service, as in `/mymaster`");
    }
    Ok(Sentinel { service, login: None })
}

fn login(user: &str, password: &str) -> Result<Option<Credentials>, Flaw> {
    let user = (!user.is_empty()).then(|| decode(user)).transpose()?;
    let password = decode(password)?;
    Ok((user.is_some() || !password.is_empty()).then_some(Credentials { user, password }))
}

fn decode(text: &str) -> Result<String, Flaw> {
    let text = percent_decode_str(text).decode_utf8();
    text.map(String::from).map_err(|_| "a `%` escape is not UTF-8; write a plain `%` as `%25`")
}
