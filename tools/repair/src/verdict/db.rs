//! The findings on the db: whether it is sound, whether it fits the snapshots, and whether its members are
//! right.

use std::collections::BTreeSet;

use retcd_formats::etcdserverpb::{AlarmMember, AlarmType};
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{LeaseId, LogIndex, decode};
use retcd_mvcc::OfflineStore;

use super::starts::StartForecast;
use crate::base::Base;
use crate::damaged_pages::DamagedPage;
use crate::{BaseOrigin, DirContents, Finding, Remedy, RepairRoute, Result, SizeEstimate};

/// The code of the finding on a raised alarm.
pub(super) const ALARM: &str = "alarm";
/// With more live data than this, dropping the history would buy next to no room.
const LIVE_PERCENT_MAX: u64 = 90;

/// `is_refused` says whether retcd refuses to start on the dir.
pub(super) fn findings(
    dir_contents: &DirContents,
    route: Option<&RepairRoute>,
    starts: &StartForecast,
    is_refused: bool,
) -> Result<Vec<Finding>> {
    let path = &dir_contents.dir.snaps().db_path();
    let snapshot = dir_contents.snapshot_index();
    let mut findings = route.map(|route| on_members(dir_contents, route)).unwrap_or_default();
    let is_replaced = starts.installs_received_db();
    if is_replaced {
        let what = format!("the db that came with the snapshot at index {snapshot} is not installed yet");
        findings.push(Finding::warning("db-received", path, what, "a start installs it"));
    }
    match dir_contents.db.as_ref().map(|file| (file, &file.last_commit)) {
        None if is_replaced => {}
        None if snapshot == LogIndex::ZERO && route.is_some() && is_refused => {
            let meaning = "retcd does not start, since the log is damaged too, and only the db could tell what it has lost";
            findings.push(Finding::damage("db-missing", path, "the db is missing", meaning));
        }
        None if snapshot == LogIndex::ZERO && route.is_some() => {
            findings.push(Finding::warning(
                "db-missing",
                path,
                "the db is missing",
                "a start rebuilds it from the log",
            ));
        }
        None => {
            findings.push(Finding::damage("db-missing", path, "the db is missing", "etcd will not start"))
        }
        Some((file, Err(flaws))) => {
            findings.extend(flaws.iter().cloned());
            DamagedPage::describe_in(&file.damaged_pages, &mut findings);
        }
        Some((file, Ok(base))) => {
            for flaw in file.damaged_db.commits().into_iter().filter_map(Result::err) {
                let Finding { what, offset, .. } = Finding::of_error(path, flaw)?;
                let meaning = "a crash during a commit leaves this; etcd uses the other, and applies the log from there";
                findings.push(Finding::warning("db-meta", path, what, meaning).at(offset));
            }
            // Only the checksums show a meta page that is valid in itself, but stale.
            let stale_meta = base.db.reader.checksums().and_then(|checksums| checksums.restored_meta());
            if let Some(problem) = stale_meta.filter(|_| file.damaged_db.commits().iter().all(Result::is_ok))
            {
                let Finding { what, offset, .. } = Finding::of_page(path, problem);
                let meaning = "the disk has lost or misplaced a write; the next commit replaces that page";
                findings.push(Finding::warning("db-meta", path, what, meaning).at(offset));
            }
            if base.applied() < snapshot && !is_replaced {
                let what =
                    format!("it ends at entry {}, before the snapshot at index {snapshot}", base.applied());
                let meaning =
                    "it is an old copy, or has lost commits; etcd looks in vain for a .snap.db to replace it";
                findings.push(Finding::damage("db-stale", path, what, meaning));
            }
            findings.extend(warnings(base)?);
        }
    }
    Ok(findings)
}

/// Warns of raised alarms, and of keys whose lease does not exist, in a db that is sound.
pub(super) fn warnings(base: &Base) -> Result<Vec<Finding>> {
    let offline_store = base.offline_store()?;
    let path = base.db.reader.path();
    let mut findings = Vec::new();
    for alarm in
        base.db.reader.rows(EtcdBucket::Alarm, |alarm, _| decode::<AlarmMember>("an alarm", alarm))?
    {
        let what = format!("member {:x} has raised {}", alarm.member_id, alarm.alarm().as_str_name());
        let finding = Finding::warning(ALARM, path, what, "every member refuses writes");
        findings.push(match alarm.alarm() {
            AlarmType::Nospace => on_full_db(&offline_store, finding)?,
            _ => finding.remedy(Remedy::AskDoctor),
        });
    }
    let leases = offline_store.table(EtcdBucket::Lease)?;
    let mut orphans = BTreeSet::new();
    offline_store.for_each_row_with_liveness(offline_store.revision(), |row, is_live| {
        let lease = row.fields.lease;
        if is_live && lease != LeaseId::NONE && !leases.contains_key(&lease.0.to_be_bytes()[..]) {
            orphans.insert(lease.0);
        }
    })?;
    if let Some(first) = orphans.first() {
        let what = format!("keys refer to {} leases that do not exist, such as {first:x}", orphans.len());
        let finding = Finding::warning("lease-missing", path, what, "those keys will never expire");
        findings.push(finding.remedy(Remedy::DeleteOrphans));
    }
    Ok(findings)
}

/// Chooses the remedy for a NOSPACE alarm, by how much of the db is live data. No file has the quota. The db
/// had reached it when the alarm was raised, so the db's size stands in for it.
fn on_full_db(offline_store: &OfflineStore, alarm: Finding) -> Result<Finding> {
    let mut live = SizeEstimate::default();
    offline_store.for_each_row_with_liveness(offline_store.revision(), |row, is_live| {
        if is_live {
            live.add(row.encoded.len());
        }
    })?;
    for bucket in EtcdBucket::ALL.into_iter().filter(|bucket| *bucket != EtcdBucket::Key) {
        live.add_bucket(offline_store.reader().rows(bucket, |key, value| Ok((key.len(), value.len())))?);
    }
    let live_bytes = live.db_bytes().min(offline_store.reader().in_use_bytes());
    let live_percent = live_bytes * 100 / offline_store.reader().size_bytes().max(1);
    let what = format!("{}, and live data takes about {live_percent}% of the db", alarm.what);
    let remedy = if live_percent < LIVE_PERCENT_MAX { Remedy::Reclaim } else { Remedy::MakeRoom };
    Ok(Finding { what, remedy, ..alarm })
}

fn on_members(dir_contents: &DirContents, route: &RepairRoute) -> Vec<Finding> {
    let path = &dir_contents.dir.snaps().db_path();
    let membership = &route.cluster.membership;
    let mut findings = Vec::new();
    if *route.origin() == BaseOrigin::Db {
        let meaning = "etcd 3.7 trusts these rows, and may elect a second leader";
        for what in &route.stale_members {
            let finding = if route.cluster.effective_version().trusts_members_bucket() {
                Finding::damage("members-stale", path, what, meaning)
            } else {
                Finding::warning("members-stale", path, what, meaning).remedy(Remedy::RepairBeforeUpgrade)
            };
            findings.push(finding);
        }
    }
    if let Some(identity) =
        dir_contents.identity().filter(|identity| membership.removed.contains(&identity.member))
    {
        let what = format!("member {} has been removed from its cluster", identity.member);
        let finding =
            Finding::damage("member-removed", dir_contents.dir.root(), what, "it stops as soon as it starts");
        findings.push(finding.remedy(Remedy::AddAgain));
    }
    findings
}
