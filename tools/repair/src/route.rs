//! Chooses how to get a member's state back.
//!
//! An exact route leads from a sound base to a state that the member really had. A salvage is tried only if
//! that route falls short, and is chosen only if it loses fewer writes.

use std::path::PathBuf;

use retcd_core::{Cluster, Identity};
use retcd_formats::{ClusterId, LogIndex, MemberId, Revision};

use crate::base::Base;
use crate::salvage::{Salvaged, salvage};
use crate::verify::confirm;
use crate::{BaseOrigin, DirContents, Error, Loss, Result, membership};

/// A base, and how far the log leads on from it.
pub struct RepairRoute {
    pub(crate) base: Base,
    /// The last entry that is kept.
    pub reach: LogIndex,
    /// The cluster once that entry is applied.
    pub cluster: Cluster,
    pub losses: Vec<Loss>,
    /// Where a salvage found rows that the tree had lost.
    pub recoveries: Vec<String>,
    /// What the base's rows of members get wrong.
    pub stale_members: Vec<String>,
    /// The last entry that needs no quorum to be applied.
    pub(crate) decided: LogIndex,
    /// The base's rows from this revision on were compared with the log.
    pub(crate) confirmed_since: Option<Revision>,
}

impl RepairRoute {
    /// The best route to a state that the member really had, though perhaps not to its last. Returns `None`
    /// if there is no usable base.
    pub fn exact(dir_contents: &DirContents) -> Result<Option<RepairRoute>> {
        let mut search = BaseSearch { dir_contents, best: None, confirmed_since: None };
        search.run()?;
        let BaseSearch { best, confirmed_since, .. } = search;
        let Some((base, reach)) = best else { return Ok(None) };
        Ok(Some(RepairRoute { confirmed_since, ..RepairRoute::new(dir_contents, base, reach)? }))
    }

    /// The route that loses the fewest writes, whether exact or by a salvage. A salvage writes to the dir
    /// that `scratch` gives, and the route needs those files for as long as it is used.
    pub fn least_lossy(
        dir_contents: &DirContents,
        scratch: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<RepairRoute> {
        let exact = RepairRoute::exact(dir_contents)?;
        let is_best = |route: &RepairRoute| {
            route.reach >= dir_contents.highest_known_index() || route.base.origin == BaseOrigin::Db
        };
        let salvaged = match (&exact, &dir_contents.db) {
            (Some(route), _) if is_best(route) => None,
            (_, Some(file)) => salvage(dir_contents, file, &scratch()?)?,
            (_, None) => None,
        };
        let salvaged =
            salvaged.map(|salvaged| RepairRoute::of_salvage(dir_contents, salvaged)).transpose()?;
        let writes_lost =
            |route: &RepairRoute| route.losses.iter().fold(0, |sum, loss| loss.writes.saturating_add(sum));
        exact.into_iter().chain(salvaged).min_by_key(writes_lost).ok_or_else(|| {
            Error::Impossible(
                "no db can be read, and the log does not go back to the cluster's first entry; give --backup, or \
                 replace this member"
                    .to_owned(),
            )
        })
    }

    pub fn origin(&self) -> &BaseOrigin {
        &self.base.origin
    }

    /// The base's last entry.
    pub fn applied(&self) -> LogIndex {
        self.base.applied()
    }

    pub fn db_bytes(&self) -> u64 {
        self.base.db.reader.size_bytes()
    }

    /// Whether it starts from all that the db ever held.
    pub fn has_whole_db(&self, dir_contents: &DirContents) -> bool {
        matches!(self.origin(), BaseOrigin::Db | BaseOrigin::RootPage(_) | BaseOrigin::Salvage)
            && self.applied() >= dir_contents.snapshot_index()
    }

    /// Whether the other members can still rely on what this one has told them.
    pub fn may_rejoin(&self, dir_contents: &DirContents) -> bool {
        self.losses.is_empty() && dir_contents.remembers_promises()
    }

    /// Whether the files need nothing but a torn write cut off, if that.
    pub fn keeps_files(&self, dir_contents: &DirContents) -> bool {
        let newest = dir_contents.snapshot_index();
        let log = &dir_contents.log.state;
        let has_snap =
            newest == LogIndex::ZERO || dir_contents.sound_snaps().any(|(name, _)| name.index == newest);
        let is_in_place =
            self.base.origin == BaseOrigin::Db && dir_contents.db.iter().all(|db| db.roots.is_empty());
        is_in_place
            && has_snap
            && self.applied() >= newest
            && log.reach_from(newest) >= log.last_index()
            && self.losses.is_empty()
            && self.stale_members.is_empty()
            && dir_contents.has_at_most_torn_tail()
    }

    /// The ids of the member and its cluster. If the log no longer has them, `name` must say which member it
    /// is, unless the cluster has only one.
    pub fn identity(&self, dir_contents: &DirContents, name: Option<&str>) -> Result<Identity> {
        let members = &self.cluster.membership.members;
        let named = name.map(|name| self.member_named(name)).transpose()?;
        let member = named.or(members.keys().next().copied().filter(|_| members.len() == 1));
        match (dir_contents.identity(), member) {
            (Some(logged), _) if named.is_some_and(|named| named != logged.member) => Err(Error::Impossible(
                format!("the log is that of member {}; leave out --name", logged.member),
            )),
            (Some(logged), _) => Ok(logged),
            (None, Some(member)) => {
                Ok(Identity { cluster: ClusterId::derive(members.keys().copied()), member })
            }
            (None, None) => Err(Error::Impossible(format!(
                "only the log said which member this is; give --name, as one of {}",
                self.member_list()
            ))),
        }
    }

    /// Finds a member by its name, or by its id in hex.
    pub fn member_named(&self, name: &str) -> Result<MemberId> {
        let mut members = self.cluster.membership.members.values();
        let found = members.find(|member| member.attributes.name == name || member.id.to_string() == name);
        found.map(|member| member.id).ok_or_else(|| {
            Error::Impossible(format!("there is no member {name:?}; the members are {}", self.member_list()))
        })
    }

    pub fn member_list(&self) -> String {
        let members = self.cluster.membership.members.values();
        Vec::from_iter(members.map(|member| format!("{:?} ({})", member.attributes.name, member.id)))
            .join(", ")
    }

    fn of_salvage(dir_contents: &DirContents, salvaged: Salvaged) -> Result<RepairRoute> {
        let mut route = RepairRoute::new(dir_contents, salvaged.base, salvaged.reach)?;
        route.losses.splice(..0, salvaged.losses);
        route.recoveries = salvaged.recoveries;
        Ok(route)
    }

    fn new(dir_contents: &DirContents, base: Base, reach: LogIndex) -> Result<RepairRoute> {
        let applied = base.applied();
        let first = membership::as_of(dir_contents, &base.db)?;
        let cluster = membership::later(dir_contents, first.clone(), applied, reach)?;
        let committed = dir_contents.committed().clamp(applied, reach);
        // A sole voter commits its whole log as soon as it starts.
        let at_commit = membership::later(dir_contents, first.clone(), applied, committed)?;
        let is_alone = dir_contents.identity().is_some_and(|Identity { member, .. }| {
            membership::is_sole_voter(&at_commit, member) && membership::is_sole_voter(&cluster, member)
        });
        let decided = if is_alone { reach } else { committed };
        let stored = membership::stored(&base.db)?;
        let mut stale_members = membership::mistakes(&stored, &first.membership);
        // etcd 3.4 stores its index only with a write of keys, so its rows of members may be ahead of that.
        if base.db.applied.term.is_none() && membership::mistakes(&stored, &cluster.membership).is_empty() {
            stale_members.clear();
        }
        let losses = Loss::of_entries_after(dir_contents, reach)?;
        Ok(RepairRoute {
            base,
            reach,
            cluster,
            losses,
            recoveries: Vec::new(),
            stale_members,
            decided,
            confirmed_since: None,
        })
    }
}

/// The search for the best base. It tries the likeliest first, and skips the work of checking one that could
/// not do better.
struct BaseSearch<'a> {
    dir_contents: &'a DirContents,
    /// The best base so far, and the last entry that the log leads to from it.
    best: Option<(Base, LogIndex)>,
    confirmed_since: Option<Revision>,
}

impl BaseSearch<'_> {
    fn run(&mut self) -> Result<()> {
        let dir_contents = self.dir_contents;
        let path = dir_contents.dir.snaps().db_path();
        if let Some(base) = dir_contents.sound_db() {
            self.try_unconfirmed(base.clone())?;
        }
        for root in dir_contents.db.iter().flat_map(|db| &db.roots) {
            if self.would_gain(root.applied)
                && root.is_safe_to_read(|_| true)
                && let Ok(base) = Base::check(root.origin.clone(), root.tx.clone(), &path)?
            {
                self.try_unconfirmed(base)?;
            }
        }
        if self.would_gain(dir_contents.highest_known_index())
            && let Some(base) = dir_contents.received_db()?
        {
            self.try_unconfirmed(base)?;
        }
        if let Some(backup) = &dir_contents.backup {
            self.take(backup.clone());
        }
        if dir_contents.log.state.reach_from(LogIndex::ZERO) > LogIndex::ZERO
            && !dir_contents.log.state.began_as_restore
        {
            self.take(Base::empty()?);
        }
        Ok(())
    }

    /// Takes a base if it is better than the best so far, and the log does not contradict its rows.
    fn try_unconfirmed(&mut self, base: Base) -> Result<()> {
        // After a restore, a db that has applied nothing is not the one that the log began on.
        let is_blank = base.applied() == LogIndex::ZERO && self.dir_contents.log.state.began_as_restore;
        if !is_blank && self.would_gain(base.applied()) {
            let confirmation = confirm(self.dir_contents, &base)?;
            if confirmation.disagreements.is_empty() {
                self.take(base);
                self.confirmed_since = confirmation.since_revision;
            }
        }
        Ok(())
    }

    fn take(&mut self, base: Base) {
        if self.would_gain(base.applied()) {
            let reach = self.dir_contents.log.state.reach_from(base.applied());
            self.best = Some((base, reach));
            self.confirmed_since = None;
        }
    }

    /// Whether the log leads further from a base that ends at `applied` than from the best so far.
    fn would_gain(&self, applied: LogIndex) -> bool {
        self.best.as_ref().is_none_or(|(_, reach)| self.dir_contents.log.state.reach_from(applied) > *reach)
    }
}
