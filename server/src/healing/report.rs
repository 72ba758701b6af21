//! Words a member's fence and damage for those who call it.
//!
//! The details may name a key, so only root is told them. All others, and the health checks, get the cause
//! alone.

use retcd_core::{FenceCause, HealingStatus, SharedState};
use retcd_formats::LogIndex;

pub const DAMAGED: &str = "its db is damaged";
const DIVERGED: &str = "its data differs from the majority's";

/// Why a member whose gate is closed serves no clients.
pub fn why_not_serving(shared: &SharedState) -> String {
    match shared.condition.status().fence {
        Some(fence) => format!("this member is fenced, because {}", describe(fence.cause)),
        None => "this member has been fenced, and does not serve again yet".to_owned(),
    }
}

/// Whether the member has started without its db. Its state is then empty, so auth looks disabled in it.
pub fn lacks_db(shared: &SharedState) -> bool {
    // The fence is read first, since it is lifted only after the new db's state has been published.
    shared.is_fenced() && shared.state().applied == LogIndex::ZERO
}

/// The lines for the `errors` of a status. `retcdctl doctor` knows them by their beginnings.
pub fn status_errors(status: HealingStatus, damage: Option<String>, has_details: bool) -> Vec<String> {
    let mut errors = Vec::new();
    match (status.fence, damage) {
        (Some(fence), _) if has_details => errors.push(format!("retcd: fenced: {fence}")),
        (Some(fence), _) => errors.push(format!("retcd: fenced: {}", describe(fence.cause))),
        (None, Some(damage)) if has_details => errors.push(format!("retcd: damaged: {damage}")),
        (None, Some(_)) => errors.push("retcd: damaged: its log says where".to_owned()),
        (None, None) => return errors,
    }
    match status.obstacle {
        Some(obstacle) if has_details => errors.push(format!("retcd: cannot heal: {obstacle}")),
        Some(_) => errors.push("retcd: cannot heal: its log says why".to_owned()),
        None => {}
    }
    errors
}

fn describe(cause: FenceCause) -> &'static str {
    match cause {
        FenceCause::Damage => DAMAGED,
        FenceCause::Divergence => DIVERGED,
    }
}

#[test]
fn only_root_is_told_what_may_name_a_key() {
    let mut status = HealingStatus::default();
    assert!(status_errors(status.clone(), None, true).is_empty());
    status.obstacle = Some("a peer cannot read /secret".to_owned());
    for fence in [None, Some(retcd_core::Fence { cause: FenceCause::Damage, detail: "/secret".to_owned() })] {
        status.fence = fence;
        for has_details in [false, true] {
            let errors = status_errors(status.clone(), Some("/secret".to_owned()), has_details);
            assert_eq!(errors.len(), 2);
            assert!(errors.iter().all(|line| line.contains("/secret") == has_details), "{errors:?}");
        }
    }
}
