//! Targets that run the state machine on every kind of entry that etcd can log. None may stop apply.

use std::sync::Arc;

use prost::Message;
use retcd_core::{Cluster, ROOT, Replay, StageSettings};
use retcd_disk::SimDisk;
use retcd_formats::etcdserverpb::AlarmRequest;
use retcd_formats::logpb::{RequestHeader, V2Request};
use retcd_formats::raftpb::EntryType;
use retcd_formats::{
    Dialect, EtcdVersion, LogIndex, Member, MemberChange, MemberId, Payload, Term, v2store, wire,
};
use retcd_mvcc::Committer;

use crate::FuzzTarget;
use crate::requests::{Choices, ROLES, RequestGenerator, USERS, strings};

const ENTRIES_MAX: u64 = 200;

/// The input is a string of choices, from which a log is made. No entry of it may stop apply, and what it
/// leaves must load again. It counts as accepted if the log has written a key.
pub const APPLY: FuzzTarget = FuzzTarget {
    name: "apply",
    samples: || {
        let sample = |seed: u8| Vec::from_iter((0..60u8).map(|at| at.wrapping_mul(37).wrapping_add(seed)));
        (0..=u8::MAX).map(sample).filter(|choices| writes_a_key(choices)).take(8).collect()
    },
    accepts: writes_a_key,
};

/// The input is the payload of one entry, of which Go may or may not make sense.
pub const PAYLOAD: FuzzTarget = FuzzTarget {
    name: "payload",
    samples: || {
        let choices = Vec::from_iter((0..=u8::MAX).rev().cycle().step_by(7).take(400));
        let mut requests =
            RequestGenerator { choices: Choices(&choices), revision: 9, has_top_level_ranges: true };
        (0..20)
            .map(|_| requests.any())
            .map(|request| strings(&[(request.log_field, &request.encoded)]))
            .collect()
    },
    accepts: |data| {
        let entry = Dialect::Gogo.entry(EntryType::EntryNormal, Term(1), LogIndex(1), data.to_vec().into());
        Payload::visit(&entry, |_| ()).is_ok()
    },
};

/// The result of applying a log.
pub struct AppliedLog {
    pub entries: u64,
    pub revision: i64,
    pub contested: u64,
}

/// Makes a log from the choices and applies it. Panics if apply stops, or if what it leaves does not load
/// again.
pub fn apply_log(choices: &[u8]) -> AppliedLog {
    let mut requests =
        RequestGenerator { choices: Choices(choices), revision: 1, has_top_level_ranges: true };
    let version = requests.choices.among(&EtcdVersion::ALL);
    let settings = StageSettings { bcrypt_cost: 4, ..StageSettings::default() };
    let mut committer = Committer::create(Arc::new(SimDisk::new()), "/db".as_ref()).unwrap();
    let cluster = Cluster::load(&committer.committed_db().reader, version).unwrap();
    let mut replay = Replay::new(committer.committed_db().clone(), cluster, &settings).unwrap();

    let mut index = 0;
    while !requests.choices.0.is_empty() && index < ENTRIES_MAX {
        index += 1;
        let (kind, data) = any_entry(&mut requests);
        replay.apply(&version.dialect().entry(kind, Term(1), LogIndex(index), data.into())).unwrap();
        requests.revision += 1;
    }
    let contested = replay.contested().count;
    replay.commit(&mut committer).unwrap();
    let (offline_store, cluster) = replay.finish().unwrap();

    // A member must be able to start on the db, and to take the snapshot.
    Replay::new(committer.committed_db().clone(), cluster.clone(), &settings).unwrap();
    let (membership, v2_data) =
        v2store::parse(v2store::encode(&cluster.membership, &cluster.v2_data).as_bytes()).unwrap();
    assert!(membership.members.keys().eq(cluster.membership.members.keys()));
    assert_eq!(v2_data, cluster.v2_data);
    AppliedLog { entries: index, revision: offline_store.revision().0, contested }
}

fn writes_a_key(choices: &[u8]) -> bool {
    apply_log(choices).revision > 1
}

fn any_entry(requests: &mut RequestGenerator<'_>) -> (EntryType, Vec<u8>) {
    let choices = &mut requests.choices;
    let (field, request) = match choices.below(20) {
        0 => return (EntryType::EntryConfChange, member_change(choices)),
        1 | 2 => return (EntryType::EntryNormal, v2_request(choices)),
        3 => {
            let attributes = strings(&[(1, choices.among(&USERS)), (2, b"http://\xff:1")]);
            (1301, [&[8, 1 + choices.below(3)], &strings(&[(2, &attributes)])[..]].concat())
        }
        // etcd 3.5 crashes on these, so the interop suite cannot send them. Later versions apply them.
        4 => {
            (10, AlarmRequest { action: choices.among(&[1, 2, 7]), member_id: 0, alarm: -3 }.encode_to_vec())
        }
        5 => (1012, strings(&[(1, choices.among(&USERS)), (3, b"token")])),
        // With these, auth can be turned on.
        6 => (1100, strings(&[(1, ROOT.as_bytes()), (3, b"\x08\x01")])),
        7 => (1104, strings(&[(1, ROOT.as_bytes()), (2, ROOT.as_bytes())])),
        8 => {
            let role = choices.among(&ROLES);
            let request = requests.grant(role);
            (request.log_field, request.encoded)
        }
        _ => {
            let request = requests.any();
            (request.log_field, request.encoded)
        }
    };
    let username = requests.choices.among(&[ROOT.as_bytes(), ROOT.as_bytes(), USERS[0], USERS[2], b""]);
    let auth_revision = requests.choices.among(&[u64::MAX, u64::MAX, 1, 0]);
    let header = RequestHeader { id: 1, username: username.into(), auth_revision };
    let mut data = Vec::new();
    wire::put_encoded(&mut data, field, &request);
    wire::put_encoded(&mut data, 100, &header.encode_to_vec());
    (EntryType::EntryNormal, data)
}

fn member_change(choices: &mut Choices<'_>) -> Vec<u8> {
    let id = MemberId(1 + u64::from(choices.below(3)));
    let peer_urls = choices.among(&[&[][..], &["http://a:1"], &["http://b:1", "<\u{fffd}>"]]);
    let peer_urls = peer_urls.iter().map(|url| url.to_string()).collect();
    let change = match choices.below(6) {
        0 | 1 => {
            MemberChange::Add(Member { id, peer_urls, is_learner: choices.one_in(2), ..Member::default() })
        }
        2 => MemberChange::Promote(id),
        3 => MemberChange::Update { id, peer_urls },
        4 => MemberChange::Update { id: MemberId(0), peer_urls },
        _ => MemberChange::Remove(MemberId(id.0 - 1)),
    };
    change.to_conf_change(1, Dialect::Gogo).encode_to_vec()
}

fn v2_request(choices: &mut Choices<'_>) -> Vec<u8> {
    let paths: [&[u8]; 8] =
        [b"/1/a", b"/1/a/b", b"/1/a/b/c", b"/1/\xff\"", b"/1", b"/2/users/u", b"/1/../..", b""];
    let times = [0, 0, 1, 2_000_000_000_000_000_001, i64::MIN, i64::MAX];
    let request = V2Request {
        id: Some(1),
        method: Some(choices.among(&["PUT", "PUT", "PUT", "POST", "DELETE", "SYNC", "QGET"]).to_owned()),
        path: Some(choices.among(&paths).into()),
        value: Some(choices.among(&[&b""[..], b"{", b"\xfe<"]).into()),
        dir: Some(choices.one_in(4)),
        prev_index: Some(choices.among(&[0, 0, 0, 2])),
        prev_exist: choices.among(&[None, None, Some(true), Some(false)]),
        expiration: Some(choices.among(&times)),
        recursive: Some(choices.one_in(2)),
        time: Some(choices.among(&times)),
        refresh: Some(choices.one_in(5)),
        ..V2Request::default()
    };
    request.encode_to_vec()
}
