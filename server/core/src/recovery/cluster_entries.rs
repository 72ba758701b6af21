//! Works out the cluster's members and version from the log.
//!
//! Up to 3.5, etcd does not keep the db's membership rows up to date. So one pass over the log after the
//! snapshot collects the entries that concern the cluster, and they are replayed on what the snapshot says.

use std::collections::BTreeSet;
use std::ops::Range;

use retcd_formats::logpb::V2Request;
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::v2store::V2UserData;
use retcd_formats::{
    Dialect, EtcdVersion, FormatError, LogIndex, MemberChange, MemberId, Membership, Payload, Version, raftpb,
};
use retcd_mvcc::{CommittedDb, DbReader};
use retcd_wal::Log;

use crate::machine::MemberRules;
use crate::{Cluster, FatalError, Unusable};

/// How much of the log is read into memory at a time.
pub(super) const CHUNK_BYTES: usize = 4 << 20;

/// The entries that concern the cluster itself, or the v2 store.
#[derive(Default)]
pub struct ClusterEntries {
    /// The events in log order, each with the index of its entry.
    events: Vec<(LogIndex, ClusterEvent)>,
    /// The oldest etcd that could have written all the entries.
    oldest_writer: Option<EtcdVersion>,
}

pub(super) type V2Store = (Membership, V2UserData);

enum ClusterEvent {
    Change(MemberChange),
    Request(AdminRequest),
    V2Write(Box<V2Request>),
}

impl ClusterEntries {
    /// Reads the whole log. That also proves that every entry can be decoded, before any file is changed.
    pub(super) fn of(log: &Log) -> Result<ClusterEntries, FatalError> {
        let mut cluster_entries = ClusterEntries::default();
        for_each_chunk(log, log.first_index()..log.last_index() + 1, |entries| {
            for entry in entries.iter() {
                cluster_entries.add(entry)?;
            }
            Ok(())
        })?;
        Ok(cluster_entries)
    }

    /// Records the next entry, if it concerns the cluster. It fails if the entry cannot be decoded.
    pub fn add(&mut self, entry: &raftpb::Entry) -> Result<(), FatalError> {
        let index = entry.log_index();
        let event = Payload::visit(entry, |payload| self.event_of(payload));
        if let Some(event) = event.flatten().map_err(|cause| FatalError::BadEntry { index, cause })? {
            self.events.push((index, event));
        }
        if Dialect::of(entry) == Dialect::Google {
            self.oldest_writer = Some(EtcdVersion::V3_7);
        }
        Ok(())
    }

    /// The cluster as of a db's last entry, given what the snapshot at `snapshot_index` says.
    pub fn cluster_at(
        &self,
        db: Option<&CommittedDb>,
        snapshot_index: LogIndex,
        v2: Option<V2Store>,
        conf_state: Option<&raftpb::ConfState>,
        learners_max: usize,
    ) -> Result<Cluster, FatalError> {
        let applied = db.map_or(LogIndex::ZERO, |db| db.applied.index);
        let stored = match db {
            Some(db) => load_cluster(&db.reader, applied)?,
            None => Cluster::empty(),
        };
        let db_writer = db.map(oldest_writer_of).transpose()?;
        let assumed = db_writer.max(self.oldest_writer).unwrap_or(EtcdVersion::OLDEST);
        // A restore leaves the old cluster's conf state in the db, so that row is only used to choose between
        // possible outcomes.
        let stored_conf_state =
            db.and_then(|db| db.reader.get(schema::CONF_STATE, schema::parse_conf_state).ok().flatten());
        let since_snapshot = snapshot_index + 1..applied + 1;

        // Before the first snapshot, Raft starts from nobody.
        let nobody = raftpb::ConfState::default();
        let conf_state = conf_state.or((snapshot_index == LogIndex::ZERO).then_some(&nobody));
        let mut cluster = Cluster { assumed, ..stored.clone() }.corrected_by(v2, conf_state)?;
        if stored.version().is_some_and(EtcdVersion::trusts_members_bucket) {
            let stored_learners = stored_conf_state.unwrap_or_default().learners;
            self.replay_roles(&mut cluster.membership, since_snapshot, &stored_learners);
            return Ok(cluster);
        }

        // These entries have been applied before, so a contested change must go the way that it went then.
        // Only the db tells which way that was. Releases of 3.5 take one learner, and the early ones also
        // clear its flag at an update.
        let tested = EtcdVersion::V3_5.tested_releases();
        let etcd_rules = [*tested.end(), *tested.start()]
            .map(|release| MemberRules::of_etcd(release.apply_rules(), learners_max));
        let fits_db =
            |replayed: &Cluster| has_roles_of(&replayed.membership, &stored.membership, &stored_conf_state);
        let mut by_own_rules = cluster.clone();
        self.replay(&mut by_own_rules, since_snapshot.clone(), learners_max)?;
        if fits_db(&by_own_rules) {
            return Ok(by_own_rules);
        }
        for rules in etcd_rules {
            let mut by_etcd = cluster.clone();
            self.replay_by(&mut by_etcd, since_snapshot.clone(), rules)?;
            if fits_db(&by_etcd) {
                return Ok(by_etcd);
            }
        }
        Ok(by_own_rules)
    }

    /// Applies to `cluster` the events of the entries at `indexes`, by retcd's own rules.
    pub fn replay(
        &self,
        cluster: &mut Cluster,
        indexes: Range<LogIndex>,
        learners_max: usize,
    ) -> Result<(), FatalError> {
        self.replay_by(cluster, indexes, MemberRules::own(learners_max))
    }

    fn replay_by(
        &self,
        cluster: &mut Cluster,
        indexes: Range<LogIndex>,
        rules: MemberRules,
    ) -> Result<(), FatalError> {
        for (index, event) in self.within(indexes) {
            match event {
                ClusterEvent::Change(change) => {
                    // A refused change leaves the cluster as it was.
                    let _ = cluster.change(change, rules);
                }
                ClusterEvent::Request(request) => cluster.apply(*index, request)?,
                ClusterEvent::V2Write(request) => cluster.v2_data.apply(request),
            }
        }
        Ok(())
    }

    /// Brings Raft's roles up to date in a membership whose records already are. The records tell which
    /// additions were accepted. They do not tell the roles: etcd 3.5 failed to store some promotions, and
    /// an update could clear a learner's flag, after which etcd refuses to promote it.
    fn replay_roles(&self, membership: &mut Membership, indexes: Range<LogIndex>, stored_learners: &[u64]) {
        // The learners whose flag may have been cleared by an update.
        let mut doubtful: BTreeSet<MemberId> = membership.learners.clone();
        for (_, event) in self.within(indexes) {
            let ClusterEvent::Change(change) = event else { continue };
            let id = change.id();
            let is_flagged = membership.members.get(&id).is_some_and(|member| member.is_learner);
            let is_still_learner = stored_learners.contains(&id.0);
            match change {
                MemberChange::Remove(_) => {
                    membership.voters.remove(&id);
                    membership.learners.remove(&id);
                }
                _ if !membership.members.contains_key(&id) || membership.voters.contains(&id) => {}
                MemberChange::Add(added) if added.is_learner => {
                    membership.learners.insert(id);
                }
                MemberChange::Add(_) if membership.learners.contains(&id) && is_still_learner => {}
                MemberChange::Add(_) => membership.promote(id),
                MemberChange::Update { .. } => {
                    doubtful.insert(id);
                }
                MemberChange::Promote(_) if doubtful.contains(&id) && !is_flagged && is_still_learner => {}
                MemberChange::Promote(_) => membership.promote(id),
            }
        }
    }

    /// Also raises `oldest_writer` for a request that etcd logs only since 3.5.
    fn event_of(&mut self, payload: &Payload) -> Result<Option<ClusterEvent>, FormatError> {
        Ok(match payload {
            Payload::Empty => None,
            Payload::MemberChange { change, .. } => Some(ClusterEvent::Change(change.clone())),
            Payload::V2(request) => match request.to_admin()? {
                Some(request) => Some(ClusterEvent::Request(request)),
                None => request.is_write().then(|| ClusterEvent::V2Write(Box::new(request.clone()))),
            },
            Payload::Request(request) => {
                let request =
                    request.admin_request.as_ref().filter(|request| Cluster::is_concerned_by(request));
                if request.is_some() {
                    self.oldest_writer = self.oldest_writer.max(Some(EtcdVersion::V3_5));
                }
                request.cloned().map(ClusterEvent::Request)
            }
        })
    }

    fn within(&self, indexes: Range<LogIndex>) -> impl Iterator<Item = &(LogIndex, ClusterEvent)> {
        self.events.iter().filter(move |(index, _)| indexes.contains(index))
    }
}

/// Visits the entries at `indexes` in order, about [`CHUNK_BYTES`] at a time.
pub(super) fn for_each_chunk(
    log: &Log,
    mut indexes: Range<LogIndex>,
    mut visit: impl FnMut(Vec<raftpb::Entry>) -> Result<(), FatalError>,
) -> Result<(), FatalError> {
    while !indexes.is_empty() {
        let entries = log.entries(indexes.clone(), CHUNK_BYTES)?;
        indexes.start += entries.len() as u64;
        visit(entries)?;
    }
    Ok(())
}

/// Reads the cluster from a db, after checking that the db is etcd's, and of a known storage version.
pub(super) fn load_cluster(reader: &DbReader, applied: LogIndex) -> Result<Cluster, FatalError> {
    // A db that has applied nothing may have been caught before etcd made its buckets.
    if !reader.has(EtcdBucket::Key)? && (applied > LogIndex::ZERO || reader.has_foreign_buckets()?) {
        return Err(
            Unusable::MissingBucket { db: reader.path().to_owned(), bucket: EtcdBucket::Key.name() }.into()
        );
    }
    if let Some(version) = reader.get(schema::STORAGE_VERSION, schema::parse_text)? {
        Cluster::require_known(version)?;
    }
    Ok(Cluster::load(reader, EtcdVersion::OLDEST)?)
}

/// Whether a replay has arrived at the roles that a db holds, in its conf state and in its learners' records.
fn has_roles_of(
    replayed: &Membership,
    stored: &Membership,
    stored_conf_state: &Option<raftpb::ConfState>,
) -> bool {
    let ids = |ids: &[u64]| ids.iter().copied().map(MemberId).collect::<BTreeSet<_>>();
    let flag = |membership: &Membership, id| membership.members.get(id).map(|member| member.is_learner);
    let has_conf_state = stored_conf_state.as_ref().is_none_or(|state| {
        ids(&state.voters) == replayed.voters && ids(&state.learners) == replayed.learners
    });
    has_conf_state && replayed.learners.iter().all(|id| flag(replayed, id) == flag(stored, id))
}

/// The oldest etcd that could have written the db. Only 3.5 and later store a term.
fn oldest_writer_of(db: &CommittedDb) -> Result<EtcdVersion, FatalError> {
    let stated =
        db.reader.get(schema::STORAGE_VERSION, schema::parse_text::<Version>)?.and_then(EtcdVersion::of);
    Ok(stated.unwrap_or(if db.applied.term.is_some() { EtcdVersion::V3_5 } else { EtcdVersion::OLDEST }))
}
