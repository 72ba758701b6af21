//! What a process tells its operator, under etcd's names and in etcd's shapes. Internal to retcd.
//!
//! Nothing here waits for whoever reads it, so a stalled log or collector never holds up a member.

pub mod logs;
pub mod metrics;
pub mod traces;
