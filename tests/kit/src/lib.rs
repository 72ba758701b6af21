//! What tests in every crate share: seeds, data dirs written by real etcd, the real programs and
//! ours, and a [`Member`] to run either as a server. Internal to retcd.
//!
//! ```
//! retcd_testkit::for_seeds(3, |rng| assert!(rng.u8(..10) < 10));
//! ```

mod damage;
mod dns;
mod fixture;
pub mod http;
mod member;
mod port;
mod programs;
mod seed;
#[cfg(feature = "tls")]
pub mod tls;
mod wait;

use std::path::{Path, PathBuf};

pub use dns::{Dns, DnsRecord};
pub use fixture::{FIXTURES, Fixture, tree_contents};
pub use member::Member;
pub use port::Port;
pub use programs::{Profile, command, program, program_in};
pub use seed::for_seeds;
pub use wait::{http_get, wait_at_most, wait_until};

/// The root of the checkout.
pub fn project_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the kit is two folders deep")
}

/// A real program put in place by `tests/peers/install`, such as `peer("3.7", "etcd")`.
///
/// Panics if it is missing: a test without its peer has not passed.
pub fn peer(version: &str, program: &str) -> PathBuf {
    let path = project_root().join("target/peers").join(version).join(program);
    assert!(path.is_file(), "{} is missing: run tests/peers/install", path.display());
    path
}

/// Makes a test of each function for each etcd version, named like `v3_5::function`. With `from 3.5:`
/// first, only for those that can share a cluster with retcd.
#[macro_export]
macro_rules! for_each_version {
    (from 3.5: $($test:ident),* $(,)?) => {
        $crate::for_each_version!(v3_5 = "3.5": $($test),*);
        $crate::for_each_version!(v3_6 = "3.6": $($test),*);
        $crate::for_each_version!(v3_7 = "3.7": $($test),*);
    };
    ($module:ident = $version:literal: $($test:ident),*) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test($version);
            })*
        }
    };
    ($($test:ident),* $(,)?) => {
        $crate::for_each_version!(v3_4 = "3.4": $($test),*);
        $crate::for_each_version!(from 3.5: $($test),*);
    };
}
