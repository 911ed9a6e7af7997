//! Reads the addresses that proxies append to a header, from the right.
//!
//! A client writes whatever it likes on the left, so this works on bytes and looks at nothing left
//! of the entry it needs.

use std::net::{IpAddr, Ipv6Addr};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

/// More proxies than any real path has.
pub(super) const MAX_HOPS: usize = 32;
/// A `Forwarded` element with two addresses and the longest host name takes under 450 bytes.
const MAX_ENTRY: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    /// `X-Forwarded-For`. A header that holds one address is a list of one.
    List,
    /// RFC 7239.
    Forwarded,
    /// CloudFront always adds a port, and does not bracket IPv6.
    CloudFront,
}

/// The addresses in the header `name`, nearest proxy first, up to the first unreadable entry.
pub(super) fn addresses<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = IpAddr> + use<'a> {
    let syntax = match name.as_str() {
        _ if name == FORWARDED => Syntax::Forwarded,
        "cloudfront-viewer-address" => Syntax::CloudFront,
        _ => Syntax::List,
    };
    let lines = headers.get_all(name).into_iter().rev();
    lines
        .flat_map(move |line| from_right(line.as_bytes(), b',', syntax == Syntax::Forwarded))
        // RFC 9110 has empty list elements ignored, up to a reasonable number.
        .take(2 * MAX_HOPS)
        .filter(|entry| *entry != Some(b""))
        .map_while(move |entry| match syntax {
            Syntax::List => node(entry?),
            Syntax::Forwarded => node(forwarded_for(entry?)?),
            Syntax::CloudFront => viewer_address(entry?),
        })
        .map(|address| address.to_canonical())
}

/// The trimmed pieces of `bytes`, last first. A piece that is too long or leaves a quote open is
/// `None`, and is the last.
fn from_right(bytes: &[u8], separator: u8, quoting: bool) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = Some(bytes);
    std::iter::from_fn(move || {
        let bytes = rest.take()?;
        let mut quoted = false;
        for at in (0..bytes.len()).rev().take(MAX_ENTRY + 1) {
            if bytes[at] == separator && !quoted {
                rest = Some(&bytes[..at]);
                return Some(Some(bytes[at + 1..].trim_ascii()));
            }
            // Coming from the right, a quote inside quotes is escaped or else is the opening one.
            if quoting && bytes[at] == b'"' && !(quoted && bytes[..at].ends_with(b"\\")) {
                quoted = !quoted;
            }
        }
        Some((bytes.len() <= MAX_ENTRY && !quoted).then(|| bytes.trim_ascii()))
    })
}

/// The value of an element's `for` parameter, if it has exactly one.
fn forwarded_for(element: &[u8]) -> Option<&[u8]> {
    let mut values = from_right(element, b';', true).flatten().filter_map(|pair| {
        let (name, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
        name.trim_ascii().eq_ignore_ascii_case(b"for").then(|| value[1..].trim_ascii())
    });
    values.next().filter(|_| values.next().is_none())
}

/// An address, with or without quotes, brackets, a zone or a port.
fn node(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?;
    let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text);
    if let Ok(address) = text.parse() {
        return Some(address);
    }
    if let Some(bracketed) = text.strip_prefix('[') {
        let (address, after) = bracketed.split_once(']')?;
        let is_whole = after.is_empty() || after.strip_prefix(':').is_some_and(is_port);
        return ipv6(address).filter(|_| is_whole);
    }
    ipv6(text).or_else(|| without_port(text))
}

fn viewer_address(entry: &[u8]) -> Option<IpAddr> {
    without_port(str::from_utf8(entry).ok()?).or_else(|| node(entry))
}

fn without_port(text: &str) -> Option<IpAddr> {
    let (address, port) = text.rsplit_once(':')?;
    address.parse().ok().filter(|_| is_port(port))
}

fn ipv6(text: &str) -> Option<IpAddr> {
    let address = text.split_once('%').map_or(text, |(address, _zone)| address);
    address.parse::<Ipv6Addr>().ok().map(IpAddr::V6)
}

/// RFC 7239 lets a proxy hide the port behind a name that starts with `_`.
fn is_port(text: &str) -> bool {
    text.parse::<u16>().is_ok() || text.starts_with('_')
}
