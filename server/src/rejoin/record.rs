//! The record of a rejoin that is under way, from which a later start resumes it.
//!
//! It is `rejoin.json` in the data dir, beside `member` and not in it, because that folder is set aside. It
//! is replaced whole or not at all.

use std::path::PathBuf;

use retcd_core::{DataDir, FatalError, Identity};
use retcd_disk::Access;
use retcd_formats::MemberId;
use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "rejoin.json";
const FILE_BYTES_MAX: u64 = 1 << 20;

/// The default is a rejoin that knows nothing and has done nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RejoinRecord {
    pub cluster: Option<u64>,
    /// The member whose files are given up.
    pub lost_log: Option<MemberId>,
    /// The member whose removal this rejoin has asked for. Only that entitles it to add a learner.
    pub removed: Option<MemberId>,
    /// The member that takes the old one's place.
    pub new: Option<MemberId>,
    pub owes_promotion: bool,
    /// The peer URLs that the new member is to have.
    pub own_peer_urls: Vec<String>,
    /// Where to find the cluster once the old files are gone.
    pub other_peer_urls: Vec<String>,
}

impl RejoinRecord {
    /// A record that cannot be parsed counts as missing. That is safe, since without one a member never adds
    /// itself to a cluster that does not list it.
    pub fn load(dir: &DataDir) -> Result<Option<RejoinRecord>, FatalError> {
        let path = path_in(dir);
        if dir.disk().stat(&path)?.is_none() {
            return Ok(None);
        }
        let bytes = dir.disk().open(&path, Access::Read)?.read_all(FILE_BYTES_MAX)?;
        match serde_json::from_slice(&bytes) {
            Ok(record) => Ok(Some(record)),
            Err(error) => {
                tracing::warn!(path = %path.display(), %error, "ignoring the damaged record of a rejoin");
                Ok(None)
            }
        }
    }

    /// The record for giving up a log that names `logged`, or a dir without a readable log. It continues the
    /// stored record, unless that is about other files, as after a restore.
    pub fn for_log(dir: &DataDir, logged: Option<Identity>) -> Result<RejoinRecord, FatalError> {
        let stored = RejoinRecord::load(dir)?.unwrap_or_default();
        let Some(logged) = logged else { return Ok(stored) };
        let is_about_log = [stored.lost_log, stored.new].contains(&Some(logged.member));
        let earlier = if is_about_log { stored } else { RejoinRecord::default() };
        Ok(RejoinRecord { cluster: Some(logged.cluster.0), lost_log: Some(logged.member), ..earlier })
    }

    /// The ids that this member is known to have had.
    pub fn own_ids(&self) -> Vec<MemberId> {
        [self.lost_log, self.removed, self.new].into_iter().flatten().collect()
    }

    pub fn save(&self, dir: &DataDir) -> Result<(), FatalError> {
        let disk = dir.disk();
        let path = path_in(dir);
        let unfinished = path.with_extension("unfinished");
        let json = serde_json::to_vec(self).expect("numbers and strings always serialize");
        disk.create_dir_all(dir.root())?;
        let file = disk.open(&unfinished, Access::Create)?;
        file.set_size(0)?;
        file.write_all_at(&json, 0)?;
        file.sync_data()?;
        disk.rename(&unfinished, &path)?;
        Ok(disk.sync_dir(dir.root())?)
    }

    pub fn remove(dir: &DataDir) -> Result<(), FatalError> {
        dir.disk().remove_file(&path_in(dir))?;
        Ok(dir.disk().sync_dir(dir.root())?)
    }
}

fn path_in(dir: &DataDir) -> PathBuf {
    dir.root().join(FILE_NAME)
}
