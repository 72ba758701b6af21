//! The load: gRPC clients that cost a fraction of what the server does, and verify every answer.

mod connections;
mod h2;
mod hpack;
mod load;
mod watchers;

pub use load::{Load, Workload};
pub use watchers::{Interest, WatchOptions, Watchers};
