//! Predicts which versions of etcd would start on a dir, and why the others would not.

use retcd_formats::{EtcdVersion, LogIndex, Version, schema};
use retcd_wal::DamageKind;

use crate::base::Base;
use crate::{BaseOrigin, DirContents, RepairRoute, Result, membership};

pub(super) struct StartForecast<'a> {
    dir_contents: &'a DirContents,
    route: Option<&'a RepairRoute>,
    /// The index of the newest snapshot that has a sound `.snap` file.
    newest_file: LogIndex,
    has_received_db: bool,
    /// The highest version that the files name. `None` if they name one that retcd does not know.
    version: Option<EtcdVersion>,
}

impl<'a> StartForecast<'a> {
    pub fn new(dir_contents: &'a DirContents, route: Option<&'a RepairRoute>) -> Result<StartForecast<'a>> {
        let has_file = |index, term| {
            dir_contents.sound_snaps().any(|(name, _)| (name.index, name.term) == (index, term))
        };
        let records = dir_contents.log.state.committed_snapshots();
        let with_file = records.filter(|record| has_file(record.log_index(), record.raft_term()));
        let mut named: Vec<Version> =
            route.iter().map(|route| route.cluster.effective_version().version()).collect();
        if let Some(base) = db_seen_by_etcd(dir_contents) {
            named.extend(
                base.db.reader.get(schema::STORAGE_VERSION, schema::parse_text::<Version>).ok().flatten(),
            );
            named.extend(membership::stored(&base.db)?.version);
        }
        Ok(StartForecast {
            dir_contents,
            route,
            newest_file: with_file.map(|record| record.log_index()).max().unwrap_or_default(),
            has_received_db: dir_contents.received_db()?.is_some(),
            version: EtcdVersion::of(named.into_iter().fold(EtcdVersion::OLDEST.version(), Version::max)),
        })
    }

    /// The version that the files name, or the newest if retcd does not know theirs.
    pub fn own_version(&self) -> EtcdVersion {
        self.version.unwrap_or(EtcdVersion::NEWEST)
    }

    pub fn has_received_db(&self) -> bool {
        self.has_received_db
    }

    pub fn installs_received_db(&self) -> bool {
        self.has_received_db && self.applied() < self.dir_contents.snapshot_index()
    }

    /// Whether the log leads on from a `.snap` file, or from its own beginning.
    pub fn has_usable_snap(&self) -> bool {
        self.leads_on_from(self.newest_file)
    }

    /// Whether the newest snapshot has a sound `.snap` file, or there is no snapshot.
    pub fn has_newest_snap_file(&self) -> bool {
        self.newest_file == self.dir_contents.snapshot_index()
    }

    /// Whether the log can be read and applied from the newest snapshot to its end.
    pub fn is_log_sound(&self) -> bool {
        let dir_contents = self.dir_contents;
        dir_contents.log.damages.iter().all(|damage| damage.kind == DamageKind::Torn)
            && !dir_contents.lacks_end_of_log()
            && self.leads_on_from(dir_contents.snapshot_index())
            && dir_contents.log_summary.first_unknown.is_none()
    }

    /// Why this version of etcd would not start, or `None` if it would.
    pub fn refusal(&self, version: EtcdVersion) -> Option<String> {
        let dir_contents = self.dir_contents;
        let log_summary = &dir_contents.log_summary;
        // etcd 3.7 starts from the newest snapshot record, and older versions from the newest `.snap` file.
        let from =
            if version == EtcdVersion::V3_7 { dir_contents.snapshot_index() } else { self.newest_file };
        let has_v2_keys = dir_contents.sound_snaps().next().is_some_and(|(_, file)| !file.v2_data.is_empty());
        let why = match self.version {
            None => "the cluster's version is not one of these",
            Some(own) if version < own => return Some(format!("the cluster's version is {own}")),
            _ if !self.is_log_sound() => "the log is damaged",
            _ if dir_contents.db.as_ref().is_some_and(|file| file.seen_by_etcd.is_none()) => {
                "the db is damaged"
            }
            _ if !self.leads_on_from(from) => "it needs the newest .snap file",
            _ if self.applied() < from && !self.installs_received_db() => "the db is behind the snapshot",
            _ if version == EtcdVersion::V3_6 && has_v2_keys => "there are v2 keys",
            _ if version >= EtcdVersion::V3_6 && log_summary.last_v2_of_client > from => {
                "a v2 entry follows the last snapshot"
            }
            _ if version == EtcdVersion::V3_7 && log_summary.last_v2 > from => {
                "a v2 entry follows the last snapshot, and that stops the releases before 3.7.4"
            }
            _ if self.has_wrong_members(version) => "it would take the wrong members from the db",
            _ => return None,
        };
        Some(why.to_owned())
    }

    /// Whether this version would take wrong members from the db. etcd 3.6 corrects promotions that the db
    /// lacks, and nothing else.
    fn has_wrong_members(&self, version: EtcdVersion) -> bool {
        let Some(route) = self.route.filter(|route| *route.origin() == BaseOrigin::Db) else { return false };
        let truth = membership::as_of(self.dir_contents, &route.base.db).map(|cluster| cluster.membership);
        let (Ok(mut stored), Ok(truth)) = (membership::stored(&route.base.db), truth) else { return false };
        if version == EtcdVersion::V3_6 {
            for member in stored.members.values_mut() {
                member.is_learner &= truth.members.get(&member.id).is_none_or(|member| member.is_learner);
            }
        }
        version.trusts_members_bucket() && !membership::mistakes(&stored, &truth).is_empty()
    }

    fn leads_on_from(&self, index: LogIndex) -> bool {
        let log = &self.dir_contents.log.state;
        log.reach_from(index) >= log.last_index()
    }

    fn applied(&self) -> LogIndex {
        db_seen_by_etcd(self.dir_contents).map(Base::applied).unwrap_or_default()
    }
}

fn db_seen_by_etcd(dir_contents: &DirContents) -> Option<&Base> {
    dir_contents.db.as_ref()?.seen_by_etcd.as_ref()
}
