//! Creates the files of a new member, and tells a dir that needs them from one that holds a member.
//!
//! A dir that holds only a part of a member is refused, so that lost files never lead to an empty member.

use prost::Message;
use retcd_formats::raftpb::{ConfState, Entry, EntryType, HardState, Snapshot, SnapshotMetadata};
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{EtcdVersion, LogIndex, Member, MemberChange, Membership, Term, go_json, v2store, walpb};
use retcd_mvcc::{Committer, Edits};
use retcd_wal::Wal;

use super::first_start;
use crate::{DataDir, FatalError, Identity, StageSettings, Unusable};

/// Whether the dir holds a member. It is an error if the dir holds only a part of one, since that must never
/// start empty. The blank db of a failed first start does not count as such a part.
pub fn is_initialised(dir: &DataDir) -> Result<bool, FatalError> {
    let disk = &**dir.disk();
    let snaps = dir.snaps();
    if retcd_wal::exists(disk, dir.wal())? {
        return Ok(true);
    }
    let no_log = |found| Unusable::NoLog { found, wal_dir: dir.wal().to_owned() };
    if disk.stat(snaps.path())?.is_some() {
        // A db that cannot be read may hold anything.
        let is_db_blank = match first_start::inspect_db(dir) {
            Ok(Some(db)) => first_start::is_blank(&db).unwrap_or(false),
            Ok(None) => true,
            Err(_) => false,
        };
        if !is_db_blank {
            return Err(no_log(snaps.db_path()).into());
        }
    }
    if let Some(file) = first_start::later_file(dir)? {
        return Err(no_log(file).into());
    }
    // A running member keeps its next segment ready under such a name, and by then it has filled its db.
    if first_start::has_empty_db(dir)?
        && let Some(file) = first_start::file_ending_in(dir, dir.wal(), &[".tmp"])?
    {
        return Err(no_log(file).into());
    }
    let usual_wal = dir.root().join("member/wal");
    if retcd_wal::exists(disk, &usual_wal)? {
        return Err(no_log(usual_wal).into());
    }
    if disk.stat(&dir.root().join("snap/db"))?.is_some() || retcd_wal::exists(disk, &dir.root().join("wal"))?
    {
        return Err(Unusable::NotADataDir(dir.root().to_owned()).into());
    }
    Ok(false)
}

/// Writes the log of a new member, from which recovery then builds the rest. `founders` is empty for a member
/// that joins a running cluster. Each founder writes the founding entries itself, so they must be the same as
/// etcd's.
pub fn bootstrap(
    dir: &DataDir,
    identity: Identity,
    founders: &[Member],
    version: EtcdVersion,
    settings: &StageSettings,
) -> Result<(), FatalError> {
    let entries = founding_entries(founders, version);
    let hard_state =
        entries.last().map(|last| HardState { term: Some(1), vote: Some(0), commit: last.index });
    dir.disk().create_dir_all(dir.snaps().path())?;
    first_start::remove_blank_db(dir)?;
    create_log(dir, identity, &entries, hard_state, settings)?;
    Ok(())
}

/// Makes a founder of a new cluster out of a dir that holds only a db, as a restore does. The log
/// begins with a snapshot, so that whoever joins later is sent the db. `edits` are made to it too.
pub fn bootstrap_on_db(
    dir: &DataDir,
    identity: Identity,
    founders: &[Member],
    version: EtcdVersion,
    mut edits: Edits,
    settings: &StageSettings,
) -> Result<(), FatalError> {
    let membership = Membership::of(founders.iter().cloned());
    let entries = founding_entries(founders, version);
    let snaps = dir.snaps();
    let index = entries.len() as u64;

    let committer = Committer::open(dir.disk().clone(), &snaps.db_path())?;
    for bucket in [EtcdBucket::Members, EtcdBucket::MembersRemoved] {
        for id in committer.committed_db().reader.rows(bucket, |id, _| Ok(id.to_vec()))? {
            edits.delete(bucket, id);
        }
    }
    for member in founders {
        edits.put(EtcdBucket::Members, member.id.to_string(), go_json::to_string(member));
    }
    edits.set(schema::CONSISTENT_INDEX, index.to_be_bytes());
    if version.stores_raft_state() {
        edits.set(schema::TERM, Term::FIRST.to_be_bytes());
    }
    committer.amend(&edits)?;

    let conf_state = ConfState { auto_leave: version.dialect().field(false), ..membership.conf_state() };
    let hard_state =
        HardState { term: Some(1), vote: conf_state.voters.first().copied(), commit: Some(index) };
    snaps.save(&Snapshot {
        data: Some(v2store::encode(&membership, &Default::default()).into()),
        metadata: Some(SnapshotMetadata {
            conf_state: Some(conf_state.clone()),
            index: Some(index),
            term: Some(1),
        }),
    })?;
    let mut wal = create_log(dir, identity, &entries, Some(hard_state), settings)?;
    let conf_state = version.stores_raft_state().then_some(conf_state);
    wal.append_snapshot(&walpb::Snapshot { index: Some(index), term: Some(1), conf_state })?;
    Ok(wal.sync()?)
}

/// One entry of term 1 for each founder, which adds it. They are in the order of their ids.
fn founding_entries(founders: &[Member], version: EtcdVersion) -> Vec<Entry> {
    let mut founders = founders.to_vec();
    founders.sort_by_key(|member| member.id);
    let dialect = version.dialect();
    let add = |(member, index)| {
        let change = MemberChange::Add(member).to_conf_change(0, dialect);
        dialect.entry(EntryType::EntryConfChange, Term::FIRST, LogIndex(index), change.encode_to_vec().into())
    };
    founders.into_iter().zip(1..).map(add).collect()
}

pub(super) fn create_log(
    dir: &DataDir,
    identity: Identity,
    entries: &[Entry],
    hard_state: Option<HardState>,
    settings: &StageSettings,
) -> Result<Wal, FatalError> {
    let metadata = walpb::Metadata { node_id: Some(identity.member.0), cluster_id: Some(identity.cluster.0) };
    let options = settings.wal_options();
    Ok(Wal::create(dir.disk().clone(), dir.wal(), metadata, entries, hard_state.as_ref(), options)?)
}
