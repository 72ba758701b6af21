//! The programs that people run on etcd, run on retcd. These need `tests/peers/install --all`.

mod go;
mod kubernetes;
mod metrics;
mod packages;
mod patroni;
mod recovery;
