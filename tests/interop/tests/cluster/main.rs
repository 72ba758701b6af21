//! Clusters of retcd, of real etcd, and of both.

mod bad_peers;
mod catching_up;
mod cluster;
mod doctor;
mod faults;
mod idle_leases;
mod linearizable;
mod links;
mod procedures;
mod same_log;
mod slow_disks;
mod space;
mod swap;
mod traffic;
mod versions;
