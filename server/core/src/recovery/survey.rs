//! One pass over the log after the snapshot, for what the db cannot be trusted to know.

use std::ops::Range;

use retcd_formats::logpb::logged_request::Admin;
use retcd_formats::v2store::UserData;
use retcd_formats::{Dialect, EtcdVersion, MemberChange, Payload, Roster, Version, raftpb, schema};
use retcd_mvcc::Committed;
use retcd_wal::Log;

use super::plan::load_cluster;
use crate::machine::translate_v2;
use crate::{Cluster, Halt};

const CHUNK_BYTES: usize = 4 << 20;

/// The entries that concern the cluster itself. There are few.
#[derive(Default)]
pub struct Survey {
    events: Vec<(u64, Event)>,
    /// The oldest etcd that could have written all the entries.
    oldest_writer: Option<EtcdVersion>,
}

pub(super) type V2Store = (Roster, UserData);

enum Event {
    Change(MemberChange),
    Request(Admin),
}

impl Survey {
    /// Also proves that every entry can be applied, before anything is touched.
    pub(super) fn of(log: &Log) -> Result<Survey, Halt> {
        let mut survey = Survey::default();
        for_each_chunk(log, log.first_index()..log.last_index() + 1, |entries| {
            entries.iter().try_for_each(|entry| survey.add(entry))
        })?;
        Ok(survey)
    }

    pub fn add(&mut self, entry: &raftpb::Entry) -> Result<(), Halt> {
        let index = entry.index();
        let event = match Payload::decode(entry).map_err(|cause| Halt::BadEntry { index, cause })? {
            Payload::Empty => None,
            Payload::MemberChange { change, .. } => Some(Event::Change(change)),
            Payload::V2(request) => translate_v2(index, &request)?.map(Event::Request),
            Payload::Request(request) => {
                let concerns_cluster = |request: &Admin| {
                    matches!(
                        request,
                        Admin::ClusterVersionSet(_) | Admin::MemberAttributesSet(_) | Admin::DowngradeSet(_)
                    )
                };
                let request = request.admin.filter(concerns_cluster);
                if request.is_some() {
                    self.oldest_writer = self.oldest_writer.max(Some(EtcdVersion::V3_5));
                }
                request.map(Event::Request)
            }
        };
        if Dialect::of(entry) == Dialect::Google {
            self.oldest_writer = Some(EtcdVersion::V3_7);
        }
        self.events.extend(event.map(|event| (index, event)));
        Ok(())
    }

    /// The cluster as of a db's last entry, given what the snapshot at `snapshot_index` says.
    pub fn cluster_at(
        &self,
        db: Option<&Committed>,
        snapshot_index: u64,
        v2: Option<V2Store>,
        conf_state: Option<&raftpb::ConfState>,
        learners_max: usize,
    ) -> Result<Cluster, Halt> {
        let applied = db.map_or(0, |db| db.applied.index);
        let stored = db.map_or_else(|| Ok(Cluster::empty()), |db| load_cluster(&db.tables, applied))?;
        let assumed =
            db.map(oldest_writer_of).transpose()?.max(self.oldest_writer).unwrap_or(EtcdVersion::OLDEST);
        let is_trusted = stored.version().is_some_and(EtcdVersion::trusts_members_bucket);
        let mut cluster = Cluster { assumed, ..stored }.corrected_by(v2, conf_state)?;
        let since_snapshot = snapshot_index + 1..applied + 1;
        if is_trusted {
            self.replay_promotions(&mut cluster, since_snapshot);
        } else {
            self.replay(&mut cluster, since_snapshot, learners_max)?;
        }
        Ok(cluster)
    }

    /// Applies the events of these entries.
    pub fn replay(
        &self,
        cluster: &mut Cluster,
        indexes: Range<u64>,
        learners_max: usize,
    ) -> Result<(), Halt> {
        for (index, event) in self.within(indexes) {
            match event {
                Event::Change(change) if cluster.check(change, learners_max).is_ok() => {
                    cluster.change(change)
                }
                Event::Change(_) => {}
                Event::Request(request) => cluster.apply(*index, request)?,
            }
        }
        Ok(())
    }

    /// Applies only the promotions: one that etcd 3.5 failed to store stays lost through an upgrade.
    fn replay_promotions(&self, cluster: &mut Cluster, indexes: Range<u64>) {
        for (_, event) in self.within(indexes) {
            if let Event::Change(promotion @ MemberChange::Promote(_)) = event {
                cluster.change(promotion);
            }
        }
    }

    fn within(&self, indexes: Range<u64>) -> impl Iterator<Item = &(u64, Event)> {
        self.events.iter().filter(move |(index, _)| indexes.contains(index))
    }
}

pub(super) fn for_each_chunk(
    log: &Log,
    mut indexes: Range<u64>,
    mut visit: impl FnMut(Vec<raftpb::Entry>) -> Result<(), Halt>,
) -> Result<(), Halt> {
    while !indexes.is_empty() {
        let entries = log.entries(indexes.clone(), CHUNK_BYTES)?;
        indexes.start += entries.len() as u64;
        visit(entries)?;
    }
    Ok(())
}

fn oldest_writer_of(db: &Committed) -> Result<EtcdVersion, Halt> {
    let stated =
        db.tables.get(schema::STORAGE_VERSION, schema::parse_text::<Version>)?.and_then(EtcdVersion::of);
    Ok(stated.unwrap_or(if db.applied.term.is_some() { EtcdVersion::V3_5 } else { EtcdVersion::OLDEST }))
}
