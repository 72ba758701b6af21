//! Clusters of retcd, of real etcd, and of both.

mod bad_peers;
mod catching_up;
mod cluster;
mod faults;
mod linearizable;
mod links;
mod procedures;
mod swap;
mod traffic;
mod versions;
