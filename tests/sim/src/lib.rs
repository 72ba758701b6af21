//! A cluster's whole life, from one seed. Internal to retcd; `docs/testing.md` says what it proves.
//!
//! Each member is the shipped core: its recovery, its five stages, its scheduler, its `Requester`, its healer
//! and its comparer. The `World` gives the members disks, links, clocks and threads, the `Nemesis` breaks
//! those, and `Decay` harms their files. Clients and an `Operator` call any member. The `History` learns the
//! committed log as members apply it, runs that log through a plain `Model`, and holds every answer, read and
//! event against the model. Whatever is wrong is a panic.
//!
//! ```
//! let summary = retcd_sim::run(7);
//! assert!(summary.coverage.count("write answered") > 0);
//! ```

mod calls;
mod coverage;
mod crash_points;
mod decay;
mod harm;
mod healing;
mod history;
mod host;
mod model;
mod nemesis;
mod network;
mod operator;
mod pending_call;
mod process;
mod run;
mod wake_flag;
mod watchers;
mod workload;
mod world;

pub use coverage::Coverage;
pub use crash_points::{CrashImage, CrashPoints, HealingCrashPoints, UncutHealing};
pub use run::{RunSummary, run};
