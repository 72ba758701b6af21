//! The memory and the cores that a member may use, and how its clients share them.

mod blocking_pool;
mod budget;
mod machine;

pub use self::blocking_pool::BlockingPool;
pub use self::budget::{Budget, MemoryPermit};
pub use self::machine::{open_files_max, threads};
