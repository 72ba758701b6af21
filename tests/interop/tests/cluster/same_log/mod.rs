//! Same log, same state: etcd and retcd members of one cluster end with the same rows, whatever is asked.

pub mod buckets;
mod cases;
mod mixed;
mod random;
mod v2;
