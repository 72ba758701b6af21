//! Targets for the small parsers around a request: a TLS hello, gRPC headers, and the settings for proxies.

use retcd_net::Proxies;

use crate::{FuzzTarget, samples_of};

pub const HELLO: FuzzTarget = FuzzTarget {
    name: "hello",
    samples: || vec![hello(1000), hello(9)],
    accepts: retcd_tls::hides_server_name,
};

/// A text is tried as `grpc-timeout`, and as each of the proxy variables.
pub const HEADERS: FuzzTarget = FuzzTarget {
    name: "headers",
    samples: || samples_of(&["100m", "99999999H"]),
    accepts: |bytes| {
        Proxies::from_variables(|_| Some(String::from_utf8_lossy(bytes).into_owned()));
        retcd_net::grpc::message_header(bytes);
        http::HeaderValue::from_bytes(bytes).is_ok_and(|timeout| retcd_net::grpc::deadline(&timeout).is_ok())
    },
};

/// A ClientHello for `member.1`, in records of at most this size.
fn hello(record_bytes: usize) -> Vec<u8> {
    let vector = |contents: &[u8]| [&(contents.len() as u16).to_be_bytes(), contents].concat();
    let names = vector(&[&[0], &vector(b"member.1")[..]].concat());
    let extensions = [&[0, 23, 0, 0, 0, 0], &vector(&names)[..]].concat();
    let body = [&[3, 3], &[7; 32][..], &[0], &vector(&[0x13, 1]), &[1, 0], &vector(&extensions)].concat();
    let message = [&[1, 0], &vector(&body)[..]].concat();
    message.chunks(record_bytes).flat_map(|part| [&[22, 3, 1], &vector(part)[..]].concat()).collect()
}
