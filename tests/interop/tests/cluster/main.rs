//! Cluster tests that need more than Rust: real etcd or its tools, Go, or strace. Those that run only retcd
//! members, and need nothing else, are in `server/tests/members`.

mod bad_peers;
mod catching_up;
mod doctor;
mod healing;
mod idle_leases;
mod linearizable;
mod procedures;
mod same_log;
mod slow_disks;
mod space;
mod swap;
mod traffic;
mod versions;
