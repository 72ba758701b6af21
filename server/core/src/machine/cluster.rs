//! The replicated facts about the cluster itself: its members, its version, and any downgrade under way.
//!
//! A change of members is checked in full before it alters anything, so a refused one leaves the cluster as
//! it was.

use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::raftpb::ConfState;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::v2store::{self, V2UserData};
use retcd_formats::{
    ApplyRules, Attributes, DowngradeState, EtcdVersion, LogIndex, Member, MemberChange, MemberId,
    Membership, Refusal, Version, go_json,
};
use retcd_mvcc::{DbReader, Edits, StoreFault};

use crate::FatalError;

/// The cluster version that a leader sets when it cannot reach every member of a new cluster.
pub const UNDECIDED_VERSION: Version = Version { major: 3, minor: 0 };

#[derive(Clone, Debug)]
pub struct Cluster {
    pub membership: Membership,
    pub downgrade: Option<DowngradeState>,
    pub v2_data: V2UserData,
    /// The version that decides how entries are logged and applied until the cluster has a version.
    pub assumed: EtcdVersion,
}

/// The rules on which members can differ when they apply a change of members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MemberRules {
    pub learners_max: usize,
    /// Whether an update of a learner's peer URLs leaves `is_learner` set in its record.
    pub keeps_learner_flag: bool,
}

impl MemberRules {
    /// retcd's own rules, which are the same whichever version it acts as.
    pub fn own(learners_max: usize) -> MemberRules {
        MemberRules { learners_max, keeps_learner_flag: true }
    }

    /// The rules of an etcd that has the same `--max-learners`, if it has that flag.
    pub fn of_etcd(rules: ApplyRules, learners_max: usize) -> MemberRules {
        let learners_max = if rules.has_learner_limit_setting { learners_max } else { 1 };
        MemberRules { learners_max, keeps_learner_flag: rules.keeps_learner_flag }
    }
}

impl Cluster {
    /// Reads the cluster from a db. The members' roles are taken from their records, until
    /// [`Cluster::corrected_by`] gives Raft's.
    pub fn load(reader: &DbReader, assumed: EtcdVersion) -> Result<Cluster, StoreFault> {
        let members =
            reader.rows(EtcdBucket::Members, |_, json| go_json::parse::<Member>("a member", json))?;
        let removed = reader.rows(EtcdBucket::MembersRemoved, |id, _| schema::parse_text(id))?;
        let membership = Membership {
            removed: removed.into_iter().collect(),
            version: reader.get(schema::CLUSTER_VERSION, schema::parse_text)?,
            ..Membership::of(members)
        };
        let downgrade = reader.get(schema::DOWNGRADE, |json| go_json::parse("the downgrade", json))?;
        Ok(Cluster { membership, downgrade, v2_data: V2UserData::default(), assumed })
    }

    pub(crate) fn empty() -> Cluster {
        Cluster {
            membership: Membership::default(),
            downgrade: None,
            v2_data: V2UserData::default(),
            assumed: EtcdVersion::OLDEST,
        }
    }

    /// Corrects what a db holds by a snapshot's v2 store and conf state.
    ///
    /// Up to 3.5, etcd does not keep the db's rows up to date. The result is then the cluster as of the
    /// snapshot, or of the empty log if there is none. Later versions do, and only the roles are taken
    /// from the snapshot.
    pub(crate) fn corrected_by(
        mut self,
        v2: Option<(Membership, V2UserData)>,
        conf_state: Option<&ConfState>,
    ) -> Result<Cluster, FatalError> {
        let (membership, v2_data) = v2.unwrap_or_default();
        self.v2_data = v2_data;
        if !self.version().is_some_and(EtcdVersion::trusts_members_bucket) {
            // The snapshot of a restore names no version.
            self.membership =
                Membership { version: membership.version.or(self.membership.version), ..membership };
        }
        if let Some(conf_state) = conf_state {
            self.membership.set_conf_state(conf_state);
            assert!(
                self.membership.voters.is_disjoint(&self.membership.learners),
                "no member is both voter and learner"
            );
        }
        if let Some(version) = self.membership.version {
            Cluster::require_known(version)?;
        }
        Ok(self)
    }

    /// The cluster version, once there is a real one.
    pub fn version(&self) -> Option<EtcdVersion> {
        self.membership.version.and_then(EtcdVersion::of)
    }

    /// The version whose behaviour every member must share.
    pub fn effective_version(&self) -> EtcdVersion {
        self.version().unwrap_or(self.assumed)
    }

    pub fn downgrade_target(&self) -> Option<Version> {
        self.downgrade.as_ref().filter(|downgrade| downgrade.enabled)?.target_version.parse().ok()
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.membership.members.get(&id)
    }

    /// The data of a Raft snapshot.
    pub(crate) fn v2_store(&self) -> String {
        // From 3.6 on, etcd builds the store anew for each snapshot, so its index carries nothing over.
        if self.effective_version().trusts_members_bucket() && self.v2_data.is_empty() {
            return v2store::encode(&self.membership, &V2UserData::default());
        }
        v2store::encode(&self.membership, &self.v2_data)
    }

    /// Fails for a cluster version that retcd cannot act as. Those from 3.0 to 3.3 pass: etcd 3.4 starts on
    /// their files, and its leader then raises the version. So does retcd.
    pub fn require_known(version: Version) -> Result<(), FatalError> {
        let known = (UNDECIDED_VERSION..=EtcdVersion::NEWEST.version()).contains(&version);
        if known { Ok(()) } else { Err(FatalError::UnknownVersion(version)) }
    }

    /// Checks whether a change of members is allowed. Every member gets the same result, provided they share
    /// `learners_max`. As in etcd, the check goes by the members' records, even where Raft has them in
    /// another role.
    pub fn check(&self, change: &MemberChange, learners_max: usize) -> Result<(), Refusal> {
        let id = change.id();
        let members = &self.membership.members;
        let is_taken =
            |url: &String| members.values().any(|other| other.id != id && other.peer_urls.contains(url));
        let learners = || members.values().filter(|member| member.is_learner).count();
        match (change, members.get(&id)) {
            _ if self.membership.removed.contains(&id) => Err(Refusal::MemberNotFound),
            (MemberChange::Add(_), Some(_)) => Err(Refusal::MemberExists),
            (MemberChange::Add(Member { peer_urls, .. }), None)
            | (MemberChange::Update { peer_urls, .. }, Some(_))
                if peer_urls.iter().any(is_taken) =>
            {
                Err(Refusal::PeerUrlExists)
            }
            (MemberChange::Add(new), None) if new.is_learner && learners() >= learners_max => {
                Err(Refusal::TooManyLearners)
            }
            (MemberChange::Add(_), None) => Ok(()),
            (_, None) => Err(Refusal::MemberNotFound),
            (MemberChange::Promote(_), Some(member)) if !member.is_learner => Err(Refusal::MemberNotLearner),
            _ => Ok(()),
        }
    }

    /// Whether the change would leave another state under `other` rules than under `rules`.
    pub(crate) fn differs_on(&self, change: &MemberChange, rules: MemberRules, other: MemberRules) -> bool {
        let is_accepted = |rules: MemberRules| self.check(change, rules.learners_max).is_ok();
        let updates_learner = matches!(change, MemberChange::Update { .. })
            && self.member(change.id()).is_some_and(|member| member.is_learner);
        is_accepted(rules) != is_accepted(other)
            || is_accepted(rules) && updates_learner && rules.keeps_learner_flag != other.keeps_learner_flag
    }

    /// Makes the change if it passes its check.
    pub(crate) fn change(&mut self, change: &MemberChange, rules: MemberRules) -> Result<(), Refusal> {
        self.check(change, rules.learners_max)?;
        let had_consistent_roles = self.has_consistent_roles();
        match change {
            MemberChange::Add(member) => self.membership.add(member.clone()),
            MemberChange::Promote(id) => self.membership.promote(*id),
            MemberChange::Update { id, peer_urls } => {
                let member = self.membership.members.get_mut(id).expect("the check has found it");
                member.peer_urls.clone_from(peer_urls);
                // Raft is not told, so the member goes on being a learner there.
                member.is_learner &= rules.keeps_learner_flag;
            }
            MemberChange::Remove(id) => self.membership.remove(*id),
        }
        assert!(
            self.has_consistent_roles() || !had_consistent_roles,
            "a change of members keeps voters and learners disjoint, and each with a record"
        );
        // A removal deletes one record of the v2 store, and creates another.
        self.v2_data.count_cluster_writes(if matches!(change, MemberChange::Remove(_)) { 2 } else { 1 });
        Ok(())
    }

    /// Whether voters and learners are disjoint, and each has a record. A cluster that was read from stale or
    /// damaged files may lack this.
    fn has_consistent_roles(&self) -> bool {
        let Membership { members, voters, learners, .. } = &self.membership;
        voters.is_disjoint(learners) && voters.union(learners).all(|id| members.contains_key(id))
    }

    /// Applies the requests that concern the cluster, and ignores all others.
    pub(crate) fn apply(&mut self, index: LogIndex, request: &AdminRequest) -> Result<(), FatalError> {
        match request {
            AdminRequest::ClusterVersionSet(set) => {
                let version = set.version.parse().map_err(|cause| FatalError::BadEntry { index, cause })?;
                Cluster::require_known(version)?;
                self.membership.version = Some(version);
                self.v2_data.count_cluster_writes(1);
            }
            AdminRequest::MemberAttributesSet(set) => {
                if let Some(member) = self.membership.members.get_mut(&MemberId(set.member_id))
                    && let Some(new) = &set.attributes
                {
                    member.attributes = Attributes::from(new);
                    self.v2_data.count_cluster_writes(1);
                }
            }
            AdminRequest::DowngradeSet(set) => {
                let target_version = if set.enabled { set.version.clone() } else { String::new() };
                self.downgrade = Some(DowngradeState { target_version, enabled: set.enabled });
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether [`Cluster::apply`] does anything with the request.
    pub(crate) fn is_concerned_by(request: &AdminRequest) -> bool {
        matches!(
            request,
            AdminRequest::ClusterVersionSet(_)
                | AdminRequest::MemberAttributesSet(_)
                | AdminRequest::DowngradeSet(_)
        )
    }

    /// Adds the edits that bring a db which holds `stored` up to date with this cluster.
    pub(crate) fn save_over(&self, stored: &Cluster, edits: &mut Edits) {
        let new = &self.membership;
        let old = &stored.membership;
        for id in old.members.keys().filter(|id| !new.members.contains_key(id)) {
            edits.delete(EtcdBucket::Members, id.to_string());
        }
        for (id, member) in new.members.iter().filter(|(id, member)| old.members.get(id) != Some(member)) {
            edits.put(EtcdBucket::Members, id.to_string(), go_json::to_string(member));
        }
        for id in old.removed.difference(&new.removed) {
            edits.delete(EtcdBucket::MembersRemoved, id.to_string());
        }
        for id in new.removed.difference(&old.removed) {
            edits.put(EtcdBucket::MembersRemoved, id.to_string(), schema::REMOVED);
        }
        if self.downgrade != stored.downgrade
            && let Some(downgrade) = &self.downgrade
        {
            edits.set(schema::DOWNGRADE, go_json::to_string(downgrade));
        }
        if let Some(version) = new.version {
            edits.set(schema::CLUSTER_VERSION, version.to_string());
        }
        if self.effective_version().stores_raft_state() {
            edits.set(schema::CONF_STATE, schema::conf_state_json(&new.conf_state()));
        }
        if let Some(version) = self.version() {
            match version.storage_version() {
                Some(storage_version) => edits.set(schema::STORAGE_VERSION, storage_version.to_string()),
                None => edits.clear(schema::STORAGE_VERSION),
            }
        }
    }
}
