//! The jobs that a member runs without being asked: compaction, defragmentation, checks of its data,
//! healing, and decisions on the cluster's version. Each job is a task that runs until the member stops.
//!
//! A fenced member's published state is stale, wrong or empty, so the jobs that act on it stand still
//! meanwhile.

mod compaction;
mod contested;
pub mod corruption;
mod defragmentation;
mod scrub;
mod space;
mod versions;

use std::time::Duration;

use retcd_config::{Gate, MemberConfig};
use retcd_core::{Comparer, Healer};
use retcd_formats::Term;
use retcd_peer::PeerClient;
use tokio::task::JoinSet;

use self::corruption::{CorruptionChecker, MismatchAction};
use self::defragmentation::AutoDefragmenter;
use self::versions::VersionMonitor;
use crate::healing::ServerHealingHost;
use crate::runtime::MemberHandle;

/// Starts the jobs that the settings ask for. Dropping the set ends them.
pub fn start(
    handle: &MemberHandle,
    queries: &PeerClient,
    healing_host: ServerHealingHost,
    config: &MemberConfig,
) -> JoinSet<()> {
    let mut jobs = JoinSet::new();
    let versions = VersionMonitor { handle: handle.clone(), queries: queries.clone() };
    let corruption = CorruptionChecker { handle: handle.clone(), queries: queries.clone() };
    jobs.spawn(space::warn_near_quota(handle.clone()));
    jobs.spawn(versions.clone().decide());
    jobs.spawn(versions.clone().warn_if_holding_back());
    if !config.downgrade_check_time.is_zero() {
        jobs.spawn(versions.end_downgrades(config.downgrade_check_time));
    }
    if let Some(policy) = config.auto_compaction() {
        jobs.spawn(compaction::run(handle.clone(), policy));
    }
    if !config.corrupt_check_time.is_zero() {
        jobs.spawn(corruption.clone().check_periodically(config.corrupt_check_time));
    }
    if config.gate(Gate::CompactHashCheck) || config.compare_hashes {
        let action =
            if config.gate(Gate::CompactHashCheck) { MismatchAction::Alarm } else { MismatchAction::Report };
        jobs.spawn(corruption.check_compactions(config.compact_hash_check_time, action));
    }
    jobs.spawn(contested::report(handle.clone()));
    if config.compare_hashes {
        jobs.spawn(Comparer::new(healing_host.clone(), &handle.requester).run());
    }
    // Without --self-heal the healer replaces nothing, but it still reports that the member needs healing.
    jobs.spawn(Healer::new(healing_host, &handle.requester, &crate::bootstrap::data_dir(config)).run());
    if config.auto_defrag {
        jobs.spawn(AutoDefragmenter::new(handle, config).run());
    }
    if !config.scrub_interval.is_zero() {
        jobs.spawn(scrub::run(handle.clone(), config.scrub_interval));
    }
    jobs
}

/// Waits for `interval`, again and again, until this member leads and is not fenced at the end of one.
/// Returns the term.
async fn next_turn_as_leader(handle: &MemberHandle, interval: Duration) -> Term {
    loop {
        tokio::time::sleep(interval).await;
        if let Some(term) = handle.shared.leading_term()
            && !handle.shared.is_fenced()
        {
            return term;
        }
    }
}
