//! Shows that what the tools tell an operator is true, and that the commands which they recommend work.

// This suite needs only some of what the clusters can do.
#[allow(dead_code)]
#[path = "../cluster/cluster.rs"]
mod cluster;
#[macro_use]
mod operator;

mod check;
mod doctor;
mod first_starts;
mod migrating;
mod preflight;
mod reclaim;
