//! Tests of one retcd member. They cover the faults that etcd has had, and the behaviour that its best-known
//! clients depend on.

mod auth;
mod defragmentation;
mod durability;
mod exhaustion;
mod leases;
mod limits;
mod memory;
mod peer_queries;
mod ranges;
mod scrub;
mod server;
mod watches;
mod write_answers;
