//! The `retcdctl` and `retcdutl` programs. As a library it is internal to retcd.
//!
//! [`ctl`] talks to running members and [`utl`] reads their files. Each has one module for a group
//! of commands. They share Go's flag syntax, etcdctl's exit codes and one tree of printable values.
//!
//! ```
//! let args = ["retcdutl", "dump", "db", "/no/such/dir"].map(Into::into);
//! let failure = retcd_tools::utl::run(args.into()).unwrap_err();
//! assert_eq!(failure.exit, retcd_tools::Exit::Error);
//! ```

pub mod ctl;
pub mod utl;

mod completion;
mod failure;
mod flags;
mod layout;
mod progress;
mod quote;
mod signals;
mod template;
mod value;

pub use failure::{Exit, Failure, conclude};

type Result<T = (), E = Failure> = std::result::Result<T, E>;
