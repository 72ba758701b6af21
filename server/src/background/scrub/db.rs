//! The scrub of the db, which checks its structure and the checksum of every page in use.
//!
//! A page that fails is noted among the db's known damage, from which the core heals. So this only logs what
//! it finds, with the keys that are affected.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use retcd_core::request_text;
use retcd_disk::Uncached;
use retcd_mvcc::{DbReader, Problem};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::{ScrubOutcome, pause};
use crate::runtime::MemberHandle;

const PROBLEMS_LOGGED: usize = 10;
/// How many keys are named for each damaged page.
const KEYS_LOGGED: usize = 20;

pub(super) async fn scrub(handle: &MemberHandle, stopping: &CancellationToken) -> ScrubOutcome {
    if handle.shared.is_fenced() {
        tracing::info!("skipped the scrub of the db, since this member is fenced");
        return ScrubOutcome::PutOff;
    }
    let handle = handle.clone();
    let stopping = stopping.clone();
    spawn_blocking(move || check(&handle, stopping)).await.unwrap_or(ScrubOutcome::Failed)
}

fn check(handle: &MemberHandle, stopping: CancellationToken) -> ScrubOutcome {
    let db_generation = handle.shared.condition.status().db_generation;
    let db = handle.state().view.committed_db().reader.clone();
    let size = db.size_bytes();
    let has_given_up = Arc::new(AtomicBool::new(false));
    let gives_up = Arc::clone(&has_given_up);
    // The pages being checked cannot be reused, so the file grows under writes. The scrub lets that growth
    // take half of the room that is left below the quota.
    let size_max = size + handle.quota.bytes.saturating_sub(size) / 2;
    let shared = Arc::clone(&handle.shared);
    let before_read = move || {
        let is_stopping = pause(&stopping).is_err();
        let size_now = shared.state().view.committed_db().reader.size_bytes();
        // If the db has shrunk, a new file has replaced this one, which cannot be freed while it is being
        // read.
        let is_in_the_way = size_now < size || size_now > size_max;
        if is_in_the_way || is_stopping {
            gives_up.store(true, Ordering::Relaxed);
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(())
    };
    let checked = db.tx().check_through(|file| Ok(Box::new(Uncached::reopen(file, before_read)?)));
    if has_given_up.load(Ordering::Relaxed) {
        tracing::info!("gave up a scrub, which would have kept space from being reused");
        return ScrubOutcome::PutOff;
    }
    let problems = match checked {
        Err(error) => {
            tracing::warn!(%error, "cannot scrub the db");
            return ScrubOutcome::Failed;
        }
        Ok(problems) => problems,
    };
    handle.shared.condition.note_scrub(db_generation, problems.len());
    if !problems.is_empty() {
        log_problems(&db, &problems);
        log_damaged_keys(handle);
    }
    ScrubOutcome::Checked { problems: problems.len() }
}

fn log_problems(db: &DbReader, problems: &[Problem]) {
    // A flaw in the structure can lie in pages that all match their checksums, and that starts no healing.
    let has_bad_page = db.checksums().is_some_and(|checksums| checksums.has_damage());
    let advice = if has_bad_page {
        "no damaged page is served. With --self-heal the member fetches a healthy peer's db by itself; if it \
         has no such peer, stop it and run `retcdutl check`. Check the disk too"
    } else {
        "replace this member, or stop it and run `retcdutl check`"
    };
    for problem in problems.iter().take(PROBLEMS_LOGGED) {
        tracing::error!(path = %db.path().display(), %problem, "the scrub found damage in the db; {advice}");
    }
}

fn log_damaged_keys(handle: &MemberHandle) {
    let view = Arc::clone(&handle.state().view);
    let pages = match view.damaged_keys(PROBLEMS_LOGGED, KEYS_LOGGED) {
        Ok(pages) => pages,
        Err(error) => {
            tracing::warn!(%error, "cannot name the keys on the damaged pages");
            return;
        }
    };
    for page in pages {
        let names = Vec::from_iter(page.keys.iter().map(|key| request_text::of_name(key)));
        tracing::error!(
            page = page.problem.page,
            keys = names.join(", "),
            "has-more" = page.has_more,
            "a damaged page of the db holds revisions of these keys"
        );
    }
}
