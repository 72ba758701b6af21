//! The raised alarms, and the last change to them.
//!
//! etcd 3.5 acts on the last change of alarms that a member has applied since it started. To predict what
//! such a peer does, this also records which members have started since that change.

use std::collections::BTreeSet;

use prost::Message;
use retcd_formats::MemberId;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmMember, AlarmRequest, AlarmType};
use retcd_formats::schema::EtcdBucket;
use retcd_mvcc::{DbReader, Edits, StoreFault};

#[derive(Clone, Debug, Default)]
pub struct Alarms {
    /// The alarms, as `(kind, member id)`. An alarm that is raised for one member applies to all.
    raised: BTreeSet<(i32, u64)>,
    last_change: Option<AlarmChange>,
    /// The db does not store the last change. Until one has been applied or found in the log, it is a guess.
    is_history_guessed: bool,
    /// The members that have started since that change, and so know only what their db holds.
    started_since: BTreeSet<MemberId>,
}

/// The first alarm of a kind has been raised, or the last of a kind cleared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AlarmChange {
    Raised(AlarmType),
    Cleared,
}

impl Alarms {
    pub(crate) fn load(reader: &DbReader) -> Result<Alarms, StoreFault> {
        let stored =
            reader.rows(EtcdBucket::Alarm, |key, _| retcd_formats::decode::<AlarmMember>("an alarm", key))?;
        let raised = stored.into_iter().map(|stored| (stored.alarm, stored.member_id)).collect();
        let mut alarms = Alarms { raised, ..Alarms::default() };
        alarms.is_history_guessed = !alarms.is_empty();
        // If only one kind is raised, its raising is most likely the last thing that has happened.
        alarms.last_change = match (alarms.has(AlarmType::Nospace), alarms.has(AlarmType::Corrupt)) {
            (true, false) => Some(AlarmChange::Raised(AlarmType::Nospace)),
            (false, true) => Some(AlarmChange::Raised(AlarmType::Corrupt)),
            _ => None,
        };
        Ok(alarms)
    }

    /// Adopts the history of `other`, which was replayed from the log, if it has led to the same alarms.
    /// Otherwise these alarms are older than that history, and only the starts of members in it are of use.
    pub(crate) fn learn_from(&mut self, other: &Alarms) {
        if self.raised == other.raised {
            self.clone_from(other);
        } else if other.last_change.is_none() {
            self.started_since.clone_from(&other.started_since);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.raised.is_empty()
    }

    pub fn has(&self, kind: AlarmType) -> bool {
        self.raised.iter().any(|&(raised, _)| raised == kind as i32)
    }

    /// Lists the alarms of one kind, or all alarms if `kind` is 0.
    pub fn list(&self, kind: i32) -> Vec<AlarmMember> {
        let matching = self.raised.iter().filter(|(raised, _)| kind == 0 || *raised == kind);
        matching.map(|&(alarm, member_id)| AlarmMember { member_id, alarm }).collect()
    }

    pub(crate) fn last_change(&self) -> Option<AlarmChange> {
        self.last_change
    }

    pub(crate) fn is_history_guessed(&self) -> bool {
        self.is_history_guessed
    }

    /// The last change, if the member has been running since.
    pub(crate) fn change_seen_by(&self, member: MemberId) -> Option<AlarmChange> {
        self.last_change.filter(|_| !self.started_since.contains(&member))
    }

    /// Records that a member has started. The log shows that, because every member logs its attributes at
    /// each start, and at no other time.
    pub(crate) fn note_start(&mut self, member: MemberId) {
        self.started_since.insert(member);
    }

    /// Applies an alarm request, and returns the alarms for its response.
    pub(crate) fn apply(&mut self, request: &AlarmRequest, edits: &mut Edits) -> Vec<AlarmMember> {
        let id = (request.alarm, request.member_id);
        let alarm = AlarmMember { member_id: request.member_id, alarm: request.alarm };
        let kind = request.alarm();
        let had_kind = self.has(kind);
        match AlarmAction::try_from(request.action) {
            Ok(AlarmAction::Get) => return self.list(request.alarm),
            Ok(AlarmAction::Activate) if request.alarm != 0 => {
                self.raised.insert(id);
                edits.put(EtcdBucket::Alarm, alarm.encode_to_vec(), []);
            }
            Ok(AlarmAction::Deactivate) if self.raised.contains(&id) => {
                self.raised.remove(&id);
                edits.delete(EtcdBucket::Alarm, alarm.encode_to_vec());
            }
            _ => return Vec::new(),
        }
        if self.has(kind) != had_kind {
            self.last_change = Some(if had_kind { AlarmChange::Cleared } else { AlarmChange::Raised(kind) });
            self.is_history_guessed = false;
            self.started_since.clear();
        }
        vec![alarm]
    }
}
