//! One pass over the log after the snapshot, for what the db cannot be trusted to know.

use std::ops::Range;

use retcd_formats::logpb::logged_request::Admin;
use retcd_formats::{Dialect, EtcdVersion, MemberChange, Payload, raftpb};
use retcd_wal::Log;

use crate::machine::translate_v2;
use crate::{Cluster, Halt};

const CHUNK_BYTES: usize = 4 << 20;

/// The entries that concern the cluster itself. There are few.
pub(super) struct Survey {
    events: Vec<(u64, Event)>,
    /// The oldest etcd that could have written all the entries.
    pub oldest_writer: EtcdVersion,
}

enum Event {
    Change(MemberChange),
    Request(Admin),
}

impl Survey {
    /// Also proves that every entry can be applied, before anything is touched.
    pub fn of(log: &Log) -> Result<Survey, Halt> {
        let mut survey = Survey { events: Vec::new(), oldest_writer: EtcdVersion::OLDEST };
        for_each_chunk(log, log.first_index()..log.last_index() + 1, |entries| {
            entries.iter().try_for_each(|entry| survey.add(entry))
        })?;
        Ok(survey)
    }

    fn add(&mut self, entry: &raftpb::Entry) -> Result<(), Halt> {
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
                    self.oldest_writer = self.oldest_writer.max(EtcdVersion::V3_5);
                }
                request.map(Event::Request)
            }
        };
        if Dialect::of(entry) == Dialect::Google {
            self.oldest_writer = EtcdVersion::V3_7;
        }
        self.events.extend(event.map(|event| (index, event)));
        Ok(())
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
    pub fn replay_promotions(&self, cluster: &mut Cluster, indexes: Range<u64>) {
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
