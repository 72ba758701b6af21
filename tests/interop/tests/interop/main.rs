//! retcd beside the real programs that `tests/peers/install` builds.

mod backup;
mod flags;
mod handover;
mod harness;
mod locks;
mod power_cuts;
