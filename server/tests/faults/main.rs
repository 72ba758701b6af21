//! One member, asked what has gone wrong in etcd before, and what its best-known clients count on.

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
