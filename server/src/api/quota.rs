//! The limit on the db's size. It is checked before proposing: in apply only the alarm counts, because
//! members' files differ in size.

use retcd_config::Config;
use retcd_core::State;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType};
use retcd_formats::logpb::logged_request::Store;
use retcd_mvcc::Tables;
use tokio::time::sleep;

use crate::runtime::{Change, Node};

/// No defragmentation is worth less.
const GAIN_BYTES_MIN: u64 = 1 << 20;

#[derive(Clone)]
pub struct Quota {
    node: Node,
    pub bytes: u64,
    defragments_itself: bool,
}

impl Quota {
    pub fn new(node: &Node, config: &Config) -> Quota {
        Quota {
            node: node.clone(),
            bytes: config.quota_backend_bytes,
            defragments_itself: config.auto_defrag,
        }
    }

    /// Whether the file nears the quota, and a defragmentation would take it well away.
    pub fn is_crowded_by_free_pages(&self, db: &Tables) -> bool {
        let free = db.size_bytes() - db.in_use_bytes();
        db.size_bytes() >= self.percent(85) && free >= self.percent(10).max(GAIN_BYTES_MIN)
    }

    pub fn percent(&self, percent: u64) -> u64 {
        (self.bytes / 100).saturating_mul(percent)
    }

    /// Writes may outrun the defragmentation that is coming. They overdraw the quota by a quarter, and
    /// then wait for it.
    async fn finds_room(&self, needed: u64) -> bool {
        // `None` while they must wait.
        let verdict = |state: &State| {
            let db = &state.view.committed().tables;
            let is_coming = self.defragments_itself
                && !*self.node.cannot_defragment.borrow()
                && self.is_crowded_by_free_pages(db)
                && db.in_use_bytes() + needed < self.bytes;
            let fits = db.size_bytes() + needed < if is_coming { self.percent(125) } else { self.bytes };
            (fits || !is_coming || state.alarms.has(AlarmType::Nospace)).then_some(fits)
        };
        let mut cannot_defragment = self.node.cannot_defragment.subscribe();
        tokio::select! {
            _ = self.node.wait_until(|state| verdict(state).is_some()) => {}
            () = async { _ = cannot_defragment.wait_for(|&cannot| cannot).await } => {}
            () = sleep(self.node.request_timeout()) => {}
        }
        verdict(&self.node.state()) == Some(true)
    }

    pub async fn check(&self, request: &Store) -> Result<(), Refusal> {
        let (needed, size) =
            (retcd_core::space_needed(request), self.node.state().view.committed().tables.size_bytes());
        if needed == 0 || size + needed < self.bytes || Box::pin(self.finds_room(needed)).await {
            return Ok(());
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
            advice = "run `retcdctl doctor`, which tells whether space can be reclaimed, or raise --quota-backend-bytes",
            "message exceeded backend quota; raising alarm"
        );
        let request = AlarmRequest { action: AlarmAction::Activate.into(), member_id, alarm };
        // If this fails, the next write tries again.
        _ = self.node.propose_as_root(Change::Store(Store::Alarm(request))).await;
    }
}
