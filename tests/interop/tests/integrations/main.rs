//! Shows that the programs which people run on etcd also run on retcd. These tests need `tests/peers/install
//! --all`.

mod go;
mod kubernetes;
mod metrics;
mod packages;
mod patroni;
mod recovery;
