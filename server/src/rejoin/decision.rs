//! Chooses the next step of a rejoin. Nothing here does I/O.
//!
//! A member that has run may have voted or acknowledged entries, so its id is never used on new files. A
//! learner is added only in place of a member that this rejoin has itself removed, and is promoted only if
//! that member had a vote or was owed one.

use std::collections::BTreeSet;

use retcd_formats::{Member, MemberId};

use super::record::RejoinRecord;

/// What the member knows of itself.
pub struct LocalFacts {
    pub name: String,
    /// The value of `--initial-advertise-peer-urls`.
    pub peer_urls: Vec<String>,
    pub learners_max: usize,
    pub record: RejoinRecord,
}

/// What the cluster has said.
pub struct ClusterFacts {
    /// The members, by a linearizable read.
    pub members: Vec<Member>,
    /// The members that lead, or that answer at a peer URL.
    pub running: BTreeSet<MemberId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RejoinStep {
    /// Remove the old member. Its successor is to have these peer URLs.
    Remove {
        old: MemberId,
        peer_urls: Vec<String>,
        owes_promotion: bool,
    },
    AddLearner,
    /// Start as this member, which has been added and has never run.
    Join {
        id: MemberId,
        owes_promotion: bool,
    },
    /// The text names what is lacking, which may yet come by itself.
    Wait(String),
    /// The text names what only an operator can settle.
    Refuse(String),
}

pub fn next_step(local: &LocalFacts, cluster: &ClusterFacts) -> RejoinStep {
    let record = &local.record;
    let is_own_removal_done = record.removed.is_some() && record.new.is_none();
    match local.find_own(&cluster.members) {
        Err(conflict) => RejoinStep::Refuse(conflict),
        Ok(None) if is_own_removal_done => RejoinStep::AddLearner,
        Ok(None) => RejoinStep::Refuse(format!(
            "the cluster has no member {:?} at {}: it has been removed, or was never added, and --rejoin adds no \
             such member. To add it, run `retcdctl member add`, and start it again",
            local.name,
            local.peer_urls.join(",")
        )),
        Ok(Some(own)) if local.has_run(own) => replace(own, local, cluster),
        Ok(Some(own)) => {
            let is_own_addition = is_own_removal_done || record.new == Some(own.id);
            RejoinStep::Join { id: own.id, owes_promotion: is_own_addition && record.owes_promotion }
        }
    }
}

impl LocalFacts {
    /// The id of a member that an operator has added for this one, if this is its first start. It can join
    /// without a quorum, which a cluster that has grown from one voter to two does not have until then.
    pub fn first_start_as(&self, members: &[Member]) -> Option<MemberId> {
        let own = self.find_own(members).ok()??;
        let is_first_start = self.record.own_ids().is_empty() && !self.has_run(own);
        is_first_start.then_some(own.id)
    }

    /// A member publishes its name once it has caught up for the first time.
    fn has_run(&self, member: &Member) -> bool {
        let id = Some(member.id);
        !member.attributes.name.is_empty() || self.record.lost_log == id || self.record.removed == id
    }

    fn is_at(&self, member: &Member) -> bool {
        member
            .peer_urls
            .iter()
            .any(|url| self.peer_urls.contains(url) || self.record.own_peer_urls.contains(url))
    }

    /// Finds this member in the list: by its peer URLs, or else by its name, since its address may have
    /// changed. It is an error if the answer might be another member.
    fn find_own<'a>(&self, members: &'a [Member]) -> Result<Option<&'a Member>, String> {
        let own_ids = self.record.own_ids();
        let is_namesake = |member: &&Member| {
            member.attributes.name == self.name && (own_ids.is_empty() || own_ids.contains(&member.id))
        };
        let namesakes: Vec<&Member> = members.iter().filter(is_namesake).collect();
        let own = match members.iter().find(|member| self.is_at(member)) {
            Some(member) => Some(member),
            None if namesakes.len() > 1 => {
                return Err(format!(
                    "several members are called {:?}, and none is at {}; give --initial-advertise-peer-urls the \
                     URLs that `retcdctl member list` shows for this one",
                    self.name,
                    self.peer_urls.join(",")
                ));
            }
            None => namesakes.first().copied(),
        };
        if let Some(own) = own
            && !own.attributes.name.is_empty()
            && own.attributes.name != self.name
            && !own_ids.contains(&own.id)
        {
            return Err(format!(
                "the member at this peer URL is called {:?}, not {:?}; correct --name or \
                 --initial-advertise-peer-urls",
                own.attributes.name, self.name
            ));
        }
        if let Some(owner) = members.iter().find(|member| Some(member.id) == self.record.lost_log)
            && own != Some(owner)
        {
            return Err(format!(
                "the data dir is that of member {}, which is called {:?}; correct --data-dir or --name",
                owner.id, owner.attributes.name
            ));
        }
        Ok(own)
    }
}

/// The step for a member that the cluster still lists under its old id.
fn replace(old: &Member, local: &LocalFacts, cluster: &ClusterFacts) -> RejoinStep {
    if cluster.running.contains(&old.id) {
        return RejoinStep::Wait(format!(
            "member {}, which this one would replace, is still running; stop it, or correct --name and --data-dir",
            old.id
        ));
    }
    let others = cluster.members.iter().filter(|member| member.id != old.id);
    let (learners, voters): (Vec<&Member>, Vec<&Member>) = others.partition(|member| member.is_learner);
    let running_voters = voters.iter().filter(|voter| cluster.running.contains(&voter.id)).count();
    // The removal itself needs a majority of the voters that there are before it.
    let needed = (voters.len() + usize::from(!old.is_learner)) / 2 + 1;
    if running_voters < needed {
        return RejoinStep::Wait(format!(
            "a quorum needs {needed} other voters, and the peer URLs of only {running_voters} answer; start the \
             others, or check the network"
        ));
    }
    if learners.len() >= local.learners_max {
        return RejoinStep::Wait(format!(
            "--max-learners is {}, which leaves no room for this member as a learner; promote or remove another",
            local.learners_max
        ));
    }
    let record = &local.record;
    // A member that has its own files ignores the flag, which may therefore be out of date.
    let has_moved = !local.is_at(old) && record.lost_log != Some(old.id);
    let was_owed_promotion = record.owes_promotion && record.own_ids().contains(&old.id);
    RejoinStep::Remove {
        old: old.id,
        peer_urls: if has_moved { local.peer_urls.clone() } else { old.peer_urls.clone() },
        owes_promotion: !old.is_learner || was_owed_promotion,
    }
}

#[cfg(test)]
mod tests {
    use retcd_formats::Attributes;

    use super::*;

    const OLD: MemberId = MemberId(3);
    const NEW: MemberId = MemberId(4);

    fn voter(id: MemberId, name: &str, url: &str) -> Member {
        let attributes = Attributes { name: name.to_owned(), client_urls: Vec::new() };
        Member { id, peer_urls: vec![url.to_owned()], is_learner: false, attributes }
    }

    fn learner(id: MemberId, name: &str, url: &str) -> Member {
        Member { is_learner: true, ..voter(id, name, url) }
    }

    /// The local member is called `c`, and advertises `url-c`.
    fn local(record: RejoinRecord) -> LocalFacts {
        LocalFacts { name: "c".to_owned(), peer_urls: vec!["url-c".to_owned()], learners_max: 1, record }
    }

    /// Two running voters, and these members, which are down.
    fn cluster(more: &[Member]) -> ClusterFacts {
        let mut members = vec![voter(MemberId(1), "a", "url-a"), voter(MemberId(2), "b", "url-b")];
        members.extend_from_slice(more);
        ClusterFacts { members, running: BTreeSet::from([MemberId(1), MemberId(2)]) }
    }

    fn step(record: RejoinRecord, more: &[Member]) -> RejoinStep {
        next_step(&local(record), &cluster(more))
    }

    fn empty_dir() -> RejoinRecord {
        RejoinRecord::default()
    }

    fn damaged_dir() -> RejoinRecord {
        RejoinRecord { lost_log: Some(OLD), ..empty_dir() }
    }

    fn after_removal() -> RejoinRecord {
        RejoinRecord { removed: Some(OLD), owes_promotion: true, ..empty_dir() }
    }

    fn after_addition() -> RejoinRecord {
        RejoinRecord { new: Some(NEW), ..after_removal() }
    }

    fn removal(old: MemberId, url: &str, owes_promotion: bool) -> RejoinStep {
        RejoinStep::Remove { old, peer_urls: vec![url.to_owned()], owes_promotion }
    }

    #[track_caller]
    fn assert_waits(step: RejoinStep, cause: &str) {
        assert!(matches!(&step, RejoinStep::Wait(text) if text.contains(cause)), "{step:?}");
    }

    #[track_caller]
    fn assert_refuses(step: RejoinStep, cause: &str) {
        assert!(matches!(&step, RejoinStep::Refuse(text) if text.contains(cause)), "{step:?}");
    }

    #[test]
    fn each_step_follows_from_the_record_and_the_list() {
        for record in [empty_dir(), damaged_dir(), after_removal()] {
            assert_eq!(step(record, &[voter(OLD, "c", "url-c")]), removal(OLD, "url-c", true));
        }
        assert_eq!(step(after_removal(), &[]), RejoinStep::AddLearner);
        for record in [after_removal(), after_addition()] {
            let join = RejoinStep::Join { id: NEW, owes_promotion: true };
            assert_eq!(step(record, &[learner(NEW, "", "url-c")]), join);
        }
    }

    #[test]
    fn a_learner_gets_a_vote_only_if_it_is_owed_one() {
        assert_eq!(step(empty_dir(), &[learner(OLD, "c", "url-c")]), removal(OLD, "url-c", false));
        assert_eq!(step(after_addition(), &[learner(NEW, "c", "url-c")]), removal(NEW, "url-c", true));
        for record in [empty_dir(), damaged_dir(), after_addition()] {
            let join = RejoinStep::Join { id: MemberId(5), owes_promotion: false };
            assert_eq!(step(record, &[learner(MemberId(5), "", "url-c")]), join);
        }
    }

    #[test]
    fn an_id_that_has_had_a_log_is_not_used_again_even_if_it_has_no_name() {
        let record = RejoinRecord { lost_log: Some(NEW), ..after_addition() };
        assert_eq!(step(record, &[learner(NEW, "", "url-c")]), removal(NEW, "url-c", true));
    }

    #[test]
    fn a_member_that_an_operator_has_removed_stays_out() {
        for record in [empty_dir(), damaged_dir(), after_addition()] {
            assert_refuses(step(record, &[]), "has been removed");
        }
    }

    #[test]
    fn a_member_keeps_its_listed_urls_unless_it_has_moved() {
        let listed = [voter(OLD, "c", "elsewhere")];
        assert_eq!(step(empty_dir(), &listed), removal(OLD, "url-c", true));
        assert_eq!(step(damaged_dir(), &listed), removal(OLD, "elsewhere", true));
    }

    #[test]
    fn another_member_is_never_taken_for_this_one() {
        let namesakes = [voter(OLD, "c", "url-x"), voter(NEW, "c", "url-y")];
        assert_refuses(step(empty_dir(), &namesakes), "several members");
        assert_eq!(step(after_removal(), &namesakes[1..]), RejoinStep::AddLearner);
        assert_refuses(step(empty_dir(), &[voter(OLD, "d", "url-c")]), "is called \"d\"");
        let copied_dir = RejoinRecord { lost_log: Some(MemberId(1)), ..empty_dir() };
        assert_refuses(step(copied_dir, &[voter(OLD, "c", "url-c")]), "that of member 1");
    }

    #[test]
    fn nothing_is_removed_until_the_cluster_can_spare_it_and_take_a_learner() {
        let old = voter(OLD, "c", "url-c");
        let mut facts = cluster(std::slice::from_ref(&old));
        facts.running.insert(OLD);
        assert_waits(next_step(&local(empty_dir()), &facts), "still running");
        facts.running = BTreeSet::from([MemberId(1)]);
        assert_waits(next_step(&local(empty_dir()), &facts), "a quorum needs 2");
        assert_waits(step(empty_dir(), &[old, learner(NEW, "d", "url-d")]), "--max-learners");
    }

    #[test]
    fn only_a_member_that_has_never_run_joins_without_a_quorum() {
        let added = cluster(&[voter(NEW, "", "url-c")]).members;
        assert_eq!(local(empty_dir()).first_start_as(&added), Some(NEW));
        assert_eq!(local(after_removal()).first_start_as(&added), None);
        assert_eq!(local(empty_dir()).first_start_as(&cluster(&[voter(OLD, "c", "url-c")]).members), None);
    }
}
