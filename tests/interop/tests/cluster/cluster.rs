//! Gives the cluster harness to the suite `advice`, which includes this file by its path.

pub use retcd_interop::cluster::*;
