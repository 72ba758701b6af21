//! Clusters of real retcd processes: elections, partitions, snapshots, membership changes and leases.
//!
//! These tests need only Rust, and run on every `cargo test`, so each takes seconds. A cluster test that needs
//! etcd, Go or strace, or that takes minutes, belongs in `tests/interop/tests/cluster`.

mod bad_peers;
mod catching_up;
mod failover;
mod faults;
mod hash_checks;
mod healing;
mod healing_trials;
mod leases;
mod membership;
mod replacing;
mod space;
