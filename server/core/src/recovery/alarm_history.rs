//! Finds in the log how the raised alarms came about.
//!
//! An etcd 3.5 member acts on the last change of alarms that it has seen, not on the alarms in its db. To
//! follow such peers, a member that restarts under an alarm has to know that change too.

use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::{MemberId, Payload, walpb};
use retcd_mvcc::{CommittedDb, Edits};
use retcd_wal::Scan;

use super::cluster_entries::for_each_chunk;
use crate::Alarms;

/// Returns the db's alarms with their history, or `None` if there are no alarms or the log cannot be read.
pub(super) fn recall(scan: &Scan, db: &CommittedDb) -> Option<Alarms> {
    let mut stored = Alarms::load(&db.reader).ok().filter(|stored| !stored.is_empty())?;
    let mut starts = scan.snapshots().to_vec();
    starts.push(walpb::Snapshot::default());
    starts.sort_by_key(|record| record.log_index());
    // The log is read from the oldest snapshot that it still leads on from.
    let log = starts.iter().find_map(|record| scan.log_after(record).ok())?;

    let mut alarms = Alarms::default();
    let replayed = for_each_chunk(&log, log.first_index()..db.applied.index + 1, |entries| {
        for payload in entries.iter().filter_map(|entry| Payload::decode(entry).ok()) {
            replay(payload, &mut alarms);
        }
        Ok(())
    });
    // Nothing else needs these old entries, so a flaw in them must not stop the start.
    replayed.ok()?;
    stored.learn_from(&alarms);
    Some(stored)
}

fn replay(payload: Payload, alarms: &mut Alarms) {
    let admin = match payload {
        Payload::Request(request) => {
            if let Some(StoreRequest::Alarm(alarm)) = &request.store_request {
                alarms.apply(alarm, &mut Edits::default());
            }
            request.admin_request
        }
        Payload::V2(request) => request.to_admin().ok().flatten(),
        Payload::Empty | Payload::MemberChange { .. } => None,
    };
    if let Some(AdminRequest::MemberAttributesSet(set)) = admin {
        alarms.note_start(MemberId(set.member_id));
    }
}
