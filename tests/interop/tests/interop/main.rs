//! Tests retcd together with the real etcd programs that `tests/peers/install` builds.

mod backup;
mod flags;
mod handover;
mod harness;
mod locks;
mod old_clients;
mod power_cuts;
