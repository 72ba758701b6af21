//! Whole members, with their stages stepped on the test's own thread and clock, as one test program.

mod cluster;
mod contested;
mod crashes;
mod damage;
mod fixtures;
mod forced;
mod holes;
mod leases;
mod log_damage;
mod rig;
