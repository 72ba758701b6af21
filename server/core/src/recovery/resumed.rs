//! Writes a fresh log for a db that has already applied entries, as a repair needs. The log begins with a
//! snapshot at the db's last entry.

use retcd_formats::raftpb::{Entry, HardState, Snapshot, SnapshotMetadata};
use retcd_formats::{Term, schema, walpb};
use retcd_mvcc::{Committer, Edits};

use super::bootstrap::create_log;
use crate::{Cluster, DataDir, FatalError, Identity, StageSettings};

/// What a member knows besides its db.
pub struct ResumedMember {
    pub identity: Identity,
    /// The cluster as of the db's last entry.
    pub cluster: Cluster,
    /// The term of that entry.
    pub entry_term: Term,
    pub hard_state: HardState,
    /// The entries after the db's last.
    pub entries: Vec<Entry>,
}

impl ResumedMember {
    /// Writes the snapshot and the log into a dir that holds only the db. The dir then looks like that of a
    /// follower which has installed a snapshot. `edits` are made to the db too.
    pub fn write_around(
        self,
        committer: Committer,
        mut edits: Edits,
        dir: &DataDir,
        settings: &StageSettings,
    ) -> Result<(), FatalError> {
        let ResumedMember { identity, cluster, entry_term, hard_state, entries } = self;
        let db = committer.committed_db();
        let stores_raft_state = cluster.effective_version().stores_raft_state();
        let index = Some(db.applied.index.0);
        let term = Some(entry_term.0);
        let conf_state = cluster.membership.conf_state();
        cluster.save_over(&Cluster::load(&db.reader, cluster.assumed)?, &mut edits);
        if stores_raft_state {
            edits.set(schema::TERM, entry_term.to_be_bytes());
        }
        committer.amend(&edits)?;

        dir.snaps().save(&Snapshot {
            data: Some(cluster.v2_store().into()),
            metadata: Some(SnapshotMetadata { conf_state: Some(conf_state.clone()), index, term }),
        })?;
        let mut wal = create_log(dir, identity, &[], None, settings)?;
        wal.append_snapshot(&walpb::Snapshot {
            index,
            term,
            conf_state: stores_raft_state.then_some(conf_state),
        })?;
        wal.flush()?;
        wal.append(&entries, Some(&hard_state))?;
        Ok(wal.sync()?)
    }
}
