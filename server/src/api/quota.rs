//! The limit on the db's size. It is checked before proposing: in apply only the alarm counts, because
//! members' files differ in size.

use retcd_config::Config;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType};
use retcd_formats::logpb::logged_request::Store;

use crate::node::{Change, Node};

#[derive(Clone)]
pub struct Quota {
    node: Node,
    bytes: u64,
}

impl Quota {
    pub fn new(node: &Node, config: &Config) -> Quota {
        Quota { node: node.clone(), bytes: config.quota_backend_bytes }
    }

    pub async fn check(&self, request: &Store) -> Result<(), Refusal> {
        let (needed, size) =
            (retcd_core::space_needed(request), self.node.state().view.committed().tables.size_bytes());
        if needed == 0 || size + needed < self.bytes {
            // Apply would refuse it, were it not for 3.4's way of looking.
            let state = self.node.state();
            let slips_through = needed > 0 && !state.cluster.rules().finds_nested_puts();
            return if slips_through && state.alarms.has(AlarmType::Nospace) {
                Err(Refusal::NoSpace)
            } else {
                Ok(())
            };
        }
        Box::pin(self.raise_alarm(size)).await;
        Err(Refusal::NoSpace)
    }

    async fn raise_alarm(&self, size: u64) {
        let (alarm, member_id) = (AlarmType::Nospace.into(), self.node.id().0);
        if self.node.state().alarms.list(alarm).iter().any(|raised| raised.member_id == member_id) {
            return;
        }
        tracing::warn!(
            "db-size-bytes" = size,
            "quota-size-bytes" = self.bytes,
            "alarm raised: NOSPACE; compact, defragment and disarm the alarm, or raise --quota-backend-bytes"
        );
        let request = AlarmRequest { action: AlarmAction::Activate.into(), member_id, alarm };
        // If this fails, the next write tries again.
        _ = self.node.propose_as_root(Change::Store(Store::Alarm(request))).await;
    }
}
