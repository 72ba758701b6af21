//! Tests of the store through its public interface. `rig` drives a store, its committer and its watches by
//! hand, so no test needs a thread or a clock.

mod catching_up;
mod damage;
mod damaged_watches;
mod leases;
mod model;
mod rig;
mod statistics;
mod upkeep;
mod watches;
