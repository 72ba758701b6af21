//! `--force-new-cluster`, which makes a member the only one in its cluster.
//!
//! A sole voter loses nothing, and only logs the removal of its learners. Any other member may lack
//! acknowledged writes, so it also raises the revision, which makes clients start over.

use std::collections::BTreeSet;
use std::time::SystemTime;

use prost::Message;
use retcd_formats::raftpb::{EntryType, HardState, Snapshot, SnapshotMetadata};
use retcd_formats::{LogIndex, Member, MemberChange, MemberId, Membership, Term, schema, walpb};
use retcd_mvcc::{Committer, Edits};
use retcd_wal::Wal;

use super::cluster_entries::for_each_chunk;
use super::{Bump, Replay};
use crate::{Cluster, DataDir, FatalError, StageSettings, Unusable};

const COPY_CHUNK_BYTES: usize = 1 << 20;

/// What `--force-new-cluster` needs besides the data dir.
#[derive(Clone, Debug)]
pub struct ForceAlone {
    /// The member's peer URLs, which are used only if the cluster has no record of it.
    pub peer_urls: Vec<String>,
    /// The time from which the raised revision is derived.
    pub now: SystemTime,
}

/// A member whose db has applied all that is known to be committed.
pub(super) struct ForcedMember<'a> {
    pub id: MemberId,
    /// The cluster as of the db's last entry.
    pub cluster: Cluster,
    pub committer: &'a Committer,
    pub wal: &'a mut Wal,
    pub hard_state: HardState,
}

impl ForceAlone {
    /// Whether other members may have acknowledged writes that this one lacks.
    pub(super) fn may_lose_writes(cluster: &Cluster, id: MemberId) -> bool {
        cluster.membership.conf_state().voters != [id.0]
    }

    /// For a sole voter, which loses nothing: logs the removal of its learners, and commits its whole log.
    /// `cluster` is as of the log's end.
    pub(super) fn remove_learners(
        cluster: &Cluster,
        id: MemberId,
        wal: &mut Wal,
        hard_state: &mut HardState,
    ) -> Result<(), FatalError> {
        let dialect = cluster.effective_version().dialect();
        let mut entries = Vec::new();
        let learners = cluster.membership.members.keys().filter(|other| **other != id);
        for (learner, index) in learners.zip(LogIndex::each_in(wal.log().last_index() + 1..LogIndex::MAX)) {
            let data = MemberChange::Remove(*learner).to_conf_change(0, dialect).encode_to_vec();
            entries.push(dialect.entry(
                EntryType::EntryConfChange,
                hard_state.raft_term(),
                index,
                data.into(),
            ));
        }
        // A sole voter's commit index is taken as proof that its entries were synced, so it gets a write of
        // its own.
        wal.append(&entries, None)?;
        wal.sync()?;
        hard_state.commit = Some(wal.log().last_index().0);
        wal.append(&[], Some(hard_state))?;
        Ok(wal.sync()?)
    }

    /// Leaves the dir as if a leader had just sent a snapshot, which holds the whole log, no other member,
    /// and a raised revision. The next [`RecoveryPlan`](super::RecoveryPlan) installs it.
    ///
    /// No log entry can raise the revision. With a snapshot, whoever joins later is sent the db instead of
    /// the old log, and a crash leaves either all of the change or none of it.
    pub(super) fn leave_snapshot(
        &self,
        forced_member: ForcedMember<'_>,
        dir: &DataDir,
        settings: &StageSettings,
    ) -> Result<(), FatalError> {
        let ForcedMember { id, cluster, committer, wal, hard_state } = forced_member;
        let index = wal.log().last_index() + 1;
        let term = hard_state.raft_term().max(Term::FIRST);
        let mut copy = copy_as_received(committer, dir, index)?;

        // Entries that this member does not know to be committed may have been acknowledged by others.
        let mut replay = Replay::new(copy.committed_db().clone(), cluster, settings)?;
        for_each_chunk(wal.log(), copy.committed_db().applied.index + 1..index, |entries| {
            for entry in entries.iter() {
                replay.apply(entry)?;
            }
            replay.commit(&mut copy)
        })?;
        let (offline_store, mut cluster) = replay.finish()?;
        let revision = offline_store.revision();
        drop(offline_store);
        self.leave_alone(&mut cluster.membership, id);

        let bump = Bump::by(Bump::count_at(self.now, revision), revision);
        let bump = bump.ok_or(Unusable::RevisionTooHigh { revision })?;
        let stores_raft_state = cluster.effective_version().stores_raft_state();
        let mut edits = Edits::default();
        bump.add_to(&mut edits);
        cluster.save_over(&Cluster::load(&copy.committed_db().reader, cluster.assumed)?, &mut edits);
        edits.set(schema::CONSISTENT_INDEX, index.to_be_bytes());
        if stores_raft_state {
            edits.set(schema::TERM, term.to_be_bytes());
        }
        copy.amend(&edits)?;

        let conf_state = cluster.membership.conf_state();
        dir.snaps().save(&Snapshot {
            data: Some(cluster.v2_store().into()),
            metadata: Some(SnapshotMetadata {
                conf_state: Some(conf_state.clone()),
                index: Some(index.0),
                term: Some(term.0),
            }),
        })?;
        wal.append_snapshot(&walpb::Snapshot {
            index: Some(index.0),
            term: Some(term.0),
            conf_state: stores_raft_state.then_some(conf_state),
        })?;
        wal.sync()?;
        wal.append(&[], Some(&HardState { commit: Some(index.0), term: Some(term.0), ..hard_state }))?;
        wal.sync()?;
        tracing::warn!(
            "old-revision" = revision.0,
            revision = bump.revision().0,
            "removed the other voters, which may have had later writes; raised the revision and marked it \
             compacted, so that clients start over"
        );
        Ok(())
    }

    /// Removes every other member, and makes this one a voter. It goes by Raft's roles as well as by the
    /// records, since the two can differ.
    fn leave_alone(&self, membership: &mut Membership, id: MemberId) {
        let mut others: BTreeSet<MemberId> = membership.members.keys().copied().collect();
        others.extend(&membership.voters);
        others.extend(&membership.learners);
        others.remove(&id);
        for other in others {
            membership.remove(other);
        }
        if !membership.members.contains_key(&id) {
            membership.add(Member { id, peer_urls: self.peer_urls.clone(), ..Member::default() });
        }
        membership.promote(id);
        assert!(
            membership.voters.iter().eq([&id]) && membership.learners.is_empty(),
            "a forced member is the only one in its cluster"
        );
    }
}

/// Copies the db to where that of a leader's snapshot at `index` would arrive.
fn copy_as_received(committer: &Committer, dir: &DataDir, index: LogIndex) -> Result<Committer, FatalError> {
    let original = committer.committed_db().reader.tx();
    let mut copy = dir.snaps().receive_db(index)?;
    let mut chunk = vec![0; COPY_CHUNK_BYTES];
    for offset in (0..original.size_bytes()).step_by(COPY_CHUNK_BYTES) {
        let len = original.read_copy_at(&mut chunk, offset).map_err(retcd_mvcc::StoreFault::from)?;
        copy.write(&chunk[..len])?;
    }
    Ok(Committer::open(dir.disk().clone(), &copy.finish()?)?)
}
