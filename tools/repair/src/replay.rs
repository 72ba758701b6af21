//! Replays a data dir's log on a base, in memory.

use retcd_core::Replay;
use retcd_formats::LogIndex;

use crate::base::Base;
use crate::{DirContents, Result, for_reading, membership};

impl DirContents {
    /// A base with the entries through `last` applied in memory, only to be read.
    pub(crate) fn replay(&self, base: &Base, last: LogIndex) -> Result<Replay> {
        let settings = for_reading(self.settings());
        let mut replay = Replay::new(base.db.clone(), membership::as_of(self, &base.db)?, &settings)?;
        self.for_each_entry(base.applied() + 1..last + 1, |entry| Ok(replay.apply(entry)?))?;
        Ok(replay)
    }
}
