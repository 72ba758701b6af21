//! Decides whether a write is admitted, and by which rules a change of members is applied.
//!
//! For most entries all releases of etcd agree. If they do not, the entry is [contested](super::contested),
//! and it is decided as most of the cluster's etcd members decide it.

use std::convert::Infallible;

use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{LogIndex, MemberChange, Refusal};

use super::admission::{AdmissionChecks, WriteAdmission};
use super::contested::own_release;
use super::{MemberRules, PeerPrograms, StateMachine, is_proposed_by, split_off_fault};
use crate::{Caller, FatalError, WriteRequest};

/// What is done with a write.
pub(super) enum WriteDecision {
    Admitted,
    Refused(Refusal),
    /// The write fails a check that the other members do not make, so it must be applied all the same.
    AdmittedUnchecked,
    /// The write is contested, and it is not yet known what the peers run.
    AwaitsPeers,
}

impl StateMachine {
    pub(super) fn decide_write(
        &mut self,
        index: LogIndex,
        request_id: u64,
        write: WriteRequest<'_>,
        caller: Caller<'_>,
        peers: Option<&PeerPrograms>,
    ) -> Result<WriteDecision, FatalError> {
        let version = self.cluster.effective_version();
        let alarms = &*self.alarms;
        let admission =
            WriteAdmission { auth: &self.auth, view: self.store.view(), leases: self.store.leases() };
        let check = |checks| split_off_fault(admission.check(write, caller, checks));
        let Err(refusal) = check(AdmissionChecks::all(version, alarms))? else {
            return Ok(WriteDecision::Admitted);
        };

        // If even the laxest release refuses the write, all do. Otherwise it is contested.
        if check(AdmissionChecks::fewest(version, alarms))?.is_err() {
            return Ok(WriteDecision::Refused(refusal));
        }

        let Some(peers) = peers else { return Ok(WriteDecision::AwaitsPeers) };
        let is_proposer = |member| is_proposed_by(request_id, member);
        let etcd_admits = peers.majority(&self.cluster.membership, is_proposer, |member, release| {
            let seen = alarms.change_seen_by(member);
            let checks =
                AdmissionChecks::of(release.apply_rules(), version, is_proposer(member), alarms, seen);
            Ok::<_, FatalError>(check(checks)?.is_ok())
        })?;
        let is_admitted = match etcd_admits {
            Some(admits) => admits,
            // With no etcd member to follow, every retcd member decides like one that has just started and
            // did not propose the entry, so that all agree.
            None => {
                let rules = own_release(version).apply_rules();
                let is_proposer = false;
                check(AdmissionChecks::of(rules, version, is_proposer, alarms, None))?.is_ok()
            }
        };
        let concerns_only_keys = matches!(
            write,
            WriteRequest::Store(
                StoreRequest::Put(_)
                    | StoreRequest::DeleteRange(_)
                    | StoreRequest::Txn(_)
                    | StoreRequest::Compaction(_)
            )
        );
        self.note_contested(index);
        self.contested.reached_beyond_keys |= !concerns_only_keys;
        Ok(if is_admitted { WriteDecision::AdmittedUnchecked } else { WriteDecision::Refused(refusal) })
    }

    /// The rules by which to apply a change of members. Returns `None` if the change is contested, and the
    /// peers are not known yet.
    pub(super) fn rules_for_change(
        &mut self,
        index: LogIndex,
        request_id: u64,
        change: &MemberChange,
        peers: Option<&PeerPrograms>,
    ) -> Option<MemberRules> {
        let learners_max = self.settings.learners_max;
        let own = MemberRules::own(learners_max);
        let oldest =
            MemberRules::of_etcd(self.cluster.effective_version().release(0).apply_rules(), learners_max);
        if !self.cluster.differs_on(change, own, oldest) {
            return Some(own);
        }
        let is_proposer = |member| is_proposed_by(request_id, member);
        let peers = peers?;
        let Ok(etcd_differs) = peers.majority(&self.cluster.membership, is_proposer, |_, release| {
            let theirs = MemberRules::of_etcd(release.apply_rules(), learners_max);
            Ok::<_, Infallible>(self.cluster.differs_on(change, own, theirs))
        });
        self.note_contested(index);
        Some(if etcd_differs == Some(true) { oldest } else { own })
    }

    fn note_contested(&mut self, index: LogIndex) {
        assert!(index > self.contested.last_index, "a contested entry is decided once");
        self.contested.count += 1;
        self.contested.last_index = index;
    }
}
