//! What a member gives to a peer that compares with it or heals from it. A member that doubts its own db gives
//! nothing, so that it can neither spread damage nor outvote a sound peer.

use std::sync::Arc;

use retcd_formats::LogIndex;
use retcd_mvcc::DbReader;

use crate::{AppliedState, Requester};

/// A db to send as a backup. Each page is verified as it is copied.
pub struct DbForPeer {
    pub reader: DbReader,
    /// Whether its checksums are confirmed, so that they vouch for its whole content.
    pub is_vouched_for: bool,
}

impl Requester {
    /// The state of which to give a peer a [`PeerDigest`](super::PeerDigest). It holds all that was committed
    /// before the call.
    pub async fn state_for_peer(&self) -> Result<Arc<AppliedState>, String> {
        self.refuse_if_fenced()?;
        self.linearize().await.map_err(|refusal| refusal.to_string())?;
        self.refuse_if_fenced()?;
        Ok(Arc::clone(&self.shared.state()))
    }

    /// The db for a peer that needs one which has applied the entry at `index_min`.
    pub async fn db_for_peer(&self, index_min: LogIndex) -> Result<DbForPeer, String> {
        self.refuse_if_fenced()?;
        if let Some(damage) = self.shared.damage() {
            return Err(format!("its own db is damaged: {damage}"));
        }
        if self.shared.state().applied < index_min {
            self.linearize().await.map_err(|refusal| format!("it cannot catch up: {refusal}"))?;
        }
        let reader = self.flush().await?.reader;
        let is_vouched_for = reader.checksums().is_some_and(|checksums| checksums.is_confirmed());
        Ok(DbForPeer { reader, is_vouched_for })
    }

    fn refuse_if_fenced(&self) -> Result<(), String> {
        match self.shared.condition.status().fence {
            Some(fence) => Err(format!("it is fenced, because {fence}")),
            None => Ok(()),
        }
    }
}
