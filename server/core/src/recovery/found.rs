//! Making the files of a new member.

use prost::Message;
use retcd_formats::raftpb::{EntryType, HardState};
use retcd_formats::{EtcdVersion, Member, MemberChange, walpb};
use retcd_wal::Wal;

use crate::{DataDir, Halt, Identity, Settings, Unusable};

/// Whether the dir holds a member. One that holds a part of one is an error: it must never start empty.
pub fn is_initialised(dir: &DataDir) -> Result<bool, Halt> {
    let (disk, snaps) = (&**dir.disk(), dir.snaps());
    if retcd_wal::exists(disk, dir.wal())? {
        return Ok(true);
    }
    let no_log = |found| Unusable::NoLog { found, wal_dir: dir.wal().to_owned() };
    if disk.stat(snaps.path())?.is_some() {
        let is_data = |name: &String| name == "db" || name.ends_with(".snap") || name.ends_with(".snap.db");
        if let Some(name) = disk.list(snaps.path())?.into_iter().rfind(is_data) {
            return Err(no_log(snaps.path().join(name)).into());
        }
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

/// Writes the log of a new member, from which recovery then builds the rest. `founders` is empty for
/// one that joins a running cluster. Each founder writes these entries itself, so they must be etcd's.
pub fn found(
    dir: &DataDir,
    identity: Identity,
    founders: &[Member],
    version: EtcdVersion,
    settings: &Settings,
) -> Result<(), Halt> {
    let mut founders = founders.to_vec();
    founders.sort_by_key(|member| member.id);
    let dialect = version.dialect();
    let add = |(member, index)| {
        let change = MemberChange::Add(member).to_conf_change(0, dialect);
        dialect.entry(EntryType::EntryConfChange, 1, index, change.encode_to_vec().into())
    };
    let entries: Vec<_> = founders.into_iter().zip(1..).map(add).collect();
    let hard_state =
        entries.last().map(|last| HardState { term: Some(1), vote: Some(0), commit: last.index });
    let metadata = walpb::Metadata { node_id: Some(identity.member.0), cluster_id: Some(identity.cluster.0) };
    dir.disk().create_dir_all(dir.snaps().path())?;
    Wal::create(
        dir.disk().clone(),
        dir.wal(),
        metadata,
        &entries,
        hard_state.as_ref(),
        settings.wal_options(),
    )?;
    Ok(())
}
