//! Predicts what retcd does at a start on a db whose pages are damaged. With other voters it starts fenced,
//! and is healed. Otherwise it is refused.

use retcd_formats::Term;

use super::starts::StartForecast;
use crate::{DirContents, Finding, membership};

/// The findings for which retcd cannot open the db. It does not notice what the others report.
const UNOPENABLE: [&str; 4] = [Finding::CHECKSUM, "db-page", "db-meta", "db-truncated"];

/// What comes of starting retcd on a damaged db, with `--self-heal` left on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DamagedDbStart {
    /// It starts fenced, and fetches the db of another member.
    Heals,
    /// It does not start, for this reason.
    Refused(&'static str),
}

/// Returns `None` unless the db's pages are damaged. It also does if the log is damaged too, since a member
/// that may have lost entries must be replaced, and if a db from the leader is about to replace this one.
pub(super) fn forecast(dir_contents: &DirContents, starts: &StartForecast) -> Option<DamagedDbStart> {
    let flaws = dir_contents.db.as_ref()?.last_commit.as_ref().err()?;
    let is_unopenable = flaws.iter().any(|flaw| UNOPENABLE.contains(&flaw.code));
    if !is_unopenable || !starts.is_log_sound() || starts.has_received_db() {
        return None;
    }
    if dir_contents.log.state.hard_state.raft_term() == Term::ZERO {
        return Some(DamagedDbStart::Refused("the db is damaged, and the log has nothing in it"));
    }
    if !starts.has_newest_snap_file() {
        return Some(DamagedDbStart::Refused(
            "the db is damaged, and healing it needs the newest .snap file",
        ));
    }
    let own_id = dir_contents.identity()?.member;
    let cluster = membership::without_db(dir_contents).ok()?;
    if cluster.membership.voters.iter().all(|voter| *voter == own_id) {
        return Some(DamagedDbStart::Refused(
            "the db is damaged, and there is no other voter to heal it from",
        ));
    }
    Some(DamagedDbStart::Heals)
}
