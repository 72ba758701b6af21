use std::collections::BTreeSet;

use prost::Message;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmMember, AlarmRequest, AlarmType};
use retcd_formats::schema::Bucket;
use retcd_mvcc::{Edits, Fault, Tables};

/// Raised alarms, by kind and member. An alarm for any member binds them all.
#[derive(Clone, Debug, Default)]
pub struct Alarms(BTreeSet<(i32, u64)>);

impl Alarms {
    pub(crate) fn load(tables: &Tables) -> Result<Alarms, Fault> {
        let stored =
            tables.rows(Bucket::Alarm, |key, _| retcd_formats::decode::<AlarmMember>("an alarm", key))?;
        Ok(Alarms(stored.into_iter().map(|stored| (stored.alarm, stored.member_id)).collect()))
    }

    pub fn has(&self, kind: AlarmType) -> bool {
        self.0.iter().any(|&(raised, _)| raised == kind as i32)
    }

    /// `kind` 0 lists all.
    pub fn list(&self, kind: i32) -> Vec<AlarmMember> {
        let matching = self.0.iter().filter(|(raised, _)| kind == 0 || *raised == kind);
        matching.map(|&(alarm, member_id)| AlarmMember { member_id, alarm }).collect()
    }

    /// Returns the alarms to answer with.
    pub(crate) fn apply(&mut self, request: &AlarmRequest, edits: &mut Edits) -> Vec<AlarmMember> {
        let (id, alarm) = (
            (request.alarm, request.member_id),
            AlarmMember { member_id: request.member_id, alarm: request.alarm },
        );
        match AlarmAction::try_from(request.action) {
            Ok(AlarmAction::Get) => return self.list(request.alarm),
            Ok(AlarmAction::Activate) if request.alarm != 0 => {
                self.0.insert(id);
                edits.put(Bucket::Alarm, alarm.encode_to_vec(), []);
            }
            Ok(AlarmAction::Deactivate) if self.0.remove(&id) => {
                edits.delete(Bucket::Alarm, alarm.encode_to_vec())
            }
            _ => return Vec::new(),
        }
        vec![alarm]
    }
}
