//! The `retcdctl` and `retcdutl` programs. As a library, this crate is internal to retcd.
//!
//! [`ctl`] talks to running members, and [`utl`] works on their files. Each has one module for each group of
//! commands, and the doc comments on the clap types there are the programs' `--help` text.
//!
//! The other modules are shared. `flags` reads a command line in Go's syntax, and `failure` has etcdctl's exit
//! codes. `value` is a tree that prints as JSON or text, and `layout` and `quote` format as etcd's tools do.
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
