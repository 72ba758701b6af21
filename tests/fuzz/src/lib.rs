//! A fuzz target for each parser. Internal to retcd.
//!
//! A target takes any bytes, and panics if the parser does, or if what it has accepted does not survive
//! being written and read again. `cargo test` gives each some random mutations of its samples;
//! `tests/fuzz/run` gives them to libFuzzer.
//!
//! ```
//! for target in retcd_fuzz::TARGETS {
//!     assert!((target.samples)().iter().all(|sample| (target.accepts)(sample)), "{}", target.name);
//! }
//! ```

pub mod requests;

mod apply;
mod authority;
mod certificate;
mod chain;
mod checksums;
mod files;
mod network;
mod text;
mod txn_size;
mod wire;

pub use self::apply::apply_log;

pub struct FuzzTarget {
    pub name: &'static str,
    /// Inputs that are accepted.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Runs the parser on an input, and returns whether it was accepted. It panics if a property is broken.
    pub accepts: fn(&[u8]) -> bool,
}

pub const TARGETS: [FuzzTarget; 17] = [
    files::PAGES,
    checksums::PAGE_CHECKSUMS,
    files::FRAMES,
    files::SNAP,
    files::V2_STORE,
    wire::PEER,
    wire::GATEWAY,
    network::HELLO,
    network::HEADERS,
    authority::AUTHORITY,
    certificate::CERTIFICATE,
    chain::CHAIN,
    text::CONFIG,
    text::TXN,
    apply::APPLY,
    apply::PAYLOAD,
    txn_size::TXN_SIZE,
];

fn samples_of(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().to_vec()).collect()
}
