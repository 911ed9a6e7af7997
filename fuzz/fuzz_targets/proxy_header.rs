//! No header panics, and nothing that a client sends hides the entry that its proxy adds.
#![no_main]

use std::net::{IpAddr, SocketAddr};

use http::{HeaderValue, Request};
use tower_sliding_window::key::ClientIp;

fn client(name: &str, lines: &[&[u8]]) -> Option<IpAddr> {
    let mut request = Request::builder().extension(SocketAddr::from(([10, 0, 0, 1], 1)));
    for line in lines {
        request = request.header(name, HeaderValue::from_bytes(line).ok()?);
    }
    let extractor = ClientIp::new().trust_proxies(["10.0.0.0/8".parse().unwrap()]).header(name);
    Some(extractor.address(&request.body(()).unwrap().into_parts().0).unwrap())
}

libfuzzer_sys::fuzz_target!(|sent: &[u8]| {
    let syntaxes: [(&str, &[u8]); 3] = [
        ("x-forwarded-for", b"203.0.113.7"),
        ("forwarded", b"for=\"203.0.113.7:1\";proto=https"),
        ("cloudfront-viewer-address", b"203.0.113.7:1"),
    ];
    for (name, added) in syntaxes {
        if client(name, &[sent]).is_some() {
            let real = Some(IpAddr::from([203, 0, 113, 7]));
            assert_eq!(client(name, &[sent, added]), real);
            assert_eq!(client(name, &[&[sent, b", ", added].concat()]), real);
        }
    }
});
