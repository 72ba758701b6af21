//! Takes a member from its settings to recovered stages: it opens the data dir, creates it on a first start,
//! and replays the log. Every check that can refuse a start is made before any file is changed.

mod founding;
mod log_lines;
mod urls;

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use retcd_config::{ClusterState, Gate, MemberConfig};
use retcd_core::{
    DataDir, DbSource, FatalError, ForceAlone, Quota, RecoveryPlan, StageSettings, Stages, StartFindings,
    StartOptions,
};
use retcd_discovery::Founders;
use retcd_disk::{Disk, NoSync, OsDisk};
use retcd_formats::{EtcdVersion, Member};
use retcd_peer::PeerClient;
use retcd_snap::SnapDir;

pub use self::founding::{MemberOrigin, oldest_peer, version_to_join};
pub use self::log_lines::{log_recovered, log_settings};
use crate::Error;

/// A lease that has been idle for one interval is checkpointed at the end of the next, so a crash of the leader
/// lengthens its life by two intervals at most.
const LEASE_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(140);

/// The warning for a member whose first start was cut short, and which cannot safely bootstrap again.
pub const AWAITS_LEADER: &str = "the log has nothing in it yet, so this member serves only once the leader of \
    its cluster has called it; if there is no such cluster, move the `member` folder aside and start again";

/// A data dir that has been read and checked, but not changed. It is locked if it holds a member.
pub struct OpenedDataDir {
    dir: DataDir,
    settings: StageSettings,
    /// `None` if the dir holds no member.
    plan: Option<RecoveryPlan>,
}

/// All that the runtime needs to launch a member.
pub struct Recovered {
    pub stages: Stages,
    pub settings: StageSettings,
    pub snaps: SnapDir,
    /// The members of the cluster that a new member is joining. Its own log does not list them yet.
    pub expected_members: Vec<Member>,
}

pub fn data_dir(config: &MemberConfig) -> DataDir {
    let disk: Arc<dyn Disk> =
        if config.unsafe_no_fsync { Arc::new(NoSync(OsDisk)) } else { Arc::new(OsDisk) };
    DataDir::new(disk, &config.data_dir, config.wal_dir.as_deref())
}

/// Translates the flags into the core's settings.
pub fn settings(config: &MemberConfig) -> StageSettings {
    let defaults = StageSettings::default();
    StageSettings {
        tick: config.heartbeat_interval,
        election_ticks: (config.election_timeout.as_millis() / config.heartbeat_interval.as_millis())
            as usize,
        hurries_first_election: config.initial_election_tick_advance,
        pre_vote: config.pre_vote,
        hands_over_on_stall: config.hand_over_on_stall,
        heals: config.self_heal,
        learners_max: config.max_learners as usize,
        snapshot_entries: config.snapshot_count,
        snapshot_gap: if config.given("snapshot-count") || config.etcd_defaults {
            Duration::ZERO
        } else {
            defaults.snapshot_gap
        },
        catch_up_entries: config.snapshot_catchup_entries,
        snap_files_max: config.max_snapshots as usize,
        wal_files_max: config.max_wals as usize,
        commit_interval: config.backend_batch_interval,
        commit_rows_max: config.backend_batch_limit as usize,
        compaction_rows_max: config.compaction_batch_limit as usize,
        compaction_pause: config.compaction_sleep_interval,
        load_threads: crate::limits::threads(config),
        quota: Quota { bytes: config.quota_backend_bytes, defragments_itself: config.auto_defrag },
        renews_ahead_of_apply: config.gate(Gate::FastLeaseKeepAlive),
        lease_checkpoint_interval: config.gate(Gate::LeaseCheckpoint).then_some(LEASE_CHECKPOINT_INTERVAL),
        stores_lease_checkpoints: config.gate(Gate::LeaseCheckpointPersist),
        bcrypt_cost: config.bcrypt_cost as u32,
        token_ttl: config.auth_token_ttl,
        ..defaults
    }
}

/// Refuses a start if what was found in the data dir conflicts with the settings.
pub fn check_findings(findings: &StartFindings, config: &MemberConfig) -> Result<(), Error> {
    let cluster = &findings.final_cluster;
    if cluster.membership.removed.contains(&findings.identity.member) {
        return Err(FatalError::Removed.into());
    }
    let is_unused_sole_founder = findings.has_never_participated && findings.identity.is_sole_founder();
    if is_unused_sole_founder && config.initial_cluster_state == ClusterState::Existing {
        return Err(Error::refused(
            "the log has nothing in it, and --initial-cluster-state=existing founds no cluster. If this member has \
             never served, start it with --initial-cluster-state=new. If it has, its data is lost: replace it, or \
             restore it from a backup",
        ));
    }
    match (config.etcd_version, cluster.version()) {
        (Some(pinned), Some(current)) if pinned < current => Err(Error::refused(format_args!(
            "invalid downgrade: --etcd-version={pinned} is older than the cluster's version, {current}. Start without \
             the flag, and lower the cluster one minor version at a time with `etcdctl downgrade enable`"
        ))),
        _ => Ok(()),
    }
}

/// Finds the initial members by discovery, and sets them in `config` as if they had been given as flags.
pub async fn discover(config: &mut MemberConfig) -> Result<(), Error> {
    let Founders { members, token } = retcd_discovery::find(config).await.map_err(Error::refused)?;
    tracing::info!(?members, "found all needed peers by discovery");
    config.initial_cluster = members;
    config.initial_cluster_token = token;
    Ok(())
}

impl OpenedDataDir {
    pub async fn new(config: &MemberConfig) -> Result<OpenedDataDir, Error> {
        let dir = data_dir(config);
        let settings = settings(config);
        let opened = blocking(move || {
            let plan = if retcd_core::is_initialised(&dir)? {
                Some(RecoveryPlan::new(&dir, &settings)?)
            } else {
                None
            };
            Ok(OpenedDataDir { dir, settings, plan })
        });
        let opened = opened.await?;
        if let Some(plan) = &opened.plan {
            check_findings(&plan.findings, config)?;
        }
        Ok(opened)
    }

    pub fn is_empty(&self) -> bool {
        self.plan.is_none()
    }

    /// Creates the member if the dir has none, then repairs and replays its files. A new member has this
    /// `origin`, or else the one that the settings describe.
    pub async fn recover(
        self,
        mut origin: Option<MemberOrigin>,
        config: &MemberConfig,
        queries: &PeerClient,
    ) -> Result<Recovered, Error> {
        let OpenedDataDir { dir, settings, mut plan } = self;
        let mut begins_again = false;
        if let Some(findings) = plan.as_ref().map(|plan| &plan.findings)
            && findings.has_never_participated
        {
            origin = MemberOrigin::find_again(findings.identity, config, queries).await;
            begins_again = origin.is_some();
        }
        if begins_again && let Some(unused) = plan.take() {
            tracing::info!("the first start was cut short before it had logged anything; beginning again");
            blocking(move || unused.discard_unused_log()).await?;
        }
        // As in etcd, a new member ignores `--force-new-cluster`, which may only have been left set.
        let force_alone = (config.force_new_cluster && plan.is_some()).then(|| ForceAlone {
            peer_urls: urls::texts(&config.initial_advertise_peer_urls),
            now: SystemTime::now(),
        });
        let (plan, assumed_version, expected_members) = match plan {
            Some(plan) => {
                if plan.findings.has_never_participated && !config.force_new_cluster {
                    tracing::warn!("{AWAITS_LEADER}");
                }
                let assumed = assumed_version(&plan.findings, config, queries).await;
                (plan, assumed, Vec::new())
            }
            None => {
                let MemberOrigin { identity, members, version, is_new_cluster } = match origin {
                    Some(origin) => origin,
                    None => MemberOrigin::find(config, queries).await?,
                };
                let (founders, expected) =
                    if is_new_cluster { (members, Vec::new()) } else { (Vec::new(), members) };
                let dir = dir.clone();
                let settings = settings.clone();
                let founded = blocking(move || {
                    retcd_core::bootstrap(&dir, identity, &founders, version, &settings)?;
                    RecoveryPlan::new(&dir, &settings)
                });
                (founded.await?, Some(version), expected)
            }
        };
        log_findings(&plan.findings, &dir);
        let defragment_megabytes =
            Some(config.bootstrap_defrag_threshold_megabytes).filter(|threshold| *threshold > 0);
        let start = StartOptions {
            seed: getrandom::u64().map_err(std::io::Error::from)?,
            unix_millis: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            assumed_version,
            force_alone,
            defragment_free_bytes: defragment_megabytes.map(|megabytes| megabytes.saturating_mul(1 << 20)),
        };
        blocking(move || {
            let stages = plan.execute(&settings, &start)?;
            Ok(Recovered { stages, settings, snaps: dir.snaps(), expected_members })
        })
        .await
    }
}

/// The version of etcd to act as until the cluster has decided on one. With `None`, the files decide.
pub async fn assumed_version(
    findings: &StartFindings,
    config: &MemberConfig,
    queries: &PeerClient,
) -> Option<EtcdVersion> {
    let cluster = &findings.final_cluster;
    if cluster.version().is_some() {
        return None;
    }
    if config.etcd_version.is_some() || config.force_new_cluster {
        return config.etcd_version;
    }
    let peers = cluster.membership.members.values().filter(|member| member.id != findings.identity.member);
    oldest_peer(peers, queries).await
}

fn log_findings(findings: &StartFindings, dir: &DataDir) {
    if let Some(torn) = &findings.torn_tail {
        tracing::warn!(
            path = %torn.segment.display(),
            offset = torn.offset,
            "readable-entries-dropped" = torn.later_entries,
            "the log ends in an incomplete write; trimming it, and keeping a .broken copy. A crash leaves this, and \
             nothing shows that the write was synced. If there was no crash, suspect the disk"
        );
    }
    if let DbSource::Received(path) = &findings.db {
        tracing::info!(path = %path.display(), "installing the snapshot that arrived before the last stop");
    }
    if matches!(findings.db, DbSource::Rebuilt) && !findings.has_never_participated {
        tracing::warn!(
            "the db is missing or empty, and is made again from the log; check that the latest writes are there"
        );
    }
    if findings.has_stale_members {
        tracing::info!("correcting the db's list of members from the snapshot and the log");
    }
    if dir.root().metadata().is_ok_and(|found| found.permissions().mode() & 0o077 != 0) {
        tracing::warn!(path = %dir.root().display(), "other users have access to the data dir; run chmod 700 on it");
    }
}

/// Runs work on files away from the runtime's threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, FatalError> + Send + 'static,
) -> Result<T, Error> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)??)
}
