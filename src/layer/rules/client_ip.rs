//! The file's `client_ip` table.

use std::net::IpAddr;

use ipnet::IpNet;

use super::fields::Fields;
use super::value::{Flaw, Value};
use crate::key::{ClientIp, header_name};

const FIELDS: [&str; 5] =
    ["trust_proxies", "trust_hops", "trust_unix_socket", "header", "ipv6_prefix"];
const RANGE: &str = r#""10.0.0.0/8" or "10.0.0.1""#;

pub(super) fn read(table: &Value) -> Result<ClientIp, Flaw> {
    let fields = Fields::of(table, "`client_ip`".into(), &FIELDS)?;
    let ranges = |value: &Value| value.words(RANGE)?.into_iter().map(range).collect();
    let header =
        |value: &Value| header_name(value.text(r#""X-Real-IP""#)?).map_err(|it| it.to_string());

    let proxies: Vec<_> = fields.optional("trust_proxies", ranges)?.unwrap_or_default();
    let hops = fields.optional("trust_hops", |hops| hops.number(ClientIp::MAX_HOPS as u64))?;
    let mut client_ip =
        ClientIp::new().trust_proxies(proxies).trust_hops(hops.unwrap_or(0) as usize);
    if fields.optional("trust_unix_socket", Value::boolean)? == Some(true) {
        client_ip = client_ip.trust_unix_socket();
    }
    if let Some(name) = fields.optional("header", header)? {
        client_ip = client_ip.header(name);
    }
    if let Some(bits) = fields.optional("ipv6_prefix", |bits| bits.number(128))? {
        client_ip = client_ip.ipv6_prefix(bits as u8);
    }
    Ok(client_ip)
}

fn range(text: &str) -> Result<IpNet, Flaw> {
    let plain = text.replace(['[', ']'], "").replace(" /", "/").replace("/ ", "/");
    let range = plain.parse().or_else(|_| plain.parse::<IpAddr>().map(IpNet::from));
    range.map_err(|_| format!("{text:?} is not a range or an address; write one such as {RANGE}"))
}
