//! Reads all that a member serves into one value, so that two members, or one before and after a restart, can
//! be compared.

use std::fmt::Debug;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::{
    self, HashKvRequest, LeaseLeasesRequest, LeaseTimeToLiveRequest, MemberListRequest, WatchCreateRequest,
    WatchRequest,
};
use retcd_formats::mvccpb::{Event, KeyValue};
use retcd_testkit::Member;
use tonic::Code;

use crate::Client;

/// All that a client can learn of a member's state, except for Raft terms and the time that leases have left.
#[derive(Debug)]
pub struct Served {
    revision: i64,
    compact_revision: i64,
    hash: u32,
    /// Every key at every revision that is left.
    history: Vec<(i64, KeyValue)>,
    events: Vec<Event>,
    /// The id, the granted TTL and the keys of each lease.
    leases: Vec<(i64, i64, Vec<Bytes>)>,
    cluster_id: u64,
    members: Vec<etcdserverpb::Member>,
}

impl Served {
    pub fn by(member: &Member) -> Served {
        let client = Client::of(member);
        let revision = client.revision();
        let hashed = client.answer(client.maintenance().hash_kv(HashKvRequest { revision: 0 }));
        let oldest = hashed.compact_revision.max(1);
        if oldest > 1 {
            assert_eq!(client.everything(oldest - 1).map(drop).unwrap_err().code(), Code::OutOfRange);
        }
        let at =
            |revision| client.everything(revision).unwrap().kvs.into_iter().map(move |pair| (revision, pair));
        let listed = client.answer(client.cluster().member_list(MemberListRequest::default()));
        Served {
            revision,
            compact_revision: hashed.compact_revision,
            hash: hashed.hash,
            history: (oldest..=revision).flat_map(at).collect(),
            events: events(&client, oldest + 1, revision),
            leases: leases(&client),
            cluster_id: listed.header.unwrap().cluster_id,
            members: listed.members,
        }
    }

    pub fn with_members_of(self, other: Served) -> Served {
        Served { cluster_id: other.cluster_id, members: other.members, ..self }
    }

    #[track_caller]
    pub fn assert_same(&self, expected: &Served, when: &str) {
        self.assert_same_data(expected, when);
        assert_eq!(
            (self.cluster_id, &self.members),
            (expected.cluster_id, &expected.members),
            "members {when}"
        );
    }

    /// Compares everything but the cluster id and the members, so the two may be of different clusters.
    #[track_caller]
    pub fn assert_same_data(&self, expected: &Served, when: &str) {
        assert!(!expected.history.is_empty(), "there is nothing to compare {when}");
        let revisions = |served: &Served| (served.revision, served.compact_revision);
        assert_eq!(revisions(self), revisions(expected), "revision and compact revision {when}");
        assert_same_items(&self.history, &expected.history, &format!("keys {when}"));
        assert_same_items(&self.events, &expected.events, &format!("events {when}"));
        assert_same_items(&self.leases, &expected.leases, &format!("leases {when}"));
        assert_eq!(self.hash, expected.hash, "HashKV {when}");
    }
}

/// Compares two lists, and shows only their first difference.
#[track_caller]
fn assert_same_items<T: PartialEq + Debug>(found: &[T], expected: &[T], what: &str) {
    for n in 0..found.len().max(expected.len()) {
        assert_eq!(found.get(n), expected.get(n), "{what}, item {n}");
    }
}

fn events(client: &Client, first: i64, last: i64) -> Vec<Event> {
    let mut events = Vec::<Event>::new();
    let key = "\0".into();
    let range_end = "\0".into();
    let create =
        WatchCreateRequest { key, range_end, start_revision: first, prev_kv: true, ..Default::default() };
    let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
    let mut answers = client.answer(client.watch().watch(stream::iter([request]).chain(stream::pending())));
    while events.last().map_or(first - 1, |event| event.kv.as_ref().unwrap().mod_revision) < last {
        let answer = client.wait(answers.message()).unwrap().expect("the watch goes on");
        assert!(!answer.canceled, "{answer:?}");
        events.extend(answer.events);
    }
    events
}

fn leases(client: &Client) -> Vec<(i64, i64, Vec<Bytes>)> {
    let mut leases = Vec::new();
    for lease in client.answer(client.lease().lease_leases(LeaseLeasesRequest {})).leases {
        let request = LeaseTimeToLiveRequest { id: lease.id, keys: true };
        let mut answer = client.answer(client.lease().lease_time_to_live(request));
        assert!((1..=answer.granted_ttl + 1).contains(&answer.ttl), "{answer:?}");
        answer.keys.sort();
        leases.push((lease.id, answer.granted_ttl, answer.keys));
    }
    leases.sort();
    leases
}
