//! Runs the shipped healer and comparer of each member, and answers them with the shipped code of its peers.
//!
//! `host` gives them a clock and a way to ask, `tasks` polls them and the answers, and `checks` judges what a
//! member does about damage. None of these decides anything for the member.

mod checks;
mod host;
mod tasks;

pub use self::checks::HealingChecks;
pub use self::host::PeerQuestion;
pub use self::tasks::HealingTasks;
