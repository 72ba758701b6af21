//! The memory and the cores that a member may use, and how its clients share them.

mod aside;
mod budget;
mod machine;

pub use self::aside::Aside;
pub use self::budget::{Budget, Loan};
pub use self::machine::{open_files_max, threads};
