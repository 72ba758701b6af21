//! A cluster's whole life, from one seed. Internal to retcd; `docs/testing.md` says what it proves.
//!
//! The members are the real recovery, Raft, log, apply and backend code. The `World` gives them disks,
//! links and clocks, the `Nemesis` breaks those, and clients call through each member's `Front`.
//! The `History` learns the committed log as members apply it, runs it through a plain `Model`, and
//! holds every answer, read and event against that. Whatever is wrong is a panic.
//!
//! ```
//! let outcome = retcd_sim::run(7);
//! assert!(outcome.coverage.count("write answered") > 0);
//! ```

mod calls;
mod coverage;
mod front;
mod history;
mod host;
mod model;
mod nemesis;
mod network;
mod operator;
mod sweep;
mod watchers;
mod world;

pub use coverage::Coverage;
pub use sweep::{Image, Sweep};
pub use world::{Outcome, run};
