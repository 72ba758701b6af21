//! What is measured. A new row needs only an entry in [`ROWS`] and the calls that it makes.

use prost::Message;
use retcd_formats::etcdserverpb::{PutRequest, RangeRequest};

const KEY_BYTES: usize = 64;
const VALUE_BYTES: usize = 256;
const KEYS_WRITTEN: usize = 100_000;
const KEYS_READ: usize = 10_000;

pub struct Row {
    pub name: &'static str,
    /// They share the server's core, and the connections are spread over them.
    pub members: usize,
    pub connections: usize,
    /// On each connection.
    pub in_flight: usize,
    /// Made once each, before the measurement.
    pub prepare: Option<fn() -> Calls>,
    /// Made in order, over and over.
    pub calls: fn() -> Calls,
}

const PUT: Row = Row {
    name: "put",
    members: 1,
    connections: 100,
    in_flight: 10,
    prepare: None,
    calls: || puts(KEYS_WRITTEN),
};
const GET: Row = Row { name: "get", prepare: Some(|| puts(KEYS_READ)), calls: || gets(false), ..PUT };

pub const ROWS: &[Row] = &[
    PUT,
    GET,
    Row { name: "serializable-get", calls: || gets(true), ..GET },
    Row { name: "lone-put", connections: 1, in_flight: 1, ..PUT },
    Row { name: "cluster-put", members: 3, ..PUT },
    Row { name: "cluster-get", members: 3, ..GET },
];

/// Requests to one unary method, encoded ahead of time.
pub struct Calls {
    pub path: &'static str,
    /// Each with gRPC's five-byte prefix.
    pub bodies: Vec<Vec<u8>>,
    /// A shorter answer, such as that for a missing key, fails the run.
    pub answer_bytes_min: usize,
}

pub fn puts(count: usize) -> Calls {
    let mut rng = fastrand::Rng::with_seed(1);
    let put = |key: String| {
        let value: Vec<u8> = (0..VALUE_BYTES).map(|_| rng.u8(..)).collect();
        body(&PutRequest { key: key.into(), value: value.into(), ..Default::default() })
    };
    Calls {
        path: "/etcdserverpb.KV/Put",
        bodies: shuffled_keys(count, 2).map(put).collect(),
        answer_bytes_min: 8,
    }
}

fn gets(serializable: bool) -> Calls {
    let get = |key: String| body(&RangeRequest { key: key.into(), serializable, ..Default::default() });
    let bodies = shuffled_keys(KEYS_READ, 3).map(get).collect();
    Calls { path: "/etcdserverpb.KV/Range", bodies, answer_bytes_min: KEY_BYTES + VALUE_BYTES }
}

/// A shared prefix and then a name that looks random, as Kubernetes has them.
fn shuffled_keys(count: usize, order_seed: u64) -> impl Iterator<Item = String> {
    let mut numbers: Vec<u64> = (0..count as u64).collect();
    fastrand::Rng::with_seed(order_seed).shuffle(&mut numbers);
    numbers.into_iter().map(|number| {
        let mut rng = fastrand::Rng::with_seed(number);
        "/registry/pods/default/"
            .chars()
            .chain(std::iter::repeat_with(|| rng.lowercase()))
            .take(KEY_BYTES)
            .collect()
    })
}

fn body(message: &impl Message) -> Vec<u8> {
    [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat()
}
