//! Contested entries, whose outcome depends on the release of etcd that a peer runs. Apply must wait to hear
//! what the peers run, follow them, and commit the outcome before anyone sees it.

use std::time::Duration;

use prost::Message;
use retcd_core::{ApplyInput, Proposal, RaftInput, StageName, StageSettings};
use retcd_disk::SimDisk;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{AlarmRequest, PutRequest, RequestOp, TxnRequest};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::raftpb::EntryType;
use retcd_formats::{Dialect, EtcdVersion, Member, MemberChange, MemberId, Program, Refusal};

use crate::rig::{Rig, simulated_dir};

const PEER: MemberId = MemberId(2);

/// A sole voter of 3.6 under NOSPACE, with a learner that has not been heard from.
fn under_an_alarm(disk: &SimDisk) -> Rig {
    let mut rig = Rig::start(&simulated_dir(disk), &StageSettings::default(), 0).unwrap();
    rig.propose_version(EtcdVersion::V3_6);
    change_members(&mut rig, MemberChange::Add(Member { id: PEER, is_learner: true, ..Member::default() }));
    rig.propose(StoreRequest::Alarm(AlarmRequest { action: 1, member_id: 1, alarm: 1 }));
    rig.member.settle(rig.now).unwrap();
    rig.take_answers();
    rig
}

fn change_members(rig: &mut Rig, change: MemberChange) {
    let data = change.to_conf_change(0, Dialect::Gogo).encode_to_vec().into();
    let proposal = Proposal { id: 0, kind: EntryType::EntryConfChange, data };
    rig.member.scheduler.post_to_raft(RaftInput::Propose(vec![proposal]));
    rig.member.settle(rig.now).unwrap();
}

/// A put inside a nested transaction. Before 3.6.14, etcd applies it in spite of NOSPACE.
fn nested_put() -> StoreRequest {
    let txn =
        |request| TxnRequest { success: vec![RequestOp { request: Some(request) }], ..Default::default() };
    let put = PutRequest { key: "k".into(), ..Default::default() };
    StoreRequest::Txn(txn(Request::RequestTxn(txn(Request::RequestPut(put)))))
}

fn hear_of(rig: &mut Rig, program: Program) {
    rig.member.scheduler.post_to_apply(ApplyInput::PeerProgram(PEER, program));
}

fn etcd(patch: u32) -> Program {
    Program::Etcd(EtcdVersion::V3_6.release(patch))
}

fn refusals(rig: &mut Rig) -> Vec<Option<Refusal>> {
    rig.take_answers().into_iter().map(|(_, result)| result.err()).collect()
}

#[test]
fn apply_waits_to_hear_what_the_peers_run_and_follows_them() {
    for (program, is_applied) in [(etcd(13), true), (etcd(14), false), (Program::Retcd, false)] {
        let mut rig = under_an_alarm(&SimDisk::new());
        rig.propose(nested_put());
        rig.member.settle(rig.now).unwrap();
        assert_eq!(refusals(&mut rig), []);

        hear_of(&mut rig, program);
        rig.member.settle(rig.now).unwrap();
        // The client must not be told that a write which has happened was refused.
        let refusal = if is_applied { Refusal::Timeout } else { Refusal::NoSpace };
        assert_eq!(refusals(&mut rig), [Some(refusal)]);
        assert_eq!(rig.everything().count, i64::from(is_applied));
        assert_eq!(rig.member.shared().state().contested.count, 1);
    }
}

#[test]
fn a_peer_that_stays_away_holds_apply_up_only_once_and_briefly() {
    let mut rig = under_an_alarm(&SimDisk::new());
    rig.propose(nested_put());
    rig.member.settle(rig.now).unwrap();
    rig.now += 2 * StageSettings::default().election_timeout() + Duration::from_millis(50);
    rig.member.settle(rig.now).unwrap();
    rig.propose(nested_put());
    rig.member.settle(rig.now).unwrap();
    assert_eq!(refusals(&mut rig), [Some(Refusal::NoSpace); 2]);
}

#[test]
fn the_outcome_is_in_the_db_before_anyone_sees_it() {
    let disk = SimDisk::new();
    let mut rig = under_an_alarm(&disk);
    hear_of(&mut rig, etcd(5));
    rig.propose(nested_put());
    for stage in [StageName::Raft, StageName::WalWriter, StageName::Raft, StageName::Apply] {
        assert!(rig.member.step(stage, rig.now).unwrap());
    }
    assert_eq!((rig.everything().count, refusals(&mut rig)), (0, vec![]));
    for stage in [StageName::Backend, StageName::Apply] {
        assert!(rig.member.step(stage, rig.now).unwrap());
    }
    assert_eq!(rig.everything().count, 1);

    drop(rig);
    disk.crash(1);
    let mut rig = Rig::start(&simulated_dir(&disk), &StageSettings::default(), 1).unwrap();
    hear_of(&mut rig, etcd(18));
    rig.member.settle(rig.now).unwrap();
    assert_eq!(rig.everything().count, 1);
}

#[test]
fn a_start_leaves_a_contested_entry_for_when_the_peers_are_known() {
    let disk = SimDisk::new();
    let mut rig = under_an_alarm(&disk);
    rig.propose(nested_put());
    rig.member.settle(rig.now).unwrap();
    // The log now says that the entry is committed.
    rig.stop();

    let mut rig = Rig::start(&simulated_dir(&disk), &StageSettings::default(), 1).unwrap();
    assert_eq!(rig.everything().count, 0);
    hear_of(&mut rig, etcd(5));
    rig.member.settle(rig.now).unwrap();
    assert_eq!(rig.everything().count, 1);
}

#[test]
fn a_learner_whose_flag_an_update_has_cleared_never_counts_as_a_voter() {
    for (version, stops_cleanly) in
        [(EtcdVersion::V3_5, false), (EtcdVersion::V3_6, false), (EtcdVersion::V3_6, true)]
    {
        let disk = SimDisk::new();
        let mut rig = Rig::start(&simulated_dir(&disk), &StageSettings::default(), 0).unwrap();
        rig.propose_version(version);
        hear_of(&mut rig, Program::Etcd(version.release(5)));
        change_members(
            &mut rig,
            MemberChange::Add(Member { id: PEER, is_learner: true, ..Member::default() }),
        );
        change_members(&mut rig, MemberChange::Update { id: PEER, peer_urls: vec!["http://b:1".into()] });
        // As in etcd, the promotion is refused, because the member no longer has the learner flag.
        change_members(&mut rig, MemberChange::Promote(PEER));
        rig.member.settle(rig.now + Duration::from_secs(1)).unwrap();
        if stops_cleanly {
            rig.stop();
        } else {
            drop(rig);
        }

        let rig = Rig::start(&simulated_dir(&disk), &StageSettings::default(), 1).unwrap();
        let membership = rig.member.shared().state().cluster.membership.clone();
        assert_eq!(
            (membership.learners, membership.members[&PEER].is_learner),
            ([PEER].into(), false),
            "{version}"
        );
        assert!(rig.member.shared().is_leader());
    }
}
